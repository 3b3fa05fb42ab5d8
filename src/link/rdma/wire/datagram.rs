//! The datagrams with which engines probe routes and connect, and which carry the traffic of peers without a connection.

use super::header::MOST_QPS;
use crate::base::wire::Reader;
use crate::device::port::{Contact, Port, Route};
use crate::device::{MOST_ADAPTERS, Remote};
use crate::link::address::Address;
use crate::link::{LANES, Lane};
use bitflags::bitflags;
use zerocopy::{FromBytes, Immutable, IntoBytes};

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
    /// The sender offers a further rail. The datagram travels on that rail.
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
    /// Whether the two ends have been connected before.
    pub resumes: bool,
    /// On iWARP, a byte that may be read to prove that earlier writes have landed.
    pub proof: Option<Remote>,
    /// How many of the last queue pairs are for bulk mode. On iWARP, `bulk_service` is where the sender's is called.
    pub bulk_qps: u8,
    pub bulk_service: Option<u32>,
    pub adapter: u8,
    pub mtu: u8,
    pub reads: u8,
    /// The number of each queue pair, and the size of the sender's receive buffers on it, or 0 if it has none.
    pub qps: Vec<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub step: Step,
    pub terms: Terms,
    /// The sender's address, without its listing.
    pub from: Address,
}

/// As much of a fragment as fits a datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub tag: u16,
    pub has_more: bool,
    pub bytes: Vec<u8>,
}

/// What peers without a connection send each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub from: u64,
    /// The smallest MTU among the sender's ports.
    pub mtu: u8,
    /// For each lane, the number that the sender expects next, and whether it has seen later ones.
    pub answers: [(u32, bool); 2],
    pub wants_answer: bool,
    pub part: Option<(Lane, u32, Part)>,
}

const SEGMENT: u8 = 10;
/// The bytes of a segment's datagram that are not data.
pub const SEGMENT_OVERHEAD: usize = size_of::<Envelope>() + size_of::<SegmentHead>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct SegmentHead {
    from: u64,
    mtu: u8,
    flags: u8,
    tag: u16,
    expected: [u32; 2],
    number: u32,
}

bitflags! {
    struct SegmentFlags: u8 {
        const LACKS_MESSAGE = 1;
        const LACKS_ONE_SIDED = 2;
        const WANTS_ANSWER = 4;
        const HAS_PART = 8;
        const ONE_SIDED = 16;
        const HAS_MORE = 32;
    }
}

impl Segment {
    fn encode(&self) -> Vec<u8> {
        let none = (Lane::Messages, 0, Part { tag: 0, has_more: false, bytes: Vec::new() });
        let (&(lane, number, ref part), mut flags) = (self.part.as_ref().unwrap_or(&none), SegmentFlags::empty());
        flags.set(SegmentFlags::LACKS_MESSAGE, self.answers[0].1);
        flags.set(SegmentFlags::LACKS_ONE_SIDED, self.answers[1].1);
        flags.set(SegmentFlags::WANTS_ANSWER, self.wants_answer);
        flags.set(SegmentFlags::HAS_PART, self.part.is_some());
        flags.set(SegmentFlags::ONE_SIDED, lane == Lane::OneSided);
        flags.set(SegmentFlags::HAS_MORE, part.has_more);
        let (flags, expected) = (flags.bits(), self.answers.map(|(expected, _)| expected));
        [SegmentHead { from: self.from, mtu: self.mtu, flags, tag: part.tag, expected, number }.as_bytes(), &part.bytes]
            .concat()
    }

    fn decode(mut reader: Reader<'_>) -> Option<Self> {
        let SegmentHead { from, mtu, flags, tag, expected, number } = reader.read()?;
        let has = |flag| SegmentFlags::from_bits_retain(flags).contains(flag);
        let answers =
            [(expected[0], has(SegmentFlags::LACKS_MESSAGE)), (expected[1], has(SegmentFlags::LACKS_ONE_SIDED))];
        let (lane, has_more) = (LANES[usize::from(has(SegmentFlags::ONE_SIDED))], has(SegmentFlags::HAS_MORE));
        let part = has(SegmentFlags::HAS_PART).then(|| (lane, number, Part { tag, has_more, bytes: reader.0.into() }));
        (1..=5).contains(&mtu).then_some(Self {
            from,
            mtu,
            answers,
            wants_answer: has(SegmentFlags::WANTS_ANSWER),
            part,
        })
    }
}

/// Every datagram begins with this. The token and the first GID are the receiver's.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Envelope {
    token: [u8; 16],
    kind: u8,
    protocol: u8,
    to: [u8; 16],
    from: [u8; 16],
    lid: u16,
    service: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datagram {
    /// A probe carries the token that its answer must have.
    Probe([u8; 16]),
    Answer,
    Hello(Hello),
    Segment(Segment),
}

impl Datagram {
    /// Whether the datagram wakes the peer's service thread even while the peer's host is polling.
    pub fn is_urgent(&self) -> bool {
        !matches!(self, Self::Segment(Segment { wants_answer: false, .. }))
    }

    pub fn encode(&self, token: &[u8; 16], route: &Route, ports: &[Port]) -> Vec<u8> {
        let (port, gid) = route.source(ports);
        let (kind, body) = match self {
            Self::Probe(token) => (0, token.to_vec()),
            Self::Answer => (1, Vec::new()),
            Self::Segment(segment) => (SEGMENT, segment.encode()),
            Self::Hello(hello) => (hello.step as u8, hello.encode()),
        };
        let (protocol, to, from) = (gid.protocol as u8, route.to.gid.octets(), gid.bytes.octets());
        [Envelope { token: *token, kind, protocol, to, from, lid: port.lid, service: port.service }.as_bytes(), &body]
            .concat()
    }

    /// Also gives the way back. A datagram without our token, or for another port, gives `None`.
    pub fn decode(bytes: &[u8], token: &[u8; 16], port: u8, ports: &[Port]) -> Option<(Self, Route)> {
        let mut reader = Reader(bytes);
        let Envelope { kind, protocol, to, from, lid, service, .. } =
            reader.read().filter(|_| bytes.starts_with(token))?;
        let gid = ports[usize::from(port)]
            .gids
            .iter()
            .position(|gid| gid.bytes.octets() == to && gid.protocol as u8 == protocol)?;
        let datagram = match kind {
            0 => Self::Probe(reader.read()?),
            1 => Self::Answer,
            SEGMENT => Self::Segment(Segment::decode(reader)?),
            _ => Self::Hello(Hello::decode(kind, reader)?),
        };
        Some((datagram, Route { port, gid: gid as u8, to: Contact { gid: from.into(), lid, service } }))
    }
}

/// The queue pairs follow this, then the optional fields that the flags name, then the sender's address.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct TermsHead {
    epoch: u32,
    received: u32,
    flags: u8,
    adapter: u8,
    mtu: u8,
    reads: u8,
    qps: u8,
}

bitflags! {
    struct TermsFlags: u8 {
        const RESUMES = 1;
        const HAS_PROOF = 2;
        const HAS_BULK_SERVICE = 4;
    }
}

/// The number of bulk queue pairs lies above the flags.
const BULK_QPS_SHIFT: u8 = 3;

impl Hello {
    fn encode(&self) -> Vec<u8> {
        let Terms { epoch, received, resumes, proof, bulk_qps, bulk_service, adapter, mtu, reads, ref qps } =
            self.terms;
        let mut flags = TermsFlags::from_bits_retain(bulk_qps << BULK_QPS_SHIFT);
        flags.set(TermsFlags::RESUMES, resumes);
        flags.set(TermsFlags::HAS_PROOF, proof.is_some());
        flags.set(TermsFlags::HAS_BULK_SERVICE, bulk_service.is_some());
        let head = TermsHead { epoch, received, flags: flags.bits(), adapter, mtu, reads, qps: qps.len() as u8 };
        let qps: Vec<_> =
            qps.iter().flat_map(|(number, size)| [&number.as_bytes()[..3], &size.as_bytes()[..3]].concat()).collect();
        [head.as_bytes(), &qps, proof.as_slice().as_bytes(), bulk_service.as_slice().as_bytes(), &self.from.encode()]
            .concat()
    }

    fn decode(kind: u8, mut reader: Reader<'_>) -> Option<Self> {
        use Step::*;
        let step =
            [Invite, Request, Accept, Refuse, Gone, Offer, Agree, Post].into_iter().find(|&step| step as u8 == kind)?;
        let TermsHead { epoch, received, flags, adapter, mtu, reads, qps } = reader.read()?;
        let has = |flag| TermsFlags::from_bits_retain(flags).contains(flag);
        let mut u24 = || reader.read().map(|[a, b, c]: [u8; 3]| u32::from_le_bytes([a, b, c, 0]));
        let qps: Vec<_> = (0..qps).map(|_| u24().zip(u24())).collect::<Option<_>>()?;
        let proof = if has(TermsFlags::HAS_PROOF) { Some(reader.read()?) } else { None };
        let bulk_service = if has(TermsFlags::HAS_BULK_SERVICE) { Some(reader.read()?) } else { None };
        let is_sound =
            usize::from(adapter) < MOST_ADAPTERS && (1..=5).contains(&mtu) && (1..=MOST_QPS).contains(&qps.len());
        let (resumes, bulk_qps) = (has(TermsFlags::RESUMES), flags >> BULK_QPS_SHIFT);
        let terms = Terms { epoch, received, resumes, proof, bulk_qps, bulk_service, adapter, mtu, reads, qps };
        let from = Address::decode(reader.0).ok()?;
        (is_sound || matches!(step, Refuse | Gone)).then_some(Self { step, terms, from })
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::device::port::{Gid, MOST_GIDS, Protocol};
    use crate::link::address::tests::example;
    use crate::link::rdma::wire::listing::Listing;
    use proptest::prelude::*;
    use std::net::Ipv6Addr;

    fn port() -> Port {
        let gid = Gid { bytes: Ipv6Addr::from([1; 16]), protocol: Protocol::RoceV2, index: 2, prefix: 3 };
        Port {
            name: "a:1".into(),
            adapter: 4,
            lid: 5,
            mtu: 3,
            distance: 7,
            gigabits: 8,
            service: 9,
            by_udp: false,
            members: 1,
            gids: vec![gid],
        }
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
