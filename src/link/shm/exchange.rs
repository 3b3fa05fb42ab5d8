//! Sending a reply in the buffer that the peer's message came in.
//!
//! The cache lines of a buffer that has just been read are in the reader's cache, so the reader can refill them without
//! asking the other core for each. A sender that expects bulk data back therefore lends its buffer, and gets it back
//! with that data in it. Each line then crosses between the cores once a message instead of twice.

use super::mailbox::Mailbox;
use super::pool::{Buffer, Pool};
use super::ring::Extent;
use crate::link::PeerIndex;
use std::collections::VecDeque;

/// A flag in a record's tag: the receiver may keep the buffer, and send its own data back in it.
pub const LENT: u16 = 0x400;
/// A flag in a record's tag: the data is in a buffer that the receiver lent, and the offset is in its segment.
pub const RETURNED: u16 = 0x800;

/// The most bytes of borrowed buffers that are kept. More would not stay in a core's own cache.
const MOST_BORROWED: u32 = 272 << 10;

/// The buffers of ours that peers hold.
#[derive(Default)]
pub struct Lent {
    buffers: Vec<(PeerIndex, Buffer)>,
    bytes: u32,
}

impl Lent {
    /// Records a loan, or returns `false` if there are too many. A borrower can fall asleep, so all borrowers together
    /// get at most a third of the pool.
    pub fn lend(&mut self, peer: PeerIndex, buffer: Buffer, pool: &mut Pool, mailbox: &Mailbox) -> bool {
        let (Extent { start, len }, most) = (buffer.extent(), pool.budget_bytes() / 3);
        if self.bytes + len > most {
            self.collect(pool, mailbox);
        }
        let may_lend = self.bytes + len <= most && Mailbox::can_return(start);
        if may_lend {
            self.buffers.push((peer, buffer));
            self.bytes += len;
        }
        may_lend
    }

    /// Frees the buffer of a `RETURNED` fragment that has been read. An offset that is no loan to this peer is ignored.
    pub fn take_back(&mut self, peer: PeerIndex, offset: u32, pool: &mut Pool) {
        if let Some(at) = self.buffers.iter().position(|&(to, buffer)| to == peer && buffer.extent().start == offset) {
            let (_, buffer) = self.buffers.swap_remove(at);
            self.bytes -= buffer.extent().len;
            pool.give_back(buffer);
        }
    }

    /// Takes back the buffers that their borrowers have had no use for.
    pub fn collect(&mut self, pool: &mut Pool, mailbox: &Mailbox) {
        if let Some(is_returned) = mailbox.take_returned() {
            self.end_loans(pool, |_, buffer| is_returned(buffer.extent().start));
        }
    }

    /// Takes back all that was lent to a peer that has ended.
    pub fn forget(&mut self, peer: PeerIndex, pool: &mut Pool, mailbox: &Mailbox) {
        // The peer's last returns are collected first, or they would later end new loans of the same buffers.
        self.collect(pool, mailbox);
        self.end_loans(pool, |borrower, _| borrower == peer);
    }

    fn end_loans(&mut self, pool: &mut Pool, is_over: impl Fn(PeerIndex, Buffer) -> bool) {
        for (_, buffer) in self.buffers.extract_if(.., |&mut (peer, buffer)| is_over(peer, buffer)) {
            self.bytes -= buffer.extent().len;
            pool.give_back(buffer);
        }
    }
}

struct Loan {
    owner: PeerIndex,
    extent: Extent,
    /// Whether it was here at the last call of `age`.
    is_old: bool,
}

/// The buffers of peers that we hold, oldest first. Each function that drops one passes it to `send_back`.
#[derive(Default)]
pub struct Borrowed {
    loans: VecDeque<Loan>,
    bytes: u32,
}

impl Borrowed {
    pub fn keep(&mut self, owner: PeerIndex, extent: Extent, send_back: impl Fn(PeerIndex, u32)) {
        self.loans.push_back(Loan { owner, extent, is_old: false });
        self.bytes += extent.len;
        while self.bytes > MOST_BORROWED {
            self.drop_oldest(&send_back);
        }
    }

    /// Takes the most recently read of the peer's buffers that have at least this size, and returns its offset.
    #[inline]
    pub fn take(&mut self, owner: PeerIndex, size: u32) -> Option<u32> {
        let at = self.loans.iter().rposition(|loan| loan.owner == owner && loan.extent.len >= size)?;
        let Extent { start, len } = self.loans.remove(at)?.extent;
        self.bytes -= len;
        Some(start)
    }

    /// Sends back the buffers that have lain unused since the last call.
    pub fn age(&mut self, send_back: impl Fn(PeerIndex, u32)) {
        while self.loans.front().is_some_and(|loan| loan.is_old) {
            self.drop_oldest(&send_back);
        }
        self.loans.iter_mut().for_each(|loan| loan.is_old = true);
    }

    fn drop_oldest(&mut self, send_back: &impl Fn(PeerIndex, u32)) {
        let Loan { owner, extent, .. } = self.loans.pop_front().expect("the bytes are those of loans");
        self.bytes -= extent.len;
        send_back(owner, extent.start);
    }

    pub fn forget(&mut self, owner: PeerIndex) {
        self.loans.retain(|loan| loan.owner != owner);
        self.bytes = self.loans.iter().map(|loan| loan.extent.len).sum();
    }
}
