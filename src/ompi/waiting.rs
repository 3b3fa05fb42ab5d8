//! Giving up the core while a rank waits, on a host that has more ranks than cores.
//!
//! Open MPI waits by calling every component's progress function in a loop, and calls the same functions from MPI_Test,
//! which must not block. So the entries of its tables that block are wrapped, to tell the two apart.

use super::Series;
use super::host::Host;
use super::layout::mtl::{Communicator, MpiStatus};
use super::layout::{BLOCKING_PML_OFFSETS, Datatype, FIRST_WAIT_OFFSET, PROC_ON_HOST, Proc, ProcName};
use super::modex::Topic;
use super::symbols::Symbols;
use crate::base::error::Result;
use crate::base::settings::Key;
use crate::base::wire::digest;
use crate::engine::Engine;
use rustix::thread::{CpuSet, sched_getaffinity};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A wait begins with so many polls, and as many follow each sleep. Open MPI runs some callbacks in every eighth pass only.
const SPINS: u32 = 16;
/// Then it yields so often before its first sleep, as waking a rank costs ten times as much as switching to it.
const YIELDS: u32 = 64;
/// A sleep lasts this part of the time waited so far, so that work which cannot wake us is late by no more than that.
const PART_OF_THE_WAIT: u32 = 8;
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// The shortest sleep while only ferrule can end the wait. A shorter timer would be costly to set.
const SHORTEST_SLEEP: Duration = Duration::from_millis(5);
const SHORTEST_SLEEP_BESIDE_OTHERS: Duration = Duration::from_micros(50);

static IS_ON: AtomicBool = AtomicBool::new(false);
/// Whether another transport or another thread may end a wait.
static HAS_OTHERS: AtomicBool = AtomicBool::new(false);
/// Open MPI's own switch for yielding in every pass of its progress loop that finds nothing.
static HOST_YIELDS: AtomicPtr<bool> = AtomicPtr::new(std::ptr::null_mut());

#[derive(Clone, Copy, Default)]
struct Wait {
    idle_polls: u32,
    first_sleep: Option<Instant>,
}

thread_local! {
    /// The blocking call that this thread is in.
    static WAIT: Cell<Option<Wait>> = const { Cell::new(None) };
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub fn note_other_transport() {
    HAS_OTHERS.store(true, Relaxed);
}

/// Runs a call that waits, during which progress may sleep.
#[inline(always)]
pub fn blocking<T>(call: impl FnOnce() -> T) -> T {
    let outer = is_on().then(|| WAIT.replace(Some(Wait::default())));
    let outcome = call();
    outer.into_iter().for_each(|outer| WAIT.set(outer));
    outcome
}

/// One call of a component's progress function. Returns what to tell Open MPI.
#[inline(always)]
pub fn progress(engine: &Engine) -> c_int {
    let done = engine.progress();
    if is_on() { rest_if_idle(engine, done) } else { done as c_int }
}

#[inline(never)]
fn rest_if_idle(engine: &Engine, done: usize) -> c_int {
    let yield_now = || {
        // SAFETY: where the symbol exists, it is a bool.
        if unsafe { HOST_YIELDS.load(Relaxed).as_ref() } != Some(&true) {
            std::thread::yield_now();
        }
        0
    };
    let Some(Wait { idle_polls, mut first_sleep }) = WAIT.get() else {
        return if done == 0 { yield_now() } else { done as c_int };
    };
    if done > 0 {
        WAIT.set(Some(Wait::default()));
        return done as c_int;
    }
    let sleeps = is_time_to_sleep(idle_polls, first_sleep.is_some());
    if sleeps {
        let waited = first_sleep.get_or_insert_with(Instant::now).elapsed();
        engine.doze(waited, longest_sleep(waited), None);
    }
    WAIT.set(Some(Wait { idle_polls: if sleeps { 0 } else { idle_polls + 1 }, first_sleep }));
    if !sleeps && idle_polls >= SPINS { yield_now() } else { 1 }
}

pub fn is_time_to_sleep(idle_polls: u32, has_slept: bool) -> bool {
    idle_polls >= SPINS + if has_slept { 0 } else { YIELDS }
}

pub fn longest_sleep(waited: Duration) -> Duration {
    let shortest = if HAS_OTHERS.load(Relaxed) { SHORTEST_SLEEP_BESIDE_OTHERS } else { SHORTEST_SLEEP };
    (waited / PART_OF_THE_WAIT).clamp(shortest, LONGEST_SLEEP)
}

fn affinity() -> u64 {
    let cpus = sched_getaffinity(None).unwrap_or_default();
    digest((0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).map(|cpu| cpu as u64))
}

pub fn publish_affinity(host: &Host) -> Result<()> {
    host.modex.publish(Topic::Affinity, &affinity().to_le_bytes())
}

/// `neighbours` are the job's processes on this host, in order.
fn is_oversubscribed(host: &Host, neighbours: &[ProcName]) -> bool {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    // SAFETY: it only reads.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    // Every way of binding gives different cores to the first two ranks, or to the first and the last.
    let sample = || neighbours.iter().take(2).chain(neighbours.last());
    let shares_our_cores = |&name| host.modex.look_up(Topic::Affinity, name) == Some(affinity().to_le_bytes().into());
    neighbours.len() > online || (neighbours.len() > allowed && sample().all(shares_our_cores))
}

/// Turns sleeping on if it is wanted.
///
/// # Safety
/// The PML must have been selected and be served by ferrule, no MPI call may be under way, and `procs` must be those
/// that it adds at the start, which include all on this host.
pub unsafe fn start(host: &Host, engine: &Engine, procs: &[*const Proc]) {
    // SAFETY: the caller's promise. An entry with its lowest bit set is only the name of a process elsewhere.
    let procs = procs.iter().filter(|proc| proc.addr() & 1 == 0).map(|&proc| unsafe { &*proc });
    let is_neighbour = |proc: &&Proc| proc.locality & PROC_ON_HOST != 0 || proc.name == host.own_name();
    let mut neighbours: Vec<_> = procs.filter(is_neighbour).map(|proc| proc.name).collect();
    neighbours.sort_by_key(|name| (name.job, name.rank));
    let is_wanted = match engine.settings.choice(Key::SleepWhenIdle) {
        "auto" => is_oversubscribed(host, &neighbours),
        choice => choice == "on",
    };
    if is_wanted {
        // SAFETY: the caller's promise, and each symbol has that type.
        unsafe {
            let symbols = Symbols::open();
            let tables = symbols.find(c"mca_pml").and_then(|pml| Ok((pml, symbols.find(c"ompi_request_functions")?)));
            tables.into_iter().for_each(|(pml, requests)| wrap_blocking_calls(host.series, pml, requests));
            HOST_YIELDS.store(symbols.find(c"opal_progress_yield_when_idle").unwrap_or_default(), Relaxed);
        }
        HAS_OTHERS.fetch_or(engine.settings.is_on(Key::Threads), Relaxed);
    }
    IS_ON.store(is_wanted, Relaxed);
}

/// The wrappers need nothing of ferrule's but this file, so they stay when it has been finalized.
///
/// # Safety
/// The tables must be Open MPI's, and not in use.
unsafe fn wrap_blocking_calls(series: Series, pml: *mut u8, requests: *mut u8) {
    macro_rules! wrap {
        ($place:expr, $($name:ident: $kind:ty),*) => {{
            type Entry = unsafe extern "C" fn($($kind),*) -> c_int;
            static ORIGINAL: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
            #[inline(never)]
            unsafe extern "C" fn wrapper($($name: $kind),*) -> c_int {
                // SAFETY: the arguments are the caller's, and the original has this signature.
                blocking(|| unsafe { std::mem::transmute::<*mut (), Entry>(ORIGINAL.load(Relaxed))($($name),*) })
            }
            // SAFETY: the caller's promise, and the table has a function with this signature there.
            unsafe {
                let place = $place.cast::<*mut ()>();
                if *place != wrapper as *mut () {
                    ORIGINAL.store(place.replace(wrapper as *mut ()), Relaxed);
                }
            }
        }};
    }
    type Any = *mut c_void;
    type Comm = *mut Communicator;
    type Status = *mut MpiStatus;
    let [recv, send, probe, mprobe, mrecv] = BLOCKING_PML_OFFSETS[series as usize].map(|at| pml.wrapping_add(at));
    wrap!(recv, buffer: Any, count: usize, datatype: *const Datatype, source: c_int, tag: c_int, comm: Comm, status: Status);
    wrap!(send, buffer: Any, count: usize, datatype: *const Datatype, rank: c_int, tag: c_int, mode: c_int, comm: Comm);
    wrap!(probe, source: c_int, tag: c_int, comm: Comm, status: Status);
    wrap!(mprobe, source: c_int, tag: c_int, comm: Comm, message: Any, status: Status);
    wrap!(mrecv, buffer: Any, count: usize, datatype: *const Datatype, message: Any, status: Status);
    let [one, any, all, some] = [0, 1, 2, 3].map(|at| requests.wrapping_add(FIRST_WAIT_OFFSET + at * size_of::<Any>()));
    wrap!(one, request: Any, status: Status);
    wrap!(any, count: usize, requests: Any, index: Any, status: Status);
    wrap!(all, count: usize, requests: Any, statuses: Status);
    wrap!(some, count: usize, requests: Any, done: Any, indices: Any, statuses: Status);
}
