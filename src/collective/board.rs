//! The control words and buffers through which the *members*, the ranks of one host, pass data.
//!
//! All members number the *steps* of their operations alike. In a step a member may *post* once: it fills its slot or
//! its buffer for that step, and then stores the step's number in the slot. Each member also shows how far it has read.
//! A writer looks at that only when it must reuse a slot or a buffer, so no barrier is needed to recycle them. While its
//! posts have the same few readers, it looks at those alone.

use super::traits::{Memory, Waiting};
use super::tree::{Domain, Tree};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Each member has a page of control words, so that it can lie in the member's NUMA domain. The banks follow them all.
pub const CONTROL: usize = 4096;
/// The page begins with the first step that the member has not finished reading. Processors fetch cache lines in pairs,
/// so the count of those who sleep on the page's words lies two lines further.
const FINISHED: usize = 0;
const SLEEPERS: usize = 128;
/// A slot holds the step's number, the `Call`, and data that is short enough. The first slot's place is the words above.
const SLOT: usize = 256;
const CALL: usize = 8;
const HEADER: usize = 16;
pub const LARGEST_IN_SLOT: usize = SLOT - HEADER;

#[derive(Clone, Copy)]
pub enum Kind {
    Barrier,
    Bcast,
    Reduce,
    Allgather,
    Alltoall,
}

/// What a member believes the operation to be. Readers compare it with their own, to catch a program that is wrong.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Call(u64);

impl Call {
    #[inline(always)]
    fn new(kind: Kind, len: usize) -> Self {
        Self((len as u64) << 3 | kind as u64)
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let names = ["a barrier", "a broadcast", "a reduction", "an allgather", "an alltoall"];
        let name = names.get(self.0 as usize & 7).unwrap_or(&"an unknown collective");
        if self.0 == 0 { write!(formatter, "{name}") } else { write!(formatter, "{name} of {} bytes", self.0 >> 3) }
    }
}

/// Who may read a post.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    All,
    One(usize),
    Children,
}

/// This member's latest posts, from `first_step` on, all of which have the same readers.
struct Series {
    readers: Readers,
    first_step: u64,
    /// The readers are known to have finished the steps before this one.
    oldest_in_use: u64,
}

pub struct Board<M> {
    memory: M,
    pub own: usize,
    pub members: usize,
    /// Signals and results travel along this tree.
    pub by_domain: Tree,
    /// Whether any member may sleep. If none does, posting needs no fence.
    has_sleepers: bool,
    call: Call,
    next_step: u64,
    /// Every other member is known to have finished reading the steps before this one.
    oldest_in_use: u64,
    series: Series,
}

impl<M: Memory + Waiting> Board<M> {
    pub const BANK: usize = M::BUFFERS as usize * M::BUFFER;

    /// Each member has a domain.
    pub fn new(memory: M, own: usize, domains: &[Domain], has_sleepers: bool) -> Self {
        const { assert!(M::BUFFERS <= M::SLOTS && (M::SLOTS as usize) < CONTROL / SLOT) };
        let (members, by_domain) = (domains.len(), Tree::by_domain(own, domains));
        let series = Series { readers: Readers::All, first_step: 1, oldest_in_use: 1 };
        Self { memory, own, members, by_domain, has_sleepers, call: Call(0), next_step: 1, oldest_in_use: 1, series }
    }

    pub fn segment_len(members: usize) -> usize {
        members * (CONTROL + Self::BANK)
    }

    /// Each member allocates its own pages, which puts them in its NUMA domain.
    pub fn populate_bank(&self) -> bool {
        self.memory.populate(self.bank(self.own)..self.bank(self.own + 1))
    }

    #[inline(always)]
    fn bank(&self, member: usize) -> usize {
        self.members * CONTROL + member * Self::BANK
    }

    #[inline(always)]
    fn slot(member: usize, step: u64) -> usize {
        member * CONTROL + (1 + step % M::SLOTS) as usize * SLOT
    }

    #[inline(always)]
    fn place(&self, member: usize, step: u64, len: usize) -> usize {
        debug_assert!(len <= M::BUFFER);
        if len <= LARGEST_IN_SLOT {
            return Self::slot(member, step) + HEADER;
        }
        // Two members trade banks each time round, so that each fills the lines that it has read last, and still holds.
        let owner = if self.members == 2 { member ^ (step / M::BUFFERS % 2) as usize } else { member };
        self.bank(owner) + (step % M::BUFFERS) as usize * M::BUFFER
    }

    pub fn next_step(&self) -> u64 {
        self.next_step
    }

    /// Starts an operation, and gives it steps. It must end with `finish` at the end of the range.
    #[inline(always)]
    pub fn begin(&mut self, kind: Kind, len: usize, steps: usize) -> Range<u64> {
        let first = self.next_step;
        (self.call, self.next_step) = (Call::new(kind, len), first + steps as u64);
        first..self.next_step
    }

    /// Waits until this member may post in the step, and gives the room for its data.
    #[inline(always)]
    pub fn room(&mut self, step: u64, len: usize, readers: Readers) -> Span {
        if readers != self.series.readers {
            self.series = Series { readers, first_step: step, oldest_in_use: 0 };
        }
        let depth = if len <= LARGEST_IN_SLOT { M::SLOTS } else { M::BUFFERS };
        if self.oldest_in_use + depth <= step {
            self.wait_for_readers(step - depth + 1);
        }
        self.memory.to_write(self.place(self.own, step, len), len)
    }

    #[inline(never)]
    fn wait_for_readers(&mut self, needed: u64) {
        let Series { readers, first_step, oldest_in_use } = self.series;
        let finished = |member: usize| (member != self.own).then_some(member * CONTROL + FINISHED);
        match if self.oldest_in_use < first_step { Readers::All } else { readers } {
            _ if oldest_in_use >= needed => {}
            Readers::All => self.oldest_in_use = self.wait_until((0..self.members).filter_map(finished), needed),
            Readers::One(member) => self.series.oldest_in_use = self.wait_until(finished(member).into_iter(), needed),
            Readers::Children => {
                let children = self.by_domain.children.iter().copied();
                self.series.oldest_in_use = self.wait_until(children.filter_map(finished), needed);
            }
        }
    }

    /// `room` must have been called for this step.
    #[inline(always)]
    pub fn post(&self, step: u64) {
        let slot = Self::slot(self.own, step);
        self.memory.store(slot + CALL, self.call.0, Relaxed);
        self.publish(slot, step);
    }

    /// Says that this member reads no step before this one again.
    #[inline(always)]
    pub fn finish(&self, step: u64) {
        self.publish(self.own * CONTROL + FINISHED, step);
    }

    #[inline(always)]
    fn publish(&self, word: usize, value: u64) {
        // Release pairs with the loads in `wait_until`, and covers both the data written and the data read.
        self.memory.store(word, value, Release);
        if self.has_sleepers {
            // The fence pairs with the one in `sleep_on`: either the sleeper sees the word, or it is seen here.
            self.memory.fence();
            if self.memory.load(self.own * CONTROL + SLEEPERS, Relaxed) != 0 {
                self.memory.wake(word);
            }
        }
    }

    /// Waits until these members have posted in the step. This member may be among them.
    #[inline(always)]
    pub fn wait_for(&self, members: impl Iterator<Item = usize> + Clone, step: u64) -> Result<()> {
        let slots = members.filter(|&member| member != self.own).map(|member| Self::slot(member, step));
        self.wait_until(slots.clone(), step);
        for slot in slots {
            let call = Call(self.memory.load(slot + CALL, Relaxed));
            if call != self.call {
                return Err(self.mismatch(call));
            }
        }
        Ok(())
    }

    #[cold]
    fn mismatch(&self, theirs: Call) -> Error {
        let own = self.call;
        Status::Truncated.because(format!("the ranks disagree: this one is in {own}, and another in {theirs}"))
    }

    /// What the member has posted. Its length must be the one that the member asked room for.
    #[inline(always)]
    pub fn posted(&self, member: usize, step: u64, len: usize) -> Span {
        self.memory.to_read(self.place(member, step, len), len)
    }

    /// Takes note that all members have begun the operation with this first step, and so have finished the earlier ones.
    #[inline(always)]
    pub fn note_all_began(&mut self, first_step: u64) {
        self.oldest_in_use = self.oldest_in_use.max(first_step);
    }

    /// Waits until each of the words is at least `needed`, and returns the least. Each look reads them all, so that
    /// their cache misses overlap.
    #[inline(always)]
    fn wait_until(&self, words: impl Iterator<Item = usize> + Clone, needed: u64) -> u64 {
        let mut wait = M::Wait::default();
        loop {
            let least = words.clone().map(|word| self.memory.load(word, Acquire)).fold(u64::MAX, u64::min);
            if least >= needed {
                return least;
            }
            let late = || words.clone().find(|&word| self.memory.load(word, Relaxed) < needed);
            if self.memory.pause(&mut wait, || late().map(|word| word / CONTROL)) && self.has_sleepers {
                late().into_iter().for_each(|word| self.sleep_on(&mut wait, word, needed));
            }
        }
    }

    #[cold]
    fn sleep_on(&self, wait: &mut M::Wait, word: usize, needed: u64) {
        let sleepers = word / CONTROL * CONTROL + SLEEPERS;
        self.memory.add(sleepers, 1);
        self.memory.fence();
        let seen = self.memory.load(word, Relaxed);
        if seen < needed {
            self.memory.sleep(wait, word, seen);
        }
        self.memory.add(sleepers, -1);
    }
}
