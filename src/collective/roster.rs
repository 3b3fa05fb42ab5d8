//! Finding out, by messages, which ranks of a communicator share a host.

use super::leaders::doublings;
use super::traits::Network;
use super::tree::Domain;
use crate::base::error::Result;
use crate::base::storage::Storage;
use std::collections::HashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a rank tells all others about itself.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Card {
    /// Ranks with the same number can share memory.
    pub host: u64,
    pub domain: Domain,
    /// It is 1 if the rank may sleep while it waits.
    pub sleeps: u8,
}

/// Returns whether all ranks are willing.
pub fn agree(network: &impl Network, rank: usize, ranks: usize, mut is_willing: bool) -> Result<bool> {
    let bytes = Storage::try_new(2)?;
    let (ours, theirs) = (bytes.span().take(1), bytes.span().skip(1));
    for distance in doublings(ranks) {
        ours.append_bytes(&[is_willing.into()]);
        network.exchange(Some(((rank + distance) % ranks, ours)), Some(((rank + ranks - distance) % ranks, theirs)))?;
        is_willing &= theirs.read() == Some([1]);
    }
    Ok(is_willing)
}

pub struct Roster {
    pub rank: usize,
    /// Each rank's host. Hosts are numbered in the order of their lowest ranks, which are their leaders.
    pub(super) host_of: Vec<u32>,
    pub(super) leaders: Vec<u32>,
    /// The ranks on this host, in order.
    pub members: Vec<u32>,
    pub(super) domains: Vec<Domain>,
    pub(super) has_sleepers: bool,
}

impl Roster {
    /// All ranks exchange their cards, by Bruck's algorithm.
    pub fn gather(network: &impl Network, rank: usize, ranks: usize, own: Card) -> Result<Self> {
        const CARD: usize = size_of::<Card>();
        let storage = Storage::try_new(ranks * CARD)?;
        let known = storage.span();
        known.append_bytes(own.as_bytes());
        for distance in doublings(ranks) {
            let (to, from) = ((rank + ranks - distance) % ranks, (rank + distance) % ranks);
            let room = known.skip(distance * CARD).take(distance * CARD);
            network.exchange(Some((to, known.take(room.len()))), Some((from, room)))?;
        }
        let mut cards = vec![own; ranks];
        known.copy_to(cards.as_mut_bytes());
        cards.rotate_right(rank);
        Ok(Self::new(rank, &cards))
    }

    pub(super) fn new(rank: usize, cards: &[Card]) -> Self {
        let (mut numbers, mut leaders, mut host_of) = (HashMap::new(), Vec::new(), Vec::with_capacity(cards.len()));
        for (each, card) in (0..).zip(cards) {
            host_of.push(*numbers.entry(card.host).or_insert_with(|| {
                leaders.push(each);
                leaders.len() as u32 - 1
            }));
        }
        let members: Vec<_> = (0..cards.len() as u32).filter(|&each| host_of[each as usize] == host_of[rank]).collect();
        let neighbours = || members.iter().map(|&member| cards[member as usize]);
        let (domains, has_sleepers) =
            (neighbours().map(|card| card.domain).collect(), neighbours().any(|card| card.sleeps != 0));
        Self { rank, host_of, leaders, members, domains, has_sleepers }
    }

    pub(super) fn own_member(&self) -> usize {
        self.members.partition_point(|&member| (member as usize) < self.rank)
    }

    /// Whether any two ranks share a host. All ranks get the same answer.
    pub fn has_neighbours(&self) -> bool {
        self.leaders.len() < self.host_of.len()
    }
}
