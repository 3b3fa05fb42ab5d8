//! Handing fragments to Open MPI's receive callbacks.

use super::{Btl, Role};
use crate::base::callback::Callback;
use crate::base::error::{Result, Status};
use crate::ompi::host::Series;
use crate::ompi::layout::{
    Descriptor, HostEndpoint, Receive4, Receive5, ReceiveDescriptor, Segment, TAG_COUNT, Trigger,
};
use crate::transport::{Engine, Received};
use std::mem::MaybeUninit;
use std::sync::Arc;

/// Open MPI's tags lie above those of the C API.
pub const FIRST_TAG: u16 = 256;

/// Takes every tag, since 5.0's one-sided emulation fills the host's table without telling any BTL.
pub fn listen(btl: &Btl, engine: &Engine) -> Result<()> {
    // SAFETY: finalize withdraws these before the BTL's state is freed. The table's entries have the series' type.
    unsafe {
        let receiver = match btl.host.series {
            Series::V4 => Callback::new(|received| deliver_to_4(received)),
            Series::V5 => Callback::new(|received| deliver_to_5(received)),
        };
        engine.enter().set_error_handler(
            btl.member.user,
            Some(Arc::new(|endpoint, error| Btl::get().on_engine_error(endpoint, error))),
        );
        (FIRST_TAG..FIRST_TAG + TAG_COUNT).try_for_each(|tag| engine.set_receiver(btl.member.user, tag, Some(receiver)))
    }
}

/// # Safety
/// `Function` must be the series' type of receive callback, and the BTL open.
#[inline(always)]
unsafe fn deliver<Function>(
    received: Received,
    call: impl FnOnce(&Btl, Role, Function, *mut std::ffi::c_void, &mut Segment),
) {
    // SAFETY: the caller's promise. The tag is one of those that `listen` took, so it lies inside the table.
    let (btl, trigger) = unsafe {
        let btl = Btl::get();
        (btl, btl.host.triggers.cast::<Trigger<Function>>().add(usize::from(received.tag as u8)).read())
    };
    let role = if received.endpoint == btl.own_endpoint { Role::OneSided } else { Role::Local };
    match trigger.function {
        Some(function) => call(
            btl,
            role,
            function,
            trigger.data,
            &mut Segment { address: received.data.start(), len: received.data.len() },
        ),
        None => btl.raise(
            None,
            &Status::NoReceiver.because(format!("Open MPI has no callback for tag {}", received.tag as u8)),
        ),
    }
}

#[inline(always)]
unsafe fn deliver_to_4(received: Received) {
    // SAFETY: 4.1's callbacks read only the descriptor's segments and their count.
    unsafe {
        deliver(received, |btl, role, function: Receive4, data, segment| {
            let mut descriptor = MaybeUninit::<Descriptor>::uninit();
            let descriptor = descriptor.as_mut_ptr();
            (&raw mut (*descriptor).segments).write(segment);
            (&raw mut (*descriptor).segment_count).write(1);
            function(btl.module(role), received.tag as u8, descriptor, data);
        });
    }
}

#[inline(always)]
unsafe fn deliver_to_5(received: Received) {
    // SAFETY: the descriptor is complete, and outlives the call.
    unsafe {
        deliver(received, |btl, role, function: Receive5, data, segments| {
            let (endpoint, tag) = (HostEndpoint::new(received.endpoint, role), received.tag as u8);
            function(btl.module(role), &ReceiveDescriptor { endpoint, segments, segment_count: 1, tag, data });
        });
    }
}
