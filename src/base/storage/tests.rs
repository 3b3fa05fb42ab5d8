//! Spans that outlive their owners, and the memory that making them harmless costs.

use super::*;
use crate::base::pool::Pool;
use proptest::prelude::*;
use rustix::param::page_size;
use std::collections::HashSet;

thread_local! {
    /// The bytes of storage that this thread has made and not dropped. A counting allocator does not see them.
    pub static HELD: std::cell::Cell<isize> = const { std::cell::Cell::new(0) };
}

impl Storage {
    pub fn holding(bytes: &[u8]) -> Self {
        let storage = Self::new(bytes.len());
        storage.span().append_bytes(bytes);
        storage
    }
}

impl Span {
    /// An aligned copy of `bytes` that lives for ever.
    pub fn leak(bytes: &[u8]) -> Self {
        std::mem::ManuallyDrop::new(Storage::holding(bytes)).span()
    }
}

/// Fails if a vector has been given any of the span's addresses. Tests run side by side, so this must not write.
fn assert_reaches_no_vector(stale: Span) {
    let vectors: Vec<Vec<u8>> = (0..512).map(|more| Vec::with_capacity(stale.len() + more)).collect();
    for vector in &vectors {
        let (start, other) = (stale.start().addr(), vector.as_ptr().addr());
        assert!(start + stale.len() <= other || other + vector.capacity() <= start, "{stale:?}");
    }
}

/// Whether each page of the span is resident. It fails if one is not mapped.
fn residence(span: Span) -> Vec<bool> {
    let before = span.start().addr() % page_size();
    let mut pages = vec![0; (before + span.len()).div_ceil(page_size())];
    // SAFETY: the vector has a byte for each page.
    let code = unsafe { libc::mincore(span.start().sub(before).cast(), before + span.len(), pages.as_mut_ptr()) };
    assert_eq!(code, 0, "{span:?} is not mapped");
    pages.iter().map(|page| page & 1 == 1).collect()
}

fn file_of(len: usize) -> std::os::fd::OwnedFd {
    let file = rustix::fs::memfd_create(c"test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, len as u64).unwrap();
    file
}

#[test]
fn a_span_that_outlives_its_owner_reaches_no_other_kind_of_memory() {
    let owners: [fn() -> Span; 4] = [
        || Storage::zeroed(200).span(),
        || Storage::zeroed(40 << 20).span(),
        || Pool::default().take(4096).unwrap().payload(),
        || MappedFile::new(file_of(1 << 20), 1 << 20).unwrap().span(),
    ];
    for stale in owners.map(|owner| owner()) {
        residence(stale);
        assert_reaches_no_vector(stale);
    }
}

#[test]
fn a_burst_gives_its_pages_back_and_the_next_reuses_its_addresses() {
    // No other test uses these heaps.
    for heap in [Heap::Bytes(200), Heap::Bytes(5000), Heap::Bytes(3 << 20)] {
        let (size, mut random, mut seen) = (heap.piece_size(), fastrand::Rng::with_seed(1), HashSet::new());
        let count = (12 << 20) / size;
        for _ in 0..3 {
            // SAFETY: the pieces have this size.
            let mut burst: Vec<_> = (0..count).map(|_| unsafe { Span::new(heap.take().unwrap(), size) }).collect();
            burst.iter().for_each(|piece| piece.spoil_lines());
            seen.extend(burst.iter().map(|piece| piece.start()));
            burst.sort_by_key(|piece| piece.start());
            random.shuffle(&mut burst[WARM_BYTES / size..]);
            // SAFETY: they came from this heap.
            burst.iter().for_each(|piece| unsafe { heap.give_back(piece.start()) });
            let resident = burst.iter().filter(|&&piece| residence(piece).contains(&true)).count();
            assert!(resident * size <= WARM_BYTES + 24 * page_size(), "{resident} of {size} bytes");
        }
        assert!(seen.len() * size <= 13 << 20, "only the rest of the last mapping may be new");
    }
}

#[test]
fn a_thousand_files_in_turn_take_one_range_of_addresses() {
    let file = file_of(page_size());
    let starts: HashSet<_> = (0..1000).map(|_| MappedFile::new(&file, 3 << 29).unwrap().span().start()).collect();
    assert_eq!(starts.len(), 1);
}

#[test]
fn a_child_can_allocate_whatever_other_threads_did_at_the_fork() {
    let is_over = std::sync::atomic::AtomicBool::new(false);
    let forks_well = |_| {
        // SAFETY: the child only allocates, which glibc allows, and then ends.
        unsafe {
            let (child, mut status) = (libc::fork(), 1);
            if child == 0 {
                libc::alarm(10);
                libc::_exit(Storage::try_new(1).is_err().into());
            }
            libc::waitpid(child, &mut status, 0) == child && status == 0
        }
    };
    drop(Storage::new(1));
    assert!(std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                drop(Storage::new(1 << 20));
            }
        });
        let outcome = (0..20).all(forks_well);
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        outcome
    }));
}

proptest! {
    #![proptest_config(crate::base::seeded(16))]

    #[test]
    fn storage_is_zeroed_and_aligned_and_keeps_its_bytes(steps in prop::collection::vec((0..21u32, any::<u32>(), any::<bool>()), 1..200)) {
        let mut held: Vec<(Storage, Vec<u8>)> = Vec::new();
        for (bits, random, frees) in steps {
            if frees && !held.is_empty() {
                let (storage, bytes) = held.swap_remove(random as usize % held.len());
                prop_assert!(Storage::copy_of(storage.span()).span().to_vec() == bytes);
            } else {
                let bytes = vec![random as u8 | 1; random as usize % (2 << bits)];
                let storage = Storage::zeroed(bytes.len());
                let alignment = if bytes.len() >= page_size() { page_size() } else { 64 };
                prop_assert!(storage.span().start().addr().is_multiple_of(alignment));
                prop_assert!(storage.span().to_vec() == vec![0; bytes.len()]);
                storage.span().append_bytes(&bytes);
                held.push((storage, bytes));
            }
        }
    }
}
