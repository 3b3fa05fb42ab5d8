//! Domains. All domains of a process share its engine, and each has its own keys.

use super::object::{Domain, Scope, header, table};
use super::{counter, endpoint, queue, region, vector};
use crate::fabric::abi::*;
use crate::fabric::info::{Attributes, has_provider_keys};
use crate::fabric::session::Session;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

// SAFETY: both are tables of functions that return integers.
static OPS: (fi_ops, fi_ops_domain) = unsafe {
    (
        fi_ops { close: Some(close), bind: Some(bind), ..refusing() },
        fi_ops_domain {
            av_open: Some(vector::open),
            cq_open: Some(queue::open),
            endpoint: Some(endpoint::open),
            cntr_open: Some(counter::open),
            ..refusing()
        },
    )
};

pub unsafe extern "C" fn open(
    _: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let wanted = unsafe { Attributes::read(info) };
    let is_offered = require(!info.is_null() && wanted.offer().is_ok(), FI_EINVAL);
    let opened = is_offered.and_then(|()| Session::open_domain(wanted.domain.threading == FI_THREAD_DOMAIN));
    code(opened.map(|(session, number)| {
        let scope = Scope { session, number, has_provider_keys: has_provider_keys(wanted.domain.mr_mode) };
        let fid = header(FI_CLASS_DOMAIN, context, &OPS.0);
        // SAFETY: as above.
        unsafe {
            Domain::hand_out(out, &scope.into(), fid_domain { fid, ops: table(&OPS.1), mr: table(&region::CALLS) }, ())
        }
    }))
}

/// An event queue may be bound, but registrations cannot complete through it.
unsafe extern "C" fn bind(_: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: see the folder's note.
    let is_event_queue = unsafe { other.as_ref() }.is_some_and(|other| other.fclass == FI_CLASS_EQ as usize);
    code(require(is_event_queue, FI_EINVAL).and(require(flags == 0, FI_EBADFLAGS)))
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    let release = |domain: &Domain| {
        require(Arc::strong_count(&domain.scope) == 1, FI_EBUSY)?;
        domain.session.close_domain(domain.scope.number);
        Ok(())
    };
    // SAFETY: see the folder's note.
    unsafe { Domain::close(domain, release) }
}
