//! Noticing, for the report, what Open MPI sends past ferrule.

use super::host::Host;
use super::layout::Class;
use super::symbols::Symbols;
use crate::base::error::Result;
use crate::engine::Bypass;
use parking_lot::Mutex;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Destructor = unsafe extern "C" fn(*mut c_void);

static HAS_MTL: AtomicBool = AtomicBool::new(false);
/// Open MPI's own destructor of windows, and the address of `MPI_WIN_NULL`.
static WINDOWS: Mutex<Option<(Destructor, usize)>> = Mutex::new(None);

unsafe extern "C" fn destroy_window(window: *mut c_void) {
    let Some((original, null_window)) = *WINDOWS.lock() else { return };
    if window.addr() != null_window {
        Bypass::Windows.note();
    }
    // SAFETY: it is the destructor that Open MPI meant to call.
    unsafe { original(window) }
}

/// No component of ours hears of a window that another one serves, but every window is destroyed before finalize ends.
///
/// # Safety
/// No other thread may be destroying a window.
pub unsafe fn watch_windows() -> Result<()> {
    let symbols = Symbols::open();
    // SAFETY: the symbols have these types. An initialized class has its destructors on the heap, its own first.
    unsafe {
        let class = symbols.find::<*mut Class>(c"ompi_win_t_class")?;
        symbols.find::<unsafe extern "C" fn(*mut Class)>(c"opal_class_initialize")?(class);
        let (first, null_window) = ((*class).destructors.cast_mut(), symbols.find::<*const u8>(c"ompi_mpi_win_null")?);
        if let Some(original) = (*first).filter(|&found| !std::ptr::fn_addr_eq(found, destroy_window as Destructor)) {
            *WINDOWS.lock() = Some((original, null_window.addr()));
            *first = Some(destroy_window);
        }
    }
    Ok(())
}

/// The MTL calls this once Open MPI has chosen it.
pub fn note_mtl_in_use() {
    HAS_MTL.store(true, Relaxed);
}

/// A component that was started may have lost to another PML. This must come before the engine's report.
pub fn note_pml(host: &Host) {
    let other = host.selected_pml().filter(|name| name != "ob1" && !HAS_MTL.load(Relaxed));
    other.into_iter().for_each(|name| Bypass::Messages(format!("pml/{name}")).note());
}
