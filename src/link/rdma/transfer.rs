//! Puts, gets and atomics that the adapter carries out, on a connection's last line.

use super::Site;
use super::connection::Connection;
use super::control::has_reached;
use super::pinned::Buffer;
use crate::base::error::Result;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, MOST_PIECES, Piece, REMOTE_WRITE, Remote, Verb};
use crate::link::{Movement, Notice, Start, Ticket, Transfer, WordOp};
use crate::memory::Lease;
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
    lease: Option<Lease>,
}

/// One piece of a work request.
struct Posted {
    /// The line's count of completed requests that ends it.
    until: u32,
    /// With where its bytes go.
    bounce: Option<(Buffer, Span)>,
    end: Option<End>,
    frees_read: bool,
}

#[derive(Default)]
pub struct Transfers {
    waiting: VecDeque<Waiting>,
    posted: VecDeque<Posted>,
    pub reads_left: u8,
}

impl Transfers {
    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted.is_empty()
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
    pub fn start_transfer(&mut self, site: &mut Site<impl Device>, transfer: &Transfer<'_>) -> Start {
        let &Transfer { ticket, movement, local, local_region, address, region } = transfer;
        let adapter = &site.device.adapters()[self.adapter];
        let can_read = self.terms.reads > 0;
        let (is_possible, access) = match movement {
            Movement::Put => (local.len() > 0 && (can_read || !adapter.is_iwarp), 0),
            Movement::Get => {
                (local.len() > 0 && can_read, LOCAL_WRITE | if adapter.is_iwarp { REMOTE_WRITE } else { 0 })
            }
            Movement::Word(_) => {
                (can_read && adapter.has_atomics && region.atomic_adapter == Some(self.their_adapter as u8), 0)
            }
        };
        let Some(key) = region.key_on(self.their_adapter).filter(|_| is_possible) else { return Start::Declined };
        let registered = local_region.filter(|_| !matches!(movement, Movement::Word(_)));
        let local_key = registered.and_then(|index| site.local_key(index, self.adapter, local, access));
        let needs_lease = local_key.is_none() && local.len() > LARGEST_COPIED;
        let lease = needs_lease.then(|| site.cache.lease(&mut site.device, self.adapter, local, access)).flatten();
        let local_key = local_key.or(lease.as_ref().map(|lease| lease.registration.local_key));
        let (remote, end) = (Remote { address, key }, End { ticket, lease });
        self.transfers.waiting.push_back(Waiting { movement, local, remote, local_key, end });
        match movement {
            Movement::Word(_) => site.counters.adapter_atomics += 1,
            _ => site.counters.rdma_bytes += local.len() as u64,
        }
        Start::Started
    }

    pub fn post_transfers(&mut self, site: &mut Site<impl Device>) {
        if let Err(error) = self.try_posting(site) {
            site.fail(self.peer, error);
        }
    }

    fn try_posting(&mut self, site: &mut Site<impl Device>) -> Result<()> {
        let is_iwarp = site.device.adapters()[self.adapter].is_iwarp;
        while let Some(&Waiting { movement, remote, .. }) = self.transfers.waiting.front() {
            let Some(line) = self.lines.last_mut() else { break };
            // On iWARP only the answer to a read shows that the writes before it have landed.
            let needs_proof = is_iwarp && movement == Movement::Put;
            let reads = needs_proof || movement != Movement::Put;
            // A quarter of the tokens is left for fragments.
            if !line.has_token(line.depth / 4 + 1) || (reads && self.transfers.reads_left == 0) {
                break;
            }
            let until = line.posted.wrapping_add(1 + u32::from(needs_proof));
            let pieces = self.transfers.gather(site, self.adapter, until)?;
            let Some(last) = self.transfers.posted.back_mut().filter(|_| !pieces.is_empty()) else {
                site.stalled.insert(self.peer);
                break;
            };
            last.frees_read = reads;
            self.transfers.reads_left -= u8::from(reads);
            let verb = match movement {
                Movement::Put => Verb::Write(remote),
                Movement::Get => Verb::Read(remote),
                Movement::Word(op) => op.verb(remote),
            };
            line.post(site, verb, &pieces, !needs_proof);
            if needs_proof {
                line.post(site, Verb::Read(NOWHERE), &[self.control.slots[0].piece(0)], true);
            }
        }
        Ok(())
    }

    pub fn finish_transfers(&mut self, site: &mut Site<impl Device>) {
        let completed = self.lines.last().map_or(0, |line| line.completed);
        while self.transfers.posted.front().is_some_and(|first| has_reached(completed, first.until))
            && let Some(posted) = self.transfers.posted.pop_front()
        {
            if let Some((buffer, destination)) = posted.bounce {
                destination.append(buffer.memory.take(destination.len()));
            }
            self.transfers.reads_left += u8::from(posted.frees_read);
            site.notices.extend(posted.end.as_ref().map(|end| Notice::Transferred(self.peer, end.ticket)));
            posted.let_go(site, self.adapter);
        }
        self.post_transfers(site);
    }

    /// The queue pairs must have been halted.
    pub fn drop_transfers(&mut self, site: &mut Site<impl Device>) {
        let Transfers { waiting, posted, .. } = std::mem::take(&mut self.transfers);
        let unposted =
            waiting.into_iter().map(|each| Posted { until: 0, bounce: None, end: Some(each.end), frees_read: false });
        posted.into_iter().chain(unposted).for_each(|each| each.let_go(site, self.adapter));
    }
}

impl Posted {
    fn let_go(self, site: &mut Site<impl Device>, adapter: usize) {
        if let Some((buffer, _)) = self.bounce {
            site.stations[adapter].send_buffers.give_back(buffer);
        }
        if let Some(lease) = self.end.and_then(|end| end.lease) {
            site.cache.give_back(&mut site.device, lease);
        }
    }
}

impl Transfers {
    /// The pieces of the next work request: of the first transfer, and of those that go on from it at the target.
    fn gather(
        &mut self,
        site: &mut Site<impl Device>,
        adapter: usize,
        until: u32,
    ) -> Result<ArrayVec<Piece, MOST_PIECES>> {
        let (limits, mut pieces) = (&site.device.adapters()[adapter], ArrayVec::new());
        let Some(&Waiting { movement, mut remote, .. }) = self.waiting.front() else { return Ok(pieces) };
        let mut room = limits.largest_message;
        let most = match movement {
            Movement::Put => limits.write_pieces,
            Movement::Get => limits.read_pieces,
            Movement::Word(_) => 1,
        };
        while pieces.len() < most
            && room > 0
            && let Some(next) =
                self.waiting.front_mut().filter(|next| next.movement == movement && next.remote == remote)
        {
            let local = next.local.take(if next.local_key.is_some() { room } else { room.min(LARGEST_FRAGMENT) });
            let len = if let Movement::Word(_) = movement { 8 } else { local.len() };
            let (piece, bounce) = match next.local_key {
                Some(key) => (Piece::new(local, key), None),
                None => {
                    let Some(buffer) = site.take_buffer(adapter, len)? else { break };
                    if movement == Movement::Put {
                        buffer.memory.append(local);
                    }
                    (buffer.piece(len), Some((buffer, if movement == Movement::Put { Span::EMPTY } else { local })))
                }
            };
            pieces.push(piece);
            (room, remote.address) = (room - len, remote.address + len as u64);
            (next.local, next.remote) = (next.local.skip(len), remote);
            let end = (next.local.len() == 0).then(|| self.waiting.pop_front()).flatten().map(|done| done.end);
            self.posted.push_back(Posted { until, bounce, end, frees_read: false });
        }
        Ok(pieces)
    }
}
