//! What the coll component needs of the running Open MPI beyond what the MTL does.

use crate::base::error::Result;
use crate::ompi::layout::coll::{COLL_CLASS_SIZES, CollModule, Op};
use crate::ompi::layout::mtl::{MpiStatus, POINT_TO_POINT_OFFSETS, PointToPoint, Request};
use crate::ompi::layout::{Convertor, Datatype, FIRST_WAIT_OFFSET};
use crate::ompi::mtl;
use crate::ompi::symbols::Symbols;
use once_cell::sync::OnceCell;
use std::ffi::c_int;

type Prepare = unsafe extern "C" fn(*mut Convertor, *const Datatype, usize, *const u8) -> i32;
type Wait = unsafe extern "C" fn(*mut *mut Request, *mut MpiStatus) -> c_int;

pub struct Library {
    pub base: mtl::Library,
    pub reduce: unsafe extern "C" fn(*const u8, *mut u8, c_int, *const Datatype, *const Op, *mut CollModule) -> c_int,
    pub create_convertor: unsafe extern "C" fn(u32, i32) -> *mut Convertor,
    pub architecture: *const u32,
    pub prepare_for_send: Prepare,
    pub prepare_for_receive: Prepare,
    /// These two point into Open MPI's tables, whose entries ferrule and others may replace.
    pub point_to_point: *const PointToPoint,
    pub wait: *const Wait,
    pub fault_tolerance: Option<*const bool>,
}

// SAFETY: the pointers are to Open MPI's functions and globals, which any thread may use.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceCell<Result<Library>> = OnceCell::new();
        LIBRARY.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        let (base, symbols) = (mtl::Library::find()?, Symbols::open());
        symbols.check_sizes(base.host.series, &COLL_CLASS_SIZES)?;
        // SAFETY: each type is that of its symbol in both series, and the tables have those entries there.
        unsafe {
            Ok(Self {
                reduce: symbols.find(c"mca_coll_base_reduce_local")?,
                create_convertor: symbols.find(c"opal_convertor_create")?,
                architecture: symbols.find(c"opal_local_arch")?,
                prepare_for_send: symbols.find(c"opal_convertor_prepare_for_send")?,
                prepare_for_receive: symbols.find(c"opal_convertor_prepare_for_recv")?,
                point_to_point: base.pml.add(POINT_TO_POINT_OFFSETS[base.host.series as usize]).cast(),
                wait: symbols.find::<*const u8>(c"ompi_request_functions")?.add(FIRST_WAIT_OFFSET).cast(),
                fault_tolerance: symbols.find(c"ompi_ftmpi_enabled").ok(),
                base,
            })
        }
    }
}
