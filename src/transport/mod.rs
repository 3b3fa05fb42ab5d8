//! Endpoints, descriptors, one-sided operations and progress, above any link.
//!
//! `Transport` is the state and the policy. It makes no system call and runs no callback: it hands out events.

mod backlog;
mod counters;
mod endpoint;
mod events;
mod fence;
mod lifecycle;
mod named;
mod nudge;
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
pub use named::{Name, Named};
pub use nudge::Nudge;
pub use one_sided::{Action, Atomic, AtomicOp, FIRST_WINDOW_TAG, Request};
pub use send::Sent;

use crate::base::clock::Clock;
use crate::base::pool::Pool;
use crate::link::{Fragment, Lane, Link, PeerIndex, Ticket};
use events::Events;
use peers::Peers;
use regions::Regions;
use std::time::Duration;

/// A target that is polling answers within about this many of our idle polls.
const POLLS_FOR_AN_ANSWER: u8 = 14;
/// The first polls after a request still visit its peer. No answer can have come yet, and they start and check the
/// timer for a nudge, which matters if the host polls rarely.
const EARLY_LOOKS: u8 = 2;

/// The stand-in users from this number on are those of windows.
const FIRST_TRANSFER: usize = 1 << 30;

/// One of the engine's users, such as the BTL, the MTL or a C program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User(pub u32);

impl User {
    /// The engine itself, for work whose failure need not be reported to any user.
    pub const ENGINE: Self = Self(0);
    /// Those who open the engine are numbered from 1 to this.
    pub const LAST: u32 = (1 << 31) - 1;

    /// A stand-in user for the tagged layer. Its work ends as `News::Ended` with this number, and not in a callback.
    pub fn for_news(number: usize) -> Self {
        Self(Self::LAST + 1 + number as u32)
    }

    /// As `for_news`, for the layer of windows, whose work ends in `Events::ended_transfers`.
    pub fn for_transfer(number: usize) -> Self {
        Self::for_news(FIRST_TRANSFER + number)
    }
}

pub struct Transport<L, C> {
    pub link: L,
    clock: C,
    pub peers: Peers,
    /// The peers that have work queued. An idle poll visits no others.
    busy: Vec<PeerIndex>,
    /// For this many more polls the busy peers are not visited. They only await one answer, which shorter polls see
    /// sooner.
    polls_to_skip: u8,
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
            polls_to_skip: 0,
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
    pub fn is_at_rest(&self) -> bool {
        self.busy.is_empty() & !self.events.are_waiting()
    }

    #[inline(always)]
    pub fn has_queued_work(&mut self) -> bool {
        let needs_a_look = !self.busy.is_empty() && {
            let before = self.polls_to_skip;
            self.polls_to_skip = before.saturating_sub(1);
            !(1..=POLLS_FOR_AN_ANSWER).contains(&before)
        };
        needs_a_look | self.events.are_waiting()
    }

    /// Does all that needs no callback: serves one-sided traffic and moves queued work. Returns how much that was.
    /// `for_windows` gets the fragments of that layer, and says whether it has understood each.
    #[inline(always)]
    pub fn advance_with(&mut self, for_windows: impl FnMut(&mut Self, Fragment) -> bool) -> usize {
        let has_notices = self.link.poll();
        let mut moved = self.receive_one_sided(for_windows);
        if has_notices {
            moved += self.take_notices();
        }
        if !self.busy.is_empty() {
            moved += self.pump_busy_peers();
        }
        moved
    }

    #[cfg(test)]
    pub fn advance(&mut self) -> usize {
        self.advance_with(|_, _| false)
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
        // Peers can be waiting for the same buffers, so they take turns at being first.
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

    /// Starts on a peer's new work, and lists the peer as busy if some is left.
    #[inline]
    fn start_work(&mut self, peer: PeerIndex) {
        self.pump(peer);
        if !self.peers[peer].work().is_idle() {
            self.list_as_busy(peer);
        }
    }

    #[inline(always)]
    fn list_as_busy(&mut self, peer: PeerIndex) {
        self.polls_to_skip = 0;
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
