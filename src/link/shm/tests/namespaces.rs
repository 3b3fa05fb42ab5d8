//! Engines whose addresses say that their network namespaces differ, and that meet in a directory.

use super::*;
use crate::link::address::{Place, random};
use crate::link::directories::Directory;
use crate::link::shm::passing::send_with_file;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

struct Common(PathBuf);

impl Common {
    fn new() -> Self {
        let path = std::env::temp_dir().join(format!("meet-{:x}", u64::from_le_bytes(random().unwrap())));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn end(&self) -> End {
        let own = Address::generate().unwrap();
        let place = Place { network_namespace: own.id, directories: [0, 1], ..own.place };
        End::at(Address { place, ..own }, [None, Some(Directory { path: self.0.clone(), digest: 1 })], Budget::DEFAULT)
    }

    fn names(&self) -> usize {
        self.0.read_dir().unwrap().count()
    }
}

impl Drop for Common {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

struct TwoNamespaces(End, End);

impl Default for TwoNamespaces {
    fn default() -> Self {
        let common = Common::new();
        let (mut first, mut second) = (common.end(), common.end());
        assert!(first.link.reaches(&second.address).unwrap() && common.names() == 1);
        assert!(!first.link.greet(0, &second.address).unwrap(), "a send waits until the peer has added us");
        assert!(second.link.reaches(&first.address).unwrap());
        (_, _) = (first.attend(), second.attend());
        assert_eq!(common.names(), 0);
        Self(first, second)
    }
}

impl Pair for TwoNamespaces {
    type Link = ShmLink;

    fn sender(&mut self) -> (&mut ShmLink, &Address) {
        (self.0.attend(), &self.1.address)
    }

    fn receiver(&mut self) -> &mut ShmLink {
        self.1.attend()
    }
}

conformance!(between_namespaces, TwoNamespaces);

#[test]
fn a_relay_carries_wake_ups_and_shows_an_end() {
    let TwoNamespaces(first, mut second) = TwoNamespaces::default();
    let (dialler, id) = (first.link.dialler(), second.address.id);
    // The relay is full long before the last of these.
    (0..2000).for_each(|_| dialler.ring_bell(id));
    second.attend();
    assert!(second.listener.take_wake_up() && !second.listener.take_wake_up() && !dialler.is_gone(id));
    assert!(dialler.greet(&second.address, &first.address, None).unwrap());
    assert!(matches!(second.attend().next_notice(), Some(Notice::Failed(0, _))));
    let address = second.address.clone();
    drop(second);
    assert!(dialler.is_gone(id));
    assert_eq!(dialler.greet(&address, &first.address, None).unwrap_err().status(), Status::PeerLost);
}

#[test]
fn an_answer_that_finds_no_room_is_sent_later() {
    let common = Common::new();
    let (mut first, mut second) = (common.end(), common.end());
    assert!(first.link.reaches(&second.address).unwrap() && second.link.reaches(&first.address).unwrap());
    // A relay that is full of wake-ups takes no answer.
    let others = second.link.dialler().others.clone();
    while send_with_file(others.get().unwrap().own_relay(), [&[0]], None).is_ok() {}
    (_, _) = (first.attend(), second.attend());
    assert!(first.link.needs_maintenance() && !second.link.greet(0, &first.address).unwrap());
    first.link.review();
    second.attend();
    assert!(common.names() == 0 && second.link.greet(0, &first.address).unwrap());
}

#[test]
fn a_peer_that_never_comes_is_given_up() {
    let common = Common::new();
    let (mut first, second) = (common.end(), common.end());
    first.link.reaches(&second.address).unwrap();
    (0..first.link.longest_search).for_each(|_| first.link.review());
    assert!(first.link.needs_maintenance() && common.names() == 1 && first.link.next_notice().is_none());
    first.link.review();
    assert!(!first.link.needs_maintenance() && common.names() == 0);
    assert!(matches!(first.link.next_notice(), Some(Notice::Warning(text)) if text.contains("grace_ms")));
    assert_eq!(first.link.greet(0, &second.address).unwrap_err().status(), Status::PeerLost);
}

#[test]
fn only_old_dead_sockets_of_ours_are_swept() {
    let common = Common::new();
    let [dead, young, foreign, plain] =
        ["ferrule-0000000000000001", "ferrule-0000000000000002", "ferrule-proxy", "ferrule-0000000000000003"]
            .map(|name| common.0.join(name));
    [&dead, &young, &foreign].into_iter().for_each(|path| drop(UnixListener::bind(path).unwrap()));
    std::fs::write(&plain, "").unwrap();
    let age = |path: &PathBuf| {
        let times = Timestamps { last_access: Timespec::default(), last_modification: Timespec::default() };
        utimensat(CWD, path, &times, AtFlags::empty()).unwrap();
    };
    let (mut first, mut second, absent) = (common.end(), common.end(), common.end().address);
    let alive = common.0.join(format!("ferrule-{:016x}", first.address.id));
    first.link.reaches(&absent).unwrap();
    [&dead, &foreign, &plain, &alive].into_iter().for_each(age);
    second.link.reaches(&absent).unwrap();
    assert_eq!([dead, young, foreign, plain, alive].map(|path| path.exists()), [false, true, true, true, true]);
}
