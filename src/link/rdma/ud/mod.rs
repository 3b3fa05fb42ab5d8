//! The carrier that every peer starts on: unreliable datagrams over each port's one UD queue pair, or over UDP.
//!
//! It pins nothing for a peer. Every segment has a serial number, and names the highest that its sender has seen. A part
//! is lost if the peer has seen it or a later segment and still expects it, and the lane then goes back to it. A timeout
//! only sends a ping, so a peer that is merely slow causes no resend.

mod crowd;
mod window;

pub use crowd::Crowd;

use super::iface::Iface;
use super::inbox::Location;
use super::session::{Reception, Session};
use super::wire::datagram::{Body, Datagram, Flags, Head, Segment, room_for_data};
use super::wire::header::{Part, Position, has_reached, split_tag};
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::{LANES, Lane};
use std::collections::VecDeque;
use std::time::Duration;
use window::Window;

/// What the link wants said in a segment, besides the state of the carrier.
#[derive(Clone, Copy)]
pub struct Envelope<'a> {
    pub token: [u8; 16],
    /// Our address, for a peer that may not know us.
    pub address: &'a [u8],
    pub closed: u32,
    pub window: u8,
    pub flags: Flags,
}

/// A part that has been sent and not acknowledged.
struct Flight {
    serial: u32,
    end: Position,
    sent_at: Duration,
}

/// The wait for the peer to show that it has seen a segment.
pub struct Question {
    serial: u32,
    pub since: Duration,
    next_ping: Duration,
    pub pings: u32,
}

struct Outstanding {
    question: Question,
    flights: [VecDeque<Flight>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Debt {
    None,
    /// The acknowledgement may wait for a ride, or for the next maintenance.
    Later,
    Now,
}

pub struct UdCarrier {
    route: Route,
    mtu: u8,
    serial: u32,
    seen: u32,
    window: Window,
    /// The flags of the newest segment, and when that came, in hundredths of a second.
    theirs: Option<Flags>,
    heard_at: u32,
    debt: Debt,
    has_refused: bool,
    outstanding: Option<Box<Outstanding>>,
}

impl UdCarrier {
    pub fn new(route: Route, mtu: u8) -> Self {
        let (window, debt) = (Window::default(), Debt::None);
        Self {
            route,
            mtu,
            serial: 0,
            seen: 0,
            window,
            theirs: None,
            heard_at: 0,
            debt,
            has_refused: false,
            outstanding: None,
        }
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn follow(&mut self, route: Route) {
        self.route = route;
    }

    pub fn mtu(&self) -> u8 {
        self.mtu
    }

    pub fn heard(&self) -> Option<Duration> {
        self.theirs.map(|_| Duration::from_millis(10) * self.heard_at)
    }

    pub fn peer_says(&self, flag: Flags) -> bool {
        self.theirs.is_some_and(|flags| flags.contains(flag))
    }

    pub fn question(&self) -> Option<&Question> {
        self.outstanding.as_ref().map(|outstanding| &outstanding.question)
    }

    pub fn has_timers(&self) -> bool {
        self.outstanding.is_some() || self.debt != Debt::None
    }

    fn in_flight(&self) -> usize {
        self.outstanding.as_ref().map_or(0, |each| each.flights[0].len() + each.flights[1].len())
    }

    fn may_send(&self, lane: Lane) -> bool {
        self.in_flight() < self.window.size() && (lane == Lane::OneSided || !self.peer_says(Flags::FULL))
    }

    /// Whether a new fragment would start to leave at once. If not, it stays with the caller.
    pub fn takes(&self, iface: &Iface<impl Device>, session: &Session, lane: Lane, len: usize) -> bool {
        // Peers that take nothing must not keep a short fragment from any other.
        let is_affordable = iface.retained.bytes() < iface.config.budget / 8
            || (self.in_flight() == 0 && (len <= 512 || lane == Lane::OneSided));
        is_affordable && self.may_send(lane) && !session.has_waiting(lane)
    }

    /// Sends a segment, and returns `false` if the port has no room for it now.
    pub fn transmit(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &Session,
        envelope: Envelope<'_>,
        route: &Route,
        (body, data): (Body<'_>, Span),
    ) -> bool {
        let Envelope { token, address, closed, window, mut flags } = envelope;
        // A message that has begun holds its room, which only its remaining parts can free.
        flags.set(Flags::FULL, self.has_refused && session.expected(Lane::Messages).offset == 0);
        let (serial, expected) = (self.serial.wrapping_add(1), LANES.map(|lane| session.expected(lane)));
        let head = Head { from: iface.own.id, serial, seen: self.seen, closed, expected, window, mtu: self.mtu, flags };
        let has_gone = iface.send(&Datagram::Segment(Segment { head, sender: address, body }), data, &token, route);
        if has_gone {
            (self.serial, self.debt) = (serial, Debt::None);
            iface.counters.datagrams_sent += 1;
        }
        has_gone
    }

    /// Sends as much of what waits in the session as the window allows.
    pub fn pump(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, envelope: Envelope<'_>) {
        let room = room_for_data(self.mtu, envelope.address);
        for lane in [Lane::OneSided, Lane::Messages] {
            while let Some((part, rest)) = session.next_part(lane).filter(|_| self.may_send(lane)) {
                let (data, route, mut envelope) = (rest.take(room), self.route, envelope);
                envelope.flags.set(Flags::ACK_SOON, 2 * (self.in_flight() + 1) > self.window.size());
                if !self.transmit(iface, session, envelope, &route, (Body::Part(part, &[]), data)) {
                    return iface.agenda.stall(session.peer());
                }
                session.advance(lane, data.len());
                let flight = Flight { serial: self.serial, end: part.end(data.len()), sent_at: iface.now() };
                self.expect_answer(iface, session, flight.serial).flights[lane as usize].push_back(flight);
            }
        }
        // The word that a full peer has room again can be lost.
        if session.has_waiting(Lane::Messages) {
            self.expect_answer(iface, session, self.serial.wrapping_add(1));
        }
    }

    /// Sends an acknowledgement that has found no ride. One that is not pressing goes only if `is_late`.
    pub fn acknowledge(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &Session,
        envelope: Envelope<'_>,
        is_late: bool,
    ) {
        let (is_due, route) = (self.debt >= if is_late { Debt::Later } else { Debt::Now }, self.route);
        if is_due && !self.transmit(iface, session, envelope, &route, (Body::Empty, Span::EMPTY)) {
            iface.agenda.stall(session.peer());
        }
    }

    fn expect_answer(&mut self, iface: &mut Iface<impl Device>, session: &Session, serial: u32) -> &mut Outstanding {
        let timeout = if self.peer_says(Flags::FULL) { Window::LONGEST_TIMEOUT } else { self.window.timeout(0) };
        self.outstanding.get_or_insert_with(|| {
            let since = iface.now();
            iface.agenda.timed.insert(session.peer());
            let question = Question { serial, since, next_ping: since + timeout, pings: 0 };
            Box::new(Outstanding { question, flights: Default::default() })
        })
    }

    /// Has the peer pinged from now on, until it has seen a segment that is sent after this call.
    pub fn ask(&mut self, iface: &mut Iface<impl Device>, session: &Session) {
        let serial = self.serial.wrapping_add(1);
        let question = &mut self.expect_answer(iface, session, serial).question;
        (question.serial, question.next_ping) = (serial, Duration::ZERO);
    }

    pub fn is_ping_due(&self, now: Duration) -> bool {
        self.question().is_some_and(|question| now >= question.next_ping)
    }

    pub fn note_ping(&mut self, now: Duration) {
        if let Some(Outstanding { question, .. }) = self.outstanding.as_deref_mut() {
            question.pings += 1;
            question.next_ping = now + self.window.timeout(question.pings);
        }
    }

    /// Stops following the parts in flight, as a connection sends them again.
    pub fn yield_parts(&mut self) {
        self.outstanding.iter_mut().for_each(|outstanding| outstanding.flights = Default::default());
    }

    pub fn fall_silent(&mut self) {
        (self.outstanding, self.debt) = (None, Debt::None);
    }

    /// Takes the state that a segment carries. Returns whether it answers the question.
    pub fn take_head(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, head: Head) -> bool {
        let now = iface.now();
        if self.theirs.is_some() && has_reached(self.seen, head.serial) {
            return false;
        }
        (self.seen, self.mtu) = (head.serial, self.mtu.min(head.mtu));
        (self.theirs, self.heard_at) = (Some(head.flags), (now.as_millis() / 10) as u32);
        self.window.limit_to(head.window);
        for (lane, expected) in LANES.into_iter().zip(head.expected) {
            let is_current = session.take_ack(&mut iface.retained, lane, expected.number);
            let Some(outstanding) = self.outstanding.as_mut().filter(|_| is_current) else { continue };
            let flights = &mut outstanding.flights[lane as usize];
            while let Some(flight) = flights.front().filter(|flight| expected.has_reached(flight.end)) {
                self.window.note_arrival((flight.serial == head.seen).then(|| now - flight.sent_at));
                flights.pop_front();
            }
            if flights.front().is_some_and(|flight| has_reached(head.seen, flight.serial)) {
                iface.counters.datagrams_resent += flights.drain(..).len() as u64;
                session.rewind(lane, expected.offset as usize);
                if !head.flags.contains(Flags::FULL) {
                    self.window.note_loss();
                }
            }
        }
        let Some(answered) = self.outstanding.take_if(|each| has_reached(head.seen, each.question.serial)) else {
            return false;
        };
        if let Some(serial) = answered.flights.iter().find_map(|flights| flights.front().map(|flight| flight.serial)) {
            self.expect_answer(iface, session, serial).flights = answered.flights;
        }
        true
    }

    pub fn take_part(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        flags: Flags,
        (part, bytes): (Part, &[u8]),
    ) -> Reception {
        let lane = split_tag(part.tag).0;
        // One-sided requests are served whatever the host does, so they always find room.
        let reception = if lane == Lane::Messages && session.expected(lane).offset == 0 && iface.is_inbox_full() {
            self.has_refused = true;
            iface.agenda.refused.insert(session.peer());
            Reception::Early
        } else {
            let copy = |room: Span, skip| _ = room.append_bytes(&bytes[skip..]);
            session.take_part(&mut iface.inbox, (part, bytes.len()), copy, Location::Heap)
        };
        let is_pressing =
            flags.contains(Flags::ACK_SOON) || matches!(reception, Reception::Early | Reception::Repeated);
        self.debt = self.debt.max(if is_pressing { Debt::Now } else { Debt::Later });
        iface.agenda.timed.insert(session.peer());
        reception
    }

    /// Has the peer told that its messages would find room again.
    pub fn note_room(&mut self) {
        (self.has_refused, self.debt) = (false, Debt::Now);
    }
}
