//! The slow side of a connection's life: waiting work, noticing a dead peer, and ending.

use super::RdmaLink;
use super::connection::{Connection, Stage};
use super::line::CONTROL_TOKENS;
use super::transfer::NOWHERE;
use crate::base::error::{Error, Status};
use crate::device::{Device, Verb};
use crate::link::{LANES, Lane, Notice, PeerIndex};
use std::time::Duration;

/// A silent peer gets an empty write this often. Its adapter answers that while the process lives, however busy.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// How long halted queue pairs get to flush.
const FLUSH_TIME: Duration = Duration::from_millis(400);
/// How long to wait for a goodbye or a farewell to get through, when no data depends on it.
const COURTESY: Duration = Duration::from_secs(2);

impl Connection {
    fn has_said_all(&self) -> bool {
        !self.control.is_needed && self.lines[0].posted == self.lines[0].completed
    }

    fn tick(&mut self, site: &mut super::Site<impl Device>) {
        // A send that is still waiting says so again.
        (self.control.awaited, self.control.recalled) = (0, 0);
        if self.arrivals() != self.heard.1 {
            self.heard = (site.now, self.arrivals());
            return;
        }
        // All is quiet, so no ride is coming for the acknowledgement.
        self.control.is_needed |= self.ack_sent != self.received;
        self.send_control(site);
        if site.now >= self.heard.0 + KEEP_ALIVE && self.lines[0].has_token(CONTROL_TOKENS) {
            self.heard.0 = site.now;
            self.lines[0].post(site, Verb::Write(NOWHERE), &[], true);
        }
    }
}

impl<D: Device> RdmaLink<D> {
    /// What a poll does when more than arrivals wants attention.
    #[cold]
    pub(super) fn catch_up(&mut self) {
        let site = &mut self.site;
        for peer in site.stalled.take() {
            if let Some(connection) = self.connections[peer].as_mut().filter(|connection| connection.is_open()) {
                connection.post_transfers(site);
                connection.send_staged(site).unwrap_or_else(|error| site.fail(peer, error));
            }
        }
        if std::mem::take(&mut site.is_short_of_buffers) {
            self.connections.iter_mut().flatten().for_each(|connection| connection.ask_for_ack(site));
        }
        for (adapter, line) in self.site.crowded.take() {
            self.share_out(adapter, line);
        }
        for (peer, error) in std::mem::take(&mut self.site.faults) {
            self.take_fault(peer, error);
        }
    }

    fn take_fault(&mut self, peer: PeerIndex, error: Error) {
        let Some(route) = self.route_to(peer) else { return };
        let has_finalized = self.connection(peer).is_some_and(|each| matches!(each.stage, Stage::Parted(_)));
        let error = error.status().because(format!("{error} ({})", route.describe(self.site.device.ports())));
        let is_expected = has_finalized || (self.left_at.is_some() && error.status() == Status::PeerLost);
        self.halt(peer, Some(if is_expected { Notice::Closed(peer) } else { Notice::Failed(peer, error) }));
    }

    /// Stops all traffic with a peer, and gives the notice unless that has happened before.
    pub(super) fn halt(&mut self, peer: PeerIndex, notice: Option<Notice>) {
        let (site, was_calling) = (&mut self.site, self.calls.remove(&peer).is_some());
        let Some(connection) = self.connections.get_mut(peer).and_then(Option::as_mut) else {
            return site.notices.extend(notice.into_iter().chain([Notice::Forgotten(peer)]).filter(|_| was_calling));
        };
        if let Stage::Halted(_) = connection.stage {
            return;
        }
        connection.lines.iter().for_each(|line| site.device.halt(line.qp.qp));
        (connection.stage, connection.control.credits) = (Stage::Halted(site.now), 0);
        connection.poll_ring(site);
        (connection.credits, connection.staged, connection.may_write) = (Default::default(), None, false);
        site.rings.retain(|&owner| owner != peer);
        for arrival in std::mem::take(&mut connection.early).into_values() {
            connection.release(site, arrival);
        }
        connection.acked = connection.sent;
        connection.free_acknowledged(site);
        connection.drop_transfers(site);
        site.notices.extend(notice);
    }

    /// `is_tick` is set a few times a second at most.
    pub(super) fn tend(&mut self, peer: PeerIndex, is_tick: bool) {
        let (Some(connection), now) = (&mut self.connections[peer], self.site.now) else { return };
        match connection.stage {
            Stage::Open if self.left_at.is_some() && !connection.control.has_said_goodbye => {
                connection.say_goodbye(&mut self.site)
            }
            Stage::Open if is_tick => connection.tick(&mut self.site),
            // Its last replies are taken first.
            Stage::Parted(since)
                if (connection.has_said_all() || now >= since + COURTESY) && !self.site.holds(peer, Lane::OneSided) =>
            {
                self.halt(peer, Some(Notice::Closed(peer)));
            }
            Stage::Halted(since)
                if now >= since + FLUSH_TIME && !LANES.iter().any(|&lane| self.site.holds(peer, lane)) =>
            {
                self.bury(peer)
            }
            _ => {}
        }
    }

    fn bury(&mut self, peer: PeerIndex) {
        self.connections[peer]
            .iter()
            .flat_map(|connection| &connection.lines)
            .for_each(|line| self.site.device.destroy_qp(line.qp.qp));
        // Completions can outlive their queue pair, and must not outlive the peer's index.
        self.poll_device();
        self.site.faults.retain(|(whose, _)| *whose != peer);
        self.connections[peer].take().into_iter().for_each(|connection| connection.destroy(&mut self.site));
        self.site.counters.connections -= 1;
        self.site.notices.push_back(Notice::Forgotten(peer));
    }

    /// See `Link::leave`.
    pub(super) fn keep_leaving(&mut self) -> bool {
        let is_late = self.site.now >= *self.left_at.get_or_insert(self.site.now) + COURTESY;
        let is_done = |connection: &Connection| match connection.stage {
            Stage::Halted(_) => true,
            Stage::Parted(_) => is_late,
            _ => is_late && connection.acked == connection.sent && connection.staged.is_none(),
        };
        (is_late || self.calls.is_empty()) && self.connections.iter().flatten().all(|connection| is_done(connection))
    }
}
