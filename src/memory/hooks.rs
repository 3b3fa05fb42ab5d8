//! Releases as the host's memory hooks report them, before they happen.

use super::releases::Releases;
use super::{Watcher, mappings};
use std::ops::Range;
use std::sync::OnceLock;

static RELEASES: Releases = Releases::new();
static INSTALL: OnceLock<fn() -> bool> = OnceLock::new();

/// `install` is run if hooks are needed. It returns whether they now call `report_release` for every release.
pub fn offer_hooks(install: fn() -> bool) {
    INSTALL.get_or_init(|| install);
}

/// Safe in any hook.
pub fn report_release(start: usize, len: usize) {
    // The kernel works in whole pages.
    let page = rustix::param::page_size();
    RELEASES.report(start / page * page..start.saturating_add(len).saturating_add(page - 1) / page * page);
}

pub struct Hooks(());

impl Hooks {
    /// A host that offers no way to install hooks may have `promised` to call them.
    pub fn start(promised: bool) -> Option<Self> {
        INSTALL.get().map_or(promised, |install| install()).then_some(Self(()))
    }
}

impl Watcher for Hooks {
    fn watch(&mut self, addresses: Range<usize>) -> bool {
        mappings::private_around(&addresses).is_some()
    }

    fn is_settled(&mut self) -> bool {
        true
    }

    fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        RELEASES.drain(released);
    }
}
