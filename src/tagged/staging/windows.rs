//! Pooled host buffers, each of which holds one window of a message while that is copied and sent.

use crate::base::error::{Error, Result};
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::memory::{Accelerator, Copy, CopyId};

const BOUNCE_BYTES: usize = 16 << 10;
/// With more bytes in use, no message copies ahead. Each still gets one buffer, so none waits for another.
const BUDGET: usize = 32 << 20;

/// A buffer is whole pages, as accelerators pin them.
struct Buffer {
    _memory: Storage,
    pages: Span,
}

pub struct Window {
    buffer: Buffer,
    /// Where the window begins in its message.
    pub offset: usize,
    pub len: usize,
    copy: Option<CopyId>,
}

impl Window {
    pub fn end(&self) -> usize {
        self.offset + self.len
    }

    /// The window's bytes from this place in the message on.
    pub fn bytes_from(&self, offset: usize) -> Span {
        self.buffer.pages.take(self.len).skip(offset - self.offset)
    }

    pub fn is_being_copied(&self) -> bool {
        self.copy.is_some()
    }
}

pub struct Pool {
    pub accelerator: Option<Box<dyn Accelerator>>,
    pub window_bytes: usize,
    depth: usize,
    /// The idle buffers of `BOUNCE_BYTES`, and those of a whole window.
    idle: [Vec<Buffer>; 2],
    pub in_use: usize,
    bytes_in_use: usize,
}

impl Pool {
    pub fn new(window_bytes: usize, depth: usize) -> Self {
        let (accelerator, idle, in_use, bytes_in_use) = Default::default();
        Self { accelerator, window_bytes, depth, idle, in_use, bytes_in_use }
    }

    pub fn has_room(&self) -> bool {
        self.bytes_in_use < BUDGET
    }

    /// How many windows a message may have now.
    pub fn depth(&self) -> usize {
        if self.has_room() { self.depth } else { 1 }
    }

    /// Gives a window for what lies between these places in a message, or for as much as fits.
    pub fn take(&mut self, offset: usize, end: usize) -> Window {
        let len = self.window_bytes.min(end - offset);
        let page = rustix::param::page_size();
        let size = if len > BOUNCE_BYTES { self.window_bytes.next_multiple_of(page) } else { BOUNCE_BYTES };
        let buffer = self.idle[usize::from(size > BOUNCE_BYTES)].pop().unwrap_or_else(|| {
            let _memory = Storage::new(size.next_multiple_of(page));
            Buffer { pages: _memory.span().take(size), _memory }
        });
        (self.in_use, self.bytes_in_use) = (self.in_use + 1, self.bytes_in_use + size);
        Window { buffer, offset, len, copy: None }
    }

    fn accelerator(&mut self) -> &mut dyn Accelerator {
        self.accelerator.as_deref_mut().expect("it has said that the memory is its own")
    }

    /// `message` is the whole message in device memory.
    pub fn start_copy(&mut self, window: &mut Window, message: Span, is_to_device: bool) -> Result<()> {
        let (device, staging) = (message.skip(window.offset).take(window.len), window.buffer.pages);
        window.copy = Some(self.accelerator().start_copy(Copy { device, staging, is_to_device }).map_err(explain)?);
        Ok(())
    }

    /// Whether no copy of the window is under way.
    pub fn is_settled(&mut self, window: &mut Window) -> Result<bool> {
        let outcome = window.copy.map_or(Ok(true), |copy| self.accelerator().has_ended(copy).map_err(explain));
        window.copy.take_if(|_| !matches!(outcome, Ok(false)));
        outcome
    }

    /// Waits for the window's copy, as the device's memory is the host's again once its request has ended.
    pub fn give_back(&mut self, mut window: Window) {
        while let Ok(false) = self.is_settled(&mut window) {
            std::hint::spin_loop();
        }
        let size = window.buffer.pages.len();
        (self.in_use, self.bytes_in_use) = (self.in_use - 1, self.bytes_in_use - size);
        let idle = &mut self.idle[usize::from(size > BOUNCE_BYTES)];
        if idle.len() < self.depth || idle.len() * size < BUDGET {
            idle.push(window.buffer);
        } else {
            self.accelerator().forget(window.buffer.pages);
        }
    }
}

fn explain(error: Error) -> Error {
    error.within("cannot copy device memory")
}

impl Drop for Pool {
    fn drop(&mut self) {
        for buffer in std::mem::take(&mut self.idle).into_iter().flatten() {
            self.accelerator().forget(buffer.pages);
        }
    }
}
