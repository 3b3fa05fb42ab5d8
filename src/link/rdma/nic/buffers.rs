//! The link's own registered memory: chunks, and the buffers that are cut from them.

use crate::base::cpu::CACHE_LINE;
use crate::base::span::Span;
use crate::device::{Registration, Remote, Sge};
use crate::link::rdma::wire::header::HEADER_BYTES;

/// Gives the bytes that a buffer for fragments of this size takes.
pub const fn stride(size: usize) -> usize {
    (HEADER_BYTES + size).next_multiple_of(CACHE_LINE)
}

pub struct Chunk {
    pub memory: Span,
    pub registration: Registration,
}

impl Chunk {
    pub fn buffer(&self, memory: Span) -> Buffer {
        Buffer { memory, key: self.registration.local_key }
    }

    pub fn place(&self) -> Remote {
        Remote { address: self.registration.remote_start, key: self.registration.remote_key }
    }

    pub fn buffers(&self, size: usize) -> impl Iterator<Item = Buffer> {
        (0..self.memory.len() / stride(size))
            .map(move |at| self.buffer(self.memory.skip(at * stride(size)).take(stride(size))))
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub memory: Span,
    key: u32,
}

impl Buffer {
    #[inline(always)]
    pub fn sge(self, len: usize) -> Sge {
        Sge::new(self.memory.take(len), self.key)
    }
}
