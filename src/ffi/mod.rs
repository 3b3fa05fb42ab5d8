//! The C ABI. Each call converts its arguments, calls the engine and maps the error.
//!
//! The doc comments in this folder become include/ferrule.h, whose opening notes are in cbindgen.toml.
//! Their safety rules are stated there in C's terms, not under a heading for Rust callers.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

pub mod call;
pub mod device_memory;
pub mod lists;
pub mod memory;
pub mod one_sided;
pub mod open;
pub mod peers;
pub mod progress;
pub mod requests;
pub mod send;
/// cbindgen:ignore
pub(crate) mod shared;
pub mod status;
pub mod tagged;
pub mod version;
