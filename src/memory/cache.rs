//! Registrations, kept after use until their memory is released or the budget needs their room.
#![allow(unsafe_code)]

use super::cost::{Misses, SMALLEST_ALWAYS_PINNED};
use super::index::{Index, contains};
use super::lru::Lru;
use super::{Accelerator, Watcher, WatcherSource};
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, Registration};
use slab::Slab;
use std::collections::VecDeque;
use std::ops::Range;

/// Adapters have room for a limited number of registrations, whatever their size.
const MOST_IDLE: usize = 16 << 10;
/// Nothing reports that device memory has been freed, and a dma-buf keeps it allocated. So only this much is kept.
const MOST_DMABUF_BYTES: usize = 1 << 30;
const MOST_DMABUFS: usize = 64;

/// Keeps a registration alive until it is given back.
#[must_use]
pub struct CachedRegistration {
    entry: usize,
    pub registration: Registration,
}

struct Entry {
    addresses: Range<usize>,
    registration: Registration,
    references: u32,
    /// The group whose index has this entry. An entry in none is deregistered when its last reference is given back.
    group: Option<usize>,
}

/// The registrations that can be used again, on one adapter and with one set of rights.
struct Group {
    adapter: usize,
    access: u8,
    index: Index,
}

impl Group {
    /// Peers get exactly the rights that were asked for. For local use, further rights do no harm.
    fn serves(&self, adapter: usize, access: u8) -> bool {
        self.adapter == adapter && (access & !LOCAL_WRITE == 0 || access | LOCAL_WRITE == self.access)
    }
}

/// Device memory that is kept registered, by a reference that the cache holds itself.
struct KeptDmaBuf {
    memory: Span,
    allocation: u64,
    adapter: usize,
    access: u8,
    reference: CachedRegistration,
}

pub struct Cache {
    source: Option<WatcherSource>,
    watcher: Option<Box<dyn Watcher>>,
    entries: Slab<Entry>,
    groups: Vec<Group>,
    /// The entries without a reference.
    idle: Lru,
    /// The least recently used is at the front.
    dmabufs: VecDeque<KeptDmaBuf>,
    recent_misses: Misses,
    /// Idle entries are evicted while all entries together hold more bytes than this.
    budget: usize,
    /// The entries never hold more bytes than this.
    limit: usize,
    pub bytes: usize,
    pub hits: u64,
    pub misses: u64,
}

fn addresses_of(memory: Span) -> Range<usize> {
    memory.start().addr()..memory.start().addr() + memory.len()
}

impl Cache {
    pub fn new(source: WatcherSource, budget: usize, limit: usize) -> Self {
        let (watcher, entries, groups, dmabufs, recent_misses, bytes, hits, misses) = Default::default();
        let (source, idle, budget) = (Some(source), Lru::new(), budget.min(limit));
        Self { source, watcher, entries, groups, idle, dmabufs, recent_misses, budget, limit, bytes, hits, misses }
    }

    fn watcher(&mut self) -> Option<&mut Box<dyn Watcher>> {
        if let Some(find) = self.source.take() {
            self.watcher = find();
        }
        self.watcher.as_mut()
    }

    /// Tells a caller that could copy this buffer instead whether to `acquire` it. Each call counts as one use.
    pub fn is_worth_pinning(&mut self, device: &mut impl Device, memory: Span) -> bool {
        if memory.len() >= SMALLEST_ALWAYS_PINNED {
            return true;
        }
        self.forget_released(device);
        let addresses = addresses_of(memory);
        self.groups.iter().any(|group| group.index.covering(&addresses).is_some())
            || (memory.len() <= self.budget && self.recent_misses.count(&addresses) && self.watch(&addresses))
    }

    /// Gives `None` if the memory cannot be pinned, even after making room.
    pub fn acquire(
        &mut self,
        device: &mut impl Device,
        adapter: usize,
        memory: Span,
        access: u8,
    ) -> Option<CachedRegistration> {
        let (addresses, is_settled) = (addresses_of(memory), self.watcher().is_some_and(|each| each.is_settled()));
        self.forget_released(device);
        let mut groups = self.groups.iter().filter(|group| is_settled && group.serves(adapter, access));
        match groups.find_map(|group| group.index.covering(&addresses)) {
            Some(entry) => Some(self.reuse(entry)),
            None => self.register(device, adapter, memory, access, is_settled),
        }
    }

    fn reuse(&mut self, entry: usize) -> CachedRegistration {
        let Entry { references, registration, .. } = &mut self.entries[entry];
        if *references == 0 {
            self.idle.remove(entry);
        }
        (*references, self.hits) = (*references + 1, self.hits + 1);
        CachedRegistration { entry, registration: *registration }
    }

    /// A new registration covers no byte that nobody has asked for. Another thread may be releasing such a byte, and
    /// the report of that can come before its page goes.
    #[inline(never)]
    fn register(
        &mut self,
        device: &mut impl Device,
        adapter: usize,
        memory: Span,
        access: u8,
        may_merge: bool,
    ) -> Option<CachedRegistration> {
        // Pages that are pinned only for reading can be replaced by the next store to them.
        let (addresses, group) = (addresses_of(memory), self.group(adapter, access | LOCAL_WRITE));
        let merged = self.groups[group].index.merged(addresses.clone());
        if may_merge && merged != addresses && merged.len() <= self.budget && self.watch(&merged) {
            // SAFETY: the span is only registered. Each of its bytes is in `memory` or in an entry that is not released.
            let merged = unsafe { Span::new(memory.start().with_addr(merged.start), merged.len()) };
            if let cached @ Some(_) = self.pin_into(device, group, merged) {
                return cached;
            }
        }
        // An entry covers the memory here only if a release may be on its way.
        if self.groups[group].index.covering(&addresses).is_none() && self.watch(&addresses) {
            return self.pin_into(device, group, memory);
        }
        self.pin(device, adapter, memory, access)
    }

    /// It must come before pinning, so that no release goes unseen.
    fn watch(&mut self, addresses: &Range<usize>) -> bool {
        self.watcher().is_some_and(|watcher| watcher.watch(addresses.clone()))
    }

    fn group(&mut self, adapter: usize, access: u8) -> usize {
        self.groups.iter().position(|group| (group.adapter, group.access) == (adapter, access)).unwrap_or_else(|| {
            self.groups.push(Group { adapter, access, index: Index::default() });
            self.groups.len() - 1
        })
    }

    /// Pins watched memory, in place of the group's entries that lie within it.
    fn pin_into(&mut self, device: &mut impl Device, group: usize, memory: Span) -> Option<CachedRegistration> {
        let (addresses, Group { adapter, access, .. }) = (addresses_of(memory), &self.groups[group]);
        let (adapter, access) = (*adapter, *access);
        let within = self.groups[group].index.overlapping(addresses.clone());
        for (_, entry) in within.filter(|(other, _)| contains(&addresses, other)).collect::<Vec<_>>() {
            self.retire(device, entry);
        }
        let cached = self.pin(device, adapter, memory, access)?;
        self.groups[group].index.insert(&addresses, cached.entry);
        self.entries[cached.entry].group = Some(group);
        Some(cached)
    }

    fn pin(
        &mut self,
        device: &mut impl Device,
        adapter: usize,
        memory: Span,
        access: u8,
    ) -> Option<CachedRegistration> {
        if memory.len() > self.limit {
            return None;
        }
        while (self.bytes + memory.len() > self.budget || self.idle.len() >= MOST_IDLE) && self.evict_oldest(device) {}
        if self.bytes + memory.len() > self.limit {
            return None;
        }
        let registration = device.register(adapter, memory, access).ok();
        let retry = || self.evict_all(device).then(|| device.register(adapter, memory, access).ok()).flatten();
        let registration = registration.or_else(retry)?;
        let cached = self.adopt(registration);
        self.entries[cached.entry].addresses = addresses_of(memory);
        (self.bytes, self.misses) = (self.bytes + memory.len(), self.misses + 1);
        Some(cached)
    }

    /// Does for device memory what `acquire` does for the host's. Gives `None` if the adapter does not take it.
    pub fn acquire_dmabuf(
        &mut self,
        device: &mut impl Device,
        adapter: usize,
        memory: Span,
        access: u8,
        accelerator: &mut dyn Accelerator,
    ) -> Option<CachedRegistration> {
        self.drop_dmabufs(device, |kept| accelerator.allocation(kept.memory) != Some(kept.allocation));
        let covers = |kept: &KeptDmaBuf| contains(&addresses_of(kept.memory), &addresses_of(memory));
        let found =
            self.dmabufs.iter().position(|kept| (kept.adapter, kept.access) == (adapter, access) && covers(kept));
        if let Some(kept) = found.and_then(|at| self.dmabufs.remove(at)) {
            let cached = self.reuse(kept.reference.entry);
            self.dmabufs.push_back(kept);
            return Some(cached);
        }
        let dmabuf = accelerator.export(memory)?;
        let mut outcome = device.register_dmabuf(adapter, memory, &dmabuf, access);
        if outcome.is_err() && self.drop_dmabufs(device, |kept| kept.adapter == adapter) {
            outcome = device.register_dmabuf(adapter, memory, &dmabuf, access);
        }
        let cached = self.adopt(outcome.inspect_err(|error| log::debug!("device memory is staged: {error}")).ok()?);
        self.misses += 1;
        let budget = self.budget.min(MOST_DMABUF_BYTES);
        // Without a watcher, the cache is switched off.
        if let Some(allocation) =
            accelerator.allocation(memory).filter(|_| memory.len() <= budget && self.watcher().is_some())
        {
            self.entries[cached.entry].references += 1;
            let reference = CachedRegistration { ..cached };
            self.dmabufs.push_back(KeptDmaBuf { memory, allocation, adapter, access, reference });
            while (self.dmabufs.len() > MOST_DMABUFS
                || self.dmabufs.iter().map(|kept| kept.memory.len()).sum::<usize>() > budget)
                && let Some(oldest) = self.dmabufs.pop_front()
            {
                self.give_back(device, oldest.reference);
            }
        }
        Some(cached)
    }

    /// Returns whether there was any to drop.
    fn drop_dmabufs(&mut self, device: &mut impl Device, mut should_go: impl FnMut(&KeptDmaBuf) -> bool) -> bool {
        let before = self.dmabufs.len();
        for at in (0..before).rev() {
            if should_go(&self.dmabufs[at])
                && let Some(kept) = self.dmabufs.remove(at)
            {
                self.give_back(device, kept.reference);
            }
        }
        self.dmabufs.len() < before
    }

    /// Holds a registration that is in no index.
    fn adopt(&mut self, registration: Registration) -> CachedRegistration {
        let entry = self.entries.insert(Entry { addresses: 0..0, registration, references: 1, group: None });
        CachedRegistration { entry, registration }
    }

    pub fn give_back(&mut self, device: &mut impl Device, CachedRegistration { entry, .. }: CachedRegistration) {
        let Entry { references, group, .. } = &mut self.entries[entry];
        *references -= 1;
        if *references > 0 {
            return;
        } else if group.is_none() {
            return self.deregister(device, entry);
        }
        self.idle.push(entry);
        while self.bytes > self.budget && self.evict_oldest(device) {}
    }

    /// Drops the registrations of released memory, which keep its pages from the kernel.
    pub fn forget_released(&mut self, device: &mut impl Device) {
        let Some(mut watcher) = self.watcher.take() else { return };
        watcher.drain(&mut |released| {
            let stale = self.groups.iter().flat_map(|group| group.index.overlapping(released.clone()));
            stale.collect::<Vec<_>>().into_iter().for_each(|(_, entry)| self.retire(device, entry));
        });
        self.watcher = Some(watcher);
    }

    /// Returns whether there was anything to evict, as does `evict_oldest`.
    pub fn evict_all(&mut self, device: &mut impl Device) -> bool {
        self.drop_dmabufs(device, |_| true)
            | (std::iter::from_fn(|| self.evict_oldest(device).then_some(())).count() > 0)
    }

    fn evict_oldest(&mut self, device: &mut impl Device) -> bool {
        self.idle.oldest().map(|entry| self.retire(device, entry)).is_some()
    }

    /// Takes an entry out of its index, and deregisters it unless it is in use.
    fn retire(&mut self, device: &mut impl Device, entry: usize) {
        let Entry { addresses, references, group, .. } = &mut self.entries[entry];
        self.groups[group.take().expect("it is in an index")].index.remove(addresses);
        if *references == 0 {
            self.idle.remove(entry);
            self.deregister(device, entry);
        }
    }

    fn deregister(&mut self, device: &mut impl Device, entry: usize) {
        let Entry { addresses, registration, .. } = self.entries.remove(entry);
        self.bytes -= addresses.len();
        device.deregister(registration);
    }

    #[cfg(test)]
    pub fn references(&self) -> u32 {
        self.entries.iter().map(|(_, entry)| entry.references).sum::<u32>() - self.dmabufs.len() as u32
    }
}
