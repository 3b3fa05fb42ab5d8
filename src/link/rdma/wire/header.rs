//! What travels on a connection: the header of every fragment, and control messages. docs/wire-formats.md has tables.

use crate::base::span::Span;
use crate::device::Remote;
use crate::link::{Lane, TAGS};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MOST_QUEUES: usize = 6;
/// The most queue pairs of a connection that have a receive queue. By default it has one.
pub const MOST_QPS: usize = MOST_QUEUES + 1;
/// A grant with this in place of a queue pair's number is for the eager ring.
pub const RING: usize = MOST_QPS;
pub const HEADER_BYTES: usize = 16;
/// The bits of a header's tag above the host's.
const ONE_SIDED: u16 = TAGS as u16;
/// With this bit the data is a part of a longer fragment, and begins with its offset and the fragment's length.
pub const PART: u16 = 2 * ONE_SIDED;
pub const PART_HEADER_BYTES: usize = 8;
/// A bundle holds several messages, each after a word with its length and tag, and padded to whole words.
pub const BUNDLE: u16 = 4 * ONE_SIDED;
pub const CONTROL: u16 = BUNDLE | ONE_SIDED;
const BUNDLED_HEADER_BYTES: usize = 8;

#[inline(always)]
pub fn tag_on(lane: Lane, tag: u16) -> u16 {
    tag | (lane as u16 * ONE_SIDED)
}

/// Gives the lane, and the tag without the bits for the lane and for a part.
pub fn split_tag(tag: u16) -> (Lane, u16) {
    (if tag & ONE_SIDED == 0 { Lane::Messages } else { Lane::OneSided }, tag & !(ONE_SIDED | PART))
}

/// A place in the stream of one lane. Fragments are numbered, and the numbers wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Position {
    pub number: u32,
    pub offset: u32,
}

impl Position {
    pub fn has_reached(self, mark: Self) -> bool {
        if self.number == mark.number { self.offset >= mark.offset } else { has_reached(self.number, mark.number) }
    }
}

/// Says which bytes of which fragment follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Part {
    pub start: Position,
    /// The length of the whole fragment.
    pub total: u32,
    /// The fragment's tag, with the bit for its lane.
    pub tag: u16,
}

impl Part {
    /// Gives the place that follows this part, if it has so many bytes.
    pub fn end(self, len: usize) -> Position {
        match self.start.offset + len as u32 {
            offset if offset < self.total => Position { offset, ..self.start },
            _ => Position { number: self.start.number.wrapping_add(1), offset: 0 },
        }
    }
}

/// A place in an eager ring, as a count of its units, which wraps.
#[derive(Clone, Copy)]
pub struct RingPosition(pub u16);

/// Credits for one queue pair or the ring, riding in a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant(u16);

impl Grant {
    /// `count` is below 8192.
    #[inline(always)]
    pub fn new(qp: usize, count: u16) -> Self {
        Self(count << 3 | qp as u16)
    }

    #[inline(always)]
    pub fn qp(self) -> usize {
        usize::from(self.0 & 7)
    }

    #[inline(always)]
    pub fn count(self) -> u16 {
        self.0 >> 3
    }
}

/// A fragment's header is two words. In the eager ring the low half of the first holds the check, and elsewhere
/// a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub [u64; 2]);

impl Header {
    /// `ack` counts the fragments that have been received on the same lane.
    #[inline(always)]
    pub fn new(tag: u16, len: usize, sequence: u16, ack: u32, grant: Grant) -> Self {
        let first = (len as u64) << 32 | u64::from(tag) << 52;
        Self([first, u64::from(ack) | u64::from(sequence) << 32 | u64::from(grant.0) << 48])
    }

    /// Says that the sender has no further credit for this lane, and so would like a larger share of buffers.
    pub fn with_last_credit(self, is_last: bool) -> Self {
        Self([self.0[0] | u64::from(is_last), self.0[1]])
    }

    pub fn took_last_credit(self) -> bool {
        self.0[0] & 1 == 1
    }

    /// Reads a header, and gives the bytes that it heads as well.
    #[inline]
    pub fn read(bytes: Span) -> Option<(Self, Span)> {
        let header = Self(bytes.read_words()?);
        Some((header, bytes.part(HEADER_BYTES, header.len())?))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0[0] >> 32) as usize & 0xf_ffff
    }

    #[inline(always)]
    pub fn tag(self) -> u16 {
        (self.0[0] >> 52) as u16
    }

    #[inline(always)]
    pub fn ack(self) -> u32 {
        self.0[1] as u32
    }

    #[inline(always)]
    pub fn sequence(self) -> u16 {
        (self.0[1] >> 32) as u16
    }

    #[inline(always)]
    pub fn grant(self) -> Grant {
        Grant((self.0[1] >> 48) as u16)
    }
}

/// Writes one message of a bundle, and returns the room after it.
pub fn append_bundled(room: Span, tag: u16, parts: [Span; 2]) -> Span {
    let len = parts[0].len() + parts[1].len();
    room.append_bytes(&(len as u64 | u64::from(tag) << 32).to_le_bytes()).append(parts[0]).append(parts[1]);
    room.skip(bundled_bytes(len))
}

pub fn bundled_bytes(len: usize) -> usize {
    BUNDLED_HEADER_BYTES + len.next_multiple_of(8)
}

/// The first message of a bundle, its tag, and the rest.
pub fn split_bundle(bundle: Span) -> Option<(u16, Span, Span)> {
    let word = u64::from_le_bytes(bundle.read()?);
    let (len, tag) = (word as u32 as usize, word >> 32);
    let data = bundle.part(BUNDLED_HEADER_BYTES, len).filter(|_| tag < TAGS as u64)?;
    Some((tag as u16, data, bundle.skip(bundled_bytes(len))))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct ControlFlags(u8);

bitflags::bitflags! {
    impl ControlFlags: u8 {
        /// The sender needs to hear when its `sent` fragments have arrived, as it keeps a copy of each until then.
        const WANT_ACK = 1;
        /// The sender polls its ring. Without this it may be asleep, and only a send can wake it.
        const RING_OPEN = 2;
        /// The sender wants its ring back for a busier peer.
        const RING_RECALLED = 4;
        /// The sender has made its last write to the recalled ring.
        const RING_RETURNED = 8;
        /// The sender has no transfers under way, and asks the receiver to close the connection once it has none.
        const CLOSE = 16;
    }
}

/// All that one end has to tell the other at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Control {
    pub flags: ControlFlags,
    pub control_credits: u8,
    /// These two count the fragments of each lane.
    pub sent: [u32; 2],
    pub received: [u32; 2],
    pub ring: Remote,
    pub credits: [u16; MOST_QPS + 1],
}

impl Control {
    pub const BYTES: usize = size_of::<Self>();

    pub fn read(bytes: Span) -> Option<Self> {
        Self::read_from_bytes(&bytes.read::<{ Self::BYTES }>()?).ok()
    }
}

/// Whether a count that wraps has reached another.
#[inline(always)]
pub fn has_reached(count: u32, mark: u32) -> bool {
    count.wrapping_sub(mark) as i32 >= 0
}

const _: () = assert!(MOST_QPS < 8, "masks are bytes, and a grant has three bits for its queue pair");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formats_are_pinned() {
        let header = Header::new(tag_on(Lane::OneSided, 3), 0x1_0002, 0x0405, 0x0607_0809, Grant::new(RING, 0x100));
        assert_eq!(header.0, [0x2031_0002_0000_0000, 0x0807_0405_0607_0809]);
        assert_eq!((split_tag(header.tag()), header.len(), header.sequence()), ((Lane::OneSided, 3), 0x1_0002, 0x0405));
        assert_eq!([PART, BUNDLE, CONTROL], [0x400, 0x800, 0xa00]);

        let (flags, ring) = (ControlFlags::CLOSE, Remote { address: 7, key: 8 });
        let control = Control { flags, control_credits: 2, sent: [3, 4], received: [5, 6], ring, credits: [9; 8] };
        let bytes = Span::leak(&[0; Control::BYTES]);
        bytes.append_bytes(control.as_bytes());
        let words = [3, 4, 5, 6, 7, 0, 8].map(u32::to_le_bytes).concat();
        assert_eq!(bytes.to_vec(), [&[16, 2][..], &words, &[9, 0].repeat(8)].concat());
        assert_eq!((Control::read(bytes), Control::read(bytes.skip(1))), (Some(control), None));

        let bundle = Span::leak(&[0; 16]);
        assert_eq!(append_bundled(bundle, 0x102, [Span::leak(&[5]), Span::leak(&[6])]).len(), 0);
        assert_eq!(bundle.to_vec(), [2, 0, 0, 0, 2, 1, 0, 0, 5, 6, 0, 0, 0, 0, 0, 0]);
    }
}
