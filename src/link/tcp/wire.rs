//! What travels over TCP, and the listing that says where to connect. docs/wire-formats.md has the tables.

use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::wire::{Reader, join};
use crate::link::address::Address;
use crate::link::{LANES, LARGEST_ONE_SIDED_FRAGMENT, Lane, TAGS};
use std::net::Ipv6Addr;
use std::sync::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// So many addresses keep a listing within the 255 bytes that an engine's address has for it.
pub const MOST_ADDRESSES: usize = 12;
pub const BANNER_BYTES: usize = 12;
pub const HEADER_BYTES: usize = 8;
/// With its header, the longest frame fills one buffer.
pub const LARGEST_STREAM: usize = (256 << 10) - HEADER_BYTES;
/// The callee's answers to a hello.
pub const WELCOME: u8 = 1;
pub const REFUSAL: u8 = 0;
const LONGEST_CALLER: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Listed {
    /// An IPv4 address is mapped to IPv6.
    pub octets: [u8; 16],
    /// Not zero if the interface is a bridge for containers or virtual machines, which rarely leads to another host.
    pub is_private: u8,
}

impl Listed {
    pub fn ip(&self) -> Ipv6Addr {
        self.octets.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    /// Stands for the kernel and the network namespace. Engines with the same stack meet over loopback.
    pub stack: u64,
    pub port: u16,
    pub addresses: Vec<Listed>,
}

impl Listing {
    pub fn encode(&self) -> Arc<[u8]> {
        [self.stack.as_bytes(), self.port.as_bytes(), self.addresses.as_bytes()].concat().into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (stack, port) = (reader.read()?, reader.read()?);
        Some(Self { stack, port, addresses: std::iter::from_fn(|| reader.read()).take(MOST_ADDRESSES).collect() })
    }
}

/// The callee speaks first, so that a caller never gives the token to whatever else has that address and port.
pub fn banner(id: u64) -> [u8; BANNER_BYTES] {
    join(&[b"FRUT", id.as_bytes()])
}

/// What a caller says after the banner. Its own address follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Hello {
    token: [u8; 16],
    lane: u16,
    address_len: u16,
}

impl Hello {
    pub fn encode(callee: &Address, lane: Lane, caller: &[u8]) -> Vec<u8> {
        [Self { token: callee.token, lane: lane as u16, address_len: caller.len() as u16 }.as_bytes(), caller].concat()
    }

    /// Gives the lane and the length of the address, if the caller knows the token.
    pub fn check(bytes: &[u8], token: &[u8; 16]) -> Option<(Lane, usize)> {
        let Self { token: given, lane, address_len } = Reader(bytes).read()?;
        // All bytes are compared at once, so that the time taken says nothing of how many were right.
        let is_admitted = u128::from_ne_bytes(given) ^ u128::from_ne_bytes(*token) == 0;
        let (lane, len) = (*LANES.get(usize::from(lane))?, usize::from(address_len));
        (is_admitted && len <= LONGEST_CALLER).then_some((lane, len))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Its data is padded to a multiple of 8 bytes.
    Fragment { tag: u16, len: usize },
    /// Data that the receiver may cut into fragments anywhere. It has no padding.
    Stream { tag: u16, len: usize },
    /// The sender has finalized, and nothing follows.
    Goodbye,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    tag: u16,
    kind: u16,
}

impl Frame {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let (kind, tag, len) = match self {
            Self::Fragment { tag, len } => (1, tag, len),
            Self::Stream { tag, len } => (2, tag, len),
            Self::Goodbye => (3, 0, 0),
        };
        zerocopy::transmute!(Header { len: len as u32, tag, kind })
    }

    pub fn decode(bytes: [u8; HEADER_BYTES], lane: Lane) -> Option<Self> {
        let Header { len, tag, kind } = zerocopy::transmute!(bytes);
        match (kind, lane, len as usize) {
            _ if usize::from(tag) >= TAGS => None,
            (1, Lane::Messages, len @ ..=LARGEST_FRAGMENT)
            | (1, Lane::OneSided, len @ ..=LARGEST_ONE_SIDED_FRAGMENT) => Some(Self::Fragment { tag, len }),
            (2, Lane::Messages, len @ 1..=LARGEST_STREAM) => Some(Self::Stream { tag, len }),
            (3, _, 0) => Some(Self::Goodbye),
            _ => None,
        }
    }
}

/// The bytes that a fragment of this length takes on the wire.
pub const fn framed(len: usize) -> usize {
    HEADER_BYTES + len.next_multiple_of(8)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::address::tests::example;

    #[test]
    fn the_formats_are_pinned() {
        let listing = Listing { stack: 5, port: 0x102, addresses: vec![Listed { octets: [7; 16], is_private: 1 }] };
        let golden = [&[5, 0, 0, 0, 0, 0, 0, 0, 2, 1][..], &[7; 16], &[1]].concat();
        assert_eq!((listing.encode().to_vec(), Listing::decode(&golden)), (golden, Some(listing)));
        assert_eq!(&banner(9), b"FRUT\x09\0\0\0\0\0\0\0");
        assert_eq!(Hello::encode(&example(1), Lane::OneSided, b"ab"), [&[0xaa; 16][..], b"\x01\0\x02\0ab"].concat());
        for (frame, golden) in [
            (Frame::Fragment { tag: 0x1ff, len: 3 }, [3, 0, 0, 0, 0xff, 1, 1, 0]),
            (Frame::Stream { tag: 4, len: 0x30000 }, [0, 0, 3, 0, 4, 0, 2, 0]),
            (Frame::Goodbye, [0, 0, 0, 0, 0, 0, 3, 0]),
        ] {
            assert_eq!((frame.encode(), Frame::decode(golden, Lane::Messages)), (golden, Some(frame)));
        }
    }
}
