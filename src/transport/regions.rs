//! The memory that peers may reach.

use super::named::Names;
use super::{Endpoint, Transport, User};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::region::{RegionHandle, RegionKey};
use crate::link::{Lane, Link};
use crate::memory::Accelerator;
use slab::Slab;

struct Region {
    handle: RegionHandle,
    memory: Span,
    user: User,
}

pub struct Regions {
    table: Slab<Region>,
    generation: u64,
    names: Names,
}

impl Regions {
    pub fn new(seed: u64) -> Self {
        Self { table: Slab::new(), generation: seed, names: Names::default() }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    fn next_handle(&mut self, memory: Span, access: u8) -> RegionHandle {
        self.generation = self.generation.wrapping_add(1);
        let key = RegionKey { index: self.table.vacant_key() as u32, generation: self.generation };
        RegionHandle::new(key, access, memory.start().addr() as u64, memory.len() as u64)
    }

    #[inline]
    fn find(&self, key: RegionKey) -> Option<&Region> {
        self.table.get(key.index as usize).filter(|region| region.handle.key == key)
    }

    #[inline]
    pub fn handle(&self, key: RegionKey) -> Option<&RegionHandle> {
        self.find(key).map(|region| &region.handle)
    }

    /// The bytes that a peer asks for, if it may have them.
    #[inline]
    pub fn resolve(&self, key: RegionKey, address: u64, len: usize, access: u8) -> std::result::Result<Span, Status> {
        let Some(region) = self.find(key) else { return self.names.resolve(key, address, len, access) };
        match region.handle.permits(address, len, access) {
            Status::Ok => region.memory.part_at(address, len).ok_or(Status::OutOfRange),
            refusal => Err(refusal),
        }
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// The memory must stay valid until it is deregistered. Naming the one peer that will use it can spare pinning.
    pub fn register(&mut self, user: User, memory: Span, access: u8, only_for: Option<Endpoint>) -> RegionHandle {
        let mut handle = self.regions.next_handle(memory, access);
        let only_for =
            only_for.and_then(|endpoint| self.peers.find(endpoint)).map(|peer| peer.destination(Lane::OneSided));
        self.link.expose(&mut handle, memory, only_for);
        self.regions.table.insert(Region { handle, memory, user });
        handle
    }

    /// Registers device memory for the engine's own use with one peer, if an adapter accepts it. Requests by message
    /// cannot reach it.
    pub fn register_dmabuf(
        &mut self,
        memory: Span,
        accelerator: &mut dyn Accelerator,
        access: u8,
        peer: Endpoint,
    ) -> Option<RegionHandle> {
        let (mut handle, to) =
            (self.regions.next_handle(memory, access), self.peers.find(peer)?.destination(Lane::OneSided));
        self.link.expose_dmabuf(&mut handle, memory, accelerator, to).then_some(())?;
        self.regions.table.insert(Region { handle, memory: Span::EMPTY, user: User::ENGINE });
        Some(handle)
    }

    pub fn deregister(&mut self, key: RegionKey) -> Result<RegionHandle> {
        self.regions
            .find(key)
            .ok_or_else(|| Status::Invalid.because("the handle is not a live registration of this process"))?;
        self.link.conceal(key.index);
        Ok(self.regions.table.remove(key.index as usize).handle)
    }

    pub fn names(&mut self) -> &mut Names {
        &mut self.regions.names
    }

    pub fn deregister_all(&mut self, user: User) {
        self.regions.table.retain(|_, region| {
            if region.user == user {
                self.link.conceal(region.handle.key.index);
            }
            region.user != user
        });
    }

    /// Checks a local buffer against the handle that the host gave for it.
    pub fn check_local(&self, key: RegionKey, buffer: Span) -> Result<()> {
        let inside = self.regions.resolve(key, buffer.start().addr() as u64, buffer.len(), 0);
        inside.map(drop).map_err(|status| status.because("the local buffer is outside its registration"))
    }
}
