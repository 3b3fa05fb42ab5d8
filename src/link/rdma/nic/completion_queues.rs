//! The completion queues. Each queue pair reserves room for all that it can have outstanding, so none ever overflows.

use crate::device::Cq;

/// Each queue after the second is twice the last, so that there are few to poll. Providers add an entry and round up.
const FIRST_DEPTHS: [usize; 2] = [4095, 16383];

struct Queue {
    cq: Cq,
    adapter: usize,
    depth: usize,
    unreserved: usize,
}

pub struct Reservation {
    pub cq: Cq,
    entries: usize,
}

#[derive(Default)]
pub struct CompletionQueues {
    queues: Vec<Queue>,
    /// The others serve only further rails, and need polling only while stripes are under way.
    with_receives: Vec<Cq>,
}

impl CompletionQueues {
    pub fn all(&self) -> impl Iterator<Item = Cq> {
        self.queues.iter().map(|queue| queue.cq)
    }

    #[inline(always)]
    pub fn with_receives(&self) -> &[Cq] {
        &self.with_receives
    }

    pub fn has_room(&self, adapter: usize, entries: usize) -> bool {
        self.queues.iter().any(|queue| queue.adapter == adapter && queue.unreserved >= entries)
    }

    /// `has_room` must have allowed it.
    pub fn reserve(&mut self, adapter: usize, entries: usize, has_receives: bool) -> Reservation {
        let queue = self.queues.iter_mut().find(|queue| queue.adapter == adapter && queue.unreserved >= entries);
        let queue = queue.expect("there is room");
        queue.unreserved -= entries;
        if has_receives && !self.with_receives.contains(&queue.cq) {
            self.with_receives.push(queue.cq);
        }
        Reservation { cq: queue.cq, entries }
    }

    pub fn unreserve(&mut self, Reservation { cq, entries }: Reservation) {
        self.queues.iter_mut().filter(|queue| queue.cq == cq).for_each(|queue| queue.unreserved += entries);
    }

    pub fn next_depth(&self, adapter: usize) -> usize {
        let last = self.queues.iter().rfind(|queue| queue.adapter == adapter);
        last.map_or(FIRST_DEPTHS[0], |last| (2 * last.depth + 1).max(FIRST_DEPTHS[1]))
    }

    pub fn add(&mut self, cq: Cq, adapter: usize, depth: usize) {
        self.queues.push(Queue { cq, adapter, depth, unreserved: depth });
    }
}
