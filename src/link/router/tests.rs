use super::*;
use crate::base::error::Status;
use crate::link::address::tests::example;
use crate::link::{Destination, Messaging};
use crate::transport::tests::fake_link::{FakeLink, Queues};
use std::convert::Infallible;

impl Routable for FakeLink {
    type Receipt = Infallible;

    fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment> {
        self.receive(Lane::Messages).filter(|fragment| is_wanted(fragment.tag))
    }

    fn set_neighbours(&mut self, count: usize) {
        self.capacity = count;
    }
}

/// Peer 0 is on this host, and each other one has a host to itself.
fn address(id: u64) -> Address {
    Address { place: Place { boot: id, ..example(id).place }, ..example(id) }
}

/// The link at each index reaches the peers up to that index. Also gives each one's outgoing and incoming queues.
fn three_links() -> (impl Routable, [(Queues, Queues); 3]) {
    let links = [0, 1, 2].map(|last| FakeLink { capacity: 9, last_reached: Some(last), ..FakeLink::default() });
    let queues = links.each_ref().map(|link| (link.outgoing.clone(), link.incoming.clone()));
    let [first, second, third] = links;
    let two = Router::new(first, Ok(second), &address(0));
    (Router::new(two, Ok(third), &address(0)), queues)
}

fn add_and_send(router: &mut impl Routable, peer: PeerIndex, id: u64) {
    assert!(router.reaches(&address(id)).unwrap());
    router.condense(peer, &[]);
    assert!(
        router.send(Destination { peer, address: &address(id), lane: Lane::Messages }, id as u16, 0, drop).unwrap()
    );
}

#[test]
fn each_peer_goes_to_the_first_of_three_links_that_reaches_it() {
    let (mut router, queues) = three_links();
    // Indices are used again for peers of other links.
    for (peer, id) in [(0, 2), (1, 1), (2, 0), (0, 1), (1, 2), (1, 0)] {
        add_and_send(&mut router, peer, id);
    }
    let sent = queues.map(|(outgoing, _)| Vec::from_iter(outgoing.borrow()[0].iter().map(|&(tag, _)| tag)));
    assert_eq!(sent, [[0, 0], [1, 1], [2, 2]]);
    assert_eq!(router.reaches(&address(3)).unwrap_err().status(), Status::Unreachable);
}

#[test]
fn none_of_three_links_starves_another() {
    let (mut router, queues) = three_links();
    for (id, (_, incoming)) in queues.iter().enumerate() {
        add_and_send(&mut router, id, id as u64);
        assert!(matches!(router.poll_for_single(), Polled::NoChores));
        incoming.borrow_mut()[Lane::OneSided as usize].push_back((0, Vec::new()));
        assert!(matches!(router.poll_for_single(), Polled::Chores));
        incoming.borrow_mut()[Lane::OneSided as usize].clear();
        incoming.borrow_mut()[Lane::Messages as usize].extend(vec![(id as u16, Vec::new()); 4]);
    }
    let next =
        || router.receive(Lane::Messages).map(|fragment| fragment.tag).inspect(|_| router.release(Lane::Messages));
    let tags: Vec<_> = std::iter::from_fn(next).collect();
    assert!(tags.len() == 12 && (0..3).all(|id| tags[..4].contains(&id)), "{tags:?}");
}

#[test]
fn the_second_link_learns_how_many_engines_share_this_host() {
    let mut router = Router::new(FakeLink::default(), Ok(FakeLink::default()), &example(1));
    for peer in [example(1), example(2), example(3), example(2), address(4)] {
        assert!(router.reaches(&peer).unwrap());
    }
    assert_eq!(router.second().unwrap().capacity, 3);
}
