//! A ring of records from one process to another. A short record is one cache line, and is its own doorbell.
//!
//! Every slot begins with a word that no payload ever covers. In a record's first slot it holds the record's place in
//! the stream and its length, so nothing stale is mistaken for new. Neither end trusts what the other writes.

use crate::base::span::Span;
use std::sync::atomic::Ordering::Release;

const SLOT: usize = 64;
const PAYLOAD: usize = SLOT - 8;
const SLOTS: u64 = 4096;
pub const RING_BYTES: usize = SLOTS as usize * SLOT;
/// A datagram of the largest MTU, and its route.
pub const LONGEST_RECORD: usize = 4096 + 64;

pub type Record = arrayvec::ArrayVec<u8, LONGEST_RECORD>;

#[inline(always)]
fn slots_for(len: usize) -> u64 {
    len.div_ceil(PAYLOAD).max(1) as u64
}

#[inline(always)]
fn slot(ring: Span, number: u64) -> Span {
    ring.skip((number % SLOTS) as usize * SLOT).take(SLOT)
}

#[inline(always)]
fn stamp(number: u64) -> u64 {
    (number + 1) << 32
}

#[inline(always)]
pub fn publish(word: Span, value: u64) {
    word.take(8).as_atomic_u64().expect("it is aligned").store(value, Release);
}

pub struct Producer {
    ring: Span,
    taken: Span,
    /// Counts of slots.
    pub next: u64,
    known_taken: u64,
}

impl Producer {
    pub fn new((ring, taken): (Span, Span)) -> Self {
        Self { ring, taken, next: 0, known_taken: 0 }
    }

    pub fn taken(&mut self) -> u64 {
        self.known_taken = self.taken.load_word().clamp(self.known_taken, self.next);
        self.known_taken
    }

    #[inline]
    pub fn has_room(&mut self, records: usize, len: usize) -> bool {
        let end = self.next + records as u64 * slots_for(len);
        end - self.known_taken <= SLOTS || end - self.taken() <= SLOTS
    }

    /// Returns whether there was room.
    #[inline]
    pub fn push(&mut self, record: &[u8]) -> bool {
        if !self.has_room(1, record.len()) {
            return false;
        }
        // The first slot is being polled, so it is written last, and all at once.
        for (at, part) in record.chunks(PAYLOAD).enumerate().rev() {
            slot(self.ring, self.next + at as u64).skip(8).append_bytes(part);
        }
        // Pairs with the load in `take`.
        publish(slot(self.ring, self.next), stamp(self.next) | record.len() as u64);
        self.next += slots_for(record.len());
        true
    }
}

pub struct Consumer {
    ring: Span,
    taken: Span,
    pub next: u64,
}

impl Consumer {
    pub fn new((ring, taken): (Span, Span)) -> Self {
        Self { ring, taken, next: 0 }
    }

    /// The next record's length.
    #[inline(always)]
    pub fn peek(&self) -> Option<usize> {
        let word = slot(self.ring, self.next).load_word();
        (word >> 32 << 32 == stamp(self.next)).then_some(word as u32 as usize)
    }

    /// A private copy of the next record. One that is too long comes as empty, which is no record's length.
    #[inline]
    pub fn take<'a>(&mut self, room: &'a mut [u8; LONGEST_RECORD]) -> Option<&'a [u8]> {
        let len = self.peek()?;
        let record = room.get_mut(..len).unwrap_or_default();
        for (at, part) in record.chunks_mut(PAYLOAD).enumerate() {
            slot(self.ring, self.next + at as u64).skip(8).take(part.len()).copy_to(part);
        }
        self.next += slots_for(record.len());
        publish(self.taken, self.next);
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_behaves_as_a_queue_that_can_be_full() {
        let (memory, mut random) = ((Span::leak(&[0; RING_BYTES]), Span::leak(&[0; 8])), fastrand::Rng::with_seed(1));
        let (mut producer, mut consumer, mut model) =
            (Producer::new(memory), Consumer::new(memory), std::collections::VecDeque::new());
        let mut refusals = 0;
        for step in 0..20_000 {
            if random.u8(..10) < [7, 3][step / 2000 % 2] {
                let longest = random.choice([PAYLOAD, 200, LONGEST_RECORD]).unwrap();
                let record = vec![step as u8; random.usize(1..=longest)];
                if producer.push(&record) { model.push_back(record) } else { refusals += 1 }
            } else {
                assert_eq!(consumer.take(&mut [0; LONGEST_RECORD]).map(<[u8]>::to_vec), model.pop_front());
            }
        }
        assert!(refusals > 0 && producer.next > 10 * SLOTS);
    }
}
