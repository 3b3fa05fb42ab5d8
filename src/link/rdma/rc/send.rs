//! Sending a fragment: to the ring if it can, otherwise on the queue pair with the smallest buffers that hold it.

use super::connection::Connection;
use super::eager_ring;
use super::queue_pair::CONTROL_TOKENS;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::{Device, Verb};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::session::Unsent;
use crate::link::rdma::wire::header::{
    BUNDLE, Grant, HEADER_BYTES, Header, PART, RING, append_bundled, bundled_bytes, has_reached, tag_on,
};
use crate::link::{LARGEST_ONE_SIDED_FRAGMENT, Lane};

/// Copying longer messages once more would cost what coalescing them saves.
const LARGEST_BUNDLED: usize = 512;
const LARGEST_BUNDLE: usize = 8 << 10;

impl Connection {
    /// Numbers the next fragment, and has an acknowledgement and some credits ride with it.
    #[inline(always)]
    fn next_header(&mut self, domain: &mut Domain<impl Device>, tag: u16, len: usize) -> Header {
        let grant = if self.credits_due == 0 {
            Grant::new(RING, std::mem::take(&mut self.ring_due))
        } else {
            self.grant_due_credits(domain)
        };
        let sequence = self.sent;
        (self.sent, self.ack_sent) = (sequence.wrapping_add(1), self.received);
        Header::new(tag, len, sequence as u16, self.received, grant)
    }

    #[inline(never)]
    fn grant_due_credits(&mut self, domain: &mut Domain<impl Device>) -> Grant {
        let qp = self.credits_due.trailing_zeros() as usize;
        Grant::new(qp, self.take_due(domain, qp))
    }

    #[inline(always)]
    pub fn fits_ring(&self, len: usize) -> bool {
        self.may_write
            && len <= eager_ring::LARGEST
            && self.credits[RING] >= eager_ring::units(len)
            && self.qps[0].has_token(CONTROL_TOKENS)
    }

    /// Sends a fragment to the peer's eager ring. `fits_ring` must have allowed it.
    #[inline(always)]
    pub fn write_to_ring(&mut self, domain: &mut Domain<impl Device>, tag: u16, len: usize, fill: impl FnOnce(Span)) {
        self.credits[RING] -= eager_ring::units(len);
        let header = self.next_header(domain, tag, len);
        let (sge, to) = self.writer.as_mut().expect("the fragment fits the ring").build(header, len, fill);
        domain.counters.ring_fragments += 1;
        self.qps[0].post(domain, Verb::Write(to), &[sge], false);
    }

    /// See `Messaging::send`.
    #[inline]
    pub fn send(
        &mut self,
        domain: &mut Domain<impl Device>,
        lane: Lane,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) -> Result<bool> {
        if !self.is_open() || self.is_held_up(lane) {
            return Ok(false);
        } else if lane == Lane::Messages && self.fits_ring(len) {
            self.write_to_ring(domain, tag, len, fill);
            return Ok(true);
        }
        match self.qp_for(lane, len) {
            Some(qp) => self.send_on(domain, qp, tag_on(lane, tag), len, fill),
            None => self.stage_parts(domain, tag, len, fill),
        }
    }

    /// Messages keep off queue pair 0. A one-sided fragment was sized by `one_sided_room`, and takes any queue pair
    /// that is ready.
    fn qp_for(&self, lane: Lane, len: usize) -> Option<usize> {
        let fitting = |first| (first..self.qps.len()).filter(|&qp| len.max(1) <= self.qps[qp].their_size);
        match lane {
            Lane::Messages => fitting(1).next(),
            Lane::OneSided => {
                Some(fitting(0).find(|&qp| self.is_ready(qp)).or(fitting(0).next()).expect("it was sized"))
            }
        }
    }

    pub fn is_held_up(&self, lane: Lane) -> bool {
        !self.session.waiting[lane as usize].is_empty()
    }

    fn is_ready(&self, qp: usize) -> bool {
        self.credits[qp] > 0 && self.qps[qp].has_token(CONTROL_TOKENS)
    }

    fn send_on(
        &mut self,
        domain: &mut Domain<impl Device>,
        qp: usize,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) -> Result<bool> {
        if !self.is_ready(qp) {
            self.await_credit(domain, qp);
            return Ok(false);
        }
        let Some(buffer) = domain.take_buffer(self.adapter, len)? else { return Ok(false) };
        self.credits[qp] -= 1;
        self.control.awaited &= !(1 << qp);
        domain.counters.bulk_bytes += if qp > self.transfer_qp { len as u64 } else { 0 };
        buffer.memory.write_words(self.next_header(domain, tag, len).0);
        fill(buffer.memory.skip(HEADER_BYTES).take(len));
        self.unacked.push_back((self.sent, buffer));
        self.qps[qp].post(domain, Verb::Send, &[buffer.sge(HEADER_BYTES + len)], false);
        Ok(true)
    }

    /// Gives the length of the longest one-sided fragment, up to `wanted`, that can go now. If none can, it gives what
    /// queue pair 0 takes, because a host that is computing frees no other buffers.
    pub fn one_sided_room(&mut self, domain: &mut Domain<impl Device>, wanted: usize) -> usize {
        let wanted = wanted.min(LARGEST_ONE_SIDED_FRAGMENT);
        let size = |qp: usize| self.qps[qp].their_size.min(wanted);
        let room = (0..self.qps.len()).filter(|&qp| qp == 0 || self.is_ready(qp)).map(size).max().unwrap_or(0);
        let best = (0..self.qps.len()).rev().max_by_key(|&qp| size(qp)).unwrap_or(0);
        if size(best) > room && self.is_open() {
            self.await_credit(domain, best);
        }
        room
    }

    fn widest_qp(&self) -> usize {
        (1..self.qps.len()).max_by_key(|&qp| self.qps[qp].their_size).unwrap_or(1)
    }

    #[cold]
    fn stage_parts(
        &mut self,
        domain: &mut Domain<impl Device>,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) -> Result<bool> {
        if !self.is_ready(self.widest_qp()) {
            self.await_credit(domain, self.widest_qp());
            return Ok(false);
        }
        self.session.waiting[Lane::Messages as usize].push_back(Unsent::new(tag, Span::filled(len, fill)));
        self.send_waiting(domain)?;
        Ok(true)
    }

    pub fn send_waiting(&mut self, domain: &mut Domain<impl Device>) -> Result<()> {
        for lane in [Lane::OneSided, Lane::Messages] {
            while let Some(mut waiting) = self.session.waiting[lane as usize].pop_front() {
                let rest = &waiting.bytes[waiting.sent..];
                let room = match lane {
                    Lane::Messages => self.qps[self.widest_qp()].their_size,
                    Lane::OneSided => self.one_sided_room(domain, rest.len()),
                };
                let part = &rest[..rest.len().min(room)];
                let (is_last, qp) =
                    (part.len() == rest.len(), self.qp_for(lane, part.len()).expect("it was cut to fit"));
                let tag = if is_last { waiting.tag } else { tag_on(lane, PART) };
                let has_gone = self.send_on(domain, qp, tag, part.len(), |room| _ = room.append_bytes(part))?;
                waiting.sent += if has_gone { part.len() } else { 0 };
                if !has_gone || !is_last {
                    self.session.waiting[lane as usize].push_front(waiting);
                }
                if !has_gone {
                    domain.stalled.insert(self.peer);
                    break;
                }
            }
        }
        self.review_writing();
        Ok(())
    }

    /// See `Messaging::send_together`.
    pub fn send_together(
        &mut self,
        domain: &mut Domain<impl Device>,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        let room = |qp: usize| self.qps[qp].their_size.min(LARGEST_BUNDLE);
        let ready = (1..self.qps.len()).rev().filter(|&qp| self.is_ready(qp) && !self.is_held_up(Lane::Messages));
        let Some(qp) = ready.max_by_key(|&qp| room(qp)) else { return Ok(0) };
        let (mut count, mut len) = (0, 0);
        for size in messages.clone().map(|(_, parts)| parts[0].len() + parts[1].len()) {
            if size > LARGEST_BUNDLED || len + bundled_bytes(size) > room(qp) {
                break;
            }
            (count, len) = (count + 1, len + bundled_bytes(size));
        }
        // A buffer no larger than it takes.
        let qp = (1..=qp).find(|&qp| self.is_ready(qp) && len <= self.qps[qp].their_size).unwrap_or(qp);
        let fill = |room| _ = messages.take(count).fold(room, |room, (tag, parts)| append_bundled(room, tag, parts));
        let count = if count > 1 && self.send_on(domain, qp, BUNDLE, len, fill)? { count } else { 0 };
        domain.counters.fragments_coalesced += count as u64;
        Ok(count)
    }

    /// Frees the copies of what has arrived.
    #[inline(never)]
    pub fn free_acknowledged(&mut self, domain: &mut Domain<impl Device>) {
        while let Some(&(_, buffer)) = self.unacked.front().filter(|(count, _)| has_reached(self.acked, *count)) {
            domain.nics[self.adapter].send_buffers.give_back(buffer);
            self.unacked.pop_front();
        }
    }
}
