//! The calls of fi_rma(3).

use super::object::{Endpoint, entries};
use crate::fabric::abi::*;
use crate::fabric::memory::Memory;
use crate::fabric::rma::Target;
use crate::fabric::send::Order;
use libc::iovec;
use std::ffi::c_void;

/// The application's descriptors, which are ignored, and its contexts.
type Any = *mut c_void;

unsafe fn transfer(endpoint: *mut fid_ep, target: Target, order: Order, memory: Outcome<Memory>) -> isize {
    // SAFETY: see the folder's note.
    let endpoint = unsafe { Endpoint::at(endpoint) };
    code(endpoint.session.run(|state, engine| state.transfer(engine, endpoint.own.index, target, order, memory?)))
}

unsafe fn transfer_with_flags(endpoint: *mut fid_ep, message: *const fi_msg_rma, flags: u64, is_write: bool) -> isize {
    // SAFETY: see the folder's note.
    unsafe {
        let Some(message) = message.as_ref().filter(|message| message.rma_iov_count <= 1) else {
            return code(Err(FI_EINVAL));
        };
        let far = message.rma_iov.as_ref().filter(|_| message.rma_iov_count == 1).copied().unwrap_or_default();
        let memory = Memory::list(message.msg_iov, message.iov_count)
            .and_then(|memory| require(memory.len() <= far.len, FI_EINVAL).map(|()| memory));
        let flags = if is_write { flags } else { flags & !FI_REMOTE_CQ_DATA };
        let order = Order::with_flags(message.addr, message.data, message.context, flags);
        transfer(endpoint, Target { is_write, address: far.addr, key: far.key }, order, memory)
    }
}

fn source(address: u64, key: u64) -> Target {
    Target { is_write: false, address, key }
}

fn sink(address: u64, key: u64) -> Target {
    Target { is_write: true, address, key }
}

entries! {
    pub static CALLS: fi_ops_rma;
    read(ep, start: Any, len: usize, _desc: Any, peer: fi_addr_t, address: u64, key: u64, context: Any) {
        transfer(ep, source(address, key), Order::plain(peer, None, context), Memory::flat(start, len))
    }
    readv(ep, list: *const iovec, _desc: *mut Any, count: usize, peer: fi_addr_t, address: u64, key: u64, context: Any) {
        transfer(ep, source(address, key), Order::plain(peer, None, context), Memory::list(list, count))
    }
    readmsg(ep, message: *const fi_msg_rma, flags: u64) {
        transfer_with_flags(ep, message, flags, false)
    }
    write(ep, start: *const c_void, len: usize, _desc: Any, peer: fi_addr_t, address: u64, key: u64, context: Any) {
        transfer(ep, sink(address, key), Order::plain(peer, None, context), Memory::flat(start, len))
    }
    writev(ep, list: *const iovec, _desc: *mut Any, count: usize, peer: fi_addr_t, address: u64, key: u64, context: Any) {
        transfer(ep, sink(address, key), Order::plain(peer, None, context), Memory::list(list, count))
    }
    writemsg(ep, message: *const fi_msg_rma, flags: u64) {
        transfer_with_flags(ep, message, flags, true)
    }
    inject(ep, start: *const c_void, len: usize, peer: fi_addr_t, address: u64, key: u64) {
        transfer(ep, sink(address, key), Order::injected(peer, None), Memory::flat(start, len))
    }
    writedata(ep, start: *const c_void, len: usize, _desc: Any, data: u64, peer: fi_addr_t, address: u64, key: u64, context: Any) {
        transfer(ep, sink(address, key), Order::plain(peer, Some(data), context), Memory::flat(start, len))
    }
    injectdata(ep, start: *const c_void, len: usize, data: u64, peer: fi_addr_t, address: u64, key: u64) {
        transfer(ep, sink(address, key), Order::injected(peer, Some(data)), Memory::flat(start, len))
    }
}
