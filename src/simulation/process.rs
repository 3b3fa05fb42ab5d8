//! A real engine with its service thread, on the virtual clock. A thread runs only when something has woken it.

use crate::base::gate::Guard;
use crate::base::settings::Settings;
use crate::device::sim::{Fabric, Sim, Traits};
use crate::engine::{Causes, Duties, Engine, Platform, State};
use crate::link::Lifecycle;
use crate::link::rdma::{RdmaLink, tests::open};
use crate::link::router::Router;
use crate::transport::Transport;
use crate::transport::tests::fake_link::{FakeClock, FakeLink, FakeTicker};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

#[derive(Clone)]
pub struct Simulated {
    ticker: FakeTicker,
    is_asleep: Rc<Cell<bool>>,
}

impl Platform for Simulated {
    /// The first link stands in for shared memory: it holds the ticker, and reaches nobody.
    type Links = Router<FakeLink, RdmaLink<Sim>>;
    type Clock = FakeClock;

    const LINGER: Duration = Duration::from_micros(30);

    fn has_sleepers(&self) -> bool {
        self.is_asleep.get()
    }

    fn wake_sleepers(&self) {
        self.is_asleep.set(false);
    }

    fn request_tick(&self) {
        self.ticker.arm();
    }
}

pub struct Process {
    pub engine: Rc<Engine<Simulated>>,
    pub platform: Simulated,
    duties: Duties,
    /// When the service thread has asked to wake, if it has.
    wakes_at: Option<Duration>,
    fabric: Rc<RefCell<Fabric>>,
    host: usize,
}

impl Process {
    pub fn new(fabric: &Rc<RefCell<Fabric>>, traits: Traits, settings: &str, id: u64, seed: u64) -> Self {
        let (host, clock) = (fabric.borrow().hosts.len(), FakeClock(fabric.borrow().clock.clone()));
        let (ticker, (rdma, address)) =
            (FakeTicker { clock: clock.clone(), due: Rc::default() }, open(fabric, traits, settings, id));
        let first = FakeLink { last_reached: Some(0), ticker: ticker.clone(), ..FakeLink::default() };
        // All simulated addresses name one place, so the router must believe that it is in another.
        let mut elsewhere = address.clone();
        elsewhere.place.boot += 1;
        let transport = Transport::new(Router::new(first, Ok(rdma), &elsewhere), clock, seed);
        let platform = Simulated { ticker, is_asleep: Rc::default() };
        // SAFETY: the simulation has one thread.
        let engine = unsafe { Engine::new(platform.clone(), transport, address, Settings::parse(settings).unwrap()) };
        Self {
            engine: engine.into(),
            platform,
            duties: Duties::default(),
            wakes_at: None,
            fabric: fabric.clone(),
            host,
        }
    }

    pub fn state(&self) -> Guard<'_, State<Simulated>> {
        self.engine.inspect()
    }

    pub fn with_link<T>(&self, action: impl FnOnce(&mut RdmaLink<Sim>) -> T) -> T {
        action(self.state().link.second_mut().unwrap())
    }

    /// Forces what otherwise happens in a poll. The router would have asked for a tick there, so this does too.
    pub fn provoke(&self, action: impl FnOnce(&mut RdmaLink<Sim>)) {
        self.with_link(action);
        self.state().link.request_maintenance();
    }

    /// Runs the service thread if it has a cause to wake, and returns whether it had.
    pub fn serve(&mut self) -> bool {
        let (ticker, now) = (&self.platform.ticker, &self.platform.ticker.clock.0);
        let (is_tick, is_alarmed) = (ticker.take_tick(), self.fabric.borrow_mut().take_alarm(self.host));
        let is_woken = is_tick || is_alarmed || self.wakes_at.is_some_and(|time| time <= now.get());
        if is_woken {
            // The world goes on while the gate is open.
            let enter = || {
                now.set(now.get() + Simulated::LINGER / 2);
                self.fabric.borrow_mut().step();
                self.engine.inspect()
            };
            let sleep = self.duties.serve(&self.engine, enter, Causes { was_nudged: false, is_tick });
            self.wakes_at = sleep.map(|sleep| now.get() + sleep);
        }
        is_woken
    }

    /// The nap has no end of its own, so that a lost wake-up shows.
    pub fn try_to_sleep(&self) {
        self.platform.is_asleep.set(true);
        if self.engine.prepare_to_sleep(|_| false).is_none() {
            self.platform.wake_sleepers();
        }
    }
}
