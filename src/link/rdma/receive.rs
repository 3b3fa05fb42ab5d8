//! Taking fragments in from the rings and the queues, putting each peer's in order, and freeing their room.
//!
//! Nothing here needs the host, so acknowledgements and one-sided messages get through while its messages wait.

use super::connection::{Connection, Stage};
use super::line::{Origin, WorkId};
use super::recovery::Fault;
use super::wire::{BUNDLE, CONTROL, Control, Header, PART, lane_of, split_bundle, split_tag, tag_on};
use super::{RdmaLink, Site, ring};
use crate::base::error::Status;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Completion, Completions, Cq, Device, Failure};
use crate::link::{Fragment, Lane};

/// Where a fragment lies.
#[derive(Clone, Copy)]
pub enum Home {
    /// In a buffer that a later fragment frees.
    Bundle,
    Ring(ring::Position),
    Buffer {
        line: u8,
        index: u16,
    },
    /// In the site's heap.
    Heap(u32),
    /// There too. It keeps its last part's buffer, so that credits bound these as well.
    Assembled {
        line: u8,
        index: u16,
        entry: u32,
    },
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub fragment: Fragment,
    pub home: Home,
}

impl Connection {
    #[inline(always)]
    fn take_header(&mut self, site: &mut Site<impl Device>, header: Header) {
        // Lines overtake one another, so an old acknowledgement is no fault.
        if header.ack().wrapping_sub(self.acked) <= self.sent.wrapping_sub(self.acked) {
            self.acked = header.ack();
            if !self.unacked.is_empty() {
                self.free_acknowledged(site);
            }
        }
        self.take_grant(header.grant().line(), header.grant().count());
    }

    /// Counts a whole message whose turn has come, and that leaves nothing else to do. Any other is left untouched.
    #[inline(always)]
    pub fn absorb_if_plain(&mut self, site: &mut Site<impl Device>, header: Header) -> bool {
        let is_plain = split_tag(header.tag()).is_some_and(|(lane, _)| lane == Lane::Messages as usize)
            && header.sequence() == self.received as u16
            && self.early.len() | self.session.partial[Lane::Messages as usize].len() == 0
            && !self.control.has_duties;
        if is_plain {
            self.received = self.received.wrapping_add(1);
            self.take_header(site, header);
        }
        is_plain
    }

    #[inline(always)]
    fn absorb(&mut self, site: &mut Site<impl Device>, header: Header, data: Span, home: Home) {
        let arrival = Arrival { fragment: Fragment { peer: self.peer, tag: header.tag(), data }, home };
        if self.absorb_if_plain(site, header) {
            site.lanes[Lane::Messages as usize].push_back(arrival);
        } else {
            self.take_header(site, header);
            self.absorb_in_general(site, header.sequence(), arrival);
        }
    }

    /// The header comes in two registers.
    #[inline(never)]
    pub fn absorb_apart(
        &mut self,
        site: &mut Site<impl Device>,
        first: u64,
        second: u64,
        data: Span,
        at: ring::Position,
    ) {
        self.absorb(site, Header([first, second]), data, Home::Ring(at));
    }

    #[inline(never)]
    fn absorb_in_general(&mut self, site: &mut Site<impl Device>, sequence: u16, arrival: Arrival) {
        let ahead = sequence.wrapping_sub(self.received as u16);
        let mut next = (ahead == 0).then_some(arrival);
        if ahead > 0
            && let Some(twin) = self.early.insert(self.received.wrapping_add(ahead.into()), arrival)
        {
            self.reject(site, twin);
        }
        while let Some(arrival) = next {
            self.received = self.received.wrapping_add(1);
            if self.unpack(site, arrival).is_none() {
                self.reject(site, arrival);
            }
            next = self.early.remove(&self.received);
        }
        if self.control.has_duties {
            self.do_duties(site);
        }
    }

    #[cold]
    fn reject(&mut self, site: &mut Site<impl Device>, arrival: Arrival) {
        site.fail(self.peer, Status::Protocol.because("it sent a malformed or repeated fragment"));
        self.release(site, arrival);
    }

    /// Queues for the host what the next fragment holds. `None` if it is malformed, and then nothing was queued.
    fn unpack(&mut self, site: &mut Site<impl Device>, arrival: Arrival) -> Option<()> {
        let Arrival { fragment: fragment @ Fragment { tag, data, .. }, home } = arrival;
        let lane = lane_of(tag);
        let is_whole = self.session.partial[lane as usize].is_empty();
        match (split_tag(tag), home) {
            (Some((_, tag)), _) if is_whole && (lane == Lane::Messages || matches!(home, Home::Buffer { .. })) => {
                site.lanes[lane as usize].push_back(Arrival { fragment: Fragment { tag, ..fragment }, home })
            }
            (Some((_, tag)), Home::Buffer { line, index }) => {
                self.add_part(lane, data)?;
                let (entry, data) = site.store(&std::mem::take(&mut self.session.partial[lane as usize]));
                let (fragment, home) = (Fragment { tag, data, ..fragment }, Home::Assembled { line, index, entry });
                site.lanes[lane as usize].push_back(Arrival { fragment, home });
            }
            (None, Home::Buffer { .. }) if tag == tag_on(lane, PART) => {
                self.add_part(lane, data)?;
                self.release(site, arrival);
            }
            (None, Home::Buffer { .. }) if tag == BUNDLE => {
                let messages = &mut site.lanes[Lane::Messages as usize];
                let (before, mut rest) = (messages.len(), data);
                while let Some((tag, data, after)) = split_bundle(rest) {
                    rest = after;
                    let home = if rest.len() == 0 { home } else { Home::Bundle };
                    messages.push_back(Arrival { fragment: Fragment { tag, data, ..fragment }, home });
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
    pub fn release(&mut self, site: &mut Site<impl Device>, Arrival { fragment, home }: Arrival) {
        match (home, &mut self.reader) {
            (Home::Ring(at), Some(reader)) => {
                self.ring_due += reader.clear(at, fragment.data.len());
                if self.ring_due >= ring::WINDOW {
                    self.control.is_needed = true;
                    self.send_control(site);
                }
            }
            _ => self.release_buffer(site, home),
        }
    }

    #[inline(never)]
    fn release_buffer(&mut self, site: &mut Site<impl Device>, home: Home) {
        if let Home::Heap(entry) | Home::Assembled { entry, .. } = home {
            site.discard(entry);
        }
        let (Home::Buffer { line, index } | Home::Assembled { line, index, .. }) = home else { return };
        self.free_buffer(site, line.into(), index);
        self.send_control(site);
    }

    #[inline(always)]
    pub fn poll_ring(&mut self, site: &mut Site<impl Device>) {
        while let Some((header, data, at)) = self.reader.as_mut().and_then(ring::Reader::take) {
            self.absorb(site, header, data, Home::Ring(at));
        }
    }

    fn take_received(&mut self, site: &mut Site<impl Device>, line: usize, index: u16, completion: &Completion) {
        let bytes = self.buffers(site, line).all[usize::from(index)].memory.take(completion.len as usize);
        let is_usable = completion.failure.is_none() && !self.is_halted();
        let read = Header::read(bytes).filter(|_| is_usable);
        if self.stage == Stage::Called && read.is_some() {
            self.open(site);
        }
        if let Some((header, data)) = read.filter(|(header, _)| line == 0 && header.tag() == CONTROL)
            && let Some(message) = Control::read(data).filter(|_| self.control.due < super::control::CONTROL_CREDITS)
        {
            self.buffers(site, line).unposted.push(index);
            self.take_header(site, header);
            self.take_control(site, &message);
            return self.send_control(site);
        }
        let granted = &mut self.lines[line].inflow.granted;
        let had_credit = *granted > 0;
        *granted -= u16::from(had_credit);
        match read {
            Some((header, data)) if had_credit => {
                let is_small = line > 0
                    && (header.len() <= ring::LARGEST || header.tag() == BUNDLE)
                    && lane_of(header.tag()) == Lane::Messages;
                self.absorb(site, header, data, Home::Buffer { line: line as u8, index });
                self.small_arrivals += u32::from(is_small && !self.control.our_ring_is_open);
                if self.small_arrivals >= site.config.ring_threshold && self.is_open() {
                    self.open_ring(site);
                }
                return;
            }
            _ if had_credit => self.free_buffer(site, line, index),
            _ => self.buffers(site, line).unposted.push(index),
        }
        if is_usable {
            site.fail(self.peer, Status::Protocol.because("it sent a damaged fragment, or one without a credit"));
        }
    }

    fn take_sent(&mut self, site: &mut Site<impl Device>, line: usize, count: u32) {
        self.lines[line].complete(count);
        if line == 0 {
            self.end_keep_alive(count);
        }
        self.send_control(site);
        if line == self.transfer_line {
            self.finish_transfers(site, None, count);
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
                self.site.device.poll(cq, completions);
            }
        }
    }

    fn take_completion(&mut self, completion: &Completion) {
        let (site, id) = (&mut self.site, WorkId(completion.id));
        let peer = match id.origin() {
            Origin::SharedBuffer => site.owners.get(&(id.owner(), completion.qp_number)).copied(),
            _ => Some(id.owner()),
        };
        let Some(connection) = peer.and_then(|peer| self.connections.get_mut(peer)?.as_mut()) else {
            if id.origin() == Origin::SharedBuffer {
                site.shared_queue(id.owner(), id.line()).buffers.unposted.push(id.number() as u16);
            }
            return;
        };
        let rail = (id.origin() == Origin::Rail).then(|| id.line());
        if let Some(failure) = completion.failure.filter(|_| !connection.is_halted()) {
            let (error, is_final) = (Status::PeerLost.because(failure), failure == Failure::Refused);
            site.note_fault(Fault { peer: connection.peer, error, rail, is_final });
        }
        if matches!(id.origin(), Origin::OwnBuffer | Origin::SharedBuffer) {
            site.counters.receive_completions += 1;
            connection.take_received(site, id.line(), id.number() as u16, completion);
        } else if completion.failure.is_none() && !connection.is_halted() {
            site.counters.send_completions += 1;
            match rail {
                None => connection.take_sent(site, id.line(), id.number()),
                Some(rail) => connection.take_sent_on_rail(site, rail, id.number()),
            }
        }
    }
}
