//! The functions of Open MPI's that only windows need.

use crate::base::error::Result;
use crate::ompi::Series;
use crate::ompi::layout::Datatype;
use crate::ompi::layout::mtl::{Communicator, Group, Request};
use crate::ompi::layout::osc::{OSC_CLASS_SIZES, Subscriber, Win};
use crate::ompi::symbols::Symbols;
use once_cell::sync::OnceCell;
use std::ffi::{c_char, c_int, c_void};

type Allgather = unsafe extern "C" fn(
    *const u8,
    c_int,
    *const Datatype,
    *mut u8,
    c_int,
    *const Datatype,
    *mut Communicator,
) -> c_int;

pub struct HostCalls {
    pub allgather: Allgather,
    pub translate_ranks: unsafe extern "C" fn(*mut Group, c_int, *const c_int, *mut Group, *mut c_int) -> c_int,
    pub start_request: unsafe extern "C" fn(usize, usize, usize, usize, *mut *mut Request) -> c_int,
    pub subscribe: unsafe extern "C" fn(*mut Win, *const c_char, *const c_char, Subscriber) -> c_int,
    pub read_switch: unsafe extern "C" fn(*const c_char) -> bool,
    /// It reads the hint `mpi_minimum_memory_alignment`, which 4.1 does not have.
    pub read_alignment: Option<unsafe extern "C" fn(*mut c_void, *mut usize)>,
}

static CALLS: OnceCell<Result<HostCalls>> = OnceCell::new();

impl HostCalls {
    pub fn get(series: Series) -> Result<&'static Self> {
        CALLS.get_or_init(|| Self::find(series)).as_ref().map_err(Clone::clone)
    }

    /// For code that runs only once there is a window.
    pub fn known() -> &'static Self {
        CALLS.get().and_then(|calls| calls.as_ref().ok()).expect("they have been found")
    }

    fn find(series: Series) -> Result<Self> {
        let symbols = Symbols::open();
        symbols.check_sizes(series, &OSC_CLASS_SIZES)?;
        // SAFETY: each type is that of its symbol in both series.
        unsafe {
            Ok(Self {
                allgather: symbols.find(c"PMPI_Allgather")?,
                translate_ranks: symbols.find(c"ompi_group_translate_ranks")?,
                start_request: symbols.find(c"ompi_grequest_start")?,
                subscribe: symbols.find(c"opal_infosubscribe_subscribe")?,
                read_switch: symbols.find(c"opal_str_to_bool")?,
                read_alignment: symbols.find(c"ompi_osc_base_set_memory_alignment").ok(),
            })
        }
    }
}
