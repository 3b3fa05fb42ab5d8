//! Keeping a host's memory registered from one use to the next, and learning when it stops being that memory.

mod accelerator;
mod cache;
pub mod cuda;
mod hooks;
mod mappings;
mod releases;
#[cfg(test)]
mod tests;
mod userfault;

pub use accelerator::{Accelerator, Copy, CopyId};
pub use cache::{Cache, Lease};
pub use hooks::{offer_hooks, report_release};

use crate::base::settings::{Key, Settings};
use std::ops::Range;

/// Tells of addresses whose pages have been unmapped, moved or discarded.
pub trait Watcher: Send {
    /// Starts reporting on these addresses, unless it could miss a change to them or they cannot be written.
    fn watch(&mut self, addresses: Range<usize>) -> bool;

    /// Whether `drain` will now tell of every release whose addresses may have been reused. It may make a system call.
    fn is_settled(&mut self) -> bool;

    fn drain(&mut self, released: &mut dyn FnMut(Range<usize>));
}

/// Finds a watcher when first asked, as that can start a thread. Without one nothing is cached.
pub type WatcherSource = Box<dyn FnOnce() -> Option<Box<dyn Watcher>> + Send>;

pub fn kernel_reports_releases() -> bool {
    userfault::Userfault::of_this_process().is_some()
}

pub fn watcher_for(settings: &Settings) -> WatcherSource {
    let choice = settings.choice(Key::RegistrationCache);
    Box::new(move || {
        let by_kernel = || Some(Box::new(userfault::Userfault::of_this_process()?) as Box<dyn Watcher>);
        let by_hooks = |promised| Some(Box::new(hooks::Hooks::start(promised)?) as Box<dyn Watcher>);
        let watcher = match choice {
            "auto" => by_kernel().or_else(|| by_hooks(false)),
            "userfaultfd" => by_kernel(),
            "hooks" => by_hooks(true),
            _ => None,
        };
        log::info!("registrations are {}cached", if watcher.is_some() { "" } else { "not " });
        watcher
    })
}
