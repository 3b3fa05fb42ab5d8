//! Hot and cold inboxes, with a real segment and no sockets.

use super::super::sender::{Budget, Sender};
use super::*;
use crate::base::cpu::LineTaking;

const LANE: Lane = Lane::Messages;

/// One sender stands for all, with a queue for each.
struct Rig {
    poller: Poller,
    sender: Sender,
}

impl Rig {
    fn new(peers: usize) -> Self {
        let (mut poller, (theirs, backing)) =
            (Poller::new(LANE, Mailbox::create().unwrap().0), Mailbox::create().unwrap());
        let mut sender = Sender::new(theirs.clone(), backing, Budget::DEFAULT, false);
        for peer in 0..peers {
            poller.add(Inbox::new(
                theirs.segment().clone(),
                sender.pair_for(peer).unwrap(),
                peer,
                LANE,
                LineTaking::AllWithPrefetch,
            ));
        }
        Self { poller, sender }
    }

    fn send_without_ringing(&mut self, peer: usize, tag: u16) -> bool {
        self.sender.reserve(peer, LANE, 0).unwrap().map(|room| self.sender.publish(peer, LANE, tag, room)).is_some()
    }

    fn send(&mut self, peer: usize) -> bool {
        let sent = self.send_without_ringing(peer, 0);
        self.sender.bell(peer, LANE).inspect(|&bit| self.poller.mailbox.ring(LANE, bit));
        sent
    }

    fn next(&mut self) -> Option<PeerIndex> {
        let peer = self.poller.receive(LANE)?.peer;
        if self.poller.release() {
            self.poller.end_turn();
        }
        Some(peer)
    }

    fn idle(&mut self) {
        (0..3 * LOOKS_PER_AGEING).for_each(|_| assert_eq!(self.next(), None));
    }
}

#[test]
fn an_idle_poll_looks_at_one_inbox_however_many_have_spoken() {
    let mut rig = Rig::new(256);
    for _ in 0..2 {
        (0..256).for_each(|peer| assert!(rig.send(peer)));
        let mut heard: Vec<PeerIndex> = std::iter::from_fn(|| rig.next()).collect();
        heard.sort();
        assert_eq!(heard, (0..256).collect::<Vec<_>>());
        rig.idle();
        assert!(!rig.poller.has_others(LANE));
    }
}

#[test]
fn a_fragment_that_missed_its_doorbell_is_found() {
    let mut rig = Rig::new(2);
    assert!(rig.poller.cool_all());
    rig.send_without_ringing(0, 0);
    assert_eq!((0..=TURNS_TO_SETTLE).find_map(|_| rig.next()), Some(0), "within a few polls");
    rig.idle();
    rig.send_without_ringing(1, 0);
    rig.poller.sweep();
    assert_eq!(rig.next(), Some(1), "by a sweep");
}

#[test]
fn a_flood_from_one_peer_does_not_starve_another() {
    let mut rig = Rig::new(2);
    rig.idle();
    while rig.send(0) {}
    assert_eq!(rig.next(), Some(0));
    rig.send(1);
    assert!((0..32).any(|_| rig.next() == Some(1)));
}

#[test]
fn a_damaged_header_costs_only_that_peer() {
    // The first names no ring to move to, and the second is both lent and returned.
    for tag in [MOVE, 0xc00, 0x4000] {
        let mut rig = Rig::new(2);
        rig.send_without_ringing(0, tag);
        rig.send(1);
        assert_eq!((0..3).filter_map(|_| rig.next()).collect::<Vec<_>>(), [1]);
        assert_eq!(rig.poller.faults, [0]);
    }
}

#[test]
fn an_engine_that_keeps_sleeping_needs_a_second_look_only_once() {
    let mut rig = Rig::new(1);
    assert!(rig.poller.cool_all() && rig.poller.may_miss_a_fragment());
    for _ in 0..100 {
        assert!(rig.send(0) && rig.next() == Some(0));
        assert!(rig.poller.cool_all() && !rig.poller.may_miss_a_fragment());
    }
    (0..2 * TURNS_TO_SETTLE).for_each(|_| assert!(rig.send(0) && rig.next() == Some(0) && rig.next().is_none()));
    assert_eq!(rig.sender.bell(0, LANE), None, "a busy engine spares its senders the doorbell");
}
