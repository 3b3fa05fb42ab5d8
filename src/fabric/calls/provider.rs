//! The symbol that libfabric loads, and the fabric.

use super::object::{header, table};
use super::{domain, events};
use crate::base::settings::KEYS;
use crate::fabric::abi::*;
use crate::fabric::info::{NAME, getinfo};
use crate::fabric::session::Session;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is a number"),
    }
}

/// libfabric writes to its context.
static mut PROVIDER: fi_provider = fi_provider {
    version: number(env!("CARGO_PKG_VERSION_MAJOR")) << 16 | number(env!("CARGO_PKG_VERSION_MINOR")),
    // libfabric skips a provider that is older than the application's request, and all of 2.x share one ABI.
    fi_version: 2 << 16 | 0xffff,
    context: fi_context { internal: [std::ptr::null_mut(); 4] },
    name: NAME.as_ptr(),
    getinfo: Some(getinfo),
    fabric: Some(open),
    cleanup: Some(cleanup),
};

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    describe_settings();
    &raw mut PROVIDER
}

/// Lets `fi_info -e` list the settings. They work without that, as where an MPI has libfabric hidden inside it.
fn describe_settings() {
    type Define = unsafe extern "C" fn(*const fi_provider, *const c_char, fi_param_type, *const c_char, ...) -> c_int;
    // SAFETY: the library is one that is loaded already, and the function has that type in every release.
    unsafe {
        let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
        let Ok(library) = libloading::os::unix::Library::open(Some("libfabric.so.1"), flags) else { return };
        let Ok(define) = library.get::<Define>(b"fi_param_define") else { return };
        for setting in KEYS.map(|key| key.setting()) {
            let help = format!("{} ({}; default: {})", setting.help, setting.kind.allowed(), setting.default);
            let [name, help] = [setting.name, &help].map(|text| CString::new(text).unwrap_or_default());
            define(&raw const PROVIDER, name.as_ptr(), FI_PARAM_STRING, c"%s".as_ptr(), help.as_ptr());
        }
    }
}

extern "C" fn cleanup() {
    Session::close_at_exit();
}

// SAFETY: both are tables of functions that return integers.
static OPS: (fi_ops, fi_ops_fabric) = unsafe {
    (
        fi_ops { close: Some(close), ..refusing() },
        fi_ops_fabric { domain: Some(domain::open), eq_open: Some(events::open), ..refusing() },
    )
};

unsafe extern "C" fn open(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    // SAFETY: libfabric has checked that there is a name.
    unsafe {
        let fabric = fid_fabric { fid: header(FI_CLASS_FABRIC, context, &OPS.0), ops: table(&OPS.1), api_version: 0 };
        let is_ours = require(CStr::from_ptr((*attr).name) == NAME, FI_ENODATA);
        code(is_ours.map(|()| *out = Box::into_raw(Box::new(fabric))))
    }
}

/// A fabric holds nothing that its domains need.
unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
    // SAFETY: `open` made it.
    drop(unsafe { Box::from_raw(fabric.cast::<fid_fabric>()) });
    0
}
