//! Two links that act as one. A peer goes to the first if that reaches it, and otherwise to the second.
//!
//! A router is a link itself, so `Router<Router<A, B>, C>` has three, and the compiler still inlines every call.

mod lifecycle;
mod messaging;
mod remote_memory;
mod routable;
#[cfg(test)]
mod tests;

pub use routable::Routable;

use super::address::{Address, Place};
use super::{Fragment, Lane, Lifecycle, PeerIndex, Polled};
use crate::base::error::{Error, Result};
use std::collections::HashSet;

pub enum Either<A, B> {
    First(A),
    Second(B),
}

pub struct Router<A, B> {
    first: A,
    /// The second link moves from `dormant` to `active` when it is first used. Until then a poll passes it by.
    dormant: Option<Box<B>>,
    active: Option<Box<B>>,
    /// Why there is no second link, unless it has been dropped.
    absence: Option<Error>,
    /// Why the first link did not reach the last peer that the second one did.
    fallback: Option<Error>,
    /// For each peer on another host, whether the second link carries its traffic.
    is_on_second: Vec<bool>,
    /// For each lane, whether the last fragment received came from the second link.
    from_second: [bool; 2],
    /// Whether the last verdict or notice was the second link's. `condense` and `answer` go to the same link.
    second_spoke_last: bool,
    is_resting: bool,
    /// The ids of the engines on this host that have been added, and our own.
    neighbours: HashSet<u64>,
    place: Place,
}

impl<A: Routable, B: Routable> Router<A, B> {
    /// The second link is asked only for peers on other hosts.
    pub fn new(first: A, second: Result<B>, own: &Address) -> Self {
        Self {
            first,
            absence: second.as_ref().err().cloned(),
            fallback: None,
            dormant: second.ok().map(Box::new),
            active: None,
            is_on_second: Vec::new(),
            from_second: [false; 2],
            second_spoke_last: false,
            is_resting: true,
            neighbours: HashSet::from([own.id]),
            place: own.place,
        }
    }

    pub fn first(&mut self) -> &mut A {
        &mut self.first
    }

    /// Whether another engine on this host has ever been added.
    pub fn has_neighbours(&self) -> bool {
        self.neighbours.len() > 1
    }

    pub fn first_ref(&self) -> &A {
        &self.first
    }

    /// Goes on as if there had never been a second link, unless that is in use.
    pub fn drop_second(&mut self) {
        (self.dormant, self.absence) = (None, None);
    }

    pub fn fallback(&self) -> Option<&Error> {
        self.fallback.as_ref()
    }

    pub fn second(&self) -> Option<&B> {
        self.active.as_deref().or(self.dormant.as_deref())
    }

    pub fn second_mut(&mut self) -> Option<&mut B> {
        self.active.as_deref_mut().or(self.dormant.as_deref_mut())
    }

    pub fn absence(&self) -> Option<&Error> {
        self.absence.as_ref()
    }

    #[inline(always)]
    fn active(&mut self) -> Option<&mut B> {
        self.active.as_deref_mut()
    }

    /// As `active`, for a call that may start a timer or leave something to be acknowledged.
    #[inline(always)]
    fn awake(&mut self) -> Option<&mut B> {
        if self.active.is_some() && self.is_resting {
            self.end_rest();
        }
        self.active()
    }

    #[cold]
    fn end_rest(&mut self) {
        self.is_resting = false;
        self.request_maintenance();
    }

    #[inline(always)]
    fn activate(&mut self) -> Option<&mut B> {
        if self.active.is_none() {
            self.active = self.dormant.take();
        }
        self.awake()
    }

    fn links(&self) -> impl Iterator<Item = &dyn Lifecycle> {
        [&self.first as &dyn Lifecycle].into_iter().chain(self.second().map(|second| second as _))
    }

    fn links_mut(&mut self) -> impl Iterator<Item = &mut dyn Lifecycle> {
        let second = self.active.as_deref_mut().or(self.dormant.as_deref_mut());
        [&mut self.first as &mut dyn Lifecycle].into_iter().chain(second.map(|second| second as _))
    }

    /// The links that may have peers.
    fn active_links(&mut self) -> impl Iterator<Item = &mut dyn Lifecycle> {
        [&mut self.first as &mut dyn Lifecycle].into_iter().chain(self.active.as_deref_mut().map(|second| second as _))
    }

    /// Gives the peer to the link that spoke last, and returns whether that is the second. A peer that the other link
    /// knows stays with it, which keeps its messages in order if the two ends have come to different verdicts.
    fn assign(&mut self, peer: PeerIndex) -> bool {
        if self.second_spoke_last && peer >= self.is_on_second.len() {
            self.is_on_second.resize(peer + 1, false);
        }
        let is_taken = match self.second_spoke_last {
            true => self.first.knows(peer),
            false => self.second().is_some_and(|second| second.knows(peer)),
        };
        self.is_on_second
            .get_mut(peer)
            .filter(|_| !is_taken)
            .into_iter()
            .for_each(|entry| *entry = self.second_spoke_last);
        self.second_spoke_last
    }

    /// Whether a first link that reaches other hosts must leave this peer's messages alone.
    #[inline(always)]
    fn bypasses_first(&self, peer: PeerIndex) -> bool {
        A::IS_ROUTER && self.active.is_some() && self.is_on_second.get(peer) == Some(&true)
    }

    /// A peer on this host that called first has not been assigned, and its index may have been another's.
    #[inline(always)]
    fn goes_by_second(&self, peer: PeerIndex, address: &Address) -> bool {
        self.is_on_second.get(peer) == Some(&true) && self.is_remote(address)
    }

    /// The second link, if it carries this peer's traffic.
    #[inline(always)]
    fn second_to(&mut self, peer: PeerIndex, address: &Address) -> Option<&mut B> {
        if self.goes_by_second(peer, address) { self.activate() } else { None }
    }

    /// The second link, if the lane's fragment in hand came from it.
    #[inline(always)]
    fn holder(&mut self, lane: Lane) -> Option<&mut B> {
        if self.from_second[lane as usize] { self.active() } else { None }
    }
}

impl<A: Routable, B: Routable> Routable for Router<A, B> {
    type Receipt = Either<A::Receipt, B::Receipt>;

    const IS_ROUTER: bool = true;

    /// Only the last link in use lets a message skip its lane, so that no link goes unpolled.
    #[inline(always)]
    fn poll_for_single(&mut self) -> Polled<Self::Receipt> {
        if self.active.is_none() {
            self.first.poll_for_single().map(Either::First)
        } else if self.first.poll_for_chores() {
            Polled::Chores
        } else {
            let Some(second) = self.awake() else { return Polled::NoChores };
            match second.poll_for_single() {
                Polled::Idle => Polled::NoChores,
                other => other.map(Either::Second),
            }
        }
    }

    #[inline(always)]
    fn poll_between_hosts(&mut self) -> Polled<Self::Receipt> {
        match self.active.as_deref_mut() {
            None if A::IS_ROUTER => self.first.poll_between_hosts().map(Either::First),
            Some(second) if !self.is_resting && self.first.is_idle() => second.poll_for_single().map(Either::Second),
            _ => Polled::Chores,
        }
    }

    #[inline(always)]
    fn release_single(&mut self, receipt: Self::Receipt) -> bool {
        match receipt {
            Either::First(receipt) => self.first.release_single(receipt),
            Either::Second(receipt) => {
                self.active().expect("the message came from there").release_single(receipt)
                    || self.first.has_fragment(Lane::Messages)
            }
        }
    }

    fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment> {
        let found = self.active().and_then(|second| second.receive_message_if(is_wanted));
        self.from_second[Lane::Messages as usize] = found.is_some();
        found.or_else(|| self.first.receive_message_if(is_wanted))
    }

    fn has_been_used_between_hosts(&self) -> bool {
        self.active.is_some() || self.first.has_been_used_between_hosts()
    }

    fn set_resting(&mut self, is_resting: bool) {
        self.is_resting = is_resting;
        self.first.set_resting(is_resting);
    }

    fn halt(&mut self) {
        self.first.halt();
        self.active().into_iter().for_each(B::halt);
    }
}
