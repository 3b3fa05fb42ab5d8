//! Finding the running Open MPI, and declining one whose layouts are not known.

use super::Series;
use super::layout::mtl::Convert;
use super::layout::{CLASS_SIZES, Component, Proc, ProcName};
use super::modex::Modex;
use super::symbols::{Symbols, unsupported};
use crate::base::error::{Error, Result};
use once_cell::sync::OnceCell;
use std::ffi::{c_char, c_int, c_void};

type RegisterVariable = unsafe extern "C" fn(
    *const c_char,
    *const c_char,
    *const c_char,
    *const c_char,
    *const c_char,
    c_int,
    *const c_void,
    c_int,
    c_int,
    c_int,
    c_int,
    *mut *mut c_char,
) -> c_int;

pub struct Host {
    pub series: Series,
    pub triggers: *const c_void,
    pub pack: Convert,
    pub set_bit: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
    own_proc: unsafe extern "C" fn() -> *const Proc,
    pub register_variable: RegisterVariable,
    pub variable_source: unsafe extern "C" fn(c_int, *mut c_void, *mut c_int, *mut c_void) -> c_int,
    pub find_variable: unsafe extern "C" fn(*const c_char, *mut c_int) -> c_int,
    pub modex: Modex,
}

// SAFETY: the pointers are to Open MPI's functions and globals, which any thread may use.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl Host {
    pub fn get() -> Result<&'static Self> {
        static HOST: OnceCell<Result<Host>> = OnceCell::new();
        HOST.get_or_init(Self::find).as_ref().map_err(Clone::clone)
    }

    pub fn own_name(&self) -> ProcName {
        // SAFETY: Open MPI always has a local process.
        unsafe { (*(self.own_proc)()).name }
    }

    /// Whether MPI is being started by a session. It then says nothing of threads, and a later start may ask for them.
    pub fn is_started_by_a_session(&self) -> bool {
        const INIT_STARTED: i32 = 1;
        // SAFETY: the symbol is a 32-bit integer.
        let state = || unsafe { Symbols::open().find::<*const i32>(c"ompi_mpi_state").map(|state| *state) };
        self.series == Series::V5 && state().is_ok_and(|state| state != INIT_STARTED)
    }

    /// How many threads Open MPI runs in a rank: PMIx's, and in 4.1 also OPAL's. It gives 0 unless the application has
    /// promised to have a single thread, so that no thread of the application's is ever taken for one of these.
    pub fn runtime_threads(&self) -> usize {
        const THREAD_SINGLE: i32 = 0;
        // SAFETY: the symbol is an int.
        let level = unsafe { Symbols::open().find::<*const i32>(c"ompi_mpi_thread_requested").map(|level| *level) };
        let is_single = level.is_ok_and(|level| level == THREAD_SINGLE) && !self.is_started_by_a_session();
        if is_single { [2, 1][self.series as usize] } else { 0 }
    }

    pub fn has_selected_ob1(&self) -> bool {
        self.selected_pml().is_some_and(|name| name == "ob1")
    }

    /// It is `None` until Open MPI has chosen.
    pub fn selected_pml(&self) -> Option<String> {
        // SAFETY: the symbol is a component.
        let name =
            unsafe { (*Symbols::open().find::<*const Component<()>>(c"mca_pml_base_selected_component").ok()?).name };
        let name = name.split(|&byte| byte == 0).next().filter(|name| !name.is_empty())?;
        Some(String::from_utf8_lossy(name).into())
    }

    /// Such as "rank 0 to rank 1".
    pub fn name_pair(&self, peer: ProcName) -> String {
        format!("rank {} to {}", self.own_name().rank, self.name_rank(peer))
    }

    fn name_rank(&self, peer: ProcName) -> String {
        let job = if peer.job == self.own_name().job { String::new() } else { format!(" of job {:#x}", peer.job) };
        format!("rank {}{job}", peer.rank)
    }

    /// The engine knows a peer only as a process on a host, so this adds its rank to an error about it.
    pub fn blame(&self, peer: Option<ProcName>, error: &Error) -> Error {
        let named = |peer| error.status().because(format!("{error} (it is {})", self.name_rank(peer)));
        peer.map_or_else(|| error.clone(), named)
    }

    fn find() -> Result<Self> {
        let symbols = Symbols::open();
        let version = symbols.version()?;
        let series = series_of(&version).ok_or_else(|| unsupported(format!("this is {version}")))?;
        symbols.check_sizes(series, &CLASS_SIZES)?;
        // SAFETY: each field's type is that of its symbol in both series.
        unsafe {
            Ok(Self {
                series,
                triggers: symbols.find(c"mca_btl_base_active_message_trigger")?,
                pack: symbols.find(c"opal_convertor_pack")?,
                set_bit: symbols.find(c"opal_bitmap_set_bit")?,
                own_proc: symbols.find(c"opal_proc_local_get")?,
                register_variable: symbols.find(c"mca_base_var_register")?,
                variable_source: symbols.find(c"mca_base_var_get_value")?,
                find_variable: symbols.find(c"mca_base_var_find_by_name")?,
                modex: Modex::find(series, &symbols)?,
            })
        }
    }
}

fn series_of(version: &str) -> Option<Series> {
    match version.strip_prefix("Open MPI v")?.get(..4)? {
        "4.1." => Some(Series::V4),
        "5.0." => Some(Series::V5),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_series_are_accepted() {
        assert_eq!(series_of("Open MPI v4.1.7rc1"), Some(Series::V4));
        assert_eq!(series_of("Open MPI v5.0.11"), Some(Series::V5));
        for other in
            ["Open MPI v4.10.1", "Open MPI v4.0.7", "Open MPI v6.0.0", "Open MPI v5.1.0", "MPICH", "Open MPI v4é"]
        {
            assert_eq!(series_of(other), None, "{other}");
        }
    }
}
