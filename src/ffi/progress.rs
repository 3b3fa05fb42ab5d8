//! Receiving, and the calls that run callbacks.

use super::call::{FERRULE_ALL_ENDPOINTS, FERRULE_NO_ENDPOINT, ferrule_endpoint_t, ferrule_t};
use super::call::{await_replaced_callback, call, call_back, call_for_count, checked_tag, refuse_in_callback};
use super::status::c_text;
use crate::base::callback::Callback;
use crate::base::error::Error;
use crate::base::span::Span;
use crate::transport::{Batch, Endpoint, ErrorHandler};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// cbindgen:ignore
// Changes with any receive callback, so that one that has been replaced gets no more of a batch.
static EDITION: AtomicU32 = AtomicU32::new(0);

/// Gets a fragment, in place and in one piece. `data` is 8-aligned, and valid only until the callback returns.
///
/// `from` can be used for replies even if that peer was never added, for as long as the peer lives.
pub type ferrule_receive_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        from: ferrule_endpoint_t,
        tag: c_uint,
        data: *const c_void,
        length: usize,
    ),
>;

/// Gets an error that belongs to no call, such as a peer's death. `text` is valid until the callback returns.
///
/// `endpoint` is `FERRULE_NO_ENDPOINT` if no one peer is concerned. A lost peer is reported once.
pub type ferrule_error_fn = Option<
    unsafe extern "C" fn(context: *mut c_void, endpoint: ferrule_endpoint_t, status: c_int, text: *const c_char),
>;

#[inline(never)]
fn give_each(batch: &Batch, give: impl Fn(&Batch, &Span)) {
    let edition = EDITION.load(Relaxed);
    for data in &batch.messages[batch.delivered.get()..] {
        give(batch, data);
        batch.delivered.update(|count| count + 1);
        if EDITION.load(Relaxed) != edition {
            break;
        }
    }
}

/// Sets the receive callback for a tag, or with NULL removes it.
///
/// Register before the first progress: fragments for a tag with no callback are dropped, and the first is reported
/// to the error callback as NO_RECEIVER. The users of one engine share these tags; Open MPI has its own.
/// Replacing a callback waits for another thread that is in one.
///
/// Ownership: `context` must stay valid while the callback is set. Threads: the usual rule.
/// Errors: INVALID, also if another user has the tag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_register(
    ferrule: *mut ferrule_t,
    tag: c_uint,
    callback: ferrule_receive_fn,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the handle is NULL or valid, and the caller vouches for the callback and its context.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let receiver = callback.map(|callback| {
                let give = move |batch: &Batch, data: &Span| {
                    callback(context, batch.endpoint.0, batch.tag.into(), data.start().cast(), data.len())
                };
                Callback::new(move |batch: &Batch| {
                    call_back(|| match &batch.messages[..] {
                        [only] => {
                            batch.delivered.set(1);
                            give(batch, only)
                        }
                        _ => give_each(batch, give),
                    })
                })
            });
            let replaced = engine.set_receiver(ferrule.member.user, checked_tag(tag)?, receiver)?;
            EDITION.fetch_add(1, Relaxed);
            await_replaced_callback(engine, replaced);
            Ok(())
        })
    }
}

/// Sets this user's error callback, or with NULL removes it. If no user has one, errors go to standard error.
///
/// Ownership: `context` must stay valid while the callback is set. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_register_error(
    ferrule: *mut ferrule_t,
    callback: ferrule_error_fn,
    context: *mut c_void,
) -> c_int {
    let context = context.expose_provenance();
    // SAFETY: the handle is NULL or valid, and the caller vouches for the callback and its context.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let handler = callback.map(|callback| -> ErrorHandler {
                Arc::new(move |endpoint: Option<Endpoint>, error: &Error| {
                    let (endpoint, text) = (endpoint.map_or(FERRULE_NO_ENDPOINT, |each| each.0), c_text(error));
                    let context = std::ptr::with_exposed_provenance_mut(context);
                    call_back(|| callback(context, endpoint, error.status() as c_int, text.as_ptr()));
                })
            });
            let replaced = engine.set_error_handler(ferrule.member.user, handler);
            await_replaced_callback(engine, replaced);
            Ok(())
        })
    }
}

/// Moves queued work and runs the callbacks that are due, of every user. Never waits.
///
/// Returns how many things it did, so 0 when idle. While a callback runs, on this thread or another, it runs none.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_progress(ferrule: *mut ferrule_t) -> c_int {
    // SAFETY: the handle is NULL or valid.
    unsafe { call_for_count(ferrule, |_, engine| Ok(engine.progress().try_into().unwrap_or(c_int::MAX))) }
}

/// Like `ferrule_progress`, but sleeps in the kernel until there is work, the time is up, or `ferrule_wake` is called.
///
/// A negative `timeout_ms` means no limit. Returns how many things were done, or 0 after a time-out or a wake-up.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID, IN_CALLBACK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_wait(ferrule: *mut ferrule_t, timeout_ms: c_int) -> c_int {
    // SAFETY: the handle is NULL or valid.
    unsafe {
        call_for_count(ferrule, |_, engine| {
            refuse_in_callback("ferrule_wait")?;
            let timeout = timeout_ms.try_into().ok().map(Duration::from_millis);
            Ok(engine.wait(timeout).try_into().unwrap_or(c_int::MAX))
        })
    }
}

/// Makes every `ferrule_wait` that is under way return, or else the next one.
///
/// Ownership: nothing changes hands. Threads: any, at any time, and signal handlers. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_wake(ferrule: *mut ferrule_t) -> c_int {
    // SAFETY: the handle is NULL or valid.
    unsafe {
        call(ferrule, |_, engine| {
            engine.wake();
            Ok(())
        })
    }
}

/// A fence for one peer, or for `FERRULE_ALL_ENDPOINTS`. It makes progress, and sleeps, until this user's earlier
/// puts, gets and atomics are complete at the target, its sends are where the peer can get them, and their callbacks
/// have run.
///
/// Ownership: nothing changes hands. Threads: the usual rule.
/// Errors: INVALID, IN_CALLBACK, or the status of the first such operation that failed since the last flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_flush(ferrule: *mut ferrule_t, endpoint: ferrule_endpoint_t) -> c_int {
    // SAFETY: the handle is NULL or valid.
    unsafe {
        call(ferrule, |ferrule, engine| {
            refuse_in_callback("ferrule_flush")?;
            engine.flush(ferrule.member.user, (endpoint != FERRULE_ALL_ENDPOINTS).then_some(Endpoint(endpoint)))
        })
    }
}
