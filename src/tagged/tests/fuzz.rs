//! Tagged messages of every protocol, whose fragments are damaged on the way.

use super::*;
use crate::base::fuzz;

const SIZES: [usize; 8] = [0, 8, 41, 300, 3000, 9000, 40_000, LONGEST];
const LONGEST: usize = 100_000;
const GUARD: usize = 64;

#[test]
fn fuzz_tagged_messages() {
    let (data, memory) = (Span::leak(&[7; LONGEST]), Span::leak(&[0; LONGEST + GUARD]));
    let limits = "short_limit=1k isend_eager_limit=10k";
    let settings = ["", "unexpected_limit=16k", "single_copy_sends=on single_copy_min=1k"];
    let settings = settings.map(|more| format!("{limits} {more}"));
    let mut statuses = Vec::new();
    fuzz::run(5000, |input| {
        let (mut ends, mut requests) = (pair(&settings[input.below(3)]), Vec::new());
        while !input.is_empty() {
            let (which, tag) = (input.below(2), input.below(2) as u64);
            let end = &mut ends[which];
            let (pattern, len) = (Pattern::new(Tag([tag, 0]), 0, 0, Some(end.peer)), input.pick(&SIZES));
            let started = match input.below(12) {
                0..3 => {
                    let (data, is_synchronous) = (data.take(len).into(), input.below(4) == 3);
                    let message = Message {
                        to: end.peer,
                        tag: Tag([tag, 0]),
                        data,
                        is_synchronous,
                        wants_receipt: input.below(4) == 3,
                        is_blocking: false,
                    };
                    end.tagged.send(&mut end.transport, message, OWNER).ok()
                }
                3..6 => {
                    let room = memory.take(LONGEST).skip(LONGEST - len);
                    let buffer = if len == 3000 && input.flag() { with_gaps(room, 5) } else { room.into() };
                    end.tagged.receive(&mut end.transport, pattern, buffer, OWNER).ok()
                }
                step => {
                    match step {
                        6 => end.transport.link.tamper(input),
                        7 if len == 0 => end.tagged.discard(&mut end.transport, &pattern),
                        7 if len == 41 => end.tagged.refuse(&mut end.transport, &pattern),
                        7 if len == 8 => end.wait_in_vain(),
                        _ => _ = end.poll(),
                    }
                    None
                }
            };
            requests.extend(started.map(|started| (which, end.id(started))));
        }
        settle(&mut ends);
        // A request whose fragments were lost, or that has no match, ends only with its peer.
        ends.iter_mut().for_each(|end| end.transport.fail_peer(0, &Status::PeerLost.into()));
        settle(&mut ends);
        for (which, id) in requests {
            let status = ends[which].status(id).expect("every request ends");
            statuses.extend((!statuses.contains(&status)).then_some(status));
        }
        assert_eq!(memory.skip(LONGEST).to_vec(), [0; GUARD]);
    });
    assert!([Status::Ok, Status::Truncated, Status::PeerLost].iter().all(|end| statuses.contains(end)), "{statuses:?}");
}
