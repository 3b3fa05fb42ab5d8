//! One direction between two engines: the layout of its memory, and the two ends of each lane's ring.

use super::memory::Mapping;
use super::ring::{Consumer, Control, Extent, Geometry, LARGEST_INLINE, LINE, Producer, REPORT_BYTES, Record};
use crate::base::cpu::{self, CACHE_LINE, LineTaking};
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::link::{LANES, LARGEST_ONE_SIDED_FRAGMENT, Lane, PeerIndex, Run};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, Relaxed};

const KIB: u32 = 1024;

/// Each lane has three control words, far enough apart that fetching one never fetches another.
const CONTROL_BYTES: usize = 512;
/// How many fragments the receiver has consumed.
const CONSUMED: usize = 0;
/// 0 while the receiver polls the ring, otherwise 1 + the doorbell bit that the sender must ring.
const BELL: usize = 128;
/// Set by a sender that wants to be woken when there is room.
const STALLED: usize = 256;

const MESSAGES: Geometry = Geometry {
    first_slot: 4 * KIB,
    slots: 128,
    largest_small: 2 * KIB + 128,
    small: Extent { start: 12 * KIB, len: 16 * KIB },
    bulk: Extent { start: 28 * KIB, len: 256 * KIB },
};
const ONE_SIDED: Geometry = Geometry {
    first_slot: 2 * KIB,
    slots: 32,
    largest_small: LARGEST_INLINE,
    small: Extent { start: 0, len: 0 },
    bulk: Extent { start: MESSAGES.bulk.end(), len: 80 * KIB },
};
const GEOMETRIES: [Geometry; 2] = [MESSAGES, ONE_SIDED];
pub const LEN: usize = ONE_SIDED.bulk.end() as usize;

/// A receiver that takes lines lets this many times as much of the bulk gather before it reports.
const REPORT_DELAY: u32 = 4;
const LONGEST_SHORT_TAKING: u32 = 8 * KIB + 128;

const _: () = assert!(
    Geometry::suffices(MESSAGES.small, MESSAGES.largest_small)
        && Geometry::suffices(MESSAGES.bulk, LARGEST_FRAGMENT as u32 + (REPORT_DELAY - 1) * REPORT_BYTES)
        && Geometry::suffices(ONE_SIDED.bulk, LARGEST_ONE_SIDED_FRAGMENT as u32)
);

/// The receiver starts fetching this much of a fragment while the host is still reading its header.
const PREFETCH_BYTES: u32 = KIB + 64;
/// In a run of short fragments, it fetches the slot this far ahead.
const PREFETCH_SLOTS: u32 = 4;
/// And its sender claims the one so far after the next.
const CLAIM_AHEAD: u32 = 3;
/// How much of an area an idle sender claims for its next burst at most, and for each poll.
const LONGEST_CLAIM: u32 = 65 * KIB;
const CLAIM_PER_POLL: u32 = KIB;
const UNFINISHED_CLAIM: u32 = 8 * KIB;
pub const LONGEST_LATE_CLAIM: u32 = 2 * KIB;
const LARGEST_FOR_EARLY_SLOT: usize = 512;

/// One lane of a channel. Callers name the lane each time, so that its offsets are constants and need no checks.
struct LaneMemory<'a>(&'a Mapping<LEN>, Lane);

impl LaneMemory<'_> {
    #[inline(always)]
    fn word(&self, word: usize) -> &AtomicU32 {
        self.0.u32_at(self.1 as usize * CONTROL_BYTES + word)
    }

    #[inline(always)]
    fn each_line(&self, extent: Extent, hint: impl Fn(*const u8)) {
        let start = self.0.span().start();
        (extent.start..extent.end()).step_by(CACHE_LINE).for_each(|at| hint(start.wrapping_add(at as usize)));
    }
}

impl Control for LaneMemory<'_> {
    #[inline(always)]
    fn geometry(&self) -> &Geometry {
        &GEOMETRIES[self.1 as usize]
    }

    #[inline(always)]
    fn header(&self, offset: u32, order: Ordering) -> u64 {
        self.0.u64_at(offset as usize).load(order)
    }

    #[inline(always)]
    fn set_header(&self, offset: u32, header: u64, order: Ordering) {
        self.0.u64_at(offset as usize).store(header, order);
    }

    #[inline(always)]
    fn consumed(&self, order: Ordering) -> u32 {
        self.word(CONSUMED).load(order)
    }

    #[inline(always)]
    fn set_consumed(&self, count: u32, order: Ordering) {
        self.word(CONSUMED).store(count, order);
    }
}

struct Outbox {
    producer: Producer,
    /// Whether the bulk area has been allocated, which the first fragment that needs it does.
    has_bulk: bool,
    /// Of the fragments too long for a slot that went since the last idle poll: their bytes, and the longest one's.
    burst: (u32, u32),
    last_burst: (u32, u32),
    unclaimed: Extent,
}

/// The sending end of a channel.
pub struct Outbound {
    mapping: Mapping<LEN>,
    lanes: [Outbox; 2],
}

impl Outbound {
    /// Also gives the file that the receiver attaches.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create()?;
        mapping.commit(0..MESSAGES.bulk.start as usize)?;
        let outbox = |geometry| Outbox {
            producer: Producer::new(&geometry),
            has_bulk: false,
            burst: (0, 0),
            last_burst: (0, 0),
            unclaimed: Extent::default(),
        };
        Ok((Self { mapping, lanes: GEOMETRIES.map(outbox) }, file))
    }

    /// Sends a fragment that fits a slot, if one is known to be free.
    #[inline(always)]
    pub fn send_inline(&mut self, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        let producer = &mut self.lanes[lane as usize].producer;
        let len = parts[0].len() + parts[1].len();
        let fits = len <= LARGEST_INLINE as usize;
        let Some(offset) = fits.then(|| producer.reserve_known_room(&GEOMETRIES[lane as usize], len as u32)).flatten()
        else {
            return false;
        };
        self.write(
            lane,
            Record { tag, len: len as u32, offset },
            #[inline(always)]
            |room| _ = room.append_header(parts[0]).append(parts[1]),
        );
        // In a stream, each store to a slot would otherwise wait for its line before the next could ask for its own.
        self.claim_slot(lane, CLAIM_AHEAD);
        true
    }

    #[inline(always)]
    pub fn send(&mut self, lane: Lane, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        let (len, memory, outbox) = (len as u32, LaneMemory(&self.mapping, lane), &mut self.lanes[lane as usize]);
        if memory.geometry().is_bulk(len) && !outbox.has_bulk {
            let bulk = memory.geometry().bulk;
            self.mapping.commit(bulk.start as usize..bulk.end() as usize)?;
            outbox.has_bulk = true;
        }
        let Some(offset) = outbox.producer.reserve(&memory, len) else { return Ok(false) };
        if len > LARGEST_INLINE {
            outbox.burst = ((outbox.burst.0 + len).min(LONGEST_CLAIM), outbox.burst.1.max(len));
        }
        if !memory.geometry().is_bulk(len) {
            self.claim_slot(lane, 0);
        }
        self.write(lane, Record { tag, len, offset }, fill);
        Ok(true)
    }

    #[inline(always)]
    fn write(&mut self, lane: Lane, record: Record, fill: impl FnOnce(Span)) {
        let (memory, producer) = (LaneMemory(&self.mapping, lane), &mut self.lanes[lane as usize].producer);
        let channel = self.mapping.span();
        fill(channel.part(record.offset as usize, record.len as usize).expect("areas lie inside the channel"));
        producer.publish(&memory, record);
    }

    /// Starts taking the line of a coming slot from the receiver, so that a store soon afterwards need not wait.
    #[inline(always)]
    fn claim_slot(&self, lane: Lane, ahead: u32) {
        if let Some(slot) = self.lanes[lane as usize].producer.free_slot(&GEOMETRIES[lane as usize], ahead) {
            cpu::prefetch_for_write(self.mapping.span().start().wrapping_add(slot as usize));
        }
    }

    /// Claims the lines of a fragment that is about to be sent. The receiver's hardware prefetcher will have taken
    /// the first of them back as it read the fragment before.
    #[inline(always)]
    pub fn claim_for(&mut self, lane: Lane, len: usize) {
        if len > LARGEST_INLINE as usize {
            let (memory, len) = (LaneMemory(&self.mapping, lane), len as u32);
            let room = self.lanes[lane as usize].producer.room_ahead(&memory, len, len.min(LONGEST_LATE_CLAIM));
            memory.each_line(room, cpu::prefetch_for_write);
        }
        // A longer fragment takes so long to write that the polling receiver would have the slot back by then.
        if len <= LARGEST_FOR_EARLY_SLOT {
            self.claim_slot(lane, 0);
        }
    }

    /// Takes some of the lines for the next burst, expected to be like the last, out of the receiver's cache. Its
    /// stores then hit ours instead of each waiting for the other core. Returns whether there are more.
    pub fn claim_some_room(&mut self, lane: Lane) -> bool {
        let (memory, outbox) = (LaneMemory(&self.mapping, lane), &mut self.lanes[lane as usize]);
        if let burst @ (1.., _) = std::mem::take(&mut outbox.burst) {
            // A pause too short to claim much in, as for a handshake, has not ended the burst before it.
            let before = std::mem::replace(&mut outbox.last_burst, burst);
            let before = if outbox.unclaimed.len >= UNFINISHED_CLAIM { before } else { (0, 0) };
            let bytes = (burst.0 + before.0).min(LONGEST_CLAIM);
            outbox.unclaimed = outbox.producer.room_ahead(&memory, burst.1.max(before.1), bytes);
        }
        let Extent { start, len } = outbox.unclaimed;
        let step = len.min(CLAIM_PER_POLL);
        memory.each_line(Extent { start, len: step }, cpu::prefetch_for_write);
        outbox.unclaimed = Extent { start: start + step, len: len - step };
        step < len
    }

    /// The doorbell bit to ring after a send, unless the receiver is polling.
    ///
    /// No fence separates the send from this load, as it would cost every message a cache miss. So a fragment can
    /// slip past a receiver that stops polling at that instant; see `Poller` for how it is found.
    #[inline(always)]
    pub fn bell(&self, lane: Lane) -> Option<u32> {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
        LaneMemory(&self.mapping, lane).word(BELL).load(Relaxed).checked_sub(1)
    }

    pub fn mark_stalled(&self, lane: Lane) {
        LaneMemory(&self.mapping, lane).word(STALLED).store(1, Ordering::SeqCst);
    }
}

/// The receiving end of one lane of a channel.
pub struct Inbox {
    mapping: Mapping<LEN>,
    consumer: Consumer,
    /// The first line that the next fragment will take if it is like the last, which overflowed its slot; or 0.
    watched: u32,
    /// The longest fragment whose lines it takes.
    longest_taken: u32,
    /// The latest stretch of an area that has been read, and whose lines are still to be taken.
    read: Extent,
    pub peer: PeerIndex,
    /// Whether it has been read from since the poller last asked.
    pub used: bool,
}

impl Inbox {
    /// One for each lane.
    pub fn attach(file: &OwnedFd, peer: PeerIndex) -> Result<[Self; 2]> {
        let mapping = Mapping::attach(file)?;
        Ok(LANES.map(|_| Self {
            mapping: mapping.clone(),
            consumer: Consumer::default(),
            watched: 0,
            longest_taken: 0,
            read: Extent::default(),
            peer,
            used: true,
        }))
    }

    pub fn set_taking(&mut self, lane: Lane, taking: LineTaking) {
        self.longest_taken = match (taking, lane) {
            (LineTaking::None, _) => 0,
            (LineTaking::Short, Lane::Messages) => LONGEST_SHORT_TAKING,
            _ => u32::MAX,
        };
    }

    #[inline(always)]
    pub fn peek(&self, lane: Lane) -> Option<Record> {
        self.consumer.peek(&LaneMemory(&self.mapping, lane))
    }

    /// Takes the fragment that `peek` gave, unless it lies outside the channel.
    #[inline(always)]
    pub fn take(&mut self, lane: Lane, record: Record) -> Option<Span> {
        let memory = LaneMemory(&self.mapping, lane);
        let data = self.mapping.span().part(record.offset as usize, record.len as usize)?;
        self.watched = 0;
        let mut weight = record.len;
        if record.len > LARGEST_INLINE {
            if record.len <= self.longest_taken {
                let start = if record.offset == self.read.end() { self.read.start } else { record.offset };
                self.read = Extent { start, len: record.offset + record.len.next_multiple_of(LINE) - start };
                // Taking lines must come before the report, and had better come after the answer.
                if lane == Lane::Messages && MESSAGES.is_bulk(record.len) {
                    weight /= REPORT_DELAY;
                }
            }
            if record.len <= LINE || (self.longest_taken == u32::MAX && !memory.geometry().is_bulk(record.len)) {
                self.watched = record.offset + record.len.next_multiple_of(LINE);
            }
            memory.each_line(Extent { start: record.offset, len: record.len.min(PREFETCH_BYTES) }, cpu::prefetch);
        }
        self.consumer.take(memory.geometry(), weight);
        Some(data)
    }

    /// Adds the short fragments with this tag that come next, while there is room in `run`.
    #[inline(always)]
    pub fn take_run(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        let channel = self.mapping.span();
        self.consumer.take_inline_run(
            &LaneMemory(&self.mapping, lane),
            tag,
            run.remaining_capacity() as u32,
            |record| {
                cpu::prefetch(channel.start().wrapping_add((record.offset + PREFETCH_SLOTS * LINE) as usize));
                run.push(channel.skip(record.offset as usize).take(record.len as usize));
            },
        );
        // The sender is well ahead, so the next run can cross while this one is delivered.
        if run.is_full() {
            let coming = self.consumer.coming_slots(&GEOMETRIES[lane as usize], PREFETCH_SLOTS..run.len() as u32);
            coming.for_each(|slot| cpu::prefetch(channel.start().wrapping_add(slot as usize)));
        }
    }

    /// Polls the watched line along with the slot, so that the two cross together and not one after the other.
    /// With more lines than one, this only takes them from a sender that is still writing.
    #[inline(always)]
    pub fn watch(&self) {
        if self.watched != 0 {
            cpu::prefetch(self.mapping.span().start().wrapping_add(self.watched as usize));
        }
    }

    /// Only while no fragment is in hand, as it spoils those that have been read.
    #[inline(always)]
    pub fn take_lines(&mut self) {
        if self.read.len > 0 {
            let Extent { start, len } = std::mem::take(&mut self.read);
            self.mapping.span().skip(start as usize).take(len as usize).spoil_lines();
        }
    }

    #[inline(always)]
    pub fn owes_report(&self) -> bool {
        self.consumer.owes_report()
    }

    /// An idle moment reports early, so that the report does not fall due just ahead of an answer.
    #[inline(always)]
    pub fn is_worth_a_report(&self) -> bool {
        self.consumer.is_worth_a_report()
    }

    /// Frees what has been taken. Returns whether the sender asked to be woken, which it must do anew each time.
    pub fn report(&mut self, lane: Lane) -> bool {
        self.take_lines();
        let memory = LaneMemory(&self.mapping, lane);
        if self.longest_taken > 0 {
            let last_byte = |slot| self.mapping.span().skip((slot + LINE - 1) as usize).take(1);
            self.consumer.unreported_slots(memory.geometry()).map(last_byte).for_each(Span::spoil_lines);
        }
        self.consumer.report(&memory);
        memory.word(STALLED).load(Relaxed) != 0 && memory.word(STALLED).swap(0, Relaxed) != 0
    }

    pub fn set_bell(&self, lane: Lane, bit: Option<u32>) {
        LaneMemory(&self.mapping, lane).word(BELL).store(bit.map_or(0, |bit| bit + 1), Relaxed);
    }
}
