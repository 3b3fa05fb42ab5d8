//! A communicator's shared memory on this host, and how a rank waits for a word in it.

use super::library::Library;
use crate::base::span::Span;
use crate::collective::{Memory, Waiting};
use crate::engine::{AwaitedRank, Engine};
use crate::link::shm::shared::SharedMemory;
use crate::ompi::{serving, waiting};
use rustix::thread::futex;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Instant;

/// A rank with a core of its own looks this often before it starts to poll the engine too.
const BARE_LOOKS: u32 = 8;
/// It gives the rest of Open MPI a turn after this many polls.
const POLLS_PER_TURN: u32 = 64;
/// After this many turns a wait is long. It then shows in `ferrule inspect`, and with threads it yields, as the thread
/// that would end it may need the core.
const TURNS_OF_A_LONG_WAIT: u32 = 32;

pub struct Segment {
    bytes: Span,
    bare_looks: u32,
    has_threads: bool,
    library: &'static Library,
    memory: SharedMemory,
    communicator: u32,
    /// Each member's rank.
    ranks: Box<[u32]>,
}

#[derive(Default)]
pub struct Wait {
    looks: u32,
    first_sleep: Option<Instant>,
    shown: Option<AwaitedRank>,
}

impl Wait {
    #[cold]
    fn show(&mut self, awaited: Option<AwaitedRank>) {
        let earlier = std::mem::replace(&mut self.shown, awaited);
        if earlier != awaited {
            with_engine(|engine| engine.note_awaited_rank(earlier, awaited));
        }
    }
}

impl Drop for Wait {
    #[inline(always)]
    fn drop(&mut self) {
        if self.shown.is_some() {
            self.show(None);
        }
    }
}

#[inline(always)]
fn with_engine<T>(action: impl FnOnce(&Engine) -> T) -> Option<T> {
    // SAFETY: only a segment that waits gets here, which `Segment::new`'s caller has promised to be within an MPI call.
    unsafe { serving::member() }?.try_run(action)
}

impl Segment {
    /// # Safety
    /// It may wait only within an MPI call.
    pub unsafe fn new(
        library: &'static Library,
        memory: SharedMemory,
        communicator: u32,
        ranks: Box<[u32]>,
        has_threads: bool,
    ) -> Self {
        let bare_looks = if waiting::is_on() { 0 } else { BARE_LOOKS };
        Self { bytes: memory.span(), bare_looks, has_threads, library, memory, communicator, ranks }
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.bytes.len());
        // SAFETY: the word is aligned, and lies in the mapping, which is whole pages and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.bytes.start().add(offset).cast()) }
    }

    /// A futex has 32 bits. The lower half of a word changes whenever the word does, as steps come one by one.
    fn futex(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the machine is little-endian, and only the kernel reads through the result.
        unsafe { AtomicU32::from_ptr(self.word(offset).as_ptr().cast()) }
    }

    #[inline(never)]
    fn make_progress(&self, wait: &mut Wait, late: &dyn Fn() -> Option<usize>) -> bool {
        let done = with_engine(Engine::progress).unwrap_or(0);
        if waiting::is_on() && done > 0 {
            (wait.looks, wait.first_sleep) = (0, None);
        } else if waiting::is_on() || wait.looks.is_multiple_of(POLLS_PER_TURN) {
            // On an oversubscribed host this yields the core, unless it finds work.
            self.library.base.progress();
        }
        let sleeps = waiting::is_on() && waiting::is_time_to_sleep(wait.looks, wait.first_sleep.is_some());
        if sleeps || wait.looks > TURNS_OF_A_LONG_WAIT * POLLS_PER_TURN {
            wait.show(late().map(|member| AwaitedRank { communicator: self.communicator, rank: self.ranks[member] }));
            wait.looks = if sleeps { 0 } else { wait.looks - POLLS_PER_TURN };
            if self.has_threads && !sleeps {
                std::thread::yield_now();
            }
        }
        sleeps
    }
}

impl Memory for Segment {
    #[inline(always)]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline(always)]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn add(&self, word: usize, amount: i64) {
        self.word(word).fetch_add(amount as u64, Ordering::Relaxed);
    }

    #[inline(always)]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    fn to_read(&self, offset: usize, len: usize) -> Span {
        self.bytes.part(offset, len).expect("it lies in the segment")
    }

    #[inline(always)]
    fn to_write(&self, offset: usize, len: usize) -> Span {
        self.to_read(offset, len)
    }

    fn populate(&self, range: Range<usize>) -> bool {
        self.memory.populate(range).is_ok()
    }
}

impl Waiting for Segment {
    type Wait = Wait;

    #[inline(always)]
    fn pause(&self, wait: &mut Wait, late: impl Fn() -> Option<usize>) -> bool {
        wait.looks += 1;
        if wait.looks > self.bare_looks {
            return self.make_progress(wait, &late);
        }
        std::hint::spin_loop();
        false
    }

    fn sleep(&self, wait: &mut Wait, word: usize, seen: u64) {
        let waited = wait.first_sleep.get_or_insert_with(Instant::now).elapsed();
        let also = Some((self.futex(word), seen as u32));
        with_engine(|engine| engine.doze(waited, waiting::longest_sleep(waited), also));
    }

    #[cold]
    fn wake(&self, word: usize) {
        // If the kernel refuses, the sleepers still wake when their time is up.
        let _ = futex::wake(self.futex(word), futex::Flags::empty(), i32::MAX as u32);
    }
}
