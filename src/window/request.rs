//! Making requests out of operations: a batch of short ones, or one piece of a long one.
#![allow(unsafe_code)]

use super::access::Action;
use super::layouts::SentLayouts;
use super::operation::{Buffers, Hooks, Rank, Request};
use super::outbox::Outbox;
use super::shape::Shape;
use super::wire::{Command, Form, LARGEST_PIECE, REQUEST, Repetition, RequestHead};
use crate::base::clock::Clock;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::Link;
use crate::transport::{Endpoint, Transport};
use zerocopy::IntoBytes;

/// The longest operation that is gathered with others. A batch is full once it or its reply is this long.
pub const SHORT: usize = 2 << 10;
/// The most that a request holds besides one operation's data.
const HEADS: usize = size_of::<RequestHead>() + size_of::<Command>() + size_of::<Repetition>();

/// An operation that has been accepted.
pub struct Job {
    pub action: Action,
    pub offset: isize,
    pub shape: Shape,
    pub len: usize,
    pub buffers: Buffers,
    pub request: Option<Request>,
    /// Holds the source, if that is short and could not be gathered.
    pub copy: Option<Storage>,
}

/// Commands, behind room for their head.
#[derive(Default)]
pub struct Batch {
    pub head: RequestHead,
    pub bytes: Vec<u8>,
}

impl Batch {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.bytes.len().max(self.head.reply_len.into()) >= SHORT
    }

    #[inline(always)]
    pub fn begun(&mut self) -> &mut Self {
        if self.is_empty() {
            self.bytes.extend_from_slice(&[0; size_of::<RequestHead>()]);
        }
        self
    }
}

#[derive(Clone, Copy, Default)]
pub struct Names {
    pub window: u32,
    pub rank: Rank,
    pub to: Endpoint,
    /// The window's number at the target, and this stream's number here.
    pub head: RequestHead,
    /// No other stream has it.
    pub serial: u64,
}

/// What a stream sends with.
pub struct Sender<'a, L, C> {
    pub transport: &'a mut Transport<L, C>,
    pub outbox: &'a mut Outbox,
    pub layouts: &'a mut SentLayouts,
    pub hooks: &'static Hooks,
    /// How many ranks the window has.
    pub ranks: usize,
}

/// The form and the repetition of a shape that needs no layout, and what it adds to the offset.
#[inline(always)]
pub fn strides(shape: &Shape) -> (Form, Repetition, isize) {
    match *shape {
        Shape::Flat(len) => (Form::Strided, Repetition { unit: len, count: 1, stride: 0 }, 0),
        Shape::Strided(each) => {
            (Form::Strided, Repetition { unit: each.len, count: each.count, stride: each.stride }, each.offset)
        }
        Shape::Nested { count, extent, .. } => (Form::Cached, Repetition { unit: 0, count, stride: extent }, 0),
    }
}

/// Each of these two gives the head and the length of the request that it has sent.
#[inline(always)]
pub fn send_batch(
    sender: &mut Sender<'_, impl Link, impl Clock>,
    names: &Names,
    batch: &mut Batch,
) -> (RequestHead, usize) {
    let head = RequestHead { window: names.head.window, stream: names.head.stream, ..std::mem::take(&mut batch.head) };
    batch.bytes[..size_of::<RequestHead>()].copy_from_slice(head.as_bytes());
    let len = batch.bytes.len();
    // SAFETY: the outbox copies the bytes before it returns.
    sender.outbox.send_copy(sender.transport, names.to, REQUEST, unsafe { Span::of(&batch.bytes) });
    batch.bytes.clear();
    (head, len)
}

pub fn send_piece(
    sender: &mut Sender<'_, impl Link, impl Clock>,
    names: &Names,
    job: &mut Job,
    done: &mut usize,
) -> (RequestHead, usize) {
    let (action, to) = (job.action, names.to);
    let most = match to.is_remote() {
        true => sender.transport.link.one_sided_room(to.index(), HEADS + LARGEST_PIECE).max(256) - HEADS,
        // Shorter pieces would let the two ends copy at the same time, but each costs more than that saves.
        false => LARGEST_PIECE,
    };
    let len = (job.len - *done).min(action.whole_elements(most));
    let (mut form, mut repetition, skipped) = strides(&job.shape);
    if *done > 0 {
        form = Form::Continued;
    } else if let Shape::Nested { layout, .. } = &job.shape {
        (form, repetition.unit) = sender.layouts.name((sender.transport, sender.outbox), to, layout, sender.ranks);
    }
    *done += len;
    let command = Command::new(Some(action), form, job.offset.wrapping_add(skipped), len, *done < job.len);
    let head = RequestHead { reply_len: if action.fetches() { len as u16 + 1 } else { 0 }, ..names.head };
    let repetition = if form == Form::Continued { &[] } else { repetition.as_bytes() };
    let total = size_of_val(&head) + size_of_val(&command) + repetition.len() + action.source_len(len);
    sender.outbox.send(sender.transport, (to, REQUEST, total), |room| {
        job.buffers
            .source
            .pack(room.append_bytes(head.as_bytes()).append_bytes(command.as_bytes()).append_bytes(repetition));
    });
    (head, total)
}
