//! Further rails of an open connection, over which large puts and gets are striped.
//!
//! Each end adds rails for its own transfers when it first has a large one, and the peer only makes the far end of each
//! queue pair. So the two never have to agree. A rail that fails breaks the whole connection, which fences them all.

use super::connection::{Connection, MOST_READS, QP_DEPTH};
use super::queue_pair::QueuePair;
use super::rail::{FarEnd, Rail, RailStage};
use super::transfer_queue::Transfers;
use super::watchdog::Watchdog;
use crate::base::error::Result;
use crate::device::port::{Port, Route};
use crate::device::{Cq, Device, NewQp, Partner, QpSpec, Receives};
use crate::link::rdma::config::REPEAT;
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::nic::work_id::{Origin, WorkId};
use crate::link::rdma::paths::{Paths, candidates};
use crate::link::rdma::wire::datagram::{Datagram, Hello, Step, Terms};
use crate::link::rdma::wire::listing::Listing;
use std::time::Duration;

const PROBE_EVERY: Duration = Duration::from_secs(1);
const OFFER_TIME: Duration = Duration::from_secs(3);
/// The first large transfers wait this long for rails that are known to work.
pub const HOLD_TIME: Duration = Duration::from_secs(1);

impl<D: Device> Domain<D> {
    /// Makes a queue pair that receives nothing, and the terms that tell the peer of it.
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
        now < self.rails.hold_until && self.rails.own.last().is_some_and(|rail| rail.stage != RailStage::Open)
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
    pub fn widen_rails(&mut self, domain: &mut Domain<impl Device>, paths: &Paths) -> bool {
        if let Some(rail) = self.rails.own.last_mut().filter(|rail| rail.stage != RailStage::Open) {
            if domain.now >= rail.offered.0 + OFFER_TIME {
                self.withdraw_offer(domain);
            } else if rail.stage == RailStage::Offered && domain.now >= rail.offered.1 + REPEAT {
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
        let (qp, terms) = domain.create_rail_qp(route, depth, cq.0).inspect_err(|_| domain.cqs.unreserve(cq))?;
        self.rails.offers += 1;
        let terms = Terms { epoch: self.session.epoch, received: self.rails.offers, ..terms };
        domain.owners.insert((adapter, qp.number), self.peer);
        domain.say(Step::Offer, terms.clone(), &self.session.address, &route);
        let qp =
            QueuePair::new(qp, WorkId::base(self.peer, Origin::Rail, self.rails.own.len()), depth, Default::default());
        let (transfers, stage, offered) = (Transfers::default(), RailStage::Offered, (domain.now, domain.now));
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
        let is_awaited = |rail: &&mut Rail| rail.stage == RailStage::Offered && rail.terms.received == theirs.received;
        let Some(rail) = self.rails.own.last_mut().filter(is_awaited) else { return };
        let (mtu, reads) = (rail.terms.mtu.min(theirs.mtu), rail.terms.reads.min(theirs.reads));
        (rail.stage, rail.their_adapter, rail.transfers.reads_left) =
            (RailStage::Establishing, theirs.adapter.into(), reads);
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

    /// Takes the device's report that a queue pair has connected or failed. Returns whether that is the one on offer.
    pub fn end_offer(&mut self, domain: &mut Domain<impl Device>, qp: (usize, u32), is_connected: bool) -> bool {
        let is_meant = |rail: &&mut Rail| rail.stage != RailStage::Open && (rail.adapter, rail.qp.handle.number) == qp;
        let Some(rail) = self.rails.own.last_mut().filter(is_meant) else { return false };
        if is_connected {
            (rail.stage, self.rails.next_probe) = (RailStage::Open, Duration::ZERO);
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
