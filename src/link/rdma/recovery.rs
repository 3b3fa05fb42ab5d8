//! What follows a fault: stopping a connection, and then either finding it a new route or ending it.

use super::connection::{Connection, Stage};
use super::session::Session;
use super::{Domain, RdmaLink};
use crate::base::error::{Error, Status};
use crate::device::port::Route;
use crate::device::{Device, NewQp};
use crate::link::{Notice, PeerIndex};
use std::time::Duration;

/// How long halted queue pairs get to flush.
pub const FLUSH_TIME: Duration = Duration::from_millis(400);

pub struct Fault {
    pub peer: PeerIndex,
    pub error: Error,
    /// The further rail that it was on, if that is known.
    pub rail: Option<usize>,
    /// A new connection would fare no better.
    pub is_final: bool,
}

impl<D: Device> Domain<D> {
    /// The connection is stopped at the end of the next poll, when what had arrived has been taken in.
    #[cold]
    pub fn fail(&mut self, peer: PeerIndex, error: Error) {
        let is_final = matches!(error.status(), Status::Protocol | Status::NoMemory);
        self.note_fault(Fault { peer, error, rail: None, is_final });
    }

    pub fn note_fault(&mut self, fault: Fault) {
        match self.faults.iter_mut().find(|earlier| earlier.peer == fault.peer) {
            Some(earlier) if fault.is_final && !earlier.is_final => *earlier = fault,
            Some(_) => {}
            None => self.faults.push(fault),
        }
    }

    /// A route is told of when its state changes, and not again for each process behind it.
    pub fn note_rail_down(&mut self, route: Route, cause: &Error) {
        if self.rails_up.insert(route.without_service(), false) != Some(false) {
            let text = format!("stopped using {}: {cause}", route.describe(self.device.ports()));
            self.notices.push_back(Notice::Change(text));
        }
    }

    pub fn note_rail_up(&mut self, route: Route, takes_over: bool) {
        let before = self.rails_up.get(&route.without_service());
        if before == Some(&false) || (before.is_none() && takes_over) {
            self.rails_up.insert(route.without_service(), true);
            self.notices.push_back(Notice::Change(format!("now using {}", route.describe(self.device.ports()))));
        }
    }
}

impl Connection {
    fn handles(&self) -> impl Iterator<Item = NewQp> {
        self.qps.iter().map(|qp| qp.handle).chain(self.rails.handles())
    }

    /// Changes when a fragment or a transfer gets through.
    fn progress(&self) -> u32 {
        self.acked.wrapping_add(self.received).wrapping_add(self.transfers.finished)
    }

    pub fn note_opening(&mut self, domain: &mut Domain<impl Device>) {
        let is_again = std::mem::replace(&mut self.session.has_opened, true);
        self.session.deadline.take_if(|_| !is_again);
        self.session.shunned.clear();
        (self.since, self.opened_at) = (domain.now, self.progress());
        domain.calls.remove(&self.peer);
        domain.widening.extend(self.session.wants_rails.then_some(self.peer));
        domain.note_rail_up(self.route, is_again);
        domain.record_route(&self.session.address, self.route, "");
        if is_again {
            domain.counters.failovers += 1;
            domain.stalled.insert(self.peer);
        }
    }

    pub fn may_be_renewed(&self, domain: &Domain<impl Device>) -> bool {
        domain.now >= self.since + FLUSH_TIME && domain.message_in_hand != Some(self.peer)
    }

    /// From here on nothing lands in our memory, and `received` stands still. Returns how many transfers it dropped.
    fn stop(&mut self, domain: &mut Domain<impl Device>, stage: Stage) -> usize {
        self.handles().for_each(|qp| domain.device.halt(qp.qp));
        let was_open = self.is_open();
        self.enter(stage, domain.now);
        self.control.credits = 0;
        self.poll_ring(domain);
        if was_open && stage == Stage::Broken {
            self.keep_unacknowledged(self.credits[super::wire::RING]);
        }
        (self.credits, self.may_write) = (Default::default(), false);
        domain.rings.retain(|&owner| owner != self.peer);
        domain.faults.retain(|fault| fault.peer != self.peer);
        for arrival in std::mem::take(&mut self.early).into_values() {
            self.release(domain, arrival);
        }
        self.unacked.drain(..).for_each(|(_, buffer)| domain.nics[self.adapter].send_buffers.give_back(buffer));
        let on_rails =
            self.rails.own.iter_mut().map(|rail| rail.transfers.drop_all(domain, rail.adapter)).sum::<usize>();
        on_rails + self.transfers.drop_all(domain, self.adapter)
    }
}

impl<D: Device> RdmaLink<D> {
    pub(super) fn take_fault(&mut self, Fault { peer, error, rail, is_final }: Fault) {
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

    /// With one port there is nothing better to do than to let the adapter's retries outlast the outage.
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

    pub(super) fn destroy_qps(&mut self, peer: PeerIndex) {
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
    pub(super) fn halt(&mut self, peer: PeerIndex, notice: Option<Notice>) {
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
