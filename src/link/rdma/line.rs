//! One queue pair of a connection, with its send-queue tokens, and the ids that completions come back with.

use super::Domain;
use super::control::has_reached;
use super::inflow::ReceiveQueue;
use crate::device::{Device, NewQp, Sge, Verb, Work};

const MOST_UNSIGNALLED: u32 = 32;
/// Tokens that only control messages may take.
pub const CONTROL_TOKENS: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Send,
    OwnBuffer,
    SharedBuffer,
    /// A send on a further rail, whose place stands for the queue pair.
    Rail,
}

/// From the top: the peer (27 bits; for a shared buffer, the adapter), the origin (2), the queue pair (3) and a number
/// (32), which is a buffer's index, or the count of requests posted on the queue pair.
#[derive(Clone, Copy)]
pub struct WorkId(pub u64);

impl WorkId {
    pub fn base(owner: usize, origin: Origin, qp: usize) -> Self {
        Self((owner as u64) << 37 | (origin as u64) << 35 | (qp as u64) << 32)
    }

    #[inline(always)]
    pub fn with(self, number: u32) -> u64 {
        self.0 | u64::from(number)
    }

    pub fn owner(self) -> usize {
        (self.0 >> 37) as usize
    }

    pub fn origin(self) -> Origin {
        [Origin::Send, Origin::OwnBuffer, Origin::SharedBuffer, Origin::Rail][(self.0 >> 35) as usize & 3]
    }

    pub fn qp(self) -> usize {
        (self.0 >> 32) as usize & 7
    }

    pub fn number(self) -> u32 {
        self.0 as u32
    }
}

pub struct QueuePair {
    pub handle: NewQp,
    id: WorkId,
    pub depth: u32,
    pub posted: u32,
    pub completed: u32,
    /// When `posted` reaches this, the request is signalled.
    next_signal: u32,
    signal_every: u32,
    /// The largest fragment that the peer's buffers take, or 0 if it has none on this queue pair.
    pub their_size: usize,
    pub rq: ReceiveQueue,
}

impl QueuePair {
    pub fn new(handle: NewQp, id: WorkId, depth: usize, rq: ReceiveQueue) -> Self {
        // So a queue that is half full always has a completion coming.
        let signal_every = (depth as u32 / 2 - 1).clamp(1, MOST_UNSIGNALLED);
        let depth = depth as u32;
        Self { handle, id, depth, posted: 0, completed: 0, next_signal: signal_every, signal_every, their_size: 0, rq }
    }

    /// Whether more than `kept` are free.
    #[inline(always)]
    pub fn has_token(&self, kept: u32) -> bool {
        self.posted.wrapping_sub(self.completed) + kept < self.depth
    }

    /// Frees the tokens up to this request, unless a later one has overtaken it.
    #[inline(always)]
    pub fn complete(&mut self, request: u32) {
        if has_reached(request, self.completed) {
            self.completed = request;
        }
    }

    /// Takes a token. A failure ends the connection at the next poll.
    #[inline(always)]
    pub fn post(&mut self, domain: &mut Domain<impl Device>, verb: Verb, sges: &[Sge], must_signal: bool) {
        self.posted = self.posted.wrapping_add(1);
        let signalled = must_signal || self.posted == self.next_signal;
        if signalled {
            self.next_signal = self.posted.wrapping_add(self.signal_every);
        }
        let inline = matches!((verb, sges), (Verb::Send | Verb::UrgentSend | Verb::Write(_), [only]) if only.len as usize <= self.handle.largest_inline);
        domain.counters.work_requests += 1;
        if let Err(error) =
            domain.device.post(self.handle.qp, Work { id: self.id.with(self.posted), verb, sges, inline, signalled })
        {
            domain.fail(self.id.owner(), error);
        }
    }
}
