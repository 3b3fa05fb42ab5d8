//! The layouts behind the osc component, which are the same in both series.

use super::Entry;
use super::mtl::{Communicator, Group};
use std::ffi::{CStr, c_char, c_int, c_void};

pub const FLAVOR_CREATE: c_int = 1;
pub const FLAVOR_ALLOCATE: c_int = 2;
pub const FLAVOR_DYNAMIC: c_int = 3;
pub const MODEL_UNIFIED: c_int = 0;
pub const LOCK_EXCLUSIVE: c_int = 1;
pub const MODE_NO_CHECK: c_int = 1;
pub const MODE_NO_PRECEDE: c_int = 2;
pub const MODE_NO_SUCCEED: c_int = 16;
pub const PROC_NULL: c_int = -2;

pub const MPI_ERR_BUFFER: c_int = 1;
pub const MPI_ERR_TYPE: c_int = 3;
pub const MPI_ERR_RANK: c_int = 6;
pub const MPI_ERR_GROUP: c_int = 9;
pub const MPI_ERR_OP: c_int = 10;
pub const MPI_ERR_BASE: c_int = 24;
pub const MPI_ERR_NO_MEM: c_int = 39;
pub const MPI_ERR_RMA_SYNC: c_int = 47;
pub const MPI_ERR_RMA_RANGE: c_int = 68;
pub const MPI_ERR_RMA_ATTACH: c_int = 69;
pub const MPI_ERR_RMA_FLAVOR: c_int = 70;

/// Where a predefined datatype has its number, which synonyms share.
pub const DATATYPE_NUMBER_OFFSET: usize = 200;

/// Where a built-in operation has its function for each entry of `ompi_op_ddt_map`, which is NULL if it has none.
pub const OP_FUNCTIONS_OFFSET: usize = 96;

/// As `CLASS_SIZES`.
pub const OSC_CLASS_SIZES: [(&CStr, [&[usize]; 2]); 1] =
    [(c"ompi_win_t_class", [&[size_of::<Win>()], &[size_of::<Win>()]])];

#[repr(C)]
pub struct Win {
    _object_lock_and_name: [usize; 28],
    pub group: *mut Group,
    _flags_and_handlers: [usize; 5],
    pub module: *mut OscModule,
    _ordering: usize,
}

/// It gets the name of one of a window's hints and its new value, and gives the value that is to stand.
pub type Subscriber = unsafe extern "C" fn(*mut Win, *const c_char, *const c_char) -> *const c_char;

#[repr(C)]
pub struct OscCalls {
    pub init: extern "C" fn(bool, bool) -> c_int,
    pub query: extern "C" fn(*mut Win, *mut *mut u8, usize, c_int, *mut Communicator, *mut c_void, c_int) -> c_int,
    pub select: unsafe extern "C" fn(
        *mut Win,
        *mut *mut u8,
        usize,
        c_int,
        *mut Communicator,
        *mut c_void,
        c_int,
        *mut c_int,
    ) -> c_int,
    pub finalize: extern "C" fn() -> c_int,
}

#[repr(C)]
pub struct OscModule {
    pub shared_query: Entry,
    pub attach: Entry,
    pub detach: Entry,
    pub free: Entry,
    pub put: Entry,
    pub get: Entry,
    pub accumulate: Entry,
    pub compare_and_swap: Entry,
    pub fetch_and_op: Entry,
    pub get_accumulate: Entry,
    pub rput: Entry,
    pub rget: Entry,
    pub raccumulate: Entry,
    pub rget_accumulate: Entry,
    pub fence: Entry,
    pub start: Entry,
    pub complete: Entry,
    pub post: Entry,
    pub wait: Entry,
    pub test: Entry,
    pub lock: Entry,
    pub unlock: Entry,
    pub lock_all: Entry,
    pub unlock_all: Entry,
    pub sync: Entry,
    pub flush: Entry,
    pub flush_all: Entry,
    pub flush_local: Entry,
    pub flush_local_all: Entry,
}
