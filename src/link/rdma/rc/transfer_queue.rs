//! The puts, gets and atomics that wait for one queue pair, or are posted on it.

use super::queue_pair::QueuePair;
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, MOST_SGES, REMOTE_WRITE, Remote, Sge, Verb};
use crate::link::rdma::nic::buffers::Buffer;
use crate::link::rdma::nic::domain::Domain;
use crate::link::{Movement, PeerIndex, Ticket, Transfer};
use crate::memory::CachedRegistration;
use arrayvec::ArrayVec;
use std::collections::VecDeque;

/// Unregistered local memory up to this size is copied, which is cheaper than even a hit in the cache.
const LARGEST_COPIED: usize = 2 << 10;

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
    /// The number of the work request whose completion ends this SGE.
    until: u32,
    /// The send buffer that the bytes pass through, and where they then go.
    bounce: Option<(Buffer, Span)>,
    end: Option<End>,
    frees_read: bool,
    is_atomic: bool,
}

#[derive(Default)]
pub struct Transfers {
    waiting: VecDeque<Waiting>,
    posted: VecDeque<Posted>,
    pub reads_left: u8,
    pub their_proof: Option<Remote>,
    /// How many SGEs have ever completed. It wraps.
    pub finished: u32,
}

/// The queue pair on which transfers are posted.
pub struct Carrier<'a> {
    pub peer: PeerIndex,
    pub adapter: usize,
    pub qp: &'a mut QueuePair,
}

impl Transfers {
    /// Gives a count that changes with each completion, as long as any work request is outstanding.
    pub fn awaited(&self) -> Option<u32> {
        (!self.posted.is_empty()).then_some(self.finished)
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted.is_empty()
    }

    pub(super) fn queue(
        &mut self,
        domain: &mut Domain<impl Device>,
        adapter: usize,
        transfer: &Transfer<'_>,
        remote: Remote,
    ) {
        let &Transfer { ticket, movement, local, local_region, .. } = transfer;
        let sink = LOCAL_WRITE | if domain.device.adapters()[adapter].is_iwarp { REMOTE_WRITE } else { 0 };
        let access = if movement == Movement::Get { sink } else { 0 };
        let registered = local_region.filter(|_| !matches!(movement, Movement::Word(_)));
        let local_key = registered.and_then(|index| domain.local_key(index, adapter, local, access));
        let needs_registration = local_key.is_none() && local.len() > LARGEST_COPIED;
        let cached =
            needs_registration.then(|| domain.cache.acquire(&mut domain.device, adapter, local, access)).flatten();
        let local_key = local_key.or(cached.as_ref().map(|cached| cached.registration.local_key));
        self.waiting.push_back(Waiting { movement, local, remote, local_key, end: End { ticket, cached } });
    }

    pub(super) fn post(
        &mut self,
        domain: &mut Domain<impl Device>,
        Carrier { peer, adapter, qp }: Carrier<'_>,
    ) -> Result<()> {
        while let Some(&Waiting { movement, remote, .. }) = self.waiting.front() {
            // On iWARP only the answer to a read shows that the writes before it have landed.
            let sink = domain.nics[adapter].proof.as_ref().map(|chunk| chunk.buffer(chunk.memory).sge(1));
            let proof = self.their_proof.zip(sink).filter(|_| movement == Movement::Put);
            let needs_proof = proof.is_some();
            let reads = needs_proof || movement != Movement::Put;
            // A quarter of the tokens is left for fragments.
            if !qp.has_token(qp.depth / 4 + 1) || (reads && self.reads_left == 0) {
                break;
            }
            let until = qp.posted.wrapping_add(1 + u32::from(needs_proof));
            let sges = self.gather(domain, adapter, until)?;
            let Some(last) = self.posted.back_mut().filter(|_| !sges.is_empty()) else {
                domain.stalled.insert(peer);
                break;
            };
            (last.frees_read, last.is_atomic) = (reads, matches!(movement, Movement::Word(_)));
            self.reads_left -= u8::from(reads);
            let verb = match movement {
                Movement::Put => Verb::Write(remote),
                Movement::Get => Verb::Read(remote),
                Movement::Word(op) => op.verb(remote),
            };
            qp.post(domain, verb, &sges, !needs_proof);
            if let Some((source, sink)) = proof {
                qp.post(domain, Verb::Read(source), &[sink], true);
            }
        }
        Ok(())
    }

    /// Ends the oldest SGE if this request was its last. Gives the ticket too if that ends a transfer.
    pub fn finish_next(
        &mut self,
        domain: &mut Domain<impl Device>,
        adapter: usize,
        request: u32,
    ) -> Option<Option<Ticket>> {
        self.posted.front().filter(|first| first.until == request)?;
        let posted = self.posted.pop_front()?;
        if let Some((buffer, destination)) = posted.bounce {
            destination.append(buffer.memory.take(destination.len()));
        }
        self.reads_left += u8::from(posted.frees_read);
        self.finished = self.finished.wrapping_add(1);
        let ticket = posted.end.as_ref().map(|end| end.ticket);
        posted.let_go(domain, adapter);
        Some(ticket)
    }

    /// Whether the adapter has an atomic that may or may not have been applied.
    pub fn has_atomic_in_flight(&self) -> bool {
        self.posted.iter().any(|posted| posted.is_atomic)
    }

    /// Drops all transfers, and returns how many. The queue pair must have been halted.
    pub fn drop_all(&mut self, domain: &mut Domain<impl Device>, adapter: usize) -> usize {
        let unposted = self.waiting.drain(..).map(|each| Posted { end: Some(each.end), ..Posted::default() });
        let all: Vec<_> = self.posted.drain(..).chain(unposted).collect();
        let count = all.iter().filter(|each| each.end.is_some()).count();
        all.into_iter().for_each(|each| each.let_go(domain, adapter));
        count
    }

    /// The SGEs of the next work request: of the first transfer, and of those that go on from it at the target.
    fn gather(
        &mut self,
        domain: &mut Domain<impl Device>,
        adapter: usize,
        until: u32,
    ) -> Result<ArrayVec<Sge, MOST_SGES>> {
        let (limits, mut sges) = (&domain.device.adapters()[adapter], ArrayVec::new());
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
                    let Some(buffer) = domain.take_buffer(adapter, len)? else { break };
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
            self.posted.push_back(Posted { until, bounce, end, ..Posted::default() });
        }
        Ok(sges)
    }
}

impl Posted {
    fn let_go(self, domain: &mut Domain<impl Device>, adapter: usize) {
        if let Some((buffer, _)) = self.bounce {
            domain.nics[adapter].send_buffers.give_back(buffer);
        }
        if let Some(cached) = self.end.and_then(|end| end.cached) {
            domain.cache.give_back(&mut domain.device, cached);
        }
    }
}
