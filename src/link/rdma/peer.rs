//! All that the link holds for one peer, and the table of peers.

use super::iface::Identity;
use super::policy::Usage;
use super::rc::{Connection, Stage};
use super::session::Session;
use super::ud::UdCarrier;
use crate::base::error::Error;
use crate::link::PeerIndex;
use crate::link::peer_table::PeerTable;
use hashbrown::HashMap;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Active,
    /// We have finalized, the peer has acknowledged everything, and our goodbye is not answered yet.
    Leaving,
    /// The peer has said goodbye, and its last replies are being taken.
    Closed,
    /// The session only answers pings, until it is forgotten.
    Over {
        has_given_up: bool,
    },
}

/// What is remembered from one connection to the next.
#[derive(Default)]
pub struct History {
    /// The epoch of the latest connection that either end has tried.
    pub epoch: u32,
    /// How many attempts in a row have failed, or have given connections that broke soon.
    pub failures: u32,
    pub retry_at: Duration,
    /// Until then, transfers wait for a connection that is on its way, instead of going by message.
    pub hold_until: Duration,
    /// Why the last connection broke, and whether it had opened, until the peer has answered again.
    pub cause: Option<(Error, bool)>,
    /// Whether an open connection has broken, and no other has opened since.
    pub has_failed_over: bool,
    /// A probe's answer from before this time does not prove that its route still works.
    pub doubts_since: Duration,
    /// The most rails that we have asked for since the last fault. It is 0 until there has been a long transfer.
    pub rails_asked: usize,
    /// When to look for further rails again, unless `Paths::answers` changes before that.
    pub next_review: (Duration, u32),
    pub has_opened: bool,
}

pub struct Peer {
    pub session: Session,
    pub connection: Option<Box<Connection>>,
    pub ud: UdCarrier,
    pub identity: Identity,
    /// The peer's ports. A peer that called without having been added is asked for them.
    pub listing: Arc<[u8]>,
    pub life: Life,
    pub usage: Usage,
    /// Most peers of a large job never have a connection.
    pub history: Option<Box<History>>,
}

const _: () = assert!(size_of::<Peer>() <= 184, "a rank with 100,000 peers must fit in 96 MiB");

impl Peer {
    pub fn history(&mut self) -> &mut History {
        self.history.get_or_insert_default()
    }

    /// Gives the connection unless it has stopped.
    pub fn live(&mut self) -> Option<(&mut Connection, &mut Session)> {
        Some((self.connection.as_deref_mut().filter(|each| each.stage() != Stage::Stopped)?, &mut self.session))
    }

    #[inline(always)]
    pub fn open(&mut self) -> Option<(&mut Connection, &mut Session)> {
        Some((self.connection.as_deref_mut().filter(|each| each.is_open())?, &mut self.session))
    }

    pub fn is_connected(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.is_open())
    }

    pub fn is_over(&self) -> bool {
        matches!(self.life, Life::Over { .. })
    }

    /// Counts fragments and transfers, and wraps.
    pub fn traffic(&self) -> u32 {
        self.session.traffic().wrapping_add(self.connection.as_ref().map_or(0, |each| each.transfer_traffic()))
    }
}

#[derive(Default)]
pub struct Peers {
    table: PeerTable<Peer>,
    /// An id stays here after its session has ended, so that a late copy of its first datagram starts no other.
    by_id: HashMap<u64, Option<u32>>,
    count: usize,
    /// The peers that have a connection, at any stage.
    connected: BTreeSet<PeerIndex>,
}

impl Peers {
    #[inline(always)]
    pub fn get_mut(&mut self, index: PeerIndex) -> Option<&mut Peer> {
        self.table.get_mut(index)
    }

    pub fn get(&self, index: PeerIndex) -> Option<&Peer> {
        self.table.get(index)
    }

    /// Gives the connection at any stage.
    #[inline(always)]
    pub fn connection(&mut self, index: PeerIndex) -> Option<(&mut Connection, &mut Session)> {
        let Peer { connection, session, .. } = self.get_mut(index)?;
        Some((connection.as_deref_mut()?, session))
    }

    /// The inner `None` stands for a session that has ended.
    pub fn find(&self, id: u64) -> Option<Option<PeerIndex>> {
        self.by_id.get(&id).map(|index| index.map(|index| index as usize))
    }

    /// No peer's index is as high as this.
    pub fn end(&self) -> PeerIndex {
        self.table.end()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.table.iter()
    }

    pub fn insert(&mut self, peer: Peer) {
        let index = peer.session.peer();
        self.by_id.insert(peer.identity.id, Some(index as u32));
        (*self.table.slot(index), self.count) = (Some(Box::new(peer)), self.count + 1);
    }

    pub fn remove(&mut self, index: PeerIndex) {
        self.by_id.extend(self.table.remove(index).map(|peer| (peer.identity.id, None)));
        self.count -= 1;
    }

    pub fn connected(&self) -> &BTreeSet<PeerIndex> {
        &self.connected
    }

    pub fn without_connection(&self) -> usize {
        self.count - self.connected.len()
    }

    /// Gives the connection that the peer had.
    pub fn set_connection(&mut self, index: PeerIndex, connection: Option<Connection>) -> Option<Box<Connection>> {
        _ = if connection.is_some() { self.connected.insert(index) } else { self.connected.remove(&index) };
        std::mem::replace(&mut self[index].connection, connection.map(Box::new))
    }
}

impl std::ops::Index<PeerIndex> for Peers {
    type Output = Peer;

    fn index(&self, index: PeerIndex) -> &Peer {
        &self.table[index]
    }
}

impl std::ops::IndexMut<PeerIndex> for Peers {
    fn index_mut(&mut self, index: PeerIndex) -> &mut Peer {
        &mut self.table[index]
    }
}
