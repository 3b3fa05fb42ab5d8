//! The transport and the tagged engine behind their gate. Hosts reach them only through `Engine`'s methods.
//!
//! This is where callbacks run, threads meet and calls block. Only `system`, `fallback`, `wait`, `backpressure` and
//! `service_thread` need the operating system; the rest runs under the simulator too.
#![allow(unsafe_code)]

mod backpressure;
mod collecting;
mod duties;
mod fallback;
mod inspection;
mod notifiers;
mod peers;
mod progress;
mod report;
mod service_thread;
mod shared_memory;
mod state;
mod system;
mod tagged;
#[cfg(test)]
mod tests;
mod transport;
mod wait;
mod windows;

pub use crate::link::shm::shared::{SharedMemory, Ticket};
pub use backpressure::Callbacks;
pub use collecting::Levels;
pub use duties::{Causes, Duties};
pub use inspection::{Alike, BusyPeer, Entry, Inspection};
pub use notifiers::Notification;
pub use progress::Glance;
pub use report::{Bypass, ProcessReport, REPORT_MARK};
pub use service_thread::{Service, close_sockets_in_child};
pub use state::{AwaitedRank, Platform, State};
pub use windows::WindowView;

use crate::base::clock::SystemClock;
use crate::base::error::Result;
use crate::base::gate::{Gate, Guard};
use crate::base::settings::{Key, Settings};
use crate::base::ticker::Ticker;
use crate::link::address::{Address, random};
use crate::link::all::Links;
use crate::link::directories;
use crate::link::router::Routable;
use crate::link::shm::Listener;
use crate::tagged::Tagged;
use crate::transport::Transport;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use system::System;

pub struct Engine<P: Platform = System> {
    gate: Gate<State<P>>,
    platform: P,
    /// It lies outside the gate, so that a host without an accelerator never enters to ask.
    has_accelerator: AtomicBool,
    /// The service thread sets this once traffic has gone between hosts.
    is_between_hosts: AtomicBool,
    allowances: backpressure::Allowances,
    wakes: AtomicU64,
    wakes_answered: AtomicU64,
    pub address: Address,
    pub settings: Settings,
}

impl<P: Platform> Engine<P> {
    /// # Safety
    /// Unless the `threads` setting is on or `allow_threads` has returned, calls must not overlap, except `wake`.
    pub unsafe fn new(
        platform: P,
        transport: Transport<P::Links, P::Clock>,
        address: Address,
        settings: Settings,
    ) -> Self {
        // SAFETY: the caller's promise. The service thread only visits.
        let gate = unsafe { Gate::new(State::new(transport, Tagged::new(&settings))) };
        if settings.is_on(Key::Threads) {
            gate.allow_threads();
        }
        let (has_accelerator, is_between_hosts, allowances, wakes, wakes_answered) = Default::default();
        Self { gate, platform, has_accelerator, is_between_hosts, allowances, wakes, wakes_answered, address, settings }
    }

    pub fn allow_threads(&self) {
        self.gate.allow_threads();
    }

    /// The guard must be gone before anything that can call the engine again.
    #[inline(always)]
    fn enter(&self) -> Guard<'_, State<P>> {
        self.gate.enter()
    }

    /// Lets the simulator play the service thread, audit the state and plant faults in it.
    #[cfg(test)]
    pub fn inspect(&self) -> Guard<'_, State<P>> {
        self.enter()
    }

    /// For a call that may make work, since another thread may be asleep in the belief that there is none.
    #[inline(always)]
    fn enter_and_wake<T>(&self, action: impl FnOnce(&mut State<P>) -> T) -> T {
        let outcome = action(&mut self.enter());
        self.platform.wake_sleepers();
        outcome
    }
}

impl Engine {
    /// The engine works until the service is dropped.
    ///
    /// # Safety
    /// As for `new`.
    pub unsafe fn open(settings: Settings) -> Result<(Arc<Self>, Service)> {
        let mut address = Address::generate()?;
        let (clock, ticker) = (SystemClock::start(), Arc::new(Ticker::new()?));
        let (mut links, alarms) = Links::open(&mut address, &settings, ticker.clone())?;
        let listener = Listener::open(&address, links.shm().dialler(), directories::of_this_process())?;
        let system = System { mailbox: links.shm().mailbox().clone(), shelf: listener.shelf().clone(), ticker };
        let transport = Transport::new(links, clock, u64::from_le_bytes(random()?));
        // SAFETY: the caller's promise.
        let engine = Arc::new(unsafe { Self::new(system, transport, address, settings) });
        Ok((engine.clone(), Service::start(engine, listener, alarms)?))
    }

    /// After a panic the state cannot be trusted, and the host will take its buffers back. So from here on no thread,
    /// peer or adapter starts to touch them, every call unwinds, and peers see the engine die.
    pub fn abandon(&self) {
        if let Some(mut state) = self.gate.poison() {
            self.platform.mailbox.revoke_access();
            // If this panics too, nothing more can be done.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| state.link.halt()));
        }
        self.platform.request_tick();
        self.platform.wake_sleepers();
    }
}
