//! Whether the mappings that hold some addresses can lose their pages only in ways that a watcher sees.
//!
//! That holds for anonymous, writable memory, with pages of any size. It does not hold for the other kinds:
//! - Any process can truncate a file or punch a hole in it, also in /dev/shm, on hugetlbfs or as a memfd. The mapping
//!   then gets new pages, even if it is private, and nothing is unmapped.
//! - The same goes for a System V segment and `MADV_REMOVE`. Nor does userfaultfd report `shmdt`.
//! - A relative by fork can do that to shared anonymous memory, which is therefore cached only while there is none.
//! - Read-only pages cannot be pinned for writing, so the first store after an `mprotect` may replace them.
#![allow(unsafe_code)]

use rustix::process::{WaitId, WaitIdOptions, waitid};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Private,
    /// The heap that brk moves.
    Heap,
    Shared,
    Uncacheable,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Mapping {
    pub extent: Range<usize>,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Mappings {
    /// Whether shared memory has been found fit for caching since the last fork was reported.
    has_shared: bool,
}

static HAS_FORKED: AtomicBool = AtomicBool::new(false);

impl Mappings {
    /// Gives the extent of the mappings that hold these addresses, if all of them may be cached.
    pub fn around(&mut self, addresses: &Range<usize>, with_heap: bool) -> Option<Range<usize>> {
        // The file is opened anew each time, as an application may close descriptors that it does not know.
        let mut maps = BufReader::new(File::open("/proc/self/maps").ok()?);
        let mut covered = addresses.start..addresses.start;
        while covered.end < addresses.end {
            let Mapping { extent, kind } =
                query(maps.get_ref(), covered.end).or_else(|| scan(&mut maps, covered.end))?;
            match kind {
                Kind::Private => {}
                Kind::Heap if with_heap => {}
                Kind::Shared if has_no_relatives() => self.has_shared = true,
                _ => return None,
            }
            covered = covered.start.min(extent.start)..extent.end;
        }
        Some(covered)
    }

    /// Reports everything as released if a fork has shared memory that may be cached.
    pub fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        if self.has_shared && HAS_FORKED.load(SeqCst) {
            self.has_shared = false;
            released(0..usize::MAX);
        }
    }
}

/// Whether this process has no child, and has called exec since it was forked itself.
fn has_no_relatives() -> bool {
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    extern "C" fn note_fork() {
        HAS_FORKED.store(true, SeqCst);
    }
    static SEES_FORKS: LazyLock<bool> = LazyLock::new(|| {
        let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
        let flags = stat.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(6)?.parse::<u64>().ok());
        // SAFETY: the handler only stores to an atomic.
        flags.is_some_and(|flags| flags & FORKED_WITHOUT_EXEC == 0)
            && unsafe { libc::pthread_atfork(Some(note_fork), None, None) } == 0
    });
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    *SEES_FORKS && !HAS_FORKED.load(SeqCst) && matches!(waitid(WaitId::All, only_look), Err(rustix::io::Errno::CHILD))
}

fn classify(is_writable: bool, is_shared: bool, has_inode: bool, name: &[u8]) -> Kind {
    // The kernel backs shared anonymous memory and MAP_HUGETLB with files of its own, for which nobody has a descriptor.
    let is_kernels_file =
        matches!(name, b"/dev/zero (deleted)" | b"/anon_hugepage (deleted)") || name.starts_with(b"[anon_shmem:");
    match is_shared {
        _ if !is_writable => Kind::Uncacheable,
        true if is_kernels_file => Kind::Shared,
        false if name == b"[heap]" => Kind::Heap,
        false if is_kernels_file || !has_inode => Kind::Private,
        _ => Kind::Uncacheable,
    }
}

/// The argument of `PROCMAP_QUERY`, as in linux/fs.h.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    _query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    _page_size_and_offset: [u64; 2],
    inode: u64,
    _device: [u32; 2],
    /// It counts the NUL, and comes back as 0 if there is no name.
    name_size: u32,
    _build_id_size: u32,
    name_address: u64,
    _build_id_address: u64,
}

/// Asks the kernel for the one mapping at this address, which Linux can answer from 6.11 on.
pub(super) fn query(maps: &File, address: usize) -> Option<Mapping> {
    const READ_WRITE: u64 = 3;
    const SHARED: u64 = 8;
    let mut name = [0u8; libc::PATH_MAX as usize];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        address: address as u64,
        name_size: name.len() as u32,
        name_address: name.as_mut_ptr().expose_provenance() as u64,
        ..Query::default()
    };
    // SAFETY: the kernel writes only to the query, and to the name as far as its size allows.
    (unsafe { libc::ioctl(maps.as_raw_fd(), libc::_IOWR::<Query>(b'f'.into(), 17), &raw mut query) } == 0)
        .then_some(())?;
    let name = name.get(..query.name_size.saturating_sub(1) as usize)?;
    let kind = classify(query.flags & READ_WRITE == READ_WRITE, query.flags & SHARED != 0, query.inode != 0, name);
    Some(Mapping { extent: query.start as usize..query.end as usize, kind })
}

/// Reads on in the text of /proc/self/maps, up to the mapping at this address.
pub(super) fn scan(maps: &mut impl BufRead, address: usize) -> Option<Mapping> {
    let mut mappings = maps.split(b'\n').map_while(|line| parse(&String::from_utf8_lossy(&line.ok()?)));
    mappings.find(|mapping| mapping.extent.end > address).filter(|mapping| mapping.extent.start <= address)
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (rights, inode, name) = (fields.next()?, fields.nth(2)?, fields.next().unwrap_or_default().trim_start());
    let kind = classify(rights.starts_with("rw"), rights.ends_with('s'), inode != "0", name.as_bytes());
    Some(Mapping { extent: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?, kind })
}
