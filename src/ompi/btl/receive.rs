//! Handing fragments to Open MPI's receive callbacks.

use super::{Btl, Role};
use crate::base::callback::Callback;
use crate::base::error::{Result, Status};
use crate::engine::Engine;
use crate::ompi::Series;
use crate::ompi::layout::{Descriptor, HostEndpoint, Receive4, Receive5, ReceiveDescriptor, TAG_COUNT, Trigger};
use crate::transport::Batch;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// Open MPI's tags lie above those of the C API.
pub const FIRST_TAG: u16 = 256;

/// Takes every tag, since 5.0's one-sided emulation fills the host's table without telling any BTL.
pub fn listen(btl: &Btl, engine: &Engine) -> Result<()> {
    // SAFETY: finalize withdraws these before the BTL's state is freed. The table's entries have the series' type.
    unsafe {
        let receiver = match btl.host.series {
            Series::V4 => Callback::new(|batch| deliver_to_4(Btl::get(), batch)),
            Series::V5 => Callback::new(|batch| deliver_to_5(Btl::get(), batch)),
        };
        engine.set_error_handler(
            btl.member.user,
            Some(Arc::new(|endpoint, error| Btl::get().on_engine_error(endpoint, error))),
        );
        (FIRST_TAG..FIRST_TAG + TAG_COUNT)
            .try_for_each(|tag| engine.set_receiver(btl.member.user, tag, Some(receiver)).map(drop))
    }
}

/// The module that a batch arrives on, and the host's callback for its tag.
///
/// # Safety
/// `Function` must be the series' type of receive callback.
#[inline(always)]
unsafe fn route<Function>(btl: &Btl, batch: &Batch) -> Option<(Role, Function, *mut c_void)> {
    #[cold]
    fn no_callback(btl: &Btl, tag: u8) {
        btl.raise(None, &Status::NoReceiver.because(format!("Open MPI has no callback for tag {tag}")));
    }
    batch.delivered.set(batch.messages.len());
    // SAFETY: the caller's promise. The tag is one of those that `listen` took, so it lies inside the table.
    let Trigger { function, data } =
        unsafe { btl.host.triggers.cast::<Trigger<Function>>().add(usize::from(batch.tag as u8)).read() };
    if function.is_none() {
        no_callback(btl, batch.tag as u8);
    }
    Some((btl.role_for(batch.endpoint), function?, data))
}

#[inline(always)]
unsafe fn deliver_to_4(btl: &Btl, batch: &Batch) {
    // SAFETY: 4.1's callbacks read only the descriptor's segments and their count, and a span is laid out as a segment.
    unsafe {
        let Some((role, function, data)) = route::<Receive4>(btl, batch) else { return };
        let mut descriptor = MaybeUninit::<Descriptor>::uninit();
        let descriptor = descriptor.as_mut_ptr();
        (&raw mut (*descriptor).segment_count).write(1);
        for message in &batch.messages {
            (&raw mut (*descriptor).segments).write(std::ptr::from_ref(message).cast_mut().cast());
            function(btl.module(role), batch.tag as u8, descriptor, data);
        }
    }
}

#[inline(always)]
unsafe fn deliver_to_5(btl: &Btl, batch: &Batch) {
    // SAFETY: the descriptor is complete and outlives each call, and a span is laid out as a segment.
    unsafe {
        let Some((role, function, data)) = route::<Receive5>(btl, batch) else { return };
        let (endpoint, tag) = (HostEndpoint::new(batch.endpoint, role), batch.tag as u8);
        let mut descriptor = ReceiveDescriptor { endpoint, segments: std::ptr::null(), segment_count: 1, tag, data };
        for message in &batch.messages {
            descriptor.segments = std::ptr::from_ref(message).cast();
            function(btl.module(role), &descriptor);
        }
    }
}
