//! The first seam: ordered, reliable fragments between two engines, and whatever a link can do natively.

pub mod address;
#[cfg(test)]
mod conformance;
pub mod region;
pub mod shm;

use crate::base::error::{Error, Result};
use crate::base::span::Span;
use address::Address;
use region::RegionHandle;
use std::time::Duration;

/// The transport's number for a peer. It is not reused while the link `knows` it.
pub type PeerIndex = usize;

/// Tags are below this.
pub const TAGS: usize = 512;
/// `send_quickly` declines anything longer.
pub const LARGEST_QUICK_FRAGMENT: usize = 56;
/// The largest fragment on `Lane::OneSided`.
pub const LARGEST_ONE_SIDED_FRAGMENT: usize = (16 << 10) + 64;

/// Each peer has two independent queues, so that one-sided requests are served while messages wait for the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Messages,
    OneSided,
}

pub const LANES: [Lane; 2] = [Lane::Messages, Lane::OneSided];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Put,
    Get,
}

/// A received fragment, in place.
#[derive(Clone, Copy)]
pub struct Fragment {
    pub peer: PeerIndex,
    pub tag: u16,
    pub data: Span,
}

/// Fragments from one peer with one tag, in order.
pub type Run = arrayvec::ArrayVec<Span, 16>;

pub enum Notice {
    /// The peer finalized. Fragments that it sent are still delivered.
    Closed(PeerIndex),
    /// The peer died or broke the protocol.
    Failed(PeerIndex, Error),
    /// The link holds nothing more for the peer.
    Forgotten(PeerIndex),
}

pub trait Link {
    /// Says why, if the link cannot carry traffic to this address. Both ends come to the same verdict.
    fn reaches(&self, address: &Address) -> Result<()>;

    fn knows(&self, peer: PeerIndex) -> bool;

    /// The path to a peer, in words.
    fn describe(&self, peer: PeerIndex) -> String;

    /// Reserves `len` bytes, has `fill` write them and commits them, connecting first if need be. After `true` the
    /// peer can get the fragment whatever this process does. After `false` there was no room and `fill` did not run.
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool>;

    /// The commonest case of `send` on `Lane::Messages`, with nothing else in its code. It may decline for any reason.
    fn send_quickly(&mut self, peer: PeerIndex, tag: u16, parts: [Span; 2]) -> bool;

    /// Whether `receive` has something to give.
    fn has_fragment(&mut self, lane: Lane) -> bool;

    /// Lets the link spend a hundred nanoseconds or so on making the next send faster.
    fn use_idle_moment(&mut self);

    /// The next fragment on a lane. It stays valid until `release`, which must come before the lane's next `receive`.
    fn receive(&mut self, lane: Lane) -> Option<Fragment>;

    /// After `receive`, adds any number of the same peer's next fragments that have this tag.
    /// One `release` covers them all.
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run);

    /// After `receive`, whether it is cheap to see that nothing else has arrived.
    fn is_drained(&self, lane: Lane) -> bool;

    fn release(&mut self, lane: Lane);

    /// A hint that a fragment of about this length for this peer is likely within a hundred nanoseconds.
    fn expect_to_send(&mut self, peer: PeerIndex, lane: Lane, len: usize);

    /// Whether a message from this peer has arrived and not been released.
    fn holds_message_from(&self, peer: PeerIndex) -> bool;

    /// Whether `copy_directly` is worth asking for this many bytes.
    fn may_copy_directly(&self, peer: PeerIndex, len: usize) -> bool;

    /// Moves all of `local` to or from the peer's memory with no help from the peer, or declines. A link that
    /// declines may have moved a part.
    fn copy_directly(&mut self, peer: PeerIndex, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool;

    /// Tells peers that they may, or with `None` no longer may, reach a region of ours directly.
    fn expose(&mut self, index: u32, region: Option<&RegionHandle>);

    /// Asks a peer that does not answer to serve its one-sided lane.
    fn nudge(&mut self, peer: PeerIndex);

    /// Asks the peer to wake this engine once it has made room.
    fn wake_on_room(&mut self, peer: PeerIndex, lane: Lane);

    /// Makes every later arrival wake a sleeper. `false` means that something has arrived already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// The transport has failed the peer for a reason of its own. The peer is told, so that it does not wait for ever.
    fn give_up(&mut self, peer: PeerIndex, address: &Address);

    /// Slow housekeeping, a few times a second.
    fn maintain(&mut self, now: Duration);

    fn next_notice(&mut self) -> Option<Notice>;
}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub peer: PeerIndex,
    pub address: &'a Address,
    pub lane: Lane,
}
