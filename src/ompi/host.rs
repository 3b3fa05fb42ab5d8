//! Finding the running Open MPI, and declining one whose layouts are not known.

use super::layout::mtl::{Convert, Object};
use super::layout::{CLASS_SIZES, Class, Component, Proc, ProcName};
use super::modex::Modex;
use crate::base::error::{Result, Status};
use once_cell::sync::OnceCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering::AcqRel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    V4,
    V5,
}

type RegisterVariable = unsafe extern "C" fn(
    *const c_char,
    *const c_char,
    *const c_char,
    *const c_char,
    *const c_char,
    c_int,
    *const c_void,
    c_int,
    c_int,
    c_int,
    c_int,
    *mut *mut c_char,
) -> c_int;

pub struct Host {
    pub series: Series,
    pub triggers: *const c_void,
    pub pack: Convert,
    pub set_bit: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
    own_proc: unsafe extern "C" fn() -> *const Proc,
    pub register_variable: RegisterVariable,
    pub variable_source: unsafe extern "C" fn(c_int, *mut c_void, *mut c_int, *mut c_void) -> c_int,
    pub find_variable: unsafe extern "C" fn(*const c_char, *mut c_int) -> c_int,
    pub modex: Modex,
}

// SAFETY: the pointers are to Open MPI's functions and globals, which any thread may use.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl Host {
    pub fn get() -> Result<&'static Self> {
        static HOST: OnceCell<Result<Host>> = OnceCell::new();
        HOST.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    pub fn own_name(&self) -> ProcName {
        // SAFETY: Open MPI always has a local process.
        unsafe { (*(self.own_proc)()).name }
    }

    /// Whether MPI is being started by a session. It then says nothing of threads, and a later start may ask for them.
    pub fn is_started_by_a_session(&self) -> bool {
        const INIT_STARTED: i32 = 1;
        // SAFETY: the symbol is a 32-bit integer.
        let state = || unsafe { Symbols::open().find::<*const i32>(c"ompi_mpi_state").map(|state| *state) };
        self.series == Series::V5 && state().is_ok_and(|state| state != INIT_STARTED)
    }

    pub fn has_selected_ob1(&self) -> bool {
        // SAFETY: the symbol is a component.
        unsafe {
            let selected = Symbols::open().find::<*const Component<()>>(c"mca_pml_base_selected_component");
            selected.is_ok_and(|pml| (*pml).name.starts_with(b"ob1\0"))
        }
    }

    /// Such as "rank 0 to rank 1".
    pub fn name_pair(&self, peer: ProcName) -> String {
        let job = if peer.job == self.own_name().job { String::new() } else { format!(" of job {:#x}", peer.job) };
        format!("rank {} to rank {}{job}", self.own_name().rank, peer.rank)
    }

    fn find() -> Result<Self> {
        let symbols = Symbols::open();
        let version = symbols.version()?;
        let series = series_of(&version).ok_or_else(|| unsupported(format!("this is {version}")))?;
        symbols.check_sizes(series, &CLASS_SIZES)?;
        // SAFETY: each field's type is that of its symbol in both series.
        unsafe {
            Ok(Self {
                series,
                triggers: symbols.find(c"mca_btl_base_active_message_trigger")?,
                pack: symbols.find(c"opal_convertor_pack")?,
                set_bit: symbols.find(c"opal_bitmap_set_bit")?,
                own_proc: symbols.find(c"opal_proc_local_get")?,
                register_variable: symbols.find(c"mca_base_var_register")?,
                variable_source: symbols.find(c"mca_base_var_get_value")?,
                find_variable: symbols.find(c"mca_base_var_find_by_name")?,
                modex: Modex::find(series, &symbols)?,
            })
        }
    }
}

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

pub fn unsupported(found: String) -> crate::base::error::Error {
    Status::System.because(format!("{found}; ferrule supports Open MPI 4.1 and 5.0, built without --enable-debug"))
}

fn series_of(version: &str) -> Option<Series> {
    match version.strip_prefix("Open MPI v")?.get(..4)? {
        "4.1." => Some(Series::V4),
        "5.0." => Some(Series::V5),
        _ => None,
    }
}

/// The global symbols, then those of a libmpi that a language binding opened with RTLD_LOCAL.
pub struct Symbols([*mut c_void; 2]);

impl Symbols {
    pub fn open() -> Self {
        // SAFETY: this loads nothing. The reference is kept, as ferrule goes on holding pointers into the library.
        let library = unsafe { libc::dlopen(c"libmpi.so.40".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        Self([libc::RTLD_DEFAULT, library])
    }

    /// # Safety
    /// `T` must be the right kind of pointer for the symbol.
    pub unsafe fn find<T>(&self, name: &CStr) -> Result<T> {
        const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
        // SAFETY: both handles are valid for dlsym; one that failed to open equals RTLD_DEFAULT.
        let found =
            self.0.iter().map(|&handle| unsafe { libc::dlsym(handle, name.as_ptr()) }).find(|found| !found.is_null());
        let found = found.ok_or_else(|| unsupported(format!("the MPI library has no {}", name.to_string_lossy())))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&found) })
    }

    pub fn check_sizes(&self, series: Series, classes: &[(&CStr, [&[usize]; 2])]) -> Result<()> {
        for (class, sizes) in classes {
            // SAFETY: the symbol is a class, whose layout is the same in every build.
            let size = unsafe { (*self.find::<*const Class>(class)?).instance_size };
            if !sizes[series as usize].contains(&size) {
                let (class, version) = (class.to_string_lossy(), self.version()?);
                return Err(unsupported(format!("in this {version}, {class} has size {size}, as in a debug build")));
            }
        }
        Ok(())
    }

    /// Such as "Open MPI v4.1.4".
    fn version(&self) -> Result<String> {
        // The largest MPI_MAX_LIBRARY_VERSION_STRING of any MPI.
        let (mut text, mut len) = (vec![0u8; 8192 + 1], 0);
        // SAFETY: the MPI standard gives the signature, and allows the call at any time.
        unsafe {
            self.find::<unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int>(c"PMPI_Get_library_version")?(
                text.as_mut_ptr(),
                &mut len,
            )
        };
        let first_item = text.split(|byte| b",\n\0".contains(byte)).next().unwrap_or_default();
        Ok(String::from_utf8_lossy(first_item).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_series_are_accepted() {
        assert_eq!(series_of("Open MPI v4.1.7rc1"), Some(Series::V4));
        assert_eq!(series_of("Open MPI v5.0.11"), Some(Series::V5));
        for other in
            ["Open MPI v4.10.1", "Open MPI v4.0.7", "Open MPI v6.0.0", "Open MPI v5.1.0", "MPICH", "Open MPI v4é"]
        {
            assert_eq!(series_of(other), None, "{other}");
        }
    }
}
