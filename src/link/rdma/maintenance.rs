//! The link as the service thread sees it: finding peers, timers, sleeping, and closing.

use super::RdmaLink;
use super::cm::announcer::describe;
use super::eager_ring::Reader;
use super::wire::listing::Listing;
use crate::base::error::{Result, Status};
use crate::device::Device;
use crate::link::address::Address;
use crate::link::{Lane, Lifecycle, LinkCounters, Messaging, Notice, PeerIndex};
use std::sync::Arc;
use std::time::Duration;

const TICK: Duration = Duration::from_millis(200);
/// `await_peer` holds for this long, which reaches past the next call.
const AWAIT_TIME: Duration = Duration::from_millis(600);
const FEWEST_SWEPT: usize = 256;

/// The work that is spread over the ticks.
#[derive(Default)]
pub struct Ticks {
    next: Duration,
    /// Whether the host has long been waiting in vain, for no peer in particular.
    is_everyone_awaited: bool,
    last_swept: PeerIndex,
}

impl<D: Device> RdmaLink<D> {
    fn tick(&mut self, now: Duration) {
        self.ticks.next = now + TICK;
        for index in self.peers.connected().clone() {
            let (token, paths) = (self.peers[index].identity.token, &self.paths);
            let Some((connection, session)) = self.peers[index].open() else { continue };
            let is_hoarder = connection.is_idle_hoarder(&mut self.iface, session);
            let has_answered = |route, since| paths.has_answered_since(route, since);
            connection.tick(&mut self.iface, session, (&token, self.ticks.is_everyone_awaited), has_answered);
            if is_hoarder {
                self.retire_connection(index);
            }
        }
        for reader in self.iface.rings.iter_mut() {
            if reader.is_stuck() {
                // The sender has a copy, and sends it again once the connection has gone.
                self.iface
                    .agenda
                    .fail(reader.peer, Status::PeerLost.because("a message in the eager ring stays incomplete"));
            }
        }
        if self.ticks.is_everyone_awaited {
            // Thousands of peers without a connection share out the ticks.
            let (all, silence) = (self.peers.end(), self.iface.config.grace_time / 4);
            let ticks = (silence / 8).div_duration_f32(TICK) as usize;
            for _ in 0..(all / ticks.max(1)).max(FEWEST_SWEPT).min(all) {
                self.ticks.last_swept = (self.ticks.last_swept + 1) % all;
                self.ask_if_silent(self.ticks.last_swept, silence);
            }
        }
        self.iface.domain.tick();
        self.admission.tick(now);
        self.crowd.tick();
    }
}

impl<D: Device> Lifecycle for RdmaLink<D> {
    fn reaches(&mut self, peer: &Address) -> Result<bool> {
        self.iface.domain.total_failure().map_or(Ok(()), |failure| Err(Status::Unreachable.because(failure)))?;
        let ports = self.ports_of(peer.rdma_listing());
        if ports.is_empty() {
            return Err(Status::Unreachable.because("it has no usable RDMA port"));
        }
        self.paths.reaches(&mut self.iface, &self.own, (peer, &ports)).inspect(|&reached| self.has_peers |= reached)
    }

    fn condense(&mut self, peer: PeerIndex, listing: &[u8]) -> Arc<[u8]> {
        let packed = Listing::pack(listing, &self.own.listing);
        // A peer that called first has been known without its listing.
        self.peers.get_mut(peer).into_iter().for_each(|peer| peer.listing = packed.clone());
        packed
    }

    fn own_listing(&self) -> Option<Arc<[u8]>> {
        Some(self.own.listing.clone())
    }

    /// Until it is whole, the listing has only the first ports, or none. If the peer has been added meanwhile, it is whole.
    fn extend_listing(&mut self, peer: PeerIndex, (offset, whole): (usize, usize), part: &[u8]) {
        let is_next =
            |known: &[u8]| known.len() == offset && !Listing::is_packed(known) && offset + part.len() <= whole;
        if let Some(peer) = self.peers.get_mut(peer).filter(|peer| is_next(&peer.listing)) {
            let known = [&peer.listing, part].concat();
            peer.listing = if known.len() == whole { Listing::pack(&known, &self.own.listing) } else { known.into() };
        }
    }

    fn is_remote(&self, _: &Address) -> bool {
        true
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        let is_last_word = |notice: &Notice| matches!(notice, Notice::Forgotten(whom) if *whom == peer);
        self.peers.get(peer).is_some() || self.iface.agenda.notices().iter().any(is_last_word)
    }

    fn describe(&self, index: PeerIndex, address: &Address) -> String {
        let Some(peer) = self.peers.get(index) else {
            let planned = self.paths.best(&self.routes_to(address.rdma_listing()));
            return planned.map_or_else(|| "RDMA".into(), |best| describe(&self.iface, best.route, ""));
        };
        let (route, carrier) = match &peer.connection {
            Some(connection) => (connection.route(0), connection.describe()),
            None => (peer.ud.route(), format!("by datagrams, MTU {}; {:?}", 128 << peer.ud.mtu(), peer.life)),
        };
        format!("{}, {carrier}, {} unacknowledged", describe(&self.iface, route, ""), peer.session.unacknowledged())
    }

    fn nudge(&mut self, peer: PeerIndex) {
        match self.peers.get_mut(peer).and_then(|peer| peer.open()) {
            Some((connection, session)) => connection.nudge(&mut self.iface, session),
            None => self.ask_if_silent(peer, Duration::ZERO),
        }
    }

    fn watch(&mut self, only_urgent: bool) {
        self.iface.domain.arm(only_urgent);
        if self.iface.counters.datagram_peers > 0 {
            self.iface.domain.device_mut().arm_for_datagrams(only_urgent);
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        for index in self.iface.rings.iter().map(|Reader { peer, .. }| *peer).collect::<Vec<_>>() {
            self.peers[index]
                .open()
                .into_iter()
                .for_each(|(connection, session)| connection.shut_ring(&mut self.iface, session));
        }
        self.watch(false);
        let events = |counters: &LinkCounters| counters.send_completions + counters.receive_completions;
        let before = events(&self.iface.counters);
        self.iface.agenda.press();
        !self.poll()
            && events(&self.iface.counters) == before
            && !self.has_fragment(Lane::Messages)
            && !self.has_fragment(Lane::OneSided)
    }

    fn give_up(&mut self, peer: PeerIndex, _: &Address) {
        self.end(peer, None);
    }

    fn await_peer(&mut self, peer: PeerIndex) {
        match self.peers.get_mut(peer).and_then(|peer| peer.open()) {
            Some((connection, _)) => connection.await_until(self.iface.now() + AWAIT_TIME),
            None => self.ask_if_silent(peer, (self.iface.config.grace_time / 16).max(TICK)),
        }
    }

    fn await_everyone(&mut self, is_waiting: bool) {
        self.ticks.is_everyone_awaited = is_waiting;
    }

    fn needs_maintenance(&self) -> bool {
        let is_at_rest = |&index: &PeerIndex| {
            let peer = &self.peers[index];
            peer.connection.as_ref().is_some_and(|connection| connection.is_at_rest(&peer.session))
        };
        self.iface.agenda.has_work() || !self.peers.connected().iter().all(is_at_rest)
    }

    /// The link reads the device's clock, which also counts the time that verbs take.
    fn maintain(&mut self, _: Duration) {
        while let Some(event) = self.iface.domain.device_mut().next_event() {
            self.take_event(event);
        }
        self.make_room_for_datagrams();
        self.poll_all_queues();
        self.poll_rings();
        for _ in 0..self.iface.agenda.timed.len() {
            self.iface.agenda.timed.pop().into_iter().for_each(|index| self.run_timers(index));
        }
        if self.iface.now() >= self.ticks.next {
            self.tick(self.iface.now());
        }
        self.catch_up();
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.iface.agenda.next_notice()
    }

    fn answer(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        self.take_call(peer, welcome);
        self.catch_up();
    }

    fn leave(&mut self) -> bool {
        self.keep_leaving()
    }

    fn counters(&self) -> LinkCounters {
        self.iface.domain.counters(self.iface.counters)
    }
}
