//! The numbering, acknowledgement and replay of one peer's fragments, whichever carrier they travel on.
//!
//! Each lane numbers its fragments, and a copy of each is kept until the peer has acknowledged it. The receiver takes
//! only the bytes that it expects next, from any carrier. So to change carriers, a sender only has to send again what
//! is not acknowledged. A connection may keep the copies in its own pinned memory, and hands them over when it stops.

use super::inbox::{Arrival, Inbox, Location};
use super::wire::header::{Part, Position, has_reached, split_tag, tag_on};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::{Fragment, Lane, PeerIndex};
use std::collections::VecDeque;

/// Numbers start just below their wrap, so that all but the shortest traffic tests it.
const FIRST_NUMBER: u32 = u32::MAX - 20;

/// Each field counts the fragments of one lane, and wraps.
#[derive(Clone, Copy)]
struct Counts {
    sent: u32,
    acked: u32,
    received: u32,
    /// What the peer has been told of `received` by a carrier that loses nothing.
    reported: u32,
}

struct Copy {
    number: u32,
    tag: u16,
    bytes: Storage,
}

/// A fragment whose first `filled` bytes have arrived.
struct Partial {
    entry: u32,
    room: Span,
    filled: usize,
}

#[derive(Default)]
struct Buffered {
    /// The unacknowledged fragments that no carrier has a copy of, in order.
    copies: VecDeque<Copy>,
    /// The carrier has sent so many of the copies, and so many bytes of the next.
    cursor: (usize, usize),
    partial: Option<Partial>,
}

/// The bytes of the copies in all sessions.
#[derive(Default)]
pub struct Retained(usize);

impl Retained {
    pub fn bytes(&self) -> usize {
        self.0
    }
}

/// What became of bytes that have arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reception {
    /// They complete a fragment, which is in the inbox now.
    Queued,
    /// They were copied into a fragment that is still incomplete.
    Copied,
    Repeated,
    /// Something before them is missing.
    Early,
    Malformed,
}

pub struct Session {
    peer: PeerIndex,
    counts: [Counts; 2],
    /// Most sessions are idle or on a connection, and need none of this.
    buffered: Option<Box<[Buffered; 2]>>,
}

impl Session {
    pub fn new(peer: PeerIndex) -> Self {
        let [sent, acked, received, reported] = [FIRST_NUMBER; 4];
        Self { peer, counts: [Counts { sent, acked, received, reported }; 2], buffered: None }
    }

    #[inline(always)]
    pub fn peer(&self) -> PeerIndex {
        self.peer
    }

    pub fn sent(&self) -> [u32; 2] {
        self.counts.map(|counts| counts.sent)
    }

    pub fn received(&self) -> [u32; 2] {
        self.counts.map(|counts| counts.received)
    }

    /// Counts the fragments of both lanes and directions, and wraps.
    pub fn traffic(&self) -> u32 {
        self.sent()
            .iter()
            .chain(&self.received())
            .fold(0, |sum, count| sum.wrapping_add(count.wrapping_sub(FIRST_NUMBER)))
    }

    pub fn unacknowledged(&self) -> usize {
        self.counts.iter().map(|counts| counts.sent.wrapping_sub(counts.acked) as usize).sum()
    }

    #[inline(always)]
    pub fn is_acknowledged(&self, lane: Lane, number: u32) -> bool {
        !has_reached(number, self.counts[lane as usize].acked)
    }

    /// Numbers a fragment of which the carrier keeps the copy. None may be waiting before it.
    #[inline(always)]
    pub fn next_number(&mut self, lane: Lane) -> u32 {
        let sent = &mut self.counts[lane as usize].sent;
        std::mem::replace(sent, sent.wrapping_add(1))
    }

    /// Numbers a fragment that `fill` writes, and keeps it for `next_part`.
    pub fn queue(&mut self, retained: &mut Retained, lane: Lane, tag: u16, len: usize, fill: impl FnOnce(Span)) {
        let copy = Copy { number: self.next_number(lane), tag, bytes: Storage::new(len) };
        fill(copy.bytes.span());
        retained.0 += len;
        self.buffered(lane).copies.push_back(copy);
    }

    /// Takes over a carrier's copy, whose number has these low 16 bits. `rewind` must follow.
    pub fn adopt(&mut self, retained: &mut Retained, lane: Lane, sequence: u16, tag: u16, data: Span) {
        let Counts { sent, acked, .. } = self.counts[lane as usize];
        let age = u32::from(sequence.wrapping_sub(acked as u16));
        if age < sent.wrapping_sub(acked) {
            let copies = &mut self.buffered(lane).copies;
            if let Err(at) = copies.binary_search_by_key(&age, |copy| copy.number.wrapping_sub(acked)) {
                copies.insert(at, Copy { number: acked.wrapping_add(age), tag, bytes: Storage::copy_of(data) });
                retained.0 += data.len();
            }
        }
    }

    pub fn has_all_copies(&self, lane: Lane) -> bool {
        let Counts { sent, acked, .. } = self.counts[lane as usize];
        self.buffered.as_ref().map_or(0, |both| both[lane as usize].copies.len()) == sent.wrapping_sub(acked) as usize
    }

    /// Has the lane's unacknowledged fragments sent again, from this offset in the first.
    pub fn rewind(&mut self, lane: Lane, offset: usize) {
        assert!(self.has_all_copies(lane), "every unacknowledged fragment has a copy");
        if self.buffered.as_ref().is_some_and(|buffered| !buffered[lane as usize].copies.is_empty()) {
            let Buffered { copies, cursor, .. } = self.buffered(lane);
            *cursor = (0, if offset < copies[0].bytes.span().len() { offset } else { 0 });
        }
    }

    #[inline(always)]
    pub fn has_waiting(&self, lane: Lane) -> bool {
        self.buffered.as_ref().is_some_and(|both| both[lane as usize].cursor.0 < both[lane as usize].copies.len())
    }

    /// Gives the rest of the next fragment that waits. The carrier sends what it can of it, and calls `advance`.
    pub fn next_part(&self, lane: Lane) -> Option<(Part, Span)> {
        let &Buffered { ref copies, cursor: (at, offset), .. } = &self.buffered.as_ref()?[lane as usize];
        let Copy { number, tag, bytes } = copies.get(at)?;
        let (start, data) = (Position { number: *number, offset: offset as u32 }, bytes.span());
        Some((Part { start, total: data.len() as u32, tag: tag_on(lane, *tag) }, data.skip(offset)))
    }

    pub fn advance(&mut self, lane: Lane, len: usize) {
        let Buffered { copies, cursor, .. } = self.buffered(lane);
        let (at, offset) = (cursor.0, cursor.1 + len);
        *cursor = if offset < copies[at].bytes.span().len() { (at, offset) } else { (at + 1, 0) };
    }

    /// Takes the number of the fragment that the peer expects next. Returns whether that is the latest word on it,
    /// as acknowledgements overtake one another.
    #[inline(always)]
    fn note_ack(&mut self, lane: Lane, expected: u32) -> bool {
        let Counts { sent, acked, .. } = &mut self.counts[lane as usize];
        let is_current = expected.wrapping_sub(*acked) <= sent.wrapping_sub(*acked);
        if is_current {
            *acked = expected;
        }
        is_current
    }

    /// Does `note_ack`, and frees the copies of what has arrived.
    pub fn take_ack(&mut self, retained: &mut Retained, lane: Lane, expected: u32) -> bool {
        let is_current = self.note_ack(lane, expected);
        if let Some(buffered) = self.buffered.as_mut().filter(|_| is_current) {
            let Buffered { copies, cursor, .. } = &mut buffered[lane as usize];
            while let Some(copy) = copies.front().filter(|copy| !has_reached(copy.number, expected)) {
                retained.0 -= copy.bytes.span().len();
                copies.pop_front();
                *cursor = cursor.0.checked_sub(1).map_or((0, 0), |at| (at, cursor.1));
            }
            self.tidy();
        }
        is_current
    }

    /// Gives the acknowledgement for a carrier that loses nothing.
    #[inline(always)]
    pub fn report(&mut self, lane: Lane) -> u32 {
        let counts = &mut self.counts[lane as usize];
        counts.reported = counts.received;
        counts.received
    }

    pub fn owes_report(&self) -> bool {
        self.counts.iter().any(|counts| counts.reported != counts.received)
    }

    pub fn expected(&self, lane: Lane) -> Position {
        let partial = self.buffered.as_ref().and_then(|buffered| buffered[lane as usize].partial.as_ref());
        Position { number: self.counts[lane as usize].received, offset: partial.map_or(0, |each| each.filled as u32) }
    }

    /// Gives the number nearest to the expected one that has these low 16 bits.
    pub fn number_of(&self, lane: Lane, sequence: u16) -> u32 {
        let received = self.counts[lane as usize].received;
        received.wrapping_add_signed(i32::from(sequence.wrapping_sub(received as u16) as i16))
    }

    /// Counts a whole message and its acknowledgement, if it is the next and nothing else needs doing.
    #[inline(always)]
    pub fn take_if_plain(&mut self, sequence: u16, ack: u32) -> bool {
        let received = &mut self.counts[Lane::Messages as usize].received;
        let is_plain = sequence == *received as u16 && self.buffered.is_none();
        if is_plain {
            *received = received.wrapping_add(1);
            self.note_ack(Lane::Messages, ack);
        }
        is_plain
    }

    /// Takes a whole fragment, which stays where it lies.
    pub fn take_whole(&mut self, inbox: &mut Inbox, part: Part, data: Span, location: Location) -> Reception {
        let (lane, tag) = split_tag(part.tag);
        match part.start.number.wrapping_sub(self.counts[lane as usize].received) as i32 {
            ..0 => Reception::Repeated,
            1.. => Reception::Early,
            0 if !inbox.unpack(lane, Arrival { fragment: Fragment { peer: self.peer, tag, data }, location }) => {
                Reception::Malformed
            }
            0 => {
                let received = &mut self.counts[lane as usize].received;
                *received = received.wrapping_add(1);
                // Another carrier may have brought the front of it.
                self.drop_partial(inbox, lane);
                Reception::Queued
            }
        }
    }

    /// Takes `len` bytes of a fragment into the inbox's heap. `copy` gets the room, and how many of the bytes to skip.
    /// `locate` says what to free with the fragment, if they complete it.
    pub fn take_part(
        &mut self,
        inbox: &mut Inbox,
        (part, len): (Part, usize),
        copy: impl FnOnce(Span, usize),
        locate: impl FnOnce(u32) -> Location,
    ) -> Reception {
        let (lane, offset, total) = (split_tag(part.tag).0, part.start.offset as usize, part.total as usize);
        let expected = self.expected(lane);
        if total > LARGEST_FRAGMENT || offset + len > total {
            return Reception::Malformed;
        } else if !expected.has_reached(part.start) {
            return Reception::Early;
        } else if expected.has_reached(part.end(len)) {
            return Reception::Repeated;
        }
        let slot = self.buffered.as_mut().and_then(|buffered| buffered[lane as usize].partial.take());
        let Partial { entry, room, filled } = slot.unwrap_or_else(|| {
            let (entry, room) = inbox.allocate(total);
            Partial { entry, room, filled: 0 }
        });
        let mut reception = Reception::Malformed;
        if room.len() == total {
            copy(room.skip(filled), filled - offset);
            if offset + len < total {
                self.buffered(lane).partial = Some(Partial { entry, room, filled: offset + len });
                return Reception::Copied;
            }
            reception = self.take_whole(inbox, part, room, locate(entry));
        }
        if reception != Reception::Queued {
            inbox.discard(entry);
        }
        reception
    }

    /// Drops all that is unacknowledged or incomplete.
    pub fn abandon(&mut self, retained: &mut Retained, inbox: &mut Inbox) {
        for lane in crate::link::LANES {
            self.take_ack(retained, lane, self.counts[lane as usize].sent);
            self.drop_partial(inbox, lane);
        }
    }

    fn drop_partial(&mut self, inbox: &mut Inbox, lane: Lane) {
        if let Some(partial) = self.buffered.as_mut().and_then(|buffered| buffered[lane as usize].partial.take()) {
            inbox.discard(partial.entry);
        }
        self.tidy();
    }

    fn buffered(&mut self, lane: Lane) -> &mut Buffered {
        &mut self.buffered.get_or_insert_default()[lane as usize]
    }

    fn tidy(&mut self) {
        self.buffered.take_if(|both| both.iter().all(|each| each.copies.is_empty() && each.partial.is_none()));
    }
}
