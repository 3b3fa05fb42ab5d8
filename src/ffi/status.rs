//! Status codes and their texts.

use crate::base::error::{Error, Status};
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

/// Success.
pub const FERRULE_OK: c_int = 0;
/// An argument is NULL, out of range, or not what the call takes.
pub const FERRULE_ERR_INVALID: c_int = -1;
/// `ferrule_sendi` found no room. Nothing was sent.
pub const FERRULE_ERR_BUSY: c_int = -2;
/// Heap or shared memory ran out.
pub const FERRULE_ERR_NO_MEMORY: c_int = -3;
/// A fragment is larger than `max_send_size`.
pub const FERRULE_ERR_TOO_LARGE: c_int = -4;
/// An address is truncated, damaged, or not from this version of ferrule.
pub const FERRULE_ERR_BAD_ADDRESS: c_int = -5;
/// No link reaches the peer.
pub const FERRULE_ERR_UNREACHABLE: c_int = -6;
/// The peer has died or finalized.
pub const FERRULE_ERR_PEER_LOST: c_int = -7;
/// A range lies outside its registration, or the registration has ended or is another peer's.
pub const FERRULE_ERR_OUT_OF_RANGE: c_int = -8;
/// The registration does not allow this kind of access.
pub const FERRULE_ERR_ACCESS: c_int = -9;
/// A setting's name or value is not allowed.
pub const FERRULE_ERR_SETTING: c_int = -10;
/// A system call failed.
pub const FERRULE_ERR_SYSTEM: c_int = -11;
/// The peer sent something that ferrule never would.
pub const FERRULE_ERR_PROTOCOL: c_int = -12;
/// A fragment came for a tag that has no receive callback.
pub const FERRULE_ERR_NO_RECEIVER: c_int = -13;
/// A call that blocks was made from inside a callback.
pub const FERRULE_ERR_IN_CALLBACK: c_int = -14;
/// `ferrule_finalize` gave up on a peer that took no data for `linger_ms`.
pub const FERRULE_ERR_TIMED_OUT: c_int = -15;
/// A bug in ferrule, or the handle was opened before a fork. Every later call with the handle fails too.
pub const FERRULE_ERR_INTERNAL: c_int = -16;
/// A tagged message was longer than its receive's buffer, which holds the first bytes.
pub const FERRULE_ERR_TRUNCATED: c_int = -17;
/// A tagged receive was cancelled, and its buffer is untouched.
pub const FERRULE_ERR_CANCELLED: c_int = -18;

thread_local! {
    /// cbindgen:ignore
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub(super) fn c_text(error: &Error) -> CString {
    CString::new(error.to_string().replace('\0', " ")).unwrap_or_default()
}

#[cold]
pub(super) fn remember(error: Error) -> c_int {
    // While a thread exits its text may be gone already; the code still tells.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_text(&error)));
    error.status() as c_int
}

/// The general meaning of a status code.
///
/// Ownership: the text is static. Threads: any. Errors: none; an unknown code gets a text that says so.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_strerror(status: c_int) -> *const c_char {
    Status::from_code(status).map_or(c"unknown status code", Status::text).as_ptr()
}

/// The cause of this thread's latest failed call, in words. `FERRULE_ERR_BUSY` does not count as a failure.
///
/// Ownership: the text lasts until this thread's next failed call. Threads: any. Errors: none; it is "" at first.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_constants_are_the_engines_codes() {
        let constants = include_str!("status.rs").lines().filter_map(|line| line.strip_prefix("pub const FERRULE_"));
        let constants: Vec<&str> = constants.collect();
        for constant in &constants {
            let (name, code) = constant.trim_end_matches(';').split_once(": c_int = ").unwrap();
            let status = Status::from_code(code.parse().unwrap()).unwrap();
            assert_eq!(name.trim_start_matches("ERR_").replace('_', ""), format!("{status:?}").to_uppercase());
        }
        assert_eq!(Status::from_code(-(constants.len() as i32)), None);
    }
}
