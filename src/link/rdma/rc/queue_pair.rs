//! One queue pair of a connection, with its send-queue tokens and the credits of its receive queue.

use crate::device::{Device, NewQp, Sge, Verb, Work};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::nic::receive_pool::Buffers;
use crate::link::rdma::nic::work_id::WorkId;
use crate::link::rdma::wire::header::has_reached;

const MOST_UNSIGNALLED: u32 = 32;
/// Tokens that only control messages may take.
pub const CONTROL_TOKENS: u32 = 2;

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

#[derive(Default)]
pub struct ReceiveQueue {
    /// `None` on a shared queue, and on a queue pair where only the peer has a queue.
    pub own: Option<Buffers>,
    pub size: usize,
    pub share: u16,
    /// What the share can grow to.
    pub most: u16,
    /// Credits given and not yet seen used.
    pub granted: u16,
    /// Credits not yet given.
    pub due: u16,
    pub batch: u16,
    /// 0 for half of the share.
    pub window: u16,
}

impl ReceiveQueue {
    pub(super) fn window(&self) -> u16 {
        if self.window > 0 { self.window } else { (self.share / 2).max(1) }
    }

    pub fn is_shared(&self) -> bool {
        self.own.is_none() && self.most > 0
    }
}
