//! All that the link holds apart from its peers, so that one of them can be borrowed beside it.

use super::buffers::{Chunk, SendBuffers};
use super::completion_queues::CompletionQueues;
use super::receive_pool::SharedQueue;
use super::region::{Loopback, MemoryRegion};
use crate::base::error::{Error, Status};
use crate::device::Device;
use crate::device::port::{MOST_PORTS, Route};
use crate::device::proxy::Mode;
use crate::link::address::Address;
use crate::link::rdma::config::Config;
use crate::link::rdma::inbox::Inbox;
use crate::link::rdma::wire::datagram::{Datagram, Hello, Step, Terms};
use crate::link::rdma::wire::header::MOST_QPS;
use crate::link::rdma::wire::listing::Listing;
use crate::link::{LinkCounters, Notice, PeerIndex};
use crate::memory::{Cache, WatcherSource};
use hashbrown::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

pub struct Fault {
    pub peer: PeerIndex,
    pub error: Error,
    /// The further rail on which the fault happened, if that is known.
    pub rail: Option<usize>,
    /// Whether a new connection would fail in the same way, so that the peer must be given up.
    pub is_final: bool,
}

/// The items that need attention at the next poll, each once, in the order in which they asked.
pub struct Agenda<T>(pub Vec<T>);

impl<T: PartialEq> Agenda<T> {
    pub fn insert(&mut self, item: T) {
        if !self.0.contains(&item) {
            self.0.push(item);
        }
    }

    /// Takes all items. The oldest goes last, so that no item is always served first.
    pub fn take(&mut self) -> Vec<T> {
        let mut items = std::mem::take(&mut self.0);
        let shift = items.len().min(1);
        items.rotate_left(shift);
        items
    }
}

/// What the connections on one adapter share.
#[derive(Default)]
pub struct Nic {
    pub failure: Option<Error>,
    pub send_buffers: SendBuffers,
    /// See `Domain::proof_on`.
    pub proof: Option<Chunk>,
    pub shared: [Option<SharedQueue>; MOST_QPS],
}

pub struct Domain<D> {
    pub device: D,
    pub config: Config,
    /// This engine's address, without its listing.
    pub own: Address,
    pub listing: Box<[u8]>,
    /// The time of the last maintenance.
    pub now: Duration,
    /// Since when the host has been waiting in vain, for no peer in particular.
    pub all_awaited_since: Option<Duration>,
    pub nics: Vec<Nic>,
    pub cqs: CompletionQueues,
    /// The peer that each queue pair leads to, by adapter and queue pair number.
    pub owners: HashMap<(usize, u32), PeerIndex>,
    /// The peers whose rings are polled.
    pub rings: Vec<PeerIndex>,
    pub inbox: Inbox,
    pub notices: VecDeque<Notice>,
    pub faults: Vec<Fault>,
    /// The peers that have sends or transfers waiting which no completion of their own will resume.
    pub stalled: Agenda<PeerIndex>,
    /// The shared queues, by adapter and queue pair, that peers are waiting for.
    pub crowded: Agenda<(usize, usize)>,
    pub is_short_of_buffers: bool,
    /// The connections that are not open yet or again, and those that are looking for more rails.
    pub calls: BTreeSet<PeerIndex>,
    pub widening: BTreeSet<PeerIndex>,
    /// What the user was last told of each route, and of each port.
    pub rails_up: HashMap<Route, bool>,
    pub ports_down: [bool; MOST_PORTS],
    /// The UD endpoints that have a timer running, that found their port busy, and whose data found no room here.
    pub timed: BTreeSet<PeerIndex>,
    pub congested: BTreeSet<PeerIndex>,
    pub refused: BTreeSet<PeerIndex>,
    pub last_swept: PeerIndex,
    /// The bytes that all UD endpoints have sent or queued, and that are not acknowledged yet.
    pub datagram_bytes: usize,
    pub pinned_bytes: usize,
    pub cache: Cache,
    /// The host's memory regions, by the index of their registration.
    pub regions: HashMap<u32, MemoryRegion>,
    pub atomic_adapter: Option<usize>,
    pub loopback: Option<Loopback>,
    pub counters: LinkCounters,
    /// For the report: each host, with each route that has been in use to it.
    pub routes_used: BTreeSet<(Box<str>, String)>,
}

impl<D: Device> Domain<D> {
    pub fn new(device: D, mut config: Config, watcher: WatcherSource, address: &Address) -> Self {
        let was_cut = config.fit(&device);
        let for_the_host = device.pin_limit().map_or(usize::MAX, |limit| limit / 2);
        let pins = config.pins_the_hosts_memory && address.mode != Mode::Whole;
        let for_the_host = if pins { for_the_host } else { 0 };
        let mut domain = Self {
            own: Address { listing: Box::default(), ..address.clone() },
            listing: Listing { qps: config.queues.len() + 1, ports: device.ports().to_vec() }.encode(),
            now: Duration::ZERO,
            all_awaited_since: None,
            nics: device.adapters().iter().map(|_| Nic::default()).collect(),
            cqs: Default::default(),
            owners: HashMap::new(),
            rings: Vec::new(),
            inbox: Default::default(),
            notices: VecDeque::new(),
            faults: Vec::new(),
            stalled: Agenda(Vec::new()),
            crowded: Agenda(Vec::new()),
            is_short_of_buffers: false,
            calls: BTreeSet::new(),
            widening: BTreeSet::new(),
            rails_up: HashMap::new(),
            ports_down: [false; MOST_PORTS],
            timed: BTreeSet::new(),
            congested: BTreeSet::new(),
            refused: BTreeSet::new(),
            last_swept: 0,
            datagram_bytes: 0,
            pinned_bytes: 0,
            cache: Cache::new(watcher, config.registration_budget, for_the_host),
            regions: HashMap::new(),
            atomic_adapter: config.atomic_adapter(&device).filter(|_| pins),
            loopback: None,
            routes_used: BTreeSet::new(),
            counters: LinkCounters::default(),
            config,
            device,
        };
        if was_cut {
            domain.warn_of_cut(&domain.config.queues.clone());
        }
        domain
    }

    pub fn listing_of(&self, address: &Address) -> Option<Listing> {
        Listing::unpack(&address.listing, &self.listing)
    }

    pub fn has_several_ports(&self) -> bool {
        self.device.ports().iter().any(|other| other.name != self.device.ports()[0].name)
    }

    /// Whether the port's adapter has failed. Nothing is sent or heard there any more, so no route leads through it.
    pub fn is_dead(&self, port: u8) -> bool {
        self.nics[usize::from(self.device.ports()[usize::from(port)].adapter)].failure.is_some()
    }

    /// Why nothing can be reached any more, if every adapter has failed.
    pub fn total_failure(&self) -> Option<Error> {
        self.nics.iter().map(|nic| nic.failure.clone()).collect::<Option<Vec<_>>>()?.pop()
    }

    pub fn least_mtu(&self) -> u8 {
        self.device.ports().iter().map(|port| port.mtu).min().unwrap_or(1)
    }

    /// Not zero if `catch_up` has work.
    #[inline(always)]
    pub fn pending_work(&self) -> usize {
        self.faults.len() | self.stalled.0.len() | self.crowded.0.len() | usize::from(self.is_short_of_buffers)
    }

    /// The connection is stopped at the end of the next poll, when what had arrived has been taken in.
    #[cold]
    pub fn fail(&mut self, peer: PeerIndex, error: Error) {
        let is_final = matches!(error.status(), Status::Protocol | Status::NoMemory);
        self.note_fault(Fault { peer, error, rail: None, is_final });
    }

    pub fn note_fault(&mut self, fault: Fault) {
        match self.faults.iter_mut().find(|earlier| earlier.peer == fault.peer) {
            Some(earlier) if fault.is_final && !earlier.is_final => *earlier = fault,
            Some(_) => {}
            None => self.faults.push(fault),
        }
    }

    /// Returns `false` if the port has no room for it now.
    pub fn send(&mut self, datagram: &Datagram, token: &[u8; 16], route: &Route) -> bool {
        let bytes = datagram.encode(token, route, self.device.ports());
        self.is_dead(route.port) || self.device.send_datagram(route, &bytes, datagram.is_urgent())
    }

    pub fn say(&mut self, step: Step, terms: Terms, to: &Address, route: &Route) {
        self.send(&Datagram::Hello(Hello { step, terms, from: self.own.clone() }), &to.token, route);
    }
}
