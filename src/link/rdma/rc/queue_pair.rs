//! The queue pairs of a connection, each with its send-queue tokens and its credits.

use super::receive_queue::ReceiveQueue;
use crate::device::{Device, NewQp, Sge, Verb, Work};
use crate::link::rdma::iface::Iface;
use crate::link::rdma::nic::{Buffer, Reservation, WorkId};
use crate::link::rdma::wire::header::has_reached;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

const MOST_UNSIGNALLED: u32 = 32;
/// A token stands for a free entry of the send queue. Only control messages may take the last so many.
pub const CONTROL_TOKENS: u32 = 2;

pub struct QueuePair {
    pub handle: NewQp,
    pub adapter: usize,
    pub id: WorkId,
    pub reservation: Reservation,
    pub is_connected: bool,
    depth: u32,
    posted: u32,
    /// `posted` may reach this before the queue is full.
    end: u32,
    /// When `posted` reaches this, the request is signalled.
    next_signal: u32,
    /// Each credit stands for a receive buffer that the peer has posted.
    pub credits: u16,
    /// The largest fragment that the peer's buffers take, or 0 if it has none on this queue pair.
    pub their_size: usize,
    pub rq: Option<ReceiveQueue>,
    /// Send buffers that are free once the request with that number has completed.
    lent: VecDeque<(u32, Buffer)>,
}

impl QueuePair {
    pub fn new(handle: NewQp, adapter: usize, id: WorkId, reservation: Reservation, depth: u32) -> Self {
        let (is_connected, posted, credits, their_size, rq, lent) = Default::default();
        let (end, next_signal) = (depth, 1);
        Self {
            handle,
            adapter,
            id,
            reservation,
            is_connected,
            depth,
            posted,
            end,
            next_signal,
            credits,
            their_size,
            rq,
            lent,
        }
    }

    /// Gives the number of the last request.
    pub fn posted(&self) -> u32 {
        self.posted
    }

    /// Whether more than `kept` tokens are free.
    #[inline(always)]
    pub fn has_token(&self, kept: u32) -> bool {
        self.end.wrapping_sub(self.posted) > kept
    }

    /// Transfers leave a quarter of the tokens to fragments.
    pub fn has_token_for_transfer(&self) -> bool {
        self.has_token(self.depth / 4 + 1)
    }

    /// Frees the tokens and buffers up to this request, unless a later one has overtaken it.
    pub fn complete(&mut self, iface: &mut Iface<impl Device>, request: u32) {
        if has_reached(request.wrapping_add(self.depth), self.end) {
            self.end = request.wrapping_add(self.depth);
        }
        while let Some(&(_, buffer)) = self.lent.front().filter(|(until, _)| has_reached(request, *until)) {
            iface.domain.give_back_send_buffer(self.adapter, buffer);
            self.lent.pop_front();
        }
    }

    /// Frees a send buffer when the last request completes. That request must have been signalled.
    pub fn free_on_completion(&mut self, buffer: Buffer) {
        self.lent.push_back((self.posted, buffer));
    }

    /// Posts a work request, which takes a token. A failure ends the connection at the next poll.
    #[inline(always)]
    pub fn post(&mut self, iface: &mut Iface<impl Device>, verb: Verb, sges: &[Sge], must_signal: bool) {
        self.posted = self.posted.wrapping_add(1);
        let signalled = must_signal || self.posted == self.next_signal;
        if signalled {
            // So a queue that is half full always has a completion coming.
            self.next_signal = self.posted.wrapping_add((self.depth / 2 - 1).min(MOST_UNSIGNALLED));
        }
        let inline = matches!((verb, sges), (Verb::Send | Verb::UrgentSend | Verb::Write(_), [only]) if only.len as usize <= self.handle.largest_inline);
        iface.counters.work_requests += 1;
        let work = Work { id: self.id.of_send(self.posted), verb, sges, inline, signalled };
        if let Err(error) = iface.domain.device_mut().post(self.handle.qp, work) {
            iface.agenda.fail(self.id.peer(), error);
        }
    }

    /// Frees what the queue pair holds. It must have been destroyed, and its completions polled.
    pub fn free(mut self, iface: &mut Iface<impl Device>) {
        self.complete(iface, self.posted);
        self.rq.into_iter().for_each(|rq| rq.free(&mut iface.domain));
        iface.domain.unreserve(self.reservation);
    }
}

/// The first lies in the connection itself, which saves a small message a load and a check.
pub struct QueuePairs {
    first: QueuePair,
    others: Vec<QueuePair>,
    /// So many carry fragments. Each one after them is a further rail.
    queues: usize,
}

impl QueuePairs {
    pub fn new(mut all: Vec<QueuePair>, queues: usize) -> Self {
        Self { first: all.remove(0), others: all, queues }
    }

    pub fn queue_count(&self) -> usize {
        self.queues
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueuePair> + Clone {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut QueuePair> {
        std::iter::once(&mut self.first).chain(&mut self.others)
    }

    pub fn queues(&self) -> impl Iterator<Item = &QueuePair> + Clone {
        self.iter().take(self.queues)
    }

    pub fn of_rail(&self, rail: usize) -> usize {
        if rail == 0 { 0 } else { self.queues + rail - 1 }
    }

    pub fn rail_of(&self, qp: usize) -> usize {
        (qp + 1).saturating_sub(self.queues)
    }

    /// Takes away the queue pairs of all rails from this one, which must not be the first.
    pub fn split_off(&mut self, rail: usize) -> Vec<QueuePair> {
        self.others.split_off(self.of_rail(rail) - 1)
    }

    pub fn into_all(self) -> impl Iterator<Item = QueuePair> {
        std::iter::once(self.first).chain(self.others)
    }
}

impl Index<usize> for QueuePairs {
    type Output = QueuePair;

    #[inline(always)]
    fn index(&self, qp: usize) -> &QueuePair {
        if qp == 0 { &self.first } else { &self.others[qp - 1] }
    }
}

impl IndexMut<usize> for QueuePairs {
    #[inline(always)]
    fn index_mut(&mut self, qp: usize) -> &mut QueuePair {
        if qp == 0 { &mut self.first } else { &mut self.others[qp - 1] }
    }
}
