//! Matching against a reference, and what the protocols promise, over a link that is a pair of short queues.

mod fuzz;

use super::*;
use crate::base::buffer::Buffer;
use crate::base::layout::tests::with_gaps;
use crate::base::span::Span;
use crate::link::address::tests::example;
use crate::transport::Batch;
use crate::transport::tests::fake_link::{FakeClock, FakeLink};
use proptest::prelude::*;
use std::time::Duration;

const OWNER: Owner = Owner::silent(User(1));

struct End {
    tagged: Tagged,
    transport: Transport<FakeLink, FakeClock>,
    peer: Endpoint,
    clock: FakeClock,
}

impl End {
    fn new(link: FakeLink, settings: &str) -> Self {
        let clock = FakeClock::default();
        let mut transport = Transport::new(link, clock.clone(), 0);
        let peer = transport.add_peer(&example(0)).unwrap().unwrap();
        Self { tagged: Tagged::new(&Settings::parse(settings).unwrap()), transport, peer, clock }
    }

    fn id(&mut self, started: Started) -> Id {
        match started {
            Started::Ended(report) => self.tagged.keep_report(OWNER.user, report),
            Started::Pending(id) => id,
        }
    }

    fn send(&mut self, tag: u64, data: impl Into<Buffer>, is_synchronous: bool) -> Id {
        let message = Message {
            to: self.peer,
            tag: Tag([tag, 0]),
            data: data.into(),
            is_synchronous,
            wants_receipt: false,
            is_blocking: false,
        };
        let started = self.tagged.send(&mut self.transport, message, OWNER).unwrap();
        self.id(started)
    }

    fn send_for_a_receipt(&mut self, tag: u64, len: usize) -> Id {
        let (to, data) = (self.peer, Span::leak(&vec![7; len]).into());
        let message =
            Message { to, tag: Tag([tag, 0]), data, is_synchronous: false, wants_receipt: true, is_blocking: false };
        let started = self.tagged.send(&mut self.transport, message, OWNER).unwrap();
        self.id(started)
    }

    fn receive(&mut self, pattern: Pattern, buffer: impl Into<Buffer>) -> Id {
        let started = self.tagged.receive(&mut self.transport, pattern, buffer.into(), OWNER).unwrap();
        self.id(started)
    }

    fn poll(&mut self) -> usize {
        let (mut batch, mut done) =
            (Batch::default(), self.transport.advance() + self.tagged.advance(&mut self.transport));
        while self.transport.next_message(&mut batch) {
            if wire::is_tagged(batch.tag) {
                self.tagged.arrive(&mut self.transport, batch.endpoint, batch.tag, batch.messages[0]);
            }
            self.transport.release_messages(1, 0);
            done += 1;
        }
        done
    }

    /// Polls for a second in which nothing comes.
    fn wait_in_vain(&mut self) {
        for _ in 0..100 {
            self.clock.0.set(self.clock.0.get() + Duration::from_millis(10));
            self.tagged.note_host_poll(&mut self.transport);
        }
    }

    fn status(&mut self, id: Id) -> Option<Status> {
        self.tagged.take_report(id).unwrap().map(|report| report.status)
    }
}

fn pair(settings: &str) -> [End; 2] {
    let one = FakeLink { capacity: 4, ..FakeLink::default() };
    let other =
        FakeLink { capacity: 4, outgoing: one.incoming.clone(), incoming: one.outgoing.clone(), ..FakeLink::default() };
    [one, other].map(|link| End::new(link, settings))
}

fn settle(ends: &mut [End; 2]) {
    while ends[0].poll() + ends[1].poll() > 0 {}
}

fn exactly(tag: u64) -> Pattern {
    Pattern::new(Tag([tag, 0]), 0, 0, None)
}

/// A message or a receive: its tag, the bits to ignore, its source, and the step that made it.
type Item = (u64, u64, Option<usize>, usize);

/// Takes out the oldest item of the other kind that matches, or else queues this one.
fn reference(item: Item, others: &mut Vec<Item>, own_kind: &mut Vec<Item>) -> Option<usize> {
    let (tag, ignore, source, _) = item;
    let matches =
        |other: &Item| (tag ^ other.0) & !(ignore | other.1) == 0 && source.zip(other.2).is_none_or(|(a, b)| a == b);
    let found = others.iter().position(matches).map(|at| others.remove(at).3);
    own_kind.extend(found.is_none().then_some(item));
    found
}

proptest! {
    #![proptest_config(crate::base::seeded(600))]
    #[test]
    fn matching_is_that_of_the_reference(
        tags in prop_oneof![Just(4u64), Just(400)],
        program in prop::collection::vec((0..9u8, any::<u64>(), prop_oneof![4 => Just(0), 1 => 0..16u64], 0..4usize), 1..900),
    ) {
        let mut end = End::new(FakeLink::default(), "");
        let sources = [1, 2, 3].map(|id| end.transport.add_peer(&example(id)).unwrap().unwrap());
        let (mut messages, mut posted, mut receives, mut expected) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // The two lowest bits go to opposite ends of the 96.
        let spread = |bits: u64| Tag::new(Space::Own, bits & !2, (bits as u32 & 2) << 30);
        for (step, (kind, tag, ignore, source)) in program.into_iter().enumerate() {
            let (tag, source) = (tag % tags, (source < 3).then_some(source));
            let pattern = Pattern::new(spread(tag), spread(ignore).0[0], spread(ignore).0[1] as u32, source.map(|at| sources[at]));
            if kind < 4 {
                let (source, Tag([low, high])) = (source.unwrap_or(0), spread(tag));
                let bytes = Span::leak([low, high, step as u64].map(u64::to_le_bytes).as_flattened());
                end.tagged.arrive(&mut end.transport, sources[source], HEADED, bytes);
                expected.extend(reference((tag, 0, Some(source), step), &mut posted, &mut messages).map(|receive| (receive, step)));
            } else if kind < 8 {
                let (found, buffer) = (reference((tag, ignore, source, step), &mut messages, &mut posted), Span::leak(&[0; 8]));
                let probed = end.tagged.probe(&pattern, kind == 7);
                prop_assert_eq!(probed.is_some(), found.is_some());
                let claimed = probed.filter(|_| kind == 7).map(|(_, id)| end.tagged.receive_claimed(&mut end.transport, id, buffer.into(), OWNER));
                let id = match claimed { Some(started) => end.id(started.unwrap()), None => end.receive(pattern, buffer) };
                receives.push((step, id, buffer));
                expected.extend(found.map(|message| (step, message)));
            } else if let Some(&(step, id, _)) = receives.get(tag as usize % (receives.len() + 1)) {
                prop_assert_eq!(end.tagged.cancel(id).unwrap(), posted.extract_if(.., |item| item.3 == step).count() == 1);
            }
        }
        receives.retain(|&(_, id, _)| end.status(id) == Some(Status::Ok));
        expected.sort();
        prop_assert_eq!(receives.iter().map(|&(step, _, buffer)| (step, buffer.load_word() as usize)).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn each_size_takes_its_protocol_and_only_a_rendezvous_waits_for_the_receive() {
    let mut ends = pair("tiny_limit=10 short_limit=100 isend_eager_limit=50k");
    for len in [10, 11, 100, 101, 50 << 10, (50 << 10) + 1] {
        let sent = ends[0].send(1, Span::leak(&vec![7; len]), false);
        settle(&mut ends);
        assert_eq!(ends[0].status(sent).is_some(), len <= 50 << 10, "{len}");
    }
    let counters = &ends[0].transport.counters;
    assert_eq!(
        [counters.tiny_bytes, counters.short_bytes, counters.eager_bytes, counters.rendezvous_bytes],
        [10, 111, 51301, 51201]
    );
}

#[test]
fn a_synchronous_send_ends_at_its_match_however_little_is_received() {
    for (len, capacity) in [(0, 0), (8, 8), (9000, 0), (3 << 20, 100), (3 << 20, (2 << 20) + 1)] {
        let (mut ends, room) = (pair(""), Span::leak(&vec![0; capacity + 1]));
        let sent = ends[0].send(1, Span::leak(&vec![7; len]), true);
        settle(&mut ends);
        assert!(ends[1].tagged.probe(&exactly(1), false).is_some() && ends[0].status(sent).is_none());
        let received = ends[1].receive(exactly(1), room.take(capacity));
        settle(&mut ends);
        let expected = if len > capacity { Status::Truncated } else { Status::Ok };
        assert_eq!((ends[0].status(sent), ends[1].status(received)), (Some(Status::Ok), Some(expected)));
        assert!(room.to_vec() == [vec![7; capacity], vec![0]].concat());
    }
}

#[test]
fn a_flood_fills_the_limit_and_no_more_and_its_last_message_can_come_first() {
    let (mut ends, data, room) = (pair("unexpected_limit=1m"), Span::leak(&[7; 1000]), Span::leak(&[0; 1000]));
    let sends: Vec<Id> = (0..5000).map(|tag| ends[0].send(tag, data, false)).collect();
    settle(&mut ends);
    let held = ends[1].transport.counters.unexpected_bytes;
    assert!((800_000..=1 << 20).contains(&held) && ends[0].transport.counters.starved_messages == 5000 - held / 1000);
    for tag in (0..5000).rev() {
        let received = ends[1].receive(exactly(tag), room);
        settle(&mut ends);
        assert_eq!([ends[1].status(received), ends[0].status(sends[tag as usize])], [Some(Status::Ok); 2]);
    }
    let again = ends[0].send(0, data, false);
    assert_eq!((ends[1].transport.counters.unexpected_bytes, ends[0].status(again)), (0, Some(Status::Ok)));
}

#[test]
fn a_discarded_message_lets_its_sender_go_and_a_lost_peer_ends_what_waits_for_it() {
    let (mut ends, long) = (pair(""), Span::leak(&vec![7; 1 << 20]));
    let [discarded, waiting] = [1, 2].map(|tag| ends[0].send(tag, long, false));
    settle(&mut ends);
    ends[1].tagged.discard(&mut ends[1].transport, &exactly(1));
    settle(&mut ends);
    let [end, _] = &mut ends;
    let receives = [Some(end.peer), None].map(|source| end.receive(Pattern::new(Tag::default(), 0, 0, source), long));
    end.transport.fail_peer(0, &Status::PeerLost.into());
    end.poll();
    let statuses = [discarded, waiting, receives[0], receives[1]].map(|id| end.status(id));
    assert_eq!(statuses, [Some(Status::Ok), Some(Status::PeerLost), Some(Status::PeerLost), None]);
}

#[test]
fn a_receipt_is_sent_with_the_last_byte_and_no_sooner() {
    for (settings, len) in [("", 0), ("", 3000), ("", 60_000), ("", 3 << 20), ("unexpected_limit=0", 3000)] {
        let mut ends = pair(settings);
        let received = ends[1].receive(exactly(1), Span::leak(&vec![0; len]));
        let sent = ends[0].send_for_a_receipt(1, len);
        while ends[1].status(received).is_none() {
            ends[0].poll();
            assert_eq!(ends[0].status(sent), None);
            ends[1].poll();
        }
        // The receiver may close now, and never poll again.
        ends[0].poll();
        assert_eq!(ends[0].status(sent), Some(Status::Ok));
    }
}

#[test]
fn sends_that_wait_for_a_refused_message_fail_and_others_go_on() {
    let (mut ends, long) = (pair(""), Span::leak(&vec![7; 1 << 20]));
    let [claimed, held, other] = [1, 1, 2].map(|tag| ends[0].send(tag, long, false));
    let delivered = ends[0].send_for_a_receipt(1, 100);
    settle(&mut ends);
    ends[1].tagged.probe(&exactly(1), true).unwrap();
    ends[1].tagged.refuse(&mut ends[1].transport, &exactly(1));
    let [late, synchronous, plain] =
        [(1 << 20, false), (8, true), (100, false)].map(|(len, waits)| ends[0].send(1, long.take(len), waits));
    let unconfirmed = ends[0].send_for_a_receipt(1, 60_000);
    settle(&mut ends);
    assert_eq!(
        [claimed, held, late, synchronous, unconfirmed].map(|id| ends[0].status(id)),
        [Some(Status::PeerLost); 5]
    );
    assert_eq!([delivered, plain, other].map(|id| ends[0].status(id)), [Some(Status::Ok), Some(Status::Ok), None]);
    assert_eq!(ends[1].tagged.unexpected.arrivals.len(), 1);
    ends[1].tagged.accept(&exactly(1));
    let welcome = ends[0].send_for_a_receipt(1, 8);
    settle(&mut ends);
    assert_eq!((ends[0].status(welcome), ends[1].tagged.unexpected.arrivals.len()), (Some(Status::Ok), 2));
}

#[test]
fn a_message_that_is_refused_while_its_data_is_under_way_gets_no_receipt() {
    let mut ends = pair("isend_eager_limit=4m");
    let mut sent = ends[0].send_for_a_receipt(1, 3 << 20);
    for is_starved in [false, true] {
        while ends[1].tagged.probe(&exactly(1), false).is_none() {
            ends.iter_mut().for_each(|end| _ = end.poll());
        }
        assert_eq!(ends[1].tagged.overdraft.starved > 0, is_starved);
        ends[1].wait_in_vain();
        ends[1].tagged.refuse(&mut ends[1].transport, &exactly(1));
        settle(&mut ends);
        assert_eq!(ends[0].status(sent), Some(Status::PeerLost));
        ends[1].tagged.accept(&exactly(1));
        (0..20).for_each(|_| _ = ends[0].send_for_a_receipt(2, 3 << 20));
        sent = ends[0].send_for_a_receipt(1, 3 << 20);
    }
}

#[test]
fn a_message_can_be_received_after_its_sender_was_failed_and_sent_on() {
    let (mut ends, data, room) = (pair(""), Span::leak(&[7; 3000]), Span::leak(&[0; 3000]));
    for len in [3000, 300] {
        ends[0].send(1, data.take(len), false);
        settle(&mut ends);
        ends[1].transport.fail_peer(0, &Status::Protocol.into());
        settle(&mut ends);
    }
    let received = [(); 2].map(|()| ends[1].receive(exactly(1), room));
    assert_eq!((received.map(|id| ends[1].status(id)), room.to_vec()), ([Some(Status::Ok); 2], data.to_vec()));
}

#[test]
fn the_first_credits_of_a_large_job_fit_the_limit() {
    let mut pool = credit::Pool::new(64 << 20);
    let first_credits = [2, 512, 10_000].map(|senders| {
        pool.expect_senders(senders);
        pool.first_credit()
    });
    assert_eq!(first_credits, [16 << 10, 16 << 10, (8 << 20) / 10_000]);
}

#[test]
fn scattered_data_crosses_by_every_protocol_into_a_layout_of_its_own() {
    for (len, capacity) in [(30, 30), (9000, 9000), (9000, 600), (90_000, 120_000), (3_000_000, 2_400_000)] {
        for is_posted in [true, false] {
            let bytes: Vec<u8> = (0..len / 3 * 4).map(|at| (at % 251 + 1) as u8).collect();
            let (mut ends, room) = (pair("single_copy_sends=on"), Span::leak(&vec![0; capacity / 5 * 6]));
            let early = is_posted.then(|| ends[1].receive(exactly(1), with_gaps(room, 5)));
            let sent = ends[0].send(1, with_gaps(Span::leak(&bytes), 3), false);
            // One round only, so that a long message is matched while it is still arriving.
            ends.iter_mut().for_each(|end| _ = end.poll());
            let received = early.unwrap_or_else(|| ends[1].receive(exactly(1), with_gaps(room, 5)));
            settle(&mut ends);
            let expected = if len > capacity { Status::Truncated } else { Status::Ok };
            assert_eq!((ends[0].status(sent), ends[1].status(received)), (Some(Status::Ok), Some(expected)));
            let mut message: Vec<u8> = bytes.chunks(4).flat_map(|block| &block[..3]).copied().collect();
            message.resize(capacity, 0);
            assert!(room.to_vec() == message.chunks(5).flat_map(|block| [block, &[0]].concat()).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_stalled_receiver_fetches_starved_messages_and_may_match_them_at_any_moment() {
    const LEN: usize = 3 << 20;
    let bytes: Vec<u8> = (0..LEN).map(|at| (at % 251 + 1) as u8).collect();
    let (data, room) = (Span::leak(&bytes), Span::leak(&vec![0; LEN]));
    for (rounds, capacity) in [(0, LEN), (0, 10), (1, LEN), (8, LEN), (9, 10), (20, LEN / 2), (999, LEN)] {
        let mut ends = pair("isend_eager_limit=4m");
        let sends: Vec<Id> = (0..20).map(|tag| ends[0].send(tag, data, false)).collect();
        let synchronous = ends[0].send(20, data, true);
        settle(&mut ends);
        assert_eq!((ends[0].status(sends[19]), ends[1].tagged.overdraft.starved), (None, 2));
        ends[1].wait_in_vain();
        assert_eq!((ends[1].tagged.overdraft.starved, ends[1].transport.events.warnings.len()), (0, 1));
        (0..rounds).for_each(|_| ends.iter_mut().for_each(|end| _ = end.poll()));
        for tag in [18, 19] {
            room.zero();
            let received = ends[1].receive(exactly(tag), room.take(capacity));
            settle(&mut ends);
            assert!(ends[1].status(received).is_some() && ends[0].status(sends[tag as usize]) == Some(Status::Ok));
            assert!(room.to_vec() == [&bytes[..capacity], &vec![0; LEN - capacity]].concat());
        }
        assert!(ends[0].status(synchronous).is_none() && ends[1].tagged.flows[0].as_ref().unwrap().matched.is_empty());
    }
}

#[test]
fn a_chosen_limit_is_never_overdrawn_and_its_stall_is_told_once() {
    let (mut ends, data) = (pair("unexpected_limit=64k"), Span::leak(&[7; 1000]));
    let last = (0..100).map(|tag| ends[0].send(tag, data, false)).last().unwrap();
    for second in 1..6 {
        settle(&mut ends);
        ends[1].wait_in_vain();
        assert!(ends[1].transport.counters.unexpected_bytes <= 64 << 10 && ends[0].status(last).is_none());
        assert_eq!(ends[1].transport.events.warnings.len(), usize::from(second > 2), "{second}");
    }
}

#[test]
fn no_wildcard_looks_at_messages_that_cannot_match() {
    let mut unexpected = unexpected::Unexpected::default();
    let (source, body) = (Endpoint(1), || unexpected::Body::Tiny(0, [0; wire::LARGEST_TINY]));
    let crowd: Vec<usize> = (0..1000).map(|tag| unexpected.insert(Tag([tag, 1]), source, body(), 0)).collect();
    let patterns =
        [0, u32::MAX.into(), u64::MAX << 32, u64::MAX].map(|ignore| Pattern::new(Tag([0, 2]), ignore, 0, None));
    assert_eq!(patterns.map(|pattern| unexpected.find(&pattern)), [None; 4]);
    // Behind the indexes' backs, the crowd comes to match. A search in order would now find one of it.
    crowd[1..].iter().for_each(|&entry| unexpected.arrivals[entry].tag = Tag([0, 2]));
    let wanted = unexpected.insert(Tag([0, 3]), source, body(), 0);
    for (pattern, ignore) in patterns.into_iter().zip([0, u32::MAX.into(), u64::MAX << 32, u64::MAX]) {
        assert_ne!(unexpected.find(&pattern), Some(crowd[1]));
        assert_eq!(unexpected.find(&Pattern::new(Tag([0, 3]), ignore, 0, None)), Some(wanted));
    }
}
