//! What a link must offer to stand behind a router or an engine.

use crate::link::{Fragment, Lane, Link, Polled};

/// What the router and the engine need of a link, beyond what the transport does.
pub trait Routable: Link {
    /// It is `Infallible` for a link whose messages never skip their lane.
    type Receipt;

    /// A router may itself have peers on other hosts, which the first of two plain links never has.
    const IS_ROUTER: bool = false;

    /// Polls, and returns whether notices or one-sided fragments wait.
    #[inline(always)]
    fn poll_for_chores(&mut self) -> bool {
        self.poll() || self.has_fragment(Lane::OneSided)
    }

    /// The poll of a host that has no message in hand.
    #[inline(always)]
    fn poll_for_single(&mut self) -> Polled<Self::Receipt> {
        if self.poll_for_chores() { Polled::Chores } else { Polled::NoChores }
    }

    /// Does an idle poll, and returns `true`, if the link can tell quickly that it has nothing to do.
    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        false
    }

    /// As `poll_for_single`, but gives `Chores` unless all links on this host are idle.
    #[inline(always)]
    fn poll_between_hosts(&mut self) -> Polled<Self::Receipt> {
        Polled::Chores
    }

    /// Returns whether another link has a message waiting.
    #[inline(always)]
    fn release_single(&mut self, _receipt: Self::Receipt) -> bool {
        false
    }

    /// As `receive`, but gives only a message that is next on its link and has such a tag.
    fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment>;

    /// Whether any traffic has gone to another host, or come from one.
    fn has_been_used_between_hosts(&self) -> bool {
        false
    }

    /// Says whether the service thread has stopped its ticks. If it has, the next use of a network asks for one.
    fn set_resting(&mut self, _is_resting: bool) {}

    /// Says how many engines on this host are known, this one included. They all share the host's adapters.
    fn set_neighbours(&mut self, _count: usize) {}

    /// Makes sure that no adapter touches the host's memory any more.
    fn halt(&mut self) {}
}
