//! What all peers share on the adapters: pinned buffers within a budget, completion queues and registrations.

mod buffers;
mod completion_queues;
mod pools;
mod registration;
mod work_id;

pub use buffers::{Buffer, Chunk, stride};
pub use completion_queues::Reservation;
pub use pools::Need;
pub use work_id::WorkId;

use crate::base::error::{Error, Result};
use crate::device::port::Port;
use crate::device::{Adapter, Completions, Cq, Device, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE, STRICT_ORDER};
use crate::link::LinkCounters;
use crate::memory::Cache;
use completion_queues::CompletionQueues;
use pools::Pools;
use registration::Regions;

const PAUSE_AFTER_A_REFUSAL: u8 = 50;

#[derive(Default)]
struct Nic {
    failure: Option<Error>,
    pools: Pools,
    /// See `Domain::flush_byte`.
    flush: Option<Chunk>,
}

/// The bytes that the link may pin for itself.
struct Budget {
    limit: usize,
    pinned: usize,
    /// What is set aside for the connections that may yet be made.
    reserved: usize,
    /// After a registration has failed, nothing optional is pinned for so many more ticks.
    pause: u8,
}

/// The adapters, with all that has been pinned or made on them for no peer in particular.
pub struct Domain<D> {
    device: D,
    budget: Budget,
    nics: Vec<Nic>,
    cqs: CompletionQueues,
    cache: Cache,
    regions: Regions,
}

impl<D: Device> Domain<D> {
    pub fn new(device: D, budget: usize, cache: Cache, atomic_adapter: Option<usize>) -> Self {
        let nics = device.adapters().iter().map(|_| Nic::default()).collect();
        let budget = Budget { limit: budget, pinned: 0, reserved: 0, pause: 0 };
        Self { device, budget, nics, cqs: Default::default(), cache, regions: Regions::new(atomic_adapter) }
    }

    #[inline(always)]
    pub fn device(&self) -> &D {
        &self.device
    }

    #[inline(always)]
    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }

    pub fn ports(&self) -> &[Port] {
        self.device.ports()
    }

    pub fn adapter_of(&self, port: u8) -> usize {
        self.ports()[usize::from(port)].adapter.into()
    }

    pub fn limits(&self, adapter: usize) -> &Adapter {
        &self.device.adapters()[adapter]
    }

    pub fn has_several_ports(&self) -> bool {
        self.ports().iter().any(|other| other.name != self.ports()[0].name)
    }

    /// Nothing is sent or heard on a failed adapter any more, so no route leads through it.
    pub fn note_failure(&mut self, adapter: usize, cause: Error) {
        self.nics[adapter].failure = Some(cause);
    }

    pub fn is_dead(&self, port: u8) -> bool {
        self.nics[self.adapter_of(port)].failure.is_some()
    }

    /// Says why nothing can be reached any more, if every adapter has failed.
    pub fn total_failure(&self) -> Option<Error> {
        self.nics.iter().all(|nic| nic.failure.is_some()).then(|| self.nics.last()?.failure.clone())?
    }

    pub fn reserve_for_connections(&mut self, bytes: usize) {
        self.budget.reserved = bytes;
    }

    /// Gives the bytes that may still be pinned for something that the link can do without.
    pub fn room_in_budget(&self) -> usize {
        let Budget { limit, pinned, reserved, pause } = self.budget;
        if pause > 0 { 0 } else { limit.saturating_sub(pinned + reserved) }
    }

    /// Pins new memory whatever the budget says. A caller that can do without it asks `room_in_budget` first.
    pub fn pin(&mut self, adapter: usize, len: usize, access: u8) -> Result<Chunk> {
        let memory = self.device.allocate(len.next_multiple_of(self.device.page_size()))?;
        let registration = self.making_room(|device| device.register(adapter, memory, access));
        let registration = registration.inspect_err(|_| {
            self.device.free(memory);
            self.budget.pause = PAUSE_AFTER_A_REFUSAL;
        })?;
        self.budget.pinned += memory.len();
        Ok(Chunk { memory, registration })
    }

    pub fn pin_if_room(&mut self, adapter: usize, len: usize, access: u8) -> Option<Chunk> {
        let has_room = self.room_in_budget() >= len.next_multiple_of(self.device.page_size());
        has_room.then(|| self.pin(adapter, len, access).ok())?
    }

    pub fn unpin(&mut self, Chunk { memory, registration }: Chunk) {
        self.device.deregister(registration);
        self.device.free(memory);
        self.budget.pinned -= memory.len();
    }

    /// Runs a call that pins memory, and if it fails, empties the registration cache and runs it again.
    pub fn making_room<T>(&mut self, attempt: impl Fn(&mut D) -> Result<T>) -> Result<T> {
        attempt(&mut self.device).or_else(|error| {
            if self.cache.evict_all(&mut self.device) { attempt(&mut self.device) } else { Err(error) }
        })
    }

    /// Doubles a port's datagram buffers, as far as they then take at most a quarter of the budget.
    pub fn add_datagram_buffers(&mut self, port: u8) {
        let (have, size) = (self.device.datagram_buffers(port), 128 << self.ports()[usize::from(port)].mtu);
        let count = have.min((self.budget.limit / 4 / size).saturating_sub(have));
        if count > 0 && 2 * count * size <= self.room_in_budget() {
            self.budget.pinned += self.device.add_datagram_buffers(port, count);
        }
    }

    /// Gives the byte that peers read after their writes, and that our own such reads land on.
    /// A read of no bytes would do, but makes siw check whatever it last sent and end the connection.
    pub fn flush_byte(&mut self, adapter: usize) -> Result<&Chunk> {
        if self.nics[adapter].flush.is_none() {
            let access = LOCAL_WRITE | REMOTE_READ | STRICT_ORDER | self.sink_access(adapter);
            self.nics[adapter].flush = Some(self.pin(adapter, 1, access)?);
        }
        Ok(self.nics[adapter].flush.as_ref().expect("it was just made"))
    }

    /// Gives the rights that memory needs for a read to land in it.
    pub fn sink_access(&self, adapter: usize) -> u8 {
        LOCAL_WRITE | if self.limits(adapter).is_iwarp { REMOTE_WRITE } else { 0 }
    }

    /// Reserves entries in a completion queue. One that gets receives is polled from then on by every poll.
    pub fn reserve_completions(&mut self, adapter: usize, entries: usize, has_receives: bool) -> Result<Reservation> {
        if !self.cqs.has_room(adapter, entries) {
            let depth = self.cqs.next_depth(adapter).max(entries).min(self.limits(adapter).cq_depth);
            let cq = self.making_room(|device| device.create_cq(adapter, depth))?;
            self.device.arm(cq, true);
            self.cqs.add(cq, adapter, depth);
        }
        Ok(self.cqs.reserve(adapter, entries, has_receives))
    }

    pub fn unreserve(&mut self, reservation: Reservation) {
        self.cqs.unreserve(reservation);
    }

    pub fn cq(&self, at: usize) -> Option<Cq> {
        self.cqs.all().nth(at)
    }

    /// Polls the queues that get receives, until one has completions. Gives that queue.
    #[inline(always)]
    pub fn poll_receives(&mut self, into: &mut Completions) -> Option<Cq> {
        let &[only] = self.cqs.with_receives() else { return self.poll_several(into) };
        self.device.poll(only, into);
        (!into.is_empty()).then_some(only)
    }

    #[inline(never)]
    fn poll_several(&mut self, into: &mut Completions) -> Option<Cq> {
        self.cqs.with_receives().iter().copied().find(|&cq| {
            self.device.poll(cq, into);
            !into.is_empty()
        })
    }

    pub fn arm(&mut self, only_urgent: bool) {
        self.cqs.all().for_each(|cq| self.device.arm(cq, only_urgent));
    }

    /// Completes the link's counters with those of pinned memory.
    pub fn counters(&self, others: LinkCounters) -> LinkCounters {
        let pinned_bytes = (self.budget.pinned + self.cache.bytes) as u64;
        LinkCounters { pinned_bytes, pins: self.cache.misses, pins_reused: self.cache.hits, ..others }
    }
}
