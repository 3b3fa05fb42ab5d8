//! Registrations, kept after use until their memory is released or the budget needs their room.

use super::{Watcher, WatcherSource};
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, Registration};
use slab::Slab;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Adapters have room for a limited number too.
const MOST_IDLE: usize = 2048;

/// Keeps a registration alive until it is given back.
#[must_use]
pub struct CachedRegistration {
    entry: usize,
    pub registration: Registration,
}

struct Entry {
    addresses: Range<usize>,
    adapter: usize,
    access: u8,
    registration: Registration,
    references: u32,
    last_used: u64,
}

impl Entry {
    /// Peers get exactly the rights that were asked for. For local use any rights beyond do no harm.
    fn serves(&self, adapter: usize, addresses: &Range<usize>, access: u8) -> bool {
        let rights_fit = access & !LOCAL_WRITE == 0 || access | LOCAL_WRITE == self.access;
        self.adapter == adapter && self.addresses.end >= addresses.end && rights_fit
    }
}

pub struct Cache {
    source: Option<WatcherSource>,
    watcher: Option<Box<dyn Watcher>>,
    entries: Slab<Entry>,
    /// The entries that can be used again, by first address. The others end with their last registration.
    current: BTreeSet<(usize, usize)>,
    /// No current entry is longer.
    longest: usize,
    /// Those without a registration, by last use.
    idle: BTreeMap<u64, usize>,
    uses: u64,
    /// Idle entries go when all together hold more.
    budget: usize,
    /// Nothing is registered beyond this.
    limit: usize,
    pub bytes: usize,
    pub hits: u64,
    pub misses: u64,
}

impl Cache {
    pub fn new(source: WatcherSource, budget: usize, limit: usize) -> Self {
        let (watcher, entries, current, longest, idle, uses, bytes, hits, misses) = Default::default();
        let (source, budget) = (Some(source), budget.min(limit));
        Self { source, watcher, entries, current, longest, idle, uses, budget, limit, bytes, hits, misses }
    }

    /// `None` if the memory cannot be pinned, even after making room.
    pub fn acquire(
        &mut self,
        device: &mut impl Device,
        adapter: usize,
        memory: Span,
        access: u8,
    ) -> Option<CachedRegistration> {
        if let Some(find) = self.source.take() {
            self.watcher = find();
        }
        let addresses = memory.start().addr()..memory.start().addr() + memory.len();
        let is_settled = !self.current.is_empty() && self.watcher.as_mut().is_some_and(|watcher| watcher.is_settled());
        self.forget_released(device);
        let serves = |&entry: &usize| self.entries[entry].serves(adapter, &addresses, access);
        let found = is_settled.then(|| self.reaching(addresses.start, addresses.start + 1).find(serves)).flatten();
        self.hits += u64::from(found.is_some());
        let entry = found.or_else(|| self.register(device, adapter, memory, addresses, access))?;
        let Entry { references, last_used, registration, .. } = &mut self.entries[entry];
        self.idle.remove(last_used);
        *references += 1;
        Some(CachedRegistration { entry, registration: *registration })
    }

    /// The current entries that start before `before` and end after `after`.
    fn reaching(&self, after: usize, before: usize) -> impl Iterator<Item = usize> {
        let candidates = self.current.range((after.saturating_sub(self.longest), 0)..(before.max(after), 0));
        candidates.rev().map(|&(_, entry)| entry).filter(move |&entry| self.entries[entry].addresses.end > after)
    }

    fn register(
        &mut self,
        device: &mut impl Device,
        adapter: usize,
        memory: Span,
        addresses: Range<usize>,
        mut access: u8,
    ) -> Option<usize> {
        if memory.len() > self.limit {
            return None;
        }
        while (self.bytes + memory.len() > self.budget || self.idle.len() >= MOST_IDLE) && self.evict_oldest(device) {}
        if self.bytes + memory.len() > self.limit {
            return None;
        }
        // Watching starts first, so that no release goes unseen.
        let is_watched = self.watcher.as_mut().is_some_and(|watcher| watcher.watch(addresses.clone()));
        if is_watched {
            // Pages pinned only for reading can be replaced by the next store to them.
            access |= LOCAL_WRITE;
        }
        let registration = device.register(adapter, memory, access).ok();
        let retry = || self.evict_all(device).then(|| device.register(adapter, memory, access).ok()).flatten();
        let registration = registration.or_else(retry)?;
        (self.bytes, self.misses) = (self.bytes + memory.len(), self.misses + 1);
        let start = addresses.start;
        let entry =
            self.entries.insert(Entry { addresses, adapter, access, registration, references: 0, last_used: 0 });
        if is_watched {
            self.longest = if self.current.is_empty() { memory.len() } else { self.longest.max(memory.len()) };
            self.current.insert((start, entry));
        }
        Some(entry)
    }

    /// Holds a registration that is never used again.
    pub fn adopt(&mut self, registration: Registration) -> CachedRegistration {
        let entry = Entry { addresses: 0..0, adapter: 0, access: 0, registration, references: 1, last_used: 0 };
        CachedRegistration { entry: self.entries.insert(entry), registration }
    }

    pub fn give_back(&mut self, device: &mut impl Device, CachedRegistration { entry, .. }: CachedRegistration) {
        let Entry { references, last_used, addresses, .. } = &mut self.entries[entry];
        *references -= 1;
        if *references > 0 {
            return;
        } else if !self.current.contains(&(addresses.start, entry)) {
            return self.remove(device, entry);
        }
        self.uses += 1;
        *last_used = self.uses;
        self.idle.insert(self.uses, entry);
        while self.bytes > self.budget && self.evict_oldest(device) {}
    }

    /// Also frees the pages that such registrations keep from the kernel.
    pub fn forget_released(&mut self, device: &mut impl Device) {
        let Some(mut watcher) = self.watcher.take() else { return };
        watcher.drain(&mut |released| {
            for entry in self.reaching(released.start, released.end).collect::<Vec<_>>() {
                match &self.entries[entry] {
                    Entry { references: 0, .. } => self.remove(device, entry),
                    in_use => _ = self.current.remove(&(in_use.addresses.start, entry)),
                }
            }
        });
        self.watcher = Some(watcher);
    }

    /// Returns whether there was anything to evict, as does `evict_oldest`.
    pub fn evict_all(&mut self, device: &mut impl Device) -> bool {
        std::iter::from_fn(|| self.evict_oldest(device).then_some(())).count() > 0
    }

    fn evict_oldest(&mut self, device: &mut impl Device) -> bool {
        self.idle.pop_first().map(|(_, entry)| self.remove(device, entry)).is_some()
    }

    fn remove(&mut self, device: &mut impl Device, entry: usize) {
        let Entry { addresses, registration, last_used, .. } = self.entries.remove(entry);
        self.current.remove(&(addresses.start, entry));
        self.idle.remove(&last_used);
        self.bytes -= addresses.len();
        device.deregister(registration);
    }

    #[cfg(test)]
    pub fn references(&self) -> u32 {
        self.entries.iter().map(|(_, entry)| entry.references).sum()
    }
}
