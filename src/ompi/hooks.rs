//! Open MPI's memory hooks, for the registration cache where userfaultfd is forbidden.

use super::symbols::Symbols;
use crate::base::error::Result;
use crate::memory::report_release;
use std::ffi::{c_int, c_void};

/// That free and munmap are both reported.
const FULL_SUPPORT: c_int = 3;
/// The hook is registered already.
const ERR_EXISTS: c_int = -14;

type Hook = extern "C" fn(*mut c_void, usize, *mut c_void, bool);

extern "C" fn on_release(start: *mut c_void, len: usize, _: *mut c_void, _: bool) {
    report_release(start.addr(), len);
}

/// The hook works until Open MPI ends. It is not removed, as the library is never unloaded.
pub fn install() -> bool {
    let symbols = Symbols::open();
    let attempt = || -> Result<bool> {
        // SAFETY: each type is that of its symbol in both series.
        unsafe {
            let open: unsafe extern "C" fn(*mut c_void, c_int) -> c_int = symbols.find(c"mca_base_framework_open")?;
            let support: unsafe extern "C" fn() -> c_int = symbols.find(c"opal_mem_hooks_support_level")?;
            let register: unsafe extern "C" fn(Hook, *mut c_void) -> c_int =
                symbols.find(c"opal_mem_hooks_register_release")?;
            Ok(open(symbols.find(c"opal_memory_base_framework")?, 0) == 0
                && support() & FULL_SUPPORT == FULL_SUPPORT
                && matches!(register(on_release, std::ptr::null_mut()), 0 | ERR_EXISTS))
        }
    };
    attempt().unwrap_or(false)
}
