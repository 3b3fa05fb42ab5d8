//! Pieces that know nothing of peers: errors, settings, pools, raw memory, the clock and the engine's gate.

pub mod buffer;
#[cfg(test)]
pub mod c_claims;
pub mod callback;
pub mod clock;
pub mod cpu;
pub mod error;
#[cfg(test)]
pub mod fuzz;
pub mod gate;
mod heap;
pub mod layout;
pub mod peer;
pub mod pool;
pub mod settings;
pub mod span;
pub mod storage;
pub mod thread;
pub mod ticker;
pub mod warning;
pub mod wire;

/// Property tests draw the same cases on every run, unless `PROPTEST_RNG_SEED` says otherwise.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let mut config = Config { cases, failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
