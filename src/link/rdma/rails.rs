//! Further rails of an open connection, over which large puts and gets are striped.
//!
//! Each end adds rails for its own transfers when it first has a large one, and the peer only makes the far end of each
//! queue pair. So the two never have to agree. A rail that fails breaks the whole connection, which fences them all.

use super::connection::{Connection, MOST_READS, QP_DEPTH};
use super::datagram::{Datagram, Hello, Listing, Step, Terms};
use super::line::{Origin, QueuePair, WorkId};
use super::paths::{Paths, candidates};
use super::transfer::Transfers;
use super::watchdog::Watchdog;
use super::wireup::REPEAT;
use super::{Domain, RdmaLink};
use crate::base::error::Result;
use crate::device::port::{Port, Route};
use crate::device::{Cq, Device, NewQp, Partner, QpSpec, Receives};
use crate::link::region::RegionHandle;
use crate::link::{PeerIndex, Ticket};
use arrayvec::ArrayVec;
use hashbrown::HashMap;
use std::time::Duration;

pub const MOST_RAILS: usize = 8;
/// Below this, a second work request and registration cost more than the rail saves.
pub const SMALLEST_STRIPED: usize = 64 << 10;
const STRIPE_UNIT: usize = 4096;
const PROBE_EVERY: Duration = Duration::from_secs(1);
const OFFER_TIME: Duration = Duration::from_secs(3);
/// The first large transfers wait this long for rails that are known to work.
const HOLD_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Offered,
    Establishing,
    Open,
}

pub struct Rail {
    pub route: Route,
    pub adapter: usize,
    pub qp: QueuePair,
    pub transfers: Transfers,
    pub watchdog: Watchdog,
    stage: Stage,
    /// With the offer's serial number as `received`.
    terms: Terms,
    their_adapter: usize,
    gigabits: usize,
    /// The first and the last time.
    offered: (Duration, Duration),
    cq: (Cq, usize),
}

/// Our end of one of the peer's rails. Nothing is ever posted on it.
struct FarEnd {
    port: u8,
    qp: NewQp,
    terms: Terms,
}

#[derive(Default)]
pub struct Rails {
    /// Only the last can be other than open.
    pub own: Vec<Rail>,
    theirs: Vec<FarEnd>,
    /// For each striped transfer, how many of its parts are under way beyond one.
    pub extra_parts: HashMap<Ticket, u8>,
    /// Of the connection's own route.
    gigabits: usize,
    offers: u32,
    next_probe: Duration,
    answers_seen: u64,
    hold_until: Duration,
}

impl Rails {
    /// For each further rail that takes a part of a transfer: its place, the region's key there, and the length.
    pub fn stripes(&self, region: &RegionHandle, len: usize) -> ArrayVec<(usize, u32, usize), MOST_RAILS> {
        let open = self.own.iter().enumerate().filter(|(_, rail)| len >= SMALLEST_STRIPED && rail.stage == Stage::Open);
        let usable = open.filter_map(|(at, rail)| Some((at, region.key_on(rail.their_adapter)?, rail.gigabits)));
        let total = usable.clone().map(|(.., gigabits)| gigabits).sum::<usize>() + self.gigabits;
        let stripes = usable.map(|(at, key, gigabits)| (at, key, len / STRIPE_UNIT * gigabits / total * STRIPE_UNIT));
        stripes.filter(|&(.., len)| len > 0).collect()
    }

    pub fn was_last_part(&mut self, ticket: Ticket) -> bool {
        let Some(extra) = self.extra_parts.get_mut(&ticket) else { return true };
        *extra -= 1;
        if *extra == 0 {
            self.extra_parts.remove(&ticket);
        }
        false
    }

    pub fn handles(&self) -> impl Iterator<Item = NewQp> {
        self.own.iter().map(|rail| rail.qp.handle).chain(self.theirs.iter().map(|end| end.qp))
    }

    pub fn open_routes(&self) -> impl Iterator<Item = Route> {
        self.own.iter().filter(|rail| rail.stage == Stage::Open).map(|rail| rail.route)
    }

    pub fn uses_port(&self, port: u8) -> bool {
        self.open_routes().any(|route| route.port == port) || self.theirs.iter().any(|end| end.port == port)
    }

    /// Their queue pairs must have been destroyed.
    pub fn free(&mut self, domain: &mut Domain<impl Device>) {
        self.own.drain(..).for_each(|rail| rail.free(domain));
    }
}

impl Rail {
    fn free(self, domain: &mut Domain<impl Device>) {
        domain.owners.remove(&(self.adapter, self.qp.handle.number));
        domain.unreserve_completions(self.cq);
    }
}

impl<D: Device> Domain<D> {
    /// A queue pair that receives nothing, and what to tell the peer of it.
    fn create_rail_qp(&mut self, route: Route, depth: usize, cq: Cq) -> Result<(NewQp, Terms)> {
        let &Port { adapter, mtu, .. } = route.source(self.device.ports()).0;
        let limits = &self.device.adapters()[usize::from(adapter)];
        let (sges, reads) = (limits.write_sges.max(limits.read_sges), limits.reads.min(MOST_READS));
        let spec = QpSpec {
            port: route.port,
            cq,
            send_depth: depth,
            sges,
            receives: Receives::Own { depth: 0 },
            is_bulk: false,
        };
        let proof = self.proof_on(adapter.into())?;
        let qp = self.making_room(|device| device.create_qp(spec))?;
        Ok((qp, Terms { adapter, mtu, reads, proof, qps: vec![(qp.number, 0)], ..Terms::default() }))
    }
}

impl Connection {
    /// Whether a large transfer had better wait for a rail that is on its way.
    pub fn awaits_rail(&self, now: Duration) -> bool {
        now < self.rails.hold_until && self.rails.own.last().is_some_and(|rail| rail.stage != Stage::Open)
    }

    /// The routes between ports that no rail uses yet, with their speeds.
    fn spare_routes(&mut self, domain: &Domain<impl Device>) -> Vec<(Route, usize)> {
        let Some(Listing { ports: theirs, .. }) = domain.listing_of(&self.session.address) else { return Vec::new() };
        let ours = domain.device.ports();
        let ends = |route: Route| {
            let far = theirs
                .iter()
                .find(|port| port.service == route.to.service && port.gids.iter().any(|gid| gid.bytes == route.to.gid));
            Some([route.source(ours).0, far?])
        };
        let speed = |[near, far]: [&Port; 2]| usize::from(near.gigabits.min(far.gigabits).max(1));
        let used: Vec<_> = self.rails.open_routes().chain([self.route]).filter_map(ends).collect();
        self.rails.gigabits = ends(self.route).map_or(1, speed);
        let is_spare =
            |ends: &[&Port; 2]| used.iter().all(|used| used[0].name != ends[0].name && used[1].name != ends[1].name);
        let spare =
            candidates(ours, &theirs).into_iter().filter_map(|(_, route)| Some((route, ends(route).filter(is_spare)?)));
        spare.map(|(route, ends)| (route, speed(ends))).collect()
    }

    /// Takes the next step towards more rails. Returns whether there may be others.
    fn widen_rails(&mut self, domain: &mut Domain<impl Device>, paths: &Paths) -> bool {
        if let Some(rail) = self.rails.own.last_mut().filter(|rail| rail.stage != Stage::Open) {
            if domain.now >= rail.offered.0 + OFFER_TIME {
                self.withdraw_offer(domain);
            } else if rail.stage == Stage::Offered && domain.now >= rail.offered.1 + REPEAT {
                rail.offered.1 = domain.now;
                domain.say(Step::Offer, rail.terms.clone(), &self.session.address, &rail.route);
            }
            return true;
        } else if self.rails.own.len() + 1 >= domain.config.most_rails {
            return false;
        } else if std::mem::replace(&mut self.rails.answers_seen, paths.answers) == paths.answers
            && domain.now < self.rails.next_probe
        {
            return true;
        }
        let spare = self.spare_routes(domain);
        if let Some(&(route, gigabits)) =
            spare.iter().find(|(route, _)| paths.has_answered_since(*route, self.session.doubts_since))
        {
            return self
                .offer(domain, route, gigabits)
                .inspect_err(|error| log::warn!("no further rail: {error}"))
                .is_ok();
        } else if domain.now >= self.rails.next_probe {
            self.rails.next_probe = domain.now + PROBE_EVERY;
            let (probe, token) = (Datagram::Probe(domain.own.token), self.session.address.token);
            spare.iter().for_each(|(route, _)| _ = domain.send(&probe, &token, route));
        }
        !spare.is_empty()
    }

    fn offer(&mut self, domain: &mut Domain<impl Device>, route: Route, gigabits: usize) -> Result<()> {
        let adapter = usize::from(route.source(domain.device.ports()).0.adapter);
        let limits = &domain.device.adapters()[adapter];
        let depth = QP_DEPTH.min(limits.queue_depth).min(limits.cq_depth / 16);
        let cq = (domain.reserve_completions(adapter, depth)?, depth);
        let (qp, terms) =
            domain.create_rail_qp(route, depth, cq.0).inspect_err(|_| domain.unreserve_completions(cq))?;
        self.rails.offers += 1;
        let terms = Terms { epoch: self.session.epoch, received: self.rails.offers, ..terms };
        domain.owners.insert((adapter, qp.number), self.peer);
        domain.say(Step::Offer, terms.clone(), &self.session.address, &route);
        let qp =
            QueuePair::new(qp, WorkId::base(self.peer, Origin::Rail, self.rails.own.len()), depth, Default::default());
        let (transfers, stage, offered) = (Transfers::default(), Stage::Offered, (domain.now, domain.now));
        self.rails.own.push(Rail {
            route,
            adapter,
            qp,
            transfers,
            watchdog: Watchdog::default(),
            stage,
            terms,
            their_adapter: 0,
            gigabits,
            offered,
            cq,
        });
        Ok(())
    }

    fn withdraw_offer(&mut self, domain: &mut Domain<impl Device>) {
        let rail = self.rails.own.pop().expect("there is an offer");
        domain.device.destroy_qp(rail.qp.handle.qp);
        rail.free(domain);
        self.session.doubts_since = domain.now + PROBE_EVERY;
    }

    /// Makes the far end of the peer's rail, in place of any earlier one on that port.
    pub fn take_offer(
        &mut self,
        domain: &mut Domain<impl Device>,
        Hello { terms: theirs, from, .. }: &Hello,
        route: Route,
    ) -> Result<()> {
        let ends = &mut self.rails.theirs;
        let stale = ends.extract_if(.., |end| end.port == route.port && end.terms.received < theirs.received);
        stale.for_each(|end| domain.device.destroy_qp(end.qp.qp));
        if !ends.iter().any(|end| end.port == route.port) {
            let cq = domain.reserve_completions(route.source(domain.device.ports()).0.adapter.into(), 0)?;
            let (qp, ours) = domain.create_rail_qp(route, 1, cq)?;
            let (mtu, reads) = (ours.mtu.min(theirs.mtu), ours.reads.min(theirs.reads));
            let secret = self.secret(domain, theirs.received);
            let partner = Partner { route, number: theirs.qps[0].0, mtu, reads, secret, is_caller: false };
            domain.device.connect_qp(qp.qp, &partner).inspect_err(|_| domain.device.destroy_qp(qp.qp))?;
            let terms = Terms { epoch: theirs.epoch, received: theirs.received, mtu, reads, ..ours };
            self.rails.theirs.push(FarEnd { port: route.port, qp, terms });
        }
        let end = self.rails.theirs.iter().filter(|end| end.port == route.port);
        end.for_each(|end| domain.say(Step::Agree, end.terms.clone(), from, &route));
        Ok(())
    }

    pub fn take_agreement(&mut self, domain: &mut Domain<impl Device>, theirs: &Terms) {
        let secret = self.secret(domain, theirs.received);
        let is_awaited = |rail: &&mut Rail| rail.stage == Stage::Offered && rail.terms.received == theirs.received;
        let Some(rail) = self.rails.own.last_mut().filter(is_awaited) else { return };
        let (mtu, reads) = (rail.terms.mtu.min(theirs.mtu), rail.terms.reads.min(theirs.reads));
        (rail.stage, rail.their_adapter, rail.transfers.reads_left) =
            (Stage::Establishing, theirs.adapter.into(), reads);
        let (qp, partner) = (
            rail.qp.handle,
            Partner { route: rail.route, number: theirs.qps[0].0, mtu, reads, secret, is_caller: true },
        );
        let adapter = rail.adapter;
        rail.transfers.their_proof = theirs.proof;
        match (reads > 0).then(|| domain.device.connect_qp(qp.qp, &partner)) {
            Some(Ok(false)) => {}
            outcome => _ = self.end_offer(domain, (adapter, qp.number), matches!(outcome, Some(Ok(true)))),
        }
    }

    /// Takes the device's word on a queue pair. Returns whether that is the one on offer.
    pub fn end_offer(&mut self, domain: &mut Domain<impl Device>, qp: (usize, u32), is_connected: bool) -> bool {
        let is_meant = |rail: &&mut Rail| rail.stage != Stage::Open && (rail.adapter, rail.qp.handle.number) == qp;
        let Some(rail) = self.rails.own.last_mut().filter(is_meant) else { return false };
        if is_connected {
            (rail.stage, self.rails.next_probe) = (Stage::Open, Duration::ZERO);
            domain.note_rail_up(rail.route, false);
            domain.record_route(&self.session.address, rail.route, "");
        } else {
            self.withdraw_offer(domain);
        }
        true
    }

    pub fn take_sent_on_rail(&mut self, domain: &mut Domain<impl Device>, rail: usize, count: u32) {
        self.rails.own[rail].qp.complete(count);
        self.finish_transfers(domain, Some(rail), count);
    }
}

impl<D: Device> RdmaLink<D> {
    /// At a connection's first large transfer.
    #[cold]
    pub(super) fn want_rails(&mut self, peer: PeerIndex) {
        let (Some(connection), domain) = (&mut self.connections[peer], &mut self.domain) else { return };
        (connection.session.wants_rails, connection.rails.hold_until) = (true, domain.now + HOLD_TIME);
        if connection.widen_rails(domain, &self.paths) {
            domain.widening.insert(peer);
        }
    }

    pub(super) fn widen_all(&mut self) {
        for peer in std::mem::take(&mut self.domain.widening) {
            let open = self.connections[peer].as_mut().filter(|connection| connection.is_open());
            if open.is_some_and(|connection| connection.widen_rails(&mut self.domain, &self.paths)) {
                self.domain.widening.insert(peer);
            }
        }
    }
}
