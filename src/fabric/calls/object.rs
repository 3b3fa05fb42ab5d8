//! What the objects that an application holds have in common.

use crate::fabric::abi::*;
use crate::fabric::send::Shortcut;
use crate::fabric::session::Session;
use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::Arc;

/// What a domain shares with its objects. Each of them holds one reference, so the domain knows when it is busy.
pub struct Scope {
    pub session: Arc<Session>,
    pub number: u16,
    pub has_provider_keys: bool,
}

/// libfabric's descriptor, followed by what only the provider sees.
#[repr(C)]
pub struct Object<Descriptor, Own> {
    pub descriptor: Descriptor,
    pub session: Arc<Session>,
    pub scope: Arc<Scope>,
    pub own: Own,
}

pub type Domain = Object<fid_domain, ()>;
pub type Endpoint = Object<fid_ep, EndpointPart>;

pub struct EndpointPart {
    /// Its index in the state.
    pub index: usize,
    /// For untagged and for tagged messages. They are read and written only inside the session's gate.
    pub shortcuts: [Cell<Shortcut>; 2],
}

impl<Descriptor, Own> Object<Descriptor, Own> {
    /// # Safety
    /// `out` must be valid.
    pub unsafe fn hand_out(out: *mut *mut Descriptor, scope: &Arc<Scope>, descriptor: Descriptor, own: Own) {
        let object = Self { descriptor, session: scope.session.clone(), scope: scope.clone(), own };
        // SAFETY: the caller's promise. The descriptor comes first.
        unsafe { *out = Box::into_raw(Box::new(object)).cast() };
    }

    /// # Safety
    /// The pointer must be one that `hand_out` has given for this type, and the object stay open.
    #[inline(always)]
    pub unsafe fn at<'a, Any>(pointer: *mut Any) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*pointer.cast() }
    }

    /// Frees the object if `release` agrees.
    ///
    /// # Safety
    /// As for `at`, and nothing may use the object after a success.
    pub unsafe fn close(pointer: *mut fid, release: impl FnOnce(&Self) -> Outcome) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { code(release(Self::at(pointer)).map(|()| drop(Box::from_raw(pointer.cast::<Self>())))) }
    }
}

/// libfabric never writes to a table.
pub fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

pub fn header(class: u32, context: *mut c_void, ops: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: table(ops) }
}

/// Whether blocking calls are allowed with this wait object. There is none that the application could wait on itself.
pub fn allows_waiting(wait_obj: fi_wait_obj) -> Outcome<bool> {
    require([FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&wait_obj), FI_ENOSYS)?;
    Ok(wait_obj != FI_WAIT_NONE)
}

/// Copies as much as fits, and sets the length to that of the whole. Returns whether all did.
///
/// # Safety
/// `len` must be valid, and `room` that long.
pub unsafe fn give(bytes: &[u8], room: *mut c_void, len: *mut usize) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let count = if room.is_null() { 0 } else { bytes.len().min(*len) };
        bytes.iter().take(count).enumerate().for_each(|(at, &byte)| *room.cast::<u8>().add(at) = byte);
        *len = bytes.len();
        count == bytes.len()
    }
}

/// As `give`, for text without its NUL. What is written always ends with one.
///
/// # Safety
/// As for `give`.
pub unsafe fn give_text(text: &[u8], room: *mut c_char, len: *mut usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let fitting = &text[..text.len().min((*len).saturating_sub(1))];
        give(&[fitting, &[0]].concat(), room.cast(), len);
        *len = text.len() + 1;
    }
}

/// The entry of both kinds of queue. An error's `prov_errno` is the negative of the engine's status.
pub unsafe extern "C" fn strerror<Queue>(
    _: *mut Queue,
    prov_errno: i32,
    _data: *const c_void,
    room: *mut c_char,
    mut len: usize,
) -> *const c_char {
    let status = crate::base::error::Status::from_code(prov_errno.wrapping_neg());
    let text = status.map_or(c"unknown error", |status| status.text());
    if room.is_null() || len == 0 {
        return text.as_ptr();
    }
    // SAFETY: the application's buffer is that long.
    unsafe { give_text(text.to_bytes(), room, &mut len) };
    room
}

/// Defines a table of an endpoint's data calls, each of which takes the endpoint first and returns an `ssize_t`.
macro_rules! entries {
    (pub static $table:ident: $kind:ident; $($name:ident($ep:ident, $($argument:ident: $type:ty),*) $body:block)*) => {
        pub static $table: $kind = $kind {
            size: size_of::<$kind>(),
            $($name: Some({
                unsafe extern "C" fn entry($ep: *mut fid_ep, $($argument: $type),*) -> isize {
                    // SAFETY: see the folder's note.
                    unsafe { $body }
                }
                entry
            }),)*
        };
    };
}
pub(super) use entries;
