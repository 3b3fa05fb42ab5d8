//! The symbol that Open MPI loads, and the life of a window from its query until it is freed.

use super::allocation::{Allocation, Neighbourhood, Wish};
use super::host_calls::HostCalls;
use super::types::{Types, combine_foreign};
use super::{Module, Outcome, code, epochs, hints, operations};
use crate::base::error::Result;
use crate::base::settings::Key;
use crate::base::span::Span;
use crate::engine::{Engine, Ticket};
use crate::ompi::component::{decline, describe_without_parameters};
use crate::ompi::layout::mtl::{Communicator, Request};
use crate::ompi::layout::osc::*;
use crate::ompi::layout::{Component, Entry, SUCCESS};
use crate::ompi::mtl::Below;
use crate::ompi::waiting;
use crate::window::{self, Backing, Hooks, Part, Plan};
use std::ffi::{c_int, c_void};
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Open MPI's own have up to 101.
const PRIORITY: c_int = 110;
/// How often a neighbour's lock is tried before queueing for it. The second figure is for a rank that shares its core,
/// and is reached before its first sleep.
const LOCK_ATTEMPTS: [u32; 2] = [4096, 64];

#[unsafe(no_mangle)]
static mut mca_osc_ferrule_component: Component<OscCalls> =
    describe_without_parameters("osc", [3, 0, 0], OscCalls { init, query, select, finalize });

extern "C" fn init(_progress_threads: bool, _thread_multiple: bool) -> c_int {
    SUCCESS
}

/// A window that has not been freed keeps its memory, since peers may still be reaching it.
extern "C" fn finalize() -> c_int {
    SUCCESS
}

fn find(below: Below) -> Result<(&'static Types, &'static HostCalls)> {
    Ok((Types::get(below.library())?, HostCalls::get(below.library().host.series)?))
}

/// Every rank must give the same answer. Shared windows are left to osc/sm, which needs no transport.
extern "C" fn query(
    _: *mut Win,
    _: *mut *mut u8,
    _: usize,
    _: c_int,
    _: *mut Communicator,
    _: *mut c_void,
    flavor: c_int,
) -> c_int {
    static TOLD: std::sync::Once = std::sync::Once::new();
    // SAFETY: this is inside an MPI call.
    let Some(below) = (unsafe { Below::get() }) else { return -1 };
    let is_wanted = [FLAVOR_CREATE, FLAVOR_ALLOCATE, FLAVOR_DYNAMIC].contains(&flavor)
        && below.run(|engine| Ok(engine.settings.is_on(Key::Windows))).unwrap_or(false);
    if is_wanted && find(below).inspect_err(|error| TOLD.call_once(|| decline(&error.within("for windows")))).is_ok() {
        PRIORITY
    } else {
        -1
    }
}

/// What each rank tells the others of its part.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Announcement {
    id: u32,
    unit: u32,
    len: usize,
    /// Where it begins in its host's segment, or -1.
    start: isize,
    /// The class of the error for which the rank has no window, or 0.
    error: isize,
}

impl Module {
    /// # Safety
    /// The communicator must be the window's, and all of its ranks must call this.
    unsafe fn gather<T: FromBytes + IntoBytes + Immutable>(
        &self,
        communicator: *mut Communicator,
        own: T,
    ) -> Outcome<Vec<T>> {
        let mut all = Vec::from_iter(std::iter::repeat_with(T::new_zeroed).take(self.ranks));
        let (size, bytes) = (size_of::<T>() as c_int, self.below.library().byte_datatype);
        let (from, to) = (own.as_bytes().as_ptr(), all.as_mut_bytes().as_mut_ptr());
        // SAFETY: the caller's promise, and the list has an item for each rank.
        match unsafe { (self.calls_of_the_host.allgather)(from, size, bytes, to, size, bytes, communicator) } {
            SUCCESS => Ok(all),
            error => Err(error),
        }
    }

    /// Gives the ranks that have a slot in the same segment. A rank that cannot map it gets memory of its own, and is
    /// reached by message.
    ///
    /// # Safety
    /// As for `gather`.
    unsafe fn allocate(
        &mut self,
        engine: &Engine,
        communicator: *mut Communicator,
        own: usize,
        wish: Wish,
    ) -> Outcome<Vec<usize>> {
        // SAFETY: the caller's promise.
        unsafe {
            let neighbours = Neighbourhood::of(own, &self.gather(communicator, wish)?);
            let tell = |error: &crate::base::error::Error| log::info!("a window's memory is not shared: {error}");
            let created = neighbours
                .as_ref()
                .filter(|all| all.ranks[0] == own)
                .and_then(|all| all.create(engine).inspect_err(tell).ok());
            let tickets =
                self.gather(communicator, created.as_ref().map_or(Ticket::default(), |segment| segment.ticket()))?;
            if let Some((segment, all)) = created.as_ref().zip(neighbours.as_ref()) {
                segment.yield_to_peers(all.ranks.len() - 1);
            }
            let shared = neighbours.as_ref().and_then(|all| {
                let (leader, ticket) =
                    Some((all.ranks[0], tickets[all.ranks[0]])).filter(|(_, ticket)| *ticket != Ticket::default())?;
                let attach = || all.attach(engine, self.below.reach(engine, self.group, leader)?, &ticket);
                Some(all.allocation(created.or_else(|| attach().inspect_err(tell).ok())?, own, wish))
            });
            let neighbours = neighbours.filter(|_| shared.is_some()).map(|all| all.ranks);
            self.allocation = shared.or_else(|| Allocation::private(wish));
            Ok(neighbours.unwrap_or_default())
        }
    }

    /// Opens the window and learns the others' parts. If any rank fails, all do.
    ///
    /// # Safety
    /// As for `gather`.
    unsafe fn open(
        &mut self,
        engine: &Engine,
        communicator: *mut Communicator,
        (own, neighbours): (usize, &[usize]),
        backing: Outcome<Backing>,
        (len, unit): (usize, c_int),
    ) -> Outcome {
        let patience = Duration::from_millis(engine.settings.get(Key::GraceMs));
        let plan = |backing| Plan {
            rank: own,
            backing,
            hooks: &HOOKS,
            lock_attempts: LOCK_ATTEMPTS[usize::from(waiting::is_on())],
            patience,
        };
        let opened = backing.and_then(|backing| engine.open_window(plan(backing)).map_err(|_| MPI_ERR_NO_MEM));
        let start = self.allocation.as_ref().and_then(Allocation::start).map_or(-1, |start| start as isize);
        self.id = opened.unwrap_or(0);
        let announcement =
            Announcement { id: self.id, unit: unit as u32, len, start, error: opened.err().unwrap_or(0) as isize };
        // SAFETY: the caller's promise.
        let all = unsafe { self.gather(communicator, announcement) };
        let all = all.and_then(|all| {
            all.iter().find(|each| each.error != 0).map(|each| each.error as c_int).map_or(Ok(all), Err)
        });
        let all = all.inspect_err(|_| opened.into_iter().for_each(|id| _ = engine.close_window(id)))?;
        self.allocation.iter_mut().for_each(Allocation::close_ticket);
        let part = |(rank, &Announcement { id, unit, len, start, .. })| {
            let slot = neighbours.binary_search(&rank).ok().map(|slot| slot as u16);
            Part { id, len, unit, mapping: slot.zip(usize::try_from(start).ok()) }
        };
        self.until(|view| {
            view.set_parts(all.iter().enumerate().map(part));
            Ok(())
        })
    }
}

unsafe extern "C" fn select(
    win: *mut Win,
    base: *mut *mut u8,
    len: usize,
    unit: c_int,
    communicator: *mut Communicator,
    info: *mut c_void,
    flavor: c_int,
    model: *mut c_int,
) -> c_int {
    // SAFETY: called after `query`, on all ranks, with the arguments of an MPI call. A dynamic window has no base.
    unsafe {
        let below = Below::get().expect("`query` has found it");
        let outcome = below.run(|engine| {
            let ((types, calls_of_the_host), group) = (find(below)?, (*win).group);
            let (own, ranks, may_meet_device_memory) =
                ((*group).own_rank as usize, (*group).size as usize, below.may_meet_device_memory());
            let (id, idle_flushes, has_no_locks, allocation) = Default::default();
            let mut module = Box::new(Module {
                calls: CALLS,
                id,
                idle_flushes,
                has_no_locks,
                may_meet_device_memory,
                ranks,
                below,
                types,
                calls_of_the_host,
                group,
                allocation,
            });
            Ok((|| {
                let mut neighbours = Vec::new();
                let backing = match flavor {
                    FLAVOR_CREATE => module.check_memory(Span::new(*base, len)).map(Backing::Own),
                    FLAVOR_DYNAMIC => Ok(Backing::Dynamic),
                    _ => {
                        let mut alignment = 1;
                        calls_of_the_host.read_alignment.inspect(|read| read(info, &mut alignment));
                        neighbours = module.allocate(engine, communicator, own, Wish::new(engine, len, alignment))?;
                        let allocation =
                            module.allocation.as_ref().inspect(|allocation| *base = allocation.memory.start());
                        allocation.map(Allocation::backing).ok_or(MPI_ERR_NO_MEM)
                    }
                };
                module.open(engine, communicator, (own, &neighbours), backing, (len, unit))?;
                (*model, (*win).module) = (MODEL_UNIFIED, Box::into_raw(module).cast());
                hints::subscribe(win);
                Ok(())
            })())
        });
        outcome.map_or_else(|error| below.fail(&error), code)
    }
}

impl Module {
    fn check_memory(&self, memory: Span) -> Outcome<Span> {
        if self.may_meet_device_memory { self.refuse_device_memory(memory).map(|()| memory) } else { Ok(memory) }
    }
}

unsafe extern "C" fn free(win: *mut Win) -> c_int {
    // SAFETY: called through the module, once, and with no other call on the window under way.
    let module = unsafe { Box::from_raw((*win).module.cast::<Module>()) };
    // Open MPI could do nothing with an error but leak the window.
    let _ = module.drain_and_meet();
    module
        .below
        .run(|engine| engine.close_window(module.id))
        .map_or_else(|error| module.below.fail(&error), |()| SUCCESS)
}

unsafe extern "C" fn attach(win: *mut Win, start: *const u8, len: usize) -> c_int {
    // SAFETY: called through the module. The application keeps the memory until it has detached it.
    let (module, memory) = unsafe { (Module::of(win), Span::new(start, len)) };
    code(module.check_memory(memory).and_then(|memory| {
        module.until(|view| Ok(view.attach(memory).ok_or(MPI_ERR_RMA_FLAVOR)))??.then_some(()).ok_or(MPI_ERR_RMA_ATTACH)
    }))
}

unsafe extern "C" fn detach(win: *mut Win, start: *const u8) -> c_int {
    // SAFETY: called through the module.
    let found = unsafe { Module::of(win) }.until(|view| Ok(view.detach(start.addr())));
    code(found.and_then(|found| found.then_some(()).ok_or(MPI_ERR_BASE)))
}

/// A part that this process cannot touch has the size 0. `MPI_PROC_NULL` asks for the first part that has any.
unsafe extern "C" fn shared_query(
    win: *mut Win,
    rank: c_int,
    len: *mut usize,
    unit: *mut c_int,
    start: *mut *mut u8,
) -> c_int {
    // SAFETY: called through the module, with the application's outputs.
    unsafe {
        let module = Module::of(win);
        let ranks = if rank == PROC_NULL { Ok(0..module.ranks) } else { module.rank(rank).map(|rank| rank..rank + 1) };
        let found = ranks.and_then(|ranks| {
            module.until(|view| {
                let filled = ranks.clone().find(|&rank| view.mapped_part(rank).0.is_some_and(|part| part.len() > 0));
                Ok(view.mapped_part(filled.unwrap_or(ranks.start)))
            })
        });
        code(found.map(|(part, its_unit)| {
            ((*start, *len), *unit) =
                (part.map_or((std::ptr::null_mut(), 0), |part| (part.start(), part.len())), its_unit as c_int);
        }))
    }
}

static HOOKS: Hooks = Hooks { new_request, end_request, combine_foreign };

/// A generalized request without callbacks is one that anybody can complete, from any thread.
fn new_request() -> window::Request {
    let mut request = std::ptr::null_mut();
    // SAFETY: all four callbacks and their state may be NULL.
    unsafe { (HostCalls::known().start_request)(0, 0, 0, 0, &mut request) };
    window::Request::new(request.expose_provenance()).expect("memory is left")
}

fn end_request(request: window::Request, is_ok: bool) {
    let request = std::ptr::with_exposed_provenance_mut::<Request>(request.get());
    // SAFETY: it came from `new_request`, and ends once, inside an MPI call.
    unsafe {
        // A lost peer ends the job, so only an access outside a dynamic window can be seen to fail.
        (*request).status.error = if is_ok { SUCCESS } else { MPI_ERR_RMA_RANGE };
        Below::get().inspect(|below| _ = (below.library().complete_request)(request));
    }
}

const CALLS: OscModule = OscModule {
    shared_query: shared_query as Entry,
    attach: attach as Entry,
    detach: detach as Entry,
    free: free as Entry,
    put: operations::put as Entry,
    get: operations::get as Entry,
    accumulate: operations::accumulate as Entry,
    compare_and_swap: operations::compare_and_swap as Entry,
    fetch_and_op: operations::fetch_and_op as Entry,
    get_accumulate: operations::get_accumulate as Entry,
    rput: operations::rput as Entry,
    rget: operations::rget as Entry,
    raccumulate: operations::raccumulate as Entry,
    rget_accumulate: operations::rget_accumulate as Entry,
    fence: epochs::fence as Entry,
    start: epochs::start as Entry,
    complete: epochs::complete as Entry,
    post: epochs::post as Entry,
    wait: epochs::wait as Entry,
    test: epochs::test as Entry,
    lock: epochs::lock as Entry,
    unlock: epochs::unlock as Entry,
    lock_all: epochs::lock_all as Entry,
    unlock_all: epochs::unlock_all as Entry,
    sync: epochs::sync as Entry,
    flush: epochs::flush as Entry,
    flush_all: epochs::flush_all as Entry,
    flush_local: epochs::flush_local as Entry,
    flush_local_all: epochs::flush_local_all as Entry,
};
