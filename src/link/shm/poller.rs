//! Finds the next fragment on one lane, at a cost that does not grow with the number of idle peers.
//!
//! The inbox that had the last fragment is read first. Others in recent use are *hot*: each poll reads their next slot
//! too. The rest are *cold*: their senders ring the doorbell, which is one word for all of them. A fragment that is
//! sent just as its inbox turns cold can be missed by both ways. It is visible microseconds later, so such inboxes are
//! checked again soon, and also by `sweep`.

use super::doorbell::Doorbell;
use super::inbox::Inbox;
use super::mailbox::Mailbox;
use super::ring::{MOVE, Record};
use super::segment::LARGEST_SMALL;
use crate::link::{Fragment, Lane, PeerIndex, Run, TAGS};
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

const BELLS: usize = u64::BITS as usize;
/// Idle inboxes turn cold after this many checks of all hot ones together. So the more are hot, the sooner that is.
const LOOKS_PER_AGEING: usize = 4096;
/// `settle` acts this many calls of `take_turns` after the engine last slept or an inbox turned cold.
const TURNS_TO_SETTLE: u32 = 64;

pub struct Poller {
    current: Option<Inbox>,
    /// Whether the caller holds fragments that it has not released. `current` must not change meanwhile.
    holds_fragment: bool,
    /// The fragment that the caller holds or released last, if it lay in a pool buffer.
    bulk: Option<Record>,
    mailbox: Mailbox,
    lane: Lane,
    /// The hot inboxes, in the order in which they will be served.
    hot: VecDeque<Inbox>,
    /// The doorbell bits of the inboxes that turned cold lately, and so may hide a missed fragment.
    cooling: u64,
    looks: usize,
    /// Until this reaches 0, senders keep ringing even if their inbox turns hot. An engine that soon sleeps again then
    /// cannot miss a fragment, and needs no second look.
    turns_to_settle: u32,
    cold: Box<[Vec<Inbox>; BELLS]>,
    /// Senders that asked to be woken now that there is room, each with its `Waiter`s.
    pub wakes: Vec<(PeerIndex, u32)>,
    /// Peers whose inbox was dropped for a damaged header.
    pub faults: Vec<PeerIndex>,
}

// The inlined functions are given the lane again, so that it is a constant there.
impl Poller {
    pub fn new(lane: Lane, mailbox: Mailbox) -> Self {
        let (current, holds_fragment, bulk, hot, cooling, looks, turns_to_settle, wakes, faults) = Default::default();
        let cold = Box::new(std::array::from_fn(|_| Vec::new()));
        Self { current, holds_fragment, bulk, mailbox, lane, hot, cooling, looks, turns_to_settle, cold, wakes, faults }
    }

    pub fn add(&mut self, inbox: Inbox) {
        self.hot.push_back(inbox);
    }

    /// Whether a record is waiting. It is a fragment, except for the rare `MOVE`.
    #[inline(always)]
    pub fn has_fragment(&mut self, lane: Lane) -> bool {
        self.current.as_ref().is_some_and(|inbox| inbox.peek().is_some())
            || (self.has_others(lane) && self.take_turns())
    }

    /// The tag of the fragment that `receive` would return.
    pub fn next_tag(&mut self) -> Option<u16> {
        while !self.holds_fragment && self.has_fragment(self.lane) {
            match self.current.as_ref()?.peek()? {
                record @ Record { tag: MOVE, .. } => self.follow_or_reject(record),
                Record { tag, .. } => return Some(tag % TAGS as u16),
            }
        }
        None
    }

    #[inline(always)]
    fn has_others(&self, lane: Lane) -> bool {
        self.mailbox.doorbell(lane).bits(Ordering::Relaxed) | self.cooling | self.hot.len() as u64 != 0
    }

    #[inline(always)]
    pub fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        loop {
            if let Some(inbox) = &mut self.current
                && let Some(record) = inbox.peek()
            {
                let Some(data) = inbox.take(record, self.mailbox.segment()) else {
                    self.follow_or_reject(record);
                    continue;
                };
                if lane == Lane::Messages && record.len > LARGEST_SMALL {
                    self.bulk = Some(record);
                }
                self.holds_fragment = true;
                return Some(Fragment { peer: inbox.peer, tag: record.tag % TAGS as u16, data });
            }
            if !(self.has_others(lane) && self.take_turns()) {
                return None;
            }
        }
    }

    /// Whether there are `wakes` or `faults`.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.wakes.len() | self.faults.len() != 0
    }

    /// Handles a record that is not a fragment: follows a `MOVE`, and drops the inbox for anything else.
    #[cold]
    fn follow_or_reject(&mut self, record: Record) {
        let Some(inbox) = &mut self.current else { return };
        if record.tag == MOVE && inbox.follow(self.lane, record) {
            self.report();
        } else {
            self.faults.extend(self.current.take().map(|inbox| inbox.peer));
        }
    }

    #[inline(always)]
    pub fn receive_alike(&mut self, tag: u16, run: &mut Run) {
        if let Some(inbox) = &mut self.current {
            inbox.take_run(tag, run);
        }
    }

    #[inline(always)]
    pub fn is_drained(&self, lane: Lane) -> bool {
        self.current.as_ref().is_none_or(|inbox| inbox.peek().is_none()) && !self.has_others(lane)
    }

    /// Returns whether `end_turn` must follow.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        self.holds_fragment = false;
        self.current.as_ref().is_some_and(Inbox::owes_report)
    }

    /// Frees what has been read from the current inbox, and moves on to the next. Returns the last fragment's sender
    /// and record if it was bulk data.
    pub fn end_turn(&mut self) -> Option<(PeerIndex, Record)> {
        let bulk = self.current.as_ref().map(|inbox| inbox.peer).zip(self.bulk.take());
        self.report();
        if self.has_others(self.lane) {
            self.take_turns();
        }
        bulk
    }

    fn report(&mut self) {
        if let Some(inbox) = &mut self.current
            && let waiters @ 1.. = inbox.report(self.lane)
        {
            self.wakes.push((inbox.peer, waiters));
        }
    }

    /// Makes the next inbox that holds a record current, if there is one.
    #[inline(never)]
    fn take_turns(&mut self) -> bool {
        self.answer_doorbell();
        if self.turns_to_settle > 0 {
            self.settle();
        }
        self.looks += 1 + self.hot.len();
        if self.looks > LOOKS_PER_AGEING {
            self.looks = 0;
            self.cool(|inbox| !std::mem::take(&mut inbox.used));
        }
        let ready = self.hot.iter().position(|inbox| inbox.peek().is_some());
        let Some(at) = ready.filter(|_| !self.holds_fragment) else { return false };
        self.hot.rotate_left(at);
        if let Some(mut last) = std::mem::replace(&mut self.current, self.hot.pop_front()) {
            last.used = true;
            self.hot.push_back(last);
        }
        true
    }

    #[inline(always)]
    fn answer_doorbell(&mut self) {
        if self.mailbox.doorbell(self.lane).is_ringing() {
            let bells = self.mailbox.doorbell(self.lane).take_rings();
            self.warm(bells);
        }
    }

    /// Counts down, then checks the lately cooled inboxes once more and lets the senders of hot ones stop ringing.
    fn settle(&mut self) {
        self.turns_to_settle -= 1;
        if self.turns_to_settle == 0 {
            self.warm(self.cooling);
            self.current.iter_mut().chain(&mut self.hot).for_each(|inbox| _ = inbox.set_bell(self.lane, None));
        }
    }

    /// Makes each cold inbox with one of these doorbell bits hot, if it holds a record.
    fn warm(&mut self, mut bells: u64) {
        while bells != 0 {
            let cold = &mut self.cold[bells.trailing_zeros() as usize];
            for mut inbox in cold.extract_if(.., |inbox| inbox.peek().is_some()) {
                if self.turns_to_settle == 0 {
                    inbox.set_bell(self.lane, None);
                }
                inbox.used = true;
                self.hot.push_back(inbox);
            }
            bells &= bells - 1;
        }
    }

    fn cool(&mut self, mut is_idle: impl FnMut(&mut Inbox) -> bool) {
        let mut bells = std::mem::take(&mut self.cooling);
        for _ in 0..self.hot.len() {
            let Some(mut inbox) = self.hot.pop_front() else { break };
            if is_idle(&mut inbox) {
                let bell = inbox.peer % BELLS;
                self.cooling |= u64::from(inbox.set_bell(self.lane, Some(bell as u32))) << bell;
                self.cold[bell].push(inbox);
                (bells, self.turns_to_settle) = (bells | 1 << bell, TURNS_TO_SETTLE);
            } else {
                self.hot.push_back(inbox);
            }
        }
        if bells != 0 {
            // After this fence, a sender either sees that it must ring, or we see what it has sent.
            fence(Ordering::SeqCst);
            self.warm(bells);
        }
    }

    /// Returns whether `end_turn` should follow.
    #[inline(always)]
    pub fn use_idle_moment(&mut self) -> bool {
        let Some(inbox) = self.current.as_mut().filter(|_| !self.holds_fragment) else { return false };
        inbox.watch();
        inbox.take_lines();
        inbox.is_worth_a_report()
    }

    pub fn sweep(&mut self) {
        self.warm(u64::MAX);
    }

    /// Turns every inbox cold, before a sleep. Returns whether there is nothing to receive.
    pub fn cool_all(&mut self) -> bool {
        if self.holds_fragment {
            // Another thread is delivering, and wakes sleepers when it is done.
            return true;
        }
        self.turns_to_settle = TURNS_TO_SETTLE;
        self.hot.extend(self.current.take());
        self.cool(|_| true);
        self.answer_doorbell();
        self.hot.is_empty()
    }

    /// Asked after `cool_all`: whether a sender has only just been told to ring, and may not have seen that.
    pub fn may_miss_a_fragment(&self) -> bool {
        self.cooling != 0
    }

    pub fn holds_fragment_from(&self, peer: PeerIndex) -> bool {
        let mut inboxes = self.current.iter().chain(&self.hot).chain(&self.cold[peer % BELLS]);
        inboxes.any(|inbox| inbox.peer == peer && inbox.peek().is_some())
    }

    /// Removes a peer's inbox. Returns `false`, and does nothing, while the caller holds a fragment.
    pub fn try_remove(&mut self, peer: PeerIndex) -> bool {
        if !self.holds_fragment {
            self.current.take_if(|inbox| inbox.peer == peer);
            self.hot.retain(|inbox| inbox.peer != peer);
            self.cold[peer % BELLS].retain(|inbox| inbox.peer != peer);
        }
        !self.holds_fragment
    }
}

#[cfg(test)]
mod tests;
