//! The command's entry from C, and the few things about its own process that need `unsafe`.
#![allow(unsafe_code)]

use super::failure;
use crate::base::error::Result;
use crate::base::storage::Storage;
use crate::link::Direction;
use crate::link::shm::single_copy;
use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

/// Only for bin/ferrule.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrule_command_main(count: c_int, words: *const *const c_char) -> c_int {
    // SAFETY: these are the arguments of `main`.
    let word = |at: usize| OsStr::from_bytes(unsafe { CStr::from_ptr(*words.add(at)) }.to_bytes()).into();
    super::main((0..count as usize).map(word).collect())
}

/// The plugins that belong to this very library.
pub fn plugin_folder() -> Result<PathBuf> {
    library_folder("ferrule/openmpi", "mca_btl_ferrule.so")
}

/// A folder beside this very library, which must have that file.
pub fn library_folder(name: &str, file: &str) -> Result<PathBuf> {
    // SAFETY: dladdr fills in what it is given, and a loaded library's name stays.
    let library = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(plugin_folder as *const _, &mut found) != 0;
        is_found.then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes())))
    };
    let library = library.and_then(|path| path.canonicalize().ok()).ok_or_else(|| failure("cannot find libferrule"))?;
    let folder = library.with_file_name(name);
    if !folder.join(file).exists() {
        return Err(failure(format!("{} has no {file}; install ferrule again", folder.display())));
    } else if folder.as_os_str().as_bytes().contains(&b':') {
        return Err(failure(format!("MPI cannot load from {}, as it has a colon; move it", folder.display())));
    }
    Ok(folder)
}

/// From now on a request to end goes to the child, whose end we then report.
pub fn pass_signals_to(child: u32) {
    static CHILD: AtomicI32 = AtomicI32::new(0);
    extern "C" fn pass(signal: c_int, origin: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel gives the origin, and kill is safe in a handler.
        unsafe {
            // A terminal signals the child too, and mpirun skips its clean-up at a second interrupt.
            if (*origin).si_code != libc::SI_KERNEL {
                libc::kill(CHILD.load(Relaxed), signal);
            }
        }
    }
    CHILD.store(child as i32, Relaxed);
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: a zeroed action is valid, and the handler has the signature that the flags say.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (pass as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

/// Whether a process may read one that is not its child, as ranks must.
pub fn single_copy_works() -> bool {
    let memory = Storage::zeroed(8);
    let (word, parent, mut status) = (memory.span(), std::process::id() as i32, 1);
    // SAFETY: the child makes only system calls.
    unsafe {
        match libc::fork() {
            0 => {
                libc::_exit(single_copy::copy(parent, Direction::Get, word, word.start().addr() as u64).is_err().into())
            }
            child => child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0,
        }
    }
}

/// By name or by number.
pub fn group_named(name: &str) -> Option<u32> {
    let text = CString::new(name).ok()?;
    // SAFETY: no other thread is running, and the entry is read at once.
    unsafe { libc::getgrnam(text.as_ptr()).as_ref().map(|group| group.gr_gid) }.or(name.parse().ok())
}

/// From now on a request to end removes the file, and is a success.
pub fn remove_at_the_end(file: &Path) {
    static FILE: OnceLock<CString> = OnceLock::new();
    extern "C" fn end(_: c_int) {
        // SAFETY: both calls are safe in a handler.
        unsafe {
            FILE.get().into_iter().for_each(|file| _ = libc::unlink(file.as_ptr()));
            libc::_exit(0);
        }
    }
    FILE.get_or_init(|| CString::new(file.as_os_str().as_bytes()).unwrap_or_default());
    // SAFETY: the handler has the right signature. A log that has gone must not end the daemon.
    unsafe {
        [libc::SIGINT, libc::SIGTERM]
            .into_iter()
            .for_each(|signal| _ = libc::signal(signal, end as *const () as usize));
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
    }
}
