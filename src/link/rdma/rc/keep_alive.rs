//! Acknowledging and probing a connection that has fallen silent.

use super::Connection;
use super::queue_pair::CONTROL_TOKENS;
use super::setup::NOWHERE;
use crate::base::error::Status;
use crate::device::port::Route;
use crate::device::{Device, Failure, Verb};
use crate::link::rdma::agenda::{Chore, Fault};
use crate::link::rdma::iface::Iface;
use crate::link::rdma::session::Session;
use std::time::Duration;

/// A silent peer that we are waiting for is read from this often. Its adapter answers that while the process lives,
/// however busy, and even while it is stopped.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// How long a route may be silent on iWARP, with one port and with several. Other adapters' retries take about as long.
const PATIENCE: [Duration; 2] = [Duration::from_secs(8), Duration::from_secs(2)];

#[derive(Default)]
pub struct Liveness {
    /// When the peer was last known to be alive, and how much had come from it by then.
    heard: (Duration, u32),
    /// Until when work above the link counts as waiting for the peer.
    awaited_until: Duration,
    has_woken_peer: bool,
}

impl Liveness {
    /// A wake-up costs a polling peer much, so a stream of fragments causes only one for each tick.
    pub fn may_wake_peer(&mut self) -> bool {
        !std::mem::replace(&mut self.has_woken_peer, true)
    }
}

impl Connection {
    pub fn await_until(&mut self, until: Duration) {
        self.liveness.awaited_until = until;
    }

    /// Whether ticks have nothing to do for the connection.
    pub fn is_at_rest(&self, session: &Session) -> bool {
        let is_settled = session.unacknowledged() == 0 && !session.owes_report() && self.rails.is_idle();
        self.is_open() && is_settled && self.control.is_at_rest() && self.inbound.is_at_rest()
    }

    /// `has_answered` says whether a route has answered a probe since some time.
    pub fn tick(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        (token, is_everyone_awaited): (&[u8; 16], bool),
        has_answered: impl Fn(Route, Duration) -> bool,
    ) {
        let (now, arrivals) = (iface.now(), self.arrivals(session));
        let is_named = now < self.liveness.awaited_until;
        let is_awaited = is_named || is_everyone_awaited || session.unacknowledged() > 0;
        self.liveness.has_woken_peer = false;
        self.free_returned_ring(iface, session);
        if iface.domain.limits(self.adapter()).is_iwarp {
            // An adapter that cannot read has only the probes.
            let otherwise = (is_awaited && self.terms.rails[0].reads == 0).then_some(arrivals);
            self.watch_rails(iface, (session, token), otherwise, has_answered);
        }
        if arrivals != self.liveness.heard.1 {
            self.liveness.heard = (now, arrivals);
            return;
        }
        // All is quiet, so no ride is coming for the acknowledgement.
        if session.owes_report() {
            self.control.request();
        }
        let is_long_silent = now >= self.liveness.heard.0 + KEEP_ALIVE;
        if is_long_silent || is_named {
            self.ask_for_ack(iface, session);
        }
        self.send_control(iface, session);
        // A queue that is full has a completion coming, which serves as well.
        if is_long_silent && is_awaited && self.qps[0].has_token(CONTROL_TOKENS) {
            self.liveness.heard.0 = now;
            match self.terms.rails[0].reads {
                0 => self.qps[0].post(iface, Verb::Write(NOWHERE), &[], true),
                _ => self.rails.all[0].transfers.keep_alive(iface, &mut self.qps[0]),
            }
        }
    }

    /// Whether an idle connection holds receive buffers that others lack. Only closing it gets those back.
    pub fn is_idle_hoarder(&self, iface: &mut Iface<impl Device>, session: &Session) -> bool {
        let (connections, mut queues) =
            (iface.counters.connections as usize, self.qps.iter().filter_map(|qp| qp.rq.as_ref()));
        let is_idle = self.arrivals(session) == self.liveness.heard.1 && self.is_at_rest(session);
        is_idle && queues.any(|rq| rq.is_hoarding(&mut iface.domain, connections))
    }

    /// Notices a dead rail on iWARP, where TCP would go on trying for a quarter of an hour. Work that does not complete
    /// may only be long or unlucky, so its route is probed, and only silence there is a fault.
    fn watch_rails(
        &mut self,
        iface: &mut Iface<impl Device>,
        (session, token): (&Session, &[u8; 16]),
        otherwise: Option<u32>,
        has_answered: impl Fn(Route, Duration) -> bool,
    ) {
        let (now, is_clogged) = (iface.now(), !self.qps[0].has_token(CONTROL_TOKENS));
        let otherwise = otherwise.or(is_clogged.then(|| self.qps[0].posted()));
        for (at, rail) in self.rails.all.iter_mut().enumerate() {
            let mark = rail.transfers.progress().or(otherwise.filter(|_| at == 0));
            let Some((_, since)) = rail.stuck.as_mut().filter(|(before, _)| Some(*before) == mark) else {
                rail.stuck = mark.map(|mark| (mark, now));
                continue;
            };
            if has_answered(rail.route, *since) {
                *since = now;
            }
            iface.probe(token, &rail.route, 1);
            if now >= *since + PATIENCE[usize::from(iface.domain.has_several_ports())] {
                let error = Status::PeerLost.because(Failure::NoAnswer);
                iface.agenda.add(Chore::Fault(Fault { peer: session.peer(), error, rail: at, is_final: false }));
            }
        }
    }
}
