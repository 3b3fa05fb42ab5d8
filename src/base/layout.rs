//! Layouts of non-contiguous data, and a cursor that packs or unpacks one in pieces of any size.
//!
//! A host's own description of a datatype is walked where it lies, so a message needs no set-up and no copy of it.
#![allow(unsafe_code)]

use super::cpu;
use super::span::Span;
use std::mem::MaybeUninit;

/// `count` blocks of `len` bytes. The first lies `offset` bytes from the origin, and each other `stride` bytes further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub offset: isize,
    pub count: usize,
    pub len: usize,
    pub stride: isize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Blocks(Blocks),
    /// The next `steps` steps are done `repeats` times, and the origin moves by `stride` each time. One more step,
    /// which is never read, closes the loop.
    Loop {
        steps: usize,
        repeats: usize,
        stride: isize,
    },
}

/// One element of a datatype, as a list of steps.
pub trait Description {
    fn steps(&self) -> usize;

    /// # Safety
    /// The index must be below `steps`, and not that of a step that closes a loop.
    unsafe fn step(&self, index: usize) -> Step;
}

/// Copies non-contiguous data to or from contiguous pieces. Each call continues where the last one stopped, and bytes
/// past the end of the data are left alone.
pub trait Packer {
    fn pack(&mut self, room: Span);
    fn unpack(&mut self, data: Span);
}

/// Blocks of one length in memory, a fixed distance apart.
#[derive(Clone, Copy)]
pub struct Run {
    first: *mut u8,
    count: usize,
    len: usize,
    stride: isize,
}

impl Run {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.count * self.len
    }

    #[inline(always)]
    pub fn blocks(self) -> impl Iterator<Item = Span> {
        // SAFETY: a run is a span, or a part of the memory that was vouched for to a cursor.
        (0..self.count)
            .map(move |at| unsafe { Span::new(self.first.wrapping_offset(at as isize * self.stride), self.len) })
    }
}

impl From<Span> for Run {
    #[inline(always)]
    fn from(span: Span) -> Self {
        Self { first: span.start(), count: 1, len: span.len(), stride: 0 }
    }
}

/// A loop whose body has at most this many blocks and bytes is a record, such as a small struct.
const MOST_FIELDS: usize = 8;
const LARGEST_RECORD: usize = 512;
/// Records are copied field by field, this many at a time, so that each pass finds their lines in the first cache.
const RECORDS_PER_BATCH: usize = 64;

/// The state of a loop that the cursor is inside.
#[derive(Clone, Copy)]
struct Frame {
    first: usize,
    end: usize,
    /// How many passes are still to finish, including the present one.
    left: usize,
    stride: isize,
    /// The origin before the loop began.
    origin: *mut u8,
    /// The packed size of one pass if the body is a record, and otherwise 0.
    record: usize,
}

#[derive(Clone)]
pub struct Cursor<D> {
    description: D,
    origin: *mut u8,
    frame: Frame,
    /// The loops around `frame`. Only a description with loops allocates.
    outer: Vec<Frame>,
    /// The position of the next byte: its step, its block within that step, and its offset in the block.
    step: usize,
    block: usize,
    within: usize,
}

impl<D: Description> Cursor<D> {
    /// Makes a cursor over `count` elements that lie `extent` bytes apart.
    ///
    /// # Safety
    /// The description's loops must nest. While the cursor is in use, every block of every element must be readable,
    /// and writable if it is to unpack.
    pub unsafe fn new(description: D, origin: *const u8, count: usize, extent: isize) -> Self {
        let (origin, end) = (origin.cast_mut(), if count == 0 { 0 } else { description.steps() });
        let frame = Frame { first: 0, end, left: count.max(1), stride: extent, origin, record: 0 };
        let mut cursor = Self { description, origin, frame, outer: Vec::new(), step: 0, block: 0, within: 0 };
        cursor.frame.record = cursor.record_size();
        cursor
    }

    fn record_size(&self) -> usize {
        let (mut fields, mut size) = (0, 0);
        for index in (self.frame.first..self.frame.end).filter(|_| self.frame.left > 1) {
            // SAFETY: the step is in the frame's body, and no inner loop has begun before it.
            let Step::Blocks(Blocks { count, len, .. }) = (unsafe { self.description.step(index) }) else { return 0 };
            (fields, size) = (fields + count, size + count * len);
            if fields > MOST_FIELDS || size > LARGEST_RECORD {
                return 0;
            }
        }
        size
    }

    /// Moves to the next pass, or out of the loop. Returns `false` at the end of the data.
    #[inline(always)]
    fn end_pass(&mut self) -> bool {
        if self.frame.left > 1 {
            self.frame.left -= 1;
            (self.origin, self.step) = (self.origin.wrapping_offset(self.frame.stride), self.frame.first);
            return true;
        }
        let Some(outer) = self.outer.pop() else { return false };
        (self.origin, self.step, self.frame) = (self.frame.origin, self.frame.end + 1, outer);
        true
    }

    fn enter_loop(&mut self, steps: usize, repeats: usize, stride: isize) {
        let (first, end) = (self.step + 1, self.step + 1 + steps);
        if repeats == 0 {
            self.step = end + 1;
            return;
        }
        let inner = Frame { first, end, left: repeats, stride, origin: self.origin, record: 0 };
        self.outer.push(std::mem::replace(&mut self.frame, inner));
        (self.step, self.frame.record) = (first, self.record_size());
    }

    fn transfer<const PACKS: bool>(&mut self, mut packed: Span) {
        while packed.len() > 0 {
            if self.step == self.frame.end {
                if !self.end_pass() {
                    return;
                }
                continue;
            }
            let is_at_a_record = self.step == self.frame.first && self.block | self.within == 0;
            if is_at_a_record && (1..=packed.len()).contains(&self.frame.record) {
                packed = packed.skip(self.transfer_records::<PACKS>(packed));
                continue;
            }
            // SAFETY: the step is in the frame's body, and the cursor passes over those that close loops.
            match unsafe { self.description.step(self.step) } {
                Step::Loop { steps, repeats, stride } => self.enter_loop(steps, repeats, stride),
                Step::Blocks(blocks) => packed = packed.skip(self.transfer_blocks::<PACKS>(blocks, packed)),
            }
        }
    }

    /// Passes over the next blocks, of at most `most` bytes in all, for a caller that does more than copy them.
    #[inline]
    pub fn next_run(&mut self, most: usize) -> Option<Run> {
        while most > 0 && (self.step != self.frame.end || self.end_pass()) {
            if self.step == self.frame.end {
                continue;
            }
            // SAFETY: the step is in the frame's body, and the cursor passes over those that close loops.
            match unsafe { self.description.step(self.step) } {
                Step::Loop { steps, repeats, stride } => self.enter_loop(steps, repeats, stride),
                Step::Blocks(blocks) => match self.take_run(blocks, most) {
                    run if run.bytes() > 0 => return Some(run),
                    _ => {}
                },
            }
        }
        None
    }

    /// Takes as many whole blocks as `most` bytes hold, or else a part of one.
    #[inline(always)]
    fn take_run(&mut self, Blocks { offset, count, len, stride }: Blocks, most: usize) -> Run {
        let first = self.origin.wrapping_offset(offset + self.block as isize * stride).wrapping_add(self.within);
        let (done, run) = if count == 0 || len == 0 {
            (count, Run { first, count: 1, len: 0, stride })
        } else if self.within > 0 || most < len || count - self.block == 1 {
            let part = most.min(len - self.within);
            self.within = if self.within + part == len { 0 } else { self.within + part };
            (usize::from(self.within == 0), Run { first, count: 1, len: part, stride })
        } else {
            let whole = (count - self.block).min(most / len);
            (whole, Run { first, count: whole, len, stride })
        };
        self.block += done;
        if self.block == count {
            (self.step, self.block) = (self.step + 1, 0);
        }
        run
    }

    /// Moves the next run. Returns how many bytes that was.
    #[inline(always)]
    fn transfer_blocks<const PACKS: bool>(&mut self, blocks: Blocks, packed: Span) -> usize {
        let run @ Run { first, count, len, stride } = self.take_run(blocks, packed.len());
        // SAFETY: the run lies inside the step's blocks, and `packed` holds it.
        unsafe {
            match count {
                1 => copy::<PACKS>(first, packed.start(), len),
                _ => copy_strided::<PACKS>((first, stride), (packed.start(), len), count, len),
            }
        }
        run.bytes()
    }

    /// Moves a batch of whole records, of which at least one fits. Returns how many bytes that was.
    fn transfer_records<const PACKS: bool>(&mut self, packed: Span) -> usize {
        let Frame { first, end, left, stride, record, .. } = self.frame;
        let (batch, mut field) = (left.min(packed.len() / record).min(RECORDS_PER_BATCH), packed.start());
        for index in first..end {
            // SAFETY: the step is in the frame's body, which has no loop.
            let Step::Blocks(blocks) = (unsafe { self.description.step(index) }) else {
                unreachable!("it is a record")
            };
            for block in 0..blocks.count {
                let place = self.origin.wrapping_offset(blocks.offset + block as isize * blocks.stride);
                // SAFETY: the loop has `batch` passes left, and `packed` holds that many records.
                unsafe { copy_strided::<PACKS>((place, stride), (field, record), batch, blocks.len) };
                field = field.wrapping_add(blocks.len);
            }
        }
        self.frame.left -= batch - 1;
        (self.origin, self.step) = (self.origin.wrapping_offset((batch - 1) as isize * stride), end);
        batch * record
    }
}

impl<D: Description> Packer for Cursor<D> {
    fn pack(&mut self, room: Span) {
        self.transfer::<true>(room);
    }

    fn unpack(&mut self, data: Span) {
        self.transfer::<false>(data);
    }
}

/// # Safety
/// Both pointers must be valid for `len` bytes, which must not overlap.
#[inline(always)]
unsafe fn copy<const PACKS: bool>(place: *mut u8, packed: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if PACKS { cpu::copy(place, packed, len) } else { cpu::copy(packed, place, len) } }
}

/// Copies `count` blocks of `len` bytes. Each side is given as its first block and its stride.
///
/// # Safety
/// As for `copy`, for each block.
#[inline(never)]
unsafe fn copy_strided<const PACKS: bool>(place: (*mut u8, isize), packed: (*mut u8, usize), count: usize, len: usize) {
    let pairs = (0..count)
        .map(|block| (place.0.wrapping_offset(block as isize * place.1), packed.0.wrapping_add(block * packed.1)));
    /// With a constant length each block takes a few moves, whereas a call of `memcpy` would cost several times as
    /// much.
    macro_rules! by_length {
        ($($fixed:literal)*) => {
            match len {
                $($fixed => pairs.for_each(|(place, packed)| {
                    let (from, to) = if PACKS { (place, packed) } else { (packed, place) };
                    // SAFETY: the caller's promise. The type allows for padding that the host has left undefined.
                    unsafe { to.cast::<MaybeUninit<[u8; $fixed]>>().write(from.cast::<MaybeUninit<[u8; $fixed]>>().read()) }
                }),)*
                // SAFETY: the caller's promise.
                _ => pairs.for_each(|(place, packed)| unsafe { copy::<PACKS>(place, packed, len) }),
            }
        };
    }
    by_length!(1 2 4 8 12 16 24 32 40 48 64);
}

#[cfg(test)]
pub mod tests;
