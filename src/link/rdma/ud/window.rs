//! How many datagrams may be in flight to a peer, and how long an answer may take.

use std::time::Duration;

pub const LARGEST: u8 = 64;
/// Many peers may start at once, and the receiver has not said yet what it has room for.
const FIRST: u8 = 2;
/// A receiver that is polling holds an acknowledgement back for less than this.
const ACK_DELAY: Duration = Duration::from_millis(2);
const FIRST_ROUND_TRIP_US: u32 = 4000;

/// The window doubles with each round trip until the first loss. Then a loss halves it, and a round trip adds one.
pub struct Window {
    size: u8,
    threshold: u8,
    arrivals: u8,
    /// What the receiver has room for.
    limit: u8,
    /// The smoothed round trip.
    round_trip_us: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: FIRST, threshold: LARGEST, arrivals: 0, limit: LARGEST, round_trip_us: FIRST_ROUND_TRIP_US }
    }
}

impl Window {
    pub const LONGEST_TIMEOUT: Duration = Duration::from_millis(500);

    pub fn size(&self) -> usize {
        self.size.min(self.limit).into()
    }

    pub fn limit_to(&mut self, limit: u8) {
        self.limit = limit.clamp(1, LARGEST);
    }

    pub fn note_arrival(&mut self, round_trip: Option<Duration>) {
        self.arrivals += 1;
        if self.size < self.threshold || self.arrivals >= self.size {
            (self.size, self.arrivals) = (self.size + u8::from(self.size < self.limit), 0);
        }
        if let Some(sample) = round_trip {
            self.round_trip_us = (3 * self.round_trip_us + sample.min(Self::LONGEST_TIMEOUT).as_micros() as u32) / 4;
        }
    }

    pub fn note_loss(&mut self) {
        self.threshold = (self.size.min(self.limit) / 2).max(1);
        (self.size, self.arrivals) = (self.threshold, 0);
    }

    /// Gives the time to wait after so many pings have gone unanswered.
    pub fn timeout(&self, pings: u32) -> Duration {
        let first = ACK_DELAY + 2 * Duration::from_micros(self.round_trip_us.into());
        (first * (1 << pings.min(8))).min(Self::LONGEST_TIMEOUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_follows_loss_and_the_timeout_follows_the_round_trip() {
        let mut window = Window::default();
        let mut after = |arrivals: usize, round_trip_us: u64, is_lost: bool| {
            (0..arrivals).for_each(|_| window.note_arrival(Some(Duration::from_micros(round_trip_us))));
            is_lost.then(|| window.note_loss());
            (window.size(), window.timeout(0).as_millis())
        };
        assert_eq!([after(100, 10, false), after(0, 0, true), after(32, 50_100, false)], [(64, 2), (32, 2), (33, 102)]);
    }
}
