//! The fragments that have arrived in order from all peers, and wait for the transport.

use super::wire::header::RingPosition;
use crate::base::span::Span;
use crate::link::{Fragment, Lane, PeerIndex};
use slab::Slab;
use std::collections::VecDeque;

/// Where a fragment lies.
#[derive(Clone, Copy)]
pub enum Location {
    /// The fragment lies in a bundle's buffer, which the last fragment of that bundle frees.
    Bundle,
    Ring(RingPosition),
    Buffer {
        qp: u8,
        index: u16,
    },
    /// The fragment lies in the inbox's heap.
    Heap(u32),
    /// The fragment was put together from parts in the inbox's heap. It keeps its last part's buffer, so that credits
    /// bound such fragments too.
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
    /// Fragments that wait outside any connection's memory.
    heap: Slab<Vec<u64>>,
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

    pub fn truncate(&mut self, lane: Lane, len: usize) {
        self.lanes[lane as usize].truncate(len);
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

    /// Keeps an aligned copy until `discard`.
    pub fn store(&mut self, bytes: &[u8]) -> (u32, Span) {
        let (words, data) = Span::aligned_copy(bytes);
        self.heap_bytes += cost_of(&words);
        (self.heap.insert(words) as u32, data)
    }

    pub fn discard(&mut self, entry: u32) {
        self.heap_bytes -= cost_of(&self.heap.remove(entry as usize));
    }

    /// Copies a peer's fragments to the heap, and gives them as they lay before. None may be in the host's hands.
    pub fn move_to_heap(&mut self, peer: PeerIndex) -> Vec<Arrival> {
        let (mut lanes, mut moved) = (std::mem::take(&mut self.lanes), Vec::new());
        for arrival in lanes.iter_mut().flatten() {
            if arrival.fragment.peer == peer && !matches!(arrival.location, Location::Heap(_)) {
                moved.push(*arrival);
                let (entry, data) = self.store(&arrival.fragment.data.to_vec());
                (arrival.fragment.data, arrival.location) = (data, Location::Heap(entry));
            }
        }
        self.lanes = lanes;
        moved
    }
}

/// An entry is charged for its places in the heap and in its lane too, so that empty fragments count.
fn cost_of(words: &[u64]) -> usize {
    size_of_val(words) + 96
}
