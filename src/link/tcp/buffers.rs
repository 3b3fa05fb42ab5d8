//! Bytes on their way to or from a socket. A connection holds memory only while it has such bytes.

use super::wire::{HEADER_BYTES, LARGEST_STREAM};
use crate::base::span::Span;
use crate::base::storage::Storage;

pub const BUFFER_BYTES: usize = HEADER_BYTES + LARGEST_STREAM;
const MOST_SPARES: usize = 8;

/// The buffers that no connection needs at the moment.
#[derive(Default)]
pub struct Spares(Vec<Storage>);

#[derive(Default)]
pub struct Queue {
    buffer: Option<Storage>,
    head: usize,
    tail: usize,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    pub fn bytes(&self) -> Span {
        self.buffer.as_ref().map_or(Span::EMPTY, |buffer| buffer.span().take(self.tail).skip(self.head))
    }

    pub fn room_left(&self) -> usize {
        BUFFER_BYTES - self.tail
    }

    /// Lets `fill` write after the last byte. It gives how many bytes it has written.
    pub fn push(&mut self, spares: &mut Spares, fill: impl FnOnce(Span) -> usize) {
        let buffer = self.buffer.get_or_insert_with(|| spares.0.pop().unwrap_or_else(|| Storage::new(BUFFER_BYTES)));
        self.tail += fill(buffer.span().skip(self.tail));
        self.pop(spares, 0);
    }

    pub fn pop(&mut self, spares: &mut Spares, count: usize) {
        self.head += count;
        if self.is_empty() {
            let buffer = std::mem::take(self).buffer;
            spares.0.extend(buffer.filter(|_| spares.0.len() < MOST_SPARES));
        }
    }

    /// Moves the bytes to the buffer's start, which is aligned.
    pub fn compact(&mut self) {
        if let Some(buffer) = self.buffer.as_ref().filter(|_| self.head > 0) {
            buffer.span().append(self.bytes());
            (self.head, self.tail) = (0, self.tail - self.head);
        }
    }
}
