//! What outlives a broken connection: the fragments that the peer may lack, and the search for a new route.
//!
//! Fragments are counted across connections. A new one begins with each end's count of what it has received, taken
//! after it stopped the old queue pairs, and the rest is sent again.

use super::Domain;
use super::connection::Connection;
use super::receive::{Arrival, Location};
use super::send::Waiting;
use super::wire::{Header, lane_of};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::Fragment;
use crate::link::address::Address;
use std::collections::VecDeque;
use std::time::Duration;

pub struct Session {
    /// Without a listing, if the peer called and was never added.
    pub address: Address,
    /// Numbers the attempts to connect, from 1.
    pub epoch: u32,
    pub has_opened: bool,
    /// Whether the transport has asked for the connection, or only the peer.
    pub is_wanted: bool,
    /// Copies of the fragments from `acked` on, until the peer has said which it has.
    pub kept: VecDeque<Waiting>,
    /// For each lane, what must go before anything new.
    pub waiting: [VecDeque<Waiting>; 2],
    /// For each lane, the parts of a long fragment so far.
    pub partial: [Vec<u8>; 2],
    /// When to give up. It is lifted once a connection has proved itself.
    pub deadline: Option<Duration>,
    /// Why the last connection broke.
    pub cause: Option<Error>,
    /// The routes on which the peer's invitations have come.
    pub heard_on: Vec<Route>,
    /// Our ports on which attempts have failed since a connection was last open.
    pub shunned: Vec<u8>,
    /// Answers to probes from before this prove nothing.
    pub doubts_since: Duration,
    pub wants_rails: bool,
}

impl Session {
    pub fn new(address: Address, deadline: Duration) -> Self {
        let (epoch, has_opened, is_wanted, kept, waiting, partial) = Default::default();
        let (cause, heard_on, shunned, doubts_since, wants_rails) = Default::default();
        let deadline = Some(deadline);
        Self {
            address,
            epoch,
            has_opened,
            is_wanted,
            kept,
            waiting,
            partial,
            deadline,
            cause,
            heard_on,
            shunned,
            doubts_since,
            wants_rails,
        }
    }
}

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
        let copy = |found: Option<(u16, Span)>| found.map(|(tag, data)| Waiting::new(tag, data.to_vec()));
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
        for lane in 0..domain.lanes.len() {
            for at in 0..domain.lanes[lane].len() {
                let arrival = domain.lanes[lane][at];
                if arrival.fragment.peer == self.peer && !matches!(arrival.location, Location::Heap(_)) {
                    let (entry, data) = domain.store(&arrival.fragment.data.to_vec());
                    domain.lanes[lane][at] =
                        Arrival { fragment: Fragment { data, ..arrival.fragment }, location: Location::Heap(entry) };
                    self.release(domain, arrival);
                }
            }
        }
    }
}
