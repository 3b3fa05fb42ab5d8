//! The ring against a plain queue, and under loom.

use super::*;
use proptest::prelude::*;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};

const LARGEST: u32 = 3000;
const SHAPE: Geometry = Geometry {
    first_slot: 0,
    slots: 16,
    largest_small: 512,
    small: Extent { start: 1024, len: 2 * (512 + LINE + REPORT_BYTES) },
    bulk: Extent { start: 16384, len: (2 * (LARGEST + LINE + REPORT_BYTES)).next_multiple_of(LINE) },
};

#[derive(Default)]
struct Plain {
    headers: RefCell<HashMap<u32, u64>>,
    consumed: Cell<u32>,
}

impl Control for Plain {
    fn geometry(&self) -> &Geometry {
        &SHAPE
    }

    fn header(&self, offset: u32, _: Ordering) -> u64 {
        self.headers.borrow().get(&offset).copied().unwrap_or(0)
    }

    fn set_header(&self, offset: u32, header: u64, _: Ordering) {
        self.headers.borrow_mut().insert(offset, header);
    }

    fn consumed(&self, _: Ordering) -> u32 {
        self.consumed.get()
    }

    fn set_consumed(&self, count: u32, _: Ordering) {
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
    let (memory, mut producer) = (Plain::default(), Producer::new(&SHAPE));
    while let Some(offset) = producer.reserve(&memory, 1) {
        producer.publish(&memory, Record { tag: 0, len: 1, offset });
    }
    memory.consumed.set(SHAPE.slots + 1);
    assert_eq!(producer.reserve(&memory, 1), None);
    memory.consumed.set(1);
    assert_eq!(producer.reserve(&memory, 1), Some(HEADER_BYTES));
}

proptest! {
    #![proptest_config(crate::base::seeded(300))]

    /// The counters start just short of wrapping round.
    #[test]
    fn fragments_come_in_order_and_never_share_bytes(
        steps in prop::collection::vec((prop_oneof![0..=60u32, 0..=600u32, 0..=LARGEST], 0..2u16, 0..5u32), 1..400),
    ) {
        let start = 0u32.wrapping_sub(4 * SHAPE.slots);
        let memory = Plain { consumed: Cell::new(start), ..Plain::default() };
        let mut producer = Producer { sequence: start, consumed: start, ..Producer::new(&SHAPE) };
        producer.areas.iter_mut().for_each(|area| (area.taken, area.freed) = (start, start));
        let mut consumer = Consumer { sequence: start, reported: start, unreported: 0 };
        let mut queue: VecDeque<Record> = VecDeque::new();
        for (len, tag, choice) in steps {
            if choice < 3 {
                let Some(offset) = producer.reserve(&memory, len) else {
                    prop_assert!(!queue.is_empty(), "an empty ring has room for anything");
                    continue;
                };
                let inside = |area: Extent| area.start <= offset && offset + len <= area.end();
                prop_assert!(offset.is_multiple_of(8) && (len <= LARGEST_INLINE || inside(SHAPE.small) || inside(SHAPE.bulk)));
                prop_assert!(queue.iter().all(|other| offset + len <= other.offset || other.offset + other.len <= offset));
                producer.publish(&memory, Record { tag, len, offset });
                queue.push_back(Record { tag, len, offset });
                continue;
            }
            prop_assert_eq!(consumer.peek(&memory), queue.front().copied());
            if let Some(first) = queue.pop_front() {
                consumer.take(&SHAPE, first.len);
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
}

/// Two slots and two lines of bulk. A cell stands for the payload of each line.
struct Modelled {
    headers: [loom::sync::atomic::AtomicU64; 2],
    consumed: loom::sync::atomic::AtomicU32,
    lines: [loom::cell::UnsafeCell<u32>; 4],
    flaw: Flaw,
}

impl Modelled {
    fn weaken(&self, flaw: Flaw, order: Ordering) -> Ordering {
        if self.flaw == flaw { Ordering::Relaxed } else { order }
    }
}

impl Control for Modelled {
    fn geometry(&self) -> &Geometry {
        const NONE: Extent = Extent { start: 0, len: 0 };
        &Geometry {
            first_slot: 0,
            slots: 2,
            largest_small: LARGEST_INLINE,
            small: NONE,
            bulk: Extent { start: 128, len: 128 },
        }
    }

    fn header(&self, offset: u32, order: Ordering) -> u64 {
        self.headers[(offset / LINE) as usize].load(order)
    }

    fn set_header(&self, offset: u32, header: u64, order: Ordering) {
        self.headers[(offset / LINE) as usize].store(header, self.weaken(Flaw::WeakHeader, order));
    }

    fn consumed(&self, order: Ordering) -> u32 {
        self.consumed.load(order)
    }

    fn set_consumed(&self, count: u32, order: Ordering) {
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

/// Both slots and the bulk area are reused.
#[allow(unsafe_code)]
fn stream(flaw: Flaw) {
    const LENGTHS: [u32; 4] = [8, 128, 8, 64];
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let memory =
            Modelled { headers: Default::default(), consumed: Default::default(), lines: Default::default(), flaw };
        let memory = loom::sync::Arc::new(memory);
        let theirs = memory.clone();
        let sender = loom::thread::spawn(move || {
            let mut producer = Producer::new(theirs.geometry());
            for (serial, len) in (1..).zip(LENGTHS) {
                let offset = until(|| producer.reserve(&*theirs, len));
                // SAFETY: loom fails the test if another access can overlap this one.
                theirs.lines[(offset / LINE) as usize].with_mut(|line| unsafe { *line = serial });
                producer.publish(&*theirs, Record { tag: 0, len, offset });
            }
        });
        let mut consumer = Consumer::default();
        for expected in (1..).zip(LENGTHS) {
            let record = until(|| consumer.peek(&*memory));
            consumer.take(memory.geometry(), record.len);
            // SAFETY: as above.
            let serial = memory.lines[(record.offset / LINE) as usize].with(|line| unsafe { *line });
            assert_eq!((serial, record.len), expected);
            assert!(consumer.owes_report());
            consumer.report(&*memory);
        }
        sender.join().unwrap();
    });
}

#[test]
fn no_interleaving_tears_or_reorders_a_fragment() {
    stream(Flaw::None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_a_header_published_too_weakly() {
    stream(Flaw::WeakHeader);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_catches_room_returned_too_weakly() {
    stream(Flaw::WeakCount);
}
