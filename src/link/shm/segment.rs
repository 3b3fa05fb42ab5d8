//! Where things lie in an engine's segment: the one piece of shared memory that it owns, and that each peer maps once.
//!
//! All that an engine sends lies in its own segment, so it takes room without asking anybody, and a sender that stops
//! or dies blocks nothing of its receiver's. The file is sparse: only what is in use takes memory.

use super::memory::Mapping;
use super::ring::{Extent, Geometry, LARGEST_INLINE, LINE, Memory};
use crate::base::span::Span;
use crate::link::Lane;
use std::sync::atomic::{AtomicU32, Ordering};

pub type Segment = Mapping<SEGMENT_BYTES>;

const KIB: u32 = 1024;
/// A segment cannot be larger, because a slot's header has 24 bits for an offset.
pub const SEGMENT_BYTES: usize = 1 << 24;
pub const MAILBOX_BYTES: u32 = 4 * KIB;

/// How many private rings there are on each lane.
pub const RINGS: u32 = 16;
const RING_BYTES: [u32; 2] = [24 * KIB, 4 * KIB];
const RING_STARTS: [u32; 2] = [MAILBOX_BYTES, MAILBOX_BYTES + RINGS * RING_BYTES[0]];
const RING_SLOTS: [u32; 2] = [128, 32];
/// On a private ring for messages, fragments up to this size lie in a circular area after the slots.
pub const LARGEST_SMALL: u32 = 2 * KIB + 128;

/// The most engines on one host that one engine can be in touch with.
pub const MOST_PAIRS: u32 = 2048;
pub const PAIR_BYTES: u32 = 8 * LINE;
const PAIRS_START: u32 = RING_STARTS[1] + RINGS * RING_BYTES[1];

pub const POOL_START: u32 = PAIRS_START + MOST_PAIRS * PAIR_BYTES;

const _: () = assert!(Geometry::suffices(RING_BYTES[0] - RING_SLOTS[0] * LINE, LARGEST_SMALL));

/// The eight cache lines that a sender keeps for one receiver, and so for one pair of engines. It holds their offset.
///
/// Line 0 has the receiver's counts, and line 3 the words that the sender reads after every send. They lie apart, so
/// that fetching one never fetches the other. The remaining lines are the slots of the two short rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair(u32);

impl Pair {
    pub fn numbered(number: u32) -> Option<Self> {
        (number < MOST_PAIRS).then(|| Self(PAIRS_START + number * PAIR_BYTES))
    }

    pub fn number(self) -> u32 {
        (self.0 - PAIRS_START) / PAIR_BYTES
    }

    pub fn extent(self) -> Extent {
        Extent { start: self.0, len: PAIR_BYTES }
    }

    /// This word is 0 while the receiver polls the ring. Otherwise it is 1 more than the doorbell bit to ring.
    #[inline(always)]
    pub fn bell(self, segment: &Segment, lane: Lane) -> &AtomicU32 {
        segment.u32_at(self.0 + 3 * LINE + 4 * lane as u32)
    }

    /// This word has a bit for each of the sender's `Waiter`s that wants to be woken when there is room.
    #[inline(always)]
    pub fn stalled(self, segment: &Segment, lane: Lane) -> &AtomicU32 {
        segment.u32_at(self.0 + 3 * LINE + 8 + 4 * lane as u32)
    }

    /// It is not 0 once the sender has given up on the receiver, which must then leave the sender's memory alone.
    pub fn fetches_forbidden(self, segment: &Segment) -> &AtomicU32 {
        segment.u32_at(self.0 + 3 * LINE + 16)
    }

    pub fn short_ring(self, lane: Lane) -> Geometry {
        let (first_line, slots) = [(4, 4), (1, 2)][lane as usize];
        let (first_slot, consumed) = (self.0 + first_line * LINE, self.0 + 4 * lane as u32);
        Geometry { first_slot, slots, consumed, largest: LARGEST_INLINE, area: Extent::default() }
    }

    pub fn private_ring(self, lane: Lane, number: u32) -> Geometry {
        let (Extent { start, len }, slots) = (ring_extent(lane, number), RING_SLOTS[lane as usize]);
        let area = Extent { start: start + slots * LINE, len: len - slots * LINE };
        let largest = [LARGEST_SMALL, LARGEST_INLINE][lane as usize];
        Geometry { first_slot: start, slots, largest, area, ..self.short_ring(lane) }
    }

    /// The ring whose first slot lies there, if one does.
    pub fn ring_at(self, lane: Lane, first_slot: u32) -> Option<Geometry> {
        let private = (0..RINGS).map(|number| self.private_ring(lane, number));
        private.chain([self.short_ring(lane)]).find(|ring| ring.first_slot == first_slot)
    }
}

pub fn ring_extent(lane: Lane, number: u32) -> Extent {
    let len = RING_BYTES[lane as usize];
    Extent { start: RING_STARTS[lane as usize] + number * len, len }
}

impl Segment {
    #[inline(always)]
    pub fn bytes(&self, Extent { start, len }: Extent) -> Option<Span> {
        self.span().part(start as usize, len as usize)
    }

    /// The offset is not checked, because the address is only for prefetching.
    #[inline(always)]
    pub fn address_of(&self, offset: u32) -> *const u8 {
        self.span().start().wrapping_add(offset as usize)
    }

    #[inline(always)]
    pub fn each_line(&self, extent: Extent, hint: impl Fn(*const u8)) {
        (extent.start..extent.end()).step_by(LINE as usize).for_each(|at| hint(self.address_of(at)));
    }
}

impl Memory for Segment {
    #[inline(always)]
    fn header(&self, offset: u32, order: Ordering) -> u64 {
        self.u64_at(offset).load(order)
    }

    #[inline(always)]
    fn set_header(&self, offset: u32, header: u64, order: Ordering) {
        self.u64_at(offset).store(header, order);
    }

    #[inline(always)]
    fn count(&self, offset: u32, order: Ordering) -> u32 {
        self.u32_at(offset).load(order)
    }

    #[inline(always)]
    fn set_count(&self, offset: u32, count: u32, order: Ordering) {
        self.u32_at(offset).store(count, order);
    }
}
