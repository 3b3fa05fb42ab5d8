//! What a rank keeps for one window, what all of its windows share, and the view that joins the two.

use super::control::{Controls, Lock};
use super::layouts::SentLayouts;
use super::memory::{Memory, Region};
use super::operation::{Attempt, Hooks, Rank, Refusal, Request};
use super::stream::Stream;
use super::target::{Target, Tools};
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::Link;
use crate::link::region::RegionHandle;
use crate::transport::{Endpoint, Transport};
use hashbrown::HashMap;
use slab::Slab;
use std::collections::VecDeque;
use std::time::Duration;

/// What a rank must know of each rank's part of a window.
#[derive(Clone, Copy)]
pub struct Part {
    /// The window's id in that rank's engine.
    pub id: u32,
    pub len: usize,
    /// The bytes of a displacement.
    pub unit: u32,
    /// Its slot among the controls, and where it begins in the segment, if this process maps it.
    pub mapping: Option<(u16, usize)>,
}

/// The memory of this rank's part.
pub enum Backing {
    Own(Span),
    Dynamic,
    /// It lies in a segment that the ranks of this host map, as do their controls.
    Shared {
        own: Span,
        segment: Span,
        controls: Span,
        slot: u16,
    },
}

pub struct Plan {
    pub rank: Rank,
    pub backing: Backing,
    pub hooks: &'static Hooks,
    /// How often a neighbour's lock is tried before this rank joins the owner's queue for it.
    pub lock_attempts: u32,
    /// See `Controls::patience`.
    pub patience: Duration,
}

/// This rank's access to one target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// None, unless the window's epoch gives it to all targets.
    Closed,
    /// By `start`, or by a lock that the caller has promised not to need.
    Open,
    /// The lock is taken with the first operation.
    Wanted(Lock),
    Asked(Lock),
    Held(Lock),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Epoch {
    None,
    Start,
    /// With how many targets are locked.
    Locks(u32),
    LockAll,
    UncheckedLockAll,
    Fence,
}

pub const NO_STREAM: u32 = u32::MAX;
const UNMAPPED: u16 = u16::MAX;

/// All that a window keeps for a rank that it is not talking to.
pub struct Member {
    /// It is 0 until the first use.
    pub endpoint: Endpoint,
    pub len: usize,
    pub start: usize,
    pub unit: u32,
    pub id: u32,
    pub stream: u32,
    slot: u16,
    pub access: Access,
}

const _: () = assert!(size_of::<Member>() == 5 * size_of::<usize>());

impl Member {
    #[inline(always)]
    pub fn slot(&self) -> Option<usize> {
        (self.slot != UNMAPPED).then_some(self.slot.into())
    }
}

/// The signals that have come and have not been waited for yet, and where this rank is in a barrier.
#[derive(Default)]
pub struct Meetings {
    pub arrivals: [u8; u32::BITS as usize],
    pub round: u32,
    pub has_signalled: bool,
    pub posts: HashMap<u32, u32>,
    pub completions: usize,
    /// How many origins the window is exposed to, between `post` and `wait`.
    pub exposed_to: Option<usize>,
}

pub struct Window {
    pub id: u32,
    pub rank: Rank,
    pub members: Box<[Member]>,
    pub segment: Span,
    pub target: Target,
    pub hooks: &'static Hooks,
    pub epoch: Epoch,
    /// The group of `start`, or the targets that `lock_all` has needed.
    pub touched: Vec<u32>,
    pub meetings: Meetings,
    pub streams: usize,
    /// The registrations of the fixed parts that have been reached directly. `None` is one that has been asked for.
    pub handles: HashMap<u32, Option<RegionHandle>>,
    /// The first failure since the last flush.
    pub failure: Option<Refusal>,
    pub most_lock_attempts: u32,
    pub lock_attempts: u32,
    /// When this rank's wait for its own lock becomes overdue.
    pub overdue_at: Duration,
    _private_controls: Option<Storage>,
}

impl Window {
    pub fn new(id: u32, Plan { rank, backing, hooks, lock_attempts, patience }: Plan) -> Result<Self> {
        let (memory, segment, shared) = match backing {
            Backing::Own(own) => (Memory::Fixed(Region::new(own)), Span::EMPTY, None),
            Backing::Dynamic => (Memory::Attached(Default::default(), 0), Span::EMPTY, None),
            Backing::Shared { own, segment, controls, slot } => {
                (Memory::Fixed(Region::new(own)), segment, Some((controls, slot.into())))
            }
        };
        let private = shared.is_none().then(|| Storage::try_zeroed(super::control::CONTROL_BYTES)).transpose()?;
        let (lines, own) = shared.or(private.as_ref().map(|lines| (lines.span(), 0))).expect("it is one of the two");
        Ok(Self {
            id,
            rank,
            members: Box::default(),
            segment,
            target: Target::new(memory, Controls { lines, own, patience }, shared.is_some(), hooks.combine_foreign),
            hooks,
            epoch: Epoch::None,
            touched: Vec::new(),
            meetings: Meetings::default(),
            streams: 0,
            handles: HashMap::new(),
            failure: None,
            most_lock_attempts: lock_attempts,
            lock_attempts: 0,
            overdue_at: Duration::ZERO,
            _private_controls: private,
        })
    }

    /// Whether operations on the member need no more of the epoch.
    #[inline(always)]
    pub fn admits(&self, member: &Member) -> bool {
        matches!(member.access, Access::Open | Access::Held(_))
            || matches!(self.epoch, Epoch::Fence | Epoch::UncheckedLockAll)
    }

    #[inline(always)]
    pub fn is_dynamic(&self) -> bool {
        matches!(self.target.memory(), Memory::Attached(..))
    }
}

#[derive(Default)]
pub struct Common {
    pub tools: Tools,
    pub layouts: SentLayouts,
    pub streams: Slab<Box<Stream>>,
    /// Idle streams, whose buffers are used again.
    #[expect(clippy::vec_box, reason = "a stream moves between the two tables without being copied")]
    pub spare_streams: Vec<Box<Stream>>,
    pub streams_made: u64,
    /// The streams that have something to send at the next poll.
    pub unsent: VecDeque<u32>,
    /// The stream and the request of each operation that the transport is moving.
    pub transfers: Slab<(u32, Option<Request>)>,
    /// How many polls there have been since a stream last began to wait for a reply.
    pub polls: u32,
}

impl Common {
    /// Most polls do not read the clock, so that they see a reply sooner. The first two start and check the timer for a
    /// nudge, which matters if the host polls rarely.
    #[inline(always)]
    pub fn is_time_to_look(&self) -> bool {
        self.polls < 2 || self.polls.is_multiple_of(64)
    }

    /// A poll for which it gives `false` is counted here.
    #[inline(never)]
    pub fn has_chores(&mut self) -> bool {
        let is_waiting = self.unsent.is_empty() & self.transfers.is_empty() & self.tools.outbox.is_empty()
            && !self.is_time_to_look();
        self.polls = self.polls.wrapping_add(is_waiting.into());
        !is_waiting
    }
}

/// One window, with all that its calls need.
pub struct View<'a, L, C> {
    pub(super) window: &'a mut Window,
    pub(super) common: &'a mut Common,
    pub(super) transport: &'a mut Transport<L, C>,
}

impl<L: Link, C: Clock> View<'_, L, C> {
    /// It must come once, before any call that names a rank.
    pub fn set_parts(&mut self, parts: impl Iterator<Item = Part>) {
        let member = |Part { id, len, unit, mapping }| {
            let (slot, start) = mapping.unwrap_or((UNMAPPED, 0));
            Member {
                endpoint: Endpoint::default(),
                len,
                start,
                unit,
                id,
                stream: NO_STREAM,
                slot,
                access: Access::Closed,
            }
        };
        self.window.members = parts.map(member).collect();
    }

    pub fn introduce(&mut self, rank: Rank, endpoint: Endpoint) {
        self.window.members[rank].endpoint = endpoint;
    }

    #[inline(always)]
    pub(super) fn endpoint(&mut self, rank: Rank) -> Attempt<Endpoint> {
        match self.window.members[rank].endpoint {
            Endpoint(0) => Err(Refusal::Stranger(rank)),
            endpoint => Ok(self.transport.check_alive(endpoint).map(|()| endpoint)?),
        }
    }

    /// A rank's part and its unit, if this process can touch it.
    pub fn mapped_part(&self, rank: Rank) -> (Option<Span>, u32) {
        let member = &self.window.members[rank];
        let own = self.window.target.memory().fixed().filter(|_| rank == self.window.rank);
        (own.or(member.slot().and_then(|_| self.window.segment.part(member.start, member.len))), member.unit)
    }

    /// The memory must stay valid until it is detached. Gives `false` if it overlaps some that is attached, and `None`
    /// if the window is not dynamic.
    pub fn attach(&mut self, memory: Span) -> Option<bool> {
        self.window.is_dynamic().then(|| self.window.target.attach(memory))
    }

    /// Returns `false` if nothing is attached at that address.
    pub fn detach(&mut self, address: usize) -> bool {
        self.window.target.detach(self.transport, address)
    }
}
