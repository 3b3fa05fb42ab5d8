//! The TCP link, for the peers that neither shared memory nor RDMA reaches.
//!
//! A peer has one connection for each lane, made at the lane's first use. So the kernel's flow control keeps the lanes
//! apart, and the link needs no credits. The parts, each of which imports only those before it: `wire`, `config`,
//! `routes`, `socket`, `alarm`, `buffers`, `inbox`, `outbox`, `door`, `call`, `peer`, `connect`, `ending`, `send`,
//! `receive`, `maintenance`. `directory` serves short addresses, and is no part of the link.

mod alarm;
mod buffers;
mod call;
mod config;
mod connect;
pub mod directory;
mod door;
mod ending;
mod inbox;
mod maintenance;
mod outbox;
mod peer;
mod receive;
mod routes;
mod send;
mod socket;
#[cfg(test)]
mod tests;
mod wire;

pub use config::{Config, Pattern};

use super::address::Address;
use super::region::RegionHandle;
use super::{Destination, Fragment, Lane, LinkCounters, Messaging, Notice, PeerIndex, RemoteMemory, Run};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::verbs::host::ip_addresses;
use alarm::Alarm;
use buffers::Spares;
use door::{Caller, Door};
use peer::Peers;
use routes::Routes;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub struct TcpLink {
    config: Config,
    /// Our address without its RDMA ports, as a hello carries it.
    own: Address,
    routes: Routes,
    alarm: Alarm,
    door: Door,
    peers: Peers,
    /// The connection behind each `Notice::Caller` that the transport has not answered yet.
    callers: VecDeque<Caller>,
    /// The channels that are connecting, and some that have ceased to.
    calls: Vec<(PeerIndex, Lane)>,
    /// The channels whose sends wait for the next poll.
    deferred: Vec<(PeerIndex, Lane)>,
    lanes: [receive::Arrivals; 2],
    polls: u64,
    vigil: maintenance::Vigil,
    spares: Spares,
    notices: VecDeque<Notice>,
    counters: LinkCounters,
}

impl TcpLink {
    /// Adds the listing to the address. `stack` stands for this kernel and network namespace.
    pub fn open(config: Config, stack: u64, address: &mut Address) -> Result<Self> {
        let routes = Routes::new(stack, ip_addresses(), &config, routes::megabits);
        let (door, alarm) = (Door::bind(&config.ports, routes.has_only_loopback(), address.id)?, Alarm::new()?);
        let own = address.with_only_tcp(&routes.listing(door.port).encode());
        (address.listing, address.tcp_len) = ([address.rdma_listing(), own.tcp_listing()].concat().into(), own.tcp_len);
        let (peers, callers, calls, deferred, lanes, polls, vigil, spares, notices, counters) = Default::default();
        Ok(Self {
            config,
            own,
            routes,
            alarm,
            door,
            peers,
            callers,
            calls,
            deferred,
            lanes,
            polls,
            vigil,
            spares,
            notices,
            counters,
        })
    }

    /// The file is readable when the link needs `maintain`.
    pub fn alarm(&self) -> Arc<OwnedFd> {
        self.alarm.set.clone()
    }

    /// Lets peers connect. Adding a peer that the link reaches does this too.
    pub fn listen(&mut self) -> Result<()> {
        self.door.listen(&self.alarm)
    }
}

impl Messaging for TcpLink {
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        self.send_fragment(to, tag, len, fill)
    }

    fn send_quickly(&mut self, _: PeerIndex, _: Lane, _: u16, _: [Span; 2]) -> bool {
        false
    }

    fn streams_to(&self, _: PeerIndex) -> bool {
        true
    }

    fn expect_stream(&mut self, peer: PeerIndex, address: &Address) {
        self.peers.get_or_insert(peer, address).channels[Lane::Messages as usize].expects_stream = true;
    }

    fn send_stream(&mut self, peer: PeerIndex, tag: u16, data: Span) -> usize {
        self.stream(peer, tag, data)
    }

    fn receive_stream(&mut self, peer: PeerIndex, room: Span) -> usize {
        self.read_in_place(peer, room)
    }

    #[inline(never)]
    fn poll(&mut self) -> bool {
        self.poll_sockets();
        !self.notices.is_empty()
    }

    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.lanes[lane as usize].has_fragment()
    }

    #[inline(never)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        self.take_next(lane, |_| true)
    }

    #[inline(never)]
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        while !run.is_full()
            && let Some(fragment) = self.take_next(lane, |next| next == tag)
        {
            run.push(fragment.data);
        }
    }

    #[inline(never)]
    fn is_drained(&self, lane: Lane) -> bool {
        self.has_only_what_is_in_hand(lane)
    }

    fn release(&mut self, lane: Lane) {
        self.release_fragments(lane);
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.peers.get(peer).is_some_and(|peer| peer.channels[Lane::Messages as usize].is_ready)
    }
}

/// Every put, get and atomic goes by message.
impl RemoteMemory for TcpLink {
    fn expose(&mut self, _: &mut RegionHandle, _: Span, _: Option<Destination<'_>>) {}

    fn conceal(&mut self, _: u32) {}
}
