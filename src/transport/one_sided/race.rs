//! Finding out which way moves a put or get fastest on one host.
//!
//! Each method can be three times faster than another, depending on the processor, on how far apart the two cores are,
//! and on whether the target is polling. So operations that run alone are timed. The fastest method is the *leader*,
//! and each slower one gets a short *trial* now and then.

use std::time::Duration;

/// Each class of sizes is four times the one before.
const CLASSES: usize = 6;
const SMALLEST_CLASS_BITS: u32 = 10;
/// Shorter puts are not shared, as the target's system call would cost more than it saves. A size class begins here.
const SMALLEST_SHARED: usize = 16 << 10;
/// A trial takes the best of this many operations, because the first ones pay for cold caches.
const TRIAL_LENGTH: u8 = 3;
const FIRST_TRIAL_AFTER: u64 = 16;
/// Between two trials of a method, the leader runs as long as that method would take for this many operations. Trials
/// then cost about 2%.
const BETWEEN_TRIALS: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    /// The origin has the kernel copy it.
    #[default]
    Direct,
    Messages,
    /// The origin and the target each have the kernel copy a half, at the same time.
    Shared,
}

const METHODS: [Method; 3] = [Method::Direct, Method::Messages, Method::Shared];

/// What is to be moved.
#[derive(Clone, Copy)]
pub struct Load {
    pub is_put: bool,
    pub len: usize,
}

impl Load {
    fn class(self) -> usize {
        let size = self.len.max(1).ilog2().saturating_sub(SMALLEST_CLASS_BITS) as usize / 2;
        2 * size.min(CLASSES - 1) + usize::from(self.is_put)
    }

    /// A get is never shared: the target would write to the origin's memory, perhaps after the get had failed.
    fn methods(self, target_can_fetch: bool) -> &'static [Method] {
        if target_can_fetch && self.is_put && self.len >= SMALLEST_SHARED { &METHODS } else { &METHODS[..2] }
    }
}

#[derive(Clone, Copy, Default)]
struct Class {
    leader: Method,
    /// The method on trial, and how many more operations it gets.
    trial: Option<(Method, u8)>,
    /// Another method ran last, so the leader's next operation will find cold caches.
    is_cold: bool,
    /// Each method's cost in nanoseconds for a MiB, or 0 before it has run.
    costs: [u64; METHODS.len()],
    /// For each slower method, the sum of the leader's costs since that method last ran.
    waited: [u64; METHODS.len()],
}

impl Class {
    fn record_leader(&mut self, cost: u64, methods: &[Method]) {
        let mean = &mut self.costs[self.leader as usize];
        // One interrupted operation must not decide the race.
        *mean = if *mean == 0 { cost } else { (7 * *mean + cost.min(2 * *mean)) / 8 };
        let mean = *mean;
        for &method in methods.iter().filter(|&&method| method != self.leader) {
            let (cost, waited) = (self.costs[method as usize], &mut self.waited[method as usize]);
            *waited += mean;
            if *waited >= if cost == 0 { FIRST_TRIAL_AFTER * mean } else { BETWEEN_TRIALS * cost } {
                self.trial.get_or_insert((method, TRIAL_LENGTH));
            }
        }
    }

    fn record_trial(&mut self, cost: u64, method: Method, left: u8) {
        let least = &mut self.costs[method as usize];
        *least = if left == TRIAL_LENGTH { cost } else { cost.min(*least) };
        (self.waited[method as usize], self.is_cold) = (0, true);
        self.trial = (left > 1).then_some((method, left - 1));
    }
}

/// The timings for one peer.
#[derive(Default)]
pub struct Race {
    /// They are allocated when the first operation has been timed.
    classes: Option<Box<[Class; 2 * CLASSES]>>,
    has_declined_a_fetch: bool,
}

impl Race {
    /// Starts the race again without shared puts, because the target cannot read our memory.
    pub fn stop_sharing(&mut self) {
        *self = Self { classes: None, has_declined_a_fetch: true };
    }

    /// Only an operation that will be `timed` may be a trial.
    pub fn choose(&self, load: Load, timed: bool) -> Method {
        let Some(class) = self.classes.as_ref().map(|classes| &classes[load.class()]) else { return Method::default() };
        class.trial.filter(|_| timed).map_or(class.leader, |(method, _)| method)
    }

    /// Records the time of the last timed operation that `choose` was asked about.
    pub fn record(&mut self, load: Load, took: Duration) {
        let class = &mut self.classes.get_or_insert_default()[load.class()];
        let cost = ((took.as_nanos().min(1 << 36) as u64) << 20) / load.len.max(1) as u64 + 1;
        match class.trial {
            Some((method, left)) => class.record_trial(cost, method, left),
            None if class.is_cold => class.is_cold = false,
            None => class.record_leader(cost, load.methods(!self.has_declined_a_fetch)),
        }
        if class.trial.is_none() {
            for method in METHODS {
                if (1..class.costs[class.leader as usize]).contains(&class.costs[method as usize]) {
                    // The old leader may only have had a bad moment, so its next trial comes early.
                    let old = class.leader as usize;
                    class.waited[old] = (BETWEEN_TRIALS - FIRST_TRIAL_AFTER) * class.costs[old];
                    (class.leader, class.is_cold) = (method, true);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUT: Load = Load { is_put: true, len: 65536 };

    /// The mean time of many operations, given the microseconds of each method.
    fn mean(race: &mut Race, load: Load, costs: [u64; 3]) -> f64 {
        let one = |_| {
            let cost = costs[race.choose(load, true) as usize];
            race.record(load, Duration::from_micros(cost));
            cost
        };
        (0..400_000).map(one).sum::<u64>() as f64 / 400_000.0
    }

    #[test]
    fn it_stays_near_the_fastest_way_as_that_changes() {
        let mut race = Race::default();
        for costs in [[6, 2, 4], [6, 500, 500], [6, 2, 4], [3, 4, 5], [6, 8, 3], [6, 500, 500], [6, 8, 3]] {
            let least = costs.into_iter().min().unwrap() as f64;
            assert!(mean(&mut race, PUT, costs) < 1.15 * least, "{costs:?}");
            for other in [Load { len: 2048, ..PUT }, Load { is_put: false, ..PUT }] {
                assert_eq!(race.choose(other, false), Method::Direct, "other loads have their own race");
            }
        }
    }

    #[test]
    fn the_cold_start_after_a_trial_does_not_unseat_the_leader() {
        let (mut race, mut last, mut shared) = (Race::default(), Method::Direct, 0);
        for _ in 0..100_000 {
            let method = race.choose(PUT, true);
            let cost = [30, 60, 28][method as usize] + if method == last { 0 } else { 50 };
            race.record(PUT, Duration::from_micros(cost));
            (last, shared) = (method, shared + usize::from(method == Method::Shared));
        }
        assert!(shared > 97_000, "{shared}");
    }

    #[test]
    fn gets_and_short_puts_are_never_shared() {
        for load in [Load { is_put: false, ..PUT }, Load { len: SMALLEST_SHARED - 1, ..PUT }] {
            assert_eq!(mean(&mut Race::default(), load, [5, 5, 1]), 5.0);
        }
    }
}
