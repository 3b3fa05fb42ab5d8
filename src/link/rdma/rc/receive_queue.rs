//! The receive buffers of one queue pair, and the credits that stand for them.
//!
//! Every credit that a peer holds is backed by a posted buffer, as iWARP ends a connection whose receiver is not ready.
//! A peer's *share* is its credits, its fragments that wait for the host, and the freed buffers that it has not been told
//! of. The share doubles when the peer runs out of credits, and shrinks when the adapter's pool runs short.

use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::{Device, Qp};
use crate::link::rdma::nic::{Buffer, Domain, Need, WorkId};
use crate::link::rdma::queue_spec::QueueSpec;
use slab::Slab;

/// What a new peer gets of a shared queue before it has shown any need.
const FIRST_SHARE_BYTES: usize = 48 << 10;
const LARGEST_FIRST_SHARE: usize = 16;

pub struct ReceiveQueue {
    spec: QueueSpec,
    adapter: usize,
    buffers: Slab<Buffer>,
    /// The buffers that are free and not yet posted. They are posted together, before any credit is given for them.
    unposted: Vec<u16>,
    share: u16,
    /// The bounds of the share.
    least: u16,
    most: u16,
    /// The credits that the peer has been given and has not been seen to use, and those that it has yet to be given.
    granted: u16,
    due: u16,
}

impl ReceiveQueue {
    /// `extra` buffers are outside the share, and take control messages.
    pub fn new(
        domain: &mut Domain<impl Device>,
        adapter: usize,
        spec: QueueSpec,
        (least, most): (usize, usize),
        extra: usize,
    ) -> Result<Self> {
        let essential = domain.take_receive_buffers(adapter, &spec, least + extra, Need::Essential)?;
        let (buffers, unposted, granted) = Default::default();
        let [least, most] = [least, most].map(|count| count as u16);
        let mut queue = Self { spec, adapter, buffers, unposted, share: least, least, most, granted, due: least };
        queue.add(essential);
        let first = if spec.is_shared { (FIRST_SHARE_BYTES / spec.size).min(LARGEST_FIRST_SHARE) } else { spec.count };
        queue.grow_to(domain, first);
        Ok(queue)
    }

    fn add(&mut self, new: Vec<Buffer>) {
        self.unposted.extend(new.into_iter().map(|buffer| self.buffers.insert(buffer) as u16));
    }

    fn grow_to(&mut self, domain: &mut Domain<impl Device>, share: usize) {
        let wanted = share.min(self.most.into()).saturating_sub(self.share.into());
        let new = domain.take_receive_buffers(self.adapter, &self.spec, wanted, Need::Optional).unwrap_or_default();
        (self.share, self.due) = (self.share + new.len() as u16, self.due + new.len() as u16);
        self.add(new);
    }

    pub fn double(&mut self, domain: &mut Domain<impl Device>, connections: usize) {
        if self.share < self.most && !self.is_hoarding(domain, connections) {
            self.grow_to(domain, 2 * usize::from(self.share));
        }
    }

    pub fn size(&self) -> usize {
        self.spec.size
    }

    pub fn bytes_of(&self, index: u16, len: usize) -> Span {
        self.buffers[index.into()].memory.take(len)
    }

    /// Returns whether the peer had a credit for the fragment that has arrived.
    pub fn use_credit(&mut self) -> bool {
        self.granted.checked_sub(1).map(|left| self.granted = left).is_some()
    }

    pub fn is_hoarding(&self, domain: &mut Domain<impl Device>, connections: usize) -> bool {
        self.share > self.least && domain.is_hoarding(self.adapter, self.spec.size, self.buffers.len(), connections)
    }

    /// Frees a buffer that held a control message.
    pub fn repost(&mut self, index: u16) {
        self.unposted.push(index);
    }

    /// Frees a buffer that held a fragment.
    pub fn release(&mut self, index: u16) {
        self.repost(index);
        self.due += 1;
    }

    /// Frees such a buffer for other peers.
    pub fn give_up(&mut self, domain: &mut Domain<impl Device>, index: u16) {
        domain.give_back_receive_buffer(self.adapter, self.spec.size, self.buffers.remove(index.into()));
        self.share -= 1;
    }

    /// So many credits gather before a message is sent only for them.
    fn window(&self) -> u16 {
        let half = (self.share / 2).max(1);
        if self.spec.is_shared { half } else { half.min(self.spec.window as u16) }
    }

    /// Whether enough credits are due to be worth a place in the next header.
    pub fn is_worth_a_ride(&self) -> bool {
        self.due >= (self.spec.batch as u16).min(self.window() / 2).max(1)
    }

    /// A host that leaves its messages in their buffers must not stop one-sided requests, so a peer that has no credit
    /// left gets even a single one back.
    pub fn is_worth_a_message(&self) -> bool {
        self.due >= self.window() || (self.due > 0 && self.granted == 0)
    }

    pub fn post(&mut self, device: &mut impl Device, qp: Qp, id: WorkId) -> Result<()> {
        let entry = |index: u16| (id.of_receive(index), self.buffers[index.into()].sge(usize::MAX));
        device.post_receives(qp, self.unposted.drain(..).map(entry))
    }

    /// Gives the credits that must now be sent. `post` must have succeeded just before.
    pub fn grant(&mut self) -> u16 {
        self.granted += self.due;
        std::mem::take(&mut self.due)
    }

    pub fn free(mut self, domain: &mut Domain<impl Device>) {
        self.buffers.drain().for_each(|buffer| domain.give_back_receive_buffer(self.adapter, self.spec.size, buffer));
    }

    /// Checks that the peer holds the credits that it was given, and gives the number of buffers.
    #[cfg(test)]
    pub fn audit(&self, their_credits: Option<u16>) -> usize {
        if let Some(credits) = their_credits {
            assert_eq!((credits, self.granted + self.due), (self.granted, self.share), "credits are conserved");
        }
        self.buffers.len()
    }
}
