//! Time, handed to the policy code so that it reads no global and tests can move it.

use std::time::{Duration, Instant};

pub trait Clock {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;
}

#[derive(Clone, Copy)]
pub struct SystemClock(Instant);

impl SystemClock {
    pub fn start() -> Self {
        Self(Instant::now())
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}
