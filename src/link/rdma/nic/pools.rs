//! The send and receive buffers of an adapter, in one pool for each size. Pools grow on demand and never shrink.

use super::Domain;
use super::buffers::{Buffer, stride};
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::device::{Device, LOCAL_WRITE};
use crate::link::LARGEST_ONE_SIDED_FRAGMENT;
use crate::link::rdma::queue_spec::QueueSpec;
use crate::link::rdma::wire::header::Control;

/// The largest fragment that each class of send buffer holds. Connections keep those of the first class for good.
const CLASSES: [usize; 6] = [Control::BYTES, 496, 2 << 10, 12 << 10, LARGEST_ONE_SIDED_FRAGMENT, LARGEST_FRAGMENT];
const FIRST_GROWTH: usize = 16 << 10;
const LARGEST_GROWTH: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A connection cannot work without the buffers, so they may come from the part of the budget that is set aside.
    Essential,
    Optional,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Buffer>,
    made: usize,
    /// Whether a connection has wanted more buffers than it got, since the last tick.
    is_short: bool,
}

#[derive(Default)]
pub struct Pools {
    send: [Pool; CLASSES.len()],
    /// Each pool of receive buffers comes with the size of its fragments.
    receive: Vec<(usize, Pool)>,
}

impl Pools {
    fn receive(&mut self, size: usize) -> &mut Pool {
        let at = self.receive.iter().position(|(each, _)| *each == size).unwrap_or_else(|| {
            self.receive.push((size, Pool::default()));
            self.receive.len() - 1
        });
        &mut self.receive[at].1
    }
}

impl<D: Device> Domain<D> {
    /// Pins up to `wanted` buffers. The first `least` are made whatever the budget says, and only failing to make those
    /// is an error.
    fn make_buffers(
        &mut self,
        adapter: usize,
        size: usize,
        (least, wanted): (usize, usize),
        access: u8,
    ) -> Result<Vec<Buffer>> {
        let page = self.device.page_size();
        let count = wanted.min(self.room_in_budget() / page * page / stride(size)).max(least);
        match (count > 0).then(|| self.pin(adapter, count * stride(size), access)) {
            Some(Ok(chunk)) => Ok(chunk.buffers(size).collect()),
            Some(Err(error)) if least > 0 => Err(error),
            Some(Err(_)) | None => Ok(Vec::new()),
        }
    }

    /// Takes a send buffer for a header and `len` bytes. `None` means that all such buffers are in use. Only the buffers
    /// for control messages are essential.
    #[inline]
    pub fn take_send_buffer(&mut self, adapter: usize, len: usize, need: Need) -> Result<Option<Buffer>> {
        let class =
            if need == Need::Essential { 0 } else { 1 + CLASSES[1..].iter().filter(|&&size| size < len).count() };
        if self.nics[adapter].pools.send[class].idle.is_empty() {
            self.add_send_buffers(adapter, class, need)?;
        }
        Ok(self.nics[adapter].pools.send[class].idle.pop())
    }

    #[cold]
    fn add_send_buffers(&mut self, adapter: usize, class: usize, need: Need) -> Result<()> {
        let (size, made) = (CLASSES[class], self.nics[adapter].pools.send[class].made);
        let wanted = (made * size).clamp(if class == 0 { 1 } else { FIRST_GROWTH }, LARGEST_GROWTH).div_ceil(size);
        // Work would wait for ever if a class had no buffer.
        let least = usize::from(need == Need::Essential || made == 0);
        // Small gets land in send buffers too.
        let new = self.make_buffers(adapter, size, (least, wanted), self.sink_access(adapter))?;
        let pool = &mut self.nics[adapter].pools.send[class];
        pool.made += new.len();
        pool.idle.extend(new);
        Ok(())
    }

    #[inline]
    pub fn give_back_send_buffer(&mut self, adapter: usize, buffer: Buffer) {
        let class = CLASSES.iter().filter(|&&size| stride(size) < buffer.memory.len()).count();
        self.nics[adapter].pools.send[class].idle.push(buffer);
    }

    /// Takes up to `count` receive buffers, and all of them if they are essential.
    pub fn take_receive_buffers(
        &mut self,
        adapter: usize,
        spec: &QueueSpec,
        count: usize,
        need: Need,
    ) -> Result<Vec<Buffer>> {
        let &mut Pool { ref idle, made, .. } = self.nics[adapter].pools.receive(spec.size);
        let lacking = count.saturating_sub(idle.len());
        let doubled = made.min(LARGEST_GROWTH / spec.size).max(spec.initial).max(lacking);
        let wanted = if spec.is_shared { doubled.min(spec.count.saturating_sub(made)) } else { lacking };
        let bounds = (if need == Need::Essential { lacking } else { 0 }, if lacking > 0 { wanted } else { 0 });
        let new = self.make_buffers(adapter, spec.size, bounds, LOCAL_WRITE)?;
        let pool = self.nics[adapter].pools.receive(spec.size);
        (pool.made, pool.is_short) = (pool.made + new.len(), pool.is_short || new.len() < lacking);
        pool.idle.extend(new);
        Ok(pool.idle.split_off(pool.idle.len().saturating_sub(count)))
    }

    pub fn give_back_receive_buffer(&mut self, adapter: usize, size: usize, buffer: Buffer) {
        self.nics[adapter].pools.receive(size).idle.push(buffer);
    }

    /// Whether a connection with so many buffers has more than twice its part of a pool that has run short.
    #[inline]
    pub fn is_hoarding(&mut self, adapter: usize, size: usize, held: usize, connections: usize) -> bool {
        let pool = self.nics[adapter].pools.receive(size);
        pool.is_short && held * connections > 2 * pool.made
    }

    /// Does the work that is due a few times a second.
    pub fn tick(&mut self) {
        self.budget.pause = self.budget.pause.saturating_sub(1);
        self.nics.iter_mut().flat_map(|nic| &mut nic.pools.receive).for_each(|(_, pool)| pool.is_short = false);
        self.cache.forget_released(&mut self.device);
    }

    /// Counts the send buffers and the receive buffers that are out of their pools.
    #[cfg(test)]
    pub fn buffers_in_use(&self) -> [usize; 2] {
        let (all, out) = (self.nics.iter().map(|nic| &nic.pools), |pool: &Pool| pool.made - pool.idle.len());
        let receive = all.clone().flat_map(|pools| &pools.receive).map(|(_, pool)| out(pool)).sum();
        [all.flat_map(|pools| &pools.send).map(out).sum(), receive]
    }
}
