//! Operations, locks and signals whose fragments are damaged on the way.

use super::*;
use crate::base::fuzz;

const ROOM: usize = 30_000;
const GUARD: [u8; 64] = [0xa5; 64];

#[test]
fn fuzz_window_fragments() {
    let areas @ [memory, local] = [(); 2].map(|()| Span::leak(&[&GUARD[..], &[0; ROOM], &GUARD].concat()));
    let (memory, local, mut refusals) = (memory.skip(GUARD.len()).take(ROOM), local.skip(GUARD.len()).take(ROOM), 0);
    let wide = |op| Reduction { op, element: Element { kind: Kind::Float, size: 8, number: 0 } };
    let actions = [
        Action::Put,
        Action::Get,
        Action::Accumulate(SUM),
        Action::FetchAccumulate(wide(Op::Max)),
        Action::CompareSwap,
    ];
    fuzz::run(1500, |input| {
        let is_dynamic = input.flag();
        let (mut ends, mut requests) = (pair(1 + input.below(4), memory, is_dynamic), Vec::new());
        while !input.is_empty() {
            let end = &mut ends[input.below(2)];
            match input.below(12) {
                0..3 => _ = end.poll(),
                3 => end.transport.link.tamper(input),
                4 => {
                    _ = end
                        .view()
                        .lock(1, Some(input.pick(&[Lock::Shared, Lock::Exclusive])))
                        .and_then(|()| end.view().await_near_lock(1))
                }
                5 => _ = end.view().unlock(1),
                6 => _ = end.view().fence(false).and_then(|()| end.view().pass_barrier()),
                _ => {
                    let (offset, shape, _) = random_shape(&mut Rng::with_seed(input.below(256) as u64), ROOM);
                    let displacement = (offset + usize::from(is_dynamic) * memory.start().addr()) as isize;
                    requests
                        .extend(ends[0].issue(input.pick(&actions), displacement, shape, [local; 2]).ok().flatten());
                }
            }
        }
        settle(&mut ends);
        refusals += ends.iter().filter(|end| end.transport.counters.peers_lost > 0).count();
        // A request whose reply was lost ends only with its peer.
        ends[0].transport.fail_peer(0, &Status::PeerLost.into());
        ends[0].windows.attend();
        ends[0].windows.next_search = Duration::ZERO;
        settle(&mut ends);
        assert!(requests.into_iter().all(has_ended));
        for guard in areas.map(|area| [area, area.skip(GUARD.len() + ROOM)]).concat() {
            assert_eq!(guard.take(GUARD.len()).to_vec(), GUARD);
        }
    });
    assert!(refusals > 50, "{refusals}");
}
