//! A bounds-checked view of memory that Rust does not own: a host's buffer, or a ring that a peer also maps.
//!
//! Such memory can change at any time, so no reference to it is ever made. A span has no lifetime, because an
//! operation outlasts the call that starts it. So a safe function may make one only over memory from `heap.rs`, where
//! a stale span is harmless. Every other span comes from an `unsafe` call, whose caller says how long it lasts.
#![allow(unsafe_code)]

use super::cpu::{self, BLOCK};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: whoever made the span vouched for the memory on every thread.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0 };

    /// # Safety
    /// While this span or any part of it is in use, the bytes must stay mapped and readable, and writable if the
    /// span is given as a destination.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), len }
    }

    /// Views these items as a source of bytes.
    ///
    /// # Safety
    /// Nothing may write through the span, or use it once the borrow has ended.
    #[inline(always)]
    pub unsafe fn of<Item: zerocopy::IntoBytes>(items: &[Item]) -> Self {
        Self { start: items.as_ptr().cast_mut().cast(), len: size_of_val(items) }
    }

    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self { start: self.start.wrapping_add(offset), len })
    }

    /// The part that begins at an absolute address.
    #[inline]
    pub fn part_at(self, address: u64, len: usize) -> Option<Self> {
        self.part((address as usize).checked_sub(self.start.addr())?, len)
    }

    /// What is left after `count` bytes, if anything.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count }
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline(always)]
    pub fn take(self, count: usize) -> Self {
        Self { start: self.start, len: count.min(self.len) }
    }

    /// Writes to each cache line of the span, which takes the lines out of other cores' caches and destroys the
    /// contents.
    #[inline(always)]
    pub fn spoil_lines(self) {
        for at in (0..self.len).step_by(cpu::CACHE_LINE) {
            // SAFETY: the span was vouched for and holds the byte.
            unsafe { self.start.add(at).write_volatile(0) };
        }
    }

    /// Copies `source` to the front, and returns the room after it.
    #[inline(always)]
    pub fn append(self, source: Span) -> Self {
        assert!(source.len <= self.len);
        // SAFETY: both spans were vouched for, and the source fits.
        unsafe { cpu::copy(source.start, self.start, source.len) };
        self.skip(source.len)
    }

    /// As `append`, for a header that has just been written. A header of two words is copied word by word; see
    /// `cpu::apart`.
    #[inline(always)]
    pub fn append_header(self, source: Span) -> Self {
        if source.len != cpu::BLOCK {
            return self.append(source);
        }
        assert!(source.len <= self.len);
        let [from, to] = [source, self].map(|span| span.start.cast::<std::mem::MaybeUninit<u64>>());
        for at in 0..2 {
            // SAFETY: both spans were vouched for, and hold two words.
            unsafe { to.add(at).write_unaligned(cpu::apart(from.add(at).read_unaligned())) };
        }
        self.skip(source.len)
    }

    #[inline(always)]
    pub fn append_bytes(self, bytes: &[u8]) -> Self {
        self.append(Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() })
    }

    /// A private copy of the first `N` bytes, which a peer cannot change after they are checked.
    #[inline(always)]
    pub fn read<const N: usize>(self) -> Option<[u8; N]> {
        // SAFETY: the span was vouched for and holds `N` bytes.
        (N <= self.len).then(|| unsafe { self.start.cast::<[u8; N]>().read() })
    }

    /// The first `N` words, as they are at this moment.
    #[inline(always)]
    pub fn read_words<const N: usize>(self) -> Option<[u64; N]> {
        /// A peer chooses where its fragment lies, so the words may be unaligned.
        #[repr(C, packed)]
        struct Word(u64);
        // SAFETY: the span was vouched for, and the word is one of the `N` that it holds.
        let read = |at| unsafe { self.start.cast::<Word>().add(at).read_volatile().0 };
        (self.len >= 8 * N).then(|| std::array::from_fn(read))
    }

    #[inline(always)]
    pub fn load_word(self) -> u64 {
        assert!(self.take(8).is_word(8));
        // SAFETY: the span was vouched for and holds an aligned word.
        unsafe { AtomicU64::from_ptr(self.start.cast()) }.load(std::sync::atomic::Ordering::Acquire)
    }

    #[inline(always)]
    pub fn write_words(self, words: [u64; 2]) {
        assert!(self.len >= BLOCK);
        // SAFETY: the span was vouched for and holds two words.
        unsafe { self.start.cast::<[u64; 2]>().write_unaligned(words) }
    }

    /// Iterates over the span's whole blocks of 16 bytes.
    #[inline(always)]
    pub fn blocks(self) -> impl DoubleEndedIterator<Item = [u64; 2]> + ExactSizeIterator {
        // SAFETY: the span was vouched for and holds the block.
        (0..self.len / BLOCK).map(move |block| unsafe { self.start.cast::<[u64; 2]>().add(block).read_unaligned() })
    }

    /// Adds up the bytes of the span, whose length must be a multiple of a cache line.
    #[inline(always)]
    pub fn sum_of_lines(self) -> u32 {
        // SAFETY: the span was vouched for and holds the lines.
        unsafe { cpu::sum_of_lines(self.start, self.len / cpu::CACHE_LINE) }
    }

    #[inline(always)]
    pub fn zero(self) {
        // SAFETY: the span was vouched for.
        unsafe { self.start.write_bytes(0, self.len) }
    }

    #[inline(always)]
    pub fn copy_to(self, bytes: &mut [u8]) {
        Self { start: bytes.as_mut_ptr(), len: bytes.len() }.append(self);
    }

    pub fn push_onto(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        Self { start: bytes.spare_capacity_mut().as_mut_ptr().cast(), len: self.len }.append(self);
        // SAFETY: that many more bytes have just been written.
        unsafe { bytes.set_len(bytes.len() + self.len) };
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.push_onto(&mut bytes);
        bytes
    }

    /// The span as one word, if it has that size and alignment.
    pub fn as_atomic_u64(&self) -> Option<&AtomicU64> {
        // SAFETY: the span was vouched for, and its size and alignment are right.
        self.is_word(8).then(|| unsafe { AtomicU64::from_ptr(self.start.cast()) })
    }

    pub fn as_atomic_u32(&self) -> Option<&AtomicU32> {
        // SAFETY: as above.
        self.is_word(4).then(|| unsafe { AtomicU32::from_ptr(self.start.cast()) })
    }

    #[inline(always)]
    fn is_word(self, size: usize) -> bool {
        self.len == size && self.start.addr().is_multiple_of(size)
    }
}

/// A span whose length is a constant, so that the checks of its parts cost nothing.
#[derive(Clone, Copy)]
pub struct FixedSpan<const LEN: usize>(NonNull<u8>);

// SAFETY: as for `Span`.
unsafe impl<const LEN: usize> Send for FixedSpan<LEN> {}

impl<const LEN: usize> FixedSpan<LEN> {
    /// Its first `LEN` bytes, if it has so many.
    #[inline(always)]
    pub fn new(span: Span) -> Option<Self> {
        NonNull::new(span.part(0, LEN)?.start).map(Self)
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        Span { start: self.0.as_ptr(), len: LEN }
    }
}

#[cfg(test)]
impl Span {
    /// Flips a high bit of the address, so that it faults as device memory does. A second call undoes the first.
    pub fn aliased(self) -> Self {
        Self { start: self.start.map_addr(|address| address ^ 1 << 62), len: self.len }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_length_copies_exactly_its_bytes() {
        for len in 0..200 {
            let source: Vec<u8> = (1..=len as u8).collect();
            let target = Span::leak(&[0; 210]);
            assert_eq!(target.skip(3).append_bytes(&source).len(), 207 - len);
            assert_eq!(target.to_vec(), [&[0; 3][..], &source, &vec![0; 207 - len]].concat());
        }
    }

    #[test]
    fn long_copies_are_exact_at_every_distance_within_a_page() {
        let bytes: Vec<u8> = (0..5000).map(|at| (at % 251 + 1) as u8).collect();
        for distance in 8190..8230 {
            let memory = Span::leak(&[&bytes[..], &[0; 8300]].concat());
            memory.skip(distance).append(memory.take(5000));
            assert!(memory.skip(distance - 1).take(5002).to_vec() == [&[0], &bytes[..], &[0]].concat());
        }
    }

    #[test]
    fn a_source_may_overlap_its_destination_and_words_may_be_unaligned() {
        let memory = Span::leak(&(0..=255).collect::<Vec<u8>>());
        memory.skip(1).append(memory.take(255));
        assert_eq!(memory.skip(1).read_words(), Some([0x0706_0504_0302_0100, 0x0f0e_0d0c_0b0a_0908]));
    }

    #[test]
    fn the_sum_of_lines_counts_every_byte_once() {
        let bytes: Vec<u8> = (0..2200u32).map(|at| (at * at % 256) as u8).collect();
        for len in (0..2176).step_by(64) {
            let expected: u32 = bytes[1..][..len].iter().map(|&byte| u32::from(byte)).sum();
            assert_eq!(Span::leak(&bytes).skip(1).take(len).sum_of_lines(), expected);
        }
    }

    #[test]
    fn parts_stay_inside() {
        let span = Span::leak(&[0; 16]);
        let address = span.start().addr() as u64;
        assert_eq!(span.part(16, 0).map(Span::len), Some(0));
        assert_eq!(span.part_at(address + 8, 8).map(Span::len), Some(8));
        for outside in [span.part(9, 8), span.part(1, usize::MAX), span.part_at(address - 1, 1)] {
            assert!(outside.is_none());
        }
    }
}
