//! The buffers for fragments that no ring holds. They belong to the sender, serve all of its peers, and have a budget.
//!
//! The pool is a row of slabs, each of 64 units and so one word of a bitmap. A buffer is an aligned run of a power of
//! two of units. The lowest free run is taken, which keeps the buffers in use few and warm.

use super::ring::{Extent, LINE};
use super::segment::{POOL_START, SEGMENT_BYTES};
use crate::base::settings::LARGEST_FRAGMENT;

/// A unit is one cache line more than a KiB, so that a payload of a power of two of bytes fits with its header.
const UNIT: u32 = 17 * LINE;
pub const SLAB_BYTES: u32 = u64::BITS * UNIT;
const MOST_SLABS: usize = (SEGMENT_BYTES - POOL_START as usize) / SLAB_BYTES as usize;
/// For runs of 1, 2, 4 and more units, a mask of the bits at which such a run may begin.
const ALIGNED: [u64; 7] =
    [!0, 0x5555_5555_5555_5555, 0x1111_1111_1111_1111, 0x0101_0101_0101_0101, 0x0001_0001_0001_0001, 1 << 32 | 1, 1];

const _: () = assert!(LARGEST_FRAGMENT <= SLAB_BYTES as usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    first: u16,
    units: u16,
}

impl Buffer {
    /// The size of the buffer that a fragment gets.
    #[inline(always)]
    pub fn size_for(len: u32) -> u32 {
        len.div_ceil(UNIT).next_power_of_two() * UNIT
    }

    /// The slab, and the bit in its word, of the buffer that begins at this offset in a segment.
    pub fn place_of(offset: u32) -> Option<(usize, u64)> {
        let first = offset.checked_sub(POOL_START)? / UNIT;
        Some(((first / u64::BITS) as usize, 1 << (first % u64::BITS)))
    }

    #[inline(always)]
    pub fn extent(self) -> Extent {
        Extent { start: POOL_START + u32::from(self.first) * UNIT, len: u32::from(self.units) * UNIT }
    }

    #[inline(always)]
    fn bits(self) -> (usize, u64) {
        (usize::from(self.first) / 64, u64::MAX >> (64 - self.units) << (self.first % 64))
    }
}

pub struct Pool {
    /// A word for each slab that may be used now, with a bit set for each free unit.
    free: Vec<u64>,
    budget: usize,
    bytes_in_use: u32,
    /// The largest buffer that was refused to a queue that had none, unless one as large has been taken since.
    starved_of: u32,
    /// Whether a queue was already starved at the last review.
    was_starved: bool,
}

impl Pool {
    pub fn new(budget: usize) -> Self {
        Self { free: vec![u64::MAX; budget], budget, bytes_in_use: 0, starved_of: 0, was_starved: false }
    }

    pub fn budget_bytes(&self) -> u32 {
        self.budget as u32 * SLAB_BYTES
    }

    #[inline(always)]
    pub fn bytes_left(&self) -> u32 {
        self.budget_bytes().saturating_sub(self.bytes_in_use)
    }

    #[inline]
    fn find(&self, size: u32) -> Option<Buffer> {
        let (units, doublings) = (size / UNIT, (size / UNIT).ilog2());
        self.free.iter().enumerate().find_map(|(slab, &word)| {
            let runs = (0..doublings).fold(word, |runs, step| runs & runs >> (1 << step)) & ALIGNED[doublings as usize];
            (runs != 0).then(|| Buffer {
                first: (slab as u32 * u64::BITS + runs.trailing_zeros()) as u16,
                units: units as u16,
            })
        })
    }

    /// The size must be from `Buffer::size_for`.
    #[inline]
    pub fn take(&mut self, size: u32) -> Option<Buffer> {
        let buffer = self.find(size)?;
        let (slab, bits) = buffer.bits();
        (self.free[slab], self.bytes_in_use) = (self.free[slab] & !bits, self.bytes_in_use + size);
        if size >= self.starved_of {
            (self.starved_of, self.was_starved) = (0, false);
        }
        Some(buffer)
    }

    #[inline]
    pub fn give_back(&mut self, buffer: Buffer) {
        let (slab, bits) = buffer.bits();
        (self.free[slab], self.bytes_in_use) = (self.free[slab] | bits, self.bytes_in_use - buffer.extent().len);
    }

    /// Predicts where the next buffers of this size will lie, for prefetching. The range is contiguous and at most
    /// `bytes` long.
    pub fn room_ahead(&self, size: u32, bytes: u32) -> Extent {
        let Some(first) = self.find(size) else { return Extent::default() };
        let is_free = |unit: &usize| self.free.get(unit / 64).is_some_and(|word| word >> (unit % 64) & 1 == 1);
        let units = (usize::from(first.first)..).take(bytes.div_ceil(UNIT) as usize).take_while(is_free).count();
        Extent { start: first.extent().start, len: bytes.min(units as u32 * UNIT) }
    }

    pub fn note_starved(&mut self, size: u32) {
        self.starved_of = self.starved_of.max(size);
    }

    pub fn is_overdrawn(&self) -> bool {
        self.free.len() > self.budget
    }

    pub fn needs_review(&self) -> bool {
        self.is_overdrawn() || self.starved_of > 0 || self.was_starved
    }

    /// This is called a few times a second. Peers that sleep or are stopped may each hold one buffer, and enough of
    /// them can hold the whole budget. So if a queue has had no buffer since the last call, the pool grows beyond the
    /// budget, until the extra slabs are idle again.
    pub fn review(&mut self) {
        let is_starved = std::mem::take(&mut self.starved_of) > 0;
        if std::mem::replace(&mut self.was_starved, is_starved) && is_starved {
            let beyond = (2 * (self.free.len() - self.budget)).max(1);
            self.free.resize((self.budget + beyond).min(MOST_SLABS), u64::MAX);
        } else {
            self.shrink();
        }
    }

    /// Drops the idle slabs beyond the budget, but not the only idle one: the next send would starve again.
    pub fn shrink(&mut self) {
        while self.is_overdrawn()
            && !self.was_starved
            && matches!(&self.free[..], [others @ .., u64::MAX] if others.contains(&u64::MAX))
        {
            self.free.pop();
        }
    }

    /// The offset in the segment after the last slab that may be used now.
    pub fn end(&self) -> u32 {
        POOL_START + self.free.len() as u32 * SLAB_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded(100))]

        #[test]
        fn buffers_fit_never_overlap_and_all_come_back(steps in prop::collection::vec((0..17u32, any::<u32>(), 0..5u8), 1..300)) {
            let (mut pool, mut held) = (Pool::new(3), Vec::<Buffer>::new());
            for (bits, random, choice) in steps {
                let len = 1 + random % (1 << bits);
                if choice < 2 && !held.is_empty() {
                    pool.give_back(held.swap_remove(random as usize % held.len()));
                } else if let ahead = pool.room_ahead(Buffer::size_for(len), len) && let Some(buffer) = pool.take(Buffer::size_for(len)) {
                    let new = buffer.extent();
                    prop_assert!((ahead.start, ahead.len) == (new.start, len) && len <= new.len && new.end() <= pool.end());
                    prop_assert!(held.iter().all(|old| old.extent().end() <= new.start || new.end() <= old.extent().start));
                    held.push(buffer);
                }
            }
            held.into_iter().for_each(|buffer| pool.give_back(buffer));
            prop_assert_eq!(std::iter::from_fn(|| pool.take(SLAB_BYTES)).count(), 3);
        }
    }
}
