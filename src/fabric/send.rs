//! Sending tagged and untagged messages.

use super::abi::*;
use super::completions::{Sink, Ticket};
use super::memory::Memory;
use super::state::{Endpoint, Operation, Side, Stage, State};
use super::tags::{Kind, Port, addressed};
use crate::base::buffer::Buffer;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::engine::Engine;
use crate::tagged::{LARGEST_IN_ONE_LINE, LARGEST_TINY, Message, Started, Tag};
use crate::transport::Endpoint as Peer;
use std::ffi::c_void;

/// At the default settings, a message of this size is one fragment on every link.
pub const INJECT_SIZE: usize = (12 << 10) - 16;
const POLLS_FOR_ROOM: usize = 128;
/// These levels of completion wait for the peer's engine.
const NEEDS_RECEIPT: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
pub const TRANSMIT_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | NEEDS_RECEIPT | FI_MATCH_COMPLETE;

/// What the application has asked for, beside its data.
#[derive(Clone, Copy)]
pub struct Order {
    pub to: fi_addr_t,
    pub data: Option<u32>,
    context: *mut c_void,
    manner: Manner,
}

/// Remote data has 4 bytes.
impl Order {
    #[inline(always)]
    pub fn plain(to: fi_addr_t, data: Option<u64>, context: *mut c_void) -> Self {
        Self { to, data: data.map(|data| data as u32), context, manner: Manner::Default }
    }

    #[inline(always)]
    pub fn injected(to: fi_addr_t, data: Option<u64>) -> Self {
        Self { manner: Manner::Inject, ..Self::plain(to, data, std::ptr::null_mut()) }
    }

    pub fn with_flags(to: fi_addr_t, data: u64, context: *mut c_void, flags: u64) -> Self {
        Self {
            manner: Manner::Flags(flags),
            ..Self::plain(to, (flags & FI_REMOTE_CQ_DATA != 0).then_some(data), context)
        }
    }
}

#[derive(Clone, Copy)]
enum Manner {
    /// With the endpoint's flags.
    Default,
    Flags(u64),
    /// An inject call, which has no entry unless it fails.
    Inject,
}

/// All that the quick way of injecting needs of an endpoint.
#[derive(Clone, Copy)]
pub struct Shortcut {
    vector: u32,
    port: Port,
}

impl Shortcut {
    /// It names no vector, so it always declines.
    pub const NONE: Self = Self { vector: u32::MAX, port: 0 };

    /// The quick way checks no capability, and counts nothing.
    pub fn of(own: &Endpoint, capability: u64) -> Self {
        let is_possible =
            own.check(capability | FI_SEND).is_ok() && own.sinks[Side::Send as usize].counter == Sink::UNBOUND;
        if is_possible { Self { vector: own.vector as u32, port: own.port } } else { Self::NONE }
    }
}

impl Kind {
    #[inline(always)]
    pub fn capability(self) -> u64 {
        if matches!(self, Self::Tagged { .. }) { FI_TAGGED } else { FI_MSG }
    }
}

impl State {
    /// Gives the ticket of a send, a read or a write, and the flags that apply.
    #[inline(always)]
    pub fn admit(&self, endpoint: usize, side: Side, kind: u64, order: Order) -> Outcome<(Ticket, u64)> {
        let own = &self.endpoints[endpoint];
        own.check(kind)?;
        let flags = match order.manner {
            Manner::Default => own.transmit_flags,
            Manner::Flags(flags) => flags,
            Manner::Inject => {
                return Ok((Ticket { flags: kind, ..own.ticket(side, kind, order.context, 0) }, FI_INJECT));
            }
        };
        require(flags & !(TRANSMIT_FLAGS | FI_MORE | FI_REMOTE_CQ_DATA) == 0, FI_EBADFLAGS)?;
        Ok((own.ticket(side, kind, order.context, flags), flags))
    }

    /// The quick way of an inject call. It may decline for any reason, and the caller then uses `send`.
    #[inline(always)]
    pub fn inject_quickly(&self, engine: &Engine, shortcut: Shortcut, to: fi_addr_t, tag: Tag, data: Span) -> bool {
        let Some(to) = self.vectors.in_use(shortcut.vector as usize, to) else { return false };
        let tag = addressed(tag, shortcut.port, to.port);
        match to.peer.is_remote() && data.len() <= LARGEST_IN_ONE_LINE {
            true => engine.send_tiny::<true>(to.peer, tag, data),
            false => send_whole(engine, to.peer, tag.0[0], tag.0[1], data),
        }
    }

    #[inline(never)]
    pub fn send(&mut self, engine: &Engine, endpoint: usize, kind: Kind, order: Order, mut memory: Memory) -> Outcome {
        let (ticket, flags) = self.admit(endpoint, Side::Send, kind.capability() | FI_SEND, order)?;
        require(flags & FI_INJECT == 0 || memory.len() <= INJECT_SIZE, FI_EMSGSIZE)?;
        let own = &self.endpoints[endpoint];
        let to = self.vectors.reach(engine, own.vector, order.to)?;
        let (is_synchronous, wants_receipt) = (flags & FI_MATCH_COMPLETE != 0, flags & NEEDS_RECEIPT != 0);
        // Between hosts a long message is better fetched, as the application may compute meanwhile.
        let is_blocking = !to.peer.is_remote();
        let tag = kind.message(own.port, to.port, order.data);
        // SAFETY: either the send ends in this call, or its operation keeps the memory.
        let data = unsafe { memory.buffer() };
        let message = Message { to: to.peer, tag, data, is_synchronous, wants_receipt, is_blocking };
        if message.is_plain() && self.send_without_a_copy(engine, message, flags).map_err(refuse)? {
            self.completions.end(&ticket, Status::Ok);
            return Ok(());
        } else if flags & FI_INJECT != 0 {
            memory = self.copies.make(memory).inspect_err(|_| self.poll(engine))?;
        }
        // SAFETY: as above.
        let message = Message { data: unsafe { memory.buffer() }, ..message };
        let operation = self.operations.insert(Operation { endpoint, ticket, memory, stage: Stage::Sending });
        self.start_send(engine, operation, message).map_err(|error| {
            self.retire(operation);
            refuse(error)
        })
    }

    /// Once one injected message has been copied, all later ones are, and they leave only at the next poll. So the first
    /// waits a moment for a neighbour that is still reading.
    #[inline(always)]
    fn send_without_a_copy(&mut self, engine: &Engine, message: Message, flags: u64) -> Result<bool> {
        let may_wait = flags & FI_INJECT != 0 && self.copies.is_empty() && !message.to.is_remote() && !self.yields;
        for _ in 0..if may_wait { POLLS_FOR_ROOM } else { 0 } {
            if engine.send_whole(message)? {
                return Ok(true);
            }
            self.poll_thoroughly(engine);
        }
        engine.send_whole(message)
    }

    fn start_send(&mut self, engine: &Engine, operation: usize, message: Message) -> Result<()> {
        let owner = self.endpoints[self.operations[operation].endpoint].owner(operation);
        if let Started::Ended(report) = engine.send_tagged(message, owner)? {
            self.end_send(operation, report.status);
        }
        Ok(())
    }

    /// Tells the target of a write with remote data, which completes when that has arrived.
    pub fn send_notice(&mut self, engine: &Engine, operation: usize, to: Peer, tag: Tag) {
        let message =
            Message { to, tag, data: Buffer::EMPTY, is_synchronous: false, wants_receipt: true, is_blocking: false };
        if let Err(error) = self.start_send(engine, operation, message) {
            self.end_send(operation, error.status());
        }
    }

    pub fn end_send(&mut self, operation: usize, status: Status) {
        let ticket = self.retire(operation);
        self.completions.end(&ticket, status);
    }
}

/// An error is left for `send` to meet again. The tag is passed as two words, so that it stays in registers.
#[inline(never)]
fn send_whole(engine: &Engine, to: Peer, low: u64, high: u64, data: Span) -> bool {
    let message = Message {
        to,
        tag: Tag([low, high]),
        data: data.into(),
        is_synchronous: false,
        wants_receipt: false,
        is_blocking: true,
    };
    match data.len() {
        ..=LARGEST_TINY => engine.send_tiny::<false>(to, message.tag, data),
        len => len <= INJECT_SIZE && engine.send_whole(message).unwrap_or(false),
    }
}
