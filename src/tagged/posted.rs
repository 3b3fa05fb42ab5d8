//! The posted receives. Matching a message costs one look-up for each `Shape` in use. MPI has four: with or without
//! MPI_ANY_TAG, and with or without MPI_ANY_SOURCE.
//!
//! Most messages match the oldest receive, so receives are put in the index only when a message does not.

use super::index::{Index, Place};
use super::receive::Receive;
use super::table::Table;
use super::tag::{Shape, Tag};
use crate::transport::Endpoint;
use std::collections::VecDeque;

#[derive(Default)]
pub struct Posted {
    /// The shapes of the indexed receives, each with the number of receives that have it.
    shapes: Vec<(Shape, usize)>,
    index: Index,
    /// The receives that were posted after the indexed ones, oldest first.
    recent: VecDeque<u32>,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.shapes.len() | self.recent.len() == 0
    }

    #[inline(always)]
    pub fn insert(&mut self, entry: usize) {
        self.recent.push_back(entry as u32);
    }

    /// Takes out the oldest receive that matches.
    #[inline(always)]
    pub fn take_match(&mut self, receives: &Table<Receive>, tag: Tag, source: Endpoint) -> Option<usize> {
        if self.shapes.is_empty() {
            let oldest = *self.recent.front()? as usize;
            if receives[oldest].pattern.matches(tag, source) {
                self.recent.pop_front();
                return Some(oldest);
            }
        }
        self.take_indexed(receives, tag.0[0], tag.0[1], source)
    }

    /// The tag is passed as two words, so that it stays in registers.
    #[inline(never)]
    fn take_indexed(&mut self, receives: &Table<Receive>, low: u64, high: u64, source: Endpoint) -> Option<usize> {
        if !self.recent.is_empty() {
            self.index_recent(receives);
        }
        let tag = Tag([low, high]);
        let order = |(_, place): &(_, Place)| place.first().map_or(u64::MAX, |first| receives[first].order);
        let (shape, place) = match &self.shapes[..] {
            [only] => (0, self.find(receives, only.0, tag, source)),
            shapes => shapes
                .iter()
                .map(|&(shape, _)| self.find(receives, shape, tag, source))
                .enumerate()
                .min_by_key(order)?,
        };
        place.first().inspect(|&entry| self.remove_at(shape, place, entry))
    }

    #[inline(always)]
    fn find(&self, receives: &Table<Receive>, shape: Shape, tag: Tag, source: Endpoint) -> Place {
        self.index.find(&shape.pattern_of(tag, source), |other| receives[other].pattern)
    }

    #[inline(never)]
    fn index_recent(&mut self, receives: &Table<Receive>) {
        for entry in self.recent.drain(..).map(|entry| entry as usize) {
            let pattern = &receives[entry].pattern;
            match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
                Some((_, count)) => *count += 1,
                None => self.shapes.push((pattern.shape(), 1)),
            }
            self.index.push(entry, pattern, |other| receives[other].pattern);
        }
    }

    pub fn remove(&mut self, receives: &Table<Receive>, entry: usize) {
        self.index_recent(receives);
        let pattern = &receives[entry].pattern;
        let shape = self.shapes.iter().position(|(shape, _)| *shape == pattern.shape()).expect("it was posted");
        self.remove_at(shape, self.index.find(pattern, |other| receives[other].pattern), entry);
    }

    #[inline(always)]
    fn remove_at(&mut self, shape: usize, place: Place, entry: usize) {
        self.index.remove(place, entry);
        self.shapes[shape].1 -= 1;
        if self.shapes[shape].1 == 0 {
            self.shapes.swap_remove(shape);
        }
    }
}
