//! A window's info hints. `MPI_Win_get_info` shows only those that a component has subscribed to.

use super::Module;
use crate::ompi::layout::osc::{Subscriber, Win};
use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::Relaxed;

/// Each with its default. The protocol takes the short cuts that the last four allow without being told.
const HINTS: [(&CStr, &CStr, Subscriber); 5] = [
    (c"no_locks", c"false", set_no_locks),
    (c"same_size", c"false", accept),
    (c"same_disp_unit", c"false", accept),
    (c"accumulate_ordering", c"rar,raw,war,waw", accept),
    (c"accumulate_ops", c"same_op_no_op", accept),
];

/// # Safety
/// The window must have its module.
pub unsafe fn subscribe(win: *mut Win) {
    for (name, default, subscriber) in HINTS {
        // SAFETY: the caller's promise. It fails only if memory is short, and the hint is then ignored, as MPI allows.
        unsafe { (Module::of(win).calls_of_the_host.subscribe)(win, name.as_ptr(), default.as_ptr(), subscriber) };
    }
}

extern "C" fn accept(_: *mut Win, _: *const c_char, value: *const c_char) -> *const c_char {
    value
}

unsafe extern "C" fn set_no_locks(win: *mut Win, _: *const c_char, value: *const c_char) -> *const c_char {
    // SAFETY: Open MPI passes the window that has subscribed, and a string of its own.
    let (module, has_no_locks) = unsafe { (Module::of(win), (Module::of(win).calls_of_the_host.read_switch)(value)) };
    module.has_no_locks.store(has_no_locks, Relaxed);
    if has_no_locks { c"true" } else { c"false" }.as_ptr()
}
