//! Ports, their addresses, and routes from one of ours to one of a peer's.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

pub const MOST_PORTS: usize = 16;
pub const MOST_GIDS: usize = 8;
/// A flag in an InfiniBand port's service, above the 24 bits of its queue pair's number.
pub const NEEDS_ROUTING_HEADER: u32 = 1 << 24;

/// What a port speaks from one address. The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u8)]
pub enum Protocol {
    InfiniBand,
    RoceV2,
    Iwarp,
    RoceV1,
}

impl Protocol {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::InfiniBand, Self::RoceV2, Self::Iwarp, Self::RoceV1].get(usize::from(code)).copied()
    }

    pub fn name(self) -> &'static str {
        ["InfiniBand", "RoCE v2", "iWARP", "RoCE v1"][self as usize]
    }
}

/// An address of a port. Except on InfiniBand it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    pub bytes: Ipv6Addr,
    pub protocol: Protocol,
    /// Its place in the port's table.
    pub index: u8,
    /// How many of the 128 bits name its subnet.
    pub prefix: u8,
}

impl Gid {
    pub fn is_ipv4(&self) -> bool {
        self.bytes.to_ipv4_mapped().is_some()
    }

    pub fn is_link_local(&self) -> bool {
        self.protocol != Protocol::InfiniBand && self.bytes.is_unicast_link_local()
    }

    pub fn shares_subnet_with(&self, other: &Self) -> bool {
        same_prefix(self.bytes, other.bytes, self.prefix.max(other.prefix))
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GID {} ({})", self.index, self.bytes.to_canonical())
    }
}

pub fn same_prefix(one: Ipv6Addr, other: Ipv6Addr, bits: u8) -> bool {
    (one.to_bits() ^ other.to_bits()).leading_zeros() >= bits.into()
}

pub fn as_gid(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// An active port that takes datagrams. Where they go by UDP, each IP address counts as a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Such as "mlx5_0:1".
    pub name: Box<str>,
    pub adapter: u8,
    pub lid: u16,
    /// Verbs' code: 1 for 256 bytes to 5 for 4096.
    pub mtu: u8,
    /// From this process, as the kernel counts NUMA distances.
    pub distance: u8,
    pub gigabits: u16,
    /// The number of its UD queue pair, or its UDP port. On iWARP the upper half is the port that rdma_cm listens on.
    pub service: u32,
    /// Its datagrams go by UDP, as on iWARP and on RoCE without UD.
    pub by_udp: bool,
    /// How many links its bond has, or 1.
    pub members: u8,
    pub gids: Vec<Gid>,
}

/// All that it takes to send to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Contact {
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub service: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    /// Positions in the device's ports, and in that port's GIDs.
    pub port: u8,
    pub gid: u8,
    pub to: Contact,
}

impl Route {
    pub fn source<'a>(&self, ports: &'a [Port]) -> (&'a Port, &'a Gid) {
        let port = &ports[usize::from(self.port)];
        (port, &port.gids[usize::from(self.gid)])
    }

    pub fn describe(&self, ports: &[Port]) -> String {
        let (port, gid) = self.source(ports);
        let lid = if gid.protocol == Protocol::InfiniBand { format!(", LID {}", self.to.lid) } else { String::new() };
        format!("{} from {} {gid} to {}{lid}", gid.protocol.name(), port.name, self.to.gid.to_canonical())
    }

    /// The same for every process behind the remote port.
    pub fn without_service(self) -> Self {
        Self { to: Contact { service: 0, ..self.to }, ..self }
    }
}
