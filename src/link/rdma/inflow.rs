//! Receive buffers, and the credits that stand for them.
//!
//! Every credit that a peer holds is backed by a posted buffer, on shared queues too: iWARP ends a connection whose
//! receiver is not ready. A peer's *share* of a queue is its credits, its fragments that wait for the host, and the
//! freed buffers that it has not been told of. A share of a shared queue grows when the peer asks. When such a queue
//! can grow no more, freed buffers go to peers that have none, and idle credits are recalled.

use super::connection::Connection;
use super::layout::QueueSpec;
use super::line::{Origin, WorkId};
use super::pinned::Buffer;
use super::{Domain, RdmaLink};
use crate::base::error::Result;
use crate::device::{Device, LOCAL_WRITE, Receiver, Srq};
use crate::link::PeerIndex;
use std::collections::VecDeque;

/// What a new peer gets of each shared queue without asking.
const FIRST_SHARE_BYTES: usize = 32 << 10;
const LARGEST_FIRST_SHARE: usize = 16;

pub struct Buffers {
    target: Receiver,
    id: WorkId,
    pub all: Vec<Buffer>,
    /// They are posted together, before any credit is given.
    pub unposted: Vec<u16>,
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

pub struct SharedQueue {
    pub srq: Srq,
    spec: QueueSpec,
    pub buffers: Buffers,
    /// Those in nobody's share.
    pub spare: usize,
    /// Peers that want credits and have no share, in the order of asking.
    pub waiters: VecDeque<PeerIndex>,
}

#[derive(Default)]
pub struct ReceiveQueue {
    /// `None` on a shared queue, and on a queue pair where only the peer has a queue.
    pub own: Option<Buffers>,
    pub size: usize,
    pub share: u16,
    /// What the share can grow to.
    pub most: u16,
    /// Credits given and not yet seen used.
    pub granted: u16,
    /// Credits not yet given.
    pub due: u16,
    pub batch: u16,
    /// 0 for half of the share.
    pub window: u16,
}

impl ReceiveQueue {
    fn window(&self) -> u16 {
        if self.window > 0 { self.window } else { (self.share / 2).max(1) }
    }

    pub fn is_shared(&self) -> bool {
        self.own.is_none() && self.most > 0
    }
}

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
    fn take_spare(&mut self, adapter: usize, qp: usize, wanted: usize) -> Result<u16> {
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

    /// After any change to a share or to what is due.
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

    fn receive_share(&mut self, domain: &mut Domain<impl Device>, qp: usize, count: u16) {
        let rq = &mut self.qps[qp].rq;
        (rq.share, rq.due) = (rq.share + count, rq.due + count);
        self.control.is_needed |= count > 0;
        self.review(domain, qp);
    }
}

impl<D: Device> RdmaLink<D> {
    /// Gives each waiter of a shared queue one buffer, and calls in idle credits if there are too few.
    pub(super) fn share_out(&mut self, adapter: usize, qp: usize) {
        let domain = &mut self.domain;
        let queue = domain.shared_queue(adapter, qp);
        if queue.spare < queue.waiters.len() {
            let holders =
                self.connections.iter_mut().flatten().filter(|each| each.adapter == adapter && each.is_open());
            // Only some have a bulk queue pair.
            for holder in holders.filter(|each| qp < each.qps.len()) {
                let due = std::mem::take(&mut holder.qps[qp].rq.due);
                if due > 0 {
                    holder.narrow(domain, qp, due);
                }
                if holder.qps[qp].rq.granted > 0 {
                    holder.control.recall(qp);
                }
                holder.send_control(domain);
            }
        }
        while let queue @ SharedQueue { spare: 1.., .. } = domain.shared_queue(adapter, qp)
            && let Some(peer) = queue.waiters.pop_front()
        {
            if let Some(waiter) = self.connections[peer].as_mut().filter(|waiter| waiter.is_open()) {
                queue.spare -= 1;
                waiter.receive_share(domain, qp, 1);
                waiter.send_control(domain);
            }
        }
    }
}
