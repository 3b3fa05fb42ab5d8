//! The modules' descriptors and sends.

use super::errors::code_of;
use super::receive::FIRST_TAG;
use super::{Btl, ob1};
use crate::base::callback::Callback;
use crate::base::error::{Result, Status};
use crate::base::pool::Block;
use crate::base::span::Span;
use crate::engine::Engine;
use crate::link::LARGEST_QUICK_FRAGMENT;
use crate::ompi::convertor::{advance, bytes_left, flat_payload, is_flat, pack};
use crate::ompi::layout::*;
use crate::transport::{Completion, Outcome, Outgoing, Sent};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

/// A descriptor up to this size takes less memory than the request that ob1 keeps for it, so nobody waits for one.
const LARGEST_HEADER: usize = 512;

/// What lies in a block's headroom. The descriptor needs no construction by Open MPI.
#[repr(C)]
struct Fragment {
    descriptor: Descriptor,
    segments: [Segment; 2],
}

impl Btl {
    #[inline(always)]
    fn check_len(&self, len: usize) -> Result<()> {
        if len <= self.max_send_size { Ok(()) } else { Err(Status::TooLarge.into()) }
    }

    /// A descriptor with a buffer of `size` bytes, or NULL.
    #[inline]
    fn new_fragment(&self, size: usize, order: u8, flags: u32) -> *mut Fragment {
        let take_block = |engine: &Engine| {
            self.check_len(size)?;
            if size > LARGEST_HEADER {
                engine.make_room_for_copy();
            }
            engine.take_block(size)
        };
        let Ok(block) = self.member.run(take_block) else { return null_mut() };
        let fragment = block.headroom::<Fragment>().as_ptr();
        let own = Segment { address: block.payload().start(), len: size };
        // SAFETY: the headroom is ours and fits the type.
        unsafe {
            let (free_list_item, segments) = (MaybeUninit::uninit(), (&raw mut (*fragment).segments).cast());
            let (callback, data, context) = (None, null_mut(), null_mut());
            let descriptor =
                Descriptor { free_list_item, segments, segment_count: 1, callback, data, context, flags, order };
            fragment.write(Fragment { descriptor, segments: [own, Segment { address: null_mut(), len: 0 }] });
        }
        fragment
    }
}

pub unsafe extern "C" fn alloc(_: *mut Module, _: HostEndpoint, order: u8, size: usize, flags: u32) -> *mut Descriptor {
    // SAFETY: called through a module.
    unsafe { Btl::get() }.new_fragment(size, order, flags).cast()
}

pub unsafe extern "C" fn free(_: *mut Module, descriptor: NonNull<Descriptor>) -> c_int {
    // SAFETY: called through a module, with one of its descriptors.
    unsafe { Btl::get().run(|engine| engine.free_block(Block::from_headroom(descriptor)).map(|()| SUCCESS)) }
}

/// Contiguous data stays where it is until the send copies it to the peer. Anything else is packed now.
pub unsafe extern "C" fn prepare_src(
    _: *mut Module,
    _: HostEndpoint,
    convertor: *mut Convertor,
    order: u8,
    reserve: usize,
    size: *mut usize,
    flags: u32,
) -> *mut Descriptor {
    // SAFETY: called through a module, with a convertor that is prepared for sending.
    unsafe {
        let btl = Btl::get();
        let most = (*size).min(btl.max_send_size.saturating_sub(reserve));
        let in_place = most == 0 || is_flat(convertor);
        // The descriptor comes first, so that a failure leaves the convertor where it was.
        let fragment = btl.new_fragment(if in_place { reserve } else { reserve + most }, order, flags);
        let Some(Fragment { descriptor, segments: [own, other] }) = fragment.as_mut() else { return null_mut() };
        if most == 0 {
            *size = 0;
        } else if in_place {
            let data = flat_payload(convertor, most.min(bytes_left(convertor)));
            advance(convertor, data.len());
            (*other, descriptor.segment_count, *size) =
                (Segment { address: data.start(), len: data.len() }, 2, data.len());
        } else {
            let room = Span::new(own.address, own.len).skip(reserve);
            *size = btl.run(|_| Ok(pack(btl.host, convertor, room) as c_int)).max(0) as usize;
            own.len = reserve + *size;
        }
        fragment.cast()
    }
}

/// Returns 1 if the fragment has left and there will be no callback. Never "busy", which ob1 mishandles.
pub unsafe extern "C" fn send(
    module: *mut Module,
    endpoint: HostEndpoint,
    descriptor: NonNull<Descriptor>,
    tag: u8,
) -> c_int {
    // SAFETY: called through a module, with one of its descriptors. Its memory and callback last until completion.
    unsafe {
        let btl = Btl::get();
        let Fragment { descriptor: Descriptor { segment_count, callback, context, flags, order, .. }, segments } =
            *descriptor.cast::<Fragment>().as_ptr();
        let [own, other] = segments.map(|segment| Span::new(segment.address, segment.len));
        let callback = callback.map(|callback| {
            Callback::new(move |outcome: &Outcome| {
                callback(module, endpoint, descriptor.as_ptr(), code_of(outcome.status))
            })
        });
        let outgoing = Outgoing {
            block: Block::from_headroom(descriptor),
            parts: [own, if segment_count == 2 { other } else { Span::EMPTY }],
            tag: FIRST_TAG + u16::from(tag),
            ordered: order != NO_ORDER,
            engine_frees: flags & DESCRIPTOR_OWNERSHIP != 0,
            always_call_back: flags & DESCRIPTOR_ALWAYS_CALLBACK != 0,
            completion: Completion { user: btl.member.user, callback },
        };
        btl.run(|engine| {
            btl.check_len(outgoing.len())?;
            let has_left = engine.send(endpoint.peer(), outgoing)? == Sent::Done;
            if tag == OB1_EAGER_TAG {
                ob1::set_in_place(context, module, endpoint, !has_left);
            }
            Ok(has_left.into())
        })
    }
}

/// Returns 0 if the message has left. Otherwise the convertor is untouched, and `fallback`, unless it is NULL, gets a
/// descriptor: ob1 never allocates one itself for a BTL that has this function.
pub unsafe extern "C" fn sendi(
    module: *mut Module,
    endpoint: HostEndpoint,
    convertor: *mut Convertor,
    header: *const u8,
    header_size: usize,
    payload_size: usize,
    order: u8,
    flags: u32,
    tag: u8,
    fallback: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: called through a module. The convertor is valid only if there is a payload, and holds all of it.
    unsafe {
        if header_size + payload_size <= LARGEST_QUICK_FRAGMENT && (payload_size == 0 || is_flat(convertor)) {
            let parts = [Span::new(header, header_size), flat_payload(convertor, payload_size)];
            if Btl::get().member.attempt(
                #[inline(always)]
                |engine| engine.send_quickly(endpoint.peer(), FIRST_TAG + u16::from(tag), parts),
            ) {
                advance(convertor, payload_size);
                return SUCCESS;
            }
        }
        sendi_in_general(module, endpoint, convertor, header, header_size, payload_size, order, flags, tag, fallback)
    }
}

#[inline(never)]
unsafe extern "C" fn sendi_in_general(
    _: *mut Module,
    endpoint: HostEndpoint,
    convertor: *mut Convertor,
    header: *const u8,
    header_size: usize,
    payload_size: usize,
    order: u8,
    flags: u32,
    tag: u8,
    fallback: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: as for `sendi`.
    unsafe {
        let (btl, header, len) = (Btl::get(), Span::new(header, header_size), header_size + payload_size);
        let fill = move |room: Span| {
            if payload_size == 0 || is_flat(convertor) {
                room.append(header).append(flat_payload(convertor, payload_size));
                advance(convertor, payload_size);
            } else {
                let packed = pack(btl.host, convertor, room.append(header));
                assert!(packed == payload_size, "Open MPI packed only a part of a message");
            }
        };
        // After an error too, Open MPI is sent on to `send`, which is where it expects to hear of one.
        let sent = btl.member.run(|engine| {
            btl.check_len(len)?;
            engine.send_now(endpoint.peer(), FIRST_TAG + u16::from(tag), len, order != NO_ORDER, fill)
        });
        if let Ok(true) = sent {
            return SUCCESS;
        }
        if !fallback.is_null() {
            *fallback = btl.new_fragment(len, order, flags).cast();
        }
        ERR_OUT_OF_RESOURCE
    }
}
