//! Whether registering a buffer costs less than copying it.

use hashbrown::HashMap;
use std::ops::Range;

/// These three are UCX's estimates: a registration's fixed cost, its cost for each byte, and that of copying a byte.
const PIN_PICOSECONDS: usize = 16_000_000;
const PIN_PICOSECONDS_A_BYTE: usize = 60;
const COPY_PICOSECONDS_A_BYTE: usize = 164;
/// From this size on, a registration pays for itself in one message.
pub const SMALLEST_ALWAYS_PINNED: usize = PIN_PICOSECONDS / (COPY_PICOSECONDS_A_BYTE - PIN_PICOSECONDS_A_BYTE);

const MOST_REMEMBERED: usize = 16 << 10;
const MOST_MISSES_BETWEEN_TRIES: u32 = 32;

/// How often each recent buffer has missed the cache. A buffer is known by its address and its rough size.
#[derive(Default)]
pub struct Misses(HashMap<(usize, u32), u32>);

impl Misses {
    /// Counts a miss, and returns whether to register the buffer now. That is so at its second miss, and then ever
    /// more rarely, as a buffer that goes on missing is released after each use or cannot be cached.
    pub fn count(&mut self, addresses: &Range<usize>) -> bool {
        let buffer = (addresses.start, addresses.len().leading_zeros());
        if self.0.len() == MOST_REMEMBERED && !self.0.contains_key(&buffer) {
            self.0.clear();
        }
        let count = self.0.entry(buffer).or_default();
        *count = count.wrapping_add(1);
        *count > 1 && (count.is_power_of_two() || count.is_multiple_of(MOST_MISSES_BETWEEN_TRIES))
    }
}
