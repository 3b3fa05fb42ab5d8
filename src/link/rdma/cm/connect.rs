//! Giving a busy peer a connection, while its fragments go on travelling by datagram.
//!
//! Either end may request one, and if two requests cross, that of the lower id holds. An end declines by saying that it
//! has closed the request's epoch. An attempt that fails costs only speed.

use super::candidates::{SLOW_RATIO, candidates};
use crate::base::error::{Error, Status};
use crate::device::Device;
use crate::device::port::{Contact, Route};
use crate::link::PeerIndex;
use crate::link::rdma::RdmaLink;
use crate::link::rdma::peer::{Life, Peer};
use crate::link::rdma::rc::{Connection, Plan, RailPlan, Stage};
use crate::link::rdma::wire::datagram::{Body, Flags, RailTerms, Terms, room_for_rails};
use crate::link::rdma::wire::header::MOST_QUEUES;
use std::time::Duration;

/// A transfer waits this long for a connection that is on its way, and then goes by message.
pub const HOLD_TIME: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_secs(1);
/// The fragments after which a peer contends for another's connection or ring. UDP is slow enough to warrant fewer.
const QUOTA: u32 = 128;
const QUOTA_BY_UDP: u32 = 16;

impl<D: Device> RdmaLink<D> {
    fn connection_limit(&self) -> usize {
        self.admission.limit(self.iface.config.most_connections, self.iface.config.fitting_connections)
    }

    /// Each connection brings new credits, so a host that leaves its messages waiting gets none.
    pub(in crate::link::rdma) fn has_room(&self) -> bool {
        self.peers.connected().len() < self.connection_limit() && self.left_at.is_none() && !self.iface.is_inbox_full()
    }

    /// Brings up to date what follows from the number of peers on each carrier.
    pub(in crate::link::rdma) fn count_carriers(&mut self) {
        let (held, limit, iface) = (self.peers.connected().len(), self.connection_limit(), &mut self.iface);
        (iface.counters.connections, iface.counters.datagram_peers) =
            (held as u64, self.peers.without_connection() as u64);
        let to_come = limit.saturating_sub(held);
        // The first send buffer of each size is essential too.
        let first_buffers = (iface.config.budget / 8).min(128 << 10);
        iface.domain.reserve_for_connections(first_buffers + to_come * iface.config.least_pinned_by_a_connection());
    }

    /// Decides whether a peer that has traffic should get a connection. `urge` counts traffic that is waiting for one.
    pub(in crate::link::rdma) fn consider(&mut self, index: PeerIndex, urge: u32) {
        let (limit, held, now) = (self.connection_limit(), self.peers.connected().len(), self.iface.now());
        let peer = &mut self.peers[index];
        let is_barred = peer.history.as_ref().is_some_and(|history| now < history.retry_at || history.cause.is_some());
        if peer.connection.is_some() || peer.life != Life::Active || is_barred || limit == 0 {
            return;
        }
        let (traffic, by_udp) = (peer.traffic(), self.iface.domain.ports()[usize::from(peer.ud.route().port)].by_udp);
        let quota = if by_udp { QUOTA_BY_UDP } else { QUOTA };
        let need = if by_udp { u32::MAX } else { traffic.saturating_add(urge) };
        let is_contender = self.connections.traffic(&mut peer.usage, traffic) >= quota;
        if held >= limit && is_contender {
            self.evict(quota);
        } else if peer.ud.peer_says(Flags::HAS_ROOM) && self.has_room() && self.admission.admits(need, held, limit, now)
        {
            self.request(index);
        }
    }

    fn evict(&mut self, quota: u32) {
        let (holders, peers, mut is_one_closing) = (self.peers.connected().clone(), &mut self.peers, false);
        let loser = self.connections.decide(quota, |visit| {
            for index in holders {
                let (traffic, peer) = (peers[index].traffic(), &mut peers[index]);
                match peer.open().map(|(connection, _)| connection.is_closing()) {
                    Some(false) => visit(index, &mut peer.usage, traffic),
                    is_closing => is_one_closing |= is_closing.is_some() && self.iface.now() < peer.history().retry_at,
                }
            }
        });
        loser.into_iter().filter(|_| !is_one_closing).for_each(|index| self.retire_connection(index));
    }

    /// Starts to close a connection so that others can have what it holds.
    pub(in crate::link::rdma) fn retire_connection(&mut self, index: PeerIndex) {
        let peer = &mut self.peers[index];
        peer.history().retry_at = self.iface.now() + HOLD_TIME;
        peer.open().into_iter().for_each(|(connection, session)| connection.close(&mut self.iface, session));
    }

    /// Takes a ring from its idlest holder, if this peer has been much busier.
    pub(in crate::link::rdma) fn contend_for_ring(&mut self, index: PeerIndex) {
        let Some((connection, session)) = self.peers.connection(index) else { return };
        if self.rings.traffic(connection.ring_usage(), session.received()[0]) < QUOTA {
            return;
        }
        let (peers, readers) = (&mut self.peers, &self.iface.rings);
        let loser = self.rings.decide(QUOTA, |visit| {
            for peer in readers.iter().map(|reader| reader.peer) {
                peers
                    .connection(peer)
                    .into_iter()
                    .for_each(|(holder, session)| visit(peer, holder.ring_usage(), session.received()[0]));
            }
        });
        loser
            .and_then(|peer| peers.connection(peer))
            .into_iter()
            .for_each(|(holder, session)| holder.recall_ring(&mut self.iface, session));
    }

    /// Gives up to `most` rails between distinct ports that are known to work, and the routes that might add others.
    fn plan_rails(&self, peer: &Peer, most: usize) -> (Vec<RailPlan>, Vec<(Route, u8)>) {
        let (ours, theirs) = (self.iface.domain.ports(), self.ports_of(&peer.listing));
        let since = peer.history.as_ref().map_or(Duration::ZERO, |history| history.doubts_since);
        let (mut rails, mut silent) = (Vec::<RailPlan>::new(), Vec::new());
        let names =
            |route: Route, far: [u8; 2]| (&ours[usize::from(route.port)].name, &theirs[usize::from(far[0])].name);
        let is_spare = |rails: &[RailPlan], route, far, gigabits: u16| {
            let (near, far) = names(route, far);
            let is_fast =
                rails.first().is_none_or(|first| u32::from(gigabits.max(1)) * SLOW_RATIO > first.gigabits.into());
            is_fast && rails.iter().map(|rail| names(rail.route, rail.to)).all(|used| used.0 != near && used.1 != far)
        };
        for each in candidates(ours, &theirs).into_iter().filter(|each| !self.iface.domain.is_dead(each.route.port)) {
            match self.paths.working(each, since) {
                Some(each) if is_spare(&rails, each.route, each.far, each.gigabits) => {
                    // A bond spreads queue pairs over its members, so each member takes a rail.
                    let members = ours[usize::from(each.route.port)].members.max(1);
                    let rail = RailPlan { route: each.route, to: each.far, mtu: each.mtu, gigabits: each.gigabits };
                    rails.extend(std::iter::repeat_n(rail, members.into()));
                }
                Some(_) => {}
                None => silent.push(each),
            }
        }
        silent.retain(|each| rails.len() < most && is_spare(&rails, each.route, each.far, each.gigabits));
        rails.truncate(most.min(room_for_rails(peer.ud.mtu())));
        if rails.is_empty() {
            rails.push(RailPlan { route: peer.ud.route(), to: [0; 2], mtu: peer.ud.mtu(), gigabits: 0 });
        }
        (rails, silent.into_iter().map(|each| (each.route, each.mtu)).collect())
    }

    /// Looks for further rails, as a long transfer is about to start. A connection is given more by making it anew.
    pub(in crate::link::rdma) fn review_rails(&mut self, index: PeerIndex) {
        let (now, answers, peer) = (self.iface.now(), self.paths.answers(), &mut self.peers[index]);
        let in_use = peer
            .open()
            .filter(|(connection, _)| !connection.is_closing())
            .map(|(connection, _)| connection.routes().len());
        let history = peer.history();
        history.rails_asked = history.rails_asked.max(1);
        let ((due, seen), asked) = (history.next_review, history.rails_asked);
        let Some(in_use) = in_use.filter(|_| now >= due || answers != seen) else { return };
        history.next_review = (if now >= due { now + PROBE_EVERY } else { due }, answers);
        let (rails, silent) = self.plan_rails(&self.peers[index], self.iface.config.most_rails);
        let peer = &mut self.peers[index];
        if rails.len() > in_use.max(asked) {
            (peer.history().rails_asked, peer.history().retry_at) = (rails.len(), now);
            peer.open().into_iter().for_each(|(connection, session)| connection.close(&mut self.iface, session));
        } else if now >= due {
            silent.iter().for_each(|(route, mtu)| _ = self.iface.probe(&peer.identity.token, route, *mtu));
        }
    }

    fn request(&mut self, index: PeerIndex) {
        let most = if self.peers[index].history().rails_asked > 0 { self.iface.config.most_rails } else { 1 };
        let (rails, _) = self.plan_rails(&self.peers[index], most);
        let (identity, history) = (self.peers[index].identity, self.peers[index].history());
        (history.epoch, history.rails_asked) = (history.epoch + 1, history.rails_asked.min(1) * rails.len());
        let plan = Plan { epoch: history.epoch, peer: identity, ordinary: self.iface.config.queues.len(), rails };
        if self.create_connection(index, &plan) {
            self.state_terms(index);
        }
    }

    /// Returns whether it has succeeded.
    fn create_connection(&mut self, index: PeerIndex, plan: &Plan) -> bool {
        let began = self.iface.now();
        let outcome = Connection::create(&mut self.iface, index, plan);
        let (now, has_succeeded) = (self.iface.now(), outcome.is_ok());
        self.admission.charge(began, now);
        match outcome {
            Ok(connection) => {
                self.peers.set_connection(index, Some(connection));
                self.peers[index].history().hold_until = now + HOLD_TIME;
                self.iface.agenda.timed.insert(index);
                self.count_carriers();
            }
            Err(error) if error.status() == Status::NoMemory => {
                log::info!("further peers are reached by datagrams: {error}");
                self.admission.note_shortage(self.peers.connected().len(), now);
            }
            Err(error) => self.note_failure(index, Some(&error)),
        }
        has_succeeded
    }

    /// Sends our request or our acceptance, or sends it again.
    pub(super) fn state_terms(&mut self, index: PeerIndex) {
        let Some((connection, _)) = self.peers[index].live() else { return };
        let (route, terms) = (connection.route(0), connection.terms().clone());
        match connection.stage() {
            Stage::Requested => _ = self.say(index, route, Flags::empty(), Body::Request(terms)),
            Stage::Accepted => _ = self.say(index, route, Flags::empty(), Body::Accept(terms)),
            _ => {}
        }
    }

    /// Gives our ends of the rails that the peer asks for, as far as they exist. The first is the way its request came.
    fn mirror_rails(&self, theirs: &[RailTerms], first: Route) -> Vec<RailPlan> {
        let (domain, most) = (&self.iface.domain, self.iface.config.most_rails);
        let mirror =
            |(at, &RailTerms { to: [port, index], gid, lid, service, mtu, gigabits, .. }): (usize, &RailTerms)| {
                let route = if at == 0 {
                    first
                } else {
                    Route { port, gid: index, to: Contact { gid: gid.into(), lid, service } }
                };
                domain.ports().get(usize::from(route.port))?.gids.get(usize::from(route.gid))?;
                (!domain.is_dead(route.port)).then_some(RailPlan { route, to: [0; 2], mtu, gigabits })
            };
        theirs.iter().take(most).enumerate().map_while(mirror).collect()
    }

    pub(super) fn take_request(&mut self, index: PeerIndex, theirs: &Terms, route: Route) {
        let (rails, ordinary) =
            (self.mirror_rails(&theirs.rails, route), usize::from(theirs.ordinary).min(MOST_QUEUES));
        let (own_id, peer) = (self.iface.own.id, &mut self.peers[index]);
        let plan = Plan { epoch: theirs.epoch, peer: peer.identity, ordinary, rails };
        let is_new = theirs.epoch > peer.history().epoch;
        match peer.connection.as_deref() {
            Some(ours) if ours.terms().epoch != theirs.epoch => return,
            Some(ours) if ours.stage() == Stage::Accepted => return self.state_terms(index),
            Some(ours) if ours.stage() != Stage::Requested || own_id < plan.peer.id => return,
            Some(ours) if ours.suits(&plan) => return self.connect(index, theirs, false),
            Some(_) => _ = self.stop_connection(index),
            None if is_new => peer.history().epoch = theirs.epoch,
            None => return self.decline(index, route),
        }
        if self.peers[index].connection.is_none() && self.has_room() && self.create_connection(index, &plan) {
            self.connect(index, theirs, false);
        } else {
            self.decline(index, route);
        }
    }

    /// Any segment declines, as it names the request's epoch as closed.
    fn decline(&mut self, index: PeerIndex, route: Route) {
        self.say(index, route, Flags::empty(), Body::Empty);
    }

    pub(super) fn take_acceptance(&mut self, index: PeerIndex, theirs: &Terms) {
        let is_awaited = |ours: &Connection| ours.stage() == Stage::Requested && ours.terms().epoch == theirs.epoch;
        if self.peers[index].connection.as_deref().is_some_and(is_awaited) {
            self.connect(index, theirs, true);
        }
    }

    fn connect(&mut self, index: PeerIndex, theirs: &Terms, is_caller: bool) {
        let (began, identity) = (self.iface.now(), self.peers[index].identity);
        let (connection, session) = self.peers.connection(index).expect("it has been made");
        let outcome = connection.connect(&mut self.iface, session, (identity, theirs), is_caller);
        self.admission.charge(began, self.iface.now());
        match outcome {
            Ok(()) => self.state_terms(index),
            Err(error) => self.break_connection(index, error, 0),
        }
    }

    pub(in crate::link::rdma) fn note_opened(&mut self, index: PeerIndex) {
        let peer = &mut self.peers[index];
        let history = peer.history();
        let takes_over = std::mem::take(&mut history.has_failed_over);
        (history.has_opened, history.next_review.0) = (true, Duration::ZERO);
        self.iface.counters.connections_made += 1;
        for (at, route) in peer.connection.iter().flat_map(|connection| connection.routes()).enumerate() {
            self.announcer.note_rail_up(&mut self.iface, route, takes_over && at == 0);
            self.announcer.record_route(&self.iface, index, route, "");
        }
    }

    /// Delays the next attempt, for longer after each failure in a row. `None` means that the peer has declined.
    pub(super) fn note_failure(&mut self, index: PeerIndex, error: Option<&Error>) {
        let history = self.peers[index].history();
        history.retry_at = self.iface.now() + Duration::from_millis(100) * ((1 << history.failures.min(9)) - 1);
        history.failures += 1;
        if let Some(error) = error.filter(|_| history.failures >= 3 && !history.has_opened) {
            self.announcer.warn(&mut self.iface, "connections fail, so slower datagrams are used", error.to_string());
        }
    }
}
