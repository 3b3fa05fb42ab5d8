//! The transport's policy over a link with very little room.
#![allow(unsafe_code)]

pub mod fake_link;
mod fuzz;
mod shared_puts;

use super::*;
use crate::base::callback::Callback;
use crate::base::error::Status;
use crate::base::span::Span;
use crate::link::Notice;
use crate::link::address::tests::example;
use crate::link::region::RegionHandle;
use fake_link::{FakeClock, FakeLink, Queues};
use proptest::prelude::*;
use std::cell::RefCell;
use std::time::Duration;

const USER: User = User(1);
const REGION: usize = 40_000;

type Log = &'static RefCell<Vec<(usize, Status)>>;

/// An origin, and a target with one region.
struct Rig {
    origin: Transport<FakeLink, FakeClock>,
    target: Transport<FakeLink, FakeClock>,
    to: Endpoint,
    memory: Span,
    region: RegionHandle,
    completed: Log,
}

impl Rig {
    fn connect(capacity: usize) -> (Transport<FakeLink, FakeClock>, Endpoint, Transport<FakeLink, FakeClock>) {
        let (there, back) = (Queues::default(), Queues::default());
        let end = |outgoing: &Queues, incoming: &Queues| {
            let link =
                FakeLink { outgoing: outgoing.clone(), incoming: incoming.clone(), capacity, ..FakeLink::default() };
            let mut transport = Transport::new(link, FakeClock::default(), 0);
            let peer = transport.add_peer(&example(1)).unwrap().unwrap();
            (transport, peer)
        };
        let (origin, to) = end(&there, &back);
        (origin, to, end(&back, &there).0)
    }

    fn new(capacity: usize) -> Self {
        let (origin, to, mut target) = Self::connect(capacity);
        let memory = Span::leak(&[0; REGION]);
        memory.start().expose_provenance();
        let region = target.register(USER, memory, 0xf, None);
        Self { origin, target, to, memory, region, completed: Box::leak(Box::default()) }
    }

    fn completion(&self, serial: usize) -> Completion {
        let log = self.completed;
        // SAFETY: the test has one thread, and the log lives for ever.
        let callback =
            unsafe { Callback::new(move |outcome: &Outcome| log.borrow_mut().push((serial, outcome.status))) };
        Completion { user: USER, callback: Some(callback) }
    }

    fn send(&mut self, serial: usize, always_call_back: bool, ordered: bool) -> Sent {
        let block = self.origin.take_block(8).unwrap();
        block.payload().append_bytes(&serial.to_le_bytes());
        let (parts, completion) = ([block.payload().take(8), Span::EMPTY], self.completion(serial));
        let outgoing = Outgoing { block, parts, tag: 0, ordered, engine_frees: true, always_call_back, completion };
        self.origin.send(self.to, outgoing).unwrap()
    }

    fn submit(&mut self, serial: usize, action: Action, local: Span, offset: usize, ordered: bool) {
        let (address, region, completion) = (self.region.base + offset as u64, self.region, self.completion(serial));
        self.origin
            .submit(self.to, Request { action, local, local_region: None, address, region, ordered, completion })
            .unwrap();
    }

    fn poll_origin(&mut self) -> usize {
        let moved = self.origin.advance();
        while let Some(finished) = self.origin.next_completion() {
            finished.completion.callback.inspect(|callback| callback.call(&finished.outcome));
            self.origin.settle(finished.disposal);
        }
        moved
    }

    fn receive(&mut self) -> Option<usize> {
        let mut batch = Batch::default();
        self.target.next_message(&mut batch).then(|| {
            let serial = usize::from_le_bytes(batch.messages[0].read().unwrap());
            self.target.release_messages(1, 8);
            serial
        })
    }

    fn settle(&mut self) {
        while self.poll_origin() + self.target.advance() > 0 {}
    }
}

fn add(operand: u64) -> Action {
    Action::Atomic(Atomic { op: AtomicOp::Add, width: 8, operand, compare: 0 })
}

proptest! {
    #![proptest_config(crate::base::seeded(200))]

    #[test]
    fn the_backlog_keeps_order_and_completes_each_send_once(capacity in 1..5usize, steps in prop::collection::vec(0..7u8, 1..300)) {
        let mut rig = Rig::new(capacity);
        let (mut accepted, mut owed, mut arrived) = (Vec::new(), Vec::new(), Vec::new());
        for (serial, step) in steps.into_iter().enumerate() {
            let bytes = Span::leak(&serial.to_le_bytes());
            match step {
                0 | 1 => {
                    let sent = rig.send(serial, step == 1, false);
                    prop_assert!(step == 0 || sent == Sent::Pending);
                    accepted.push(serial);
                    owed.extend((sent == Sent::Pending).then_some((serial, Status::Ok)));
                }
                2 => accepted.extend(rig.origin.send_now(rig.to, 0, 8, false, |room| _ = room.append(bytes)).unwrap().then_some(serial)),
                3 => accepted.extend(rig.origin.send_quickly(rig.to, 0, [bytes, Span::EMPTY]).then_some(serial)),
                4 => _ = rig.poll_origin(),
                _ => arrived.extend(rig.receive()),
            }
            let with_the_peer = &accepted[..arrived.len() + rig.origin.link.outgoing.borrow()[0].len()];
            prop_assert!(rig.completed.borrow().iter().all(|(serial, _)| with_the_peer.contains(serial)));
        }
        while { rig.poll_origin(); rig.receive().map(|serial| arrived.push(serial)).is_some() } {}
        prop_assert_eq!(arrived, accepted);
        prop_assert_eq!(&*rig.completed.borrow(), &owed);
        prop_assert!(rig.origin.busy.is_empty() && rig.origin.pool.blocks_in_use() == 0);
    }

    #[test]
    fn ordered_operations_act_as_if_run_one_by_one(
        capacity in 1..4usize,
        direct_from in prop::option::of(1..REGION),
        steps in prop::collection::vec((0..5u8, 0..REGION - 8, prop_oneof![0..64usize, 0..REGION]), 1..30),
    ) {
        let mut rig = Rig::new(capacity);
        rig.origin.link.direct_from = direct_from;
        let (mut model, mut reads, mut submitted) = (vec![0u8; REGION], Vec::new(), Vec::new());
        for (serial, (step, offset, len)) in steps.into_iter().enumerate() {
            let range = if step == 2 { offset / 8 * 8..offset / 8 * 8 + 8 } else { offset..REGION.min(offset + len) };
            let local = Span::leak(&vec![serial as u8 + 1; range.len()]);
            let (before, action) = (model[range.clone()].to_vec(), [Action::Put, Action::Get, add(len as u64)]);
            match step {
                0 => model[range.clone()].fill(serial as u8 + 1),
                1 => reads.push((local, before)),
                2 => {
                    let sum = u64::from_le_bytes(before[..].try_into().unwrap()).wrapping_add(len as u64);
                    model[range.clone()].copy_from_slice(&sum.to_le_bytes());
                    reads.push((local, before));
                }
                3 => _ = rig.poll_origin(),
                _ => _ = rig.target.advance(),
            }
            if let Some(&action) = action.get(usize::from(step)) {
                rig.submit(serial, action, local, range.start, true);
                submitted.push((serial, Status::Ok));
            }
        }
        rig.settle();
        prop_assert_eq!(&*rig.completed.borrow(), &submitted);
        prop_assert!(rig.memory.to_vec() == model && reads.into_iter().all(|(local, expected)| local.to_vec() == expected));
    }
}

#[test]
fn more_atomics_than_the_window_each_apply_once() {
    let mut rig = Rig::new(10_000);
    rig.target.link.capacity = 1;
    (0..1000).for_each(|serial| rig.submit(serial, add(1), Span::EMPTY, 0, false));
    rig.settle();
    assert_eq!(rig.memory.read(), Some(1000u64.to_le_bytes()));
    assert!(rig.completed.borrow().iter().copied().eq((0..1000).map(|serial| (serial, Status::Ok))));
}

#[test]
fn an_ordered_send_waits_for_earlier_operations_and_holds_up_later_sends() {
    let mut rig = Rig::new(8);
    rig.submit(0, add(1), Span::EMPTY, 0, false);
    assert_eq!(
        [rig.send(1, false, false), rig.send(2, false, true), rig.send(3, false, false)],
        [Sent::Done, Sent::Pending, Sent::Pending]
    );
    rig.poll_origin();
    assert_eq!([rig.receive(), rig.receive()], [Some(1), None]);
    rig.settle();
    assert_eq!([rig.receive(), rig.receive()], [Some(2), Some(3)]);
}

#[test]
fn a_get_whose_region_ends_midway_fails_and_the_next_still_works() {
    let mut rig = Rig::new(1);
    rig.submit(0, Action::Get, Span::leak(&[0; REGION]), 0, false);
    rig.target.advance();
    rig.target.deregister(rig.region.key).unwrap();
    rig.region = rig.target.register(USER, rig.memory, 0xf, None);
    rig.submit(1, add(1), Span::EMPTY, 0, false);
    rig.settle();
    assert_eq!(*rig.completed.borrow(), [(0, Status::OutOfRange), (1, Status::Ok)]);
}

#[test]
fn a_silent_target_is_nudged_ever_more_rarely() {
    let mut rig = Rig::new(8);
    rig.submit(0, add(1), Span::EMPTY, 0, false);
    let mut nudges_by = |microseconds: std::ops::Range<u64>| {
        for now in microseconds.step_by(5) {
            rig.origin.clock.0.set(Duration::from_micros(now));
            rig.poll_origin();
        }
        rig.origin.link.nudges
    };
    assert_eq!([nudges_by(0..20), nudges_by(20..25), nudges_by(25..100_000)], [0, 1, 6]);
}

#[test]
fn a_host_that_polls_rarely_nudges_at_its_second_poll() {
    let mut rig = Rig::new(8);
    rig.submit(0, add(1), Span::EMPTY, 0, false);
    let nudges = [10, 20].map(|now| {
        rig.origin.clock.0.set(Duration::from_millis(now));
        if rig.origin.has_chores() {
            rig.poll_origin();
        }
        rig.origin.link.nudges
    });
    assert_eq!(nudges, [0, 1]);
}

#[test]
fn a_death_fails_all_work_and_is_reported_once_after_the_last_message() {
    let mut rig = Rig::new(1);
    rig.submit(0, add(1), Span::EMPTY, 0, false);
    (1..3).for_each(|serial| _ = rig.send(serial, false, false));
    rig.origin.link.incoming.borrow_mut()[0].push_back((0, vec![]));
    rig.origin.link.notices.extend([0, 0].map(|peer| Notice::Failed(peer, Status::PeerLost.into())));
    rig.origin.maintain();
    rig.poll_origin();
    assert_eq!(*rig.completed.borrow(), [(0, Status::PeerLost), (2, Status::PeerLost)]);
    assert_eq!(rig.origin.send_now(rig.to, 0, 0, false, |_| ()).unwrap_err().status(), Status::PeerLost);
    assert!(rig.origin.next_error().is_none());
    rig.origin.release_messages(1, 0);
    assert_eq!([rig.origin.next_error().is_some(), rig.origin.next_error().is_some()], [true, false]);
    rig.origin.delete_peer(rig.to).unwrap();
    assert_eq!((rig.origin.peers.len(), rig.origin.pool.blocks_in_use()), (0, 0));
    assert_ne!(rig.origin.add_peer(&example(2)).unwrap(), Some(rig.to));
}

#[test]
fn a_reply_that_fits_nothing_fails_the_peer_and_writes_nothing() {
    const DONE: u16 = 4;
    const DATA: u16 = 5;
    for reply in [(DATA, vec![9; 9]), (DONE, vec![0; 12]), (DONE, vec![0; 3]), (77, vec![0; 24])] {
        let (mut rig, buffer) = (Rig::new(8), Span::leak(&[0; 16]));
        rig.submit(0, Action::Get, buffer.take(8), 0, false);
        rig.origin.link.incoming.borrow_mut()[1].push_back(reply);
        rig.poll_origin();
        assert_eq!((buffer.to_vec(), rig.completed.take()), (vec![0; 16], vec![(0, Status::Protocol)]));
    }
}
