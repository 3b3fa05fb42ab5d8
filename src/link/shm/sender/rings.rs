//! Who gets a private ring, and when it goes back.
//!
//! Every queue has a short ring of its own for life. A private ring is deeper, and goes to any queue that asks while
//! one is free. When none is, a ring is closed if its queue is far less busy than a queue that was refused.

use super::{Sender, known};
use crate::link::shm::mailbox::Mailbox;
use crate::link::shm::segment::ring_extent;
use crate::link::{Lane, PeerIndex};

/// A queue asks for a ring whenever its short ring is about to be full, and also once in this many fragments.
const FRAGMENTS_PER_REQUEST: u32 = 16;
/// A ring is taken from its queue only for one that is this many times as busy.
const ADVANTAGE: u32 = 4;

/// How much one queue has been used.
#[derive(Default)]
pub struct Usage {
    /// The queue's sequence number at the last review, and when it last asked for a ring.
    reviewed_at: u32,
    asked_at: u32,
    /// Whether it has been refused a ring since the last review.
    was_refused: bool,
}

/// The private rings of one lane.
pub struct Rings {
    /// The peer that holds each ring.
    holders: Vec<Option<PeerIndex>>,
    is_in_demand: bool,
}

impl Rings {
    pub fn new(count: u32) -> Self {
        Self { holders: vec![None; count as usize], is_in_demand: false }
    }

    pub fn give_back(&mut self, number: u32) {
        self.holders[number as usize] = None;
    }

    pub fn are_in_demand(&self) -> bool {
        self.is_in_demand
    }
}

impl Sender {
    /// This is called before each send on a short ring, and may move the queue to a private one.
    #[inline(never)]
    pub(super) fn consider_private_ring(&mut self, peer: PeerIndex, lane: Lane) {
        let receiver = known(&mut self.receivers, peer);
        let (outbox, usage) = (&mut receiver.outboxes[lane as usize], &mut receiver.usage[lane as usize]);
        // The move takes a slot, so the last free one is the last chance.
        if outbox.free_slots() <= 1 {
            outbox.reclaim(self.mailbox.segment(), &mut self.pool);
        }
        if outbox.free_slots() == 1 || outbox.sequence().wrapping_sub(usage.asked_at) >= FRAGMENTS_PER_REQUEST {
            usage.asked_at = outbox.sequence();
            self.collect_closed_rings(lane);
            self.open_private_ring(peer, lane);
        }
    }

    fn collect_closed_rings(&mut self, lane: Lane) {
        for holder in &mut self.rings[lane as usize].holders {
            holder.take_if(|&mut peer| {
                known(&mut self.receivers, peer).outboxes[lane as usize]
                    .take_closed_ring(self.mailbox.segment())
                    .is_some()
            });
        }
    }

    fn open_private_ring(&mut self, peer: PeerIndex, lane: Lane) {
        let (segment, rings) = (self.mailbox.segment(), &mut self.rings[lane as usize]);
        let receiver = known(&mut self.receivers, peer);
        let outbox = &mut receiver.outboxes[lane as usize];
        let Some(number) = rings.holders.iter().position(Option::is_none) else {
            (receiver.usage[lane as usize].was_refused, rings.is_in_demand) = (true, !rings.holders.is_empty());
            return;
        };
        if !outbox.can_open() {
            return;
        }
        // The receiver polls the ring, so its pages should come from the receiver's NUMA domain. If no pages can be
        // had, the queue stays on its short ring.
        let extent = ring_extent(lane, number as u32);
        self.backing.discard(extent);
        self.backing.prefer_node(extent, receiver.mailbox.as_ref().and_then(Mailbox::node));
        if segment.commit(extent).is_ok() {
            outbox.open(segment, number as u32);
            rings.holders[number] = Some(peer);
        }
    }

    /// Closes the rings that busier queues should have, and returns the peers that held them.
    pub(super) fn review_rings(&mut self, lane: Lane) -> Vec<PeerIndex> {
        if !std::mem::take(&mut self.rings[lane as usize].is_in_demand) {
            return Vec::new();
        }
        let (mut refused, mut holders) = (Vec::new(), Vec::new());
        for (peer, receiver) in
            self.receivers.iter_mut().enumerate().filter_map(|(peer, each)| Some((peer, each.as_mut()?)))
        {
            let (outbox, usage) = (&receiver.outboxes[lane as usize], &mut receiver.usage[lane as usize]);
            let sent = outbox.sequence().wrapping_sub(std::mem::replace(&mut usage.reviewed_at, outbox.sequence()));
            let was_refused = std::mem::take(&mut usage.was_refused);
            if outbox.has_private_ring() {
                holders.push((sent, peer));
            } else if was_refused {
                refused.push(sent);
            }
        }
        holders.sort_unstable();
        refused.sort_unstable();
        let outdone = holders.into_iter().zip(refused.into_iter().rev());
        let outdone = outdone.take_while(|&((held, _), wanted)| held.saturating_mul(ADVANTAGE) < wanted);
        let close =
            |&peer: &PeerIndex| known(&mut self.receivers, peer).outboxes[lane as usize].close(self.mailbox.segment());
        outdone.map(|((_, peer), _)| peer).filter(close).collect()
    }
}
