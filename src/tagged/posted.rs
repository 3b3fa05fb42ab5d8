//! The receives that wait for a message. A message costs one look-up for each shape in use, and MPI has four.

use super::index::{Index, Place};
use super::receive::Receive;
use super::tag::{Shape, Tag};
use crate::transport::Endpoint;
use slab::Slab;

#[derive(Default)]
pub struct Posted {
    /// Each with how many receives have it.
    shapes: Vec<(Shape, usize)>,
    index: Index,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    #[inline(always)]
    pub fn insert(&mut self, receives: &Slab<Receive>, entry: usize) {
        let pattern = &receives[entry].pattern;
        match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((pattern.shape(), 1)),
        }
        self.index.push(entry, pattern, |other| receives[other].pattern);
    }

    /// Takes out the oldest receive that matches.
    #[inline(always)]
    pub fn take_match(&mut self, receives: &Slab<Receive>, tag: Tag, source: Endpoint) -> Option<usize> {
        let (shape, place) = match self.shapes[..] {
            [(only, _)] => (0, self.index.find(&only.pattern_of(tag, source), |other| receives[other].pattern)),
            _ => self.find_oldest(receives, tag, source)?,
        };
        let entry = place.first()?;
        self.remove_at(shape, place, entry);
        Some(entry)
    }

    #[inline(never)]
    fn find_oldest(&self, receives: &Slab<Receive>, tag: Tag, source: Endpoint) -> Option<(usize, Place)> {
        let find = |(shape, _): &(Shape, _)| self.index.find(&shape.pattern_of(tag, source), |other| receives[other].pattern);
        let order = |(_, place): &(_, Place)| place.first().map_or(u64::MAX, |first| receives[first].order);
        self.shapes.iter().map(find).enumerate().min_by_key(order)
    }

    pub fn remove(&mut self, receives: &Slab<Receive>, entry: usize) {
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
