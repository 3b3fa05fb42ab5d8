//! Event queues. Every control call completes at once, so only the application's own events ever pass through one.

use super::object::{allows_waiting, header, strerror, table};
use crate::fabric::abi::*;
use parking_lot::{Condvar, Mutex};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

#[repr(C)]
struct EventQueue {
    descriptor: fid_eq,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    written: Condvar,
    allows_waiting: bool,
    allows_writing: bool,
}

// SAFETY: both are tables of functions, and the one that returns text is replaced.
static OPS: (fi_ops, fi_ops_eq) = unsafe {
    (
        fi_ops { close: Some(close), ..refusing() },
        fi_ops_eq {
            read: Some(read),
            readerr: Some(read_error),
            write: Some(write),
            sread: Some(wait),
            strerror: Some(strerror),
            ..refusing()
        },
    )
};

pub unsafe extern "C" fn open(
    _: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let attr = unsafe { attr.as_ref() }.copied().unwrap_or_default();
    code(allows_waiting(attr.wait_obj).and_then(|allows_waiting| {
        require(attr.flags & !(FI_WRITE | FI_AFFINITY) == 0, FI_EBADFLAGS)?;
        let descriptor = fid_eq { fid: header(FI_CLASS_EQ, context, &OPS.0), ops: table(&OPS.1) };
        let ((events, written), allows_writing) = (Default::default(), attr.flags & FI_WRITE != 0);
        let queue = EventQueue { descriptor, events, written, allows_waiting, allows_writing };
        // SAFETY: as above.
        unsafe { *out = Box::into_raw(Box::new(queue)).cast() };
        Ok(())
    }))
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    // SAFETY: `open` made it.
    drop(unsafe { Box::from_raw(queue.cast::<EventQueue>()) });
    0
}

unsafe extern "C" fn write(queue: *mut fid_eq, event: u32, bytes: *const c_void, len: usize, _flags: u64) -> isize {
    // SAFETY: see the folder's note.
    let (queue, bytes) = unsafe { (&*queue.cast::<EventQueue>(), crate::fabric::memory::span(bytes, len)) };
    let (Ok(bytes), true) = (bytes, queue.allows_writing) else { return code(Err(FI_EINVAL)) };
    queue.events.lock().push_back((event, bytes.to_vec()));
    queue.written.notify_all();
    len as isize
}

unsafe extern "C" fn read(queue: *mut fid_eq, event: *mut u32, room: *mut c_void, len: usize, flags: u64) -> isize {
    // SAFETY: see the folder's note.
    unsafe { take(&*queue.cast(), event, (room, len), 0, flags) }
}

unsafe extern "C" fn wait(
    queue: *mut fid_eq,
    event: *mut u32,
    room: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: see the folder's note.
    unsafe {
        let queue = &*queue.cast::<EventQueue>();
        if queue.allows_waiting { take(queue, event, (room, len), timeout, flags) } else { code(Err(FI_EINVAL)) }
    }
}

/// # Safety
/// `event` must be valid, and the room that long.
unsafe fn take(
    queue: &EventQueue,
    event: *mut u32,
    (room, mut len): (*mut c_void, usize),
    timeout: c_int,
    flags: u64,
) -> isize {
    let mut events = queue.events.lock();
    match u64::try_from(timeout).map(|timeout| Instant::now() + Duration::from_millis(timeout)) {
        Ok(deadline) => _ = queue.written.wait_while_until(&mut events, |events| events.is_empty(), deadline),
        Err(_) => queue.written.wait_while(&mut events, |events| events.is_empty()),
    }
    let Some((kind, bytes)) = events.front() else { return code(Err(FI_EAGAIN)) };
    // SAFETY: the caller's promise.
    unsafe {
        *event = *kind;
        if !super::object::give(bytes, room, &mut len) {
            return code(Err(FI_ETOOSMALL));
        }
    }
    if flags & FI_PEEK == 0 {
        events.pop_front();
    }
    len as isize
}

unsafe extern "C" fn read_error(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    code(Err(FI_EAGAIN))
}
