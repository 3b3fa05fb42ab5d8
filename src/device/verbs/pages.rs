//! Memory for adapters.

use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use rustix::mm::{Advice, madvise};

/// Zeroed memory that shares no page with any other, and that a forked child does not inherit. Before Linux 5.12, a
/// fork would leave the adapter with the child's copy.
pub struct Pages {
    storage: Storage,
    len: usize,
}

impl Pages {
    pub fn map(len: usize) -> Result<Self> {
        let pages = Self { storage: Storage::try_zeroed(len.next_multiple_of(rustix::param::page_size()))?, len };
        pages.advise(Advice::LinuxDontFork);
        Ok(pages)
    }

    pub fn span(&self) -> Span {
        self.storage.span().take(self.len)
    }

    fn advise(&self, advice: Advice) {
        // SAFETY: the pages are ours, and advice about forks leaves their contents alone.
        let _ = unsafe { madvise(self.span().start().cast(), self.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.advise(Advice::LinuxDoFork);
    }
}
