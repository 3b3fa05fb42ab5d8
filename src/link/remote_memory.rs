//! Reaching a peer's memory without its help. What a link declines goes by message.

use super::region::RegionHandle;
use super::{Destination, Direction, PeerIndex, Start, Transfer, WordOp};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::memory::Accelerator;

pub trait RemoteMemory {
    /// Whether `copy_directly` is worth asking for this many bytes.
    fn may_copy_directly(&self, _peer: PeerIndex, _len: usize) -> bool {
        false
    }

    /// Moves all of `local` to or from the peer's memory with no help from the peer, or declines. A link that
    /// declines may have moved a part.
    fn copy_directly(
        &mut self,
        _peer: PeerIndex,
        _way: Direction,
        _local: Span,
        _at: u64,
        _region: &RegionHandle,
    ) -> bool {
        false
    }

    /// Fills `room` from a place in the peer's memory that the peer has named, or declines in the same way.
    fn fetch_directly(&mut self, _peer: PeerIndex, _room: Span, _from: u64) -> bool {
        false
    }

    /// Takes an operation on pinned memory, connecting first if need be. `post_transfers` must follow a run of these.
    fn start_transfer(&mut self, _to: Destination<'_>, _transfer: &Transfer<'_>) -> Result<Start> {
        Ok(Start::Declined)
    }

    fn post_transfers(&mut self, _peer: PeerIndex) {}

    /// Applies an atomic to a region of ours whose domain is an adapter, and gives the old value.
    fn apply_in_adapter(&mut self, _region: &RegionHandle, _address: u64, _op: WordOp) -> Result<u64> {
        Err(Status::Internal.into())
    }

    /// Whether an adapter should move this buffer of a message, rather than have it copied. Each call counts as a use.
    fn is_worth_pinning(&mut self, _memory: Span) -> bool {
        true
    }

    /// Lets peers, or one, reach a new region of ours directly, and adds to its handle what they need for that.
    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>);

    /// The same for device memory, which only adapters may touch. Returns whether any has taken it.
    fn expose_dmabuf(
        &mut self,
        _handle: &mut RegionHandle,
        _memory: Span,
        _accelerator: &mut dyn Accelerator,
        _to: Destination<'_>,
    ) -> bool {
        false
    }

    fn conceal(&mut self, index: u32);
}
