//! What engines tell each other before they are connected: their ports, and datagrams.

use super::header::MOST_QPS;
use crate::base::wire::Reader;
use crate::device::port::{Contact, Gid, MOST_GIDS, MOST_PORTS, Port, Protocol, Route};
use crate::device::{MOST_ADAPTERS, Remote};
use crate::link::address::Address;
use crate::link::{LANES, Lane};
use std::net::Ipv6Addr;

/// The part of an address that says how to reach it by RDMA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub qps: usize,
    pub ports: Vec<Port>,
}

/// No listing begins with this.
const PACKED: u8 = 0xff;

impl Listing {
    /// A peer's listing is much like our own, so only the bytes that differ are kept, each eight behind a mask.
    pub fn pack(bytes: &[u8], own: &[u8]) -> Box<[u8]> {
        let mut packed = [&[PACKED][..], &(bytes.len() as u16).to_le_bytes()].concat();
        for (group, start) in bytes.chunks(8).zip((0..).step_by(8)) {
            let differing = group.iter().enumerate().filter(|&(at, byte)| own.get(start + at) != Some(byte));
            packed.push(differing.clone().map(|(at, _)| 1 << at).sum());
            packed.extend(differing.map(|(_, byte)| byte));
        }
        if packed.len() < bytes.len() { packed.into() } else { bytes.into() }
    }

    /// Packed or not.
    pub fn unpack(bytes: &[u8], own: &[u8]) -> Option<Self> {
        let Some(mut reader) = bytes.strip_prefix(&[PACKED]).map(Reader) else { return Self::decode(bytes) };
        let (len, mut mask) = (usize::from(reader.u16()?), 0);
        let byte = |at: usize| {
            mask = if at.is_multiple_of(8) { reader.u8()? } else { mask >> 1 };
            if mask & 1 == 1 { reader.u8() } else { own.get(at).copied() }
        };
        Self::decode(&(0..len).map(byte).collect::<Option<Vec<_>>>()?)
    }

    pub fn encode(&self) -> Box<[u8]> {
        let mut bytes = vec![self.qps as u8];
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
        let (qps, mut ports) = (reader.u8()?.into(), Vec::new());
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
        (2..=MOST_QPS).contains(&qps).then_some(Self { qps, ports })
    }
}

/// The steps of connecting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The sender has no connection, and its last attempt, if any, is over.
    Invite = 2,
    Request = 3,
    Accept = 4,
    /// The sender lacks the means to connect, or has given up on the receiver.
    Refuse = 5,
    /// The sender is finalizing.
    Gone = 6,
    /// Of a further rail, on which it is sent.
    Offer = 7,
    Agree = 8,
    /// The sender has no room for a connection, and will use datagrams.
    Post = 9,
}

/// What the sender brings to a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub epoch: u32,
    /// How many fragments the sender has had. For a further rail, the offer's number.
    pub received: u32,
    /// The two have been connected before.
    pub resumes: bool,
    /// On iWARP, a byte that may be read to prove that earlier writes have landed.
    pub proof: Option<Remote>,
    /// How many of the last queue pairs are bulk queue pairs. On iWARP, also where the sender's is called if it has
    /// one.
    pub bulk_qps: u8,
    pub bulk_service: Option<u32>,
    pub adapter: u8,
    pub mtu: u8,
    pub reads: u8,
    /// Each queue pair's queue pair, and the size of the sender's buffers on it, or 0 if it has none.
    pub qps: Vec<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub step: Step,
    pub terms: Terms,
    /// Without its listing.
    pub from: Address,
}

/// What peers without a connection send each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub from: u64,
    /// The least of the sender's ports'.
    pub mtu: u8,
    /// For each lane, the number that the sender expects next, and whether it has seen later ones.
    pub answers: [(u32, bool); 2],
    pub wants_answer: bool,
    pub part: Option<(Lane, u32, Part)>,
}

const SEGMENT: u8 = 10;
/// The bytes of a segment's datagram that are not data.
pub const SEGMENT_OVERHEAD: usize = 56 + 24;

impl Segment {
    fn encode(&self) -> Vec<u8> {
        let none = (Lane::Messages, 0, Part { tag: 0, has_more: false, bytes: Vec::new() });
        let ([(first, lacks_first), (second, lacks_second)], (lane, number, part)) =
            (self.answers, self.part.as_ref().unwrap_or(&none));
        let bits =
            [lacks_first, lacks_second, self.wants_answer, self.part.is_some(), *lane == Lane::OneSided, part.has_more];
        let flags = bits.into_iter().rev().fold(0, |flags, bit| flags << 1 | u8::from(bit));
        let numbers = [first, second, *number].map(u32::to_le_bytes);
        [&self.from.to_le_bytes()[..], &[self.mtu, flags], &part.tag.to_le_bytes(), numbers.as_flattened(), &part.bytes]
            .concat()
    }

    fn decode(mut reader: Reader<'_>) -> Option<Self> {
        let (from, [mtu @ 1..=5, flags], tag) = (reader.u64()?, reader.array()?, reader.u16()?) else { return None };
        let bit = |at: u8| flags >> at & 1 == 1;
        let (answers, number) = ([(reader.u32()?, bit(0)), (reader.u32()?, bit(1))], reader.u32()?);
        let part = bit(3)
            .then(|| (LANES[usize::from(bit(4))], number, Part { tag, has_more: bit(5), bytes: reader.0.into() }));
        Some(Self { from, mtu, answers, wants_answer: bit(2), part })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datagram {
    /// With the token for the answer.
    Probe([u8; 16]),
    Answer,
    Hello(Hello),
    Segment(Segment),
}

impl Datagram {
    /// Whether it is to wake the service thread of a peer that may be polling anyway.
    pub fn is_urgent(&self) -> bool {
        !matches!(self, Self::Segment(Segment { wants_answer: false, .. }))
    }

    pub fn encode(&self, token: &[u8; 16], route: &Route, ports: &[Port]) -> Vec<u8> {
        let (port, gid) = route.source(ports);
        let (kind, body) = match self {
            Self::Probe(token) => (0, token.to_vec()),
            Self::Answer => (1, Vec::new()),
            Self::Segment(segment) => (SEGMENT, segment.encode()),
            Self::Hello(Hello {
                step,
                terms: Terms { epoch, received, resumes, proof, bulk_qps, bulk_service, adapter, mtu, reads, qps },
                from,
            }) => {
                let flags = u8::from(*resumes) | u8::from(proof.is_some()) << 1 | u8::from(bulk_service.is_some()) << 2;
                let mut body = [
                    &epoch.to_le_bytes()[..],
                    &received.to_le_bytes(),
                    &[flags | bulk_qps << 3, *adapter, *mtu, *reads, qps.len() as u8],
                ]
                .concat();
                for &(number, size) in qps {
                    body.extend(&(u64::from(number) | u64::from(size) << 24).to_le_bytes()[..6]);
                }
                body.extend(
                    proof
                        .iter()
                        .flat_map(|proof| [&proof.address.to_le_bytes()[..], &proof.key.to_le_bytes()].concat()),
                );
                body.extend(bulk_service.iter().flat_map(|service| service.to_le_bytes()));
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
            SEGMENT => Self::Segment(Segment::decode(reader)?),
            _ => Self::Hello(read_hello(kind, reader)?),
        };
        Some((datagram, Route { port, gid: gid as u8, to }))
    }
}

fn read_hello(kind: u8, mut reader: Reader<'_>) -> Option<Hello> {
    let steps =
        [Step::Invite, Step::Request, Step::Accept, Step::Refuse, Step::Gone, Step::Offer, Step::Agree, Step::Post];
    let step = steps.into_iter().find(|&step| step as u8 == kind)?;
    let (epoch, received, [flags, adapter, mtu, reads, qps]) = (reader.u32()?, reader.u32()?, reader.array()?);
    let qp = |_| {
        reader.array().map(|[a, b, c, d, e, f]| (u32::from_le_bytes([a, b, c, 0]), u32::from_le_bytes([d, e, f, 0])))
    };
    let qps: Vec<_> = (0..qps).map(qp).collect::<Option<_>>()?;
    let proof = if flags & 2 == 0 { None } else { Some(Remote { address: reader.u64()?, key: reader.u32()? }) };
    let (bulk_qps, bulk_service) = (flags >> 3, if flags & 4 == 0 { None } else { Some(reader.u32()?) });
    let is_sound =
        usize::from(adapter) < MOST_ADAPTERS && (1..=5).contains(&mtu) && (1..=MOST_QPS).contains(&qps.len());
    let (terms, from) = (
        Terms { epoch, received, resumes: flags & 1 != 0, proof, bulk_qps, bulk_service, adapter, mtu, reads, qps },
        Address::decode(reader.0).ok()?,
    );
    (is_sound || matches!(step, Step::Refuse | Step::Gone)).then_some(Hello { step, terms, from })
}

/// As much of a fragment as fits a datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub tag: u16,
    pub has_more: bool,
    pub bytes: Vec<u8>,
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::link::address::tests::example;
    use proptest::prelude::*;

    fn port() -> Port {
        let gid = Gid { bytes: Ipv6Addr::from([1; 16]), protocol: Protocol::RoceV2, index: 2, prefix: 3 };
        Port { name: "a:1".into(), adapter: 4, lid: 5, mtu: 3, distance: 7, gigabits: 8, service: 9, gids: vec![gid] }
    }

    const ROUTE: Route =
        Route { port: 0, gid: 0, to: Contact { gid: Ipv6Addr::from_bits(u128::MAX / 255), lid: 5, service: 9 } };

    fn hello(qps: usize, from: Address) -> Datagram {
        let terms = Terms {
            epoch: 6,
            received: 5,
            resumes: true,
            proof: None,
            bulk_qps: 1,
            bulk_service: None,
            adapter: 1,
            mtu: 2,
            reads: 3,
            qps: vec![(0x07_0809, 0x01_0080); qps],
        };
        Datagram::Hello(Hello { step: Step::Request, terms, from })
    }

    #[test]
    fn the_formats_are_pinned() {
        let listing = Listing { qps: 2, ports: vec![port()] };
        let golden = [&[2, 4, 3, 7, 1, 3][..], b"a:1", &[5, 0, 8, 0, 9, 0, 0, 0, 1, 2, 3], &[1; 16]].concat();
        assert_eq!((listing.encode().to_vec(), Listing::decode(&golden)), (golden, Some(listing)));

        let terms =
            [&[6, 0, 0, 0, 5, 0, 0, 0, 9, 1, 2, 3, 2][..], &[9, 8, 7, 0x80, 0, 1].repeat(2), &example(1).encode()]
                .concat();
        let part = Some((Lane::OneSided, 5, Part { tag: 6, has_more: true, bytes: vec![7] }));
        let segment = Segment { from: 1, mtu: 2, answers: [(3, false), (4, true)], wants_answer: false, part };
        for (datagram, kind, body) in [
            (Datagram::Probe([4; 16]), 0, vec![4; 16]),
            (Datagram::Answer, 1, vec![]),
            (
                Datagram::Segment(segment),
                10,
                vec![1, 0, 0, 0, 0, 0, 0, 0, 2, 0b11_1010, 6, 0, 3, 0, 0, 0, 4, 0, 0, 0, 5, 0, 0, 0, 7],
            ),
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
        assert!(hello(MOST_QPS, from).encode(&[0; 16], &ROUTE, &[port()]).len() <= 256);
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
            if let Some(listing) = Listing::decode(&damage(Listing { qps: 2, ports: vec![port(); 2] }.encode().into())) {
                prop_assert!(listing.qps <= MOST_QPS && listing.ports.iter().all(|port| port.gids.len() <= MOST_GIDS));
            }
            let bytes = damage(hello(3, example(1)).encode(&[0; 16], &ROUTE, &[port()]));
            if let Some((Datagram::Hello(hello), _)) = Datagram::decode(&bytes, &[0; 16], 0, &[port()]) {
                prop_assert_eq!((hello.from, hello.terms.qps.len()), (example(1), 3));
            }
        }
    }
}
