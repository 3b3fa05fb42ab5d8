//! Taking fragments in from the rings and the queues, putting each peer's in order, and freeing their room.
//!
//! Nothing here needs the host, so acknowledgements and one-sided messages get through while its messages wait.

use super::connection::{Connection, Stage};
use super::control_state::CONTROL_CREDITS;
use super::eager_ring;
use crate::base::error::Status;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Completion, Device};
use crate::link::rdma::inbox::{Arrival, Location};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::wire::header::{
    BUNDLE, CONTROL, Control, Header, PART, RingPosition, lane_of, split_bundle, split_tag, tag_on,
};
use crate::link::{Fragment, Lane};

impl Connection {
    #[inline(always)]
    fn take_header(&mut self, domain: &mut Domain<impl Device>, header: Header) {
        // Queue pairs overtake one another, so an old acknowledgement is no fault.
        if header.ack().wrapping_sub(self.acked) <= self.sent.wrapping_sub(self.acked) {
            self.acked = header.ack();
            if !self.unacked.is_empty() {
                self.free_acknowledged(domain);
            }
        }
        self.take_grant(header.grant().qp(), header.grant().count());
    }

    /// Counts a whole message whose turn has come, and that leaves nothing else to do. Any other is left untouched.
    #[inline(always)]
    pub fn absorb_if_plain(&mut self, domain: &mut Domain<impl Device>, header: Header) -> bool {
        let is_plain = split_tag(header.tag()).is_some_and(|(lane, _)| lane == Lane::Messages as usize)
            && header.sequence() == self.received as u16
            && self.early.len() | self.session.partial[Lane::Messages as usize].len() == 0
            && !self.control.has_duties;
        if is_plain {
            self.received = self.received.wrapping_add(1);
            self.take_header(domain, header);
        }
        is_plain
    }

    #[inline(always)]
    fn absorb(&mut self, domain: &mut Domain<impl Device>, header: Header, data: Span, location: Location) {
        let arrival = Arrival { fragment: Fragment { peer: self.peer, tag: header.tag(), data }, location };
        if self.absorb_if_plain(domain, header) {
            domain.inbox.push(Lane::Messages, arrival);
        } else {
            self.take_header(domain, header);
            self.absorb_in_general(domain, header.sequence(), arrival);
        }
    }

    /// Does `absorb` outside the caller's code. The header is passed as two words, so that it stays in registers.
    #[inline(never)]
    pub fn absorb_apart(
        &mut self,
        domain: &mut Domain<impl Device>,
        first: u64,
        second: u64,
        data: Span,
        at: RingPosition,
    ) {
        self.absorb(domain, Header([first, second]), data, Location::Ring(at));
    }

    #[inline(never)]
    fn absorb_in_general(&mut self, domain: &mut Domain<impl Device>, sequence: u16, arrival: Arrival) {
        let ahead = sequence.wrapping_sub(self.received as u16);
        let mut next = (ahead == 0).then_some(arrival);
        if ahead > 0
            && let Some(twin) = self.early.insert(self.received.wrapping_add(ahead.into()), arrival)
        {
            self.reject(domain, twin);
        }
        while let Some(arrival) = next {
            self.received = self.received.wrapping_add(1);
            if self.unpack(domain, arrival).is_none() {
                self.reject(domain, arrival);
            }
            next = self.early.remove(&self.received);
        }
        if self.control.has_duties {
            self.do_duties(domain);
        }
    }

    #[cold]
    fn reject(&mut self, domain: &mut Domain<impl Device>, arrival: Arrival) {
        domain.fail(self.peer, Status::Protocol.because("it sent a malformed or repeated fragment"));
        self.release(domain, arrival);
    }

    /// Queues for the host what the next fragment holds. `None` if it is malformed, and then nothing was queued.
    fn unpack(&mut self, domain: &mut Domain<impl Device>, arrival: Arrival) -> Option<()> {
        let Arrival { fragment: fragment @ Fragment { tag, data, .. }, location } = arrival;
        let lane = lane_of(tag);
        let is_whole = self.session.partial[lane as usize].is_empty();
        match (split_tag(tag), location) {
            (Some((_, tag)), _)
                if is_whole && (lane == Lane::Messages || matches!(location, Location::Buffer { .. })) =>
            {
                domain.inbox.push(lane, Arrival { fragment: Fragment { tag, ..fragment }, location })
            }
            (Some((_, tag)), Location::Buffer { qp, index }) => {
                self.add_part(lane, data)?;
                let (entry, data) = domain.inbox.store(&std::mem::take(&mut self.session.partial[lane as usize]));
                let (fragment, location) =
                    (Fragment { tag, data, ..fragment }, Location::Assembled { qp, index, entry });
                domain.inbox.push(lane, Arrival { fragment, location });
            }
            (None, Location::Buffer { .. }) if tag == tag_on(lane, PART) => {
                self.add_part(lane, data)?;
                self.release(domain, arrival);
            }
            (None, Location::Buffer { .. }) if tag == BUNDLE => {
                let (before, mut rest) = (domain.inbox.len(Lane::Messages), data);
                while let Some((tag, data, after)) = split_bundle(rest) {
                    rest = after;
                    let location = if rest.len() == 0 { location } else { Location::Bundle };
                    domain
                        .inbox
                        .push(Lane::Messages, Arrival { fragment: Fragment { tag, data, ..fragment }, location });
                }
                if rest.len() > 0 || domain.inbox.len(Lane::Messages) == before {
                    domain.inbox.truncate(Lane::Messages, before);
                    return None;
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn add_part(&mut self, lane: Lane, data: Span) -> Option<()> {
        let partial = &mut self.session.partial[lane as usize];
        (partial.len() + data.len() <= LARGEST_FRAGMENT).then(|| data.push_onto(partial))
    }

    #[inline(always)]
    pub fn release(&mut self, domain: &mut Domain<impl Device>, Arrival { fragment, location }: Arrival) {
        match (location, &mut self.reader) {
            (Location::Ring(at), Some(reader)) => {
                self.ring_due += reader.clear(at, fragment.data.len());
                if self.ring_due >= eager_ring::WINDOW {
                    self.control.is_needed = true;
                    self.send_control(domain);
                }
            }
            _ => self.release_buffer(domain, location),
        }
    }

    #[inline(never)]
    fn release_buffer(&mut self, domain: &mut Domain<impl Device>, location: Location) {
        if let Location::Heap(entry) | Location::Assembled { entry, .. } = location {
            domain.inbox.discard(entry);
        }
        let (Location::Buffer { qp, index } | Location::Assembled { qp, index, .. }) = location else { return };
        self.free_buffer(domain, qp.into(), index);
        self.send_control(domain);
    }

    #[inline(always)]
    pub fn poll_ring(&mut self, domain: &mut Domain<impl Device>) {
        while let Some((header, data, at)) = self.reader.as_mut().and_then(eager_ring::Reader::take) {
            self.absorb(domain, header, data, Location::Ring(at));
        }
    }

    pub fn take_received(&mut self, domain: &mut Domain<impl Device>, qp: usize, index: u16, completion: &Completion) {
        let bytes = self.buffers(domain, qp).all[usize::from(index)].memory.take(completion.len as usize);
        let is_usable = completion.failure.is_none() && !self.is_halted();
        let read = Header::read(bytes).filter(|_| is_usable);
        if self.stage == Stage::Accepted && read.is_some() {
            self.open(domain);
        }
        if let Some((header, data)) = read.filter(|(header, _)| qp == 0 && header.tag() == CONTROL)
            && let Some(message) = Control::read(data).filter(|_| self.control.due < CONTROL_CREDITS)
        {
            self.buffers(domain, qp).unposted.push(index);
            self.take_header(domain, header);
            self.take_control(domain, &message);
            return self.send_control(domain);
        }
        let granted = &mut self.qps[qp].rq.granted;
        let had_credit = *granted > 0;
        *granted -= u16::from(had_credit);
        match read {
            Some((header, data)) if had_credit => {
                let is_small = qp > 0
                    && (header.len() <= eager_ring::LARGEST || header.tag() == BUNDLE)
                    && lane_of(header.tag()) == Lane::Messages;
                self.absorb(domain, header, data, Location::Buffer { qp: qp as u8, index });
                self.small_arrivals += u32::from(is_small && !self.control.our_ring_is_open);
                if self.small_arrivals >= domain.config.ring_threshold && self.is_open() {
                    self.open_ring(domain);
                }
                return;
            }
            _ if had_credit => self.free_buffer(domain, qp, index),
            _ => self.buffers(domain, qp).unposted.push(index),
        }
        if is_usable {
            domain.fail(self.peer, Status::Protocol.because("it sent a damaged fragment, or one without a credit"));
        }
    }

    pub fn take_sent(&mut self, domain: &mut Domain<impl Device>, qp: usize, count: u32) {
        self.qps[qp].complete(count);
        if qp == 0 {
            self.end_keep_alive(count);
        }
        self.send_control(domain);
        if qp == self.transfer_qp {
            self.finish_transfers(domain, None, count);
        }
    }
}
