//! Finds the next fragment on one lane, at a cost that does not grow with the number of idle peers.
//!
//! The inbox that spoke last is read first. Others in recent use are hot: each poll reads their next slot too. The rest
//! are cold: their senders ring a doorbell, which is one word for all of them. A fragment sent just as its inbox cools
//! can miss both. It is visible microseconds later, so the next ageing looks at those inboxes again, and `sweep` at all.

use super::channel::Inbox;
use super::mailbox::Mailbox;
use crate::base::cpu::LineTaking;
use crate::link::{Fragment, Lane, PeerIndex, Run, TAGS};
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

const BELLS: usize = u64::BITS as usize;
/// Inboxes age after this many looks in all, so the more of them are hot, the sooner the idle ones cool.
const LOOKS_PER_AGEING: usize = 4096;

pub struct Poller {
    current: Option<Inbox>,
    /// Whether the caller holds fragments. `current` stays meanwhile.
    on_loan: bool,
    mailbox: Mailbox,
    lane: Lane,
    taking: LineTaking,
    /// In the order of their turns.
    hot: VecDeque<Inbox>,
    /// The bells of the inboxes that cooled at the last ageing.
    cooling: u64,
    looks: usize,
    cold: Box<[Vec<Inbox>; BELLS]>,
    /// Peers whose inbox was dropped for a damaged header.
    pub faults: Vec<PeerIndex>,
}

// The inlined functions are given the lane again, so that it is a constant there.
impl Poller {
    pub fn new(lane: Lane, mailbox: Mailbox, taking: LineTaking) -> Self {
        let (hot, cold) = (VecDeque::new(), Box::new(std::array::from_fn(|_| Vec::new())));
        Self {
            current: None,
            on_loan: false,
            mailbox,
            lane,
            taking,
            hot,
            cooling: 0,
            looks: 0,
            cold,
            faults: Vec::new(),
        }
    }

    pub fn add(&mut self, mut inbox: Inbox) {
        inbox.set_taking(self.lane, self.taking);
        self.hot.push_back(inbox);
    }

    #[inline(always)]
    pub fn has_fragment(&mut self, lane: Lane) -> bool {
        self.current.as_ref().is_some_and(|inbox| inbox.peek(lane).is_some())
            || (self.has_others(lane) && self.take_turns())
    }

    /// Of what `receive` would give.
    pub fn next_tag(&mut self) -> Option<u16> {
        self.has_fragment(self.lane).then_some(())?;
        Some(self.current.as_ref()?.peek(self.lane)?.tag)
    }

    #[inline(always)]
    fn has_others(&self, lane: Lane) -> bool {
        self.mailbox.rings(lane) | self.cooling | self.hot.len() as u64 != 0
    }

    #[inline(always)]
    pub fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        loop {
            if let Some(inbox) = &mut self.current
                && let Some(record) = inbox.peek(lane)
            {
                let Some(data) = inbox.take(lane, record).filter(|_| usize::from(record.tag) < TAGS) else {
                    return self.reject();
                };
                self.on_loan = true;
                return Some(Fragment { peer: inbox.peer, tag: record.tag, data });
            }
            if !(self.has_others(lane) && self.take_turns()) {
                return None;
            }
        }
    }

    #[cold]
    fn reject(&mut self) -> Option<Fragment> {
        self.faults.extend(self.current.take().map(|inbox| inbox.peer));
        None
    }

    #[inline(always)]
    pub fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        if let Some(inbox) = &mut self.current {
            inbox.take_run(lane, tag, run);
        }
    }

    #[inline(always)]
    pub fn is_drained(&self, lane: Lane) -> bool {
        self.current.as_ref().is_none_or(|inbox| inbox.peek(lane).is_none()) && !self.has_others(lane)
    }

    /// Returns the sender, if it asked to be woken now that there is room.
    #[inline(always)]
    pub fn release(&mut self) -> Option<PeerIndex> {
        self.on_loan = false;
        if self.current.as_ref()?.owes_report() { self.end_turn() } else { None }
    }

    #[inline(never)]
    fn end_turn(&mut self) -> Option<PeerIndex> {
        let inbox = self.current.as_mut()?;
        let stalled = inbox.report(self.lane).then_some(inbox.peer);
        if self.has_others(self.lane) {
            self.take_turns();
        }
        stalled
    }

    /// Makes the next inbox that holds a fragment current, if there is one.
    #[inline(never)]
    fn take_turns(&mut self) -> bool {
        if self.mailbox.rings(self.lane) != 0 {
            self.warm(self.mailbox.take_rings(self.lane));
        }
        self.looks += 1 + self.hot.len();
        if self.looks > LOOKS_PER_AGEING {
            self.looks = 0;
            self.cool(|inbox| !std::mem::take(&mut inbox.used));
        }
        let ready = self.hot.iter().position(|inbox| inbox.peek(self.lane).is_some());
        let Some(at) = ready.filter(|_| !self.on_loan) else { return false };
        self.hot.rotate_left(at);
        if let Some(mut last) = std::mem::replace(&mut self.current, self.hot.pop_front()) {
            last.used = true;
            self.hot.push_back(last);
        }
        true
    }

    /// Makes hot those inboxes behind these bells that hold a fragment.
    fn warm(&mut self, mut bells: u64) {
        while bells != 0 {
            let cold = &mut self.cold[bells.trailing_zeros() as usize];
            for mut inbox in cold.extract_if(.., |inbox| inbox.peek(self.lane).is_some()) {
                inbox.set_bell(self.lane, None);
                inbox.used = true;
                self.hot.push_back(inbox);
            }
            bells &= bells - 1;
        }
    }

    fn cool(&mut self, mut is_idle: impl FnMut(&mut Inbox) -> bool) {
        let cooled_before = std::mem::take(&mut self.cooling);
        for _ in 0..self.hot.len() {
            let Some(mut inbox) = self.hot.pop_front() else { break };
            if is_idle(&mut inbox) {
                let bell = inbox.peer % BELLS;
                inbox.set_bell(self.lane, Some(bell as u32));
                self.cold[bell].push(inbox);
                self.cooling |= 1 << bell;
            } else {
                self.hot.push_back(inbox);
            }
        }
        if self.cooling | cooled_before != 0 {
            // Senders that look after this see their bell; what the others sent before it, we see.
            fence(Ordering::SeqCst);
            self.warm(self.cooling | cooled_before);
        }
    }

    /// Returns as `release` does.
    #[inline(always)]
    pub fn use_idle_moment(&mut self) -> Option<PeerIndex> {
        let inbox = self.current.as_mut().filter(|_| !self.on_loan)?;
        inbox.watch();
        inbox.take_lines();
        if inbox.is_worth_a_report() { self.end_turn() } else { None }
    }

    pub fn sweep(&mut self) {
        self.warm(u64::MAX);
    }

    /// Makes every sender ring. Returns whether there is nothing to receive.
    pub fn cool_all(&mut self) -> bool {
        if self.on_loan {
            // Another thread is delivering, and wakes sleepers when it is done.
            return true;
        }
        self.hot.extend(self.current.take());
        self.cool(|_| true);
        self.warm(self.mailbox.take_rings(self.lane));
        self.hot.is_empty()
    }

    pub fn holds_fragment_from(&self, peer: PeerIndex) -> bool {
        let mut inboxes = self.current.iter().chain(&self.hot).chain(&self.cold[peer % BELLS]);
        inboxes.any(|inbox| inbox.peer == peer && inbox.peek(self.lane).is_some())
    }

    /// Returns `false` if it has to wait for a fragment to be released.
    pub fn try_remove(&mut self, peer: PeerIndex) -> bool {
        if !self.on_loan {
            self.current.take_if(|inbox| inbox.peer == peer);
            self.hot.retain(|inbox| inbox.peer != peer);
            self.cold[peer % BELLS].retain(|inbox| inbox.peer != peer);
        }
        !self.on_loan
    }
}

#[cfg(test)]
mod tests;
