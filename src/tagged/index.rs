//! A hash table of queues. Entries with equal patterns form one queue, oldest first.
//!
//! Entries are indexes into the caller's table, and the caller says what pattern each has. Only the head of a queue is
//! in its bucket's chain, so a long queue does not slow the search for another pattern.

use super::tag::Pattern;

const NONE: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Links {
    next_queue: u32,
    /// Each queue is a circular, doubly linked list.
    earlier: u32,
    later: u32,
}

/// Where a pattern's queue is, or would be. It is valid until the index changes.
#[derive(Clone, Copy)]
pub struct Place {
    bucket: usize,
    before: u32,
    first: u32,
}

impl Place {
    #[inline(always)]
    pub fn first(self) -> Option<usize> {
        (self.first != NONE).then_some(self.first as usize)
    }
}

pub struct Index {
    buckets: Vec<u32>,
    links: Vec<Links>,
    queues: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self { buckets: vec![NONE; FIRST_BUCKETS], links: Vec::new(), queues: 0 }
    }
}

impl Index {
    #[inline(always)]
    pub fn find(&self, pattern: &Pattern, pattern_of: impl Fn(usize) -> Pattern) -> Place {
        let bucket = pattern.hash() & (self.buckets.len() - 1);
        let mut place = Place { bucket, before: NONE, first: self.buckets[bucket] };
        while place.first().is_some_and(|first| pattern_of(first) != *pattern) {
            (place.before, place.first) = (place.first, self.links[place.first as usize].next_queue);
        }
        place
    }

    #[inline(always)]
    pub fn push(&mut self, entry: usize, pattern: &Pattern, pattern_of: impl Fn(usize) -> Pattern) {
        if entry >= self.links.len() || self.queues >= self.buckets.len() {
            self.grow(entry, &pattern_of);
        }
        let (place, new) = (self.find(pattern, pattern_of), entry as u32);
        self.links[entry] = match place.first() {
            None => {
                self.queues += 1;
                self.chain(place, new);
                Links { next_queue: NONE, earlier: new, later: new }
            }
            Some(first) => {
                let last = std::mem::replace(&mut self.links[first].earlier, new);
                self.links[last as usize].later = new;
                Links { next_queue: NONE, earlier: last, later: place.first }
            }
        };
    }

    /// Removes an entry, which must be in the queue at `place`.
    #[inline(always)]
    pub fn remove(&mut self, place: Place, entry: usize) {
        let Links { next_queue, earlier, later } = self.links[entry];
        if later as usize == entry {
            self.queues -= 1;
            return self.chain(place, next_queue);
        }
        self.links[earlier as usize].later = later;
        self.links[later as usize].earlier = earlier;
        if place.first as usize == entry {
            self.links[later as usize].next_queue = next_queue;
            self.chain(place, later);
        }
    }

    #[inline(always)]
    fn chain(&mut self, place: Place, first: u32) {
        match place.before {
            NONE => self.buckets[place.bucket] = first,
            before => self.links[before as usize].next_queue = first,
        }
    }

    #[cold]
    fn grow(&mut self, entry: usize, pattern_of: &dyn Fn(usize) -> Pattern) {
        self.links.resize(self.links.len().max(entry + 1), Links::default());
        if self.queues < self.buckets.len() {
            return;
        }
        let count = 2 * self.buckets.len();
        for mut first in std::mem::replace(&mut self.buckets, vec![NONE; count]) {
            while first != NONE {
                let bucket = &mut self.buckets[pattern_of(first as usize).hash() & (count - 1)];
                first = std::mem::replace(&mut self.links[first as usize].next_queue, std::mem::replace(bucket, first));
            }
        }
    }
}
