//! The eager ring: small messages that a peer writes straight into our memory, with no receive and no completion.
//!
//! An adapter may land a write's bytes in any order. The ring is zero wherever no record lies, so a byte that has not
//! landed can only make a record's sum smaller, and can only make its check, the sum's complement, smaller too. The
//! two agree exactly when all has landed (a Berger code).
//!
//! The writer builds each record at the same place in a mirror, which is its copy until the credits come back.

use crate::base::cpu::{BLOCK, sum_of_bytes};
use crate::base::span::{FixedSpan, Span};
use crate::device::{Remote, Sge};
use crate::link::PeerIndex;
use crate::link::rdma::nic::Chunk;
use crate::link::rdma::wire::header::{HEADER_BYTES, Header, RingPosition};
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

/// Room, and so credit, is counted in cache lines.
const UNIT: usize = 64;
const UNITS: usize = 512;
pub const LARGEST: usize = 2048 + UNIT - HEADER_BYTES;
/// A record that begins near the end runs on past it, and the same number of units at the start go unused.
pub const BYTES: usize = UNITS * UNIT + HEADER_BYTES + LARGEST;
/// In a full ring, the reader would come round to a record that it has not released.
pub const CREDITS: u16 = UNITS as u16 - 1;
/// This many credits gather before a message is sent only for them.
pub const WINDOW: u16 = UNITS as u16 / 4;
const SMALLEST_MTU: usize = 256;
/// A write's length is a multiple of this. Soft-RoCE and siw use the kernel's memcpy, which stores other tails twice.
const WRITE_STEP: usize = 32;
const STUCK_TICKS: u8 = 20;
/// The data that fits a record's first unit.
const SHORT: usize = UNIT - HEADER_BYTES;

#[inline(always)]
#[expect(clippy::manual_div_ceil, reason = "the sum cannot overflow, and takes fewer instructions")]
pub fn units(len: usize) -> u16 {
    ((HEADER_BYTES + len + UNIT - 1) / UNIT) as u16
}

/// Gives `action` the bytes from a record's header to the end of its last unit. For a record of one unit that is a
/// constant, which needs no loops.
#[inline(always)]
fn with_extent<T>(len: usize, action: impl FnOnce(usize) -> T) -> T {
    if len <= SHORT { action(SHORT) } else { action(usize::from(units(len.min(LARGEST))) * UNIT - HEADER_BYTES) }
}

impl RingPosition {
    #[inline(always)]
    fn offset(self) -> usize {
        usize::from(self.0) % UNITS * UNIT
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) -> Self {
        std::mem::replace(self, Self(self.0.wrapping_add(units(len))))
    }
}

/// A ring or its mirror, whose size is known, so that records need no further checks.
#[derive(Clone, Copy)]
pub struct Memory(FixedSpan<BYTES>);

impl Memory {
    pub fn of(chunk: &Chunk) -> Self {
        Self(FixedSpan::new(chunk.memory).expect("it was made so"))
    }

    /// Zeroes a record that has been read, and returns the units that this frees.
    #[inline(always)]
    pub fn clear(self, at: RingPosition, len: usize) -> u16 {
        with_extent(
            len,
            #[inline(always)]
            |extent| {
                self.0.span().skip(at.offset()).take(HEADER_BYTES + extent).zero();
                units(extent)
            },
        )
    }

    #[inline(always)]
    fn head(self, at: RingPosition) -> FixedSpan<HEADER_BYTES> {
        FixedSpan::new(self.record(at, 0).0).expect("every place has room for a header")
    }

    /// Gives the header of a record, and so many bytes after it.
    #[inline(always)]
    fn record(self, at: RingPosition, len: usize) -> (Span, Span) {
        let record = self.0.span().skip(at.offset());
        (record.take(HEADER_BYTES), record.skip(HEADER_BYTES).take(len))
    }
}

#[inline(always)]
fn check(Header([first, second]): Header, blocks: Span) -> u32 {
    let rest = if blocks.len() > SHORT { blocks.skip(SHORT).sum_of_lines() } else { 0 };
    !(sum_of_bytes(std::iter::once([first >> 32, second]).chain(blocks.take(SHORT).blocks())) + rest)
}

/// The check cannot miss a last packet of zeros, and an adapter that lost it may send the whole write again, over a
/// place that has been cleared. So such a packet is never sent.
#[inline(always)]
fn without_last_zeros(blocks: Span) -> usize {
    blocks.blocks().rposition(|block| block != [0; 2]).map_or(0, |last| (last + 1) * BLOCK)
}

pub struct Writer {
    mirror: Memory,
    key: u32,
    ring: Remote,
    next: RingPosition,
    /// The size of each record in units, stored at the place where the record ends.
    sizes: Box<[u8; UNITS]>,
}

const _: () = assert!((HEADER_BYTES + LARGEST).div_ceil(UNIT) <= u8::MAX as usize);

impl Writer {
    pub fn new(mirror: &Chunk, ring: Remote) -> Self {
        let key = mirror.registration.local_key;
        Self { mirror: Memory::of(mirror), key, ring, next: RingPosition(0), sizes: Box::new([0; UNITS]) }
    }

    /// The records whose credits have not come back, newest first.
    ///
    /// Grants overtake one another, so the credits need not end where a record does. They are counted from the newest.
    pub fn records(&self, credits: u16) -> impl Iterator<Item = (Header, Span)> {
        let before = move |end: &u16| {
            Some(end.wrapping_sub(self.sizes[usize::from(*end) % UNITS].into())).filter(|start| start != end)
        };
        let is_out = move |start: &u16| self.next.0.wrapping_sub(*start) <= CREDITS.saturating_sub(credits);
        std::iter::successors(before(&self.next.0), before).take_while(is_out).map(RingPosition).filter_map(|at| {
            let header = Header(self.mirror.record(at, 0).0.read_words()?);
            Some((header, self.mirror.record(at, header.len()).1))
        })
    }

    /// Builds the next record, of up to `LARGEST` bytes, and says what to write where.
    #[inline(always)]
    pub fn build(&mut self, header: Header, len: usize, fill: impl FnOnce(Span)) -> (Sge, Remote) {
        let at = self.next;
        let (head, written) = with_extent(
            len,
            #[inline(always)]
            |extent| {
                self.next.advance(extent);
                self.sizes[usize::from(self.next.0) % UNITS] = units(extent) as u8;
                let (head, blocks) = self.mirror.record(at, extent);
                blocks.skip(extent.saturating_sub(UNIT)).take(UNIT).zero();
                fill(blocks.take(len));
                head.write_words([header.0[0] | u64::from(check(header, blocks)), header.0[1]]);
                (head, if HEADER_BYTES + extent > SMALLEST_MTU { len.min(without_last_zeros(blocks)) } else { len })
            },
        );
        let sge = Sge {
            len: ((HEADER_BYTES + written + WRITE_STEP - 1) & !(WRITE_STEP - 1)) as u32,
            ..Sge::new(head, self.key)
        };
        (sge, Remote { address: self.ring.address.wrapping_add(at.offset() as u64), ..self.ring })
    }
}

pub struct Reader {
    pub peer: PeerIndex,
    memory: Memory,
    next: RingPosition,
    /// The header of the next record, so that an idle poll computes nothing.
    head: FixedSpan<HEADER_BYTES>,
    /// Where the reader stood at the last tick, and for how many ticks a record there has failed its check.
    stuck: (u16, u8),
}

impl Reader {
    pub fn new(peer: PeerIndex, memory: Memory) -> Self {
        Self { peer, memory, next: RingPosition(0), head: memory.head(RingPosition(0)), stuck: (0, 0) }
    }

    /// Whether the first word of the next record has begun to land.
    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.first_word() != 0
    }

    #[inline(always)]
    fn first_word(&self) -> u64 {
        self.head.span().read_words().map_or(0, |[word]| word)
    }

    /// Counts a tick, before which all whole records have been taken. Returns whether one has long stayed incomplete.
    ///
    /// Bytes that land a second time, after their record was cleared, would make a later record fail its check for ever.
    pub fn is_stuck(&mut self) -> bool {
        let is_waiting = self.has_record() && self.stuck.0 == self.next.0;
        self.stuck = (self.next.0, if is_waiting { self.stuck.1.saturating_add(1) } else { 0 });
        self.stuck.1 >= STUCK_TICKS
    }

    /// The next record, if all of it has landed. It stays until it is cleared.
    #[inline(always)]
    pub fn take(&mut self) -> Option<(Header, Span, RingPosition)> {
        // No check is zero, so an idle poll need look no further.
        let header = Header(self.head.span().read_words().filter(|words| words[0] != 0)?);
        with_extent(
            header.len(),
            #[inline(always)]
            |extent| {
                let (_, blocks) = self.memory.record(self.next, extent);
                if header.len() > extent || header.0[0] as u32 != check(header, blocks) {
                    return None;
                }
                fence(Acquire);
                let at = self.next.advance(extent);
                self.head = self.memory.head(self.next);
                Some((header, blocks.take(header.len()), at))
            },
        )
    }
}

/// The rings that are polled. The one that had the last record comes first.
#[derive(Default)]
pub struct Readers {
    all: Vec<Reader>,
    polls: u8,
}

pub enum Found<'a> {
    Nothing,
    Record(&'a mut Reader),
    /// All rings must be polled, which also keeps a busy one from starving the others.
    Unknown,
}

impl Readers {
    pub fn add(&mut self, reader: Reader) {
        self.all.push(reader);
    }

    pub fn remove(&mut self, peer: PeerIndex) {
        self.all.retain(|reader| reader.peer != peer);
    }

    /// Every poll looks at every ring, as a host may poll only once in milliseconds.
    #[inline(always)]
    pub fn find(&mut self) -> Found<'_> {
        self.polls = self.polls.wrapping_sub(1);
        let Some((first, others)) = self.all.split_first() else { return Found::Nothing };
        if self.polls == 0 {
            return Found::Unknown;
        } else if !first.has_record() {
            if others.is_empty() || Self::first_words(others) == 0 {
                return Found::Nothing;
            }
            self.bring_forward();
        }
        Found::Record(&mut self.all[0])
    }

    #[inline(never)]
    fn first_words(readers: &[Reader]) -> u64 {
        readers.iter().fold(0, |words, reader| words | reader.first_word())
    }

    #[inline(never)]
    fn bring_forward(&mut self) {
        let at = self.all.iter().position(Reader::has_record);
        self.all.swap(0, at.unwrap_or(0));
    }
}

impl std::ops::Deref for Readers {
    type Target = [Reader];

    #[inline(always)]
    fn deref(&self) -> &[Reader] {
        &self.all
    }
}

impl std::ops::DerefMut for Readers {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Reader] {
        &mut self.all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Registration;
    use crate::link::rdma::wire::header::Grant;
    use proptest::prelude::*;

    fn chunk(filler: u8) -> Chunk {
        Chunk {
            memory: Span::leak(&[filler; BYTES]),
            registration: Registration { id: 0, local_key: 0, remote_key: 0, remote_start: 0 },
        }
    }

    proptest! {
        #![proptest_config(crate::base::seeded(300))]

        #[test]
        fn a_record_is_taken_exactly_when_its_last_nonzero_byte_lands(
            (data, order) in prop::collection::vec(prop_oneof![Just(0), Just(255), any::<u8>()], 0..100)
                .prop_flat_map(|data| (Just(data.clone()), Just((0..HEADER_BYTES + data.len()).collect::<Vec<_>>()).prop_shuffle())),
            start in 0..UNITS as u16,
        ) {
            let (mut writer, mut reader) = (Writer::new(&chunk(0xee), Remote::default()), Reader::new(0, Memory::of(&chunk(0))));
            (writer.next, reader.next, reader.head) = (RingPosition(start), RingPosition(start), reader.memory.head(RingPosition(start)));
            let header = Header::new(1, data.len(), 2, 3, Grant::new(0, 0));
            let (sge, to) = writer.build(header, data.len(), |room| _ = room.append_bytes(&data));
            let record = writer.mirror.0.span().part_at(sge.address, sge.len as usize).unwrap().to_vec();
            for at in order.into_iter().filter(|&at| record[at] != 0) {
                prop_assert!(reader.take().is_none());
                reader.memory.0.span().skip(to.address as usize + at).append_bytes(&[record[at]]);
            }
            let (_, taken, position) = reader.take().unwrap();
            prop_assert_eq!(taken.to_vec(), data);
            reader.memory.clear(position, taken.len());
            prop_assert!(reader.memory.0.span().to_vec().iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn a_record_in_any_of_16_rings_is_found_by_the_next_poll_and_a_spoilt_one_counts_as_stuck() {
        for peer in 0..16 {
            let (mut readers, rings) = (Readers::default(), [(); 16].map(|()| Memory::of(&chunk(0))));
            rings.iter().enumerate().for_each(|(peer, &memory)| readers.add(Reader::new(peer, memory)));
            (0..600).for_each(|_| assert!(!matches!(readers.find(), Found::Record(_))));
            assert!(!(0..100).any(|_| readers[peer].is_stuck()));
            rings[peer].0.span().write_words([1, 0]);
            let Found::Record(reader) = readers.find() else { panic!("ring {peer} was passed over") };
            assert_eq!((reader.peer, (1..100).find(|_| reader.is_stuck())), (peer, Some(STUCK_TICKS)));
        }
    }

    #[test]
    fn the_last_packet_of_a_write_is_never_all_zeros() {
        let mut writer = Writer::new(&chunk(0xee), Remote::default());
        for (ones, len, written) in [(0, 2000, 0), (240, 241, 240), (241, 2000, 256), (1001, 1001, 1001), (0, 200, 200)]
        {
            let data = [vec![1; ones], vec![0; len - ones]].concat();
            let header = Header::new(1, len, 2, 3, Grant::new(0, 0));
            let (sge, _) = writer.build(header, len, |room| _ = room.append_bytes(&data));
            assert_eq!(sge.len as usize, (HEADER_BYTES + written).next_multiple_of(WRITE_STEP));
        }
    }

    #[test]
    fn the_newest_records_are_found_whatever_credits_have_come_back() {
        let mut writer = Writer::new(&chunk(0), Remote::default());
        let lens = [LARGEST, 0, 200, 7].repeat(40);
        for (serial, &len) in lens.iter().enumerate() {
            let header = Header::new(0, len, serial as u16, 0, Grant::new(0, 0));
            writer.build(header, len, |room| _ = room.append_bytes(&vec![serial as u8; len]));
        }
        for out in 0..=CREDITS {
            let found: Vec<_> = writer.records(CREDITS - out).map(|(_, data)| data.to_vec()).collect();
            let first = (0..=lens.len())
                .find(|&first| lens[first..].iter().map(|&len| units(len)).sum::<u16>() <= out)
                .unwrap();
            assert!(
                found == Vec::from_iter((first..lens.len()).rev().map(|serial| vec![serial as u8; lens[serial]])),
                "{out}"
            );
        }
    }
}
