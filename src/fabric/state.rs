//! What all domains of a process hold together: endpoints, and the operations that are under way.

use super::abi::*;
use super::completions::{Completions, Sink, Ticket};
use super::memory::{Copies, Memory};
use super::tags::{PORTS, Port};
use super::vectors::Vectors;
use crate::base::span::Span;
use crate::engine::{Levels, Notification};
use crate::ffi::shared::Member;
use crate::link::region::RegionHandle;
use crate::tagged::{Id, Notify, Owner, Pattern, Tag};
use crate::transport::{Action, Endpoint as Peer, User};
use hashbrown::HashMap;
use slab::Slab;
use std::collections::VecDeque;
use std::ffi::c_void;

/// The kinds of operation that can be bound apart.
#[derive(Clone, Copy)]
pub enum Side {
    Send,
    Receive,
    Read,
    Write,
}

/// Names a registration of a peer's: its process, its domain there, and its key.
pub type RemoteKey = (Peer, u16, u64);

pub enum Handle {
    /// These operations wait for it.
    Coming(Vec<usize>),
    Known(RegionHandle),
}

pub struct Endpoint {
    /// Each endpoint is a user of the engine, so that closing it ends only its own work.
    pub member: Member,
    pub port: Port,
    pub caps: u64,
    /// Whether the application has promised that each context is a `fi_context`.
    pub owns_contexts: bool,
    /// Whether the keys in its domain are the provider's.
    pub has_provider_keys: bool,
    pub is_enabled: bool,
    pub vector: usize,
    pub sinks: [Sink; 4],
    /// For each side, `FI_COMPLETION` unless its queue was bound with `FI_SELECTIVE_COMPLETION`.
    pub implied: [u64; 4],
    pub transmit_flags: u64,
    pub receive_flags: u64,
    pub min_multi_recv: usize,
    /// The multi-receive buffers, and the untagged receives that were posted behind one, with their operations.
    pub unposted: VecDeque<(usize, Pattern)>,
    pub handles: HashMap<RemoteKey, Handle>,
}

impl Endpoint {
    pub const NO_VECTOR: usize = usize::MAX;

    /// `kind` is what the entry's flags will say.
    #[inline(always)]
    pub fn ticket(&self, side: Side, kind: u64, context: *mut c_void, flags: u64) -> Ticket {
        let flags = kind | (flags | self.implied[side as usize]) & FI_COMPLETION;
        Ticket { context, flags, sink: self.sinks[side as usize] }
    }

    /// Checks that the endpoint is enabled, and has these capabilities.
    #[inline(always)]
    pub fn check(&self, caps: u64) -> Outcome {
        require(self.is_enabled, FI_EOPBADSTATE)?;
        require(self.caps & caps == caps, FI_EOPNOTSUPP)
    }

    #[inline(always)]
    pub fn owner(&self, operation: usize) -> Owner {
        Owner { user: self.member.user, notify: Some(notify_of(operation)), is_on_device: false }
    }
}

#[inline(always)]
pub fn notify_of(operation: usize) -> Notify {
    Notify::MIN.saturating_add(operation)
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub action: Action,
    pub peer: Peer,
    pub address: u64,
    /// The message that follows a write with remote data.
    pub notice: Option<Tag>,
}

/// What an operation is waiting for.
pub enum Stage {
    Sending,
    /// The id is `Id::NONE` while the engine does not have the receive.
    Receiving(Id),
    /// The unused part of a multi-receive buffer.
    Sharing(Share),
    /// A message that goes into a part of the multi-receive buffer with this operation.
    Filling(usize),
    Transferring(Transfer),
    /// The read of a registration's handle.
    Fetching(RemoteKey),
}

pub struct Share {
    pub is_untouched: bool,
    /// The buffer takes no more messages once fewer bytes than this are left.
    pub least: usize,
    /// How many messages are on their way into it.
    pub unfinished: usize,
    /// Once it takes no more messages, whether that is because it was cancelled.
    pub was_cancelled: Option<bool>,
}

pub struct Operation {
    pub endpoint: usize,
    pub ticket: Ticket,
    pub memory: Memory,
    pub stage: Stage,
}

impl Operation {
    /// The buffer of an operation that has no list.
    pub fn span(&self) -> Span {
        if let Memory::Flat(span) = self.memory { span } else { Span::EMPTY }
    }
}

pub struct State {
    pub endpoints: Slab<Endpoint>,
    pub operations: Slab<Operation>,
    pub completions: Completions,
    pub vectors: Vectors,
    pub copies: Copies,
    /// How many of the operations are reads and writes.
    pub transfers: usize,
    /// The user whose receives a poll ends by the shortest way: the last to post one.
    pub receiver: User,
    /// The empty list that a poll gives the engine for its notifications.
    pub ended: Vec<Notification>,
    pub levels: Levels,
    pub idle_polls: u32,
    pub reads_since_poll: u8,
    /// Whether an idle poll gives up the core.
    pub yields: bool,
    last_port: Port,
}

// SAFETY: the pointers are the application's contexts and buffers, which libfabric lets any thread's progress touch.
unsafe impl Send for State {}

impl State {
    pub fn new(vectors: Vectors) -> Self {
        let (endpoints, operations, completions, copies, transfers, ended, levels, idle_polls, yields) =
            Default::default();
        let (receiver, last_port) = (User::ENGINE, PORTS as Port - 1);
        Self {
            endpoints,
            operations,
            completions,
            vectors,
            copies,
            transfers,
            receiver,
            ended,
            levels,
            idle_polls,
            reads_since_poll: 0,
            yields,
            last_port,
        }
    }

    /// Ports are taken in turn, so that late messages for a closed endpoint do not reach the next one.
    pub fn take_port(&mut self) -> Option<Port> {
        let mut ports = (1..=PORTS as Port).map(|step| (self.last_port + step) % PORTS as Port);
        self.last_port = ports.find(|&port| self.endpoints.iter().all(|(_, endpoint)| endpoint.port != port))?;
        Some(self.last_port)
    }

    pub fn sinks(&self) -> impl Iterator<Item = Sink> {
        self.endpoints.iter().flat_map(|(_, endpoint)| endpoint.sinks)
    }

    /// Takes an operation out of the table, once the engine has finished with its memory.
    #[inline(always)]
    pub fn retire(&mut self, operation: usize) -> Ticket {
        let Operation { ticket, memory, stage, .. } = self.operations.remove(operation);
        self.transfers -= usize::from(matches!(stage, Stage::Transferring(_)));
        self.copies.release(memory);
        ticket
    }
}
