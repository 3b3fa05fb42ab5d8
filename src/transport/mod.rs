//! Endpoints, descriptors, one-sided operations and progress, above any link.
//!
//! `Transport` is the state and the policy. It makes no system call and runs no callback: it hands out events.

mod backlog;
mod counters;
mod endpoint;
mod events;
mod fence;
mod lifecycle;
mod one_sided;
mod peers;
mod regions;
mod send;
#[cfg(test)]
pub mod tests;

pub use backlog::Outgoing;
pub use counters::{COUNTER_NAMES, Counters};
pub use endpoint::Endpoint;
pub use events::{Batch, Completion, ErrorHandler, News, Outcome, ReceiveCallback};
pub use fence::Fence;
pub use one_sided::{Action, Atomic, AtomicOp, Request};
pub use send::Sent;

use crate::base::clock::Clock;
use crate::base::pool::Pool;
use crate::link::{Lane, Link, PeerIndex, Ticket};
use events::Events;
use peers::Peers;
use regions::Regions;
use std::time::Duration;

/// About how many idle polls it takes a polling target to answer.
const POLLS_FOR_AN_ANSWER: u8 = 14;
/// No answer can come during the first polls. They start and check the wait for a nudge, for a host that polls rarely.
const EARLY_LOOKS: u8 = 2;

/// One of those who opened the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User(pub u32);

impl User {
    /// The layer above, for work of its own whose failure is no news.
    pub const ENGINE: Self = Self(0);
    /// Those who open the engine are numbered from 1 to this.
    pub const LAST: u32 = (1 << 31) - 1;

    /// The work of such a user ends as `News::Ended` with this number, and needs no callback.
    pub fn for_news(number: usize) -> Self {
        Self(Self::LAST + 1 + number as u32)
    }
}

pub struct Transport<L, C> {
    pub link: L,
    clock: C,
    pub peers: Peers,
    /// The peers that have work queued. An idle poll visits no others.
    busy: Vec<PeerIndex>,
    /// So many more polls pass them by, as they only await one answer, which a short poll sees sooner.
    polls_at_ease: u8,
    pub events: Events,
    pub pool: Pool,
    regions: Regions,
    pub counters: Counters,
    next_ticket: Ticket,
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// `seed` makes this transport's registration handles differ from any other's.
    pub fn new(link: L, clock: C, seed: u64) -> Self {
        Self {
            link,
            clock,
            peers: Peers::default(),
            busy: Vec::new(),
            polls_at_ease: 0,
            events: Events::default(),
            pool: Pool::default(),
            regions: Regions::new(seed),
            counters: Counters::default(),
            next_ticket: 0,
        }
    }

    pub fn has_unfinished_work(&self) -> bool {
        !self.busy.is_empty()
    }

    /// See `Lifecycle::await_peer`.
    pub fn await_peers(&mut self) {
        self.busy.iter().for_each(|&peer| self.link.await_peer(peer));
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// Whether a poll has anything to do besides delivering messages.
    #[inline(always)]
    pub fn has_chores(&mut self) -> bool {
        self.link.poll() | self.has_queued_work() || self.link.has_fragment(Lane::OneSided)
    }

    #[inline(always)]
    pub fn has_queued_work(&mut self) -> bool {
        let needs_a_look = !self.busy.is_empty() && {
            let before = self.polls_at_ease;
            self.polls_at_ease = before.saturating_sub(1);
            !(1..=POLLS_FOR_AN_ANSWER).contains(&before)
        };
        needs_a_look | self.events.are_waiting()
    }

    /// Does all that needs no callback: serves one-sided traffic and moves queued work. Returns how much that was.
    #[inline(always)]
    pub fn advance(&mut self) -> usize {
        let has_notices = self.link.poll();
        let mut moved = self.receive_one_sided();
        if has_notices {
            moved += self.take_notices();
        }
        if !self.busy.is_empty() {
            moved += self.pump_busy_peers();
        }
        moved
    }

    #[inline(never)]
    fn pump_busy_peers(&mut self) -> usize {
        let mut moved = 0;
        for at in (0..self.busy.len()).rev() {
            let peer = self.busy[at];
            if self.peers[peer].work().has_unsent() {
                moved += self.pump(peer);
            }
            let work = self.peers[peer].work();
            if work.is_idle() {
                work.shrink();
                self.peers[peer].listed = false;
                self.busy.swap_remove(at);
                self.retire_if_unused(peer);
            } else if work.origin.is_overdue(&self.clock) {
                self.counters.nudges += 1;
                self.link.nudge(peer);
            }
        }
        // Peers can be waiting for the same buffers, so each is first in turn.
        if self.busy.len() > 1 {
            self.busy.rotate_right(1);
        }
        moved
    }

    /// Sends what the peer has room for. Replies go first, since the peer is waiting for them.
    #[inline]
    fn pump(&mut self, peer: PeerIndex) -> usize {
        let outcome = (|| Ok(self.send_replies(peer)? + self.issue_operations(peer)? + self.drain_backlog(peer)?))();
        outcome.unwrap_or_else(|error| {
            self.fail_peer(peer, &error);
            1
        })
    }

    /// Lists a peer that has just been given work, and starts on it.
    #[inline]
    fn start_work(&mut self, peer: PeerIndex) {
        self.pump(peer);
        if !self.peers[peer].work().is_idle() {
            self.list_as_busy(peer);
        }
    }

    #[inline(always)]
    fn list_as_busy(&mut self, peer: PeerIndex) {
        self.polls_at_ease = 0;
        if !std::mem::replace(&mut self.peers[peer].listed, true) {
            self.busy.push(peer);
            self.link.request_maintenance();
        }
    }

    fn take_ticket(&mut self) -> Ticket {
        self.next_ticket += 1;
        self.next_ticket
    }
}
