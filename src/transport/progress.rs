//! The poll: what is due is taken under the gate, and the host's callbacks run outside it.

use super::engine::{Engine, State};
use super::events::ReceiveCallback;
use super::{Received, User};
use crate::base::error::Result;
use crate::base::gate::Guard;
use crate::link::{Lane, Link};
use std::sync::atomic::Ordering::Relaxed;

/// So that a flood from peers does not keep progress from returning.
const MESSAGES_PER_POLL: usize = 64;
/// Messages that have piled up are handed over in batches, with one pass through the gate for each.
const MESSAGES_PER_BATCH: usize = 16;

impl Engine {
    /// Does what can be done without waiting, and returns how much that was.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let Some(mut state) = self.gate.try_enter() else { return 0 };
        state.polls += 1;
        let mut done = 0;
        if state.has_chores() {
            (state, done) = self.do_chores(state);
        }
        if !state.is_delivering()
            && let Some(message) = state.next_message()
        {
            if state.link.is_drained(Lane::Messages) {
                (state, done) = (self.deliver_alone(state, message), done + 1);
            } else {
                (state, done) = self.deliver_in_batches(state, message, done);
            }
        }
        if done == 0 {
            state.link.use_idle_moment();
        } else {
            state.activity += done as u64;
            self.mailbox.wake_sleepers();
        }
        done
    }

    #[inline(always)]
    fn deliver_alone<'a>(&'a self, mut state: Guard<'a, State>, message: Received) -> Guard<'a, State> {
        if let Some(receiver) = state.receiver_of(message) {
            state = self.outside(state, || receiver.call(message));
        }
        // A lone message is often answered in kind, about as soon as this hint can take effect.
        state.link.expect_to_send(message.endpoint.index(), Lane::Messages, message.data.len());
        state.release_messages(1, message.data.len());
        state
    }

    #[inline(never)]
    fn deliver_in_batches<'a>(
        &'a self,
        mut state: Guard<'a, State>,
        mut first: Received,
        mut done: usize,
    ) -> (Guard<'a, State>, usize) {
        let enough = done + MESSAGES_PER_POLL;
        loop {
            let (mut batch, mut count, mut bytes) = ([first.data; MESSAGES_PER_BATCH], 1, first.data.len());
            while count < batch.len()
                && let Some(data) = state.link.receive_alike(Lane::Messages, first.tag)
            {
                batch[count] = data;
                (count, bytes) = (count + 1, bytes + data.len());
            }
            let mut waiting = batch[..count].iter();
            while waiting.len() > 0
                && let Some(receiver) = state.receiver_of(first)
            {
                let edition = self.receivers_edition.load(Relaxed);
                state = self.outside(state, || {
                    for &data in waiting.by_ref() {
                        receiver.call(Received { data, ..first });
                        if self.receivers_edition.load(Relaxed) != edition {
                            break;
                        }
                    }
                });
            }
            state.release_messages(count, bytes);
            done += count;
            let Some(next) = (done < enough).then(|| state.next_message()).flatten() else { return (state, done) };
            first = next;
        }
    }

    /// `None` removes the receiver. It is not called again, even for messages that are being delivered.
    pub fn set_receiver(&self, user: User, tag: u16, callback: Option<ReceiveCallback>) -> Result<()> {
        let mut state = self.enter();
        self.receivers_edition.fetch_add(1, Relaxed);
        state.set_receiver(user, tag, callback)
    }

    #[inline(never)]
    fn do_chores<'a>(&'a self, mut state: Guard<'a, State>) -> (Guard<'a, State>, usize) {
        let mut done = state.advance();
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
                state = self.outside(state, || callback.call(finished.outcome));
            }
            state.settle(finished.disposal);
            done += 1;
        }
        (state, done)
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
