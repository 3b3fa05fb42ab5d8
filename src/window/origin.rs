//! Accepting operations, choosing the way that each goes, and following it to its end.

use super::access::{Action, Sides};
use super::operation::{Attempt, Operation, Rank, Refusal, Request};
use super::request::{Job, Names, SHORT, Sender};
use super::shape::{Shape, Walk};
use super::state::{Access, NO_STREAM, View};
use super::stream::{Described, Drain, LONGEST_WITH_A_LOCK, Stream, end_request};
use super::wire::{ReplyHead, RequestHead, Verdict};
use crate::base::clock::Clock;
use crate::base::error::{Error, Status};
use crate::base::span::Span;
use crate::link::Link;
use crate::link::region::RegionHandle;
use crate::transport::{self, Completion, Endpoint, User};

/// Between hosts, a put or get of up to `TINY` bytes is gathered with others once so many are with the adapter.
const TRANSFERS_BEFORE_GATHERING: usize = 8;
const TINY: usize = 256;
/// In a dynamic window, each transfer first asks for its registration. A shorter one is over sooner by message.
const SHORTEST_DYNAMIC_TRANSFER: usize = 32 << 10;
/// With this many streams or transfers in all, a stream that has a queue takes no more.
const MOST_OUTSTANDING: usize = 4096;
const MOST_SPARE_STREAMS: usize = 64;

/// Names what a flush waits for in one stream.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: u32,
    serial: u64,
    /// For a flush of the origin's buffers, the stream's `local_drains` at its start.
    local_drains: Option<u64>,
}

pub fn stuck() -> Refusal {
    Refusal::Failed(Status::TimedOut.because("a rank has stopped in the middle of an accumulate (see grace_ms)"))
}

impl<L: Link, C: Clock> View<'_, L, C> {
    /// Gives a request if one is wanted and the origin's buffers are still in use.
    pub fn issue(&mut self, operation: &mut Operation) -> Attempt<Option<Request>> {
        let &mut Operation { action, rank, displacement, skipped, len, .. } = operation;
        if !self.window.admits(&self.window.members[rank]) {
            self.begin_access(rank)?;
        }
        let (window, member) = (&*self.window, &self.window.members[rank]);
        if len == 0 {
            return Ok(None);
        } else if !action.is_valid(len) {
            return Err(Refusal::Undefined);
        }
        let offset = displacement.checked_mul(member.unit as isize).and_then(|offset| offset.checked_add(skipped));
        let offset = offset.ok_or(Refusal::Range)?;
        let (walk, slot) = match member.slot() {
            Some(slot) => {
                (Walk::within(window.segment.skip(member.start).take(member.len), offset, &operation.shape), slot)
            }
            None if rank == window.rank => {
                (window.target.memory().walk(offset, &operation.shape), window.target.controls.own)
            }
            None => return self.send(operation, offset),
        };
        let buffers = &mut operation.buffers;
        let sides = Sides {
            window: &mut walk.ok_or(Refusal::Range)?,
            source: &mut buffers.source,
            result: &mut buffers.result,
        };
        if !self.common.tools.applier.apply(action, sides, len, window.target.context(slot)) {
            return Err(stuck());
        }
        self.count(action);
        self.transport.counters.mapped_bytes += len as u64;
        Ok(None)
    }

    #[inline(always)]
    pub(super) fn count(&mut self, action: Action) {
        let counters = &mut self.transport.counters;
        *match action {
            Action::Put => &mut counters.puts,
            Action::Get => &mut counters.gets,
            _ => &mut counters.atomics,
        } += 1;
    }

    #[inline(never)]
    fn send(&mut self, operation: &mut Operation, offset: isize) -> Attempt<Option<Request>> {
        let &mut Operation { action, rank, len, wants_request, .. } = operation;
        let is_inside = match self.window.is_dynamic() {
            true => operation.shape.hull().is_some(),
            false => operation.shape.fits(offset, self.window.members[rank].len),
        };
        if !is_inside {
            return Err(Refusal::Range);
        }
        let index = self.stream_for_new_work(rank)?;
        if self.common.streams[index].make_room() {
            self.pump(index);
        }
        let (stream, access) = (&mut self.common.streams[index], &mut self.window.members[rank].access);
        if let Access::Wanted(lock) = *access {
            stream.lock(lock);
            *access = Access::Asked(lock);
        }
        let is_short = len <= if stream.is_opening_a_lock() { LONGEST_WITH_A_LOCK } else { SHORT }
            && !matches!(operation.shape, Shape::Nested { .. });
        let is_contiguous = matches!(
            (action, &operation.shape, &operation.buffers.source, &operation.buffers.result),
            (Action::Put | Action::Get, Shape::Flat(_), Walk::Flat(_), Walk::Flat(_))
        );
        let is_transferred =
            is_contiguous && (!is_short || stream.names.to.is_remote()) && self.prefers_transfer(index, len, is_short);
        let needs_request = wants_request && (is_transferred || !is_short || action.fetches());
        let request = needs_request.then(self.window.hooks.new_request);
        let (shape, buffers) =
            (std::mem::replace(&mut operation.shape, Shape::Flat(0)), std::mem::take(&mut operation.buffers));
        let job = Job { action, offset, shape, len, buffers, request, copy: None };
        self.count(action);
        if is_transferred {
            self.transfer_when_ready(index, job);
        } else if is_short {
            let stream = &mut self.common.streams[index];
            stream.gather(job);
            if stream.is_opening_a_lock() {
                self.list_as_unsent(index);
                return Ok(request);
            } else if stream.is_unanswered() {
                return Ok(request);
            }
        } else {
            self.common.streams[index].queue_long(Box::new(job));
        }
        self.pump(index);
        Ok(request)
    }

    /// Whether the transport should move a contiguous put or get, by the adapter or by a single copy.
    #[inline(never)]
    fn prefers_transfer(&mut self, index: usize, len: usize, is_short: bool) -> bool {
        let stream = &mut self.common.streams[index];
        let Names { rank, to, .. } = stream.names;
        if self.transport.streams_to(to) || is_short && matches!(self.window.members[rank].access, Access::Asked(_)) {
            return false;
        } else if self.window.is_dynamic() {
            return len >= SHORTEST_DYNAMIC_TRANSFER;
        }
        match self.window.handles.get(&(rank as u32)) {
            Some(Some(handle)) if to.is_remote() => {
                handle.is_pinned() && (len > TINY || stream.transfers < TRANSFERS_BEFORE_GATHERING)
            }
            // A short operation does not wait for the registration, but those after it will have that.
            None if is_short => {
                self.window.handles.insert(rank as u32, None);
                stream.describe(0, 0, None);
                false
            }
            _ => !is_short,
        }
    }

    /// The answer to a question shows that the lock before it has been taken.
    #[inline(never)]
    fn transfer_when_ready(&mut self, index: usize, job: Job) {
        let rank = self.common.streams[index].names.rank;
        match self.window.handles.get(&(rank as u32)) {
            Some(&Some(handle)) if !matches!(self.window.members[rank].access, Access::Asked(_)) => {
                self.transfer(index, job, handle)
            }
            _ => self.common.streams[index].describe(job.offset, job.len, Some(Box::new(job))),
        }
    }

    fn transfer(
        &mut self,
        index: usize,
        Job { action, offset, len, mut buffers, request, .. }: Job,
        region: RegionHandle,
    ) {
        let counters = &mut self.transport.counters;
        let (action, walk, counter) = match action {
            Action::Put => (transport::Action::Put, &mut buffers.source, &mut counters.puts),
            _ => (transport::Action::Get, &mut buffers.result, &mut counters.gets),
        };
        // The transport counts it again.
        *counter -= 1;
        let (local, stream) = (walk.take_flat(len).expect("it is contiguous"), &mut self.common.streams[index]);
        let address = (offset as u64).wrapping_add(if self.window.is_dynamic() { 0 } else { region.base });
        let number = self.common.transfers.insert((index as u32, request));
        let completion = Completion { user: User::for_transfer(number), callback: None };
        stream.transfers += 1;
        let whole =
            transport::Request { action, local, local_region: None, address, region, ordered: false, completion };
        if let Err(error) = self.transport.submit(stream.names.to, whole) {
            self.note_end_of_transfer(number, error.status());
        } else if let Some((_, status)) = self.transport.events.ended_transfers.pop_if(|(last, _)| *last == number) {
            // The kernel has copied it already, so the flush that follows need not poll.
            self.note_end_of_transfer(number, status);
        }
    }

    pub(super) fn end_transfer(&mut self, number: usize, status: Status) {
        let index = self.common.transfers[number].0;
        self.note_end_of_transfer(number, status);
        self.pump(index as usize);
    }

    /// The stream must be pumped afterwards.
    fn note_end_of_transfer(&mut self, number: usize, status: Status) {
        let (index, request) = self.common.transfers.remove(number);
        let stream = &mut self.common.streams[index as usize];
        stream.transfers -= 1;
        end_request(self.transport, self.window.hooks, request, status == Status::Ok);
        if status != Status::Ok {
            let cause = self.transport.check_alive(stream.names.to).err().unwrap_or_else(|| Error::from(status));
            self.window.failure.get_or_insert(if status == Status::OutOfRange { Refusal::Range } else { cause.into() });
        }
    }

    /// Gives `None` if the reply does not fit the stream's oldest request.
    #[inline(always)]
    pub(super) fn take_reply(&mut self, from: Endpoint, head: ReplyHead, bytes: Span) -> Option<()> {
        let index = head.stream as usize;
        let stream = Some(&mut self.common.streams[index]).filter(|stream| stream.names.to == from)?;
        let (was_locking, access) =
            (stream.awaited_lock().is_some(), &mut self.window.members[stream.names.rank].access);
        let described = stream.take_reply((self.transport, self.window.hooks), bytes)?;
        if let Access::Asked(lock) = *access
            && was_locking
            && stream.awaited_lock().is_none()
        {
            *access = Access::Held(lock);
        }
        if head.verdict >= Verdict::OutOfRange {
            self.window.failure.get_or_insert(if head.verdict == Verdict::Stuck { stuck() } else { Refusal::Range });
        }
        if let Some(described) = described {
            self.take_registration(index, described);
        }
        if self.common.streams[index].is_idle() {
            self.retire(index);
        } else {
            self.common.polls = 0;
            self.pump(index);
        }
        Some(())
    }

    #[inline(never)]
    fn take_registration(&mut self, index: usize, Described(handle, job): Described) {
        let stream = &mut self.common.streams[index];
        if !self.window.is_dynamic() {
            self.window.handles.insert(stream.names.rank as u32, handle.ok());
        }
        let Some(job) = job else { return };
        match handle {
            Ok(handle) if handle.is_pinned() || !stream.names.to.is_remote() => self.transfer(index, *job, handle),
            Ok(_) | Err(Verdict::Divided) => stream.queue_long(job),
            Err(_) => end_request(self.transport, self.window.hooks, job.request, false),
        }
    }

    #[inline(always)]
    pub(super) fn stream_for_new_work(&mut self, rank: Rank) -> Attempt<usize> {
        let index = self.stream_to(rank)?;
        let (stream, outstanding) =
            (&self.common.streams[index], self.common.streams.len() + self.common.transfers.len());
        if stream.takes_more() && (outstanding < MOST_OUTSTANDING || !stream.has_queue()) {
            Ok(index)
        } else {
            Err(Refusal::Busy)
        }
    }

    /// A new stream must be given work, and then be pumped or listed as unsent.
    #[inline(always)]
    pub(super) fn stream_to(&mut self, rank: Rank) -> Attempt<usize> {
        match self.window.members[rank].stream {
            NO_STREAM => self.endpoint(rank).map(|to| self.new_stream(rank, to)),
            index => Ok(index as usize),
        }
    }

    #[inline(never)]
    pub(super) fn new_stream(&mut self, rank: Rank, to: Endpoint) -> usize {
        let (common, member) = (&mut *self.common, &mut self.window.members[rank]);
        let mut stream = common.spare_streams.pop().unwrap_or_default();
        (common.polls, common.streams_made) = (0, common.streams_made + 1);
        member.stream = common.streams.vacant_key() as u32;
        let head = RequestHead { window: member.id, stream: member.stream, ..RequestHead::default() };
        stream.names = Names { window: self.window.id, rank, to, head, serial: common.streams_made };
        self.window.streams += 1;
        self.transport.link.request_maintenance();
        common.streams.insert(stream)
    }

    fn list_as_unsent(&mut self, index: usize) {
        if !std::mem::replace(&mut self.common.streams[index].is_listed, true) {
            self.common.unsent.push_back(index as u32);
        }
    }

    /// Sends what the stream may send, and retires it if it has nothing left.
    #[inline(never)]
    pub(super) fn pump(&mut self, index: usize) {
        let (common, hooks, ranks) = (&mut *self.common, self.window.hooks, self.window.members.len());
        let stream: &mut Stream = &mut common.streams[index];
        let needs_room = stream.pump(&mut Sender {
            transport: self.transport,
            outbox: &mut common.tools.outbox,
            layouts: &mut common.layouts,
            hooks,
            ranks,
        });
        stream.review_drain();
        if needs_room {
            self.list_as_unsent(index);
        } else if stream.is_idle() {
            self.retire(index);
        }
    }

    #[inline(always)]
    fn retire(&mut self, index: usize) {
        let mut stream = self.common.streams.remove(index);
        (self.window.members[stream.names.rank].stream, self.window.streams) = (NO_STREAM, self.window.streams - 1);
        if self.common.spare_streams.len() < MOST_SPARE_STREAMS {
            stream.reset();
            self.common.spare_streams.push(stream);
        }
        // A search visits the vacant entries too, so a table that was once large must not stay so.
        if self.common.streams.is_empty() && self.common.streams.capacity() > MOST_SPARE_STREAMS {
            self.common.streams = Default::default();
        }
    }

    pub(super) fn fail_stream(&mut self, index: usize, cause: Error) {
        self.common.streams[index].fail(self.transport, self.window.hooks);
        self.window.failure.get_or_insert(cause.into());
        self.pump(index);
    }

    /// Starts to complete what has been issued to one rank. Gives what to wait for, if anything.
    #[inline(always)]
    pub(super) fn drain(&mut self, rank: Rank, drain: Drain) -> Option<Mark> {
        let index = Some(self.window.members[rank].stream).filter(|&index| index != NO_STREAM)?;
        let stream = &mut self.common.streams[index as usize];
        let mark = Mark {
            stream: index,
            serial: stream.names.serial,
            local_drains: (drain == Drain::Local).then_some(stream.local_drains),
        };
        stream.begin_drain(drain).then(|| self.pump(index as usize)).map(|()| mark)
    }

    /// As `drain`, for all ranks.
    pub fn drain_all(&mut self, drain: Drain) -> Vec<Mark> {
        let ours =
            self.common.streams.iter().map(|(_, stream)| stream.names).filter(|names| names.window == self.window.id);
        let ranks: Vec<Rank> = ours.take(self.window.streams).map(|names| names.rank).collect();
        ranks.into_iter().filter_map(|rank| self.drain(rank, drain)).collect()
    }

    #[inline(always)]
    pub fn has_passed(&self, Mark { stream, serial, local_drains }: Mark) -> Attempt {
        let is_waiting = |stream: &Stream| {
            stream.names.serial == serial && local_drains.is_none_or(|before| before == stream.local_drains)
        };
        if self.common.streams.get(stream as usize).is_some_and(|stream| is_waiting(stream)) {
            Err(Refusal::Busy)
        } else {
            Ok(())
        }
    }

    /// The first failure since this was last asked.
    #[inline(always)]
    pub fn take_failure(&mut self) -> Attempt {
        if self.window.failure.is_none() { Ok(()) } else { self.window.failure.take().map_or(Ok(()), Err) }
    }
}
