//! The table of peers.

use super::backlog::Backlog;
use super::endpoint::Endpoint;
use super::one_sided::{Origin, Target};
use crate::base::error::{Error, Result, Status};
use crate::link::address::Address;
use crate::link::{Destination, Lane, PeerIndex};
use hashbrown::HashTable;
use slab::Slab;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

/// What is queued for a peer. Most peers never need it.
#[derive(Default)]
pub struct Work {
    pub backlog: Backlog,
    pub origin: Origin,
    pub target: Target,
}

impl Work {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.origin.operations.is_empty() && self.target.replies.is_empty()
    }

    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        !self.backlog.is_empty() || self.origin.has_unsent() || !self.target.replies.is_empty()
    }

    /// Frees the memory that a burst has left in the queues.
    #[inline]
    pub fn shrink(&mut self) {
        const KEPT: usize = 64;
        self.backlog.shrink_to(KEPT);
        self.origin.operations.shrink_to(KEPT);
    }
}

/// Why nothing more can be sent to a peer.
pub struct Loss {
    pub error: Error,
    pub reported: bool,
}

pub struct Peer {
    pub endpoint: Endpoint,
    pub work: Option<Box<Work>>,
    /// Whether the peer is in `Transport::busy`, as it is whenever it has work.
    pub listed: bool,
    pub loss: Option<Box<Loss>>,
    /// How many more times the peer was added than deleted. A peer that contacted us first starts at 0.
    pub references: u32,
    /// The host has deleted the peer, so its death is not an error.
    pub dismissed: bool,
    pub address: Address,
}

impl Peer {
    #[inline]
    pub fn work(&mut self) -> &mut Work {
        self.work.get_or_insert_default()
    }

    #[inline(always)]
    pub fn destination(&self, lane: Lane) -> Destination<'_> {
        Destination { peer: self.endpoint.index(), address: &self.address, lane }
    }

    /// The peer's work, if it has any, together with the destination that the link needs for sending it.
    #[inline(always)]
    pub fn work_for(&mut self, lane: Lane) -> Option<(&mut Work, Destination<'_>)> {
        Some((self.work.as_deref_mut()?, Destination { peer: self.endpoint.index(), address: &self.address, lane }))
    }
}

#[derive(Default)]
pub struct Peers {
    table: Slab<Peer>,
    /// The ids lie only in the table, as a second copy would take 1.5 MiB at 100,000 peers.
    by_id: HashTable<u32>,
    added: u64,
    last_host: Arc<str>,
    /// Whether a peer that the host never added has died. Such a peer leaves no entry behind.
    pub caller_has_died: bool,
}

fn hash(id: u64) -> u64 {
    id.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26)
}

impl Peers {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.table.iter().map(|(_, peer)| peer)
    }

    #[inline(always)]
    pub fn find(&self, endpoint: Endpoint) -> Option<&Peer> {
        self.table.get(endpoint.index()).filter(|peer| peer.endpoint == endpoint)
    }

    #[inline(always)]
    pub fn get(&self, endpoint: Endpoint) -> Result<&Peer> {
        #[cold]
        fn unknown(endpoint: Endpoint) -> Error {
            Status::Invalid.because(format!("{:#x} is not an endpoint, or no longer one", endpoint.0))
        }
        self.find(endpoint).ok_or_else(|| unknown(endpoint))
    }

    pub fn find_or_insert(&mut self, address: &Address, is_remote: bool) -> PeerIndex {
        if let Some(&index) = self.by_id.find(hash(address.id), |&at| self.table[at as usize].address.id == address.id)
        {
            return index as PeerIndex;
        }
        let endpoint = Endpoint::new(self.table.vacant_key(), self.added, is_remote);
        self.added += 1;
        // The table grows by a sixteenth, because doubling could waste as much memory as a large job's peers take.
        if self.table.len() == self.table.capacity() {
            self.table.reserve_exact(4 + self.table.len() / 16);
        }
        // The ranks of a host are mostly added in a row, and then share its name.
        if self.last_host != address.host_name {
            self.last_host = address.host_name.clone();
        }
        let address = Address { host_name: self.last_host.clone(), ..address.clone() };
        let (work, listed, loss, references, dismissed) = Default::default();
        let id = address.id;
        let index = self.table.insert(Peer { endpoint, work, listed, loss, references, dismissed, address });
        self.by_id.insert_unique(hash(id), index as u32, |&other| hash(self.table[other as usize].address.id));
        index
    }

    pub fn remove(&mut self, peer: PeerIndex) {
        let id = self.table.remove(peer).address.id;
        self.by_id.find_entry(hash(id), |&at| at as PeerIndex == peer).expect("every peer is listed").remove();
    }
}

impl Index<PeerIndex> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, peer: PeerIndex) -> &Peer {
        &self.table[peer]
    }
}

impl IndexMut<PeerIndex> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerIndex) -> &mut Peer {
        &mut self.table[peer]
    }
}
