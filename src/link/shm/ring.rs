//! The single-producer ring: which bytes a fragment gets, and when they are free again.
//!
//! Every fragment takes one slot of one cache line, which begins with a header word. A fragment that fits follows its
//! header in the same line; a longer one goes to one of two circular areas. The consumer never writes a header and
//! payload never lands on a header, so a header's lap count alone says whether it is new.
//! This file computes offsets only. The memory is behind `Control`, which is also how loom gets in.

use crate::base::cpu::CACHE_LINE;
use std::sync::atomic::Ordering::{self, Acquire, Release};

pub const LINE: u32 = CACHE_LINE as u32;
const HEADER_BYTES: u32 = 8;
pub const LARGEST_INLINE: u32 = LINE - HEADER_BYTES;
const MOST_SLOTS: usize = 128;
/// The consumer reports what it has consumed once an eighth of the slots, or this many bytes, have gathered.
pub const REPORT_BYTES: u32 = 4096;

#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub start: u32,
    pub len: u32,
}

impl Extent {
    pub const fn end(self) -> u32 {
        self.start + self.len
    }
}

/// Where a ring's parts lie in its channel.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub first_slot: u32,
    /// A power of two, up to `MOST_SLOTS`.
    pub slots: u32,
    /// Fragments up to this size use the small area, so that a peer that sends only those never touches the bulk.
    pub largest_small: u32,
    pub small: Extent,
    pub bulk: Extent,
}

impl Geometry {
    #[inline(always)]
    fn slot(&self, sequence: u32) -> u32 {
        sequence & (self.slots - 1)
    }

    #[inline(always)]
    fn slot_offset(&self, sequence: u32) -> u32 {
        self.first_slot + self.slot(sequence) * LINE
    }

    #[inline(always)]
    pub fn is_bulk(&self, len: u32) -> bool {
        len > self.largest_small
    }

    /// What a fragment counts for at least, in bytes, towards the consumer's next report.
    #[inline(always)]
    fn least_weight(&self) -> u32 {
        REPORT_BYTES * 8 / self.slots
    }

    /// Differs from the lap before, and on the first lap from the zero that memory starts with.
    #[inline(always)]
    fn lap(&self, sequence: u32) -> u64 {
        u64::from(sequence & self.slots == 0)
    }

    /// Whether an area always finds room for a fragment of `largest` once the consumer has caught up: wrapping
    /// can waste as much again, and the same goes for what the consumer has not yet reported.
    pub const fn suffices(area: Extent, largest: u32) -> bool {
        area.len >= 2 * (largest + LINE + REPORT_BYTES)
    }
}

/// A ring's shape, and the words that its two ends share. The shape is asked for each time so that it stays a constant.
pub trait Control {
    fn geometry(&self) -> &Geometry;
    fn header(&self, offset: u32, order: Ordering) -> u64;
    fn set_header(&self, offset: u32, header: u64, order: Ordering);
    fn consumed(&self, order: Ordering) -> u32;
    fn set_consumed(&self, count: u32, order: Ordering);
}

/// What a header says. From bit 0: lap (1 bit), tag (15), length (24), offset in the channel (24).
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
}

/// A circular area, handed out in order in whole lines. `taken` and `freed` count bytes and wrap.
struct Area {
    extent: Extent,
    position: u32,
    taken: u32,
    freed: u32,
}

impl Area {
    /// How many bytes at the end a fragment would skip, and where it would start.
    #[inline(always)]
    fn place(&self, len: u32) -> (u32, u32) {
        let to_end = self.extent.len - self.position;
        if len <= to_end { (0, self.position) } else { (to_end, 0) }
    }

    #[inline(always)]
    fn take(&mut self, len: u32) -> Option<u32> {
        let len = len.next_multiple_of(LINE);
        let (skipped, position) = self.place(len);
        if skipped + len > self.room() {
            return None;
        }
        self.taken = self.taken.wrapping_add(skipped + len);
        self.position = position + len;
        Some(self.extent.start + position)
    }

    #[inline(always)]
    fn room(&self) -> u32 {
        self.extent.len - self.taken.wrapping_sub(self.freed)
    }
}

pub struct Producer {
    sequence: u32,
    /// The consumer's count when we last looked. Looking costs a cache miss, so it waits until room runs out.
    consumed: u32,
    /// Small, then bulk.
    areas: [Area; 2],
    /// For each slot, both areas' `taken` as of its fragment: what is free once that is consumed.
    taken_by: [[u32; 2]; MOST_SLOTS],
}

impl Producer {
    pub fn new(geometry: &Geometry) -> Self {
        let areas = [geometry.small, geometry.bulk].map(|extent| Area { extent, position: 0, taken: 0, freed: 0 });
        Self { sequence: 0, consumed: 0, areas, taken_by: [[0; 2]; MOST_SLOTS] }
    }

    /// The offset for a fragment's bytes, if there is room. `publish` must follow.
    #[inline(always)]
    pub fn reserve(&mut self, control: &impl Control, len: u32) -> Option<u32> {
        if let Some(offset) = self.reserve_known_room(control.geometry(), len) {
            return Some(offset);
        }
        self.look_for_room(control);
        self.reserve_known_room(control.geometry(), len)
    }

    #[inline(always)]
    pub fn reserve_known_room(&mut self, geometry: &Geometry, len: u32) -> Option<u32> {
        let slot = self.free_slot(geometry, 0)?;
        if len <= LARGEST_INLINE {
            Some(slot + HEADER_BYTES)
        } else {
            self.areas[usize::from(geometry.is_bulk(len))].take(len)
        }
    }

    /// The offset of the slot so far after the next, if it is known to be free.
    #[inline(always)]
    pub fn free_slot(&self, geometry: &Geometry, ahead: u32) -> Option<u32> {
        let sequence = self.sequence.wrapping_add(ahead);
        (sequence.wrapping_sub(self.consumed) < geometry.slots).then(|| geometry.slot_offset(sequence))
    }

    #[inline]
    fn look_for_room(&mut self, control: &impl Control) {
        // Acquire pairs with `Consumer::report`: the consumer has finished reading what we are about to overwrite.
        let consumed = control.consumed(Acquire);
        // A count outside what is in flight is ignored, so a faulty peer can only stall its own ring.
        if (1..=self.sequence.wrapping_sub(self.consumed)).contains(&consumed.wrapping_sub(self.consumed)) {
            self.consumed = consumed;
            let [small, bulk] = self.taken_by[control.geometry().slot(consumed.wrapping_sub(1)) as usize];
            (self.areas[0].freed, self.areas[1].freed) = (small, bulk);
        }
    }

    #[inline(always)]
    pub fn publish(&mut self, control: &impl Control, record: Record) {
        let (geometry, sequence) = (control.geometry(), self.sequence);
        // Release pairs with `Consumer::peek`.
        control.set_header(geometry.slot_offset(sequence), record.encode(geometry.lap(sequence)), Release);
        self.taken_by[geometry.slot(sequence) as usize] = [self.areas[0].taken, self.areas[1].taken];
        self.sequence = sequence.wrapping_add(1);
    }

    /// Up to `bytes` of the free room that further fragments of `len` would get, as far as the area's end.
    pub fn room_ahead(&mut self, control: &impl Control, len: u32, bytes: u32) -> Extent {
        let which = usize::from(control.geometry().is_bulk(len));
        if self.areas[which].room() < bytes + len {
            self.look_for_room(control);
        }
        let area = &self.areas[which];
        let (skipped, position) = area.place(len);
        let len = bytes.min(area.room().saturating_sub(skipped)).min(area.extent.len - position);
        Extent { start: area.extent.start + position, len }
    }
}

#[derive(Default)]
pub struct Consumer {
    sequence: u32,
    reported: u32,
    /// Bytes consumed and not reported.
    unreported: u32,
}

impl Consumer {
    /// The oldest fragment that has not been taken. Its fields are the peer's word and need checking.
    #[inline(always)]
    pub fn peek(&self, control: &impl Control) -> Option<Record> {
        let geometry = control.geometry();
        let header = control.header(geometry.slot_offset(self.sequence), Acquire);
        (header & 1 == geometry.lap(self.sequence)).then(|| Record::decode(header))
    }

    /// Moves past the fragment that `peek` gave. Its bytes stay ours until `report`.
    #[inline(always)]
    pub fn take(&mut self, geometry: &Geometry, len: u32) {
        self.sequence = self.sequence.wrapping_add(1);
        self.unreported += (len + LINE).max(geometry.least_weight());
    }

    /// Takes up to `most` fragments that lie in their slots and have this tag, giving `each` their records.
    #[inline(always)]
    pub fn take_inline_run(&mut self, control: &impl Control, tag: u16, most: u32, mut each: impl FnMut(Record)) {
        let (geometry, first) = (control.geometry(), self.sequence);
        let mut count = 0;
        while count < most {
            let sequence = first.wrapping_add(count);
            let slot = geometry.slot_offset(sequence);
            let header = control.header(slot, Acquire);
            let record = Record { tag, len: Record::decode(header).len & (LINE - 1), offset: slot + HEADER_BYTES };
            if header != record.encode(geometry.lap(sequence)) || record.len > LARGEST_INLINE {
                break;
            }
            each(record);
            count += 1;
        }
        self.sequence = first.wrapping_add(count);
        self.unreported += count * geometry.least_weight();
    }

    #[inline(always)]
    pub fn owes_report(&self) -> bool {
        self.unreported >= REPORT_BYTES
    }

    #[inline(always)]
    pub fn is_worth_a_report(&self) -> bool {
        self.unreported >= REPORT_BYTES / 4
    }

    /// The offsets of the slots that lie so far after the next.
    #[inline(always)]
    pub fn coming_slots(&self, geometry: &Geometry, ahead: std::ops::Range<u32>) -> impl Iterator<Item = u32> {
        ahead.map(|at| geometry.slot_offset(self.sequence.wrapping_add(at)))
    }

    pub fn unreported_slots(&self, geometry: &Geometry) -> impl Iterator<Item = u32> {
        (0..self.sequence.wrapping_sub(self.reported)).map(|at| geometry.slot_offset(self.reported.wrapping_add(at)))
    }

    /// Gives the producer back all that has been taken.
    #[inline(always)]
    pub fn report(&mut self, control: &impl Control) {
        (self.reported, self.unreported) = (self.sequence, 0);
        control.set_consumed(self.sequence, Release);
    }
}

#[cfg(test)]
mod tests;
