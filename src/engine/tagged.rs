//! Tagged messages. Unless a call is described here, `Tagged` describes it under the same name.

use super::notifiers::Notifier;
use super::{Engine, Platform, State};
use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::router::Routable;
use crate::link::{Fragment, Lane, Messaging};
use crate::memory::Accelerator;
use crate::tagged::{
    Envelope, HEADED, Id, Limits, Message, Owner, Pattern, Report, Started, Tag, is_tagged, read_whole,
};
use crate::transport::{Batch, Endpoint, User};
use std::sync::atomic::Ordering::Relaxed;

/// Other threads wait while a receive polls, so it opens the gate this often.
const POLLS_PER_ENTRY: usize = 32;

impl<P: Platform> State<P> {
    /// Matching runs no callback, so the service thread can do it. Returns whether there was a fragment for it.
    pub(super) fn take_tagged_fragment(&mut self) -> bool {
        let may_take = !self.is_delivering() && !self.tagged.is_flooded();
        let next = may_take.then(|| self.transport.link.receive_message_if(is_tagged)).flatten();
        let Some(Fragment { peer, tag, data }) = next else { return false };
        self.arrive_apart(self.endpoint_of(peer), tag, data);
        self.release_messages(1, data.len());
        true
    }

    /// As `Tagged::take_report`, but a receive from any source fails if a peer has died and no other is left.
    pub(super) fn take_final_report(&mut self, id: Id, own_id: u64) -> Result<Option<Report>> {
        // Unfinished work may be a message that the engine is sending to itself.
        if self.counters.peers_lost > 0 && self.is_alone(own_id) && !self.has_unfinished_work() {
            self.tagged.fail_open_receive(id, || self.transport.take_death());
        }
        self.tagged.take_report(id)
    }

    #[inline(never)]
    pub(super) fn arrive_apart(&mut self, from: Endpoint, tag: u16, data: Span) {
        self.tagged.arrive(&mut self.transport, from, tag, data);
    }
}

impl<P: Platform> Engine<P> {
    /// A user must have a notifier before it starts a request that asks for notification.
    pub fn set_notifier(&self, user: User, notifier: Notifier) {
        self.enter().notifiers.set(user, Some(notifier));
    }

    /// Forgets the user's requests, its notifier, and the notifications that it has not had yet.
    pub fn forsake(&self, user: User) {
        self.enter_and_wake(|State { tagged, transport, notifiers, .. }| {
            tagged.forsake(transport, user);
            tagged.notifications.retain(|&(owner, ..)| owner != user);
            notifiers.set(user, None);
        });
    }

    pub fn limits(&self, peer: Endpoint) -> Result<Limits> {
        let state = self.enter();
        state.check_endpoint(peer).map(|()| state.tagged.limits_on_link(&state.transport, peer))
    }

    pub fn expect_senders(&self, count: usize) {
        self.enter().tagged.expect_senders(count);
    }

    pub fn set_accelerator(&self, accelerator: Box<dyn Accelerator>) -> Result<()> {
        self.enter().tagged.set_accelerator(accelerator).inspect(|()| self.has_accelerator.store(true, Relaxed))
    }

    #[inline(always)]
    pub fn is_on_device(&self, memory: Span) -> bool {
        #[inline(never)]
        fn ask(engine: &Engine<impl Platform>, memory: Span) -> bool {
            engine.enter().tagged.is_on_device(memory)
        }
        self.has_accelerator() && ask(self, memory)
    }

    #[inline(always)]
    pub fn has_accelerator(&self) -> bool {
        self.has_accelerator.load(Relaxed)
    }

    #[inline(always)]
    pub fn send_whole(&self, Message { to, tag, data, .. }: Message) -> Result<bool> {
        let state = &mut *self.enter();
        state.tagged.send_whole(&mut state.transport, to, tag, data)
    }

    #[inline(always)]
    pub fn send_tiny<const REMOTE: bool>(&self, to: Endpoint, tag: Tag, data: Span) -> bool {
        // Without the mutex there is less to keep in registers, and a caller that is refused has a slower way.
        let Some(mut guard) = (if REMOTE { self.gate.enter_if_free() } else { Some(self.enter()) }) else {
            return false;
        };
        let state = &mut *guard;
        state.tagged.send_tiny::<REMOTE>(&mut state.transport, to, tag, data)
    }

    #[inline(never)]
    pub fn send_tagged(&self, message: Message, owner: Owner) -> Result<Started> {
        self.enter_and_wake(|state| state.tagged.send(&mut state.transport, message, owner))
    }

    #[inline(always)]
    pub fn receive(&self, pattern: Pattern, buffer: Buffer, owner: Owner) -> Result<Started> {
        self.enter_and_wake(
            #[inline(always)]
            |state| state.tagged.receive(&mut state.transport, pattern, buffer, owner),
        )
    }

    pub fn probe(&self, pattern: &Pattern, claims: bool) -> Option<(Envelope, Id)> {
        self.enter().tagged.probe(pattern, claims)
    }

    pub fn receive_claimed(&self, message: Id, buffer: Buffer, owner: Owner) -> Result<Started> {
        self.enter_and_wake(|state| state.tagged.receive_claimed(&mut state.transport, message, buffer, owner))
    }

    pub fn discard(&self, pattern: &Pattern) {
        self.enter_and_wake(|state| state.tagged.discard(&mut state.transport, pattern));
    }

    pub fn refuse(&self, pattern: &Pattern) {
        self.enter_and_wake(|state| state.tagged.refuse(&mut state.transport, pattern));
    }

    pub fn accept(&self, pattern: &Pattern) {
        self.enter().tagged.accept(pattern);
    }

    pub fn cancel(&self, id: Id) -> Result<bool> {
        self.enter_and_wake(|state| state.tagged.cancel(id))
    }

    #[inline(always)]
    pub fn take_report(&self, id: Id) -> Result<Option<Report>> {
        self.enter().tagged.take_report(id)
    }

    /// See `State::take_final_report`.
    pub fn take_final_report(&self, id: Id) -> Result<Option<Report>> {
        self.enter().take_final_report(id, self.address.id)
    }

    #[inline]
    pub fn keep_report(&self, user: User, report: Report) -> Id {
        self.enter().tagged.keep_report(user, report)
    }

    /// Receives without posting, if within so many polls the next thing to happen is a whole message that matches.
    #[inline(always)]
    pub fn receive_soon(&self, pattern: &Pattern, buffer: Span, mut polls: usize) -> Option<Report> {
        loop {
            let mut guard =
                self.gate.try_enter().filter(|state| state.tagged.has_no_rival() && !state.is_delivering())?;
            let state = &mut *guard;
            state.polls += 1;
            loop {
                if state.has_chores() {
                    return None;
                }
                let Some(fragment) = state.link.receive(Lane::Messages) else {
                    state.link.use_idle_moment();
                    polls = polls.checked_sub(1).filter(|&left| left > 0)?;
                    if polls.is_multiple_of(POLLS_PER_ENTRY) { break } else { continue }
                };
                let peer = state.endpoint_of(fragment.peer);
                let whole = (fragment.tag == HEADED).then(|| read_whole(fragment.data)).flatten();
                let Some((tag, data)) = whole.filter(|&(tag, _)| pattern.matches(tag, peer)) else {
                    self.deliver_in_batches(guard, &mut Batch::of(peer, fragment), 0).0.activity += 1;
                    self.platform.wake_sleepers();
                    return None;
                };
                let report = state.tagged.deliver_whole(
                    &mut state.transport,
                    Envelope { tag, peer, len: data.len() },
                    data,
                    buffer.into(),
                );
                state.link.expect_to_send(fragment.peer, Lane::Messages, fragment.data.len());
                state.release_messages(1, fragment.data.len());
                return Some(report);
            }
        }
    }
}
