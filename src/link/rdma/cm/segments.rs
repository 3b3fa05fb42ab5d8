//! Starting a session, and sending and taking its segments.

use super::candidates::{Candidate, candidates};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::{Contact, Port, Route};
use crate::link::address::Address;
use crate::link::rdma::RdmaLink;
use crate::link::rdma::iface::Iface;
use crate::link::rdma::peer::{Life, Peer};
use crate::link::rdma::session::{Reception, Session};
use crate::link::rdma::ud::{Envelope, UdCarrier};
use crate::link::rdma::wire::datagram::{Body, Datagram, Flags, Head, Segment, mtu_bytes};
use crate::link::rdma::wire::listing::Listing;
use crate::link::{LANES, Notice, PeerIndex};
use std::time::Duration;

/// After so many unanswered pings, each further one goes on all routes.
const PINGS_ON_ONE_ROUTE: u32 = 3;
const MOST_ROUTES: usize = 8;

impl<D: Device> RdmaLink<D> {
    pub(in crate::link::rdma) fn ports_of(&self, listing: &[u8]) -> Vec<Port> {
        Listing::unpack(listing, &self.own.listing).map_or(Vec::new(), |listing| listing.0)
    }

    pub(in crate::link::rdma) fn routes_to(&self, listing: &[u8]) -> Vec<Candidate> {
        candidates(self.iface.domain.ports(), &self.ports_of(listing))
    }

    /// Starts the session with a peer that has been added.
    #[cold]
    pub(in crate::link::rdma) fn call(&mut self, index: PeerIndex, address: &Address) -> Result<()> {
        self.iface.domain.total_failure().map_or(Ok(()), Err)?;
        let routes = self.routes_to(address.rdma_listing());
        let best = self.paths.best(&routes).ok_or_else(|| Status::PeerLost.because("its connection has ended"))?;
        if let Some(allowed) = routes.iter().find(|each| each.route == best.route && each.mtu > best.mtu) {
            let (route, found) = (best.route.describe(self.iface.domain.ports()), mtu_bytes(best.mtu));
            let details =
                format!("{route} passes {found} bytes and not {}; check the switches' MTU", mtu_bytes(allowed.mtu));
            self.announcer.warn(&mut self.iface, "the network drops long packets", details);
        }
        // The session may have to move to any of the routes that work.
        let working = routes.iter().filter_map(|&each| self.paths.working(each, Duration::ZERO));
        self.start_session(index, address, best.route, working.map(|each| each.mtu).fold(best.mtu, u8::min));
        Ok(())
    }

    fn start_session(&mut self, index: PeerIndex, address: &Address, route: Route, mtu: u8) {
        let mtu = self.iface.domain.ports().iter().map(|port| port.mtu).fold(mtu, u8::min);
        self.peers.insert(Peer {
            session: Session::new(index),
            connection: None,
            ud: UdCarrier::new(route, mtu),
            identity: address.into(),
            listing: if address.tcp_len == 0 { address.listing.clone() } else { address.rdma_listing().into() },
            life: Life::Active,
            usage: Default::default(),
            history: None,
        });
        self.announcer.note_host(&self.iface, index, &address.host_name);
        self.has_peers = true;
        self.count_carriers();
    }

    /// Gives a peer beside what its segments need.
    pub(super) fn with_envelope(&mut self, index: PeerIndex) -> (&mut Peer, &mut Iface<D>, Envelope<'_>) {
        let mut flags = if self.has_room() { Flags::HAS_ROOM } else { Flags::empty() };
        let peer = &mut self.peers[index];
        let has_given_up = peer.life == Life::Over { has_given_up: true };
        flags.set(Flags::GIVEN_UP, has_given_up);
        flags.set(Flags::GOODBYE, self.left_at.is_some() && peer.life != Life::Active && !has_given_up);
        let is_live = peer.live().is_some();
        let closed = peer.history.as_ref().map_or(0, |history| history.epoch - u32::from(is_live));
        let address = if peer.ud.heard().is_none() { &self.greeting[..] } else { &[] };
        let window = self.crowd.window(self.iface.domain.device().datagram_buffers(peer.ud.route().port));
        let envelope = Envelope { token: peer.identity.token, address, closed, window, flags };
        (peer, &mut self.iface, envelope)
    }

    /// Sends a segment without data, and returns whether it has gone.
    pub(super) fn say(&mut self, index: PeerIndex, route: Route, flags: Flags, body: Body<'_>) -> bool {
        let (Peer { ud, session, .. }, iface, envelope) = self.with_envelope(index);
        ud.transmit(iface, session, Envelope { flags: envelope.flags | flags, ..envelope }, &route, (body, Span::EMPTY))
    }

    /// Has the peer's carrier send what it can. Acknowledgements that could wait for a ride go only if `is_late`.
    pub(in crate::link::rdma) fn pump(&mut self, index: PeerIndex, is_late: bool) {
        let Some(peer) = self.peers.get_mut(index) else { return };
        let is_connected = peer.is_connected();
        if let Some((connection, session)) = peer.open() {
            connection.post_transfers(&mut self.iface, index);
            connection.send_waiting(&mut self.iface, session);
        }
        if is_connected && !peer.ud.has_timers() {
            return;
        }
        let (Peer { ud, session, .. }, iface, envelope) = self.with_envelope(index);
        if !is_connected {
            ud.pump(iface, session, envelope);
        }
        ud.acknowledge(iface, session, envelope, is_late);
        if ud.is_ping_due(iface.now()) {
            self.ping(index);
        }
    }

    /// Pings the peer until it has seen what our segments say from now on.
    pub(in crate::link::rdma) fn ask(&mut self, index: PeerIndex) {
        let Peer { ud, session, .. } = &mut self.peers[index];
        ud.ask(&mut self.iface, session);
        self.ping(index);
    }

    fn ping(&mut self, index: PeerIndex) {
        let Peer { ud, listing, history, .. } = &self.peers[index];
        let mut routes = vec![ud.route()];
        if history.as_ref().is_some_and(|history| history.cause.is_some())
            || ud.question().is_some_and(|question| question.pings >= PINGS_ON_ONE_ROUTE)
        {
            let all = self.routes_to(listing);
            let is_likely = |each: &&Candidate| {
                each.rank == all[0].rank || self.paths.has_answered_since(each.route, Duration::ZERO)
            };
            routes.extend(
                all.iter()
                    .filter(is_likely)
                    .map(|each| each.route)
                    .filter(|&route| route != ud.route())
                    .take(MOST_ROUTES),
            );
        }
        if routes.into_iter().filter(|&route| self.say(index, route, Flags::PING, Body::Empty)).count() > 0 {
            self.peers[index].ud.note_ping(self.iface.now());
        } else {
            self.iface.agenda.stall(index);
        }
    }

    pub(in crate::link::rdma) fn take_datagram(&mut self, port: u8, bytes: &[u8]) {
        self.crowd.note_arrival(port);
        let iface = &mut self.iface;
        match Datagram::decode(bytes, &iface.own.token, port, iface.domain.ports()) {
            _ if iface.domain.is_dead(port) => {}
            Some((Datagram::Probe { token, mtu }, route)) => {
                _ = iface.send(&Datagram::Answer { mtu }, Span::EMPTY, &token, &route)
            }
            Some((Datagram::Answer { mtu }, route)) => self.paths.note_working(route, iface.now(), mtu),
            Some((Datagram::Segment(segment), route)) => {
                let known = self.peers.find(segment.head.from);
                if let Some(Some(index)) = known {
                    return self.take_segment(index, segment, route);
                }
                let Some(sender) =
                    Address::decode(segment.sender).ok().filter(|sender| sender.id == { segment.head.from })
                else {
                    return;
                };
                if known.is_some() || self.left_at.is_some() {
                    return self.turn_away(&sender, segment.head, route);
                }
                iface.agenda.notify(Notice::Caller(Box::new(sender)));
                self.callers.push_back((port, bytes.into()));
            }
            None => log::debug!("dropped a datagram that is not from this job, or not for this port"),
        }
    }

    /// See `Lifecycle::answer`.
    pub(in crate::link::rdma) fn take_call(&mut self, index: PeerIndex, welcome: Option<&Address>) {
        let Some((port, bytes)) = self.callers.pop_front() else { return };
        let decoded = Datagram::decode(&bytes, &self.iface.own.token, port, self.iface.domain.ports());
        let Some((Datagram::Segment(segment), route)) = decoded else { return };
        match (self.peers.get(index), welcome, Address::decode(segment.sender)) {
            (Some(_), ..) => {}
            (None, Some(address), _) => {
                self.start_session(index, address, route, segment.head.mtu);
                if address.rdma_listing().is_empty() {
                    self.iface.agenda.notify(Notice::Unlisted(index));
                }
            }
            (None, None, sender) => {
                return sender.into_iter().for_each(|sender| self.turn_away(&sender, segment.head, route));
            }
        }
        self.take_segment(index, segment, route);
    }

    fn turn_away(&mut self, sender: &Address, theirs: Head, route: Route) {
        let flags = if self.left_at.is_some() { Flags::GOODBYE | Flags::PONG } else { Flags::GIVEN_UP };
        let head = Head { from: self.iface.own.id, seen: theirs.serial, mtu: 1, flags, ..Head::default() };
        self.iface.send(
            &Datagram::Segment(Segment { head, sender: &[], body: Body::Empty }),
            Span::EMPTY,
            &sender.token,
            &route,
        );
    }

    fn take_segment(&mut self, index: PeerIndex, Segment { head, body, .. }: Segment<'_>, route: Route) {
        let flags = head.flags;
        self.iface.counters.receive_completions += 1;
        if flags.contains(Flags::GIVEN_UP) {
            let refusal = "it refused to connect, or has given up on this process; its own messages say why";
            let notice = self
                .left_at
                .map_or(Notice::Failed(index, Status::PeerLost.because(refusal)), |_| Notice::Closed(index));
            return self.end(index, Some(notice));
        } else if flags.contains(Flags::GOODBYE) {
            self.take_goodbye(index);
        } else {
            // Our end must stop before anything that the peer sent after stopping its own is taken, or a late write could
            // land on newer data.
            self.take_closed_epoch(index, head.closed);
        }
        self.take_head(index, head, route, matches!(body, Body::Part(..)));
        let peer = &mut self.peers[index];
        match body {
            _ if !matches!(peer.life, Life::Active | Life::Leaving) => {}
            Body::Empty => {}
            Body::Part(part, bytes) => {
                self.crowd.note_sender(index);
                if peer.ud.take_part(&mut self.iface, &mut peer.session, flags, (part, bytes)) == Reception::Malformed {
                    return self.end(
                        index,
                        Some(Notice::Failed(index, Status::Protocol.because("it sent a malformed datagram"))),
                    );
                }
                self.consider(index, 0);
            }
            Body::Request(terms) => self.take_request(index, &terms, route),
            Body::Accept(terms) => self.take_acceptance(index, &terms),
        }
        if flags.contains(Flags::PING) {
            self.say(index, route, Flags::PONG, Body::Empty);
        }
        self.iface.agenda.stall(index);
    }

    fn take_head(&mut self, index: PeerIndex, head: Head, route: Route, has_part: bool) {
        let (now, peer, iface) = (self.iface.now(), &mut self.peers[index], &mut self.iface);
        if peer.is_connected() {
            peer.ud.yield_parts();
        }
        let (before, pings) = (peer.ud.route(), peer.ud.question().map_or(0, |question| question.pings));
        let is_answered = peer.ud.take_head(iface, &mut peer.session, head);
        if let Some((connection, session)) = peer.open() {
            LANES.into_iter().for_each(|lane| connection.free_acknowledged(iface, session, lane));
        }
        if head.flags.contains(Flags::PONG) {
            self.paths.note_working(route, now, 0);
        }
        // Answers go back the way that data comes, so only a sender ever has to look for another route.
        let has_new_lid = Route { to: Contact { lid: before.to.lid, ..route.to }, ..route } == before;
        if is_answered || has_part || has_new_lid || (pings > 1 && head.flags.contains(Flags::PING)) {
            peer.ud.follow(route);
        }
        let cause = peer.history.as_mut().filter(|_| is_answered).and_then(|history| history.cause.take());
        if cause.is_some() {
            iface.counters.failovers += u64::from(cause.is_some_and(|(_, was_open)| was_open));
        } else if is_answered && pings > PINGS_ON_ONE_ROUTE && route.without_service() != before.without_service() {
            peer.history().doubts_since = now;
            self.announcer.note_rail_down(iface, before, &Status::PeerLost.because("datagrams get no answer"));
            self.announcer.note_rail_up(iface, route, true);
        }
        if is_answered && peer.life == Life::Leaving {
            self.end(index, Some(Notice::Closed(index)));
        }
    }
}
