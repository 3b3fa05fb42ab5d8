//! Tagged messages: starting sends and receives, and probing.

use super::call::{FERRULE_ALL_ENDPOINTS, ferrule_endpoint_t, ferrule_t};
use super::call::{call, call_for_count, checked_flags, refuse_in_callback, required, span};
use super::requests::{conclude, ferrule_request_t, ferrule_tag_t, ferrule_tagged_status_t, room_for_status};
use crate::base::buffer::Buffer;
use crate::base::error::{Result, Status};
use crate::engine::Engine;
use crate::tagged::{Id, Message, Owner, Pattern, Report, Space, Started, Tag};
use crate::transport::Endpoint;
use std::ffi::{c_int, c_void};

/// The send ends only once a receive has matched it.
pub const FERRULE_TAGGED_SYNCHRONOUS: u32 = 1;
/// As a source: a message from any peer matches.
pub const FERRULE_ANY_SOURCE: ferrule_endpoint_t = FERRULE_ALL_ENDPOINTS;

/// A message that a probe has claimed.
pub type ferrule_message_t = u64;

fn pattern(source: ferrule_endpoint_t, tag: ferrule_tag_t, ignore: ferrule_tag_t) -> Result<Pattern> {
    if source == super::call::FERRULE_NO_ENDPOINT {
        return Err(Status::Invalid.because("the source is FERRULE_NO_ENDPOINT; any peer is FERRULE_ANY_SOURCE"));
    }
    let source = (source != FERRULE_ANY_SOURCE).then_some(Endpoint(source));
    Ok(Pattern::new(Tag::new(Space::Own, tag.low, tag.high), ignore.low, ignore.high, source))
}

fn with_memory(owner: Owner, engine: &Engine, memory: Buffer) -> Owner {
    Owner { is_on_device: memory.flat().is_some_and(|memory| engine.is_on_device(memory)), ..owner }
}

/// # Safety
/// `data` must be NULL or valid until the send has ended.
unsafe fn message(
    to: ferrule_endpoint_t,
    tag: ferrule_tag_t,
    data: *const c_void,
    length: usize,
    flags: u32,
) -> Result<Message> {
    Ok(Message {
        to: Endpoint(to),
        tag: Tag::new(Space::Own, tag.low, tag.high),
        // SAFETY: the caller's promise.
        data: unsafe { span(data, length, "data") }?.into(),
        is_synchronous: checked_flags(flags, FERRULE_TAGGED_SYNCHRONOUS)? != 0,
        wants_receipt: false,
        is_blocking: false,
    })
}

/// # Safety
/// The pointers must be NULL or valid.
unsafe fn start(
    ferrule: *mut ferrule_t,
    request: *mut ferrule_request_t,
    begin: impl FnOnce(&Engine, Owner) -> Result<Started>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let (request, user) = (required(request, "request")?, ferrule.member.user);
            request.write(Id::NONE.0);
            request.write(match begin(engine, Owner::silent(user))? {
                Started::Ended(report) => engine.keep_report(user, report).0,
                Started::Pending(id) => id.0,
            });
            Ok(())
        })
    }
}

/// Sends a message of any length, and returns as soon as `data` may be used again. Meanwhile it makes progress.
///
/// Messages from one sender that match the same receive are matched in the order of the calls that sent them.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID, IN_CALLBACK, PEER_LOST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_send(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    tag: ferrule_tag_t,
    data: *const c_void,
    length: usize,
    flags: u32,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, and the send ends within the call.
    unsafe {
        call(ferrule, |ferrule, engine| {
            refuse_in_callback("ferrule_tagged_send")?;
            let message = Message { is_blocking: true, ..message(endpoint, tag, data, length, flags)? };
            let report = match engine
                .send_tagged(message, with_memory(Owner::silent(ferrule.member.user), engine, message.data))?
            {
                Started::Ended(report) => report,
                Started::Pending(id) => engine.wait_for_report(id, None)?.ok_or(Status::Internal)?,
            };
            conclude(engine, &report)
        })
    }
}

/// Starts a send. `flags` is 0 or `FERRULE_TAGGED_SYNCHRONOUS`.
///
/// Ownership: `data` must stay unchanged until `ferrule_tagged_test` or `ferrule_tagged_wait` has ended the request.
/// Threads: the usual rule. Errors: INVALID, PEER_LOST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_isend(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    tag: ferrule_tag_t,
    data: *const c_void,
    length: usize,
    flags: u32,
    request: *mut ferrule_request_t,
) -> c_int {
    // SAFETY: the caller keeps to the above.
    unsafe {
        start(ferrule, request, |engine, owner| {
            let message = message(endpoint, tag, data, length, flags)?;
            engine.send_tagged(message, with_memory(owner, engine, message.data))
        })
    }
}

/// Starts a receive for the oldest message from `source` whose tag equals `tag` in every bit that is 0 in `ignore`.
///
/// A message goes to the oldest receive that it matches. Of one that is too long, `capacity` bytes are delivered.
///
/// A test or wait ends a receive from any source with PEER_LOST if a peer has died and no other is left. Peers that
/// finalized, or that `ferrule_del_procs` has dropped, do not count as dead, so a server can wait for its next client.
///
/// Ownership: `buffer` is ferrule's until the request has been ended. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_irecv(
    ferrule: *mut ferrule_t,
    source: ferrule_endpoint_t,
    tag: ferrule_tag_t,
    ignore: ferrule_tag_t,
    buffer: *mut c_void,
    capacity: usize,
    request: *mut ferrule_request_t,
) -> c_int {
    // SAFETY: the caller keeps to the above.
    unsafe {
        start(ferrule, request, |engine, owner| {
            let (pattern, buffer) = (pattern(source, tag, ignore)?, span(buffer, capacity, "buffer")?.into());
            let owner = with_memory(owner, engine, buffer);
            engine.receive(pattern, buffer, owner)
        })
    }
}

/// Receives as `ferrule_tagged_irecv` does, and sleeps until the message has come. `status` may be NULL.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID, IN_CALLBACK, TRUNCATED, PEER_LOST, SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_recv(
    ferrule: *mut ferrule_t,
    source: ferrule_endpoint_t,
    tag: ferrule_tag_t,
    ignore: ferrule_tag_t,
    buffer: *mut c_void,
    capacity: usize,
    status: *mut ferrule_tagged_status_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, and the receive ends within the call.
    unsafe {
        call(ferrule, |ferrule, engine| {
            refuse_in_callback("ferrule_tagged_recv")?;
            let (pattern, buffer) = (pattern(source, tag, ignore)?, span(buffer, capacity, "buffer")?.into());
            let (fill_in, owner) = (room_for_status(status)?, Owner::silent(ferrule.member.user));
            let report = match engine.receive(pattern, buffer, with_memory(owner, engine, buffer))? {
                Started::Ended(report) => report,
                Started::Pending(id) => engine.wait_for_report(id, None)?.ok_or(Status::Internal)?,
            };
            fill_in(&report);
            conclude(engine, &report)
        })
    }
}

/// Looks for the message that such a receive would get, making progress if there is none. Returns 1 if there is one, or 0.
///
/// `status` may be NULL. Unless `message` is NULL, the message is claimed: only `ferrule_tagged_imrecv` can receive it.
///
/// Ownership: a claimed message is the caller's to receive. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_probe(
    ferrule: *mut ferrule_t,
    source: ferrule_endpoint_t,
    tag: ferrule_tag_t,
    ignore: ferrule_tag_t,
    status: *mut ferrule_tagged_status_t,
    message: *mut ferrule_message_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid.
    unsafe {
        call_for_count(ferrule, |_, engine| {
            let (pattern, status) = (pattern(source, tag, ignore)?, room_for_status(status)?);
            let look = || engine.probe(&pattern, !message.is_null());
            let found = look().or_else(|| (engine.progress() > 0).then(look)?);
            let Some((envelope, id)) = found else { return Ok(0) };
            status(&Report { envelope, delivered: 0, status: Status::Ok });
            message.as_mut().into_iter().for_each(|message| *message = id.0);
            Ok(1)
        })
    }
}

/// Starts receiving a claimed message. Otherwise as `ferrule_tagged_irecv`.
///
/// Ownership: the message is gone, and `buffer` is ferrule's until the request has been ended.
/// Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_imrecv(
    ferrule: *mut ferrule_t,
    message: ferrule_message_t,
    buffer: *mut c_void,
    capacity: usize,
    request: *mut ferrule_request_t,
) -> c_int {
    // SAFETY: the caller keeps to the above.
    unsafe {
        start(ferrule, request, |engine, owner| {
            let buffer = span(buffer, capacity, "buffer")?.into();
            let owner = with_memory(owner, engine, buffer);
            engine.receive_claimed(Id(message), buffer, owner)
        })
    }
}

/// The largest message that each protocol carries to one peer. Longer ones go by rendezvous.
#[repr(C)]
pub struct ferrule_tagged_limits_t {
    /// Set this to `sizeof(ferrule_tagged_limits_t)`. It comes back as the number of bytes filled in.
    pub size: usize,
    pub tiny_limit: usize,
    pub short_limit: usize,
    pub send_eager_limit: usize,
    pub isend_eager_limit: usize,
}

/// Fills in `limits`, whose `size` the caller has set. The settings of the same names change them.
///
/// Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_tagged_limits(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    limits: *mut ferrule_tagged_limits_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid.
    unsafe {
        call(ferrule, |_, engine| {
            let (out, own) = (super::call::Growable::at(limits, "limits")?, engine.limits(Endpoint(endpoint))?);
            let [isend_eager_limit, send_eager_limit] = own.eager;
            out.write(|size| ferrule_tagged_limits_t {
                size,
                tiny_limit: own.tiny,
                short_limit: own.short,
                send_eager_limit,
                isend_eager_limit,
            });
            Ok(())
        })
    }
}
