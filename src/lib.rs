//! ferrule moves bytes between processes, for C programs, for unmodified Open MPI and for users of libfabric.
//!
//! The layers, each importing only those after it: `command`, `ompi`, `fabric`, `ffi`, `engine`, `collective`, `window`,
//! `tagged`, `transport`, `link`, `memory`, `device`, `base`. docs/architecture.md explains them.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("ferrule needs 64-bit little-endian Linux");

/// cbindgen:ignore
mod base;
/// cbindgen:ignore
mod collective;
/// cbindgen:ignore
mod command;
/// cbindgen:ignore
mod device;
/// cbindgen:ignore
mod engine;
/// cbindgen:ignore
mod fabric;
pub mod ffi;
/// cbindgen:ignore
mod link;
/// cbindgen:ignore
mod memory;
/// cbindgen:ignore
mod ompi;
/// cbindgen:ignore
#[cfg(test)]
mod simulation;
/// cbindgen:ignore
#[cfg(test)]
mod structure;
/// cbindgen:ignore
mod tagged;
/// cbindgen:ignore
mod transport;
/// cbindgen:ignore
mod window;
