//! Control messages: credits and acknowledgements that found no ride, the state of the eager ring, and closing.
//!
//! They have buffers and tokens that data cannot use. Each says all that there is to say, so at most one is ever
//! waiting. The last control credit is spent only on a message that returns some, so the two ends cannot both run out.

use super::{Connection, Stage};
use crate::base::error::{Result, Status};
use crate::device::{Device, Verb};
use crate::link::LANES;
use crate::link::rdma::agenda::Chore;
use crate::link::rdma::config::CONTROL_CREDITS;
use crate::link::rdma::iface::Iface;
use crate::link::rdma::nic::{Buffer, Need};
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::header::{CONTROL, Control, ControlFlags, Grant, HEADER_BYTES, Header, RING, has_reached};
use zerocopy::IntoBytes;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Closing {
    #[default]
    No,
    /// We will ask the peer to close once our transfers are done.
    Wanted,
    Asked,
    /// The peer has asked, and we will close once our transfers are done.
    Agreed,
}

#[derive(Default)]
pub struct ControlState {
    is_needed: bool,
    /// Whether the next control message wakes the peer's service thread.
    is_urgent: bool,
    /// The flags that the next control message carries.
    flags: ControlFlags,
    credits: u8,
    due: u8,
    /// A send buffer for each control credit. They are used in turn.
    slots: Vec<Buffer>,
    messages_received: u32,
    /// A bit for each queue pair that has enough credits due to be worth a place in the next header.
    rides_due: u8,
    /// What had been sent when we last asked for an acknowledgement, and what the peer wants to hear has arrived.
    ack_asked_at: [u32; 2],
    ack_wanted_at: Option<[u32; 2]>,
    /// What had come from the peer when it was last nudged.
    nudged_at: Option<u32>,
    closing: Closing,
}

impl ControlState {
    pub fn new(iface: &mut Iface<impl Device>, adapter: usize) -> Result<Self> {
        let mut state = Self::default();
        while state.slots.len() < CONTROL_CREDITS.into() {
            match iface.domain.take_send_buffer(adapter, Control::BYTES, Need::Essential) {
                Ok(buffer) => state.slots.extend(buffer),
                Err(error) => {
                    state.free(iface, adapter);
                    return Err(error);
                }
            }
        }
        Ok(state)
    }

    pub fn free(self, iface: &mut Iface<impl Device>, adapter: usize) {
        self.slots.into_iter().for_each(|buffer| iface.domain.give_back_send_buffer(adapter, buffer));
    }

    #[inline(always)]
    pub fn request(&mut self) {
        self.is_needed = true;
    }

    pub fn raise(&mut self, flags: ControlFlags) {
        (self.flags, self.is_needed, self.is_urgent) = (self.flags | flags, true, true);
    }

    pub fn fall_silent(&mut self) {
        (self.credits, self.ack_wanted_at) = (0, None);
    }

    #[inline(always)]
    pub fn has_ride_due(&self) -> bool {
        self.rides_due != 0
    }

    #[inline(always)]
    pub fn owes_ack(&self) -> bool {
        self.ack_wanted_at.is_some()
    }

    pub fn is_at_rest(&self) -> bool {
        !self.is_needed && self.closing == Closing::No
    }

    /// Gives the control credits that we hold, and those that we owe.
    #[cfg(test)]
    pub fn credits(&self) -> (u8, u8) {
        (self.credits, self.due)
    }
}

impl Connection {
    /// Sends the first control message, which brings the peer its credits.
    pub(super) fn greet(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        self.control.credits = CONTROL_CREDITS;
        self.control.raise(ControlFlags::empty());
        self.send_control(iface, session);
    }

    /// Gives a count that changes with everything that comes from the peer.
    pub(super) fn arrivals(&self, session: &Session) -> u32 {
        session.received().into_iter().fold(self.control.messages_received, u32::wrapping_add)
    }

    /// Decides whether a queue pair's credits are to be sent. It follows any change to them.
    pub(super) fn review_credits(&mut self, qp: usize) {
        let Some(rq) = &self.qps[qp].rq else { return };
        self.control.rides_due |= u8::from(rq.is_worth_a_ride()) << qp;
        self.control.is_needed |= rq.is_worth_a_message();
    }

    /// Posts a queue pair's freed buffers, and gives the credits that must now be sent.
    fn take_credits(&mut self, iface: &mut Iface<impl Device>, at: usize) -> u16 {
        self.control.rides_due &= !(1 << at);
        let qp = &mut self.qps[at];
        let Some(rq) = &mut qp.rq else { return 0 };
        let posted = rq.post(iface.domain.device_mut(), qp.handle.qp, qp.id);
        posted.map_err(|error| iface.agenda.fail(qp.id.peer(), error)).map_or(0, |()| rq.grant())
    }

    #[inline(never)]
    pub(super) fn grant_for_a_ride(&mut self, iface: &mut Iface<impl Device>) -> Grant {
        let qp = self.control.rides_due.trailing_zeros() as usize;
        Grant::new(qp, self.take_credits(iface, qp))
    }

    #[inline(always)]
    pub(super) fn take_grant(&mut self, qp: usize, count: u16) {
        if qp == RING {
            self.outbound.add_credits(count);
        } else if qp < self.qps.queue_count() {
            self.qps[qp].credits = self.qps[qp].credits.wrapping_add(count);
        }
    }

    /// Asks for what is unacknowledged to be acknowledged. A write to a ring wakes nobody, so a peer that is computing
    /// must be asked before it acknowledges one.
    pub fn ask_for_ack(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        let is_unasked = self.is_open() && session.unacknowledged() > 0 && self.control.ack_asked_at != session.sent();
        if is_unasked {
            self.control.ack_asked_at = session.sent();
            self.control.raise(ControlFlags::WANT_ACK);
            self.send_control(iface, session);
        }
    }

    /// Answers a request for an acknowledgement once more, when the fragments that it had overtaken have arrived.
    pub(super) fn review_ack(&mut self, session: &Session) {
        let has_all = |sent: &mut [u32; 2]| {
            session.received().into_iter().zip(*sent).all(|(count, mark)| has_reached(count, mark))
        };
        self.control.is_needed |= self.control.ack_wanted_at.take_if(has_all).is_some();
    }

    /// Wakes the peer's service thread. One nudge is enough until the peer has shown a sign of life.
    pub fn nudge(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        let arrivals = Some(self.arrivals(session));
        if std::mem::replace(&mut self.control.nudged_at, arrivals) != arrivals {
            self.control.raise(ControlFlags::empty());
            self.send_control(iface, session);
        }
    }

    pub fn is_closing(&self) -> bool {
        self.control.closing != Closing::No
    }

    /// Starts to close an open connection. Fragments use it to the end, as the session sends again what it loses.
    pub fn close(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if !self.is_closing() {
            self.control.closing = Closing::Wanted;
            self.hold_transfers(iface.now());
            self.go_on_closing(iface, session);
        }
    }

    pub(super) fn go_on_closing(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        match self.control.closing {
            Closing::Wanted if self.rails.is_idle() => {
                self.control.closing = Closing::Asked;
                self.control.raise(ControlFlags::CLOSE);
                self.send_control(iface, session);
            }
            Closing::Agreed if self.rails.is_idle() => iface.agenda.add(Chore::Close(session.peer())),
            _ => {}
        }
    }

    /// Sends a control message if one is needed and can go. Whatever frees a control credit or a token calls this
    /// again.
    #[inline(always)]
    pub(super) fn send_control(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if self.control.is_needed {
            self.try_control(iface, session);
        }
    }

    #[inline(never)]
    fn try_control(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if self.control.credits <= u8::from(self.control.due == 0) || !self.qps[0].has_token(0) {
            return;
        }
        let mut credits = [0; RING + 1];
        (0..self.qps.queue_count()).for_each(|qp| credits[qp] = self.take_credits(iface, qp));
        credits[RING] = self.inbound.take_due();
        let (state, (ring, ring_flags)) = (&mut self.control, self.inbound.offer());
        let (flags, control_credits) = (std::mem::take(&mut state.flags) | ring_flags, std::mem::take(&mut state.due));
        let (sent, received) = (session.sent(), LANES.map(|lane| session.report(lane)));
        let message = Control { flags, control_credits, sent, received, ring, credits };
        (state.credits, state.is_needed) = (state.credits - 1, false);
        let verb = if std::mem::take(&mut state.is_urgent) { Verb::UrgentSend } else { Verb::Send };
        state.slots.rotate_left(1);
        let slot = state.slots[0];
        slot.memory.write_words(Header::new(CONTROL, Control::BYTES, 0, 0, Grant::new(0, 0)).0);
        slot.memory.skip(HEADER_BYTES).append_bytes(message.as_bytes());
        iface.counters.control_messages += 1;
        self.qps[0].post(iface, verb, &[slot.sge(HEADER_BYTES + Control::BYTES)], false);
    }

    pub(super) fn take_control(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, message: Control) {
        if self.control.due == CONTROL_CREDITS {
            return iface
                .agenda
                .fail(session.peer(), Status::Protocol.because("it sent a control message without a credit"));
        }
        let state = &mut self.control;
        (state.messages_received, state.due) = (state.messages_received.wrapping_add(1), state.due + 1);
        state.credits = state.credits.saturating_add(message.control_credits).min(CONTROL_CREDITS);
        state.is_needed |= state.due == CONTROL_CREDITS - 1;
        // What the peer wrote to the ring before this message comes before it.
        self.poll_ring(iface, session);
        for (lane, received) in LANES.into_iter().zip(message.received) {
            self.take_ack(iface, session, lane, received);
        }
        if !self.is_open() {
            self.open(iface, session);
        }
        { message.credits }.into_iter().enumerate().for_each(|(qp, count)| self.take_grant(qp, count));
        self.follow_rings(iface, session, &message);
        if message.flags.contains(ControlFlags::WANT_ACK) {
            (self.control.ack_wanted_at, self.control.is_needed) = (Some(message.sent), true);
            self.review_ack(session);
        }
        if message.flags.contains(ControlFlags::CLOSE) {
            self.control.closing = Closing::Agreed;
            self.hold_transfers(iface.now());
            self.go_on_closing(iface, session);
        }
        self.send_control(iface, session);
    }

    /// Takes the session over from the datagrams, which may still bring the peer some of the same fragments.
    fn open(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if std::mem::replace(&mut self.stage, Stage::Open) == Stage::Accepted {
            self.greet(iface, session);
        }
        self.since = iface.now();
        LANES.into_iter().for_each(|lane| session.rewind(lane, 0));
        iface.agenda.add(Chore::Opened(session.peer()));
        iface.agenda.stall(session.peer());
    }
}
