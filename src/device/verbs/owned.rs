//! Ownership of the objects that libibverbs and librdmacm make.

use super::bindings::*;
use super::library::created;
use crate::base::error::Result;
use libc::c_int;

/// An object of libibverbs or librdmacm, destroyed when dropped. Owners keep what it was made on alive for longer.
pub struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: both libraries are thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` must be NULL, with `errno` set, or new and fit for `destroy`.
    pub unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int, doing: &str) -> Result<Self> {
        Ok(Self(created(object, doing)?, destroy))
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.0
    }
}

impl Owned<ibv_mr> {
    /// The local key and the remote one.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive.
        unsafe { ((*self.0).lkey, (*self.0).rkey) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        if unsafe { (self.1)(self.0) } != 0 {
            log::warn!("cannot destroy an {}", std::any::type_name::<T>());
        }
    }
}
