//! Looking up the symbols of the running Open MPI.

use super::Series;
use super::layout::Class;
use crate::base::error::{Result, Status};
use std::ffi::{CStr, c_int, c_void};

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
    pub fn version(&self) -> Result<String> {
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

pub fn unsupported(found: String) -> crate::base::error::Error {
    Status::System.because(format!("{found}; ferrule supports Open MPI 4.1 and 5.0, built without --enable-debug"))
}
