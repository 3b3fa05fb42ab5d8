//! Releases as the host's memory hooks report them, before they happen.

use super::hook_trial::Trial;
use super::mappings::Mappings;
use super::releases::{Reader, Releases};
use super::{Watcher, threads};
use crate::base::ticker::Ticker;
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// Returns whether the hooks now call `report_release`.
type Install = fn() -> bool;

static RELEASES: Releases = Releases::new();
static OFFERS: Mutex<Vec<Install>> = Mutex::new(Vec::new());
/// Whether there is a watcher, and it can still rely on the hooks.
static ARE_TRUSTED: AtomicBool = AtomicBool::new(false);
/// Whether its hooks are patches to the C library, which need a trial, and not a host's promise.
static ARE_PATCHES: AtomicBool = AtomicBool::new(false);

/// `install` is run if hooks are needed. `withdraw_hooks` must follow before they stop working.
pub fn offer_hooks(install: Install) {
    OFFERS.lock().push(install);
    if ARE_TRUSTED.load(SeqCst) && !ARE_PATCHES.swap(true, SeqCst) && !install() {
        distrust();
    }
}

/// Ends one offer. With the last one the host ends, so an engine that outlives it relies on neither its hooks nor its
/// count of threads.
pub fn withdraw_hooks() {
    let mut offers = OFFERS.lock();
    if offers.pop().is_some() && offers.is_empty() {
        threads::set_runtime_threads(0);
        distrust();
    }
}

fn distrust() {
    ARE_TRUSTED.store(false, SeqCst);
    RELEASES.report_everything();
}

/// It neither allocates nor waits, so any hook may call it.
pub fn report_release(start: usize, len: usize) {
    // The kernel works in whole pages.
    let page = rustix::param::page_size();
    RELEASES.report(start / page * page..start.saturating_add(len).saturating_add(page - 1) / page * page);
}

pub struct Hooks {
    reader: Reader,
    mappings: Mappings,
    trial: Option<Trial>,
}

impl Hooks {
    /// A host that offers no way to install hooks may have `promised` to call them.
    pub fn start(promised: bool) -> Option<Self> {
        let reader = RELEASES.only_reader()?;
        let install = OFFERS.lock().last().copied();
        install.map_or(promised, |install| install()).then_some(())?;
        ARE_PATCHES.store(install.is_some(), SeqCst);
        ARE_TRUSTED.store(true, SeqCst);
        let mut hooks = Self { reader, mappings: Mappings::default(), trial: None };
        // Now is the best time for a trial, as only the main thread's blocks come from the heap.
        hooks.is_settled();
        Some(hooks)
    }

    pub fn arming(mut self, ticker: Arc<Ticker>) -> Self {
        self.reader.set_ticker(Some(ticker));
        self
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        ARE_TRUSTED.store(false, SeqCst);
    }
}

impl Watcher for Hooks {
    fn watch(&mut self, addresses: Range<usize>) -> bool {
        self.is_settled()
            && self.mappings.around(&addresses, self.trial.as_ref().is_none_or(|trial| trial.sees_heap)).is_some()
    }

    fn is_settled(&mut self) -> bool {
        if !ARE_TRUSTED.load(SeqCst) {
            return false;
        }
        if ARE_PATCHES.load(SeqCst) && !self.trial.as_ref().is_some_and(Trial::still_holds) {
            let Trial { sees_mappings, sees_heap, .. } = *self.trial.insert(Trial::run(&mut self.reader));
            log::info!("the memory hooks see mappings: {sees_mappings}, and the heap: {sees_heap}");
            RELEASES.report_everything();
        }
        self.trial.as_ref().is_none_or(|trial| trial.sees_mappings)
    }

    fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        self.mappings.drain(released);
        self.reader.drain(released);
    }
}
