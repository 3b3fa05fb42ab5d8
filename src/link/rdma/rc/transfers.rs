//! Puts, gets and atomics that the adapter carries out. Long ones are striped over the rails of the connection.

use super::Connection;
use super::transfer_queue::Transfers;
use crate::device::port::Route;
use crate::device::{Device, Remote, Sge};
use crate::link::rdma::iface::Iface;
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::datagram::RailTerms;
use crate::link::{Movement, Notice, PeerIndex, Start, Ticket, Transfer};
use hashbrown::HashMap;
use std::time::Duration;

/// Below this size, a second work request and registration cost more than a further rail saves.
pub const SMALLEST_STRIPED: usize = 64 << 10;
const STRIPE_UNIT: usize = 4096;
/// New transfers wait this long for a connection to close. A peer that takes longer is stopped, and its adapter serves.
const CLOSING_TIME: Duration = Duration::from_secs(1);

pub struct Rail {
    pub route: Route,
    pub transfers: Transfers,
    /// On iWARP, what was being waited for at the last tick, and since when without a sign of life.
    pub stuck: Option<(u32, Duration)>,
    their_adapter: usize,
    gigabits: usize,
}

impl Rail {
    /// `sink` is where the reads that flush writes land.
    pub fn new(route: Route, gigabits: u16, sink: Sge) -> Self {
        Self { route, transfers: Transfers::new(sink), stuck: None, their_adapter: 0, gigabits: gigabits.max(1).into() }
    }

    pub fn meet(&mut self, theirs: &RailTerms, reads: u8) {
        self.their_adapter = theirs.adapter.into();
        self.transfers.meet(theirs.flush, reads);
    }
}

pub struct Rails {
    pub all: Vec<Rail>,
    /// The queue pair on which our proxy sends for us.
    pub bulk_qp: Option<usize>,
    /// For each striped transfer, how many of its stripes are under way beyond one.
    extra_stripes: HashMap<Ticket, u8>,
    held_until: Duration,
    /// Counts transfers and their pages, and wraps.
    traffic: u32,
}

impl Rails {
    pub fn new(all: Vec<Rail>, bulk_qp: Option<usize>) -> Self {
        Self { all, bulk_qp, extra_stripes: HashMap::new(), held_until: Duration::ZERO, traffic: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.all.iter().all(|rail| rail.transfers.is_idle())
    }

    fn was_last_stripe(&mut self, ticket: Ticket) -> bool {
        let Some(extra) = self.extra_stripes.get_mut(&ticket) else { return true };
        *extra -= 1;
        if *extra == 0 {
            self.extra_stripes.remove(&ticket);
        }
        false
    }
}

impl Connection {
    /// Counts transfers in units that compare with fragments, and wraps.
    pub fn transfer_traffic(&self) -> u32 {
        self.rails.traffic
    }

    pub(super) fn hold_transfers(&mut self, now: Duration) {
        self.rails.held_until = now + CLOSING_TIME;
    }

    /// `post_transfers` must follow.
    pub fn start_transfer(&mut self, iface: &mut Iface<impl Device>, transfer: &Transfer<'_>) -> Start {
        let &Transfer { ticket, movement, local, address, region, local_region } = transfer;
        if self.is_closing() && iface.now() < self.rails.held_until {
            return Start::Blocked;
        }
        // Gives the key with which a rail can take the transfer.
        let key_for = |at: usize| {
            let (adapter, far) = (self.qps[self.qps.of_rail(at)].adapter, self.rails.all[at].their_adapter);
            region.key_on(far).filter(|_| self.terms.rails[at].reads > 0 && iface.domain.can_use(local_region, adapter))
        };
        let is_possible = match movement {
            Movement::Put if local.len() >= SMALLEST_STRIPED && self.rails.bulk_qp.is_some() => false,
            Movement::Put | Movement::Get => local.len() > 0,
            // The peer may stop a closing connection at any moment, and an atomic cannot be done again.
            Movement::Word(_) => {
                let is_domain = region.atomic_adapter == Some(self.rails.all[0].their_adapter as u8);
                is_domain && iface.domain.limits(self.adapter()).has_atomics && !self.is_closing()
            }
        };
        let Some(key) = key_for(0).filter(|_| is_possible) else { return Start::Declined };
        let mut own_part = local;
        if local.len() >= SMALLEST_STRIPED {
            let further: Vec<_> = (1..self.rails.all.len()).filter_map(|at| Some((at, key_for(at)?))).collect();
            let total: usize = further.iter().map(|&(at, _)| at).chain([0]).map(|at| self.rails.all[at].gigabits).sum();
            for (at, key) in further {
                let len = local.len() / STRIPE_UNIT * self.rails.all[at].gigabits / total * STRIPE_UNIT;
                let (kept, adapter) = (own_part.len() - len, self.qps[self.qps.of_rail(at)].adapter);
                if len > 0 {
                    let (stripe, remote) = (own_part.skip(kept), Remote { address: address + kept as u64, key });
                    self.rails.all[at].transfers.queue(
                        iface,
                        adapter,
                        &Transfer { local: stripe, ..*transfer },
                        remote,
                    );
                    *self.rails.extra_stripes.entry(ticket).or_default() += 1;
                }
                (iface.counters.striped_bytes, own_part) =
                    (iface.counters.striped_bytes + len as u64, own_part.take(kept));
            }
        }
        let own = Transfer { local: own_part, ..*transfer };
        self.rails.all[0].transfers.queue(iface, self.qps[0].adapter, &own, Remote { address, key });
        self.rails.traffic = self.rails.traffic.wrapping_add(1 + (local.len() / STRIPE_UNIT) as u32);
        match movement {
            Movement::Word(_) => iface.counters.adapter_atomics += 1,
            _ => iface.counters.rdma_bytes += local.len() as u64,
        }
        Start::Started
    }

    pub fn post_transfers(&mut self, iface: &mut Iface<impl Device>, peer: PeerIndex) {
        for (at, rail) in self.rails.all.iter_mut().enumerate() {
            let qp = self.qps.of_rail(at);
            rail.transfers.post(iface, &mut self.qps[qp]).unwrap_or_else(|error| iface.agenda.fail(peer, error));
            // A poll looks at the completion queues of further rails only while it has something pressing.
            if at > 0 && !rail.transfers.is_idle() {
                iface.agenda.stall(peer);
            }
        }
    }

    /// Only its own completion ends a transfer, as siw completes sends and writes ahead of earlier reads.
    pub(super) fn finish_transfers(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        qp: usize,
        request: u32,
    ) {
        let (rail, adapter) = (self.qps.rail_of(qp), self.qps[qp].adapter);
        if self.qps.of_rail(rail) != qp || self.rails.all[rail].transfers.is_idle() {
            return;
        }
        while let Some(ended) = self.rails.all[rail].transfers.finish_next(iface, adapter, request) {
            if let Some(ticket) = ended.filter(|&ticket| self.rails.was_last_stripe(ticket)) {
                iface.agenda.notify(Notice::Transferred(session.peer(), ticket));
            }
        }
        self.post_transfers(iface, session.peer());
        self.go_on_closing(iface, session);
    }

    /// Whether the adapter has an atomic that may or may not have been applied.
    pub fn has_atomic_in_flight(&self) -> bool {
        self.rails.all[0].transfers.has_atomic_in_flight()
    }

    /// Drops all transfers, and returns how many. The queue pairs must have been stopped.
    pub(super) fn drop_transfers(&mut self, iface: &mut Iface<impl Device>) -> usize {
        let rails = self.rails.all.iter_mut().enumerate();
        rails.map(|(at, rail)| rail.transfers.drop_all(iface, self.qps[self.qps.of_rail(at)].adapter)).sum()
    }
}
