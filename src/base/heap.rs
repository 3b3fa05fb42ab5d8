//! Address space that is never unmapped, and is reused only for pieces of the same size and kind.
//!
//! A `Span` has no lifetime, so it can outlive the owner of its bytes. Over this memory, such a span can spoil a
//! message, but it cannot reach a Rust object or the allocator's records: even the lists of free pieces are kept
//! elsewhere. Free pages go back to the kernel, so that a burst does not stay resident.
#![allow(unsafe_code)]

use super::error::{Error, Result};
use parking_lot::{Mutex, MutexGuard};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::param::page_size;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Once;

/// How much address space is mapped at a time for small pieces.
const MAPPING_BYTES: usize = 1 << 20;
/// How many free bytes each heap keeps resident, so that reusing them takes no system call.
pub const WARM_BYTES: usize = 512 << 10;

/// The pieces of one kind and size. Kinds never share an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heap {
    Bytes(usize),
    /// Pool blocks, whose first bytes hold bookkeeping that no span may reach.
    Blocks(usize),
    /// Inaccessible address space, to map a file over.
    Reserved(usize),
}

#[derive(Default)]
struct FreePieces {
    /// The addresses of those that keep their pages.
    warm: Vec<usize>,
    /// The start and the end of each run of the others. The whole pages in a run are not resident.
    cold: BTreeMap<usize, usize>,
}

static mut FREE: Mutex<BTreeMap<Heap, FreePieces>> = Mutex::new(BTreeMap::new());

fn lock_free_pieces() -> MutexGuard<'static, BTreeMap<Heap, FreePieces>> {
    /// Another thread of the parent may have held the lock, so a forked child starts with no free pieces.
    extern "C" fn in_forked_child() {
        // SAFETY: the child has only this thread, which is inside `fork`.
        unsafe { (&raw mut FREE).write(Mutex::new(BTreeMap::new())) };
    }
    static WATCH_FORKS: Once = Once::new();
    // SAFETY: the handler only stores to memory.
    WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) });
    let free = &raw const FREE;
    // SAFETY: only that handler writes to the static.
    unsafe { &*free }.lock()
}

impl Heap {
    pub fn piece_size(self) -> usize {
        let (Self::Bytes(size) | Self::Blocks(size) | Self::Reserved(size)) = self;
        size
    }

    /// Pieces lie side by side from the start of a page, so their size decides their alignment.
    pub fn take(self) -> Result<*mut u8> {
        let mut all = lock_free_pieces();
        let free = all.entry(self).or_default();
        if let Some(address) = free.warm.pop() {
            return Ok(with_exposed_provenance_mut(address));
        }
        let (start, end) = free.cold.pop_first().map_or_else(|| self.map_run(), Ok)?;
        if start + self.piece_size() < end {
            free.cold.insert(start + self.piece_size(), end);
        }
        Ok(with_exposed_provenance_mut(start))
    }

    /// Returns the start and the end of a new run of pieces.
    fn map_run(self) -> Result<(usize, usize)> {
        let len = (MAPPING_BYTES / self.piece_size()).max(1) * self.piece_size();
        let rights = if let Self::Reserved(_) = self { ProtFlags::empty() } else { ProtFlags::READ | ProtFlags::WRITE };
        // SAFETY: the kernel chooses an address that is not in use.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE) };
        let start = start.map_err(|errno| Error::system(&format!("allocate {} KiB", len >> 10), errno))?;
        if len <= MAPPING_BYTES {
            // SAFETY: the pages are new. Neighbouring runs could otherwise share a huge page, which one piece would fill.
            let _ = unsafe { madvise(start, len, Advice::LinuxNoHugepage) };
        }
        Ok((start.expose_provenance(), start.addr() + len))
    }

    /// # Safety
    /// The piece must have come from `take` on this heap, and be mapped as it was then.
    pub unsafe fn give_back(self, piece: *mut u8) {
        let (piece, mut all) = (piece.addr()..piece.addr() + self.piece_size(), lock_free_pieces());
        let free = all.entry(self).or_default();
        if (free.warm.len() + 1) * piece.len() <= WARM_BYTES {
            return free.warm.push(piece.start);
        }
        let before = free.cold.range(..piece.start).next_back().filter(|(_, end)| **end == piece.start);
        let start = before.map_or(piece.start, |(start, _)| *start);
        let end = free.cold.remove(&piece.end).unwrap_or(piece.end);
        free.cold.insert(start, end);
        let (up, down) = (|at: usize| at.next_multiple_of(page_size()), |at: usize| at - at % page_size());
        // SAFETY: of the pages that this piece touches, these lie wholly inside the free run.
        unsafe { discard(up(start).max(down(piece.start))..down(end).min(up(piece.end))) };
    }
}

/// Gives pages back to the kernel, after which they read as zeros. Returns `false` if the process has locked them.
///
/// # Safety
/// The pages must be a heap's, and nobody may need what they hold.
pub unsafe fn discard(pages: Range<usize>) -> bool {
    let start = with_exposed_provenance_mut(pages.start);
    // SAFETY: the pages stay mapped. The call goes through libc so that a host's memory hooks see it, because the
    // registration cache may hold these pages.
    !pages.is_empty() && unsafe { libc::madvise(start, pages.len(), libc::MADV_DONTNEED) } == 0
}
