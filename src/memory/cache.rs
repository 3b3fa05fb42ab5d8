//! Registrations, kept after use until their memory is released or the budget needs their room.
#![allow(unsafe_code)]

use super::index::{Index, contains};
use super::lru::Lru;
use super::{Watcher, WatcherSource};
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, Registration};
use slab::Slab;
use std::ops::Range;

/// Adapters have room for a limited number of registrations, whatever their size.
const MOST_IDLE: usize = 16 << 10;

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

pub struct Cache {
    source: Option<WatcherSource>,
    watcher: Option<Box<dyn Watcher>>,
    entries: Slab<Entry>,
    groups: Vec<Group>,
    /// The entries without a reference.
    idle: Lru,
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
        let (watcher, entries, groups, bytes, hits, misses) = Default::default();
        let (source, idle, budget) = (Some(source), Lru::new(), budget.min(limit));
        Self { source, watcher, entries, groups, idle, budget, limit, bytes, hits, misses }
    }

    fn watcher(&mut self) -> Option<&mut Box<dyn Watcher>> {
        if let Some(find) = self.source.take() {
            self.watcher = find();
        }
        self.watcher.as_mut()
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

    /// Holds a registration that is in no index.
    pub fn adopt(&mut self, registration: Registration) -> CachedRegistration {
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
        std::iter::from_fn(|| self.evict_oldest(device).then_some(())).count() > 0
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
        self.entries.iter().map(|(_, entry)| entry.references).sum()
    }
}
