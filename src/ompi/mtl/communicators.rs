//! Communicators, and the way from a rank in one to an endpoint.

use super::library::unknown_layout;
use super::{Mtl, tag_of};
use crate::base::error::{Error, Result, Status, tell_user};
use crate::engine::Engine;
use crate::link::address::Address;
use crate::ompi::Family;
use crate::ompi::Series;
use crate::ompi::layout::mtl::*;
use crate::ompi::layout::{Proc, ProcName, SUCCESS};
use crate::ompi::modex::Topic;
use crate::ompi::tcp;
use crate::tagged::Pattern;
use crate::transport::Endpoint;
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

pub const LARGEST_CONTEXT: usize = (1 << 20) - 1;
/// Stands for the endpoints of an index that has been in use.
const RETIRED: *mut AtomicU64 = std::ptr::dangling_mut();
/// Marks the context of a communicator that was made from a group, whose index differs between its processes.
const EXTENDED: u32 = 1 << 31;

/// What is kept for the communicator at one index.
struct Slot {
    /// Each remote rank's endpoint, or 0 until its first use.
    endpoints: AtomicPtr<AtomicU64>,
    /// The number that the communicator's messages carry, which is the same in all of its processes.
    context: AtomicU32,
}

pub struct Communicators {
    /// One for each index. Untouched zeros cost no memory.
    slots: *mut Slot,
    /// The extended contexts in use.
    extended: Mutex<HashSet<u32>>,
    peers: Mutex<HashMap<ProcName, Endpoint>>,
    /// The peers whose loss matters, with the communicator that makes it so for those of other jobs, which may disconnect.
    needed: Mutex<HashSet<(Option<u32>, Endpoint)>>,
    knows_other_jobs: AtomicBool,
}

fn zeros<T>(count: usize) -> *mut T {
    // SAFETY: it only allocates.
    let memory = unsafe { libc::calloc(count.max(1), size_of::<T>()) };
    assert!(!memory.is_null(), "out of memory");
    memory.cast()
}

impl Communicators {
    pub fn new() -> Self {
        let (extended, peers, needed, knows_other_jobs) = Default::default();
        Self { slots: zeros(LARGEST_CONTEXT + 1), extended, peers, needed, knows_other_jobs }
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> &Slot {
        // SAFETY: there is a slot for each masked index.
        unsafe { &*self.slots.add(index as usize & LARGEST_CONTEXT) }
    }

    #[inline(always)]
    pub fn context(&self, index: u32) -> u32 {
        self.slot(index).context.load(Relaxed)
    }

    /// Folds an extended context id into 31 bits. PMIx hands them out in sequence, so two that are alive together
    /// practically never meet. If they do, the job ends rather than mix their messages.
    fn fold(&self, [base, branch]: [u64; 2]) -> Result<u32> {
        let context = EXTENDED | (base as u32).wrapping_add((branch as u32).swap_bytes().wrapping_mul(0x9e37_79b1));
        let clash = || Status::TooLarge.because("two communicators made from groups have got the same context id");
        self.extended.lock().insert(context).then_some(context).ok_or_else(clash)
    }

    /// # Safety
    /// The index must be a living communicator's, and the rank one of its remote group.
    #[inline(always)]
    unsafe fn entry(&self, index: u32, rank: c_int) -> &AtomicU64 {
        // SAFETY: the caller's promise.
        unsafe { &*self.slot(index).endpoints.load(Acquire).add(rank as usize) }
    }

    /// It is no valid endpoint until `Mtl::endpoint` has been asked.
    ///
    /// # Safety
    /// As for `entry`.
    #[inline(always)]
    pub unsafe fn known_endpoint(&self, index: u32, rank: c_int) -> Endpoint {
        // SAFETY: the caller's promise.
        Endpoint(unsafe { self.entry(index, rank) }.load(Relaxed))
    }

    /// A peer that we have never sent to has no name here, so it counts only while all peers are of this job.
    pub fn cannot_lose(&self, peer: Endpoint, error: &Error) -> bool {
        self.needed.lock().iter().any(|&(_, each)| each == peer)
            || !(self.knows_other_jobs.load(Relaxed) || error.is_orderly_loss())
    }

    /// # Safety
    /// They must be entries of a group.
    pub unsafe fn note_jobs(&self, own: ProcName, mut procs: impl Iterator<Item = usize>) {
        // SAFETY: the caller's promise.
        self.knows_other_jobs.fetch_or(procs.any(|proc| unsafe { name_of(proc) }.job != own.job), Relaxed);
    }

    pub fn name_at(&self, peer: Endpoint) -> Option<ProcName> {
        self.peers.lock().iter().find_map(|(&name, &each)| (each == peer).then_some(name))
    }

    pub fn delete_peers(&self, engine: &Engine, is_meant: impl Fn(&ProcName) -> bool) -> Result<()> {
        self.peers.lock().extract_if(|name, _| is_meant(name)).try_for_each(|(_, peer)| engine.delete_peer(peer))
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        // SAFETY: it came from `zeros`. Open MPI has deleted the communicators that it ever will.
        unsafe { libc::free(self.slots.cast()) }
    }
}

/// The messages of one communicator, or of all.
pub fn everything_in(context: Option<u32>) -> Pattern {
    Pattern::new(tag_of(context.unwrap_or(0), 0, 0), u64::MAX, context.map_or(u32::MAX, |_| 0), None)
}

impl Mtl {
    /// # Safety
    /// The communicator must be alive.
    #[inline(always)]
    pub(super) unsafe fn context(&self, communicator: *mut Communicator) -> u32 {
        // SAFETY: the caller's promise.
        self.communicators.context(unsafe { self.library.identity(communicator) }.index)
    }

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
            let index = self.library.identity(communicator).index;
            let entry = self.communicators.entry(index, rank);
            if entry.load(Relaxed) == 0 {
                let proc = *(*self.library.remote_group(communicator)?).procs.add(rank as usize);
                entry.store(self.reach_in(index, engine, name_of(proc))?.0, Relaxed);
            }
            Ok(Endpoint(entry.load(Relaxed)))
        }
    }

    #[cold]
    fn reach_in(&self, index: u32, engine: &Engine, name: ProcName) -> Result<Endpoint> {
        let (host, peer) = (self.library.host, self.reach(engine, name)?);
        let through = (name.job != host.own_name().job).then_some(index);
        let is_new = self.communicators.needed.lock().insert((through, peer));
        if is_new && self.member.verbose >= 1 && name != host.own_name() {
            tell_user(format_args!("{}: {}", host.name_pair(name), engine.describe(peer)?));
        }
        Ok(peer)
    }

    pub(super) fn reach(&self, engine: &Engine, name: ProcName) -> Result<Endpoint> {
        if let Some(&known) = self.communicators.peers.lock().get(&name) {
            return Ok(known);
        }
        let advice = "The MTL must reach every rank";
        let address = self.address_of(engine, name)?;
        let added = engine.add_peer(&address);
        tcp::tell_of_other_job(self.library.host, engine, name, &address, &added);
        let peer = added.map_err(|error| error.status().because(format!("{error}. {advice}")))?;
        self.keep(engine, name, peer).map(|()| peer)
    }

    /// Adds these processes together, which also tells the engine how many share this host's adapters.
    /// One that cannot be added is tried again at its first use, and its error is reported then.
    pub(super) fn add_ahead_of_use(&self, engine: &Engine, names: &[ProcName]) -> Result<()> {
        let (names, addresses): (Vec<_>, Vec<_>) =
            names.iter().filter_map(|&name| Some((name, self.address_of(engine, name).ok()?))).unzip();
        let mut added = names.into_iter().zip(&addresses).zip(engine.add_peers(&addresses));
        added.try_for_each(|((name, address), peer)| {
            tcp::tell_of_other_job(self.library.host, engine, name, address, &peer);
            peer.map_or(Ok(()), |peer| self.keep(engine, name, peer))
        })
    }

    fn address_of(&self, engine: &Engine, name: ProcName) -> Result<Address> {
        let host = self.library.host;
        let absent = || Status::Unreachable.because(format!("rank {} does not use ferrule's MTL", name.rank));
        match name == host.own_name() {
            true => Ok(engine.address.clone()),
            false => Address::decode(&host.modex.look_up(Topic::Address(Family::Mtl), name).ok_or_else(absent)?),
        }
    }

    /// The MTL holds one reference to each peer, however often it has been added.
    fn keep(&self, engine: &Engine, name: ProcName, peer: Endpoint) -> Result<()> {
        let earlier = self.communicators.peers.lock().insert(name, peer);
        earlier.map_or(Ok(()), |earlier| engine.delete_peer(earlier))
    }
}

/// # Safety
/// `proc` must be an entry of a group.
pub unsafe fn name_of(proc: usize) -> ProcName {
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
            let (Identity { index, rank, flags }, remote) =
                (mtl.library.identity(communicator), mtl.library.remote_group(communicator)?);
            let local = *mtl.library.remote_group_place(communicator)?.sub(1);
            let is_as_expected = index as usize <= LARGEST_CONTEXT
                && rank == (*local).own_rank
                && (*remote).flags & GROUP_DENSE != 0
                // With threads the array can move, but the first two communicators come before any thread does.
                && (index > 1 || *(*mtl.library.communicators).items.add(index as usize) == communicator.cast());
            if !is_as_expected {
                return Err(unknown_layout());
            }
            let is_extended = mtl.library.host.series == Series::V5 && flags & COMMUNICATOR_GLOBAL_INDEX == 0;
            let context = match is_extended {
                true => {
                    mtl.communicators.fold(communicator.byte_add(EXTENDED_CONTEXT_OFFSET).cast::<[u64; 2]>().read())?
                }
                false => index,
            };
            // A program that uses only sessions has no MPI_COMM_WORLD.
            if index == 0 || is_extended {
                engine.expect_senders((*remote).size as usize);
            }
            let slot = mtl.communicators.slot(index);
            slot.context.store(context, Relaxed);
            // Nobody can have sent on this communicator yet, so these were on their way to an earlier one with its
            // index. That does not hold for an extended context, but those are never used twice.
            if slot.endpoints.swap(zeros((*remote).size as usize), Release) == RETIRED && !is_extended {
                engine.discard(&everything_in(Some(context)));
            }
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn del_comm(_: *mut MtlModule, communicator: *mut Communicator) -> c_int {
    // SAFETY: 5.0 deletes some communicators after finalize. A table is from `zeros`, and its communicator has no users left.
    unsafe {
        let Some(mtl) = super::MTL.load(Relaxed).as_ref() else { return SUCCESS };
        let (index, context) = (mtl.library.identity(communicator).index, mtl.context(communicator));
        if mtl.communicators.knows_other_jobs.load(Relaxed) {
            mtl.communicators.needed.lock().retain(|&(through, _)| through != Some(index));
        }
        mtl.communicators.extended.lock().remove(&context);
        let table = mtl.communicators.slot(index).endpoints.swap(RETIRED, Acquire);
        if table != RETIRED {
            libc::free(table.cast());
        }
        mtl.run(|engine| {
            engine.discard(&everything_in(Some(context)));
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
