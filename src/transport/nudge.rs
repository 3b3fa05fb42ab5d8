//! When to wake the service thread of a target that does not answer.

use std::time::Duration;

/// A target that is polling answers far sooner than this.
const FIRST_DELAY: Duration = Duration::from_micros(20);
const LONGEST_DELAY: Duration = Duration::from_millis(100);

/// The time of the next nudge, and the present back-off. The first question starts the timer.
#[derive(Default)]
pub struct Nudge(Option<(Duration, Duration)>);

impl Nudge {
    /// For any sign that the target is answering.
    #[inline(always)]
    pub fn cancel(&mut self) {
        self.0 = None;
    }

    #[inline]
    pub fn is_due(&mut self, now: Duration) -> bool {
        let (due, delay) = *self.0.get_or_insert((now + FIRST_DELAY, FIRST_DELAY));
        if now >= due {
            let delay = (delay * 4).min(LONGEST_DELAY);
            self.0 = Some((now + delay, delay));
        }
        now >= due
    }

    /// About how long the target had been silent at the last nudge. The delays so far add up to a third of the next.
    pub fn waited(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |(_, delay)| delay / 3)
    }
}
