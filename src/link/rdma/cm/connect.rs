//! Connecting at first use and after a break, by datagrams that are repeated until they are answered.
//!
//! The engine with the lower id makes every request, so two never cross. An end without a connection sends invitations,
//! on all routes if need be. They tell the peer of the break, and the first to arrive shows a route that works.

use crate::base::error::{Result, Status};
use crate::device::port::Route;
use crate::device::{Device, Event};
use crate::link::address::Address;
use crate::link::rdma::config::REPEAT;
use crate::link::rdma::paths::candidates;
use crate::link::rdma::peers::RdmaLink;
use crate::link::rdma::rc::connection::{Connection, Stage};
use crate::link::rdma::rc::rails::HOLD_TIME;
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::datagram::{Datagram, Hello, Step, Terms};
use crate::link::{Notice, PeerIndex};
use std::time::Duration;

/// A first invitation keeps to the best route for this long, and a port that has failed is shunned for as long.
const PREFERENCE: Duration = Duration::from_secs(1);
/// An attempt to connect gets this much time, and as much again for each attempt that has failed before it.
const ATTEMPT_TIME: Duration = Duration::from_secs(2);
const MOST_ROUTES: usize = 8;

impl<D: Device> RdmaLink<D> {
    /// Gives the routes that are worth trying when the one in use has failed.
    pub(super) fn routes_to(&self, address: &Address) -> Vec<Route> {
        let all = self
            .domain
            .listing_of(address)
            .map_or(Vec::new(), |listing| candidates(self.domain.device.ports(), &listing.ports));
        let is_likely =
            |&&(class, route): &&(u8, Route)| class == all[0].0 || self.paths.has_answered_since(route, Duration::ZERO);
        all.iter().filter(is_likely).map(|&(_, route)| route).take(MOST_ROUTES).collect()
    }

    #[cold]
    pub fn call(&mut self, peer: PeerIndex, address: &Address) -> Result<()> {
        self.domain.total_failure().map_or(Ok(()), Err)?;
        let listing =
            self.domain.listing_of(address).ok_or_else(|| Status::PeerLost.because("its connection has ended"))?;
        let route =
            self.paths.best(&candidates(self.domain.device.ports(), &listing.ports)).ok_or(Status::Unreachable)?;
        if self.is_full(route) {
            self.open_ud(peer, address, route, None);
            return Ok(());
        }
        self.create(peer, address, route).session.is_wanted = true;
        if self.domain.own.id < address.id {
            return self.attempt(peer, route, listing.qps, None);
        }
        self.invite(peer);
        Ok(())
    }

    /// Whether a new peer on this route must do with datagrams.
    fn is_full(&self, route: Route) -> bool {
        self.domain.counters.connections >= self.domain.config.most_connections && self.has_datagrams(route)
    }

    fn has_datagrams(&self, route: Route) -> bool {
        let device = &self.domain.device;
        !device.adapters()[usize::from(route.source(device.ports()).0.adapter)].is_iwarp
    }

    fn create(&mut self, peer: PeerIndex, address: &Address, route: Route) -> &mut Connection {
        let session = Session::new(address.clone(), self.domain.now + self.domain.config.connect_time);
        self.connections.resize_with(self.connections.len().max(peer + 1), || None);
        self.domain.counters.connections += 1;
        self.domain.calls.insert(peer);
        self.connections[peer].insert(Box::new(Connection::new(&self.domain, peer, route, session)))
    }

    pub(super) fn invite(&mut self, peer: PeerIndex) {
        let Some(connection) = self.connection(peer) else { return };
        let Session { address, epoch, has_opened, heard_on, .. } = &connection.session;
        let mut routes = vec![connection.route];
        if *epoch > 0 || self.domain.now >= connection.since + PREFERENCE {
            routes = self.routes_to(address);
            let learnt: Vec<_> =
                heard_on.iter().chain([&connection.route]).filter(|route| !routes.contains(route)).collect();
            routes.extend(learnt);
        }
        let qps = vec![(0, 0); self.domain.config.queues.len() + 1];
        let terms = Terms { epoch: *epoch, resumes: *has_opened, mtu: 1, qps, ..Terms::default() };
        let (connection, domain) = self.with(peer).expect("it was there");
        routes.iter().for_each(|route| domain.say(Step::Invite, terms.clone(), &connection.session.address, route));
        connection.last_said = domain.now;
    }

    /// Makes the queues of a connection that is resolving, and sends our request, or accepts theirs.
    fn attempt(&mut self, peer: PeerIndex, route: Route, qps: usize, request: Option<&Terms>) -> Result<()> {
        self.renew(peer, route);
        let has_datagrams = self.has_datagrams(route);
        let (connection, domain) = self.with(peer).expect("it was renewed");
        // After an earlier attempt, the peer may believe in the connection.
        let may_do_without = has_datagrams && connection.session.epoch == 0;
        connection.session.epoch = request.map_or(connection.session.epoch + 1, |theirs| theirs.epoch);
        let Session { epoch, has_opened, .. } = connection.session;
        (connection.terms.epoch, connection.terms.resumes, connection.terms.received) =
            (epoch, has_opened, connection.received);
        connection.enter(if request.is_some() { Stage::Accepted } else { Stage::Connecting }, domain.now);
        domain.counters.connections_made += 1;
        match connection.create_qps(domain, qps) {
            Err(error) if error.status() == Status::NoMemory && may_do_without => {
                log::info!("further peers are reached by datagrams: {error}");
                let address = self.abandon_call(peer);
                self.domain.config.most_connections = self.domain.counters.connections;
                self.open_ud(peer, &address, route, None);
                return Ok(());
            }
            outcome => outcome?,
        }
        match request.map(|theirs| connection.connect(domain, theirs, false)) {
            Some(Err(error)) => domain.fail(peer, error),
            outcome => connection.state_terms(domain, if outcome.is_some() { Step::Accept } else { Step::Request }),
        }
        Ok(())
    }

    /// Ends a connection that has never opened, so that datagrams can take its place.
    pub(super) fn abandon_call(&mut self, peer: PeerIndex) -> Address {
        let (connection, domain) = self.with(peer).expect("there is one");
        domain.calls.remove(&peer);
        connection.stage = Stage::Halted;
        self.discard_connection(peer).address
    }

    /// See `Lifecycle::answer`.
    pub fn take_hello(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        let Some((mut hello, route)) = self.hellos.pop_front() else { return };
        // A hello has no listing, and without one no other route can be found when this one fails.
        hello.from.listing = welcome.map(|known| known.listing.clone()).unwrap_or_default();
        let stage = self.connection(peer).map(|connection| connection.stage);
        let is_over = matches!(stage, Some(Stage::Closed | Stage::Halted));
        let is_stranger = stage.is_none() && self.ud(peer).is_none();
        let outcome = match hello.step {
            Step::Refuse | Step::Gone => return self.take_refusal(peer, hello.step),
            Step::Invite | Step::Request | Step::Post
                if is_over || welcome.is_none() || (is_stranger && (self.left_at.is_some() || hello.terms.resumes)) =>
            {
                let step = if self.left_at.is_some() { Step::Gone } else { Step::Refuse };
                return self.domain.say(step, Terms::default(), &hello.from, &route);
            }
            Step::Post => return self.take_post(peer, &hello, route),
            Step::Invite | Step::Request if self.ud(peer).is_some() => return self.post_again(peer, route),
            Step::Invite | Step::Request if is_stranger && self.is_full(route) => {
                return self.open_ud(peer, &hello.from, route, None);
            }
            Step::Invite | Step::Request if is_stranger => {
                self.create(peer, &hello.from, route);
                self.has_peers = true;
                self.take_call(peer, &hello, route)
            }
            _ => self.take_call(peer, &hello, route),
        };
        if let Err(error) = outcome {
            self.domain.say(Step::Refuse, Terms::default(), &hello.from, &route);
            self.halt(peer, Some(Notice::Failed(peer, error)));
        }
    }

    fn take_refusal(&mut self, peer: PeerIndex, step: Step) {
        let is_open =
            self.connection(peer).is_some_and(|connection| matches!(connection.stage, Stage::Open | Stage::Closed));
        let refusal = Status::PeerLost
            .because("it refused to connect, or has given up on this process; its own messages say why");
        if !is_open {
            let is_expected = step == Step::Gone || self.left_at.is_some();
            self.halt(peer, Some(if is_expected { Notice::Closed(peer) } else { Notice::Failed(peer, refusal) }));
        }
    }

    fn take_call(&mut self, peer: PeerIndex, hello @ Hello { step, terms, from }: &Hello, route: Route) -> Result<()> {
        let Some((connection, domain)) = self.with(peer) else { return Ok(()) };
        let (is_lower, session) = (domain.own.id < from.id, &mut connection.session);
        if *step == Step::Invite && !session.heard_on.contains(&route) && session.heard_on.len() < MOST_ROUTES {
            session.heard_on.push(route);
        }
        let (is_current, is_newer) = (terms.epoch == session.epoch, terms.epoch > session.epoch);
        let is_shunned = session.shunned.contains(&route.port) && domain.now < connection.since + PREFERENCE;
        match (step, connection.stage) {
            (_, Stage::Broken | Stage::Halted | Stage::Closed) => {}
            (Step::Invite, Stage::Resolving) if is_lower && !is_shunned => {
                self.attempt(peer, route, terms.qps.len(), None)?
            }
            (Step::Invite, Stage::Resolving) => {}
            (Step::Request, Stage::Resolving) if !is_lower && is_newer => {
                self.attempt(peer, route, terms.qps.len().saturating_sub(terms.bulk_qps.into()), Some(terms))?
            }
            (Step::Request, Stage::Accepted) if is_current => connection.state_terms(domain, Step::Accept),
            (Step::Invite | Step::Request, _) if is_newer || (is_current && *step == Step::Invite) => {
                self.interrupt(peer, Status::PeerLost.because("the peer found the connection broken"));
            }
            (Step::Accept, Stage::Connecting) if is_current => match connection.connect(domain, terms, true) {
                Ok(pending) => connection.await_connects(domain, pending),
                Err(error) => {
                    connection.stage = Stage::Establishing(usize::MAX);
                    domain.fail(peer, error);
                }
            },
            (Step::Offer, Stage::Open) if is_current => {
                connection
                    .take_offer(domain, hello, route)
                    .unwrap_or_else(|error| log::warn!("no further rail: {error}"));
            }
            (Step::Agree, Stage::Open) if is_current => {
                connection.take_agreement(domain, terms);
                self.widen_all();
            }
            _ => {}
        }
        Ok(())
    }

    pub fn take_datagram(&mut self, port: u8, bytes: &[u8]) {
        let domain = &mut self.domain;
        match Datagram::decode(bytes, &domain.own.token, port, domain.device.ports()) {
            _ if domain.is_dead(port) => {}
            Some((Datagram::Probe(token), route)) => _ = domain.send(&Datagram::Answer, &token, &route),
            Some((Datagram::Answer, route)) => self.paths.note_working(route, domain.now),
            Some((Datagram::Hello(hello), route)) => {
                domain.notices.push_back(Notice::Caller(Box::new(hello.from.clone())));
                self.hellos.push_back((hello, route));
            }
            Some((Datagram::Segment(segment), route)) => self.take_segment(segment, route),
            None => log::debug!("dropped a datagram that is not from this job, or not for this port"),
        }
    }

    pub fn take_event(&mut self, event: Event) {
        let domain = &mut self.domain;
        let (qp, outcome) = match event {
            Event::Datagram { port, bytes } => return self.take_datagram(port, &bytes),
            Event::Readdressed { .. } => return,
            Event::PortChanged { port, is_up } => return self.take_port_change(port, is_up),
            Event::AdapterFailed { adapter, cause } => return self.take_adapter_failure(adapter, &cause),
            Event::Connected { adapter, number } => ((adapter, number), Ok(())),
            Event::QpFailed { adapter, number, cause } => ((adapter, number), Err(cause)),
        };
        let owner = domain.owners.get(&qp).and_then(|&peer| self.connections[peer].as_mut());
        let Some(connection) = owner.filter(|connection| !connection.is_halted()) else { return };
        match (connection.end_offer(domain, qp, outcome.is_ok()), outcome, connection.stage) {
            (false, Ok(()), Stage::Establishing(pending)) => connection.await_connects(domain, pending - 1),
            (false, Err(cause), _) => domain.fail(connection.peer, cause),
            _ => {}
        }
    }

    /// Repeats, renews or gives up each attempt to connect, as its timers say.
    pub fn repeat_calls(&mut self) {
        for peer in self.domain.calls.clone() {
            let (connection, domain) = self.with(peer).expect("a call has its connection");
            let (now, stage) = (domain.now, connection.stage);
            let attempt_ends = connection.since + ATTEMPT_TIME * (1 + connection.session.shunned.len().min(4) as u32);
            match stage {
                _ if connection.session.deadline.is_some_and(|deadline| now >= deadline) => self.give_up_calling(peer),
                Stage::Broken if connection.may_be_renewed(domain) => self.resolve_again(peer),
                Stage::Connecting | Stage::Establishing(_) | Stage::Accepted if now >= attempt_ends => {
                    self.interrupt(peer, Status::PeerLost.because("an attempt to connect got no answer"));
                }
                _ if now < connection.last_said + REPEAT => {}
                Stage::Resolving | Stage::Broken => self.invite(peer),
                Stage::Connecting => connection.state_terms(domain, Step::Request),
                _ => {}
            }
        }
    }

    /// Starts the search for further rails. A connection's first large transfer calls it.
    #[cold]
    pub fn want_rails(&mut self, peer: PeerIndex) {
        let (Some(connection), domain) = (&mut self.connections[peer], &mut self.domain) else { return };
        (connection.session.wants_rails, connection.rails.hold_until) = (true, domain.now + HOLD_TIME);
        if connection.widen_rails(domain, &self.paths) {
            domain.widening.insert(peer);
        }
    }

    pub fn widen_all(&mut self) {
        for peer in std::mem::take(&mut self.domain.widening) {
            let open = self.connections[peer].as_mut().filter(|connection| connection.is_open());
            if open.is_some_and(|connection| connection.widen_rails(&mut self.domain, &self.paths)) {
                self.domain.widening.insert(peer);
            }
        }
    }
}
