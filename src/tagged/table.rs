//! A table whose entries are numbered and reused. Unlike `Slab`, it lets a new entry be written in place.

use std::ops::{Index, IndexMut};

pub struct Table<T> {
    /// Each value comes with whether it is in use. A vacant entry keeps its last value.
    entries: Vec<(bool, T)>,
    vacant: Vec<u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Table<T> {
    /// Takes a vacant entry, which still holds an old value. The caller must set each field that it will read.
    #[inline(always)]
    pub fn occupy(&mut self, blank: impl FnOnce() -> T) -> (usize, &mut T) {
        let entry = self.vacant.pop().map_or_else(|| self.grow(blank), |entry| entry as usize);
        let (is_used, value) = &mut self.entries[entry];
        *is_used = true;
        (entry, value)
    }

    #[cold]
    fn grow(&mut self, blank: impl FnOnce() -> T) -> usize {
        self.entries.push((false, blank()));
        self.entries.len() - 1
    }

    pub fn insert(&mut self, value: T) -> usize {
        let Some(entry) = self.vacant.pop() else {
            self.entries.push((true, value));
            return self.entries.len() - 1;
        };
        self.entries[entry as usize] = (true, value);
        entry as usize
    }

    #[inline(always)]
    pub fn remove(&mut self, entry: usize) {
        debug_assert!(self.entries[entry].0);
        self.entries[entry].0 = false;
        self.vacant.push(entry as u32);
    }

    #[inline(always)]
    pub fn get_mut(&mut self, entry: usize) -> Option<&mut T> {
        self.entries.get_mut(entry).filter(|(is_used, _)| *is_used).map(|(_, value)| value)
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub fn is_empty(&self) -> bool {
        self.vacant.len() == self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.entries.iter().enumerate().filter(|(_, (is_used, _))| *is_used).map(|(entry, (_, value))| (entry, value))
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, entry: usize) -> &T {
        debug_assert!(self.entries[entry].0);
        &self.entries[entry].1
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, entry: usize) -> &mut T {
        debug_assert!(self.entries[entry].0);
        &mut self.entries[entry].1
    }
}
