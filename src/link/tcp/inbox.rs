//! Cutting a connection's incoming bytes into fragments. Nothing in them is trusted.

use super::buffers::{Queue, Spares};
use super::socket::Socket;
use super::wire::{Frame, HEADER_BYTES, framed};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::link::Lane;

/// A read takes up to this much, which is always enough to complete a fragment.
const FULL_READ: usize = framed(LARGEST_FRAGMENT);
/// One stream is often followed by another. A short read leaves most of that to go straight to its receiver.
const READ_AFTER_A_STREAM: usize = 4096;
/// While the receiver awaits more of a stream, a read only has to show that more has come.
const READ_WITHIN_A_STREAM: usize = 64;

pub enum Head {
    Fragment,
    Incomplete,
    Goodbye,
    Damaged,
}

#[derive(Default)]
pub struct Inbox {
    queue: Queue,
    /// The bytes of the fragments in hand. They stay in place until `release`.
    taken: usize,
    /// The tag of the stream frame that is arriving, and how many of its bytes have not been handed out.
    stream: Option<(u16, usize)>,
    next_read: Option<usize>,
    pub arrived: u64,
}

impl Inbox {
    /// Gives how many bytes came. The head must be `Incomplete`, as the bytes in the buffer move.
    pub fn read(&mut self, socket: &Socket, spares: &mut Spares) -> rustix::io::Result<usize> {
        let (most, mut outcome) = (self.next_read.unwrap_or(FULL_READ), Ok(0));
        self.queue.compact();
        self.queue.push(spares, |room| {
            outcome = socket.read(room.take(most));
            outcome.unwrap_or(0)
        });
        if let Ok(count @ 1..) = outcome {
            (self.arrived, self.next_read) = (self.arrived + count as u64, None);
        }
        outcome
    }

    /// Finds what comes first. No fragment may be in hand.
    pub fn head(&mut self, lane: Lane, spares: &mut Spares) -> Head {
        if self.stream.is_none() {
            let Some(header) = self.queue.bytes().read() else { return Head::Incomplete };
            match Frame::decode(header, lane) {
                None => return Head::Damaged,
                Some(Frame::Goodbye) => return Head::Goodbye,
                Some(Frame::Fragment { .. }) => {}
                Some(Frame::Stream { tag, len }) => {
                    self.queue.pop(spares, HEADER_BYTES);
                    (self.stream, self.next_read) = (Some((tag, len)), Some(READ_AFTER_A_STREAM));
                }
            }
        }
        // A stream may end at any byte, but fragments are promised to be aligned.
        if !self.queue.bytes().start().addr().is_multiple_of(8) {
            self.queue.compact();
        }
        self.next(lane).map_or(Head::Incomplete, |_| Head::Fragment)
    }

    /// The fragment after those in hand, if it can be handed out as it lies.
    pub fn next(&self, lane: Lane) -> Option<(u16, Span)> {
        let bytes = self.queue.bytes().skip(self.taken);
        if let Some((tag, left)) = self.stream {
            return (self.taken == 0 && bytes.len() > 0).then(|| (tag, bytes.take(left.min(LARGEST_FRAGMENT))));
        }
        let Frame::Fragment { tag, len } = Frame::decode(bytes.read()?, lane)? else { return None };
        Some((tag, bytes.part(0, framed(len))?.skip(HEADER_BYTES).take(len)))
    }

    /// Takes in hand the fragment that `next` has given.
    pub fn take(&mut self, data: Span) {
        match &mut self.stream {
            Some((_, left)) => (*left, self.taken) = (*left - data.len(), data.len()),
            None => self.taken += framed(data.len()),
        }
    }

    pub fn has_only_what_is_in_hand(&self) -> bool {
        self.queue.bytes().len() == self.taken
    }

    /// Reads on in the stream that the fragment in hand belongs to, straight into `room`.
    pub fn read_in_place(&mut self, socket: &Socket, room: Span) -> rustix::io::Result<usize> {
        let is_next_in_the_socket = self.has_only_what_is_in_hand();
        let Some((_, left)) = self.stream.as_mut().filter(|_| is_next_in_the_socket) else { return Ok(0) };
        let count = if *left > 0 { socket.read(room.take(*left))? } else { 0 };
        *left -= count;
        self.arrived += count as u64;
        self.next_read = Some(if count < room.len() { READ_WITHIN_A_STREAM } else { READ_AFTER_A_STREAM });
        Ok(count)
    }

    pub fn release(&mut self, spares: &mut Spares) {
        self.queue.pop(spares, std::mem::take(&mut self.taken));
        self.stream.take_if(|(_, left)| *left == 0);
    }
}
