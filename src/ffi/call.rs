//! What every call shares: the handle, the guard, and checks of raw arguments.

use super::shared::Member;
use super::status::remember;
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::engine::Engine;
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;

/// One user's handle on the process's engine.
pub struct ferrule_t {
    pub(super) member: Member,
    pub(super) address: Vec<u8>,
    pub(super) max_send_size: usize,
}

/// A peer. It is a number, not a pointer, so a stale or made-up one gives `FERRULE_ERR_INVALID`.
pub type ferrule_endpoint_t = u64;

/// Never a valid endpoint.
pub const FERRULE_NO_ENDPOINT: ferrule_endpoint_t = 0;
/// Every peer, for `ferrule_flush` and `ferrule_dump`.
pub const FERRULE_ALL_ENDPOINTS: ferrule_endpoint_t = 0x7fff_ffff_ffff_ffff;

/// Tags run from 0 to one less than this.
pub const FERRULE_TAG_COUNT: c_uint = 255;

/// As `order`: the operation may overtake earlier puts, gets and atomics to the same peer.
pub const FERRULE_ORDER_ANY: u8 = 255;
/// As `order`, like any other value below 255: it starts only once those have completed at the target.
pub const FERRULE_ORDER_STRICT: u8 = 0;

thread_local! {
    /// cbindgen:ignore
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs one of the user's callbacks. They never nest, as progress from inside one runs no others.
#[inline(always)]
pub(super) fn call_back(callback: impl FnOnce()) {
    IN_CALLBACK.set(true);
    callback();
    IN_CALLBACK.set(false);
}

/// After this, no other thread is in a callback that the caller has replaced.
pub(super) fn await_replaced_callback(engine: &Engine, replaced: bool) {
    if replaced && !IN_CALLBACK.get() {
        engine.await_running_callback();
    }
}

/// A call that waits for callbacks to run would wait for ever inside one.
pub(super) fn refuse_in_callback(call: &str) -> Result<()> {
    if IN_CALLBACK.get() {
        Err(Status::InCallback.because(format!("{call} cannot be called from a callback")))
    } else {
        Ok(())
    }
}

/// # Safety
/// `ferrule` must be NULL or an open handle.
#[inline(always)]
pub(super) unsafe fn call_for_count(
    ferrule: *mut ferrule_t,
    action: impl FnOnce(&ferrule_t, &Engine) -> Result<c_int>,
) -> c_int {
    let outcome = required(ferrule, "ferrule").and_then(|ferrule| {
        // SAFETY: the caller's promise.
        let ferrule = unsafe { ferrule.as_ref() };
        ferrule.member.run(|engine| action(ferrule, engine))
    });
    outcome.unwrap_or_else(remember)
}

/// # Safety
/// As for `call_for_count`.
#[inline(always)]
pub(super) unsafe fn call(ferrule: *mut ferrule_t, action: impl FnOnce(&ferrule_t, &Engine) -> Result<()>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { call_for_count(ferrule, |ferrule, engine| action(ferrule, engine).map(|()| 0)) }
}

#[inline(always)]
pub(super) fn required<T>(pointer: *const T, name: &str) -> Result<NonNull<T>> {
    #[cold]
    fn is_null(name: &str) -> Error {
        Status::Invalid.because(format!("`{name}` is NULL"))
    }
    NonNull::new(pointer.cast_mut()).ok_or_else(|| is_null(name))
}

/// # Safety
/// As for `Span::new`, unless the pointer is NULL.
#[inline(always)]
pub(super) unsafe fn span(start: *const c_void, len: usize, name: &str) -> Result<Span> {
    #[cold]
    fn refusal(start: *const c_void, len: usize, name: &str) -> Error {
        let too_long = || Status::Invalid.because(format!("`{name}` cannot be {len} bytes long"));
        required(start, name).err().unwrap_or_else(too_long)
    }
    // One less than NULL overflows with any length but 0.
    if len > isize::MAX as usize || start.addr().wrapping_sub(1).checked_add(len).is_none() {
        return Err(refusal(start, len, name));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Span::new(start.cast(), len) })
}

#[inline(always)]
pub(super) fn checked_tag(tag: c_uint) -> Result<u16> {
    match tag {
        0..FERRULE_TAG_COUNT => Ok(tag as u16),
        _ => Err(Status::Invalid.because(format!("tag {tag} is not below {FERRULE_TAG_COUNT}"))),
    }
}

/// Unknown flags are refused, so that they can be given a meaning later.
#[inline(always)]
pub(super) fn checked_flags(flags: u32, known: u32) -> Result<u32> {
    match flags & !known {
        0 => Ok(flags),
        unknown => Err(Status::Invalid.because(format!("flags {unknown:#x} mean nothing in this call"))),
    }
}

/// A caller's struct that begins with its size, and so may be shorter or longer than ours.
pub(super) struct Growable<T>(Span, std::marker::PhantomData<T>);

impl<T> Growable<T> {
    /// # Safety
    /// `pointer` must be NULL, or valid for as many bytes as it says until the result has been used.
    pub unsafe fn at(pointer: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let room =
            unsafe { Span::new(pointer.cast(), required(pointer, name)?.cast::<usize>().read().min(size_of::<T>())) };
        if room.len() < size_of::<usize>() {
            return Err(Status::Invalid.because(format!("set `{name}->size` to the size of its struct")));
        }
        Ok(Self(room, std::marker::PhantomData))
    }

    /// `value` is told how many of its bytes fit.
    pub fn write(self, value: impl FnOnce(usize) -> T) {
        let value = value(self.0.len());
        // SAFETY: the room is no longer than the value.
        self.0.append(unsafe { Span::new((&raw const value).cast(), self.0.len()) });
    }
}
