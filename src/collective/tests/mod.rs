//! The protocols with many ranks on a seeded schedule, and their control words under loom.

mod cluster;
mod ordering;
mod programs;
