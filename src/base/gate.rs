//! A lock that is free for the one thread that normally holds it.
//!
//! The host's thread enters with a plain store and load. A visitor (the service thread) pays for both sides: it
//! announces itself, has the kernel run a memory barrier on every thread of the process, and waits for the host to step
//! out. While any visitor is announced, everyone uses a real mutex. A host with many threads is treated as a visit that
//! never ends.
#![allow(unsafe_code)]

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;
use rustix::thread::{MembarrierCommand, membarrier};
use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};
use std::time::{Duration, Instant};

/// The protocol between host and visitor. Its two words and two barriers are methods so that loom can replace them.
trait Handover {
    fn inside(&self, order: Ordering) -> bool;
    fn set_inside(&self, inside: bool, order: Ordering);
    fn visitors(&self, order: Ordering) -> u32;
    fn add_visitors(&self, count: i32, order: Ordering);
    fn host_barrier(&self);
    fn visitor_barrier(&self);
    fn pause(&self);

    #[inline(always)]
    fn is_taken(&self) -> bool {
        self.visitors(Relaxed) != 0 || self.inside(Relaxed)
    }

    #[inline(always)]
    fn try_enter_unlocked(&self) -> bool {
        // A host with many threads returns here, and so never writes `inside`. So does a host that is already inside.
        if self.is_taken() {
            return false;
        }
        self.set_inside(true, Relaxed);
        self.host_barrier();
        // Acquire pairs with `end_visit`.
        let alone = self.visitors(Acquire) == 0;
        if !alone {
            self.leave_unlocked();
        }
        alone
    }

    #[inline(always)]
    fn leave_unlocked(&self) {
        // Release pairs with `begin_visit`.
        self.set_inside(false, Release);
    }

    fn begin_visit(&self) {
        self.add_visitors(1, SeqCst);
        self.visitor_barrier();
        while self.inside(Acquire) {
            self.pause();
        }
    }

    fn end_visit(&self) {
        self.add_visitors(-1, Release);
    }
}

#[derive(Default)]
struct Words {
    inside: AtomicU32,
    visitors: AtomicU32,
    /// Set once a visit that never ends has begun, after which nobody needs a barrier.
    always_locked: AtomicBool,
}

impl Handover for Words {
    /// This form takes two instructions fewer.
    #[inline(always)]
    fn is_taken(&self) -> bool {
        self.visitors.load(Relaxed) | self.inside.load(Relaxed) != 0
    }

    #[inline(always)]
    fn inside(&self, order: Ordering) -> bool {
        self.inside.load(order) != 0
    }

    #[inline(always)]
    fn set_inside(&self, inside: bool, order: Ordering) {
        self.inside.store(inside.into(), order);
    }

    #[inline(always)]
    fn visitors(&self, order: Ordering) -> u32 {
        self.visitors.load(order)
    }

    fn add_visitors(&self, count: i32, order: Ordering) {
        self.visitors.fetch_add(count as u32, order);
    }

    #[inline(always)]
    fn host_barrier(&self) {
        compiler_fence(SeqCst);
    }

    fn visitor_barrier(&self) {
        if !self.always_locked.load(Acquire) && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A sandbox has forbidden the call since start-up. Waiting works too, because no store stays unseen for a
            // scheduler tick.
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn pause(&self) {
        // Sleep rather than spin: the host may be waiting for this very core.
        std::thread::sleep(Duration::from_micros(10));
    }
}

pub struct Gate<T> {
    words: Words,
    mutex: RawMutex,
    /// This flag is read and written only under the mutex.
    is_poisoned: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the gate lets one thread at a time at the value, given the promise made to `new`.
unsafe impl<T: Send> Sync for Gate<T> {}

impl<T> Gate<T> {
    /// # Safety
    /// Until `allow_threads` has returned, calls of the `enter` functions and their guards must not overlap
    /// those of another thread.
    pub unsafe fn new(value: T) -> Self {
        let gate = Self {
            words: Words::default(),
            mutex: RawMutex::INIT,
            is_poisoned: false.into(),
            value: UnsafeCell::new(value),
        };
        if membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err() {
            gate.words.visitors.store(1, Relaxed);
            gate.words.always_locked.store(true, Relaxed);
        }
        gate
    }

    pub fn allow_threads(&self) {
        if !self.words.always_locked.load(Acquire) {
            self.words.begin_visit();
            self.words.always_locked.store(true, Release);
        }
    }

    /// Calling this twice on one thread panics, or deadlocks if the first call took the mutex.
    #[inline(always)]
    pub fn enter(&self) -> Guard<'_, T> {
        let locked = !self.words.try_enter_unlocked();
        if locked {
            self.lock_as_host();
        }
        Guard { gate: self, locked }
    }

    /// Enters only if that needs no mutex.
    #[inline(always)]
    pub fn enter_if_free(&self) -> Option<Guard<'_, T>> {
        self.words.try_enter_unlocked().then(|| Guard { gate: self, locked: false })
    }

    #[inline(always)]
    pub fn try_enter(&self) -> Option<Guard<'_, T>> {
        let locked = !self.words.try_enter_unlocked();
        (!locked || self.try_lock_as_host()).then(|| Guard { gate: self, locked })
    }

    #[inline(never)]
    fn try_lock_as_host(&self) -> bool {
        let is_locked = !self.words.inside(Relaxed) && self.mutex.try_lock();
        if is_locked {
            self.unwind_if_poisoned();
        }
        is_locked
    }

    #[inline(never)]
    fn lock_as_host(&self) {
        assert!(!self.words.inside(Relaxed), "the gate was entered twice");
        self.mutex.lock();
        self.unwind_if_poisoned();
    }

    /// The caller holds the mutex, which is released if this unwinds. It prints nothing, because the first panic has.
    fn unwind_if_poisoned(&self) {
        if self.is_poisoned.load(Relaxed) {
            drop(Guard { gate: self, locked: true });
            std::panic::resume_unwind(Box::new(()));
        }
    }

    /// Makes every later attempt to enter unwind, on any thread. Only the first call returns a guard.
    pub fn poison(&self) -> Option<Guard<'_, T>> {
        self.allow_threads();
        self.mutex.lock();
        let guard = Guard { gate: self, locked: true };
        (!self.is_poisoned.swap(true, Relaxed)).then_some(guard)
    }

    /// Waits until nobody is inside for a moment, and returns whether that came. If so, this thread holds no guard.
    pub fn falls_vacant_within(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        while self.words.inside(Relaxed) || self.mutex.is_locked() {
            if Instant::now() > deadline {
                return false;
            }
            self.words.pause();
        }
        true
    }

    /// Makes the host use the mutex until the visit is dropped. Any thread that holds no guard may call this.
    pub fn visit(&self) -> Visit<'_, T> {
        self.words.begin_visit();
        Visit(self)
    }
}

pub struct Visit<'a, T>(&'a Gate<T>);

impl<T> Visit<'_, T> {
    pub fn enter(&self) -> Guard<'_, T> {
        self.0.mutex.lock();
        self.0.unwind_if_poisoned();
        Guard { gate: self.0, locked: true }
    }
}

impl<T> Drop for Visit<'_, T> {
    fn drop(&mut self) {
        // The visit ends under the mutex, so that the host's next entry without it sees everything that was done under
        // it.
        self.0.mutex.lock();
        let _guard = Guard { gate: self.0, locked: true };
        self.0.words.end_visit();
    }
}

pub struct Guard<'a, T> {
    gate: &'a Gate<T>,
    locked: bool,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only one guard exists at a time.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: only one guard exists at a time.
        unsafe { &mut *self.gate.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn unlock(mutex: &RawMutex) {
            // SAFETY: the guard being dropped took the mutex.
            unsafe { mutex.unlock() }
        }
        if self.locked { unlock(&self.gate.mutex) } else { self.gate.words.leave_unlocked() }
    }
}

#[cfg(test)]
mod tests;
