//! Sending an answer in the buffer that the question came in.
//!
//! The lines of a buffer that has just been read are in the reader's cache, so it can refill them without asking the
//! other core for each. So a sender that expects bulk data back lends its buffer, and gets it back with that data in
//! it. Lines then cross once a message, not twice.

use super::mailbox::Mailbox;
use super::pool::{Buffer, Pool};
use super::ring::Extent;
use crate::link::PeerIndex;
use std::collections::VecDeque;

/// Flags in a record's tag. The receiver may keep the buffer:
pub const LENT: u16 = 0x400;
/// The buffer lies in the receiver's segment, and is the receiver's again.
pub const RETURNED: u16 = 0x800;

/// More than this would not stay in a core's own cache.
const MOST_BORROWED: u32 = 272 << 10;

/// The buffers of ours that peers hold.
#[derive(Default)]
pub struct Lent {
    buffers: Vec<(PeerIndex, Buffer)>,
    bytes: u32,
}

impl Lent {
    /// Returns whether the buffer may be lent. Borrowers can fall asleep, so together they get a third of the pool.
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

    /// For a `RETURNED` fragment that has been read. One that names no loan of this peer's frees nothing.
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

    /// The peer must have ended.
    pub fn forget(&mut self, peer: PeerIndex, pool: &mut Pool, mailbox: &Mailbox) {
        // Otherwise its last marks would end later loans of the same buffers.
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

    /// Of the peer's buffers with at least this size, the one that was read last.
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
