//! Opening, timing and ending the UD endpoints of peers that have no connection.

use crate::base::error::Status;
use crate::device::Device;
use crate::device::port::Route;
use crate::link::address::Address;
use crate::link::rdma::peers::RdmaLink;
use crate::link::rdma::rc::connection::Stage;
use crate::link::rdma::ud::endpoint::{UdEndpoint, Verdict};
use crate::link::rdma::wire::datagram::{Hello, Segment};
use crate::link::{Notice, PeerIndex};

impl<D: Device> RdmaLink<D> {
    /// The peer's MTU is known if it is the peer that has asked for datagrams.
    pub fn open_ud(&mut self, peer: PeerIndex, address: &Address, route: Route, their_mtu: Option<u8>) {
        self.ud_endpoints.resize_with(self.ud_endpoints.len().max(peer + 1), || None);
        self.ud_peers_by_id.insert(address.id, peer);
        self.domain.counters.datagram_peers += 1;
        self.domain.record_route(address, route, ", by datagrams");
        self.ud_endpoints[peer] =
            Some(Box::new(UdEndpoint::open(&mut self.domain, peer, address.clone(), route, their_mtu)));
    }

    pub fn post_again(&mut self, peer: PeerIndex, route: Route) {
        self.with_ud(peer).into_iter().for_each(|(endpoint, domain)| endpoint.post_again(domain, route));
    }

    /// Handles a peer's word that it has no room for a connection. The word is stale if the peer has ever accepted one.
    pub fn take_post(&mut self, peer: PeerIndex, hello: &Hello, route: Route) {
        let mut address = hello.from.clone();
        if let Some(connection) = self.connection(peer) {
            if connection.session.has_opened || matches!(connection.stage, Stage::Establishing(_) | Stage::Accepted) {
                return;
            }
            address = self.abandon_call(peer);
        }
        if self.ud(peer).is_none() {
            self.open_ud(peer, &address, route, Some(hello.terms.mtu));
        }
        self.with_ud(peer).into_iter().for_each(|(endpoint, domain)| endpoint.answer_post(domain, route));
    }

    pub fn take_segment(&mut self, segment: Segment, route: Route) {
        let Some(&peer) = self.ud_peers_by_id.get(&segment.from) else { return };
        let (endpoint, domain) = self.with_ud(peer).expect("it is listed");
        domain.counters.receive_completions += 1;
        if endpoint.take_segment(domain, segment, route).is_none() {
            endpoint.halt(domain, Some(Notice::Failed(peer, Status::Protocol.because("it sent a malformed datagram"))));
        }
    }

    /// Between ticks it is called only for endpoints that are not quiet.
    pub fn maintain_ud(&mut self, peer: PeerIndex, is_tick: bool) {
        let left_at = self.left_at;
        let Some((endpoint, domain)) = self.with_ud(peer) else { return };
        match endpoint.check_timers(domain, left_at, is_tick) {
            Verdict::Send { needs_route } => {
                let routes =
                    self.ud(peer).filter(|_| needs_route).map_or(Vec::new(), |each| self.routes_to(&each.address));
                let (endpoint, domain) = self.with_ud(peer).expect("it was there");
                endpoint.try_next_route(domain, &routes);
                endpoint.flush(domain);
            }
            Verdict::Halt(notice) => endpoint.halt(domain, Some(notice)),
            Verdict::Forget => self.forget_ud(peer),
            Verdict::Nothing => {}
        }
    }

    pub fn halt_ud(&mut self, peer: PeerIndex, notice: Option<Notice>) {
        if let Some((endpoint, domain)) = self.with_ud(peer) {
            endpoint.halt(domain, notice);
        }
    }

    fn forget_ud(&mut self, peer: PeerIndex) {
        self.ud_endpoints[peer]
            .take()
            .into_iter()
            .for_each(|endpoint| _ = self.ud_peers_by_id.remove(&endpoint.address.id));
        self.domain.counters.datagram_peers -= 1;
        self.domain.notices.push_back(Notice::Forgotten(peer));
    }
}
