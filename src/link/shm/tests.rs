//! The link as a whole, with real sockets and no service thread.

mod crowd;
mod fuzz;
mod namespaces;

use super::segment::Pair as PairLines;
use super::*;
use crate::link::conformance::{Pair, conformance};
use crate::link::directories::Directories;
use rustix::fs::{MemfdFlags, SealFlags};
use std::os::fd::AsFd;

/// So small that every fragment of the largest size waits for the one before.
const TINY: Budget = Budget { slabs: 2, rings: 1 };

fn open(address: &Address, budget: Budget) -> ShmLink {
    ShmLink::open(address, &Settings::default(), budget, Arc::new(Ticker::new().unwrap())).unwrap()
}

struct End {
    link: ShmLink,
    listener: Listener,
    address: Address,
}

impl End {
    fn new(budget: Budget) -> Self {
        Self::at(Address::generate().unwrap(), Directories::default(), budget)
    }

    fn at(address: Address, directories: Directories, budget: Budget) -> Self {
        let link = open(&address, budget);
        Self { listener: Listener::open(&address, link.dialler(), directories).unwrap(), link, address }
    }

    /// Does the service thread's part. `number` gives a caller's index.
    fn attend_with(&mut self, number: impl Fn(&Address) -> PeerIndex) -> &mut ShmLink {
        while let Some(greeting) = self.listener.next_greeting().unwrap() {
            self.link.admit(number(&greeting.from), greeting).unwrap();
        }
        self.link.maintain(Duration::ZERO);
        &mut self.link
    }

    fn attend(&mut self) -> &mut ShmLink {
        self.attend_with(|_| 0)
    }
}

struct TwoEngines<const SLABS: usize = { Budget::DEFAULT.slabs }, const RINGS: u32 = { Budget::DEFAULT.rings }>(
    End,
    End,
);

impl<const SLABS: usize, const RINGS: u32> Default for TwoEngines<SLABS, RINGS> {
    fn default() -> Self {
        Self(End::new(Budget { slabs: SLABS, rings: RINGS }), End::new(TINY))
    }
}

impl<const SLABS: usize, const RINGS: u32> Pair for TwoEngines<SLABS, RINGS> {
    type Link = ShmLink;
    const DEPTH: usize = if RINGS == 0 { 4 } else { 16 };

    fn sender(&mut self) -> (&mut ShmLink, &Address) {
        (self.0.attend(), &self.1.address)
    }

    fn receiver(&mut self) -> &mut ShmLink {
        self.1.attend()
    }

    fn tick(&mut self) {
        self.0.link.review();
    }
}

struct OneEngine(End);

impl Default for OneEngine {
    fn default() -> Self {
        Self(End::new(Budget::DEFAULT))
    }
}

impl Pair for OneEngine {
    type Link = ShmLink;

    fn sender(&mut self) -> (&mut ShmLink, &Address) {
        (&mut self.0.link, &self.0.address)
    }

    fn receiver(&mut self) -> &mut ShmLink {
        &mut self.0.link
    }
}

conformance!(to_a_peer, TwoEngines);
conformance!(with_a_tiny_budget, TwoEngines<3, 1>);
conformance!(without_private_rings, TwoEngines<3, 0>);
conformance!(to_itself, OneEngine);

#[test]
fn a_greeting_without_the_token_is_refused() {
    let TwoEngines(caller, mut callee) = <TwoEngines>::default();
    let offer = Some((caller.link.sender.backing().as_fd(), PairLines::numbered(7).unwrap()));
    let guess = Address { token: [0; 16], ..callee.address.clone() };
    assert!(caller.link.dialler.greet(&guess, &caller.address, offer).unwrap());
    assert!(callee.listener.next_greeting().unwrap().is_none());
    assert!(caller.link.dialler.greet(&callee.address, &caller.address, offer).unwrap());
    let greeting = callee.listener.next_greeting().unwrap().unwrap();
    assert_eq!((greeting.from, greeting.offer.unwrap().1.number()), (caller.address, 7));
}

#[test]
fn memory_that_is_short_or_could_be_cut_short_is_not_mapped() {
    for (len, seals) in [(segment::SEGMENT_BYTES as u64, SealFlags::GROW), (4096, SealFlags::SHRINK)] {
        let file = rustix::fs::memfd_create(c"test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::ftruncate(&file, len).and_then(|()| rustix::fs::fcntl_add_seals(&file, seals)).unwrap();
        assert_eq!(Mailbox::attach(&file).err().unwrap().status(), Status::Protocol);
    }
}

#[test]
fn both_ends_agree_on_who_is_out_of_reach() {
    use crate::link::address::Place;
    let here = Address::generate().unwrap();
    let place = here.place;
    for (place, reachable) in [
        (Place { boot: !place.boot, ..place }, false),
        (Place { network_namespace: 1, ..place }, false),
        (Place { user: !place.user, ..place }, false),
        (Place { user: !place.user, user_namespace: 1, ..place }, true),
    ] {
        let there = Address { place, ..here.clone() };
        for (from, to) in [(&here, &there), (&there, &here)] {
            assert_eq!(open(from, TINY).reaches(to).is_ok(), reachable);
        }
    }
}

#[test]
fn nothing_is_fetched_from_an_engine_that_has_given_up_closed_or_panicked() {
    let endings: [fn(&mut TwoEngines); 3] = [
        |ends| ends.0.link.give_up(0, &ends.1.address),
        |ends| ends.0.link.mailbox.mark_closed(),
        |ends| ends.0.link.mailbox.revoke_access(),
    ];
    for end_it in endings {
        let mut ends = <TwoEngines>::default();
        assert!(ends.0.link.greet(0, &ends.1.address).unwrap());
        let (from, room) = (Span::leak(&[1, 2]).start().expose_provenance() as u64, Span::leak(&[0]));
        assert!(ends.1.attend().fetch_directly(0, room, from));
        end_it(&mut ends);
        assert!(!ends.1.link.fetch_directly(0, room, from + 1));
        assert_eq!(room.to_vec(), [1]);
    }
}
