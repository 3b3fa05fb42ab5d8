//! The frames that a connection has accepted and the kernel has not yet taken, and the choice of when to write them.
#![allow(unsafe_code)]

use super::buffers::{Queue, Spares};
use super::socket::Socket;
use super::wire::{Frame, HEADER_BYTES, LARGEST_STREAM, framed};
use crate::base::span::Span;
use arrayvec::ArrayVec;
use rustix::io::Result;
use std::time::{Duration, Instant};

/// So many sends of a burst leave at once, since most bursts are no longer.
const UNBATCHED_SENDS: u32 = 2;
/// Each write ends in a short segment, which costs the kernel nearly as much as a full one.
const FRAMES_PER_WRITE: usize = 8;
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

    /// Writes what waits, and then stream frames straight from the front of `data`. Gives how much of `data` has been
    /// accepted, and how much of that had to be copied because the kernel's buffer filled within a frame.
    pub fn stream(&mut self, socket: &Socket, spares: &mut Spares, tag: u16, data: Span) -> Result<(usize, usize)> {
        // The rest of any frame must fit the queue, and what waits there will have gone before that is needed.
        let starts = (0..data.len()).step_by(LARGEST_STREAM).take(FRAMES_PER_WRITE);
        let frames: ArrayVec<_, FRAMES_PER_WRITE> = starts
            .map(|start| data.skip(start).take(LARGEST_STREAM))
            .map(|body| (Frame::Stream { tag, len: body.len() }.encode(), body))
            .collect();
        let mut parts = ArrayVec::<_, { 1 + 2 * FRAMES_PER_WRITE }>::from_iter([self.queue.bytes()]);
        // SAFETY: the spans are only read, and only in this function.
        parts.extend(frames.iter().flat_map(|(header, body)| [unsafe { Span::of(header) }, *body]));
        let count = socket.write(&parts)?;
        self.queue.pop(spares, count.min(parts[0].len()));
        self.is_blocked = count < parts.iter().map(|part| part.len()).sum();
        let (mut written, mut accepted, mut copied) = (count.saturating_sub(parts[0].len()), 0, 0);
        for frame in parts[1..].chunks(2) {
            let (header, body) = (frame[0], frame[1]);
            if written == 0 {
                break;
            } else if written < HEADER_BYTES + body.len() {
                let rest = body.skip(written.saturating_sub(HEADER_BYTES));
                self.queue.push(spares, |room| room.len() - room.append(header.skip(written)).append(rest).len());
                copied = rest.len();
            }
            self.accepted += (HEADER_BYTES + body.len()) as u64;
            (written, accepted) = (written.saturating_sub(HEADER_BYTES + body.len()), accepted + body.len());
        }
        Ok((accepted, copied))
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
