//! A communicator's shared memory on this host, and how a rank waits for a word in it.

use super::library::Library;
use crate::base::span::Span;
use crate::collective::{Memory, Waiting};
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
/// With threads it yields after this many turns, as the thread that would end its wait may need the core.
const TURNS_BEFORE_YIELDING: u32 = 32;

pub struct Segment {
    bytes: Span,
    bare_looks: u32,
    has_threads: bool,
    library: &'static Library,
    memory: SharedMemory,
}

#[derive(Default)]
pub struct Wait {
    looks: u32,
    first_sleep: Option<Instant>,
}

impl Segment {
    /// # Safety
    /// It may wait only within an MPI call.
    pub unsafe fn new(library: &'static Library, memory: SharedMemory, has_threads: bool) -> Self {
        let bare_looks = if waiting::is_on() { 0 } else { BARE_LOOKS };
        Self { bytes: memory.span(), bare_looks, has_threads, library, memory }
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
    fn make_progress(&self, wait: &mut Wait) -> bool {
        // SAFETY: the promise of `new`'s caller.
        let done = unsafe { serving::member() }.and_then(|member| member.try_run(|engine| engine.progress()));
        if waiting::is_on() {
            if done.is_some_and(|done| done > 0) {
                *wait = Wait::default();
            }
            // When it finds nothing to do, this yields the core.
            self.library.base.progress();
            return waiting::is_time_to_sleep(wait.looks, wait.first_sleep.is_some());
        }
        if wait.looks.is_multiple_of(POLLS_PER_TURN) {
            self.library.base.progress();
            if wait.looks > TURNS_BEFORE_YIELDING * POLLS_PER_TURN {
                wait.looks -= POLLS_PER_TURN;
                self.has_threads.then(std::thread::yield_now);
            }
        }
        false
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
    fn pause(&self, wait: &mut Wait) -> bool {
        wait.looks += 1;
        if wait.looks > self.bare_looks {
            return self.make_progress(wait);
        }
        std::hint::spin_loop();
        false
    }

    fn sleep(&self, wait: &mut Wait, word: usize, seen: u64) {
        let waited = wait.first_sleep.get_or_insert_with(Instant::now).elapsed();
        let also = Some((self.futex(word), seen as u32));
        // SAFETY: the promise of `new`'s caller.
        if let Some(member) = unsafe { serving::member() } {
            member.try_run(|engine| engine.doze(waited, waiting::longest_sleep(waited), also));
        }
        wait.looks = 0;
    }

    #[cold]
    fn wake(&self, word: usize) {
        // If the kernel refuses, the sleepers still wake when their time is up.
        let _ = futex::wake(self.futex(word), futex::Flags::empty(), i32::MAX as u32);
    }
}
