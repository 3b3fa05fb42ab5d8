//! Making and growing the shared receive queues.

use super::domain::Domain;
use super::receive_pool::{Buffers, SharedQueue};
use super::work_id::{Origin, WorkId};
use crate::base::error::Result;
use crate::device::{Device, LOCAL_WRITE, Receiver, Srq};
use crate::link::rdma::queue_spec::QueueSpec;
use std::collections::VecDeque;

impl<D: Device> Domain<D> {
    pub fn shared_queue(&mut self, adapter: usize, qp: usize) -> &mut SharedQueue {
        self.nics[adapter].shared[qp].as_mut().expect("a line's shared queue is made before it")
    }

    pub fn open_shared_queue(&mut self, adapter: usize, qp: usize, spec: QueueSpec) -> Result<Srq> {
        if self.nics[adapter].shared[qp].is_none() {
            let srq = self.making_room(|device| device.create_srq(adapter, spec.count))?;
            let buffers = Buffers::new(Receiver::Shared(srq), WorkId::base(adapter, Origin::SharedBuffer, qp));
            let waiters = VecDeque::new();
            self.nics[adapter].shared[qp] = Some(SharedQueue { srq, spec, buffers, spare: 0, waiters });
        }
        Ok(self.shared_queue(adapter, qp).srq)
    }

    /// Takes up to `wanted` spare buffers for a share, doubling the queue if it has too few and may.
    pub fn take_spare(&mut self, adapter: usize, qp: usize, wanted: usize) -> Result<u16> {
        let &mut SharedQueue { spec, spare, ref buffers, .. } = self.shared_queue(adapter, qp);
        let made = buffers.all.len();
        if spare < wanted && made < spec.count {
            let more = made.max(spec.initial).max(wanted - spare).min(spec.count - made);
            let new = self.grow(adapter, spec.size, made, more, LOCAL_WRITE)?;
            let queue = self.shared_queue(adapter, qp);
            queue.spare += new.len();
            queue.buffers.extend(new);
        }
        let queue = self.shared_queue(adapter, qp);
        let taken = wanted.min(queue.spare);
        queue.spare -= taken;
        Ok(taken as u16)
    }
}
