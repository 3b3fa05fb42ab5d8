//! Looking at the completion queues and the rings.

use super::inbox::{Arrival, Location};
use super::nic::domain::{Domain, Fault};
use super::nic::work_id::{Origin, WorkId};
use super::peers::RdmaLink;
use super::rc::eager_ring;
use super::wire::header::RingPosition;
use crate::base::error::Status;
use crate::device::{Completion, Completions, Cq, Device, Failure};
use crate::link::{Fragment, Lane, PeerIndex};

/// A message that has skipped its lane. It is in hand until `release_single`.
#[derive(Clone, Copy)]
pub struct Single {
    pub fragment: Fragment,
    at: RingPosition,
}

pub enum Polled {
    /// There may be messages in their lane, and nothing else.
    NoChores,
    /// Notices or one-sided fragments wait.
    Chores,
    Single(Single),
}

impl<D: Device> RdmaLink<D> {
    /// As `Messaging::poll`, with only the commonest cases in its code: nothing has come, or one message to a ring.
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
                domain.inbox.set_in_hand(Some(peer));
                return Polled::Single(Single { fragment: Fragment { peer, tag: header.tag(), data }, at });
            }
            connection.absorb_apart(domain, header.0[0], header.0[1], data, at);
        }
        if self.poll_rest_for_chores() { Polled::Chores } else { Polled::NoChores }
    }

    #[inline(always)]
    pub fn release_single(&mut self, Single { fragment, at }: Single) {
        self.domain.inbox.set_in_hand(None);
        if let Some((connection, domain)) = self.with(fragment.peer) {
            connection.release(domain, Arrival { fragment, location: Location::Ring(at) });
        }
    }

    #[inline(always)]
    fn is_at_rest(&self) -> bool {
        let Domain { inbox, notices, .. } = &self.domain;
        let queued = inbox.len(Lane::Messages) | inbox.len(Lane::OneSided) | notices.len();
        queued | self.ud_endpoints.len() | self.domain.pending_work() == 0
    }

    /// Checks all rings but the last. One that holds a record becomes the last, as its peer is the likeliest to send
    /// next.
    #[inline(never)]
    fn only_last_ring_may_have_a_record(&mut self) -> bool {
        let has_record = |&peer: &PeerIndex| {
            self.connection(peer).and_then(|each| each.reader.as_ref()).is_some_and(eager_ring::Reader::has_record)
        };
        let last = self.domain.rings.len() - 1;
        let other = self.domain.rings[..last].iter().position(has_record);
        other.inspect(|&at| self.domain.rings.swap(at, last)).is_none()
    }

    #[inline(never)]
    fn poll_rest_for_chores(&mut self) -> bool {
        self.poll_rest();
        !self.domain.notices.is_empty() || self.domain.inbox.len(Lane::OneSided) > 0
    }

    /// Polls everything but the completion queues. It must follow `poll_completions`, because a completion may come
    /// after a write to a ring and must not be seen without that write.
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

    /// Handles all completions, and returns whether there were any.
    #[inline(always)]
    pub(super) fn poll_completions(&mut self) -> bool {
        let (Domain { cqs, device, .. }, mut completions) = (&mut self.domain, Completions::new());
        let busy = cqs.iter().find(
            #[inline(always)]
            |&cq| {
                device.poll(cq, &mut completions);
                !completions.is_empty()
            },
        );
        let Some(cq) = busy else { return false };
        self.take_completions_from(cq, &mut completions);
        true
    }

    /// Takes those just polled from `first`, and then polls the queues after it.
    #[inline(never)]
    fn take_completions_from(&mut self, first: Cq, completions: &mut Completions) {
        self.take_completions(first, completions);
        let mut last = first;
        while let Some(cq) = self.domain.cqs.after(last) {
            self.domain.device.poll(cq, completions);
            self.take_completions(cq, completions);
            last = cq;
        }
    }

    /// Goes on until the queue is empty, so that it can be armed without missing anything.
    #[inline(never)]
    fn take_completions(&mut self, cq: Cq, completions: &mut Completions) {
        while !completions.is_empty() {
            completions.iter().for_each(|completion| self.take_completion(completion));
            let was_full = completions.is_full();
            completions.clear();
            if was_full {
                self.domain.device.poll(cq, completions);
            }
        }
    }

    fn take_completion(&mut self, completion: &Completion) {
        let (domain, id) = (&mut self.domain, WorkId(completion.id));
        let peer = match id.origin() {
            Origin::SharedBuffer => domain.owners.get(&(id.owner(), completion.qp_number)).copied(),
            _ => Some(id.owner()),
        };
        let Some(connection) = peer.and_then(|peer| self.connections.get_mut(peer)?.as_mut()) else {
            if id.origin() == Origin::SharedBuffer {
                domain.shared_queue(id.owner(), id.qp()).buffers.unposted.push(id.number() as u16);
            }
            return;
        };
        let rail = (id.origin() == Origin::Rail).then(|| id.qp());
        if let Some(failure) = completion.failure.filter(|_| !connection.is_halted()) {
            let (error, is_final) = (Status::PeerLost.because(failure), failure == Failure::Refused);
            domain.note_fault(Fault { peer: connection.peer, error, rail, is_final });
        }
        if matches!(id.origin(), Origin::OwnBuffer | Origin::SharedBuffer) {
            domain.counters.receive_completions += 1;
            connection.take_received(domain, id.qp(), id.number() as u16, completion);
        } else if completion.failure.is_none() && !connection.is_halted() {
            domain.counters.send_completions += 1;
            match rail {
                None => connection.take_sent(domain, id.qp(), id.number()),
                Some(rail) => connection.take_sent_on_rail(domain, rail, id.number()),
            }
        }
    }
}
