//! Registrations, which both links hear of, and transfers, which go to the peer's link.

use super::{Routable, Router};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::region::RegionHandle;
use crate::link::{Destination, Direction, PeerIndex, RemoteMemory, Start, Transfer, WordOp};
use crate::memory::Accelerator;

/// Only the first link can have peers on this host, whose memory the kernel can copy.
impl<A: Routable, B: Routable> RemoteMemory for Router<A, B> {
    #[inline(always)]
    fn may_copy_directly(&self, peer: PeerIndex, len: usize) -> bool {
        self.first.may_copy_directly(peer, len)
    }

    fn copy_directly(&mut self, peer: PeerIndex, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool {
        self.first.copy_directly(peer, way, local, at, region)
    }

    fn fetch_directly(&mut self, peer: PeerIndex, room: Span, from: u64) -> bool {
        self.first.fetch_directly(peer, room, from)
    }

    fn start_transfer(&mut self, to: Destination<'_>, transfer: &Transfer<'_>) -> Result<Start> {
        match self.second_to(to.peer, to.address) {
            Some(second) => second.start_transfer(to, transfer),
            None => self.first.start_transfer(to, transfer),
        }
    }

    fn post_transfers(&mut self, peer: PeerIndex) {
        self.first.post_transfers(peer);
        self.active().into_iter().for_each(|second| second.post_transfers(peer));
    }

    /// A link without adapters answers `Internal`.
    fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        match (self.first.apply_in_adapter(region, address, op), self.second_mut()) {
            (Err(error), Some(second)) if error.status() == Status::Internal => {
                second.apply_in_adapter(region, address, op)
            }
            (outcome, _) => outcome,
        }
    }

    fn is_worth_pinning(&mut self, memory: Span) -> bool {
        self.first.is_worth_pinning(memory) && self.second_mut().is_none_or(|second| second.is_worth_pinning(memory))
    }

    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>) {
        self.first.expose(handle, memory, only_for);
        if only_for.is_none_or(|to| self.goes_by_second(to.peer, to.address)) {
            self.second_mut().into_iter().for_each(|second| second.expose(handle, memory, only_for));
        }
    }

    fn expose_dmabuf(
        &mut self,
        handle: &mut RegionHandle,
        memory: Span,
        accelerator: &mut dyn Accelerator,
        to: Destination<'_>,
    ) -> bool {
        match self.second_to(to.peer, to.address) {
            Some(second) => second.expose_dmabuf(handle, memory, accelerator, to),
            None => self.first.expose_dmabuf(handle, memory, accelerator, to),
        }
    }

    fn conceal(&mut self, index: u32) {
        self.first.conceal(index);
        self.second_mut().into_iter().for_each(|second| second.conceal(index));
    }
}
