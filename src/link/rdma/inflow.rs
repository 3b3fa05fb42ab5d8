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
use super::{RdmaLink, Site};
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
        let entry = |index: u16| (self.id.with(index.into()), self.all[usize::from(index)].piece(usize::MAX));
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
pub struct Inflow {
    /// `None` on a shared queue, and on a line where only the peer has a queue.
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

impl Inflow {
    fn window(&self) -> u16 {
        if self.window > 0 { self.window } else { (self.share / 2).max(1) }
    }

    pub fn is_shared(&self) -> bool {
        self.own.is_none() && self.most > 0
    }
}

impl<D: Device> Site<D> {
    pub fn shared_queue(&mut self, adapter: usize, line: usize) -> &mut SharedQueue {
        self.stations[adapter].shared[line].as_mut().expect("a line's shared queue is made before it")
    }

    pub fn open_shared_queue(&mut self, adapter: usize, line: usize, spec: QueueSpec) -> Result<Srq> {
        if self.stations[adapter].shared[line].is_none() {
            let srq = self.making_room(|device| device.create_srq(adapter, spec.count))?;
            let buffers = Buffers::new(Receiver::Shared(srq), WorkId::base(adapter, Origin::SharedBuffer, line));
            let waiters = VecDeque::new();
            self.stations[adapter].shared[line] = Some(SharedQueue { srq, spec, buffers, spare: 0, waiters });
        }
        Ok(self.shared_queue(adapter, line).srq)
    }

    /// Takes up to `wanted` spare buffers for a share, doubling the queue if it has too few and may.
    fn take_spare(&mut self, adapter: usize, line: usize, wanted: usize) -> Result<u16> {
        let &mut SharedQueue { spec, spare, ref buffers, .. } = self.shared_queue(adapter, line);
        let made = buffers.all.len();
        if spare < wanted && made < spec.count {
            let more = made.max(spec.initial).max(wanted - spare).min(spec.count - made);
            let new = self.grow(adapter, spec.size, made, more, LOCAL_WRITE)?;
            let queue = self.shared_queue(adapter, line);
            queue.spare += new.len();
            queue.buffers.extend(new);
        }
        let queue = self.shared_queue(adapter, line);
        let taken = wanted.min(queue.spare);
        queue.spare -= taken;
        Ok(taken as u16)
    }
}

impl Connection {
    pub fn buffers<'a>(&'a mut self, site: &'a mut Site<impl Device>, line: usize) -> &'a mut Buffers {
        match &mut self.lines[line].inflow.own {
            Some(own) => own,
            None => &mut site.shared_queue(self.adapter, line).buffers,
        }
    }

    /// Posts a line's freed buffers, and gives the credits that must now be sent.
    #[must_use]
    pub fn take_due(&mut self, site: &mut Site<impl Device>, line: usize) -> u16 {
        let inflow = &mut self.lines[line].inflow;
        let due = std::mem::take(&mut inflow.due);
        let buffers = match &mut inflow.own {
            None if due == 0 => return 0,
            None => site.stations[self.adapter].shared[line].as_mut().map(|queue| &mut queue.buffers),
            own => own.as_mut(),
        };
        if let Some(Err(error)) = buffers.map(|buffers| buffers.post(&mut site.device)) {
            site.fail(self.peer, error);
            return 0;
        }
        inflow.granted += due;
        self.ripe &= !(1 << line);
        self.control.they_want &= !(u8::from(due > 0) << line);
        due
    }

    /// After any change to a share or to what is due.
    fn review(&mut self, site: &mut Site<impl Device>, line: usize) {
        let inflow = &self.lines[line].inflow;
        let is_ripe = inflow.due >= inflow.batch.min(inflow.window() / 2).max(1);
        self.ripe = self.ripe & !(1 << line) | u8::from(is_ripe) << line;
        let was_told_full = self.control.told_full & 1 << line != 0;
        self.control.is_needed |= inflow.due >= inflow.window() || (was_told_full && inflow.share < inflow.most);
        if inflow.share == 0 && self.control.they_want & 1 << line != 0 && self.is_open() {
            let waiters = &mut site.shared_queue(self.adapter, line).waiters;
            if !waiters.contains(&self.peer) {
                waiters.push_back(self.peer);
            }
            site.crowded.insert((self.adapter, line));
        }
    }

    pub fn free_buffer(&mut self, site: &mut Site<impl Device>, line: usize, index: u16) {
        self.buffers(site, line).unposted.push(index);
        if self.lines[line].inflow.is_shared()
            && !(self.is_open() && site.shared_queue(self.adapter, line).waiters.is_empty())
        {
            self.narrow(site, line, 1);
        } else {
            self.lines[line].inflow.due += 1;
            self.review(site, line);
        }
    }

    /// Takes buffers that are neither granted nor due out of the share.
    pub fn narrow(&mut self, site: &mut Site<impl Device>, line: usize, count: u16) {
        self.lines[line].inflow.share -= count;
        let queue = site.shared_queue(self.adapter, line);
        queue.spare += usize::from(count);
        if !queue.waiters.is_empty() {
            site.crowded.insert((self.adapter, line));
        }
        self.review(site, line);
    }

    /// Doubles a share, as far as there are buffers that nobody waits for.
    pub fn widen(&mut self, site: &mut Site<impl Device>, line: usize) {
        let share = self.lines[line].inflow.share.into();
        self.add_to_share(site, line, usize::max(share, 2));
    }

    pub fn give_first_share(&mut self, site: &mut Site<impl Device>, line: usize) {
        let size = self.lines[line].inflow.size;
        self.add_to_share(site, line, (FIRST_SHARE_BYTES / size).min(LARGEST_FIRST_SHARE));
    }

    fn add_to_share(&mut self, site: &mut Site<impl Device>, line: usize, wanted: usize) {
        let Inflow { share, most, .. } = self.lines[line].inflow;
        let is_contended = !site.shared_queue(self.adapter, line).waiters.is_empty();
        let wanted = if is_contended { 0 } else { wanted.min(usize::from(most - share)) };
        match site.take_spare(self.adapter, line, wanted) {
            Ok(count) => self.receive_share(site, line, count),
            Err(error) => site.fail(self.peer, error),
        }
    }

    fn receive_share(&mut self, site: &mut Site<impl Device>, line: usize, count: u16) {
        let inflow = &mut self.lines[line].inflow;
        (inflow.share, inflow.due) = (inflow.share + count, inflow.due + count);
        self.control.is_needed |= count > 0;
        self.review(site, line);
    }
}

impl<D: Device> RdmaLink<D> {
    /// Gives each waiter of a shared queue one buffer, and calls in idle credits if there are too few.
    pub(super) fn share_out(&mut self, adapter: usize, line: usize) {
        let site = &mut self.site;
        let queue = site.shared_queue(adapter, line);
        if queue.spare < queue.waiters.len() {
            let holders =
                self.connections.iter_mut().flatten().filter(|each| each.adapter == adapter && each.is_open());
            // Only some have a bulk line.
            for holder in holders.filter(|each| line < each.lines.len()) {
                let due = std::mem::take(&mut holder.lines[line].inflow.due);
                if due > 0 {
                    holder.narrow(site, line, due);
                }
                if holder.lines[line].inflow.granted > 0 {
                    holder.control.recall(line);
                }
                holder.send_control(site);
            }
        }
        while let queue @ SharedQueue { spare: 1.., .. } = site.shared_queue(adapter, line)
            && let Some(peer) = queue.waiters.pop_front()
        {
            if let Some(waiter) = self.connections[peer].as_mut().filter(|waiter| waiter.is_open()) {
                queue.spare -= 1;
                waiter.receive_share(site, line, 1);
                waiter.send_control(site);
            }
        }
    }
}
