//! The side that asks: queueing operations, issuing them in order, and matching replies to them.

use super::race::Race;
use super::wire::{Demand, Message, Place, Reply};
use super::{Action, CHUNK, Request, WINDOW};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::link::region::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::link::{Destination, Direction, Lane, Link, PeerIndex};
use crate::transport::events::{Disposal, Outcome};
use crate::transport::peers::Endpoint;
use crate::transport::{Ticket, Transport};
use std::collections::VecDeque;
use std::time::Duration;

/// A direct copy holds the engine, so a long one is made a slice for each poll.
const DIRECT_SLICE: usize = 4 << 20;
const STEPS_PER_PUMP: usize = 64;
/// A polling target answers far sooner than this. One that does not is computing, and its service thread must.
const FIRST_NUDGE: Duration = Duration::from_micros(20);
const LONGEST_BETWEEN_NUDGES: Duration = Duration::from_millis(100);

pub struct Operation {
    pub request: Request,
    pub ticket: Ticket,
    /// Bytes of a put sent, or of a get received.
    moved: usize,
    by_message: bool,
    /// When it began, if it is timed for the race.
    started: Option<Duration>,
}

enum Step {
    Blocked,
    Partial,
    /// A slice was copied directly and there is more.
    Yield,
    /// The request has gone, and a reply will end it.
    Issued,
    Complete,
}

impl Operation {
    pub fn remaining(&self) -> usize {
        self.request.local.len() - self.moved
    }

    #[inline(always)]
    fn step(&mut self, link: &mut impl Link, to: Destination<'_>, copied: &mut u64) -> Result<Step> {
        let Request { action, local, address, region, .. } = &self.request;
        let (rest, place) = (local.skip(self.moved), Place { key: region.key, address: address + self.moved as u64 });
        let way = if matches!(action, Action::Get) { Direction::Get } else { Direction::Put };
        if !self.by_message {
            let slice = rest.take(DIRECT_SLICE);
            if link.copy_directly(to.peer, way, slice, place.address, region) {
                self.moved += slice.len();
                *copied += slice.len() as u64;
                return Ok(if self.remaining() == 0 { Step::Complete } else { Step::Yield });
            }
        }
        let (demand, sent, step) = match *action {
            Action::Put if rest.len() > CHUNK => {
                (Demand::Put { data: rest.take(CHUNK), last: false }, CHUNK, Step::Partial)
            }
            Action::Put => (Demand::Put { data: rest, last: true }, rest.len(), Step::Issued),
            Action::Get => (Demand::Get { len: rest.len() as u64 }, 0, Step::Issued),
            Action::Atomic(atomic) => (Demand::Atomic(atomic), 0, Step::Issued),
        };
        self.by_message = true;
        if !Message::Request(place, demand).send(link, to)? {
            return Ok(Step::Blocked);
        }
        self.moved += sent;
        Ok(step)
    }
}

#[derive(Default)]
pub struct Origin {
    /// Oldest first. The first `issued` wait for replies.
    pub operations: VecDeque<Operation>,
    issued: usize,
    /// When the target is to be nudged, and the delay that led there. Any movement clears it.
    nudge: Option<(Duration, Duration)>,
    race: Race,
}

impl Origin {
    /// Takes out an operation that has ended.
    #[inline]
    fn retire(&mut self, at: usize, clock: &impl Clock) {
        if let Some(Operation { started: Some(started), request, by_message, .. }) = self.operations.remove(at) {
            self.race.record(request.local.len(), by_message, clock.now() - started);
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.issued < self.operations.len()
    }

    /// Whether the target has been silent for long enough that it should be nudged now.
    #[inline]
    pub fn is_overdue(&mut self, clock: &impl Clock) -> bool {
        if self.operations.is_empty() {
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
}

impl Request {
    #[inline]
    fn check(&self) -> Result<()> {
        let (len, access) = match self.action {
            Action::Put => (self.local.len(), REMOTE_WRITE),
            Action::Get => (self.local.len(), REMOTE_READ),
            Action::Atomic(atomic) if self.address.is_multiple_of(atomic.width.into()) => {
                (atomic.width.into(), REMOTE_ATOMIC)
            }
            Action::Atomic(_) => {
                return Err(Status::Invalid.because("an atomic's address must be a multiple of its size"));
            }
        };
        let (address, region) = (self.address, &self.region);
        match region.permits(address, len, access) {
            Status::Ok if address.checked_add(len as u64).is_some() => Ok(()),
            Status::Access => Err(Status::Access.into()),
            _ => Err(Status::OutOfRange.because(format!(
                "{len} bytes at {address:#x} are outside the registration of {} bytes at {:#x}",
                region.len, region.base
            ))),
        }
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// Accepts an operation, which then completes exactly once, or refuses it.
    #[inline]
    pub fn submit(&mut self, to: Endpoint, request: Request) -> Result<()> {
        let peer = self.living_peer(to)?;
        request.check()?;
        *match request.action {
            Action::Put => &mut self.counters.puts,
            Action::Get => &mut self.counters.gets,
            Action::Atomic(_) => &mut self.counters.atomics,
        } += 1;
        let (ticket, len) = (self.take_ticket(), request.local.len());
        let has_choice = !matches!(request.action, Action::Atomic(_)) && self.link.may_copy_directly(peer, len);
        let origin = &mut self.peers[peer].work().origin;
        let started = (has_choice && origin.operations.is_empty()).then(|| self.clock.now());
        let by_message = !has_choice || origin.race.prefers_messages(len, started.is_some());
        origin.operations.push_back(Operation { request, ticket, moved: 0, by_message, started });
        self.start_work(peer);
        Ok(())
    }

    #[inline]
    pub(in crate::transport) fn issue_operations(&mut self, peer: PeerIndex) -> Result<usize> {
        let outcome = Outcome { endpoint: self.peers[peer].endpoint, status: Status::Ok };
        let Some((work, to)) = self.peers[peer].work_for(Lane::OneSided) else { return Ok(0) };
        let origin = &mut work.origin;
        let mut steps = 0;
        while let Some(next) = origin.operations.get_mut(origin.issued) {
            if steps == STEPS_PER_PUMP || origin.issued == WINDOW || (next.request.ordered && origin.issued > 0) {
                break;
            }
            let step = next.step(&mut self.link, to, &mut self.counters.single_copy_bytes)?;
            if let Step::Blocked = step {
                break;
            }
            steps += 1;
            // A direct copy says nothing of whether the target is answering earlier requests.
            if next.by_message || origin.issued == 0 {
                origin.nudge = None;
            }
            match step {
                Step::Issued => origin.issued += 1,
                Step::Complete => {
                    self.events.finish(next.request.completion, outcome, Disposal::Nothing);
                    origin.retire(origin.issued, &self.clock);
                }
                Step::Yield => break,
                Step::Partial | Step::Blocked => {}
            }
        }
        Ok(steps)
    }

    /// Returns whether the reply fits the oldest operation.
    #[inline]
    pub(super) fn take_reply(&mut self, peer: PeerIndex, reply: Reply) -> bool {
        let endpoint = self.peers[peer].endpoint;
        let origin = &mut self.peers[peer].work().origin;
        let Some(oldest) = origin.operations.front_mut().filter(|_| origin.issued > 0) else { return false };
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
        self.events.finish(oldest.request.completion, Outcome { endpoint, status }, Disposal::Nothing);
        origin.retire(0, &self.clock);
        origin.issued -= 1;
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
