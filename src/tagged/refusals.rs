//! The messages that no receive will ever come for, such as those to a libfabric endpoint that has been closed.

use super::tag::{Pattern, Shape, Tag};
use crate::transport::Endpoint;
use hashbrown::HashTable;

/// Its patterns must all have one shape, so that a message needs only one look.
#[derive(Default)]
pub struct Refusals {
    shape: Option<Shape>,
    patterns: HashTable<Pattern>,
}

fn hash(pattern: &Pattern) -> u64 {
    pattern.hash() as u64
}

impl Refusals {
    pub fn insert(&mut self, pattern: &Pattern) {
        assert_eq!(*self.shape.get_or_insert(pattern.shape()), pattern.shape());
        self.patterns.entry(hash(pattern), |other| other == pattern, hash).insert(*pattern);
    }

    pub fn remove(&mut self, pattern: &Pattern) {
        self.patterns
            .find_entry(hash(pattern), |other| other == pattern)
            .into_iter()
            .for_each(|entry| _ = entry.remove());
    }

    #[inline(always)]
    pub fn cover(&self, tag: Tag, source: Endpoint) -> bool {
        let is_listed = |pattern: Pattern| self.patterns.find(hash(&pattern), |other| *other == pattern).is_some();
        self.shape.is_some_and(|shape| is_listed(shape.pattern_of(tag, source)))
    }
}
