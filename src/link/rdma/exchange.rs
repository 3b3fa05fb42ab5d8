//! Peers past the limit on connections, which are reached over each port's one datagram queue pair.
//!
//! A UD endpoint costs a few hundred bytes and nothing pinned. Each lane has a reliable channel each way, so that
//! one-sided operations, which all go by message here, are served while messages wait for the host.

use super::connection::Stage as ConnectionStage;
use super::datagram::{Datagram, Hello, SEGMENT_OVERHEAD, Segment, Step, Terms};
use super::receive::{Arrival, Location};
use super::stream::{Part, ReceiveChannel, SendChannel};
use super::upkeep::COURTESY;
use super::wireup::REPEAT;
use super::{Domain, RdmaLink};
use crate::base::error::Status;
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::address::Address;
use crate::link::{Fragment, LANES, Lane, Notice, PeerIndex, TAGS};
use std::time::Duration;

/// On the one-sided lane, after all else has been acknowledged.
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
    /// It only acknowledges, until it is forgotten.
    Over,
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
    /// Since when it has not been quiet. Silence before that is no fault, as the peer was not asked.
    busy_since: Option<Duration>,
    /// Until when work above the link counts as waiting for the peer.
    awaited_until: Duration,
    is_nudged: bool,
    has_carried: bool,
}

impl UdEndpoint {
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

    /// One is enough until the peer has shown a sign of life.
    pub fn nudge(&mut self, domain: &mut Domain<impl Device>) {
        if self.stage == Stage::Open && !std::mem::replace(&mut self.is_nudged, true) {
            self.transmit(domain, None, true);
            self.start_timer(domain);
        }
    }

    /// `None` if it is malformed.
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
        } else if lane == Lane::Messages && incoming.partial.is_empty() && domain.heap_bytes >= domain.config.budget / 8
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
            let (entry, data) = domain.store(&std::mem::take(&mut incoming.partial));
            domain.lanes[lane as usize].push_back(Arrival {
                fragment: Fragment { peer: self.peer, tag, data },
                location: Location::Heap(entry),
            });
        }
        Some(())
    }

    /// Asks again for what was refused.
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

    pub fn describe(&self) -> String {
        let [messages, one_sided] = self.outgoing.each_ref().map(|outgoing| outgoing.parts.len());
        format!("by datagrams, MTU {}; {:?}, {} unacknowledged", 128 << self.mtu, self.stage, messages + one_sided)
    }
}

impl<D: Device> RdmaLink<D> {
    pub(super) fn ud(&self, peer: PeerIndex) -> Option<&UdEndpoint> {
        self.ud_endpoints.get(peer)?.as_deref()
    }

    pub(super) fn with_ud(&mut self, peer: PeerIndex) -> Option<(&mut UdEndpoint, &mut Domain<D>)> {
        Some((self.ud_endpoints.get_mut(peer)?.as_deref_mut()?, &mut self.domain))
    }

    /// With the peer's MTU if it has asked for the UD endpoint.
    pub(super) fn open_ud(&mut self, peer: PeerIndex, address: &Address, route: Route, their_mtu: Option<u8>) {
        let domain = &mut self.domain;
        let (stage, mtu) =
            (their_mtu.map_or(Stage::Posting, |_| Stage::Open), domain.least_mtu().min(their_mtu.unwrap_or(1)));
        let ((outgoing, incoming, is_nudged, has_carried), heard, address) =
            (Default::default(), domain.now, address.clone());
        self.ud_endpoints.resize_with(self.ud_endpoints.len().max(peer + 1), || None);
        self.ud_peers_by_id.insert(address.id, peer);
        let endpoint = UdEndpoint {
            peer,
            address,
            route,
            stage,
            mtu,
            outgoing,
            incoming,
            heard,
            last_asked: heard,
            busy_since: Some(heard),
            awaited_until: Duration::ZERO,
            is_nudged,
            has_carried,
        };
        let endpoint = self.ud_endpoints[peer].insert(Box::new(endpoint));
        domain.counters.datagram_peers += 1;
        domain.record_route(&endpoint.address, route, ", by datagrams");
        if stage == Stage::Posting {
            endpoint.post(domain);
            domain.timed.insert(peer);
        }
    }

    /// The peer is still calling, so our posts are lost. If it was never added, its calls show the only other routes.
    pub(super) fn post_again(&mut self, peer: PeerIndex, route: Route) {
        if let Some((endpoint, domain)) = self.with_ud(peer).filter(|(each, _)| each.stage == Stage::Posting) {
            endpoint.route = route;
            endpoint.post(domain);
        }
    }

    /// The peer has no room for a connection. One that it has ever accepted would have kept it from saying so.
    pub(super) fn take_post(&mut self, peer: PeerIndex, hello: &Hello, route: Route) {
        let mut address = hello.from.clone();
        if let Some(connection) = self.connection(peer) {
            if connection.session.has_opened
                || matches!(connection.stage, ConnectionStage::Establishing(_) | ConnectionStage::Accepted)
            {
                return;
            }
            address = self.abandon_call(peer);
        }
        if self.ud(peer).is_none() {
            self.open_ud(peer, &address, route, Some(hello.terms.mtu));
        }
        let (endpoint, domain) = self.with_ud(peer).expect("it is open");
        endpoint.route = route;
        endpoint.transmit(domain, None, false);
    }

    pub(super) fn take_segment(&mut self, Segment { from, mtu, answers, wants_answer, part }: Segment, route: Route) {
        let Some(&peer) = self.ud_peers_by_id.get(&from) else { return };
        let (endpoint, domain) = self.with_ud(peer).expect("it is listed");
        domain.counters.receive_completions += 1;
        if endpoint.outgoing.iter().any(|outgoing| outgoing.timeouts >= TIMEOUTS_PER_ROUTE) {
            domain.note_rail_up(route, false);
        }
        // Answers go back the way that things come, so only a sender ever has to look for another.
        (endpoint.route, endpoint.is_nudged) = (route, false);
        endpoint.heard = if endpoint.stage == Stage::Over { endpoint.heard } else { domain.now };
        if endpoint.stage == Stage::Posting {
            (endpoint.stage, endpoint.mtu) = (Stage::Open, mtu.min(domain.least_mtu()));
        }
        for (outgoing, (expected, is_missing)) in endpoint.outgoing.iter_mut().zip(answers) {
            domain.datagram_bytes -= outgoing.take_ack(expected, is_missing);
        }
        if part.is_some_and(|(lane, number, part)| endpoint.take_part(domain, lane, number, part).is_none()) {
            return self
                .halt_ud(peer, Some(Notice::Failed(peer, Status::Protocol.because("it sent a malformed datagram"))));
        } else if wants_answer {
            endpoint.transmit(domain, None, false);
        }
        endpoint.pump(domain);
    }

    /// Without `is_tick`, only for a UD endpoint that is not quiet.
    pub(super) fn maintain_ud(&mut self, peer: PeerIndex, is_tick: bool) {
        let (left_at, is_leaving) = (self.left_at, self.left_at.is_some());
        let Some((endpoint, domain)) = self.with_ud(peer) else { return };
        let (now, silence, grace) = (domain.now, endpoint.silence(domain, left_at), domain.config.grace_time);
        let patience = if endpoint.stage == Stage::Posting { domain.config.connect_time } else { grace };
        // A peer that never added us knows no other route for the reply that we are waiting for.
        let (longest_silence, interval) =
            if endpoint.is_nudged { (5 * REPEAT, REPEAT) } else { (grace / 4, grace / 64) };
        let mut needs_route = false;
        match endpoint.stage {
            Stage::Over if is_tick && silence >= COURTESY && !LANES.iter().any(|&lane| domain.holds(peer, lane)) => {
                return self.forget_ud(peer);
            }
            Stage::Over => return,
            Stage::Closed if !domain.holds(peer, Lane::OneSided) => {
                return self.halt_ud(peer, Some(Notice::Closed(peer)));
            }
            Stage::Leaving if endpoint.owes_nothing() => return self.halt_ud(peer, Some(Notice::Closed(peer))),
            _ if silence >= patience => {
                let cause = format!(
                    "it has answered no datagram for {} ms (see grace_ms; {})",
                    patience.as_millis(),
                    endpoint.route.describe(domain.device.ports())
                );
                let is_news = endpoint.has_carried && !is_leaving;
                return self.halt_ud(
                    peer,
                    Some(if is_news {
                        Notice::Failed(peer, Status::PeerLost.because(cause))
                    } else {
                        Notice::Closed(peer)
                    }),
                );
            }
            Stage::Posting if now >= endpoint.last_asked + REPEAT => {
                endpoint.post(domain);
                needs_route = silence >= 5 * REPEAT;
            }
            Stage::Open if is_leaving && endpoint.owes_nothing() => {
                endpoint.outgoing[Lane::OneSided as usize].parts.push_back(Part {
                    tag: GOODBYE,
                    has_more: false,
                    bytes: Vec::new(),
                });
                endpoint.stage = Stage::Leaving;
            }
            Stage::Open if silence >= longest_silence && now >= endpoint.last_asked + interval.max(REPEAT) => {
                (needs_route, endpoint.last_asked) = (endpoint.last_asked > endpoint.heard, now);
                endpoint.transmit(domain, None, true);
            }
            _ => {}
        }
        for outgoing in &mut endpoint.outgoing {
            // A peer that answers and has no room is not cut off.
            needs_route |=
                outgoing.check_timer(now) && outgoing.timeouts >= TIMEOUTS_PER_ROUTE && silence >= 5 * REPEAT;
            if is_tick && outgoing.parts.is_empty() {
                outgoing.parts.shrink_to_fit();
            }
        }
        if needs_route {
            self.try_next_route(peer);
        }
        let (endpoint, domain) = self.with_ud(peer).expect("it was there");
        endpoint.pump(domain);
        if endpoint.incoming.iter().any(ReceiveChannel::owes_answer) {
            endpoint.transmit(domain, None, false);
        }
    }

    fn try_next_route(&mut self, peer: PeerIndex) {
        let routes = self.ud(peer).map_or(Vec::new(), |endpoint| self.routes_to(&endpoint.address));
        let Some((endpoint, domain)) = self.with_ud(peer).filter(|_| routes.len() > 1) else { return };
        if endpoint.stage == Stage::Open && !endpoint.owes_nothing() {
            domain.note_rail_down(endpoint.route, &Status::PeerLost.because("datagrams get no answer"));
        }
        let at = routes.iter().position(|&route| route == endpoint.route);
        endpoint.route = routes[at.map_or(0, |at| (at + 1) % routes.len())];
    }

    pub(super) fn halt_ud(&mut self, peer: PeerIndex, notice: Option<Notice>) {
        let Some((endpoint, domain)) = self.with_ud(peer).filter(|(endpoint, _)| endpoint.stage != Stage::Over) else {
            return;
        };
        if !matches!(notice, Some(Notice::Closed(_))) {
            domain.say(Step::Refuse, Terms::default(), &endpoint.address, &endpoint.route);
        }
        let unsent = std::mem::take(&mut endpoint.outgoing).into_iter().flat_map(|outgoing| outgoing.parts);
        domain.datagram_bytes -= unsent.map(|part| part.bytes.len()).sum::<usize>();
        (endpoint.stage, endpoint.heard) = (Stage::Over, domain.now);
        domain.notices.extend(notice);
    }

    fn forget_ud(&mut self, peer: PeerIndex) {
        self.ud_endpoints[peer]
            .take()
            .into_iter()
            .for_each(|endpoint| _ = self.ud_peers_by_id.remove(&endpoint.address.id));
        self.domain.counters.datagram_peers -= 1;
        self.domain.notices.push_back(Notice::Forgotten(peer));
    }

    /// Once it `is_late`, a goodbye need not get through.
    pub(super) fn ud_peers_have_left(&self, is_late: bool) -> bool {
        let has_left = |endpoint: &UdEndpoint| {
            endpoint.stage == Stage::Over || (is_late && (endpoint.stage != Stage::Open || endpoint.owes_nothing()))
        };
        self.ud_endpoints.iter().flatten().all(|endpoint| has_left(endpoint))
    }
}
