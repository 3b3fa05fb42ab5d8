//! What is owed to the host: completions, received fragments and errors. The engine runs them outside the gate.

use super::endpoint::Endpoint;
use super::{FIRST_TRANSFER, Transport, User};
use crate::base::callback::Callback;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::pool::{Block, Holder};
use crate::link::{Fragment, Lane, Link, Run, TAGS};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

/// Messages from one peer with one tag, which are handed over together.
#[derive(Default)]
pub struct Batch {
    pub endpoint: Endpoint,
    pub tag: u16,
    pub messages: Run,
    /// How many messages the callback has handled. If it stops early, the tag's callback is looked up again for the
    /// rest.
    pub delivered: Cell<usize>,
}

impl Batch {
    #[inline(always)]
    pub fn of(endpoint: Endpoint, fragment: Fragment) -> Self {
        let mut batch = Self::default();
        batch.restart(endpoint, fragment);
        batch
    }

    #[inline(always)]
    pub fn restart(&mut self, endpoint: Endpoint, Fragment { tag, data, .. }: Fragment) {
        (self.endpoint, self.tag, self.delivered) = (endpoint, tag, Cell::new(0));
        self.messages.clear();
        self.messages.push(data);
    }
}

/// An event for the tagged layer, which handles it inside the gate: one of its gets has ended, or a peer is lost.
#[derive(Clone, Copy)]
pub enum News {
    Ended(usize, Status),
    Lost(Endpoint),
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub endpoint: Endpoint,
    pub status: Status,
}

/// Whom to tell when a send or an operation ends.
#[derive(Clone, Copy)]
pub struct Completion {
    pub user: User,
    pub callback: Option<Callback<Outcome, 6>>,
}

pub type ReceiveCallback = Callback<Batch, 2>;
pub type ErrorHandler = Arc<dyn Fn(Option<Endpoint>, &Error) + Send + Sync>;

/// What becomes of a send's block.
#[derive(Clone, Copy)]
pub enum Disposal {
    Nothing,
    ToHost(Block),
    ToPool(Block),
}

pub struct Finished {
    pub completion: Completion,
    pub outcome: Outcome,
    pub disposal: Disposal,
}

#[derive(Clone, Copy)]
enum Receiver {
    Missing,
    /// Fragments are dropped silently, because their user has left or the missing callback has already been reported.
    Discard,
    Host(User, ReceiveCallback),
}

/// The receiver of each tag.
struct Receivers(Box<[Receiver; TAGS]>);

impl Default for Receivers {
    fn default() -> Self {
        Self(Box::new([Receiver::Missing; TAGS]))
    }
}

#[derive(Default)]
pub struct Events {
    finished: VecDeque<Finished>,
    errors: VecDeque<(Option<Endpoint>, Error)>,
    receivers: Receivers,
    error_handlers: Vec<(User, ErrorHandler)>,
    /// For each user and peer, the first failure since the last flush.
    pub failures: Vec<(User, Outcome)>,
    pub news: Vec<News>,
    /// The numbers of the transfers of windows that have ended.
    pub ended_transfers: Vec<(usize, Status)>,
    pub warnings: Vec<String>,
    pub changes: Vec<String>,
    pub completions_queued: u64,
    pub completions_run: u64,
    /// How many one-sided operations are queued, for all peers together.
    pub operations: usize,
}

impl Events {
    #[inline]
    pub fn finish(&mut self, completion: Completion, outcome: Outcome, disposal: Disposal) {
        if let Some(number) = completion.user.0.checked_sub(User::LAST + 1) {
            return match (number as usize).checked_sub(FIRST_TRANSFER) {
                Some(number) => self.ended_transfers.push((number, outcome.status)),
                None => self.news.push(News::Ended(number as usize, outcome.status)),
            };
        } else if outcome.status != Status::Ok && completion.user != User::ENGINE {
            self.note_failure(completion.user, outcome);
        }
        if completion.callback.is_some() || !matches!(disposal, Disposal::Nothing) {
            self.finished.push_back(Finished { completion, outcome, disposal });
            self.completions_queued += 1;
        }
    }

    /// Has the callback run, for work that the transport has had no part in.
    pub fn call_back(&mut self, completion: Completion) {
        self.finish(completion, Outcome { endpoint: Endpoint::default(), status: Status::Ok }, Disposal::Nothing);
    }

    #[inline(always)]
    pub fn finish_operation(&mut self, completion: Completion, outcome: Outcome) {
        self.operations -= 1;
        self.finish(completion, outcome, Disposal::Nothing);
    }

    #[cold]
    fn note_failure(&mut self, user: User, outcome: Outcome) {
        if !self.failures.iter().any(|(whose, earlier)| (*whose, earlier.endpoint) == (user, outcome.endpoint)) {
            self.failures.push((user, outcome));
        }
    }

    pub fn report(&mut self, endpoint: Option<Endpoint>, error: Error) {
        self.errors.push_back((endpoint, error));
    }

    #[inline(always)]
    pub fn are_waiting(&self) -> bool {
        self.finished.len() | self.errors.len() | self.news.len() != 0
    }

    pub fn owes_callback_to(&self, user: User) -> bool {
        self.finished.iter().any(|Finished { completion, .. }| completion.user == user && completion.callback.is_some())
    }

    pub fn completions_waiting(&self) -> usize {
        self.finished.len()
    }
}

pub struct ErrorEvent {
    handlers: Vec<ErrorHandler>,
    endpoint: Option<Endpoint>,
    pub error: Error,
}

impl ErrorEvent {
    pub fn run(self) {
        if self.handlers.is_empty() {
            tell_user(&self.error);
        }
        self.handlers.iter().for_each(|handler| handler(self.endpoint, &self.error));
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// Returns whether it replaced a callback, as does `set_error_handler`.
    pub fn set_receiver(&mut self, user: User, tag: u16, callback: Option<ReceiveCallback>) -> Result<bool> {
        let receiver = &mut self.events.receivers.0[usize::from(tag)];
        if matches!(receiver, Receiver::Host(owner, _) if *owner != user) {
            return Err(Status::Invalid.because(format!("tag {tag} belongs to another user of the engine")));
        }
        let new = callback.map_or(Receiver::Missing, |callback| Receiver::Host(user, callback));
        Ok(matches!(std::mem::replace(receiver, new), Receiver::Host(..)))
    }

    pub fn set_error_handler(&mut self, user: User, handler: Option<ErrorHandler>) -> bool {
        let replaced = self.events.error_handlers.extract_if(.., |(owner, _)| *owner == user).count() > 0;
        self.events.error_handlers.extend(handler.map(|handler| (user, handler)));
        replaced
    }

    /// From now on, fragments for the user's tags are dropped.
    pub fn stop_receiving(&mut self, user: User) {
        for receiver in self.events.receivers.0.iter_mut() {
            if matches!(receiver, Receiver::Host(owner, _) if *owner == user) {
                *receiver = Receiver::Discard;
            }
        }
    }

    /// No completion or error callback of the user's is handed out after this. Its queued work still goes.
    pub fn withdraw_callbacks(&mut self, user: User) {
        self.set_error_handler(user, None);
        let withdraw = |completion: &mut Completion| {
            if completion.user == user {
                completion.callback = None;
            }
        };
        self.events.finished.iter_mut().for_each(|finished| withdraw(&mut finished.completion));
        for &peer in &self.busy {
            let work = self.peers[peer].work();
            work.backlog.iter_mut().for_each(|queued| withdraw(&mut queued.outgoing.completion));
            work.origin.operations.iter_mut().for_each(|operation| withdraw(&mut operation.request.completion));
        }
    }

    /// `settle` must follow the callback.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Finished> {
        let finished = self.events.finished.pop_front()?;
        if let Disposal::ToHost(block) = finished.disposal {
            block.hand_to(Holder::Host);
        }
        Some(finished)
    }

    #[inline(always)]
    pub fn settle(&mut self, disposal: Disposal) {
        self.events.completions_run += 1;
        self.dispose(disposal);
    }

    #[inline(always)]
    pub(super) fn dispose(&mut self, disposal: Disposal) {
        if let Disposal::ToPool(block) = disposal {
            self.pool.give_back(block);
        }
    }

    /// Refills the batch with the next message, if there is one. `release_messages` must follow.
    #[inline(always)]
    pub fn next_message(&mut self, batch: &mut Batch) -> bool {
        let Some(fragment) = self.link.receive(Lane::Messages) else { return false };
        batch.restart(self.endpoint_of(fragment.peer), fragment);
        true
    }

    #[inline(always)]
    pub fn receiver_of(&mut self, &Batch { endpoint, tag, .. }: &Batch) -> Option<ReceiveCallback> {
        match self.events.receivers.0[usize::from(tag) % TAGS] {
            Receiver::Host(_, callback) => Some(callback),
            _ => {
                self.drop_messages(endpoint, tag);
                None
            }
        }
    }

    #[cold]
    fn drop_messages(&mut self, endpoint: Endpoint, tag: u16) {
        if let Receiver::Missing = std::mem::replace(&mut self.events.receivers.0[usize::from(tag)], Receiver::Discard)
        {
            let sender = &self.peers[endpoint.index()].address;
            let cause = format!("dropping fragments with tag {tag}, first from {sender}: it has no receive callback");
            self.events.report(Some(endpoint), Status::NoReceiver.because(cause));
        }
    }

    #[inline(always)]
    pub fn release_messages(&mut self, count: usize, bytes: usize) {
        self.counters.count_received(count, bytes);
        self.link.release(Lane::Messages);
    }

    #[inline(always)]
    pub fn next_error(&mut self) -> Option<ErrorEvent> {
        let (endpoint, error) = self.events.errors.front()?;
        // The messages that a peer sent are delivered before its death is reported.
        if error.status() == Status::PeerLost && endpoint.is_some_and(|each| self.link.holds_message_from(each.index()))
        {
            return None;
        }
        let (endpoint, error) = self.events.errors.pop_front()?;
        let handlers = self.events.error_handlers.iter().map(|(_, handler)| handler.clone()).collect();
        Some(ErrorEvent { handlers, endpoint, error })
    }
}
