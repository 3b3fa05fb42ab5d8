//! Receive buffers, and the credits that stand for them.
//!
//! Every credit that a peer holds is backed by a posted buffer, on shared queues too: iWARP ends a connection whose
//! receiver is not ready. A peer's *share* of a queue is its credits, its fragments that wait for the host, and the
//! freed buffers that it has not been told of. A share of a shared queue grows when the peer asks. When such a queue
//! can grow no more, freed buffers go to peers that have none, and idle credits are recalled.

use super::connection::Connection;
use super::queue_pair::ReceiveQueue;
use crate::device::Device;
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::nic::receive_pool::Buffers;

/// What a new peer gets of each shared queue without asking.
const FIRST_SHARE_BYTES: usize = 32 << 10;
const LARGEST_FIRST_SHARE: usize = 16;

impl Connection {
    pub fn buffers<'a>(&'a mut self, domain: &'a mut Domain<impl Device>, qp: usize) -> &'a mut Buffers {
        match &mut self.qps[qp].rq.own {
            Some(own) => own,
            None => &mut domain.shared_queue(self.adapter, qp).buffers,
        }
    }

    /// Posts a queue pair's freed buffers, and gives the credits that must now be sent.
    #[must_use]
    pub fn take_due(&mut self, domain: &mut Domain<impl Device>, qp: usize) -> u16 {
        let rq = &mut self.qps[qp].rq;
        let due = std::mem::take(&mut rq.due);
        let buffers = match &mut rq.own {
            None if due == 0 => return 0,
            None => domain.nics[self.adapter].shared[qp].as_mut().map(|queue| &mut queue.buffers),
            own => own.as_mut(),
        };
        if let Some(Err(error)) = buffers.map(|buffers| buffers.post(&mut domain.device)) {
            domain.fail(self.peer, error);
            return 0;
        }
        rq.granted += due;
        self.credits_due &= !(1 << qp);
        self.control.they_want &= !(u8::from(due > 0) << qp);
        due
    }

    /// Decides whether credits are to be sent. It follows any change to a share or to what is due.
    fn review(&mut self, domain: &mut Domain<impl Device>, qp: usize) {
        let rq = &self.qps[qp].rq;
        let is_due = rq.due >= rq.batch.min(rq.window() / 2).max(1);
        self.credits_due = self.credits_due & !(1 << qp) | u8::from(is_due) << qp;
        let was_told_full = self.control.told_full & 1 << qp != 0;
        self.control.is_needed |= rq.due >= rq.window() || (was_told_full && rq.share < rq.most);
        if rq.share == 0 && self.control.they_want & 1 << qp != 0 && self.is_open() {
            let waiters = &mut domain.shared_queue(self.adapter, qp).waiters;
            if !waiters.contains(&self.peer) {
                waiters.push_back(self.peer);
            }
            domain.crowded.insert((self.adapter, qp));
        }
    }

    pub fn free_buffer(&mut self, domain: &mut Domain<impl Device>, qp: usize, index: u16) {
        self.buffers(domain, qp).unposted.push(index);
        if self.qps[qp].rq.is_shared() && !(self.is_open() && domain.shared_queue(self.adapter, qp).waiters.is_empty())
        {
            self.narrow(domain, qp, 1);
        } else {
            self.qps[qp].rq.due += 1;
            self.review(domain, qp);
        }
    }

    /// Takes buffers that are neither granted nor due out of the share.
    pub fn narrow(&mut self, domain: &mut Domain<impl Device>, qp: usize, count: u16) {
        self.qps[qp].rq.share -= count;
        let queue = domain.shared_queue(self.adapter, qp);
        queue.spare += usize::from(count);
        if !queue.waiters.is_empty() {
            domain.crowded.insert((self.adapter, qp));
        }
        self.review(domain, qp);
    }

    /// Doubles a share, as far as there are buffers that nobody waits for.
    pub fn widen(&mut self, domain: &mut Domain<impl Device>, qp: usize) {
        let share = self.qps[qp].rq.share.into();
        self.add_to_share(domain, qp, usize::max(share, 2));
    }

    pub fn give_first_share(&mut self, domain: &mut Domain<impl Device>, qp: usize) {
        let size = self.qps[qp].rq.size;
        self.add_to_share(domain, qp, (FIRST_SHARE_BYTES / size).min(LARGEST_FIRST_SHARE));
    }

    fn add_to_share(&mut self, domain: &mut Domain<impl Device>, qp: usize, wanted: usize) {
        let ReceiveQueue { share, most, .. } = self.qps[qp].rq;
        let is_contended = !domain.shared_queue(self.adapter, qp).waiters.is_empty();
        let wanted = if is_contended { 0 } else { wanted.min(usize::from(most - share)) };
        match domain.take_spare(self.adapter, qp, wanted) {
            Ok(count) => self.receive_share(domain, qp, count),
            Err(error) => domain.fail(self.peer, error),
        }
    }

    pub fn receive_share(&mut self, domain: &mut Domain<impl Device>, qp: usize, count: u16) {
        let rq = &mut self.qps[qp].rq;
        (rq.share, rq.due) = (rq.share + count, rq.due + count);
        self.control.is_needed |= count > 0;
        self.review(domain, qp);
    }
}
