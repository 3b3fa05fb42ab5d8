//! The link as a whole, over loopback and with no service thread.

mod fuzz;

use super::wire::{BANNER_BYTES, Hello, Listing};
use super::*;
use crate::base::error::Status;
use crate::base::settings::Settings;
use crate::link::conformance::{Pair, conformance};
use crate::link::{LANES, Lifecycle};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

const LIMIT: Duration = Duration::from_secs(30);

fn until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + LIMIT;
    while !condition() {
        assert!(Instant::now() < deadline);
        std::thread::yield_now();
    }
}

/// It knows its one peer as peer 0.
struct End {
    link: TcpLink,
    address: Address,
    /// How the peer has ended: `Ok` if it has finalized.
    end: Option<Result<()>>,
    is_hospitable: bool,
}

impl End {
    fn deaf(settings: &str) -> Self {
        let config = Config::read(&Settings::parse(&format!("tcp_if_include=lo {settings}")).unwrap()).unwrap();
        let mut address = Address::generate().unwrap();
        Self { link: TcpLink::open(config, 1, &mut address).unwrap(), address, end: None, is_hospitable: true }
    }

    fn new(settings: &str) -> Self {
        let mut end = Self::deaf(settings);
        end.link.listen().unwrap();
        end
    }

    /// Does the service thread's part, and the transport's.
    fn attend(&mut self) -> &mut Self {
        self.link.maintain(Duration::ZERO);
        while let Some(notice) = self.link.next_notice() {
            match notice {
                Notice::Caller(address) => self.link.answer(0, self.is_hospitable.then_some(&*address)),
                Notice::Closed(0) => assert!(self.end.replace(Ok(())).is_none()),
                Notice::Failed(0, error) => assert!(self.end.replace(Err(error)).is_none()),
                notice => assert!(matches!(notice, Notice::Forgotten(0))),
            }
        }
        self
    }

    fn send(&mut self, address: &Address, lane: Lane, bytes: &[u8]) -> bool {
        self.link
            .send(Destination { peer: 0, address, lane }, 1, bytes.len(), |room| _ = room.append_bytes(bytes))
            .unwrap()
    }

    fn take(&mut self, lane: Lane) -> Option<Vec<u8>> {
        self.link.receive(lane).map(|fragment| fragment.data.to_vec()).inspect(|_| self.link.release(lane))
    }

    fn failure(&self) -> String {
        self.end.clone().unwrap().unwrap_err().to_string()
    }

    fn would_wake_within(&self, time: Duration) -> bool {
        let limit = Timespec::try_from(time).unwrap();
        rustix::event::poll(&mut [PollFd::new(&self.link.alarm.set, PollFlags::IN)], Some(&limit)).unwrap() == 1
    }

    /// Connects as a stranger would, and reads the banner.
    fn visit(&mut self) -> TcpStream {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.link.door.port)).unwrap();
        stream.set_nonblocking(true).unwrap();
        until(|| (self.attend(), stream.peek(&mut [0]).is_ok()).1);
        stream.read_exact(&mut [0; BANNER_BYTES]).unwrap();
        stream
    }
}

struct Two(End, End);

impl Two {
    fn new() -> Self {
        Self(End::new(""), End::new(""))
    }

    fn send(&mut self, lane: Lane, bytes: &[u8]) -> bool {
        self.0.send(&self.1.address, lane, bytes)
    }

    fn until(&mut self, mut condition: impl FnMut(&mut End, &mut End) -> bool) {
        until(|| condition(self.0.attend(), self.1.attend()));
    }

    fn take(&mut self, lane: Lane) -> Vec<u8> {
        self.until(|_, receiver| receiver.link.has_fragment(lane));
        self.1.take(lane).unwrap()
    }
}

/// Both lanes are connected.
impl Default for Two {
    fn default() -> Self {
        let mut two = Self::new();
        LANES.into_iter().for_each(|lane| assert!(two.send(lane, b"hello") && two.take(lane) == b"hello"));
        two
    }
}

impl Pair for Two {
    type Link = TcpLink;

    fn sender(&mut self) -> (&mut TcpLink, &Address) {
        (&mut self.0.link, &self.1.address)
    }

    /// Waits until each lane has a fragment, or nothing on its way.
    fn receiver(&mut self) -> &mut TcpLink {
        self.until(|sender, receiver| {
            let channels = std::iter::zip(&sender.link.peers[0].channels, &receiver.link.peers[0].channels);
            channels.into_iter().all(|(from, to)| to.is_ready || from.outbox.accepted == to.inbox.arrived)
        });
        &mut self.1.link
    }
}

conformance!(two_engines, Two);

#[test]
fn calls_that_cross_end_as_one_connection_in_every_order() {
    for seed in 0..60 {
        let (mut two, mut random) = (Two::new(), fastrand::Rng::with_seed(seed));
        let addresses = [two.1.address.clone(), two.0.address.clone()];
        let mut have_sent = [false; 2];
        until(|| {
            let which = random.usize(..2);
            let end = if which == 0 { &mut two.0 } else { &mut two.1 };
            if !std::mem::replace(&mut have_sent[which], true) {
                assert!(end.send(&addresses[which], Lane::Messages, &[which as u8]));
            } else {
                end.attend();
            }
            two.0.link.has_fragment(Lane::Messages) && two.1.link.has_fragment(Lane::Messages)
        });
        for (end, expected) in [(&mut two.0, 1), (&mut two.1, 0)] {
            assert_eq!((end.take(Lane::Messages), end.link.counters.tcp_connections_made), (Some(vec![expected]), 1));
        }
    }
}

#[test]
fn a_port_refuses_callers_until_a_peer_may_need_it_and_they_try_again() {
    let mut two = Two(End::new(""), End::deaf(""));
    assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, two.1.link.door.port)).is_err());
    assert!(two.send(Lane::Messages, b"early"));
    assert!(two.1.link.reaches(&two.0.address).unwrap());
    assert_eq!(two.take(Lane::Messages), b"early");
}

#[test]
fn a_caller_without_the_token_is_dropped_and_silent_ones_keep_no_peer_out() {
    let mut two = Two::new();
    let guess = Address { token: [0; 16], ..two.1.address.clone() };
    let mut stranger = two.1.visit();
    stranger.write_all(&Hello::encode(&guess, Lane::Messages, &two.0.address.encode())).unwrap();
    two.until(|_, _| {
        stranger.read(&mut [0]).map_or_else(|error| error.kind() != std::io::ErrorKind::WouldBlock, |count| count == 0)
    });
    assert!(!two.1.link.knows(0));
    let _silent =
        Vec::from_iter((0..70).map(|_| TcpStream::connect((Ipv4Addr::LOCALHOST, two.1.link.door.port)).unwrap()));
    assert!(two.send(Lane::Messages, b"real") && two.take(Lane::Messages) == b"real");
}

#[test]
fn whatever_else_has_the_port_never_sees_the_token_and_is_named() {
    let (mut caller, other) =
        (End::new("connect_timeout_ms=300"), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let listing = Listing { stack: 1, port: other.local_addr().unwrap().port(), addresses: Vec::new() };
    let address = Address::generate().unwrap().with_only_tcp(&listing.encode());
    assert!(caller.send(&address, Lane::Messages, b"secret"));
    let mut stream = other.accept().unwrap().0;
    stream.write_all(&wire::banner(!address.id)).unwrap();
    until(|| caller.attend().end.is_some());
    assert!(caller.failure().contains("something else answers there"), "{}", caller.failure());
    assert!(!matches!(stream.read(&mut [0]), Ok(1)));
}

#[test]
fn a_peer_that_has_given_up_says_so() {
    let mut two = Two::new();
    two.1.is_hospitable = false;
    assert!(two.send(Lane::Messages, b""));
    two.until(|caller, _| caller.end.is_some());
    assert!(two.0.failure().contains("it refused to connect"));

    let mut two = Two::default();
    assert!(two.send(Lane::Messages, b"in hand") && two.send(Lane::Messages, b"dropped"));
    let fragment = two.receiver().receive(Lane::Messages).unwrap();
    two.1.link.give_up(0, &two.0.address);
    two.until(|sender, _| sender.end.is_some());
    assert!(two.0.failure().contains("has given up") && fragment.data.to_vec() == b"in hand" && two.1.link.knows(0));
    two.1.link.release(Lane::Messages);
    assert!(!two.1.attend().link.knows(0) && two.1.take(Lane::Messages).is_none());
}

#[test]
fn an_end_is_reported_after_all_that_was_sent_and_a_death_differs_from_a_goodbye() {
    for finalizes in [true, false] {
        let mut two = Two::default();
        (0..40).for_each(|serial| assert!(two.send(Lane::Messages, &[serial; 100])));
        // The sender has not read this when it closes.
        assert!(two.1.send(&two.0.address, Lane::OneSided, b"unread"));
        let is_acknowledged = |end: &End| end.link.peers[0].channels[0].socket().unwrap().is_acknowledged();
        until(|| if finalizes { two.0.link.leave() } else { is_acknowledged(two.0.attend()) });
        let Two(sender, mut receiver) = two;
        drop(sender);
        for serial in 0..40 {
            until(|| receiver.attend().link.holds_message_from(0));
            assert!(receiver.end.is_none() && receiver.take(Lane::Messages).unwrap() == [serial; 100]);
        }
        until(|| receiver.attend().end.is_some());
        assert_eq!(receiver.end.unwrap().err().map(|error| error.status()), (!finalizes).then_some(Status::PeerLost));
    }
}

#[test]
fn two_ends_with_full_buffers_both_leave() {
    let mut two = Two::default();
    while two.send(Lane::Messages, &[0; 60_000]) | two.1.send(&two.0.address, Lane::Messages, &[0; 60_000]) {}
    two.until(|one, other| one.link.leave() & other.link.leave());
}

#[test]
fn a_burst_takes_three_writes_and_its_end_does_not_wait_for_the_host() {
    let mut two = Two::default();
    two.0.link.config.burst_gap = LIMIT;
    two.0.link.poll();
    let before = two.0.link.counters.tcp_writes;
    (0..100).for_each(|serial| assert!(two.send(Lane::Messages, &[serial])));
    assert!(two.0.link.counters.tcp_writes == before + 2 && two.0.would_wake_within(LIMIT));
    (0..100).for_each(|serial| assert_eq!(two.take(Lane::Messages), [serial]));
    assert_eq!(two.0.link.counters.tcp_writes, before + 3);
}

#[test]
fn a_burst_of_streams_is_corked_until_the_service_thread_or_a_poll_comes() {
    let mut two = Two::default();
    two.0.link.config.burst_gap = LIMIT;
    let is_corked = |end: &End| {
        rustix::net::sockopt::tcp_cork(end.link.peers[0].channels[Lane::Messages as usize].socket().unwrap()).unwrap()
    };
    let endings: [fn(&mut End); 2] = [|end| _ = end.link.poll(), |end| _ = end.attend()];
    for end_it in endings {
        two.0.link.poll();
        let corks = [(); 4].map(|()| (two.0.link.send_stream(0, 2, Span::leak(&[7; 100])), is_corked(&two.0)));
        assert_eq!(corks, [(100, false), (100, false), (100, true), (100, true)]);
        assert!(two.0.would_wake_within(LIMIT));
        end_it(&mut two.0);
        assert!(!is_corked(&two.0));
    }
}

#[test]
fn streams_arrive_whole_and_mostly_in_place_between_aligned_fragments() {
    let (mut two, data) = (Two::default(), Vec::from_iter((0..9_000_001u32).map(|at| (at % 251) as u8)));
    let (source, target, mut sent, mut received) = (Span::leak(&data), Span::leak(&vec![0; data.len()]), 0, 0);
    let mut notes = 0;
    two.until(|sender, receiver| {
        // Each round fills the kernel's buffer, so that frames are cut.
        while sent < data.len()
            && let count @ 1.. = sender.link.send_stream(0, 2, source.skip(sent).take(300_003))
        {
            sent += count;
            notes += usize::from(sender.send(&receiver.address, Lane::Messages, b"note"));
        }
        while let Some(Fragment { tag, data, .. }) = receiver.link.receive(Lane::Messages) {
            assert!(data.start().addr().is_multiple_of(8) && (tag == 2 || data.to_vec() == b"note"));
            if tag == 2 {
                received += data.len() + receiver.link.receive_stream(0, target.skip(received).append(data));
            }
            notes -= usize::from(tag == 1);
            receiver.link.release(Lane::Messages);
        }
        received == data.len() && notes == 0
    });
    assert!(target.to_vec() == data);
    assert!([two.0, two.1].iter().all(|end| end.link.counters.tcp_bytes_in_place > data.len() as u64 / 4));
}

#[test]
fn an_arrival_wakes_the_service_thread_and_one_that_waits_for_the_host_does_not_keep_it_awake() {
    let mut two = Two::default();
    two.0.link.config.burst_gap = Duration::ZERO;
    for lane in [Lane::Messages, Lane::Messages, Lane::OneSided] {
        two.1.link.watch(lane == Lane::OneSided);
        assert!(two.send(lane, b"wake") && two.1.would_wake_within(LIMIT));
        two.1.attend();
    }
    // Timers that the handshake has set may still ring.
    until(|| {
        two.1.attend().link.watch(false);
        !two.1.would_wake_within(Duration::ZERO)
    });
    assert_eq!([Lane::Messages; 2].map(|lane| two.take(lane)), [b"wake"; 2]);
}

#[test]
fn a_range_without_a_free_port_is_named() {
    let first = End::new("");
    let settings = Settings::parse(&format!("tcp_if_include=lo tcp_ports={}", first.link.door.port)).unwrap();
    let second = TcpLink::open(Config::read(&settings).unwrap(), 1, &mut Address::generate().unwrap());
    assert!(second.err().unwrap().to_string().contains("is free (see tcp_ports)"));
}
