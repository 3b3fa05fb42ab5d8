//! The link's slow work: sends that had to wait, shares of shared queues, timers, and closing.

use super::config::COURTESY;
use super::nic::receive_pool::SharedQueue;
use super::peers::RdmaLink;
use super::rc::connection::{Connection, Stage};
use super::rc::stages::FLUSH_TIME;
use super::session::Session;
use crate::device::Device;
use crate::link::{LANES, Lane, Notice, PeerIndex};
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(200);
const DATAGRAMS_PER_POLL: usize = 64;
const POLLS_PER_LOOK_AT_THE_CLOCK: u32 = 4096;
const UD_PEERS_PER_TICK: usize = 256;

impl<D: Device> RdmaLink<D> {
    /// See `Lifecycle::needs_maintenance`.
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

    /// Does a poll's work for the peers that are reached by datagrams.
    #[inline(never)]
    pub(super) fn poll_ud(&mut self) {
        let mut bytes = Vec::new();
        for _ in 0..DATAGRAMS_PER_POLL {
            let Some(port) = self.domain.device.next_datagram(&mut bytes) else { break };
            self.take_datagram(port, &bytes);
        }
        for _ in 0..self.domain.congested.len() {
            let Some(peer) = self.domain.congested.pop_first() else { break };
            self.with_ud(peer).into_iter().for_each(|(endpoint, domain)| endpoint.pump(domain));
            if self.domain.congested.contains(&peer) {
                break;
            }
        }
        if self.domain.inbox.heap_bytes() < self.domain.config.budget / 16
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

    /// Does the work that a poll has put off: stalled sends, crowded shared queues, and faults.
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
        let (all, ticks) = (self.ud_endpoints.len(), (self.domain.config.grace_time / 32).div_duration_f32(TICK));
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
                    && !self.domain.inbox.holds(peer, Lane::OneSided) =>
            {
                self.halt(peer, Some(Notice::Closed(peer)));
            }
            Stage::Halted
                if now >= since + FLUSH_TIME && !LANES.iter().any(|&lane| self.domain.inbox.holds(peer, lane)) =>
            {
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

    /// See `Lifecycle::leave`.
    pub(super) fn keep_leaving(&mut self) -> bool {
        let is_late = self.domain.now >= *self.left_at.get_or_insert(self.domain.now) + COURTESY;
        let is_done = |connection: &Connection| match connection.stage {
            Stage::Halted => true,
            Stage::Closed => is_late,
            _ => is_late && connection.owes_nothing(),
        };
        self.connections.iter().flatten().all(|connection| is_done(connection))
            && self.ud_endpoints.iter().flatten().all(|endpoint| endpoint.has_left(is_late))
    }

    /// Gives each waiter of a shared queue one buffer, and calls in idle credits if there are too few.
    fn share_out(&mut self, adapter: usize, qp: usize) {
        let domain = &mut self.domain;
        let queue = domain.shared_queue(adapter, qp);
        if queue.spare < queue.waiters.len() {
            let holders =
                self.connections.iter_mut().flatten().filter(|each| each.adapter == adapter && each.is_open());
            // Only some have a bulk queue pair.
            for holder in holders.filter(|each| qp < each.qps.len()) {
                let due = std::mem::take(&mut holder.qps[qp].rq.due);
                if due > 0 {
                    holder.narrow(domain, qp, due);
                }
                if holder.qps[qp].rq.granted > 0 {
                    holder.control.recall(qp);
                }
                holder.send_control(domain);
            }
        }
        while let queue @ SharedQueue { spare: 1.., .. } = domain.shared_queue(adapter, qp)
            && let Some(peer) = queue.waiters.pop_front()
        {
            if let Some(waiter) = self.connections[peer].as_mut().filter(|waiter| waiter.is_open()) {
                queue.spare -= 1;
                waiter.receive_share(domain, qp, 1);
                waiter.send_control(domain);
            }
        }
    }
}
