//! The origin's side of one-sided operations: issuing them in order, and ending them as replies and notices come.

use super::operation::{Operation, Step, Way};
use super::race::{Load, Race};
use super::wire::Reply;
use super::{Action, COPIED_PER_POLL, WINDOW};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::link::{Lane, Link, PeerIndex, Ticket};
use crate::transport::Transport;
use crate::transport::endpoint::Endpoint;
use crate::transport::events::{Events, Outcome};
use crate::transport::nudge::Nudge;
use std::collections::VecDeque;
use std::time::Duration;

const STEPS_PER_PUMP: usize = 64;

/// The operation that is being timed; see `race.rs`.
pub(super) struct Timing {
    pub ticket: Ticket,
    pub load: Load,
    pub started: Duration,
}

#[derive(Default)]
pub struct Origin {
    /// The queued operations, oldest first. The first `issued` of them are under way.
    pub operations: VecDeque<Operation>,
    pub(super) issued: usize,
    /// How many of them go by message, and so need the target's attention.
    pub(super) by_message: usize,
    /// `returned` counts the operations that the link or the target has handed back to be reissued. After that, the
    /// order of issue may differ from the queue's, which `is_shuffled` records.
    returned: usize,
    is_shuffled: bool,
    pub(super) turns: u64,
    pub(super) nudge: Nudge,
    pub(super) race: Race,
    pub(super) timing: Option<Timing>,
}

impl Origin {
    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.issued < self.operations.len() || self.returned > 0
    }

    /// Whether the target has been silent for long enough that it should be nudged now.
    #[inline]
    pub fn is_overdue(&mut self, clock: &impl Clock) -> bool {
        self.by_message > 0 && self.nudge.is_due(clock.now())
    }

    /// Ends an operation, and any list that was waiting only for it.
    #[inline(always)]
    fn end(&mut self, at: usize, outcome: Outcome, events: &mut Events, clock: &impl Clock) {
        let Operation { ref request, way, is_in_list, ticket, .. } = self.operations[at];
        events.finish_operation(request.completion, outcome);
        self.end_timing(ticket, clock);
        _ = if at == 0 { self.operations.pop_front() } else { self.operations.remove(at) };
        self.issued -= usize::from(at < self.issued);
        self.by_message -= usize::from(way == Way::Messages);
        if is_in_list
            && outcome.status != Status::Ok
            && let Some(end) = self.operations.range_mut(at..).find(|later| !later.is_in_list)
        {
            end.way = Way::EndOfList(outcome.status);
        }
        self.end_lists(outcome.endpoint, events, clock);
    }

    #[inline(always)]
    fn end_timing(&mut self, ticket: Ticket, clock: &impl Clock) {
        if let Some(timing) = self.timing.take_if(|timing| timing.ticket == ticket) {
            self.race.record(timing.load, clock.now() - timing.started);
        }
    }

    #[inline(always)]
    fn end_lists(&mut self, endpoint: Endpoint, events: &mut Events, clock: &impl Clock) {
        while self.issued > 0
            && let Some(&Operation { way: Way::EndOfList(status), ref request, ticket, .. }) = self.operations.front()
        {
            events.finish_operation(request.completion, Outcome { endpoint, status });
            self.operations.pop_front();
            self.issued -= 1;
            self.end_timing(ticket, clock);
        }
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    #[inline]
    pub(in crate::transport) fn issue_operations(&mut self, peer: PeerIndex) -> Result<usize> {
        let outcome = Outcome { endpoint: self.peers[peer].endpoint, status: Status::Ok };
        let Some((work, to)) = self.peers[peer].work_for(Lane::OneSided) else { return Ok(0) };
        let origin = &mut work.origin;
        let (mut steps, enough) = (0, self.counters.single_copy_bytes + COPIED_PER_POLL);
        origin.is_shuffled &= origin.issued > 0;
        while steps < STEPS_PER_PUMP && self.counters.single_copy_bytes < enough {
            let is_returned = |each: &Operation| each.turn.is_none();
            let at = if origin.returned > 0 {
                origin.operations.iter().position(is_returned).expect("it is counted")
            } else {
                origin.issued
            };
            let Some(next) = origin.operations.get_mut(at) else { break };
            if at == origin.issued && (at == WINDOW || (next.request.ordered && at > 0)) {
                break;
            }
            let way = next.way;
            let step = next.step(&mut self.link, to, &mut self.counters.single_copy_bytes);
            origin.by_message += usize::from(next.way != way && next.way == Way::Messages);
            // Progress by single copy or RDMA does not show that the target is answering earlier requests.
            let is_answering = next.way == Way::Messages || origin.issued == 0;
            match step? {
                Step::Blocked => break,
                Step::Issued => {
                    origin.turns += 1;
                    next.turn = origin.turns.try_into().ok();
                    if at == origin.issued { origin.issued += 1 } else { origin.returned -= 1 }
                }
                Step::Complete => {
                    origin.returned -= usize::from(at < origin.issued);
                    origin.end(at, outcome, &mut self.events, &self.clock);
                }
                Step::Partial => {}
            }
            steps += 1;
            if is_answering {
                origin.nudge.cancel();
            }
            origin.end_lists(outcome.endpoint, &mut self.events, &self.clock);
        }
        if steps > 0 && outcome.endpoint.is_remote() {
            self.link.post_transfers(peer);
        }
        Ok(steps)
    }

    /// Marks the peer's RDMA transfers to be reissued. They keep their places in the queue, so fences and lists still
    /// wait for them.
    pub(in crate::transport) fn take_back_transfers(&mut self, peer: PeerIndex) {
        let Some(origin) = self.peers[peer].work.as_mut().map(|work| &mut work.origin) else { return };
        for operation in origin.operations.range_mut(..origin.issued).filter(|each| each.way == Way::Adapter) {
            origin.returned += usize::from(operation.turn.take().is_some());
            origin.is_shuffled = true;
        }
    }

    pub(in crate::transport) fn finish_transfer(&mut self, peer: PeerIndex, ticket: Ticket) {
        let outcome = Outcome { endpoint: self.peers[peer].endpoint, status: Status::Ok };
        let origin = &mut self.peers[peer].work().origin;
        if let Some(at) = origin.operations.iter().take(origin.issued).position(|each| each.ticket == ticket) {
            origin.end(at, outcome, &mut self.events, &self.clock);
        }
    }

    /// Applies a reply to the oldest operation that went by message. Returns `false` if it does not fit that operation.
    #[inline]
    pub(super) fn take_reply(&mut self, peer: PeerIndex, reply: Reply) -> bool {
        let endpoint = self.peers[peer].endpoint;
        let origin = &mut self.peers[peer].work().origin;
        let turn = |at: usize| origin.operations[at].turn.filter(|_| origin.operations[at].way == Way::Messages);
        let mut asked = (0..origin.issued).filter_map(|at| Some((turn(at)?, at)));
        let Some((_, at)) = (if origin.is_shuffled { asked.min() } else { asked.next() }) else { return false };
        let oldest = &mut origin.operations[at];
        origin.nudge.cancel();
        let status = match (reply, oldest.request.action) {
            (Reply::Data(data), Action::Get) if data.len() <= oldest.remaining() => {
                oldest.request.local.skip(oldest.moved).append(data);
                oldest.moved += data.len();
                if oldest.remaining() > 0 {
                    return true;
                }
                Status::Ok
            }
            (Reply::Data(_), _) | (Reply::Done { status: Status::Ok, .. }, Action::Get) => return false,
            (Reply::Done { status: Status::Ok, value }, Action::Atomic(_)) => {
                let result = oldest.request.local;
                result.append_bytes(&value.to_le_bytes()[..result.len()]);
                Status::Ok
            }
            (Reply::Done { status: Status::Unreachable, .. }, _) if oldest.is_fetched => {
                (oldest.way, oldest.is_fetched, oldest.turn) = (Way::Direct, false, None);
                (origin.by_message, origin.returned) = (origin.by_message - 1, origin.returned + 1);
                (origin.is_shuffled, origin.timing) = (true, None);
                origin.race.stop_sharing();
                return true;
            }
            (Reply::Done { status, .. }, _) => status,
        };
        origin.end(at, Outcome { endpoint, status }, &mut self.events, &self.clock);
        true
    }

    pub(in crate::transport) fn fail_operations(&mut self, peer: PeerIndex, status: Status) -> usize {
        let outcome = Outcome { endpoint: self.peers[peer].endpoint, status };
        let Some(work) = &mut self.peers[peer].work else { return 0 };
        work.target.replies.clear();
        let operations = std::mem::take(&mut work.origin).operations;
        for operation in &operations {
            self.events.finish_operation(operation.request.completion, outcome);
        }
        operations.len()
    }
}

#[cfg(test)]
impl Origin {
    /// Runs the race for puts of this size, with times by which sharing wins.
    pub fn prefer_sharing(&mut self, len: usize) {
        let load = Load { is_put: true, len };
        for _ in 0..40 {
            let is_shared = self.race.choose(load, true) == super::race::Method::Shared;
            self.race.record(load, Duration::from_millis(if is_shared { 1 } else { 100 }));
        }
    }
}
