//! The poll: what is due is taken under the gate, and the host's callbacks run outside it.

use super::{Engine, Notification, Platform, State};
use crate::base::gate::Guard;
use crate::link::router::Routable;
use crate::link::{Fragment, Lane, Messaging, Polled};
use crate::tagged::{HEADED, Notify, Report, is_tagged};
use crate::transport::{Batch, User};
use std::sync::atomic::Ordering::Relaxed;

/// A poll delivers about this many messages at most, so that it returns even during a flood.
const MESSAGES_PER_POLL: usize = 64;

/// What `glance` has found.
pub enum Glance {
    Idle,
    /// One of the user's receives has ended. Its notifier does not hear of that.
    Ended(Notify, Report),
    /// The caller must call `progress`.
    Busy,
}

impl<P: Platform> Engine<P> {
    /// Whether `glance` is worth calling.
    #[inline(always)]
    pub fn is_between_hosts(&self) -> bool {
        self.is_between_hosts.load(Relaxed)
    }

    /// A poll for the two commonest cases of a job on several hosts: nothing has come, or one short message has come from
    /// another host for a posted receive.
    #[inline(always)]
    pub fn glance(&self, user: &User) -> Glance {
        let Some(mut guard) = self.gate.enter_if_free() else { return Glance::Busy };
        let state = &mut *guard;
        state.polls += 1;
        if state.is_delivering() | state.tagged.has_chores() | state.windows.has_unfinished_work() | !state.is_at_rest()
        {
            return Glance::Busy;
        }
        match state.link.poll_between_hosts() {
            Polled::Idle => Glance::Idle,
            Polled::NoChores | Polled::Chores => Glance::Busy,
            Polled::Single(fragment, receipt) if fragment.tag == HEADED => {
                let from = state.endpoint_of(fragment.peer);
                state.counters.count_received(1, fragment.data.len());
                let ended = state.tagged.arrive_for(Some(*user), &mut state.transport, from, HEADED, fragment.data);
                state.link.release_single(receipt);
                state.activity += 1;
                ended.map_or(Glance::Busy, |(notify, report)| Glance::Ended(notify, report))
            }
            Polled::Single(Fragment { peer, tag, data }, receipt) => {
                self.deliver_single_apart(guard, Fragment { peer, tag, data }, receipt);
                Glance::Busy
            }
        }
    }

    #[inline(never)]
    fn deliver_single_apart(
        &self,
        state: Guard<'_, State<P>>,
        fragment: Fragment,
        receipt: <P::Links as Routable>::Receipt,
    ) {
        let (state, _) = self.deliver_single(state, fragment, receipt);
        self.end_poll(state, 1);
    }

    /// Does what can be done without waiting, and returns how much that was.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let Some(mut state) = self.gate.try_enter() else { return 0 };
        state.polls += 1;
        let mut done = 0;
        let is_busy = state.is_delivering() || state.has_queued_work();
        match if is_busy { Polled::Chores } else { state.link.poll_for_single() } {
            Polled::Idle | Polled::NoChores => {}
            Polled::Chores => (state, done) = self.do_chores(state),
            Polled::Single(fragment, receipt) => {
                let others_have_messages;
                ((state, others_have_messages), done) = (self.deliver_single(state, fragment, receipt), 1);
                if !others_have_messages {
                    return self.end_poll(state, done);
                }
            }
        }
        let mut batch = Batch::default();
        if !state.is_delivering() && state.next_message(&mut batch) {
            if !is_tagged(batch.tag) && state.link.is_drained(Lane::Messages) {
                (state, done) = (self.deliver_unbatched(state, &batch), done + 1);
            } else {
                (state, done) = self.deliver_in_batches(state, &mut batch, done);
            }
        }
        self.end_poll(state, done)
    }

    #[inline(always)]
    fn end_poll(&self, mut state: Guard<'_, State<P>>, done: usize) -> usize {
        if done == 0 {
            state.link.use_idle_moment();
        } else {
            state.activity += done as u64;
            self.platform.wake_sleepers();
        }
        done
    }

    /// Also returns whether another link has a message waiting.
    #[inline(always)]
    fn deliver_single<'a>(
        &'a self,
        mut state: Guard<'a, State<P>>,
        fragment: Fragment,
        receipt: <P::Links as Routable>::Receipt,
    ) -> (Guard<'a, State<P>>, bool) {
        let from = state.endpoint_of(fragment.peer);
        state.counters.count_received(1, fragment.data.len());
        if is_tagged(fragment.tag) {
            state.arrive_apart(from, fragment.tag, fragment.data);
            let others_have_messages = state.link.release_single(receipt);
            return (self.notify(state), others_have_messages);
        }
        state = self.call_receiver(state, &Batch::of(from, fragment));
        let others_have_messages = state.link.release_single(receipt);
        (state, others_have_messages)
    }

    #[inline(always)]
    fn deliver_unbatched<'a>(&'a self, mut state: Guard<'a, State<P>>, batch: &Batch) -> Guard<'a, State<P>> {
        let len = batch.messages[0].len();
        state = self.call_receiver(state, batch);
        // A single message is often answered in kind, about as soon as this hint can take effect.
        state.link.expect_to_send(batch.endpoint.index(), Lane::Messages, len);
        state.release_messages(1, len);
        state
    }

    #[inline(always)]
    fn call_receiver<'a>(&'a self, mut state: Guard<'a, State<P>>, batch: &Batch) -> Guard<'a, State<P>> {
        match state.receiver_of(batch) {
            Some(receiver) => self.outside(state, || receiver.call(batch)),
            None => state,
        }
    }

    /// Messages that have piled up cost one pass through the gate for each batch.
    #[inline(never)]
    pub(super) fn deliver_in_batches<'a>(
        &'a self,
        mut state: Guard<'a, State<P>>,
        batch: &mut Batch,
        mut done: usize,
    ) -> (Guard<'a, State<P>>, usize) {
        let enough = done + MESSAGES_PER_POLL;
        loop {
            // A look behind the last message misses the cache, as the sender has claimed that slot. So a host whose
            // last receive ends gets the news first, and the rest at its next poll.
            let may_be_last = is_tagged(batch.tag) && state.tagged.has_one_receive();
            if !may_be_last {
                state.link.receive_alike(Lane::Messages, batch.tag, &mut batch.messages);
            }
            let (count, mut bytes) = (batch.messages.len(), 0);
            if is_tagged(batch.tag) {
                let State { tagged, transport, .. } = &mut *state;
                for &message in &batch.messages {
                    tagged.arrive(transport, batch.endpoint, batch.tag, message);
                    bytes += message.len();
                }
            } else {
                while batch.delivered.get() < count
                    && let Some(receiver) = state.receiver_of(batch)
                {
                    state = self.outside(state, || receiver.call(batch));
                }
                bytes = batch.messages.iter().map(|message| message.len()).sum();
            }
            state.release_messages(count, bytes);
            done += count;
            let is_satisfied = !state.tagged.has_receives() && !state.tagged.notifications.is_empty();
            if done >= enough || is_satisfied || !state.next_message(batch) {
                return (self.notify(state), done);
            }
        }
    }

    /// Tells the owners of tagged requests that have ended, all in one pass through the gate.
    #[inline(always)]
    fn notify<'a>(&'a self, mut state: Guard<'a, State<P>>) -> Guard<'a, State<P>> {
        if !state.tagged.notifications.is_empty() {
            let spare = std::mem::take(&mut state.notifiers.spare);
            let mut due = std::mem::replace(&mut state.tagged.notifications, spare);
            let notifier = state.notifiers.sole();
            // No fragment is in hand, so progress from inside may deliver, as a blocking send there needs.
            drop(state);
            notifier.map_or_else(|| self.notify_each_user(&due), |notifier| notifier(&due));
            state = self.enter();
            due.clear();
            state.notifiers.spare = due;
        }
        state
    }

    #[inline(never)]
    fn notify_each_user(&self, due: &[Notification]) {
        for run in due.chunk_by(|one, next| one.0 == next.0) {
            let notifier = self.enter().notifiers.sort_out(run);
            notifier.into_iter().for_each(|notifier| notifier(run));
        }
    }

    #[inline(never)]
    fn do_chores<'a>(&'a self, mut state: Guard<'a, State<P>>) -> (Guard<'a, State<P>>, usize) {
        let State { tagged, transport, .. } = &mut *state;
        let mut done = tagged.note_host_poll(transport) + state.advance();
        if state.is_delivering() {
            return (state, done);
        }
        // Errors come first, as they explain the failed completions.
        while let Some(error) = state.next_error() {
            state = self.outside(state, || error.run());
            done += 1;
        }
        // Only the completions that wait now are run: a callback that sends again must not keep this going for ever.
        for _ in 0..state.events.completions_waiting() {
            let Some(finished) = state.next_completion() else { break };
            if let Some(callback) = &finished.completion.callback {
                state = self.outside(state, || callback.call(&finished.outcome));
            }
            state.settle(finished.disposal);
            done += 1;
        }
        done += state.tagged.notifications.len();
        (self.notify(state), done)
    }

    #[inline(always)]
    fn outside<'a>(&'a self, mut state: Guard<'a, State<P>>, callback: impl FnOnce()) -> Guard<'a, State<P>> {
        state.callback_edges += 1;
        drop(state);
        callback();
        let mut state = self.enter();
        state.callback_edges += 1;
        state
    }
}
