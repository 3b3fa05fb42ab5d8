//! Looking at the completion queues and the rings.

use super::receive::{Arrival, Home};
use super::{RdmaLink, Site, ring};
use crate::device::{Completions, Cq, Device};
use crate::link::{Fragment, Lane, PeerIndex};

/// A message that has skipped its lane. It is in hand until `release_lone`.
#[derive(Clone, Copy)]
pub struct Lone {
    pub fragment: Fragment,
    at: ring::Position,
}

pub enum Polled {
    /// There may be messages in their lane, and nothing else.
    NoChores,
    /// Notices or one-sided fragments wait.
    Chores,
    Lone(Lone),
}

impl<D: Device> RdmaLink<D> {
    /// As `Link::poll`, with only the commonest cases in its code: nothing has come, or one message to a ring.
    ///
    /// No message may be in hand.
    #[inline(always)]
    pub fn poll_for_lone(&mut self) -> Polled {
        if !self.poll_completions()
            && self.is_at_rest()
            && (self.site.rings.len() < 2 || self.only_last_ring_may_stir())
        {
            let Some(&peer) = self.site.rings.last() else { return Polled::NoChores };
            let Some((connection, site)) = self.with(peer) else { return Polled::NoChores };
            let Some(reader) = &mut connection.reader else { return Polled::NoChores };
            let Some((header, data, at)) = reader.take() else { return Polled::NoChores };
            if !reader.stirs() && connection.absorb_if_plain(site, header) {
                site.message_in_hand = Some(peer);
                return Polled::Lone(Lone { fragment: Fragment { peer, tag: header.tag(), data }, at });
            }
            connection.absorb_apart(site, header.0[0], header.0[1], data, at);
        }
        if self.poll_rest_for_chores() { Polled::Chores } else { Polled::NoChores }
    }

    #[inline(always)]
    pub fn release_lone(&mut self, Lone { fragment, at }: Lone) {
        self.site.message_in_hand = None;
        if let Some((connection, site)) = self.with(fragment.peer) {
            connection.release(site, Arrival { fragment, home: Home::Ring(at) });
        }
    }

    #[inline(always)]
    fn is_at_rest(&self) -> bool {
        let Site { lanes, notices, .. } = &self.site;
        let queued = lanes[Lane::Messages as usize].len() | lanes[Lane::OneSided as usize].len() | notices.len();
        queued | self.exchanges.len() | self.site.arrears() == 0
    }

    /// If another does, it becomes the last: whoever has just spoken is the likeliest to speak next.
    #[inline(never)]
    fn only_last_ring_may_stir(&mut self) -> bool {
        let stirs = |&peer: &PeerIndex| {
            self.connection(peer).and_then(|each| each.reader.as_ref()).is_some_and(ring::Reader::stirs)
        };
        let last = self.site.rings.len() - 1;
        let other = self.site.rings[..last].iter().position(stirs);
        other.inspect(|&at| self.site.rings.swap(at, last)).is_none()
    }

    #[inline(never)]
    fn poll_rest_for_chores(&mut self) -> bool {
        self.poll_rest();
        !self.site.notices.is_empty() || !self.site.lanes[Lane::OneSided as usize].is_empty()
    }

    /// Must follow `poll_completions`: one that follows a write to a ring must not be seen without it.
    #[inline(always)]
    pub(super) fn poll_rest(&mut self) {
        self.poll_rings();
        if !self.exchanges.is_empty() {
            self.poll_exchanges();
        }
        if self.site.arrears() != 0 {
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
        while let Some(&peer) = self.site.rings.get(at) {
            if let Some((connection, site)) = self.with(peer) {
                connection.poll_ring(site);
            }
            at += 1;
        }
    }

    /// Returns whether there were any.
    #[inline(always)]
    pub(super) fn poll_completions(&mut self) -> bool {
        let (Site { cqs, device, .. }, mut completions) = (&mut self.site, Completions::new());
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
        let mut at = self.site.cqs.iter().position(|each| each.cq == first).expect("queues are never removed") + 1;
        while let Some(cq) = self.site.cqs.get(at).map(|each| each.cq) {
            self.site.device.poll(cq, completions);
            self.take_completions(cq, completions);
            at += 1;
        }
    }
}
