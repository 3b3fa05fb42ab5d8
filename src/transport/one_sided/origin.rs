//! The side that asks: queueing operations, issuing them in order, and ending them as replies and notices come.

use super::operation::{Operation, Step, Way};
use super::race::Race;
use super::wire::Reply;
use super::{Action, Request, WINDOW};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::{Lane, Link, PeerIndex, Ticket};
use crate::transport::events::{Completion, Disposal, Events, Outcome};
use crate::transport::peers::Endpoint;
use crate::transport::{EARLY_LOOKS, POLLS_FOR_AN_ANSWER, Transport};
use std::collections::VecDeque;
use std::time::Duration;

const STEPS_PER_PUMP: usize = 64;
/// A polling target answers far sooner than this. One that does not is computing, and its service thread must.
const FIRST_NUDGE: Duration = Duration::from_micros(20);
const LONGEST_BETWEEN_NUDGES: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Origin {
    /// Oldest first. The first `issued` are under way.
    pub operations: VecDeque<Operation>,
    issued: usize,
    /// How many of them go by message, and so need the target's attention.
    by_message: usize,
    /// How many of them the link has given back, and whether any of those may since have gone by message out of order.
    returned: usize,
    is_shuffled: bool,
    turns: u64,
    /// When the target is to be nudged, and the delay that led there. Any movement clears it.
    nudge: Option<(Duration, Duration)>,
    race: Race,
}

impl Origin {
    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.issued < self.operations.len() || self.returned > 0
    }

    /// Whether the target has been silent for long enough that it should be nudged now.
    #[inline]
    pub fn is_overdue(&mut self, clock: &impl Clock) -> bool {
        if self.by_message == 0 {
            return false;
        }
        let now = clock.now();
        let (due, delay) = *self.nudge.get_or_insert((now + FIRST_NUDGE, FIRST_NUDGE));
        if now >= due {
            let delay = (delay * 4).min(LONGEST_BETWEEN_NUDGES);
            self.nudge = Some((now + delay, delay));
        }
        now >= due
    }

    /// Ends an operation, and any list that was waiting only for it.
    #[inline(always)]
    fn end(&mut self, at: usize, outcome: Outcome, events: &mut Events, clock: &impl Clock) {
        let Operation { ref request, way, is_in_list, started, .. } = self.operations[at];
        events.finish(request.completion, outcome, Disposal::Nothing);
        if let Some(started) = started {
            self.race.record(request.local.len(), way == Way::Messages, clock.now() - started);
        }
        if at == 0 {
            self.operations.pop_front()
        } else {
            self.operations.remove(at)
        };
        self.issued -= usize::from(at < self.issued);
        self.by_message -= usize::from(way == Way::Messages);
        if is_in_list
            && outcome.status != Status::Ok
            && let Some(end) = self.operations.range_mut(at..).find(|later| !later.is_in_list)
        {
            end.way = Way::EndOfList(outcome.status);
        }
        self.end_lists(outcome.endpoint, events);
    }

    #[inline(always)]
    fn end_lists(&mut self, endpoint: Endpoint, events: &mut Events) {
        while self.issued > 0
            && let Some(&Operation { way: Way::EndOfList(status), ref request, .. }) = self.operations.front()
        {
            events.finish(request.completion, Outcome { endpoint, status }, Disposal::Nothing);
            self.operations.pop_front();
            self.issued -= 1;
        }
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// Accepts an operation, which then completes exactly once, or refuses it.
    #[inline(always)]
    pub fn submit(&mut self, to: Endpoint, request: Request) -> Result<()> {
        let peer = self.admit_request(to, &request, request.local.len())?;
        if !self.issue_at_once(to, &request) {
            self.queue(to, request, false);
            self.start_work(peer);
        }
        Ok(())
    }

    /// The commonest case on one host. The message goes first, so that it crosses while the books are kept.
    #[inline(always)]
    fn issue_at_once(&mut self, to: Endpoint, request: &Request) -> bool {
        let (peer, len) = (to.index(), request.local.len());
        let origin = &mut self.peers[peer].work().origin;
        let is_next = !origin.has_unsent() && origin.issued < if request.ordered { 1 } else { WINDOW };
        let may_go = is_next && !to.is_remote() && !self.link.may_copy_directly(peer, len);
        if !(may_go && request.send_quickly(&mut self.link, peer)) {
            return false;
        }
        self.next_ticket += 1;
        (origin.issued, origin.by_message, origin.turns) = (origin.issued + 1, origin.by_message + 1, origin.turns + 1);
        origin.nudge = None;
        origin.operations.push_back(Operation {
            request: *request,
            ticket: self.next_ticket,
            moved: if matches!(request.action, Action::Put) { len } else { 0 },
            way: Way::Messages,
            is_in_list: false,
            turn: origin.turns.try_into().ok(),
            started: None,
        });
        let is_only_work = self.busy.is_empty();
        self.list_as_busy(peer);
        self.polls_at_ease = if is_only_work { POLLS_FOR_AN_ANSWER + EARLY_LOOKS } else { 0 };
        true
    }

    /// The same for a put or get of these local pieces, which lie one after another at the target.
    pub fn submit_list(&mut self, to: Endpoint, request: Request, pieces: &[Span]) -> Result<()> {
        let len = pieces.iter().fold(0usize, |len, piece| len.saturating_add(piece.len()));
        let peer = self.admit_request(to, &request, len)?;
        let mut piece = Request { completion: Completion { callback: None, ..request.completion }, ..request };
        for &local in pieces.iter().filter(|local| local.len() > 0) {
            self.queue(to, Request { local, ..piece }, true);
            (piece.address, piece.ordered) = (piece.address + local.len() as u64, false);
        }
        let (request, ticket) = (Request { local: Span::EMPTY, ordered: false, ..request }, self.take_ticket());
        let end = Operation {
            request,
            ticket,
            moved: 0,
            way: Way::EndOfList(Status::Ok),
            is_in_list: false,
            turn: None,
            started: None,
        };
        self.peers[peer].work().origin.operations.push_back(end);
        self.start_work(peer);
        Ok(())
    }

    #[inline(always)]
    fn admit_request(&mut self, to: Endpoint, request: &Request, len: usize) -> Result<PeerIndex> {
        let peer = self.living_peer(to)?;
        request.check(len)?;
        *match request.action {
            Action::Put => &mut self.counters.puts,
            Action::Get | Action::GetByAdapter => &mut self.counters.gets,
            Action::Atomic(_) => &mut self.counters.atomics,
        } += 1;
        Ok(peer)
    }

    #[inline(never)]
    fn queue(&mut self, to: Endpoint, request: Request, is_in_list: bool) {
        let (ticket, len) = (self.take_ticket(), request.local.len());
        let origin = &mut self.peers[to.index()].work().origin;
        let (mut way, mut started) = (Way::Messages, None);
        if to.is_remote() {
            way = if request.region.is_pinned() || matches!(request.action, Action::GetByAdapter) {
                Way::Adapter
            } else {
                way
            };
        } else if !matches!(request.action, Action::Atomic(_)) && self.link.may_copy_directly(to.index(), len) {
            started = (origin.operations.is_empty() && !is_in_list).then(|| self.clock.now());
            way = if origin.race.prefers_messages(len, started.is_some()) { way } else { Way::Direct };
        }
        origin.by_message += usize::from(way == Way::Messages);
        origin.operations.push_back(Operation { request, ticket, moved: 0, way, is_in_list, turn: None, started });
    }

    #[inline]
    pub(in crate::transport) fn issue_operations(&mut self, peer: PeerIndex) -> Result<usize> {
        let outcome = Outcome { endpoint: self.peers[peer].endpoint, status: Status::Ok };
        let Some((work, to)) = self.peers[peer].work_for(Lane::OneSided) else { return Ok(0) };
        let origin = &mut work.origin;
        let mut steps = 0;
        origin.is_shuffled &= origin.issued > 0;
        while steps < STEPS_PER_PUMP {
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
            // Another way's progress says nothing of whether the target is answering earlier requests.
            let is_answering = next.way == Way::Messages || origin.issued == 0;
            match step? {
                Step::Blocked => break,
                Step::Yield => return Ok(steps + 1),
                Step::Issued => {
                    origin.turns += 1;
                    next.turn = origin.turns.try_into().ok();
                    if at == origin.issued { origin.issued += 1 } else { origin.returned -= 1 }
                }
                Step::Complete => origin.end(origin.issued, outcome, &mut self.events, &self.clock),
                Step::Partial => {}
            }
            steps += 1;
            origin.nudge = origin.nudge.filter(|_| !is_answering);
            origin.end_lists(outcome.endpoint, &mut self.events);
        }
        if steps > 0 && outcome.endpoint.is_remote() {
            self.link.post_transfers(peer);
        }
        Ok(steps)
    }

    /// They keep their places, so fences and lists still wait for them.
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

    /// Returns whether the reply fits the oldest operation that went by message.
    #[inline]
    pub(super) fn take_reply(&mut self, peer: PeerIndex, reply: Reply) -> bool {
        let endpoint = self.peers[peer].endpoint;
        let origin = &mut self.peers[peer].work().origin;
        let turn = |at: usize| origin.operations[at].turn.filter(|_| origin.operations[at].way == Way::Messages);
        let mut asked = (0..origin.issued).filter_map(|at| Some((turn(at)?, at)));
        let Some((_, at)) = (if origin.is_shuffled { asked.min() } else { asked.next() }) else { return false };
        let oldest = &mut origin.operations[at];
        origin.nudge = None;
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
            self.events.finish(operation.request.completion, outcome, Disposal::Nothing);
        }
        operations.len()
    }
}
