//! A peer whose hello, listing and frames are damaged, and arrive in pieces of any size.

use super::*;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::storage::Storage;
use crate::link::TAGS;
use crate::link::tcp::wire::Frame;

#[test]
fn fuzz_tcp_streams() {
    let (own, mut delivered, mut refused) = (End::deaf("").address, 0, 0);
    crate::base::fuzz::run(400, |input| {
        let (mut end, lane, mut listing) =
            (End::new(""), input.pick(&LANES), own.tcp_listing().repeat(input.below(20)));
        input.damage(&mut listing);
        listing.truncate(255);
        let caller = own.with_only_tcp(&listing);
        // This only ranks the addresses. Nothing is ever sent, so the link calls none of them.
        assert!(end.link.routes_to(&caller).map_or(true, |routes| !routes.is_empty()));
        let mut pieces = vec![Hello::encode(&end.address, lane, &caller.encode())];
        for _ in 0..input.below(8) {
            let (tag, len) = (input.below(TAGS) as u16, input.pick(&[1, 20, 5000]) + input.below(9));
            let choices = [(Frame::Fragment { tag, len }, len.next_multiple_of(8)), (Frame::Stream { tag, len }, len)];
            let (frame, len) = if input.below(16) == 0 { (Frame::Goodbye, 0) } else { input.pick(&choices) };
            pieces.push([&frame.encode()[..], &vec![7; len]].concat());
        }
        for _ in 0..input.below(3) {
            let at = input.below(pieces.len());
            input.damage(&mut pieces[at]);
        }
        let (mut stream, bytes, room) = (end.visit(), pieces.concat(), Storage::new(9000));
        let (mut rest, mut taken) = (&bytes[..], 0);
        let mut take_all = |end: &mut End, room: Span| {
            while let Some(Fragment { peer: 0, tag, data }) = end.attend().link.receive(lane) {
                assert!(
                    usize::from(tag) < TAGS && data.len() <= LARGEST_FRAGMENT && data.start().addr().is_multiple_of(8)
                );
                taken += data.to_vec().len() + end.link.receive_stream(0, room);
                end.link.release(lane);
                delivered += 1;
            }
        };
        stream.set_nodelay(true).unwrap();
        while let Ok(count @ 1..) = stream.write(&rest[..rest.len().min(input.pick(&[usize::MAX, 3, 50, 4000]))]) {
            rest = &rest[count..];
            take_all(&mut end, room.span().take(input.pick(&[0, 5, 9000])));
        }
        // However the stream went, its end leaves nothing behind.
        let _ = stream.shutdown(std::net::Shutdown::Write);
        until(|| {
            take_all(&mut end, room.span());
            !end.link.knows(0)
        });
        assert!(taken <= bytes.len());
        refused += usize::from(matches!(&end.end, Some(Err(error)) if error.status() == Status::Protocol));
    });
    assert!(delivered > 200 && refused > 20, "{delivered} {refused}");
}
