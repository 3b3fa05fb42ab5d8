//! Sending a fragment: to the ring if it can, otherwise on the queue pair with the smallest buffers that hold it.

use super::Connection;
use super::queue_pair::CONTROL_TOKENS;
use crate::base::span::Span;
use crate::device::{Device, Verb};
use crate::link::rdma::agenda::Chore;
use crate::link::rdma::iface::Iface;
use crate::link::rdma::nic::{Buffer, Need};
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::header::{
    BUNDLE, Grant, HEADER_BYTES, Header, PART, PART_HEADER_BYTES, RING, append_bundled, bundled_bytes, tag_on,
};
use crate::link::{LARGEST_ONE_SIDED_FRAGMENT, Lane};
use zerocopy::IntoBytes;

/// Copying longer messages once more would cost what coalescing them saves.
const LARGEST_BUNDLED: usize = 512;
const LARGEST_BUNDLE: usize = 8 << 10;
/// In bulk mode, longer fragments go through the proxy.
const LARGEST_DIRECT: usize = 12 << 10;
/// Credits can come back without an acknowledgement, and 16-bit sequence numbers must tell all fragments apart.
const MOST_UNACKED: usize = 4096;

impl Connection {
    /// Has an acknowledgement and some credits ride with a fragment.
    #[inline(always)]
    fn header(
        &mut self,
        iface: &mut Iface<impl Device>,
        ack: u32,
        may_free_ring: bool,
        (tag, len, number): (u16, usize, u32),
    ) -> Header {
        let grant = match self.control.has_ride_due() {
            true => self.grant_for_a_ride(iface),
            false => Grant::new(RING, if may_free_ring { self.inbound.take_due() } else { 0 }),
        };
        Header::new(tag, len, number as u16, ack, grant)
    }

    #[inline(always)]
    pub fn fits_ring(&self, len: usize) -> bool {
        self.outbound.has_room(len) && self.qps[0].has_token(CONTROL_TOKENS)
    }

    /// Whether a header need carry no credits but the ring's, which keeps calls out of the quick path.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.control.has_ride_due()
    }

    /// Sends a message to the peer's eager ring. `fits_ring` must have allowed it.
    #[inline(always)]
    pub fn write_to_ring(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) {
        let (ack, number) = (session.report(Lane::Messages), session.next_number(Lane::Messages));
        let header = self.header(iface, ack, true, (tag, len, number));
        let (sge, to) = self.outbound.build(header, len, fill);
        iface.counters.ring_fragments += 1;
        self.qps[0].post(iface, Verb::Write(to), &[sge], false);
    }

    /// See `Messaging::send`. The connection must be open.
    #[inline]
    pub fn send(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        (lane, tag): (Lane, u16),
        len: usize,
        fill: impl FnOnce(Span),
    ) -> bool {
        if lane == Lane::Messages && self.fits_ring(len) {
            self.write_to_ring(iface, session, tag, len, fill);
            return true;
        } else if session.has_waiting(lane) {
            return false;
        } else if let Some(qp) = self.qp_for(lane, len) {
            return self.send_whole(iface, session, qp, (lane, tag), len, fill);
        }
        let has_room = self.is_ready(self.widest_qp(lane), lane);
        if has_room {
            session.queue(&mut iface.retained, lane, tag, len, fill);
            self.send_waiting(iface, session);
        }
        has_room
    }

    /// A one-sided fragment takes any queue pair that is ready, as a host that is computing frees no buffers.
    fn qp_for(&self, lane: Lane, len: usize) -> Option<usize> {
        let bulk = self.rails.bulk_qp.filter(|_| len > LARGEST_DIRECT);
        let mut fitting =
            bulk.into_iter().chain(0..self.qps.queue_count()).filter(|&qp| len.max(1) <= self.qps[qp].their_size);
        fitting
            .clone()
            .find(|&qp| lane == Lane::Messages || self.is_ready(qp, lane))
            .or_else(|| fitting.next().filter(|&qp| qp == 0))
    }

    fn widest_qp(&self, lane: Lane) -> usize {
        let usable =
            (0..self.qps.queue_count()).filter(|&qp| lane == Lane::Messages || qp == 0 || self.is_ready(qp, lane));
        usable.max_by_key(|&qp| self.qps[qp].their_size).unwrap_or(0)
    }

    /// Messages leave the first queue pair's last credit to one-sided requests.
    fn usable_credits(&self, qp: usize, lane: Lane) -> u16 {
        self.qps[qp].credits.saturating_sub((qp == 0 && lane == Lane::Messages).into())
    }

    fn is_ready(&self, qp: usize, lane: Lane) -> bool {
        self.usable_credits(qp, lane) > 0 && self.qps[qp].has_token(CONTROL_TOKENS)
    }

    /// Gives a buffer for `len` bytes, if the queue pair can send them now.
    fn prepare(&mut self, iface: &mut Iface<impl Device>, qp: usize, lane: Lane, len: usize) -> Option<Buffer> {
        self.is_ready(qp, lane).then_some(())?;
        let taken = iface.domain.take_send_buffer(self.adapter(), len, Need::Optional);
        let buffer = taken.map_err(|error| iface.agenda.fail(self.qps[0].id.peer(), error)).ok()?;
        if buffer.is_none() {
            iface.agenda.add(Chore::GatherAcks);
        }
        buffer
    }

    /// Sends the bytes that have been put after the buffer's header.
    fn post_send(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        (qp, lane, buffer): (usize, Lane, Buffer),
        fields @ (_, len, _): (u16, usize, u32),
        must_signal: bool,
    ) {
        self.qps[qp].credits -= 1;
        let is_last = self.usable_credits(qp, lane) == 0;
        // The ring's credits free the peer's copies of messages, and must keep their order with its recall.
        let header = self.header(iface, session.report(lane), lane == Lane::Messages && qp == 0, fields);
        buffer.memory.write_words(header.with_last_credit(is_last).0);
        iface.counters.credit_stalls += u64::from(is_last);
        iface.counters.bulk_bytes += if Some(qp) == self.rails.bulk_qp { len as u64 } else { 0 };
        // A peer that has begun to compute returns no credits until its service thread is woken.
        let verb = if is_last && self.liveness.may_wake_peer() { Verb::UrgentSend } else { Verb::Send };
        self.qps[qp].post(iface, verb, &[buffer.sge(HEADER_BYTES + len)], must_signal);
    }

    fn send_whole(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        qp: usize,
        (lane, tag): (Lane, u16),
        len: usize,
        fill: impl FnOnce(Span),
    ) -> bool {
        if self.unacked[lane as usize].len() >= MOST_UNACKED {
            self.ask_for_ack(iface, session);
            return false;
        }
        let Some(buffer) = self.prepare(iface, qp, lane, len) else { return false };
        fill(buffer.memory.skip(HEADER_BYTES).take(len));
        let number = session.next_number(lane);
        self.unacked[lane as usize].push_back((number, buffer));
        self.post_send(iface, session, (qp, lane, buffer), (tag_on(lane, tag), len, number), false);
        true
    }

    /// Sends, in parts, what the session keeps: fragments that are too long, and those that another carrier had.
    pub fn send_waiting(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        for lane in [Lane::OneSided, Lane::Messages] {
            while let Some((part, rest)) = session.next_part(lane) {
                let qp = self.qp_for(lane, PART_HEADER_BYTES + rest.len()).unwrap_or_else(|| self.widest_qp(lane));
                let data = rest.take(self.qps[qp].their_size - PART_HEADER_BYTES);
                let len = PART_HEADER_BYTES + data.len();
                let Some(buffer) = self.prepare(iface, qp, lane, len) else {
                    iface.agenda.stall(session.peer());
                    break;
                };
                buffer.memory.skip(HEADER_BYTES).append_bytes([part.start.offset, part.total].as_bytes()).append(data);
                session.advance(lane, data.len());
                // An earlier copy may be what is acknowledged, so only the completion shows that the buffer is free.
                self.post_send(iface, session, (qp, lane, buffer), (part.tag | PART, len, part.start.number), true);
                self.qps[qp].free_on_completion(buffer);
            }
        }
        self.outbound.review(session);
    }

    /// Gives the length of the longest one-sided fragment, up to `wanted`, that can go whole.
    pub fn one_sided_room(&self, wanted: usize) -> usize {
        wanted.min(LARGEST_ONE_SIDED_FRAGMENT).min(self.qps[self.widest_qp(Lane::OneSided)].their_size)
    }

    /// See `Messaging::send_together`.
    pub fn send_together(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> usize {
        let is_ready = |qp: &usize| self.is_ready(*qp, Lane::Messages) && Some(*qp) != self.rails.bulk_qp;
        let mut ready = (0..self.qps.queue_count()).filter(is_ready).map(|qp| (qp, self.qps[qp].their_size));
        let room = ready.clone().map(|(_, size)| size.min(LARGEST_BUNDLE)).max().unwrap_or(0);
        let (mut count, mut len) = (0, 0);
        for size in messages.clone().map(|(_, parts)| parts[0].len() + parts[1].len()) {
            if size > LARGEST_BUNDLED || len + bundled_bytes(size) > room {
                break;
            }
            (count, len) = (count + 1, len + bundled_bytes(size));
        }
        let fitting =
            ready.find(|&(_, size)| len <= size).filter(|_| count > 1 && !session.has_waiting(Lane::Messages));
        let fill = |room| _ = messages.take(count).fold(room, |room, (tag, parts)| append_bundled(room, tag, parts));
        let has_gone =
            fitting.is_some_and(|(qp, _)| self.send_whole(iface, session, qp, (Lane::Messages, BUNDLE), len, fill));
        let count = if has_gone { count } else { 0 };
        iface.counters.fragments_coalesced += count as u64;
        count
    }

    pub(super) fn take_ack(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        lane: Lane,
        expected: u32,
    ) {
        session.take_ack(&mut iface.retained, lane, expected);
        self.free_acknowledged(iface, session, lane);
    }

    /// Frees the copies of what has arrived.
    #[inline(never)]
    pub fn free_acknowledged(&mut self, iface: &mut Iface<impl Device>, session: &Session, lane: Lane) {
        let unacked = &mut self.unacked[lane as usize];
        while let Some(&(_, buffer)) = unacked.front().filter(|(number, _)| session.is_acknowledged(lane, *number)) {
            iface.domain.give_back_send_buffer(self.qps[0].adapter, buffer);
            unacked.pop_front();
        }
    }
}
