//! Registrations. Local buffers need none, so one without remote access is only a key.

use super::object::{Domain, Object, header};
use crate::base::span::Span;
use crate::fabric::abi::*;
use crate::fabric::rma::{Exposure, new_key};
use crate::link::region::{REMOTE_READ, REMOTE_WRITE};
use std::ffi::{c_int, c_void};

type Region = Object<fid_mr, Exposure>;

// SAFETY: it is a table of functions that return integers.
static OPS: fi_ops = unsafe { fi_ops { close: Some(close), bind: Some(bind), control: Some(control), ..refusing() } };

pub static CALLS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register),
    regv: Some(register_list),
    regattr: Some(register_by_attributes),
};

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    wanted_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let (Object { session, scope, .. }, memory) = unsafe { (Domain::at(domain), Span::new(start.cast(), len)) };
    let rights = [(FI_REMOTE_READ, REMOTE_READ), (FI_REMOTE_WRITE, REMOTE_WRITE)];
    let rights = rights.iter().filter(|(flag, _)| access & flag != 0).map(|(_, right)| right).sum();
    let key = if scope.has_provider_keys { new_key() } else { wanted_key };
    let is_sound = offset == 0 && start.addr().checked_add(len).is_some();
    let exposure = require(flags == 0, FI_EBADFLAGS).and(require(is_sound, FI_EINVAL)).and_then(|()| match rights {
        0 => Ok(Exposure::default()),
        _ if key == u64::MAX => Err(FI_EKEYREJECTED),
        _ => session.control(|state, engine| {
            if !scope.has_provider_keys {
                return Exposure::with_chosen_key(engine, scope.number, key, memory, rights);
            }
            state.vectors.prepare_to_pin(engine);
            Ok(Exposure::with_new_key(engine, session.member.user, scope.number, key, memory, rights))
        }),
    });
    let descriptor = fid_mr { fid: header(FI_CLASS_MR, context, &OPS), mem_desc: std::ptr::null_mut(), key };
    // SAFETY: as above.
    code(exposure.map(|exposure| unsafe { Region::hand_out(out, scope, descriptor, exposure) }))
}

unsafe extern "C" fn register_list(
    domain: *mut fid,
    list: *const libc::iovec,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        let Some(only) = list.as_ref().filter(|_| count == 1) else { return -FI_EINVAL };
        register(domain, only.iov_base, only.iov_len, access, offset, key, flags, out, context)
    }
}

/// Applications that were built before libfabric 1.9 pass no more than the fields that are read here.
unsafe extern "C" fn register_by_attributes(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    if attr.is_null() {
        return -FI_EINVAL;
    }
    // SAFETY: see the folder's note.
    unsafe {
        let fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, auth_key_size, .. } = *attr;
        match auth_key_size {
            0 => register_list(domain, mr_iov, iov_count, access, offset, requested_key, flags, out, context),
            _ => -FI_EINVAL,
        }
    }
}

/// A registration serves every endpoint of its domain, so binding it to one changes nothing. Remote access is not counted.
unsafe extern "C" fn bind(_: *mut fid, other: *mut fid, _flags: u64) -> c_int {
    // SAFETY: see the folder's note.
    code(require(unsafe { other.as_ref() }.is_some_and(|other| other.fclass == FI_CLASS_EP as usize), FI_EOPNOTSUPP))
}

unsafe extern "C" fn control(_: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    code(require(command == FI_ENABLE, FI_ENOSYS))
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    let release = |region: &Region| match region.own.is_reachable() {
        true => region.session.control(|_, engine| region.own.end(engine)),
        false => Ok(()),
    };
    // SAFETY: see the folder's note.
    unsafe { Region::close(region, release) }
}
