//! Shared memory with no name: it reaches a peer only as a file descriptor, and goes when its last user does.
#![allow(unsafe_code)]

use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::Resource;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A mapping of `LEN` bytes, which lasts until its last clone is dropped.
#[derive(Clone)]
pub struct Mapping<const LEN: usize> {
    start: *mut u8,
    _unmap: Arc<Unmap>,
}

// SAFETY: the memory is reached only through atomics and spans.
unsafe impl<const LEN: usize> Send for Mapping<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for Mapping<LEN> {}

impl<const LEN: usize> Mapping<LEN> {
    /// New zeroed memory, of which only `commit`ted ranges may be touched.
    pub fn create() -> Result<(Self, OwnedFd)> {
        // Past this limit the kernel would send SIGXFSZ.
        if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < LEN as u64) {
            let cause = format!("cannot create {} KiB of shared memory; raise `ulimit -f`", LEN >> 10);
            return Err(Status::NoMemory.because(cause));
        }
        let failed = |errno| Error::system("create shared memory", errno);
        let file =
            rustix::fs::memfd_create(c"ferrule", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).map_err(failed)?;
        rustix::fs::ftruncate(&file, LEN as u64).map_err(failed)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map_err(failed)?;
        Ok((Self::attach(&file)?, file))
    }

    pub fn attach(file: &impl AsFd) -> Result<Self> {
        // A file that is short, or could be cut short, would give SIGBUS.
        let sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !rustix::fs::fstat(file).is_ok_and(|status| status.st_size == LEN as i64) {
            return Err(Status::Protocol.because("its shared memory has the wrong size or is not sealed"));
        }
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address.
        let start = unsafe { rustix::mm::mmap(std::ptr::null_mut(), LEN, rights, MapFlags::SHARED, file, 0) };
        let start = start.map_err(|errno| Error::system("map shared memory", errno))?;
        Ok(Self { start: start.cast(), _unmap: Arc::new(Unmap { address: start.addr(), len: LEN }) })
    }

    /// Has the kernel allocate a range that holds no data yet, so that a shortage is an error now, not SIGBUS later.
    pub fn commit(&self, range: Range<usize>) -> Result<()> {
        let page = rustix::param::page_size();
        let first = range.start / page * page;
        let pages = self.span().part(first, range.end - first).expect("the range is inside the mapping");
        // SAFETY: the pages are ours, and populating leaves their contents alone.
        let populated = unsafe { rustix::mm::madvise(pages.start().cast(), pages.len(), Advice::LinuxPopulateWrite) };
        let outcome = match populated {
            // Before Linux 5.14. A read by the kernel allocates a shared page too, and reports failure as EFAULT.
            Err(Errno::INVAL) => (0..pages.len()).step_by(page).try_for_each(|at| touch_in_kernel(pages.skip(at))),
            other => other,
        };
        outcome.map_err(|errno| {
            let errno = if errno == Errno::FAULT { Errno::NOMEM } else { errno };
            Error::system(&format!("allocate {} KiB of shared memory", pages.len().div_ceil(1024)), errno)
        })
    }

    /// Valid while the mapping lives.
    #[inline(always)]
    pub fn span(&self) -> Span {
        // SAFETY: the bytes are mapped for reading and writing, and spans of a link end before its mappings do.
        unsafe { Span::new(self.start, LEN) }
    }

    #[inline(always)]
    pub fn u64_at(&self, offset: usize) -> &AtomicU64 {
        assert!(offset <= LEN - 8 && offset.is_multiple_of(8));
        // SAFETY: the word is aligned and inside the mapping, which outlives the reference.
        unsafe { AtomicU64::from_ptr(self.start.add(offset).cast()) }
    }

    #[inline(always)]
    pub fn u32_at(&self, offset: usize) -> &AtomicU32 {
        assert!(offset <= LEN - 4 && offset.is_multiple_of(4));
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(self.start.add(offset).cast()) }
    }
}

/// A futex wait for a value that is not there reads the word and returns at once.
fn touch_in_kernel(page: Span) -> rustix::io::Result<()> {
    use rustix::thread::futex;
    let word = page.take(4);
    let word = word.as_atomic_u32().expect("a page is aligned");
    match futex::wait(word, futex::Flags::PRIVATE, u32::MAX, Some(&futex::Timespec::default())) {
        Err(Errno::FAULT) => Err(Errno::FAULT),
        _ => Ok(()),
    }
}

struct Unmap {
    address: usize,
    len: usize,
}

impl Drop for Unmap {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that nothing refers to any more. It cannot fail.
        let _ = unsafe { rustix::mm::munmap(std::ptr::without_provenance_mut(self.address), self.len) };
    }
}
