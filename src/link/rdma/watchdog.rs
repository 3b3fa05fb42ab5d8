//! Noticing a dead rail on iWARP, where TCP would go on trying for a quarter of an hour.
//!
//! Work that does not complete may only be long or unlucky. So its route is probed, and only silence there is a fault.

use super::Domain;
use super::connection::Connection;
use super::datagram::Datagram;
use super::line::CONTROL_TOKENS;
use super::paths::Paths;
use super::recovery::Fault;
use crate::base::error::Status;
use crate::device::port::Route;
use crate::device::{Device, Verb};
use std::time::Duration;

/// About what other adapters' retries take: less if there is another rail to turn to.
const PATIENCE: [Duration; 2] = [Duration::from_secs(8), Duration::from_secs(2)];

/// The last request on queue pair 0 when a sign of life was asked for.
#[derive(Clone, Copy)]
pub struct KeepAlive {
    request: u32,
    is_read: bool,
}

#[derive(Default)]
pub struct Watchdog {
    /// What was being waited for at the last tick, and since when without a sign of life.
    waiting: Option<(u32, Duration)>,
}

impl Watchdog {
    /// `mark` changes with any progress, and is `None` if nothing is outstanding.
    fn has_timed_out(
        &mut self,
        domain: &mut Domain<impl Device>,
        paths: &Paths,
        mark: Option<u32>,
        to: (Route, &[u8; 16]),
    ) -> bool {
        let Some((_, since)) = self.waiting.as_mut().filter(|(before, _)| Some(*before) == mark) else {
            self.waiting = mark.map(|mark| (mark, domain.now));
            return false;
        };
        if paths.has_answered_since(to.0, *since) {
            *since = domain.now;
        }
        domain.send(&Datagram::Probe(domain.own.token), to.1, &to.0);
        domain.now >= *since + PATIENCE[usize::from(domain.has_several_ports())]
    }
}

impl Connection {
    /// A write completes here at once, so only a read shows that the peer's adapter answers. Returns whether it is in
    /// hand.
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

    /// For each completion on queue pair 0. That of a later send may overtake the read, and proves nothing.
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
}
