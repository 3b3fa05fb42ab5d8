//! The list of an engine's ports, which travels in its address.

use crate::base::wire::Reader;
use crate::device::port::{Gid, MOST_GIDS, MOST_PORTS, Port, Protocol};
use std::sync::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The part of an address that says how to reach it by RDMA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing(pub Vec<Port>);

/// The first byte of a packed listing. No plain listing begins with it.
const PACKED: u8 = 0xff;

/// A port in a listing has its name between these two, and its GIDs after them.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct PortHead {
    adapter: u8,
    mtu: u8,
    distance: u8,
    by_udp: u8,
    gids: u8,
    name_len: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct PortTail {
    lid: u16,
    gigabits: u16,
    service: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct ListedGid {
    protocol: u8,
    index: u8,
    prefix: u8,
    bytes: [u8; 16],
}

impl Listing {
    /// A peer's listing is much like our own, so only the bytes that differ are kept, each eight behind a mask.
    pub fn pack(bytes: &[u8], own: &[u8]) -> Arc<[u8]> {
        let mut packed = [&[PACKED][..], &(bytes.len() as u16).to_le_bytes()].concat();
        for (group, start) in bytes.chunks(8).zip((0..).step_by(8)) {
            let differing = group.iter().enumerate().filter(|&(at, byte)| own.get(start + at) != Some(byte));
            packed.push(differing.clone().map(|(at, _)| 1 << at).sum());
            packed.extend(differing.map(|(_, byte)| byte));
        }
        if packed.len() < bytes.len() { packed.into() } else { bytes.into() }
    }

    pub fn is_packed(bytes: &[u8]) -> bool {
        bytes.first() == Some(&PACKED)
    }

    /// Reads a listing, whether it is packed or not.
    pub fn unpack(bytes: &[u8], own: &[u8]) -> Option<Self> {
        let Some(mut reader) = bytes.strip_prefix(&[PACKED]).map(Reader) else { return Self::decode(bytes) };
        let (len, mut mask) = (usize::from(reader.read::<u16>()?), 0);
        let byte = |at: usize| {
            mask = if at.is_multiple_of(8) { reader.read::<u8>()? } else { mask >> 1 };
            if mask & 1 == 1 { reader.read() } else { own.get(at).copied() }
        };
        Self::decode(&(0..len).map(byte).collect::<Option<Vec<_>>>()?)
    }

    pub fn encode(&self) -> Arc<[u8]> {
        let mut bytes = Vec::new();
        for &Port { ref name, adapter, lid, mtu, distance, gigabits, service, by_udp, ref gids, .. } in &self.0 {
            let (name, by_udp) = (&name.as_bytes()[..name.len().min(24)], by_udp.into());
            let head = PortHead { adapter, mtu, distance, by_udp, gids: gids.len() as u8, name_len: name.len() as u8 };
            bytes.extend([head.as_bytes(), name, PortTail { lid, gigabits, service }.as_bytes()].concat());
            for &Gid { bytes: gid, protocol, index, prefix } in gids {
                bytes.extend(ListedGid { protocol: protocol as u8, index, prefix, bytes: gid.octets() }.as_bytes());
            }
        }
        bytes.into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut reader, mut ports) = (Reader(bytes), Vec::new());
        while !reader.0.is_empty() && ports.len() < MOST_PORTS {
            let PortHead { adapter, mtu, distance, by_udp, gids, name_len } = reader.read()?;
            let name = crate::link::address::printable(reader.bytes(name_len.into())?);
            let PortTail { lid, gigabits, service } = reader.read()?;
            let gid = |_| {
                let ListedGid { protocol, index, prefix, bytes } = reader.read()?;
                Some(Gid { protocol: Protocol::from_code(protocol)?, index, prefix, bytes: bytes.into() })
            };
            let gids = (0..gids.min(MOST_GIDS as u8)).map(gid).collect::<Option<_>>()?;
            let (by_udp, mtu) = (by_udp != 0, mtu.clamp(1, 5));
            ports.push(Port { name, adapter, lid, mtu, distance, gigabits, service, by_udp, members: 1, gids });
        }
        (!ports.is_empty()).then_some(Self(ports))
    }
}
