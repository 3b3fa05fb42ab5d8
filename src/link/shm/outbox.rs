//! The sending end of one lane to one peer: the ring that it is on, and the buffers that it has in flight.

use super::pool::{Buffer, Pool};
use super::ring::{Extent, LARGEST_INLINE, Producer, Record};
use super::segment::{Pair, Segment};
use crate::base::cpu;
use crate::base::span::Span;
use crate::link::{Lane, Waiter};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

/// After a short fragment, the sender prefetches the slot that lies this far ahead, for writing.
const CLAIM_AHEAD: u32 = 3;

/// Whether a queue holds a private ring, and that ring's number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrivateRing {
    None,
    Open(u32),
    /// The sender has left the ring, but the receiver may still be reading there.
    Closing(u32),
}

/// A fragment that lies in a buffer outside the ring, and has not been consumed.
struct InFlight {
    /// The queue's sequence number just after the fragment was sent.
    sequence: u32,
    size: u32,
    /// The buffer to free once the fragment is consumed. A lent or borrowed one is not freed here.
    buffer: Option<Buffer>,
}

pub struct Outbox {
    pair: Pair,
    lane: Lane,
    private_ring: PrivateRing,
    producer: Producer,
    in_flight: VecDeque<InFlight>,
    bytes_in_flight: u32,
}

impl Outbox {
    pub fn new(pair: Pair, lane: Lane) -> Self {
        let producer = Producer::new(pair.short_ring(lane));
        Self { pair, lane, private_ring: PrivateRing::None, producer, in_flight: VecDeque::new(), bytes_in_flight: 0 }
    }

    #[inline(always)]
    pub fn private_ring(&self) -> PrivateRing {
        self.private_ring
    }

    #[inline(always)]
    pub fn has_private_ring(&self) -> bool {
        matches!(self.private_ring, PrivateRing::Open(_))
    }

    /// Whether a fragment of this length needs no buffer.
    #[inline(always)]
    pub fn ring_holds(&self, len: u32) -> bool {
        len <= self.producer.ring().largest
    }

    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        self.producer.sequence()
    }

    #[inline(always)]
    pub fn bytes_in_flight(&self) -> u32 {
        self.bytes_in_flight
    }

    #[inline(always)]
    pub fn free_slots(&self) -> u32 {
        self.producer.free_slots()
    }

    /// The range of sequence numbers that are not known to have been consumed, unless it is empty.
    pub fn unread(&self) -> Option<[u32; 2]> {
        let count = self.producer.in_flight();
        (count > 0).then(|| [self.sequence().wrapping_sub(count), self.sequence()])
    }

    /// Sends a fragment that fits a slot, if the queue has a private ring with a slot that is known to be free.
    #[inline(always)]
    pub fn send_inline(&mut self, segment: &Segment, tag: u16, parts: [Span; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        let fits = len <= LARGEST_INLINE as usize && self.has_private_ring();
        let Some(offset) = fits.then(|| self.producer.reserve_known_room(len as u32)).flatten() else { return false };
        let record = Record { tag, len: len as u32, offset };
        own_bytes(segment, record.extent()).append_header(parts[0]).append(parts[1]);
        self.publish(segment, record);
        // Without this, a stream would wait for each slot's cache line in turn, instead of fetching several at once.
        self.claim_slot(segment, CLAIM_AHEAD);
        true
    }

    /// Returns the offset for a fragment that needs no buffer, if there is room. `publish` must follow.
    #[inline(always)]
    pub fn reserve(&mut self, segment: &Segment, len: u32) -> Option<u32> {
        self.producer.reserve(segment, len).inspect(|_| self.claim_slot(segment, 0))
    }

    /// Notes that the next fragment takes a buffer of this size. A slot must be free, and `publish` must follow.
    #[inline(always)]
    pub fn reserve_with(&mut self, size: u32, buffer: Option<Buffer>) {
        self.in_flight.push_back(InFlight { sequence: self.sequence().wrapping_add(1), size, buffer });
        self.bytes_in_flight += size;
    }

    #[inline(always)]
    pub fn publish(&mut self, segment: &Segment, record: Record) {
        self.producer.publish(segment, record);
    }

    /// Looks at the receiver's count, and frees the buffers that it has passed.
    pub fn reclaim(&mut self, segment: &Segment, pool: &mut Pool) {
        self.producer.look_for_room(segment);
        while self.in_flight.front().is_some_and(|oldest| self.producer.has_consumed(oldest.sequence)) {
            self.free_oldest(pool);
        }
    }

    /// Frees all buffers in flight. The receiver must have ended.
    pub fn free_all(&mut self, pool: &mut Pool) {
        while !self.in_flight.is_empty() {
            self.free_oldest(pool);
        }
    }

    fn free_oldest(&mut self, pool: &mut Pool) {
        if let Some(InFlight { size, buffer, .. }) = self.in_flight.pop_front() {
            self.bytes_in_flight -= size;
            buffer.into_iter().for_each(|buffer| pool.give_back(buffer));
        }
    }

    /// Whether `open` would succeed.
    pub fn can_open(&self) -> bool {
        self.private_ring == PrivateRing::None && self.free_slots() > 0
    }

    pub fn open(&mut self, segment: &Segment, number: u32) {
        let has_moved = self.can_open() && self.producer.move_to(segment, self.pair.private_ring(self.lane, number));
        assert!(has_moved, "a queue without a private ring has left its last one");
        self.private_ring = PrivateRing::Open(number);
    }

    /// Goes back to the short ring, if it can now. Returns whether it did.
    pub fn close(&mut self, segment: &Segment) -> bool {
        let PrivateRing::Open(number) = self.private_ring else { return false };
        self.producer.look_for_room(segment);
        let has_moved = self.producer.move_to(segment, self.pair.short_ring(self.lane));
        self.private_ring = if has_moved { PrivateRing::Closing(number) } else { self.private_ring };
        has_moved
    }

    /// Returns the number of the ring that `close` left, once the receiver has left it too.
    pub fn take_closed_ring(&mut self, segment: &Segment) -> Option<u32> {
        let PrivateRing::Closing(number) = self.private_ring else { return None };
        self.producer.look_for_room(segment);
        self.producer.has_left_last_ring().then(|| self.private_ring = PrivateRing::None).map(|()| number)
    }

    /// Starts taking the line of a coming slot from the receiver, so that a store soon afterwards need not wait.
    #[inline(always)]
    pub fn claim_slot(&self, segment: &Segment, ahead: u32) {
        if let Some(slot) = self.producer.free_slot(ahead) {
            cpu::prefetch_for_write(segment.address_of(slot));
        }
    }

    /// Predicts where the next fragments of this length will lie, up to `bytes` of them, for prefetching.
    #[inline(always)]
    pub fn room_ahead(&mut self, segment: &Segment, pool: &Pool, len: u32, bytes: u32) -> Extent {
        match self.ring_holds(len) {
            true => self.producer.room_ahead(segment, len, bytes),
            false => pool.room_ahead(Buffer::size_for(len), bytes),
        }
    }

    /// The doorbell bit to ring after a send, unless the receiver is polling.
    ///
    /// No fence separates the send from this load, as it would cost every message a cache miss. So a fragment can
    /// slip past a receiver that stops polling at that instant; see `Poller` for how it is found.
    #[inline(always)]
    pub fn bell(&self, segment: &Segment, lane: Lane) -> Option<u32> {
        compiler_fence(SeqCst);
        self.pair.bell(segment, lane).load(Relaxed).checked_sub(1)
    }

    pub fn mark_stalled(&self, segment: &Segment, waiter: Waiter) {
        self.pair.stalled(segment, self.lane).fetch_or(waiter as u32, SeqCst);
    }
}

#[inline(always)]
pub fn own_bytes(segment: &Segment, extent: Extent) -> Span {
    segment.bytes(extent).expect("rings and buffers lie inside the segment")
}
