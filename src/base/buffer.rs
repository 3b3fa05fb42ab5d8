//! The host's memory for one message, whether it is contiguous or not.
#![allow(unsafe_code)]

use super::layout::Packer;
use super::span::Span;
use std::ptr::NonNull;

#[derive(Clone, Copy)]
pub enum Buffer {
    Flat(Span),
    /// Non-contiguous memory. Its bytes must be moved in order and only once, because the packer remembers its
    /// position.
    Scattered(Scattered),
}

#[derive(Clone, Copy)]
pub struct Scattered {
    packer: NonNull<dyn Packer>,
    len: usize,
}

// SAFETY: whoever made the buffer vouched for the packer on every thread.
unsafe impl Send for Scattered {}

impl From<Span> for Buffer {
    #[inline(always)]
    fn from(span: Span) -> Self {
        Self::Flat(span)
    }
}

impl Buffer {
    pub const EMPTY: Self = Self::Flat(Span::EMPTY);

    /// # Safety
    /// While the buffer or any part of it is in use, the packer must stay where it is, and nothing else may use it.
    /// The packer must not keep the spans that it is given, or write to the data that it unpacks.
    pub unsafe fn scattered(packer: &mut (dyn Packer + 'static), len: usize) -> Self {
        Self::Scattered(Scattered { packer: packer.into(), len })
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Flat(span) => span.len(),
            Self::Scattered(scattered) => scattered.len,
        }
    }

    #[inline(always)]
    pub fn flat(self) -> Option<Span> {
        if let Self::Flat(span) = self { Some(span) } else { None }
    }

    /// What is left after `count` bytes, if anything.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        match self {
            Self::Flat(span) => Self::Flat(span.skip(count)),
            Self::Scattered(whole) => Self::Scattered(Scattered { len: whole.len.saturating_sub(count), ..whole }),
        }
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline(always)]
    pub fn take(self, count: usize) -> Self {
        match self {
            Self::Flat(span) => Self::Flat(span.take(count)),
            Self::Scattered(whole) => Self::Scattered(Scattered { len: whole.len.min(count), ..whole }),
        }
    }

    /// Copies all of the buffer to the front of `room`.
    #[inline(always)]
    pub fn pack(self, room: Span) {
        match self {
            Self::Flat(span) => _ = room.append(span),
            // SAFETY: the packer was vouched for.
            Self::Scattered(Scattered { mut packer, len }) => unsafe { packer.as_mut() }.pack(room.take(len)),
        }
    }

    /// Copies as much of `data` as the buffer holds to its front.
    #[inline(always)]
    pub fn unpack(self, data: Span) {
        match self {
            Self::Flat(span) => _ = span.append(data.take(span.len())),
            // SAFETY: the packer was vouched for.
            Self::Scattered(Scattered { mut packer, len }) => unsafe { packer.as_mut() }.unpack(data.take(len)),
        }
    }
}
