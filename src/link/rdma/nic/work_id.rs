//! The ids that work requests carry, by which their completions find their owner.

use crate::link::PeerIndex;

/// From the top: the peer (27 bits), whether it is a receive (1), the queue pair (4) and a number (32), which is a
/// buffer's index, or the count of requests posted on the queue pair.
#[derive(Clone, Copy)]
pub struct WorkId(pub u64);

const RECEIVE: u64 = 1 << 36;

impl WorkId {
    pub fn base(peer: PeerIndex, qp: usize) -> Self {
        Self((peer as u64) << 37 | (qp as u64) << 32)
    }

    #[inline(always)]
    pub fn of_send(self, count: u32) -> u64 {
        self.0 | u64::from(count)
    }

    pub fn of_receive(self, index: u16) -> u64 {
        self.0 | RECEIVE | u64::from(index)
    }

    pub fn peer(self) -> PeerIndex {
        (self.0 >> 37) as usize
    }

    pub fn is_receive(self) -> bool {
        self.0 & RECEIVE != 0
    }

    pub fn qp(self) -> usize {
        (self.0 >> 32) as usize & 15
    }

    pub fn number(self) -> u32 {
        self.0 as u32
    }
}
