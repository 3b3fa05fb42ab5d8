//! The poll: what is due is taken under the gate, and the host's callbacks run outside it.

use super::{Engine, State};
use crate::base::gate::Guard;
use crate::link::rdma::{Polled, Single};
use crate::link::{Fragment, Lane, Messaging};
use crate::tagged::is_tagged;
use crate::transport::Batch;

/// So that a flood from peers does not keep progress from returning.
const MESSAGES_PER_POLL: usize = 64;

impl State {
    #[inline(always)]
    fn release_single(&mut self, single: Single) {
        self.counters.count_received(1, single.fragment.data.len());
        self.link.active().expect("it came from there").release_single(single);
    }
}

impl Engine {
    /// Does what can be done without waiting, and returns how much that was.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let Some(mut state) = self.gate.try_enter() else { return 0 };
        state.polls += 1;
        let mut done = 0;
        if state.is_delivering() || state.has_chores_on_this_host() {
            (state, done) = self.do_chores(state);
        } else if let Some(rdma) = state.link.awake() {
            match rdma.poll_for_single() {
                Polled::NoChores => {}
                Polled::Chores => (state, done) = self.do_chores(state),
                Polled::Single(single) => {
                    (state, done) = (self.deliver_single(state, single), 1);
                    if !state.link.shm.has_fragment(Lane::Messages) {
                        return self.end_poll(state, done);
                    }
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
    fn end_poll(&self, mut state: Guard<'_, State>, done: usize) -> usize {
        if done == 0 {
            state.link.use_idle_moment();
        } else {
            state.activity += done as u64;
            self.mailbox.wake_sleepers();
        }
        done
    }

    #[inline(always)]
    fn deliver_single<'a>(&'a self, mut state: Guard<'a, State>, single: Single) -> Guard<'a, State> {
        let (from, Fragment { tag, data, .. }) = (state.endpoint_of(single.fragment.peer), single.fragment);
        if is_tagged(tag) {
            state.arrive_apart(from, tag, data);
            state.release_single(single);
            return self.notify(state);
        }
        let batch = Batch::of(from, single.fragment);
        state = self.call_receiver(state, &batch);
        state.release_single(single);
        state
    }

    #[inline(always)]
    fn deliver_unbatched<'a>(&'a self, mut state: Guard<'a, State>, batch: &Batch) -> Guard<'a, State> {
        let len = batch.messages[0].len();
        state = self.call_receiver(state, batch);
        // A single message is often answered in kind, about as soon as this hint can take effect.
        state.link.expect_to_send(batch.endpoint.index(), Lane::Messages, len);
        state.release_messages(1, len);
        state
    }

    #[inline(always)]
    fn call_receiver<'a>(&'a self, mut state: Guard<'a, State>, batch: &Batch) -> Guard<'a, State> {
        match state.receiver_of(batch) {
            Some(receiver) => self.outside(state, || receiver.call(batch)),
            None => state,
        }
    }

    /// Messages that have piled up cost one pass through the gate for each batch.
    #[inline(never)]
    pub(super) fn deliver_in_batches<'a>(
        &'a self,
        mut state: Guard<'a, State>,
        batch: &mut Batch,
        mut done: usize,
    ) -> (Guard<'a, State>, usize) {
        let enough = done + MESSAGES_PER_POLL;
        loop {
            state.link.receive_alike(Lane::Messages, batch.tag, &mut batch.messages);
            let count = batch.messages.len();
            if is_tagged(batch.tag) {
                let State { tagged, transport, .. } = &mut *state;
                batch.messages.iter().for_each(|&bytes| tagged.arrive(transport, batch.endpoint, batch.tag, bytes));
                batch.delivered.set(count);
            }
            while batch.delivered.get() < count
                && let Some(receiver) = state.receiver_of(batch)
            {
                state = self.outside(state, || receiver.call(batch));
            }
            state.release_messages(count, batch.messages.iter().map(|message| message.len()).sum());
            done += count;
            if done >= enough || !state.next_message(batch) {
                return (self.notify(state), done);
            }
        }
    }

    /// Tells the owners of tagged requests that have ended, all in one pass through the gate.
    #[inline(always)]
    fn notify<'a>(&'a self, mut state: Guard<'a, State>) -> Guard<'a, State> {
        if !state.tagged.notifications.is_empty() {
            let spare = std::mem::take(&mut state.spare_notifications);
            let mut due = std::mem::replace(&mut state.tagged.notifications, spare);
            let notifier = state.notifier;
            // No fragment is in hand, so progress from inside may deliver, as a blocking send there needs.
            drop(state);
            notifier(&due);
            state = self.enter();
            due.clear();
            state.spare_notifications = due;
        }
        state
    }

    #[inline(never)]
    fn do_chores<'a>(&'a self, mut state: Guard<'a, State>) -> (Guard<'a, State>, usize) {
        let State { tagged, transport, .. } = &mut *state;
        let mut done = tagged.note_host_poll(transport) + state.advance();
        if state.is_delivering() {
            return (state, done);
        }
        // Errors first, as they explain the failed completions.
        while let Some(error) = state.next_error() {
            state = self.outside(state, || error.run());
            done += 1;
        }
        // Only those that wait now: a callback that sends again must not keep this going for ever.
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
    fn outside<'a>(&'a self, mut state: Guard<'a, State>, callback: impl FnOnce()) -> Guard<'a, State> {
        state.callback_edges += 1;
        drop(state);
        callback();
        let mut state = self.enter();
        state.callback_edges += 1;
        state
    }
}
