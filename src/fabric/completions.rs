//! Completion queues and counters. A queue grows as need be, so it never overruns.

use super::abi::*;
use crate::base::error::Status;
use slab::Slab;
use std::collections::VecDeque;
use std::ffi::c_void;

/// libfabric leaves this bit of the flags to providers. It marks an entry that has a `Failure`.
const HAS_FAILED: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub struct Failure {
    pub errno: Errno,
    pub status: Status,
    /// How many bytes did not fit.
    pub overflow: usize,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { errno: errno_of(status), status, overflow: 0 }
    }
}

/// Errors keep their place among the other entries, so that a multi-receive buffer is released after its last message.
#[derive(Default)]
pub struct Queue {
    entries: VecDeque<fi_cq_tagged_entry>,
    failures: VecDeque<Failure>,
}

impl Queue {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: fi_cq_tagged_entry) {
        self.entries.push_back(entry);
    }

    #[cold]
    pub fn push_error(&mut self, entry: fi_cq_tagged_entry, failure: Failure) {
        self.entries.push_back(fi_cq_tagged_entry { flags: entry.flags | HAS_FAILED, ..entry });
        self.failures.push_back(failure);
    }

    /// Takes the next entry, unless that is an error.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<fi_cq_tagged_entry> {
        self.entries.front().filter(|entry| entry.flags & HAS_FAILED == 0)?;
        self.entries.pop_front()
    }

    pub fn pop_error(&mut self) -> Option<(fi_cq_tagged_entry, Failure)> {
        self.entries.front().filter(|entry| entry.flags & HAS_FAILED != 0)?;
        let entry = self.entries.pop_front()?;
        Some((fi_cq_tagged_entry { flags: entry.flags & !HAS_FAILED, ..entry }, self.failures.pop_front()?))
    }
}

#[derive(Default)]
pub struct Counter {
    pub successes: u64,
    pub errors: u64,
}

/// Where one kind of operation of an endpoint completes.
#[derive(Clone, Copy)]
pub struct Sink {
    pub queue: u32,
    pub counter: u32,
}

impl Sink {
    /// The index of no queue and no counter.
    pub const UNBOUND: u32 = u32::MAX;
    pub const NOWHERE: Self = Self { queue: Self::UNBOUND, counter: Self::UNBOUND };
}

/// What is needed to complete an operation.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub context: *mut c_void,
    /// The flags of its entry, and `FI_COMPLETION` if it gets one when it succeeds.
    pub flags: u64,
    pub sink: Sink,
}

impl Ticket {
    /// For work of the provider's own.
    pub const SILENT: Self = Self { context: std::ptr::null_mut(), flags: 0, sink: Sink::NOWHERE };

    #[inline(always)]
    pub fn entry(&self) -> fi_cq_tagged_entry {
        let (op_context, flags) = (self.context, self.flags & !FI_COMPLETION);
        fi_cq_tagged_entry { op_context, flags, len: 0, buf: std::ptr::null_mut(), data: 0, tag: 0 }
    }

    pub fn uncounted(self) -> Self {
        Self { sink: Sink { counter: Sink::UNBOUND, ..self.sink }, ..self }
    }
}

#[derive(Default)]
pub struct Completions {
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
}

impl Completions {
    #[inline(always)]
    pub fn succeed(&mut self, ticket: &Ticket, entry: fi_cq_tagged_entry) {
        if let Some(counter) = self.counters.get_mut(ticket.sink.counter as usize) {
            counter.successes = counter.successes.wrapping_add(1);
        }
        if ticket.flags & FI_COMPLETION != 0
            && let Some(queue) = self.queues.get_mut(ticket.sink.queue as usize)
        {
            queue.push(entry);
        }
    }

    #[cold]
    pub fn fail(&mut self, ticket: &Ticket, entry: fi_cq_tagged_entry, failure: Failure) {
        if let Some(counter) = self.counters.get_mut(ticket.sink.counter as usize) {
            counter.errors = counter.errors.wrapping_add(1);
        }
        self.queues.get_mut(ticket.sink.queue as usize).into_iter().for_each(|queue| queue.push_error(entry, failure));
    }

    /// Completes an operation whose entry has no details.
    #[inline(always)]
    pub fn end(&mut self, ticket: &Ticket, status: Status) {
        match status {
            Status::Ok => self.succeed(ticket, ticket.entry()),
            _ => self.fail(ticket, ticket.entry(), status.into()),
        }
    }
}
