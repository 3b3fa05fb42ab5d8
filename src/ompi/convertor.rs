//! Getting a message's bytes out of an Open MPI convertor.

use super::host::Host;
use super::layout::{CONVERTOR_COMPLETED, CONVERTOR_DEVICE, CONVERTOR_NO_OP, CONVERTOR_UNIFIED, Convertor};
use crate::base::span::Span;

/// Whether the bytes that are left are contiguous and in host memory, so that they may be read directly.
///
/// # Safety
/// `convertor` must be prepared for sending.
#[inline(always)]
pub unsafe fn is_flat(convertor: *const Convertor) -> bool {
    // SAFETY: the caller's promise.
    let flags = unsafe { (*convertor).flags };
    flags & (CONVERTOR_NO_OP | CONVERTOR_COMPLETED | CONVERTOR_DEVICE | CONVERTOR_UNIFIED) == CONVERTOR_NO_OP
}

/// # Safety
/// `convertor` must be prepared for sending.
#[inline(always)]
pub unsafe fn bytes_left(convertor: *const Convertor) -> usize {
    // SAFETY: the caller's promise.
    unsafe { (*convertor).total - (*convertor).converted }
}

/// The next `len` bytes, where they lie.
///
/// # Safety
/// Unless `len` is 0, `convertor` must be flat and have that many left. The span lasts until its send completes.
#[inline(always)]
pub unsafe fn flat_payload(convertor: *const Convertor, len: usize) -> Span {
    if len == 0 {
        return Span::EMPTY;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let Convertor { base, datatype, converted, .. } = *convertor;
        Span::new(base.wrapping_offset((*datatype).true_lower_bound).wrapping_add(converted), len)
    }
}

/// Moves past `len` bytes. A flat convertor's position is `converted` alone, as in Open MPI's own packing.
///
/// # Safety
/// As for `flat_payload`.
#[inline(always)]
pub unsafe fn advance(convertor: *mut Convertor, len: usize) {
    if len > 0 {
        // SAFETY: the caller's promise.
        let convertor = unsafe { &mut *convertor };
        convertor.converted += len;
        if convertor.converted == convertor.total {
            convertor.flags |= CONVERTOR_COMPLETED;
        }
    }
}

/// Has Open MPI fill `room`, which it may not do to the end. Returns how much it packed.
///
/// # Safety
/// `convertor` must be prepared for sending.
#[inline(never)]
pub unsafe fn pack(host: &Host, convertor: *mut Convertor, room: Span) -> usize {
    let mut vector = libc::iovec { iov_base: room.start().cast(), iov_len: room.len() };
    let (mut count, mut packed) = (1, room.len());
    // SAFETY: the caller's promise, and the room is writable.
    let outcome = unsafe { (host.pack)(convertor, &mut vector, &mut count, &mut packed) };
    assert!(outcome >= 0, "Open MPI could not pack a message");
    packed
}
