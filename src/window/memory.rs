//! The memory that one rank has in a window.
#![allow(unsafe_code)]

use super::shape::{Shape, Walk};
use crate::base::clock::Clock;
use crate::base::span::Span;
use crate::link::Link;
use crate::link::region::{REMOTE_READ, REMOTE_WRITE, RegionHandle};
use crate::transport::{Endpoint, Transport, User};
use std::collections::BTreeMap;

pub struct Region {
    memory: Span,
    /// Its registrations for this host and for others. Each is made when a peer first wants it, so only a region that
    /// another host reaches directly is pinned.
    handles: [Option<RegionHandle>; 2],
}

impl Region {
    pub fn new(memory: Span) -> Self {
        Self { memory, handles: [None; 2] }
    }

    fn end(&self) -> usize {
        self.memory.start().addr() + self.memory.len()
    }

    pub fn deregister(&self, transport: &mut Transport<impl Link, impl Clock>) {
        // It fails only if the engine has dropped all registrations already.
        self.handles.iter().flatten().for_each(|handle| _ = transport.deregister(handle.key));
    }
}

pub enum Memory {
    /// Offsets count from its start.
    Fixed(Region),
    /// The regions of a dynamic window by their addresses, and their bytes in all. Offsets are addresses too.
    Attached(BTreeMap<usize, Region>, usize),
}

impl Memory {
    pub fn fixed(&self) -> Option<Span> {
        if let Self::Fixed(region) = self { Some(region.memory) } else { None }
    }

    #[inline(always)]
    pub fn walk(&self, offset: isize, shape: &Shape) -> Option<Walk> {
        match self {
            Self::Fixed(region) => Walk::within(region.memory, offset, shape),
            Self::Attached(..) => self.walk_attached(offset, shape),
        }
    }

    #[inline(never)]
    fn walk_attached(&self, address: isize, shape: &Shape) -> Option<Walk> {
        let hull = shape.hull()?;
        let (start, end) = (address.checked_add(hull.start)?, address.checked_add(hull.end)?);
        // SAFETY: the walk is returned only if it lies in attached memory, and nothing is touched to find that out.
        let walk = unsafe { Walk::new(std::ptr::with_exposed_provenance(address as usize), shape) };
        (self.covers(start as usize, end.abs_diff(start)) || self.holds(&walk)).then_some(walk)
    }

    /// Whether all that is left of the walk is attached. One datatype may reach into several regions.
    pub fn holds(&self, walk: &Walk) -> bool {
        let (mut walk, &Self::Attached(_, mut budget)) = (walk.clone(), self) else { return false };
        let mut blocks = std::iter::from_fn(|| walk.next_run(usize::MAX)).flat_map(|run| run.blocks());
        // A datatype can name the same bytes any number of times, and the search must end.
        blocks.all(|block| {
            budget.checked_sub(block.len()).map(|left| budget = left).is_some()
                && self.covers(block.start().addr(), block.len())
        })
    }

    fn covers(&self, mut start: usize, len: usize) -> bool {
        let (Self::Attached(regions, _), Some(end)) = (self, start.checked_add(len)) else { return false };
        while start < end {
            match regions.range(..=start).next_back() {
                Some((_, region)) if region.end() > start => start = region.end(),
                _ => return false,
            }
        }
        true
    }

    /// The registration of the one region that holds these bytes, if there is such a region.
    pub fn handle(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        asker: Endpoint,
        offset: isize,
        len: usize,
    ) -> Option<RegionHandle> {
        let (region, offset) = match self {
            Self::Fixed(region) => (region, offset as usize),
            Self::Attached(regions, _) => {
                let (start, region) = regions.range_mut(..=offset as usize).next_back()?;
                (region, offset as usize - start)
            }
        };
        region.memory.part(offset, len)?;
        let only_for = Some(asker).filter(|asker| !asker.is_remote());
        let register = || transport.register(User::ENGINE, region.memory, REMOTE_READ | REMOTE_WRITE, only_for);
        Some(*region.handles[usize::from(asker.is_remote())].get_or_insert_with(register))
    }

    /// Returns `false` if the window is not dynamic, or the memory overlaps some that is attached. It must not be empty.
    pub fn attach(&mut self, memory: Span) -> bool {
        let (Self::Attached(regions, total), start) = (self, memory.start().expose_provenance()) else { return false };
        let Some(end) = start.checked_add(memory.len()) else { return false };
        let is_free = regions.range(..end).next_back().is_none_or(|(_, region)| region.end() <= start);
        *total += if is_free { memory.len() } else { 0 };
        is_free && regions.insert(start, Region::new(memory)).is_none()
    }

    pub fn detach(&mut self, address: usize) -> Option<Region> {
        let Self::Attached(regions, total) = self else { return None };
        regions.remove(&address).inspect(|region| *total -= region.memory.len())
    }

    pub fn deregister(&self, transport: &mut Transport<impl Link, impl Clock>) {
        match self {
            Self::Fixed(region) => region.deregister(transport),
            Self::Attached(regions, _) => regions.values().for_each(|region| region.deregister(transport)),
        }
    }
}
