//! Holding back a caller that starts work faster than peers take it, so that queues do not grow with its haste.

use super::{Engine, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

type State = super::State<System>;

/// The limit on one-sided operations to all peers, including those whose callback has not run. Each takes about 250 bytes.
const MOST_OPERATIONS: usize = 4096;
/// The limit on the bytes of messages that have been copied to wait for room.
const MOST_COPIED: usize = 16 << 20;
/// A caller whose peers take nothing for this long may queue as much again. Its call is not one that may wait for a
/// peer, which might be stopped, or be waiting for the caller by other means.
const PATIENCE: Duration = Duration::from_secs(1);

/// Whether the caller allows its completion and receive callbacks to run while it waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callbacks {
    Run,
    Wait,
}

/// How much callers may queue beyond a limit, after stalls. It lapses once the queue is within the limit again.
#[derive(Default)]
pub struct Allowances {
    operations: AtomicUsize,
    copied: AtomicUsize,
}

impl Engine {
    #[inline(always)]
    pub fn make_room_for_operation(&self, callbacks: Callbacks) {
        let level = move |state: &State| match callbacks {
            Callbacks::Run => state.events.operations + state.events.completions_waiting(),
            Callbacks::Wait => state.events.operations,
        };
        self.make_room(level, MOST_OPERATIONS, &self.allowances.operations, callbacks);
    }

    /// Callbacks may run.
    #[inline(always)]
    pub fn make_room_for_copy(&self) {
        self.make_room(|state| state.pool.bytes(), MOST_COPIED, &self.allowances.copied, Callbacks::Run);
    }

    #[inline(always)]
    fn make_room(&self, level: impl Fn(&State) -> usize, limit: usize, allowance: &AtomicUsize, callbacks: Callbacks) {
        let now = level(&self.enter());
        if now >= limit + allowance.load(Relaxed) {
            self.hold_back(&level, limit, allowance, callbacks);
        } else if now < limit && allowance.load(Relaxed) != 0 {
            allowance.store(0, Relaxed);
        }
    }

    #[cold]
    fn hold_back(&self, level: &dyn Fn(&State) -> usize, limit: usize, allowance: &AtomicUsize, callbacks: Callbacks) {
        // A callback must not block, and nothing that waits for another callback would end.
        if self.enter().is_delivering() {
            return;
        }
        let has_fallen = |state: &mut State| level(state) < limit + allowance.load(Relaxed);
        let deadline = Instant::now() + PATIENCE;
        let has_room = match callbacks {
            Callbacks::Run => self.block(Some(deadline), has_fallen),
            Callbacks::Wait => self.block_quietly(deadline, has_fallen),
        };
        if !has_room {
            allowance.store(level(&self.enter()), Relaxed);
        }
    }

    /// Moves queued work until `finished` or the deadline, and returns which. It runs no callback.
    fn block_quietly(&self, deadline: Instant, finished: impl Fn(&mut State) -> bool) -> bool {
        while Instant::now() < deadline {
            let mut state = self.enter();
            state.polls += 1;
            let done = state.advance_one_sided();
            state.activity += done as u64;
            if finished(&mut state) {
                return true;
            }
            drop(state);
            if done == 0 {
                std::thread::yield_now();
            }
        }
        false
    }
}
