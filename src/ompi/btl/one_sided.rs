//! The modules' registrations, put, get and atomics.

use super::{Btl, ob1};
use crate::base::callback::Callback;
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::engine::Callbacks;
use crate::link::region::RegionHandle;
use crate::ompi::layout::*;
use crate::transport::{Action, Atomic, AtomicOp, Completion, Outcome, Request};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// Open MPI's further bits say what kind of memory it is.
const ALL_RIGHTS: u8 = 0xf;

/// Open MPI copies the handle's bytes to peers. `endpoint` may be -1, for any.
pub unsafe extern "C" fn register_mem(
    _: *mut Module,
    endpoint: HostEndpoint,
    base: *mut u8,
    size: usize,
    access: u32,
) -> *mut Handle {
    let mut handle = null_mut();
    // SAFETY: called through a module, with memory that lasts until it is deregistered.
    unsafe {
        let btl = Btl::get();
        btl.run(|engine| {
            handle = Box::into_raw(Box::new(
                engine
                    .register(btl.member.user, Span::new(base, size), access as u8 & ALL_RIGHTS, Some(endpoint.peer()))
                    .encode(),
            ));
            Ok(SUCCESS)
        });
    }
    handle
}

pub unsafe extern "C" fn deregister_mem(_: *mut Module, handle: *mut Handle) -> c_int {
    // SAFETY: called through a module, with a handle from `register_mem`.
    let (btl, handle) = unsafe { (Btl::get(), Box::from_raw(handle)) };
    btl.run(|engine| engine.deregister(RegionHandle::decode(&handle)?.key).map(|()| SUCCESS))
}

/// The arguments that all five operations share.
struct Arguments {
    endpoint: HostEndpoint,
    local: (*mut u8, usize, *mut Handle),
    remote: (u64, *const Handle),
    order: c_int,
    done: (Done, *mut c_void, *mut c_void),
}

/// osc/rdma ignores a completion's status, and retries some refusals for ever, so every failure ends the job.
///
/// # Safety
/// The arguments must be those of a call through a module.
#[inline]
unsafe fn submit(action: Action, arguments: Arguments) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { submit_from(decode(arguments.local.2), action, arguments) }
}

/// # Safety
/// The handle must be NULL or from `register_mem`.
#[inline(always)]
unsafe fn decode(handle: *const Handle) -> Option<RegionHandle> {
    // SAFETY: the caller's promise.
    RegionHandle::decode(unsafe { handle.as_ref() }?).ok()
}

/// # Safety
/// As for `submit`, and `registration` must be the decoded local handle.
#[inline(always)]
unsafe fn submit_from(registration: Option<RegionHandle>, action: Action, arguments: Arguments) -> c_int {
    let Arguments {
        endpoint,
        local: (start, len, local_handle),
        remote: (address, handle),
        order,
        done: (done, context, data),
    } = arguments;
    // SAFETY: the caller's promise. The local buffer and the callback's arguments last until completion.
    unsafe {
        let btl = Btl::get();
        let callback = Callback::new(move |&Outcome { status, .. }| match (status, done) {
            (Status::Ok, Some(done)) => {
                done(Btl::get().module(endpoint.role()), endpoint, start, local_handle, context, data, SUCCESS)
            }
            (Status::Ok, None) => {}
            _ => fail(Btl::get(), &status.into()),
        });
        let accepted: Result<()> = btl.member.run(|engine| {
            let region = RegionHandle::decode(handle.as_ref().ok_or(Status::Invalid)?)?;
            let completion = Completion { user: btl.member.user, callback: Some(callback) };
            let (local, ordered) = (Span::new(start, len), order != c_int::from(NO_ORDER));
            // ob1's gets are bounded by the application's receives, and ob1 is not ready for progress here.
            if !registration.as_ref().is_some_and(ob1::is_for_a_receive) {
                engine.make_room_for_operation(Callbacks::Run);
            }
            let local_region = registration.filter(|_| endpoint.peer().is_remote()).map(|each| each.key.index);
            engine
                .submit(endpoint.peer(), Request { action, local, local_region, address, region, ordered, completion })
        });
        accepted.inspect_err(|error| fail(btl, error)).map_or(ERROR, |()| SUCCESS)
    }
}

#[cold]
fn fail(btl: &Btl, error: &Error) {
    btl.raise(None, &error.within("a one-sided operation failed"));
}

/// # Safety
/// As for `submit`.
#[inline]
unsafe fn submit_atomic(
    op: Option<AtomicOp>,
    operand: u64,
    compare: u64,
    flags: c_int,
    mut arguments: Arguments,
) -> c_int {
    let width = if flags & ATOMIC_32BIT != 0 { 4 } else { 8 };
    // osc/rdma asks for operations that were never offered, and on this answer uses get and put under its lock.
    let Some(op) = op.filter(|_| flags & !ATOMIC_32BIT == 0 && arguments.remote.0.is_multiple_of(width.into())) else {
        return ERR_NOT_SUPPORTED;
    };
    arguments.local.1 = if arguments.local.0.is_null() { 0 } else { width.into() };
    let atomic = Atomic { op, width, operand, compare };
    // SAFETY: the caller's promise.
    unsafe {
        if arguments.remote.1.is_null() {
            apply_here(atomic, arguments)
        } else {
            submit(Action::Atomic(atomic), arguments)
        }
    }
}

/// 4.1 gives no handle for a compare-and-swap on a window that this process has mapped, and the address is then ours.
///
/// # Safety
/// As for `submit`.
#[cold]
unsafe fn apply_here(atomic: Atomic, arguments: Arguments) -> c_int {
    let Arguments { endpoint, local: (start, len, handle), remote: (address, _), done: (done, context, data), .. } =
        arguments;
    // SAFETY: the caller's promise.
    unsafe {
        let word = Span::new(std::ptr::with_exposed_provenance(address as usize), atomic.width.into());
        let Some(old) = atomic.apply(word) else { return ERR_NOT_SUPPORTED };
        Span::new(start, len).append_bytes(&old.to_le_bytes()[..len]);
        done.inspect(|done| done(Btl::get().module(endpoint.role()), endpoint, start, handle, context, data, SUCCESS));
    }
    SUCCESS
}

/// Not minimum and maximum: Open MPI does not say whether the values are signed.
fn offered(op: c_int) -> Option<AtomicOp> {
    Some(match op {
        ATOMIC_ADD => AtomicOp::Add,
        ATOMIC_AND => AtomicOp::And,
        ATOMIC_OR => AtomicOp::Or,
        ATOMIC_XOR => AtomicOp::Xor,
        ATOMIC_LAND => AtomicOp::LogicalAnd,
        ATOMIC_LOR => AtomicOp::LogicalOr,
        ATOMIC_LXOR => AtomicOp::LogicalXor,
        ATOMIC_SWAP => AtomicOp::Swap,
        _ => return None,
    })
}

pub unsafe extern "C" fn put(
    _: *mut Module,
    endpoint: HostEndpoint,
    local: *mut u8,
    address: u64,
    local_handle: *mut Handle,
    handle: *const Handle,
    size: usize,
    _flags: c_int,
    order: c_int,
    done: Done,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let (local, remote, done) = ((local, size, local_handle), (address, handle), (done, context, data));
    // SAFETY: called through a module.
    unsafe { submit(Action::Put, Arguments { endpoint, local, remote, order, done }) }
}

pub unsafe extern "C" fn get(
    _: *mut Module,
    endpoint: HostEndpoint,
    local: *mut u8,
    address: u64,
    local_handle: *mut Handle,
    handle: *const Handle,
    mut size: usize,
    _flags: c_int,
    order: c_int,
    done: Done,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    // SAFETY: called through a module.
    unsafe {
        let registration = decode(local_handle);
        if registration.as_ref().is_some_and(ob1::is_for_a_receive) {
            // After a shorter get ob1 reports the truncation itself. After a refusal it has the message sent instead.
            let Some(room) = ob1::room_for_get(Btl::get(), data, local, address, size) else {
                return ERR_OUT_OF_RESOURCE;
            };
            size = room;
        }
        let (local, remote, done) = ((local, size, local_handle), (address, handle), (done, context, data));
        submit_from(registration, Action::Get, Arguments { endpoint, local, remote, order, done })
    }
}

pub unsafe extern "C" fn atomic_op(
    module: *mut Module,
    endpoint: HostEndpoint,
    address: u64,
    handle: *const Handle,
    op: c_int,
    operand: u64,
    flags: c_int,
    order: c_int,
    done: Done,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    // SAFETY: called through a module.
    unsafe {
        atomic_fop(
            module,
            endpoint,
            null_mut(),
            address,
            null_mut(),
            handle,
            op,
            operand,
            flags,
            order,
            done,
            context,
            data,
        )
    }
}

pub unsafe extern "C" fn atomic_fop(
    _: *mut Module,
    endpoint: HostEndpoint,
    local: *mut u8,
    address: u64,
    local_handle: *mut Handle,
    handle: *const Handle,
    op: c_int,
    operand: u64,
    flags: c_int,
    order: c_int,
    done: Done,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let (local, remote, done) = ((local, 0, local_handle), (address, handle), (done, context, data));
    // SAFETY: called through a module.
    unsafe { submit_atomic(offered(op), operand, 0, flags, Arguments { endpoint, local, remote, order, done }) }
}

pub unsafe extern "C" fn atomic_cswap(
    _: *mut Module,
    endpoint: HostEndpoint,
    local: *mut u8,
    address: u64,
    local_handle: *mut Handle,
    handle: *const Handle,
    compare: u64,
    value: u64,
    flags: c_int,
    order: c_int,
    done: Done,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let (local, remote, done) = ((local, 0, local_handle), (address, handle), (done, context, data));
    // SAFETY: called through a module.
    unsafe {
        submit_atomic(
            Some(AtomicOp::CompareSwap),
            value,
            compare,
            flags,
            Arguments { endpoint, local, remote, order, done },
        )
    }
}
