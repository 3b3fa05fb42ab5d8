//! A registration as peers see it: plain bytes of a fixed size.

use crate::base::error::{Result, Status};
use crate::base::wire::{Reader, digest, join};

/// The first 32 bytes are in use. Byte 2 is kept for the region's atomic domain (0, the owner's CPU), and the last
/// 32 for eight adapters' keys.
pub const HANDLE_BYTES: usize = 64;
const VERSION: u8 = 1;

/// What peers may do. The bits are those of Open MPI.
pub const REMOTE_READ: u8 = 2;
pub const REMOTE_WRITE: u8 = 4;
pub const REMOTE_ATOMIC: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl RegionHandle {
    pub fn encode(&self) -> [u8; HANDLE_BYTES] {
        join(&[
            &[VERSION, self.access, 0, 0],
            &self.key.index.to_le_bytes(),
            &self.key.generation.to_le_bytes(),
            &self.base.to_le_bytes(),
            &self.len.to_le_bytes(),
        ])
    }

    #[inline]
    pub fn decode(bytes: &[u8; HANDLE_BYTES]) -> Result<Self> {
        let read = |mut reader: Reader<'_>| {
            let [VERSION, access, 0, _] = reader.array()? else { return None };
            let key = RegionKey { index: reader.u32()?, generation: reader.u64()? };
            Some(Self { key, access, base: reader.u64()?, len: reader.u64()? })
        };
        read(Reader(bytes)).ok_or_else(|| Status::Invalid.because("the bytes are not a ferrule registration handle"))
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
        let handle = RegionHandle { key: RegionKey { index: 7, generation: 8 }, access: 6, base: 9, len: 10 };
        let mut golden = [0; HANDLE_BYTES];
        (golden[0], golden[1], golden[4], golden[8], golden[16], golden[24]) = (1, 6, 7, 8, 9, 10);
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
            let handle = RegionHandle { key: RegionKey { index: 0, generation: 0 }, access: REMOTE_READ, base, len: size };
            let handle = RegionHandle::decode(&handle.encode()).unwrap();
            let inside = address >= base && u128::from(address) + u128::from(len) <= u128::from(base) + u128::from(size);
            let verdicts = [REMOTE_READ, REMOTE_WRITE].map(|access| handle.permits(address, len as usize, access));
            prop_assert_eq!(verdicts, if inside { [Status::Ok, Status::Access] } else { [Status::OutOfRange; 2] });
        }
    }
}
