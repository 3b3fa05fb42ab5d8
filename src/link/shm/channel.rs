//! One direction between two engines: the layout of its memory, and the two ends of each lane's ring.

use super::memory::Mapping;
use super::ring::{Consumer, Control, Extent, Geometry, LARGEST_INLINE, Producer, Record};
use crate::base::cpu::{self, CACHE_LINE};
use crate::base::error::{Result, Status};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::link::{Fragment, LANES, LARGEST_ONE_SIDED_FRAGMENT, Lane, PeerIndex, TAGS};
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
const LEN: usize = ONE_SIDED.bulk.end() as usize;

const _: () = assert!(
    Geometry::suffices(MESSAGES.small, MESSAGES.largest_small)
        && Geometry::suffices(MESSAGES.bulk, LARGEST_FRAGMENT as u32)
        && Geometry::suffices(ONE_SIDED.bulk, LARGEST_ONE_SIDED_FRAGMENT as u32)
);

/// The receiver starts fetching this much of a fragment while the host is still reading its header.
const PREFETCH_BYTES: u32 = KIB + 64;
/// How much of an area an idle sender claims for its next burst at most, and for each poll.
const LONGEST_CLAIM: u32 = 65 * KIB;
const CLAIM_PER_POLL: u32 = KIB;

struct LaneMemory {
    mapping: Mapping<LEN>,
    control: usize,
}

impl LaneMemory {
    #[inline(always)]
    fn word(&self, word: usize) -> &AtomicU32 {
        self.mapping.u32_at(self.control + word)
    }

    #[inline(always)]
    fn each_line(&self, extent: Extent, hint: impl Fn(*const u8)) {
        let start = self.mapping.span().start();
        (extent.start..extent.end()).step_by(CACHE_LINE).for_each(|at| hint(start.wrapping_add(at as usize)));
    }
}

impl Control for LaneMemory {
    #[inline(always)]
    fn header(&self, offset: u32, order: Ordering) -> u64 {
        self.mapping.u64_at(offset as usize).load(order)
    }

    #[inline(always)]
    fn set_header(&self, offset: u32, header: u64, order: Ordering) {
        self.mapping.u64_at(offset as usize).store(header, order);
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

fn split(mapping: Mapping<LEN>) -> [(Lane, LaneMemory); 2] {
    LANES.map(|lane| (lane, LaneMemory { mapping: mapping.clone(), control: lane as usize * CONTROL_BYTES }))
}

/// The sending end of a lane.
pub struct Outbox {
    memory: LaneMemory,
    producer: Producer,
    /// The bulk area, until the first fragment that needs it.
    uncommitted: Option<Extent>,
    /// Of the fragments too long for a slot that went since the last idle poll: their bytes, and the last one's.
    burst: (u32, u32),
    unclaimed: Extent,
}

impl Outbox {
    /// A new channel's sending ends, and the file that the receiver attaches.
    pub fn create() -> Result<([Self; 2], OwnedFd)> {
        let (mapping, file) = Mapping::create()?;
        mapping.commit(0..MESSAGES.bulk.start as usize)?;
        let outboxes = split(mapping).map(|(lane, memory)| {
            let geometry = GEOMETRIES[lane as usize];
            Self {
                memory,
                producer: Producer::new(geometry),
                uncommitted: Some(geometry.bulk),
                burst: (0, 0),
                unclaimed: Extent::default(),
            }
        });
        Ok((outboxes, file))
    }

    #[inline(always)]
    pub fn send(&mut self, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        let len = len as u32;
        if self.producer.is_bulk(len) && self.uncommitted.is_some() {
            self.commit_bulk()?;
        }
        let Some(offset) = self.producer.reserve(&self.memory, len) else { return Ok(false) };
        fill(self.memory.mapping.span().part(offset as usize, len as usize).expect("areas lie inside the channel"));
        self.producer.publish(&self.memory, Record { tag, len, offset });
        if len > LARGEST_INLINE {
            self.burst = ((self.burst.0 + len).min(LONGEST_CLAIM), len);
        }
        if let Some(start) = self.producer.slot_after_next() {
            self.memory.each_line(Extent { start, len: 1 }, cpu::prefetch_for_write);
        }
        Ok(true)
    }

    /// Takes some of the lines for the next burst, expected to be like the last, out of the receiver's cache. Its
    /// stores then hit ours instead of each waiting for the other core. Returns whether there are more.
    pub fn claim_some_room(&mut self) -> bool {
        if let (bytes @ 1.., last_len) = std::mem::take(&mut self.burst) {
            self.unclaimed = self.producer.room_ahead(&self.memory, last_len, bytes);
        }
        let Extent { start, len } = self.unclaimed;
        let step = len.min(CLAIM_PER_POLL);
        self.memory.each_line(Extent { start, len: step }, cpu::prefetch_for_write);
        self.unclaimed = Extent { start: start + step, len: len - step };
        step < len
    }

    #[cold]
    fn commit_bulk(&mut self) -> Result<()> {
        if let Some(bulk) = self.uncommitted {
            self.memory.mapping.commit(bulk.start as usize..bulk.end() as usize)?;
            self.uncommitted = None;
        }
        Ok(())
    }

    /// The doorbell bit to ring after a send, unless the receiver is polling.
    ///
    /// No fence separates the send from this load, as it would cost every message a cache miss. So a fragment can
    /// slip past a receiver that stops polling at that instant; see `Poller` for how it is found.
    #[inline(always)]
    pub fn bell(&self) -> Option<u32> {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
        self.memory.word(BELL).load(Relaxed).checked_sub(1)
    }

    pub fn mark_stalled(&self) {
        self.memory.word(STALLED).store(1, Ordering::SeqCst);
    }
}

/// The receiving end of a lane.
pub struct Inbox {
    memory: LaneMemory,
    consumer: Consumer,
    pub peer: PeerIndex,
    /// Whether anything came since the poller last asked.
    pub used: bool,
}

impl Inbox {
    pub fn attach(file: &OwnedFd, peer: PeerIndex) -> Result<[Self; 2]> {
        Ok(split(Mapping::attach(file)?).map(|(lane, memory)| Self {
            memory,
            consumer: Consumer::new(GEOMETRIES[lane as usize]),
            peer,
            used: true,
        }))
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        self.consumer.peek(&self.memory)
    }

    #[inline(always)]
    pub fn open(&self, record: Record) -> Result<Fragment> {
        if record.len > LARGEST_INLINE {
            self.memory.each_line(Extent { start: record.offset, len: record.len.min(PREFETCH_BYTES) }, cpu::prefetch);
        }
        match self.memory.mapping.span().part(record.offset as usize, record.len as usize) {
            Some(data) if usize::from(record.tag) < TAGS => Ok(Fragment { peer: self.peer, tag: record.tag, data }),
            _ => Err(Status::Protocol.because("it sent a fragment with a damaged header")),
        }
    }

    /// Returns whether the sender can now see more room.
    #[inline(always)]
    pub fn release(&mut self, len: u32) -> bool {
        self.used = true;
        self.consumer.release(&self.memory, len)
    }

    /// Whether the sender asked to be woken. It must ask again after each time.
    #[inline]
    pub fn take_stalled(&self) -> bool {
        self.memory.word(STALLED).load(Relaxed) != 0 && self.memory.word(STALLED).swap(0, Relaxed) != 0
    }

    pub fn set_bell(&self, bit: Option<u32>) {
        self.memory.word(BELL).store(bit.map_or(0, |bit| bit + 1), Relaxed);
    }
}
