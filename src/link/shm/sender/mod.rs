//! Everything that this engine sends: a queue for each peer and lane, and the rings and buffers that they share.

mod buffers;
mod rings;

use super::claims::{Burst, Claims};
use super::exchange::{Borrowed, Lent};
use super::mailbox::Mailbox;
use super::memory::Backing;
use super::outbox::{Outbox, PrivateRing, own_bytes};
use super::pool::{Pool, SLAB_BYTES};
use super::ring::{Extent, LARGEST_INLINE, Record};
use super::segment::{MAILBOX_BYTES, MOST_PAIRS, PAIR_BYTES, POOL_START, Pair, RINGS, Segment, ring_extent};
use crate::base::cpu;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::{LANES, Lane, PeerIndex};
use slab::Slab;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

/// The most queues for which cache lines are claimed (see `claims.rs`). More would only evict one another.
const MOST_CLAIMANTS: usize = 8;
/// The most bytes of a reply that are claimed just before it is written.
pub const LONGEST_LATE_CLAIM: u32 = 2 << 10;
const LARGEST_FOR_EARLY_SLOT: u32 = 512;

/// How much of its segment an engine uses, however many peers it has.
#[derive(Clone, Copy)]
pub struct Budget {
    pub slabs: usize,
    /// Private rings on each lane, up to `RINGS`.
    pub rings: u32,
}

impl Budget {
    pub const DEFAULT: Self = Self { slabs: 12, rings: RINGS };

    /// How much shared memory an engine takes when it has used all of this budget and has this many peers.
    pub fn bytes_with(self, peers: u64) -> u64 {
        let rings: u32 = LANES.iter().map(|&lane| self.rings * ring_extent(lane, 0).len).sum();
        u64::from(MAILBOX_BYTES + rings + self.slabs as u32 * SLAB_BYTES) + peers * u64::from(PAIR_BYTES)
    }
}

/// What the sender keeps for one peer.
struct Receiver {
    outboxes: [Outbox; 2],
    claims: [Claims; 2],
    usage: [rings::Usage; 2],
    /// For each lane, whether it is among the sender's `buffer_holders`.
    holds_buffers: [bool; 2],
    /// By how many bytes the peer's bulk data exceeds ours to it. While this is positive, we lend it our buffers.
    bytes_owed: u32,
    pair: Pair,
    /// The peer's mailbox, once its greeting has arrived. It stays `None` if the peer is this engine.
    mailbox: Option<Mailbox>,
}

/// Where a fragment is to be written, and what its header is to say.
pub struct Room {
    pub bytes: Span,
    offset: u32,
    flags: u16,
}

pub struct Sender {
    mailbox: Mailbox,
    receivers: Vec<Option<Box<Receiver>>>,
    backing: Backing,
    /// The numbers of the pairs in use.
    pairs: Slab<()>,
    rings: [rings::Rings; 2],
    pool: Pool,
    /// The pool's pages have been committed up to this offset.
    committed: u32,
    /// The queues that may hold pool buffers, in the order in which we try to reclaim them.
    buffer_holders: VecDeque<(PeerIndex, Lane)>,
    /// Whether a send has failed for lack of buffers since the `buffer_holders` were last asked to wake us.
    is_short_of_buffers: bool,
    lent: Lent,
    borrowed: Borrowed,
    /// The queues that will claim room in idle polls, on processors where that pays.
    claimants: Vec<(PeerIndex, Lane)>,
    long_claims: bool,
}

impl Sender {
    pub fn new(mailbox: Mailbox, backing: Backing, budget: Budget, long_claims: bool) -> Self {
        Self {
            mailbox,
            receivers: Vec::new(),
            backing,
            pairs: Slab::new(),
            rings: LANES.map(|_| rings::Rings::new(budget.rings)),
            pool: Pool::new(budget.slabs),
            committed: POOL_START,
            buffer_holders: VecDeque::new(),
            is_short_of_buffers: false,
            lent: Lent::default(),
            borrowed: Borrowed::default(),
            claimants: Vec::with_capacity(MOST_CLAIMANTS),
            long_claims,
        }
    }

    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    #[inline(always)]
    fn segment(&self) -> &Segment {
        self.mailbox.segment()
    }

    /// Returns the lines through which we send to this peer. The first call allocates them.
    pub fn pair_for(&mut self, peer: PeerIndex) -> Result<Pair> {
        if let Some(receiver) = receiver(&mut self.receivers, peer) {
            return Ok(receiver.pair);
        }
        let too_many = || Status::TooLarge.because(format!("more than {MOST_PAIRS} peers share this host"));
        let pair = Pair::numbered(self.pairs.vacant_key() as u32).ok_or_else(too_many)?;
        self.segment().commit(pair.extent())?;
        own_bytes(self.segment(), pair.extent()).zero();
        self.pairs.insert(());
        self.receivers.resize_with(self.receivers.len().max(peer + 1), || None);
        let (claims, usage, holds_buffers, bytes_owed, mailbox) = Default::default();
        let outboxes = LANES.map(|lane| Outbox::new(pair, lane));
        self.receivers[peer] =
            Some(Box::new(Receiver { outboxes, claims, usage, holds_buffers, bytes_owed, pair, mailbox }));
        Ok(pair)
    }

    /// `pair_for` must have been called for the peer.
    pub fn note_mailbox(&mut self, peer: PeerIndex, mailbox: Mailbox) {
        known(&mut self.receivers, peer).mailbox = Some(mailbox);
    }

    /// Stops the peer from reading the data of puts from our memory. They have failed, so their buffers may be reused.
    pub fn forbid_fetches(&mut self, peer: PeerIndex) {
        if let Some(receiver) = receiver(&mut self.receivers, peer) {
            receiver.pair.fetches_forbidden(self.mailbox.segment()).store(1, SeqCst);
        }
    }

    /// Frees all that was kept for a peer that has ended.
    pub fn forget(&mut self, peer: PeerIndex) {
        let Some(mut receiver) = self.receivers.get_mut(peer).and_then(Option::take) else { return };
        for (outbox, rings) in receiver.outboxes.iter_mut().zip(&mut self.rings) {
            outbox.free_all(&mut self.pool);
            if let PrivateRing::Open(number) | PrivateRing::Closing(number) = outbox.private_ring() {
                rings.give_back(number);
            }
        }
        self.pairs.remove(receiver.pair.number() as usize);
        self.buffer_holders.retain(|&(holder, _)| holder != peer);
        self.claimants.retain(|&(claimant, _)| claimant != peer);
        self.lent.forget(peer, &mut self.pool, &self.mailbox);
        self.borrowed.forget(peer);
    }

    /// The fast path for a fragment that fits a slot. Returns `None` if it was not sent, and otherwise the doorbell bit
    /// to ring, if any.
    #[inline(always)]
    pub fn send_inline(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> Option<Option<u32>> {
        let (segment, outbox) =
            (self.mailbox.segment(), &mut receiver(&mut self.receivers, peer)?.outboxes[lane as usize]);
        outbox.send_inline(segment, tag, parts).then(|| outbox.bell(segment, lane))
    }

    /// Room in the queue's private ring, if it has one that holds the fragment. `publish` must follow.
    #[inline(always)]
    pub fn reserve_quickly(&mut self, peer: PeerIndex, lane: Lane, len: u32) -> Option<Room> {
        let (segment, outbox) =
            (self.mailbox.segment(), &mut receiver(&mut self.receivers, peer)?.outboxes[lane as usize]);
        let offset = (outbox.has_private_ring() && outbox.ring_holds(len)).then(|| outbox.reserve(segment, len))??;
        Some(Room::in_segment(segment, offset, len, 0))
    }

    /// Room for any fragment, if there is some. The peer must have a pair, and `publish` must follow.
    #[inline]
    pub fn reserve(&mut self, peer: PeerIndex, lane: Lane, len: u32) -> Result<Option<Room>> {
        if !known(&mut self.receivers, peer).outboxes[lane as usize].has_private_ring() {
            self.consider_private_ring(peer, lane);
        }
        let (segment, outbox) = (self.mailbox.segment(), &mut known(&mut self.receivers, peer).outboxes[lane as usize]);
        if outbox.ring_holds(len) {
            return Ok(outbox.reserve(segment, len).map(|offset| Room::in_segment(segment, offset, len, 0)));
        }
        self.reserve_buffer(peer, lane, len)
    }

    /// Sends the fragment that has been written to `room`. Returns the doorbell bit to ring, if any.
    #[inline(always)]
    pub fn publish(&mut self, peer: PeerIndex, lane: Lane, tag: u16, room: Room) -> Option<u32> {
        let (segment, receiver, len) =
            (self.mailbox.segment(), known(&mut self.receivers, peer), room.bytes.len() as u32);
        let outbox = &mut receiver.outboxes[lane as usize];
        outbox.publish(segment, Record { tag: tag | room.flags, len, offset: room.offset });
        let bell = outbox.bell(segment, lane);
        if self.long_claims && len > LARGEST_INLINE {
            receiver.claims[lane as usize].note_sent(len);
            if self.claimants.len() < MOST_CLAIMANTS && !self.claimants.contains(&(peer, lane)) {
                self.claimants.push((peer, lane));
            }
        }
        bell
    }

    /// The doorbell bit that the peer wants rung, if any.
    pub fn bell(&mut self, peer: PeerIndex, lane: Lane) -> Option<u32> {
        receiver(&mut self.receivers, peer)?.outboxes[lane as usize].bell(self.mailbox.segment(), lane)
    }

    /// The range of sequence numbers of the messages that the peer has not consumed, unless it is empty.
    pub fn unread(&mut self, peer: PeerIndex) -> Option<[u32; 2]> {
        let outbox = &mut receiver(&mut self.receivers, peer)?.outboxes[Lane::Messages as usize];
        outbox.reclaim(self.mailbox.segment(), &mut self.pool);
        outbox.unread()
    }

    /// Claims the lines of a fragment that is about to be sent. The receiver's hardware prefetcher will have taken
    /// the first of them back as it read the fragment before.
    #[inline(always)]
    pub fn claim_for(&mut self, peer: PeerIndex, lane: Lane, len: u32) {
        let Some(receiver) = receiver(&mut self.receivers, peer) else { return };
        let (segment, outbox) = (self.mailbox.segment(), &mut receiver.outboxes[lane as usize]);
        if len > LARGEST_INLINE {
            let room = outbox.room_ahead(segment, &self.pool, len.min(SLAB_BYTES), len.min(LONGEST_LATE_CLAIM));
            segment.each_line(room, cpu::prefetch_for_write);
        }
        // A longer fragment takes so long to write that the polling receiver would have the slot back by then.
        if len <= LARGEST_FOR_EARLY_SLOT {
            outbox.claim_slot(segment, 0);
        }
    }

    #[inline(always)]
    pub fn use_idle_moment(&mut self) {
        if !self.claimants.is_empty() {
            self.claim_some_room();
        }
    }

    #[inline(never)]
    fn claim_some_room(&mut self) {
        let Some(&(peer, lane)) = self.claimants.last() else { return };
        let (segment, Receiver { outboxes, claims, .. }) = (self.mailbox.segment(), known(&mut self.receivers, peer));
        let room_for = |Burst { bytes, longest }| {
            let outbox = &mut outboxes[lane as usize];
            if !outbox.ring_holds(longest) {
                outbox.reclaim(segment, &mut self.pool);
            }
            outbox.room_ahead(segment, &self.pool, longest, bytes)
        };
        if !claims[lane as usize].claim_some(segment, room_for) {
            self.claimants.pop();
        }
    }

    /// Whether `review` has anything to do.
    pub fn needs_review(&self) -> bool {
        self.pool.needs_review() || self.rings.iter().any(rings::Rings::are_in_demand)
    }

    /// Rebalances buffers and rings, a few times a second while that is needed. Returns the queues that have been given
    /// a `MOVE`, whose doorbells must be rung.
    pub fn review(&mut self) -> Vec<(PeerIndex, Lane)> {
        self.review_pool();
        LANES.into_iter().flat_map(|lane| self.review_rings(lane).into_iter().map(move |peer| (peer, lane))).collect()
    }
}

impl Room {
    #[inline(always)]
    fn in_segment(segment: &Segment, offset: u32, len: u32, flags: u16) -> Self {
        Self { bytes: own_bytes(segment, Extent { start: offset, len }), offset, flags }
    }
}

#[inline(always)]
fn receiver(receivers: &mut [Option<Box<Receiver>>], peer: PeerIndex) -> Option<&mut Receiver> {
    receivers.get_mut(peer)?.as_deref_mut()
}

#[inline(always)]
fn known(receivers: &mut [Option<Box<Receiver>>], peer: PeerIndex) -> &mut Receiver {
    receiver(receivers, peer).expect("the peer has a pair")
}
