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
    has_reader: AtomicBool,
    has_news: AtomicBool,
    /// A report found no slot, so any address may have been released.
    overflowed: AtomicBool,
    slots: [Slot; SLOTS],
}

impl Releases {
    pub const fn new() -> Self {
        let slots = [const { Slot { state: AtomicU8::new(FREE), start: AtomicUsize::new(0), end: AtomicUsize::new(0) } };
            SLOTS];
        let [has_reader, has_news, overflowed] = [const { AtomicBool::new(false) }; 3];
        Self { has_reader, has_news, overflowed, slots }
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

    /// Each report is read once, so a second cache would miss some. It happens when an engine is abandoned after a panic.
    pub fn only_reader(&'static self) -> Option<Reader> {
        (!self.has_reader.swap(true, SeqCst)).then(|| Reader(self))
    }
}

pub struct Reader(&'static Releases);

impl Reader {
    pub fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        let Releases { has_news, overflowed, slots, .. } = self.0;
        if !has_news.load(SeqCst) || !has_news.swap(false, SeqCst) {
            return;
        }
        if overflowed.swap(false, SeqCst) {
            released(0..usize::MAX);
        }
        for slot in slots.iter().filter(|slot| slot.state.load(Acquire) == READY) {
            let addresses = slot.start.load(Relaxed)..slot.end.load(Relaxed);
            slot.state.store(FREE, Release);
            released(addresses);
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.has_reader.store(false, SeqCst);
    }
}
