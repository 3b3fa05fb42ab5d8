//! Many engines that share out small budgets.

use super::super::pool::SLAB_BYTES;
use super::*;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::link::LARGEST_ONE_SIDED_FRAGMENT;
use proptest::prelude::*;
use std::collections::HashMap;

const LANE: Lane = Lane::Messages;

/// Each engine knows each other by its place in the list.
struct Crowd {
    ends: Vec<End>,
    addresses: Vec<Address>,
    now: Duration,
}

impl Crowd {
    fn new(count: usize, budget: Budget) -> Self {
        let ends: Vec<_> = (0..count).map(|_| End::new(budget)).collect();
        Self { addresses: ends.iter().map(|end| end.address.clone()).collect(), ends, now: Duration::ZERO }
    }

    fn attend(&mut self, at: usize) -> &mut ShmLink {
        self.ends[at].attend_with(|caller| self.addresses.iter().position(|each| each.id == caller.id).unwrap())
    }

    fn tick(&mut self, at: usize) {
        self.now += REVIEW_INTERVAL;
        self.ends[at].link.maintain(self.now);
    }

    /// Gives the address at which the bytes were written.
    fn send(&mut self, from: usize, peer: usize, lane: Lane, bytes: &[u8]) -> Option<usize> {
        let (to, mut place) = (Destination { peer, address: &self.addresses[peer], lane }, None);
        let fill = |room: Span| place = Some(room.append_bytes(bytes).start().addr() - bytes.len());
        self.ends[from].link.send(to, 1, bytes.len(), fill).unwrap();
        place
    }

    /// Gives the sender, the bytes and the address at which they were read.
    fn receive(&mut self, at: usize, lane: Lane) -> Option<(usize, Vec<u8>, usize)> {
        let link = self.attend(at);
        let Fragment { peer, data, .. } = link.receive(lane)?;
        let bytes = data.to_vec();
        link.release(lane);
        Some((peer, bytes, data.start().addr()))
    }

    fn drain(&mut self, at: usize) -> usize {
        std::iter::from_fn(|| self.receive(at, LANE)).count()
    }

    /// How many empty fragments the queue takes at once, which tells a private ring from a short one.
    fn depth(&mut self, from: usize, to: usize) -> usize {
        std::iter::from_fn(|| self.send(from, to, LANE, &[])).count().min(self.drain(to))
    }

    fn bytes_held(&self, at: usize) -> u32 {
        512 * rustix::fs::fstat(self.ends[at].link.sender.backing()).unwrap().st_blocks as u32
    }
}

proptest! {
    #![proptest_config(crate::base::seeded(30))]

    #[test]
    fn every_queue_keeps_its_order_and_bytes_while_rings_and_buffers_change_hands(
        slabs in 1..4usize,
        steps in prop::collection::vec(
            (0..4usize, 0..4usize, 0..20u8, prop_oneof![0..70usize, 0..2500usize, 4000..4200usize, 0..=LARGEST_FRAGMENT], 1..24usize),
            1..250,
        ),
    ) {
        let (mut crowd, mut queues) = (Crowd::new(4, Budget { slabs, rings: 1 }), HashMap::<_, VecDeque<Vec<u8>>>::new());
        let check = |crowd: &mut Crowd, queues: &mut HashMap<_, VecDeque<Vec<u8>>>, at: usize, lane: Lane| {
            let Some((from, bytes, _)) = crowd.receive(at, lane) else { return false };
            assert!(queues.get_mut(&(from, at, lane as usize)).unwrap().pop_front() == Some(bytes));
            true
        };
        for (serial, (at, other, choice, len, count)) in steps.into_iter().enumerate() {
            let (lane, len) = if choice % 4 == 0 { (Lane::OneSided, len.min(LARGEST_ONE_SIDED_FRAGMENT)) } else { (LANE, len) };
            match choice {
                0..9 => for each in 0..count {
                    let bytes = [vec![each as u8; len / 2], vec![serial as u8; len - len / 2]].concat();
                    let Some(_) = crowd.send(at, other, lane, &bytes) else { break };
                    queues.entry((at, other, lane as usize)).or_default().push_back(bytes);
                },
                9..17 => _ = (0..2 * count).take_while(|_| check(&mut crowd, &mut queues, at, lane)).count(),
                17 => _ = crowd.attend(at).prepare_to_sleep(),
                _ => crowd.tick(at),
            }
        }
        for (at, lane) in (0..4).flat_map(|at| LANES.map(|lane| (at, lane))) {
            while check(&mut crowd, &mut queues, at, lane) {}
        }
        prop_assert!(queues.values().all(VecDeque::is_empty));
        // Two sleeps send every borrowed buffer home, and then each pool must be whole again.
        (0..8).for_each(|at| _ = crowd.attend(at % 4).prepare_to_sleep());
        for at in 0..4 {
            let taken = (0..4).filter(|&to| crowd.send(at, to, LANE, &[0; LARGEST_FRAGMENT]).is_some()).count();
            prop_assert!(taken >= slabs);
        }
    }
}

#[test]
fn sleepers_cannot_keep_buffers_from_a_peer_that_is_awake_and_the_excess_goes_back() {
    let (mut crowd, largest, awake) = (Crowd::new(12, Budget { slabs: 4, rings: 0 }), [7; LARGEST_FRAGMENT], 11);
    let flood = |crowd: &mut Crowd, to| std::iter::from_fn(|| crowd.send(0, to, LANE, &largest)).count();
    assert_eq!(flood(&mut crowd, 1), 2, "one sleeper gets half of the pool");
    let mut ticks = 0;
    while (1..awake).map(|sleeper| flood(&mut crowd, sleeper)).count() > 0 && flood(&mut crowd, awake) == 0 {
        crowd.tick(0);
        ticks += 1;
        assert!(ticks < 10);
    }
    assert!(ticks > 0 && crowd.bytes_held(0) > 11 * SLAB_BYTES);
    for _ in 0..5 {
        assert_eq!(crowd.drain(awake), 1);
        crowd.tick(0);
        crowd.attend(0).prepare_to_sleep();
        assert_eq!(flood(&mut crowd, awake), 1, "it starves only once");
    }
    assert_eq!((1..=awake).map(|at| crowd.drain(at)).collect::<Vec<_>>(), [2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]);
    (0..2).for_each(|_| crowd.tick(0));
    assert!(crowd.bytes_held(0) < 5 * SLAB_BYTES && !crowd.ends[0].link.sender.needs_review());
}

#[test]
fn a_private_ring_goes_from_an_idle_peer_to_a_busy_one_but_not_between_equals() {
    let mut crowd = Crowd::new(3, TINY);
    assert!(crowd.depth(0, 1) > 100 && crowd.depth(0, 2) == 4);
    for _ in 0..3 {
        (0..8).for_each(|_| assert_eq!(crowd.depth(0, 2), 4));
        assert!(crowd.depth(0, 1) > 100);
        crowd.tick(0);
    }
    assert_eq!(crowd.depth(0, 2), 4);
    crowd.tick(0);
    assert_eq!(crowd.depth(0, 2), 4, "the idle peer may still be reading the ring");
    assert_eq!(crowd.drain(1), 0);
    assert!(crowd.depth(0, 2) > 100 && crowd.depth(0, 1) == 4);
}

#[test]
fn an_answer_goes_in_the_buffer_that_was_just_read_and_an_unused_one_goes_home() {
    let (mut crowd, data) = (Crowd::new(2, Budget::DEFAULT), [7; 16 << 10]);
    let mut last_read = None;
    for round in 0..200 {
        let written = crowd.send(round % 2, 1 - round % 2, LANE, &data);
        assert!(round < 6 || written == last_read, "round {round}");
        last_read = crowd.receive(1 - round % 2, LANE).map(|(.., place)| place);
    }
    assert!(crowd.bytes_held(0) + crowd.bytes_held(1) < 3 * SLAB_BYTES);
}

#[test]
fn the_kernel_tells_of_a_peers_end_and_all_that_it_held_comes_back() {
    let mut crowd = Crowd::new(3, Budget { slabs: 1, rings: 1 });
    let (mailbox, (end_it, ended)) = (crowd.ends[1].link.mailbox.clone(), std::sync::mpsc::channel::<()>());
    let owner = std::thread::spawn(move || {
        // As when a process is killed, nothing of ours runs at the end.
        std::mem::forget(Lifeline::hold(mailbox));
        let _ = ended.recv();
    });
    while life::Life::of(&crowd.ends[1].link.mailbox) != life::Life::Alive {
        std::thread::yield_now();
    }
    while crowd.send(0, 1, LANE, &[7; 1000]).is_some() {}
    crowd.attend(1);
    crowd.attend(0);
    crowd.tick(0);
    let ticker = crowd.ends[0].link.ticker.clone();
    let await_tick = || {
        let limit = rustix::event::Timespec { tv_sec: 30, tv_nsec: 0 };
        rustix::event::poll(&mut [rustix::event::PollFd::new(&*ticker, rustix::event::PollFlags::IN)], Some(&limit))
            .unwrap();
        assert!(ticker.take_tick());
    };
    await_tick();
    assert!(!crowd.ends[0].link.needs_maintenance() || crowd.ends[0].link.must_look_for_deaths());
    drop(end_it);
    owner.join().unwrap();
    if !crowd.ends[0].link.must_look_for_deaths() {
        await_tick();
    }
    (0..3).for_each(|_| crowd.tick(0));
    assert!(matches!(crowd.ends[0].link.notices.make_contiguous(), [Notice::Failed(1, _), Notice::Forgotten(1)]));
    assert!(crowd.send(0, 2, LANE, &[7; LARGEST_FRAGMENT]).is_some() && crowd.depth(0, 2) > 100);
}

#[test]
fn a_death_whose_wake_up_was_lost_is_found_by_a_host_that_waits() {
    let waits: [fn(&mut ShmLink); 2] =
        [|link| _ = link.prepare_to_sleep(), |link| (0..2 << u16::BITS).for_each(|_| link.use_idle_moment())];
    for wait in waits {
        let mut crowd = Crowd::new(2, TINY);
        crowd.send(1, 0, LANE, &[]);
        crowd.drain(0);
        let ticker = Arc::new(Ticker::new().unwrap());
        crowd.ends[0].link.ticker = ticker.clone();
        wait(&mut crowd.ends[0].link);
        assert!(!ticker.is_armed());
        crowd.ends[1]
            .link
            .mailbox
            .life()
            .store(rustix::thread::futex::OWNER_DIED, std::sync::atomic::Ordering::Relaxed);
        wait(&mut crowd.ends[0].link);
        assert!(ticker.is_armed());
    }
}

#[test]
fn a_damaged_header_ends_the_fetches_of_that_peer_alone() {
    use crate::transport::{Transport, tests::fake_link::FakeClock};
    let mut crowd = Crowd::new(3, TINY);
    for peer in [1, 2] {
        crowd.send(0, peer, LANE, &[]).unwrap();
        crowd.attend(peer);
        crowd.attend(0);
    }
    let to = Destination { peer: 0, address: &crowd.addresses[0], lane: LANE };
    assert!(crowd.ends[1].link.send(to, 0x4000, 0, drop).unwrap() && crowd.receive(0, LANE).is_none());
    let mut origin = Transport::new(crowd.ends.remove(0).link, FakeClock::default(), 0);
    crowd.addresses.iter().for_each(|address| _ = origin.add_peer(address).unwrap());
    origin.maintain();
    assert_eq!(origin.next_error().unwrap().error.status(), Status::Protocol);
    let (from, room) = (Span::leak(&[1]).start().expose_provenance() as u64, Span::leak(&[0]));
    let fetched: Vec<_> = crowd.ends.iter_mut().map(|end| end.link.fetch_directly(0, room, from)).collect();
    assert_eq!(fetched, [false, true]);
}
