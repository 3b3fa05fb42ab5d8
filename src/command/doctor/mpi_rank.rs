//! `ferrule mpi-rank`: a small MPI program, which doctor runs as a user's job. It loads libmpi, so it needs no compiler.
#![allow(unsafe_code)]

use crate::base::error::Result;
use crate::command::output::print;
use crate::command::{Exit, failure};
use crate::ffi::shared::open_engine;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

/// What rank 0's line begins with.
pub const MARK: &str = "carried by ferrule: ";
const LIBRARY: &str = "libmpi.so.40";

/// What went through ferrule, by its counters.
#[derive(Serialize, Deserialize)]
pub struct Carried {
    pub messages: bool,
    pub window: bool,
}

type Pointer = *mut c_void;

fn count(names: &[&CStr]) -> u64 {
    open_engine().map_or(0, |engine| names.iter().filter_map(|name| engine.counter(name)).sum())
}

/// Calls a function of MPI, with each argument's C type. An error ends the job inside the call.
macro_rules! call {
    ($mpi:ident.$name:ident($($argument:expr => $kind:ty),*)) => {
        $mpi.get::<unsafe extern "C" fn($($kind),*) -> c_int>(stringify!($name).as_bytes()).map_err(failure)?($($argument),*)
    };
}

/// Sends the other rank a message, and puts a word into its window.
///
/// # Safety
/// The library must be Open MPI's.
unsafe fn exchange(mpi: &Library) -> Result<(c_int, Carried)> {
    // SAFETY: the signatures are the MPI standard's, and Open MPI's handles are the addresses of these symbols.
    unsafe {
        let handle = |name: &str| mpi.get::<Pointer>(name.as_bytes()).map(|symbol| *symbol).map_err(failure);
        let (world, int, no_info) =
            (handle("ompi_mpi_comm_world")?, handle("ompi_mpi_int")?, handle("ompi_mpi_info_null")?);
        let (mut rank, mut received, mut exposed, mut window): (c_int, c_int, c_int, Pointer) = (0, -1, -1, null_mut());
        call!(mpi.MPI_Init(null_mut() => Pointer, null_mut() => Pointer));
        call!(mpi.MPI_Comm_rank(world => Pointer, &raw mut rank => *mut c_int));
        let (other, sent, memory) = (1 - rank, &raw const rank, &raw mut exposed);
        call!(mpi.MPI_Sendrecv(
            sent => *const c_int, 1 => c_int, int => Pointer, other => c_int, 0 => c_int,
            &raw mut received => *mut c_int, 1 => c_int, int => Pointer, other => c_int, 0 => c_int,
            world => Pointer, null_mut() => Pointer
        ));
        let messages = count(&[c"fragments_sent", c"tiny_messages", c"short_messages"]) > 0;
        call!(mpi.MPI_Win_create(
            memory => *mut c_int, size_of::<c_int>() as isize => isize, 1 => c_int, no_info => Pointer, world => Pointer,
            &raw mut window => *mut Pointer
        ));
        call!(mpi.MPI_Win_fence(0 => c_int, window => Pointer));
        call!(mpi.MPI_Put(
            sent => *const c_int, 1 => c_int, int => Pointer, other => c_int, 0 => isize, 1 => c_int, int => Pointer,
            window => Pointer
        ));
        call!(mpi.MPI_Win_fence(0 => c_int, window => Pointer));
        let carried = Carried { messages, window: count(&[c"puts"]) > 0 };
        call!(mpi.MPI_Win_free(&raw mut window => *mut Pointer));
        call!(mpi.MPI_Finalize());
        match (received, memory.read()) == (other, other) {
            true => Ok((rank, carried)),
            false => Err(failure("a message or a put brought wrong data")),
        }
    }
}

/// `folder` is the one in which Open MPI says that its libraries are.
pub fn serve(folder: Option<PathBuf>) -> Result<Exit> {
    // Debian keeps the library on the loader's path, and at most a link in that folder.
    let mut files = folder.iter().flat_map(|folder| [LIBRARY, "libmpi.so"].map(|name| folder.join(name)));
    let file = files.find(|file| file.exists()).unwrap_or(LIBRARY.into());
    // SAFETY: it is Open MPI's library, and it is never unloaded.
    let (rank, carried) =
        unsafe { exchange(Box::leak(Box::new(Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL).map_err(failure)?)))? };
    if rank == 0 {
        print(format!("{MARK}{}\n", serde_json::to_string(&carried).map_err(failure)?))?;
    }
    Ok(0)
}
