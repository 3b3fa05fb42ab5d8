//! The thread that answers while the host computes: it admits peers, serves one-sided requests, moves tagged messages,
//! drains backlogs and notices deaths. It sleeps in the kernel, and never runs a host's callback.

use super::{Engine, State};
use crate::base::error::{Result, Status, tell_user};
use crate::base::gate::Visit;
use crate::base::thread;
use crate::base::warning::warn_once_on_this_host;
use crate::link::Link;
use crate::link::shm::{Listener, ring_bell};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(250);
/// While the host is away, the thread polls this long for a peer's next request, which saves that one a wake-up.
const LINGER: Duration = Duration::from_micros(30);
/// One peer's steady requests must not keep others waiting at the door.
const LONGEST_ROUND: Duration = Duration::from_millis(1);
/// Running out of file descriptors is reported only if it lasts.
const PATIENCE_AT_THE_DOOR: Duration = Duration::from_secs(2);

pub struct Service {
    engine: Arc<Engine>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub(super) fn start(engine: Arc<Engine>, listener: Listener) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let alarm = engine.enter().link.alarm.clone();
        let mut worker = Worker { engine: engine.clone(), listener, alarm, polls_seen: 0, door_stuck_since: None };
        let stopped = stop.clone();
        let thread = thread::spawn("ferrule", move || worker.run_guarded(&stopped))
            .map_err(|error| Status::System.because(format!("cannot start the service thread: {error}")))?;
        Ok(Self { engine, stop, thread: Some(thread) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Before the sockets close, so that no peer takes this for a death.
        self.engine.mailbox.mark_closed();
        self.stop.store(true, Ordering::Release);
        ring_bell(self.engine.address.id);
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    engine: Arc<Engine>,
    listener: Listener,
    alarm: Option<Arc<OwnedFd>>,
    polls_seen: u64,
    door_stuck_since: Option<Instant>,
}

impl Worker {
    fn run_guarded(&mut self, stop: &AtomicBool) {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.run(stop))).is_err() {
            let error = Status::Internal.because("ferrule's service thread has failed");
            self.engine.gate.visit().enter().events.report(None, error);
            self.engine.mailbox.wake_sleepers();
        }
    }

    fn run(&mut self, stop: &AtomicBool) {
        let engine = self.engine.clone();
        let mut unfinished = false;
        loop {
            self.listener.wait(if unfinished { Duration::ZERO } else { TICK }, self.alarm.as_deref());
            let stopping = stop.load(Ordering::Acquire);
            let visit = engine.gate.visit();
            // Also when stopping: a peer that has our mailbox can tell that the end was orderly.
            self.admit_callers(&visit);
            if stopping {
                return;
            }
            unfinished = self.serve(&visit);
            drop(visit);
            if self.door_stuck_since.is_some() {
                std::thread::sleep(TICK / 10);
            }
        }
    }

    fn admit_callers(&mut self, visit: &Visit<'_, State>) {
        loop {
            match self.listener.next_greeting() {
                Ok(Some(greeting)) => {
                    visit.enter().admit(&greeting.from.clone(), |link, peer| link.shm.admit(peer, greeting))
                }
                Ok(None) => return self.door_stuck_since = None,
                Err(error) => {
                    if self.door_stuck_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE_AT_THE_DOOR {
                        self.door_stuck_since = Some(Instant::now());
                        visit.enter().events.report(None, error);
                    }
                    return;
                }
            }
        }
    }

    /// Returns whether it stopped only to look at the door.
    fn serve(&mut self, visit: &Visit<'_, State>) -> bool {
        let mut state = visit.enter();
        let done = state.maintain();
        state.activity += done as u64;
        state.events.warnings.drain(..).for_each(|text| warn_once_on_this_host(&text, &text));
        state.events.changes.drain(..).for_each(|text| tell_user(format_args!("{}: {text}", self.engine.address)));
        let host_is_away = std::mem::replace(&mut self.polls_seen, state.polls) == state.polls;
        state.link.watch(!host_is_away);
        if self.engine.mailbox.has_sleepers() && (!state.may_sleep() || done > 0) {
            self.engine.mailbox.wake_sleepers();
        }
        let (start, mut last_work) = (Instant::now(), None);
        while state.polls == self.polls_seen {
            if start.elapsed() > LONGEST_ROUND {
                return true;
            } else if self.advance(&mut state, host_is_away) {
                last_work = Some(Instant::now());
            } else if !host_is_away || last_work.is_none_or(|then| then.elapsed() > LINGER) {
                state.ask_for_room();
                if !self.advance(&mut state, host_is_away) {
                    break;
                }
            }
            drop(state);
            state = visit.enter();
        }
        false
    }

    fn advance(&self, state: &mut State, host_is_away: bool) -> bool {
        let served = state.counters.requests_served;
        let done = match state.tagged.has_device_requests() {
            true => state.transport.advance(),
            false => state.advance() + usize::from(host_is_away && state.take_tagged_fragment()),
        };
        state.counters.requests_served_in_background += state.counters.requests_served - served;
        if done > 0 {
            state.activity += done as u64;
            self.engine.mailbox.wake_sleepers();
        }
        done > 0
    }
}
