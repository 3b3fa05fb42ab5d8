//! Hot and cold inboxes, with real channels and no sockets.

use super::super::channel::Outbound;
use super::*;

const LANE: Lane = Lane::Messages;

struct Rig {
    poller: Poller,
    senders: Vec<Outbound>,
}

impl Rig {
    fn new(peers: usize) -> Self {
        let mut poller = Poller::new(LANE, Mailbox::create().unwrap().0, LineTaking::All);
        let connect = |peer| {
            let (outbound, file) = Outbound::create().unwrap();
            let [messages, _] = Inbox::attach(&file, peer).unwrap();
            poller.add(messages);
            outbound
        };
        let senders = (0..peers).map(connect).collect();
        Self { poller, senders }
    }

    fn send_without_ringing(&mut self, peer: usize, tag: u16) -> bool {
        self.senders[peer].send(LANE, tag, 0, |_| ()).unwrap()
    }

    fn send(&mut self, peer: usize) -> bool {
        let sent = self.send_without_ringing(peer, 0);
        self.senders[peer].bell(LANE).inspect(|&bit| self.poller.mailbox.ring(LANE, bit));
        sent
    }

    fn next(&mut self) -> Option<PeerIndex> {
        let peer = self.poller.receive(LANE)?.peer;
        self.poller.release();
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
    assert_eq!((0..=LOOKS_PER_AGEING).find_map(|_| rig.next()), Some(0), "by the next ageing");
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
    let mut rig = Rig::new(2);
    rig.send_without_ringing(0, TAGS as u16);
    rig.send(1);
    assert_eq!((0..3).filter_map(|_| rig.next()).collect::<Vec<_>>(), [1]);
    assert_eq!(rig.poller.faults, [0]);
}
