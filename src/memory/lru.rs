//! The order in which idle entries were last used, as a linked list, so that a cache hit needs no search.

#[derive(Clone, Copy, Default)]
struct Node {
    older: usize,
    newer: usize,
}

pub struct Lru {
    /// The list is a circle through node 0. An entry's node is at its number plus one.
    nodes: Vec<Node>,
    len: usize,
}

impl Lru {
    pub fn new() -> Self {
        Self { nodes: vec![Node::default()], len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn oldest(&self) -> Option<usize> {
        self.nodes[0].newer.checked_sub(1)
    }

    /// Adds an entry that is not in the list, as the newest.
    pub fn push(&mut self, entry: usize) {
        let (node, older) = (entry + 1, self.nodes[0].older);
        self.nodes.resize(self.nodes.len().max(node + 1), Node::default());
        self.nodes[node] = Node { older, newer: 0 };
        (self.nodes[older].newer, self.nodes[0].older, self.len) = (node, node, self.len + 1);
    }

    /// The entry must be in the list.
    pub fn remove(&mut self, entry: usize) {
        let Node { older, newer } = self.nodes[entry + 1];
        (self.nodes[older].newer, self.nodes[newer].older, self.len) = (newer, older, self.len - 1);
    }
}
