//! The libfabric provider. docs/libfabric.md describes what it offers.
//!
//! It only translates: the engine matches, moves and registers. The parts, each of which imports only those before it:
//! `bindings`, `abi`, `tags`, `memory`, `completions`, `resolver`, `vectors`, `state`, `send`, `receive`, `rma`, `poll`,
//! `session`, `info`, `calls`.
#![allow(unsafe_code)]

mod abi;
mod bindings;
mod calls;
mod completions;
mod info;
mod memory;
mod poll;
mod receive;
mod resolver;
mod rma;
mod send;
mod session;
mod state;
mod tags;
#[cfg(test)]
mod tests;
mod vectors;
