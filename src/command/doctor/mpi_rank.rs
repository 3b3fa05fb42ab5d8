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
/// MPI_COMM_WORLD, MPI_INT and MPI_INFO_NULL, as the ABI of MPICH and Intel MPI fixes them.
const MPICH_HANDLES: [c_int; 3] = [0x4400_0000, 0x4c00_0405, 0x1c00_0000];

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
/// The handles must be the library's own MPI_COMM_WORLD, MPI_INT and MPI_INFO_NULL.
unsafe fn exchange<Handle: Copy>(mpi: &Library, [world, int, no_info]: [Handle; 3]) -> Result<(c_int, Carried)> {
    // SAFETY: the signatures are the MPI standard's, and no library's status is longer than this one.
    unsafe {
        let (mut rank, mut received, mut exposed): (c_int, c_int, c_int) = (0, -1, -1);
        let (mut window, mut status) = (no_info, [0u64; 8]);
        call!(mpi.MPI_Init(null_mut() => Pointer, null_mut() => Pointer));
        call!(mpi.MPI_Comm_rank(world => Handle, &raw mut rank => *mut c_int));
        let (other, sent, memory) = (1 - rank, &raw const rank, &raw mut exposed);
        call!(mpi.MPI_Sendrecv(
            sent => *const c_int, 1 => c_int, int => Handle, other => c_int, 0 => c_int,
            &raw mut received => *mut c_int, 1 => c_int, int => Handle, other => c_int, 0 => c_int,
            world => Handle, &raw mut status => *mut [u64; 8]
        ));
        let messages = count(&[c"fragments_sent", c"tiny_messages", c"short_messages"]) > 0;
        call!(mpi.MPI_Win_create(
            memory => *mut c_int, size_of::<c_int>() as isize => isize, 1 => c_int, no_info => Handle, world => Handle,
            &raw mut window => *mut Handle
        ));
        call!(mpi.MPI_Win_fence(0 => c_int, window => Handle));
        call!(mpi.MPI_Put(
            sent => *const c_int, 1 => c_int, int => Handle, other => c_int, 0 => isize, 1 => c_int, int => Handle,
            window => Handle
        ));
        call!(mpi.MPI_Win_fence(0 => c_int, window => Handle));
        let carried = Carried { messages, window: count(&[c"puts"]) > 0 };
        call!(mpi.MPI_Win_free(&raw mut window => *mut Handle));
        call!(mpi.MPI_Finalize());
        match (received, memory.read()) == (other, other) {
            true => Ok((rank, carried)),
            false => Err(failure("a message or a put brought wrong data")),
        }
    }
}

/// `folder` is the one in which the MPI has its libraries.
pub fn serve(folder: Option<PathBuf>, is_mpich: bool) -> Result<Exit> {
    // Debian keeps the library on the loader's path, and at most a link in that folder.
    let names = if is_mpich { ["libmpi.so.12", "release/libmpi.so.12"] } else { ["libmpi.so.40", "libmpi.so"] };
    let mut files = folder.iter().flat_map(|folder| names.map(|name| folder.join(name)));
    let file = files.find(|file| file.exists()).unwrap_or(names[0].into());
    // SAFETY: it is that MPI's library, and it is never unloaded. Open MPI's handles are the addresses of these symbols.
    let (rank, carried) = unsafe {
        let mpi = &*Box::leak(Box::new(Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL).map_err(failure)?));
        let handle = |name: &str| mpi.get::<Pointer>(name.as_bytes()).map(|symbol| *symbol).map_err(failure);
        match is_mpich {
            true => exchange(mpi, MPICH_HANDLES)?,
            false => {
                exchange(mpi, [handle("ompi_mpi_comm_world")?, handle("ompi_mpi_int")?, handle("ompi_mpi_info_null")?])?
            }
        }
    };
    if rank == 0 {
        print(format!("{MARK}{}\n", serde_json::to_string(&carried).map_err(failure)?))?;
    }
    Ok(0)
}
