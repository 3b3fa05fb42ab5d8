//! The completion queues. Each connection reserves room for all that it can have outstanding, so none ever overflows.

use crate::device::Cq;

/// Each further completion queue is four times the last, so that polling stays short. Providers add an entry and round up.
const FIRST_DEPTH: usize = 4095;

struct Queue {
    cq: Cq,
    adapter: usize,
    depth: usize,
    unreserved: usize,
}

#[derive(Default)]
pub struct CompletionQueues(Vec<Queue>);

impl CompletionQueues {
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = Cq> {
        self.0.iter().map(|queue| queue.cq)
    }

    pub fn after(&self, cq: Cq) -> Option<Cq> {
        self.iter().skip_while(|&each| each != cq).nth(1)
    }

    pub fn reserve(&mut self, adapter: usize, entries: usize) -> Option<Cq> {
        let queue = self.0.iter_mut().find(|queue| queue.adapter == adapter && queue.unreserved >= entries)?;
        queue.unreserved -= entries;
        Some(queue.cq)
    }

    pub fn unreserve(&mut self, (cq, entries): (Cq, usize)) {
        self.0.iter_mut().filter(|queue| queue.cq == cq).for_each(|queue| queue.unreserved += entries);
    }

    pub fn next_depth(&self, adapter: usize) -> usize {
        self.0.iter().rfind(|queue| queue.adapter == adapter).map_or(FIRST_DEPTH, |last| 4 * (last.depth + 1) - 1)
    }

    pub fn add(&mut self, cq: Cq, adapter: usize, depth: usize, reserved: usize) {
        self.0.push(Queue { cq, adapter, depth, unreserved: depth - reserved });
    }
}
