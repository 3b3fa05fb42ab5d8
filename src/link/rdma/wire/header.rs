//! What travels on a connection: the header of every fragment, and control messages. docs/wire-formats.md has tables.

use crate::base::span::Span;
use crate::device::Remote;
use crate::link::{Lane, TAGS};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MOST_QUEUES: usize = 6;
/// Adapters do not all check that a key is unused when no bytes are named, and some refuse a key of 0.
pub const NOWHERE: Remote = Remote { address: 0, key: 1 };
/// The most queue pairs of a connection. Queue pair 0 has small buffers. It carries control messages and writes to the
/// eager ring, and one-sided messages too while the host leaves the other buffers full.
pub const MOST_QPS: usize = MOST_QUEUES + 1;
/// Credits are counted for each queue pair, and then for the ring.
pub const RING: usize = MOST_QPS;
pub const HEADER_BYTES: usize = 16;
/// The bits of a header's tag above the host's.
const ONE_SIDED: u16 = TAGS as u16;
/// On either lane, the front of a fragment that is too long for the buffers. The next on its lane goes on from it.
pub const PART: u16 = 2 * ONE_SIDED;
/// Several messages, each after a word with its length and tag, and padded to whole words.
pub const BUNDLE: u16 = 4 * ONE_SIDED;
pub const CONTROL: u16 = 6 * ONE_SIDED;
pub const BUNDLED_HEADER_BYTES: usize = 8;

#[inline(always)]
pub fn tag_on(lane: Lane, tag: u16) -> u16 {
    tag | (lane as u16 * ONE_SIDED)
}

/// The tag must not be `CONTROL`.
pub fn lane_of(tag: u16) -> Lane {
    if tag & ONE_SIDED == 0 { Lane::Messages } else { Lane::OneSided }
}

/// The lane and the host's tag, unless it is one of the link's own tags.
#[inline(always)]
pub fn split_tag(tag: u16) -> Option<(usize, u16)> {
    (tag < PART).then_some((usize::from(tag / ONE_SIDED), tag % ONE_SIDED))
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

/// A fragment's header is two words. The low half of the first is zero, except in the eager ring, where it holds the
/// check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub [u64; 2]);

impl Header {
    /// `ack` counts the fragments that have been received in order.
    #[inline(always)]
    pub fn new(tag: u16, len: usize, sequence: u16, ack: u32, grant: Grant) -> Self {
        let first = (len as u64) << 32 | u64::from(tag) << 52;
        Self([first, u64::from(ack) | u64::from(sequence) << 32 | u64::from(grant.0) << 48])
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
        /// The sender has finalized, after `sent` fragments.
        const GOODBYE = 1;
        /// The sender has received everything up to the goodbye.
        const FAREWELL = 2;
        /// The sender needs to hear when its `sent` fragments have arrived, as it keeps a copy of each until then.
        const WANT_ACK = 4;
        /// The sender polls its ring. Without this it may be asleep, and only a send can wake it.
        const RING_OPEN = 8;
    }
}

/// All that one end has to tell the other at some moment. Masks have a bit for each queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Control {
    pub flags: ControlFlags,
    /// The shared queues of which the sender needs more credits.
    pub want: u8,
    /// The shared queues whose unused credits the sender asks to have back.
    pub recall: u8,
    /// The queues of which the sender will give no more credits, so that asking is useless.
    pub full: u8,
    pub control_credits: u8,
    pub sent: u32,
    pub ring: Remote,
    pub credits: [u16; MOST_QPS + 1],
    /// The credits that the sender gives back in answer to a recall.
    pub returned: [u16; MOST_QPS],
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

const _: () = assert!(MOST_QPS < 8, "masks are bytes, and a grant has three bits for its line");

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_formats_are_pinned() {
        let header = Header::new(tag_on(Lane::OneSided, 3), 0x1_0002, 0x0405, 0x0607_0809, Grant::new(RING, 0x100));
        assert_eq!(header.0, [0x2031_0002_0000_0000, 0x0807_0405_0607_0809]);
        assert_eq!((split_tag(header.tag()), header.len(), header.sequence()), (Some((1, 3)), 0x1_0002, 0x0405));
        assert_eq!([PART, BUNDLE, CONTROL], [0x400, 0x800, 0xc00]);

        let (ring, credits, returned) = (Remote { address: 7, key: 8 }, [9; 8], [10; 7]);
        let control = Control {
            flags: ControlFlags::GOODBYE,
            want: 2,
            recall: 3,
            full: 4,
            control_credits: 5,
            sent: 6,
            ring,
            credits,
            returned,
        };
        let bytes = Span::leak(&[0; Control::BYTES]);
        bytes.append_bytes(control.as_bytes());
        let fixed = [1, 2, 3, 4, 5, 6, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0];
        assert_eq!(bytes.to_vec(), [&fixed[..], &[9, 0].repeat(8), &[10, 0].repeat(7)].concat());
        assert_eq!((Control::read(bytes), Control::read(bytes.skip(1))), (Some(control), None));

        let bundle = Span::leak(&[0; 16]);
        assert_eq!(append_bundled(bundle, 0x102, [Span::leak(&[5]), Span::leak(&[6])]).len(), 0);
        assert_eq!(bundle.to_vec(), [2, 0, 0, 0, 2, 1, 0, 0, 5, 6, 0, 0, 0, 0, 0, 0]);
    }

    proptest! {
        #![proptest_config(crate::base::seeded(3000))]

        #[test]
        fn nothing_read_lies_outside(bytes in prop::collection::vec(prop_oneof![3 => Just(0u8), 1 => 0..40u8], 0..60)) {
            let bytes = Span::leak(&bytes);
            let parts = [Header::read(bytes).map(|(_, data)| data), split_bundle(bytes).map(|(_, data, _)| data)];
            prop_assert!(parts.into_iter().flatten().all(|data| bytes.part_at(data.start().addr() as u64, data.len()).is_some()));
        }
    }
}
