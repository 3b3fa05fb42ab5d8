//! Finding out whether a direct copy or messages move a put or get faster.
//!
//! Either can win by a factor of three. It depends on the processor, on how far apart the two cores are, and on
//! whether the target is polling. So operations that run alone are timed, and the loser gets a trial now and then.

use std::time::Duration;

/// Each class of sizes is four times the one before.
const CLASSES: usize = 6;
const SMALLEST_CLASS_BITS: u32 = 10;
/// The first operations of a trial also pay for cold caches.
const TRIAL_LENGTH: u8 = 3;
const FIRST_TRIAL_AFTER: u64 = 16;
/// The winner runs for as long as this many of the loser's operations take, so trials cost about 2%.
const BETWEEN_TRIALS: u64 = 128;

/// Costs are nanoseconds for a MiB.
#[derive(Clone, Copy, Default)]
struct Class {
    messages_lead: bool,
    trial_left: u8,
    winner: u64,
    loser: Option<u64>,
    spent: u64,
}

#[derive(Default)]
pub struct Race([Class; CLASSES]);

fn class_of(len: usize) -> usize {
    (len.max(1).ilog2().saturating_sub(SMALLEST_CLASS_BITS) as usize / 2).min(CLASSES - 1)
}

impl Race {
    /// Whether to go by message. Only an operation that will be `timed` may be a trial.
    pub fn prefers_messages(&self, len: usize, timed: bool) -> bool {
        let class = &self.0[class_of(len)];
        class.messages_lead != (timed && class.trial_left > 0)
    }

    pub fn record(&mut self, len: usize, by_message: bool, took: Duration) {
        let class = &mut self.0[class_of(len)];
        let cost = ((took.as_nanos().min(1 << 36) as u64) << 20) / len.max(1) as u64 + 1;
        if by_message != class.messages_lead {
            let fresh = class.trial_left == TRIAL_LENGTH;
            class.loser = Some(class.loser.filter(|_| !fresh).map_or(cost, |least| least.min(cost)));
            class.trial_left = class.trial_left.saturating_sub(1);
        } else {
            // One interrupted operation must not decide the race.
            class.winner = if class.winner == 0 { cost } else { (3 * class.winner + cost.min(2 * class.winner)) / 4 };
            class.spent += class.winner;
            if class.spent >= class.loser.map_or(FIRST_TRIAL_AFTER * class.winner, |loser| BETWEEN_TRIALS * loser) {
                (class.trial_left, class.spent) = (TRIAL_LENGTH, 0);
            }
        }
        if let Some(loser) = class.loser.filter(|&loser| class.trial_left == 0 && loser < class.winner) {
            *class = Class {
                messages_lead: !class.messages_lead,
                winner: loser,
                loser: Some(class.winner),
                ..Class::default()
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean time of many operations, given the microseconds of a direct copy and of messages.
    fn mean(race: &mut Race, len: usize, costs: [u64; 2]) -> f64 {
        let one = |_| {
            let by_message = race.prefers_messages(len, true);
            race.record(len, by_message, Duration::from_micros(costs[usize::from(by_message)]));
            costs[usize::from(by_message)]
        };
        (0..200_000).map(one).sum::<u64>() as f64 / 200_000.0
    }

    #[test]
    fn it_stays_near_the_faster_way_as_that_changes() {
        let mut race = Race::default();
        for costs in [[6, 2], [6, 500], [6, 2], [3, 4]] {
            let least = costs[0].min(costs[1]) as f64;
            assert!(mean(&mut race, 65536, costs) < 1.15 * least, "{costs:?}");
            assert!(!race.prefers_messages(2048, false), "other sizes have their own race");
        }
    }
}
