//! The requests of one window to one target, from their acceptance to their replies. A stream lasts only while it has any.
//!
//! Short operations are gathered in a batch, which leaves when no request is unanswered, when it is full, or at a flush.
//! A long one leaves in pieces, straight from its buffer. The target answers each request once, in order.
#![allow(unsafe_code)]

use super::control::Lock;
use super::operation::{Buffers, Hooks, Request};
use super::request::{Batch, Job, Names, SHORT, Sender, send_batch, send_piece, strides};
use super::shape::{Shape, Walk};
use super::wire::{self, Command, Form, RequestHead, Verdict, lock_of};
use crate::base::callback::Callback;
use crate::base::clock::Clock;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::Link;
use crate::link::region::{HANDLE_BYTES, RegionHandle};
use crate::transport::{Completion, Nudge, Outcome, Transport, User};
use std::collections::VecDeque;
use zerocopy::IntoBytes;

/// The longest operation that rides with a lock. The target keeps that request while the lock is taken.
pub const LONGEST_WITH_A_LOCK: usize = 8 << 10;
const MOST_UNANSWERED: usize = 24;
/// The most bytes in unanswered requests and their replies, on one host and between hosts.
const MOST_IN_FLIGHT: [usize; 2] = [48 << 10, 256 << 10];
const MOST_QUEUED: usize = 64;

enum Item {
    Batch(Batch),
    /// With how many of its bytes have gone.
    Long(Box<Job>, usize),
}

/// Where the next bytes of the replies go.
enum Sink {
    Data {
        walk: Walk,
        left: usize,
        request: Option<Request>,
    },
    /// A registration, and the operation that waits for it.
    Handle(Option<Box<Job>>),
}

/// The answer to `describe`: the registration, or why there is none.
pub struct Described(pub Result<RegionHandle, Verdict>, pub Option<Box<Job>>);

/// How much a flush waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drain {
    #[default]
    Nothing,
    /// The origin's buffers.
    Local,
    Remote,
}

#[derive(Default)]
pub struct Stream {
    pub names: Names,
    open: Batch,
    queue: VecDeque<Item>,
    longs: usize,
    /// For each unanswered request, the length of its reply and its share of `in_flight`.
    unanswered: VecDeque<(u16, u16)>,
    in_flight: usize,
    sinks: VecDeque<Sink>,
    /// The lock that the last request asked for, until that is answered. Nothing may follow before.
    awaited_lock: Option<Lock>,
    /// How many operations wait for a registration, or are being moved by the transport.
    pub transfers: usize,
    /// New operations wait while a flush does, so that other threads cannot keep it waiting for ever.
    drain: Drain,
    /// How often a flush of the origin's buffers has ended.
    pub local_drains: u64,
    pub nudge: Nudge,
    pub is_listed: bool,
}

pub fn end_request(
    transport: &mut Transport<impl Link, impl Clock>,
    hooks: &Hooks,
    request: Option<Request>,
    is_ok: bool,
) {
    let (Some(request), end) = (request, hooks.end_request) else { return };
    // SAFETY: the closure holds only a function and a number.
    let callback = Some(unsafe { Callback::new(move |_: &Outcome| end(request, is_ok)) });
    transport.events.call_back(Completion { user: User::ENGINE, callback });
}

impl Stream {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.unanswered.is_empty() && self.open.is_empty() && self.queue.is_empty() && self.transfers == 0
    }

    #[inline(always)]
    pub fn takes_more(&self) -> bool {
        self.drain == Drain::Nothing && self.queue.len() < MOST_QUEUED
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty() || self.transfers > 0
    }

    /// Whether it needs the target's attention.
    pub fn has_requests(&self) -> bool {
        self.is_unanswered() || !self.queue.is_empty() || !self.open.is_empty()
    }

    #[inline(always)]
    pub fn is_unanswered(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn awaited_lock(&self) -> Option<Lock> {
        self.awaited_lock
    }

    /// Whether the open batch begins with a lock. It then waits for the next poll, in case the unlock comes first.
    #[inline(always)]
    pub fn is_opening_a_lock(&self) -> bool {
        self.open.head.lock != 0
    }

    pub fn lock(&mut self, lock: Lock) {
        self.seal();
        self.open.begun().head.lock = lock as u8;
    }

    pub fn unlock(&mut self, lock: Lock) {
        self.open.begun().head.unlock = lock as u8;
    }

    /// Returns whether there is anything to wait for.
    #[inline(always)]
    pub fn begin_drain(&mut self, drain: Drain) -> bool {
        let is_needed = drain == Drain::Remote || !self.has_freed_its_buffers();
        self.drain = self.drain.max(if is_needed { drain } else { Drain::Nothing });
        is_needed
    }

    #[inline(always)]
    fn has_freed_its_buffers(&self) -> bool {
        self.sinks.len() + self.longs + self.transfers == 0
    }

    #[inline(always)]
    pub fn review_drain(&mut self) {
        if self.drain == Drain::Local && self.has_freed_its_buffers() {
            (self.drain, self.local_drains) = (Drain::Nothing, self.local_drains + 1);
        }
    }

    /// Makes an idle stream ready for another use.
    #[inline(always)]
    pub fn reset(&mut self) {
        (self.drain, self.is_listed) = (Drain::Nothing, false);
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.queue.push_back(Item::Batch(std::mem::take(&mut self.open)));
        }
    }

    /// The job must not be nested, nor longer than `LONGEST_WITH_A_LOCK`.
    #[inline(always)]
    pub fn gather(
        &mut self,
        Job { action, offset, shape, len, buffers: Buffers { mut source, result }, request, .. }: Job,
    ) {
        let Batch { head, bytes } = self.open.begun();
        if let Shape::Flat(_) = shape {
            bytes.extend_from_slice(Command::new(Some(action), Form::Flat, offset, len, false).as_bytes());
        } else {
            let (form, repetition, skipped) = strides(&shape);
            bytes.extend_from_slice(
                Command::new(Some(action), form, offset.wrapping_add(skipped), len, false).as_bytes(),
            );
            bytes.extend_from_slice(repetition.as_bytes());
        }
        source.push_onto(bytes, action.source_len(len));
        if action.fetches() {
            head.reply_len += len as u16 + 1;
            self.expect(result, len, request);
        }
    }

    /// Adds a contiguous command to the open batch, if that has room and will leave when a reply comes.
    #[inline(always)]
    pub fn gather_quickly(&mut self, command: Command, source: Span, result: Option<Span>) -> bool {
        let fits = self.is_unanswered() && self.takes_more() && !self.open.is_full();
        if fits {
            self.open.begun().bytes.extend_from_slice(command.as_bytes());
            source.push_onto(&mut self.open.bytes);
            if let Some(result) = result {
                self.open.head.reply_len += command.len() as u16 + 1;
                self.expect(Walk::Flat(result), command.len(), None);
            }
        }
        fits
    }

    /// The next `len` bytes that are fetched go there.
    #[inline(always)]
    pub fn expect(&mut self, walk: Walk, len: usize, request: Option<Request>) {
        self.sinks.push_back(Sink::Data { walk, left: len, request });
    }

    #[inline(always)]
    pub fn note_sent(&mut self, head: RequestHead, len: usize) {
        let weight = len + usize::from(head.reply_len);
        self.unanswered.push_back((head.reply_len, weight as u16));
        (self.in_flight, self.awaited_lock) = (self.in_flight + weight, lock_of(head.lock));
    }

    /// Makes sure that the open batch has room for another operation. Returns whether a full one has been queued.
    #[inline(always)]
    pub fn make_room(&mut self) -> bool {
        let is_full = self.open.is_full();
        if is_full {
            self.seal();
        }
        is_full
    }

    pub fn queue_long(&mut self, mut job: Box<Job>) {
        self.seal();
        if let len @ 1..=SHORT = job.action.source_len(job.len) {
            let copy = job.copy.insert(Storage::new(len)).span();
            std::mem::replace(&mut job.buffers.source, Walk::Flat(copy)).pack(copy);
        }
        if job.action.fetches() {
            self.expect(std::mem::take(&mut job.buffers.result), job.len, job.request.take());
        }
        self.longs += 1;
        self.queue.push_back(Item::Long(job, 0));
    }

    /// Asks for the registration that holds these bytes. A job that needs it comes back from `take_reply`.
    pub fn describe(&mut self, offset: isize, len: usize, job: Option<Box<Job>>) {
        if self.open.bytes.len() > size_of::<RequestHead>() {
            self.seal();
        }
        let Batch { head, bytes } = self.open.begun();
        bytes.extend_from_slice(Command::new(None, Form::Strided, offset, 0, false).as_bytes());
        bytes.extend_from_slice(strides(&Shape::Flat(len)).1.as_bytes());
        head.reply_len += HANDLE_BYTES as u16 + 1;
        self.transfers += usize::from(job.is_some());
        self.sinks.push_back(Sink::Handle(job));
    }

    /// Sends what may go. Returns whether more could go if the link had room.
    #[inline(always)]
    pub fn pump(&mut self, sender: &mut Sender<'_, impl Link, impl Clock>) -> bool {
        let most_in_flight = MOST_IN_FLIGHT[usize::from(self.names.to.is_remote())];
        while self.awaited_lock.is_none() && self.unanswered.len() < MOST_UNANSWERED && self.in_flight < most_in_flight
        {
            if self.queue.is_empty() && (self.open.is_empty() || self.is_unanswered() && self.drain == Drain::Nothing) {
                break;
            } else if sender.outbox.is_stalled(self.names.to) {
                return true;
            }
            let (head, len) = match self.queue.front_mut() {
                None => send_batch(sender, &self.names, &mut self.open),
                Some(_) => self.send_from_the_queue(sender),
            };
            self.note_sent(head, len);
            sender.transport.counters.window_requests += 1;
        }
        false
    }

    #[inline(never)]
    fn send_from_the_queue(&mut self, sender: &mut Sender<'_, impl Link, impl Clock>) -> (RequestHead, usize) {
        let sent = match self.queue.front_mut().expect("it is not empty") {
            Item::Batch(batch) => {
                let sent = send_batch(sender, &self.names, batch);
                if self.open.bytes.capacity() == 0 {
                    std::mem::swap(&mut self.open.bytes, &mut batch.bytes);
                }
                sent
            }
            Item::Long(job, done) => {
                let sent = send_piece(sender, &self.names, job, done);
                if *done < job.len {
                    return sent;
                }
                end_request(sender.transport, sender.hooks, job.request, true);
                self.longs -= 1;
                sent
            }
        };
        self.queue.pop_front();
        sent
    }

    /// Takes the reply to the oldest request, and the registration that it may hold. Gives `None` if it does not fit.
    #[inline(always)]
    pub fn take_reply(
        &mut self,
        (transport, hooks): (&mut Transport<impl Link, impl Clock>, &Hooks),
        mut bytes: Span,
    ) -> Option<Option<Described>> {
        let (_, weight) = self.unanswered.pop_front().filter(|&(len, _)| usize::from(len) == bytes.len())?;
        (self.in_flight, self.awaited_lock) =
            (self.in_flight - usize::from(weight), self.awaited_lock.filter(|_| self.is_unanswered()));
        self.nudge.cancel();
        let mut described = None;
        while bytes.len() > 0 {
            let Sink::Data { walk, left, request } = self.sinks.front_mut()? else {
                let (handle, verdict) = (wire::take(&mut bytes, HANDLE_BYTES)?.read()?, wire::read(&mut bytes)?);
                let handle =
                    if verdict == Verdict::Done { Ok(RegionHandle::decode(&handle).ok()?) } else { Err(verdict) };
                let Some(Sink::Handle(job)) = self.sinks.pop_front() else { unreachable!("it was the first") };
                self.transfers -= usize::from(job.is_some());
                described = Some(Described(handle, job));
                continue;
            };
            let len = (bytes.len() - 1).min(*left);
            let (data, is_ok) = (wire::take(&mut bytes, len)?, wire::read::<Verdict>(&mut bytes)? == Verdict::Done);
            if is_ok {
                walk.unpack(data);
            }
            *left -= len;
            if *left == 0 {
                end_request(transport, hooks, *request, is_ok);
                self.sinks.pop_front();
            }
        }
        Some(described)
    }

    /// Drops everything but the transfers that the transport has, which it ends itself.
    pub fn fail(&mut self, transport: &mut Transport<impl Link, impl Clock>, hooks: &Hooks) {
        let queued =
            self.queue.drain(..).filter_map(|item| if let Item::Long(job, _) = item { job.request } else { None });
        let fetching = self.sinks.drain(..).filter_map(|sink| match sink {
            Sink::Data { request, .. } => request,
            Sink::Handle(job) => job.inspect(|_| self.transfers -= 1)?.request,
        });
        queued.chain(fetching).for_each(|request| end_request(transport, hooks, Some(request), false));
        self.unanswered.clear();
        (self.open, self.longs, self.in_flight, self.awaited_lock) = Default::default();
    }
}
