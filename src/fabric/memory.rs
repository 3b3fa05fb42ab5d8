//! The application's buffers, as the engine takes them.

use super::abi::*;
use crate::base::buffer::Buffer;
use crate::base::layout::Packer;
use crate::base::span::Span;
use arrayvec::ArrayVec;
use std::ffi::c_void;

pub const MOST_SEGMENTS: usize = 16;
pub const LARGEST_MESSAGE: usize = isize::MAX as usize;

/// A list of buffers. Those that are left lose their bytes as they are moved.
pub struct List {
    segments: ArrayVec<Span, MOST_SEGMENTS>,
    next: usize,
}

impl List {
    fn take(&mut self, most: usize) -> Option<Span> {
        let segment = self.segments.get_mut(self.next).filter(|_| most > 0)?;
        let part = segment.take(most);
        *segment = segment.skip(most);
        self.next += usize::from(segment.len() == 0);
        Some(part)
    }
}

impl Packer for List {
    fn pack(&mut self, mut room: Span) {
        while let Some(part) = self.take(room.len()) {
            room = room.append(part);
        }
    }

    fn unpack(&mut self, mut data: Span) {
        while let Some(part) = self.take(data.len()) {
            part.append(data.take(part.len()));
            data = data.skip(part.len());
        }
    }
}

/// The memory of one operation. It may move while the engine uses its `buffer`, but must not be dropped.
pub enum Memory {
    Flat(Span),
    List(Box<List>),
    /// The copy of an injected buffer.
    Copy(Vec<u8>),
}

/// # Safety
/// As for `Span::new`, unless the pointer is NULL.
#[inline(always)]
pub unsafe fn span(start: *const c_void, len: usize) -> Outcome<Span> {
    require(len <= LARGEST_MESSAGE, FI_EMSGSIZE)?;
    require(!start.is_null() || len == 0, FI_EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { Span::new(start.cast(), len) })
}

impl Memory {
    pub const EMPTY: Self = Self::Flat(Span::EMPTY);

    /// # Safety
    /// As for `span`.
    #[inline(always)]
    pub unsafe fn flat(start: *const c_void, len: usize) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        unsafe { span(start, len) }.map(Self::Flat)
    }

    /// # Safety
    /// The list must be NULL or that long, and each of its buffers be as for `span`.
    #[inline]
    pub unsafe fn list(list: *const libc::iovec, count: usize) -> Outcome<Self> {
        require(count <= MOST_SEGMENTS && (!list.is_null() || count == 0), FI_EINVAL)?;
        // SAFETY: the caller's promise.
        let segment = |at| unsafe { span((*list.add(at)).iov_base, (*list.add(at)).iov_len) };
        match count {
            0 => Ok(Self::EMPTY),
            1 => segment(0).map(Self::Flat),
            _ => {
                let segments: ArrayVec<_, MOST_SEGMENTS> = (0..count).map(segment).collect::<Outcome<_>>()?;
                let len = segments.iter().fold(0usize, |len, segment| len.saturating_add(segment.len()));
                require(len <= LARGEST_MESSAGE, FI_EMSGSIZE)?;
                Ok(Self::List(Box::new(List { segments, next: 0 })))
            }
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Flat(span) => span.len(),
            Self::List(list) => list.segments.iter().map(|segment| segment.len()).sum(),
            Self::Copy(bytes) => bytes.len(),
        }
    }

    /// The segments of a list.
    pub fn segments(&self) -> &[Span] {
        if let Self::List(list) = self { &list.segments } else { &[] }
    }

    /// # Safety
    /// The memory must be kept, and otherwise left alone, until the engine has finished with the buffer.
    #[inline(always)]
    pub unsafe fn buffer(&mut self) -> Buffer {
        let len = self.len();
        match self {
            Self::Flat(span) => Buffer::Flat(*span),
            // SAFETY: the caller's promise, and the list lies on the heap.
            Self::List(list) => unsafe { Buffer::scattered(&mut **list, len) },
            // SAFETY: as above.
            Self::Copy(bytes) => unsafe { Span::new(bytes.as_mut_ptr(), len) }.into(),
        }
    }
}

/// The copies of injected data that the engine could not take at once.
#[derive(Default)]
pub struct Copies {
    bytes: usize,
    spare: Vec<Vec<u8>>,
}

impl Copies {
    /// Beyond this, callers are told to try again.
    const MOST_BYTES: usize = 16 << 20;
    /// What a copy costs besides its data, in records here and in the engine.
    const OVERHEAD: usize = 384;
    const MOST_SPARE: usize = 64;

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn make(&mut self, memory: Memory) -> Outcome<Memory> {
        require(self.bytes < Self::MOST_BYTES, FI_EAGAIN)?;
        let mut bytes = self.spare.pop().unwrap_or_default();
        let flat = if let Memory::Flat(span) = memory { Some(span) } else { None };
        flat.iter().chain(memory.segments()).for_each(|segment| segment.push_onto(&mut bytes));
        self.bytes += bytes.len() + Self::OVERHEAD;
        Ok(Memory::Copy(bytes))
    }

    #[inline(always)]
    pub fn release(&mut self, memory: Memory) {
        if let Memory::Copy(mut bytes) = memory {
            self.bytes -= bytes.len() + Self::OVERHEAD;
            bytes.clear();
            self.spare.extend((self.spare.len() < Self::MOST_SPARE).then_some(bytes));
        }
    }
}
