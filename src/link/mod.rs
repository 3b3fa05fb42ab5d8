//! The first seam: ordered, reliable fragments between two engines, and whatever a link can do natively.

pub mod address;
#[cfg(test)]
mod conformance;
pub mod rdma;
pub mod region;
pub mod router;
pub mod shm;

use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::device::DmaBuf;
use address::Address;
use region::RegionHandle;
use std::time::Duration;

/// The transport's number for a peer. It is not reused while the link `knows` it.
pub type PeerIndex = usize;

/// Numbers every queued send and operation in the order of submission.
pub type Ticket = u64;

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

/// Which of an engine's threads is waiting for room. The values are bits.
#[derive(Clone, Copy)]
pub enum Waiter {
    /// A thread of the host's, asleep in a blocking call.
    Sleeper = 1,
    ServiceThread = 2,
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
    /// This engine has something to say about connecting. `answer` must follow.
    Caller(Box<Address>),
    /// A transfer is complete at its target. Those that fail end with their peer.
    Transferred(PeerIndex, Ticket),
    /// The link has dropped all of the peer's transfers, any of which may have moved in part. They are to be started again.
    Returned(PeerIndex),
    /// `maintain` should not wait for the service thread.
    Overdue,
    /// For the user: a rail has gone or come.
    Change(String),
    /// For the user, though nothing has failed.
    Warning(String),
}

/// The atomics that adapters have, on 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordOp {
    Add(u64),
    CompareSwap { compare: u64, swap: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Movement {
    Put,
    Get,
    Word(WordOp),
}

/// An operation for the link to carry out by itself.
pub struct Transfer<'a> {
    pub ticket: Ticket,
    pub movement: Movement,
    /// The data; for an atomic, where the old value goes, or nothing.
    pub local: Span,
    /// The index of a registration that may hold `local`.
    pub local_region: Option<u32>,
    pub address: u64,
    pub region: &'a RegionHandle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Started,
    /// Ask again later.
    Blocked,
    /// It must go by message.
    Declined,
}

/// docs/c-api.md says what each one counts.
#[derive(Clone, Copy, Default)]
pub struct LinkCounters {
    pub work_requests: u64,
    pub send_completions: u64,
    pub receive_completions: u64,
    pub control_messages: u64,
    pub credit_stalls: u64,
    pub ring_fragments: u64,
    pub fragments_coalesced: u64,
    pub rdma_bytes: u64,
    pub adapter_atomics: u64,
    pub pins: u64,
    pub pins_reused: u64,
    pub connections_made: u64,
    pub striped_bytes: u64,
    pub bulk_bytes: u64,
    pub failovers: u64,
    pub fragments_interrupted: u64,
    pub transfers_interrupted: u64,
    pub datagrams_sent: u64,
    pub datagrams_resent: u64,
    pub pinned_bytes: u64,
    pub connections: u64,
    pub datagram_peers: u64,
}

/// The methods with a body are those that a link may have no use for.
pub trait Link {
    /// Says why, if the link cannot carry traffic to this address. Both ends come to the same verdict.
    /// `false` means that it is finding out: ask again after `maintain`.
    fn reaches(&mut self, address: &Address) -> Result<bool>;

    /// The listing of a peer that has been added, in the form that the link wants it kept in.
    fn condense(&mut self, _peer: PeerIndex, _listing: &[u8]) -> Box<[u8]> {
        Box::default()
    }

    /// Whether an adapter lies between us and this address.
    fn is_remote(&self, _address: &Address) -> bool {
        false
    }

    fn knows(&self, peer: PeerIndex) -> bool;

    /// The path to a peer, in words.
    fn describe(&self, peer: PeerIndex, address: &Address) -> String;

    /// Reserves `len` bytes, has `fill` write them and commits them, connecting first if need be. After `true` the
    /// peer can get the fragment whatever this process does. After `false` there was no room and `fill` did not run.
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool>;

    /// The commonest case of `send`, with nothing else in its code. It may decline for any reason.
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool;

    /// Sends some of the first of these waiting messages as one, if that pays. Returns how many.
    fn send_together(
        &mut self,
        _peer: PeerIndex,
        _messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        Ok(0)
    }

    /// How long the next fragment on `Lane::OneSided` may be, up to `wanted`. Fragments of 256 bytes need not ask.
    #[inline(always)]
    fn one_sided_room(&mut self, _peer: PeerIndex, wanted: usize) -> usize {
        wanted
    }

    /// Takes in what has arrived, for `receive`. Returns whether there are notices that should not wait.
    #[inline(always)]
    fn poll(&mut self) -> bool {
        false
    }

    /// Whether `receive` may have something to give. After `false` it has not.
    fn has_fragment(&mut self, lane: Lane) -> bool;

    /// Lets the link spend a hundred nanoseconds or so on making the next send faster.
    #[inline(always)]
    fn use_idle_moment(&mut self) {}

    /// The next fragment on a lane. It stays valid until `release`, which must come before the lane's next `receive`.
    fn receive(&mut self, lane: Lane) -> Option<Fragment>;

    /// After `receive`, adds any number of the same peer's next fragments that have this tag.
    /// One `release` covers them all.
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run);

    /// After `receive`, whether it is cheap to see that nothing else has arrived.
    fn is_drained(&self, lane: Lane) -> bool;

    fn release(&mut self, lane: Lane);

    /// A hint that a fragment of about this length for this peer is likely within a hundred nanoseconds.
    #[inline(always)]
    fn expect_to_send(&mut self, _peer: PeerIndex, _lane: Lane, _len: usize) {}

    /// Whether a message from this peer has arrived and not been released.
    fn holds_message_from(&self, peer: PeerIndex) -> bool;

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

    /// Lets peers, or one, reach a new region of ours directly, and adds to its handle what they need for that.
    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>);

    /// The same for device memory, which only adapters may touch. Returns whether any has taken it.
    fn expose_dmabuf(
        &mut self,
        _handle: &mut RegionHandle,
        _memory: Span,
        _dmabuf: &DmaBuf,
        _to: Destination<'_>,
    ) -> bool {
        false
    }

    fn conceal(&mut self, index: u32);

    /// Asks a peer that does not answer to serve its one-sided lane.
    fn nudge(&mut self, peer: PeerIndex);

    /// Asks the peer to wake this engine once it has made room.
    fn wake_on_room(&mut self, _peer: PeerIndex, _lane: Lane, _waiter: Waiter) {}

    /// Has the next arrival, or only the next one whose sender is waiting for an answer, wake the service thread.
    fn watch(&mut self, _only_urgent: bool) {}

    /// Makes every later arrival wake a sleeper. `false` means that something has arrived already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// The transport has failed the peer for a reason of its own. The peer is told, so that it does not wait for ever.
    fn give_up(&mut self, peer: PeerIndex, address: &Address);

    /// Says, after each tick, that unfinished work is waiting for this peer. Only such peers are probed or nudged.
    fn await_peer(&mut self, _peer: PeerIndex) {}

    /// Says whether the host has long been waiting in vain, and so may be waiting for any peer.
    fn await_everyone(&mut self, _is_waiting: bool) {}

    /// Asks for `maintain` to be called soon, even if the host makes no more calls.
    fn request_maintenance(&mut self) {}

    /// Whether `maintain` must be called again soon, even if nothing happens.
    fn needs_maintenance(&self) -> bool;

    /// Slow housekeeping, a few times a second while it is needed, and whenever something wakes the service thread.
    fn maintain(&mut self, now: Duration);

    fn next_notice(&mut self) -> Option<Notice>;

    /// Says which peer the last `Notice::Caller` is, and its address as added if the transport still deals with it.
    fn answer(&mut self, _peer: PeerIndex, _welcome: Option<&Address>) {}

    /// Starts or goes on closing. Returns whether all that was sent has arrived and peers know of the end.
    fn leave(&mut self) -> bool {
        true
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters::default()
    }
}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub peer: PeerIndex,
    pub address: &'a Address,
    pub lane: Lane,
}
