//! The calls of fi_msg(3) and fi_tagged(3).

use super::object::{Endpoint, entries};
use crate::base::span::Span;
use crate::fabric::abi::*;
use crate::fabric::memory::Memory;
use crate::fabric::receive::Wish;
use crate::fabric::send::Order;
use crate::fabric::tags::{Kind, data_of, is_untagged};
use crate::tagged::Tag;
use libc::iovec;
use std::ffi::c_void;

/// The application's descriptors, which are ignored, and its contexts.
type Any = *mut c_void;

#[inline(always)]
unsafe fn send(endpoint: *mut fid_ep, kind: Kind, order: Order, memory: Outcome<Memory>) -> isize {
    // SAFETY: see the folder's note.
    let endpoint = unsafe { Endpoint::at(endpoint) };
    code(endpoint.session.run(|state, engine| state.send(engine, endpoint.own.index, kind, order, memory?)))
}

/// `CALLER` gives each caller a closure of its own, which the panic guard needs in order to be inlined.
#[inline(always)]
unsafe fn inject<const CALLER: u8>(
    ep: *mut fid_ep,
    kind: Kind,
    to: fi_addr_t,
    data: Option<u64>,
    start: *const c_void,
    len: usize,
) -> isize {
    /// It gets what it needs of the kind and the data in a tag, so that all arguments fit registers.
    #[inline(never)]
    unsafe extern "C" fn in_general(
        ep: *mut fid_ep,
        start: *const c_void,
        len: usize,
        high: u64,
        to: fi_addr_t,
        low: u64,
    ) -> isize {
        let tag = Tag([low, high]);
        let kind = if is_untagged(tag) { Kind::Untagged } else { tagged(low) };
        // SAFETY: see the folder's note.
        unsafe { send(ep, kind, Order::injected(to, data_of(tag).map(u64::from)), Memory::flat(start, len)) }
    }
    let tag = kind.message(0, 0, data.map(|data| data as u32));
    // SAFETY: see the folder's note. The quick way declines a length that no buffer can have.
    unsafe {
        let endpoint = Endpoint::at(ep);
        let shortcut = &endpoint.own.shortcuts[usize::from(kind.capability() == FI_TAGGED)];
        let is_sent = (!start.is_null() || len == 0)
            && endpoint.session.attempt(
                #[inline(always)]
                |state, engine| state.inject_quickly(engine, shortcut.get(), to, tag, Span::new(start.cast(), len)),
            );
        if is_sent { 0 } else { in_general(ep, start, len, tag.0[1], to, tag.0[0]) }
    }
}

/// `CALLER` is as for `inject`.
#[inline(always)]
unsafe fn receive<const CALLER: u8>(endpoint: *mut fid_ep, wish: Wish, memory: Outcome<Memory>) -> isize {
    // SAFETY: see the folder's note.
    unsafe {
        let endpoint = Endpoint::at(endpoint);
        code(endpoint.session.run(
            #[inline(always)]
            |state, engine| state.receive(engine, endpoint.own.index, wish, memory?),
        ))
    }
}

#[inline(never)]
unsafe fn receive_in_general(endpoint: *mut fid_ep, wish: Wish, memory: Outcome<Memory>) -> isize {
    // SAFETY: see the folder's note.
    unsafe { receive::<0>(endpoint, wish, memory) }
}

/// The buffers of a call that takes flags. Those of a peek or a discard are ignored.
unsafe fn memory_to_receive(list: *const iovec, count: usize, flags: u64) -> Outcome<Memory> {
    // SAFETY: see the folder's note.
    if flags & (FI_PEEK | FI_DISCARD) != 0 { Ok(Memory::EMPTY) } else { unsafe { Memory::list(list, count) } }
}

#[inline(always)]
fn tagged(tag: u64) -> Kind {
    Kind::Tagged { tag, ignore: 0 }
}

entries! {
    pub static UNTAGGED: fi_ops_msg;
    recv(ep, start: Any, len: usize, _desc: Any, from: fi_addr_t, context: Any) {
        receive::<1>(ep, Wish { kind: Kind::Untagged, from, context, flags: None }, Memory::flat(start, len))
    }
    recvv(ep, list: *const iovec, _desc: *mut Any, count: usize, from: fi_addr_t, context: Any) {
        receive_in_general(ep, Wish { kind: Kind::Untagged, from, context, flags: None }, Memory::list(list, count))
    }
    recvmsg(ep, message: *const fi_msg, flags: u64) {
        let Some(&fi_msg { msg_iov, iov_count, addr, context, .. }) = message.as_ref() else { return code(Err(FI_EINVAL)) };
        let wish = Wish { kind: Kind::Untagged, from: addr, context, flags: Some(flags) };
        receive_in_general(ep, wish, memory_to_receive(msg_iov, iov_count, flags))
    }
    send(ep, start: *const c_void, len: usize, _desc: Any, to: fi_addr_t, context: Any) {
        send(ep, Kind::Untagged, Order::plain(to, None, context), Memory::flat(start, len))
    }
    sendv(ep, list: *const iovec, _desc: *mut Any, count: usize, to: fi_addr_t, context: Any) {
        send(ep, Kind::Untagged, Order::plain(to, None, context), Memory::list(list, count))
    }
    sendmsg(ep, message: *const fi_msg, flags: u64) {
        let Some(message) = message.as_ref() else { return code(Err(FI_EINVAL)) };
        let order = Order::with_flags(message.addr, message.data, message.context, flags);
        send(ep, Kind::Untagged, order, Memory::list(message.msg_iov, message.iov_count))
    }
    inject(ep, start: *const c_void, len: usize, to: fi_addr_t) {
        inject::<0>(ep, Kind::Untagged, to, None, start, len)
    }
    senddata(ep, start: *const c_void, len: usize, _desc: Any, data: u64, to: fi_addr_t, context: Any) {
        send(ep, Kind::Untagged, Order::plain(to, Some(data), context), Memory::flat(start, len))
    }
    injectdata(ep, start: *const c_void, len: usize, data: u64, to: fi_addr_t) {
        inject::<1>(ep, Kind::Untagged, to, Some(data), start, len)
    }
}

entries! {
    pub static TAGGED: fi_ops_tagged;
    recv(ep, start: Any, len: usize, _desc: Any, from: fi_addr_t, tag: u64, ignore: u64, context: Any) {
        receive::<2>(ep, Wish { kind: Kind::Tagged { tag, ignore }, from, context, flags: None }, Memory::flat(start, len))
    }
    recvv(ep, list: *const iovec, _desc: *mut Any, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: Any) {
        let wish = Wish { kind: Kind::Tagged { tag, ignore }, from, context, flags: None };
        receive_in_general(ep, wish, Memory::list(list, count))
    }
    recvmsg(ep, message: *const fi_msg_tagged, flags: u64) {
        let Some(message) = message.as_ref() else { return code(Err(FI_EINVAL)) };
        let kind = Kind::Tagged { tag: message.tag, ignore: message.ignore };
        let wish = Wish { kind, from: message.addr, context: message.context, flags: Some(flags) };
        receive_in_general(ep, wish, memory_to_receive(message.msg_iov, message.iov_count, flags))
    }
    send(ep, start: *const c_void, len: usize, _desc: Any, to: fi_addr_t, tag: u64, context: Any) {
        send(ep, tagged(tag), Order::plain(to, None, context), Memory::flat(start, len))
    }
    sendv(ep, list: *const iovec, _desc: *mut Any, count: usize, to: fi_addr_t, tag: u64, context: Any) {
        send(ep, tagged(tag), Order::plain(to, None, context), Memory::list(list, count))
    }
    sendmsg(ep, message: *const fi_msg_tagged, flags: u64) {
        let Some(message) = message.as_ref() else { return code(Err(FI_EINVAL)) };
        let order = Order::with_flags(message.addr, message.data, message.context, flags);
        send(ep, tagged(message.tag), order, Memory::list(message.msg_iov, message.iov_count))
    }
    inject(ep, start: *const c_void, len: usize, to: fi_addr_t, tag: u64) {
        inject::<2>(ep, tagged(tag), to, None, start, len)
    }
    senddata(ep, start: *const c_void, len: usize, _desc: Any, data: u64, to: fi_addr_t, tag: u64, context: Any) {
        send(ep, tagged(tag), Order::plain(to, Some(data), context), Memory::flat(start, len))
    }
    injectdata(ep, start: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        inject::<3>(ep, tagged(tag), to, Some(data), start, len)
    }
}
