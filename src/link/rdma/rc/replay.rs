//! Sending again, on a new connection, the fragments that a broken one may have lost.

use super::connection::Connection;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::Device;
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::session::Unsent;
use crate::link::rdma::wire::header::{Header, lane_of};
use std::collections::VecDeque;

impl Connection {
    /// Whether the peer has acknowledged all that the link has accepted for it.
    pub fn owes_nothing(&self) -> bool {
        self.acked == self.sent && self.session.waiting.iter().all(VecDeque::is_empty)
    }

    /// Copies what has not been acknowledged out of the ring's mirror and the send buffers. `ring_credits` are those
    /// that it had when it was last open.
    pub fn keep_unacknowledged(&mut self, ring_credits: u16) {
        let mut found = vec![None; self.sent.wrapping_sub(self.acked) as usize];
        let in_ring = self.writer.iter().flat_map(|writer| writer.records(ring_credits));
        let in_buffers = self.unacked.iter().filter_map(|(_, buffer)| Header::read(buffer.memory));
        // An old record can have a new one's 16-bit number, but comes before it here.
        for (header, data) in in_ring.chain(in_buffers) {
            let place = found.get_mut(usize::from(header.sequence().wrapping_sub(self.acked as u16)));
            place.into_iter().for_each(|place| *place = Some((header.tag(), data)));
        }
        let copy = |found: Option<(u16, Span)>| found.map(|(tag, data)| Unsent::new(tag, data.to_vec()));
        self.session.kept = found.into_iter().map(copy).collect::<Option<_>>().expect("every fragment has a copy");
    }

    /// Queues again what the peer has not received.
    pub fn resume_from(&mut self, received: u32) -> Result<()> {
        let (kept, arrived) = (&mut self.session.kept, received.wrapping_sub(self.acked) as usize);
        if arrived > kept.len() {
            return Err(Status::Protocol.because("it has lost count of the fragments that it received"));
        }
        for fragment in std::mem::take(kept).drain(arrived..).rev() {
            self.session.waiting[lane_of(fragment.tag) as usize].push_front(fragment);
        }
        (self.sent, self.acked) = (received, received);
        Ok(())
    }

    /// Moves the fragments that wait for the host out of the connection's memory. None may be in the host's hands.
    pub fn evacuate(&mut self, domain: &mut Domain<impl Device>) {
        for arrival in domain.inbox.move_to_heap(self.peer) {
            self.release(domain, arrival);
        }
    }
}
