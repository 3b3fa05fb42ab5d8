//! Put and get with a list of local buffers.

use super::call::{checked_flags, ferrule_endpoint_t, ferrule_t, required, span};
use super::device_memory::refuse_device_memory;
use super::one_sided::{Arguments, ferrule_done_fn, ferrule_handle_t, submit_by};
use super::send::ferrule_segment_t;
use crate::base::error::Result;
use crate::transport::Action;
use std::ffi::{c_int, c_void};
use std::ptr::null;

/// cbindgen:ignore
const NO_BUFFER: (*const c_void, usize, *const ferrule_handle_t) = (null(), 0, null());

/// # Safety
/// As for `ferrule_putv`.
unsafe fn submit_list(
    ferrule: *mut ferrule_t,
    action: Action,
    flags: u32,
    (pieces, count): (*const ferrule_segment_t, usize),
    arguments: Arguments,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        submit_by(ferrule, checked_flags(flags, 0).map(|_| action), arguments, |engine, to, request| {
            let piece = |at| {
                let piece = required(pieces, "pieces")?.add(at).read();
                refuse_device_memory(engine, span(piece.address, piece.length, "a piece")?)
            };
            engine.submit_list(to, request, &(0..count).map(piece).collect::<Result<Vec<_>>>()?)
        })
    }
}

/// Gathers `count` local pieces, and writes them one after another from `remote_address` on. Otherwise as `ferrule_put`.
///
/// Ownership: the list is copied. The pieces must stay unchanged until the operation has ended.
/// Threads: the usual rule. Errors: as for `ferrule_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_putv(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    pieces: *const ferrule_segment_t,
    count: usize,
    remote_address: u64,
    remote_handle: *const ferrule_handle_t,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let arguments = Arguments {
        endpoint,
        local: NO_BUFFER,
        remote: (remote_address, remote_handle),
        order,
        done: (callback, context),
    };
    // SAFETY: the caller keeps to the above.
    unsafe { submit_list(ferrule, Action::Put, flags, (pieces, count), arguments) }
}

/// Reads from `remote_address` on, and scatters the bytes over `count` local pieces. Otherwise as `ferrule_get`.
///
/// Ownership: the list is copied. The pieces must be left alone until the operation has ended.
/// Threads: the usual rule. Errors: as for `ferrule_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_getv(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    pieces: *const ferrule_segment_t,
    count: usize,
    remote_address: u64,
    remote_handle: *const ferrule_handle_t,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let arguments = Arguments {
        endpoint,
        local: NO_BUFFER,
        remote: (remote_address, remote_handle),
        order,
        done: (callback, context),
    };
    // SAFETY: the caller keeps to the above.
    unsafe { submit_list(ferrule, Action::Get, flags, (pieces, count), arguments) }
}
