//! Ending a connection, by agreement or after a fault. The session goes on by datagram, on any route that answers.

use super::connect::HOLD_TIME;
use crate::base::error::{Error, Status};
use crate::device::{Device, Event};
use crate::link::rdma::RdmaLink;
use crate::link::rdma::agenda::{Chore, Fault};
use crate::link::rdma::peer::Life;
use crate::link::rdma::rc::Stage;
use crate::link::{Notice, PeerIndex};
use std::time::Duration;

/// A connection that has lasted this long ends a run of failures.
const PROOF: Duration = Duration::from_secs(5);

impl<D: Device> RdmaLink<D> {
    /// Stops a connection. Gives how many transfers that dropped, or the fault that costs the peer and not only them.
    pub(super) fn stop_connection(&mut self, index: PeerIndex) -> Result<usize, Error> {
        // What has completed must not be done again, least of all an atomic.
        self.poll_all_queues();
        let peer = &mut self.peers[index];
        let Some((connection, session)) = peer.live() else { return Ok(0) };
        let (was_open, has_atomic) = (connection.is_open(), connection.has_atomic_in_flight());
        let dropped = connection.stop(&mut self.iface, session);
        if was_open {
            peer.ud.fall_silent();
            self.iface.agenda.notify(Notice::Returned(index));
        }
        // Completions can outlive their queue pair, and must not outlive their connection.
        self.poll_all_queues();
        let last_word = self.iface.agenda.strike(index);
        self.free_stopped_connection(index);
        self.iface.agenda.stall(index);
        let unknown =
            "an atomic was in the adapter, and may or may not have been applied (atomic_domain=cpu survives this)";
        last_word.or(has_atomic.then(|| Status::PeerLost.because(unknown))).map_or(Ok(dropped), Err)
    }

    pub(super) fn free_stopped_connection(&mut self, index: PeerIndex) {
        if self.peers[index].connection.as_ref().is_none_or(|connection| connection.stage() != Stage::Stopped) {
        } else if self.iface.inbox.has_in_hand(index) {
            self.iface.agenda.timed.insert(index);
        } else {
            self.peers.set_connection(index, None).expect("it has stopped").free(&mut self.iface, index);
            self.count_carriers();
        }
    }

    /// Stops a connection that both ends have agreed to close, or that the peer has declined.
    pub(in crate::link::rdma) fn close_connection(&mut self, index: PeerIndex) {
        if let Err(error) = self.stop_connection(index) {
            return self.end(index, Some(Notice::Failed(index, error)));
        }
        self.peers[index].history().hold_until = self.iface.now() + HOLD_TIME;
        self.ask(index);
    }

    /// Handles the peer's word that it has stopped all connections up to this epoch.
    pub(super) fn take_closed_epoch(&mut self, index: PeerIndex, epoch: u32) {
        let peer = &mut self.peers[index];
        match peer.live().filter(|(connection, _)| connection.terms().epoch <= epoch) {
            Some((connection, _)) if connection.stage() == Stage::Requested => {
                _ = self.stop_connection(index);
                self.note_failure(index, None);
                self.peers[index].history().hold_until = Duration::ZERO;
            }
            Some(_) => {
                self.break_connection(index, Status::PeerLost.because("the peer found the connection broken"), 0)
            }
            None => {}
        }
        if epoch > 0 {
            let history = self.peers[index].history();
            history.epoch = history.epoch.max(epoch.min(u32::MAX / 2));
        }
    }

    pub(in crate::link::rdma) fn take_fault(&mut self, Fault { peer, error, rail, is_final }: Fault) {
        match self.peers.get_mut(peer).and_then(|each| each.live()) {
            Some((connection, _)) if is_final => {
                let route = connection.route(rail).describe(self.iface.domain.ports());
                self.end(peer, Some(Notice::Failed(peer, error.status().because(format!("{error} ({route})")))));
            }
            Some(_) => self.break_connection(peer, error, rail),
            None => {}
        }
    }

    pub(super) fn break_connection(&mut self, index: PeerIndex, error: Error, rail: usize) {
        let (now, peer) = (self.iface.now(), &mut self.peers[index]);
        let is_leaving = peer.life != Life::Active;
        let (connection, session) = peer.live().expect("only a live connection breaks");
        if connection.is_closing() || is_leaving {
            return self.close_connection(index);
        }
        let (route, was_open, has_lasted) =
            (connection.route(rail), connection.is_open(), now >= connection.since() + PROOF);
        let located = error.status().because(format!("{error} ({})", route.describe(self.iface.domain.ports())));
        self.iface.counters.fragments_interrupted += if was_open { session.unacknowledged() as u64 } else { 0 };
        match self.stop_connection(index) {
            Ok(dropped) => self.iface.counters.transfers_interrupted += dropped as u64,
            Err(last) => {
                return self
                    .end(index, Some(Notice::Failed(index, last.status().because(format!("{located}; {last}")))));
            }
        }
        if was_open && self.left_at.is_none() {
            self.announcer.note_rail_down(&mut self.iface, route, &error);
        }
        let history = self.peers[index].history();
        history.failures *= u32::from(!(was_open && has_lasted));
        (history.doubts_since, history.hold_until, history.rails_asked) =
            (now, now + HOLD_TIME, history.rails_asked.min(1));
        history.has_failed_over |= was_open;
        self.note_failure(index, Some(&located));
        self.peers[index].history().cause = Some((located, was_open));
        self.ask(index);
    }

    pub(in crate::link::rdma) fn take_event(&mut self, event: Event) {
        let (adapter, number, fault) = match event {
            Event::Datagram { port, bytes } => return self.take_datagram(port, &bytes),
            Event::PortChanged { port, is_up } => return self.take_port_change(port, is_up),
            Event::Readdressed { port } => return self.take_new_address(port),
            Event::AdapterFailed { adapter, cause } => return self.take_adapter_failure(adapter, &cause),
            Event::Connected { adapter, number } => (adapter, number, None),
            Event::QpFailed { adapter, number, cause } => (adapter, number, Some(cause)),
        };
        let find = |&index: &PeerIndex| Some((index, self.peers[index].connection.as_ref()?.find_qp(adapter, number)?));
        let Some((peer, (qp, rail))) = self.peers.connected().iter().find_map(find) else { return };
        let (connection, session) = self.peers.connection(peer).expect("it was found");
        match fault {
            None => connection.note_connected(&mut self.iface, session, qp),
            Some(error) => self.iface.agenda.add(Chore::Fault(Fault { peer, error, rail, is_final: false })),
        }
    }

    /// Connections on a port that goes down fail over at once. With only one port they wait, as the adapter's retries
    /// may outlast the outage.
    fn take_port_change(&mut self, port: u8, is_up: bool) {
        if self.paths.set_port(port, is_up) {
            let domain = &mut self.iface.domain;
            let text =
                format!("port {} is {}", domain.ports()[usize::from(port)].name, if is_up { "up" } else { "down" });
            domain.note_port_change();
            let fails_over = domain.has_several_ports() && !is_up;
            self.iface.agenda.notify(Notice::Change(text.clone()));
            self.fail_rails(&Status::PeerLost.because(text), |_, each| fails_over && each == port);
        }
    }

    /// Peers learn a port's new LID from any segment, so each is sent one.
    fn take_new_address(&mut self, port: u8) {
        let text = format!("port {} has a new LID", self.iface.domain.ports()[usize::from(port)].name);
        self.iface.agenda.notify(Notice::Change(text.clone()));
        self.iface.domain.note_port_change();
        self.fail_rails(&Status::PeerLost.because(text), |_, each| each == port);
        for index in 0..self.peers.end() {
            if self.peers.get(index).is_some_and(|peer| peer.connection.is_none() && !peer.is_over()) {
                self.ask(index);
            }
        }
    }

    fn take_adapter_failure(&mut self, adapter: usize, cause: &Error) {
        self.iface.domain.note_failure(adapter, cause.clone());
        if self.iface.domain.total_failure().is_some() {
            (0..self.peers.end())
                .for_each(|index| self.end(index, Some(Notice::Failed(index, Status::PeerLost.because(cause)))));
        }
        self.fail_rails(cause, |link, port| link.iface.domain.is_dead(port));
    }

    fn fail_rails(&mut self, error: &Error, is_meant: impl Fn(&Self, u8) -> bool) {
        for peer in self.peers.connected().clone() {
            let connection = self.peers[peer].connection.as_ref();
            if let Some(rail) = connection.and_then(|each| each.routes().position(|route| is_meant(self, route.port))) {
                self.iface.agenda.add(Chore::Fault(Fault { peer, error: error.clone(), rail, is_final: false }));
            }
        }
    }
}
