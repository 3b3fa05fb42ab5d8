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
/// A silent peer that we are waiting for gets an empty write this often. Its adapter answers that while the process lives, however busy.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// A connection that has lasted this long has proved itself.
const PROOF: Duration = Duration::from_secs(5);
/// How long to wait for a goodbye or a farewell to get through, when no data depends on it.
pub const COURTESY: Duration = Duration::from_secs(2);
const EXCHANGES_PER_TICK: usize = 256;

impl Connection {
    fn has_said_all(&self) -> bool {
        !self.control.is_needed && self.lines[0].posted == self.lines[0].completed
    }

    /// Only then is a silent peer probed.
    pub fn is_awaited(&self, site: &super::Site<impl Device>) -> bool {
        site.now < self.awaited_until || site.all_awaited_since.is_some() || !self.owes_nothing()
    }

    /// Whether ticks have nothing to do for it.
    fn is_at_rest(&self) -> bool {
        let is_settled = self.session.deadline.is_none() && self.keep_alive.is_none() && self.ack_sent == self.received;
        self.is_open() && is_settled && self.owes_nothing() && self.control.recalled == 0 && !self.control.is_needed
    }

    fn tick(&mut self, site: &mut super::Site<impl Device>) {
        self.session.deadline.take_if(|_| site.now >= self.since + PROOF);
        // A send that is still waiting says so again.
        (self.control.awaited, self.control.recalled) = (0, 0);
        if self.arrivals() != self.heard.1 {
            self.heard = (site.now, self.arrivals());
            return;
        }
        // All is quiet, so no ride is coming for the acknowledgement.
        self.control.is_needed |= self.ack_sent != self.received;
        let is_long_silent = site.now >= self.heard.0 + KEEP_ALIVE;
        if is_long_silent || site.now < self.awaited_until {
            self.remind();
        }
        self.send_control(site);
        if is_long_silent && self.is_awaited(site) {
            self.heard.0 = site.now;
            if !self.keep_alive_by_reading(site) && self.lines[0].has_token(CONTROL_TOKENS) {
                self.lines[0].post(site, Verb::Write(NOWHERE), &[], true);
            }
        }
    }
}

impl<D: Device> RdmaLink<D> {
    /// See `Link::needs_maintenance`.
    pub(super) fn has_timers(&self) -> bool {
        let site = &self.site;
        let sets = [&site.calls, &site.widening, &site.timed, &site.congested, &site.refused];
        let shared_queues = || site.stations.iter().flat_map(|station| &station.shared).flatten();
        sets.iter().any(|set| !set.is_empty())
            || site.arrears() != 0
            || shared_queues().any(|queue| !queue.waiters.is_empty())
            || !self.connections.iter().flatten().all(|connection| connection.is_at_rest())
            || self.exchanges.iter().flatten().any(|exchange| exchange.is_over())
    }

    /// What a poll does for peers that are reached by datagrams.
    #[inline(never)]
    pub(super) fn poll_exchanges(&mut self) {
        for _ in 0..DATAGRAMS_PER_POLL {
            let Some((port, bytes)) = self.site.device.next_datagram() else { break };
            self.take_datagram(port, &bytes);
        }
        for _ in 0..self.site.congested.len() {
            let Some(peer) = self.site.congested.pop_first() else { break };
            self.with_exchange(peer).into_iter().for_each(|(exchange, site)| exchange.pump(site));
            if self.site.congested.contains(&peer) {
                break;
            }
        }
        if self.site.heap_bytes < self.site.config.budget / 16
            && let Some((exchange, site)) = self.site.refused.pop_first().and_then(|peer| self.with_exchange(peer))
        {
            exchange.note_room(site);
        }
        // A lost datagram must not have to wait for the service thread's tick.
        self.timed_polls = self.timed_polls.wrapping_add(u32::from(!self.site.timed.is_empty()));
        if self.timed_polls >= POLLS_PER_LOOK_AT_THE_CLOCK {
            self.timed_polls = 0;
            self.site.notices.push_back(Notice::Overdue);
        }
    }

    /// What a poll does when more than arrivals wants attention.
    #[cold]
    pub(super) fn catch_up(&mut self) {
        let site = &mut self.site;
        for peer in site.stalled.take() {
            if let Some(connection) = self.connections[peer].as_mut().filter(|connection| connection.is_open()) {
                connection.post_transfers(site);
                connection.send_waiting(site).unwrap_or_else(|error| site.fail(peer, error));
            }
        }
        if std::mem::take(&mut site.is_short_of_buffers) {
            self.connections.iter_mut().flatten().for_each(|connection| connection.ask_for_ack(site));
        }
        for (adapter, line) in self.site.crowded.take() {
            self.share_out(adapter, line);
        }
        for fault in std::mem::take(&mut self.site.faults) {
            self.take_fault(fault);
        }
    }

    /// Quiet exchanges only need their keep-alive, so thousands of them share out the ticks.
    pub(super) fn sweep_exchanges(&mut self, is_tick: bool) {
        let (all, ticks) = (self.exchanges.len(), (self.site.config.grace_time / 32).div_duration_f32(super::TICK));
        let share = if self.left_at.is_some() { all } else { all / (ticks as usize).max(1) };
        for _ in 0..share.max(EXCHANGES_PER_TICK).min(all) {
            self.site.last_swept = (self.site.last_swept + 1) % all;
            self.tend_exchange(self.site.last_swept, is_tick);
        }
    }

    /// `is_tick` is set a few times a second at most.
    pub(super) fn tend(&mut self, peer: PeerIndex, is_tick: bool) {
        let (Some(connection), now) = (&mut self.connections[peer], self.site.now) else { return };
        let since = connection.since;
        match connection.stage {
            Stage::Open if self.left_at.is_some() && !connection.control.has_said_goodbye && !is_tick => {
                connection.say_goodbye(&mut self.site)
            }
            Stage::Open if is_tick => {
                connection.tick(&mut self.site);
                connection.watch_rails(&mut self.site, &self.paths);
            }
            // Its last replies are taken first.
            Stage::Parted
                if (connection.has_said_all() || now >= since + COURTESY) && !self.site.holds(peer, Lane::OneSided) =>
            {
                self.halt(peer, Some(Notice::Closed(peer)));
            }
            Stage::Halted if now >= since + FLUSH_TIME && !LANES.iter().any(|&lane| self.site.holds(peer, lane)) => {
                self.bury(peer)
            }
            _ => {}
        }
    }

    pub(super) fn discard_connection(&mut self, peer: PeerIndex) -> Session {
        self.destroy_qps(peer);
        self.site.counters.connections -= 1;
        self.connections[peer].take().expect("there is one").destroy(&mut self.site)
    }

    fn bury(&mut self, peer: PeerIndex) {
        self.discard_connection(peer);
        self.site.notices.push_back(Notice::Forgotten(peer));
    }

    /// See `Link::leave`.
    pub(super) fn keep_leaving(&mut self) -> bool {
        let is_late = self.site.now >= *self.left_at.get_or_insert(self.site.now) + COURTESY;
        let is_done = |connection: &Connection| match connection.stage {
            Stage::Halted => true,
            Stage::Parted => is_late,
            _ => is_late && connection.owes_nothing(),
        };
        self.connections.iter().flatten().all(|connection| is_done(connection)) && self.exchanges_have_left(is_late)
    }
}
