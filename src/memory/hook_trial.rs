//! Finds out, by releasing memory, what hooks that were patched into the C library really report.
//!
//! Other libraries patch the same functions, earlier or later. UCX takes over sbrk even when it is only linked in, and
//! Open MPI's hooks then miss malloc's trimming of the heap.
#![allow(unsafe_code)]

use super::releases::Reader;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

const PATCHED: [&CStr; 8] = [c"munmap", c"mmap", c"mremap", c"madvise", c"brk", c"sbrk", c"shmat", c"shmdt"];
/// Blocks of this size come from the heap, and so many get past what is free in any but a much fragmented one.
const BLOCK_BYTES: usize = 64 << 10;
const MOST_BLOCKS: usize = 256;

/// The first bytes of a function, where a patch goes.
type Entry = [u8; 16];

pub struct Trial {
    functions: Vec<(usize, Entry)>,
    pub sees_mappings: bool,
    pub sees_heap: bool,
}

impl Trial {
    /// It uses up reports that others made.
    pub fn run(reports: &mut Reader) -> Self {
        let functions: Vec<_> = find_functions().into_iter().map(|at| (at, entry_of(at))).collect();
        let sees_mappings = !functions.is_empty() && sees_mappings(reports);
        Self { functions, sees_mappings, sees_heap: sees_mappings && sees_heap(reports) }
    }

    /// Whether nobody has patched the functions since.
    pub fn still_holds(&self) -> bool {
        self.functions.iter().all(|&(at, entry)| entry_of(at) == entry)
    }
}

fn find_functions() -> Vec<usize> {
    // SAFETY: the names end in NUL, and the C library stays loaded.
    unsafe {
        let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        PATCHED
            .iter()
            .map(|name| libc::dlsym(library, name.as_ptr()).expose_provenance())
            .filter(|&at| at != 0)
            .collect()
    }
}

fn entry_of(function: usize) -> Entry {
    // SAFETY: it came from `find_functions`. Code is readable, and these functions are longer than that.
    unsafe { std::ptr::with_exposed_provenance::<Entry>(function).read_volatile() }
}

/// `release` returns an address that it has released.
fn is_reported(reports: &mut Reader, release: impl FnOnce() -> Option<usize>) -> bool {
    reports.drain(&mut |_| ());
    let Some(address) = release() else { return false };
    let mut is_seen = false;
    // A report of everything only says that some were lost.
    reports.drain(&mut |range| is_seen |= range.start != 0 && range.contains(&address));
    is_seen
}

fn sees_mappings(reports: &mut Reader) -> bool {
    let page = rustix::param::page_size();
    let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: each call is on the two pages that are mapped here, and on none after it has been unmapped.
    unsafe {
        let first = libc::mmap(null_mut(), 2 * page, rights, flags, -1, 0);
        let second = first.wrapping_byte_add(page);
        let releases: [(*mut c_void, &dyn Fn() -> bool); 4] = [
            (first, &|| libc::madvise(first, page, libc::MADV_DONTNEED) == 0),
            (first, &|| libc::mmap(first, 2 * page, rights, flags | libc::MAP_FIXED, -1, 0) == first),
            (second, &|| libc::mremap(first, 2 * page, page, 0) == first),
            (first, &|| libc::munmap(first, page) == 0),
        ];
        let try_one =
            |(at, release): (*mut c_void, &dyn Fn() -> bool)| is_reported(reports, || release().then_some(at.addr()));
        first != libc::MAP_FAILED && releases.map(try_one) == [true; 4]
    }
}

/// Only malloc may move the heap's end while threads run. It is `false` too if malloc cannot be made to.
fn sees_heap(reports: &mut Reader) -> bool {
    // SAFETY: with 0 it only asks.
    let heap_end = || unsafe { libc::syscall(libc::SYS_brk, 0usize) } as usize;
    let (mut blocks, before) = (Vec::with_capacity(MOST_BLOCKS), heap_end());
    while blocks.len() < MOST_BLOCKS && heap_end() == before {
        blocks.push(std::hint::black_box(Vec::<u8>::with_capacity(BLOCK_BYTES)));
    }
    is_reported(reports, || {
        let grown = heap_end();
        blocks.clear();
        #[cfg(target_env = "gnu")]
        // SAFETY: it gives back only what is free.
        unsafe {
            libc::malloc_trim(0);
        }
        (heap_end() < grown).then(|| grown - 1)
    })
}
