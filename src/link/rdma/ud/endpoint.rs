//! Peers past the limit on connections, which are reached over each port's one datagram queue pair.
//!
//! A UD endpoint costs a few hundred bytes and nothing pinned. Each lane has a reliable channel each way, so that
//! one-sided operations, which all go by message here, are served while messages wait for the host.

use super::channel::{ReceiveChannel, SendChannel};
use crate::base::error::Status;
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::address::Address;
use crate::link::rdma::config::{COURTESY, REPEAT};
use crate::link::rdma::inbox::{Arrival, Location};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::wire::datagram::{Datagram, Part, SEGMENT_OVERHEAD, Segment, Step, Terms};
use crate::link::{Fragment, LANES, Lane, Notice, PeerIndex, TAGS};
use std::time::Duration;

/// The tag of the last part. It goes on the one-sided lane, after all else has been acknowledged.
const GOODBYE: u16 = u16::MAX;
/// After so many timeouts in a row, each further one tries the next route.
const TIMEOUTS_PER_ROUTE: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The peer may not know of the UD endpoint yet.
    Posting,
    Open,
    Leaving,
    /// The peer has said goodbye, and its last replies are being taken.
    Closed,
    /// The endpoint only acknowledges, until it is forgotten.
    Over,
}

/// What the link must do for an endpoint after a look at its timers.
pub enum Verdict {
    /// Its datagrams are to go out, on the next route if the present one seems dead.
    Send {
        needs_route: bool,
    },
    Halt(Notice),
    Forget,
    Nothing,
}

pub struct UdEndpoint {
    peer: PeerIndex,
    pub address: Address,
    pub route: Route,
    stage: Stage,
    mtu: u8,
    outgoing: [SendChannel; 2],
    incoming: [ReceiveChannel; 2],
    /// When the peer was last heard, or the UD endpoint began or ended.
    heard: Duration,
    last_asked: Duration,
    /// Since when the endpoint has been waiting for the peer. Silence before that is no fault, as the peer was not
    /// asked.
    busy_since: Option<Duration>,
    /// Until when work above the link counts as waiting for the peer.
    awaited_until: Duration,
    is_nudged: bool,
    has_carried: bool,
}

impl UdEndpoint {
    /// The peer's MTU is known if it is the peer that has asked for datagrams.
    pub fn open(
        domain: &mut Domain<impl Device>,
        peer: PeerIndex,
        address: Address,
        route: Route,
        their_mtu: Option<u8>,
    ) -> Self {
        let mut endpoint = Self {
            peer,
            address,
            route,
            stage: if their_mtu.is_some() { Stage::Open } else { Stage::Posting },
            mtu: domain.least_mtu().min(their_mtu.unwrap_or(1)),
            outgoing: Default::default(),
            incoming: Default::default(),
            heard: domain.now,
            last_asked: domain.now,
            busy_since: Some(domain.now),
            awaited_until: Duration::ZERO,
            is_nudged: false,
            has_carried: false,
        };
        if endpoint.stage == Stage::Posting {
            endpoint.post(domain);
            domain.timed.insert(peer);
        }
        endpoint
    }

    pub fn send(
        &mut self,
        domain: &mut Domain<impl Device>,
        lane: Lane,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) -> bool {
        self.has_carried = true;
        let (outgoing, room) = (&mut self.outgoing[lane as usize], (128 << self.mtu) - SEGMENT_OVERHEAD);
        // Peers that take nothing must not keep a short fragment from any other.
        let is_affordable = domain.datagram_bytes < domain.config.budget / 8
            || (outgoing.parts.is_empty() && (len <= 512 || lane == Lane::OneSided));
        if self.stage != Stage::Open || outgoing.is_full() || !is_affordable {
            return false;
        }
        let (bytes, count) = (Span::filled(len, fill), len.div_ceil(room).max(1));
        let part = |at: usize| Part {
            tag,
            has_more: at + 1 < count,
            bytes: bytes[at * room..len.min((at + 1) * room)].into(),
        };
        outgoing.parts.extend((0..count).map(part));
        domain.datagram_bytes += len;
        self.pump(domain);
        true
    }

    /// Sends a part or none, with the acknowledgements of both lanes.
    fn transmit(
        &mut self,
        domain: &mut Domain<impl Device>,
        part: Option<(Lane, u32, Part)>,
        wants_answer: bool,
    ) -> bool {
        let answers = self.incoming.each_ref().map(|incoming| (incoming.expected, incoming.complains));
        let segment = Segment { from: domain.own.id, mtu: domain.least_mtu(), answers, wants_answer, part };
        let has_gone = domain.send(&Datagram::Segment(segment), &self.address.token, &self.route);
        if has_gone {
            self.incoming.iter_mut().for_each(ReceiveChannel::note_answered);
            domain.counters.datagrams_sent += 1;
        } else {
            domain.congested.insert(self.peer);
        }
        has_gone
    }

    pub fn pump(&mut self, domain: &mut Domain<impl Device>) {
        for lane in [Lane::OneSided, Lane::Messages] {
            while let Some((number, part, is_again)) = self.outgoing[lane as usize].next() {
                let wants_answer = part.tag == GOODBYE || self.outgoing[lane as usize].timeouts > 0;
                if !self.transmit(domain, Some((lane, number, part.clone())), wants_answer) {
                    break;
                }
                self.outgoing[lane as usize].note_sent();
                domain.counters.datagrams_resent += u64::from(is_again);
            }
        }
        if self.incoming.iter().any(ReceiveChannel::must_answer_now) {
            self.transmit(domain, None, false);
        }
        if self.is_quiet() && domain.now >= self.awaited_until {
            self.busy_since = None;
        } else {
            self.start_timer(domain);
        }
    }

    fn start_timer(&mut self, domain: &mut Domain<impl Device>) {
        self.busy_since.get_or_insert(domain.now);
        domain.timed.insert(self.peer);
    }

    pub fn await_until(&mut self, domain: &mut Domain<impl Device>, until: Duration) {
        self.awaited_until = until;
        self.start_timer(domain);
    }

    /// For how long the peer has been silent while we were waiting for it.
    fn silence(&self, domain: &Domain<impl Device>, left_at: Option<Duration>) -> Duration {
        let awaited_since = [self.busy_since, domain.all_awaited_since, left_at].into_iter().flatten().min();
        domain.now - if self.is_over() { self.heard } else { self.heard.max(awaited_since.unwrap_or(domain.now)) }
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    fn is_quiet(&self) -> bool {
        (self.stage == Stage::Over || (self.stage == Stage::Open && !self.is_nudged))
            && self.owes_nothing()
            && !self.incoming.iter().any(ReceiveChannel::owes_answer)
    }

    fn owes_nothing(&self) -> bool {
        self.outgoing.iter().all(|outgoing| outgoing.parts.is_empty())
    }

    /// Wakes the peer's service thread. One nudge is enough until the peer has shown a sign of life.
    pub fn nudge(&mut self, domain: &mut Domain<impl Device>) {
        if self.stage == Stage::Open && !std::mem::replace(&mut self.is_nudged, true) {
            self.transmit(domain, None, true);
            self.start_timer(domain);
        }
    }

    /// Gives `None` if the part is malformed.
    fn take_part(
        &mut self,
        domain: &mut Domain<impl Device>,
        lane: Lane,
        number: u32,
        Part { tag, has_more, bytes }: Part,
    ) -> Option<()> {
        let incoming = &mut self.incoming[lane as usize];
        if !incoming.is_next(number) || self.stage == Stage::Over {
            return Some(());
        } else if lane == Lane::Messages
            && incoming.partial.is_empty()
            && domain.inbox.heap_bytes() >= domain.config.budget / 8
        {
            incoming.refuse();
            domain.refused.insert(self.peer);
            return Some(());
        }
        self.has_carried = true;
        incoming.take(&bytes)?;
        if tag == GOODBYE {
            self.stage = Stage::Closed;
        } else if !has_more {
            (usize::from(tag) < TAGS).then_some(())?;
            let (entry, data) = domain.inbox.store(&std::mem::take(&mut incoming.partial));
            domain.inbox.push(
                lane,
                Arrival { fragment: Fragment { peer: self.peer, tag, data }, location: Location::Heap(entry) },
            );
        }
        Some(())
    }

    /// Asks the peer to resend what was refused for lack of room.
    pub fn note_room(&mut self, domain: &mut Domain<impl Device>) {
        self.incoming[Lane::Messages as usize].complains = true;
        self.pump(domain);
    }

    fn post(&mut self, domain: &mut Domain<impl Device>) {
        domain.say(
            Step::Post,
            Terms { mtu: domain.least_mtu(), qps: vec![(0, 0)], ..Terms::default() },
            &self.address,
            &self.route,
        );
        self.last_asked = domain.now;
    }

    /// The peer is still calling, so our posts are lost. If it was never added, its calls show the only other routes.
    pub fn post_again(&mut self, domain: &mut Domain<impl Device>, route: Route) {
        if self.stage == Stage::Posting {
            self.route = route;
            self.post(domain);
        }
    }

    pub fn answer_post(&mut self, domain: &mut Domain<impl Device>, route: Route) {
        self.route = route;
        self.transmit(domain, None, false);
    }

    /// Returns `None` if the segment is malformed.
    pub fn take_segment(&mut self, domain: &mut Domain<impl Device>, segment: Segment, route: Route) -> Option<()> {
        let Segment { mtu, answers, wants_answer, part, .. } = segment;
        if self.outgoing.iter().any(|outgoing| outgoing.timeouts >= TIMEOUTS_PER_ROUTE) {
            domain.note_rail_up(route, false);
        }
        // Answers go back the way that things come, so only a sender ever has to look for another.
        (self.route, self.is_nudged) = (route, false);
        self.heard = if self.stage == Stage::Over { self.heard } else { domain.now };
        if self.stage == Stage::Posting {
            (self.stage, self.mtu) = (Stage::Open, mtu.min(domain.least_mtu()));
        }
        for (outgoing, (expected, is_missing)) in self.outgoing.iter_mut().zip(answers) {
            domain.datagram_bytes -= outgoing.take_ack(expected, is_missing);
        }
        if let Some((lane, number, part)) = part {
            self.take_part(domain, lane, number, part)?;
        }
        if wants_answer {
            self.transmit(domain, None, false);
        }
        self.pump(domain);
        Some(())
    }

    /// `left_at` is when this engine began to finalize.
    pub fn check_timers(
        &mut self,
        domain: &mut Domain<impl Device>,
        left_at: Option<Duration>,
        is_tick: bool,
    ) -> Verdict {
        let (peer, is_leaving) = (self.peer, left_at.is_some());
        let (now, silence, grace) = (domain.now, self.silence(domain, left_at), domain.config.grace_time);
        let patience = if self.stage == Stage::Posting { domain.config.connect_time } else { grace };
        // A peer that never added us knows no other route for the reply that we are waiting for.
        let (longest_silence, interval) = if self.is_nudged { (5 * REPEAT, REPEAT) } else { (grace / 4, grace / 64) };
        let holds = |lane| domain.inbox.holds(peer, lane);
        let mut needs_route = false;
        match self.stage {
            Stage::Over if is_tick && silence >= COURTESY && !LANES.into_iter().any(holds) => return Verdict::Forget,
            Stage::Over => return Verdict::Nothing,
            Stage::Closed if !holds(Lane::OneSided) => return Verdict::Halt(Notice::Closed(peer)),
            Stage::Leaving if self.owes_nothing() => return Verdict::Halt(Notice::Closed(peer)),
            _ if silence >= patience && (is_leaving || !self.has_carried) => {
                return Verdict::Halt(Notice::Closed(peer));
            }
            _ if silence >= patience => {
                let (time, route) = (patience.as_millis(), self.route.describe(domain.device.ports()));
                let cause = format!("it has answered no datagram for {time} ms (see grace_ms; {route})");
                return Verdict::Halt(Notice::Failed(peer, Status::PeerLost.because(cause)));
            }
            Stage::Posting if now >= self.last_asked + REPEAT => {
                self.post(domain);
                needs_route = silence >= 5 * REPEAT;
            }
            Stage::Open if is_leaving && self.owes_nothing() => {
                let goodbye = Part { tag: GOODBYE, has_more: false, bytes: Vec::new() };
                self.outgoing[Lane::OneSided as usize].parts.push_back(goodbye);
                self.stage = Stage::Leaving;
            }
            Stage::Open if silence >= longest_silence && now >= self.last_asked + interval.max(REPEAT) => {
                (needs_route, self.last_asked) = (self.last_asked > self.heard, now);
                self.transmit(domain, None, true);
            }
            _ => {}
        }
        for outgoing in &mut self.outgoing {
            // A peer that answers and has no room is not cut off.
            needs_route |=
                outgoing.check_timer(now) && outgoing.timeouts >= TIMEOUTS_PER_ROUTE && silence >= 5 * REPEAT;
            if is_tick && outgoing.parts.is_empty() {
                outgoing.parts.shrink_to_fit();
            }
        }
        Verdict::Send { needs_route }
    }

    /// Sends what it can, and any acknowledgement that has found no ride.
    pub fn flush(&mut self, domain: &mut Domain<impl Device>) {
        self.pump(domain);
        if self.incoming.iter().any(ReceiveChannel::owes_answer) {
            self.transmit(domain, None, false);
        }
    }

    pub fn try_next_route(&mut self, domain: &mut Domain<impl Device>, routes: &[Route]) {
        if routes.len() < 2 {
            return;
        } else if self.stage == Stage::Open && !self.owes_nothing() {
            domain.note_rail_down(self.route, &Status::PeerLost.because("datagrams get no answer"));
        }
        let at = routes.iter().position(|&route| route == self.route);
        self.route = routes[at.map_or(0, |at| (at + 1) % routes.len())];
    }

    /// Ends all traffic, and gives the notice unless that has happened before.
    pub fn halt(&mut self, domain: &mut Domain<impl Device>, notice: Option<Notice>) {
        if self.is_over() {
            return;
        } else if !matches!(notice, Some(Notice::Closed(_))) {
            domain.say(Step::Refuse, Terms::default(), &self.address, &self.route);
        }
        let unsent = std::mem::take(&mut self.outgoing).into_iter().flat_map(|outgoing| outgoing.parts);
        domain.datagram_bytes -= unsent.map(|part| part.bytes.len()).sum::<usize>();
        (self.stage, self.heard) = (Stage::Over, domain.now);
        domain.notices.extend(notice);
    }

    /// Once it `is_late`, a goodbye need not get through.
    pub fn has_left(&self, is_late: bool) -> bool {
        self.is_over() || (is_late && (self.stage != Stage::Open || self.owes_nothing()))
    }

    pub fn describe(&self) -> String {
        let [messages, one_sided] = self.outgoing.each_ref().map(|outgoing| outgoing.parts.len());
        format!("by datagrams, MTU {}; {:?}, {} unacknowledged", 128 << self.mtu, self.stage, messages + one_sided)
    }
}
