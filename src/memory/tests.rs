//! The cache against a model, and the watchers against the kernel.
#![allow(unsafe_code)]

use super::mappings::{Kind, Mapping, query, scan};
use super::releases::{Reader, Releases};
use super::*;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::sim::{Sim, Traits};
use crate::device::{DmaBuf, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use proptest::prelude::*;
use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A multiple of every page size.
const PAGE: usize = 64 << 10;

const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;

struct Told(Reader);

impl Watcher for Told {
    fn watch(&mut self, _: Range<usize>) -> bool {
        true
    }

    fn is_settled(&mut self) -> bool {
        true
    }

    fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        self.0.drain(released);
    }
}

fn device(pin_limit: Option<usize>) -> Sim {
    Sim::new(&Default::default(), Traits { pin_limit, ..Traits::roomy(false) })
}

fn told(budget: usize) -> (Cache, &'static Releases) {
    let releases = Box::leak(Box::new(Releases::new()));
    let watcher = Box::new(Told(releases.only_reader().unwrap()));
    (Cache::new(Box::new(|| Some(watcher)), budget, usize::MAX), releases)
}

/// Returns whether it was a hit.
fn touch(cache: &mut Cache, device: &mut Sim, memory: Span) -> bool {
    let hits = cache.hits;
    let cached = cache.acquire(device, 0, memory, REMOTE_READ).unwrap();
    cache.give_back(device, cached);
    cache.hits > hits
}

/// A watcher thread that has just read an event makes the cache miss for a moment.
fn comes_to_hit(cache: &mut Cache, device: &mut Sim, memory: Span) -> bool {
    (0..100).any(|_| {
        touch(cache, device, memory) || {
            std::thread::sleep(std::time::Duration::from_millis(1));
            false
        }
    })
}

fn ticker() -> Arc<Ticker> {
    Arc::new(Ticker::new().unwrap())
}

fn watched_by_the_kernel() -> Cache {
    let settings = Settings::parse("registration_cache=userfaultfd").unwrap();
    Cache::new(watcher_for(&settings, ticker()), usize::MAX, usize::MAX)
}

/// Addresses that no test touches.
fn untouched(len: usize) -> Span {
    // SAFETY: the simulated device reads no memory that it only registers.
    unsafe { Span::new(std::ptr::without_provenance(1 << 40), len) }
}

proptest! {
    #![proptest_config(crate::base::seeded(300))]

    #[test]
    fn a_registration_is_never_stale_short_or_too_generous(
        budget in 0..200usize,
        steps in prop::collection::vec((0..4u8, 0..64usize, 1..32usize, prop::sample::select(&[0, REMOTE_READ, REMOTE_WRITE | LOCAL_WRITE][..])), 1..200),
    ) {
        let ((mut cache, releases), fabric, memory) = (told(budget), Default::default(), Span::leak(&[0; 96]));
        let (mut device, mut asked_at) = (Sim::new(&fabric, Traits::roomy(false)), [[0; 96]; 16]);
        let (mut released_at, mut made, mut held) = ([0; 96], HashMap::new(), Vec::new());
        for (time, (step, start, len, access)) in (1..).zip(steps) {
            match step {
                0 => {
                    releases.report(memory.start().addr() + start..memory.start().addr() + start + len);
                    released_at[start..start + len].fill(time);
                }
                1 if !held.is_empty() => cache.give_back(&mut device, held.swap_remove(start % held.len())),
                _ => {
                    let cached = cache.acquire(&mut device, 0, memory.skip(start).take(len), access).unwrap();
                    let (made_at, extent, rights) = made.entry(cached.registration.id).or_insert_with(|| {
                        let pinned = fabric.borrow().regions[&cached.registration.id].memory;
                        let first = pinned.start().addr() - memory.start().addr();
                        (time, first..first + pinned.len(), access)
                    });
                    asked_at[usize::from(access)][start..start + len].fill(time);
                    // Merging adds only bytes that have been asked for with these rights, and not released since.
                    prop_assert!(extent.clone().all(|at| asked_at[usize::from(*rights)][at] > released_at[at]));
                    prop_assert!(extent.start <= start && start + len <= extent.end && (access == 0 || access == *rights));
                    prop_assert!(released_at[extent.clone()].iter().all(|at| at < made_at));
                    held.push(cached);
                }
            }
        }
        held.into_iter().for_each(|cached| cache.give_back(&mut device, cached));
        prop_assert!(cache.bytes <= budget && cache.references() == 0);
        cache.evict_all(&mut device);
        prop_assert_eq!((device.registrations(), cache.bytes), (0, 0));
    }
}

#[test]
fn the_least_recently_used_goes_first_and_a_refusal_evicts() {
    let ((mut cache, _), mut device, memory) = (told(20), device(Some(25)), Span::leak(&[0; 100]));
    let hits = [0, 10, 0, 20, 0, 10].map(|at| touch(&mut cache, &mut device, memory.skip(at).take(10)));
    assert_eq!(hits, [false, false, true, false, true, false]);
    let (mut cache, mut device) = (told(1000).0, self::device(Some(25)));
    assert!([0, 20, 40].iter().all(|&at| !touch(&mut cache, &mut device, memory.skip(at).take(20))));
    assert!(cache.acquire(&mut device, 0, memory, 0).is_none());
}

#[test]
fn a_sliding_window_ends_in_a_few_registrations_that_were_cheap_to_make() {
    for (window, step) in [(1000, 8), (1000, 500), (1000, 999)] {
        let (steps, fabric) = (4096, Default::default());
        let (array, mut device) = (untouched(window + steps * step), Sim::new(&fabric, Traits::roomy(false)));
        let (mut cache, mut registered) = (told(array.len() + 20 * window).0, 0);
        for at in 0..steps {
            let cached = cache.acquire(&mut device, 0, array.skip(at * step).take(window), REMOTE_READ).unwrap();
            registered += fabric.borrow().regions[&cached.registration.id].memory.len();
            cache.give_back(&mut device, cached);
        }
        assert!(device.registrations() <= 12 && registered <= 12 * steps * window, "{registered}");
        assert!((0..steps).all(|at| touch(&mut cache, &mut device, array.skip(at * step).take(window))));
        let between = (0..steps - 1).map(|at| array.skip(at * step + step / 2).take(window));
        assert!(between.filter(|&window| !touch(&mut cache, &mut device, window)).count() <= 12);
    }
}

#[test]
fn a_merge_that_cannot_be_pinned_gives_way_to_the_buffer_alone() {
    let (mut cache, mut device, array) = (told(100).0, device(Some(25)), untouched(100));
    let hits = [0, 10, 10].map(|at| touch(&mut cache, &mut device, array.skip(at).take(20)));
    assert_eq!((hits, cache.bytes), ([false, false, true], 20));
}

#[test]
fn by_default_a_working_set_of_2_gib_stays_registered_for_both_directions() {
    let (mut cache, mut device) = (told(Settings::default().size(Key::RegistrationBudget)).0, device(None));
    let (array, buffer) = (untouched(2 << 30), 1 << 20);
    for access in [REMOTE_READ, REMOTE_WRITE | LOCAL_WRITE].repeat(2) {
        for at in (0..array.len()).step_by(buffer) {
            let cached = cache.acquire(&mut device, 0, array.skip(at).take(buffer), access).unwrap();
            cache.give_back(&mut device, cached);
        }
    }
    assert_eq!([cache.misses, cache.hits], [4096; 2]);
}

#[test]
fn a_short_buffer_is_registered_only_if_it_comes_again_and_can_be_kept() {
    let ((mut cache, releases), mut device, long) = (told(1 << 30), device(None), untouched(200 << 10));
    // Gives the numbers of the messages, from 1 on, whose buffer was worth registering.
    let mut pinned_among = |cache: &mut Cache, memory: Span, messages: usize, after_each: &dyn Fn()| -> Vec<usize> {
        let is_pinned = |_: &usize| {
            let is_worth = cache.is_worth_pinning(&mut device, memory);
            is_worth.then(|| touch(cache, &mut device, memory));
            after_each();
            is_worth
        };
        (1..=messages).filter(is_pinned).collect()
    };
    assert_eq!(pinned_among(&mut cache, long.take(100 << 10), 5, &|| ()), [2, 3, 4, 5]);
    assert_eq!(pinned_among(&mut cache, long.skip(9).take(20 << 10), 1, &|| ()), [1]);
    assert_eq!([cache.misses, cache.hits], [1, 4]);
    let freed_each_time = pinned_among(&mut cache, long.skip(100 << 10), 100, &|| releases.report_everything());
    assert_eq!(freed_each_time, [2, 4, 8, 16, 32, 64, 96]);
    let mut unwatched = Cache::new(Box::new(|| None), 1 << 30, 1 << 30);
    assert_eq!(pinned_among(&mut unwatched, long.take(100 << 10), 5, &|| ()), [0; 0]);
    assert_eq!(pinned_among(&mut unwatched, long, 2, &|| ()), [1, 2]);
}

/// A device with one allocation.
struct Exporter {
    allocation: Option<u64>,
    exports: usize,
}

impl Accelerator for Exporter {
    fn holds(&mut self, _: Span) -> bool {
        true
    }

    fn start_copy(&mut self, _: Copy) -> Result<CopyId> {
        unreachable!("the cache copies nothing")
    }

    fn has_ended(&mut self, _: CopyId) -> Result<bool> {
        unreachable!("the cache copies nothing")
    }

    fn export(&mut self, _: Span) -> Option<DmaBuf> {
        self.exports += 1;
        Some(DmaBuf { file: std::fs::File::open("/dev/null").unwrap().into(), offset: 0 })
    }

    fn allocation(&mut self, _: Span) -> Option<u64> {
        self.allocation
    }
}

#[test]
fn a_dmabuf_is_kept_for_as_long_as_its_allocation() {
    let (mut cache, mut device, memory) = (told(250).0, device(None), untouched(400));
    let mut gpu = Exporter { allocation: None, exports: 0 };
    // Gives how many exports there have been, and how many registrations are kept.
    let mut send = |allocation, start, len, access| {
        gpu.allocation = allocation;
        let cached = cache.acquire_dmabuf(&mut device, 0, memory.skip(start).take(len), access, &mut gpu).unwrap();
        cache.give_back(&mut device, cached);
        (gpu.exports, device.registrations())
    };
    assert_eq!([100, 100, 50].map(|len| send(Some(1), 0, len, REMOTE_READ)), [(1, 1); 3]);
    assert_eq!(send(Some(1), 0, 100, LOCAL_WRITE), (2, 2), "other rights need a registration of their own");
    assert_eq!(send(Some(1), 1, 100, REMOTE_READ), (3, 2), "the budget holds two");
    assert_eq!(send(Some(2), 1, 100, REMOTE_READ), (4, 1), "the addresses have been allocated anew");
    assert_eq!([0, 1].map(|_| send(None, 1, 100, REMOTE_READ)), [(5, 0), (6, 0)]);
}

#[test]
fn cudas_buffer_id_counts_only_within_memory_from_cumemalloc() {
    let cases = [(1, 1, 300), (1, 1, 301), (0, 1, 300), (1, 0, 300)];
    let ids = cases.map(|(context, synchronizes, end)| cuda::lasting_id([context, synchronizes, 7, 100, 200], end));
    assert_eq!(ids, [Some(7), None, None, None]);
}

#[test]
fn releasing_much_memory_arms_the_ticker() {
    let (releases, ticker) = (Box::leak(Box::new(Releases::new())), ticker());
    let mut reader = releases.only_reader().unwrap();
    reader.set_ticker(Some(ticker.clone()));
    releases.report(0..10 << 20);
    reader.drain(&mut |_| ());
    releases.report(0..10 << 20);
    assert!(!ticker.is_armed());
    releases.report(0..10 << 20);
    assert!(ticker.is_armed());
}

#[test]
fn more_releases_than_slots_empty_the_cache() {
    let ((mut cache, releases), mut device, memory) = (told(100), device(None), Span::leak(&[0; 8]));
    assert_eq!([0, 1].map(|_| touch(&mut cache, &mut device, memory)), [false, true]);
    (0..1000).for_each(|at| releases.report(at..at + 1));
    assert_eq!([0, 1].map(|_| touch(&mut cache, &mut device, memory)), [false, true]);
}

#[test]
fn a_second_cache_gets_no_reports_until_the_first_has_gone() {
    let (cache, releases) = told(100);
    assert!(releases.only_reader().is_none() && releases.only_reader().is_none());
    drop(cache);
    assert!(releases.only_reader().is_some());
}

#[test]
fn hooks_are_installed_at_the_start_and_trusted_only_if_they_report() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    let start = || watcher_for(&Settings::parse("registration_cache=hooks").unwrap(), ticker());
    let (mut device, memory) = (device(None), Span::leak(&[0; 8]));
    let mut hits = |cache: &mut Cache| [0, 1].map(|_| touch(cache, &mut device, memory));
    let mut promised = Cache::new(start(), 100, 100);
    assert_eq!(hits(&mut promised), [false, true]);
    offer_hooks(|| true);
    assert_eq!((hits(&mut promised), promised.bytes), ([false, false], 0));
    drop(promised);
    offer_hooks(|| !INSTALLED.swap(true, Relaxed));
    let source = start();
    assert!(INSTALLED.load(Relaxed));
    assert_eq!(hits(&mut Cache::new(source, 100, 100)), [false, false]);
    (0..2).for_each(|_| withdraw_hooks());
}

fn map(at: *mut u8, pages: usize, rights: i32, flags: i32) -> *mut u8 {
    // SAFETY: the tests map only anew, or over their own mappings.
    unsafe { libc::mmap(at.cast(), pages * PAGE, rights, flags | libc::MAP_ANONYMOUS, -1, 0).cast() }
}

fn map_file(at: *mut u8, flags: i32) -> *mut u8 {
    use std::os::fd::AsRawFd;
    let file = rustix::fs::memfd_create("a file", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    // SAFETY: as in `map`.
    unsafe { libc::mmap(at.cast(), PAGE, WRITABLE, flags, file.as_raw_fd(), 0).cast() }
}

#[test]
fn the_query_and_the_text_tell_the_same_kinds_of_mapping() {
    use libc::*;
    let start = map(null_mut(), 12, PROT_NONE, MAP_PRIVATE);
    let at = |page: usize| start.wrapping_add(page * PAGE);
    let mappings = [
        (map(at(1), 1, WRITABLE, MAP_PRIVATE | MAP_FIXED), Kind::Private),
        (map(at(3), 1, WRITABLE, MAP_SHARED | MAP_FIXED), Kind::Shared),
        (map(at(5), 1, PROT_READ, MAP_PRIVATE | MAP_FIXED), Kind::Uncacheable),
        (map_file(at(7), MAP_PRIVATE | MAP_FIXED), Kind::Uncacheable),
        (map_file(at(9), MAP_SHARED | MAP_FIXED), Kind::Uncacheable),
    ];
    let mut text = std::io::BufReader::new(std::fs::File::open("/proc/self/maps").unwrap());
    for (start, kind) in mappings {
        let (expected, inside) = (Some(Mapping { extent: start.addr()..start.addr() + PAGE, kind }), start.addr() + 9);
        assert_eq!(scan(&mut text, inside), expected);
        // The rig's kernel has the query.
        let queried = query(text.get_ref(), inside);
        assert!(queried == expected || (queried.is_none() && std::env::var_os("RIG_DEVICE").is_none()));
    }
    let kinds = [
        "rw-p 0 00:10 7   /anon_hugepage (deleted)",
        "rw-s 0 00:01 0   /SYSV00000000 (deleted)",
        "rw-p 0 00:00 0 [heap]",
    ]
    .map(|rest| scan(&mut format!("1000-2000 {rest}").as_bytes(), 0x1000).unwrap().kind);
    assert_eq!(kinds, [Kind::Private, Kind::Uncacheable, Kind::Heap]);
}

fn mappings_within(start: *mut u8, pages: usize) -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let starts = maps.lines().map(|line| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap());
    starts.filter(|each| (start.addr()..start.addr() + pages * PAGE).contains(each)).count()
}

/// Where a sandbox forbids userfaultfd, this checks that nothing is cached. The rig's kernel allows it.
#[test]
fn the_kernel_reports_every_kind_of_release() {
    use libc::*;
    let is_allowed = kernel_reports_releases();
    assert!(is_allowed || std::env::var_os("RIG_DEVICE").is_none());
    let (mut cache, mut device) = (watched_by_the_kernel(), device(None));
    // Guard pages keep other tests' memory out of the watched mapping.
    let start = map(null_mut(), 20, PROT_NONE, MAP_PRIVATE).wrapping_add(PAGE);
    let (middle, elsewhere) = (start.wrapping_add(3 * PAGE), start.wrapping_add(12 * PAGE));
    // SAFETY: each call is on the test's own mapping, which is never read through the span.
    let (memory, releases): (Span, [&dyn Fn() -> i64; 3]) = unsafe {
        (
            Span::new(start.add(2 * PAGE + 1), 3 * PAGE),
            [
                &|| syscall(SYS_madvise, middle, PAGE, MADV_DONTNEED),
                &|| map(middle, 1, WRITABLE, MAP_PRIVATE | MAP_FIXED).addr() as i64,
                &|| {
                    syscall(SYS_mremap, middle, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, elsewhere)
                },
            ],
        )
    };
    let mut settles_as_hit = |cache: &mut Cache| comes_to_hit(cache, &mut device, memory);
    for release in releases {
        map(start, 8, WRITABLE, MAP_PRIVATE | MAP_FIXED);
        assert_eq!(settles_as_hit(&mut cache), is_allowed);
        assert_eq!(mappings_within(start, 8), 1, "watching splits no mapping");
        let misses = cache.misses;
        assert!(release() >= 0);
        settles_as_hit(&mut cache);
        assert!(cache.misses > misses);
    }
    map(middle, 1, PROT_READ, MAP_PRIVATE | MAP_FIXED);
    assert!(!settles_as_hit(&mut cache), "read-only memory is not cached");
    for flags in [MAP_SHARED, MAP_PRIVATE] {
        map_file(middle, flags | MAP_FIXED);
        assert!(!settles_as_hit(&mut cache), "a file is not cached");
    }
}
