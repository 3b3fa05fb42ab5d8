//! Finding cached registrations by address.

use std::collections::BTreeMap;
use std::ops::Range;

/// A registration is merged into a new one only if it is at most this many times as long. Otherwise a window that
/// slides over an array would register all that lies behind it again at every step.
const MERGE_RATIO: usize = 2;

/// Address ranges with the numbers of their entries. No range lies within another, so their ends are in the same
/// order as their starts, and one step in the tree finds the only candidate for a hit.
#[derive(Default)]
pub struct Index(BTreeMap<usize, (usize, usize)>);

pub fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl Index {
    /// No range that is in the index may contain this one, or lie within it.
    pub fn insert(&mut self, addresses: &Range<usize>, entry: usize) {
        self.0.insert(addresses.start, (addresses.end, entry));
    }

    pub fn remove(&mut self, addresses: &Range<usize>) {
        self.0.remove(&addresses.start);
    }

    pub fn covering(&self, addresses: &Range<usize>) -> Option<usize> {
        let (_, &(end, entry)) = self.0.range(..=addresses.start).next_back()?;
        (end >= addresses.end).then_some(entry)
    }

    pub fn overlapping(&self, addresses: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let earlier = self.0.range(..addresses.end).rev().map(|(&start, &(end, entry))| (start..end, entry));
        earlier.take_while(move |(other, _)| other.end > addresses.start)
    }

    /// Extends these addresses over the ranges that overlap them and are worth merging.
    pub fn merged(&self, mut addresses: Range<usize>) -> Range<usize> {
        loop {
            let is_worth = |other: &Range<usize>| other.len() / MERGE_RATIO <= addresses.len();
            let mut others = self.overlapping(addresses.clone()).map(|(other, _)| other);
            let Some(other) = others.find(|other| !contains(&addresses, other) && is_worth(other)) else {
                return addresses;
            };
            addresses = addresses.start.min(other.start)..addresses.end.max(other.end);
        }
    }
}
