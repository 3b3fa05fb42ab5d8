//! The calls that block: wait, flush, adding a peer that must be probed, and closing.

use super::{Engine, Platform, State, System};
use crate::base::error::{Error, Result, Status};
use crate::base::gate::Guard;
use crate::base::settings::Key;
use crate::base::ticker::TICK;
use crate::link::Waiter;
use crate::link::address::Address;
use crate::tagged::{Id, Report};
use crate::transport::{Endpoint, Fence, User};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// A call polls this long before it sleeps, which is about what going to sleep and being woken would cost.
const SPIN: Duration = Duration::from_micros(40);
/// Naps start short, as a wake-up can be missed just after polling stops, and as silent targets need nudging.
const FIRST_NAP: Duration = Duration::from_micros(200);
/// Each nap starts with a look for deaths that the kernel has not reported, which must be found within 5 s.
const LONGEST_NAP: Duration = Duration::from_secs(4);
const _: () = assert!(LONGEST_NAP.as_millis() + 2 * TICK.as_millis() < 5000);
const LONGEST_ATTENTIVE_NAP: Duration = Duration::from_millis(2);
/// Closing may take longer than the link waits for a silent peer that is owed nothing.
const LEAST_CLOSING_TIME: Duration = Duration::from_secs(3);

fn out_of_patience(patience: Duration) -> Error {
    Status::TimedOut.because(format!("a peer took no data for {} ms at finalize (see linger_ms)", patience.as_millis()))
}

/// Sleeps a little longer each time that it is called.
fn growing_pause() -> impl FnMut() {
    let mut nap = SPIN;
    move || {
        std::thread::sleep(nap);
        nap = (nap * 2).min(LONGEST_ATTENTIVE_NAP);
    }
}

impl<P: Platform> Engine<P> {
    /// A thread that has announced itself as a sleeper looks for work once more. Gives the state if it may sleep.
    pub fn prepare_to_sleep(&self, finished: impl FnOnce(&mut State<P>) -> bool) -> Option<Guard<'_, State<P>>> {
        let mut state = self.enter();
        state.ask_for_room(Waiter::Sleeper);
        state.windows.attend();
        let done = state.advance();
        state.activity += done as u64;
        if done > 0 {
            self.platform.wake_sleepers();
        }
        (done == 0 && !state.windows.take_news() && !finished(&mut state) && state.may_sleep()).then_some(state)
    }
}

impl Engine {
    /// Makes progress, sleeping when there is none to make, until `finished` or the deadline. Returns which.
    pub(super) fn block(
        &self,
        deadline: Option<Instant>,
        mut finished: impl FnMut(&mut State<System>) -> bool,
    ) -> bool {
        let (mut last_work, mut nap) = (Instant::now(), FIRST_NAP);
        loop {
            let done = self.progress();
            if finished(&mut self.enter()) {
                return true;
            }
            let now = Instant::now();
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            if left.is_zero() {
                return false;
            } else if done > 0 {
                (last_work, nap) = (now, FIRST_NAP);
            } else if now - last_work > SPIN {
                self.nap(nap.min(left), None, &mut finished);
                nap = (nap * 4).min(LONGEST_NAP);
            }
        }
    }

    fn nap(
        &self,
        longest: Duration,
        also: Option<(&AtomicU32, u32)>,
        finished: impl FnOnce(&mut State<System>) -> bool,
    ) {
        let sleeper = self.platform.mailbox.announce_sleeper();
        if let Some(mut state) = self.prepare_to_sleep(finished) {
            state.counters.sleeps += 1;
            let longest = if state.link.shm().may_miss_a_wake_up() { longest.min(FIRST_NAP) } else { longest };
            let longest = if state.tagged.holds_senders_back() { longest.min(LONGEST_ATTENTIVE_NAP) } else { longest };
            drop(state);
            match also {
                Some((word, seen)) => sleeper.sleep_watching(word, seen, longest),
                None => sleeper.sleep(longest),
            }
        }
    }

    /// For a host with a wait loop of its own, which has been polling in vain for `waited`: sleeps until there is work.
    /// `also` is a futex in shared memory that ends the sleep too, with its last value.
    pub fn doze(&self, waited: Duration, longest: Duration, also: Option<(&AtomicU32, u32)>) {
        let has_queued_work = self.enter().has_unfinished_work();
        let longest = if has_queued_work { longest.min(waited.max(FIRST_NAP)) } else { longest };
        self.nap(longest, also, |state| !state.notifiers.kept.is_empty());
    }

    /// Returns how much was done, by any thread, or 0 after a time-out or a wake-up.
    pub fn wait(&self, timeout: Option<Duration>) -> u64 {
        let before = self.enter().activity;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let answered = self.wakes_answered.load(SeqCst);
        self.block(deadline, |state| state.activity != before || self.wakes.load(SeqCst) != answered);
        self.wakes_answered.fetch_max(self.wakes.load(SeqCst), SeqCst);
        self.enter().activity - before
    }

    /// See `State::take_final_report`.
    pub fn wait_for_report(&self, id: Id, timeout: Option<Duration>) -> Result<Option<Report>> {
        let mut outcome = self.enter().tagged.take_report(id).transpose();
        if outcome.is_none() {
            self.block(timeout.and_then(|timeout| Instant::now().checked_add(timeout)), |state| {
                outcome = outcome.take().or_else(|| state.take_final_report(id, self.address.id).transpose());
                outcome.is_some()
            });
        }
        outcome.transpose()
    }

    /// Ends every wait that is under way, or the next one. Safe on any thread and in a signal handler.
    pub fn wake(&self) {
        self.wakes.fetch_add(1, SeqCst);
        self.platform.wake_sleepers();
    }

    /// Waits until the user's earlier work has completed and its callbacks have run.
    pub fn flush(&self, user: User, only: Option<Endpoint>) -> Result<()> {
        let fence = self.enter().fence(user, only)?;
        self.block(None, |state| state.has_passed(fence));
        self.conclude(fence)
    }

    fn conclude(&self, fence: Fence) -> Result<()> {
        let owed = self.enter().events.completions_queued;
        self.block(None, |state| state.events.completions_run >= owed);
        self.enter().take_failure(fence)
    }

    /// Sends what the user has queued, for as long as peers keep taking it, and then drops all that is the user's.
    pub fn dismiss(&self, user: User) -> Result<()> {
        let patience = Duration::from_millis(self.settings.get(Key::LingerMs));
        self.enter().stop_receiving(user);
        let mut outcome = self.finish_tagged(user, patience);
        // Completion callbacks can queue more work.
        loop {
            let fence = self.enter().fence(user, None)?;
            let distance = self.enter().distance_to(fence);
            if !self.block(Some(Instant::now() + patience), |state| state.has_passed(fence)) {
                let mut state = self.enter();
                if state.distance_to(fence) >= distance {
                    let cause = out_of_patience(patience);
                    state.abandon(fence, &cause);
                    outcome = outcome.and(Err(cause));
                }
            }
            outcome = outcome.and(self.conclude(fence));
            let mut state = self.enter();
            if state.has_passed(state.fence(user, None)?) && !state.events.owes_callback_to(user) {
                state.withdraw_callbacks(user);
                state.deregister_all(user);
                break;
            }
        }
        self.await_running_callback();
        outcome
    }

    fn finish_tagged(&self, user: User, patience: Duration) -> Result<()> {
        let distance = || self.enter().tagged.unfinished(user).map(|(_, left)| left).sum::<usize>();
        let (mut before, mut outcome) = (distance(), Ok(()));
        while before > 0 && outcome.is_ok() {
            self.block(Some(Instant::now() + patience), |state| state.tagged.unfinished(user).next().is_none());
            if std::mem::replace(&mut before, distance()) <= before {
                outcome = Err(out_of_patience(patience));
            }
        }
        let mut state = self.enter();
        for (peer, _) in state.tagged.unfinished(user).filter(|&(peer, _)| !state.is_lost(peer)).collect::<Vec<_>>() {
            state.fail_peer(peer.index(), &out_of_patience(patience));
        }
        drop(state);
        // Requests that have ended are still notified.
        self.progress();
        self.forsake(user);
        // Peers may be waiting for the last answers.
        let notes = self.enter().fence(User::ENGINE, None)?;
        if !self.enter().has_passed(notes) {
            self.block(Some(Instant::now() + patience), |state| state.has_passed(notes));
        }
        outcome
    }

    /// Gives an outcome for each address. It takes up to `probe_ms` if there are new hosts among them, however many.
    pub fn add_peers(&self, addresses: &[Address]) -> Vec<Result<Endpoint>> {
        self.add_peers_with(addresses, growing_pause())
    }

    pub fn add_peer(&self, address: &Address) -> Result<Endpoint> {
        self.add_peers(std::slice::from_ref(address)).remove(0)
    }

    /// After the last user has been dismissed: waits until what was sent has arrived, and peers know of the end.
    pub fn close(&self) -> Result<()> {
        let patience = Duration::from_millis(self.settings.get(Key::LingerMs)).max(LEAST_CLOSING_TIME);
        let (deadline, mut pause) = (Instant::now() + patience, growing_pause());
        while !self.enter_and_wake(State::keep_leaving) {
            if Instant::now() > deadline {
                let cause = "a peer did not acknowledge its last data at finalize (see linger_ms)";
                return Err(Status::TimedOut.because(cause));
            }
            pause();
        }
        Ok(())
    }

    /// Another thread may be in a callback that has just been withdrawn. This must not be called from one.
    pub fn await_running_callback(&self) {
        let before = self.enter().callback_edges;
        while before & 1 == 1 && self.enter().callback_edges == before {
            std::thread::sleep(SPIN);
        }
    }
}
