//! The hand-over under loom, and the real gate under real threads.

use super::*;
use loom::sync::atomic as model;

#[derive(Default)]
struct Model {
    inside: model::AtomicBool,
    visitors: model::AtomicU32,
    skips_barrier: bool,
}

impl Handover for Model {
    fn inside(&self, order: Ordering) -> bool {
        self.inside.load(order)
    }

    fn set_inside(&self, inside: bool, order: Ordering) {
        self.inside.store(inside, order);
    }

    fn visitors(&self, order: Ordering) -> u32 {
        self.visitors.load(order)
    }

    fn add_visitors(&self, count: i32, order: Ordering) {
        self.visitors.fetch_add(count as u32, order);
    }

    // membarrier turns the host's compiler barrier into a full fence; without it there is none on either side.
    fn host_barrier(&self) {
        self.visitor_barrier();
    }

    fn visitor_barrier(&self) {
        if !self.skips_barrier {
            model::fence(SeqCst);
        }
    }

    fn pause(&self) {
        loom::thread::yield_now();
    }
}

fn host_meets_visitor(skips_barrier: bool) {
    loom::model(move || {
        let shared =
            loom::sync::Arc::new((Model { skips_barrier, ..Model::default() }, loom::cell::UnsafeCell::new(0)));
        let theirs = shared.clone();
        let visitor = loom::thread::spawn(move || {
            theirs.0.begin_visit();
            theirs.1.with_mut(|_| ());
            theirs.0.end_visit();
        });
        for _ in 0..2 {
            if shared.0.try_enter_unlocked() {
                shared.1.with_mut(|_| ());
                shared.0.leave_unlocked();
            }
        }
        visitor.join().unwrap();
    });
}

#[test]
fn host_and_visitor_exclude_each_other() {
    host_meets_visitor(false);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_a_handover_without_the_barrier() {
    host_meets_visitor(true);
}

#[test]
fn no_update_is_lost_to_visits_or_threads() {
    // SAFETY: one thread calls `enter` until `allow_threads` has returned.
    let gate = unsafe { Gate::new(0u64) };
    let count = |times| (0..times).for_each(|_| *std::hint::black_box(&mut *gate.enter()) += 1);
    std::thread::scope(|scope| {
        scope.spawn(|| count(2_000_000));
        (0..500).for_each(|_| *gate.visit().enter() += 1);
        gate.allow_threads();
        count(100_000);
    });
    assert_eq!(*gate.enter(), 2_100_500);
}

#[test]
fn a_thread_that_is_inside_gets_no_second_guard() {
    // SAFETY: one thread uses it.
    let gate = unsafe { Gate::new(0u64) };
    let _first = gate.enter();
    assert!(gate.enter_if_free().is_none() && gate.try_enter().is_none());
    // Without membarrier the first guard holds the mutex, and a second would wait for it.
    if !gate.words.always_locked.load(Relaxed) {
        assert!(unwinds(|| drop(gate.enter())));
    }
}

#[test]
fn nobody_enters_a_poisoned_gate() {
    // SAFETY: one thread uses it.
    let gate = unsafe { Gate::new(0u64) };
    let visit = gate.visit();
    assert!(gate.poison().is_some() && gate.poison().is_none());
    assert!(unwinds(|| drop(visit.enter())));
    drop(visit);
    assert!(unwinds(|| drop(gate.enter())) && unwinds(|| drop(gate.try_enter())) && gate.enter_if_free().is_none());
}

fn unwinds(action: impl FnOnce()) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(action)).is_err()
}
