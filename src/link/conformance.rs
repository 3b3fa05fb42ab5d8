//! What every link must do. `conformance!` runs it for one kind of pair.

use super::address::Address;
use super::{Destination, LANES, LARGEST_ONE_SIDED_FRAGMENT, Lane, Lifecycle, Link, Messaging, Run, TAGS};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use proptest::prelude::*;
use std::collections::VecDeque;

/// A sender and a receiver, which may be one link. Each knows the other as peer 0.
pub trait Pair: Default {
    type Link: Link;
    /// How many short fragments a lane holds at least.
    const DEPTH: usize = 16;
    fn sender(&mut self) -> (&mut Self::Link, &Address);
    /// Also does what the receiver's service thread would.
    fn receiver(&mut self) -> &mut Self::Link;
    /// Lets a tick of the sender's service thread pass.
    fn tick(&mut self) {}
}

type Message = (u16, Vec<u8>);

fn send(pair: &mut impl Pair, lane: Lane, (tag, bytes): &Message) -> bool {
    let (link, address) = pair.sender();
    let quick = tag % 2 == 0 && bytes.len() < 100;
    let mut filled = false;
    (quick && link.send_quickly(0, lane, *tag, [Span::leak(bytes).take(3), Span::leak(bytes).skip(3)])) || {
        let sent = link.send(Destination { peer: 0, address, lane }, *tag, bytes.len(), |room| {
            filled = room.append_bytes(bytes).len() == 0;
        });
        assert_eq!(sent.unwrap(), filled, "the room is exact, and is filled if and only if the fragment goes");
        filled
    }
}

fn receive(pair: &mut impl Pair, lane: Lane) -> Vec<Message> {
    let link = pair.receiver();
    let expected = link.has_fragment(lane);
    let first = link.receive(lane);
    assert!(expected || first.is_none());
    let Some(first) = first else { return Vec::new() };
    let mut run = Run::from_iter([first.data]);
    link.receive_alike(lane, first.tag, &mut run);
    assert!(first.peer == 0 && run.iter().all(|data| data.start().addr().is_multiple_of(8)));
    let messages = run.iter().map(|data| (first.tag, data.to_vec())).collect();
    link.release(lane);
    messages
}

pub fn each_lane_is_a_queue<P: Pair>() {
    let len = prop_oneof![3 => 0..70usize, 2 => 0..2500usize, 1 => 0..=LARGEST_FRAGMENT, 1 => Just(LARGEST_FRAGMENT)];
    let steps = prop::collection::vec((0..2usize, len, prop_oneof![0..2u16, 0..TAGS as u16], 0..5u8), 1..300);
    proptest!(crate::base::seeded(24), |(steps in steps)| {
        let (mut pair, mut queues) = (P::default(), [VecDeque::new(), VecDeque::new()]);
        for (serial, (which, len, tag, choice)) in steps.into_iter().enumerate() {
            let (lane, queue) = (LANES[which], &mut queues[which]);
            if choice < 3 {
                let len = len.min([LARGEST_FRAGMENT, LARGEST_ONE_SIDED_FRAGMENT][which]);
                let message = (tag, (0..len).map(|at| (at * 7 + serial) as u8).collect());
                // An empty lane may wait a few ticks for buffers that the other holds, but no longer.
                let mut ticks = 0..if queue.is_empty() { 3 } else { 0 };
                if send(&mut pair, lane, &message) || ticks.any(|_| (pair.tick(), send(&mut pair, lane, &message)).1) {
                    queue.push_back(message);
                } else {
                    prop_assert!(!queue.is_empty());
                }
                // Hints change nothing that can be seen.
                pair.sender().0.use_idle_moment();
                pair.sender().0.expect_to_send(0, lane, len);
            } else {
                let got = receive(&mut pair, lane);
                prop_assert_eq!(got.is_empty(), queue.is_empty());
                prop_assert!(got.into_iter().all(|message| Some(message) == queue.pop_front()));
            }
        }
    });
}

pub fn a_full_lane_leaves_the_other_free<P: Pair>() {
    let (mut pair, message) = (P::default(), (1, vec![5; 100]));
    let count = (0..100_000).take_while(|_| send(&mut pair, Lane::Messages, &message)).count();
    assert!((P::DEPTH..100_000).contains(&count));
    assert!(send(&mut pair, Lane::OneSided, &message));
    assert_eq!(receive(&mut pair, Lane::OneSided), [message]);
    assert!(pair.receiver().holds_message_from(0));
}

pub fn sleep_is_refused_while_a_fragment_waits<P: Pair>() {
    let mut pair = P::default();
    for lane in [LANES, LANES].concat() {
        assert!(pair.receiver().prepare_to_sleep());
        assert!(send(&mut pair, lane, &(0, vec![])));
        assert!(!pair.receiver().prepare_to_sleep());
        assert_eq!(receive(&mut pair, lane).len(), 1);
    }
}

macro_rules! conformance {
    ($name:ident, $pair:ty) => {
        crate::link::conformance::conformance!($name, $pair:
            each_lane_is_a_queue, a_full_lane_leaves_the_other_free, sleep_is_refused_while_a_fragment_waits);
    };
    ($name:ident, $pair:ty: $($case:ident),*) => {
        mod $name {
            use super::*;
            $(#[test] fn $case() { crate::link::conformance::$case::<$pair>() })*
        }
    };
}
pub(crate) use conformance;
