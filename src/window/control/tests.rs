//! The two ways of accumulating under loom, and MPI's lock.

use super::*;
use loom::sync::Arc;
use loom::sync::atomic as model;

/// The mutex and the flag of slot 0, and the announcements of two ranks.
struct Model {
    words: Arc<[model::AtomicU64; 4]>,
    own: usize,
    skips_barrier: bool,
}

impl Model {
    fn word(&self, slot: usize, offset: usize) -> &model::AtomicU64 {
        &self.words[if offset == ANNOUNCEMENT { 2 + slot } else { usize::from(offset == MUTEX) }]
    }
}

impl Exclusion for Model {
    fn own_slot(&self) -> usize {
        self.own
    }

    fn slots(&self) -> usize {
        2
    }

    fn load(&self, slot: usize, offset: usize, order: Ordering) -> u64 {
        self.word(slot, offset).load(order)
    }

    fn store(&self, slot: usize, offset: usize, value: u64, order: Ordering) {
        self.word(slot, offset).store(value, order)
    }

    fn claim(&self, slot: usize, offset: usize, order: Ordering) -> bool {
        self.word(slot, offset).compare_exchange(0, 1, order, Relaxed).is_ok()
    }

    fn barrier(&self) {
        if !self.skips_barrier {
            model::fence(SeqCst);
        }
    }

    fn wait_until(&self, condition: impl Fn() -> bool) -> bool {
        while !condition() {
            loom::thread::yield_now();
        }
        true
    }
}

/// loom reports any two accesses to the cell that nothing orders.
fn an_atomic_meets_a_vector(skips_barrier: bool) {
    loom::model(move || {
        let (words, cell) =
            (Arc::new([(); 4].map(|()| model::AtomicU64::new(0))), Arc::new(loom::cell::UnsafeCell::new(0)));
        let [first, second] = [0, 1].map(|own| Model { words: words.clone(), own, skips_barrier });
        let theirs = cell.clone();
        let vector = loom::thread::spawn(move || second.with_mutex(0, || theirs.with_mut(|_| ())));
        assert!(first.without_mutex(0, || cell.with_mut(|_| ())) || first.with_mutex(0, || cell.with_mut(|_| ())));
        assert!(vector.join().unwrap());
    });
}

#[test]
fn an_atomic_never_overlaps_a_vector() {
    an_atomic_meets_a_vector(false);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_the_barriers_it_would() {
    an_atomic_meets_a_vector(true);
}

#[test]
fn a_mutex_that_stays_taken_ends_the_wait() {
    let lines = crate::base::storage::Storage::zeroed(CONTROL_BYTES);
    let controls = Controls { lines: lines.span(), own: 0, patience: Duration::from_millis(1) };
    assert!(controls.with_mutex(0, || assert!(!controls.with_mutex(0, || unreachable!()))));
}

#[test]
fn only_the_owner_passes_its_queue_and_it_hears_of_each_release() {
    let lines = crate::base::storage::Storage::zeroed(CONTROL_BYTES);
    let controls = Controls { lines: lines.span(), own: 0, patience: Duration::ZERO };
    let take = |lock, passes| controls.try_lock(0, lock, passes);
    assert_eq!(
        [take(Lock::Shared, false), take(Lock::Shared, false), take(Lock::Exclusive, true)],
        [true, true, false]
    );
    assert_eq!([Lock::Exclusive, Lock::Shared].map(|lock| controls.unlock(0, lock)), [None, Some(false)]);
    controls.set_queued(true);
    assert!(!take(Lock::Shared, false) && controls.unlock(0, Lock::Shared) == Some(true));
    assert_eq!(
        [take(Lock::Exclusive, false), take(Lock::Exclusive, true), take(Lock::Shared, true)],
        [false, true, false]
    );
}
