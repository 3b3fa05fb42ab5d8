//! The numbers that hosts know peers by.

use crate::link::PeerIndex;

/// The low 32 bits are the peer's index. Above them lie a generation, so that a stale endpoint is caught, and the
/// `REMOTE` bit. An endpoint is never 0, and always below 2^62.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint(pub u64);

impl Endpoint {
    /// `serial` counts the peers that have ever been added.
    pub fn new(index: PeerIndex, serial: u64, is_remote: bool) -> Self {
        Self((u64::from(is_remote) * REMOTE) | (serial % GENERATIONS + 1) << 32 | index as u64)
    }

    #[inline(always)]
    pub fn index(self) -> PeerIndex {
        self.0 as u32 as usize
    }

    /// Whether it is reached through an adapter.
    #[inline(always)]
    pub fn is_remote(self) -> bool {
        self.0 & REMOTE != 0
    }
}

const GENERATIONS: u64 = (1 << 29) - 1;
const REMOTE: u64 = 1 << 61;
