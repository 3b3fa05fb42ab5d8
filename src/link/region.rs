//! A registration as peers see it: plain bytes of a fixed size.

use crate::base::error::{Result, Status};
use crate::base::wire::digest;
use crate::device::MOST_ADAPTERS;
pub use crate::device::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HANDLE_BYTES: usize = 64;
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionKey {
    /// The place in the owner's table.
    pub index: u32,
    /// Differs between any two registrations, of any engine, so a stale or foreign handle matches nothing.
    pub generation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionHandle {
    pub key: RegionKey,
    pub access: u8,
    pub base: u64,
    pub len: u64,
    /// The owner's adapter that applies every 64-bit atomic on the region, or `None` for the owner's CPU.
    pub atomic_adapter: Option<u8>,
    /// A bit for each of the owner's adapters on which it is pinned.
    pinned_on: u8,
    keys: [u32; MOST_ADAPTERS],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Encoded {
    version: u8,
    access: u8,
    /// The atomic adapter plus one, or 0.
    domain: u8,
    pinned_on: u8,
    index: u32,
    generation: u64,
    base: u64,
    len: u64,
    keys: [u32; MOST_ADAPTERS],
}

impl RegionHandle {
    /// Not pinned, and so served by message.
    pub fn new(key: RegionKey, access: u8, base: u64, len: u64) -> Self {
        Self { key, access, base, len, atomic_adapter: None, pinned_on: 0, keys: Default::default() }
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned_on != 0
    }

    pub fn key_on(&self, adapter: usize) -> Option<u32> {
        self.keys.get(adapter).filter(|_| self.pinned_on & 1 << adapter != 0).copied()
    }

    pub fn set_key(&mut self, adapter: usize, key: u32) {
        (self.pinned_on, self.keys[adapter]) = (self.pinned_on | 1 << adapter, key);
    }

    pub fn encode(&self) -> [u8; HANDLE_BYTES] {
        let Self { key: RegionKey { index, generation }, access, base, len, atomic_adapter, pinned_on, keys } = *self;
        let domain = atomic_adapter.map_or(0, |adapter| adapter + 1);
        zerocopy::transmute!(Encoded {
            version: VERSION,
            access,
            domain,
            pinned_on,
            index,
            generation,
            base,
            len,
            keys
        })
    }

    #[inline]
    pub fn decode(bytes: &[u8; HANDLE_BYTES]) -> Result<Self> {
        let Encoded { version, access, domain, pinned_on, index, generation, base, len, keys } =
            zerocopy::transmute!(*bytes);
        let (key, atomic_adapter) = (RegionKey { index, generation }, domain.checked_sub(1));
        match version {
            VERSION => Ok(Self { key, access, base, len, atomic_adapter, pinned_on, keys }),
            _ => Err(Status::Invalid.because("the bytes are not a ferrule registration handle")),
        }
    }

    /// Whether `len` bytes at `address` lie inside and allow `access`.
    #[inline]
    pub fn permits(&self, address: u64, len: usize, access: u8) -> Status {
        let offset = address.wrapping_sub(self.base);
        if address < self.base || offset > self.len || len as u64 > self.len - offset {
            Status::OutOfRange
        } else if self.access & access != access {
            Status::Access
        } else {
            Status::Ok
        }
    }

    /// One word, never zero, that stands for the whole handle.
    pub fn seal(&self) -> u64 {
        digest([self.key.generation, self.access.into(), self.base, self.len]) | 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_format_is_pinned() {
        let mut handle = RegionHandle::new(RegionKey { index: 7, generation: 8 }, 6, 9, 10);
        handle.set_key(2, 11);
        handle.atomic_adapter = Some(2);
        let mut golden = [0; HANDLE_BYTES];
        (golden[0], golden[1], golden[4], golden[8], golden[16], golden[24]) = (1, 6, 7, 8, 9, 10);
        (golden[2], golden[3], golden[40]) = (3, 4, 11);
        assert_eq!(handle.encode(), golden);
        assert_eq!(RegionHandle::decode(&golden).unwrap(), handle);
        assert_eq!(handle.seal(), 4780234793082748029);
        assert!(RegionHandle::decode(&[0; HANDLE_BYTES]).is_err());
    }

    fn near_the_ends() -> impl Strategy<Value = u64> {
        (-20..20i64).prop_map(|small| small as u64)
    }

    proptest! {
        #![proptest_config(crate::base::seeded(4000))]

        #[test]
        fn ranges_are_checked_without_overflow(
            base in near_the_ends(), size in near_the_ends(), address in near_the_ends(), len in near_the_ends(),
        ) {
            let handle = RegionHandle::new(RegionKey { index: 0, generation: 0 }, REMOTE_READ, base, size);
            let handle = RegionHandle::decode(&handle.encode()).unwrap();
            let inside = address >= base && u128::from(address) + u128::from(len) <= u128::from(base) + u128::from(size);
            let verdicts = [REMOTE_READ, REMOTE_WRITE].map(|access| handle.permits(address, len as usize, access));
            prop_assert_eq!(verdicts, if inside { [Status::Ok, Status::Access] } else { [Status::OutOfRange; 2] });
        }
    }
}
