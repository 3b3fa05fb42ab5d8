//! Communicators, and the way from a rank in one to an endpoint.

use super::{Mtl, tag_of};
use crate::base::error::{Error, Result, Status, tell_user};
use crate::engine::Engine;
use crate::link::address::Address;
use crate::ompi::host::unsupported;
use crate::ompi::layout::mtl::{Communicator, GROUP_DENSE, Group, Identity, MtlModule};
use crate::ompi::layout::{Proc, ProcName, SUCCESS};
use crate::ompi::parameters::Family;
use crate::tagged::Pattern;
use crate::transport::{Endpoint, is_orderly_loss};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

pub const LARGEST_CONTEXT: usize = (1 << 20) - 1;
/// Stands for the table of a context id that has been in use.
const RETIRED: *mut AtomicU64 = std::ptr::dangling_mut();

pub struct Communicators {
    /// For each context id, each remote rank's endpoint, or 0 until its first use. Untouched zeros cost no memory.
    tables: *mut AtomicPtr<AtomicU64>,
    peers: Mutex<HashMap<ProcName, Endpoint>>,
    /// The peers whose loss matters, with the context that makes it so for those of other jobs, which may disconnect.
    needed: Mutex<HashSet<(Option<u32>, Endpoint)>>,
    knows_other_jobs: AtomicBool,
    /// It moved within the 5.0 series, so it is found and not assumed.
    remote_group_offset: OnceCell<usize>,
}

fn zeros<T>(count: usize) -> *mut T {
    // SAFETY: it only allocates.
    let memory = unsafe { libc::calloc(count.max(1), size_of::<T>()) };
    assert!(!memory.is_null(), "out of memory");
    memory.cast()
}

impl Communicators {
    pub fn new() -> Self {
        let (peers, needed, knows_other_jobs, remote_group_offset) = Default::default();
        Self { tables: zeros(LARGEST_CONTEXT + 1), peers, needed, knows_other_jobs, remote_group_offset }
    }

    #[inline(always)]
    fn table(&self, context: u32) -> &AtomicPtr<AtomicU64> {
        // SAFETY: there is an entry for each masked id.
        unsafe { &*self.tables.add(context as usize & LARGEST_CONTEXT) }
    }

    /// # Safety
    /// The context must be a living communicator's, and the rank one of its remote group.
    #[inline(always)]
    unsafe fn entry(&self, context: u32, rank: c_int) -> &AtomicU64 {
        // SAFETY: the caller's promise.
        unsafe { &*self.table(context).load(Acquire).add(rank as usize) }
    }

    /// It is no valid endpoint until `Mtl::endpoint` has been asked.
    ///
    /// # Safety
    /// As for `entry`.
    #[inline(always)]
    pub unsafe fn known_endpoint(&self, context: u32, rank: c_int) -> Endpoint {
        // SAFETY: the caller's promise.
        Endpoint(unsafe { self.entry(context, rank) }.load(Relaxed))
    }

    /// A peer that we have never sent to has no name here, so it counts only while all peers are of this job.
    pub fn cannot_lose(&self, peer: Endpoint, error: &Error) -> bool {
        self.needed.lock().iter().any(|&(_, each)| each == peer)
            || !(self.knows_other_jobs.load(Relaxed) || is_orderly_loss(error))
    }

    /// # Safety
    /// They must be entries of a group.
    pub unsafe fn note_jobs(&self, own: ProcName, mut procs: impl Iterator<Item = usize>) {
        // SAFETY: the caller's promise.
        self.knows_other_jobs.fetch_or(procs.any(|proc| unsafe { name_of(proc) }.job != own.job), Relaxed);
    }

    pub fn delete_peers(&self, engine: &Engine, is_meant: impl Fn(&ProcName) -> bool) -> Result<()> {
        self.peers
            .lock()
            .extract_if(|name, _| is_meant(name))
            .try_for_each(|(_, peer)| engine.enter().delete_peer(peer))
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        // SAFETY: it came from `zeros`. Open MPI has deleted the communicators that it ever will.
        unsafe { libc::free(self.tables.cast()) }
    }
}

/// The messages of one communicator, or of all.
pub fn everything_in(context: Option<u32>) -> Pattern {
    Pattern::new(tag_of(context.unwrap_or(0), 0, 0), u64::MAX, context.map_or(u32::MAX, |_| 0), None)
}

impl Mtl {
    /// # Safety
    /// The communicator must be alive, and the rank one of its remote group.
    #[inline(always)]
    pub(super) unsafe fn endpoint(
        &self,
        engine: &Engine,
        communicator: *mut Communicator,
        rank: c_int,
    ) -> Result<Endpoint> {
        // SAFETY: the caller's promise.
        unsafe {
            let context = self.library.identity(communicator).context;
            let entry = self.communicators.entry(context, rank);
            if entry.load(Relaxed) == 0 {
                let proc = *(*self.remote_group(communicator)?).procs.add(rank as usize);
                entry.store(self.reach_in(context, engine, name_of(proc))?.0, Relaxed);
            }
            Ok(Endpoint(entry.load(Relaxed)))
        }
    }

    #[cold]
    fn reach_in(&self, context: u32, engine: &Engine, name: ProcName) -> Result<Endpoint> {
        let context = (name.job != self.library.host.own_name().job).then_some(context);
        self.reach(engine, name).inspect(|&peer| _ = self.communicators.needed.lock().insert((context, peer)))
    }

    fn reach(&self, engine: &Engine, name: ProcName) -> Result<Endpoint> {
        if let Some(&known) = self.communicators.peers.lock().get(&name) {
            return Ok(known);
        }
        let (host, advice) = (self.library.host, "The MTL must reach every rank; `--mca pml ob1` can fall back on TCP");
        let absent = || Status::Unreachable.because(format!("rank {} does not use ferrule's MTL", name.rank));
        let address = match name == host.own_name() {
            true => engine.address.clone(),
            false => Address::decode(&host.modex.look_up(Family::Mtl, name).ok_or_else(absent)?)?,
        };
        let peer = engine.add_peer(&address).map_err(|error| error.status().because(format!("{error}. {advice}")))?;
        if self.communicators.peers.lock().insert(name, peer).is_some() {
            // Another thread was faster.
            engine.enter().delete_peer(peer)?;
        } else if self.member.verbose >= 1 && name != host.own_name() {
            tell_user(format_args!("{}: {}", host.name_pair(name), engine.enter().describe(peer)?));
        }
        Ok(peer)
    }

    /// The first communicator must be an intracommunicator, whose local and remote groups are the same and adjacent.
    ///
    /// # Safety
    /// The communicator must be alive.
    unsafe fn remote_group(&self, communicator: *mut Communicator) -> Result<*const Group> {
        // SAFETY: the caller's promise. The reference that `group_of` takes is given back.
        unsafe {
            let words = communicator.cast::<*const Group>();
            let offset = self.communicators.remote_group_offset.get_or_try_init(|| {
                let mut group = std::ptr::null_mut();
                (self.library.group_of)(communicator, &mut group);
                (*group).object.references -= 1;
                let mut candidates = self.library.identity_offset / 8 + 2..self.library.communicator_size / 8;
                candidates.find(|&at| *words.add(at - 1) == group && *words.add(at) == group).ok_or_else(unknown_layout)
            })?;
            Ok(*words.add(*offset))
        }
    }
}

fn unknown_layout() -> Error {
    unsupported("this Open MPI's communicators have an unknown layout, or sparse groups".into())
}

/// # Safety
/// `proc` must be an entry of a group.
unsafe fn name_of(proc: usize) -> ProcName {
    if proc & 1 == 1 {
        return ProcName { job: proc as u32 & 0xffff_0000 | (proc as u32 & 0xffff) >> 1, rank: (proc >> 32) as u32 };
    }
    // SAFETY: the caller's promise.
    unsafe { (*std::ptr::with_exposed_provenance::<Proc>(proc)).name }
}

pub unsafe extern "C" fn add_comm(_: *mut MtlModule, communicator: *mut Communicator) -> c_int {
    // SAFETY: called through the module, with a communicator that has its id and groups. pml/cm has checked the id.
    unsafe {
        let mtl = Mtl::get();
        mtl.run(|engine| {
            let (Identity { context, rank }, remote) =
                (mtl.library.identity(communicator), mtl.remote_group(communicator)?);
            let local = *communicator.cast::<*const Group>().add(mtl.communicators.remote_group_offset.wait() - 1);
            let is_as_expected = context as usize <= LARGEST_CONTEXT
                && rank == (*local).own_rank
                && (*remote).flags & GROUP_DENSE != 0
                // With threads the array can move, but the first two communicators come before any thread does.
                && (context > 1 || *(*mtl.library.communicators).items.add(context as usize) == communicator.cast());
            if !is_as_expected {
                return Err(unknown_layout());
            }
            if context == 0 {
                engine.enter().tagged.expect_senders((*remote).size as usize);
            }
            // Nobody can have sent on this communicator yet, so these were on their way to an earlier one with its id.
            if mtl.communicators.table(context).swap(zeros((*remote).size as usize), Release) == RETIRED {
                engine.with_tagged(|tagged, transport| tagged.discard(transport, &everything_in(Some(context))));
            }
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn del_comm(_: *mut MtlModule, communicator: *mut Communicator) -> c_int {
    // SAFETY: 5.0 deletes some communicators after finalize. A table is from `zeros`, and its communicator has no users left.
    unsafe {
        let Some(mtl) = super::MTL.load(Relaxed).as_ref() else { return SUCCESS };
        let context = mtl.library.identity(communicator).context;
        mtl.communicators.needed.lock().retain(|&(through, _)| through != Some(context));
        let table = mtl.communicators.table(context).swap(RETIRED, Acquire);
        if table != RETIRED {
            libc::free(table.cast());
        }
        mtl.run(|engine| {
            engine.with_tagged(|tagged, transport| tagged.discard(transport, &everything_in(Some(context))));
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn del_procs(_: *mut MtlModule, count: usize, procs: *const *const Proc) -> c_int {
    // SAFETY: called through the module, with `count` processes.
    unsafe {
        let Some(mtl) = super::MTL.load(Relaxed).as_ref() else { return SUCCESS };
        let names: HashSet<_> = (0..count).map(|at| name_of((*procs.add(at)).expose_provenance())).collect();
        mtl.run(|engine| mtl.communicators.delete_peers(engine, |name| names.contains(name)).map(|()| SUCCESS))
    }
}
