//! The layouts behind the MTL and its direct entry points. `mtl::library` checks them against the running host.

use super::{Class, Convertor, Datatype, Entry};
use std::ffi::{CStr, c_int, c_void};

pub const MODE_SYNCHRONOUS: c_int = 0;
pub const MODE_BUFFERED: c_int = 2;
/// This and the standard mode above it need no word from the receiver.
pub const MODE_READY: c_int = 3;
/// As a source and as a tag.
pub const ANY: c_int = -1;
pub const MPI_ERR_TRUNCATE: c_int = 15;
pub const MPI_ERR_OTHER: c_int = 16;
pub const NO_FORTRAN_INDEX: c_int = -32766;
pub const REQUEST_INACTIVE: c_int = 1;
pub const REQUEST_ACTIVE: c_int = 2;
pub const REQUEST_COMPLETED: usize = 1;
pub const GROUP_DENSE: u32 = 4;
/// Open MPI counts no references to such a type. OPAL's flag of this name leaves out pairs such as MPI_DOUBLE_INT.
pub const DATATYPE_PREDEFINED: u16 = 0x200;
pub const DATATYPE_CONTIGUOUS: u16 = 0x10;
pub const DATATYPE_NO_GAPS: u16 = 0x20;
pub const CONVERTOR_SEND: u32 = 0x4_0000;
/// 5.0 only. Without it, Open MPI refuses to make a communicator from a group.
pub const MTL_FLAG_EXTENDED_CONTEXTS: u32 = 0x4;
/// 5.0 only: the communicator has the same index in all of its processes.
pub const COMMUNICATOR_GLOBAL_INDEX: u32 = 0x1_0000;
/// Where 5.0's communicator has the two words that name it in all of its processes.
pub const EXTENDED_CONTEXT_OFFSET: usize = 168;

/// As `CLASS_SIZES`. 5.0's communicator changed within the series, and depends on fault tolerance.
pub const MTL_CLASS_SIZES: [(&CStr, [&[usize]; 2]); 5] = [
    (c"ompi_request_t_class", [&[size_of::<Request>()], &[size_of::<Request>()]]),
    (c"ompi_message_t_class", [&[size_of::<MessageHandle>()], &[size_of::<MessageHandle>()]]),
    (c"ompi_group_t_class", [&[72], &[80]]),
    (c"opal_datatype_t_class", [&[200], &[200]]),
    (c"ompi_communicator_t_class", [&[352], &[336, 352, 368, 384]]),
];
/// In each series, where a communicator has its `Identity`.
pub const IDENTITY_OFFSETS: [usize; 2] = [224, 216];
/// In each series, where `mca_pml` has its `PointToPoint`.
pub const POINT_TO_POINT_OFFSETS: [usize; 2] = [56, 64];
/// Where it has its largest context id and tag.
pub const PML_LIMITS_OFFSET: usize = 168;

#[repr(C)]
pub struct Object {
    pub class: *const Class,
    pub references: i32,
}

/// Apart from its object, it is read at offsets that depend on the series.
pub type Communicator = Object;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Identity {
    /// Its place in this process's table of communicators.
    pub index: u32,
    pub rank: c_int,
    pub flags: u32,
}

#[repr(C)]
pub struct Group {
    pub object: Object,
    pub size: c_int,
    pub own_rank: c_int,
    _fortran_index: c_int,
    /// Each is a process, or with its lowest bit set, a process's name.
    pub procs: *const usize,
    pub flags: u32,
}

#[repr(C)]
pub struct PointerArray {
    _before: [usize; 14],
    pub items: *const *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MpiStatus {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub cancelled: c_int,
    pub bytes: usize,
}

#[repr(C)]
pub struct Request {
    pub object: Object,
    pub free_list_item: [usize; 5],
    pub kind: c_int,
    pub status: MpiStatus,
    /// 0, `REQUEST_COMPLETED`, or its `Waiter`.
    pub complete: usize,
    pub state: c_int,
    pub is_persistent: bool,
    pub fortran_index: c_int,
    pub start: Option<unsafe extern "C" fn(usize, *mut *mut Request) -> c_int>,
    pub free: unsafe extern "C" fn(*mut *mut Request) -> c_int,
    pub cancel: Option<unsafe extern "C" fn(*mut Request, c_int) -> c_int>,
    pub on_completion: Entry,
    pub completion_data: *mut c_void,
    pub communicator: *mut Communicator,
}

/// The front of `ompi_wait_sync_t`.
#[repr(C)]
pub struct Waiter {
    pub outstanding: i32,
}

/// The MTL's own bytes follow it.
#[repr(C)]
pub struct MtlRequest {
    pub request: *mut Request,
    pub complete: unsafe extern "C" fn(*mut MtlRequest),
}

#[repr(C)]
pub struct MessageHandle {
    pub object: Object,
    pub free_list_item: [usize; 5],
    pub fortran_index: c_int,
    pub communicator: *mut Communicator,
    pub ours: u64,
    pub peer: c_int,
    pub bytes: usize,
}

#[repr(C)]
pub struct MtlCalls {
    pub init: unsafe extern "C" fn(bool, bool) -> *mut MtlModule,
    /// Only 5.0 has it.
    pub handles_device_memory: bool,
}

#[repr(C)]
pub struct MtlModule {
    pub largest_context: c_int,
    pub largest_tag: c_int,
    pub request_size: usize,
    pub flags: u32,
    pub add_procs: Entry,
    pub del_procs: Entry,
    pub finalize: Entry,
    pub send: Entry,
    pub isend: Entry,
    pub irecv: Entry,
    pub iprobe: Entry,
    pub imrecv: Entry,
    pub improbe: Entry,
    pub cancel: Entry,
    pub add_comm: Entry,
    pub del_comm: Entry,
}

/// Each takes the buffer, the count, the datatype, the peer and the tag first.
type Receive<Last> =
    unsafe extern "C" fn(*mut u8, usize, *const Datatype, c_int, c_int, *mut Communicator, Last) -> c_int;
type Isend = unsafe extern "C" fn(
    *mut u8,
    usize,
    *const Datatype,
    c_int,
    c_int,
    c_int,
    *mut Communicator,
    *mut *mut Request,
) -> c_int;

/// A run of entries in `mca_pml`, through which the MPI calls reach the PML.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PointToPoint {
    pub irecv: Receive<*mut *mut Request>,
    pub recv: Receive<*mut MpiStatus>,
    pub isend_init: Isend,
    pub isend: Isend,
    pub send: unsafe extern "C" fn(*mut u8, usize, *const Datatype, c_int, c_int, c_int, *mut Communicator) -> c_int,
}

pub type Convert = unsafe extern "C" fn(*mut Convertor, *mut libc::iovec, *mut u32, *mut usize) -> i32;
