//! What engines tell each other before they are connected: their ports, and set-up datagrams.

use super::wire::MOST_LINES;
use crate::base::wire::Reader;
use crate::device::MOST_ADAPTERS;
use crate::device::port::{Contact, Gid, MOST_GIDS, MOST_PORTS, Port, Protocol, Route};
use crate::link::address::Address;
use std::net::Ipv6Addr;

/// The part of an address that says how to reach it by RDMA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub lines: usize,
    pub ports: Vec<Port>,
}

impl Listing {
    pub fn encode(&self) -> Box<[u8]> {
        let mut bytes = vec![self.lines as u8];
        for Port { name, adapter, lid, mtu, distance, gigabits, service, gids } in &self.ports {
            let name = &name.as_bytes()[..name.len().min(24)];
            bytes.extend([*adapter, *mtu, *distance, gids.len() as u8, name.len() as u8].iter().chain(name));
            bytes.extend([&lid.to_le_bytes()[..], &gigabits.to_le_bytes(), &service.to_le_bytes()].concat());
            for gid in gids {
                bytes.extend([gid.protocol as u8, gid.index, gid.prefix].into_iter().chain(gid.bytes.octets()));
            }
        }
        bytes.into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (lines, mut ports) = (reader.u8()?.into(), Vec::new());
        while !reader.0.is_empty() && ports.len() < MOST_PORTS {
            let [adapter, mtu, distance, gids, name] = reader.array()?;
            let name = crate::link::address::printable(reader.bytes(name.into())?);
            let (lid, gigabits, service) = (reader.u16()?, reader.u16()?, reader.u32()?);
            let gid = |_| {
                let [protocol, index, prefix] = reader.array()?;
                Some(Gid {
                    protocol: Protocol::from_code(protocol)?,
                    index,
                    prefix,
                    bytes: reader.array::<16>()?.into(),
                })
            };
            let gids = (0..gids.min(MOST_GIDS as u8)).map(gid).collect::<Option<_>>()?;
            ports.push(Port { name, adapter, lid, mtu, distance, gigabits, service, gids });
        }
        (2..=MOST_LINES).contains(&lines).then_some(Self { lines, ports })
    }
}

/// The steps of connecting. The engine with the lower id always makes the request, so two calls never cross.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Asks for a request.
    Invite = 2,
    Request = 3,
    Accept = 4,
    /// The sender lacks the means to connect, or has given up on the receiver.
    Refuse = 5,
    /// The sender is finalizing.
    Gone = 6,
}

/// What the sender brings to a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub secret: u64,
    pub adapter: u8,
    pub mtu: u8,
    pub reads: u8,
    /// Each line's queue pair, and the size of the sender's buffers on it, or 0 if it has none.
    pub lines: Vec<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub step: Step,
    pub terms: Terms,
    /// Without its listing.
    pub from: Address,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datagram {
    /// With the token for the answer.
    Probe([u8; 16]),
    Answer,
    Hello(Hello),
}

impl Datagram {
    pub fn encode(&self, token: &[u8; 16], route: &Route, ports: &[Port]) -> Vec<u8> {
        let (port, gid) = route.source(ports);
        let (kind, body) = match self {
            Self::Probe(token) => (0, token.to_vec()),
            Self::Answer => (1, Vec::new()),
            Self::Hello(Hello { step, terms: Terms { secret, adapter, mtu, reads, lines }, from }) => {
                let mut body = [&secret.to_le_bytes()[..], &[*adapter, *mtu, *reads, lines.len() as u8]].concat();
                for &(number, size) in lines {
                    body.extend(&(u64::from(number) | u64::from(size) << 24).to_le_bytes()[..6]);
                }
                (*step as u8, [body, from.encode()].concat())
            }
        };
        let source = [&gid.bytes.octets()[..], &port.lid.to_le_bytes(), &port.service.to_le_bytes()].concat();
        [&token[..], &[kind, gid.protocol as u8], &route.to.gid.octets(), &source, &body].concat()
    }

    /// Also gives the way back. A datagram without our token, or for another port, is nothing.
    pub fn decode(bytes: &[u8], token: &[u8; 16], port: u8, ports: &[Port]) -> Option<(Self, Route)> {
        let mut reader = Reader(bytes.strip_prefix(token)?);
        let ([kind, protocol], own) = (reader.array()?, Ipv6Addr::from(reader.array::<16>()?));
        let gid =
            ports[usize::from(port)].gids.iter().position(|gid| gid.bytes == own && gid.protocol as u8 == protocol)?;
        let to = Contact { gid: reader.array::<16>()?.into(), lid: reader.u16()?, service: reader.u32()? };
        let datagram = match kind {
            0 => Self::Probe(reader.array()?),
            1 => Self::Answer,
            _ => Self::Hello(read_hello(kind, reader)?),
        };
        Some((datagram, Route { port, gid: gid as u8, to }))
    }
}

fn read_hello(kind: u8, mut reader: Reader<'_>) -> Option<Hello> {
    let steps = [Step::Invite, Step::Request, Step::Accept, Step::Refuse, Step::Gone];
    let step = steps.into_iter().find(|&step| step as u8 == kind)?;
    let (secret, [adapter, mtu, reads, lines]) = (reader.u64()?, reader.array()?);
    let line = |_| {
        reader.array().map(|[a, b, c, d, e, f]| (u32::from_le_bytes([a, b, c, 0]), u32::from_le_bytes([d, e, f, 0])))
    };
    let lines: Vec<_> = (0..lines).map(line).collect::<Option<_>>()?;
    let is_sound =
        usize::from(adapter) < MOST_ADAPTERS && (1..=5).contains(&mtu) && (2..=MOST_LINES).contains(&lines.len());
    let (terms, from) = (Terms { secret, adapter, mtu, reads, lines }, Address::decode(reader.0).ok()?);
    (is_sound || matches!(step, Step::Refuse | Step::Gone)).then_some(Hello { step, terms, from })
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::device::LARGEST_DATAGRAM;
    use crate::link::address::tests::example;
    use proptest::prelude::*;

    fn port() -> Port {
        let gid = Gid { bytes: Ipv6Addr::from([1; 16]), protocol: Protocol::RoceV2, index: 2, prefix: 3 };
        Port { name: "a:1".into(), adapter: 4, lid: 5, mtu: 3, distance: 7, gigabits: 8, service: 9, gids: vec![gid] }
    }

    const ROUTE: Route =
        Route { port: 0, gid: 0, to: Contact { gid: Ipv6Addr::from_bits(u128::MAX / 255), lid: 5, service: 9 } };

    fn hello(lines: usize, from: Address) -> Datagram {
        let terms = Terms { secret: 6, adapter: 1, mtu: 2, reads: 3, lines: vec![(0x07_0809, 0x01_0080); lines] };
        Datagram::Hello(Hello { step: Step::Request, terms, from })
    }

    #[test]
    fn the_formats_are_pinned() {
        let listing = Listing { lines: 2, ports: vec![port()] };
        let golden = [&[2, 4, 3, 7, 1, 3][..], b"a:1", &[5, 0, 8, 0, 9, 0, 0, 0, 1, 2, 3], &[1; 16]].concat();
        assert_eq!((listing.encode().to_vec(), Listing::decode(&golden)), (golden, Some(listing)));

        let terms = [&[6, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 2][..], &[9, 8, 7, 0x80, 0, 1].repeat(2), &example(1).encode()]
            .concat();
        for (datagram, kind, body) in [
            (Datagram::Probe([4; 16]), 0, vec![4; 16]),
            (Datagram::Answer, 1, vec![]),
            (hello(2, example(1)), 3, terms),
        ] {
            let golden = [&[0xbb; 16][..], &[kind, 1], &[1; 32], &[5, 0, 9, 0, 0, 0], &body].concat();
            assert_eq!(datagram.encode(&[0xbb; 16], &ROUTE, &[port()]), golden);
            assert_eq!(Datagram::decode(&golden, &[0xbb; 16], 0, &[port()]), Some((datagram, ROUTE)));
            assert_eq!(Datagram::decode(&golden, &[0xbc; 16], 0, &[port()]), None);
        }
    }

    #[test]
    fn the_longest_fits_the_smallest_mtu() {
        let from = Address { host_name: "n".repeat(64).into(), ..example(1) };
        assert!(hello(MOST_LINES, from).encode(&[0; 16], &ROUTE, &[port()]).len() <= LARGEST_DATAGRAM);
    }

    proptest! {
        #![proptest_config(crate::base::seeded(3000))]

        #[test]
        fn damage_is_refused_or_within_limits(at: prop::sample::Index, value: u8, cut: prop::sample::Index, is_cut: bool) {
            let damage = |mut bytes: Vec<u8>| {
                let len = bytes.len();
                bytes[at.index(len)] = value;
                bytes.truncate(if is_cut { cut.index(len) } else { len });
                bytes
            };
            if let Some(listing) = Listing::decode(&damage(Listing { lines: 2, ports: vec![port(); 2] }.encode().into())) {
                prop_assert!(listing.lines <= MOST_LINES && listing.ports.iter().all(|port| port.gids.len() <= MOST_GIDS));
            }
            let bytes = damage(hello(3, example(1)).encode(&[0; 16], &ROUTE, &[port()]));
            if let Some((Datagram::Hello(hello), _)) = Datagram::decode(&bytes, &[0; 16], 0, &[port()]) {
                prop_assert_eq!((hello.from, hello.terms.lines.len()), (example(1), 3));
            }
        }
    }
}
