//! Connecting at first use, by datagrams that are repeated until they are answered.

use super::connection::{Connection, Stage};
use super::datagram::{Datagram, Hello, Listing, Step, Terms};
use super::paths::candidates;
use super::transfer::NOWHERE;
use super::{RdmaLink, Site};
use crate::base::error::{Result, Status};
use crate::base::wire::digest;
use crate::device::port::Route;
use crate::device::{Device, Event, Verb};
use crate::link::address::Address;
use crate::link::{Notice, PeerIndex};
use std::time::Duration;

const REPEAT: Duration = Duration::from_millis(200);

/// A connection that is not yet open, and may not yet exist.
pub struct Call {
    route: Route,
    /// Empty once there is nothing to repeat.
    datagram: Vec<u8>,
    last_sent: Duration,
    deadline: Duration,
}

impl<D: Device> Site<D> {
    fn say(&mut self, step: Step, terms: Terms, to: &Address, route: &Route) -> Vec<u8> {
        let hello = Datagram::Hello(Hello { step, terms, from: self.own.clone() });
        let bytes = hello.encode(&to.token, route, self.device.ports());
        self.device.send_datagram(route, &bytes);
        bytes
    }
}

impl<D: Device> RdmaLink<D> {
    #[cold]
    pub(super) fn call(&mut self, peer: PeerIndex, address: &Address) -> Result<()> {
        if self.calls.contains_key(&peer) {
            return Ok(());
        }
        let listing =
            Listing::decode(&address.listing).ok_or_else(|| Status::PeerLost.because("its connection has ended"))?;
        let route =
            self.paths.best(&candidates(self.site.device.ports(), &listing.ports)).ok_or(Status::Unreachable)?;
        if self.site.own.id < address.id {
            return self.request(peer, address, route, listing.lines);
        }
        let terms = Terms { mtu: 1, lines: vec![(0, 0); self.site.config.queues.len() + 1], ..Terms::default() };
        let datagram = self.site.say(Step::Invite, terms, address, &route);
        self.note_call(peer, route, datagram);
        Ok(())
    }

    fn note_call(&mut self, peer: PeerIndex, route: Route, datagram: Vec<u8>) {
        let (last_sent, deadline) = (self.site.now, self.site.now + self.site.config.connect_time);
        self.calls.insert(peer, Call { route, datagram, last_sent, deadline });
    }

    fn create(
        &mut self,
        peer: PeerIndex,
        route: Route,
        secret: u64,
        lines: usize,
    ) -> Result<(&mut Connection, &mut Site<D>)> {
        self.connections.resize_with(self.connections.len().max(peer + 1), || None);
        let connection = self.connections[peer].insert(Box::new(Connection::new(&self.site, peer, route, secret)));
        self.site.counters.connections += 1;
        self.site.counters.connections_made += 1;
        connection.create_lines(&mut self.site, lines)?;
        Ok((connection, &mut self.site))
    }

    fn request(&mut self, peer: PeerIndex, address: &Address, route: Route, lines: usize) -> Result<()> {
        let secret = digest(self.site.own.token.iter().chain(&address.token).map(|&byte| byte.into()));
        let (connection, site) = self.create(peer, route, secret, lines)?;
        let datagram = site.say(Step::Request, connection.terms.clone(), address, &route);
        self.note_call(peer, route, datagram);
        Ok(())
    }

    fn accept(&mut self, peer: PeerIndex, hello: &Hello, route: Route) -> Result<()> {
        let (connection, site) = self.create(peer, route, hello.terms.secret, hello.terms.lines.len())?;
        connection.join(site, &hello.terms, false)?;
        connection.stage = Stage::Called;
        site.say(Step::Accept, connection.terms.clone(), &hello.from, &route);
        self.note_call(peer, route, Vec::new());
        Ok(())
    }

    /// See `Link::answer`.
    pub(super) fn take_hello(&mut self, peer: PeerIndex, is_welcome: bool) {
        let Some((hello, route)) = self.hellos.pop_front() else { return };
        let (is_lower, site) = (self.site.own.id < hello.from.id, &mut self.site);
        let connection = self.connections.get_mut(peer).and_then(|slot| slot.as_deref_mut());
        let stage = connection.as_ref().map(|connection| connection.stage);
        let outcome = match (hello.step, connection) {
            (Step::Invite | Step::Request, None) if self.left_at.is_some() || !is_welcome => {
                site.say(if is_welcome { Step::Gone } else { Step::Refuse }, Terms::default(), &hello.from, &route);
                return self.calls.remove(&peer).map_or((), drop);
            }
            (Step::Invite, None) if is_lower => self.request(peer, &hello.from, route, hello.terms.lines.len()),
            (Step::Request, None) if !is_lower => self.accept(peer, &hello, route),
            (Step::Request, Some(connection)) if stage == Some(Stage::Called) => {
                site.say(Step::Accept, connection.terms.clone(), &hello.from, &route);
                Ok(())
            }
            (Step::Accept, Some(connection)) if stage == Some(Stage::Calling) => {
                self.calls.entry(peer).and_modify(|call| call.datagram.clear());
                connection.join(site, &hello.terms, true).map(|pending| connection.await_joins(site, pending))
            }
            (Step::Refuse | Step::Gone, _)
                if matches!(stage, None | Some(Stage::Calling)) && self.calls.contains_key(&peer) =>
            {
                let refusal = Status::PeerLost.because("it refused to connect; its own messages say why");
                return self.halt(
                    peer,
                    Some(if hello.step == Step::Gone { Notice::Closed(peer) } else { Notice::Failed(peer, refusal) }),
                );
            }
            _ => Ok(()),
        };
        match outcome {
            Ok(()) => self.has_peers |= self.calls.contains_key(&peer),
            Err(error) => {
                self.site.say(Step::Refuse, Terms::default(), &hello.from, &route);
                self.halt(peer, Some(Notice::Failed(peer, error)));
            }
        }
    }

    pub(super) fn take_event(&mut self, event: Event) {
        let site = &mut self.site;
        match event {
            Event::Datagram { port, bytes } => {
                match Datagram::decode(&bytes, &site.own.token, port, site.device.ports()) {
                    Some((Datagram::Probe(token), route)) => {
                        site.device
                            .send_datagram(&route, &Datagram::Answer.encode(&token, &route, site.device.ports()));
                    }
                    Some((Datagram::Answer, route)) => self.paths.note_working(route),
                    Some((Datagram::Hello(hello), route)) => {
                        site.notices.push_back(Notice::Caller(Box::new(hello.from.clone())));
                        self.hellos.push_back((hello, route));
                    }
                    None => log::debug!("dropped a datagram that is not from this job, or not for this port"),
                }
            }
            Event::Joined { adapter, number } => {
                if let Some(connection) =
                    site.owners.get(&(adapter, number)).and_then(|&peer| self.connections[peer].as_mut())
                    && let Stage::Joining(pending) = connection.stage
                {
                    connection.await_joins(site, pending - 1);
                }
            }
            Event::QpFailed { adapter, number, cause } => {
                if let Some(&peer) = site.owners.get(&(adapter, number)) {
                    site.fail(peer, cause);
                }
            }
            Event::AdapterFailed { adapter, cause } => {
                let affected = self.connections.iter().flatten().filter(|each| each.adapter == adapter);
                affected.for_each(|each| site.fail(each.peer, cause.clone()));
            }
        }
    }

    pub(super) fn repeat_calls(&mut self) {
        let site = &mut self.site;
        self.calls.retain(|&peer, call| {
            let stage = self.connections.get(peer).and_then(|slot| Some(slot.as_ref()?.stage));
            if let Some(Stage::Open | Stage::Parted(_)) = stage {
                self.paths.note_working(call.route);
                return false;
            } else if site.now >= call.deadline {
                let cause = format!(
                    "it did not connect within {} ms (see connect_timeout_ms); it has ended or is stopped, or the \
                     network drops connections",
                    site.config.connect_time.as_millis()
                );
                site.fail(peer, Status::PeerLost.because(cause));
            } else if site.now >= call.last_sent + REPEAT && !call.datagram.is_empty() {
                call.last_sent = site.now;
                site.device.send_datagram(&call.route, &call.datagram);
            }
            true
        });
    }

    pub(super) fn route_to(&self, peer: PeerIndex) -> Option<Route> {
        self.connection(peer).map(|connection| connection.route).or(self.calls.get(&peer).map(|call| call.route))
    }
}

impl Connection {
    fn await_joins(&mut self, site: &mut Site<impl Device>, pending: usize) {
        self.stage = Stage::Joining(pending);
        if pending == 0 {
            // On iWARP the caller must be the first to send on each queue pair.
            if site.device.adapters()[self.adapter].is_iwarp {
                self.lines[1..].iter_mut().for_each(|line| line.post(site, Verb::Write(NOWHERE), &[], false));
            }
            self.open(site);
            self.send_control(site);
        }
    }
}
