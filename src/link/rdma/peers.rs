//! The link, with the connection or the UD endpoint of each peer.

use super::config::Config;
use super::nic::domain::Domain;
use super::paths::Paths;
use super::rc::connection::Connection;
use super::ud::endpoint::UdEndpoint;
use super::wire::datagram::Hello;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::PeerIndex;
use crate::link::address::Address;
use crate::memory::WatcherSource;
use hashbrown::HashMap;
use std::collections::VecDeque;
use std::time::Duration;

pub struct RdmaLink<D> {
    pub(super) domain: Domain<D>,
    pub(super) connections: Vec<Option<Box<Connection>>>,
    /// The UD endpoint of each peer. A peer has a connection or a UD endpoint, never both.
    pub(super) ud_endpoints: Vec<Option<Box<UdEndpoint>>>,
    pub(super) ud_peers_by_id: HashMap<u64, PeerIndex>,
    pub(super) timed_polls: u32,
    /// The hello behind each `Notice::Caller` that the transport has not answered yet.
    pub(super) hellos: VecDeque<(Hello, Route)>,
    pub(super) paths: Paths,
    /// Whether any peer has been reached or has called. Until then, none of the host's memory is pinned.
    pub(super) has_peers: bool,
    pub(super) next_tick: Duration,
    pub(super) left_at: Option<Duration>,
}

impl<D: Device> RdmaLink<D> {
    /// Adds the listing to the address.
    pub fn open(device: D, config: Config, watcher: WatcherSource, address: &mut Address) -> Self {
        let domain = Domain::new(device, config, watcher, address);
        address.listing = domain.listing.clone();
        let (connections, ud_endpoints, ud_peers_by_id, timed_polls, hellos, paths, has_peers, next_tick, left_at) =
            Default::default();
        Self {
            domain,
            connections,
            ud_endpoints,
            ud_peers_by_id,
            timed_polls,
            hellos,
            paths,
            has_peers,
            next_tick,
            left_at,
        }
    }

    #[inline(always)]
    pub(super) fn connection(&self, peer: PeerIndex) -> Option<&Connection> {
        self.connections.get(peer)?.as_deref()
    }

    pub(super) fn ud(&self, peer: PeerIndex) -> Option<&UdEndpoint> {
        self.ud_endpoints.get(peer)?.as_deref()
    }

    pub(super) fn with_ud(&mut self, peer: PeerIndex) -> Option<(&mut UdEndpoint, &mut Domain<D>)> {
        Some((self.ud_endpoints.get_mut(peer)?.as_deref_mut()?, &mut self.domain))
    }

    #[inline(always)]
    pub(super) fn with(&mut self, peer: PeerIndex) -> Option<(&mut Connection, &mut Domain<D>)> {
        Some((self.connections.get_mut(peer)?.as_deref_mut()?, &mut self.domain))
    }
}
