//! The RDMA link, between hosts. It makes no system call and reads no global, so all of it runs under the simulator.
//!
//! Each peer has one `session`, which numbers, acknowledges and replays its fragments. The session starts on the
//! datagram carrier in `ud`. `policy` gives the busiest peers the connected carrier in `rc`, and `cm` moves sessions
//! between the two. The parts, each of which imports only those before it: `wire`, `queue_spec`, `nic`, `config`,
//! `eager_ring`, `inbox`, `session`, `agenda`, `iface`, `policy`, `ud`, `rc`, `peer`, `cm`, `poll`, `maintenance`.

mod agenda;
mod cm;
mod config;
mod eager_ring;
mod iface;
mod inbox;
mod maintenance;
mod nic;
mod peer;
mod policy;
mod poll;
mod queue_spec;
mod rc;
mod session;
#[cfg(test)]
pub mod tests;
mod ud;
mod wire;

pub use config::Config;
pub use poll::Receipt;

use super::address::Address;
use super::region::RegionHandle;
use super::{Destination, Fragment, Lane, Messaging, Notice, PeerIndex, RemoteMemory, Run, Start, Transfer, WordOp};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::proxy::Mode;
use crate::device::{Device, REMOTE_ATOMIC, REMOTE_WRITE};
use crate::memory::Accelerator;
use crate::memory::{Cache, WatcherSource};
use cm::announcer::Announcer;
use cm::connect::HOLD_TIME;
use iface::Iface;
use inbox::{Arrival, Location};
use peer::{Life, Peer, Peers};
use policy::{Admission, Contest};
use rc::SMALLEST_STRIPED;
use std::collections::VecDeque;
use std::time::Duration;
use wire::listing::Listing;

pub struct RdmaLink<D> {
    iface: Iface<D>,
    peers: Peers,
    own: Address,
    /// Our address without its listing, as a first segment carries it.
    greeting: Vec<u8>,
    /// The port and the datagram behind each `Notice::Caller` that the transport has not answered yet.
    callers: VecDeque<(u8, Vec<u8>)>,
    /// The buffer for the datagram that is being read.
    incoming: Vec<u8>,
    paths: cm::paths::Paths,
    announcer: Announcer,
    admission: Admission,
    connections: Contest,
    rings: Contest,
    crowd: ud::Crowd,
    ticks: maintenance::Ticks,
    timed_polls: u32,
    /// Whether any peer has been reached or has called. Until then, none of the host's memory is pinned.
    has_peers: bool,
    left_at: Option<Duration>,
}

impl<D: Device> RdmaLink<D> {
    /// Adds the listing to the address.
    pub fn open(device: D, mut config: Config, watcher: WatcherSource, address: &mut Address) -> Self {
        let (warning, greeting) =
            (config.fit(&device), Address { listing: Default::default(), ..address.clone() }.encode());
        address.listing = Listing(device.ports().to_vec()).encode();
        let pins = config.pins_the_hosts_memory && address.mode != Mode::Whole;
        let for_the_host = if pins { device.pin_limit().map_or(usize::MAX, |limit| limit / 2) } else { 0 };
        let cache = Cache::new(watcher, config.registration_budget, for_the_host);
        let atomic_adapter = config.atomic_adapter(&device).filter(|_| pins);
        let domain = nic::Domain::new(device, config.budget, cache, atomic_adapter);
        let mut iface = Iface::new(domain, config, (&*address).into());
        warning.into_iter().for_each(|text| iface.agenda.notify(Notice::Warning(text)));
        let (peers, callers, incoming, paths, announcer, admission, connections, rings, crowd, ticks) =
            Default::default();
        let (own, timed_polls, has_peers, left_at) = (address.clone(), 0, false, None);
        Self {
            iface,
            peers,
            own,
            greeting,
            callers,
            incoming,
            paths,
            announcer,
            admission,
            connections,
            rings,
            crowd,
            ticks,
            timed_polls,
            has_peers,
            left_at,
        }
    }

    /// Says how many ranks of the job are on this host, and so share its adapters' queue pairs.
    pub fn set_neighbours(&mut self, count: usize) {
        self.admission.set_neighbours(count);
    }

    pub fn next_message_tag(&self) -> Option<u16> {
        self.iface.inbox.peek(Lane::Messages).map(|fragment| fragment.tag)
    }

    pub fn ports(&self) -> &[crate::device::port::Port] {
        self.iface.domain.ports()
    }

    pub fn routes_used(&self) -> Vec<(Box<str>, String)> {
        let never_connected =
            self.peers.iter().filter(|peer| peer.history.as_ref().is_none_or(|each| !each.has_opened));
        let by_datagrams = never_connected.map(|peer| (peer.session.peer(), peer.ud.route()));
        self.announcer.routes_used(&self.iface, by_datagrams).into_iter().collect()
    }

    /// Stops every queue pair, so that no adapter touches the host's memory any more.
    pub fn halt_connections(&mut self) {
        let connections = self.peers.iter().filter_map(|peer| peer.connection.as_ref());
        connections.for_each(|connection| connection.halt(self.iface.domain.device_mut()));
    }

    #[inline(never)]
    fn send_by_datagram(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        if self.peers.get(to.peer).is_none() {
            self.call(to.peer, to.address)?;
        }
        let Peer { ud, session, life, .. } = &mut self.peers[to.peer];
        let is_taken = *life == Life::Active && ud.takes(&self.iface, session, to.lane, len);
        if is_taken {
            session.queue(&mut self.iface.retained, to.lane, tag, len, fill);
            self.pump(to.peer, false);
            self.consider(to.peer, 0);
        } else if ud.question().is_none() && ud.peer_says(wire::datagram::Flags::FULL) {
            // The word that the peer has room again can be lost.
            self.ask_if_silent(to.peer, HOLD_TIME);
        }
        Ok(is_taken)
    }

    /// Says whether a transfer had better wait, as a connection is about to open.
    fn is_connection_near(&mut self, index: PeerIndex, len: usize) -> bool {
        self.consider(index, 1 + (len >> 10) as u32);
        if self.peers[index].ud.heard().is_none() {
            self.ask_if_silent(index, Duration::ZERO);
        }
        let (now, peer) = (self.iface.now(), &self.peers[index]);
        let is_held = peer.history.as_ref().is_some_and(|history| now < history.hold_until);
        match peer.ud.question() {
            Some(question) if peer.ud.heard().is_none() => now < question.since + HOLD_TIME && self.has_room(),
            question => is_held && (peer.connection.is_some() || question.is_some_and(|question| question.pings > 0)),
        }
    }

    /// Gives the adapters that a transfer of this length to the peer may use, as a mask.
    fn adapters_for(&self, peer: PeerIndex, len: usize) -> u8 {
        let (domain, connection) = (&self.iface.domain, self.peers.get(peer).and_then(|peer| peer.connection.as_ref()));
        let Some(connection) = connection else { return if self.has_room() { u8::MAX } else { 0 } };
        let mask = |mask: u8, port: u8| mask | 1 << domain.adapter_of(port);
        match connection.routes().len() {
            _ if len < SMALLEST_STRIPED => mask(0, connection.route(0).port),
            // The peer's first long transfer may bring further rails.
            1 if self.iface.config.most_rails > 1 => (0..domain.ports().len() as u8)
                .take(self.iface.config.most_rails)
                .fold(mask(0, connection.route(0).port), mask),
            _ => connection.routes().map(|route| route.port).fold(0, mask),
        }
    }
}

impl<D: Device> Messaging for RdmaLink<D> {
    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        let is_sent = match self.peers.get_mut(to.peer).and_then(Peer::open) {
            Some((connection, session)) => connection.send(&mut self.iface, session, (to.lane, tag), len, fill),
            None => self.send_by_datagram(to, tag, len, fill)?,
        };
        if is_sent {
            self.iface.counters.rdma_bytes_sent += len as u64;
        }
        Ok(is_sent)
    }

    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        let fitting = self
            .peers
            .connection(peer)
            .filter(|(each, _)| lane == Lane::Messages && each.is_plain() && each.fits_ring(len));
        let Some((connection, session)) = fitting else { return false };
        connection.write_to_ring(
            &mut self.iface,
            session,
            tag,
            len,
            #[inline(always)]
            |room| _ = room.append(parts[0]).append(parts[1]),
        );
        self.iface.counters.rdma_bytes_sent += len as u64;
        true
    }

    fn send_together(
        &mut self,
        peer: PeerIndex,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        let open = self.peers.get_mut(peer).and_then(Peer::open).filter(|_| self.iface.config.coalesces);
        let Some((connection, session)) = open else { return Ok(0) };
        let count = connection.send_together(&mut self.iface, session, messages.clone());
        let lengths = messages.take(count).map(|(_, parts)| (parts[0].len() + parts[1].len()) as u64);
        self.iface.counters.rdma_bytes_sent += lengths.sum::<u64>();
        Ok(count)
    }

    fn one_sided_room(&mut self, peer: PeerIndex, wanted: usize) -> usize {
        self.peers
            .get_mut(peer)
            .and_then(Peer::open)
            .map_or(wanted, |(connection, _)| connection.one_sided_room(wanted))
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        self.poll_everything();
        !self.iface.agenda.notices().is_empty()
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.iface.inbox.len(lane) > 0
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        self.iface.inbox.hand_out(lane)
    }

    fn receive_alike(&mut self, _: Lane, _: u16, _: &mut Run) {}

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        self.iface.inbox.len(lane) <= 1
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        let Some(Arrival { fragment, location }) = self.iface.inbox.pop(lane) else { return };
        match (self.peers.connection(fragment.peer), location) {
            (Some((connection, session)), _) => {
                connection.release(&mut self.iface, session, Some(lane), fragment.data.len(), location)
            }
            (None, Location::Heap(entry)) => self.iface.inbox.discard(entry),
            (None, _) => debug_assert!(matches!(location, Location::Bundle), "a connection outlasts its fragments"),
        }
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.iface.inbox.holds(peer, Lane::Messages)
    }
}

impl<D: Device> RemoteMemory for RdmaLink<D> {
    fn start_transfer(&mut self, to: Destination<'_>, transfer: &Transfer<'_>) -> Result<Start> {
        if self.peers.get(to.peer).is_none() {
            self.call(to.peer, to.address)?;
        }
        if transfer.local.len() >= SMALLEST_STRIPED {
            self.review_rails(to.peer);
        }
        if let Some((connection, _)) = self.peers[to.peer].open() {
            return Ok(connection.start_transfer(&mut self.iface, transfer));
        }
        Ok(if self.is_connection_near(to.peer, transfer.local.len()) { Start::Blocked } else { Start::Declined })
    }

    fn post_transfers(&mut self, peer: PeerIndex) {
        if let Some((connection, _)) = self.peers.get_mut(peer).and_then(Peer::open) {
            connection.post_transfers(&mut self.iface, peer);
        }
    }

    fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        self.iface.counters.adapter_atomics += 1;
        self.iface.domain.apply_in_adapter(region, address, op)
    }

    fn is_worth_pinning(&mut self, memory: Span) -> bool {
        self.iface.domain.is_worth_pinning(memory)
    }

    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>) {
        // What is there only to be fetched is being sent, which in bulk mode is the proxy's job.
        let is_for_the_proxy = self.own.mode == Mode::Bulk && handle.access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0;
        if self.has_peers && memory.len() > 0 && !is_for_the_proxy {
            let adapters = only_for.map_or(u8::MAX, |to| self.adapters_for(to.peer, memory.len()));
            self.iface.domain.expose(handle, memory, adapters);
        }
    }

    fn expose_dmabuf(
        &mut self,
        handle: &mut RegionHandle,
        memory: Span,
        accelerator: &mut dyn Accelerator,
        to: Destination<'_>,
    ) -> bool {
        self.iface.domain.expose_dmabuf(handle, memory, accelerator, self.adapters_for(to.peer, memory.len()))
    }

    fn conceal(&mut self, index: u32) {
        self.iface.domain.conceal(index);
    }
}
