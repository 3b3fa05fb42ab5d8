//! Peers past the limit on connections, which are reached over each port's one datagram queue pair.
//!
//! An exchange costs a few hundred bytes and nothing pinned. Each lane has a stream each way, so that one-sided
//! operations, which all go by message here, are served while messages wait for the host.

use super::connection::Stage as ConnectionStage;
use super::datagram::{Datagram, Hello, SEGMENT_OVERHEAD, Segment, Step, Terms};
use super::receive::{Arrival, Home};
use super::stream::{Incoming, Outgoing, Part};
use super::upkeep::COURTESY;
use super::wireup::REPEAT;
use super::{RdmaLink, Site};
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
    /// The peer may not know of the exchange yet.
    Posting,
    Open,
    Leaving,
    /// The peer has said goodbye, and its last replies are being taken.
    Parted,
    /// It only acknowledges, until it is forgotten.
    Over,
}

pub struct Exchange {
    peer: PeerIndex,
    pub address: Address,
    pub route: Route,
    stage: Stage,
    mtu: u8,
    outgoing: [Outgoing; 2],
    incoming: [Incoming; 2],
    /// When the peer was last heard, or the exchange began or ended.
    heard: Duration,
    last_asked: Duration,
    /// Since when it has not been quiet. Silence before that is no fault, as the peer was not asked.
    busy_since: Option<Duration>,
    /// Until when work above the link counts as waiting for the peer.
    awaited_until: Duration,
    is_nudged: bool,
    has_carried: bool,
}

impl Exchange {
    pub fn send(
        &mut self,
        site: &mut Site<impl Device>,
        lane: Lane,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) -> bool {
        self.has_carried = true;
        let (outgoing, room) = (&mut self.outgoing[lane as usize], (128 << self.mtu) - SEGMENT_OVERHEAD);
        // Peers that take nothing must not keep a short fragment from any other.
        let is_affordable = site.datagram_bytes < site.config.budget / 8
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
        site.datagram_bytes += len;
        self.pump(site);
        true
    }

    /// Sends a part or none, with the acknowledgements of both lanes.
    fn transmit(&mut self, site: &mut Site<impl Device>, part: Option<(Lane, u32, Part)>, wants_answer: bool) -> bool {
        let answers = self.incoming.each_ref().map(|incoming| (incoming.expected, incoming.complains));
        let segment = Segment { from: site.own.id, mtu: site.least_mtu(), answers, wants_answer, part };
        let has_gone = site.send(&Datagram::Segment(segment), &self.address.token, &self.route);
        if has_gone {
            self.incoming.iter_mut().for_each(Incoming::note_answered);
            site.counters.datagrams_sent += 1;
        } else {
            site.congested.insert(self.peer);
        }
        has_gone
    }

    pub fn pump(&mut self, site: &mut Site<impl Device>) {
        for lane in [Lane::OneSided, Lane::Messages] {
            while let Some((number, part, is_again)) = self.outgoing[lane as usize].next() {
                let wants_answer = part.tag == GOODBYE || self.outgoing[lane as usize].timeouts > 0;
                if !self.transmit(site, Some((lane, number, part.clone())), wants_answer) {
                    break;
                }
                self.outgoing[lane as usize].note_sent();
                site.counters.datagrams_resent += u64::from(is_again);
            }
        }
        if self.incoming.iter().any(Incoming::must_answer_now) {
            self.transmit(site, None, false);
        }
        if self.is_quiet() && site.now >= self.awaited_until {
            self.busy_since = None;
        } else {
            self.start_timer(site);
        }
    }

    fn start_timer(&mut self, site: &mut Site<impl Device>) {
        self.busy_since.get_or_insert(site.now);
        site.timed.insert(self.peer);
    }

    pub fn await_until(&mut self, site: &mut Site<impl Device>, until: Duration) {
        self.awaited_until = until;
        self.start_timer(site);
    }

    /// For how long the peer has been silent while we were waiting for it.
    fn silence(&self, site: &Site<impl Device>, left_at: Option<Duration>) -> Duration {
        let awaited_since = [self.busy_since, site.all_awaited_since, left_at].into_iter().flatten().min();
        site.now - if self.is_over() { self.heard } else { self.heard.max(awaited_since.unwrap_or(site.now)) }
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    fn is_quiet(&self) -> bool {
        (self.stage == Stage::Over || (self.stage == Stage::Open && !self.is_nudged))
            && self.owes_nothing()
            && !self.incoming.iter().any(Incoming::owes_answer)
    }

    fn owes_nothing(&self) -> bool {
        self.outgoing.iter().all(|outgoing| outgoing.parts.is_empty())
    }

    /// One is enough until the peer has shown a sign of life.
    pub fn nudge(&mut self, site: &mut Site<impl Device>) {
        if self.stage == Stage::Open && !std::mem::replace(&mut self.is_nudged, true) {
            self.transmit(site, None, true);
            self.start_timer(site);
        }
    }

    /// `None` if it is malformed.
    fn take_part(
        &mut self,
        site: &mut Site<impl Device>,
        lane: Lane,
        number: u32,
        Part { tag, has_more, bytes }: Part,
    ) -> Option<()> {
        let incoming = &mut self.incoming[lane as usize];
        if !incoming.is_next(number) || self.stage == Stage::Over {
            return Some(());
        } else if lane == Lane::Messages && incoming.partial.is_empty() && site.heap_bytes >= site.config.budget / 8 {
            incoming.refuse();
            site.refused.insert(self.peer);
            return Some(());
        }
        self.has_carried = true;
        incoming.take(&bytes)?;
        if tag == GOODBYE {
            self.stage = Stage::Parted;
        } else if !has_more {
            (usize::from(tag) < TAGS).then_some(())?;
            let (entry, data) = site.store(&std::mem::take(&mut incoming.partial));
            site.lanes[lane as usize]
                .push_back(Arrival { fragment: Fragment { peer: self.peer, tag, data }, home: Home::Heap(entry) });
        }
        Some(())
    }

    /// Asks again for what was refused.
    pub fn note_room(&mut self, site: &mut Site<impl Device>) {
        self.incoming[Lane::Messages as usize].complains = true;
        self.pump(site);
    }

    fn post(&mut self, site: &mut Site<impl Device>) {
        site.say(
            Step::Post,
            Terms { mtu: site.least_mtu(), lines: vec![(0, 0)], ..Terms::default() },
            &self.address,
            &self.route,
        );
        self.last_asked = site.now;
    }

    pub fn describe(&self) -> String {
        let [messages, one_sided] = self.outgoing.each_ref().map(|outgoing| outgoing.parts.len());
        format!("by datagrams, MTU {}; {:?}, {} unacknowledged", 128 << self.mtu, self.stage, messages + one_sided)
    }
}

impl<D: Device> RdmaLink<D> {
    pub(super) fn exchange(&self, peer: PeerIndex) -> Option<&Exchange> {
        self.exchanges.get(peer)?.as_deref()
    }

    pub(super) fn with_exchange(&mut self, peer: PeerIndex) -> Option<(&mut Exchange, &mut Site<D>)> {
        Some((self.exchanges.get_mut(peer)?.as_deref_mut()?, &mut self.site))
    }

    /// With the peer's MTU if it has asked for the exchange.
    pub(super) fn open_exchange(&mut self, peer: PeerIndex, address: &Address, route: Route, their_mtu: Option<u8>) {
        let site = &mut self.site;
        let (stage, mtu) =
            (their_mtu.map_or(Stage::Posting, |_| Stage::Open), site.least_mtu().min(their_mtu.unwrap_or(1)));
        let ((outgoing, incoming, is_nudged, has_carried), heard, address) =
            (Default::default(), site.now, address.clone());
        self.exchanges.resize_with(self.exchanges.len().max(peer + 1), || None);
        self.exchanges_by_id.insert(address.id, peer);
        let exchange = Exchange {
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
        let exchange = self.exchanges[peer].insert(Box::new(exchange));
        site.counters.datagram_peers += 1;
        site.record_route(&exchange.address, route, ", by datagrams");
        if stage == Stage::Posting {
            exchange.post(site);
            site.timed.insert(peer);
        }
    }

    /// The peer is still calling, so our posts are lost. If it was never added, its calls show the only other routes.
    pub(super) fn post_again(&mut self, peer: PeerIndex, route: Route) {
        if let Some((exchange, site)) = self.with_exchange(peer).filter(|(each, _)| each.stage == Stage::Posting) {
            exchange.route = route;
            exchange.post(site);
        }
    }

    /// The peer has no room for a connection. One that it has ever accepted would have kept it from saying so.
    pub(super) fn take_post(&mut self, peer: PeerIndex, hello: &Hello, route: Route) {
        let mut address = hello.from.clone();
        if let Some(connection) = self.connection(peer) {
            if connection.session.has_opened
                || matches!(connection.stage, ConnectionStage::Joining(_) | ConnectionStage::Called)
            {
                return;
            }
            address = self.abandon_call(peer);
        }
        if self.exchange(peer).is_none() {
            self.open_exchange(peer, &address, route, Some(hello.terms.mtu));
        }
        let (exchange, site) = self.with_exchange(peer).expect("it is open");
        exchange.route = route;
        exchange.transmit(site, None, false);
    }

    pub(super) fn take_segment(&mut self, Segment { from, mtu, answers, wants_answer, part }: Segment, route: Route) {
        let Some(&peer) = self.exchanges_by_id.get(&from) else { return };
        let (exchange, site) = self.with_exchange(peer).expect("it is listed");
        site.counters.receive_completions += 1;
        if exchange.outgoing.iter().any(|outgoing| outgoing.timeouts >= TIMEOUTS_PER_ROUTE) {
            site.note_rail_up(route, false);
        }
        // Answers go back the way that things come, so only a sender ever has to look for another.
        (exchange.route, exchange.is_nudged) = (route, false);
        exchange.heard = if exchange.stage == Stage::Over { exchange.heard } else { site.now };
        if exchange.stage == Stage::Posting {
            (exchange.stage, exchange.mtu) = (Stage::Open, mtu.min(site.least_mtu()));
        }
        for (outgoing, (expected, is_missing)) in exchange.outgoing.iter_mut().zip(answers) {
            site.datagram_bytes -= outgoing.take_ack(expected, is_missing);
        }
        if part.is_some_and(|(lane, number, part)| exchange.take_part(site, lane, number, part).is_none()) {
            return self.halt_exchange(
                peer,
                Some(Notice::Failed(peer, Status::Protocol.because("it sent a malformed datagram"))),
            );
        } else if wants_answer {
            exchange.transmit(site, None, false);
        }
        exchange.pump(site);
    }

    /// Without `is_tick`, only for an exchange that is not quiet.
    pub(super) fn tend_exchange(&mut self, peer: PeerIndex, is_tick: bool) {
        let (left_at, is_leaving) = (self.left_at, self.left_at.is_some());
        let Some((exchange, site)) = self.with_exchange(peer) else { return };
        let (now, silence, grace) = (site.now, exchange.silence(site, left_at), site.config.grace_time);
        let patience = if exchange.stage == Stage::Posting { site.config.connect_time } else { grace };
        // A peer that never added us knows no other route for the reply that we are waiting for.
        let (longest_silence, interval) =
            if exchange.is_nudged { (5 * REPEAT, REPEAT) } else { (grace / 4, grace / 64) };
        let mut needs_route = false;
        match exchange.stage {
            Stage::Over if is_tick && silence >= COURTESY && !LANES.iter().any(|&lane| site.holds(peer, lane)) => {
                return self.forget_exchange(peer);
            }
            Stage::Over => return,
            Stage::Parted if !site.holds(peer, Lane::OneSided) => {
                return self.halt_exchange(peer, Some(Notice::Closed(peer)));
            }
            Stage::Leaving if exchange.owes_nothing() => return self.halt_exchange(peer, Some(Notice::Closed(peer))),
            _ if silence >= patience => {
                let cause = format!(
                    "it has answered no datagram for {} ms (see grace_ms; {})",
                    patience.as_millis(),
                    exchange.route.describe(site.device.ports())
                );
                let is_news = exchange.has_carried && !is_leaving;
                return self.halt_exchange(
                    peer,
                    Some(if is_news {
                        Notice::Failed(peer, Status::PeerLost.because(cause))
                    } else {
                        Notice::Closed(peer)
                    }),
                );
            }
            Stage::Posting if now >= exchange.last_asked + REPEAT => {
                exchange.post(site);
                needs_route = silence >= 5 * REPEAT;
            }
            Stage::Open if is_leaving && exchange.owes_nothing() => {
                exchange.outgoing[Lane::OneSided as usize].parts.push_back(Part {
                    tag: GOODBYE,
                    has_more: false,
                    bytes: Vec::new(),
                });
                exchange.stage = Stage::Leaving;
            }
            Stage::Open if silence >= longest_silence && now >= exchange.last_asked + interval.max(REPEAT) => {
                (needs_route, exchange.last_asked) = (exchange.last_asked > exchange.heard, now);
                exchange.transmit(site, None, true);
            }
            _ => {}
        }
        for outgoing in &mut exchange.outgoing {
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
        let (exchange, site) = self.with_exchange(peer).expect("it was there");
        exchange.pump(site);
        if exchange.incoming.iter().any(Incoming::owes_answer) {
            exchange.transmit(site, None, false);
        }
    }

    fn try_next_route(&mut self, peer: PeerIndex) {
        let routes = self.exchange(peer).map_or(Vec::new(), |exchange| self.routes_to(&exchange.address));
        let Some((exchange, site)) = self.with_exchange(peer).filter(|_| routes.len() > 1) else { return };
        if exchange.stage == Stage::Open && !exchange.owes_nothing() {
            site.note_rail_down(exchange.route, &Status::PeerLost.because("datagrams get no answer"));
        }
        let at = routes.iter().position(|&route| route == exchange.route);
        exchange.route = routes[at.map_or(0, |at| (at + 1) % routes.len())];
    }

    pub(super) fn halt_exchange(&mut self, peer: PeerIndex, notice: Option<Notice>) {
        let Some((exchange, site)) = self.with_exchange(peer).filter(|(exchange, _)| exchange.stage != Stage::Over)
        else {
            return;
        };
        if !matches!(notice, Some(Notice::Closed(_))) {
            site.say(Step::Refuse, Terms::default(), &exchange.address, &exchange.route);
        }
        let unsent = std::mem::take(&mut exchange.outgoing).into_iter().flat_map(|outgoing| outgoing.parts);
        site.datagram_bytes -= unsent.map(|part| part.bytes.len()).sum::<usize>();
        (exchange.stage, exchange.heard) = (Stage::Over, site.now);
        site.notices.extend(notice);
    }

    fn forget_exchange(&mut self, peer: PeerIndex) {
        self.exchanges[peer]
            .take()
            .into_iter()
            .for_each(|exchange| _ = self.exchanges_by_id.remove(&exchange.address.id));
        self.site.counters.datagram_peers -= 1;
        self.site.notices.push_back(Notice::Forgotten(peer));
    }

    /// Once it `is_late`, a goodbye need not get through.
    pub(super) fn exchanges_have_left(&self, is_late: bool) -> bool {
        let has_left = |exchange: &Exchange| {
            exchange.stage == Stage::Over || (is_late && (exchange.stage != Stage::Open || exchange.owes_nothing()))
        };
        self.exchanges.iter().flatten().all(|exchange| has_left(exchange))
    }
}
