//! Active-target epochs: the fence, and post, start, complete and wait. They meet by signals, which are not answered.

use super::operation::{Attempt, Rank, Refusal};
use super::state::{Access, Epoch, View};
use super::target::take_one;
use super::wire::{Meaning, SIGNAL, Signal};
use crate::base::clock::Clock;
use crate::link::Link;
use zerocopy::IntoBytes;

impl<L: Link, C: Clock> View<'_, L, C> {
    pub(super) fn signal(&mut self, rank: Rank, meaning: Meaning, value: u32) -> Attempt {
        let signal = Signal { window: self.window.members[rank].id, meaning, value };
        if rank == self.window.rank {
            self.take_signal(signal);
        } else {
            let to = (self.endpoint(rank)?, SIGNAL, size_of::<Signal>());
            self.common.tools.outbox.send(self.transport, to, |room| _ = room.append_bytes(signal.as_bytes()));
        }
        Ok(())
    }

    /// Gives `None` if the signal is malformed.
    pub(super) fn take_signal(&mut self, Signal { meaning, value, .. }: Signal) -> Option<()> {
        let meetings = &mut self.window.meetings;
        match meaning {
            Meaning::Arrived => {
                meetings.arrivals.get_mut(value as usize).map(|count| *count = count.saturating_add(1))?
            }
            Meaning::Posted => *meetings.posts.entry(value).or_default() += 1,
            Meaning::Completed => meetings.completions += 1,
            Meaning::Released | Meaning::Overdue => {
                self.window.target.grant(self.transport, &mut self.common.tools, meaning == Meaning::Overdue)
            }
        }
        Some(())
    }

    /// `drain_all` and then `pass_barrier` must follow.
    pub fn fence(&mut self, is_last: bool) -> Attempt {
        if !matches!(self.window.epoch, Epoch::None | Epoch::Fence) || self.window.meetings.exposed_to.is_some() {
            return Err(Refusal::Epoch);
        }
        self.window.epoch = if is_last { Epoch::None } else { Epoch::Fence };
        Ok(())
    }

    /// A dissemination barrier: in each round, a rank signals the one that lies twice as far ahead as in the last.
    pub fn pass_barrier(&mut self) -> Attempt {
        let ranks = self.window.members.len();
        while 1 << self.window.meetings.round < ranks {
            let round = self.window.meetings.round;
            let next = (self.window.rank + (1 << round)) % ranks;
            if !self.window.meetings.has_signalled {
                self.signal(next, Meaning::Arrived, round)?;
                self.window.meetings.has_signalled = true;
            }
            let meetings = &mut self.window.meetings;
            // After the last barrier the engine may close, so the signal must have left.
            if meetings.arrivals[round as usize] == 0
                || self.common.tools.outbox.is_stalled(self.window.members[next].endpoint)
            {
                return Err(Refusal::Busy);
            }
            meetings.arrivals[round as usize] -= 1;
            (meetings.round, meetings.has_signalled) = (round + 1, false);
        }
        self.window.meetings.round = 0;
        Ok(())
    }

    /// Unless the origins are known not to wait for it, `announce_post` must follow for each.
    pub fn post(&mut self, origins: usize) -> Attempt {
        if self.window.meetings.exposed_to.is_some() {
            return Err(Refusal::Epoch);
        } else if self.window.epoch == Epoch::Fence {
            self.window.epoch = Epoch::None;
        }
        self.window.meetings.exposed_to = Some(origins);
        Ok(())
    }

    pub fn announce_post(&mut self, origin: Rank) -> Attempt {
        self.signal(origin, Meaning::Posted, self.window.rank as u32)
    }

    /// Ends the exposure, once all of its origins have completed.
    pub fn wait(&mut self) -> Attempt {
        let meetings = &mut self.window.meetings;
        meetings.completions =
            meetings.completions.checked_sub(meetings.exposed_to.ok_or(Refusal::Epoch)?).ok_or(Refusal::Busy)?;
        meetings.exposed_to = None;
        Ok(())
    }

    /// Unless the targets are known to have posted, `await_post` must follow for each.
    pub fn start(&mut self, targets: &[Rank]) -> Attempt {
        if !matches!(self.window.epoch, Epoch::None | Epoch::Fence) {
            return Err(Refusal::Epoch);
        }
        self.window.epoch = Epoch::Start;
        for &rank in targets {
            self.window.members[rank].access = Access::Open;
            self.window.touched.push(rank as u32);
        }
        Ok(())
    }

    pub fn await_post(&mut self, target: Rank) -> Attempt {
        take_one(&mut self.window.meetings.posts, target as u32).then_some(()).ok_or(Refusal::Busy)
    }

    /// All operations must have been drained.
    pub fn complete(&mut self) -> Attempt {
        if self.window.epoch != Epoch::Start {
            return Err(Refusal::Epoch);
        }
        while let Some(&rank) = self.window.touched.last() {
            self.signal(rank as Rank, Meaning::Completed, 0)?;
            self.window.members[rank as Rank].access = Access::Closed;
            self.window.touched.pop();
        }
        self.window.epoch = Epoch::None;
        Ok(())
    }
}
