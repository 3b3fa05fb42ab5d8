//! Receiving into device memory: the sender is cleared for a few windows at a time, and each is copied once it is full.

use super::device_span;
use super::windows::{Pool, Window};
use crate::base::clock::Clock;
use crate::base::error::{Error, Status};
use crate::base::span::Span;
use crate::device::LOCAL_WRITE;
use crate::link::Link;
use crate::link::region::RegionKey;
use crate::tagged::receive::Stage;
use crate::tagged::wire::{HEADED, Note};
use crate::tagged::{Id, Kind, Tagged};
use crate::transport::{Action, Counters, Endpoint, Request, Transport};
use std::collections::VecDeque;

pub struct Inbound {
    /// Only the last window can still be filling.
    windows: VecDeque<Window>,
    /// Places in the message: how far it has arrived, has been cleared, and is to be pushed at all.
    arrived: usize,
    cleared: usize,
    end: usize,
    send: Id,
    failure: Option<Error>,
}

/// A get that only an adapter can do.
pub struct Pull {
    offset: usize,
    sink: Option<RegionKey>,
}

impl Inbound {
    pub fn is_copying(&self) -> bool {
        self.windows.iter().any(Window::is_being_copied)
    }

    fn take(&mut self, pool: &mut Pool, counters: &mut Counters, buffer: Span, data: Span) {
        let mut data = data.take(self.end - self.arrived);
        counters.staging_overlaps += u64::from(data.len() > 0 && self.is_copying());
        while data.len() > 0 {
            if self.windows.back().is_none_or(|last| last.end() == self.arrived) {
                self.windows.push_back(pool.take(self.arrived, self.end));
            }
            let window = self.windows.back_mut().expect("it is there");
            let room = window.bytes_from(self.arrived);
            let part = data.take(room.len());
            room.append(part);
            (self.arrived, data) = (self.arrived + part.len(), data.skip(part.len()));
            if self.arrived == window.end() {
                counters.staged_bytes += window.len as u64;
                let failure = pool.start_copy(window, buffer, true).err();
                self.failure = self.failure.take().or(failure);
            }
        }
    }

    /// Returns how many windows that freed.
    fn reap(&mut self, pool: &mut Pool) -> usize {
        let before = self.windows.len();
        while let Some(first) = self.windows.front_mut().filter(|first| first.end() <= self.arrived) {
            match pool.is_settled(first) {
                Ok(false) => break,
                outcome => self.failure = self.failure.take().or(outcome.err()),
            }
            pool.give_back(self.windows.pop_front().expect("it is there"));
        }
        before - self.windows.len()
    }

    fn next_clearance(&mut self, pool: &Pool, receive: Id) -> Option<Note> {
        let settled = self.windows.front().map_or(self.arrived, |first| first.offset);
        let until =
            Some(self.end.min(settled + pool.depth() * pool.window_bytes)).filter(|&until| until > self.cleared)?;
        self.cleared = until;
        Some(Note::Clear { send: self.send, receive, until, is_last: until == self.end })
    }
}

impl Tagged {
    /// Starts staging a receive that has been matched, of whose message `unasked` bytes come without being asked for.
    pub(in crate::tagged) fn stage_receive(&mut self, entry: usize, unasked: usize, send: Id) {
        let end = unasked.min(self.receives[entry].buffer.len());
        let inbound = Inbound { windows: VecDeque::new(), arrived: 0, cleared: end, end, send, failure: None };
        self.staging.inbound.insert(entry, inbound);
    }

    /// The data must be the next of its message.
    #[inline(never)]
    pub(in crate::tagged) fn take_staged(&mut self, counters: &mut Counters, entry: usize, data: Span) {
        let inbound = self.staging.inbound.get_mut(&entry).expect("it has been matched");
        inbound.take(&mut self.staging.pool, counters, device_span(self.receives[entry].buffer), data);
    }

    /// Has the message pushed up to `end`, a few windows at a time.
    pub(in crate::tagged) fn clear_staged(&mut self, entry: usize, end: usize) {
        self.staging.inbound.get_mut(&entry).expect("it has been matched").end = end;
    }

    /// Tries a get with device memory at either end, of the message from `offset` on.
    pub(in crate::tagged) fn pull_by_adapter(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        (entry, from): (usize, Endpoint),
        offset: usize,
        get: Request,
    ) -> bool {
        let mut sink = None;
        if self.receives[entry].owner.is_on_device {
            let Some(handle) = self.staging.register(transport, get.local, LOCAL_WRITE, from) else { return false };
            sink = Some(handle.key);
        }
        self.staging.pulls.insert(entry, Pull { offset, sink });
        let get = Request { action: Action::GetByAdapter, local_region: sink.map(|key| key.index), ..get };
        let is_started = from.is_remote() && transport.submit(from, get).is_ok();
        if !is_started {
            self.end_pull(transport, entry, Status::Unreachable);
        }
        is_started
    }

    /// Gives the place from which the message must be pushed after all, if it must.
    pub(in crate::tagged) fn end_pull(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        status: Status,
    ) -> Option<usize> {
        let Pull { offset, sink } = self.staging.pulls.remove(&entry)?;
        if let Some(key) = sink {
            let len = transport.deregister(key).map(|handle| handle.len).expect("nobody else knows the registration");
            transport.counters.dmabuf_bytes += if status == Status::Ok { len } else { 0 };
        }
        (status == Status::Unreachable).then_some(offset)
    }

    #[inline(never)]
    pub(in crate::tagged) fn advance_inbound(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let (mut moved, mut next) = (0, 0);
        while let Some((&entry, inbound)) = self.staging.inbound.range_mut(next..).next() {
            let receive = &self.receives[entry];
            let Stage::Filling { envelope, .. } = receive.stage else { unreachable!("it is staged while it fills") };
            moved += inbound.reap(&mut self.staging.pool);
            if let Some(note) =
                inbound.next_clearance(&self.staging.pool, Id::new(Kind::Receive, entry, receive.order as u32))
            {
                transport.send_note(envelope.peer, HEADED, note.words());
                moved += 1;
            }
            self.end_if_full(entry);
            next = entry + 1;
        }
        moved
    }

    /// Gives `None` while a copy is under way, and then how the copies went.
    pub(in crate::tagged) fn staged_status(&self, entry: usize) -> Option<Status> {
        let inbound = self.staging.inbound.get(&entry).filter(|inbound| inbound.windows.is_empty())?;
        Some(inbound.failure.as_ref().inspect(|error| log::warn!("{error}")).map_or(Status::Ok, |_| Status::System))
    }

    /// Frees the windows of a receive that is ending, or loses its buffer.
    #[inline(never)]
    pub(in crate::tagged) fn unstage_receive(&mut self, entry: usize) {
        let windows = self.staging.inbound.remove(&entry).into_iter().flat_map(|inbound| inbound.windows);
        windows.for_each(|window| self.staging.pool.give_back(window));
        self.staging.requests -= usize::from(std::mem::take(&mut self.receives[entry].owner.is_on_device));
    }
}
