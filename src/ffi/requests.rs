//! Ending the requests of tagged messages.

use super::call::{FERRULE_NO_ENDPOINT, Growable, call_for_count, ferrule_endpoint_t, ferrule_t, refuse_in_callback};
use crate::base::error::{Result, Status};
use crate::engine::Engine;
use crate::tagged::{Envelope, Id, Report, Tag};
use std::ffi::c_int;
use std::time::Duration;

/// 96 bits, which mean nothing to ferrule. The users of one engine share them; Open MPI has its own.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrule_tag_t {
    pub low: u64,
    pub high: u32,
}

/// A send or a receive. It is a number, so a stale or made-up one gives `FERRULE_ERR_INVALID`.
pub type ferrule_request_t = u64;

/// What a request or a probe found.
#[repr(C)]
pub struct ferrule_tagged_status_t {
    /// Set this to `sizeof(ferrule_tagged_status_t)`. It comes back as the number of bytes filled in.
    pub size: usize,
    /// The message's source, or for a send its destination.
    pub peer: ferrule_endpoint_t,
    pub tag: ferrule_tag_t,
    /// As it was sent.
    pub length: usize,
    /// Less than `length` after `FERRULE_ERR_TRUNCATED`.
    pub delivered: usize,
}

/// Checks the caller's struct before anything is taken that could then be lost, and gives what fills it in.
///
/// # Safety
/// `status` must be NULL or valid for as long as the result is.
pub(super) unsafe fn room_for_status(status: *mut ferrule_tagged_status_t) -> Result<impl FnOnce(&Report)> {
    // SAFETY: the caller's promise.
    let room = (!status.is_null()).then(|| unsafe { Growable::at(status, "status") }).transpose()?;
    Ok(move |&Report { envelope: Envelope { tag: Tag([low, high]), peer, len }, delivered, .. }: &Report| {
        let tag = ferrule_tag_t { low, high: high as u32 };
        room.into_iter().for_each(|room| {
            room.write(|size| ferrule_tagged_status_t { size, peer: peer.0, tag, length: len, delivered })
        });
    })
}

pub(super) fn conclude(engine: &Engine, &Report { envelope, delivered, status }: &Report) -> Result<()> {
    Err(match status {
        Status::Ok => return Ok(()),
        Status::Truncated => {
            status.because(format!("a message of {} bytes came for a buffer of {delivered}", envelope.len))
        }
        Status::PeerLost if envelope.peer.0 == FERRULE_NO_ENDPOINT => {
            status.because("a peer died, and no other is left")
        }
        Status::PeerLost => engine.describe(envelope.peer).map_or_else(|_| status.into(), |fate| status.because(fate)),
        Status::System => status.because("a copy to device memory failed"),
        _ => status.into(),
    })
}

/// # Safety
/// The pointers must be NULL or valid.
unsafe fn end(
    ferrule: *mut ferrule_t,
    status: *mut ferrule_tagged_status_t,
    take: impl FnOnce(&Engine) -> Result<Option<Report>>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        call_for_count(ferrule, |_, engine| {
            let fill_in = room_for_status(status)?;
            let Some(report) = take(engine)? else { return Ok(0) };
            fill_in(&report);
            conclude(engine, &report).map(|()| 1)
        })
    }
}

/// Makes progress without waiting. Returns 0 if the request goes on, 1 if it has succeeded, or the way that it failed.
///
/// `status` may be NULL.
///
/// Ownership: unless 0 or INVALID is returned, the request is gone and its memory is the caller's again.
/// Threads: the usual rule. Errors: INVALID, TRUNCATED, CANCELLED, PEER_LOST, SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_test(
    ferrule: *mut ferrule_t,
    request: ferrule_request_t,
    status: *mut ferrule_tagged_status_t,
) -> c_int {
    let take = |engine: &Engine| {
        let at_once = engine.take_report(Id(request))?;
        if at_once.is_some() {
            return Ok(at_once);
        }
        engine.progress();
        engine.take_final_report(Id(request))
    };
    // SAFETY: the pointers are NULL or valid.
    unsafe { end(ferrule, status, take) }
}

/// Like `ferrule_tagged_test`, but sleeps until the request has ended or the time is up. A negative time has no limit.
///
/// Ownership: as there, and IN_CALLBACK leaves the request too. Threads: the usual rule. Errors: as there, and IN_CALLBACK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_wait(
    ferrule: *mut ferrule_t,
    request: ferrule_request_t,
    timeout_ms: c_int,
    status: *mut ferrule_tagged_status_t,
) -> c_int {
    let take = |engine: &Engine| {
        refuse_in_callback("ferrule_tagged_wait")?;
        engine.wait_for_report(Id(request), timeout_ms.try_into().ok().map(Duration::from_millis))
    };
    // SAFETY: the pointers are NULL or valid.
    unsafe { end(ferrule, status, take) }
}

/// Returns 1 if the request was a receive that no message had matched: it then ends as CANCELLED. Otherwise 0, and it goes on.
///
/// Ownership: the request must still be ended by test or wait. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_cancel(ferrule: *mut ferrule_t, request: ferrule_request_t) -> c_int {
    // SAFETY: the handle is NULL or valid.
    unsafe { call_for_count(ferrule, |_, engine| engine.cancel(Id(request)).map(c_int::from)) }
}
