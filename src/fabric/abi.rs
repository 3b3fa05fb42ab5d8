//! libfabric's constants with the types that its calls give them, its error codes, and its tables of operations.

use super::bindings;
pub use super::bindings::*;
use crate::base::error::{Error, Status, tell_user};
use std::ffi::c_int;

/// bindgen gives a macro the narrowest type that holds its value.
macro_rules! retype {
    ($kind:ty: $($name:ident)*) => { $(pub const $name: $kind = bindings::$name as $kind;)* };
}

retype!(u64: FI_MSG FI_RMA FI_TAGGED FI_READ FI_WRITE FI_RECV FI_SEND FI_REMOTE_READ FI_REMOTE_WRITE FI_MULTI_RECV
    FI_REMOTE_CQ_DATA FI_MORE FI_PEEK FI_COMPLETION FI_INJECT FI_INJECT_COMPLETE FI_TRANSMIT_COMPLETE
    FI_DELIVERY_COMPLETE FI_MATCH_COMPLETE FI_AFFINITY FI_ORDER_SAS);
retype!(c_int: FI_EAGAIN FI_EACCES FI_EBUSY FI_EINVAL FI_ENOMEM FI_ENOSYS FI_ENOMSG FI_ENODATA FI_EMSGSIZE FI_ENOPROTOOPT
    FI_EOPNOTSUPP FI_EADDRNOTAVAIL FI_ECONNRESET FI_ETIMEDOUT FI_EHOSTUNREACH FI_ECANCELED FI_EKEYREJECTED FI_ENOSPC
    FI_EOTHER FI_ETOOSMALL FI_EOPBADSTATE FI_EAVAIL FI_EBADFLAGS FI_EDOMAIN FI_ENOCQ FI_ETRUNC FI_ENOKEY FI_ENOAV);
retype!(c_int: FI_MR_BASIC FI_MR_SCALABLE FI_MR_VIRT_ADDR FI_MR_ALLOCATED FI_MR_PROV_KEY FI_ENABLE FI_GETOPSFLAG
    FI_SETOPSFLAG FI_OPT_ENDPOINT FI_OPT_MIN_MULTI_RECV);

pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;

/// A positive error code.
pub type Errno = c_int;
pub type Outcome<T = ()> = Result<T, Errno>;

pub fn errno_of(status: Status) -> Errno {
    match status {
        Status::Ok => 0,
        Status::Invalid | Status::Setting => FI_EINVAL,
        Status::NoMemory => FI_ENOMEM,
        Status::TooLarge => FI_EMSGSIZE,
        Status::BadAddress => FI_EADDRNOTAVAIL,
        Status::Unreachable => FI_EHOSTUNREACH,
        Status::PeerLost => FI_ECONNRESET,
        Status::OutOfRange => FI_EKEYREJECTED,
        Status::Access => FI_EACCES,
        Status::TimedOut => FI_ETIMEDOUT,
        Status::Truncated => FI_ETRUNC,
        Status::Cancelled => FI_ECANCELED,
        _ => FI_EOTHER,
    }
}

/// A call can return only a number, so the cause is printed. The engine reports the death of a peer itself.
#[cold]
pub fn refuse(error: Error) -> Errno {
    if error.status() != Status::PeerLost || error.is_orderly_loss() {
        tell_user(&error);
    }
    errno_of(error.status())
}

#[inline(always)]
pub fn require(condition: bool, otherwise: Errno) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// What a call returns to C, as an `int` or an `ssize_t`.
#[inline(always)]
pub fn code<T: From<i16>>(outcome: Outcome) -> T {
    T::from(-outcome.err().unwrap_or(0) as i16)
}

/// A table in which every entry returns `-FI_ENOSYS`.
///
/// # Safety
/// `Table` must be its own size followed by pointers to functions. Those that return no integer must be replaced.
pub const unsafe fn refusing<Table>() -> Table {
    extern "C" fn unsupported() -> isize {
        -FI_ENOSYS as isize
    }
    #[repr(C)]
    struct Longest(usize, [extern "C" fn() -> isize; 15]);
    assert!(size_of::<Table>() <= size_of::<Longest>());
    let longest = Longest(size_of::<Table>(), [unsupported; 15]);
    // SAFETY: the caller's promise. In C's calling conventions a function may ignore its arguments.
    unsafe { (&raw const longest).cast::<Table>().read() }
}
