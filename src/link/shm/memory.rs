//! Shared memory that has no name. It reaches a peer only as a file descriptor, and is freed with its last user.
#![allow(unsafe_code)]

use super::ring::Extent;
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::base::storage::MappedFile;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::Resource;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Creates a sparse file of zeros whose size nobody can change.
pub fn create_file(len: usize) -> Result<OwnedFd> {
    // Past this limit the kernel would send SIGXFSZ.
    if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        let cause = format!("cannot create {} KiB of shared memory; raise `ulimit -f`", len >> 10);
        return Err(Status::NoMemory.because(cause));
    }
    let failed = |errno| Error::system("create shared memory", errno);
    let file = rustix::fs::memfd_create(c"ferrule", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).map_err(failed)?;
    rustix::fs::ftruncate(&file, len as u64).map_err(failed)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map_err(failed)?;
    Ok(file)
}

/// Maps the whole of a file that `create_file` made with this length, here or in a peer.
pub fn map_file(file: &impl AsFd, len: usize) -> Result<MappedFile> {
    // A file that is short, or could be cut short, would give SIGBUS.
    let sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if !sealed || !rustix::fs::fstat(file).is_ok_and(|status| status.st_size as u64 == len as u64) {
        return Err(Status::Protocol.because("its shared memory has the wrong size or is not sealed"));
    }
    let mapped = MappedFile::new(file, len)?;
    // SAFETY: the pages are ours. A core dump would otherwise fill every peer's sparse file.
    let _ = unsafe { rustix::mm::madvise(mapped.span().start().cast(), len, Advice::LinuxDontDump) };
    Ok(mapped)
}

/// Has the kernel allocate a range of a mapped file, so that a shortage is an error now, not SIGBUS later.
pub fn populate(mapping: Span, range: Range<usize>) -> Result<()> {
    let page = rustix::param::page_size();
    let first = range.start / page * page;
    let pages = range.end.checked_sub(first).and_then(|len| mapping.part(first, len));
    let pages = pages.ok_or_else(|| Status::Invalid.because("the range is outside the shared memory"))?;
    // SAFETY: the span was vouched for, and populating leaves the contents of its pages alone.
    let populated = unsafe { rustix::mm::madvise(pages.start().cast(), pages.len(), Advice::LinuxPopulateWrite) };
    let outcome = match populated {
        // Before Linux 5.14 the advice is unknown. A read by the kernel also allocates a shared page, and reports
        // failure as EFAULT.
        Err(Errno::INVAL) => {
            (0..pages.len()).step_by(page).try_for_each(|at| touch_in_kernel(mapping.skip(first + at)))
        }
        other => other,
    };
    outcome.map_err(|errno| {
        let errno = if errno == Errno::FAULT { Errno::NOMEM } else { errno };
        Error::system(&format!("allocate {} KiB of shared memory", pages.len().div_ceil(1024)), errno)
    })
}

/// A mapping of `LEN` bytes, which lasts until its last clone is dropped.
#[derive(Clone)]
pub struct Mapping<const LEN: usize> {
    start: *mut u8,
    _file: Arc<MappedFile>,
}

// SAFETY: the memory is reached only through atomics and spans.
unsafe impl<const LEN: usize> Send for Mapping<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for Mapping<LEN> {}

impl<const LEN: usize> Mapping<LEN> {
    /// Creates zeroed memory. Only ranges that have been passed to `commit` may be touched.
    pub fn create() -> Result<(Self, Backing)> {
        let file = create_file(LEN)?;
        Ok((Self::attach(&file)?, Backing(file)))
    }

    pub fn attach(file: &impl AsFd) -> Result<Self> {
        let mapped = map_file(file, LEN)?;
        let start = mapped.span().start();
        // SAFETY: the pages are ours. Where shared memory gets huge pages by default, each touched page would take 2 MiB.
        let _ = unsafe { rustix::mm::madvise(start.cast(), LEN, Advice::LinuxNoHugepage) };
        Ok(Self { start, _file: Arc::new(mapped) })
    }

    pub fn commit(&self, extent: Extent) -> Result<()> {
        populate(self.span(), extent.start as usize..extent.end() as usize)
    }

    #[inline(always)]
    pub fn span(&self) -> Span {
        // SAFETY: this is the span of a `MappedFile`, with its length as a constant.
        unsafe { Span::new(self.start, LEN) }
    }

    /// The offset is masked and not checked, which spares the path of every message a branch.
    #[inline(always)]
    pub fn u64_at(&self, offset: u32) -> &AtomicU64 {
        const { assert!(LEN.is_power_of_two() && LEN >= 8) };
        debug_assert!((offset as usize) < LEN && offset.is_multiple_of(8));
        // SAFETY: the word is aligned and inside the mapping, which outlives the reference.
        unsafe { AtomicU64::from_ptr(self.start.add(offset as usize & (LEN - 8)).cast()) }
    }

    #[inline(always)]
    pub fn u32_at(&self, offset: u32) -> &AtomicU32 {
        const { assert!(LEN.is_power_of_two() && LEN >= 4) };
        debug_assert!((offset as usize) < LEN && offset.is_multiple_of(4));
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(self.start.add(offset as usize & (LEN - 4)).cast()) }
    }
}

/// The file behind a mapping, which only its creator keeps. Both methods are hints, so a failure costs only memory or
/// speed.
pub struct Backing(OwnedFd);

impl Backing {
    /// Gives unused pages back to the kernel. They must be committed again before their next use.
    pub fn discard(&self, Extent { start, len }: Extent) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(self, flags, start.into(), len.into());
    }

    /// Asks for the pages that are committed next in this extent to come from a NUMA node, or else from any.
    pub fn prefer_node(&self, extent: Extent, node: Option<u32>) {
        let page = rustix::param::page_size();
        let first = (extent.start as usize).next_multiple_of(page);
        let len = (extent.end() as usize / page * page).saturating_sub(first);
        let nodes: u64 = node.and_then(|node| 1u64.checked_shl(node)).unwrap_or(0);
        // SAFETY: the mapping is new and unused. The file keeps the policy, so the lasting mapping need not be split for it.
        unsafe {
            let mapped =
                rustix::mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, self, first as u64);
            let Ok(start) = mapped else { return };
            let bits = u64::BITS as usize + 1;
            libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_PREFERRED, &raw const nodes, bits, 0);
            let _ = rustix::mm::munmap(start, len);
        }
    }
}

impl AsFd for Backing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The NUMA node on which the calling thread is running.
pub fn current_node() -> Option<u32> {
    let mut node = 0u32;
    // SAFETY: the call only writes the node, and takes NULL for what is not wanted.
    (unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) } == 0).then_some(node)
}

/// Has the kernel read a page: a futex wait for a value that is not there reads the word and returns at once.
fn touch_in_kernel(page: Span) -> rustix::io::Result<()> {
    use rustix::thread::futex;
    let word = page.take(4);
    let word = word.as_atomic_u32().expect("a page is aligned");
    match futex::wait(word, futex::Flags::PRIVATE, u32::MAX, Some(&futex::Timespec::default())) {
        Err(Errno::FAULT) => Err(Errno::FAULT),
        _ => Ok(()),
    }
}
