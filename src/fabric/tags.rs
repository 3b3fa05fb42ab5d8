//! How libfabric's messages map onto the engine's tags.
//!
//! The low word is libfabric's tag, and the next 32 bits are the remote data. The label holds the numbers of the two
//! endpoints in their processes, so all endpoints share the engine's one matcher.

use crate::tagged::{Pattern, Space, Tag};
use crate::transport::Endpoint as Peer;

/// An endpoint's number in its process.
pub type Port = u16;
pub const PORT_BITS: u32 = 9;
pub const PORTS: usize = 1 << PORT_BITS;

const HAS_DATA: u32 = 1;
const UNTAGGED: u32 = 2;
const TO_SHIFT: u32 = 2;
const FROM_SHIFT: u32 = TO_SHIFT + PORT_BITS;
const ANY_SENDER: u32 = (PORTS as u32 - 1) << FROM_SHIFT;

#[derive(Clone, Copy)]
pub enum Kind {
    Tagged {
        tag: u64,
        ignore: u64,
    },
    Untagged,
    /// It follows a write with remote data, and gives the write's length.
    Written(usize),
}

impl Kind {
    #[inline(always)]
    fn tag(self, data: u32, label: u32) -> Tag {
        let (low, kind) = match self {
            Self::Tagged { tag, .. } => (tag, 0),
            Self::Untagged => (0, UNTAGGED),
            Self::Written(len) => ((len as u64) << 1 | 1, UNTAGGED),
        };
        Tag::new(Space::Fabric, low, data).labelled(label | kind)
    }

    #[inline(always)]
    pub fn message(self, from: Port, to: Port, data: Option<u32>) -> Tag {
        addressed(self.tag(data.unwrap_or(0), if data.is_some() { HAS_DATA } else { 0 }), from, to)
    }

    #[inline(always)]
    pub fn pattern(self, from: Option<(Peer, Port)>, to: Port) -> Pattern {
        let ignore = match self {
            Self::Tagged { ignore, .. } => ignore,
            Self::Untagged => 0,
            Self::Written(_) => !1,
        };
        let (peer, port) = from.unzip();
        let pattern = Pattern::new(self.message(port.unwrap_or(0), to, None), ignore, u32::MAX, peer);
        pattern.ignoring_label(HAS_DATA | if from.is_none() { ANY_SENDER } else { 0 })
    }
}

/// Adds the two ports to a tag in which they are 0.
#[inline(always)]
pub fn addressed(tag: Tag, from: Port, to: Port) -> Tag {
    tag.labelled(u32::from(from) << FROM_SHIFT | u32::from(to) << TO_SHIFT)
}

pub fn everything_for(port: Port) -> Pattern {
    Kind::Tagged { tag: 0, ignore: u64::MAX }.pattern(None, port).ignoring_label(UNTAGGED)
}

pub fn is_untagged(tag: Tag) -> bool {
    tag.label() & UNTAGGED != 0
}

#[inline(always)]
pub fn data_of(tag: Tag) -> Option<u32> {
    (tag.label() & HAS_DATA != 0).then_some(tag.0[1] as u32)
}

pub fn length_written(tag: Tag) -> usize {
    (tag.0[0] >> 1) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_pinned() {
        assert_eq!(Kind::Tagged { tag: 5, ignore: 0 }.message(511, 1, Some(7)).0, [5, 0x00ff_8052_0000_0007]);
        assert_eq!(Kind::Untagged.message(0, 511, None).0, [0, 0x7fe2_0000_0000]);
        assert_eq!(Kind::Written(4).message(0, 0, Some(0)).0, [9, 0x32_0000_0000]);
    }
}
