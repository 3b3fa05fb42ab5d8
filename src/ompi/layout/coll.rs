//! The layouts behind the coll component. `coll::library` checks them against the running host.

use super::mtl::{Communicator, Object};
use super::{Class, Entry};
use std::ffi::{CStr, c_int, c_void};

/// In each series, the framework's version. Open MPI drops a component of any other without a word.
pub const COLL_VERSIONS: [[c_int; 3]; 2] = [[2, 0, 0], [2, 4, 0]];
/// As `CLASS_SIZES`. 5.0's module grew within the series, and depends on fault tolerance.
pub const COLL_CLASS_SIZES: [(&CStr, [&[usize]; 2]); 1] =
    [(c"mca_coll_base_module_t_class", [&[584], &[576, 584, 592, 600]])];
/// In each series, how far a communicator's pointer to its table of `Installed` lies after that to its remote group.
pub const COLL_TABLE_OFFSETS: [usize; 2] = [80, 72];
/// The longest module has this many words after `enable`.
pub const MODULE_WORDS: usize = 72;
pub const COMMUNICATOR_INTER: u32 = 0x1;
pub const IN_PLACE: usize = 1;
/// The tag of Open MPI's own allreduce, which it never receives from any source.
pub const COLL_TAG: c_int = -12;
pub const MODE_STANDARD: c_int = 4;
pub const MPI_ERR_INTERN: c_int = 17;
pub const OP_COMMUTES: u32 = 0x40;

/// The places of the entries that ferrule provides, in a module and in a communicator's table.
#[derive(Clone, Copy)]
pub enum Collective {
    Allgather = 0,
    Allreduce = 2,
    Alltoall = 3,
    Barrier = 6,
    Bcast = 7,
    Reduce = 11,
}

#[repr(C)]
pub struct CollCalls {
    pub init_query: extern "C" fn(bool, bool) -> c_int,
    pub comm_query: unsafe extern "C" fn(*mut Communicator, *mut c_int) -> *mut CollModule,
}

#[repr(C)]
pub struct CollModule {
    pub object: Object,
    pub enable: unsafe extern "C" fn(*mut CollModule, *mut Communicator) -> c_int,
    /// A null entry leaves that of the module below. The fields after the entries must be null too.
    pub entries: [Entry; MODULE_WORDS],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Installed {
    pub function: Entry,
    pub module: *mut CollModule,
}

#[repr(C)]
pub struct Op {
    _before: [u32; 21],
    pub flags: u32,
}

impl Class {
    /// A class of ferrule's own, whose objects Open MPI only destroys.
    pub const fn private(destructors: &'static [Option<unsafe extern "C" fn(*mut c_void)>], size: usize) -> Self {
        Self { _before: [0; 6], destructors: destructors.as_ptr(), instance_size: size }
    }
}
