//! What lies behind the gate, and what the engine needs of the machine around it.

use super::notifiers::Notifiers;
use crate::base::clock::Clock;
use crate::link::router::Routable;
use crate::link::{Lifecycle, Waiter};
use crate::tagged::Tagged;
use crate::transport::Transport;
use crate::window::Windows;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

/// An engine runs on the operating system, or under the simulator.
pub trait Platform: 'static {
    type Links: Routable;
    type Clock: Clock;

    /// While the host is away, the service thread polls this long for a peer's next request, which saves a wake-up.
    const LINGER: Duration;

    /// Whether a thread of the host's is asleep in a blocking call, or about to be.
    fn has_sleepers(&self) -> bool;

    fn wake_sleepers(&self);

    /// Makes sure that the service thread gets a tick.
    fn request_tick(&self);
}

/// A rank that a collective has been waiting for in shared memory, where the engine cannot see it.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct AwaitedRank {
    pub communicator: u32,
    pub rank: u32,
}

pub struct State<P: Platform> {
    pub transport: Transport<P::Links, P::Clock>,
    pub tagged: Tagged,
    pub windows: Windows,
    pub(super) notifiers: Notifiers,
    /// Goes up by one as a callback starts, and again as it returns.
    pub(super) callback_edges: u64,
    /// How often the host has called progress. The service thread stays away while this moves.
    pub(super) polls: u64,
    /// How much has been done, by any thread.
    pub activity: u64,
    pub(super) awaited_ranks: Vec<AwaitedRank>,
}

impl<P: Platform> State<P> {
    pub(super) fn new(transport: Transport<P::Links, P::Clock>, tagged: Tagged) -> Self {
        let (windows, notifiers, awaited_ranks) = Default::default();
        Self { transport, tagged, windows, notifiers, callback_edges: 0, polls: 0, activity: 0, awaited_ranks }
    }

    /// Whether a callback is running. Progress from inside it, or from another thread, runs no others.
    #[inline(always)]
    pub(super) fn is_delivering(&self) -> bool {
        self.callback_edges & 1 == 1
    }

    #[inline(always)]
    pub(super) fn has_chores(&mut self) -> bool {
        self.tagged.has_chores() | self.windows.has_chores() | self.transport.has_chores()
    }

    /// Whether there are chores that show without a poll of the links.
    #[inline(always)]
    pub(super) fn has_queued_work(&mut self) -> bool {
        self.tagged.has_chores() | self.windows.has_chores() | self.transport.has_queued_work()
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) -> usize {
        self.advance_one_sided() + self.tagged.advance(&mut self.transport)
    }

    /// As `advance`, without tagged messages.
    #[inline(always)]
    pub(super) fn advance_one_sided(&mut self) -> usize {
        self.windows.advance(&mut self.transport)
    }

    /// One step of closing. Returns whether all that was sent has arrived, and peers know of the end.
    pub fn keep_leaving(&mut self) -> bool {
        self.maintain();
        // A link forgets a peer only once its last one-sided fragment has been taken.
        self.advance_one_sided();
        self.link.leave()
    }

    /// Copies into the transport's counters the levels that only the tagged engine knows.
    pub(super) fn with_levels_updated(&mut self) -> &Transport<P::Links, P::Clock> {
        self.transport.counters.staging_buffers = self.tagged.staging_buffers() as u64;
        &self.transport
    }

    pub(super) fn ask_for_room(&mut self, waiter: Waiter) {
        self.transport.ask_for_room(waiter);
        self.windows.ask_for_room(&mut self.transport.link, waiter);
        self.tagged.ask_for_room(&mut self.transport.link, waiter);
    }

    pub(super) fn has_unfinished_work(&self) -> bool {
        self.transport.has_unfinished_work() || self.tagged.has_unfinished_sends() || self.windows.has_unfinished_work()
    }

    /// Whether there is nothing for the host to do, and whatever comes next will wake it.
    pub(super) fn may_sleep(&mut self) -> bool {
        (self.is_delivering() || !self.events.are_waiting() && self.tagged.notifications.is_empty())
            && !self.tagged.is_copying()
            && self.link.prepare_to_sleep()
    }
}

impl<P: Platform> Deref for State<P> {
    type Target = Transport<P::Links, P::Clock>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.transport
    }
}

impl<P: Platform> DerefMut for State<P> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.transport
    }
}
