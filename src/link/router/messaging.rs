//! Sending and receiving through whichever link carries a peer.

use super::{Routable, Router};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::address::Address;
use crate::link::{Destination, Fragment, Lane, Link, Messaging, PeerIndex, Run};

impl<A: Routable, B: Routable> Messaging for Router<A, B> {
    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        match self.second_to(to.peer, to.address) {
            Some(second) => apart(|| second.send(to, tag, len, fill)),
            None => self.first.send(to, tag, len, fill),
        }
    }

    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        if A::IS_ROUTER {
            return !self.bypasses_first(peer) && self.first.send_quickly(peer, lane, tag, parts);
        }
        self.first.send_quickly(peer, lane, tag, parts)
            || (lane == Lane::Messages && self.awake().is_some_and(|second| send_apart(second, peer, tag, parts)))
    }

    #[inline(always)]
    fn send_quickly_between_hosts(&mut self, peer: PeerIndex, tag: u16, parts: [Span; 2]) -> bool {
        if A::IS_ROUTER {
            return !self.bypasses_first(peer) && self.first.send_quickly_between_hosts(peer, tag, parts);
        }
        !self.is_resting
            && self.active().is_some_and(
                #[inline(always)]
                |second| second.send_quickly(peer, Lane::Messages, tag, parts),
            )
    }

    fn send_together(
        &mut self,
        peer: PeerIndex,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        let count = if self.bypasses_first(peer) { 0 } else { self.first.send_together(peer, messages.clone())? };
        match (count, self.active()) {
            (0, Some(second)) => second.send_together(peer, messages),
            (count, _) => Ok(count),
        }
    }

    #[inline(always)]
    fn streams_to(&self, peer: PeerIndex) -> bool {
        self.is_on_second.get(peer) == Some(&true) && self.second().is_some_and(|second| second.streams_to(peer))
    }

    fn expect_stream(&mut self, peer: PeerIndex, address: &Address) {
        self.second_to(peer, address).into_iter().for_each(|second| second.expect_stream(peer, address));
    }

    fn send_stream(&mut self, peer: PeerIndex, tag: u16, data: Span) -> usize {
        self.awake().map_or(0, |second| second.send_stream(peer, tag, data))
    }

    fn receive_stream(&mut self, peer: PeerIndex, room: Span) -> usize {
        self.active().map_or(0, |second| second.receive_stream(peer, room))
    }

    #[inline(always)]
    fn one_sided_room(&mut self, peer: PeerIndex, wanted: usize) -> usize {
        let room = self.first.one_sided_room(peer, wanted);
        self.active().map_or(room, |second| second.one_sided_room(peer, room))
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        self.first.poll() | self.awake().is_some_and(|second| apart(|| second.poll()))
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.first.has_fragment(lane) || self.active().is_some_and(|second| second.has_fragment(lane))
    }

    #[inline(always)]
    fn use_idle_moment(&mut self) {
        self.first.use_idle_moment();
    }

    /// The two links take turns while both have something.
    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        if let Some(second) = &mut self.active {
            let from_second = &mut self.from_second[lane as usize];
            *from_second = second.has_fragment(lane) && !(*from_second && self.first.has_fragment(lane));
            if *from_second {
                return second.receive(lane);
            }
        }
        self.first.receive(lane)
    }

    #[inline(always)]
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        match self.holder(lane) {
            Some(second) => second.receive_alike(lane, tag, run),
            None => self.first.receive_alike(lane, tag, run),
        }
    }

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        let holder = self.active.as_ref().filter(|_| self.from_second[lane as usize]);
        holder.map_or_else(|| self.first.is_drained(lane), |second| second.is_drained(lane))
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        match self.holder(lane) {
            Some(second) => apart(move || second.release(lane)),
            None => self.first.release(lane),
        }
    }

    #[inline(always)]
    fn expect_to_send(&mut self, peer: PeerIndex, lane: Lane, len: usize) {
        if !self.from_second[lane as usize] {
            self.first.expect_to_send(peer, lane, len);
        }
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.first.holds_message_from(peer) || self.second().is_some_and(|second| second.holds_message_from(peer))
    }
}

/// Keeps the second link's code, and the registers that it needs, out of the path of the first.
#[inline(never)]
fn apart<T>(action: impl FnOnce() -> T) -> T {
    action()
}

/// As `apart`, without the instructions that a closure costs.
#[inline(never)]
fn send_apart(link: &mut impl Link, peer: PeerIndex, tag: u16, parts: [Span; 2]) -> bool {
    link.send_quickly(peer, Lane::Messages, tag, parts)
}
