//! Polling for a host that reads its completions from queues, and so takes its notifications instead of being called.

use super::{Engine, Glance, Notification, Platform};
use crate::link::{Lane, Messaging};
use crate::tagged::{HEADED, Tag};
use crate::transport::{Batch, User};

/// Two counts that only ever rise.
#[derive(Clone, Copy, Default)]
pub struct Levels {
    pub activity: u64,
    pub unexpected_messages: u64,
}

impl<P: Platform> Engine<P> {
    /// From now on the user's notifications wait for `collect`. One host collects those of all such users.
    pub fn keep_notifications(&self, user: User) {
        self.enter().notifiers.keep_for(user);
    }

    /// Lets a completion callback leave its outcome for `collect`.
    pub fn keep_notification(&self, notification: Notification) {
        self.enter().notifiers.kept.push(notification);
    }

    /// Swaps an empty list for the notifications that wait.
    #[inline(always)]
    pub fn collect(&self, into: &mut Vec<Notification>) -> Levels {
        let mut state = self.enter();
        if !state.notifiers.kept.is_empty() {
            std::mem::swap(into, &mut state.notifiers.kept);
        }
        Levels { activity: state.activity, unexpected_messages: state.counters.unexpected_messages }
    }

    /// As `glance`, for a job on one host. It looks no further than the first message.
    #[inline(always)]
    pub fn glance_at_this_host(&self, user: User) -> Glance {
        let Some(mut guard) = self.gate.enter_if_free() else { return Glance::Busy };
        let state = &mut *guard;
        state.polls += 1;
        if state.is_delivering() || state.has_chores() {
            return Glance::Busy;
        }
        let Some(fragment) = state.link.receive(Lane::Messages) else {
            state.link.use_idle_moment();
            return Glance::Idle;
        };
        let from = state.endpoint_of(fragment.peer);
        state.activity += 1;
        if fragment.tag != HEADED {
            self.deliver_in_batches(guard, &mut Batch::of(from, fragment), 0);
            return Glance::Busy;
        }
        let ended = state.tagged.arrive_for(Some(user), &mut state.transport, from, HEADED, fragment.data);
        state.link.expect_to_send(fragment.peer, Lane::Messages, fragment.data.len());
        state.release_messages(1, fragment.data.len());
        ended.map_or(Glance::Busy, |(notify, report)| Glance::Ended(notify, report))
    }

    /// Whether a message with such a tag has become unexpected since `Levels` gave this count. It may err towards yes.
    pub fn has_become_unexpected(&self, since: u64, is_wanted: impl Fn(Tag) -> bool) -> bool {
        let state = self.enter();
        state.tagged.is_among_the_newest((state.counters.unexpected_messages - since) as usize, is_wanted)
    }
}
