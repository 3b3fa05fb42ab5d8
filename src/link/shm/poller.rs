//! Finds the next fragment on one lane, at a cost that does not grow with the number of idle peers.
//!
//! Inboxes in recent use are hot: each poll reads their next slot. The others are cold: their senders ring a doorbell,
//! which is one word for all of them. A fragment sent just as its inbox cools can miss both. It is visible
//! microseconds later, so the next ageing looks at those inboxes again, and `sweep` looks at all.

use super::channel::Inbox;
use super::mailbox::Mailbox;
use crate::base::error::Error;
use crate::link::{Fragment, Lane, PeerIndex};
use std::sync::atomic::{Ordering, fence};

const BELLS: usize = u64::BITS as usize;
/// Inboxes age after this many looks in all, so the more of them are hot, the sooner the idle ones cool.
const LOOKS_PER_AGEING: i64 = 8192;

pub struct Poller {
    lane: Lane,
    mailbox: Mailbox,
    hot: Vec<Inbox>,
    /// Where the next search of `hot` starts, and where the fragment on loan came from.
    cursor: usize,
    /// The length of the fragment that the caller holds. No inbox leaves `hot` meanwhile.
    on_loan: Option<u32>,
    looks_left: i64,
    /// The bells of the inboxes that cooled at the last ageing.
    cooling: u64,
    cold: Box<[Vec<Inbox>; BELLS]>,
    /// Peers whose inbox was dropped for a damaged header.
    pub faults: Vec<(PeerIndex, Error)>,
}

impl Poller {
    pub fn new(lane: Lane, mailbox: Mailbox) -> Self {
        let cold = Box::new(std::array::from_fn(|_| Vec::new()));
        let (hot, faults) = (Vec::new(), Vec::new());
        Self { lane, mailbox, hot, cursor: 0, on_loan: None, looks_left: LOOKS_PER_AGEING, cooling: 0, cold, faults }
    }

    pub fn add(&mut self, inbox: Inbox) {
        self.hot.push(inbox);
    }

    /// Whether `receive` has anything to do.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.needs_attention() || self.hot.iter().any(|inbox| inbox.peek().is_some())
    }

    #[inline(always)]
    fn needs_attention(&mut self) -> bool {
        self.looks_left -= 1 + self.hot.len() as i64;
        self.looks_left < 0 || self.mailbox.has_rung(self.lane)
    }

    #[inline(always)]
    pub fn receive(&mut self) -> Option<Fragment> {
        if self.needs_attention() {
            self.attend();
        }
        let mut at = self.cursor;
        for _ in 0..self.hot.len() {
            if at >= self.hot.len() {
                at = 0;
            }
            if let Some(record) = self.hot[at].peek() {
                return match self.hot[at].open(record) {
                    Ok(fragment) => {
                        (self.cursor, self.on_loan) = (at, Some(record.len));
                        Some(fragment)
                    }
                    Err(error) => self.reject(at, error),
                };
            }
            at += 1;
        }
        None
    }

    #[cold]
    fn reject(&mut self, at: usize, error: Error) -> Option<Fragment> {
        self.faults.push((self.hot.swap_remove(at).peer, error));
        None
    }

    /// Returns the sender, if it asked to be woken now that there is room.
    #[inline(always)]
    pub fn release(&mut self) -> Option<PeerIndex> {
        let inbox = &mut self.hot[self.cursor];
        if !inbox.release(self.on_loan.take().expect("a fragment is on loan")) {
            return None;
        }
        // A batch is over, so the next peer gets its turn.
        self.cursor += 1;
        inbox.take_stalled().then_some(inbox.peer)
    }

    #[inline(never)]
    fn attend(&mut self) {
        if self.mailbox.has_rung(self.lane) {
            self.warm(self.mailbox.take_rings(self.lane));
        }
        if self.looks_left < 0 {
            self.looks_left = LOOKS_PER_AGEING;
            self.warm(self.cooling);
            // The last one stays hot: polling it costs next to nothing, and it is the likeliest to speak next.
            self.cool(1, |inbox| !std::mem::take(&mut inbox.used));
        }
    }

    /// Makes hot those inboxes behind these bells that hold a fragment.
    fn warm(&mut self, mut bells: u64) {
        while bells != 0 {
            for mut inbox in self.cold[bells.trailing_zeros() as usize].extract_if(.., |inbox| inbox.peek().is_some()) {
                inbox.set_bell(None);
                inbox.used = true;
                self.hot.push(inbox);
            }
            bells &= bells - 1;
        }
    }

    fn cool(&mut self, keep: usize, mut is_idle: impl FnMut(&mut Inbox) -> bool) {
        self.cooling = 0;
        for at in (0..self.hot.len()).rev() {
            if is_idle(&mut self.hot[at]) && self.hot.len() > keep {
                let inbox = self.hot.swap_remove(at);
                let bell = inbox.peer % BELLS;
                inbox.set_bell(Some(bell as u32));
                self.cold[bell].push(inbox);
                self.cooling |= 1 << bell;
            }
        }
        if self.cooling != 0 {
            // Senders that look after this see their bell; what the others sent before it, we see.
            fence(Ordering::SeqCst);
            self.warm(self.cooling);
        }
    }

    pub fn sweep(&mut self) {
        self.warm(u64::MAX);
    }

    /// Makes every sender ring. Returns whether all inboxes are empty, but for the one that has a fragment on loan.
    pub fn cool_all(&mut self) -> bool {
        if self.on_loan.is_some() {
            // Another thread is delivering, and wakes sleepers when it is done.
            return true;
        }
        self.warm(self.cooling | self.mailbox.take_rings(self.lane));
        self.cool(0, |_| true);
        self.hot.is_empty()
    }

    pub fn holds_fragment_from(&self, peer: PeerIndex) -> bool {
        self.hot.iter().chain(&self.cold[peer % BELLS]).any(|inbox| inbox.peer == peer && inbox.peek().is_some())
    }

    /// Returns `false` if it has to wait for a fragment to be released.
    pub fn try_remove(&mut self, peer: PeerIndex) -> bool {
        if self.on_loan.is_none() {
            self.hot.retain(|inbox| inbox.peer != peer);
            self.cold[peer % BELLS].retain(|inbox| inbox.peer != peer);
        }
        self.on_loan.is_none()
    }
}

#[cfg(test)]
mod tests;
