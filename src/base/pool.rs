//! Size-classed blocks for descriptors: room for the host's own descriptor, then the payload.
#![allow(unsafe_code)]

use super::error::{Result, Status};
use super::span::Span;
use slab::Slab;
use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// Holds Open MPI's descriptor (104 bytes) and its two segments.
const HEADROOM: usize = 144;
const SMALLEST: usize = 64;
const CLASSES: usize = 12;
const LARGEST: usize = SMALLEST << (CLASSES - 1);
/// What a class keeps for reuse. The rest of a burst goes back to the allocator.
const IDLE_BYTES: usize = 256 << 10;
const FEWEST_IDLE_BLOCKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Pool,
    Host,
    Engine,
}

#[repr(C, align(16))]
struct Prefix {
    headroom: MaybeUninit<[u8; HEADROOM]>,
    key: usize,
    class: u8,
    holder: Holder,
}

/// A block of some pool. It is valid until the pool takes it back or is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block(NonNull<Prefix>);

// SAFETY: a block is plain heap memory with one holder at a time.
unsafe impl Send for Block {}

impl Block {
    /// # Safety
    /// `headroom` must have come from `Block::headroom` of a block that is still valid.
    #[inline(always)]
    pub unsafe fn from_headroom<T>(headroom: NonNull<T>) -> Self {
        Self(headroom.cast())
    }

    /// Uninitialised room for the host's descriptor.
    #[inline(always)]
    pub fn headroom<T>(self) -> NonNull<T> {
        const { assert!(size_of::<T>() <= HEADROOM && align_of::<T>() <= align_of::<Prefix>()) };
        self.0.cast()
    }

    #[inline(always)]
    pub fn payload(self) -> Span {
        // SAFETY: the allocation has its class's capacity after the prefix.
        unsafe { Span::new(self.0.add(1).as_ptr().cast(), capacity(self.class())) }
    }

    #[inline(always)]
    pub fn holder(self) -> Holder {
        // SAFETY: the block is valid, and the host has no business past its headroom.
        unsafe { (*self.0.as_ptr()).holder }
    }

    #[inline(always)]
    pub fn hand_to(self, holder: Holder) {
        // SAFETY: as above.
        unsafe { (*self.0.as_ptr()).holder = holder }
    }

    #[inline(always)]
    fn class(self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.0.as_ptr()).class.into() }
    }
}

const fn capacity(class: usize) -> usize {
    SMALLEST << class
}

fn layout(class: usize) -> Layout {
    Layout::from_size_align(size_of::<Prefix>() + capacity(class), align_of::<Prefix>()).expect("a class is small")
}

#[derive(Default)]
pub struct Pool {
    idle: [Vec<Block>; CLASSES],
    /// Every live block, so that dropping the pool also frees those that a host never gave back.
    all: Slab<Block>,
    /// The payload of all those blocks together.
    bytes: usize,
}

impl Pool {
    #[inline]
    pub fn take(&mut self, size: usize) -> Result<Block> {
        if size > LARGEST {
            return Err(Status::TooLarge.into());
        }
        let class = (size.max(SMALLEST).next_power_of_two() / SMALLEST).ilog2() as usize;
        let block = match self.idle[class].pop() {
            Some(block) => block,
            None => self.allocate(class)?,
        };
        block.hand_to(Holder::Host);
        Ok(block)
    }

    #[cold]
    fn allocate(&mut self, class: usize) -> Result<Block> {
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc::alloc(layout(class)) };
        let prefix = NonNull::new(memory.cast::<Prefix>()).ok_or(Status::NoMemory)?;
        let key = self.all.insert(Block(prefix));
        self.bytes += capacity(class);
        // SAFETY: the allocation is new and begins with room for a prefix.
        unsafe {
            prefix.write(Prefix { headroom: MaybeUninit::uninit(), key, class: class as u8, holder: Holder::Pool })
        };
        Ok(Block(prefix))
    }

    #[inline]
    pub fn give_back(&mut self, block: Block) {
        assert!(block.holder() != Holder::Pool, "a block was given back twice");
        let idle = &mut self.idle[block.class()];
        if idle.len() < FEWEST_IDLE_BLOCKS || idle.len() * (size_of::<Prefix>() + block.payload().len()) < IDLE_BYTES {
            block.hand_to(Holder::Pool);
            idle.push(block);
        } else {
            self.bytes -= block.payload().len();
            // SAFETY: the block is valid, and leaves `all`, so it is freed only here.
            unsafe { free(self.all.remove((*block.0.as_ptr()).key)) };
        }
    }

    /// What the pool has allocated for payload, of which at most a few MiB are idle.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn blocks_in_use(&self) -> usize {
        self.all.len() - self.idle.iter().map(Vec::len).sum::<usize>()
    }
}

/// # Safety
/// The block must be valid, and is not afterwards.
unsafe fn free(block: Block) {
    // SAFETY: it was allocated with its class's layout.
    unsafe { alloc::dealloc(block.0.as_ptr().cast(), layout(block.class())) }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: `all` holds each valid block once.
        self.all.drain().for_each(|block| unsafe { free(block) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded(64))]

        #[test]
        fn blocks_fit_and_never_overlap(steps in prop::collection::vec((0..18u32, any::<u32>(), any::<bool>()), 1..200)) {
            let mut pool = Pool::default();
            let mut held: Vec<(Block, Vec<u8>)> = Vec::new();
            for (serial, (bits, random, give_back)) in steps.into_iter().enumerate() {
                if give_back && !held.is_empty() {
                    let (block, bytes) = held.swap_remove(random as usize % held.len());
                    prop_assert_eq!(block.payload().take(bytes.len()).to_vec(), bytes);
                    pool.give_back(block);
                } else {
                    let bytes = vec![serial as u8; random as usize % ((1 << bits) + 1)];
                    let block = pool.take(bytes.len()).unwrap();
                    prop_assert!(block.payload().len() <= SMALLEST.max(2 * bytes.len()));
                    block.payload().append_bytes(&bytes);
                    held.push((block, bytes));
                }
                prop_assert_eq!(pool.blocks_in_use(), held.len());
            }
        }
    }

    #[test]
    fn a_burst_is_not_kept() {
        let mut pool = Pool::default();
        let burst: Vec<Block> = (0..1000).map(|_| pool.take(4096).unwrap()).collect();
        burst.into_iter().for_each(|block| pool.give_back(block));
        assert!((FEWEST_IDLE_BLOCKS..=IDLE_BYTES / 4096).contains(&pool.all.len()));
        assert_eq!(pool.take(LARGEST + 1).unwrap_err().status(), Status::TooLarge);
    }
}
