//! Owned memory that safe code may take a `Span` of, because such a span is harmless once its owner has gone.
#![allow(unsafe_code)]

use super::error::{Error, Result, Status};
use super::heap::{Heap, WARM_BYTES, discard};
use super::span::Span;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use std::os::fd::AsFd;

/// Sizes are rounded up to a power of two, so that there are few heaps. Pages that are never touched cost no memory.
fn rounded(len: usize, smallest: usize) -> Result<usize> {
    len.max(smallest).checked_next_power_of_two().ok_or_else(|| Status::NoMemory.into())
}

/// Private bytes. They are aligned to a cache line, and to a page if they fill one.
#[derive(Debug)]
pub struct Storage(Span);

impl Storage {
    fn heap_for(len: usize) -> Result<Heap> {
        rounded(len, super::cpu::CACHE_LINE).map(Heap::Bytes)
    }

    /// The bytes are initialised, but may hold anything.
    pub fn try_new(len: usize) -> Result<Self> {
        let start = Self::heap_for(len)?.take()?;
        #[cfg(test)]
        tests::HELD.set(tests::HELD.get() + len as isize);
        // SAFETY: the piece holds `len` bytes, stays mapped for ever, and is only ever used through spans.
        Ok(Self(unsafe { Span::new(start, len) }))
    }

    pub fn try_zeroed(len: usize) -> Result<Self> {
        let storage = Self::try_new(len)?;
        let start = storage.0.start();
        // SAFETY: the piece is ours, and a long one is made of whole pages.
        unsafe {
            if len <= WARM_BYTES || !discard(start.addr()..start.addr() + len) {
                start.write_bytes(0, len);
            }
        }
        Ok(storage)
    }

    /// As `try_new`, but running out of memory is a panic. So it is for `zeroed` and `copy_of`.
    pub fn new(len: usize) -> Self {
        Self::try_new(len).expect("memory is left")
    }

    pub fn zeroed(len: usize) -> Self {
        Self::try_zeroed(len).expect("memory is left")
    }

    pub fn copy_of(source: Span) -> Self {
        let storage = Self::new(source.len());
        storage.0.append(source);
        storage
    }

    #[inline(always)]
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        #[cfg(test)]
        tests::HELD.set(tests::HELD.get() - self.0.len() as isize);
        // SAFETY: `try_new` took the piece from this heap.
        unsafe { Self::heap_for(self.0.len()).expect("it was made").give_back(self.0.start()) };
    }
}

/// A file that is mapped for sharing. Dropping it lets go of the file but keeps the addresses for other files, so a
/// span that outlives it either faults or reaches another such file.
pub struct MappedFile {
    bytes: Span,
    heap: Heap,
}

// SAFETY: the memory is reached only through spans, and each thread can have its own.
unsafe impl Sync for MappedFile {}

impl MappedFile {
    /// Touching a byte beyond the file's end raises SIGBUS, so the caller should check its size and its seals.
    pub fn new(file: impl AsFd, len: usize) -> Result<Self> {
        let heap = Heap::Reserved(rounded(len, rustix::param::page_size())?);
        let (start, rights) = (heap.take()?, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the addresses are reserved for this. After a failure they may be unmapped, so they are not reused.
        unsafe {
            mmap(start.cast(), len, rights, MapFlags::SHARED | MapFlags::FIXED, file, 0)
                .map_err(|errno| Error::system("map shared memory", errno))?;
            Ok(Self { bytes: Span::new(start, len), heap })
        }
    }

    #[inline(always)]
    pub fn span(&self) -> Span {
        self.bytes
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        let (start, flags) = (self.bytes.start(), MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: this replaces our own mapping by the reservation that was there before it.
        unsafe {
            if mmap_anonymous(start.cast(), self.bytes.len(), ProtFlags::empty(), flags).is_ok() {
                self.heap.give_back(start);
            }
        }
    }
}

#[cfg(test)]
pub mod tests;
