//! Puts of which the target fetches a half.

use super::*;
use crate::link::Lane;

const FETCH: u16 = 6;

/// A rig whose race has found that sharing is fastest, for puts of about `len` bytes.
fn sharing(capacity: usize, size: usize, len: usize) -> Rig {
    let mut rig = Rig::new(capacity);
    rig.memory = Span::leak(&vec![0; size]);
    rig.memory.start().expose_provenance();
    rig.region = rig.target.register(USER, rig.memory, 0xf, None);
    rig.origin.link.direct_from = Some(1);
    rig.origin.peers[rig.to.index()].work().origin.prefer_sharing(len);
    rig
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed) % 251) as u8).collect()
}

fn asks_to_fetch(rig: &Rig) -> bool {
    rig.origin.link.outgoing.borrow()[Lane::OneSided as usize].front().is_some_and(|(tag, _)| *tag == FETCH)
}

#[test]
fn each_end_copies_a_half_and_it_completes_only_after_both() {
    for len in [16 << 10, 33_333, (17 << 20) + 5] {
        let (mut rig, data) = (sharing(8, len + 16, len), pattern(len, 1));
        rig.target.link.fetches = true;
        rig.submit(0, Action::Put, Span::leak(&data), 7, false);
        rig.poll_origin();
        assert!(asks_to_fetch(&rig) && rig.completed.borrow().is_empty());
        rig.settle();
        assert_eq!(*rig.completed.borrow(), [(0, Status::Ok)]);
        assert!(rig.memory.to_vec() == [&[0; 7], &data[..], &[0; 9]].concat());
        let [here, there] = [&rig.origin, &rig.target].map(|end| end.counters.single_copy_bytes as usize);
        assert!(here + there == len && here.abs_diff(there) < 512, "{here} and {there}");
    }
}

#[test]
fn a_half_that_the_target_cannot_fetch_is_copied_by_the_origin_and_none_is_offered_again() {
    let (mut rig, data) = (sharing(8, REGION, REGION), pattern(REGION, 2));
    rig.submit(0, Action::Put, Span::leak(&data), 0, false);
    assert!(asks_to_fetch(&rig));
    rig.settle();
    assert_eq!((rig.completed.take(), rig.origin.counters.single_copy_bytes), (vec![(0, Status::Ok)], REGION as u64));
    assert!(rig.memory.to_vec() == data);
    for serial in 1..100 {
        rig.submit(serial, Action::Put, Span::leak(&data), 0, false);
        assert!(!asks_to_fetch(&rig));
        rig.settle();
    }
}

#[test]
fn nothing_is_fetched_into_a_region_that_has_ended() {
    let mut rig = sharing(8, REGION, REGION);
    rig.target.link.fetches = true;
    rig.submit(0, Action::Put, Span::leak(&[1; REGION]), 0, false);
    rig.target.deregister(rig.region.key).unwrap();
    rig.settle();
    assert_eq!(*rig.completed.borrow(), [(0, Status::OutOfRange)]);
    assert_eq!(rig.memory.take(REGION / 4).to_vec(), [0; REGION / 4]);
}

#[test]
fn a_poll_copies_one_slice_at_most() {
    const LEN: usize = 24 << 20;
    let mut rig = sharing(8, LEN, LEN);
    rig.target.link.fetches = true;
    rig.submit(0, Action::Put, Span::leak(&vec![1; LEN]), 0, false);
    assert!(rig.origin.counters.single_copy_bytes <= 4 << 20);
    while rig.poll_origin() > 0 {}
    rig.target.advance();
    assert!((1..=4 << 20).contains(&rig.target.counters.single_copy_bytes));
}

#[test]
fn an_ordered_one_lands_after_what_came_before_and_holds_up_an_ordered_get() {
    let (mut rig, read) = (sharing(8, REGION, REGION), Span::leak(&[0; REGION]));
    rig.target.link.fetches = true;
    rig.submit(0, add(1), Span::EMPTY, REGION - 8, false);
    rig.submit(1, Action::Put, Span::leak(&[7; REGION]), 0, true);
    rig.submit(2, Action::Get, read, 0, true);
    rig.settle();
    assert!(rig.target.counters.single_copy_bytes > 0);
    assert!(rig.memory.to_vec() == [7; REGION] && read.to_vec() == [7; REGION]);
}

#[test]
fn a_half_that_is_sent_anew_does_not_take_the_refusal_of_another_put() {
    let mut rig = sharing(1, REGION, REGION);
    rig.submit(0, Action::Put, Span::leak(&[1; 16 << 10]), 0, false);
    rig.origin.link.direct_from = None;
    rig.region = rig.target.register(USER, rig.memory, 0xf, None);
    rig.target.deregister(rig.region.key).unwrap();
    rig.origin.link.capacity = 2;
    rig.submit(1, Action::Put, Span::leak(&[2; REGION]), 0, false);
    rig.settle();
    assert_eq!(*rig.completed.borrow(), [(0, Status::Ok), (1, Status::OutOfRange)]);
}

proptest! {
    #![proptest_config(crate::base::seeded(200))]

    #[test]
    fn they_mix_with_other_operations_while_either_end_loses_single_copy(
        capacity in 1..4usize,
        steps in prop::collection::vec((0..8u8, 16usize << 10..REGION, any::<bool>()), 1..30),
    ) {
        let mut rig = sharing(capacity, 30 * REGION + 8, REGION);
        let (mut model, mut submitted, mut results) = (vec![0; 30 * REGION + 8], Vec::new(), Vec::new());
        for (serial, (step, len, flag)) in steps.into_iter().enumerate() {
            match step {
                0 | 1 => {
                    let (offset, data) = (8 + serial * REGION, pattern(len, serial));
                    model[offset..offset + len].copy_from_slice(&data);
                    rig.submit(serial, Action::Put, Span::leak(&data), offset, flag && step == 1);
                }
                2 => {
                    results.push(Span::leak(&[9; 8]));
                    model[0] += 1;
                    rig.submit(serial, add(1), results[results.len() - 1], 0, false);
                }
                3 => rig.target.link.fetches = flag,
                4 => rig.origin.link.direct_from = Some(if flag { 1 } else { usize::MAX }),
                5 => _ = rig.poll_origin(),
                _ => _ = rig.target.advance(),
            }
            submitted.extend((step <= 2).then_some((serial, Status::Ok)));
        }
        rig.settle();
        rig.completed.borrow_mut().sort_by_key(|(serial, _)| *serial);
        prop_assert_eq!(&*rig.completed.borrow(), &submitted);
        prop_assert!(rig.memory.to_vec() == model && rig.origin.busy.is_empty());
        prop_assert!(results.iter().zip(0u64..).all(|(result, before)| result.read() == Some(before.to_le_bytes())));
    }
}
