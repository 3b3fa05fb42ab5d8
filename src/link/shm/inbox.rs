//! The receiving end of one lane from one peer.

use super::exchange::{LENT, RETURNED};
use super::ring::{Consumer, Extent, LARGEST_INLINE, LINE, Record};
use super::segment::{Pair, Segment};
use crate::base::cpu::{self, LineTaking};
use crate::base::span::Span;
use crate::link::{Lane, PeerIndex, Run, TAGS};
use std::sync::atomic::Ordering::Relaxed;

/// The longest message to which `LineTaking::Short` applies.
const LONGEST_SHORT_TAKING: u32 = (8 << 10) + 128;
/// The receiver starts fetching this much of a fragment while the host is still reading its header.
const PREFETCH_BYTES: u32 = 1024 + 64;
/// In a run of short fragments, it fetches the slot this far ahead.
const PREFETCH_SLOTS: u32 = 4;

pub struct Inbox {
    /// The sender's segment.
    segment: Segment,
    consumer: Consumer,
    pair: Pair,
    /// The offset at which the next fragment's data will begin if, like the last, it is too long for its slot. Idle
    /// polls prefetch that line. It is 0 when there is no such guess.
    watched: u32,
    /// The longest fragment after which a line is watched.
    longest_watched: u32,
    /// The longest fragment whose cache lines are taken from the sender after reading; see `LineTaking`.
    longest_taken: u32,
    /// The latest range that has been read, and whose cache lines have not been taken yet.
    read: Extent,
    pub peer: PeerIndex,
    /// Whether the inbox has been read from since the poller last looked for idle ones.
    pub used: bool,
    /// Whether the sender has been told to ring the doorbell.
    has_bell: bool,
}

impl Inbox {
    pub fn new(segment: Segment, pair: Pair, peer: PeerIndex, lane: Lane, taking: LineTaking) -> Self {
        let longest_taken = match (taking, lane) {
            (LineTaking::None, _) => 0,
            (LineTaking::Short, Lane::Messages) => LONGEST_SHORT_TAKING,
            _ => u32::MAX,
        };
        let longest_watched = match (taking, lane) {
            (LineTaking::None, _) | (LineTaking::Short | LineTaking::All, Lane::Messages) => LINE,
            _ => u32::MAX,
        };
        let (consumer, read) = (Consumer::new(pair.short_ring(lane)), Extent::default());
        Self {
            segment,
            consumer,
            pair,
            watched: 0,
            longest_watched,
            longest_taken,
            read,
            peer,
            used: true,
            has_bell: false,
        }
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        self.consumer.peek(&self.segment)
    }

    /// Takes the fragment that `peek` gave, unless its header is damaged. `own` is this engine's segment.
    #[inline(always)]
    pub fn take(&mut self, record: Record, own: &Segment) -> Option<Span> {
        if usize::from(record.tag) >= TAGS {
            return self.take_exchanged(record, own);
        }
        let data = self.segment.bytes(record.extent())?;
        self.watched = 0;
        if record.len > LARGEST_INLINE {
            let end = record.offset + record.len.next_multiple_of(LINE);
            if record.len <= self.longest_taken {
                let start = if record.offset == self.read.end() { self.read.start } else { record.offset };
                self.read = Extent { start, len: end - start };
            }
            if record.len <= self.consumer.ring().largest.min(self.longest_watched) {
                self.watched = end;
            }
            prefetch_front(&self.segment, record);
        }
        self.consumer.take(record.len);
        Some(data)
    }

    /// Takes a fragment in a lent or returned buffer. Its cache lines are left alone, as this engine fills it next.
    #[inline(never)]
    fn take_exchanged(&mut self, record: Record, own: &Segment) -> Option<Span> {
        let segment = match record.tag & !(TAGS as u16 - 1) {
            LENT => &self.segment,
            RETURNED => own,
            _ => return None,
        };
        let data = segment.bytes(record.extent())?;
        prefetch_front(segment, record);
        self.watched = 0;
        self.consumer.take(record.len);
        Some(data)
    }

    /// Switches to the ring that a `MOVE` record names. Returns `false` if there is none. `report` must follow.
    pub fn follow(&mut self, lane: Lane, record: Record) -> bool {
        self.take_lines();
        self.watched = 0;
        self.pair.ring_at(lane, record.offset).map(|ring| self.consumer.follow(ring)).is_some()
    }

    /// Adds the short fragments with this tag that come next, while there is room in `run`.
    #[inline(always)]
    pub fn take_run(&mut self, tag: u16, run: &mut Run) {
        let segment = &self.segment;
        self.consumer.take_inline_run(segment, tag, run.remaining_capacity() as u32, |record| {
            cpu::prefetch(segment.address_of(record.offset + PREFETCH_SLOTS * LINE));
            run.push(segment.span().skip(record.offset as usize).take(record.len as usize));
        });
        // A full run means that the sender is well ahead, so the next run is prefetched while this one is delivered.
        if run.is_full() {
            let coming = self.consumer.coming_slots(PREFETCH_SLOTS..run.len() as u32);
            coming.for_each(|slot| cpu::prefetch(segment.address_of(slot)));
        }
    }

    /// Prefetches the watched line while the slot is polled, so that the two arrive together and not one after the
    /// other. Prefetching more lines would only take them from a sender that is still writing.
    #[inline(always)]
    pub fn watch(&self) {
        if self.watched != 0 {
            cpu::prefetch(self.segment.address_of(self.watched));
        }
    }

    /// Takes the cache lines that have been read. That overwrites them, so the caller must hold no fragment.
    #[inline(always)]
    pub fn take_lines(&mut self) {
        if self.read.len > 0 {
            let Extent { start, len } = std::mem::take(&mut self.read);
            self.segment.span().skip(start as usize).take(len as usize).spoil_lines();
        }
    }

    #[inline(always)]
    pub fn owes_report(&self) -> bool {
        self.consumer.owes_report()
    }

    /// Whether an idle poll should report early, so that the report does not fall due just when a reply is to be sent.
    #[inline(always)]
    pub fn is_worth_a_report(&self) -> bool {
        self.consumer.is_worth_a_report()
    }

    /// Tells the sender that the fragments taken so far are free. Returns the bits of the sender's `Waiter`s that asked
    /// to be woken, and clears them.
    pub fn report(&mut self, lane: Lane) -> u32 {
        self.take_lines();
        if self.longest_taken > 0 {
            let last_byte = |slot| self.segment.span().skip((slot + LINE - 1) as usize).take(1);
            self.consumer.unreported_slots().map(last_byte).for_each(Span::spoil_lines);
        }
        self.consumer.report(&self.segment);
        let stalled = self.pair.stalled(&self.segment, lane);
        if stalled.load(Relaxed) == 0 { 0 } else { stalled.swap(0, Relaxed) }
    }

    /// Tells the sender which doorbell bit to ring, or that it need not ring. Returns whether that is a change.
    pub fn set_bell(&mut self, lane: Lane, bit: Option<u32>) -> bool {
        let is_news = std::mem::replace(&mut self.has_bell, bit.is_some()) != bit.is_some();
        if is_news {
            self.pair.bell(&self.segment, lane).store(bit.map_or(0, |bit| bit + 1), Relaxed);
        }
        is_news
    }
}

#[inline(always)]
fn prefetch_front(segment: &Segment, record: Record) {
    segment.each_line(Extent { start: record.offset, len: record.len.min(PREFETCH_BYTES) }, cpu::prefetch);
}
