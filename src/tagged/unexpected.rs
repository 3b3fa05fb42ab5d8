//! The messages that wait for a receive. One that ignores no bits finds its message at once; others search in order.

use super::index::Index;
use super::tag::{Envelope, Pattern, Shape, Tag};
use super::wire::{LARGEST_TINY, Terms};
use crate::transport::Endpoint;
use slab::Slab;

const NONE: u32 = u32::MAX;

pub enum Body {
    Tiny(u8, [u8; LARGEST_TINY]),
    /// With what has come so far, which begins with the handle if there is one.
    Long(Terms, Vec<u8>),
}

pub struct Arrival {
    pub tag: Tag,
    pub source: Endpoint,
    pub body: Body,
    pub serial: u32,
    /// A probe has taken it out of matching.
    pub is_claimed: bool,
    earlier: u32,
    later: u32,
}

pub const ENTRY_BYTES: usize = 128;
// Two indexes add at most 40 bytes.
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

pub struct Unexpected {
    pub arrivals: Slab<Arrival>,
    oldest: u32,
    newest: u32,
    /// For receives from one source and from any. Each is made when it is first needed.
    indexes: [Option<Index>; 2],
}

impl Default for Unexpected {
    fn default() -> Self {
        Self { arrivals: Slab::new(), oldest: NONE, newest: NONE, indexes: [None, None] }
    }
}

fn patterns(arrivals: &Slab<Arrival>, which: usize) -> impl Fn(usize) -> Pattern + Copy {
    let shape = Shape { ignore: Tag::default(), is_from_any: which == 1 };
    move |entry| shape.pattern_of(arrivals[entry].tag, arrivals[entry].source)
}

impl Unexpected {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.oldest == NONE
    }

    pub fn insert(&mut self, tag: Tag, source: Endpoint, body: Body, serial: u32) -> usize {
        let earlier = self.newest;
        let entry =
            self.arrivals.insert(Arrival { tag, source, body, serial, is_claimed: false, earlier, later: NONE });
        self.newest = entry as u32;
        *self.arrivals.get_mut(earlier as usize).map_or(&mut self.oldest, |last| &mut last.later) = entry as u32;
        for (which, index) in self.indexes.iter_mut().enumerate() {
            let pattern_of = patterns(&self.arrivals, which);
            index.iter_mut().for_each(|index| index.push(entry, &pattern_of(entry), pattern_of));
        }
        entry
    }

    pub fn in_order(&self) -> impl Iterator<Item = usize> {
        let entry = |link: u32| (link != NONE).then_some(link as usize);
        std::iter::successors(entry(self.oldest), move |&earlier| entry(self.arrivals[earlier].later))
    }

    /// The oldest message that matches.
    pub fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let mut in_order = self.in_order();
        let matches = |&entry: &usize| pattern.matches(self.arrivals[entry].tag, self.arrivals[entry].source);
        let Shape { ignore, is_from_any } = pattern.shape();
        if let Some(oldest) = in_order.next().filter(matches) {
            return Some(oldest);
        } else if ignore != Tag::default() {
            return in_order.find(matches);
        }
        drop(in_order);
        let which = usize::from(is_from_any);
        let pattern_of = patterns(&self.arrivals, which);
        if self.indexes[which].is_none() {
            let mut index = Index::default();
            self.in_order().for_each(|entry| index.push(entry, &pattern_of(entry), pattern_of));
            self.indexes[which] = Some(index);
        }
        self.indexes[which].as_ref()?.find(pattern, pattern_of).first()
    }

    /// Takes a message out of matching. It stays among the arrivals.
    pub fn claim(&mut self, entry: usize) {
        let Arrival { earlier, later, .. } = self.arrivals[entry];
        self.arrivals[entry].is_claimed = true;
        *self.arrivals.get_mut(earlier as usize).map_or(&mut self.oldest, |other| &mut other.later) = later;
        *self.arrivals.get_mut(later as usize).map_or(&mut self.newest, |other| &mut other.earlier) = earlier;
        for (which, index) in self.indexes.iter_mut().enumerate() {
            let pattern_of = patterns(&self.arrivals, which);
            index.iter_mut().for_each(|index| index.remove(index.find(&pattern_of(entry), pattern_of), entry));
        }
    }
}
