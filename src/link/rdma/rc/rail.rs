//! The state of the further rails of a connection.

use super::queue_pair::QueuePair;
use super::transfer_queue::Transfers;
use super::watchdog::Watchdog;
use crate::device::port::Route;
use crate::device::{Cq, Device, NewQp};
use crate::link::Ticket;
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::wire::datagram::Terms;
use crate::link::region::RegionHandle;
use arrayvec::ArrayVec;
use hashbrown::HashMap;
use std::time::Duration;

pub const MOST_RAILS: usize = 8;
/// Below this size, a second work request and registration cost more than a further rail saves.
pub const SMALLEST_STRIPED: usize = 64 << 10;
const STRIPE_UNIT: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RailStage {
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
    pub(super) stage: RailStage,
    /// Our terms for the rail, with the offer's serial number as `received`.
    pub(super) terms: Terms,
    pub(super) their_adapter: usize,
    pub(super) gigabits: usize,
    /// When the offer was first sent, and when last.
    pub(super) offered: (Duration, Duration),
    pub(super) cq: (Cq, usize),
}

/// Our end of one of the peer's rails. Nothing is ever posted on it.
pub struct FarEnd {
    pub(super) port: u8,
    pub(super) qp: NewQp,
    pub(super) terms: Terms,
}

#[derive(Default)]
pub struct Rails {
    /// The rails that we have added. All but the last are open.
    pub own: Vec<Rail>,
    pub(super) theirs: Vec<FarEnd>,
    /// For each striped transfer, how many of its parts are under way beyond one.
    pub extra_parts: HashMap<Ticket, u8>,
    /// The speed of the connection's own route.
    pub(super) gigabits: usize,
    pub(super) offers: u32,
    pub(super) next_probe: Duration,
    pub(super) answers_seen: u64,
    pub hold_until: Duration,
}

impl Rails {
    /// For each further rail that takes a part of a transfer: its place, the region's key there, and the length.
    pub fn stripes(&self, region: &RegionHandle, len: usize) -> ArrayVec<(usize, u32, usize), MOST_RAILS> {
        let open =
            self.own.iter().enumerate().filter(|(_, rail)| len >= SMALLEST_STRIPED && rail.stage == RailStage::Open);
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
        self.own.iter().filter(|rail| rail.stage == RailStage::Open).map(|rail| rail.route)
    }

    pub fn uses_port(&self, port: u8) -> bool {
        self.open_routes().any(|route| route.port == port) || self.theirs.iter().any(|end| end.port == port)
    }

    /// Frees the rails. Their queue pairs must have been destroyed.
    pub fn free(&mut self, domain: &mut Domain<impl Device>) {
        self.own.drain(..).for_each(|rail| rail.free(domain));
    }
}

impl Rail {
    pub(super) fn free(self, domain: &mut Domain<impl Device>) {
        domain.owners.remove(&(self.adapter, self.qp.handle.number));
        domain.cqs.unreserve(self.cq);
    }
}
