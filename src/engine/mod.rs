//! The transport and the tagged engine behind their gate, as hosts call them.
//!
//! This is where callbacks run, threads meet and calls block.
#![allow(unsafe_code)]

mod backpressure;
mod progress;
mod report;
mod service;
mod tagged;
mod wait;

pub use backpressure::Callbacks;
pub use report::{ProcessReport, REPORT_MARK};
pub use service::{Service, close_sockets_in_child};

use crate::base::clock::SystemClock;
use crate::base::error::Result;
use crate::base::gate::{Gate, Guard};
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::base::ticker::Ticker;
use crate::link::address::{Address, random};
use crate::link::router::Router;
use crate::link::shm::{Listener, Mailbox};
use crate::link::{Lane, Messaging, Waiter};
use crate::tagged::{Notify, Report, Tagged};
use crate::transport::{COUNTER_NAMES, Endpoint, Outgoing, Request, Sent, Transport};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub struct State {
    transport: Transport<Router, SystemClock>,
    pub tagged: Tagged,
    /// Only the MTL asks for notifications. It gets many in one call, as an indirect call can cost more than a match.
    pub notifier: fn(&[(Notify, Report)]),
    /// Takes turns with the tagged engine's list, so that neither is allocated anew.
    spare_notifications: Vec<(Notify, Report)>,
    /// Goes up by one as a callback starts, and again as it returns.
    callback_edges: u64,
    /// How often the host has called progress. The service thread stays away while this moves.
    polls: u64,
    /// How much has been done, by any thread.
    activity: u64,
}

impl State {
    /// Whether a callback is running. Progress from inside it, or from another thread, runs no others.
    #[inline(always)]
    fn is_delivering(&self) -> bool {
        self.callback_edges & 1 == 1
    }

    #[inline(always)]
    fn has_chores(&mut self) -> bool {
        self.tagged.has_chores() | self.transport.has_chores()
    }

    /// Those that show without a poll of the adapters.
    #[inline(always)]
    fn has_chores_on_this_host(&mut self) -> bool {
        self.tagged.has_chores() | self.transport.has_queued_work() || self.link.shm.has_fragment(Lane::OneSided)
    }

    #[inline(always)]
    fn advance(&mut self) -> usize {
        self.transport.advance() + self.tagged.advance(&mut self.transport)
    }

    pub fn counters(&mut self) -> [u64; COUNTER_NAMES.len()] {
        self.with_levels_updated().counters()
    }

    pub fn counters_as_text(&mut self) -> String {
        self.with_levels_updated().counters_as_text()
    }

    /// Only the tagged engine knows some of them.
    fn with_levels_updated(&mut self) -> &Transport<Router, SystemClock> {
        self.transport.counters.staging_buffers = self.tagged.staging_buffers() as u64;
        &self.transport
    }

    fn ask_for_room(&mut self, waiter: Waiter) {
        self.transport.ask_for_room(waiter);
        self.tagged.ask_for_room(&mut self.transport.link, waiter);
    }

    fn has_unfinished_work(&self) -> bool {
        self.transport.has_unfinished_work() || self.tagged.has_unfinished_sends()
    }
}

impl Deref for State {
    type Target = Transport<Router, SystemClock>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.transport
    }
}

impl DerefMut for State {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.transport
    }
}

pub struct Engine {
    gate: Gate<State>,
    mailbox: Mailbox,
    /// So that a host without one never asks.
    has_accelerator: AtomicBool,
    allowances: backpressure::Allowances,
    wakes: AtomicU64,
    wakes_answered: AtomicU64,
    pub address: Address,
    pub settings: Settings,
    ticker: Arc<Ticker>,
}

impl Engine {
    /// The engine works until the service is dropped.
    ///
    /// # Safety
    /// Unless the `threads` setting is on or `allow_threads` has returned, calls must not overlap, except `wake`.
    pub unsafe fn open(settings: Settings) -> Result<(Arc<Self>, Service)> {
        let mut address = Address::generate()?;
        let (clock, ticker) = (SystemClock::start(), Arc::new(Ticker::new()?));
        let link = Router::open(&mut address, &settings, clock, ticker.clone())?;
        let listener = Listener::open(&address, link.shm.dialler())?;
        let mailbox = link.shm.mailbox().clone();
        let transport = Transport::new(link, clock, u64::from_le_bytes(random()?));
        let (tagged, spare_notifications) = (Tagged::new(&settings), Vec::new());
        // SAFETY: the caller's promise. The service thread only visits.
        let gate = unsafe {
            Gate::new(State {
                transport,
                tagged,
                notifier: |_| (),
                spare_notifications,
                callback_edges: 0,
                polls: 0,
                activity: 0,
            })
        };
        if settings.is_on(Key::Threads) {
            gate.allow_threads();
        }
        let (wakes, wakes_answered) = Default::default();
        let engine = Arc::new(Self {
            gate,
            mailbox,
            has_accelerator: AtomicBool::new(false),
            allowances: backpressure::Allowances::default(),
            wakes,
            wakes_answered,
            address,
            settings,
            ticker,
        });
        Ok((engine.clone(), Service::start(engine, listener)?))
    }

    pub fn allow_threads(&self) {
        self.gate.allow_threads();
    }

    /// After a panic the state cannot be trusted, and the host will take its buffers back. So from here on no thread,
    /// peer or adapter starts to touch them, every call unwinds, and peers see the engine die.
    pub fn abandon(&self) {
        if let Some(mut state) = self.gate.poison() {
            self.mailbox.revoke_access();
            // If this panics too, nothing more can be done.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| state.link.halt_adapters()));
        }
        self.ticker.arm();
        self.mailbox.wake_sleepers();
    }

    /// The guard must be gone before anything that can call the engine again.
    #[inline(always)]
    pub fn enter(&self) -> Guard<'_, State> {
        self.gate.enter()
    }

    /// See `Transport::send_quickly`.
    #[inline(always)]
    pub fn send_quickly(&self, to: Endpoint, tag: u16, parts: [Span; 2]) -> bool {
        let Some(mut state) = self.gate.enter_if_free() else { return false };
        state.send_quickly(to, tag, parts)
    }

    #[inline(always)]
    pub fn send(&self, to: Endpoint, outgoing: Outgoing) -> Result<Sent> {
        let sent = self.enter().send(to, outgoing);
        // Another thread may be asleep in the belief that there is nothing to do.
        self.mailbox.wake_sleepers();
        sent
    }

    #[inline(always)]
    pub fn submit(&self, to: Endpoint, request: Request) -> Result<()> {
        let accepted = self.enter().submit(to, request);
        self.mailbox.wake_sleepers();
        accepted
    }

    pub fn submit_list(&self, to: Endpoint, request: Request, pieces: &[Span]) -> Result<()> {
        let accepted = self.enter().submit_list(to, request, pieces);
        self.mailbox.wake_sleepers();
        accepted
    }
}
