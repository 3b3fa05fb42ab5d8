//! The link's own registered memory: chunks, and the pools of send buffers that are cut from them.

use crate::base::cpu::CACHE_LINE;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Registration, Remote, Sge};
use crate::link::rdma::wire::header::HEADER_BYTES;

/// The largest fragment that each class of send buffer holds.
pub const CLASSES: [usize; 5] = [496, 2 << 10, 8 << 10, (16 << 10) + 64, LARGEST_FRAGMENT];

/// What a buffer for fragments of this size takes.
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

    pub fn buffers(&self, size: usize, count: usize) -> impl Iterator<Item = Buffer> {
        (0..count).map(move |at| self.buffer(self.memory.skip(at * stride(size)).take(stride(size))))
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

#[derive(Default)]
pub struct SendBuffers {
    pub(super) idle: [Vec<Buffer>; CLASSES.len()],
    pub(super) made: [usize; CLASSES.len()],
}

impl SendBuffers {
    pub fn give_back(&mut self, buffer: Buffer) {
        self.idle[CLASSES.partition_point(|&size| stride(size) < buffer.memory.len())].push(buffer);
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.made.iter().sum::<usize>() - self.idle.iter().map(Vec::len).sum::<usize>()
    }
}
