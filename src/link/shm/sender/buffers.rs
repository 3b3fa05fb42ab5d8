//! Sharing the pool among the queues.

use super::{Receiver, Room, Sender, known, receiver};
use crate::base::error::Result;
use crate::link::shm::exchange::{LENT, RETURNED};
use crate::link::shm::pool::{Buffer, SLAB_BYTES};
use crate::link::shm::ring::{Extent, Record};
use crate::link::shm::segment::LARGEST_SMALL;
use crate::link::{Lane, PeerIndex, Waiter};

/// The most bytes that one queue has in flight. More would not stay in the two cores' caches.
const WINDOW: u32 = 4 * SLAB_BYTES;
/// The one-sided lane's window is small, so that its buffers are already reused, and warm, during the few puts that are
/// timed to choose between messages and single copy.
const ONE_SIDED_WINDOW: u32 = SLAB_BYTES + SLAB_BYTES / 4;
/// A send that finds no buffer reclaims from only this many other queues, so that it costs little with many peers.
const QUEUES_PER_ATTEMPT: usize = 16;

impl Sender {
    pub(super) fn reserve_buffer(&mut self, peer: PeerIndex, lane: Lane, len: u32) -> Result<Option<Room>> {
        let (size, segment) = (Buffer::size_for(len), self.mailbox.segment());
        let Receiver { outboxes, bytes_owed, mailbox, .. } = known(&mut self.receivers, peer);
        let outbox = &mut outboxes[lane as usize];
        let window = if lane == Lane::Messages { WINDOW } else { ONE_SIDED_WINDOW };
        let is_full = |outbox: &super::Outbox| outbox.free_slots() == 0 || outbox.bytes_in_flight() + size > window;
        if is_full(outbox) {
            outbox.reclaim(segment, &mut self.pool);
            if is_full(outbox) {
                return Ok(None);
            }
        }
        // The receiver looks for loans only in bulk data.
        let is_bulk = lane == Lane::Messages && len > LARGEST_SMALL;
        let is_an_answer = is_bulk && *bytes_owed > 0;
        if let Some(theirs) = mailbox.as_ref().filter(|_| is_bulk)
            && let Some(offset) = self.borrowed.take(peer, size)
            && let Some(bytes) = theirs.segment().bytes(Extent { start: offset, len })
        {
            outbox.reserve_with(size, None);
            *bytes_owed = bytes_owed.saturating_sub(size);
            return Ok(Some(Room { bytes, offset, flags: RETURNED }));
        }
        let Some(buffer) = self.take_buffer(peer, lane, size).or_else(|| self.seek_buffer(peer, lane, size)) else {
            return Ok(None);
        };
        self.commit_up_to(buffer.extent().end()).inspect_err(|_| self.pool.give_back(buffer))?;
        let is_lent = is_an_answer && self.lent.lend(peer, buffer, &mut self.pool, &self.mailbox);
        let receiver = known(&mut self.receivers, peer);
        receiver.outboxes[lane as usize].reserve_with(size, (!is_lent).then_some(buffer));
        receiver.bytes_owed = receiver.bytes_owed.saturating_sub(if is_an_answer { size } else { 0 });
        if !std::mem::replace(&mut receiver.holds_buffers[lane as usize], true) {
            self.buffer_holders.push_back((peer, lane));
        }
        Ok(Some(Room::in_segment(self.segment(), buffer.extent().start, len, if is_lent { LENT } else { 0 })))
    }

    /// A queue that already holds buffers gets another only if it leaves at least as much for the other queues.
    #[inline(always)]
    fn take_buffer(&mut self, peer: PeerIndex, lane: Lane, size: u32) -> Option<Buffer> {
        let held = known(&mut self.receivers, peer).outboxes[lane as usize].bytes_in_flight();
        (held == 0 || held + 2 * size <= self.pool.bytes_left()).then(|| self.pool.take(size))?
    }

    #[cold]
    fn seek_buffer(&mut self, peer: PeerIndex, lane: Lane, size: u32) -> Option<Buffer> {
        let outbox = &mut known(&mut self.receivers, peer).outboxes[lane as usize];
        outbox.reclaim(self.mailbox.segment(), &mut self.pool);
        let holds_none = outbox.bytes_in_flight() == 0;
        self.reclaim_from_others(QUEUES_PER_ATTEMPT);
        let buffer = self.take_buffer(peer, lane, size);
        self.is_short_of_buffers |= buffer.is_none();
        if buffer.is_none() && holds_none {
            self.pool.note_starved(size);
        }
        buffer
    }

    fn reclaim_from_others(&mut self, most: usize) {
        self.lent.collect(&mut self.pool, &self.mailbox);
        for _ in 0..most.min(self.buffer_holders.len()) {
            let Some((peer, lane)) = self.buffer_holders.pop_front() else { break };
            let Receiver { outboxes, holds_buffers, .. } = known(&mut self.receivers, peer);
            outboxes[lane as usize].reclaim(self.mailbox.segment(), &mut self.pool);
            holds_buffers[lane as usize] = outboxes[lane as usize].bytes_in_flight() > 0;
            self.buffer_holders.extend(holds_buffers[lane as usize].then_some((peer, lane)));
        }
    }

    #[inline(always)]
    fn commit_up_to(&mut self, end: u32) -> Result<()> {
        if end > self.committed {
            self.segment().commit(Extent { start: self.committed, len: end - self.committed })?;
            self.committed = end;
        }
        Ok(())
    }

    /// Asks the peer to wake us once it has made room. If the pool is short, every peer that holds buffers is asked
    /// too.
    pub fn wake_on_room(&mut self, peer: PeerIndex, lane: Lane, waiter: Waiter) {
        let is_short = std::mem::take(&mut self.is_short_of_buffers);
        for &(peer, lane) in self.buffer_holders.iter().take_while(|_| is_short).chain([&(peer, lane)]) {
            if let Some(receiver) = receiver(&mut self.receivers, peer) {
                receiver.outboxes[lane as usize].mark_stalled(self.mailbox.segment(), waiter);
            }
        }
        if is_short {
            self.reclaim_from_others(usize::MAX);
        }
    }

    /// Notes that a long message from the peer has been read, and keeps or frees its buffer if that was lent or
    /// returned.
    pub fn note_bulk_read(&mut self, peer: PeerIndex, record: Record) {
        let Some(receiver) = receiver(&mut self.receivers, peer).filter(|receiver| receiver.mailbox.is_some()) else {
            return;
        };
        let size = Buffer::size_for(record.len.min(SLAB_BYTES));
        // Lending gains nothing if idle polls have already claimed our own buffers, because they are then in our cache.
        if !self.long_claims || receiver.claims[Lane::Messages as usize].are_unfinished() {
            receiver.bytes_owed = (receiver.bytes_owed + size).min(WINDOW);
        }
        if record.tag & RETURNED != 0 {
            self.lent.take_back(peer, record.offset, &mut self.pool);
        } else if record.tag & LENT != 0 {
            self.borrowed.keep(peer, Extent { start: record.offset, len: size }, send_back(&self.receivers));
        }
    }

    #[cold]
    pub fn age_borrowed(&mut self) {
        self.borrowed.age(send_back(&self.receivers));
    }

    pub(super) fn review_pool(&mut self) {
        self.reclaim_from_others(usize::MAX);
        self.pool.review();
        self.release_idle_slabs();
    }

    /// Gives the kernel back what was taken beyond the budget and is idle again.
    pub fn trim(&mut self) {
        if self.pool.is_overdrawn() {
            self.reclaim_from_others(usize::MAX);
            self.pool.shrink();
            self.release_idle_slabs();
        }
    }

    fn release_idle_slabs(&mut self) {
        let start = self.pool.end();
        if start < self.committed {
            self.backing.discard(Extent { start, len: self.committed - start + SLAB_BYTES });
            self.committed = start;
        }
    }
}

fn send_back(receivers: &[Option<Box<Receiver>>]) -> impl Fn(PeerIndex, u32) {
    |owner, offset| {
        receivers[owner].iter().flat_map(|receiver| &receiver.mailbox).for_each(|mailbox| mailbox.return_buffer(offset))
    }
}
