//! The queue from one sender to one receiver: which bytes a fragment gets, and when they are free again.
//!
//! Every fragment takes one slot of one cache line, which begins with a header word. A fragment that fits follows its
//! header in the same line. A longer one goes to the ring's circular area, or to a buffer that the caller has found.
//! Each header has a lap bit, which flips each time the ring wraps. The consumer never writes a header and payload
//! never lands on one, so that bit alone says whether a header is new.
//!
//! A queue can move from one ring to another. The producer says so in a slot of the old ring, which the consumer reads
//! in its turn, so order holds without any handshake.
//!
//! This file only computes offsets. It reaches the memory through the `Memory` trait, so that loom can check it.

use crate::base::cpu::CACHE_LINE;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub const LINE: u32 = CACHE_LINE as u32;
const HEADER_BYTES: u32 = 8;
pub const LARGEST_INLINE: u32 = LINE - HEADER_BYTES;
const MOST_SLOTS: usize = 128;
/// The consumer reports what it has consumed once an eighth of the slots, or this many bytes, have gathered.
const REPORT_BYTES: u32 = 4096;

/// The tag of a record that is not a fragment, but says that the queue continues in the ring at the record's offset.
pub const MOVE: u16 = 0x200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub start: u32,
    pub len: u32,
}

impl Extent {
    pub const fn end(self) -> u32 {
        self.start + self.len
    }
}

/// Where a ring's parts lie in the sender's segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub first_slot: u32,
    /// The number of slots, which is a power of two up to `MOST_SLOTS`.
    pub slots: u32,
    /// The offset of the word in which the consumer reports how many of the queue's records it has consumed.
    pub consumed: u32,
    /// The longest fragment that the ring itself has room for.
    pub largest: u32,
    /// The circular area, for fragments that are too long for their slot. It is shorter than 32 KiB.
    pub area: Extent,
}

impl Geometry {
    #[inline(always)]
    fn slot(&self, position: u32) -> usize {
        (position & (self.slots - 1)) as usize % MOST_SLOTS
    }

    #[inline(always)]
    fn slot_offset(&self, position: u32) -> u32 {
        self.first_slot + (position & (self.slots - 1)) * LINE
    }

    /// The lap bit for this position. It is 1 on the first lap, because a ring starts as zeros.
    #[inline(always)]
    fn lap(&self, position: u32) -> u64 {
        u64::from(position & self.slots == 0)
    }

    /// Whether an area always has room for a fragment of `largest` once the consumer has caught up. It must hold that
    /// fragment and what the consumer has not yet reported, twice over because wrapping can waste as much again.
    pub const fn suffices(area_len: u32, largest: u32) -> bool {
        area_len >= 2 * (largest + LINE + REPORT_BYTES)
    }
}

/// The words that the two ends share, by their offsets.
pub trait Memory {
    fn header(&self, offset: u32, order: Ordering) -> u64;
    fn set_header(&self, offset: u32, header: u64, order: Ordering);
    fn count(&self, offset: u32, order: Ordering) -> u32;
    fn set_count(&self, offset: u32, count: u32, order: Ordering);
}

/// What a header says. From bit 0: lap (1 bit), tag (15), length (24), offset in the segment (24).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub tag: u16,
    pub len: u32,
    pub offset: u32,
}

impl Record {
    #[inline(always)]
    fn encode(self, lap: u64) -> u64 {
        lap | u64::from(self.tag) << 1 | u64::from(self.len) << 16 | u64::from(self.offset) << 40
    }

    #[inline(always)]
    fn decode(header: u64) -> Self {
        Self { tag: header as u16 >> 1, len: (header >> 16) as u32 & 0xff_ffff, offset: (header >> 40) as u32 }
    }

    #[inline(always)]
    pub fn extent(self) -> Extent {
        Extent { start: self.offset, len: self.len }
    }
}

/// A circular area, handed out in order in whole lines. `taken` and `freed` count bytes and wrap.
#[derive(Default)]
struct Area {
    position: u32,
    taken: u16,
    freed: u16,
}

impl Area {
    /// How many bytes at the end a fragment would skip, and where it would start.
    #[inline(always)]
    fn place(&self, extent: Extent, len: u32) -> (u32, u32) {
        let to_end = extent.len - self.position;
        if len <= to_end { (0, self.position) } else { (to_end, 0) }
    }

    #[inline(always)]
    fn take(&mut self, extent: Extent, len: u32) -> Option<u32> {
        let len = len.next_multiple_of(LINE);
        let (skipped, position) = self.place(extent, len);
        if skipped + len > self.room(extent) {
            return None;
        }
        self.taken = self.taken.wrapping_add((skipped + len) as u16);
        self.position = position + len;
        Some(extent.start + position)
    }

    #[inline(always)]
    fn room(&self, extent: Extent) -> u32 {
        extent.len - u32::from(self.taken.wrapping_sub(self.freed))
    }
}

pub struct Producer {
    ring: Geometry,
    /// `position` counts the records written to this ring. Slots are known to be free until it reaches `limit`.
    position: u32,
    limit: u32,
    area: Area,
    /// How many records went to earlier rings.
    before: u32,
    /// The consumer's count when we last looked. Looking costs a cache miss, so it waits until room runs out.
    consumed: u32,
    /// Whether that count includes a record of this ring.
    has_followed: bool,
    /// For each slot, the area's `taken` just after its fragment. The area is free up to there once that is consumed.
    taken_by: [u16; MOST_SLOTS],
}

impl Producer {
    pub fn new(ring: Geometry) -> Self {
        let (position, area, before, consumed, has_followed) = Default::default();
        Self { ring, position, limit: ring.slots, area, before, consumed, has_followed, taken_by: [0; MOST_SLOTS] }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Geometry {
        &self.ring
    }

    /// How many records the queue has had. It wraps.
    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        self.before.wrapping_add(self.position)
    }

    /// How many records are not known to have been consumed.
    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        self.sequence().wrapping_sub(self.consumed)
    }

    /// Whether the consumer is known to have got as far as this `sequence`, which must be a recent one.
    #[inline(always)]
    pub fn has_consumed(&self, sequence: u32) -> bool {
        self.sequence().wrapping_sub(sequence) >= self.in_flight()
    }

    #[inline(always)]
    pub fn free_slots(&self) -> u32 {
        self.limit.wrapping_sub(self.position)
    }

    /// Returns the offset for the bytes of a fragment that needs no buffer, if there is room. `publish` must follow.
    #[inline(always)]
    pub fn reserve(&mut self, memory: &impl Memory, len: u32) -> Option<u32> {
        if let Some(offset) = self.reserve_known_room(len) {
            return Some(offset);
        }
        self.look_for_room(memory);
        self.reserve_known_room(len)
    }

    #[inline(always)]
    pub fn reserve_known_room(&mut self, len: u32) -> Option<u32> {
        let slot = self.free_slot(0)?;
        if len <= LARGEST_INLINE { Some(slot + HEADER_BYTES) } else { self.area.take(self.ring.area, len) }
    }

    /// The offset of the slot that lies `ahead` slots after the next, if it is known to be free.
    #[inline(always)]
    pub fn free_slot(&self, ahead: u32) -> Option<u32> {
        (ahead < self.free_slots()).then(|| self.ring.slot_offset(self.position.wrapping_add(ahead)))
    }

    #[inline]
    pub fn look_for_room(&mut self, memory: &impl Memory) {
        // Acquire pairs with `Consumer::report`: the consumer has finished reading what we are about to overwrite.
        let consumed = memory.count(self.ring.consumed, Acquire);
        // A count outside what is in flight is ignored, so a faulty peer can only stall its own queue.
        if !(1..=self.in_flight()).contains(&consumed.wrapping_sub(self.consumed)) {
            return;
        }
        self.consumed = consumed;
        self.has_followed |= self.in_flight() < self.position;
        if self.has_followed {
            let passed = consumed.wrapping_sub(self.before);
            self.limit = passed.wrapping_add(self.ring.slots);
            self.area.freed = self.taken_by[self.ring.slot(passed.wrapping_sub(1))];
        }
    }

    /// Makes a record visible to the consumer. A slot must be free.
    #[inline(always)]
    pub fn publish(&mut self, memory: &impl Memory, record: Record) {
        let position = self.position;
        // Release pairs with `Consumer::peek`.
        memory.set_header(self.ring.slot_offset(position), record.encode(self.ring.lap(position)), Release);
        self.taken_by[self.ring.slot(position)] = self.area.taken;
        self.position = position.wrapping_add(1);
    }

    /// Whether the consumer is known to have left the ring before this one, which may then be used again.
    pub fn has_left_last_ring(&self) -> bool {
        self.has_followed || self.consumed == self.before
    }

    /// Moves the queue to a ring that no consumer is reading. Returns `false` if it must wait for a slot, or for the
    /// consumer to follow the previous move.
    pub fn move_to(&mut self, memory: &impl Memory, ring: Geometry) -> bool {
        let may_move = self.free_slots() > 0 && self.has_left_last_ring();
        if may_move {
            (0..ring.slots).for_each(|slot| memory.set_header(ring.slot_offset(slot), 0, Relaxed));
            self.publish(memory, Record { tag: MOVE, len: 0, offset: ring.first_slot });
            *self = Self { before: self.sequence(), consumed: self.consumed, ..Self::new(ring) };
        }
        may_move
    }

    /// Predicts where the next fragments of `len` will lie, for prefetching: at most `bytes`, and not past the area's
    /// end.
    pub fn room_ahead(&mut self, memory: &impl Memory, len: u32, bytes: u32) -> Extent {
        let area = self.ring.area;
        if self.area.room(area) < bytes + len {
            self.look_for_room(memory);
        }
        let (skipped, position) = self.area.place(area, len);
        let len = bytes.min(self.area.room(area).saturating_sub(skipped)).min(area.len - position);
        Extent { start: area.start + position, len }
    }
}

pub struct Consumer {
    ring: Geometry,
    /// How many records of this ring have been taken, and how many of them reported.
    position: u32,
    reported: u32,
    /// How many records earlier rings had.
    before: u32,
    /// The bytes consumed since the last report. Each fragment counts as at least `least_weight`, so that slots are
    /// reported in time too.
    unreported: u32,
    least_weight: u32,
}

impl Consumer {
    pub fn new(ring: Geometry) -> Self {
        Self { ring, position: 0, reported: 0, before: 0, unreported: 0, least_weight: REPORT_BYTES * 8 / ring.slots }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Geometry {
        &self.ring
    }

    /// The oldest record that has not been taken. The peer wrote its fields, so they must be checked.
    #[inline(always)]
    pub fn peek(&self, memory: &impl Memory) -> Option<Record> {
        let header = memory.header(self.ring.slot_offset(self.position), Acquire);
        (header & 1 == self.ring.lap(self.position)).then(|| Record::decode(header))
    }

    /// Moves past the fragment that `peek` gave. Its bytes stay ours until `report`.
    #[inline(always)]
    pub fn take(&mut self, len: u32) {
        self.position = self.position.wrapping_add(1);
        // A buffer from outside the ring may be wanted for another receiver, so it goes back at once.
        self.unreported += if len > self.ring.largest { REPORT_BYTES } else { (len + LINE).max(self.least_weight) };
    }

    /// Moves past the `MOVE` that `peek` gave, into the ring that it names. A report must follow.
    pub fn follow(&mut self, ring: Geometry) {
        *self = Self { before: self.before.wrapping_add(self.position).wrapping_add(1), ..Self::new(ring) };
    }

    /// Takes up to `most` fragments that lie in their slots and have this tag, giving `each` their records.
    #[inline(always)]
    pub fn take_inline_run(&mut self, memory: &impl Memory, tag: u16, most: u32, mut each: impl FnMut(Record)) {
        let (ring, first) = (self.ring, self.position);
        let mut count = 0;
        while count < most {
            let position = first.wrapping_add(count);
            let slot = ring.slot_offset(position);
            let header = memory.header(slot, Acquire);
            let record = Record { tag, len: Record::decode(header).len & (LINE - 1), offset: slot + HEADER_BYTES };
            if header != record.encode(ring.lap(position)) || record.len > LARGEST_INLINE {
                break;
            }
            each(record);
            count += 1;
        }
        self.position = first.wrapping_add(count);
        self.unreported += count * self.least_weight;
    }

    #[inline(always)]
    pub fn owes_report(&self) -> bool {
        self.unreported >= REPORT_BYTES
    }

    #[inline(always)]
    pub fn is_worth_a_report(&self) -> bool {
        self.unreported >= REPORT_BYTES / 4
    }

    /// The offsets of the slots at these distances after the next.
    #[inline(always)]
    pub fn coming_slots(&self, ahead: std::ops::Range<u32>) -> impl Iterator<Item = u32> {
        ahead.map(|at| self.ring.slot_offset(self.position.wrapping_add(at)))
    }

    pub fn unreported_slots(&self) -> impl Iterator<Item = u32> {
        (0..self.position.wrapping_sub(self.reported)).map(|at| self.ring.slot_offset(self.reported.wrapping_add(at)))
    }

    /// Gives the producer back all that has been taken.
    #[inline(always)]
    pub fn report(&mut self, memory: &impl Memory) {
        (self.reported, self.unreported) = (self.position, 0);
        memory.set_count(self.ring.consumed, self.before.wrapping_add(self.position), Release);
    }
}

#[cfg(test)]
mod tests;
