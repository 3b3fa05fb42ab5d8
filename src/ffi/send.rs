//! Descriptors and sending.

use super::call::{FERRULE_ORDER_ANY, ferrule_endpoint_t, ferrule_t};
use super::call::{call, call_back, call_for_count, checked_flags, checked_tag, required, span};
use super::device_memory::refuse_device_memory;
use super::status::FERRULE_ERR_BUSY;
use crate::base::callback::Callback;
use crate::base::error::{Error, Result, Status};
use crate::base::pool::Block;
use crate::base::span::Span;
use crate::engine::Engine;
use crate::transport::{Completion, Endpoint, Outcome, Outgoing, Sent};
use std::ffi::{c_int, c_uint, c_void};

/// A hint that the fragment is urgent. It never overtakes earlier fragments to the same peer.
pub const FERRULE_SEND_PRIORITY: u32 = 1;
/// ferrule frees the descriptor once it is sent, after any callback.
pub const FERRULE_SEND_OWNERSHIP: u32 = 2;
/// The callback runs even if the fragment leaves at once.
pub const FERRULE_SEND_ALWAYS_CALLBACK: u32 = 4;
/// cbindgen:ignore
const SEND_FLAGS: u32 = FERRULE_SEND_PRIORITY | FERRULE_SEND_OWNERSHIP | FERRULE_SEND_ALWAYS_CALLBACK;

/// From `ferrule_send`: the callback will run later.
pub const FERRULE_PENDING: c_int = 0;
/// From `ferrule_send`: the fragment has left, and there will be no callback.
pub const FERRULE_SENT: c_int = 1;

/// Says that a send has ended. With `FERRULE_OK` the peer can get the bytes, whatever this process does next.
///
/// Without `FERRULE_SEND_OWNERSHIP` the descriptor is the caller's again, to free or to send anew, even from here.
pub type ferrule_send_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        endpoint: ferrule_endpoint_t,
        descriptor: *mut ferrule_descriptor_t,
        status: c_int,
    ),
>;

/// A piece of a fragment.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrule_segment_t {
    pub address: *mut c_void,
    pub length: usize,
}

/// A fragment to be sent. Only ferrule makes these. Its holder may change any field but `size`.
#[repr(C)]
pub struct ferrule_descriptor_t {
    /// `sizeof(ferrule_descriptor_t)` in the running library.
    pub size: usize,
    /// The first is the descriptor's own buffer, and may be shortened. The second is the caller's memory.
    pub segments: [ferrule_segment_t; 2],
    /// 1 or 2.
    pub segment_count: usize,
    /// May be NULL, as it is at first.
    pub callback: ferrule_send_fn,
    pub context: *mut c_void,
    /// `FERRULE_SEND_*`.
    pub flags: u32,
    pub order: u8,
}

impl ferrule_t {
    #[inline(always)]
    fn fragment_len(&self, first: usize, second: usize) -> Result<usize> {
        #[cold]
        fn too_large(first: usize, second: usize, limit: usize) -> Error {
            let len = first as u128 + second as u128;
            Status::TooLarge.because(format!("a fragment of {len} bytes is larger than max_send_size ({limit})"))
        }
        let limit = self.max_send_size;
        first.checked_add(second).filter(|&len| len <= limit).ok_or_else(|| too_large(first, second, limit))
    }
}

fn new_descriptor(
    engine: &Engine,
    to: ferrule_endpoint_t,
    own: usize,
    data: Option<Span>,
    order: u8,
    flags: u32,
) -> Result<*mut ferrule_descriptor_t> {
    let flags = checked_flags(flags, SEND_FLAGS)?;
    let block = engine.take_block_for(Endpoint(to), own)?;
    let segments = [block.payload().take(own), data.unwrap_or(Span::EMPTY)]
        .map(|span| ferrule_segment_t { address: span.start().cast(), length: span.len() });
    let (size, segment_count) = (size_of::<ferrule_descriptor_t>(), 1 + usize::from(data.is_some()));
    let descriptor = block.headroom();
    let context = std::ptr::null_mut();
    // SAFETY: the headroom is ours and fits the type.
    unsafe {
        descriptor.write(ferrule_descriptor_t { size, segments, segment_count, callback: None, context, flags, order })
    };
    Ok(descriptor.as_ptr())
}

/// Makes a descriptor with one segment of `size` bytes, 8-aligned, for the caller to fill.
///
/// Ownership: `*descriptor` is the caller's, to send or free. Threads: the usual rule.
/// Errors: INVALID, TOO_LARGE, NO_MEMORY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_alloc(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    order: u8,
    size: usize,
    flags: u32,
    descriptor: *mut *mut ferrule_descriptor_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let out = required(descriptor, "descriptor")?;
            out.write(std::ptr::null_mut());
            out.write(new_descriptor(engine, endpoint, ferrule.fragment_len(size, 0)?, None, order, flags)?);
            Ok(())
        })
    }
}

/// Makes a descriptor for sending `data` from where it lies, after `reserve` bytes of header for the caller to fill.
///
/// `*size` goes in as the length of the data, and comes back as how much of it this fragment carries.
///
/// Ownership: as for `ferrule_alloc`. The data must stay unchanged until the send has ended.
/// Threads: the usual rule. Errors: INVALID, TOO_LARGE if the header leaves no room, NO_MEMORY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_prepare_src(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    data: *const c_void,
    order: u8,
    reserve: usize,
    size: *mut usize,
    flags: u32,
    descriptor: *mut *mut ferrule_descriptor_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, `data` for `*size` bytes.
    unsafe {
        call(ferrule, |ferrule, engine| {
            let out = required(descriptor, "descriptor")?;
            out.write(std::ptr::null_mut());
            let size = required(size, "size")?;
            let data = refuse_device_memory(engine, span(data, size.read(), "data")?)?;
            ferrule.fragment_len(reserve, data.len().min(1))?;
            let data = data.take(ferrule.max_send_size - reserve);
            out.write(new_descriptor(engine, endpoint, reserve, Some(data), order, flags)?);
            size.write(data.len());
            Ok(())
        })
    }
}

/// Frees a descriptor that the caller holds.
///
/// Ownership: the descriptor must not be used again. Threads: the usual rule. Errors: INVALID, also while it is being sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_free(ferrule: *mut ferrule_t, descriptor: *mut ferrule_descriptor_t) -> c_int {
    // SAFETY: the pointers are NULL or valid, and every descriptor is the headroom of a block.
    unsafe { call(ferrule, |_, engine| engine.free_block(Block::from_headroom(required(descriptor, "descriptor")?))) }
}

/// Sends a descriptor. It is never refused for lack of room: it waits its turn, and progress sends it.
///
/// Returns `FERRULE_SENT` or `FERRULE_PENDING`. The callback never runs inside this call.
///
/// Ownership: while pending, the descriptor is ferrule's. Afterwards it is freed if it has `FERRULE_SEND_OWNERSHIP`,
/// and is the caller's otherwise. After an error it is the caller's, and there is no callback.
/// Threads: the usual rule. Errors: INVALID, TOO_LARGE, PEER_LOST, UNREACHABLE, NO_MEMORY, SYSTEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_send(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    descriptor: *mut ferrule_descriptor_t,
    tag: c_uint,
) -> c_int {
    // SAFETY: the pointers are NULL or valid. The caller vouches for the second segment, the callback and its context.
    unsafe {
        call_for_count(ferrule, |ferrule, engine| {
            let block = Block::from_headroom(required(descriptor, "descriptor")?);
            let ferrule_descriptor_t { segments: [own, other], segment_count, callback, context, flags, order, .. } =
                descriptor.read();
            let second = match segment_count {
                1 => Span::EMPTY,
                2 => span(other.address, other.length, "segments[1].address")?,
                _ => return Err(Status::Invalid.because("`segment_count` must be 1 or 2")),
            };
            ferrule.fragment_len(own.length, second.len())?;
            let first = block.payload().part_at(own.address.addr() as u64, own.length);
            let first =
                first.ok_or_else(|| Status::Invalid.because("`segments[0]` is outside the descriptor's buffer"))?;
            let callback = callback.map(|callback| {
                Callback::new(move |&Outcome { endpoint, status }| {
                    call_back(|| callback(context, endpoint.0, descriptor, status as c_int))
                })
            });
            let outgoing = Outgoing {
                block,
                parts: [first, second],
                tag: checked_tag(tag)?,
                ordered: order != FERRULE_ORDER_ANY,
                engine_frees: checked_flags(flags, SEND_FLAGS)? & FERRULE_SEND_OWNERSHIP != 0,
                always_call_back: flags & FERRULE_SEND_ALWAYS_CALLBACK != 0,
                completion: Completion { user: ferrule.member.user, callback },
            };
            Ok(match engine.send(Endpoint(endpoint), outgoing)? {
                Sent::Done => FERRULE_SENT,
                Sent::Pending => FERRULE_PENDING,
            })
        })
    }
}

/// Sends a header and a payload as one fragment, at once or not at all. This is the fastest way to send.
///
/// With `FERRULE_OK` the peer can get the bytes, whatever this process does next. After BUSY, make progress and try
/// again, or use `ferrule_send`.
///
/// Ownership: both buffers are free again on return. Threads: the usual rule. Errors: BUSY, and as for `ferrule_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_sendi(
    ferrule: *mut ferrule_t,
    endpoint: ferrule_endpoint_t,
    header: *const c_void,
    header_size: usize,
    payload: *const c_void,
    payload_size: usize,
    order: u8,
    flags: u32,
    tag: c_uint,
) -> c_int {
    // SAFETY: the pointers are NULL or valid for their sizes.
    unsafe {
        call_for_count(ferrule, |ferrule, engine| {
            checked_flags(flags, FERRULE_SEND_PRIORITY | FERRULE_SEND_OWNERSHIP)?;
            let (tag, len) = (checked_tag(tag)?, ferrule.fragment_len(header_size, payload_size)?);
            let (header, payload) = (span(header, header_size, "header")?, span(payload, payload_size, "payload")?);
            if engine.has_accelerator() {
                refuse_device_memory(engine, header).and(refuse_device_memory(engine, payload))?;
            }
            let fill = move |room: Span| _ = room.append(header).append(payload);
            let (to, ordered) = (Endpoint(endpoint), order != FERRULE_ORDER_ANY);
            let sent =
                engine.send_quickly(to, tag, [header, payload]) || engine.send_now(to, tag, len, ordered, fill)?;
            Ok(if sent { 0 } else { FERRULE_ERR_BUSY })
        })
    }
}
