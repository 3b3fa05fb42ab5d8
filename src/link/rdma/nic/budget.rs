//! Pinning memory and making completion queues within the link's budget.

use super::buffers::{Buffer, CLASSES, Chunk, stride};
use super::domain::Domain;
use crate::base::error::Result;
use crate::device::{Cq, Device, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE, Remote};
use crate::link::rdma::config::pinned_by_a_connection;

const FIRST_GROWTH: usize = 16 << 10;
const LARGEST_GROWTH: usize = 1 << 20;

impl<D: Device> Domain<D> {
    /// Gives the bytes left in the budget, less those reserved for connections that may yet be made.
    pub fn room_in_budget(&self) -> usize {
        let to_come = self.config.most_connections.saturating_sub(self.counters.connections) as usize;
        self.config.budget.saturating_sub(self.pinned_bytes + to_come * pinned_by_a_connection(&self.device))
    }

    /// Pins new memory whatever the budget says. A caller that can do without it asks `room_in_budget` first.
    pub fn pin(&mut self, adapter: usize, len: usize, access: u8) -> Result<Chunk> {
        let memory = self.device.allocate(len.next_multiple_of(self.device.page_size()))?;
        let registration = self.making_room(|device| device.register(adapter, memory, access));
        let registration = registration.inspect_err(|_| self.device.free(memory))?;
        self.pinned_bytes += memory.len();
        Ok(Chunk { memory, registration })
    }

    /// Runs a call that pins memory, and if it fails, empties the registration cache and runs it again.
    pub fn making_room<T>(&mut self, attempt: impl Fn(&mut D) -> Result<T>) -> Result<T> {
        attempt(&mut self.device).or_else(|error| {
            if self.cache.evict_all(&mut self.device) { attempt(&mut self.device) } else { Err(error) }
        })
    }

    pub fn reserve_completions(&mut self, adapter: usize, entries: usize) -> Result<Cq> {
        if let Some(cq) = self.cqs.reserve(adapter, entries) {
            return Ok(cq);
        }
        let depth = self.cqs.next_depth(adapter).max(entries).min(self.device.adapters()[adapter].cq_depth);
        let cq = self.making_room(|device| device.create_cq(adapter, depth))?;
        self.device.arm(cq, true);
        self.cqs.add(cq, adapter, depth, entries);
        Ok(cq)
    }

    pub fn unpin(&mut self, Chunk { memory, registration }: Chunk) {
        self.device.deregister(registration);
        self.device.free(memory);
        self.pinned_bytes -= memory.len();
    }

    /// Adds up to `wanted` buffers to a pool that has `made` so far. Its first is made whatever the budget says, as
    /// work would otherwise wait for ever, and only failing to make that one is an error.
    pub fn grow(&mut self, adapter: usize, size: usize, made: usize, wanted: usize, access: u8) -> Result<Vec<Buffer>> {
        let page = self.device.page_size();
        let count = wanted.min(self.room_in_budget() / page * page / stride(size)).max(usize::from(made == 0));
        match (count > 0).then(|| self.pin(adapter, count * stride(size), access)) {
            Some(Ok(chunk)) => Ok(chunk.buffers(size, count).collect()),
            Some(Err(error)) if made == 0 => Err(error),
            Some(Err(_)) => {
                // No more can be pinned, so stop asking.
                self.config.budget = self.pinned_bytes;
                Ok(Vec::new())
            }
            None => Ok(Vec::new()),
        }
    }

    /// Takes a send buffer for a header and `len` bytes. `None` means that all such buffers are waiting for
    /// acknowledgements.
    #[inline]
    pub fn take_buffer(&mut self, adapter: usize, len: usize) -> Result<Option<Buffer>> {
        let class = CLASSES.partition_point(|&size| size < len);
        if self.nics[adapter].send_buffers.idle[class].is_empty() {
            self.add_send_buffers(adapter, class)?;
        }
        let buffer = self.nics[adapter].send_buffers.idle[class].pop();
        self.is_short_of_buffers |= buffer.is_none();
        Ok(buffer)
    }

    #[cold]
    fn add_send_buffers(&mut self, adapter: usize, class: usize) -> Result<()> {
        let (size, made) = (CLASSES[class], self.nics[adapter].send_buffers.made[class]);
        let wanted = (made * size).clamp(FIRST_GROWTH, LARGEST_GROWTH).div_ceil(size);
        // They also take small gets.
        let access = LOCAL_WRITE | if self.device.adapters()[adapter].is_iwarp { REMOTE_WRITE } else { 0 };
        let new = self.grow(adapter, size, made, wanted, access)?;
        let pool = &mut self.nics[adapter].send_buffers;
        pool.made[class] += new.len();
        pool.idle[class].extend(new);
        Ok(())
    }

    /// On iWARP, the byte that peers read after their writes, and that our own such reads land on.
    /// A read of no bytes would do, but makes siw check whatever it last sent and end the connection.
    pub fn proof_on(&mut self, adapter: usize) -> Result<Option<Remote>> {
        if self.device.adapters()[adapter].is_iwarp && self.nics[adapter].proof.is_none() {
            self.nics[adapter].proof = Some(self.pin(adapter, 1, LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE)?);
        }
        Ok(self.nics[adapter].proof.as_ref().map(Chunk::place))
    }
}
