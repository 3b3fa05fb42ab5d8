//! Registrations, reads and writes.
//!
//! A key has 8 bytes, and the engine's handle 64. Where the application chooses keys, a key is a `Name`, and transfers go
//! by message. Where the provider does, a key names a copy of the handle, which a peer reads at the key's first use, so
//! that adapters and the kernel can move the data. Only those keys are never used again, which makes that safe.

use super::abi::*;
use super::completions::{Sink, Ticket};
use super::memory::Memory;
use super::receive::entry_of;
use super::send::{INJECT_SIZE, Order};
use super::state::{Handle, Operation, RemoteKey, Side, Stage, State, Transfer, notify_of};
use super::tags::{Kind, length_written};
use crate::base::buffer::Buffer;
use crate::base::callback::Callback;
use crate::base::error::Status;
use crate::base::span::Span;
use crate::engine::Engine;
use crate::link::region::{HANDLE_BYTES, REMOTE_READ, RegionHandle, RegionKey};
use crate::tagged::{Owner, Report, Started};
use crate::transport::{Action, Completion, Name, Named, Outcome as Ending, Request, User};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Beyond so many reads and writes, callers are told to try again.
pub const MOST_TRANSFERS: usize = 4096;
/// An endpoint forgets the handles that it has read when it has this many, as nothing tells it which have ended.
const MOST_HANDLES: usize = 1 << 15;

fn name_of_memory(domain: u16, key: u64) -> Name {
    Name::new(domain << 1, key)
}

fn name_of_handle(domain: u16, key: u64) -> Name {
    Name::new(domain << 1 | 1, key)
}

pub fn new_key() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

/// What peers can reach of one registration.
#[derive(Default)]
pub struct Exposure {
    names: Vec<Name>,
    region: Option<RegionKey>,
    handle: Vec<u8>,
}

impl Exposure {
    /// Peers give offsets into the memory, which must stay valid until `end`.
    pub fn with_chosen_key(engine: &Engine, domain: u16, key: u64, memory: Span, access: u8) -> Outcome<Self> {
        let name = name_of_memory(domain, key);
        require(engine.name_memory(name, Named { memory, first: 0, access }), FI_ENOKEY)?;
        Ok(Self { names: vec![name], ..Self::default() })
    }

    /// Peers give virtual addresses. The memory must stay valid until `end`, and the key be one from `new_key`.
    pub fn with_new_key(engine: &Engine, user: User, domain: u16, key: u64, memory: Span, access: u8) -> Self {
        // For a dynamic window an MPI registers all addresses, which nothing can pin.
        let (mut exposure, handle) = if memory.start().is_null() {
            let everything = Self::with_chosen_key(engine, domain, key, memory, access).unwrap_or_default();
            (everything, name_of_memory(domain, key).handle())
        } else {
            let handle = engine.register(user, memory, access, None);
            (Self { region: Some(handle.key), ..Self::default() }, handle)
        };
        exposure.handle = handle.encode().into();
        // SAFETY: peers only read the bytes, which lie on the heap until `end` has withdrawn their name.
        let memory = unsafe { Span::of(&exposure.handle) };
        engine.name_memory(name_of_handle(domain, key), Named { memory, first: 0, access: REMOTE_READ });
        exposure.names.push(name_of_handle(domain, key));
        exposure
    }

    pub fn is_reachable(&self) -> bool {
        !self.names.is_empty()
    }

    pub fn end(&self, engine: &Engine) -> Outcome {
        self.names.iter().for_each(|&name| engine.withdraw_name(name));
        self.region.map_or(Ok(()), |key| engine.deregister(key).map_err(refuse))
    }
}

/// The far end of a read or a write.
#[derive(Clone, Copy)]
pub struct Target {
    pub is_write: bool,
    pub address: u64,
    pub key: u64,
}

impl State {
    pub fn transfer(
        &mut self,
        engine: &Engine,
        endpoint: usize,
        target: Target,
        order: Order,
        memory: Memory,
    ) -> Outcome {
        let (side, kind, action) =
            if target.is_write { (Side::Write, FI_WRITE, Action::Put) } else { (Side::Read, FI_READ, Action::Get) };
        let (ticket, flags) = self.admit(endpoint, side, FI_RMA | kind, order)?;
        let (own, is_injected) = (&self.endpoints[endpoint], target.is_write && flags & FI_INJECT != 0);
        require(!is_injected || memory.len() <= INJECT_SIZE, FI_EMSGSIZE)?;
        let to = self.vectors.reach(engine, own.vector, order.to)?;
        let notice = order.data.map(|data| Kind::Written(memory.len()).message(own.port, to.port, Some(data)));
        let transfer = Transfer { action, peer: to.peer, address: target.address, notice };
        let admitted = require(self.transfers < MOST_TRANSFERS, FI_EAGAIN);
        let memory = admitted.and_then(|()| if is_injected { self.copies.make(memory) } else { Ok(memory) });
        let memory = memory.inspect_err(|_| self.poll(engine))?;
        let is_empty = memory.len() == 0;
        self.transfers += 1;
        let operation = Operation { endpoint, ticket, memory, stage: Stage::Transferring(transfer) };
        let (operation, own) = (self.operations.insert(operation), &mut self.endpoints[endpoint]);
        let key = (to.peer, to.domain, target.key);
        match own.handles.get_mut(&key) {
            // Without data, the address and the key need not be valid.
            _ if is_empty => self.end_transfer(engine, operation, Status::Ok),
            Some(&mut Handle::Known(handle)) => self.start_transfer(engine, operation, transfer, handle),
            Some(Handle::Coming(waiting)) => waiting.push(operation),
            None if own.has_provider_keys => self.fetch_handle(engine, endpoint, key, operation),
            None => self.start_transfer(engine, operation, transfer, name_of_memory(to.domain, target.key).handle()),
        }
        Ok(())
    }

    fn start_transfer(&mut self, engine: &Engine, index: usize, transfer: Transfer, region: RegionHandle) {
        let operation = &mut self.operations[index];
        let (user, own_engine) = (self.endpoints[operation.endpoint].member.user, &raw const *engine);
        // SAFETY: only this engine runs the callback, and then outside its gate.
        let callback = unsafe {
            Callback::new(move |&Ending { status, .. }: &Ending| {
                (*own_engine).keep_notification((user, notify_of(index), Report { status, ..Report::default() }));
            })
        };
        // SAFETY: the operation keeps the memory until the callback has run.
        let flat = unsafe { operation.memory.buffer() }.flat();
        let request = Request {
            action: transfer.action,
            local: flat.unwrap_or(Span::EMPTY),
            local_region: None,
            address: transfer.address,
            region,
            ordered: false,
            completion: Completion { user, callback: Some(callback) },
        };
        let outcome = match flat {
            Some(_) => engine.submit(transfer.peer, request),
            None => engine.submit_list(transfer.peer, request, operation.memory.segments()),
        };
        outcome.unwrap_or_else(|error| self.end_transfer(engine, index, error.status()));
    }

    #[cold]
    fn fetch_handle(&mut self, engine: &Engine, endpoint: usize, key: RemoteKey, first: usize) {
        let handles = &mut self.endpoints[endpoint].handles;
        if handles.len() >= MOST_HANDLES {
            handles.retain(|_, handle| matches!(handle, Handle::Coming(_)));
        }
        handles.insert(key, Handle::Coming(vec![first]));
        let (memory, (peer, domain, number)) = (Memory::Copy(vec![0; HANDLE_BYTES]), key);
        let fetch =
            self.operations.insert(Operation { endpoint, ticket: Ticket::SILENT, memory, stage: Stage::Fetching(key) });
        let transfer = Transfer { action: Action::Get, peer, address: 0, notice: None };
        self.start_transfer(engine, fetch, transfer, name_of_handle(domain, number).handle());
    }

    fn take_handle(&mut self, engine: &Engine, fetch: usize, key: RemoteKey, status: Status) {
        let Operation { endpoint, memory, .. } = self.operations.remove(fetch);
        let handle = match memory {
            Memory::Copy(bytes) if status == Status::Ok => {
                bytes.first_chunk().and_then(|bytes| RegionHandle::decode(bytes).ok()).ok_or(Status::Protocol)
            }
            _ => Err(status),
        };
        let handles = &mut self.endpoints[endpoint].handles;
        let Some(Handle::Coming(waiting)) = handles.remove(&key) else { unreachable!("it was asked for") };
        handles.extend(handle.map(|handle| (key, Handle::Known(handle))));
        for operation in waiting {
            let Stage::Transferring(transfer) = self.operations[operation].stage else { unreachable!("it waits") };
            match handle {
                Ok(handle) => self.start_transfer(engine, operation, transfer, handle),
                Err(status) => self.end_transfer(engine, operation, status),
            }
        }
    }

    pub fn end_transfer(&mut self, engine: &Engine, index: usize, status: Status) {
        let operation = &mut self.operations[index];
        match operation.stage {
            Stage::Fetching(key) => self.take_handle(engine, index, key, status),
            Stage::Transferring(Transfer { peer, notice: Some(notice), .. }) if status == Status::Ok => {
                (operation.stage, self.transfers) = (Stage::Sending, self.transfers - 1);
                self.send_notice(engine, index, peer, notice);
            }
            _ => {
                let ticket = self.retire(index);
                self.completions.end(&ticket, status);
            }
        }
    }

    /// Makes an entry for each write with remote data that has reached the endpoint.
    pub fn report_remote_writes(&mut self, engine: &Engine, endpoint: usize) {
        let own = &self.endpoints[endpoint];
        let (pattern, owner) = (Kind::Written(0).pattern(None, own.port), Owner::silent(own.member.user));
        let sink = Sink { counter: Sink::UNBOUND, ..own.sinks[Side::Receive as usize] };
        let ticket = Ticket { flags: FI_RMA | FI_REMOTE_WRITE | FI_COMPLETION, sink, ..Ticket::SILENT };
        while let Some((envelope, id)) = engine.probe(&pattern, true) {
            if let Ok(Started::Ended(_)) = engine.receive_claimed(id, Buffer::EMPTY, owner) {
                let entry = entry_of(&ticket, envelope.tag, length_written(envelope.tag));
                self.completions.succeed(&ticket, fi_cq_tagged_entry { tag: 0, ..entry });
            }
        }
    }
}
