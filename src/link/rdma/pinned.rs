//! The link's own registered memory: chunks within the budget, and pools of send buffers cut from them.

use super::Domain;
use super::config::pinned_by_a_connection;
use super::wire::HEADER_BYTES;
use crate::base::cpu::CACHE_LINE;
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, REMOTE_WRITE, Registration, Remote, Sge};

/// The fragments that each class of send buffer holds.
const CLASSES: [usize; 5] = [496, 2 << 10, 8 << 10, (16 << 10) + 64, LARGEST_FRAGMENT];
const FIRST_GROWTH: usize = 16 << 10;
const LARGEST_GROWTH: usize = 1 << 20;

/// What a buffer for fragments of this size takes.
pub const fn stride(size: usize) -> usize {
    (HEADER_BYTES + size).next_multiple_of(CACHE_LINE)
}

pub struct Chunk {
    pub memory: Span,
    pub registration: Registration,
}

impl Chunk {
    pub fn buffer(&self, memory: Span) -> Buffer {
        Buffer { memory, key: self.registration.local_key }
    }

    pub fn place(&self) -> Remote {
        Remote { address: self.registration.remote_start, key: self.registration.remote_key }
    }

    pub fn buffers(&self, size: usize, count: usize) -> impl Iterator<Item = Buffer> {
        (0..count).map(move |at| self.buffer(self.memory.skip(at * stride(size)).take(stride(size))))
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub memory: Span,
    key: u32,
}

impl Buffer {
    #[inline(always)]
    pub fn sge(self, len: usize) -> Sge {
        Sge::new(self.memory.take(len), self.key)
    }
}

#[derive(Default)]
pub struct SendBuffers {
    idle: [Vec<Buffer>; CLASSES.len()],
    made: [usize; CLASSES.len()],
}

impl SendBuffers {
    pub fn give_back(&mut self, buffer: Buffer) {
        self.idle[CLASSES.partition_point(|&size| stride(size) < buffer.memory.len())].push(buffer);
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.made.iter().sum::<usize>() - self.idle.iter().map(Vec::len).sum::<usize>()
    }
}

impl<D: Device> Domain<D> {
    /// Apart from what is kept for the connections that may yet come.
    pub fn room_in_budget(&self) -> usize {
        let to_come = self.config.most_connections.saturating_sub(self.counters.connections) as usize;
        self.config.budget.saturating_sub(self.pinned_bytes + to_come * pinned_by_a_connection(&self.device))
    }

    /// Whoever can do without asks `room_in_budget` first.
    pub fn pin(&mut self, adapter: usize, len: usize, access: u8) -> Result<Chunk> {
        let memory = self.device.allocate(len.next_multiple_of(self.device.page_size()))?;
        let registration = self.making_room(|device| device.register(adapter, memory, access));
        let registration = registration.inspect_err(|_| self.device.free(memory))?;
        self.pinned_bytes += memory.len();
        Ok(Chunk { memory, registration })
    }

    /// The link's own needs come before cached registrations.
    pub fn making_room<T>(&mut self, attempt: impl Fn(&mut D) -> Result<T>) -> Result<T> {
        attempt(&mut self.device).or_else(|error| {
            if self.cache.evict_all(&mut self.device) { attempt(&mut self.device) } else { Err(error) }
        })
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

    /// Room for a header and `len` bytes. `None` means that all are waiting for acknowledgements.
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
}
