//! The thread that answers while the host computes: it admits peers, serves one-sided requests, moves tagged messages,
//! drains backlogs and notices deaths. It never runs a host's callback.
//!
//! It sleeps in the kernel, and wakes only for a cause: a peer's call or nudge, an adapter's event, or a tick while
//! something is outstanding.

use super::{Engine, State};
use crate::base::error::{Result, Status, tell_user};
use crate::base::gate::Visit;
use crate::base::settings::Key;
use crate::base::thread;
use crate::base::ticker::TICK;
use crate::base::warning::warn_once_on_this_host;
use crate::link::shm::{Dialler, Lifeline, Listener};
use crate::link::{Lane, Lifecycle, Messaging, PeerIndex, Waiter};
use crate::transport::Endpoint;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How often peers are looked at where the kernel cannot say when one ends.
const LOOK_FOR_DEATHS: Duration = Duration::from_secs(2);
/// After a long sleep, a host that has polled since may have left long ago. A second look after this long tells.
const SECOND_LOOK: Duration = Duration::from_millis(1);
/// While the host is away, the thread polls this long for a peer's next request, which saves that one a wake-up.
const LINGER: Duration = Duration::from_micros(30);
/// One peer's steady requests must not keep others waiting at the door.
const LONGEST_ROUND: Duration = Duration::from_millis(1);
/// Running out of file descriptors is reported only if it lasts.
const PATIENCE_AT_THE_DOOR: Duration = Duration::from_secs(2);

/// The newest engine's sockets, where the fork handler can find them without a lock.
static SOCKETS: [AtomicI32; 2] = [const { AtomicI32::new(-1) }; 2];

/// It is async-signal-safe.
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
    pub(super) fn start(engine: Arc<Engine>, listener: Listener) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let alarm = engine.enter().link.alarm.clone();
        let dialler = engine.enter().link.shm.dialler().clone();
        let (polls_seen, door_stuck_since, in_vain_since, sources) = Default::default();
        let mut worker = Worker {
            engine: engine.clone(),
            listener,
            alarm,
            polls_seen,
            door_stuck_since,
            in_vain_since,
            sources,
            next_survey: Instant::now(),
        };
        SOCKETS.iter().zip(worker.listener.sockets()).for_each(|(slot, socket)| slot.store(socket, Ordering::Relaxed));
        let stopped = stop.clone();
        let thread = thread::spawn("ferrule", move || worker.run_guarded(&stopped))
            .map_err(|error| Status::System.because(format!("cannot start the service thread: {error}")))?;
        Ok(Self { engine, dialler, stop, thread: Some(thread) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Before the sockets close, so that no peer takes this for a death.
        self.engine.mailbox.mark_closed();
        self.stop.store(true, Ordering::Release);
        self.dialler.ring_bell(self.engine.address.id);
        // Ringing takes a new socket, which may be refused.
        self.engine.ticker.arm();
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
    /// What had been done when the host began to wait in vain, and when that was.
    in_vain_since: Option<(u64, Instant)>,
    /// The peers on other hosts that receives were waiting for at the last survey, which is too slow for every tick.
    sources: BTreeSet<PeerIndex>,
    next_survey: Instant,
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
        let _lifeline = Lifeline::hold(self.engine.mailbox.clone());
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.run(stop))).is_err() {
            self.engine.abandon();
        }
    }

    fn run(&mut self, stop: &AtomicBool) {
        let engine = self.engine.clone();
        let mut longest_sleep = None;
        loop {
            let files = self.alarm.iter().map(AsFd::as_fd).chain([self.engine.ticker.as_fd()]);
            let (was_nudged, is_tick) = (self.listener.wait(longest_sleep, files), self.engine.ticker.take_tick());
            let stopping = stop.load(Ordering::Acquire);
            let visit = engine.gate.visit();
            // Also when stopping: a peer that has our mailbox can tell that the end was orderly.
            self.admit_callers(&visit);
            if stopping {
                return;
            }
            longest_sleep = self.serve(&visit, was_nudged, is_tick);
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

    /// Gives the longest time for which the thread may sleep.
    fn serve(&mut self, visit: &Visit<'_, State>, was_nudged: bool, is_tick: bool) -> Option<Duration> {
        let mut state = visit.enter();
        state.link.set_resting(false);
        let done = state.maintain();
        state.activity += done as u64;
        state.events.warnings.drain(..).for_each(|text| warn_once_on_this_host(&text, &text));
        state.events.changes.drain(..).for_each(|text| tell_user(format_args!("{}: {text}", self.engine.address)));
        let host_is_away = std::mem::replace(&mut self.polls_seen, state.polls) == state.polls;
        let host_is_inside = !host_is_away || self.engine.mailbox.has_sleepers();
        if is_tick {
            self.name_awaited_peers(&mut state, host_is_inside);
        }
        state.link.watch(!host_is_away);
        if self.engine.mailbox.has_sleepers() && (!state.may_sleep() || done > 0) {
            self.engine.mailbox.wake_sleepers();
        }
        let (start, mut last_work) = (Instant::now(), None);
        while state.polls == self.polls_seen {
            if start.elapsed() > LONGEST_ROUND {
                return Some(Duration::ZERO);
            } else if self.advance(&mut state, host_is_away) {
                last_work = Some(Instant::now());
            } else if !host_is_away || last_work.is_none_or(|then| then.elapsed() > LINGER) {
                state.ask_for_room(Waiter::ServiceThread);
                if !self.advance(&mut state, host_is_away) {
                    break;
                }
            }
            drop(state);
            state = visit.enter();
        }
        // Between hosts a connection needs attention as long as the host is using it, or has a receive pending for a peer there.
        let is_using_adapters = state.link.active().is_some()
            && (host_is_inside || state.polls != self.polls_seen || !self.sources.is_empty());
        let has_news = !state.events.warnings.is_empty() || !state.events.changes.is_empty();
        let needs_tick = is_using_adapters || has_news || state.has_unfinished_work() || state.link.needs_maintenance();
        if needs_tick {
            self.engine.ticker.arm();
        }
        state.link.set_resting(!needs_tick);
        if was_nudged && !host_is_away && state.link.has_fragment(Lane::Messages) {
            return Some(SECOND_LOOK);
        }
        state.link.shm.must_look_for_deaths().then_some(LOOK_FOR_DEATHS)
    }

    /// A host that has long been waiting with nothing done may be waiting for any peer, as in a receive from any source.
    fn name_awaited_peers(&mut self, state: &mut State, host_is_inside: bool) {
        let done = state.activity + state.counters.fragments_received;
        self.in_vain_since.take_if(|(before, _)| *before != done);
        let in_vain_for = self.in_vain_since.get_or_insert((done, Instant::now())).1.elapsed();
        let patience = Duration::from_millis(self.engine.settings.get(Key::GraceMs)) / 8;
        state.link.await_everyone(host_is_inside && in_vain_for >= patience);
        if state.link.active().is_some() && (Instant::now() >= self.next_survey || !state.tagged.has_receives()) {
            self.sources =
                state.tagged.awaited_sources().filter(|source| source.is_remote()).map(Endpoint::index).collect();
            self.next_survey = Instant::now() + patience;
        }
        self.sources.iter().for_each(|&peer| state.link.await_peer(peer));
        state.transport.await_peers();
        state.tagged.await_peers(&mut state.transport.link);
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
