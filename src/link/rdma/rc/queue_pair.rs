//! One queue pair of a connection, with its send-queue tokens and the credits of its receive queue.

use crate::device::{Device, NewQp, Sge, Verb, Work};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::nic::receive_pool::Buffers;
use crate::link::rdma::nic::work_id::WorkId;
use crate::link::rdma::wire::header::has_reached;

const MOST_UNSIGNALLED: u32 = 32;
/// A token stands for a free entry of the send queue. Only control messages may take the last so many.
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

    /// Whether more than `kept` tokens are free.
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

    /// Posts a work request, which takes a token. A failure ends the connection at the next poll.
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
    /// The queue pair's own receive buffers. It has none if it uses a shared queue, or if only the peer receives on it.
    pub own: Option<Buffers>,
    pub size: usize,
    pub share: u16,
    /// The most buffers that the peer's share can grow to.
    pub most: u16,
    /// The credits that the peer has been given and has not been seen to use.
    pub granted: u16,
    /// The credits that the peer has yet to be given.
    pub due: u16,
    pub batch: u16,
    /// How many credits gather before a message is sent only for them. 0 stands for half of the share.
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
