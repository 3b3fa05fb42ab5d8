//! The host's memory regions as the adapters have registered them, and the queue pair for local atomics.

use super::buffers::Chunk;
use crate::base::span::Span;
use crate::device::{Cq, Qp};
use crate::memory::CachedRegistration;

pub struct MemoryRegion {
    pub(super) memory: Span,
    /// The region's registration on each adapter that could pin it, with the adapter's number and the rights given
    /// there.
    pub(super) references: Vec<(usize, u8, CachedRegistration)>,
    pub(super) is_device_memory: bool,
}

pub struct Loopback {
    pub(super) qp: Qp,
    pub(super) cq: Cq,
    pub(super) result: Chunk,
    /// A port that changes state, or a failure, may have stopped the queue pair.
    pub is_stale: bool,
}
