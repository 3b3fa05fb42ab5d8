//! Opening and closing, and what an open engine says about itself.

use super::call::{
    FERRULE_ALL_ENDPOINTS, FERRULE_TAG_COUNT, Growable, call, ferrule_endpoint_t, ferrule_t, refuse_in_callback,
    required,
};
use super::shared::{Member, contain};
use super::status::remember;
use crate::base::error::Status;
use crate::base::settings::{Key, Settings};
use crate::transport::{COUNTER_NAMES, Endpoint};
use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

/// The engine can send fragments.
pub const FERRULE_CAN_SEND: u32 = 1;
/// It has `ferrule_put`.
pub const FERRULE_CAN_PUT: u32 = 2;
/// It has `ferrule_get`.
pub const FERRULE_CAN_GET: u32 = 4;
/// It has every atomic operation, on 32 and 64 bits.
pub const FERRULE_CAN_ATOMICS: u32 = 8;
/// One-sided operations complete while their target makes no calls.
pub const FERRULE_CAN_PASSIVE_TARGET: u32 = 16;
/// It has the `ferrule_tagged_` calls.
pub const FERRULE_CAN_TAGGED: u32 = 32;
/// They can take device memory.
pub const FERRULE_CAN_DEVICE_MEMORY: u32 = 64;

/// What an engine can do.
#[repr(C)]
pub struct ferrule_limits_t {
    /// Set this to `sizeof(ferrule_limits_t)`. It comes back as the number of bytes filled in.
    pub size: usize,
    /// Up to this size it pays to send a message at once, not after a handshake. It is advice.
    pub eager_limit: usize,
    /// The largest fragment.
    pub max_send_size: usize,
    /// The largest put.
    pub put_limit: usize,
    /// The largest get.
    pub get_limit: usize,
    /// `FERRULE_TAG_COUNT` of the running library.
    pub tag_count: u32,
    /// `FERRULE_CAN_*`.
    pub flags: u32,
}

/// Opens the process's engine, or joins it if it is open.
///
/// `settings` is NULL or text such as "threads=on, max_send_size=64k". Settings left out come from `FERRULE_NAME`
/// variables, or have their defaults. A later user can turn on `threads` but change nothing else except `verbose`.
///
/// Ownership: `*ferrule` is the caller's until `ferrule_finalize`; it is NULL after a failure.
/// Threads: any, at any time.
/// Errors: INVALID, SETTING, NO_MEMORY, SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_open(settings: *const c_char, ferrule: *mut *mut ferrule_t) -> c_int {
    // SAFETY: the pointers are NULL or valid, and the header states the rule for threads.
    let outcome = contain(|| unsafe {
        let out = required(ferrule, "ferrule")?;
        out.write(std::ptr::null_mut());
        let text = if settings.is_null() { c"" } else { CStr::from_ptr(settings) };
        let member = Member::join(Settings::parse(&text.to_string_lossy())?)?;
        member.run(|engine| if engine.settings.is_chosen(Key::Links) { engine.listen() } else { Ok(()) })?;
        let (address, max_send_size) =
            member.run(|engine| Ok((engine.address.encode(), engine.settings.size(Key::MaxSendSize))))?;
        out.write(Box::into_raw(Box::new(ferrule_t { member, address, max_send_size })));
        Ok(0)
    });
    outcome.unwrap_or_else(remember)
}

/// Finishes this user's queued work, runs its remaining completion callbacks, and closes its handle.
///
/// Fragments that arrive for its tags from now on are dropped, and its registrations and requests end.
/// It gives up on a peer that
/// takes nothing for `linger_ms`. The last user out frees everything, descriptors still held included.
///
/// Ownership: the handle is gone afterwards, whatever the result, except after IN_CALLBACK.
/// Threads: no other thread may be in a call with this handle.
/// Errors: INVALID, IN_CALLBACK, and as for `ferrule_flush`, or TIMED_OUT, if work was lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_finalize(ferrule: *mut ferrule_t) -> c_int {
    let outcome = refuse_in_callback("ferrule_finalize").and(required(ferrule, "ferrule")).and_then(|ferrule| {
        // SAFETY: the handle came from `ferrule_open`. It is freed only after the callbacks, which may use it.
        unsafe {
            let outcome = ferrule.as_ref().member.leave();
            drop(Box::from_raw(ferrule.as_ptr()));
            outcome
        }
    });
    outcome.map_or_else(remember, |()| 0)
}

/// Fills in `limits`, whose `size` the caller has set.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_limits(ferrule: *mut ferrule_t, limits: *mut ferrule_limits_t) -> c_int {
    // SAFETY: the pointers are NULL or valid, and no more is written than the caller's `size`.
    unsafe {
        call(ferrule, |ferrule, engine| {
            Growable::at(limits, "limits")?.write(|size| ferrule_limits_t {
                size,
                eager_limit: engine.settings.size(Key::EagerLimit),
                max_send_size: ferrule.max_send_size,
                put_limit: isize::MAX as usize,
                get_limit: isize::MAX as usize,
                tag_count: FERRULE_TAG_COUNT,
                flags: FERRULE_CAN_SEND
                    | FERRULE_CAN_PUT
                    | FERRULE_CAN_GET
                    | FERRULE_CAN_ATOMICS
                    | FERRULE_CAN_PASSIVE_TARGET
                    | FERRULE_CAN_TAGGED
                    | FERRULE_CAN_DEVICE_MEMORY,
            });
            Ok(())
        })
    }
}

/// The name of each counter in turn, and NULL after the last.
///
/// Ownership: the text is static. Threads: any. Errors: none.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_counter_name(index: usize) -> *const c_char {
    COUNTER_NAMES.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

/// Reads a counter. Counters belong to the engine, so they cover all its users, Open MPI included.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_counter(ferrule: *mut ferrule_t, name: *const c_char, value: *mut u64) -> c_int {
    // SAFETY: the pointers are NULL or valid.
    unsafe {
        call(ferrule, |_, engine| {
            let name = CStr::from_ptr(required(name, "name")?.as_ptr());
            let found =
                engine.counter(name).ok_or_else(|| Status::Invalid.because(format!("there is no counter {name:?}")))?;
            required(value, "value")?.write(found);
            Ok(())
        })
    }
}

/// Writes the state of one peer, or of all, and the counters to a file descriptor, for people to read.
///
/// Ownership: `fd` stays open. Threads: the usual rule. Errors: INVALID, SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_dump(ferrule: *mut ferrule_t, endpoint: ferrule_endpoint_t, fd: c_int) -> c_int {
    // SAFETY: the handle is NULL or valid. The file is never closed here, and the kernel checks its number.
    unsafe {
        call(ferrule, |_, engine| {
            if fd < 0 {
                return Err(Status::Invalid.because(format!("{fd} is not a file descriptor")));
            }
            let text = engine.dump((endpoint != FERRULE_ALL_ENDPOINTS).then_some(Endpoint(endpoint)))? + "\n";
            let written = ManuallyDrop::new(File::from_raw_fd(fd)).write_all(text.as_bytes());
            written.map_err(|error| Status::System.because(format!("cannot write the dump: {error}")))
        })
    }
}
