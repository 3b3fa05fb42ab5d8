//! What a link holds for each of the peers that it has met, by the transport's index.

use super::PeerIndex;

/// Each entry is boxed, so that a peer of another link costs one word.
pub struct PeerTable<T>(Vec<Option<Box<T>>>);

impl<T> Default for PeerTable<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PeerTable<T> {
    #[inline(always)]
    pub fn get(&self, index: PeerIndex) -> Option<&T> {
        self.0.get(index)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: PeerIndex) -> Option<&mut T> {
        self.0.get_mut(index)?.as_deref_mut()
    }

    /// The peer's place, which is made if need be.
    pub fn slot(&mut self, index: PeerIndex) -> &mut Option<Box<T>> {
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        &mut self.0[index]
    }

    pub fn remove(&mut self, index: PeerIndex) -> Option<Box<T>> {
        self.0.get_mut(index)?.take()
    }

    /// Every peer's index is below this.
    pub fn end(&self) -> PeerIndex {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(Option::as_deref)
    }
}

impl<T> std::ops::Index<PeerIndex> for PeerTable<T> {
    type Output = T;

    fn index(&self, index: PeerIndex) -> &T {
        self.get(index).expect("the link has met the peer")
    }
}

impl<T> std::ops::IndexMut<PeerIndex> for PeerTable<T> {
    fn index_mut(&mut self, index: PeerIndex) -> &mut T {
        self.get_mut(index).expect("the link has met the peer")
    }
}
