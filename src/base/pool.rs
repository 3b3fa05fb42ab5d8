//! Size-classed blocks for descriptors: room for the host's own descriptor, then the payload.
#![allow(unsafe_code)]

use super::error::{Result, Status};
use super::heap::Heap;
use super::span::Span;
use slab::Slab;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// The headroom holds Open MPI's descriptor (104 bytes) and its two segments.
const HEADROOM: usize = 144;
const SMALLEST: usize = 64;
const CLASSES: usize = 12;
const LARGEST: usize = SMALLEST << (CLASSES - 1);
/// How many idle bytes each size class keeps for reuse. The rest of a burst goes back to the heap.
const IDLE_BYTES: usize = 256 << 10;
const FEWEST_IDLE_BLOCKS: usize = 4;

/// Who may use a block at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Holder {
    /// It is zero, so that a free block whose page has gone back to the kernel still says so.
    Pool = 0,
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

/// A block of some pool. Its memory only ever holds blocks of its class, so a stale copy of this handle is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block(NonNull<Prefix>);

// SAFETY: a block is plain heap memory with one holder at a time.
unsafe impl Send for Block {}

impl Block {
    /// # Safety
    /// `headroom` must have come from `Block::headroom`.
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
        // SAFETY: a prefix stays mapped for ever, is valid when zeroed, and no span reaches it.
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

fn heap(class: usize) -> Heap {
    Heap::Blocks(size_of::<Prefix>() + capacity(class))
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
        let prefix = NonNull::new(heap(class).take()?.cast::<Prefix>()).ok_or(Status::NoMemory)?;
        let key = self.all.insert(Block(prefix));
        self.bytes += capacity(class);
        // SAFETY: the piece begins with room for a prefix, whose alignment divides the size of a piece.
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
            self.free(block);
        }
    }

    #[cold]
    fn free(&mut self, block: Block) {
        // SAFETY: see `Block::holder`.
        let key = unsafe { (*block.0.as_ptr()).key };
        assert!(self.all.try_remove(key) == Some(block), "a block was given back to another pool");
        self.bytes -= block.payload().len();
        block.hand_to(Holder::Pool);
        // SAFETY: `allocate` took the block from this heap, and it has just left `all`, so this happens once.
        unsafe { heap(block.class()).give_back(block.0.as_ptr().cast()) };
    }

    /// How many bytes the pool has allocated for payload. At most a few MiB of them are idle.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn blocks_in_use(&self) -> usize {
        self.all.len() - self.idle.iter().map(Vec::len).sum::<usize>()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.all.clone().into_iter().for_each(|(_, block)| self.free(block));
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
