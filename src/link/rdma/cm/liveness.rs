//! A session's timers, and its end: by a goodbye, by silence, or because one side gives up.

use super::announcer::BY_DATAGRAMS;
use crate::base::error::Status;
use crate::device::Device;
use crate::link::rdma::RdmaLink;
use crate::link::rdma::peer::Life;
use crate::link::rdma::rc::Stage;
use crate::link::rdma::wire::datagram::{Body, Flags};
use crate::link::{LANES, Lane, Notice, PeerIndex};
use std::time::Duration;

/// How long to wait for a goodbye to get through, as no data depends on it, and to answer one again.
const COURTESY: Duration = Duration::from_secs(2);
/// An attempt to connect gets this much time, and as much again for each of the last four that have failed.
const ATTEMPT_TIME: Duration = Duration::from_secs(2);
const PAUSE_IN_A_MESSAGE: Duration = Duration::from_millis(20);
const REPEAT: Duration = Duration::from_millis(100);
/// A process that has itself been stopped must not take its own silence for the peer's.
const FEWEST_PINGS: u32 = 4;

impl<D: Device> RdmaLink<D> {
    pub(in crate::link::rdma) fn run_timers(&mut self, index: PeerIndex) {
        let Some(life) = self.peers.get(index).map(|peer| peer.life) else { return };
        self.free_stopped_connection(index);
        let (now, holds) = (self.iface.now(), |lane| self.iface.inbox.holds(index, lane));
        match life {
            Life::Over { .. } if now >= self.peers[index].history().retry_at && !LANES.into_iter().any(holds) => {
                self.peers.remove(index);
                self.count_carriers();
                return self.iface.agenda.notify(Notice::Forgotten(index));
            }
            Life::Closed if !holds(Lane::OneSided) => self.end(index, Some(Notice::Closed(index))),
            Life::Over { .. } | Life::Closed => {}
            Life::Active | Life::Leaving => {
                self.time_attempt(index, now);
                self.time_silence(index, now);
                self.pump(index, true);
                if self.awaits_the_rest(index) {
                    self.ask_if_silent(index, PAUSE_IN_A_MESSAGE);
                }
            }
        }
        let peer = &self.peers[index];
        let is_connecting = peer.connection.is_some() && !peer.is_connected();
        if peer.life != Life::Active || peer.ud.has_timers() || is_connecting || self.awaits_the_rest(index) {
            self.iface.agenda.timed.insert(index);
        }
    }

    /// Whether a message by datagrams has arrived in part. Its sender may have gone on to compute, as its send has
    /// completed, and only a ping wakes its service thread.
    fn awaits_the_rest(&self, index: PeerIndex) -> bool {
        !self.peers[index].is_connected() && self.peers[index].session.expected(Lane::Messages).offset > 0
    }

    fn time_attempt(&mut self, index: PeerIndex, now: Duration) {
        let peer = &mut self.peers[index];
        let Some((stage, since)) = peer.live().map(|(connection, _)| (connection.stage(), connection.since())) else {
            return;
        };
        let history = peer.history();
        if stage != Stage::Open && now >= since + ATTEMPT_TIME * (1 + history.failures.min(4)) {
            self.break_connection(index, Status::PeerLost.because("an attempt to connect got no answer"), 0);
        } else if stage == Stage::Requested && now >= history.retry_at.max(since + REPEAT) {
            history.retry_at = now + REPEAT;
            self.state_terms(index);
        }
    }

    /// While a connection is open, the peer's adapter vouches for it.
    fn time_silence(&mut self, index: PeerIndex, now: Duration) {
        let (peer, config) = (&self.peers[index], &self.iface.config);
        let patience = if peer.ud.heard().is_some() { config.grace_time } else { config.connect_time };
        let is_over = peer
            .ud
            .question()
            .is_some_and(|question| now >= question.since + patience && question.pings >= FEWEST_PINGS);
        if !is_over || (peer.is_connected() && peer.life == Life::Active) {
            return;
        }
        let (time, route) = (patience.as_millis(), peer.ud.route().describe(self.iface.domain.ports()));
        let cause = match peer.history.as_ref().and_then(|history| history.cause.as_ref()) {
            _ if peer.life == Life::Leaving => return self.end(index, Some(Notice::Closed(index))),
            Some((cause, _)) => format!("{cause}, and no route led there within {time} ms (see grace_ms)"),
            None if peer.ud.heard().is_some() => {
                format!("it has answered no datagram for {time} ms (see grace_ms; {route})")
            }
            None => format!(
                "it did not connect within {time} ms (see connect_timeout_ms); it has ended or is stopped, or the network drops its packets ({route})"
            ),
        };
        self.end(index, Some(Notice::Failed(index, Status::PeerLost.because(cause))));
    }

    /// Pings a peer without a connection if it has been silent for so long.
    pub(in crate::link::rdma) fn ask_if_silent(&mut self, index: PeerIndex, silence: Duration) {
        let Some(peer) = self.peers.get(index).filter(|peer| peer.life == Life::Active && !peer.is_connected()) else {
            return;
        };
        let is_asked = peer.ud.question().is_some_and(|question| question.pings > 0);
        if !is_asked && peer.ud.heard().is_none_or(|heard| self.iface.now() >= heard + silence) {
            self.ask(index);
        }
    }

    pub(super) fn take_goodbye(&mut self, index: PeerIndex) {
        if matches!(self.peers[index].life, Life::Active | Life::Leaving) {
            _ = self.stop_connection(index);
            self.peers[index].life = Life::Closed;
            self.run_timers(index);
        }
    }

    /// Ends all traffic with a peer, and gives the notice unless that has happened before.
    pub(in crate::link::rdma) fn end(&mut self, index: PeerIndex, notice: Option<Notice>) {
        if self.peers.get(index).is_none_or(|peer| peer.is_over()) {
            return;
        }
        _ = self.stop_connection(index);
        let (peer, iface, has_given_up) =
            (&mut self.peers[index], &mut self.iface, !matches!(notice, Some(Notice::Closed(_))));
        peer.session.abandon(&mut iface.retained, &mut iface.inbox);
        peer.ud.fall_silent();
        (peer.life, peer.history().retry_at) = (Life::Over { has_given_up }, iface.now() + COURTESY);
        if !peer.history().has_opened {
            self.announcer.record_route(iface, index, peer.ud.route(), BY_DATAGRAMS);
        }
        iface.agenda.timed.insert(index);
        notice.into_iter().for_each(|notice| iface.agenda.notify(notice));
        if has_given_up {
            self.say(index, self.peers[index].ud.route(), Flags::empty(), Body::Empty);
        }
    }

    /// See `Lifecycle::leave`.
    pub(in crate::link::rdma) fn keep_leaving(&mut self) -> bool {
        let now = self.iface.now();
        let is_late = now >= *self.left_at.get_or_insert(now) + COURTESY;
        for index in 0..self.peers.end() {
            let Some(peer) = self.peers.get_mut(index).filter(|peer| peer.life == Life::Active) else { continue };
            if peer.session.unacknowledged() == 0 {
                peer.life = Life::Leaving;
                self.ask(index);
            } else if let Some((connection, session)) = peer.open() {
                connection.ask_for_ack(&mut self.iface, session);
            } else {
                self.ask_if_silent(index, Duration::ZERO);
            }
        }
        self.peers.iter().all(|peer| match peer.life {
            Life::Over { .. } => true,
            Life::Closed => is_late,
            Life::Leaving => is_late && peer.ud.question().is_none_or(|goodbye| now >= goodbye.since + COURTESY),
            Life::Active => false,
        })
    }
}
