//! What a host tells the registration cache.

use std::ffi::c_void;

/// For a host that intercepts munmap, mremap, madvise, brk and the like: these addresses are about to lose their pages.
///
/// Setting `registration_cache=hooks` promises that every release is reported so. It lets registrations be cached
/// where userfaultfd is forbidden.
///
/// Ownership: nothing changes hands. Threads: any, at any time, also inside an allocator. Errors: none.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_memory_released(base: *const c_void, size: usize) {
    crate::memory::report_release(base.addr(), size);
}
