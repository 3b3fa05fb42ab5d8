//! The thread that answers while the host computes: it admits peers, serves one-sided requests, moves tagged messages,
//! drains backlogs and notices deaths. `duties` decides what it does, and this file has its waiting.
//!
//! It sleeps in the kernel, and wakes only for a cause: a peer's call or nudge, an adapter's event, or a tick while
//! something is outstanding.

use super::{Causes, Duties, Engine, State, System};
use crate::base::error::{Result, Status, tell_user};
use crate::base::gate::Visit;
use crate::base::thread;
use crate::base::ticker::TICK;
use crate::base::warning::warn_once_on_this_host;
use crate::link::shm::{Dialler, Lifeline, Listener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How often peers are looked at where the kernel cannot say when one ends.
const LOOK_FOR_DEATHS: Duration = Duration::from_secs(2);
/// Running out of file descriptors is reported only if it lasts.
const PATIENCE_IN_ADMITTING: Duration = Duration::from_secs(2);

/// The newest engine's sockets, where the fork handler can find them without a lock.
static SOCKETS: [AtomicI32; 3] = [const { AtomicI32::new(-1) }; 3];

/// Closes the sockets that a forked child has inherited. It is async-signal-safe.
///
/// # Safety
/// No engine of the parent's may be used or dropped in this process afterwards.
pub unsafe fn close_sockets_in_child() {
    for socket in SOCKETS.iter().map(|slot| slot.swap(-1, Ordering::Relaxed)).filter(|&socket| socket >= 0) {
        // SAFETY: the caller's promise.
        unsafe { libc::close(socket) };
    }
}

pub struct Service {
    engine: Arc<Engine>,
    dialler: Dialler,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub(super) fn start(engine: Arc<Engine>, listener: Listener, alarms: Vec<Arc<OwnedFd>>) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let dialler = engine.enter().link.shm().dialler().clone();
        let mut worker = Worker { engine: engine.clone(), listener, alarms, failing_to_admit_since: None };
        SOCKETS.iter().zip(worker.listener.sockets()).for_each(|(slot, socket)| slot.store(socket, Ordering::Relaxed));
        let stopped = stop.clone();
        let thread = thread::spawn("ferrule", move || worker.run_guarded(&stopped))
            .map_err(|error| Status::System.because(format!("cannot start the service thread: {error}")))?;
        Ok(Self { engine, dialler, stop, thread: Some(thread) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // The mark comes before the sockets close, so that no peer takes this for a death.
        self.engine.platform.mailbox.mark_closed();
        self.stop.store(true, Ordering::Release);
        self.dialler.ring_bell(self.engine.address.id);
        // Ringing takes a new socket, which may be refused.
        self.engine.platform.ticker.arm();
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    engine: Arc<Engine>,
    listener: Listener,
    alarms: Vec<Arc<OwnedFd>>,
    failing_to_admit_since: Option<Instant>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        for (slot, socket) in SOCKETS.iter().zip(self.listener.sockets()) {
            let _ = slot.compare_exchange(socket, -1, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}

impl Worker {
    fn run_guarded(&mut self, stop: &AtomicBool) {
        let _lifeline = Lifeline::hold(self.engine.platform.mailbox.clone());
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.run(stop))).is_err() {
            self.engine.abandon();
        }
    }

    fn run(&mut self, stop: &AtomicBool) {
        let (engine, alarms) = (self.engine.clone(), self.alarms.clone());
        let files = Vec::from_iter(alarms.iter().map(AsFd::as_fd).chain([engine.platform.ticker.as_fd()]));
        let (mut duties, mut longest_sleep) = (Duties::default(), None);
        loop {
            self.listener.wait(longest_sleep, &files);
            let is_tick = engine.platform.ticker.take_tick();
            let stopping = stop.load(Ordering::Acquire);
            let visit = engine.gate.visit();
            // Callers are admitted even when stopping, as a peer that has our mailbox can tell that the end was orderly.
            self.admit_callers(&visit);
            self.listener.answer_questions(|| serde_json::to_vec(&visit.enter().inspect()).expect("its keys are text"));
            if stopping {
                return;
            }
            let was_nudged = self.listener.take_wake_up();
            longest_sleep = duties.serve(&engine, || visit.enter(), Causes { was_nudged, is_tick });
            let mut state = visit.enter();
            longest_sleep = longest_sleep.or(state.link.shm().must_look_for_deaths().then_some(LOOK_FOR_DEATHS));
            state.events.warnings.drain(..).for_each(|text| warn_once_on_this_host(&text, &text));
            state.events.changes.drain(..).for_each(|text| tell_user(format_args!("{}: {text}", engine.address)));
            drop(state);
            drop(visit);
            if self.failing_to_admit_since.is_some() {
                std::thread::sleep(TICK / 10);
            }
        }
    }

    fn admit_callers(&mut self, visit: &Visit<'_, State<System>>) {
        loop {
            match self.listener.next_greeting() {
                Ok(Some(greeting)) => {
                    visit.enter().admit(&greeting.from.clone(), |link, peer| link.shm().admit(peer, greeting))
                }
                Ok(None) => return self.failing_to_admit_since = None,
                Err(error) => {
                    if self.failing_to_admit_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE_IN_ADMITTING {
                        self.failing_to_admit_since = Some(Instant::now());
                        visit.enter().events.report(None, error);
                    }
                    return;
                }
            }
        }
    }
}
