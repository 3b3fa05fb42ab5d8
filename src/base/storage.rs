//! Owned bytes that safe code may take a `Span` of.
//!
//! A span has no lifetime, so it can outlive the owner of its bytes. These bytes are therefore never unmapped and
//! never given to the allocator. They are only ever reused as other storage, and the lists of free pieces are kept
//! elsewhere. A stale span can then spoil a message, but it cannot fault or reach a Rust object. Free pages go back
//! to the kernel, so that a burst does not stay resident.
#![allow(unsafe_code)]

use super::error::{Result, Status};
use super::span::Span;
use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::param::page_size;
use std::collections::BTreeMap;
use std::ops::Range;

const SMALLEST: usize = 64;
/// How much address space a heap of small pieces maps at a time.
const MAPPING_BYTES: usize = 1 << 20;
/// How many free bytes a heap keeps resident, so that reusing them takes no system call.
const WARM_BYTES: usize = 512 << 10;

/// Pieces of one size, whose addresses stay mapped for the life of the process.
pub(super) struct Heap {
    /// Free pieces that keep their pages.
    warm: Vec<usize>,
    /// The start and the end of each run of other free pieces. The whole pages in a run are not resident.
    cold: BTreeMap<usize, usize>,
}

impl Heap {
    pub(super) const fn new() -> Self {
        Self { warm: Vec::new(), cold: BTreeMap::new() }
    }

    /// Every call on one heap must name the same `size`.
    pub(super) fn take(&mut self, size: usize) -> Result<*mut u8> {
        let address = match self.warm.pop() {
            Some(address) => address,
            None => {
                let (start, end) = self.cold.pop_first().map_or_else(|| map_pieces(size), Ok)?;
                if start + size < end {
                    self.cold.insert(start + size, end);
                }
                start
            }
        };
        Ok(std::ptr::with_exposed_provenance_mut(address))
    }

    /// # Safety
    /// The piece must have come from `take` on this heap, with this `size`.
    pub(super) unsafe fn give_back(&mut self, piece: *mut u8, size: usize) {
        let piece = piece.addr()..piece.addr() + size;
        if (self.warm.len() + 1) * size <= WARM_BYTES {
            return self.warm.push(piece.start);
        }
        let before = self.cold.range(..piece.start).next_back().filter(|(_, end)| **end == piece.start);
        let start = before.map_or(piece.start, |(start, _)| *start);
        let end = self.cold.remove(&piece.end).unwrap_or(piece.end);
        self.cold.insert(start, end);
        // The pages that this piece touches, unless a piece in use touches them too.
        let (up, down) = (|at: usize| at.next_multiple_of(page_size()), |at: usize| at - at % page_size());
        // SAFETY: the pages hold only free pieces.
        unsafe { discard(up(start).max(down(piece.start))..down(end).min(up(piece.end))) };
    }
}

/// The start and the end of a new run of pieces.
fn map_pieces(size: usize) -> Result<(usize, usize)> {
    let (len, rights) = ((MAPPING_BYTES / size).max(1) * size, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses an address that is not in use.
    let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE) };
    let start = start.map_err(|_| Status::NoMemory)?.expose_provenance();
    Ok((start, start + len))
}

/// Gives pages back to the kernel, after which they read as zeros. That fails if the process has locked them.
///
/// # Safety
/// The pages must be a heap's, and nobody may need what they hold.
unsafe fn discard(pages: Range<usize>) -> bool {
    let start = std::ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: the pages stay mapped. The call goes through libc so that a host's memory hooks see it, because the
    // registration cache may hold these pages.
    !pages.is_empty() && unsafe { libc::madvise(start, pages.len(), libc::MADV_DONTNEED) } == 0
}

/// One heap for each power of two.
static HEAPS: [Mutex<Heap>; usize::BITS as usize] = [const { Mutex::new(Heap::new()) }; usize::BITS as usize];

/// The bytes are aligned to a cache line, and to a page if they fill one.
#[derive(Debug)]
pub struct Storage(Span);

impl Storage {
    /// The bytes are initialised, but may hold anything.
    pub fn try_new(len: usize) -> Result<Self> {
        let size = len.max(SMALLEST).checked_next_power_of_two().ok_or(Status::NoMemory)?;
        let start = HEAPS[size.ilog2() as usize].lock().take(size)?;
        // SAFETY: the piece holds `len` bytes, stays mapped for ever, and is only ever used through spans.
        Ok(Self(unsafe { Span::new(start, len) }))
    }

    /// As `try_new`, but running out of memory is a panic.
    pub fn new(len: usize) -> Self {
        Self::try_new(len).expect("no memory is left")
    }

    pub fn zeroed(len: usize) -> Self {
        let storage = Self::new(len);
        let start = storage.0.start();
        // SAFETY: the piece is ours, and a long one is made of whole pages.
        unsafe {
            if len <= WARM_BYTES || !discard(start.addr()..start.addr() + storage.size()) {
                start.write_bytes(0, len);
            }
        }
        storage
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

    fn size(&self) -> usize {
        self.0.len().max(SMALLEST).next_power_of_two()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: `try_new` took the piece from the heap of this size.
        unsafe { HEAPS[self.size().ilog2() as usize].lock().give_back(self.0.start(), self.size()) };
    }
}
