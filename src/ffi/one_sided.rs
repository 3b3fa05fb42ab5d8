//! Registrations, put, get and atomics.

use super::call::{FERRULE_ORDER_ANY, call, call_back, checked_flags, ferrule_endpoint_t, ferrule_t, required, span};
use super::device_memory::refuse_device_memory;
use crate::base::callback::Callback;
use crate::base::error::{Result, Status};
use crate::engine::{Callbacks, Engine};
use crate::link::region::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, RegionHandle};
use crate::transport::{Action, Atomic, AtomicOp, Completion, Endpoint, Outcome, Request};
use std::ffi::{c_int, c_uint, c_void};

/// The memory will receive gets, or the results of atomics.
pub const FERRULE_ACCESS_LOCAL_WRITE: u32 = 1;
/// Peers may get from it.
pub const FERRULE_ACCESS_REMOTE_READ: u32 = 2;
/// Peers may put to it.
pub const FERRULE_ACCESS_REMOTE_WRITE: u32 = 4;
/// Peers may run atomics on it.
pub const FERRULE_ACCESS_REMOTE_ATOMIC: u32 = 8;
/// All of the above.
pub const FERRULE_ACCESS_ALL: u32 = 15;

/// Adds, wrapping round.
pub const FERRULE_ATOMIC_ADD: c_uint = 1;
/// Bitwise.
pub const FERRULE_ATOMIC_AND: c_uint = 2;
pub const FERRULE_ATOMIC_OR: c_uint = 3;
pub const FERRULE_ATOMIC_XOR: c_uint = 4;
/// Logical: the word becomes 0 or 1.
pub const FERRULE_ATOMIC_LAND: c_uint = 5;
pub const FERRULE_ATOMIC_LOR: c_uint = 6;
pub const FERRULE_ATOMIC_LXOR: c_uint = 7;
/// The word becomes the operand.
pub const FERRULE_ATOMIC_SWAP: c_uint = 8;
/// Of signed values.
pub const FERRULE_ATOMIC_MIN: c_uint = 9;
pub const FERRULE_ATOMIC_MAX: c_uint = 10;

/// In an atomic's `flags`: the word and the result have 32 bits, not 64.
pub const FERRULE_ATOMIC_32BIT: u32 = 1;

const _: () = assert!(
    FERRULE_ACCESS_REMOTE_READ == REMOTE_READ as u32
        && FERRULE_ACCESS_REMOTE_WRITE == REMOTE_WRITE as u32
        && FERRULE_ACCESS_REMOTE_ATOMIC == REMOTE_ATOMIC as u32
);

/// A registration. It is plain bytes of a size that never changes, for the host to pass to peers by any means.
#[repr(C)]
pub struct ferrule_handle_t {
    pub bytes: [u8; 64],
}

/// Says that a put, get or atomic has ended. With `FERRULE_OK` it is complete at the target and any result is in place.
pub type ferrule_done_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, endpoint: ferrule_endpoint_t, status: c_int)>;

/// Lets peers that are given the handle reach `size` bytes at `base`, in the ways that `access` names.
///
/// They do so at any time, also while this process makes no calls. Registrations may overlap. Add peers on other
/// hosts first: until then nothing is pinned, and memory that is not pinned is served by message, more slowly.
///
/// Ownership: the memory must stay mapped, and writable if peers may write, until it is deregistered.
/// Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_register_mem(
    ferrule: *mut ferrule_t,
    base: *mut c_void,
    size: usize,
    access: u32,
    handle: *mut ferrule_handle_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, and the caller vouches for the memory.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let (out, memory) = (required(handle, "handle")?, refuse_device_memory(engine, span(base, size, "base")?)?);
            let access = checked_flags(access, FERRULE_ACCESS_ALL)? as u8;
            out.write(ferrule_handle_t { bytes: engine.register(ferrule.member.user, memory, access, None).encode() });
            Ok(())
        })
    }
}

/// Ends a registration. Operations that peers on this host start afterwards fail with OUT_OF_RANGE. One from another
/// host may still reach the memory, for as long as that stays mapped and cached, or may end the connection.
///
/// Ownership: the memory may be freed once the operations that peers started earlier have completed.
/// Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_deregister_mem(ferrule: *mut ferrule_t, handle: *const ferrule_handle_t) -> c_int {
    // SAFETY: the pointers are NULL or valid.
    unsafe { call(ferrule, |_, engine| engine.deregister(region(handle, "handle")?.key)) }
}

/// # Safety
/// `handle` must be NULL or valid.
unsafe fn region(handle: *const ferrule_handle_t, name: &str) -> Result<RegionHandle> {
    // SAFETY: the caller's promise.
    RegionHandle::decode(unsafe { &required(handle, name)?.as_ref().bytes })
}

/// cbindgen:ignore
// The arguments that all operations share.
pub(super) struct Arguments {
    pub endpoint: ferrule_endpoint_t,
    pub local: (*const c_void, usize, *const ferrule_handle_t),
    pub remote: (u64, *const ferrule_handle_t),
    pub order: u8,
    pub done: (ferrule_done_fn, *mut c_void),
}

/// # Safety
/// The pointers must be NULL or as `ferrule_put` describes them.
#[inline]
unsafe fn submit(ferrule: *mut ferrule_t, action: Result<Action>, arguments: Arguments) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { submit_by(ferrule, action, arguments, Engine::submit) }
}

/// # Safety
/// As for `submit`.
#[inline]
pub(super) unsafe fn submit_by(
    ferrule: *mut ferrule_t,
    action: Result<Action>,
    arguments: Arguments,
    start_it: impl FnOnce(&Engine, Endpoint, Request) -> Result<()>,
) -> c_int {
    let Arguments {
        endpoint,
        local: (start, len, local_handle),
        remote: (address, handle),
        order,
        done: (callback, context),
    } = arguments;
    // SAFETY: the caller's promise.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let local = refuse_device_memory(engine, span(start, len, "local")?)?;
            let local_key = (!local_handle.is_null())
                .then(|| region(local_handle, "local_handle"))
                .transpose()?
                .map(|each| each.key);
            local_key.map(|key| engine.check_local(key, local)).transpose()?;
            let callback = callback.map(|callback| {
                Callback::new(move |&Outcome { endpoint, status }| {
                    call_back(|| callback(context, endpoint.0, status as c_int))
                })
            });
            let completion = Completion { user: ferrule.member.user, callback };
            let (region, ordered) = (region(handle, "remote_handle")?, order != FERRULE_ORDER_ANY);
            let local_region = local_key.map(|key| key.index);
            engine.make_room_for_operation(Callbacks::Wait);
            start_it(
                engine,
                Endpoint(endpoint),
                Request { action: action?, local, local_region, address, region, ordered, completion },
            )
        })
    }
}

fn width(flags: u32) -> u8 {
    if flags & FERRULE_ATOMIC_32BIT != 0 { 4 } else { 8 }
}

fn atomic(op: Result<AtomicOp>, operand: u64, compare: u64, flags: u32) -> Result<Action> {
    Ok(Action::Atomic(Atomic { op: op?, width: width(checked_flags(flags, FERRULE_ATOMIC_32BIT)?), operand, compare }))
}

fn named_op(op: c_uint) -> Result<AtomicOp> {
    let known = (op <= FERRULE_ATOMIC_MAX).then(|| AtomicOp::from_code(op as u8)).flatten();
    known.ok_or_else(|| Status::Invalid.because(format!("{op} is not an atomic operation")))
}

/// Writes `size` bytes from `local` to `remote_address`, an address in the peer inside `remote_handle`'s registration.
///
/// `local` need not be registered; if `local_handle` is not NULL, it must cover it. `flags` must be 0. After
/// `FERRULE_OK` the operation ends exactly once: the callback, which may be NULL, gets its status from a later
/// progress, and `ferrule_flush` waits for it. After an error nothing was started.
///
/// With 4,096 puts, gets and atomics outstanding, each of these calls first waits for room, unless it is made from a
/// callback. It runs no callback meanwhile, and goes on after a second in which no peer has taken anything.
///
/// Ownership: the handles are copied. `local` must stay unchanged until the operation has ended.
/// Threads: the usual rule. Errors: INVALID, OUT_OF_RANGE, ACCESS, PEER_LOST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_put(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    local: *const c_void,
    remote_address: u64,
    local_handle: *const ferrule_handle_t,
    remote_handle: *const ferrule_handle_t,
    size: usize,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let (local, remote, done) = ((local, size, local_handle), (remote_address, remote_handle), (callback, context));
    // SAFETY: the caller keeps to the above.
    unsafe {
        submit(
            ferrule,
            checked_flags(flags, 0).map(|_| Action::Put),
            Arguments { endpoint, local, remote, order, done },
        )
    }
}

/// Reads `size` bytes from `remote_address` into `local`. Otherwise as `ferrule_put`.
///
/// Ownership: `local` must be left alone until the operation has ended. Threads: the usual rule.
/// Errors: as for `ferrule_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_get(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *const ferrule_handle_t,
    remote_handle: *const ferrule_handle_t,
    size: usize,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let (local, remote, done) =
        ((local.cast_const(), size, local_handle), (remote_address, remote_handle), (callback, context));
    // SAFETY: the caller keeps to the above.
    unsafe {
        submit(
            ferrule,
            checked_flags(flags, 0).map(|_| Action::Get),
            Arguments { endpoint, local, remote, order, done },
        )
    }
}

/// Applies `op` and `operand` to the aligned word at `remote_address`. Otherwise as `ferrule_put`.
///
/// It is atomic with respect to every other atomic of ferrule's of that width on that word, from any process. The
/// owner's own CPU atomics count among those only with `atomic_domain=cpu`, or with no peer on another host.
///
/// Ownership: the handle is copied. Threads: the usual rule. Errors: as for `ferrule_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_atomic_op(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    remote_address: u64,
    remote_handle: *const ferrule_handle_t,
    op: c_uint,
    operand: u64,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let (local, remote, done) =
        ((std::ptr::null(), 0, std::ptr::null()), (remote_address, remote_handle), (callback, context));
    // SAFETY: the caller keeps to the above.
    unsafe {
        submit(ferrule, atomic(named_op(op), operand, 0, flags), Arguments { endpoint, local, remote, order, done })
    }
}

/// Like `ferrule_atomic_op`, and stores the word's old value at `local`.
///
/// Ownership: `local` must be left alone until the operation has ended. Threads: the usual rule.
/// Errors: as for `ferrule_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_atomic_fop(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *const ferrule_handle_t,
    remote_handle: *const ferrule_handle_t,
    op: c_uint,
    operand: u64,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let local = (local.cast_const(), width(flags).into(), local_handle);
    let (remote, done) = ((remote_address, remote_handle), (callback, context));
    // SAFETY: the caller keeps to the above.
    unsafe {
        submit(ferrule, atomic(named_op(op), operand, 0, flags), Arguments { endpoint, local, remote, order, done })
    }
}

/// Sets the word to `value` if it equals `compare`, and stores its old value at `local`. Otherwise as `ferrule_atomic_fop`.
///
/// Ownership: `local` must be left alone until the operation has ended. Threads: the usual rule.
/// Errors: as for `ferrule_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_atomic_cswap(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    local: *mut c_void,
    remote_address: u64,
    local_handle: *const ferrule_handle_t,
    remote_handle: *const ferrule_handle_t,
    compare: u64,
    value: u64,
    flags: u32,
    order: u8,
    callback: ferrule_done_fn,
    context: *mut c_void,
) -> c_int {
    let local = (local.cast_const(), width(flags).into(), local_handle);
    let (remote, done) = ((remote_address, remote_handle), (callback, context));
    let action = atomic(Ok(AtomicOp::CompareSwap), value, compare, flags);
    // SAFETY: the caller keeps to the above.
    unsafe { submit(ferrule, action, Arguments { endpoint, local, remote, order, done }) }
}
