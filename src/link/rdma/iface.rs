//! What the carriers of all peers share, kept apart from the peers so that one of them can be borrowed beside it.

use super::agenda::Agenda;
use super::config::Config;
use super::eager_ring::Readers;
use super::inbox::Inbox;
use super::nic::Domain;
use super::session::Retained;
use super::wire::datagram::Datagram;
use crate::base::span::Span;
use crate::device::Device;
use crate::device::port::Route;
use crate::device::proxy::Mode;
use crate::link::LinkCounters;
use crate::link::address::Address;
use std::time::Duration;

/// What a carrier must know of the engine at one end.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Identity {
    pub id: u64,
    pub token: [u8; 16],
    pub mode: Mode,
}

impl From<&Address> for Identity {
    fn from(&Address { id, token, mode, .. }: &Address) -> Self {
        Self { id, token, mode }
    }
}

pub struct Iface<D> {
    pub domain: Domain<D>,
    pub config: Config,
    pub own: Identity,
    pub inbox: Inbox,
    pub rings: Readers,
    pub agenda: Agenda,
    pub retained: Retained,
    pub counters: LinkCounters,
    /// The datagram that is being sent.
    outgoing: Vec<u8>,
}

impl<D: Device> Iface<D> {
    pub fn new(domain: Domain<D>, config: Config, own: Identity) -> Self {
        let (inbox, rings, agenda, retained, counters, outgoing) = Default::default();
        Self { domain, config, own, inbox, rings, agenda, retained, counters, outgoing }
    }

    pub fn now(&self) -> Duration {
        self.domain.device().now()
    }

    /// Sends a datagram, with the data of its part if it has one. Returns `false` if the port has no room for it now.
    pub fn send(&mut self, datagram: &Datagram<'_>, data: Span, token: &[u8; 16], route: &Route) -> bool {
        datagram.encode(token, route, self.domain.ports(), &mut self.outgoing);
        data.push_onto(&mut self.outgoing);
        self.domain.is_dead(route.port)
            || self.domain.device_mut().send_datagram(route, &self.outgoing, datagram.is_urgent())
    }

    pub fn probe(&mut self, token: &[u8; 16], route: &Route, mtu: u8) -> bool {
        self.send(&Datagram::Probe { token: self.own.token, mtu }, Span::EMPTY, token, route)
    }

    /// Whether so much waits for the host that no further message is taken without a credit.
    pub fn is_inbox_full(&self) -> bool {
        self.inbox.heap_bytes() >= self.config.budget / 8
    }
}
