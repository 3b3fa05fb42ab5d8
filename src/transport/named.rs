//! Memory that peers reach by a name which its owner has chosen, so that they need no handle. It goes only by message.

use crate::base::error::Status;
use crate::base::span::Span;
use crate::link::region::{REMOTE_READ, REMOTE_WRITE, RegionHandle, RegionKey};
use hashbrown::HashMap;

/// A name is a key whose index is too high for any registration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Name(RegionKey);

impl Name {
    pub fn new(group: u16, number: u64) -> Self {
        Self(RegionKey { index: 0xffff_0000 | u32::from(group), generation: number })
    }

    /// The origin knows neither the bounds nor the rights, so it is the target that refuses.
    pub fn handle(self) -> RegionHandle {
        RegionHandle::new(self.0, REMOTE_READ | REMOTE_WRITE, 0, u64::MAX)
    }
}

#[derive(Clone, Copy)]
pub struct Named {
    pub memory: Span,
    /// The address that peers give for the first byte.
    pub first: u64,
    pub access: u8,
}

#[derive(Default)]
pub struct Names(HashMap<RegionKey, Named>);

impl Names {
    /// Returns whether the name was free. The memory must stay valid until `remove`.
    pub fn insert(&mut self, name: Name, named: Named) -> bool {
        self.0.try_insert(name.0, named).is_ok()
    }

    pub fn remove(&mut self, name: Name) {
        self.0.remove(&name.0);
    }

    #[inline(never)]
    pub fn resolve(&self, key: RegionKey, address: u64, len: usize, access: u8) -> Result<Span, Status> {
        let named = self.0.get(&key).ok_or(Status::OutOfRange)?;
        let offset = address.checked_sub(named.first).ok_or(Status::OutOfRange)?;
        let part = named.memory.part(offset as usize, len).ok_or(Status::OutOfRange)?;
        if named.access & access == access { Ok(part) } else { Err(Status::Access) }
    }
}
