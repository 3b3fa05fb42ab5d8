//! The one page that an engine shares with all its peers: doorbells, the word it sleeps on, and its regions' seals.

use super::memory::Mapping;
use crate::base::error::Result;
use crate::link::Lane;
use crate::link::region::RegionHandle;
use rustix::thread::futex;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

const LEN: usize = 4096;
/// One u64 for each lane.
const DOORBELLS: usize = 0;
const SLEEPERS: usize = 16;
const WAKE_COUNT: usize = 20;
const CLOSED: usize = 24;
const LOANS_ENDED: usize = 28;
/// One u64 for each of the first regions. Later regions are reached by message only.
const SEALS: usize = 128;

#[derive(Clone)]
pub struct Mailbox(Mapping<LEN>);

impl Mailbox {
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create()?;
        mapping.commit(0..LEN)?;
        Ok((Self(mapping), file))
    }

    pub fn attach(file: &OwnedFd) -> Result<Self> {
        Mapping::attach(file).map(Self)
    }

    #[inline(always)]
    fn doorbell(&self, lane: Lane) -> &AtomicU64 {
        self.0.u64_at(DOORBELLS + 8 * lane as usize)
    }

    pub fn ring(&self, lane: Lane, bit: u32) {
        // Pairs with `take_rings`, and with the fence in `announce_sleeper`.
        self.doorbell(lane).fetch_or(1 << (bit % u64::BITS), SeqCst);
        self.wake_sleepers();
    }

    #[inline(always)]
    pub fn rings(&self, lane: Lane) -> u64 {
        self.doorbell(lane).load(Relaxed)
    }

    pub fn take_rings(&self, lane: Lane) -> u64 {
        self.doorbell(lane).swap(0, Acquire)
    }

    /// The caller looks for work once more after this, and then sleeps or drops the sleeper.
    pub fn announce_sleeper(&self) -> Sleeper<'_> {
        let wake_count = self.wake_count().load(SeqCst);
        self.0.u32_at(SLEEPERS).fetch_add(1, SeqCst);
        fence(SeqCst);
        Sleeper { mailbox: self, wake_count }
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.0.u32_at(SLEEPERS).load(SeqCst) != 0
    }

    /// Safe in a signal handler.
    #[inline]
    pub fn wake_sleepers(&self) {
        if self.has_sleepers() {
            self.wake_count().fetch_add(1, SeqCst);
            // A wake that the kernel refuses is made up for by the end of the sleeper's nap.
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

    /// The owner has failed puts that it could not call back, and their buffers may be reused. No peer may fetch any more.
    pub fn end_loans(&self) {
        self.0.u32_at(LOANS_ENDED).store(1, SeqCst);
    }

    pub fn honours_loans(&self) -> bool {
        self.0.u32_at(LOANS_ENDED).load(SeqCst) == 0 && !self.is_closed()
    }

    fn seal(&self, index: u32) -> Option<&AtomicU64> {
        let offset = SEALS + 8 * index as usize;
        (offset < LEN).then(|| self.0.u64_at(offset))
    }

    pub fn set_seal(&self, index: u32, region: Option<&RegionHandle>) {
        if let Some(seal) = self.seal(index) {
            seal.store(region.map_or(0, RegionHandle::seal), Release);
        }
    }

    /// Whether the owner has this very region registered now.
    pub fn vouches_for(&self, region: &RegionHandle) -> bool {
        self.seal(region.key.index).is_some_and(|seal| seal.load(Acquire) == region.seal())
    }
}

pub struct Sleeper<'a> {
    mailbox: &'a Mailbox,
    wake_count: u32,
}

impl Sleeper<'_> {
    /// Returns at once if anyone has woken sleepers since the announcement.
    pub fn sleep(self, longest: Duration) {
        let limit = futex::Timespec::try_from(longest).expect("naps are short");
        // Woken, timed out or interrupted: the caller looks for work in any case.
        let _ = futex::wait(self.mailbox.wake_count(), futex::Flags::empty(), self.wake_count, Some(&limit));
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.mailbox.0.u32_at(SLEEPERS).fetch_sub(1, SeqCst);
    }
}
