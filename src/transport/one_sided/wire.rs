//! The messages of the one-sided lane. docs/wire-formats.md has the table.

use super::atomic::{Atomic, AtomicOp};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::base::wire::join;
use crate::link::region::RegionKey;
use crate::link::{Destination, Lane, Link, PeerIndex};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const PUT_PART: u16 = 0;
const PUT_END: u16 = 1;
const GET: u16 = 2;
const ATOMIC: u16 = 3;
const DONE: u16 = 4;
const DATA: u16 = 5;
const FETCH: u16 = 6;
pub const ASK_FOR_LISTING: u16 = 7;
pub const LISTING: u16 = 8;

/// Every request begins with this. Only atomics use `op` and `width`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Head {
    index: u32,
    op: u8,
    width: u8,
    zero: u16,
    generation: u64,
    address: u64,
}

pub const PLACE_BYTES: usize = size_of::<Head>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Done {
    value: u64,
    status: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub key: RegionKey,
    pub address: u64,
}

#[derive(Clone, Copy)]
pub enum Demand {
    /// Only the last part of a put is answered.
    Put {
        data: Span,
        last: bool,
    },
    Get {
        len: u64,
    },
    Atomic(Atomic),
    /// A put of data that is still in the origin's memory. A target that cannot read it there answers `Unreachable`.
    Fetch {
        from: u64,
        len: u64,
    },
}

#[derive(Clone, Copy)]
pub enum Reply {
    /// Ends a put, an atomic (with the old value), or a get that failed.
    Done { status: Status, value: u64 },
    /// The next bytes of a get, which ends when it has them all.
    Data(Span),
}

#[derive(Clone, Copy)]
pub enum Message {
    Request(Place, Demand),
    Reply(Reply),
}

impl Place {
    #[inline(always)]
    fn encode(self, op: u8, width: u8) -> [u8; PLACE_BYTES] {
        let Self { key: RegionKey { index, generation }, address } = self;
        zerocopy::transmute!(Head { index, op, width, zero: 0, generation, address })
    }
}

impl Message {
    #[inline(always)]
    pub fn send(self, link: &mut impl Link, to: Destination<'_>) -> Result<bool> {
        self.encode(|tag, head, data| {
            link.send(to, tag, head.len() + data.len(), |room| {
                room.append_bytes(head).append(data);
            })
        })
    }

    /// As `Messaging::send_quickly`. It is fast only where the compiler knows the kind of message.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn send_quickly(self, link: &mut impl Link, peer: PeerIndex) -> bool {
        self.encode(
            #[inline(always)]
            |tag, head, data| {
                // SAFETY: a link copies the parts before it returns, and keeps neither.
                link.send_quickly(peer, Lane::OneSided, tag, [unsafe { Span::of(head) }, data])
            },
        )
    }

    /// Gives `emit` the tag, the fixed fields and the data.
    #[inline(always)]
    fn encode<T>(self, emit: impl FnOnce(u16, &[u8], Span) -> T) -> T {
        let (tag, head, len, data): (u16, [u8; 40], usize, Span) = match self {
            Self::Request(place, Demand::Put { data, last }) => {
                (if last { PUT_END } else { PUT_PART }, join(&[&place.encode(0, 0)]), PLACE_BYTES, data)
            }
            Self::Request(place, Demand::Get { len }) => {
                (GET, join(&[&place.encode(0, 0), &len.to_le_bytes()]), 32, Span::EMPTY)
            }
            Self::Request(place, Demand::Atomic(Atomic { op, width, operand, compare })) => {
                let head = join(&[&place.encode(op as u8, width), &operand.to_le_bytes(), &compare.to_le_bytes()]);
                (ATOMIC, head, 40, Span::EMPTY)
            }
            Self::Request(place, Demand::Fetch { from, len }) => {
                (FETCH, join(&[&place.encode(0, 0), &from.to_le_bytes(), &len.to_le_bytes()]), 40, Span::EMPTY)
            }
            Self::Reply(Reply::Done { status, value }) => {
                (DONE, join(&[Done { value, status: status as i32 }.as_bytes()]), size_of::<Done>(), Span::EMPTY)
            }
            Self::Reply(Reply::Data(data)) => (DATA, [0; 40], 0, data),
        };
        emit(tag, &head[..len], data)
    }

    #[inline(always)]
    pub fn decode(tag: u16, bytes: Span) -> Option<Self> {
        match tag {
            DATA => Some(Self::Reply(Reply::Data(bytes))),
            DONE => {
                let Done { value, status } = zerocopy::transmute!(exactly::<{ size_of::<Done>() }>(bytes)?);
                Some(Self::Reply(Reply::Done { status: Status::from_code(status)?, value }))
            }
            _ => Self::decode_request(tag, bytes),
        }
    }

    #[inline(always)]
    fn decode_request(tag: u16, bytes: Span) -> Option<Self> {
        let Head { index, op, width, generation, address, .. } = zerocopy::transmute!(bytes.read::<PLACE_BYTES>()?);
        let (place, rest) = (Place { key: RegionKey { index, generation }, address }, bytes.skip(PLACE_BYTES));
        let two_words = || exactly::<16>(rest).map(|fields| -> [u64; 2] { zerocopy::transmute!(fields) });
        let demand = match tag {
            PUT_PART | PUT_END => Demand::Put { data: rest, last: tag == PUT_END },
            GET => Demand::Get { len: u64::from_le_bytes(exactly(rest)?) },
            ATOMIC if width == 4 || width == 8 => {
                let [operand, compare] = two_words()?;
                Demand::Atomic(Atomic { op: AtomicOp::from_code(op)?, width, operand, compare })
            }
            FETCH => two_words().map(|[from, len]| Demand::Fetch { from, len })?,
            _ => return None,
        };
        Some(Self::Request(place, demand))
    }
}

#[inline(always)]
fn exactly<const N: usize>(bytes: Span) -> Option<[u8; N]> {
    bytes.read().filter(|_| bytes.len() == N)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn encoded(message: Message) -> (u16, Vec<u8>) {
        message.encode(|tag, head, data| (tag, [head, &data.to_vec()].concat()))
    }

    #[test]
    fn the_formats_are_pinned() {
        let place = Place { key: RegionKey { index: 1, generation: 2 }, address: 3 };
        let word = |value: u8| [value, 0, 0, 0, 0, 0, 0, 0];
        let head = |op, width| [[1, 0, 0, 0, op, width, 0, 0], word(2), word(3)].concat();
        let data = Span::leak(&[7, 8]);
        let atomic = Atomic { op: AtomicOp::CompareSwap, width: 4, operand: 5, compare: 6 };
        let cases = [
            (Message::Request(place, Demand::Put { data, last: false }), 0, [head(0, 0), vec![7, 8]].concat()),
            (Message::Request(place, Demand::Put { data, last: true }), 1, [head(0, 0), vec![7, 8]].concat()),
            (Message::Request(place, Demand::Get { len: 9 }), 2, [&head(0, 0), &word(9)[..]].concat()),
            (Message::Request(place, Demand::Atomic(atomic)), 3, [&head(11, 4), &word(5)[..], &word(6)].concat()),
            (
                Message::Reply(Reply::Done { status: Status::Access, value: 4 }),
                4,
                [&word(4)[..], &[0xf7, 255, 255, 255]].concat(),
            ),
            (Message::Reply(Reply::Data(data)), 5, vec![7, 8]),
            (
                Message::Request(place, Demand::Fetch { from: 8, len: 9 }),
                6,
                [&head(0, 0), &word(8)[..], &word(9)].concat(),
            ),
        ];
        for (message, tag, bytes) in cases {
            assert_eq!(encoded(message), (tag, bytes.clone()));
            assert_eq!(Message::decode(tag, Span::leak(&bytes)).map(encoded), Some((tag, bytes)));
        }
    }

    proptest! {
        #![proptest_config(crate::base::seeded(5000))]

        #[test]
        fn whatever_decodes_means_what_it_says(tag in 0..8u16, bytes in prop::collection::vec(0..13u8, 0..44)) {
            if let Some(message) = Message::decode(tag, Span::leak(&bytes)) {
                let (same_tag, again) = encoded(message);
                prop_assert_eq!((same_tag, again.len()), (tag, bytes.len()));
                // Bytes 4 to 7 of a request hold padding.
                prop_assert!((0..bytes.len()).all(|at| again[at] == bytes[at] || (![DONE, DATA].contains(&tag) && (4..8).contains(&at))));
            }
        }
    }
}
