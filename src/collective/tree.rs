//! Who waits for whom on a host. Up to `WIDEST` members all read one another. Beyond that they form groups, and the
//! first member of each group stands for it on the next level.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most lines that one member polls on one level. A core can have about as many cache misses under way.
pub const WIDEST: usize = 16;
/// Groups that follow no domain have at least this size, which is that of the smallest shared caches.
const NARROWEST: usize = 8;

/// The last-level cache and the NUMA node to which a rank is bound. Each is 0 if it is not bound to one.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Domain {
    pub cache: u32,
    pub node: u32,
}

/// The tree as one member sees it. It has several roots, which form its top.
pub struct Tree {
    pub parent: Option<usize>,
    /// Those of the lowest level come first.
    pub children: Vec<usize>,
    /// It begins with member 0.
    pub top: Vec<usize>,
    pub is_flat: bool,
}

impl Tree {
    /// Every subtree is a range of members, so combining along this tree keeps their order, wherever they run.
    pub fn in_order(own: usize, members: usize) -> Self {
        Self::by_domain(own, &vec![Domain::default(); members])
    }

    /// Groups members by cache and then by NUMA node, so that few lines cross between domains.
    pub fn by_domain(own: usize, domains: &[Domain]) -> Self {
        let members = domains.len();
        let mut tree = Self { parent: None, children: vec![], top: (0..members).collect(), is_flat: members <= WIDEST };
        tree.add_level(own, |member| domains[member].cache);
        tree.add_level(own, |member| domains[member].node);
        while tree.top.len() > WIDEST {
            tree.add_level(own, |_| 0);
        }
        tree.top.shrink_to_fit();
        tree
    }

    fn add_level(&mut self, own: usize, domain_of: impl Fn(usize) -> u32) {
        if self.top.len() <= WIDEST {
            return;
        }
        let mut level = std::mem::take(&mut self.top);
        let width = level.len().div_ceil(WIDEST).clamp(NARROWEST, WIDEST);
        level.sort_by_key(|&member| domain_of(member));
        for domain in level.chunk_by(|&one, &other| domain_of(one) == domain_of(other)) {
            for group in domain.chunks(if domain.len() <= WIDEST { WIDEST } else { width }) {
                self.top.push(group[0]);
                if group[0] == own {
                    self.children.extend(&group[1..]);
                } else if group.contains(&own) {
                    self.parent = Some(group[0]);
                }
            }
        }
        self.top.sort_unstable();
    }
}
