//! The link as a whole, with real sockets and no service thread.

use super::*;
use crate::link::conformance::{Pair, conformance};
use rustix::fs::MemfdFlags;
use std::os::fd::AsFd;

struct End {
    link: ShmLink,
    listener: Listener,
    address: Address,
}

impl Default for End {
    fn default() -> Self {
        let address = Address::generate().unwrap();
        let link = ShmLink::open(&address, &Settings::default()).unwrap();
        Self { link, listener: Listener::open(&address).unwrap(), address }
    }
}

impl End {
    fn attend(&mut self) -> &mut ShmLink {
        while let Some(greeting) = self.listener.next_greeting().unwrap() {
            self.link.admit(0, greeting).unwrap();
        }
        self.link.maintain(Duration::ZERO);
        &mut self.link
    }
}

#[derive(Default)]
struct TwoEngines(End, End);

impl Pair for TwoEngines {
    type Link = ShmLink;

    fn sender(&mut self) -> (&mut ShmLink, &Address) {
        (self.0.attend(), &self.1.address)
    }

    fn receiver(&mut self) -> &mut ShmLink {
        self.1.attend()
    }
}

#[derive(Default)]
struct OneEngine(End);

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
conformance!(to_itself, OneEngine);

#[test]
fn a_greeting_without_the_token_is_refused() {
    let TwoEngines(caller, mut callee) = TwoEngines::default();
    let files = [caller.link.own.mailbox_file.as_fd()];
    let guess = Address { token: [0; 16], ..callee.address.clone() };
    assert!(socket::greet(&guess, &caller.address, &files).unwrap());
    assert!(callee.listener.next_greeting().unwrap().is_none());
    assert!(socket::greet(&callee.address, &caller.address, &files).unwrap());
    assert_eq!(callee.listener.next_greeting().unwrap().unwrap().from, caller.address);
}

#[test]
fn memory_that_could_be_cut_short_is_not_mapped() {
    let file = rustix::fs::memfd_create(c"test", MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, 4096).unwrap();
    assert_eq!(Mailbox::attach(&file).err().unwrap().status(), Status::Protocol);
    let (_, sealed_but_short) = Mailbox::create().unwrap();
    assert_eq!(Inbox::attach(&sealed_but_short, 0).err().unwrap().status(), Status::Protocol);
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
            assert_eq!(ShmLink::open(from, &Settings::default()).unwrap().reaches(to).is_ok(), reachable);
        }
    }
}

#[test]
fn nothing_is_fetched_from_an_engine_that_has_given_up_or_closed() {
    let endings: [fn(&mut TwoEngines); 2] =
        [|ends| ends.0.link.give_up(0, &ends.1.address), |ends| ends.0.link.mailbox.mark_closed()];
    for end_it in endings {
        let mut ends = TwoEngines::default();
        ends.0.link.connect(0, &ends.1.address).unwrap();
        let (from, room) = (Span::leak(&[1, 2]).start().expose_provenance() as u64, Span::leak(&[0]));
        assert!(ends.1.attend().fetch_directly(0, room, from));
        end_it(&mut ends);
        assert!(!ends.1.link.fetch_directly(0, room, from + 1));
        assert_eq!(room.to_vec(), [1]);
    }
}
