//! Claiming cache lines: prefetching them for writing, which takes them out of the receiver's cache.
//!
//! A sender does this in idle polls for the room that its next burst will use. The burst's stores then hit its own
//! cache instead of each waiting for the other core. It pays only on some processors.

use super::ring::Extent;
use super::segment::Segment;
use crate::base::cpu;

/// The most that an idle sender claims for one burst, and the most that it claims in one poll.
const LONGEST_CLAIM: u32 = 69 << 10;
const CLAIM_PER_POLL: u32 = 1 << 10;
const UNFINISHED_CLAIM: u32 = 8 << 10;

/// The fragments too long for a slot that went to one queue between two idle polls.
#[derive(Clone, Copy, Default)]
pub struct Burst {
    pub bytes: u32,
    pub longest: u32,
}

#[derive(Default)]
pub struct Claims {
    burst: Burst,
    last_burst: Burst,
    unclaimed: Extent,
}

impl Claims {
    #[inline(always)]
    pub fn note_sent(&mut self, len: u32) {
        self.burst = Burst { bytes: (self.burst.bytes + len).min(LONGEST_CLAIM), longest: self.burst.longest.max(len) };
    }

    /// Whether there has not been enough idle time since the last send to claim all that the next burst needs.
    pub fn are_unfinished(&self) -> bool {
        self.burst.bytes | self.unclaimed.len != 0
    }

    /// Claims a few lines of the next burst, which is expected to be like the last. Returns whether there are more.
    pub fn claim_some(&mut self, segment: &Segment, room_for: impl FnOnce(Burst) -> Extent) -> bool {
        if let burst @ Burst { bytes: 1.., .. } = std::mem::take(&mut self.burst) {
            // If the last pause was too short to claim much, as in a handshake, the bursts on either side of it count
            // as one.
            let before = std::mem::replace(&mut self.last_burst, burst);
            let before = if self.unclaimed.len >= UNFINISHED_CLAIM { before } else { Burst::default() };
            let (bytes, longest) = ((burst.bytes + before.bytes).min(LONGEST_CLAIM), burst.longest.max(before.longest));
            self.unclaimed = room_for(Burst { bytes, longest });
        }
        let Extent { start, len } = self.unclaimed;
        let step = len.min(CLAIM_PER_POLL);
        segment.each_line(Extent { start, len: step }, cpu::prefetch_for_write);
        self.unclaimed = Extent { start: start + step, len: len - step };
        step < len
    }
}
