//! The protocols with many ranks on a seeded schedule, and their control words under loom.

mod cluster;
mod ordering;
mod programs;
mod wires;

pub use programs::check_random_program;
pub use wires::{Transfer, Wires};
