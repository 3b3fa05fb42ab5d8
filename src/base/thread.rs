//! ferrule's own threads.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicIsize, AtomicU32, Ordering::SeqCst};
use std::thread::{Builder, JoinHandle};

static RUNNING: AtomicIsize = AtomicIsize::new(0);
/// The process whose threads are counted, as a forked child has none of its parent's.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// How many of ferrule's threads there are. One that is starting or ending may be left out.
pub fn running() -> isize {
    RUNNING.load(SeqCst)
}

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}

/// The new thread has every signal blocked, so the application's never land on it.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    if PROCESS.swap(std::process::id(), SeqCst) != std::process::id() {
        RUNNING.store(0, SeqCst);
    }
    let body = move || {
        let _counted = Counted;
        body();
    };
    // SAFETY: a zeroed set is valid, and both calls get pointers to live sets.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = Builder::new().name(name.into()).stack_size(256 << 10).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread.inspect(|_| _ = RUNNING.fetch_add(1, SeqCst))
    }
}
