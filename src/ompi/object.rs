//! Open MPI's reference-counted objects.

use super::layout::mtl::Object;
use std::sync::atomic::{AtomicI32, Ordering::AcqRel};

/// Drops a reference, and destroys the object if it was the last.
///
/// # Safety
/// The object must be Open MPI's, and no other thread may be using it.
#[inline(always)]
pub unsafe fn release(object: *mut Object) {
    // SAFETY: the caller's promise.
    unsafe {
        (*object).references -= 1;
        if (*object).references == 0 {
            destroy(object);
        }
    }
}

/// Adds to the references of an object that other threads may be using, and destroys it if none is left.
///
/// # Safety
/// The object must be Open MPI's, and the caller must hold a reference.
pub unsafe fn add_references(object: *mut Object, count: i32) {
    // SAFETY: the caller's promise.
    unsafe {
        if AtomicI32::from_ptr(&raw mut (*object).references).fetch_add(count, AcqRel) + count == 0 {
            destroy(object);
        }
    }
}

/// # Safety
/// The object must be Open MPI's, and have no reference left.
unsafe fn destroy(object: *mut Object) {
    // SAFETY: the caller's promise; a class's list of destructors ends with NULL.
    unsafe {
        let mut next = (*(*object).class).destructors;
        while let Some(destructor) = *next {
            destructor(object.cast());
            next = next.add(1);
        }
        libc::free(object.cast());
    }
}
