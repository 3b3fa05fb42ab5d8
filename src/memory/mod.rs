//! Keeping a host's memory registered from one use to the next, and learning when it stops being that memory.

mod accelerator;
mod cache;
mod cost;
pub mod cuda;
mod hook_trial;
mod hooks;
mod index;
mod lru;
mod mappings;
mod releases;
#[cfg(test)]
mod tests;
mod threads;
mod userfault;

pub use accelerator::{Accelerator, Copy, CopyId};
pub use cache::{Cache, CachedRegistration};
pub use hooks::{offer_hooks, report_release, withdraw_hooks};
pub use threads::set_runtime_threads;
pub use userfault::kernel_reports_releases;

use crate::base::settings::{Key, Settings};
use crate::base::ticker::Ticker;
use std::ops::Range;
use std::sync::Arc;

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

/// The watcher arms the ticker when much memory has been released, so that the cache unpins it while the host computes.
pub fn watcher_for(settings: &Settings, ticker: Arc<Ticker>) -> WatcherSource {
    let choice = settings.choice(Key::RegistrationCache);
    // Installing hooks rewrites the C library's code, which cannot wait until threads may be running it.
    let hooks = match choice {
        "hooks" => hooks::Hooks::start(true),
        "auto" if !kernel_reports_releases() => hooks::Hooks::start(false),
        _ => None,
    };
    Box::new(move || {
        let watcher = match (hooks, choice) {
            (Some(hooks), _) => Some(Box::new(hooks.arming(ticker)) as Box<dyn Watcher>),
            (None, "auto" | "userfaultfd") => {
                userfault::Userfault::of_this_process(ticker).map(|found| Box::new(found) as _)
            }
            _ => None,
        };
        log::info!("registrations are {}cached", if watcher.is_some() { "" } else { "not " });
        watcher
    })
}
