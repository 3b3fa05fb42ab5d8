//! The first page of an engine's segment, which all its peers use. It holds the doorbells, the futex that the owner
//! sleeps on, the futex that shows that it is alive, and a seal (a digest of the handle) for each registered region.
//! The owner touches the page first, so it lies in the owner's NUMA domain.

use super::doorbell::Doorbell;
use super::memory::{Backing, current_node};
use super::pool::Buffer;
use super::ring::Extent;
use super::segment::{MAILBOX_BYTES, Pair, Segment};
use crate::base::error::Result;
use crate::base::settings::is_under_valgrind;
use crate::link::Lane;
use crate::link::region::RegionHandle;
use once_cell::sync::Lazy;
use rustix::io::Errno;
use rustix::thread::futex;
use rustix::time::{ClockId, clock_gettime};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::time::Duration;

/// The offset of the doorbells, one u64 for each lane.
const DOORBELLS: u32 = 0;
const SLEEPERS: u32 = 16;
const WAKE_COUNT: u32 = 20;
/// The next four words rarely change, so they have a cache line of their own.
const CLOSED: u32 = 128;
const ACCESS_REVOKED: u32 = 132;
const LIFE: u32 = 136;
/// The owner's NUMA node plus one, or 0.
const NODE: u32 = 140;
/// For each of the pool's first slabs, a u64 with a bit for each lent buffer that has come back unused.
const RETURNED: u32 = 192;
const RETURNABLE_SLABS: usize = 8;
/// The offset of the seals, one u64 for each region. Regions whose seal does not fit are reached only by message.
const SEALS: u32 = 256;

#[derive(Clone)]
pub struct Mailbox(Segment);

impl Mailbox {
    pub fn create() -> Result<(Self, Backing)> {
        let (segment, backing) = Segment::create()?;
        segment.commit(Extent { start: 0, len: MAILBOX_BYTES })?;
        segment.u32_at(NODE).store(current_node().map_or(0, |node| node + 1), Relaxed);
        Ok((Self(segment), backing))
    }

    pub fn attach(file: &impl AsFd) -> Result<Self> {
        Segment::attach(file).map(Self)
    }

    #[inline(always)]
    pub fn segment(&self) -> &Segment {
        &self.0
    }

    pub fn node(&self) -> Option<u32> {
        self.0.u32_at(NODE).load(Relaxed).checked_sub(1)
    }

    /// A robust futex; see `Lifeline`.
    #[inline]
    pub fn life(&self) -> &AtomicU32 {
        self.0.u32_at(LIFE)
    }

    fn returned_mark(offset: u32) -> Option<(usize, u64)> {
        Buffer::place_of(offset).filter(|&(slab, _)| slab < RETURNABLE_SLABS)
    }

    pub fn can_return(offset: u32) -> bool {
        Self::returned_mark(offset).is_some()
    }

    /// Gives the owner back the buffer at this offset, which it has lent.
    pub fn return_buffer(&self, offset: u32) {
        if let Some((slab, bit)) = Self::returned_mark(offset) {
            // Release pairs with `take_returned`: the borrower has finished reading the buffer.
            self.0.u64_at(RETURNED + 8 * slab as u32).fetch_or(bit, Release);
        }
    }

    /// Clears the marks of returned buffers. If there were any, it returns a test of whether an offset was among them.
    pub fn take_returned(&self) -> Option<impl Fn(u32) -> bool + use<>> {
        let marks: [u64; RETURNABLE_SLABS] = std::array::from_fn(|slab| {
            let word = self.0.u64_at(RETURNED + 8 * slab as u32);
            if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) }
        });
        let is_marked = move |offset| Self::returned_mark(offset).is_some_and(|(slab, bit)| marks[slab] & bit != 0);
        (marks != [0; RETURNABLE_SLABS]).then_some(is_marked)
    }

    #[inline(always)]
    pub fn doorbell(&self, lane: Lane) -> impl Doorbell {
        LaneDoorbell { bits: self.0.u64_at(DOORBELLS + 8 * lane as u32), sleepers: self.0.u32_at(SLEEPERS) }
    }

    pub fn ring(&self, lane: Lane, bit: u32) {
        if self.doorbell(lane).ring(bit) {
            self.wake_sleepers();
        }
    }

    /// Says that this thread is about to sleep. The caller must look for work once more, and then sleep or drop the
    /// result.
    pub fn announce_sleeper(&self) -> Sleeper<'_> {
        let wake_count = self.wake_count().load(SeqCst);
        self.doorbell(Lane::Messages).add_sleeper();
        Sleeper { mailbox: self, wake_count }
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.0.u32_at(SLEEPERS).load(SeqCst) != 0
    }

    /// This is safe to call in a signal handler.
    #[inline]
    pub fn wake_sleepers(&self) {
        if self.has_sleepers() {
            self.wake_count().fetch_add(1, SeqCst);
            // If the kernel refuses, the sleeper still wakes when its time is up.
            let _ = futex::wake(self.wake_count(), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    fn wake_count(&self) -> &AtomicU32 {
        self.0.u32_at(WAKE_COUNT)
    }

    /// Lets peers tell an orderly end from a death.
    pub fn mark_closed(&self) {
        self.0.u32_at(CLOSED).store(1, Release);
    }

    pub fn is_closed(&self) -> bool {
        self.0.u32_at(CLOSED).load(Acquire) != 0
    }

    /// Whether the peer that has this pair in the owner's segment may read the data of the owner's puts.
    pub fn allows_fetches(&self, pair: Pair) -> bool {
        let is_forbidden = self.0.u32_at(ACCESS_REVOKED).load(SeqCst) | pair.fetches_forbidden(&self.0).load(SeqCst);
        is_forbidden == 0 && !self.is_closed()
    }

    fn seal(&self, index: u32) -> Option<&AtomicU64> {
        (index < (MAILBOX_BYTES - SEALS) / 8).then(|| self.0.u64_at(SEALS + 8 * index))
    }

    pub fn set_seal(&self, index: u32, region: Option<&RegionHandle>) {
        if let Some(seal) = self.seal(index) {
            seal.store(region.map_or(0, RegionHandle::seal), Release);
        }
    }

    /// Stops all peers from copying to or from the owner's memory.
    pub fn revoke_access(&self) {
        self.0.u32_at(ACCESS_REVOKED).store(1, SeqCst);
        (0..).map_while(|index| self.seal(index)).for_each(|seal| seal.store(0, SeqCst));
    }

    /// Whether the owner has a region with exactly this handle registered now.
    pub fn vouches_for(&self, region: &RegionHandle) -> bool {
        self.seal(region.key.index).is_some_and(|seal| seal.load(Acquire) == region.seal())
    }
}

/// Each lane has its own bits, but both share the count of sleepers.
struct LaneDoorbell<'a> {
    bits: &'a AtomicU64,
    sleepers: &'a AtomicU32,
}

impl Doorbell for LaneDoorbell<'_> {
    fn set_bits(&self, bits: u64, order: Ordering) {
        self.bits.fetch_or(bits, order);
    }

    #[inline(always)]
    fn bits(&self, order: Ordering) -> u64 {
        self.bits.load(order)
    }

    fn clear_bits(&self, order: Ordering) -> u64 {
        self.bits.swap(0, order)
    }

    fn sleepers(&self, order: Ordering) -> u32 {
        self.sleepers.load(order)
    }

    fn add_sleepers(&self, count: i32, order: Ordering) {
        self.sleepers.fetch_add(count as u32, order);
    }

    fn fence(&self) {
        fence(SeqCst);
    }
}

/// One word of those that `futex_waitv` takes.
pub fn waiting_for(word: &AtomicU32, value: u32, flags: futex::WaitFlags) -> futex::Wait {
    let mut wait = futex::Wait::new();
    (wait.val, wait.uaddr, wait.flags) = (value.into(), futex::WaitPtr::new(word.as_ptr().cast()), flags);
    wait
}

pub struct Sleeper<'a> {
    mailbox: &'a Mailbox,
    wake_count: u32,
}

impl Sleeper<'_> {
    /// Returns at once if anyone has woken sleepers since the announcement.
    pub fn sleep(self, longest: Duration) {
        let limit = futex::Timespec::try_from(longest).expect("naps are short");
        // The outcome does not matter, because the caller looks for work in any case.
        let _ = futex::wait(self.mailbox.wake_count(), futex::Flags::empty(), self.wake_count, Some(&limit));
    }

    /// As `sleep`, but it also ends when another shared futex is woken, or no longer holds `seen`.
    pub fn sleep_watching(self, word: &AtomicU32, seen: u32, longest: Duration) {
        /// Without `futex_waitv`, which came with Linux 5.16, the mailbox goes unwatched for at most this long.
        const LONGEST_UNWATCHED: Duration = Duration::from_millis(1);
        // valgrind does not know the call, and says so at length.
        static HAS_WAITV: Lazy<AtomicBool> = Lazy::new(|| AtomicBool::new(!is_under_valgrind("core")));
        let timespec = |duration: Duration| futex::Timespec::try_from(duration).expect("naps are short");
        if HAS_WAITV.load(Relaxed) {
            let waits = [(self.mailbox.wake_count(), self.wake_count), (word, seen)]
                .map(|(word, value)| waiting_for(word, value, futex::WaitFlags::SIZE_U32));
            let deadline = clock_gettime(ClockId::Monotonic) + timespec(longest);
            match futex::waitv(&waits, futex::WaitvFlags::empty(), Some(&deadline), ClockId::Monotonic) {
                Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::TIMEDOUT) => return,
                Err(_) => HAS_WAITV.store(false, Relaxed),
            }
        }
        let _ = futex::wait(word, futex::Flags::empty(), seen, Some(&timespec(longest.min(LONGEST_UNWATCHED))));
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.mailbox.0.u32_at(SLEEPERS).fetch_sub(1, SeqCst);
    }
}
