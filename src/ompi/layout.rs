//! Every layout and constant of Open MPI's that ferrule relies on, for 4.1 and 5.0 builds without debugging.
//!
//! `host` checks the sizes against the running library, and the tests below check the fields against real headers.
//! Fields that ferrule does not use are padding.

pub mod coll;
pub mod mtl;
pub mod osc;

use std::ffi::{c_char, c_int, c_void};

pub const SUCCESS: c_int = 0;
pub const ERROR: c_int = -1;
pub const ERR_OUT_OF_RESOURCE: c_int = -2;
pub const ERR_BAD_PARAM: c_int = -5;
pub const ERR_NOT_SUPPORTED: c_int = -8;
pub const ERR_UNREACH: c_int = -12;
pub const ERR_NOT_AVAILABLE: c_int = -16;

pub const FLAG_SEND: u32 = 0x1;
pub const FLAG_PUT: u32 = 0x2;
pub const FLAG_GET: u32 = 0x4;
/// ob1 then describes an eager message with `prepare_src`, instead of copying it to a descriptor.
pub const FLAG_SEND_IN_PLACE: u32 = 0x8;
pub const FLAG_ATOMIC_OPS: u32 = 0x8000;
pub const FLAG_ATOMIC_FOPS: u32 = 0x1_0000;
/// 5.0 only. Without it, osc/rdma silently emulates one-sided calls with sends.
pub const FLAG_REMOTE_COMPLETION: u32 = 0x80_0000;

/// Add, and, or, xor, their logical forms, swap, 32 bits and compare-and-swap.
pub const ATOMICS_SUPPORTED: u32 = 0x1101_7e01;
pub const ATOMIC_32BIT: c_int = 1;
pub const ATOMIC_ADD: c_int = 0x01;
pub const ATOMIC_AND: c_int = 0x11;
pub const ATOMIC_OR: c_int = 0x12;
pub const ATOMIC_XOR: c_int = 0x14;
pub const ATOMIC_LAND: c_int = 0x15;
pub const ATOMIC_LOR: c_int = 0x16;
pub const ATOMIC_LXOR: c_int = 0x17;
pub const ATOMIC_SWAP: c_int = 0x1a;

pub const DESCRIPTOR_OWNERSHIP: u32 = 0x2;
pub const DESCRIPTOR_ALWAYS_CALLBACK: u32 = 0x4;
pub const NO_ORDER: u8 = 255;
pub const TAG_COUNT: u16 = 255;
pub const ERROR_FATAL: i32 = 1;
/// That of btl/self, vader and sm.
pub const EXCLUSIVITY_HIGH: u32 = 65536;
pub const PROC_ON_HOST: u16 = 0x4;

pub const OB1_EAGER_TAG: u8 = 0x41;
/// In each series, where ob1's `rdma_frag` has its `Ob1Transfer`.
pub const OB1_TRANSFER_OFFSETS: [usize; 2] = [128, 152];

/// In each series, where `mca_pml` has recv, send, probe, mprobe and mrecv.
pub const BLOCKING_PML_OFFSETS: [[usize; 5]; 2] = [[64, 88, 104, 128, 144], [72, 96, 112, 136, 152]];
/// Where `ompi_request_functions` has wait, which wait_any, wait_all and wait_some follow.
pub const FIRST_WAIT_OFFSET: usize = 32;
pub const TEST_OFFSET: usize = 0;

pub const DATATYPE_LOOP: u16 = 0;

pub const CONVERTOR_NO_OP: u32 = 0x10_0000;
pub const CONVERTOR_DEVICE: u32 = 0x40_0000;
pub const CONVERTOR_COMPLETED: u32 = 0x800_0000;
pub const CONVERTOR_UNIFIED: u32 = 0x1000_0000;

pub const VARIABLE_STRING: c_int = 5;
pub const VARIABLE_SCOPE_READONLY: c_int = 1;
pub const INFO_LEVEL_1: c_int = 0;

pub const SCOPE_GLOBAL: u8 = 3;
pub const OPAL_BYTE_OBJECT: u8 = 20;
pub const PMIX_BYTE_OBJECT: u16 = 27;

/// A class's name, and the instance sizes known for 4.1 and for 5.0. 4.1's convertor is longer with CUDA.
pub const CLASS_SIZES: [(&std::ffi::CStr, [&[usize]; 2]); 4] = [
    (c"opal_object_t_class", [&[16], &[16]]),
    (c"mca_btl_base_descriptor_t_class", [&[size_of::<Descriptor>()], &[size_of::<Descriptor>()]]),
    (c"opal_convertor_t_class", [&[264, 280], &[280]]),
    (c"opal_proc_t_class", [&[72], &[64]]),
];

#[repr(C)]
pub struct Class {
    _before: [usize; 6],
    /// Ends with NULL.
    pub destructors: *const Option<unsafe extern "C" fn(*mut c_void)>,
    pub instance_size: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcName {
    pub job: u32,
    pub rank: u32,
}

#[repr(C)]
pub struct Proc {
    _list_item: [usize; 5],
    pub name: ProcName,
    _architecture: u32,
    pub locality: u16,
}

#[repr(C)]
pub struct Datatype {
    _object: [usize; 2],
    pub flags: u16,
    pub size: usize,
    pub true_lower_bound: isize,
    pub true_upper_bound: isize,
    pub lower_bound: isize,
    pub upper_bound: isize,
    _names_and_plain_description: [usize; 14],
    /// The length of the optimized description, and its entries.
    pub entry_count: usize,
    pub entries: *const DatatypeEntry,
}

/// An entry of a datatype's description. The fields have these names for blocks, and other meanings for a loop.
#[repr(C)]
pub struct DatatypeEntry {
    _flags: u16,
    /// `DATATYPE_LOOP`, or an index into `opal_datatype_basicDatatypes`.
    pub kind: u16,
    /// For a loop, how far ahead its closing entry lies.
    pub count: u32,
    /// In elements. For a loop, the lower half is how often it repeats.
    pub block_len: usize,
    pub stride: isize,
    /// For a loop, its stride.
    pub offset: isize,
}

/// The front of the requests of pml/ob1 and pml/cm.
#[repr(C)]
pub struct PmlRequest {
    pub base: mtl::Request,
    _state_and_communicator: [usize; 3],
    pub datatype: *const Datatype,
    pub convertor: Convertor,
}

/// ob1's record of a get, from its field `rdma_length` on.
#[repr(C)]
pub struct Ob1Transfer {
    pub len: usize,
    _remaining: usize,
    pub request: *const PmlRequest,
    _retries_and_callback: [usize; 2],
    pub offset: usize,
    pub local: *mut u8,
    _local_handle: usize,
    pub remote: u64,
}

/// The BML's record of one module for one peer.
#[repr(C)]
pub struct BmlEntry {
    pub flags: u32,
    _weight: f32,
    pub module: *const Module,
    pub endpoint: HostEndpoint,
}

#[repr(C)]
pub struct Convertor {
    _before: [u32; 5],
    pub flags: u32,
    pub total: usize,
    _remote_total: usize,
    pub datatype: *const Datatype,
    _description: usize,
    pub count: usize,
    _stack_size: usize,
    pub base: *const u8,
    _stack: [usize; 5],
    pub converted: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Segment {
    pub address: *mut u8,
    pub len: usize,
}

/// Open MPI never looks inside an endpoint, so ferrule's are numbers.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HostEndpoint(pub u64);

#[repr(C)]
pub struct Descriptor {
    pub free_list_item: std::mem::MaybeUninit<[usize; 7]>,
    pub segments: *mut Segment,
    pub segment_count: usize,
    pub callback: Option<unsafe extern "C" fn(*mut Module, HostEndpoint, *mut Descriptor, c_int)>,
    pub data: *mut c_void,
    pub context: *mut c_void,
    pub flags: u32,
    pub order: u8,
}

/// What 5.0's receive callbacks get.
#[repr(C)]
pub struct ReceiveDescriptor {
    pub endpoint: HostEndpoint,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub tag: u8,
    pub data: *mut c_void,
}

pub type Receive4 = unsafe extern "C" fn(*mut Module, u8, *mut Descriptor, *mut c_void);
pub type Receive5 = unsafe extern "C" fn(*mut Module, *const ReceiveDescriptor);

/// An entry of the host's table of receive callbacks; `Function` depends on the series.
#[repr(C)]
pub struct Trigger<Function> {
    pub function: Option<Function>,
    pub data: *mut c_void,
}

pub type Handle = [u8; crate::link::region::HANDLE_BYTES];
pub type ErrorCallback = unsafe extern "C" fn(*mut Module, i32, *const Proc, *const c_char);
pub type Done =
    Option<unsafe extern "C" fn(*mut Module, HostEndpoint, *mut u8, *mut Handle, *mut c_void, *mut c_void, c_int)>;

pub type Query = unsafe extern "C" fn(*mut *mut c_void, *mut c_int) -> c_int;

#[repr(C)]
pub struct Component<Calls> {
    pub mca_version: [c_int; 3],
    pub project: [u8; 16],
    pub project_version: [c_int; 3],
    pub framework: [u8; 32],
    pub framework_version: [c_int; 3],
    pub name: [u8; 64],
    pub version: [c_int; 3],
    pub open_and_close: [usize; 2],
    pub query: Option<Query>,
    pub register: unsafe extern "C" fn() -> c_int,
    pub flags_and_metadata: [u32; 17],
    pub calls: Calls,
}

#[repr(C)]
pub struct BtlCalls {
    pub init: unsafe extern "C" fn(*mut c_int, bool, bool) -> *mut *mut Module,
    pub progress: unsafe extern "C" fn() -> c_int,
}

/// A function of the module. Each is defined with the signature that btl.h gives it.
pub type Entry = *const ();

#[repr(C)]
pub struct Module {
    pub component: *const Component<BtlCalls>,
    pub eager_limit: usize,
    pub rendezvous_eager_limit: usize,
    pub max_send_size: usize,
    pub pipeline_send_length: usize,
    pub pipeline_fragment_size: usize,
    pub min_pipeline_size: usize,
    pub exclusivity: u32,
    pub latency: u32,
    pub bandwidth: u32,
    pub flags: u32,
    pub atomic_flags: u32,
    pub handle_size: usize,
    pub get_limit: usize,
    pub get_alignment: usize,
    pub put_limit: usize,
    pub put_alignment: usize,
    pub get_registration_threshold: usize,
    pub put_registration_threshold: usize,
    pub add_procs: Entry,
    pub del_procs: Entry,
    pub register: Entry,
    pub finalize: Entry,
    pub alloc: Entry,
    pub free: Entry,
    pub prepare_src: Entry,
    pub send: Entry,
    pub sendi: Entry,
    pub put: Entry,
    pub get: Entry,
    pub dump: Entry,
    pub atomic_op: Entry,
    pub atomic_fop: Entry,
    pub atomic_cswap: Entry,
    pub register_mem: Entry,
    pub deregister_mem: Entry,
    pub memory_pool: Entry,
    pub register_error: Entry,
    /// The rest differs with the series and with GPU support, and ob1 writes to it. Zeros suit every variant. They
    /// mean no flush function, so osc/rdma counts completions.
    pub tail: [usize; 64],
}

/// 4.1's `opal_value_t`.
#[repr(C)]
pub struct OpalValue {
    pub class: *const Class,
    pub list_item: [usize; 4],
    pub key: *const c_char,
    pub kind: u8,
    pub size: Aligned<c_int>,
    pub bytes: *const u8,
    pub rest: [usize; 8],
}

#[repr(C, align(8))]
pub struct Aligned<T>(pub T);

/// 4.1's `opal_pmix`.
#[repr(C)]
pub struct OpalPmix {
    _before: [usize; 8],
    pub put: Option<unsafe extern "C" fn(c_int, *mut OpalValue) -> c_int>,
    pub get: Option<unsafe extern "C" fn(*const ProcName, *const c_char, *mut c_void, *mut *mut OpalValue) -> c_int>,
}

#[repr(C)]
pub struct PmixValue {
    pub kind: u16,
    pub bytes: *const u8,
    pub size: usize,
    pub rest: usize,
}

#[repr(C)]
pub struct PmixProc {
    pub namespace: [u8; 256],
    pub rank: u32,
}

#[cfg(test)]
mod tests;
