//! Taking fragments in from the rings and the queues, putting each peer's in order, and freeing their room.
//!
//! Nothing here needs the host, so acknowledgements and one-sided messages get through while its messages wait.

use super::connection::{Connection, Stage};
use super::line::{Origin, WorkId};
use super::recovery::Fault;
use super::wire::{BUNDLE, CONTROL, Control, Header, PART, lane_of, split_bundle, split_tag, tag_on};
use super::{Domain, RdmaLink, ring};
use crate::base::error::Status;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Completion, Completions, Cq, Device, Failure};
use crate::link::{Fragment, Lane};

/// Where a fragment lies.
#[derive(Clone, Copy)]
pub enum Location {
    /// In a buffer that a later fragment frees.
    Bundle,
    Ring(ring::Position),
    Buffer {
        qp: u8,
        index: u16,
    },
    /// In the domain's heap.
    Heap(u32),
    /// There too. It keeps its last part's buffer, so that credits bound these as well.
    Assembled {
        qp: u8,
        index: u16,
        entry: u32,
    },
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub fragment: Fragment,
    pub location: Location,
}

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
            domain.lanes[Lane::Messages as usize].push_back(arrival);
        } else {
            self.take_header(domain, header);
            self.absorb_in_general(domain, header.sequence(), arrival);
        }
    }

    /// The header comes in two registers.
    #[inline(never)]
    pub fn absorb_apart(
        &mut self,
        domain: &mut Domain<impl Device>,
        first: u64,
        second: u64,
        data: Span,
        at: ring::Position,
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
                domain.lanes[lane as usize].push_back(Arrival { fragment: Fragment { tag, ..fragment }, location })
            }
            (Some((_, tag)), Location::Buffer { qp, index }) => {
                self.add_part(lane, data)?;
                let (entry, data) = domain.store(&std::mem::take(&mut self.session.partial[lane as usize]));
                let (fragment, location) =
                    (Fragment { tag, data, ..fragment }, Location::Assembled { qp, index, entry });
                domain.lanes[lane as usize].push_back(Arrival { fragment, location });
            }
            (None, Location::Buffer { .. }) if tag == tag_on(lane, PART) => {
                self.add_part(lane, data)?;
                self.release(domain, arrival);
            }
            (None, Location::Buffer { .. }) if tag == BUNDLE => {
                let messages = &mut domain.lanes[Lane::Messages as usize];
                let (before, mut rest) = (messages.len(), data);
                while let Some((tag, data, after)) = split_bundle(rest) {
                    rest = after;
                    let location = if rest.len() == 0 { location } else { Location::Bundle };
                    messages.push_back(Arrival { fragment: Fragment { tag, data, ..fragment }, location });
                }
                if rest.len() > 0 || messages.len() == before {
                    messages.truncate(before);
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
                if self.ring_due >= ring::WINDOW {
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
            domain.discard(entry);
        }
        let (Location::Buffer { qp, index } | Location::Assembled { qp, index, .. }) = location else { return };
        self.free_buffer(domain, qp.into(), index);
        self.send_control(domain);
    }

    #[inline(always)]
    pub fn poll_ring(&mut self, domain: &mut Domain<impl Device>) {
        while let Some((header, data, at)) = self.reader.as_mut().and_then(ring::Reader::take) {
            self.absorb(domain, header, data, Location::Ring(at));
        }
    }

    fn take_received(&mut self, domain: &mut Domain<impl Device>, qp: usize, index: u16, completion: &Completion) {
        let bytes = self.buffers(domain, qp).all[usize::from(index)].memory.take(completion.len as usize);
        let is_usable = completion.failure.is_none() && !self.is_halted();
        let read = Header::read(bytes).filter(|_| is_usable);
        if self.stage == Stage::Accepted && read.is_some() {
            self.open(domain);
        }
        if let Some((header, data)) = read.filter(|(header, _)| qp == 0 && header.tag() == CONTROL)
            && let Some(message) = Control::read(data).filter(|_| self.control.due < super::control::CONTROL_CREDITS)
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
                    && (header.len() <= ring::LARGEST || header.tag() == BUNDLE)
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

    fn take_sent(&mut self, domain: &mut Domain<impl Device>, qp: usize, count: u32) {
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

impl<D: Device> RdmaLink<D> {
    /// Goes on until the queue is empty, so that it can be armed without missing anything.
    #[inline(never)]
    pub(super) fn take_completions(&mut self, cq: Cq, completions: &mut Completions) {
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
