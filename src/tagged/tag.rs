//! Tags, and the patterns that receives match them with.

use crate::transport::Endpoint;

/// Messages in one space never match receives in another.
#[derive(Clone, Copy)]
pub enum Space {
    Own,
    OpenMpi,
    Fabric,
}

/// A tag: the host's 96 bits, above them 4 for the `Space`, and above those 20 for a label.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Tag(pub [u64; 2]);

/// Tags are compared word by word, because a vector load of two words that have just been stored stalls.
impl PartialEq for Tag {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0[0] == other.0[0] && self.0[1] == other.0[1]
    }
}

impl Tag {
    /// The bits of the second word that are in use.
    pub const HIGH_BITS: u64 = (1 << 56) - 1;
    const LABEL_SHIFT: u32 = 36;

    #[inline(always)]
    pub fn new(space: Space, low: u64, high: u32) -> Self {
        Self([low, (space as u64) << 32 | u64::from(high)])
    }

    /// The label must be below 2^20.
    #[inline(always)]
    pub fn labelled(self, label: u32) -> Self {
        Self([self.0[0], self.0[1] | u64::from(label) << Self::LABEL_SHIFT])
    }

    #[inline(always)]
    pub fn label(self) -> u32 {
        (self.0[1] >> Self::LABEL_SHIFT) as u32
    }

    #[inline(always)]
    fn without(self, bits: Self) -> Self {
        Self([self.0[0] & !bits.0[0], self.0[1] & !bits.0[1]])
    }
}

/// What is known of a message without receiving it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub tag: Tag,
    pub peer: Endpoint,
    pub len: usize,
}

/// The wildcards of a pattern. Of all patterns with one shape, exactly one matches a given message, so it can be looked
/// up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub ignore: Tag,
    pub is_from_any: bool,
}

impl Shape {
    #[inline(always)]
    pub fn pattern_of(self, tag: Tag, source: Endpoint) -> Pattern {
        Pattern {
            tag: tag.without(self.ignore),
            ignore: self.ignore,
            source: if self.is_from_any { ANY } else { source },
        }
    }
}

const ANY: Endpoint = Endpoint(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    tag: Tag,
    ignore: Tag,
    source: Endpoint,
}

impl Pattern {
    #[inline(always)]
    pub fn new(tag: Tag, ignore_low: u64, ignore_high: u32, source: Option<Endpoint>) -> Self {
        let ignore = Tag([ignore_low, ignore_high.into()]);
        Self { tag: tag.without(ignore), ignore, source: source.unwrap_or(ANY) }
    }

    /// The same pattern, but indifferent to these bits of the label.
    #[inline(always)]
    pub fn ignoring_label(self, bits: u32) -> Self {
        let ignore = self.ignore.labelled(bits);
        Self { tag: self.tag.without(ignore), ignore, ..self }
    }

    pub fn tag(&self) -> Tag {
        self.tag
    }

    #[inline(always)]
    pub fn shape(&self) -> Shape {
        Shape { ignore: self.ignore, is_from_any: self.source == ANY }
    }

    #[inline(always)]
    pub fn source(&self) -> Option<Endpoint> {
        (self.source != ANY).then_some(self.source)
    }

    #[inline(always)]
    pub fn matches(&self, tag: Tag, source: Endpoint) -> bool {
        tag.without(self.ignore) == self.tag && (self.source == ANY || self.source == source)
    }

    /// Runs of consecutive tags get consecutive values, so that deep queues are walked in the order of memory.
    #[inline(always)]
    pub fn hash(&self) -> usize {
        let [low, high] = self.tag.0;
        let second = high ^ self.source.0.rotate_left(33) ^ 0xe703_7ed1_a0b4_28db;
        let product = u128::from((low >> 8) ^ 0xa076_1d64_78bd_642f) * u128::from(second);
        ((product >> 64) as usize ^ product as usize).wrapping_add(low as u8 as usize)
    }
}
