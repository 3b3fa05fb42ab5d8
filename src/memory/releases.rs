//! Released address ranges on their way to the cache.
//!
//! Reports come from inside munmap and the like, perhaps under the allocator's lock, so they neither allocate nor wait.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

const SLOTS: usize = 256;
const FREE: u8 = 0;
const BEING_WRITTEN: u8 = 1;
const READY: u8 = 2;

struct Slot {
    state: AtomicU8,
    start: AtomicUsize,
    end: AtomicUsize,
}

pub struct Releases {
    has_news: AtomicBool,
    /// A report found no slot, so any address may have been released.
    overflowed: AtomicBool,
    slots: [Slot; SLOTS],
}

impl Releases {
    pub const fn new() -> Self {
        let slots = [const { Slot { state: AtomicU8::new(FREE), start: AtomicUsize::new(0), end: AtomicUsize::new(0) } };
            SLOTS];
        Self { has_news: AtomicBool::new(false), overflowed: AtomicBool::new(false), slots }
    }

    pub fn report(&self, addresses: Range<usize>) {
        let claim = |slot: &&Slot| slot.state.compare_exchange(FREE, BEING_WRITTEN, Acquire, Relaxed).is_ok();
        let Some(slot) = (!self.overflowed.load(SeqCst)).then(|| self.slots.iter().find(claim)).flatten() else {
            return self.report_everything();
        };
        slot.start.store(addresses.start, Relaxed);
        slot.end.store(addresses.end, Relaxed);
        slot.state.store(READY, Release);
        self.has_news.store(true, SeqCst);
    }

    pub fn report_everything(&self) {
        self.overflowed.store(true, SeqCst);
        self.has_news.store(true, SeqCst);
    }

    /// For one thread at a time.
    pub fn drain(&self, released: &mut dyn FnMut(Range<usize>)) {
        if !self.has_news.load(SeqCst) || !self.has_news.swap(false, SeqCst) {
            return;
        }
        if self.overflowed.swap(false, SeqCst) {
            released(0..usize::MAX);
        }
        for slot in self.slots.iter().filter(|slot| slot.state.load(Acquire) == READY) {
            let addresses = slot.start.load(Relaxed)..slot.end.load(Relaxed);
            slot.state.store(FREE, Release);
            released(addresses);
        }
    }
}
