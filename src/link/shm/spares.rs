//! A few file descriptors held in reserve, so that peers can meet although the application has taken all others.

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, Errno};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// One for the host thread's greeting, and three for the service thread: a caller's socket, its segment, and our
/// answer. A call through a relay takes two for a moment.
const SPARES: usize = 4;

pub struct Spares {
    /// The spares are duplicates of this descriptor.
    original: OwnedFd,
    held: Mutex<Vec<OwnedFd>>,
}

impl Spares {
    pub fn new() -> rustix::io::Result<Arc<Self>> {
        let original = eventfd(0, EventfdFlags::CLOEXEC)?;
        let held = (0..SPARES).map(|_| rustix::io::fcntl_dupfd_cloexec(&original, 0)).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { original, held: Mutex::new(held) }))
    }

    /// Runs a call that makes a descriptor. Each time it finds none free, a spare is closed, until only `kept` are
    /// left.
    pub fn with_room<T>(&self, kept: usize, mut call: impl FnMut() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
        loop {
            match call() {
                Err(Errno::MFILE) if self.free_one(kept) => {}
                outcome => return outcome,
            }
        }
    }

    fn free_one(&self, kept: usize) -> bool {
        let mut held = self.held.lock();
        held.len() > kept && held.pop().is_some()
    }

    pub fn adopt(self: &Arc<Self>, file: OwnedFd) -> Temporary {
        Temporary { file: Some(file), spares: self.clone() }
    }
}

/// A descriptor that becomes a spare when it is dropped, if one is missing. Its number is never free in between.
pub struct Temporary {
    file: Option<OwnedFd>,
    spares: Arc<Spares>,
}

impl AsFd for Temporary {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("it is taken only by drop").as_fd()
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let mut held = self.spares.held.lock();
        if let Some(mut file) = self.file.take().filter(|_| held.len() < SPARES)
            && rustix::io::dup3(&self.spares.original, &mut file, DupFlags::CLOEXEC).is_ok()
        {
            held.push(file);
        }
    }
}
