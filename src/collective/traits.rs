//! What the protocols need of their caller.

use crate::base::error::Result;
use crate::base::span::Span;
use std::ops::Range;
use std::sync::atomic::Ordering;

/// The zeroed segment that the ranks of one host share. Words and bytes are named by their offsets.
pub trait Memory {
    /// Each rank has this many slots, and a bank of this many buffers of this size. Only tests choose others.
    const SLOTS: u64 = 15;
    const BUFFERS: u64 = 8;
    const BUFFER: usize = 32 << 10;

    fn load(&self, word: usize, order: Ordering) -> u64;
    fn store(&self, word: usize, value: u64, order: Ordering);
    fn add(&self, word: usize, amount: i64);
    /// A sequentially consistent fence.
    fn fence(&self);
    fn to_read(&self, offset: usize, len: usize) -> Span;
    fn to_write(&self, offset: usize, len: usize) -> Span;
    /// Allocates the pages of a range, and returns whether there were enough.
    fn populate(&self, range: Range<usize>) -> bool;
}

/// How a rank waits for a word of the segment.
pub trait Waiting {
    /// The state of one wait.
    type Wait: Default;

    /// Is called after each look in vain, to make progress on other work. Returns whether it is time to sleep.
    /// `late` finds a member that is still awaited.
    fn pause(&self, wait: &mut Self::Wait, late: impl Fn() -> Option<usize>) -> bool;
    /// Sleeps unless the word has changed. It may end early.
    fn sleep(&self, wait: &mut Self::Wait, word: usize, seen: u64);
    fn wake(&self, word: usize);
}

/// Messages between the ranks of the communicator, which arrive in order.
pub trait Network {
    /// Sends to one rank and receives from one at the same time, and waits for both.
    fn exchange(&self, send: Option<(usize, Span)>, receive: Option<(usize, Span)>) -> Result<()>;

    fn send(&self, rank: usize, data: Span) -> Result<()> {
        self.exchange(Some((rank, data)), None)
    }

    fn receive(&self, rank: usize, room: Span) -> Result<()> {
        self.exchange(None, Some((rank, room)))
    }
}

/// An associative operation on packed elements.
pub trait Operation {
    /// The bytes of one element, which must not be 0.
    fn element(&self) -> usize;
    fn is_commutative(&self) -> bool;
    /// Replaces each element of `right` by the result of the two. `left` comes from the lower ranks.
    fn combine(&self, left: Span, right: Span);
}
