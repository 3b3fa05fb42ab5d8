//! Released address ranges on their way to the cache.
//!
//! Reports come from inside munmap and the like, perhaps under the allocator's lock, so they neither allocate nor wait.

use crate::base::ticker::Ticker;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex};

const SLOTS: usize = 256;
/// Released pages stay pinned until their reports are read. For fewer bytes than this, no thread is woken to do that.
const BYTES_WORTH_A_TICK: usize = 16 << 20;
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
    unread_bytes: AtomicUsize,
    /// The reader's ticker, and the process that it belongs to.
    ticker: Mutex<Option<(u32, Arc<Ticker>)>>,
}

impl Releases {
    pub const fn new() -> Self {
        let slots = [const { Slot { state: AtomicU8::new(FREE), start: AtomicUsize::new(0), end: AtomicUsize::new(0) } };
            SLOTS];
        let [has_reader, has_news, overflowed] = [const { AtomicBool::new(false) }; 3];
        Self { has_reader, has_news, overflowed, slots, unread_bytes: AtomicUsize::new(0), ticker: Mutex::new(None) }
    }

    pub fn report(&self, addresses: Range<usize>) {
        let len = addresses.len().min(BYTES_WORTH_A_TICK);
        self.record(addresses);
        if self.unread_bytes.fetch_add(len, Relaxed) >= BYTES_WORTH_A_TICK - len
            && let Ok(Some((process, ticker))) = self.ticker.try_lock().as_deref()
            && *process == std::process::id()
        {
            ticker.arm();
        }
    }

    fn record(&self, addresses: Range<usize>) {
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
    /// Has the ticker armed whenever much has been released since the last `drain`.
    pub fn set_ticker(&mut self, ticker: Option<Arc<Ticker>>) {
        if let Ok(mut slot) = self.0.ticker.lock() {
            *slot = ticker.map(|ticker| (std::process::id(), ticker));
        }
    }

    pub fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        let Releases { has_news, overflowed, slots, unread_bytes, .. } = self.0;
        if !has_news.load(SeqCst) || !has_news.swap(false, SeqCst) {
            return;
        }
        unread_bytes.store(0, Relaxed);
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
        self.set_ticker(None);
        self.0.has_reader.store(false, SeqCst);
    }
}
