//! Control messages: credits that found no ride, requests for more, the ring's offer, and goodbyes.
//!
//! They have buffers and tokens that data cannot use. Each says all that there is to say, so at most one is ever
//! waiting. The last control credit is spent only on a message that returns some, so the two ends cannot both run out.

use super::connection::{Connection, Stage};
use super::control_state::CONTROL_CREDITS;
use super::eager_ring;
use crate::base::error::Status;
use crate::device::{Device, LOCAL_WRITE, REMOTE_WRITE, Verb};
use crate::link::Lane;
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::wire::header::{CONTROL, Control, ControlFlags, Grant, HEADER_BYTES, Header, RING, has_reached};
use std::collections::VecDeque;
use zerocopy::IntoBytes;

impl Connection {
    pub fn open(&mut self, domain: &mut Domain<impl Device>) {
        (self.stage, self.control.credits) = (Stage::Open, CONTROL_CREDITS);
        // Until it has heard of the peer's queues, there is no point in asking for more.
        self.control.their_full = u8::MAX;
        for qp in 0..self.qps.len() {
            if self.qps[qp].rq.is_shared() {
                self.give_first_share(domain, qp);
            }
        }
        self.control.raise(ControlFlags::empty());
        self.note_opening(domain);
    }

    /// Gives a count that changes with everything that comes from the peer.
    pub fn arrivals(&self) -> u32 {
        self.received.wrapping_add(self.control.messages_received)
    }

    fn wanted(&self) -> u8 {
        let lacking = (0..self.qps.len()).fold(0, |mask, qp| mask | u8::from(self.credits[qp] == 0) << qp);
        lacking & self.control.awaited & !self.control.asked & !self.control.their_full
    }

    /// Notes that a send has found no credit on this queue pair, and asks the peer for more.
    #[cold]
    pub fn await_credit(&mut self, domain: &mut Domain<impl Device>, qp: usize) {
        domain.counters.credit_stalls += u64::from(self.control.awaited & 1 << qp == 0);
        self.control.awaited |= 1 << qp;
        self.control.is_needed |= self.wanted() != 0;
        self.send_control(domain);
    }

    pub fn ask_for_ack(&mut self, domain: &mut Domain<impl Device>) {
        if self.unacked.back().is_some_and(|&(last, _)| {
            !has_reached(self.control.ack_asked_at, last) || !has_reached(self.sent, self.control.ack_asked_at)
        }) {
            self.control.ack_asked_at = self.sent;
            self.control.raise(ControlFlags::WANT_ACK);
            self.send_control(domain);
        }
    }

    /// A write to a ring wakes nobody, so a peer that is computing must be asked before it acknowledges one.
    pub fn remind(&mut self) {
        if self.acked != self.sent && std::mem::replace(&mut self.control.ack_asked_at, self.sent) != self.sent {
            self.control.raise(ControlFlags::WANT_ACK);
        }
    }

    /// Wakes the peer's service thread. One nudge is enough until the peer has shown a sign of life.
    pub fn nudge(&mut self, domain: &mut Domain<impl Device>) {
        if self.is_open() && self.control.nudged_at.replace(self.arrivals()) != Some(self.arrivals()) {
            self.control.raise(ControlFlags::empty());
            self.send_control(domain);
        }
    }

    pub fn say_goodbye(&mut self, domain: &mut Domain<impl Device>) {
        if self.is_open()
            && self.session.waiting.iter().all(VecDeque::is_empty)
            && !std::mem::replace(&mut self.control.has_said_goodbye, true)
        {
            self.control.raise(ControlFlags::GOODBYE);
            self.send_control(domain);
        }
    }

    /// Sends a control message if one is needed and can go. Whatever frees a control credit or a token calls this
    /// again.
    #[inline(always)]
    pub fn send_control(&mut self, domain: &mut Domain<impl Device>) {
        if self.control.is_needed {
            self.try_control(domain);
        }
    }

    #[inline(never)]
    fn try_control(&mut self, domain: &mut Domain<impl Device>) {
        let state = &self.control;
        if state.credits <= u8::from(state.due == 0) || !self.qps[0].has_token(0) {
            return;
        }
        let mut message = Control { want: self.wanted(), sent: self.sent, ..Control::default() };
        for qp in 0..self.qps.len() {
            message.credits[qp] = self.take_due(domain, qp);
            message.full |= u8::from(self.qps[qp].rq.share == self.qps[qp].rq.most) << qp;
        }
        message.credits[RING] = std::mem::take(&mut self.ring_due);
        message.ring = self.reader.as_ref().map(|reader| reader.memory.chunk.place()).unwrap_or_default();
        let state = &mut self.control;
        message.flags = std::mem::take(&mut state.flags);
        message.flags.set(ControlFlags::RING_OPEN, state.our_ring_is_open);
        message.control_credits = std::mem::take(&mut state.due);
        (message.recall, message.returned) = (std::mem::take(&mut state.recall), std::mem::take(&mut state.returned));
        (state.asked, state.told_full, state.is_needed) = (state.asked | message.want, message.full, false);
        (state.credits, state.messages_sent) = (state.credits - 1, state.messages_sent + 1);
        let verb =
            if std::mem::take(&mut state.is_urgent) || message.want != 0 { Verb::UrgentSend } else { Verb::Send };

        let slot = state.slots[state.messages_sent % state.slots.len()];
        self.ack_sent = self.received;
        slot.memory.write_words(Header::new(CONTROL, Control::BYTES, 0, self.received, Grant::new(0, 0)).0);
        slot.memory.skip(HEADER_BYTES).append_bytes(message.as_bytes());
        domain.counters.control_messages += 1;
        // An engine that is leaving must know that its last words have gone.
        let must_signal = state.has_said_goodbye || self.stage != Stage::Open;
        self.qps[0].post(domain, verb, &[slot.sge(HEADER_BYTES + Control::BYTES)], must_signal);
    }

    pub fn take_control(&mut self, domain: &mut Domain<impl Device>, message: &Control) {
        let state = &mut self.control;
        state.messages_received = state.messages_received.wrapping_add(1);
        state.credits = state.credits.saturating_add(message.control_credits).min(CONTROL_CREDITS);
        state.due += 1;
        state.is_needed |= state.due >= CONTROL_CREDITS / 2;
        if !self.is_open() {
            return;
        }
        self.control.their_full = message.full;
        for qp in (0..self.qps.len()).chain([RING]) {
            self.take_grant(qp, message.credits[qp]);
        }
        for qp in 0..self.qps.len() {
            self.trade_shares(domain, message, qp);
        }
        self.follow_ring(domain, message);
        if message.flags.contains(ControlFlags::WANT_ACK) {
            (self.control.ack_wanted_at, self.control.has_duties) = (Some(message.sent), true);
        }
        if message.flags.contains(ControlFlags::GOODBYE) {
            (self.control.their_last, self.control.has_duties) = (Some(message.sent), true);
        }
        if message.flags.contains(ControlFlags::FAREWELL) && self.control.has_said_goodbye {
            self.part(domain);
        }
        self.control.is_needed |= self.wanted() != 0;
        self.do_duties(domain);
    }

    #[inline(always)]
    pub fn take_grant(&mut self, qp: usize, count: u16) {
        if count > 0 {
            self.credits[qp] = self.credits[qp].wrapping_add(count);
            self.control.asked &= !(1 << qp);
        }
    }

    fn trade_shares(&mut self, domain: &mut Domain<impl Device>, message: &Control, qp: usize) {
        if message.recall & 1 << qp != 0 {
            // A credit that a send is waiting for is kept, or two peers could pass it back and forth unused.
            let kept = self.credits[qp].min(u16::from(self.control.awaited >> qp & 1));
            let idle = std::mem::replace(&mut self.credits[qp], kept) - kept;
            self.control.returned[qp] = self.control.returned[qp].saturating_add(idle);
            self.control.is_needed |= idle > 0;
            self.control.is_urgent |= idle > 0;
        }
        let (rq, returned) = (&mut self.qps[qp].rq, message.returned[qp]);
        if !rq.is_shared() {
            return;
        } else if returned > rq.granted {
            return domain.fail(self.peer, Status::Protocol.because("it returned credits that it did not have"));
        } else if returned > 0 {
            rq.granted -= returned;
            self.control.recalled &= !(1 << qp);
            self.narrow(domain, qp, returned);
        }
        if message.want & 1 << qp != 0 {
            self.control.they_want |= 1 << qp;
            self.widen(domain, qp);
        }
    }

    fn follow_ring(&mut self, domain: &mut Domain<impl Device>, message: &Control) {
        let is_open = message.flags.contains(ControlFlags::RING_OPEN);
        let was_open = std::mem::replace(&mut self.control.their_ring_is_open, is_open);
        // The answer follows our last write on the same queue pair, and so wakes the peer if that write has not.
        self.control.is_needed |= was_open && !is_open;
        if is_open && !was_open && self.writer.is_none() && domain.room_in_budget() >= eager_ring::BYTES {
            self.writer = domain
                .pin(self.adapter, eager_ring::BYTES, LOCAL_WRITE)
                .ok()
                .map(|mirror| eager_ring::Writer::new(mirror, message.ring));
        }
        self.review_writing();
    }

    pub fn review_writing(&mut self) {
        self.may_write = self.control.their_ring_is_open && self.writer.is_some() && !self.is_held_up(Lane::Messages);
    }

    /// Offers an eager ring to a peer that sends small messages often.
    #[cold]
    pub fn open_ring(&mut self, domain: &mut Domain<impl Device>) {
        if self.reader.is_none()
            && domain.rings.len() < domain.config.most_rings
            && domain.room_in_budget() >= eager_ring::BYTES
        {
            self.reader = domain
                .pin(self.adapter, eager_ring::BYTES, LOCAL_WRITE | REMOTE_WRITE)
                .ok()
                .map(eager_ring::Reader::new);
            if self.reader.is_some() {
                self.ring_due = eager_ring::CREDITS;
                domain.rings.push(self.peer);
            }
        }
        self.small_arrivals = 0;
        self.set_ring_open(domain, self.reader.is_some());
    }

    pub fn set_ring_open(&mut self, domain: &mut Domain<impl Device>, is_open: bool) {
        if std::mem::replace(&mut self.control.our_ring_is_open, is_open) != is_open {
            // A writer that goes on to compute must still answer that it has stopped.
            self.control.is_urgent |= !is_open;
            self.control.is_needed = true;
            self.send_control(domain);
        }
    }

    /// Answers what had to wait for fragments that were still on their way.
    #[cold]
    pub fn do_duties(&mut self, domain: &mut Domain<impl Device>) {
        let state = &mut self.control;
        state.is_needed |= state.ack_wanted_at.take_if(|count| has_reached(self.received, *count)).is_some();
        state.has_duties = state.ack_wanted_at.is_some() || state.their_last.is_some();
        if state.their_last == Some(self.received) && self.stage == Stage::Open {
            if !state.has_said_goodbye {
                state.raise(ControlFlags::FAREWELL);
            }
            self.part(domain);
        }
        self.send_control(domain);
    }

    fn part(&mut self, domain: &Domain<impl Device>) {
        self.enter(Stage::Closed, domain.now);
        self.credits = Default::default();
    }
}
