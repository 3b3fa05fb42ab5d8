//! Passive-target epochs: locks and flushes.
//!
//! A lock whose word this process maps is taken with the processor's atomics. Any other rides with the first operation.

use super::control::Lock;
use super::operation::{Attempt, Rank, Refusal};
use super::origin::Mark;
use super::state::{Access, Epoch, View};
use super::stream::Drain;
use super::wire::Meaning;
use crate::base::clock::Clock;
use crate::link::Link;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

/// After this long, a request for a shared lock may pass exclusive ones; see `Target::grant`.
pub const OVERDUE: Duration = Duration::from_millis(20);

impl<L: Link, C: Clock> View<'_, L, C> {
    /// Without a `lock`, the caller promises that nobody else wants one that conflicts. `await_near_lock` must follow.
    pub fn lock(&mut self, rank: Rank, lock: Option<Lock>) -> Attempt {
        let held = match (self.window.epoch, self.window.members[rank].access) {
            (Epoch::None | Epoch::Fence, _) => 0,
            (Epoch::Locks(held), Access::Closed) => held,
            _ => return Err(Refusal::Epoch),
        };
        if rank != self.window.rank {
            self.endpoint(rank)?;
        }
        (self.window.epoch, self.window.members[rank].access) =
            (Epoch::Locks(held + 1), lock.map_or(Access::Open, Access::Wanted));
        Ok(())
    }

    /// Gives this rank itself, whose loads and stores the lock covers too. `await_near_lock` must follow for it.
    pub fn lock_all(&mut self, is_checked: bool) -> Attempt<Rank> {
        if !matches!(self.window.epoch, Epoch::None | Epoch::Fence) {
            return Err(Refusal::Epoch);
        }
        self.window.epoch = if is_checked { Epoch::LockAll } else { Epoch::UncheckedLockAll };
        self.want_share(self.window.rank);
        Ok(self.window.rank)
    }

    fn want_share(&mut self, rank: Rank) {
        let access = &mut self.window.members[rank].access;
        if self.window.epoch == Epoch::LockAll && *access == Access::Closed {
            *access = Access::Wanted(Lock::Shared);
            self.window.touched.push(rank as u32);
        }
    }

    /// Succeeds once an operation may be accepted for the rank.
    #[inline(never)]
    pub(super) fn begin_access(&mut self, rank: Rank) -> Attempt {
        self.want_share(rank);
        if self.window.members[rank].access == Access::Closed {
            Err(Refusal::Epoch)
        } else {
            self.await_near_lock(rank)
        }
    }

    fn is_near(&self, rank: Rank) -> bool {
        rank == self.window.rank || self.window.members[rank].slot().is_some()
    }

    /// As `await_lock`, but only for a rank whose memory this process touches itself.
    pub fn await_near_lock(&mut self, rank: Rank) -> Attempt {
        if self.is_near(rank) { self.await_lock(rank) } else { Ok(()) }
    }

    /// Succeeds once the rank's lock is held, or none is wanted.
    #[inline(never)]
    pub fn await_lock(&mut self, rank: Rank) -> Attempt {
        let (window, member) = (&*self.window, &self.window.members[rank]);
        let (Access::Wanted(lock) | Access::Asked(lock)) = member.access else { return Ok(()) };
        let is_asked = member.access == Access::Asked(lock);
        if rank == window.rank {
            return self.await_own_lock(lock, is_asked);
        } else if is_asked {
            return self.endpoint(rank).and(Err(Refusal::Busy));
        } else if let Some(slot) = member.slot() {
            if window.target.controls.try_lock(slot, lock, false) {
                (self.window.members[rank].access, self.window.lock_attempts) = (Access::Held(lock), 0);
                return Ok(());
            } else if window.lock_attempts < window.most_lock_attempts {
                self.window.lock_attempts += 1;
                return Err(Refusal::Busy);
            }
        }
        let index = self.stream_for_new_work(rank)?;
        self.common.streams[index].lock(lock);
        (self.window.members[rank].access, self.window.lock_attempts) = (Access::Asked(lock), 0);
        self.drain(rank, Drain::Remote);
        Err(Refusal::Busy)
    }

    fn await_own_lock(&mut self, lock: Lock, is_asked: bool) -> Attempt {
        let (window, tools) = (&mut *self.window, &mut self.common.tools);
        if is_asked && lock == Lock::Shared && self.transport.now() >= window.overdue_at {
            window.target.grant(self.transport, tools, true);
        }
        let is_held = match is_asked {
            true => std::mem::take(&mut window.target.has_granted_itself),
            false => window.target.lock_for_itself(self.transport, tools, lock),
        };
        if !is_held && !is_asked {
            window.overdue_at = self.transport.now() + OVERDUE;
        }
        window.members[window.rank].access = if is_held { Access::Held(lock) } else { Access::Asked(lock) };
        if is_held { Ok(()) } else { Err(Refusal::Busy) }
    }

    /// Gives what to wait for, if anything.
    pub fn unlock(&mut self, rank: Rank) -> Attempt<Option<Mark>> {
        let (Epoch::Locks(held), false) = (self.window.epoch, self.window.members[rank].access == Access::Closed)
        else {
            return Err(Refusal::Epoch);
        };
        self.release(rank)?;
        self.window.epoch = if held == 1 { Epoch::None } else { Epoch::Locks(held - 1) };
        Ok(self.drain(rank, Drain::Remote))
    }

    /// `drain_all` must follow.
    pub fn unlock_all(&mut self) -> Attempt {
        if !matches!(self.window.epoch, Epoch::LockAll | Epoch::UncheckedLockAll) {
            return Err(Refusal::Epoch);
        }
        while let Some(&rank) = self.window.touched.last() {
            self.release(rank as Rank)?;
            self.drain(rank as Rank, Drain::Remote);
            self.window.touched.pop();
        }
        self.window.epoch = Epoch::None;
        fence(SeqCst);
        Ok(())
    }

    fn release(&mut self, rank: Rank) -> Attempt {
        match self.window.members[rank].access {
            Access::Asked(_) if self.is_near(rank) => return self.await_lock(rank).and(Err(Refusal::Busy)),
            Access::Held(lock) if rank == self.window.rank => {
                let target = &mut self.window.target;
                if target.controls.unlock(target.controls.own, lock) == Some(true) {
                    target.grant(self.transport, &mut self.common.tools, false);
                }
            }
            Access::Held(lock) if self.is_near(rank) => {
                let (to, slot) = (self.endpoint(rank)?, self.window.members[rank].slot().expect("it is near"));
                if self.window.target.controls.unlock(slot, lock) == Some(true) {
                    self.signal(rank, Meaning::Released, 0)?;
                    self.transport.nudge(to);
                }
            }
            Access::Asked(lock) | Access::Held(lock) => {
                let index = self.stream_to(rank)?;
                // A message could overtake what the adapter or the kernel is still copying.
                if self.common.streams[index].transfers > 0 {
                    self.drain(rank, Drain::Remote);
                    return Err(Refusal::Busy);
                }
                self.common.streams[index].unlock(lock);
            }
            _ => fence(SeqCst),
        }
        self.window.members[rank].access = Access::Closed;
        Ok(())
    }

    /// Gives what to wait for, if anything. A lock that no operation has needed yet is taken, as programs rely on that.
    #[inline(always)]
    pub fn flush(&mut self, rank: Rank, drain: Drain) -> Attempt<Option<Mark>> {
        self.begin_flush(if self.is_near(rank) { drain } else { Drain::Local })?;
        if drain == Drain::Remote && matches!(self.window.members[rank].access, Access::Wanted(_)) {
            self.await_lock(rank)?;
        }
        Ok(self.drain(rank, drain))
    }

    /// Checks the epoch, and completes the stores to mapped memory. `drain_all` may follow.
    #[inline(always)]
    pub fn begin_flush(&mut self, drain: Drain) -> Attempt {
        if drain == Drain::Remote {
            fence(SeqCst);
        }
        matches!(self.window.epoch, Epoch::Locks(_) | Epoch::LockAll | Epoch::UncheckedLockAll)
            .then_some(())
            .ok_or(Refusal::Epoch)
    }
}
