//! The fragments that have arrived in order from all peers, and wait for the transport.

use super::wire::header::{BUNDLE, RingPosition, split_bundle};
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::{Fragment, Lane, PeerIndex, TAGS};
use slab::Slab;
use std::collections::VecDeque;

/// An entry of the heap is charged for its places there and in its lane too, so that empty fragments count.
const ENTRY_BYTES: usize = 96;

/// What is freed when a fragment is released.
#[derive(Clone, Copy)]
pub enum Location {
    /// The fragment lies in a bundle, which the last fragment of that bundle frees.
    Bundle,
    Ring(RingPosition),
    Buffer {
        qp: u8,
        index: u16,
    },
    Heap(u32),
    /// The fragment was put together in the heap. It keeps its last part's buffer, so that credits bound it too.
    Assembled {
        qp: u8,
        index: u16,
        entry: u32,
    },
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub fragment: Fragment,
    pub location: Location,
}

#[derive(Default)]
pub struct Inbox {
    lanes: [VecDeque<Arrival>; 2],
    /// The sender of the message that the host may be reading: the first of its lane, or one that skipped the lane.
    in_hand: Option<PeerIndex>,
    /// Fragments that lie outside any connection's memory.
    heap: Slab<Storage>,
    heap_bytes: usize,
}

impl Inbox {
    #[inline(always)]
    pub fn len(&self, lane: Lane) -> usize {
        self.lanes[lane as usize].len()
    }

    #[inline(always)]
    pub fn push(&mut self, lane: Lane, arrival: Arrival) {
        self.lanes[lane as usize].push_back(arrival);
    }

    /// Queues a fragment, or all those of a bundle. If it is malformed, nothing is queued and `false` is returned.
    pub fn unpack(&mut self, lane: Lane, arrival @ Arrival { fragment, location }: Arrival) -> bool {
        if usize::from(fragment.tag) < TAGS {
            self.push(lane, arrival);
            return true;
        }
        let (before, mut rest) = (self.len(lane), fragment.data);
        while let Some((tag, data, after)) = split_bundle(rest).filter(|_| fragment.tag == BUNDLE) {
            rest = after;
            let location = if rest.len() == 0 { location } else { Location::Bundle };
            self.push(lane, Arrival { fragment: Fragment { tag, data, ..fragment }, location });
        }
        if rest.len() > 0 || lane != Lane::Messages {
            self.lanes[lane as usize].truncate(before);
        }
        self.len(lane) > before
    }

    #[inline(always)]
    pub fn peek(&self, lane: Lane) -> Option<Fragment> {
        self.lanes[lane as usize].front().map(|arrival| arrival.fragment)
    }

    /// Gives the lane's first fragment, which the host may read until `pop`.
    #[inline(always)]
    pub fn hand_out(&mut self, lane: Lane) -> Option<Fragment> {
        let fragment = self.peek(lane);
        if lane == Lane::Messages {
            self.in_hand = fragment.map(|fragment| fragment.peer);
        }
        fragment
    }

    #[inline(always)]
    pub fn pop(&mut self, lane: Lane) -> Option<Arrival> {
        self.in_hand.take_if(|_| lane == Lane::Messages);
        self.lanes[lane as usize].pop_front()
    }

    /// Records who sent a message that goes to the host without passing through its lane.
    #[inline(always)]
    pub fn set_in_hand(&mut self, sender: Option<PeerIndex>) {
        self.in_hand = sender;
    }

    pub fn has_in_hand(&self, sender: PeerIndex) -> bool {
        self.in_hand == Some(sender)
    }

    pub fn holds(&self, peer: PeerIndex, lane: Lane) -> bool {
        (lane == Lane::Messages && self.has_in_hand(peer))
            || self.lanes[lane as usize].iter().any(|arrival| arrival.fragment.peer == peer)
    }

    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }

    /// Gives room in the heap, which lasts until `discard`.
    pub fn allocate(&mut self, len: usize) -> (u32, Span) {
        let storage = Storage::new(len);
        let room = storage.span();
        self.heap_bytes += len + ENTRY_BYTES;
        (self.heap.insert(storage) as u32, room)
    }

    pub fn discard(&mut self, entry: u32) {
        self.heap_bytes -= self.heap.remove(entry as usize).span().len() + ENTRY_BYTES;
    }

    /// Copies a peer's fragments out of its connection's memory. None may be in the host's hands.
    pub fn move_to_heap(&mut self, peer: PeerIndex) {
        let mut lanes = std::mem::take(&mut self.lanes);
        for Arrival { fragment, location } in lanes.iter_mut().flatten().filter(|each| each.fragment.peer == peer) {
            let entry = match *location {
                Location::Heap(entry) | Location::Assembled { entry, .. } => entry,
                _ => {
                    let (entry, room) = self.allocate(fragment.data.len());
                    room.append(std::mem::replace(&mut fragment.data, room));
                    entry
                }
            };
            *location = Location::Heap(entry);
        }
        self.lanes = lanes;
    }
}
