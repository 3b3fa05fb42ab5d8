//! What an engine is waiting for, which its service thread tells `ferrule inspect`.

use super::{AwaitedRank, Platform, State};
use crate::tagged::{Pending, Queue};
use crate::transport::Endpoint;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The most entries of each queue, and the most peers, so that an answer fits one packet of the socket.
const MOST_LISTED: usize = 64;

/// Requests or messages that differ only in their length.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Alike {
    pub tag: [u64; 2],
    pub ignore: [u64; 2],
    pub endpoint: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub queue: Queue,
    pub alike: Alike,
    pub count: usize,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct BusyPeer {
    pub endpoint: u64,
    /// Its name, its link, and what is outstanding there.
    pub state: String,
    /// The bytes that may still be sent to it ahead of its receives.
    pub credit: usize,
    /// The tagged sends to it that have not started.
    pub backlog: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Inspection {
    pub entries: Vec<Entry>,
    /// How many further requests and messages each queue has.
    pub unlisted: BTreeMap<Queue, usize>,
    pub peers: Vec<BusyPeer>,
    pub unlisted_peers: usize,
    #[serde(default)]
    pub collectives: Vec<AwaitedRank>,
}

impl<P: Platform> State<P> {
    pub(super) fn inspect(&self) -> Inspection {
        let mut queues: BTreeMap<Queue, BTreeMap<Alike, (usize, u64)>> = BTreeMap::new();
        let mut busy: BTreeSet<u64> = self.busy_peers().map(|peer| peer.0).collect();
        let mut unlisted = BTreeMap::new();
        for Pending { queue, tag, ignore, peer, bytes } in self.tagged.pending() {
            let (listed, alike) = (
                queues.entry(queue).or_default(),
                Alike { tag: tag.0, ignore: ignore.0, endpoint: peer.map(|peer| peer.0) },
            );
            busy.extend(alike.endpoint);
            if listed.len() < MOST_LISTED || listed.contains_key(&alike) {
                let (count, sum) = listed.entry(alike).or_default();
                (*count, *sum) = (*count + 1, sum.saturating_add(bytes as u64));
            } else {
                *unlisted.entry(queue).or_default() += 1;
            }
        }
        let entries = queues.into_iter().flat_map(|(queue, listed)| {
            listed.into_iter().map(move |(alike, (count, bytes))| Entry { queue, alike, count, bytes })
        });
        let describe = |&endpoint| {
            let (credit, backlog) = self.tagged.credit_and_backlog(Endpoint(endpoint));
            let state = self.describe(Endpoint(endpoint)).unwrap_or_else(|_| "it has ended".into());
            BusyPeer { endpoint, state, credit, backlog }
        };
        let peers = busy.iter().take(MOST_LISTED).map(describe).collect();
        Inspection {
            entries: entries.collect(),
            unlisted,
            peers,
            unlisted_peers: busy.len().saturating_sub(MOST_LISTED),
            collectives: self.awaited_ranks.iter().take(MOST_LISTED).copied().collect(),
        }
    }
}
