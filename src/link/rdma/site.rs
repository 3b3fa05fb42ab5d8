//! All that the link holds apart from its peers, so that one of them can be borrowed beside it.

use super::datagram::Listing;
use super::{Config, connection, exposure, inflow, layout, pinned, receive, recovery, wire};
use crate::base::error::Error;
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::{MOST_PORTS, Route};
use crate::device::proxy::Mode;
use crate::link::address::Address;
use crate::link::{Lane, LinkCounters, Notice, PeerIndex};
use crate::memory::{Cache, WatcherSource};
use hashbrown::HashMap;
use slab::Slab;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

/// Those that want attention at the next poll, each once, in the order of asking.
pub struct Agenda<T>(pub Vec<T>);

impl<T: PartialEq> Agenda<T> {
    pub fn insert(&mut self, item: T) {
        if !self.0.contains(&item) {
            self.0.push(item);
        }
    }

    /// The first in queue pair goes to the back for the next time.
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
    pub send_buffers: pinned::SendBuffers,
    /// See `Domain::proof_on`.
    pub proof: Option<pinned::Chunk>,
    pub shared: [Option<inflow::SharedQueue>; wire::MOST_QPS],
}

pub struct Domain<D> {
    pub device: D,
    pub config: Config,
    /// Without its listing.
    pub own: Address,
    pub listing: Box<[u8]>,
    /// As of the last maintenance.
    pub now: Duration,
    /// Since when the host has been waiting in vain, for no peer in particular.
    pub all_awaited_since: Option<Duration>,
    pub nics: Vec<Nic>,
    pub cqs: Vec<connection::CompletionQueue>,
    /// By adapter and queue pair number.
    pub owners: HashMap<(usize, u32), PeerIndex>,
    /// The peers whose rings are polled.
    pub rings: Vec<PeerIndex>,
    pub lanes: [VecDeque<receive::Arrival>; 2],
    /// The sender of the message that the host may be reading: the first of its lane, or a single one.
    pub message_in_hand: Option<PeerIndex>,
    /// Fragments that wait for the host outside any connection's memory.
    heap: Slab<Vec<u64>>,
    pub heap_bytes: usize,
    pub notices: VecDeque<Notice>,
    pub faults: Vec<recovery::Fault>,
    /// Peers with work in the link that nothing of their own will resume.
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
    /// What all UD endpoints have yet to get acknowledged.
    pub datagram_bytes: usize,
    pub pinned_bytes: usize,
    pub cache: Cache,
    /// By the index of the host's registration.
    pub regions: HashMap<u32, exposure::MemoryRegion>,
    pub atomic_adapter: Option<usize>,
    pub loopback: Option<exposure::Loopback>,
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
            cqs: Vec::new(),
            owners: HashMap::new(),
            rings: Vec::new(),
            lanes: Default::default(),
            message_in_hand: None,
            heap: Slab::new(),
            heap_bytes: 0,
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

    /// For the end of a route's description.
    pub fn through(&self) -> &'static str {
        ["", ", through the proxy", ", in bulk through the proxy"][self.own.mode as usize]
    }

    pub fn record_route(&mut self, to: &Address, route: Route, manner: &str) {
        if self.config.records_routes {
            self.routes_used
                .insert((to.host_name.clone(), route.describe(self.device.ports()) + manner + self.through()));
        }
    }

    pub fn has_several_ports(&self) -> bool {
        self.device.ports().iter().any(|other| other.name != self.device.ports()[0].name)
    }

    /// Whether its adapter has failed. Nothing is sent or heard there any more, so no route leads through it.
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

    pub fn holds(&self, peer: PeerIndex, lane: Lane) -> bool {
        (lane == Lane::Messages && self.message_in_hand == Some(peer))
            || self.lanes[lane as usize].iter().any(|arrival| arrival.fragment.peer == peer)
    }

    /// Not zero if `catch_up` has work.
    #[inline(always)]
    pub fn pending_work(&self) -> usize {
        self.faults.len() | self.stalled.0.len() | self.crowded.0.len() | usize::from(self.is_short_of_buffers)
    }

    pub fn warn_of_cut(&mut self, queues: &[layout::QueueSpec]) {
        self.notices.extend(self.config.warning_of_cut(queues).map(Notice::Warning));
    }

    /// Keeps an aligned copy until `discard`.
    pub fn store(&mut self, bytes: &[u8]) -> (u32, Span) {
        let (words, data) = Span::aligned_copy(bytes);
        self.heap_bytes += cost_of(&words);
        (self.heap.insert(words) as u32, data)
    }

    pub fn discard(&mut self, entry: u32) {
        self.heap_bytes -= cost_of(&self.heap.remove(entry as usize));
    }
}

/// With its entries in the heap and in its lane, so that empty fragments count too.
fn cost_of(words: &[u64]) -> usize {
    size_of_val(words) + 96
}
