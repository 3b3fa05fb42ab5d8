//! The slow side of a connection's life: waiting work, noticing a dead peer, and ending.

use super::RdmaLink;
use super::connection::{Connection, Stage};
use super::line::CONTROL_TOKENS;
use super::recovery::FLUSH_TIME;
use super::session::Session;
use super::transfer::NOWHERE;
use crate::device::{Device, Verb};
use crate::link::{LANES, Lane, Notice, PeerIndex};
use std::time::Duration;

const DATAGRAMS_PER_POLL: usize = 64;
const POLLS_PER_LOOK_AT_THE_CLOCK: u32 = 4096;
/// A silent peer that we are waiting for gets an empty write this often. Its adapter answers that while the process
/// lives, however busy.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// A connection that has lasted this long has proved itself.
const PROOF: Duration = Duration::from_secs(5);
/// How long to wait for a goodbye or a farewell to get through, when no data depends on it.
pub const COURTESY: Duration = Duration::from_secs(2);
const UD_PEERS_PER_TICK: usize = 256;

impl Connection {
    fn has_said_all(&self) -> bool {
        !self.control.is_needed && self.qps[0].posted == self.qps[0].completed
    }

    /// Only then is a silent peer probed.
    pub fn is_awaited(&self, domain: &super::Domain<impl Device>) -> bool {
        domain.now < self.awaited_until || domain.all_awaited_since.is_some() || !self.owes_nothing()
    }

    /// Whether ticks have nothing to do for it.
    fn is_at_rest(&self) -> bool {
        let is_settled = self.session.deadline.is_none() && self.keep_alive.is_none() && self.ack_sent == self.received;
        self.is_open() && is_settled && self.owes_nothing() && self.control.recalled == 0 && !self.control.is_needed
    }

    fn tick(&mut self, domain: &mut super::Domain<impl Device>) {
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

impl<D: Device> RdmaLink<D> {
    /// See `Link::needs_maintenance`.
    pub(super) fn has_timers(&self) -> bool {
        let domain = &self.domain;
        let sets = [&domain.calls, &domain.widening, &domain.timed, &domain.congested, &domain.refused];
        let shared_queues = || domain.nics.iter().flat_map(|nic| &nic.shared).flatten();
        sets.iter().any(|set| !set.is_empty())
            || domain.pending_work() != 0
            || shared_queues().any(|queue| !queue.waiters.is_empty())
            || !self.connections.iter().flatten().all(|connection| connection.is_at_rest())
            || self.ud_endpoints.iter().flatten().any(|endpoint| endpoint.is_over())
    }

    /// What a poll does for peers that are reached by datagrams.
    #[inline(never)]
    pub(super) fn poll_ud(&mut self) {
        for _ in 0..DATAGRAMS_PER_POLL {
            let Some((port, bytes)) = self.domain.device.next_datagram() else { break };
            self.take_datagram(port, &bytes);
        }
        for _ in 0..self.domain.congested.len() {
            let Some(peer) = self.domain.congested.pop_first() else { break };
            self.with_ud(peer).into_iter().for_each(|(endpoint, domain)| endpoint.pump(domain));
            if self.domain.congested.contains(&peer) {
                break;
            }
        }
        if self.domain.heap_bytes < self.domain.config.budget / 16
            && let Some((endpoint, domain)) = self.domain.refused.pop_first().and_then(|peer| self.with_ud(peer))
        {
            endpoint.note_room(domain);
        }
        // A lost datagram must not have to wait for the service thread's tick.
        self.timed_polls = self.timed_polls.wrapping_add(u32::from(!self.domain.timed.is_empty()));
        if self.timed_polls >= POLLS_PER_LOOK_AT_THE_CLOCK {
            self.timed_polls = 0;
            self.domain.notices.push_back(Notice::Overdue);
        }
    }

    /// What a poll does when more than arrivals wants attention.
    #[cold]
    pub(super) fn catch_up(&mut self) {
        let domain = &mut self.domain;
        for peer in domain.stalled.take() {
            if let Some(connection) = self.connections[peer].as_mut().filter(|connection| connection.is_open()) {
                connection.post_transfers(domain);
                connection.send_waiting(domain).unwrap_or_else(|error| domain.fail(peer, error));
            }
        }
        if std::mem::take(&mut domain.is_short_of_buffers) {
            self.connections.iter_mut().flatten().for_each(|connection| connection.ask_for_ack(domain));
        }
        for (adapter, qp) in self.domain.crowded.take() {
            self.share_out(adapter, qp);
        }
        for fault in std::mem::take(&mut self.domain.faults) {
            self.take_fault(fault);
        }
    }

    /// Quiet UD endpoints only need their keep-alive, so thousands of them share out the ticks.
    pub(super) fn sweep_ud(&mut self, is_tick: bool) {
        let (all, ticks) =
            (self.ud_endpoints.len(), (self.domain.config.grace_time / 32).div_duration_f32(super::TICK));
        let share = if self.left_at.is_some() { all } else { all / (ticks as usize).max(1) };
        for _ in 0..share.max(UD_PEERS_PER_TICK).min(all) {
            self.domain.last_swept = (self.domain.last_swept + 1) % all;
            self.maintain_ud(self.domain.last_swept, is_tick);
        }
    }

    /// `is_tick` is set a few times a second at most.
    pub(super) fn maintain_connection(&mut self, peer: PeerIndex, is_tick: bool) {
        let (Some(connection), now) = (&mut self.connections[peer], self.domain.now) else { return };
        let since = connection.since;
        match connection.stage {
            Stage::Open if self.left_at.is_some() && !connection.control.has_said_goodbye && !is_tick => {
                connection.say_goodbye(&mut self.domain)
            }
            Stage::Open if is_tick => {
                connection.tick(&mut self.domain);
                connection.watch_rails(&mut self.domain, &self.paths);
            }
            // Its last replies are taken first.
            Stage::Closed
                if (connection.has_said_all() || now >= since + COURTESY)
                    && !self.domain.holds(peer, Lane::OneSided) =>
            {
                self.halt(peer, Some(Notice::Closed(peer)));
            }
            Stage::Halted if now >= since + FLUSH_TIME && !LANES.iter().any(|&lane| self.domain.holds(peer, lane)) => {
                self.forget_connection(peer)
            }
            _ => {}
        }
    }

    pub(super) fn discard_connection(&mut self, peer: PeerIndex) -> Session {
        self.destroy_qps(peer);
        self.domain.counters.connections -= 1;
        self.connections[peer].take().expect("there is one").destroy(&mut self.domain)
    }

    fn forget_connection(&mut self, peer: PeerIndex) {
        self.discard_connection(peer);
        self.domain.notices.push_back(Notice::Forgotten(peer));
    }

    /// See `Link::leave`.
    pub(super) fn keep_leaving(&mut self) -> bool {
        let is_late = self.domain.now >= *self.left_at.get_or_insert(self.domain.now) + COURTESY;
        let is_done = |connection: &Connection| match connection.stage {
            Stage::Halted => true,
            Stage::Closed => is_late,
            _ => is_late && connection.owes_nothing(),
        };
        self.connections.iter().flatten().all(|connection| is_done(connection)) && self.ud_peers_have_left(is_late)
    }
}
