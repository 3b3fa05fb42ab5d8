//! The datagrams with which engines probe routes, carry fragments and agree on connections.

use super::header::{MOST_QPS, Part, Position};
use crate::base::wire::Reader;
use crate::device::port::{Contact, Port, Route};
use crate::device::{MOST_ADAPTERS, Remote};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MOST_RAILS: usize = 8;

/// Gives the bytes of an MTU that verbs names by this code.
pub fn mtu_bytes(code: u8) -> usize {
    128 << code
}

fn is_mtu(code: u8) -> bool {
    (1..=5).contains(&code)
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
pub enum Datagram<'a> {
    /// A probe carries the token that its answer must have. Both fill the MTU, so that they prove it too.
    Probe {
        token: [u8; 16],
        mtu: u8,
    },
    Answer {
        mtu: u8,
    },
    Segment(Segment<'a>),
}

/// A datagram of one session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    pub head: Head,
    /// The sender's address without its listing, if the receiver may not know the sender.
    pub sender: &'a [u8],
    pub body: Body<'a>,
}

/// The state of a session at its sender, which every segment repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Head {
    pub from: u64,
    /// The segment's own number, and the highest that its sender has seen from its receiver.
    pub serial: u32,
    pub seen: u32,
    /// The sender has stopped every connection up to this epoch.
    pub closed: u32,
    pub expected: [Position; 2],
    /// How many unacknowledged parts the sender has room for.
    pub window: u8,
    pub mtu: u8,
    pub flags: Flags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Flags(u8);

bitflags::bitflags! {
    impl Flags: u8 {
        /// The receiver is to answer at once on the same route, and its service thread is woken for that.
        const PING = 1;
        const PONG = 2;
        /// The sender's window is running out.
        const ACK_SOON = 4;
        /// The sender has dropped a message for lack of room.
        const FULL = 8;
        /// The sender could make another connection.
        const HAS_ROOM = 16;
        /// The sender has finalized, and all that it sent has been acknowledged.
        const GOODBYE = 32;
        const GIVEN_UP = 64;
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    Empty,
    Part(Part, &'a [u8]),
    Request(Terms),
    Accept(Terms),
}

/// What one end brings to a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// The connections between two engines are numbered from 1.
    pub epoch: u32,
    /// On iWARP, where the sender's bulk queue pair is called.
    pub bulk_service: u32,
    /// How many of the queue pairs are ordinary ones. Those after them are for bulk mode.
    pub ordinary: u8,
    pub queues: Vec<QueueTerms>,
    /// The first rail is that of the queue pairs above.
    pub rails: Vec<RailTerms>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct QueueTerms {
    pub number: u32,
    /// The size of the sender's receive buffers, or 0 if it has none on this queue pair.
    pub size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct RailTerms {
    /// The receiver's end, as the places of a port in its listing and of a GID in that port.
    pub to: [u8; 2],
    pub gid: [u8; 16],
    pub lid: u16,
    pub service: u32,
    pub number: u32,
    pub adapter: u8,
    pub mtu: u8,
    pub reads: u8,
    pub gigabits: u16,
    /// A byte of the sender's that may be read to flush earlier writes.
    pub flush: Remote,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct TermsHead {
    epoch: u32,
    bulk_service: u32,
    ordinary: u8,
    queues: u8,
    rails: u8,
}

/// The bytes of a segment before its sender's address and its body.
const SEGMENT_OVERHEAD: usize = size_of::<Envelope>() + size_of::<Head>() + 1;

/// Gives the bytes of data that fit a segment.
pub fn room_for_data(mtu: u8, sender: &[u8]) -> usize {
    mtu_bytes(mtu) - SEGMENT_OVERHEAD - size_of::<Part>() - sender.len()
}

/// Gives the number of rails whose terms fit a segment.
pub fn room_for_rails(mtu: u8) -> usize {
    let others = SEGMENT_OVERHEAD + size_of::<TermsHead>() + MOST_QPS * size_of::<QueueTerms>();
    (mtu_bytes(mtu) - others) / size_of::<RailTerms>()
}

impl Terms {
    fn encode(&self, bytes: &mut Vec<u8>) {
        let Self { epoch, bulk_service, ordinary, ref queues, ref rails } = *self;
        let head = TermsHead { epoch, bulk_service, ordinary, queues: queues.len() as u8, rails: rails.len() as u8 };
        bytes.extend([head.as_bytes(), queues.as_bytes(), rails.as_bytes()].concat());
    }

    fn decode(mut reader: Reader<'_>) -> Option<Self> {
        let TermsHead { epoch, bulk_service, ordinary, queues, rails } = reader.read()?;
        let queues: Vec<QueueTerms> = (0..queues).map(|_| reader.read()).collect::<Option<_>>()?;
        let rails: Vec<RailTerms> = (0..rails).map(|_| reader.read()).collect::<Option<_>>()?;
        let is_sound = (1..=queues.len()).contains(&ordinary.into())
            && queues.len() <= MOST_QPS
            && (1..=MOST_RAILS).contains(&rails.len())
            && rails.iter().all(|rail| usize::from(rail.adapter) < MOST_ADAPTERS && is_mtu(rail.mtu));
        is_sound.then_some(Self { epoch, bulk_service, ordinary, queues, rails })
    }
}

impl<'a> Datagram<'a> {
    /// Whether the datagram wakes the peer's service thread even while the peer's host is polling.
    pub fn is_urgent(&self) -> bool {
        let Self::Segment(Segment { head, sender, body: Body::Empty | Body::Part(..) }) = self else { return true };
        !sender.is_empty() || head.flags.intersects(Flags::PING | Flags::PONG | Flags::GIVEN_UP)
    }

    /// Replaces the contents of `bytes`. A part's data is left out, so that the caller can add it with one copy.
    pub fn encode(&self, token: &[u8; 16], route: &Route, ports: &[Port], bytes: &mut Vec<u8>) {
        let (port, gid) = route.source(ports);
        let kind = match self {
            Self::Probe { .. } => 0,
            Self::Answer { .. } => 1,
            Self::Segment(Segment { body: Body::Empty, .. }) => 2,
            Self::Segment(Segment { body: Body::Part(..), .. }) => 3,
            Self::Segment(Segment { body: Body::Request(_), .. }) => 4,
            Self::Segment(Segment { body: Body::Accept(_), .. }) => 5,
        };
        let (protocol, to, from) = (gid.protocol as u8, route.to.gid.octets(), gid.bytes.octets());
        bytes.clear();
        bytes.extend(
            Envelope { token: *token, kind, protocol, to, from, lid: port.lid, service: port.service }.as_bytes(),
        );
        match self {
            Self::Probe { mtu, .. } | Self::Answer { mtu } => {
                bytes.push(*mtu);
                bytes.extend(if let Self::Probe { token, .. } = self { &token[..] } else { &[] });
                bytes.resize(mtu_bytes(*mtu), 0);
            }
            Self::Segment(Segment { head, sender, body }) => {
                [head.as_bytes(), &[sender.len() as u8], sender].iter().for_each(|field| bytes.extend(*field));
                match body {
                    Body::Empty => {}
                    Body::Part(part, _) => bytes.extend(part.as_bytes()),
                    Body::Request(terms) | Body::Accept(terms) => terms.encode(bytes),
                }
            }
        }
    }

    /// Also gives the way back. A datagram without our token, or for another port, gives `None`.
    pub fn decode(bytes: &'a [u8], token: &[u8; 16], port: u8, ports: &[Port]) -> Option<(Self, Route)> {
        let mut reader = Reader(bytes);
        let Envelope { kind, protocol, to, from, lid, service, .. } =
            reader.read().filter(|_| bytes.starts_with(token))?;
        let own = &ports[usize::from(port)];
        let gid = own.gids.iter().position(|gid| gid.bytes.octets() == to && gid.protocol as u8 == protocol)?;
        let route = Route { port, gid: gid as u8, to: Contact { gid: from.into(), lid, service } };
        if kind < 2 {
            let mtu = reader.read().filter(|mtu| (1..=own.mtu).contains(mtu))?;
            return Some((
                if kind == 0 { Self::Probe { token: reader.read()?, mtu } } else { Self::Answer { mtu } },
                route,
            ));
        }
        let head = reader.read().filter(|head: &Head| is_mtu(head.mtu))?;
        let sender = reader.read::<u8>().and_then(|len| reader.bytes(len.into()))?;
        let body = match kind {
            2 => Body::Empty,
            3 => Body::Part(reader.read()?, reader.0),
            4 => Body::Request(Terms::decode(reader)?),
            5 => Body::Accept(Terms::decode(reader)?),
            _ => return None,
        };
        Some((Self::Segment(Segment { head, sender, body }), route))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::port::{Gid, Protocol};
    use crate::link::address::{Address, tests::example};
    use crate::link::rdma::wire::listing::Listing;
    use std::net::Ipv6Addr;

    fn port() -> Port {
        let gids = vec![Gid { bytes: Ipv6Addr::from([1; 16]), protocol: Protocol::RoceV2, index: 2, prefix: 3 }];
        let (name, by_udp, members) = ("a:1".into(), true, 1);
        Port { name, adapter: 4, lid: 5, mtu: 3, distance: 7, gigabits: 8, service: 9, by_udp, members, gids }
    }

    #[test]
    fn the_formats_are_pinned() {
        let listing = Listing(vec![port()]);
        let golden = [&[4, 3, 7, 1, 1, 3][..], b"a:1", &[5, 0, 8, 0, 9, 0, 0, 0, 1, 2, 3], &[1; 16]].concat();
        assert_eq!((listing.encode().to_vec(), Listing::decode(&golden)), (golden, Some(listing)));

        let words = |words: &[u32]| words.as_bytes().to_vec();
        let expected = [Position { number: 5, offset: 6 }, Position { number: 7, offset: 8 }];
        let head = Head { from: 1, serial: 2, seen: 3, closed: 4, expected, window: 9, mtu: 2, flags: Flags::FULL };
        let segment = |body| Datagram::Segment(Segment { head, sender: &[0xaa], body });
        let front = [words(&[1, 0, 2, 3, 4, 5, 6, 7, 8]), vec![9, 2, 8, 1, 0xaa]].concat();
        let (to, gid, flush) = ([1, 2], [3; 16], Remote { address: 9, key: 10 });
        let rail =
            RailTerms { to, gid, lid: 4, service: 5, number: 6, adapter: 7, mtu: 2, reads: 3, gigabits: 8, flush };
        let queues = vec![QueueTerms { number: 3, size: 4 }];
        let terms = Terms { epoch: 1, bulk_service: 2, ordinary: 1, queues, rails: vec![rail] };
        let rail = [vec![1, 2], vec![3; 16], vec![4, 0], words(&[5, 6]), vec![7, 2, 3, 8, 0], words(&[9, 0, 10])];
        for (datagram, kind, body) in [
            (Datagram::Probe { token: [4; 16], mtu: 1 }, 0, vec![vec![1], vec![4; 16], vec![0; 183]]),
            (Datagram::Answer { mtu: 2 }, 1, vec![vec![2], vec![0; 455]]),
            (segment(Body::Empty), 2, vec![front.clone()]),
            (
                segment(Body::Part(Part { start: expected[0], total: 7, tag: 8 }, &[])),
                3,
                vec![front.clone(), words(&[5, 6, 7]), vec![8, 0]],
            ),
            (segment(Body::Request(terms)), 4, vec![front, words(&[1, 2]), vec![1; 3], words(&[3, 4]), rail.concat()]),
        ] {
            let golden = [&[0xbb; 16][..], &[kind, 1], &[1; 32], &[5, 0, 9, 0, 0, 0], &body.concat()].concat();
            let route = Route { port: 0, gid: 0, to: Contact { gid: [1; 16].into(), lid: 5, service: 9 } };
            let mut bytes = Vec::new();
            datagram.encode(&[0xbb; 16], &route, &[port()], &mut bytes);
            assert_eq!(bytes, golden);
            assert_eq!(Datagram::decode(&golden, &[0xbb; 16], 0, &[port()]), Some((datagram, route)));
            assert_eq!(Datagram::decode(&golden, &[0xbc; 16], 0, &[port()]), None);
        }
    }

    #[test]
    fn the_smallest_mtu_has_room_for_data_and_for_a_rail() {
        let longest = Address { host_name: "n".repeat(64).into(), listing: Default::default(), ..example(1) };
        assert!(room_for_data(1, &longest.encode()) > 0 && room_for_rails(1) > 0);
    }
}
