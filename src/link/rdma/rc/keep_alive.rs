//! Acknowledging and probing a connection that has fallen silent.

use super::connection::Connection;
use super::queue_pair::CONTROL_TOKENS;
use super::watchdog::KeepAlive;
use crate::base::error::Status;
use crate::device::{Device, Verb};
use crate::link::rdma::nic::domain::{Domain, Fault};
use crate::link::rdma::paths::Paths;
use crate::link::rdma::wire::header::NOWHERE;
use std::time::Duration;

/// A silent peer that we are waiting for gets an empty write this often. Its adapter answers that while the process
/// lives, however busy.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// Once a connection has lasted this long, a further break gets a fresh grace time.
const PROOF: Duration = Duration::from_secs(5);

impl Connection {
    /// On iWARP a write completes at once, so only a read shows that the peer's adapter answers. Returns whether a read
    /// or another request now serves as the keep-alive.
    pub fn keep_alive_by_reading(&mut self, domain: &mut Domain<impl Device>) -> bool {
        let sink = domain.nics[self.adapter].proof.as_ref().map(|chunk| chunk.buffer(chunk.memory).sge(1));
        let Some((source, sink)) = self.transfers.their_proof.zip(sink).filter(|_| self.terms.reads > 0) else {
            return false;
        };
        let qp = &mut self.qps[0];
        if self.keep_alive.is_none() {
            let has_token = qp.has_token(CONTROL_TOKENS);
            if has_token {
                qp.post(domain, Verb::Read(source), &[sink], true);
            }
            // A queue that is full has a completion coming, which serves as well.
            self.keep_alive = Some(KeepAlive { request: qp.posted, is_read: has_token });
        }
        true
    }

    /// Takes a completion on queue pair 0. The completion of a later send may overtake the keep-alive's read, and
    /// proves nothing.
    pub fn end_keep_alive(&mut self, completed: u32) {
        self.keep_alive.take_if(|awaited| !awaited.is_read || awaited.request == completed);
    }

    pub fn watch_rails(&mut self, domain: &mut Domain<impl Device>, paths: &Paths) {
        // An adapter that cannot read has only the probes.
        let is_probed = self.terms.reads == 0 && self.is_awaited(domain);
        let mark = self.keep_alive.map(|awaited| awaited.request).or(is_probed.then(|| self.arrivals()));
        let own = (None, self.adapter, self.route, mark, &mut self.watchdog);
        let further = self
            .rails
            .own
            .iter_mut()
            .enumerate()
            .map(|(at, rail)| (Some(at), rail.adapter, rail.route, rail.transfers.awaited(), &mut rail.watchdog));
        for (rail, adapter, route, mark, watchdog) in further.chain([own]) {
            if domain.device.adapters()[adapter].is_iwarp
                && watchdog.has_timed_out(domain, paths, mark, (route, &self.session.address.token))
            {
                let error = Status::PeerLost.because(crate::device::Failure::NoAnswer);
                domain.note_fault(Fault { peer: self.peer, error, rail, is_final: false });
            }
        }
    }

    pub fn has_said_all(&self) -> bool {
        !self.control.is_needed && self.qps[0].posted == self.qps[0].completed
    }

    /// Whether anything is waiting for the peer. Only then is a silent peer probed.
    pub fn is_awaited(&self, domain: &Domain<impl Device>) -> bool {
        domain.now < self.awaited_until || domain.all_awaited_since.is_some() || !self.owes_nothing()
    }

    /// Whether ticks have nothing to do for the connection.
    pub fn is_at_rest(&self) -> bool {
        let is_settled = self.session.deadline.is_none() && self.keep_alive.is_none() && self.ack_sent == self.received;
        self.is_open() && is_settled && self.owes_nothing() && self.control.recalled == 0 && !self.control.is_needed
    }

    pub fn tick(&mut self, domain: &mut Domain<impl Device>) {
        self.session.deadline.take_if(|_| domain.now >= self.since + PROOF);
        // A send that is still waiting says so again.
        (self.control.awaited, self.control.recalled) = (0, 0);
        if self.arrivals() != self.heard.1 {
            self.heard = (domain.now, self.arrivals());
            return;
        }
        // All is quiet, so no ride is coming for the acknowledgement.
        self.control.is_needed |= self.ack_sent != self.received;
        let is_long_silent = domain.now >= self.heard.0 + KEEP_ALIVE;
        if is_long_silent || domain.now < self.awaited_until {
            self.remind();
        }
        self.send_control(domain);
        if is_long_silent && self.is_awaited(domain) {
            self.heard.0 = domain.now;
            if !self.keep_alive_by_reading(domain) && self.qps[0].has_token(CONTROL_TOKENS) {
                self.qps[0].post(domain, Verb::Write(NOWHERE), &[], true);
            }
        }
    }
}
