//! Whether the application has only one thread, found out with no system call.
#![allow(unsafe_code)]

use crate::base::thread;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

static RUNTIME_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Says how many of the process's threads belong to the host's runtime, and so never release an application's buffer.
pub fn set_runtime_threads(count: usize) {
    RUNTIME_THREADS.store(count, SeqCst);
}

/// The count of live threads that glibc keeps, and exports for debuggers from 2.34 on.
pub struct Threads(&'static AtomicU32);

impl Threads {
    /// Gives `None` without such a count, or if the kernel counts otherwise, as it does after a raw clone.
    pub fn find() -> Option<Self> {
        // SAFETY: the symbol is an unsigned int that glibc changes atomically, and glibc stays loaded.
        let count =
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr()).cast::<AtomicU32>().as_ref()? };
        (std::fs::read_dir("/proc/self/task").ok()?.count() == count.load(SeqCst) as usize).then_some(Self(count))
    }

    /// While one of ferrule's threads starts or ends, this may be `false` without cause.
    pub fn is_application_single(&self) -> bool {
        // The total is read first, so that a thread of ours that ends meanwhile is taken for the application's.
        self.0.load(SeqCst) as isize - thread::running() - RUNTIME_THREADS.load(SeqCst) as isize == 1
    }
}
