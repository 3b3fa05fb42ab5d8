//! Two things about pml/ob1 that the BTL interface does not tell or offer. Each record is checked before it is trusted.

use super::Btl;
use crate::device::LOCAL_WRITE;
use crate::link::region::{REMOTE_WRITE, RegionHandle};
use crate::ompi::layout::*;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Whether a get is ob1's for a receive. No other caller registers its buffer with exactly these rights.
#[inline(always)]
pub fn is_for_a_receive(local: &RegionHandle) -> bool {
    local.access == LOCAL_WRITE | REMOTE_WRITE
}

/// How many bytes of a get fit the receive that it is for. ob1 registers and asks for the whole message, however short
/// the buffer is, so only its request can tell. `None` if ob1's record is not laid out as expected.
///
/// # Safety
/// The arguments must be those of a get that `is_for_a_receive`, with its callback's data as `record`.
pub unsafe fn room_for_get(btl: &Btl, record: *const c_void, local: *mut u8, remote: u64, len: usize) -> Option<usize> {
    // SAFETY: in every series the record is longer than this, and its request lasts until the get has completed.
    unsafe {
        let transfer = record.byte_add(OB1_TRANSFER_OFFSETS[btl.host.series as usize]).cast::<Ob1Transfer>().read();
        let is_as_expected = (transfer.len, transfer.local, transfer.remote) == (len, local, remote);
        is_as_expected.then(|| (*transfer.request).convertor.total.saturating_sub(transfer.offset).min(len))
    }
}

/// Chooses how ob1 hands over its next eager messages to one peer. It is faster to have them copied, but while they
/// must wait for room, leaving them in the application's memory keeps a flood from taking ours.
///
/// # Safety
/// `context` must be that of a descriptor that ob1 is sending with `OB1_EAGER_TAG`, to this module and endpoint.
#[inline(always)]
pub unsafe fn set_in_place(context: *mut c_void, module: *const Module, endpoint: HostEndpoint, is_in_place: bool) {
    let entry = context.cast::<BmlEntry>();
    // SAFETY: the BML has set the context to its entry for the peer, which lasts while the peer does.
    unsafe {
        if !entry.is_null() && ((*entry).module, (*entry).endpoint) == (module, endpoint) {
            let flags = AtomicU32::from_ptr(&raw mut (*entry).flags);
            let others = flags.load(Relaxed) & !FLAG_SEND_IN_PLACE;
            flags.store(if is_in_place { others | FLAG_SEND_IN_PLACE } else { others }, Relaxed);
        }
    }
}
