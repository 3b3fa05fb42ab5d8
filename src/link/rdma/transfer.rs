//! Puts, gets and atomics that the adapter carries out, on a connection's transfer queue pair and on its further rails.

use super::Domain;
use super::connection::Connection;
use super::line::QueuePair;
use super::pinned::{Buffer, Chunk};
use super::rails::SMALLEST_STRIPED;
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, MOST_SGES, REMOTE_READ, REMOTE_WRITE, Remote, Sge, Verb};
use crate::link::{Movement, Notice, PeerIndex, Start, Ticket, Transfer, WordOp};
use crate::memory::CachedRegistration;
use arrayvec::ArrayVec;
use std::collections::VecDeque;

/// Unregistered local memory up to this size is copied, which is cheaper than even a hit in the cache.
const LARGEST_COPIED: usize = 2 << 10;
/// Adapters do not all check that a key is unused when no bytes are named, and some refuse a key of 0.
pub const NOWHERE: Remote = Remote { address: 0, key: 1 };

struct Waiting {
    movement: Movement,
    /// What has not been posted.
    local: Span,
    remote: Remote,
    /// Without it, the bytes go through send buffers.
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
    /// The number of the queue pair's request whose completion ends it.
    until: u32,
    /// With where its bytes go.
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
    /// Work requests, ever. It wraps.
    pub finished: u32,
}

/// Where transfers are posted.
pub struct Carrier<'a> {
    pub peer: PeerIndex,
    pub adapter: usize,
    pub qp: &'a mut QueuePair,
}

impl Transfers {
    /// Changes with each work request that completes, while any is outstanding.
    pub fn awaited(&self) -> Option<u32> {
        (!self.posted.is_empty()).then_some(self.finished)
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted.is_empty()
    }
}

impl<D: Device> Domain<D> {
    /// On iWARP, the byte that peers read after their writes, and that our own such reads land on.
    /// A read of no bytes would do, but makes siw check whatever it last sent and end the connection.
    pub fn proof_on(&mut self, adapter: usize) -> Result<Option<Remote>> {
        if self.device.adapters()[adapter].is_iwarp && self.nics[adapter].proof.is_none() {
            self.nics[adapter].proof = Some(self.pin(adapter, 1, LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE)?);
        }
        Ok(self.nics[adapter].proof.as_ref().map(Chunk::place))
    }
}

impl WordOp {
    pub(super) fn verb(self, at: Remote) -> Verb {
        match self {
            Self::Add(operand) => Verb::FetchAdd(at, operand),
            Self::CompareSwap { compare, swap } => Verb::CompareSwap { at, compare, swap },
        }
    }
}

impl Connection {
    /// `post_transfers` must follow.
    pub fn start_transfer(&mut self, domain: &mut Domain<impl Device>, transfer: &Transfer<'_>) -> Start {
        let &Transfer { ticket, movement, local, address, region, .. } = transfer;
        let (adapter, can_read) = (&domain.device.adapters()[self.adapter], self.terms.reads > 0);
        let is_possible = match movement {
            Movement::Put if local.len() >= SMALLEST_STRIPED && self.sends_in_bulk(domain) => false,
            Movement::Put => local.len() > 0 && (can_read || !adapter.is_iwarp),
            Movement::Get => local.len() > 0 && can_read,
            Movement::Word(_) => {
                can_read && adapter.has_atomics && region.atomic_adapter == Some(self.their_adapter as u8)
            }
        };
        let is_possible = is_possible && domain.can_use(transfer.local_region, self.adapter);
        let Some(key) = region.key_on(self.their_adapter).filter(|_| is_possible) else { return Start::Declined };
        let mut own_part = local;
        for (rail, key, len) in self.rails.stripes(region, local.len()) {
            let (kept, rail) = (own_part.len() - len, &mut self.rails.own[rail]);
            if !domain.can_use(transfer.local_region, rail.adapter) {
                continue;
            }
            let remote = Remote { address: address + kept as u64, key };
            rail.transfers.queue(domain, rail.adapter, &Transfer { local: own_part.skip(kept), ..*transfer }, remote);
            *self.rails.extra_parts.entry(ticket).or_default() += 1;
            domain.counters.striped_bytes += len as u64;
            own_part = own_part.take(kept);
        }
        self.transfers.queue(domain, self.adapter, &Transfer { local: own_part, ..*transfer }, Remote { address, key });
        match movement {
            Movement::Word(_) => domain.counters.adapter_atomics += 1,
            _ => domain.counters.rdma_bytes += local.len() as u64,
        }
        Start::Started
    }

    /// Those of a further rail, or of the connection's own.
    fn transfers_on(&mut self, rail: Option<usize>) -> (&mut Transfers, Carrier<'_>) {
        let (transfers, adapter, qp) = match rail.map(|rail| &mut self.rails.own[rail]) {
            Some(rail) => (&mut rail.transfers, rail.adapter, &mut rail.qp),
            None => (&mut self.transfers, self.adapter, &mut self.qps[self.transfer_qp]),
        };
        (transfers, Carrier { peer: self.peer, adapter, qp })
    }

    pub fn post_transfers(&mut self, domain: &mut Domain<impl Device>) {
        for rail in (0..self.rails.own.len()).map(Some).chain([None]) {
            let (transfers, carrier) = self.transfers_on(rail);
            transfers.post(domain, carrier).unwrap_or_else(|error| domain.fail(self.peer, error));
        }
    }

    /// Only its own completion ends a transfer, as siw completes sends and writes ahead of earlier reads.
    pub fn finish_transfers(&mut self, domain: &mut Domain<impl Device>, rail: Option<usize>, request: u32) {
        loop {
            let (transfers, Carrier { adapter, .. }) = self.transfers_on(rail);
            let is_over = transfers.posted.front().is_some_and(|first| first.until == request);
            let Some(posted) = is_over.then(|| transfers.posted.pop_front()).flatten() else { break };
            if let Some((buffer, destination)) = posted.bounce {
                destination.append(buffer.memory.take(destination.len()));
            }
            transfers.reads_left += u8::from(posted.frees_read);
            transfers.finished = transfers.finished.wrapping_add(1);
            let ticket = posted.end.as_ref().map(|end| end.ticket).filter(|&ticket| self.rails.was_last_part(ticket));
            domain.notices.extend(ticket.map(|ticket| Notice::Transferred(self.peer, ticket)));
            posted.let_go(domain, adapter);
        }
        self.post_transfers(domain);
    }
}

impl Transfers {
    fn queue(&mut self, domain: &mut Domain<impl Device>, adapter: usize, transfer: &Transfer<'_>, remote: Remote) {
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

    fn post(&mut self, domain: &mut Domain<impl Device>, Carrier { peer, adapter, qp }: Carrier<'_>) -> Result<()> {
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

    /// Whether the adapter has an atomic that may or may not have been applied.
    pub fn has_atomic_in_flight(&self) -> bool {
        self.posted.iter().any(|posted| posted.is_atomic)
    }

    /// The queue pair must have been halted. Returns how many were dropped.
    pub fn drop_all(&mut self, domain: &mut Domain<impl Device>, adapter: usize) -> usize {
        let unposted = self.waiting.drain(..).map(|each| Posted { end: Some(each.end), ..Posted::default() });
        let all: Vec<_> = self.posted.drain(..).chain(unposted).collect();
        let count = all.iter().filter(|each| each.end.is_some()).count();
        all.into_iter().for_each(|each| each.let_go(domain, adapter));
        count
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

impl Transfers {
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
