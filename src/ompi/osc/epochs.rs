//! The calls that begin, end and complete epochs. Each function has the signature that osc.h gives it.

use super::{Module, Outcome, code};
use crate::ompi::layout::mtl::Group;
use crate::ompi::layout::osc::*;
use crate::ompi::waiting;
use crate::window::{Drain, Lock, Mark, Rank, Refusal};
use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A program may poll mapped memory with nothing but flushes or unlocks, so one in this many makes progress. The second figure is
/// for a rank that shares its core, and gives it up then.
const FLUSHES_PER_TURN: [u32; 2] = [256, 8];

thread_local! {
    /// The window and the rank of this thread's last lock, until that is released.
    static LAST_LOCK: Cell<Option<(u32, Rank)>> = const { Cell::new(None) };
}

impl Module {
    /// # Safety
    /// The group must be alive.
    unsafe fn ranks_of(&self, group: *mut Group) -> Outcome<Vec<Rank>> {
        // SAFETY: the caller's promise, and both lists have the group's size.
        let ours = unsafe {
            let theirs = Vec::from_iter(0..(*group).size);
            let mut ours = theirs.clone();
            (self.calls_of_the_host.translate_ranks)(
                group,
                (*group).size,
                theirs.as_ptr(),
                self.group,
                ours.as_mut_ptr(),
            );
            ours
        };
        ours.into_iter().map(|rank| self.rank(rank).map_err(|_| MPI_ERR_GROUP)).collect()
    }

    fn drain_all(&self, drain: Drain) -> Outcome {
        self.await_marks(&self.until(|view| Ok(view.drain_all(drain)))?)
    }

    /// The barrier is passed after a failure too, as the other ranks would otherwise wait for ever.
    pub(super) fn drain_and_meet(&self) -> Outcome {
        let drained = self.drain_all(Drain::Remote);
        self.until(|view| view.pass_barrier()).and(drained)
    }

    /// A lock waits for the first operation. Programs avoid deadlock by the order of their locks, so that is kept.
    fn await_last_lock(&self) {
        if let Some((window, rank)) = LAST_LOCK.take() {
            // It fails if that window has been freed.
            let _ = self.until_on(window, |view| view.await_lock(rank));
        }
    }

    fn prepare_to_lock(&self) -> Outcome {
        if self.has_no_locks.load(Relaxed) {
            return Err(MPI_ERR_RMA_SYNC);
        }
        self.await_last_lock();
        Ok(())
    }

    fn lock(&self, rank: Rank, lock: Option<Lock>) -> Outcome {
        self.prepare_to_lock()?;
        self.until(|view| view.lock(rank, lock))?;
        LAST_LOCK.set(Some((self.id, rank)));
        self.until(|view| view.await_near_lock(rank))
    }

    fn unlock(&self, rank: Rank) -> Outcome {
        LAST_LOCK.set(LAST_LOCK.get().filter(|&last| last != (self.id, rank)));
        self.await_any(self.until(|view| view.unlock(rank))?.as_slice())
    }

    #[inline(always)]
    fn flush<const IS_LOCAL: bool>(&self, rank: c_int) -> Outcome {
        let drain = || if IS_LOCAL { Drain::Local } else { Drain::Remote };
        let is_done = self.quickly(
            #[inline(always)]
            |view| view.flush_quickly(rank as Rank, drain()),
        );
        if is_done { self.note_idle_flush() } else { self.flush_in_general(rank, drain()) }
    }

    #[inline(never)]
    fn flush_in_general(&self, rank: c_int, drain: Drain) -> Outcome {
        if rank == PROC_NULL {
            return Ok(());
        }
        let rank = self.rank(rank)?;
        self.await_any(self.until(|view| view.flush(rank, drain))?.as_slice())
    }

    fn flush_all(&self, drain: Drain) -> Outcome {
        if drain == Drain::Remote && LAST_LOCK.get().is_some_and(|(window, _)| window == self.id) {
            self.await_last_lock();
        }
        self.await_any(&self.until(|view| view.begin_flush(drain).map(|()| view.drain_all(drain)))?)
    }

    /// As `await_marks`, for a call with which a program may poll.
    #[inline(always)]
    fn await_any(&self, marks: &[Mark]) -> Outcome {
        self.await_marks(marks).and(if marks.is_empty() { self.note_idle_flush() } else { Ok(()) })
    }

    #[inline(always)]
    fn note_idle_flush(&self) -> Outcome {
        // A count that another thread overwrites only moves the next turn.
        let count = self.idle_flushes.load(Relaxed) + 1;
        let is_due = count >= FLUSHES_PER_TURN[usize::from(waiting::is_on())];
        self.idle_flushes.store(if is_due { 0 } else { count }, Relaxed);
        if is_due {
            self.below.library().progress();
        }
        Ok(())
    }
}

/// Defines entries of the module, whose last argument is the window.
macro_rules! entries {
    ($(fn $entry:ident($($name:ident: $kind:ty),*) = |$module:ident| $body:expr;)*) => {$(
        pub unsafe extern "C" fn $entry($($name: $kind,)* win: *mut Win) -> c_int {
            // SAFETY: called through the module.
            let $module = unsafe { Module::of(win) };
            code($body)
        }
    )*};
}

entries! {
    fn fence(mode: c_int) = |module| {
        // All ranks give these two alike, and together they leave nothing to wait for.
        let is_idle = mode & MODE_NO_PRECEDE != 0 && mode & MODE_NO_SUCCEED != 0;
        let fenced = module.until(|view| view.fence(mode & MODE_NO_SUCCEED != 0));
        fenced.and_then(|()| if is_idle { Ok(()) } else { module.drain_and_meet() })
    };
    fn complete() = |module| {
        let drained = module.drain_all(Drain::Remote);
        module.until(|view| view.complete()).and(drained)
    };
    fn wait() = |module| module.until(|view| view.wait());
    fn lock(kind: c_int, rank: c_int, mode: c_int) = |module| {
        let lock = if kind == LOCK_EXCLUSIVE { Lock::Exclusive } else { Lock::Shared };
        module.rank(rank).and_then(|rank| module.lock(rank, Some(lock).filter(|_| mode & MODE_NO_CHECK == 0)))
    };
    fn unlock(rank: c_int) = |module| module.rank(rank).and_then(|rank| module.unlock(rank));
    fn lock_all(mode: c_int) = |module| {
        let own = module.prepare_to_lock().and_then(|()| module.until(|view| view.lock_all(mode & MODE_NO_CHECK == 0)));
        own.and_then(|own| module.until(|view| view.await_near_lock(own)))
    };
    fn unlock_all() = |module| module.until(|view| view.unlock_all().map(|()| view.drain_all(Drain::Remote))).and_then(|marks| module.await_any(&marks));
    fn flush(rank: c_int) = |module| module.flush::<false>(rank);
    fn flush_local(rank: c_int) = |module| module.flush::<true>(rank);
    fn flush_all() = |module| module.flush_all(Drain::Remote);
    fn flush_local_all() = |module| module.flush_all(Drain::Local);
    fn sync() = |module| {
        std::sync::atomic::fence(SeqCst);
        // A program that polls its own window this way is waiting for a request that only progress serves.
        module.below.run(|engine| Ok(engine.progress())).map_err(|error| module.below.fail(&error)).and_then(|_| module.note_idle_flush())
    };
}

pub unsafe extern "C" fn start(group: *mut Group, mode: c_int, win: *mut Win) -> c_int {
    // SAFETY: called through the module, with a group.
    let (module, targets) = unsafe { (Module::of(win), Module::of(win).ranks_of(group)) };
    code(targets.and_then(|targets| {
        module.until(|view| view.start(&targets))?;
        let mut awaited = targets.into_iter().filter(|_| mode & MODE_NO_CHECK == 0);
        awaited.try_for_each(|target| module.until(|view| view.await_post(target)))
    }))
}

pub unsafe extern "C" fn post(group: *mut Group, mode: c_int, win: *mut Win) -> c_int {
    // SAFETY: called through the module, with a group.
    let (module, origins) = unsafe { (Module::of(win), Module::of(win).ranks_of(group)) };
    code(origins.and_then(|origins| {
        module.until(|view| view.post(origins.len()))?;
        let mut waiting = origins.into_iter().filter(|_| mode & MODE_NO_CHECK == 0);
        waiting.try_for_each(|origin| module.until(|view| view.announce_post(origin)))
    }))
}

pub unsafe extern "C" fn test(win: *mut Win, has_ended: *mut c_int) -> c_int {
    // SAFETY: called through the module.
    let module = unsafe { Module::of(win) };
    module.below.library().progress();
    let outcome = module.until(|view| match view.wait() {
        Err(Refusal::Busy) => Ok(false),
        outcome => outcome.map(|()| true),
    });
    // SAFETY: the flag is the application's.
    code(outcome.map(|flag| unsafe { *has_ended = flag.into() }))
}
