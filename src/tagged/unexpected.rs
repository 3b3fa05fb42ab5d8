//! The messages that wait for a receive.
//!
//! Most receives match the oldest message. For the others there is an index for each `Shape` of pattern, so that no
//! receive looks at a message that cannot match. An index takes in new messages only when its shape is asked for, so
//! one wildcard does not slow the specific receives that follow it.

use super::index::Index;
use super::tag::{Envelope, Pattern, Shape, Tag};
use super::wire::{LARGEST_TINY, Terms};
use crate::transport::Endpoint;
use slab::Slab;

const NONE: u32 = u32::MAX;
/// The most indexes. MPI needs six at most. While all are in use, a pattern of another shape searches linearly.
const MOST_SHAPES: usize = u8::BITS as usize;

pub enum Body {
    Tiny(u8, [u8; LARGEST_TINY]),
    /// The bytes are what has arrived so far. They begin with the registration handle, if there is one.
    Long(Terms, Vec<u8>),
}

pub struct Arrival {
    pub tag: Tag,
    pub source: Endpoint,
    pub body: Body,
    pub serial: u32,
    /// Whether a matched probe or a receive has taken the message out of matching.
    pub is_claimed: bool,
    /// This has a bit for each index that holds the message.
    indexed_in: u8,
    earlier: u32,
    later: u32,
}

pub const ENTRY_BYTES: usize = 128;
// Each index adds at most 20 bytes, and most programs use one or two.
const _: () = assert!(size_of::<Arrival>() + 40 <= ENTRY_BYTES);

impl Arrival {
    pub fn envelope(&self) -> Envelope {
        let len = match self.body {
            Body::Tiny(len, _) => len.into(),
            Body::Long(terms, _) => terms.len,
        };
        Envelope { tag: self.tag, peer: self.source, len }
    }
}

struct ShapeIndex {
    shape: Shape,
    index: Index,
    /// The oldest message that the index lacks. It lacks all later ones too.
    behind_from: u32,
}

pub struct Unexpected {
    pub arrivals: Slab<Arrival>,
    oldest: u32,
    newest: u32,
    indexes: Vec<ShapeIndex>,
}

impl Default for Unexpected {
    fn default() -> Self {
        Self { arrivals: Slab::new(), oldest: NONE, newest: NONE, indexes: Vec::new() }
    }
}

fn patterns(arrivals: &Slab<Arrival>, shape: Shape) -> impl Fn(usize) -> Pattern + Copy {
    move |entry| shape.pattern_of(arrivals[entry].tag, arrivals[entry].source)
}

impl Unexpected {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.oldest == NONE
    }

    pub fn insert(&mut self, tag: Tag, source: Endpoint, body: Body, serial: u32) -> usize {
        let earlier = self.newest;
        let arrival = Arrival { tag, source, body, serial, is_claimed: false, indexed_in: 0, earlier, later: NONE };
        let entry = self.arrivals.insert(arrival) as u32;
        self.newest = entry;
        *self.arrivals.get_mut(earlier as usize).map_or(&mut self.oldest, |last| &mut last.later) = entry;
        for index in self.indexes.iter_mut().filter(|index| index.behind_from == NONE) {
            index.behind_from = entry;
        }
        entry as usize
    }

    fn in_order(&self) -> impl Iterator<Item = usize> {
        let entry = |link: u32| (link != NONE).then_some(link as usize);
        std::iter::successors(entry(self.oldest), move |&earlier| entry(self.arrivals[earlier].later))
    }

    pub fn tags_from_the_newest(&self) -> impl Iterator<Item = Tag> {
        let arrival = |link: u32| self.arrivals.get(link as usize);
        std::iter::successors(arrival(self.newest), move |later| arrival(later.earlier)).map(|arrival| arrival.tag)
    }

    /// The oldest message that matches.
    pub fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let matches = |arrival: &Arrival| pattern.matches(arrival.tag, arrival.source);
        if matches(self.arrivals.get(self.oldest as usize)?) {
            return Some(self.oldest as usize);
        }
        let Some(which) = self.index_for(pattern.shape()) else {
            return self.in_order().find(|&entry| matches(&self.arrivals[entry]));
        };
        let ShapeIndex { shape, index, behind_from } = &mut self.indexes[which];
        while let Some(arrival) = self.arrivals.get_mut(*behind_from as usize) {
            arrival.indexed_in |= 1 << which;
            let entry = std::mem::replace(behind_from, arrival.later) as usize;
            let pattern_of = patterns(&self.arrivals, *shape);
            index.push(entry, &pattern_of(entry), pattern_of);
        }
        index.find(pattern, patterns(&self.arrivals, *shape)).first()
    }

    fn index_for(&mut self, shape: Shape) -> Option<usize> {
        if let Some(which) = self.indexes.iter().position(|index| index.shape == shape) {
            return Some(which);
        } else if self.indexes.len() < MOST_SHAPES {
            self.indexes.push(ShapeIndex { shape, index: Index::default(), behind_from: self.oldest });
            return Some(self.indexes.len() - 1);
        }
        let empty = self.indexes.iter().position(|index| index.behind_from == self.oldest)?;
        self.indexes[empty].shape = shape;
        Some(empty)
    }

    /// Takes a message out of matching. It stays among the arrivals.
    pub fn claim(&mut self, entry: usize) {
        let Arrival { earlier, later, indexed_in, .. } = self.arrivals[entry];
        self.arrivals[entry].is_claimed = true;
        *self.arrivals.get_mut(earlier as usize).map_or(&mut self.oldest, |other| &mut other.later) = later;
        *self.arrivals.get_mut(later as usize).map_or(&mut self.newest, |other| &mut other.earlier) = earlier;
        for (which, ShapeIndex { shape, index, behind_from }) in self.indexes.iter_mut().enumerate() {
            if indexed_in & 1 << which != 0 {
                let pattern_of = patterns(&self.arrivals, *shape);
                index.remove(index.find(&pattern_of(entry), pattern_of), entry);
            } else if *behind_from as usize == entry {
                *behind_from = later;
            }
        }
    }
}
