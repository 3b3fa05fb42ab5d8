//! The first seam: ordered, reliable fragments between two engines, and whatever a link can do natively.

pub mod address;
pub mod all;
#[cfg(test)]
mod conformance;
pub mod directories;
mod lifecycle;
mod messaging;
mod peer_table;
pub mod rdma;
pub mod region;
mod remote_memory;
pub mod router;
pub mod shm;
pub mod short;
pub mod tcp;

pub use lifecycle::Lifecycle;
pub use messaging::Messaging;
pub use remote_memory::RemoteMemory;

use crate::base::error::Error;
use crate::base::span::Span;
use address::Address;
use region::RegionHandle;
use zerocopy::{FromBytes, IntoBytes};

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

/// What a poll has found.
pub enum Polled<Receipt> {
    /// Nothing waits at all.
    Idle,
    /// Messages may wait in their lane, but nothing else does.
    NoChores,
    /// Notices or one-sided fragments wait.
    Chores,
    /// One message has skipped its lane. It is in hand until the receipt goes to `release_single`.
    Single(Fragment, Receipt),
}

impl<Receipt> Polled<Receipt> {
    #[inline(always)]
    fn map<Other>(self, wrap: impl FnOnce(Receipt) -> Other) -> Polled<Other> {
        match self {
            Self::Idle => Polled::Idle,
            Self::NoChores => Polled::NoChores,
            Self::Chores => Polled::Chores,
            Self::Single(fragment, receipt) => Polled::Single(fragment, wrap(receipt)),
        }
    }
}

pub enum Notice {
    /// The peer finalized. Fragments that it sent are still delivered.
    Closed(PeerIndex),
    /// The peer died or broke the protocol.
    Failed(PeerIndex, Error),
    /// The peer broke the protocol and may still be running. The transport answers with `give_up`.
    Violation(PeerIndex, Error),
    /// The link holds nothing more for the peer.
    Forgotten(PeerIndex),
    /// This engine has something to say about connecting. `answer` must follow.
    Caller(Box<Address>),
    /// The link lacks this caller's listing, and wants the transport to ask for it.
    Unlisted(PeerIndex),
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
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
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
    pub tcp_bytes_sent: u64,
    pub tcp_bytes_received: u64,
    pub tcp_bytes_in_place: u64,
    pub tcp_writes: u64,
    pub tcp_connections_made: u64,
    pub shm_bytes_sent: u64,
    pub rdma_bytes_sent: u64,
}

impl LinkCounters {
    fn plus(self, other: Self) -> Self {
        type Words = [u64; size_of::<LinkCounters>() / size_of::<u64>()];
        let [ours, theirs]: [Words; 2] = zerocopy::transmute!([self, other]);
        let sums: Words = std::array::from_fn(|at| ours[at] + theirs[at]);
        zerocopy::transmute!(sums)
    }
}

/// In each of the three traits, the methods with a body are those that a link may have no use for.
pub trait Link: Messaging + RemoteMemory + Lifecycle {}

impl<L: Messaging + RemoteMemory + Lifecycle> Link for L {}

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub peer: PeerIndex,
    pub address: &'a Address,
    pub lane: Lane,
}
