//! A limit on memory, from which communicators take shares for as long as they live.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Budget {
    limit: usize,
    taken: AtomicUsize,
}

impl Budget {
    pub const fn new(limit: usize) -> Self {
        Self { limit, taken: AtomicUsize::new(0) }
    }

    pub fn take(&'static self, bytes: usize) -> Option<Share> {
        let add = |taken: usize| taken.checked_add(bytes).filter(|&sum| sum <= self.limit);
        self.taken.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Share { budget: self, bytes })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }
}

pub struct Share {
    budget: &'static Budget,
    bytes: usize,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Relaxed);
    }
}
