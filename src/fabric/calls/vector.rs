//! Address vectors. Both kinds are tables.

use super::object::{Domain, Object, give, give_text, header, table};
use crate::fabric::abi::*;
use crate::fabric::session::is_crowded;
use crate::link::short::{SHORT_BYTES, ShortAddress};
use std::ffi::{c_char, c_int, c_void};
use zerocopy::IntoBytes;

pub type Vector = Object<fid_av, usize>;

// SAFETY: both are tables of functions, and the one that returns text is replaced.
static OPS: (fi_ops, fi_ops_av) = unsafe {
    (
        fi_ops { close: Some(close), ..refusing() },
        fi_ops_av {
            insert: Some(insert),
            remove: Some(remove),
            lookup: Some(look_up),
            straddr: Some(describe),
            ..refusing()
        },
    )
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let (domain, attr) = unsafe { (Domain::at(domain), attr.as_mut()) };
    code(domain.session.control(|state, _| {
        let attr = attr.filter(|attr| attr.type_ <= FI_AV_TABLE).ok_or(FI_EINVAL)?;
        require(attr.name.is_null() && attr.flags & !FI_SYMMETRIC == 0, FI_ENOSYS)?;
        attr.type_ = if attr.type_ == FI_AV_UNSPEC { FI_AV_TABLE } else { attr.type_ };
        let descriptor = fid_av { fid: header(FI_CLASS_AV, context, &OPS.0), ops: table(&OPS.1) };
        // SAFETY: as above.
        unsafe { Vector::hand_out(out, &domain.scope, descriptor, state.vectors.open()) };
        Ok(())
    }))
}

unsafe extern "C" fn close(vector: *mut fid) -> c_int {
    let release = |vector: &Vector| {
        vector.session.control(|state, engine| {
            require(state.endpoints.iter().all(|(_, endpoint)| endpoint.vector != vector.own), FI_EBUSY)?;
            state.vectors.close(engine, vector.own);
            Ok(())
        })
    };
    // SAFETY: see the folder's note.
    unsafe { Vector::close(vector, release) }
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    names: *const c_void,
    count: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        let (vector, errors) = (Vector::at(vector), (flags & FI_SYNC_ERR != 0).then_some(context.cast::<c_int>()));
        let outcome = vector.session.control(|state, engine| {
            require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
            require(count == 0 || !names.is_null() && errors.is_none_or(|errors| !errors.is_null()), FI_EINVAL)?;
            let mut inserted = 0;
            for at in 0..count {
                let name = ShortAddress::decode(*names.cast::<[u8; SHORT_BYTES]>().add(at));
                let address = name.and_then(|name| state.vectors.insert(engine, vector.own, name)).map_err(refuse);
                if !addresses.is_null() {
                    addresses.add(at).write_unaligned(address.unwrap_or(FI_ADDR_NOTAVAIL));
                }
                errors.into_iter().for_each(|errors| *errors.add(at) = address.err().unwrap_or(0));
                inserted += c_int::from(address.is_ok());
            }
            state.yields = is_crowded(engine, state.vectors.neighbours());
            Ok(inserted)
        });
        outcome.unwrap_or_else(|errno| -errno)
    }
}

unsafe extern "C" fn remove(vector: *mut fid_av, addresses: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        let vector = Vector::at(vector);
        code(vector.session.control(|state, engine| {
            require(flags == 0, FI_EBADFLAGS).and(require(count == 0 || !addresses.is_null(), FI_EINVAL))?;
            (0..count).map(|at| state.vectors.remove(engine, vector.own, *addresses.add(at))).fold(Ok(()), Result::and)
        }))
    }
}

unsafe extern "C" fn look_up(vector: *mut fid_av, address: fi_addr_t, room: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        let vector = Vector::at(vector);
        let name = vector.session.control(|state, _| state.vectors.name(vector.own, address));
        code(name.map(|name| _ = give(name.as_bytes(), room, len)))
    }
}

/// The text leaves out the token, since it ends up in logs.
unsafe extern "C" fn describe(
    _: *mut fid_av,
    name: *const c_void,
    room: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: see the folder's note.
    unsafe {
        let text = match ShortAddress::decode(*name.cast()) {
            Ok(name) => format!("ferrule://{:016x}/{} ({name})", { name.id }, { name.part }),
            Err(error) => error.to_string(),
        };
        give_text(text.as_bytes(), room, len);
        room
    }
}
