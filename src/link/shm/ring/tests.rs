//! The ring against a plain queue, and under loom.

use super::*;
use proptest::prelude::*;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};

const LARGEST: u32 = 512;
const SHORT: Geometry =
    Geometry { first_slot: 64, slots: 4, consumed: 0, largest: LARGEST_INLINE, area: Extent { start: 0, len: 0 } };
const PRIVATE: Geometry = Geometry {
    first_slot: 1024,
    slots: 16,
    largest: LARGEST,
    area: Extent { start: 2048, len: 2 * (LARGEST + LINE + REPORT_BYTES) },
    ..SHORT
};

#[derive(Default)]
struct Plain {
    headers: RefCell<HashMap<u32, u64>>,
    consumed: Cell<u32>,
}

impl Memory for Plain {
    fn header(&self, offset: u32, _: Ordering) -> u64 {
        self.headers.borrow().get(&offset).copied().unwrap_or(0)
    }

    fn set_header(&self, offset: u32, header: u64, _: Ordering) {
        self.headers.borrow_mut().insert(offset, header);
    }

    fn count(&self, _: u32, _: Ordering) -> u32 {
        self.consumed.get()
    }

    fn set_count(&self, _: u32, count: u32, _: Ordering) {
        self.consumed.set(count);
    }
}

#[test]
fn the_header_format_is_pinned() {
    let record = Record { tag: 0x123, len: 0x04_0506, offset: 0x07_0809 };
    assert_eq!(record.encode(1).to_le_bytes(), [0x47, 0x02, 0x06, 0x05, 0x04, 0x09, 0x08, 0x07]);
    assert_eq!(Record::decode(record.encode(1)), record);
}

#[test]
fn an_impossible_count_from_the_consumer_frees_nothing() {
    let (memory, mut producer) = (Plain::default(), Producer::new(PRIVATE));
    while let Some(offset) = producer.reserve(&memory, 1) {
        producer.publish(&memory, Record { tag: 0, len: 1, offset });
    }
    memory.consumed.set(PRIVATE.slots + 1);
    assert_eq!(producer.reserve(&memory, 1), None);
    memory.consumed.set(1);
    assert_eq!(producer.reserve(&memory, 1), Some(PRIVATE.first_slot + HEADER_BYTES));
}

proptest! {
    #![proptest_config(crate::base::seeded(300))]

    /// The counters start just short of wrapping round.
    #[test]
    fn fragments_come_in_order_across_moves_and_never_share_bytes(
        steps in prop::collection::vec((prop_oneof![0..=60u32, 0..=LARGEST], 0..2u16, 0..5u32, 0..30u8), 1..600),
    ) {
        let start = 0u32.wrapping_sub(2 * PRIVATE.slots);
        let memory = Plain { consumed: Cell::new(start), ..Plain::default() };
        let (position, limit) = (start, start + PRIVATE.slots);
        let mut producer = Producer { position, limit, consumed: start, has_followed: true, ..Producer::new(PRIVATE) };
        (producer.area.taken, producer.area.freed, producer.taken_by) = (start as u16, start as u16, [start as u16; MOST_SLOTS]);
        let mut consumer = Consumer { position, reported: start, ..Consumer::new(PRIVATE) };
        let mut queue: VecDeque<Record> = VecDeque::new();
        for (len, tag, choice, rare) in steps {
            let (ring, len) = (producer.ring, len.min(producer.ring.largest));
            if rare == 0 {
                let other = if ring == SHORT { PRIVATE } else { SHORT };
                producer.look_for_room(&memory);
                let has_moved = producer.move_to(&memory, other);
                prop_assert!(has_moved || !queue.is_empty(), "an empty queue can always move");
                queue.extend(has_moved.then_some(Record { tag: MOVE, len: 0, offset: other.first_slot }));
            } else if choice < 3 {
                let Some(offset) = producer.reserve(&memory, len) else {
                    prop_assert!(!queue.is_empty(), "an empty ring has room for anything");
                    continue;
                };
                let is_in_area = ring.area.start <= offset && offset + len <= ring.area.end();
                prop_assert!(offset.is_multiple_of(8) && (len <= LARGEST_INLINE || is_in_area));
                prop_assert!(queue.iter().all(|other| offset + len <= other.offset || other.offset + other.len <= offset));
                producer.publish(&memory, Record { tag, len, offset });
                queue.push_back(Record { tag, len, offset });
            } else {
                prop_assert_eq!(consumer.peek(&memory), queue.front().copied());
                let Some(first) = queue.pop_front() else { continue };
                if first.tag == MOVE {
                    consumer.follow(if first.offset == SHORT.first_slot { SHORT } else { PRIVATE });
                    consumer.report(&memory);
                    continue;
                }
                consumer.take(first.len);
                let mut run = Vec::new();
                consumer.take_inline_run(&memory, first.tag, choice, |record| run.push(record));
                let alike = queue.iter().take_while(|next| next.tag == first.tag && next.len <= LARGEST_INLINE).count();
                prop_assert_eq!(run, queue.drain(..alike.min(choice as usize)).collect::<Vec<_>>());
                if consumer.owes_report() {
                    consumer.report(&memory);
                }
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    WeakHeader,
    WeakCount,
    /// The producer goes back to a ring without waiting for the consumer to have left it.
    HastyMove,
}

/// Two rings of two slots each, the second with two lines of area.
const FIRST: Geometry = Geometry { first_slot: 0, slots: 2, ..SHORT };
const SECOND: Geometry = Geometry { first_slot: 128, largest: 128, area: Extent { start: 256, len: 128 }, ..FIRST };

/// A cell stands for the payload of each line.
struct Modelled {
    headers: [loom::sync::atomic::AtomicU64; 4],
    consumed: loom::sync::atomic::AtomicU32,
    lines: [loom::cell::UnsafeCell<u32>; 6],
    flaw: Flaw,
}

impl Modelled {
    fn weaken(&self, flaw: Flaw, order: Ordering) -> Ordering {
        if self.flaw == flaw { Ordering::Relaxed } else { order }
    }
}

impl Memory for Modelled {
    fn header(&self, offset: u32, order: Ordering) -> u64 {
        self.headers[(offset / LINE) as usize].load(order)
    }

    fn set_header(&self, offset: u32, header: u64, order: Ordering) {
        self.headers[(offset / LINE) as usize].store(header, self.weaken(Flaw::WeakHeader, order));
    }

    fn count(&self, _: u32, order: Ordering) -> u32 {
        self.consumed.load(order)
    }

    fn set_count(&self, _: u32, count: u32, order: Ordering) {
        self.consumed.store(count, self.weaken(Flaw::WeakCount, order));
    }
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}

/// Each step sends a fragment of that length, or with `None`, moves to the other ring.
#[allow(unsafe_code)]
fn model(flaw: Flaw, start: Geometry, steps: &'static [Option<u32>]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let memory =
            Modelled { headers: Default::default(), consumed: Default::default(), lines: Default::default(), flaw };
        let memory = loom::sync::Arc::new(memory);
        let theirs = memory.clone();
        let sender = loom::thread::spawn(move || {
            let mut producer = Producer::new(start);
            for (serial, &step) in (1..).zip(steps) {
                let Some(len) = step else {
                    until(|| {
                        producer.look_for_room(&*theirs);
                        producer.has_followed |= flaw == Flaw::HastyMove;
                        producer.move_to(&*theirs, if producer.ring == FIRST { SECOND } else { FIRST }).then_some(())
                    });
                    continue;
                };
                let offset = until(|| producer.reserve(&*theirs, len));
                // SAFETY: loom fails the test if another access can overlap this one.
                theirs.lines[(offset / LINE) as usize].with_mut(|line| unsafe { *line = serial });
                producer.publish(&*theirs, Record { tag: 0, len, offset });
            }
        });
        let mut consumer = Consumer::new(start);
        for (expected, &step) in (1..).zip(steps) {
            let record = until(|| consumer.peek(&*memory));
            assert_eq!((record.tag != MOVE).then_some(record.len), step, "out of order");
            if record.tag == MOVE {
                consumer.follow(if record.offset == FIRST.first_slot { FIRST } else { SECOND });
            } else {
                consumer.take(record.len);
                // SAFETY: as above.
                let serial = memory.lines[(record.offset / LINE) as usize].with(|line| unsafe { *line });
                assert!(serial == expected && consumer.owes_report(), "out of order");
            }
            consumer.report(&*memory);
        }
        sender.join().unwrap();
    });
}

/// Both slots and the area are reused.
const STREAM: &[Option<u32>] = &[Some(8), Some(128), Some(8), Some(64)];
const THERE_AND_BACK: &[Option<u32>] = &[Some(8), None, Some(64), None, Some(16)];

#[test]
fn no_interleaving_tears_or_reorders_a_fragment() {
    model(Flaw::None, SECOND, STREAM);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_a_header_published_too_weakly() {
    model(Flaw::WeakHeader, SECOND, STREAM);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_room_returned_too_weakly() {
    model(Flaw::WeakCount, SECOND, STREAM);
}

#[test]
fn no_interleaving_reorders_fragments_across_a_move_and_back() {
    model(Flaw::None, FIRST, THERE_AND_BACK);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_a_ring_that_is_reused_before_its_reader_has_left() {
    model(Flaw::HastyMove, FIRST, THERE_AND_BACK);
}
