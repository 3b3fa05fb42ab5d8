//! What follows a fault: stopping a connection, and then either finding it a new route or ending it.

use crate::base::error::{Error, Status};
use crate::device::Device;
use crate::device::port::Route;
use crate::link::rdma::nic::domain::Fault;
use crate::link::rdma::peers::RdmaLink;
use crate::link::rdma::rc::connection::{Connection, Stage};
use crate::link::rdma::rc::stages::FLUSH_TIME;
use crate::link::rdma::session::Session;
use crate::link::{Notice, PeerIndex};

impl<D: Device> RdmaLink<D> {
    pub fn take_fault(&mut self, Fault { peer, error, rail, is_final }: Fault) {
        let is_leaving = self.left_at.is_some();
        let Some((connection, domain)) =
            self.with(peer).filter(|(each, _)| !each.is_halted() && each.stage != Stage::Resolving)
        else {
            return;
        };
        let route = rail.and_then(|rail| connection.rails.own.get(rail)).map_or(connection.route, |rail| rail.route);
        let located = error.status().because(format!("{error} ({})", route.describe(domain.device.ports())));
        if is_final && connection.stage != Stage::Closed {
            return self.halt(peer, Some(Notice::Failed(peer, located)));
        } else if connection.is_open() && !is_leaving {
            domain.note_rail_down(route, &error);
        }
        self.interrupt(peer, located);
    }

    /// Stops a connection that has queues, and starts the search for another route if that can help.
    pub(super) fn interrupt(&mut self, peer: PeerIndex, cause: Error) {
        let is_leaving = self.left_at.is_some();
        let Some((connection, domain)) = self.with(peer) else { return };
        if connection.stage == Stage::Closed || (is_leaving && connection.owes_nothing()) {
            return self.halt(peer, Some(Notice::Closed(peer)));
        } else if connection.transfers.has_atomic_in_flight() {
            let cause = format!(
                "{cause}; an atomic was in the adapter, and may or may not have been applied (atomic_domain=cpu survives this)"
            );
            return self.halt(peer, Some(Notice::Failed(peer, Status::PeerLost.because(cause))));
        }
        let (was_open, has_moved) = (connection.is_open(), connection.progress() != connection.opened_at);
        let (dropped, port) = (connection.stop(domain, Stage::Broken), connection.route.port);
        let session = &mut connection.session;
        if was_open {
            // One that breaks again and again before anything gets through must not be renewed for ever.
            session.deadline = session.deadline.filter(|_| !has_moved).or(Some(domain.now + domain.config.grace_time));
            domain.counters.fragments_interrupted += session.kept.len() as u64;
            domain.counters.transfers_interrupted += dropped as u64;
            domain.notices.push_back(Notice::Returned(peer));
            session.cause = None;
        } else {
            session.shunned.push(port);
        }
        session.cause.get_or_insert(cause);
        session.doubts_since = domain.now + FLUSH_TIME;
        domain.calls.insert(peer);
        self.invite(peer);
    }

    /// Connections on a port that goes down fail over at once. With only one port they wait, as the adapter's retries
    /// may outlast the outage.
    pub(super) fn take_port_change(&mut self, port: u8, is_up: bool) {
        let domain = &mut self.domain;
        if std::mem::replace(&mut domain.ports_down[usize::from(port)], !is_up) != is_up {
            return;
        }
        let (ports, state) = (domain.device.ports(), if is_up { "up" } else { "down" });
        let text = format!("port {} is {state}", ports[usize::from(port)].name);
        domain.notices.push_back(Notice::Change(text.clone()));
        domain.loopback.iter_mut().for_each(|loopback| loopback.is_stale = true);
        if domain.has_several_ports() && !is_up {
            self.fail_users_of(port, &Status::PeerLost.because(text), Connection::is_open);
        }
    }

    pub(super) fn take_adapter_failure(&mut self, adapter: usize, cause: &Error) {
        self.domain.nics[adapter].failure = Some(cause.clone());
        if self.domain.total_failure().is_some() {
            let lost = |peer| Some(Notice::Failed(peer, Status::PeerLost.because(cause)));
            return (0..self.connections.len().max(self.ud_endpoints.len()))
                .for_each(|peer| self.halt(peer, lost(peer)));
        }
        for port in
            (0..self.domain.device.ports().len() as u8).filter(|&port| self.domain.is_dead(port)).collect::<Vec<_>>()
        {
            self.fail_users_of(port, cause, |_| true);
        }
    }

    fn fail_users_of(&mut self, port: u8, cause: &Error, is_meant: fn(&Connection) -> bool) {
        let domain = &mut self.domain;
        for connection in self.connections.iter().flatten().filter(|each| is_meant(each)) {
            if connection.route.port == port || connection.rails.uses_port(port) {
                let rail = connection.rails.own.iter().position(|rail| rail.route.port == port);
                domain.note_fault(Fault { peer: connection.peer, error: cause.clone(), rail, is_final: false });
            }
        }
    }

    pub(super) fn resolve_again(&mut self, peer: PeerIndex) {
        self.destroy_qps(peer);
        let (connection, domain) = self.with(peer).expect("it is broken");
        connection.evacuate(domain);
        let route = connection.route;
        self.renew(peer, route);
        self.invite(peer);
    }

    /// Replaces a connection whose queue pairs are gone with one that has only its session and its counts.
    pub(super) fn renew(&mut self, peer: PeerIndex, route: Route) {
        let old = self.connections[peer].take().expect("there is one");
        let (sent, acked, received) = (old.sent, old.acked, old.received);
        let session = old.destroy(&mut self.domain);
        let new = Connection::new(&self.domain, peer, route, session);
        let new = self.connections[peer].insert(Box::new(new));
        (new.sent, new.acked, new.received, new.ack_sent) = (sent, acked, received, received);
    }

    pub fn destroy_qps(&mut self, peer: PeerIndex) {
        let (connection, domain) = self.with(peer).expect("there is one");
        connection.handles().for_each(|qp| domain.device.destroy_qp(qp.qp));
        // Completions can outlive their queue pair, and must not outlive their connection.
        self.poll_queues();
        self.domain.faults.retain(|fault| fault.peer != peer);
    }

    pub(super) fn give_up_calling(&mut self, peer: PeerIndex) {
        let (connection, domain) = self.with(peer).expect("there is one");
        let Session { has_opened, is_wanted, cause, .. } = &connection.session;
        let (route, config) = (connection.route.describe(domain.device.ports()), &domain.config);
        let cause = match cause {
            Some(cause) if *has_opened => {
                format!("{cause}, and no route led there within {} ms (see grace_ms)", config.grace_time.as_millis())
            }
            _ => format!(
                "it did not connect within {} ms (see connect_timeout_ms); it has ended or is stopped, or the network drops connections ({})",
                config.connect_time.as_millis(),
                cause.as_ref().map_or(route, Error::to_string)
            ),
        };
        // A late copy of a datagram may have been all that there was.
        let is_news = *has_opened || *is_wanted;
        self.halt(
            peer,
            Some(if is_news { Notice::Failed(peer, Status::PeerLost.because(cause)) } else { Notice::Closed(peer) }),
        );
    }

    pub fn halt_connections(&mut self) {
        for connection in self.connections.iter().flatten() {
            connection.handles().for_each(|qp| self.domain.device.halt(qp.qp));
        }
    }

    /// Ends all traffic with a peer, and gives the notice unless that has happened before.
    pub fn halt(&mut self, peer: PeerIndex, notice: Option<Notice>) {
        let Some((connection, domain)) = self.with(peer) else { return self.halt_ud(peer, notice) };
        match connection.stage {
            Stage::Halted => return,
            Stage::Broken => connection.stage = Stage::Halted,
            _ => _ = connection.stop(domain, Stage::Halted),
        }
        connection.acked = connection.sent;
        (connection.session.kept, connection.session.waiting) = Default::default();
        domain.calls.remove(&peer);
        domain.notices.extend(notice);
    }
}
