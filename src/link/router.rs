//! Two links that act as one. A peer goes to the first if that reaches it, and otherwise to the second.
//!
//! A router is a link itself, so `Router<Router<A, B>, C>` has three, and the compiler still inlines every call.

use super::address::{Address, Place};
use super::region::RegionHandle;
use super::{
    Destination, Direction, Fragment, Lane, Lifecycle, Link, LinkCounters, Messaging, Notice, PeerIndex, RemoteMemory,
    Run, Start, Transfer, Waiter, WordOp,
};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::memory::Accelerator;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

pub enum Polled<Receipt> {
    /// Nothing waits at all.
    Idle,
    /// Messages may wait in their lane, but nothing else does.
    NoChores,
    /// Notices or one-sided fragments wait.
    Chores,
    /// One message has skipped its lane. It is in hand until the receipt goes to `release_single`.
    Single(Fragment, Receipt),
}

impl<Receipt> Polled<Receipt> {
    #[inline(always)]
    fn map<Other>(self, wrap: impl FnOnce(Receipt) -> Other) -> Polled<Other> {
        match self {
            Self::Idle => Polled::Idle,
            Self::NoChores => Polled::NoChores,
            Self::Chores => Polled::Chores,
            Self::Single(fragment, receipt) => Polled::Single(fragment, wrap(receipt)),
        }
    }
}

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

/// Only the first link can have peers on this host, whose memory the kernel can copy.
impl<A: Routable, B: Routable> RemoteMemory for Router<A, B> {
    #[inline(always)]
    fn may_copy_directly(&self, peer: PeerIndex, len: usize) -> bool {
        self.first.may_copy_directly(peer, len)
    }

    fn copy_directly(&mut self, peer: PeerIndex, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool {
        self.first.copy_directly(peer, way, local, at, region)
    }

    fn fetch_directly(&mut self, peer: PeerIndex, room: Span, from: u64) -> bool {
        self.first.fetch_directly(peer, room, from)
    }

    fn start_transfer(&mut self, to: Destination<'_>, transfer: &Transfer<'_>) -> Result<Start> {
        match self.second_to(to.peer, to.address) {
            Some(second) => second.start_transfer(to, transfer),
            None => self.first.start_transfer(to, transfer),
        }
    }

    fn post_transfers(&mut self, peer: PeerIndex) {
        self.first.post_transfers(peer);
        self.active().into_iter().for_each(|second| second.post_transfers(peer));
    }

    /// A link without adapters answers `Internal`.
    fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        match (self.first.apply_in_adapter(region, address, op), self.second_mut()) {
            (Err(error), Some(second)) if error.status() == Status::Internal => {
                second.apply_in_adapter(region, address, op)
            }
            (outcome, _) => outcome,
        }
    }

    fn is_worth_pinning(&mut self, memory: Span) -> bool {
        self.first.is_worth_pinning(memory) && self.second_mut().is_none_or(|second| second.is_worth_pinning(memory))
    }

    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>) {
        self.first.expose(handle, memory, only_for);
        if only_for.is_none_or(|to| self.goes_by_second(to.peer, to.address)) {
            self.second_mut().into_iter().for_each(|second| second.expose(handle, memory, only_for));
        }
    }

    fn expose_dmabuf(
        &mut self,
        handle: &mut RegionHandle,
        memory: Span,
        accelerator: &mut dyn Accelerator,
        to: Destination<'_>,
    ) -> bool {
        match self.second_to(to.peer, to.address) {
            Some(second) => second.expose_dmabuf(handle, memory, accelerator, to),
            None => self.first.expose_dmabuf(handle, memory, accelerator, to),
        }
    }

    fn conceal(&mut self, index: u32) {
        self.first.conceal(index);
        self.second_mut().into_iter().for_each(|second| second.conceal(index));
    }
}

/// Calls that name a peer only by its index go to every link, as one that does not know the peer does nothing.
impl<A: Routable, B: Routable> Lifecycle for Router<A, B> {
    fn reaches(&mut self, address: &Address) -> Result<bool> {
        let verdict = self.first.reaches(address);
        let has_second = self.absence.is_some() || self.second().is_some();
        self.second_spoke_last = verdict.is_err() && self.is_remote(address) && has_second;
        let refusal = match verdict {
            Err(refusal) if self.second_spoke_last => refusal,
            _ => {
                if verdict.is_ok() && !self.is_remote(address) && self.neighbours.insert(address.id) {
                    let count = self.neighbours.len();
                    self.second_mut().into_iter().for_each(|second| second.set_neighbours(count));
                }
                return verdict;
            }
        };
        // Only a router's refusal says more than that the peer is on another host.
        let after_both = |why: &dyn std::fmt::Display| refusal.status().because(format!("{refusal}; {why}"));
        match &self.absence {
            Some(absence) if A::IS_ROUTER => return Err(after_both(absence)),
            Some(absence) => return Err(refusal.status().because(format!("{refusal}, and here {absence}"))),
            None if self.is_resting => self.end_rest(),
            None => {}
        }
        let verdict = self.second_mut().expect("it is not absent").reaches(address);
        let verdict = verdict.map_err(|error| if A::IS_ROUTER { after_both(&error) } else { error });
        verdict.inspect(|_| self.fallback = Some(refusal))
    }

    fn condense(&mut self, peer: PeerIndex, listing: &[u8]) -> Arc<[u8]> {
        match (self.assign(peer), self.second_mut()) {
            (true, Some(second)) => second.condense(peer, listing),
            _ => self.first.condense(peer, listing),
        }
    }

    #[inline(always)]
    fn is_remote(&self, address: &Address) -> bool {
        !self.place.can_share_with(&address.place)
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        self.links().any(|link| link.knows(peer))
    }

    fn describe(&self, peer: PeerIndex, address: &Address) -> String {
        let second = self.second().filter(|_| self.goes_by_second(peer, address));
        second.map_or_else(|| self.first.describe(peer, address), |second| second.describe(peer, address))
    }

    fn nudge(&mut self, peer: PeerIndex) {
        self.active_links().for_each(|link| link.nudge(peer));
    }

    fn wake_on_room(&mut self, peer: PeerIndex, lane: Lane, waiter: Waiter) {
        self.active_links().for_each(|link| link.wake_on_room(peer, lane, waiter));
    }

    fn await_peer(&mut self, peer: PeerIndex) {
        self.active_links().for_each(|link| link.await_peer(peer));
    }

    fn await_everyone(&mut self, is_waiting: bool) {
        self.active_links().for_each(|link| link.await_everyone(is_waiting));
    }

    /// One timer serves all links, and the first holds it.
    #[inline(always)]
    fn request_maintenance(&mut self) {
        self.first.request_maintenance();
    }

    fn needs_maintenance(&self) -> bool {
        self.links().any(Lifecycle::needs_maintenance)
    }

    fn watch(&mut self, only_urgent: bool) {
        self.active_links().for_each(|link| link.watch(only_urgent));
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.active_links().all(Lifecycle::prepare_to_sleep)
    }

    fn give_up(&mut self, peer: PeerIndex, address: &Address) {
        match self.second_to(peer, address) {
            Some(second) => second.give_up(peer, address),
            None => self.first.give_up(peer, address),
        }
    }

    fn maintain(&mut self, now: Duration) {
        self.links_mut().for_each(|link| link.maintain(now));
    }

    fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.first.next_notice();
        self.second_spoke_last = notice.is_none();
        notice.or_else(|| self.second_mut()?.next_notice())
    }

    fn answer(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        match self.assign(peer) {
            true => self.activate().into_iter().for_each(|second| second.answer(peer, welcome)),
            false => self.first.answer(peer, welcome),
        }
    }

    fn leave(&mut self) -> bool {
        if self.is_resting {
            self.end_rest();
        }
        self.links_mut().map(Lifecycle::leave).filter(|has_left| !has_left).count() == 0
    }

    fn counters(&self) -> LinkCounters {
        self.links().map(Lifecycle::counters).fold(LinkCounters::default(), LinkCounters::plus)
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

#[cfg(test)]
mod tests;
