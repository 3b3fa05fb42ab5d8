//! The host's registrations as adapters see them, and the owner's own way to words that an adapter guards.
//!
//! An adapter's atomics are not coherent with the CPU's. So where a region's domain is an adapter, an atomic that
//! comes by message goes through that adapter too, on a queue pair that is connected to itself.

use super::{Chunk, Domain};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::port::{Contact, Route};
use crate::device::{
    Completions, Cq, Device, Failure, LOCAL_WRITE, Partner, Qp, QpSpec, REMOTE_ATOMIC, REMOTE_WRITE, Remote, Sge, Verb,
    Work,
};
use crate::link::WordOp;
use crate::link::region::RegionHandle;
use crate::memory::{Accelerator, CachedRegistration};
use hashbrown::HashMap;

/// An adapter that has died completes nothing, so the wait ends after this many polls, which take several seconds.
const MOST_POLLS: u32 = 50_000_000;

struct MemoryRegion {
    memory: Span,
    /// The region's registration on each adapter that could pin it, with the adapter's number and the rights given
    /// there.
    references: Vec<(usize, u8, CachedRegistration)>,
    is_device_memory: bool,
}

struct Loopback {
    qp: Qp,
    cq: Cq,
    result: Chunk,
    /// A port that changes state, or a failure, may have stopped the queue pair.
    is_stale: bool,
}

pub struct Regions {
    /// The host's memory regions, by the index of their registration.
    table: HashMap<u32, MemoryRegion>,
    /// The adapter that applies atomics to newly registered memory, unless the CPU does.
    atomic_adapter: Option<usize>,
    loopback: Option<Loopback>,
}

impl Regions {
    pub fn new(atomic_adapter: Option<usize>) -> Self {
        Self { table: HashMap::new(), atomic_adapter, loopback: None }
    }
}

impl<D: Device> Domain<D> {
    pub fn is_worth_pinning(&mut self, memory: Span) -> bool {
        self.cache.is_worth_pinning(&mut self.device, memory)
    }

    /// Pins the local memory of one transfer, until `release_local`.
    pub fn acquire_local(&mut self, adapter: usize, memory: Span, access: u8) -> Option<CachedRegistration> {
        self.cache.acquire(&mut self.device, adapter, memory, access)
    }

    pub fn release_local(&mut self, cached: CachedRegistration) {
        self.cache.give_back(&mut self.device, cached);
    }

    pub fn note_port_change(&mut self) {
        self.regions.loopback.iter_mut().for_each(|loopback| loopback.is_stale = true);
    }

    #[cfg(test)]
    pub fn has_leaked_a_registration(&self) -> bool {
        self.regions.table.is_empty() && self.cache.references() > 0
    }

    /// Pins the memory on the adapters in the mask, as far as it can, and puts the keys in the handle.
    pub fn expose(&mut self, handle: &mut RegionHandle, memory: Span, adapters: u8) {
        let mut references = Vec::new();
        for adapter in (0..self.device.adapters().len()).filter(|&each| adapters >> each & 1 == 1) {
            let is_domain = handle.access & REMOTE_ATOMIC != 0
                && self.regions.atomic_adapter == Some(adapter)
                && self.has_loopback(adapter);
            let access = handle.access & if is_domain { u8::MAX } else { !REMOTE_ATOMIC };
            let access = access | if access & (REMOTE_WRITE | REMOTE_ATOMIC) != 0 { LOCAL_WRITE } else { 0 };
            let Some(cached) = self.cache.acquire(&mut self.device, adapter, memory, access) else { continue };
            if access & !LOCAL_WRITE != 0 {
                handle.set_key(adapter, cached.registration.remote_key);
            }
            handle.atomic_adapter = handle.atomic_adapter.or(is_domain.then_some(adapter as u8));
            references.push((adapter, access, cached));
        }
        self.regions.table.insert(handle.key.index, MemoryRegion { memory, references, is_device_memory: false });
    }

    /// See `RemoteMemory::expose_dmabuf`. The handle's access is `REMOTE_READ` for a source, and `LOCAL_WRITE` for a sink.
    pub fn expose_dmabuf(
        &mut self,
        handle: &mut RegionHandle,
        memory: Span,
        accelerator: &mut dyn Accelerator,
        adapters: u8,
    ) -> bool {
        let mut references = Vec::new();
        for adapter in (0..self.device.adapters().len()).filter(|&each| adapters >> each & 1 == 1) {
            let is_iwarp_sink = handle.access == LOCAL_WRITE && self.device.adapters()[adapter].is_iwarp;
            let access = handle.access | if is_iwarp_sink { REMOTE_WRITE } else { 0 };
            if let Some(cached) = self.cache.acquire_dmabuf(&mut self.device, adapter, memory, access, accelerator) {
                handle.set_key(adapter, cached.registration.remote_key);
                references.push((adapter, access, cached));
            }
        }
        let region = (!references.is_empty()).then_some(MemoryRegion { memory, references, is_device_memory: true });
        region.map(|region| self.regions.table.insert(handle.key.index, region)).is_some()
    }

    /// Host memory can always be pinned or copied, but device memory needs its registration on this very adapter.
    pub fn can_use(&self, local_region: Option<u32>, adapter: usize) -> bool {
        let on_device =
            local_region.and_then(|index| self.regions.table.get(&index)).filter(|each| each.is_device_memory);
        on_device.is_none_or(|region| region.references.iter().any(|(on, ..)| *on == adapter))
    }

    pub fn conceal(&mut self, index: u32) {
        for (_, _, cached) in self.regions.table.remove(&index).into_iter().flat_map(|region| region.references) {
            self.cache.give_back(&mut self.device, cached);
        }
    }

    /// The key of a registration of the host's, if it holds this memory with these rights.
    pub fn local_key(&self, index: u32, adapter: usize, memory: Span, access: u8) -> Option<u32> {
        let region = self.regions.table.get(&index)?;
        region.memory.part_at(memory.start().addr() as u64, memory.len())?;
        let (_, _, cached) =
            region.references.iter().find(|(on, given, _)| *on == adapter && given & access == access)?;
        Some(cached.registration.local_key)
    }

    fn has_loopback(&mut self, adapter: usize) -> bool {
        if self.regions.loopback.is_none() {
            self.regions.loopback =
                self.open_loopback(adapter).inspect_err(|error| log::warn!("atomics stay with the CPU: {error}")).ok();
            self.regions.atomic_adapter = self.regions.atomic_adapter.filter(|_| self.regions.loopback.is_some());
        }
        self.regions.loopback.is_some()
    }

    fn open_loopback(&mut self, adapter: usize) -> Result<Loopback> {
        let cq = self.device.create_cq(adapter, 4)?;
        Ok(Loopback {
            qp: self.connect_to_itself(adapter, cq)?,
            cq,
            result: self.pin(adapter, 8, LOCAL_WRITE)?,
            is_stale: false,
        })
    }

    fn connect_to_itself(&mut self, adapter: usize, cq: Cq) -> Result<Qp> {
        let ports = self.device.ports();
        let port = ports.iter().position(|port| usize::from(port.adapter) == adapter).ok_or(Status::Internal)?;
        let (to, mtu) = (
            Contact { gid: ports[port].gids[0].bytes, lid: ports[port].lid, service: ports[port].service },
            ports[port].mtu,
        );
        let port = port as u8;
        let new =
            self.device.create_qp(QpSpec { port, cq, send_depth: 2, sges: 1, receive_depth: 0, is_bulk: false })?;
        let route = Route { port, gid: 0, to };
        let partner = Partner { route, number: new.number, mtu, reads: 1, secret: 0, is_caller: true };
        self.device.connect_qp(new.qp, &partner).map(|_| new.qp).inspect_err(|_| self.device.destroy_qp(new.qp))
    }

    /// Waits for the adapter, which takes a few microseconds, or fails when its retries run out.
    pub fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        let key = region.atomic_adapter.and_then(|adapter| region.key_on(adapter.into()));
        if let Some((adapter, &Loopback { qp, cq, is_stale: true, .. })) =
            self.regions.atomic_adapter.zip(self.regions.loopback.as_ref())
        {
            let new = self.connect_to_itself(adapter, cq)?;
            self.device.destroy_qp(qp);
            self.device.poll(cq, &mut Completions::new());
            self.regions.loopback.iter_mut().for_each(|loopback| loopback.qp = new);
        }
        let (key, Loopback { qp, cq, result, is_stale }) =
            key.zip(self.regions.loopback.as_mut()).ok_or(Status::Internal)?;
        *is_stale = true;
        let (verb, sges) =
            (op.verb(Remote { address, key }), [Sge::new(result.memory.take(8), result.registration.local_key)]);
        self.device.post(*qp, Work { id: 0, verb, sges: &sges, inline: false, signalled: true })?;
        let mut completions = Completions::new();
        for polls in 0..MOST_POLLS {
            self.device.poll(*cq, &mut completions);
            if !completions.is_empty() {
                break;
            } else if polls > 200 {
                self.device.pause();
            }
        }
        match completions.first().map_or(Some(Failure::NoAnswer), |completion| completion.failure) {
            None => {
                *is_stale = false;
                Ok(result.memory.load_word())
            }
            Some(failure) => {
                Err(Status::System.because(format!("an atomic through our own adapter failed: {failure}")))
            }
        }
    }
}

impl WordOp {
    pub fn verb(self, at: Remote) -> Verb {
        match self {
            Self::Add(operand) => Verb::FetchAdd(at, operand),
            Self::CompareSwap { compare, swap } => Verb::CompareSwap { at, compare, swap },
        }
    }
}
