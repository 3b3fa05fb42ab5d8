//! Two links whose listings, datagrams, fragments, control messages, ring records and handles are damaged on the way.
//!
//! The simulated adapter refuses what a real one would. It still panics if a link overruns one of its own queues.

use super::*;
use crate::base::fuzz::{self, Input};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::link::region::{HANDLE_BYTES, RegionKey};
use crate::link::{LANES, LARGEST_ONE_SIDED_FRAGMENT, LinkCounters, Movement, TAGS};

const SETTINGS: [&str; 4] = [
    "eager_rdma_threshold=2",
    "eager_rdma_threshold=2 receive_queues=P,256,8:P,4k,8,4,1",
    "eager_rdma_threshold=2 max_connections=1",
    "max_connections=0",
];
const WINDOW: usize = 300 << 10;

struct End {
    link: RdmaLink<Sim>,
    /// The other end's address, as this end was given it.
    peer: Address,
    /// Whether the transport would still send to the peer.
    is_usable: bool,
    has_failed: bool,
}

impl End {
    fn send(&mut self, lane: Lane, len: usize) {
        let len = len.min([LARGEST_FRAGMENT, LARGEST_ONE_SIDED_FRAGMENT][lane as usize]);
        let to = Destination { peer: 0, address: &self.peer, lane };
        self.is_usable = self.is_usable && self.link.send(to, 1, len, drop).is_ok();
    }

    fn receive(&mut self) {
        self.link.poll();
        for lane in LANES {
            while let Some(Fragment { peer, tag, data }) = self.link.receive(lane) {
                assert!(peer == 0 && usize::from(tag) < TAGS && data.to_vec().len() <= LARGEST_FRAGMENT);
                self.link.release(lane);
            }
        }
    }

    /// Does the part of the service thread and the transport.
    fn maintain(&mut self) {
        self.link.maintain(Duration::ZERO);
        while let Some(notice) = self.link.next_notice() {
            match notice {
                Notice::Caller(_) => self.link.answer(0, self.is_usable.then_some(&self.peer)),
                Notice::Failed(..) => (self.is_usable, self.has_failed) = (false, true),
                Notice::Closed(_) => self.is_usable = false,
                _ => {}
            }
        }
    }
}

struct Rig {
    ends: [End; 2],
    fabric: Rc<RefCell<Fabric>>,
}

impl Rig {
    /// `alter` changes the listing that the first end is given. Both ends have found out whether they reach the other.
    fn new(input: &mut Input<'_>, alter: impl FnOnce(&mut Input<'_>, &mut Vec<u8>)) -> Self {
        let fabric = Rc::<RefCell<Fabric>>::default();
        (fabric.borrow_mut().random, fabric.borrow_mut().forgives) = (fastrand::Rng::with_seed(1), true);
        let traits = Traits { rails: input.pick(&[1, 2]), ..PERSONALITIES[input.below(PERSONALITIES.len())].traits() };
        let settings = input.pick(&SETTINGS);
        let [(one, first), (other, mut second)] = [1, 2].map(|id| open(&fabric, traits.clone(), settings, id));
        let mut listing = second.listing.to_vec();
        alter(input, &mut listing);
        second.listing = listing.into();
        let end = |(link, peer)| End { link, peer, is_usable: false, has_failed: false };
        let mut rig = Self { ends: [(one, second), (other, first)].map(end), fabric };
        for which in 0..2 {
            let verdict = (0..20).find_map(|_| {
                rig.round(Duration::from_millis(100));
                let End { link, peer, .. } = &mut rig.ends[which];
                link.reaches(peer).map_or(Some(false), |is_reached| is_reached.then_some(true))
            });
            let End { link, peer, is_usable, .. } = &mut rig.ends[which];
            (peer.listing, *is_usable) = (link.condense(0, &peer.listing), verdict == Some(true));
        }
        rig
    }

    fn pass(&self, time: Duration) {
        let clock = &self.fabric.borrow().clock;
        clock.set(clock.get() + time);
    }

    fn round(&mut self, time: Duration) {
        for which in [0, 1, 0, 1] {
            while self.fabric.borrow_mut().step() {}
            self.ends[which].maintain();
            self.ends[which].receive();
        }
        self.pass(time);
    }

    /// Sends until there would be a connection with rings, if nothing were damaged.
    fn warm_up(&mut self) {
        for _ in 0..8 {
            self.ends.iter_mut().for_each(|end| (0..4).for_each(|_| end.send(Lane::Messages, 8)));
            self.round(Duration::from_millis(20));
        }
    }

    fn tamper_with_a_connection(&self, input: &mut Input<'_>) {
        let mut fabric = self.fabric.borrow_mut();
        let Some((bytes, is_write)) = fabric.bytes_in_flight(input) else { return };
        input.damage(bytes);
        // A record in a ring is read only if its first four bytes are the complement of the sum of the others.
        if let Some((check, rest)) = bytes.split_first_chunk_mut().filter(|_| is_write) {
            *check = (!rest.iter().map(|&byte| u32::from(byte)).sum::<u32>()).to_le_bytes();
        }
    }

    /// Starts a put, get or atomic with the other end's handle, which may be damaged.
    fn transfer(&mut self, which: usize, input: &mut Input<'_>, (ticket, memory): (u64, [Span; 2])) {
        let (key, base) = (RegionKey { index: ticket as u32, generation: 1 }, memory[1 - which].start().addr() as u64);
        let mut handle = RegionHandle::new(key, 0xf, base, WINDOW as u64);
        self.ends[1 - which].link.expose(&mut handle, memory[1 - which], None);
        let mut bytes = handle.encode().to_vec();
        (0..input.below(2)).for_each(|_| input.damage(&mut bytes));
        bytes.resize(HANDLE_BYTES, 0);
        let word = (Movement::Word(WordOp::Add(1)), 8);
        let (movement, len) = input.pick(&[(Movement::Put, 100), (Movement::Get, 100), (Movement::Put, WINDOW), word]);
        let End { link, peer, is_usable: true, .. } = &mut self.ends[which] else { return };
        if let Ok(region) = &RegionHandle::decode(&bytes.try_into().unwrap())
            && region.is_pinned()
            && region.permits(region.base, len, 0) == crate::base::error::Status::Ok
        {
            let (local, address) = (memory[which].take(len), region.base);
            let transfer = Transfer { ticket, movement, local, local_region: None, address, region };
            if link.start_transfer(Destination { peer: 0, address: peer, lane: Lane::OneSided }, &transfer).is_ok() {
                link.post_transfers(0);
            }
        }
    }
}

#[test]
fn fuzz_rdma_traffic() {
    let (memory, mut seen) = ([(); 2].map(|()| Span::leak(&[0; WINDOW])), [0; 4]);
    fuzz::run(1000, |input| {
        let (mut rig, mut ticket) = (Rig::new(input, |_, _| ()), 0);
        if input.flag() {
            rig.warm_up();
        }
        while !input.is_empty() {
            let which = input.below(2);
            let end = &mut rig.ends[which];
            match input.below(32) {
                0..7 => end.send(
                    input.pick(&[Lane::Messages, Lane::Messages, Lane::OneSided]),
                    input.pick(&[0, 8, 200, 3000, 20_000]),
                ),
                7 if end.is_usable => _ = end.link.send_together(0, [(1, [memory[0].take(20); 2]); 3].into_iter()),
                7..12 => (0..1 << input.below(6)).for_each(|_| _ = rig.fabric.borrow_mut().step()),
                12..14 => end.receive(),
                14..18 => end.maintain(),
                18..20 => rig.round(Duration::from_millis(1)),
                20..23 => rig.fabric.borrow_mut().tamper_with_a_datagram(input),
                23..26 => rig.tamper_with_a_connection(input),
                26 => rig.pass(Duration::from_millis(input.pick(&[1, 30, 300, 3000]))),
                27 => {
                    ticket += 1;
                    rig.transfer(which, input, (ticket, memory));
                }
                28 => _ = end.link.prepare_to_sleep(),
                29 => end.link.recall_ring_now(0),
                30 => end.link.evict_now(0),
                _ if input.below(8) == 7 => (end.is_usable, _) = (false, end.link.leave()),
                _ => end.link.await_peer(0),
            }
        }
        (0..4).for_each(|_| rig.round(Duration::from_millis(300)));
        for End { link, has_failed, .. } in &rig.ends {
            let LinkCounters { ring_fragments, rdma_bytes, connections_made, .. } = link.counters();
            let counts = [ring_fragments, rdma_bytes, connections_made, (*has_failed).into()];
            std::iter::zip(&mut seen, counts).for_each(|(seen, count)| *seen += count.min(1));
        }
    });
    assert!(
        seen.iter().all(|&ends| ends > 20),
        "ends with ring records, transfers, connections and failures: {seen:?}"
    );
}

#[test]
fn fuzz_rdma_listings() {
    let mut verdicts = [0; 2];
    fuzz::run(300, |input| {
        let mut rig = Rig::new(input, |input, listing| {
            let own = listing.clone();
            *listing = listing.repeat(input.pick(&[1, 1, 2, 20]));
            (0..=input.below(4)).for_each(|_| input.damage(listing));
            assert_eq!(Listing::unpack(&Listing::pack(listing, &own), &own), Listing::unpack(listing, &own));
        });
        verdicts[usize::from(rig.ends[0].is_usable)] += 1;
        rig.warm_up();
        let End { link, peer, .. } = &mut rig.ends[0];
        assert!(!link.describe(0, peer).contains(['%', '\0']));
        if link.knows(0) {
            link.review_rails(0);
            rig.warm_up();
        }
    });
    assert!(verdicts.iter().all(|&count| count > 20), "{verdicts:?}");
}
