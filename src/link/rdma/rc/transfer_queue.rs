//! The puts, gets and atomics that wait for one queue pair, or are posted on it.
//!
//! A write's completion says at most that the target's adapter has the data, which may still be on its way to memory, and
//! on iWARP it does not even say that. So a put ends with the next read on its queue pair, which flushes it.

use super::queue_pair::{CONTROL_TOKENS, QueuePair};
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Device, MOST_SGES, Remote, Sge, Verb};
use crate::link::rdma::agenda::Chore;
use crate::link::rdma::iface::Iface;
use crate::link::rdma::nic::{Buffer, Need};
use crate::link::{Movement, Ticket, Transfer};
use crate::memory::CachedRegistration;
use arrayvec::ArrayVec;
use std::collections::VecDeque;

/// Unregistered local memory up to this size is copied, which is cheaper than even a hit in the cache.
const LARGEST_COPIED: usize = 2 << 10;
/// While a read is under way, so many short writes gather before another is posted for them.
const WRITES_PER_FLUSH: usize = 8;

struct Waiting {
    movement: Movement,
    /// The part of the local memory that has not been posted.
    local: Span,
    remote: Remote,
    /// The key of the local memory. Without one, the bytes go through send buffers.
    local_key: Option<u32>,
    end: End,
}

struct End {
    ticket: Ticket,
    cached: Option<CachedRegistration>,
}

/// One SGE of a work request.
#[derive(Default)]
struct Posted {
    /// The number of the read whose completion ends this SGE, once that has been posted.
    until: Option<u32>,
    /// The send buffer that the bytes pass through, and where they then go.
    bounce: Option<(Buffer, Span)>,
    end: Option<End>,
    frees_read: bool,
    is_atomic: bool,
}

pub struct Transfers {
    waiting: VecDeque<Waiting>,
    posted: VecDeque<Posted>,
    reads_left: u8,
    /// What a flush reads, and where that lands.
    flush: (Remote, Sge),
    /// The writes since the last read. A long one counts as several.
    unflushed: usize,
    /// How many SGEs have ever completed. It wraps.
    finished: u32,
}

impl Transfers {
    pub fn new(sink: Sge) -> Self {
        let (waiting, posted, reads_left, source, unflushed, finished) = Default::default();
        Self { waiting, posted, reads_left, flush: (source, sink), unflushed, finished }
    }

    pub fn meet(&mut self, flush: Remote, reads: u8) {
        (self.flush.0, self.reads_left) = (flush, reads);
    }

    /// Gives a count that changes with each completion, as long as any work request is outstanding.
    pub fn progress(&self) -> Option<u32> {
        (!self.posted.is_empty()).then_some(self.finished)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted.is_empty()
    }

    pub fn queue(&mut self, iface: &mut Iface<impl Device>, adapter: usize, transfer: &Transfer<'_>, remote: Remote) {
        let (&Transfer { ticket, movement, local, local_region, .. }, domain) = (transfer, &mut iface.domain);
        let access = if movement == Movement::Get { domain.sink_access(adapter) } else { 0 };
        let registered = local_region.filter(|_| !matches!(movement, Movement::Word(_)));
        let local_key = registered.and_then(|index| domain.local_key(index, adapter, local, access));
        let needs_registration = local_key.is_none() && local.len() > LARGEST_COPIED;
        let cached = needs_registration.then(|| domain.acquire_local(adapter, local, access)).flatten();
        let local_key = local_key.or(cached.as_ref().map(|cached| cached.registration.local_key));
        self.waiting.push_back(Waiting { movement, local, remote, local_key, end: End { ticket, cached } });
    }

    pub fn post(&mut self, iface: &mut Iface<impl Device>, qp: &mut QueuePair) -> Result<()> {
        while let Some(&Waiting { movement, remote, .. }) = self.waiting.front()
            && qp.has_token_for_transfer()
            && (movement == Movement::Put || self.reads_left > 0)
        {
            let sges = self.gather(iface, qp.adapter)?;
            if sges.is_empty() {
                iface.agenda.add(Chore::GatherAcks);
                iface.agenda.stall(qp.id.peer());
                break;
            }
            match movement {
                Movement::Put => {
                    qp.post(iface, Verb::Write(remote), &sges, false);
                    self.unflushed += sges.iter().map(|sge| (sge.len as usize).div_ceil(LARGEST_COPIED)).sum::<usize>();
                }
                Movement::Get => self.post_read(iface, qp, Verb::Read(remote), &sges),
                Movement::Word(op) => self.post_read(iface, qp, op.verb(remote), &sges),
            }
        }
        let is_reading = self.posted.front().is_some_and(|first| first.until.is_some());
        let is_due = self.unflushed >= if is_reading { WRITES_PER_FLUSH } else { 1 };
        if is_due && self.reads_left > 0 && qp.has_token(CONTROL_TOKENS) {
            self.post_read(iface, qp, Verb::Read(self.flush.0), &[self.flush.1]);
        }
        Ok(())
    }

    /// Has the peer's adapter answer a read, unless one is under way. The queue pair must have a token.
    pub fn keep_alive(&mut self, iface: &mut Iface<impl Device>, qp: &mut QueuePair) {
        if self.posted.is_empty() {
            self.posted.push_back(Posted::default());
            self.post_read(iface, qp, Verb::Read(self.flush.0), &[self.flush.1]);
        }
    }

    /// Posts a read or an atomic, whose completion also ends the writes before it.
    fn post_read(&mut self, iface: &mut Iface<impl Device>, qp: &mut QueuePair, verb: Verb, sges: &[Sge]) {
        qp.post(iface, verb, sges, true);
        (self.reads_left, self.unflushed) = (self.reads_left - 1, 0);
        let last = self.posted.back_mut().expect("the read is for something");
        (last.frees_read, last.is_atomic) = (true, !matches!(verb, Verb::Read(_)));
        self.posted
            .iter_mut()
            .rev()
            .take_while(|each| each.until.is_none())
            .for_each(|each| each.until = Some(qp.posted()));
    }

    /// Ends the oldest SGE if this request was its last. Gives the ticket too if that ends a transfer.
    pub fn finish_next(
        &mut self,
        iface: &mut Iface<impl Device>,
        adapter: usize,
        request: u32,
    ) -> Option<Option<Ticket>> {
        self.posted.front().filter(|first| first.until == Some(request))?;
        let posted = self.posted.pop_front()?;
        if let Some((buffer, destination)) = posted.bounce {
            destination.append(buffer.memory.take(destination.len()));
        }
        self.reads_left += u8::from(posted.frees_read);
        self.finished = self.finished.wrapping_add(1);
        let ticket = posted.end.as_ref().map(|end| end.ticket);
        posted.let_go(iface, adapter);
        Some(ticket)
    }

    pub fn has_atomic_in_flight(&self) -> bool {
        self.posted.iter().any(|posted| posted.is_atomic)
    }

    /// Drops all transfers, and returns how many. The queue pair must have been stopped.
    pub fn drop_all(&mut self, iface: &mut Iface<impl Device>, adapter: usize) -> usize {
        let unposted = self.waiting.drain(..).map(|each| Posted { end: Some(each.end), ..Posted::default() });
        let all: Vec<_> = self.posted.drain(..).chain(unposted).collect();
        let count = all.iter().filter(|each| each.end.is_some()).count();
        all.into_iter().for_each(|each| each.let_go(iface, adapter));
        count
    }

    /// Gives the SGEs of the next work request: of the first transfer, and of those that go on from it at the target.
    fn gather(&mut self, iface: &mut Iface<impl Device>, adapter: usize) -> Result<ArrayVec<Sge, MOST_SGES>> {
        let (limits, mut sges) = (iface.domain.limits(adapter), ArrayVec::new());
        let Some(&Waiting { movement, mut remote, .. }) = self.waiting.front() else { return Ok(sges) };
        let mut room = limits.largest_message;
        let most = match movement {
            Movement::Put => limits.write_sges,
            Movement::Get => limits.read_sges,
            Movement::Word(_) => 1,
        };
        while sges.len() < most
            && room > 0
            && let Some(next) =
                self.waiting.front_mut().filter(|next| next.movement == movement && next.remote == remote)
        {
            let local = next.local.take(if next.local_key.is_some() { room } else { room.min(LARGEST_FRAGMENT) });
            let len = if let Movement::Word(_) = movement { 8 } else { local.len() };
            let (sge, bounce) = match next.local_key {
                Some(key) => (Sge::new(local, key), None),
                None => {
                    let Some(buffer) = iface.domain.take_send_buffer(adapter, len, Need::Optional)? else { break };
                    if movement == Movement::Put {
                        buffer.memory.append(local);
                    }
                    (buffer.sge(len), Some((buffer, if movement == Movement::Put { Span::EMPTY } else { local })))
                }
            };
            sges.push(sge);
            (room, remote.address) = (room - len, remote.address + len as u64);
            (next.local, next.remote) = (next.local.skip(len), remote);
            let end = (next.local.len() == 0).then(|| self.waiting.pop_front()).flatten().map(|done| done.end);
            self.posted.push_back(Posted { bounce, end, ..Posted::default() });
        }
        Ok(sges)
    }
}

impl Posted {
    fn let_go(self, iface: &mut Iface<impl Device>, adapter: usize) {
        if let Some((buffer, _)) = self.bounce {
            iface.domain.give_back_send_buffer(adapter, buffer);
        }
        if let Some(cached) = self.end.and_then(|end| end.cached) {
            iface.domain.release_local(cached);
        }
    }
}
