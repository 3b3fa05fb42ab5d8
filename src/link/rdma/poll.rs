//! Looking at the completion queues and the rings.

use super::receive::{Arrival, Location};
use super::{Domain, RdmaLink, ring};
use crate::device::{Completions, Cq, Device};
use crate::link::{Fragment, Lane, PeerIndex};

/// A message that has skipped its lane. It is in hand until `release_single`.
#[derive(Clone, Copy)]
pub struct Single {
    pub fragment: Fragment,
    at: ring::Position,
}

pub enum Polled {
    /// There may be messages in their lane, and nothing else.
    NoChores,
    /// Notices or one-sided fragments wait.
    Chores,
    Single(Single),
}

impl<D: Device> RdmaLink<D> {
    /// As `Link::poll`, with only the commonest cases in its code: nothing has come, or one message to a ring.
    ///
    /// No message may be in hand.
    #[inline(always)]
    pub fn poll_for_single(&mut self) -> Polled {
        if !self.poll_completions()
            && self.is_at_rest()
            && (self.domain.rings.len() < 2 || self.only_last_ring_may_have_a_record())
        {
            let Some(&peer) = self.domain.rings.last() else { return Polled::NoChores };
            let Some((connection, domain)) = self.with(peer) else { return Polled::NoChores };
            let Some(reader) = &mut connection.reader else { return Polled::NoChores };
            let Some((header, data, at)) = reader.take() else { return Polled::NoChores };
            if !reader.has_record() && connection.absorb_if_plain(domain, header) {
                domain.message_in_hand = Some(peer);
                return Polled::Single(Single { fragment: Fragment { peer, tag: header.tag(), data }, at });
            }
            connection.absorb_apart(domain, header.0[0], header.0[1], data, at);
        }
        if self.poll_rest_for_chores() { Polled::Chores } else { Polled::NoChores }
    }

    #[inline(always)]
    pub fn release_single(&mut self, Single { fragment, at }: Single) {
        self.domain.message_in_hand = None;
        if let Some((connection, domain)) = self.with(fragment.peer) {
            connection.release(domain, Arrival { fragment, location: Location::Ring(at) });
        }
    }

    #[inline(always)]
    fn is_at_rest(&self) -> bool {
        let Domain { lanes, notices, .. } = &self.domain;
        let queued = lanes[Lane::Messages as usize].len() | lanes[Lane::OneSided as usize].len() | notices.len();
        queued | self.ud_endpoints.len() | self.domain.pending_work() == 0
    }

    /// If another does, it becomes the last: whoever has just spoken is the likeliest to speak next.
    #[inline(never)]
    fn only_last_ring_may_have_a_record(&mut self) -> bool {
        let has_record = |&peer: &PeerIndex| {
            self.connection(peer).and_then(|each| each.reader.as_ref()).is_some_and(ring::Reader::has_record)
        };
        let last = self.domain.rings.len() - 1;
        let other = self.domain.rings[..last].iter().position(has_record);
        other.inspect(|&at| self.domain.rings.swap(at, last)).is_none()
    }

    #[inline(never)]
    fn poll_rest_for_chores(&mut self) -> bool {
        self.poll_rest();
        !self.domain.notices.is_empty() || !self.domain.lanes[Lane::OneSided as usize].is_empty()
    }

    /// Must follow `poll_completions`: one that follows a write to a ring must not be seen without it.
    #[inline(always)]
    pub(super) fn poll_rest(&mut self) {
        self.poll_rings();
        if !self.ud_endpoints.is_empty() {
            self.poll_ud();
        }
        if self.domain.pending_work() != 0 {
            self.catch_up();
        }
    }

    pub(super) fn poll_queues(&mut self) {
        self.poll_completions();
        self.poll_rings();
    }

    #[inline(always)]
    fn poll_rings(&mut self) {
        let mut at = 0;
        while let Some(&peer) = self.domain.rings.get(at) {
            if let Some((connection, domain)) = self.with(peer) {
                connection.poll_ring(domain);
            }
            at += 1;
        }
    }

    /// Returns whether there were any.
    #[inline(always)]
    pub(super) fn poll_completions(&mut self) -> bool {
        let (Domain { cqs, device, .. }, mut completions) = (&mut self.domain, Completions::new());
        for each in cqs.iter() {
            device.poll(each.cq, &mut completions);
            if !completions.is_empty() {
                let cq = each.cq;
                self.take_completions_from(cq, &mut completions);
                return true;
            }
        }
        false
    }

    /// Takes those just polled from `first`, and then polls the queues after it.
    #[inline(never)]
    fn take_completions_from(&mut self, first: Cq, completions: &mut Completions) {
        self.take_completions(first, completions);
        let mut at = self.domain.cqs.iter().position(|each| each.cq == first).expect("queues are never removed") + 1;
        while let Some(cq) = self.domain.cqs.get(at).map(|each| each.cq) {
            self.domain.device.poll(cq, completions);
            self.take_completions(cq, completions);
            at += 1;
        }
    }
}
