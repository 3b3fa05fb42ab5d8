//! Test data that a sender and its receiver can both compute.

use fastrand::Rng;
use std::sync::LazyLock;

pub const SLICE: usize = 200_000;

/// Checked bytes are cut from this, at an offset that their sender and receiver both know.
pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Rng::with_seed(0);
    // Many zeros, which the ring's check must not mistake for bytes that have landed.
    (0..2 * SLICE).map(|_| if random.bool() { 0 } else { random.u8(..) }).collect()
});

pub fn noise(serial: usize, len: usize) -> &'static [u8] {
    &NOISE[serial * 31 % SLICE..][..len]
}
