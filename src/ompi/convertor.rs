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

/// Takes up to `most` bytes where they lie.
///
/// # Safety
/// `convertor` must be flat, and the span used only until its send completes.
#[inline(always)]
pub unsafe fn take_in_place(convertor: *mut Convertor, most: usize) -> Span {
    // SAFETY: the caller's promise. A flat convertor's position is `converted` alone, as in Open MPI's own packing.
    unsafe {
        let convertor = &mut *convertor;
        let start = convertor.base.wrapping_offset((*convertor.datatype).true_lower_bound);
        let data = Span::new(start, convertor.total).skip(convertor.converted).take(most);
        convertor.converted += data.len();
        if convertor.converted == convertor.total {
            convertor.flags |= CONVERTOR_COMPLETED;
        }
        data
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
