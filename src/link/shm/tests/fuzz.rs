//! A peer that damages its greeting, or the words that it shares with this engine.

use super::*;
use crate::base::fuzz::{self, Input};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::link::{LARGEST_ONE_SIDED_FRAGMENT, TAGS};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::sync::atomic::Ordering::Relaxed;

/// Takes a lane's next fragments as the transport would, and returns how many there were.
fn receive(link: &mut ShmLink, lane: Lane) -> usize {
    let Some(first) = link.has_fragment(lane).then(|| link.receive(lane)).flatten() else { return 0 };
    let mut run = Run::from_iter([first.data]);
    link.receive_alike(lane, first.tag, &mut run);
    for data in &run {
        assert!(usize::from(first.tag) < TAGS);
        std::hint::black_box((data.read_words::<2>(), data.skip(data.len().saturating_sub(8)).to_vec()));
    }
    link.release(lane);
    run.len()
}

/// Damages a word of a segment that both ends can write: in its mailbox, its first pair, or a slot's header.
fn scribble(link: &ShmLink, input: &mut Input<'_>) {
    let (pair, lane) = (PairLines::numbered(0).unwrap(), input.pick(&LANES));
    let offset = match input.below(4) {
        0 => 8 * input.below(40) as u32,
        1 => pair.extent().start + input.pick(&[0, 3 * ring::LINE, 3 * ring::LINE + 8]),
        _ => {
            let rings = [pair.short_ring(lane), pair.private_ring(lane, 0)];
            let slots =
                rings.into_iter().flat_map(|ring| (0..ring.slots).map(move |at| ring.first_slot + at * ring::LINE));
            // The slots that were written last are those that are likely to be unread.
            let written = slots.filter(|&slot| link.mailbox.segment().u64_at(slot).load(Relaxed) != 0);
            written.rev().nth(input.below(3)).unwrap_or(rings[0].first_slot)
        }
    };
    let word = link.mailbox.segment().u64_at(offset);
    let mut bytes = word.load(Relaxed).to_le_bytes().to_vec();
    input.damage(&mut bytes);
    bytes.resize(8, 0);
    word.store(u64::from_le_bytes(bytes.try_into().unwrap()), Relaxed);
}

#[test]
fn fuzz_shared_memory_rings() {
    let (mut received, mut failures) = (0, 0);
    fuzz::run(1500, |input| {
        let (mut ends, mut now) = ([Budget::DEFAULT, TINY].map(End::new), Duration::ZERO);
        let addresses = ends.each_ref().map(|end| end.address.clone());
        assert!(ends[0].link.greet(0, &addresses[1]).unwrap());
        ends.iter_mut().rev().for_each(|end| _ = end.attend());
        while !input.is_empty() {
            let (which, lane) = (input.below(2), input.pick(&LANES));
            let link = &mut ends[which].link;
            match input.below(16) {
                0..7 => {
                    let longest = [LARGEST_FRAGMENT, LARGEST_ONE_SIDED_FRAGMENT][lane as usize];
                    let len = input.pick(&[0, 16, 56, 200, 2000, 9000, longest]);
                    link.expect_to_send(0, lane, len);
                    link.send(Destination { peer: 0, address: &addresses[1 - which], lane }, 1, len, drop).unwrap();
                }
                7..11 => received += receive(link, lane),
                11 => scribble(link, input),
                12 => link.use_idle_moment(),
                13 => link.wake_on_room(0, lane, Waiter::Sleeper),
                14 => _ = (link.next_message_tag(), link.prepare_to_sleep()),
                _ => {
                    now += REVIEW_INTERVAL;
                    link.maintain(now);
                    // The transport stops sending to a peer that has failed or closed.
                    if link.next_notice().is_some() {
                        return failures += 1;
                    }
                }
            }
        }
    });
    assert!(received > 1000 && failures > 10, "{received} and {failures}");
}

#[test]
fn fuzz_shared_memory_greetings() {
    let (TwoEngines(caller, mut callee), mut admitted) = (<TwoEngines>::default(), 0);
    let files = [caller.link.sender.backing().as_fd(), caller.link.ticker.as_fd()];
    fuzz::run(500, |input| {
        let (token, mut rest) = (callee.address.token, [&[0; 4][..], &caller.address.encode()].concat());
        input.damage(&mut rest);
        let mut greeting = [&token[..], &rest].concat();
        if input.flag() {
            input.damage(&mut greeting);
        }
        let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files: Vec<_> = (0..input.pick(&[1, 1, 0, 2, 8])).map(|_| input.pick(&files)).collect();
        control.push(SendAncillaryMessage::ScmRights(&files));
        let socket = caller.link.dialler.connect(callee.address.id).unwrap();
        net::sendmsg(&socket, &[std::io::IoSlice::new(&greeting)], &mut control, SendFlags::NOSIGNAL).unwrap();
        drop(socket);
        if let Some(taken) = callee.listener.next_greeting().unwrap() {
            assert!(greeting.starts_with(&token) && taken.from == caller.address);
            let mut link = open(&callee.address, TINY);
            // The caller is not greeted in turn, as nothing here would empty its socket's queue.
            link.entry(0, &caller.address).is_greeted = true;
            admitted += usize::from(link.admit(0, taken).is_ok());
            assert_eq!(LANES.map(|lane| receive(&mut link, lane)), [0; 2]);
        }
    });
    assert!(admitted > 5, "{admitted}");
}
