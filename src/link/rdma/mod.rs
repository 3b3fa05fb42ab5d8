//! The RDMA link, between hosts. It makes no system call and reads no global, so all of it runs under the simulator.

mod config;
mod connection;
mod control;
mod datagram;
mod exposure;
mod inflow;
mod layout;
mod line;
mod paths;
mod pinned;
mod receive;
mod ring;
mod send;
#[cfg(test)]
pub mod tests;
mod transfer;
mod upkeep;
mod wire;
mod wireup;

pub use config::Config;

use super::address::Address;
use super::region::RegionHandle;
use super::{Destination, Fragment, Lane, Link, LinkCounters, Notice, PeerIndex, Run, Start, Transfer, WordOp};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::device::port::Route;
use crate::device::{Completions, Device};
use crate::memory::{Cache, WatcherSource};
use connection::Connection;
use datagram::{Hello, Listing};
use hashbrown::HashMap;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(200);

/// Those that want attention at the next poll, each once, in the order of asking.
struct Agenda<T>(Vec<T>);

impl<T: PartialEq> Agenda<T> {
    fn insert(&mut self, item: T) {
        if !self.0.contains(&item) {
            self.0.push(item);
        }
    }

    /// The first in line goes to the back for the next time.
    fn take(&mut self) -> Vec<T> {
        let mut items = std::mem::take(&mut self.0);
        let shift = items.len().min(1);
        items.rotate_left(shift);
        items
    }
}

/// What the connections on one adapter share.
#[derive(Default)]
struct Station {
    send_buffers: pinned::SendBuffers,
    shared: [Option<inflow::SharedQueue>; wire::MOST_LINES],
}

/// All but the connections, so that one of them can be borrowed beside it.
struct Site<D> {
    device: D,
    config: Config,
    /// Without its listing.
    own: Address,
    /// As of the last maintenance.
    now: Duration,
    stations: Vec<Station>,
    cqs: Vec<connection::CompletionQueue>,
    /// By adapter and queue pair number.
    owners: HashMap<(usize, u32), PeerIndex>,
    /// The peers whose rings are polled.
    rings: Vec<PeerIndex>,
    lanes: [VecDeque<receive::Arrival>; 2],
    notices: VecDeque<Notice>,

    faults: Vec<(PeerIndex, Error)>,
    /// Peers with work in the link that nothing of their own will resume.
    stalled: Agenda<PeerIndex>,
    /// The shared queues, by adapter and line, that peers are waiting for.
    crowded: Agenda<(usize, usize)>,
    is_short_of_buffers: bool,

    pinned_bytes: usize,
    cache: Cache,
    /// By the index of the host's registration.
    exposures: HashMap<u32, exposure::Exposure>,
    atomic_adapter: Option<usize>,
    loopback: Option<exposure::Loopback>,
    counters: LinkCounters,
}

impl<D> Site<D> {
    /// The connection is halted at the end of the next poll, when what had arrived has been taken in.
    #[cold]
    fn fail(&mut self, peer: PeerIndex, error: Error) {
        if !self.faults.iter().any(|(whose, _)| *whose == peer) {
            self.faults.push((peer, error));
        }
    }

    fn holds(&self, peer: PeerIndex, lane: Lane) -> bool {
        self.lanes[lane as usize].iter().any(|arrival| arrival.fragment.peer == peer)
    }

    fn warn_of_cut(&mut self, queues: &[layout::QueueSpec]) {
        self.notices.extend(self.config.warning_of_cut(queues).map(Notice::Warning));
    }
}

pub struct RdmaLink<D> {
    site: Site<D>,
    connections: Vec<Option<Box<Connection>>>,
    calls: BTreeMap<PeerIndex, wireup::Call>,
    /// One for each `Notice::Caller` that has not been answered.
    hellos: VecDeque<(Hello, Route)>,
    paths: paths::Paths,
    /// Until a peer has been reached or has called, nothing of the host's is pinned.
    has_peers: bool,
    next_tick: Duration,
    left_at: Option<Duration>,
}

impl<D: Device> RdmaLink<D> {
    /// Adds the listing to the address.
    pub fn open(device: D, mut config: Config, watcher: WatcherSource, address: &mut Address) -> Self {
        let was_cut = config.fit(&device);
        let for_the_host = device.pin_limit().map_or(usize::MAX, |limit| limit - config.budget);
        let listing = Listing { lines: config.queues.len() + 1, ports: device.ports().to_vec() };
        let mut site = Site {
            own: Address { listing: Box::default(), ..address.clone() },
            now: Duration::ZERO,
            stations: device.adapters().iter().map(|_| Station::default()).collect(),
            cqs: Vec::new(),
            owners: HashMap::new(),
            rings: Vec::new(),
            lanes: Default::default(),
            notices: VecDeque::new(),
            faults: Vec::new(),
            stalled: Agenda(Vec::new()),
            crowded: Agenda(Vec::new()),
            is_short_of_buffers: false,
            pinned_bytes: 0,
            cache: Cache::new(watcher, config.registration_budget, for_the_host),
            exposures: HashMap::new(),
            atomic_adapter: config.atomic_adapter(&device),
            loopback: None,
            counters: LinkCounters::default(),
            config,
            device,
        };
        if was_cut {
            site.warn_of_cut(&site.config.queues.clone());
        }
        address.listing = listing.encode();
        let (connections, calls, hellos, paths, has_peers, next_tick, left_at) = Default::default();
        Self { site, connections, calls, hellos, paths, has_peers, next_tick, left_at }
    }

    #[inline(always)]
    fn connection(&self, peer: PeerIndex) -> Option<&Connection> {
        self.connections.get(peer)?.as_deref()
    }

    #[inline(always)]
    fn with(&mut self, peer: PeerIndex) -> Option<(&mut Connection, &mut Site<D>)> {
        Some((self.connections.get_mut(peer)?.as_deref_mut()?, &mut self.site))
    }

    /// Completions come first: one that follows a write to the ring must not be seen without it.
    #[inline(always)]
    fn poll_device(&mut self) {
        for at in 0..self.site.cqs.len() {
            let (cq, mut completions) = (self.site.cqs[at].cq, Completions::new());
            self.site.device.poll(cq, &mut completions);
            if !completions.is_empty() {
                self.take_completions(cq, &mut completions);
            }
        }
        for at in 0..self.site.rings.len() {
            if let Some((connection, site)) = self.site.rings.get(at).copied().and_then(|peer| self.with(peer)) {
                connection.poll_ring(site);
            }
        }
    }
}

impl<D: Device> Link for RdmaLink<D> {
    fn reaches(&mut self, peer: &Address) -> Result<bool> {
        let listing =
            Listing::decode(&peer.listing).ok_or_else(|| Status::Unreachable.because("it has no usable RDMA port"))?;
        let Site { device, own, now, config, .. } = &mut self.site;
        let question = paths::Question { own, peer, ports: &listing.ports, now: *now, patience: config.probe_time };
        self.paths.reaches(device, &question).inspect(|&reached| self.has_peers |= reached)
    }

    fn is_remote(&self, _: &Address) -> bool {
        true
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        let is_last_word = |notice: &Notice| matches!(notice, Notice::Forgotten(whom) if *whom == peer);
        self.connection(peer).is_some() || self.calls.contains_key(&peer) || self.site.notices.iter().any(is_last_word)
    }

    fn describe(&self, peer: PeerIndex, address: &Address) -> String {
        let ports = self.site.device.ports();
        let planned = || self.paths.best(&paths::candidates(ports, &Listing::decode(&address.listing)?.ports));
        let route = self.route_to(peer).or_else(planned).map_or_else(|| "RDMA".into(), |route| route.describe(ports));
        match self.connection(peer) {
            Some(Connection { stage, terms, credits, sent, acked, received, .. }) => format!(
                "{route}, MTU {}; {stage:?}, credits {credits:?}, {sent} sent, {acked} acknowledged, {received} received",
                128 << terms.mtu
            ),
            None => route,
        }
    }

    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        match self.with(to.peer) {
            Some((connection, site)) => connection.send(site, to.lane, tag, len, fill),
            None => self.call(to.peer, to.address).map(|()| false),
        }
    }

    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, tag: u16, parts: [Span; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        let Some((connection, site)) = self.with(peer).filter(|(connection, _)| connection.fits_ring(len)) else {
            return false;
        };
        connection.write_to_ring(
            site,
            tag,
            len,
            #[inline(always)]
            |room| _ = room.append(parts[0]).append(parts[1]),
        );
        true
    }

    fn send_together(
        &mut self,
        peer: PeerIndex,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        self.with(peer)
            .filter(|(connection, _)| connection.is_open())
            .map_or(Ok(0), |(connection, site)| connection.send_together(site, messages))
    }

    fn one_sided_room(&mut self, peer: PeerIndex, wanted: usize) -> usize {
        let open = self.with(peer).filter(|(connection, _)| connection.is_open());
        open.map_or(wanted, |(connection, site)| connection.one_sided_room(site, wanted))
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        self.poll_device();
        let site = &self.site;
        if site.faults.len() | site.stalled.0.len() | site.crowded.0.len() | usize::from(site.is_short_of_buffers) != 0
        {
            self.catch_up();
        }
        !self.site.notices.is_empty()
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        !self.site.lanes[lane as usize].is_empty()
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        self.site.lanes[lane as usize].front().map(|arrival| arrival.fragment)
    }

    fn receive_alike(&mut self, _: Lane, _: u16, _: &mut Run) {}

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        self.site.lanes[lane as usize].len() <= 1
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        if let Some(arrival) = self.site.lanes[lane as usize].pop_front()
            && let Some((connection, site)) = self.with(arrival.fragment.peer)
        {
            connection.release(site, arrival);
        }
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.site.holds(peer, Lane::Messages)
    }

    fn start_transfer(&mut self, to: Destination<'_>, transfer: &Transfer<'_>) -> Result<Start> {
        match self.with(to.peer) {
            Some((connection, site)) if connection.is_open() => Ok(connection.start_transfer(site, transfer)),
            Some(_) => Ok(Start::Blocked),
            None => self.call(to.peer, to.address).map(|()| Start::Blocked),
        }
    }

    fn post_transfers(&mut self, peer: PeerIndex) {
        self.with(peer).into_iter().for_each(|(connection, site)| connection.post_transfers(site));
    }

    fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        self.site.apply_in_adapter(region, address, op)
    }

    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>) {
        if self.has_peers && memory.len() > 0 {
            let route = only_for.and_then(|to| self.route_to(to.peer));
            let adapter = route.map(|route| route.source(self.site.device.ports()).0.adapter.into());
            self.site.expose(handle, memory, adapter);
        }
    }

    fn conceal(&mut self, index: u32) {
        self.site.conceal(index);
    }

    fn nudge(&mut self, peer: PeerIndex) {
        self.with(peer).into_iter().for_each(|(connection, site)| connection.nudge(site));
    }

    fn watch(&mut self, only_urgent: bool) {
        self.site.cqs.iter().for_each(|each| self.site.device.arm(each.cq, only_urgent));
    }

    fn prepare_to_sleep(&mut self) -> bool {
        for at in 0..self.site.rings.len() {
            self.with(self.site.rings[at])
                .into_iter()
                .for_each(|(connection, site)| connection.set_ring_open(site, false));
        }
        self.watch(false);
        let completions = |site: &Site<D>| site.counters.send_completions + site.counters.receive_completions;
        let before = completions(&self.site);
        !self.poll() && completions(&self.site) == before && self.site.lanes.iter().all(VecDeque::is_empty)
    }

    fn give_up(&mut self, peer: PeerIndex, _: &Address) {
        self.halt(peer, None);
    }

    fn maintain(&mut self, now: Duration) {
        self.site.now = now;
        while let Some(event) = self.site.device.next_event() {
            self.take_event(event);
        }
        self.poll_device();
        self.repeat_calls();
        let is_tick = now >= self.next_tick;
        if is_tick || self.left_at.is_some() {
            (0..self.connections.len()).for_each(|peer| self.tend(peer, is_tick));
        }
        if is_tick {
            self.next_tick = now + TICK;
            self.site.cache.forget_released(&mut self.site.device);
            for (adapter, station) in self.site.stations.iter().enumerate() {
                let waited_for =
                    |line: &usize| station.shared[*line].as_ref().is_some_and(|queue| !queue.waiters.is_empty());
                (0..wire::MOST_LINES).filter(waited_for).for_each(|line| self.site.crowded.insert((adapter, line)));
            }
        }
        self.catch_up();
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.site.notices.pop_front()
    }

    fn answer(&mut self, peer: PeerIndex, is_welcome: bool) {
        self.take_hello(peer, is_welcome);
    }

    fn leave(&mut self) -> bool {
        self.keep_leaving()
    }

    fn counters(&self) -> LinkCounters {
        let Site { counters, cache, pinned_bytes, .. } = &self.site;
        let (pinned_bytes, pins, pins_reused) = ((pinned_bytes + cache.bytes) as u64, cache.misses, cache.hits);
        LinkCounters { pinned_bytes, pins, pins_reused, ..*counters }
    }
}
