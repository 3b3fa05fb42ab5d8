//! The words that guard one rank's part of a window, which the ranks of a host share if they map that part.
//!
//! Accumulates must be atomic element by element. A single word gets that from the processor. Anything else takes a
//! mutex, and works with plain vectors. The two ways do not exclude each other, so the first use of the mutex ends the
//! other way for good. A window of counters or of locks thus never takes a mutex.

use crate::base::cpu::CACHE_LINE;
use crate::base::span::Span;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Each rank has three lines: MPI's lock, the mutex with its flag, and its own announcement.
pub const CONTROL_BYTES: usize = 3 * CACHE_LINE;
const MUTEX: usize = CACHE_LINE;
const NEEDS_MUTEX: usize = CACHE_LINE + 8;
const ANNOUNCEMENT: usize = 2 * CACHE_LINE;

const EXCLUSIVE: u64 = 1 << 63;
/// The owner has a queue of ranks that wait for the lock, and must hear when it is released.
const QUEUED: u64 = 1 << 62;

const SPINS: u32 = 256;
const YIELDS: u32 = 64;
const NAP: Duration = Duration::from_micros(100);

/// The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Lock {
    Shared = 1,
    Exclusive = 2,
}

impl Lock {
    fn amount(self) -> u64 {
        if self == Self::Exclusive { EXCLUSIVE } else { 1 }
    }
}

/// The control lines of all ranks that map a window. A rank's place among them is its *slot*.
#[derive(Clone, Copy)]
pub struct Controls {
    pub lines: Span,
    pub own: usize,
    /// A rank that holds a mutex for this long has died or been stopped.
    pub patience: Duration,
}

impl Controls {
    #[inline(always)]
    fn with_word<T>(&self, slot: usize, offset: usize, action: impl FnOnce(&AtomicU64) -> T) -> T {
        action(self.lines.skip(slot * CONTROL_BYTES + offset).take(8).as_atomic_u64().expect("the slot has lines"))
    }

    /// Only the owner may take the lock past its queue, which it does for those in the queue.
    pub fn try_lock(&self, slot: usize, lock: Lock, passes_the_queue: bool) -> bool {
        let obstacles =
            if lock == Lock::Shared { EXCLUSIVE } else { !QUEUED } | if passes_the_queue { 0 } else { QUEUED };
        let take = |word| (word & obstacles == 0).then(|| word + lock.amount());
        self.with_word(slot, 0, |word| word.fetch_update(AcqRel, Acquire, take).is_ok())
    }

    /// Returns whether the owner must hear of it, or `None` if no such lock was held.
    pub fn unlock(&self, slot: usize, lock: Lock) -> Option<bool> {
        let held = if lock == Lock::Shared { QUEUED - 1 } else { EXCLUSIVE };
        let release = |word| (word & held != 0).then(|| word - lock.amount());
        self.with_word(slot, 0, |word| word.fetch_update(AcqRel, Acquire, release).ok()).map(|old| old & QUEUED != 0)
    }

    pub fn set_queued(&self, is_queued: bool) {
        self.with_word(self.own, 0, |word| match is_queued {
            true => word.fetch_or(QUEUED, AcqRel),
            false => word.fetch_and(!QUEUED, AcqRel),
        });
    }
}

/// The protocol between the two ways of accumulating. Its accesses are methods so that loom can replace them.
pub trait Exclusion {
    fn own_slot(&self) -> usize;
    fn slots(&self) -> usize;
    fn load(&self, slot: usize, offset: usize, order: Ordering) -> u64;
    fn store(&self, slot: usize, offset: usize, value: u64, order: Ordering);
    /// Changes the word from 0 to 1, and returns whether it did.
    fn claim(&self, slot: usize, offset: usize, order: Ordering) -> bool;
    fn barrier(&self);
    /// Returns `false` if it has given up.
    fn wait_until(&self, condition: impl Fn() -> bool) -> bool;

    /// Runs a processor's atomic on the slot's memory, unless that memory needs the mutex. Returns whether it did.
    #[inline(always)]
    fn without_mutex(&self, slot: usize, atomic: impl FnOnce()) -> bool {
        if self.load(slot, NEEDS_MUTEX, Relaxed) != 0 {
            return false;
        }
        self.store(self.own_slot(), ANNOUNCEMENT, slot as u64 + 1, Release);
        self.barrier();
        let is_allowed = self.load(slot, NEEDS_MUTEX, Relaxed) == 0;
        if is_allowed {
            atomic();
        }
        self.store(self.own_slot(), ANNOUNCEMENT, 0, Release);
        is_allowed
    }

    /// Returns `false`, without having run the action, if another rank does not let go.
    #[inline(always)]
    fn with_mutex(&self, slot: usize, action: impl FnOnce()) -> bool {
        while !self.claim(slot, MUTEX, Acquire) {
            if !self.wait_until(|| self.load(slot, MUTEX, Relaxed) == 0) {
                return false;
            }
        }
        if self.load(slot, NEEDS_MUTEX, Relaxed) == 0 {
            self.store(slot, NEEDS_MUTEX, 1, Relaxed);
            self.barrier();
            let has_left = |other| self.wait_until(|| self.load(other, ANNOUNCEMENT, Acquire) != slot as u64 + 1);
            if !(0..self.slots()).all(has_left) {
                return false;
            }
        }
        action();
        self.store(slot, MUTEX, 0, Release);
        true
    }
}

impl Exclusion for Controls {
    #[inline(always)]
    fn own_slot(&self) -> usize {
        self.own
    }

    #[inline(always)]
    fn slots(&self) -> usize {
        self.lines.len() / CONTROL_BYTES
    }

    #[inline(always)]
    fn load(&self, slot: usize, offset: usize, order: Ordering) -> u64 {
        self.with_word(slot, offset, |word| word.load(order))
    }

    #[inline(always)]
    fn store(&self, slot: usize, offset: usize, value: u64, order: Ordering) {
        self.with_word(slot, offset, |word| word.store(value, order))
    }

    #[inline(always)]
    fn claim(&self, slot: usize, offset: usize, order: Ordering) -> bool {
        self.with_word(slot, offset, |word| word.compare_exchange(0, 1, order, Relaxed).is_ok())
    }

    #[inline(always)]
    fn barrier(&self) {
        std::sync::atomic::fence(SeqCst);
    }

    #[cold]
    fn wait_until(&self, condition: impl Fn() -> bool) -> bool {
        let (mut turns, mut start) = (0, None);
        while !condition() {
            turns += 1;
            if turns < SPINS {
                std::hint::spin_loop();
            } else if turns < SPINS + YIELDS {
                // The holder may be waiting for this very core.
                std::thread::yield_now();
            } else if start.get_or_insert_with(Instant::now).elapsed() < self.patience {
                std::thread::sleep(NAP);
            } else {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests;
