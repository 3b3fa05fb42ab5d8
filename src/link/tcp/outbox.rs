//! The frames that a connection has accepted and the kernel has not yet taken, and the choice of when to write them.
#![allow(unsafe_code)]

use super::buffers::{Queue, Spares};
use super::socket::Socket;
use super::wire::{Frame, HEADER_BYTES, framed};
use crate::base::span::Span;
use rustix::io::Result;
use std::time::{Duration, Instant};

/// So many sends of a burst leave at once, since most bursts are no longer.
const UNBATCHED_SENDS: u32 = 2;
/// A batch of this size is written without waiting for the burst's end.
pub const BATCH_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Outbox {
    queue: Queue,
    /// The kernel took only a part of the last write, so the next waits until it reports room.
    pub is_blocked: bool,
    pub accepted: u64,
}

impl Outbox {
    pub fn waiting(&self) -> usize {
        self.queue.bytes().len()
    }

    pub fn has_room_for(&self, len: usize) -> bool {
        self.queue.room_left() >= framed(len)
    }

    /// There must be room.
    pub fn push(&mut self, spares: &mut Spares, frame: Frame, len: usize, fill: impl FnOnce(Span)) {
        self.accepted += framed(len) as u64;
        self.queue.push(spares, |room| {
            let data = room.take(framed(len)).append_bytes(&frame.encode());
            data.skip(len).zero();
            fill(data.take(len));
            framed(len)
        });
    }

    /// Gives how many bytes the kernel took.
    pub fn flush(&mut self, socket: &Socket, spares: &mut Spares) -> Result<usize> {
        let count = if self.queue.is_empty() { 0 } else { socket.write(&[self.queue.bytes()])? };
        self.queue.pop(spares, count);
        self.is_blocked = !self.queue.is_empty();
        Ok(count)
    }

    /// Writes what waits, and then a stream frame straight from the front of `data`. Gives how much of `data` has been
    /// accepted, and how much of that had to be copied because the kernel's buffer filled within the frame.
    pub fn stream(&mut self, socket: &Socket, spares: &mut Spares, tag: u16, data: Span) -> Result<(usize, usize)> {
        let data = data.take(self.queue.room_left().saturating_sub(HEADER_BYTES));
        if data.len() == 0 {
            return self.flush(socket, spares).map(|_| (0, 0));
        }
        let (waiting, header) = (self.queue.bytes(), Frame::Stream { tag, len: data.len() }.encode());
        // SAFETY: the span is only read, and only in this function.
        let header = unsafe { Span::of(&header) };
        let count = socket.write(&[waiting, header, data])?;
        self.queue.pop(spares, count.min(waiting.len()));
        self.is_blocked = count < waiting.len() + HEADER_BYTES + data.len();
        let Some(written @ 1..) = count.checked_sub(waiting.len()) else { return Ok((0, 0)) };
        let (header, rest) = (header.skip(written), data.skip(written.saturating_sub(HEADER_BYTES)));
        if self.is_blocked {
            self.queue.push(spares, |room| room.len() - room.append(header).append(rest).len());
        }
        self.accepted += (HEADER_BYTES + data.len()) as u64;
        Ok((data.len(), rest.len()))
    }

    pub fn discard(&mut self, spares: &mut Spares) {
        self.queue.pop(spares, self.waiting());
        self.is_blocked = false;
    }
}

/// A run of sends to one peer, in quick succession and with no poll between them.
#[derive(Default)]
pub struct Burst {
    poll: u64,
    sends: u32,
    last: Option<Instant>,
}

impl Burst {
    /// Counts a send. Gives the time if the send should wait for those that are likely to follow.
    pub fn holds_back(&mut self, poll: u64, gap: Duration) -> Option<Instant> {
        self.sends = if std::mem::replace(&mut self.poll, poll) == poll { self.sends.saturating_add(1) } else { 1 };
        let now = (self.sends > UNBATCHED_SENDS).then(Instant::now)?;
        self.last.replace(now).is_some_and(|last| now - last < gap).then_some(now)
    }

    /// The time that a write takes is no pause of the caller's.
    pub fn note_write(&mut self) {
        if self.sends >= UNBATCHED_SENDS {
            self.last = Some(Instant::now());
        }
    }
}
