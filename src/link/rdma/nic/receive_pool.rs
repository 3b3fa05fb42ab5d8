//! Posted receive buffers, for one queue pair or for a shared receive queue.

use super::buffers::Buffer;
use super::work_id::WorkId;
use crate::base::error::Result;
use crate::device::{Device, Receiver, Srq};
use crate::link::PeerIndex;
use crate::link::rdma::queue_spec::QueueSpec;
use std::collections::VecDeque;

pub struct Buffers {
    target: Receiver,
    id: WorkId,
    pub all: Vec<Buffer>,
    /// The buffers that are free and not yet posted. They are posted together, before any credit is given for them.
    pub unposted: Vec<u16>,
}

pub struct SharedQueue {
    pub srq: Srq,
    pub(super) spec: QueueSpec,
    pub buffers: Buffers,
    /// How many buffers are in no peer's share.
    pub spare: usize,
    /// Peers that want credits and have no share, in the order of asking.
    pub waiters: VecDeque<PeerIndex>,
}

impl Buffers {
    pub fn new(target: Receiver, id: WorkId) -> Self {
        Self { target, id, all: Vec::new(), unposted: Vec::new() }
    }

    pub fn extend(&mut self, new: impl IntoIterator<Item = Buffer>) {
        let before = self.all.len();
        self.all.extend(new);
        self.unposted.extend((before..self.all.len()).map(|index| index as u16));
    }

    pub fn post(&mut self, device: &mut impl Device) -> Result<()> {
        let entry = |index: u16| (self.id.with(index.into()), self.all[usize::from(index)].sge(usize::MAX));
        device.post_receives(self.target, self.unposted.drain(..).map(entry))
    }
}
