//! Tagged messages: matching, and the four protocols that carry them over the transport's fragments.
//!
//! Like the transport, it makes no system call and runs no callback. Its calls are given the transport to work with.

mod arrive;
mod credit;
mod ending;
mod index;
mod limits;
mod overdraft;
mod posted;
mod push;
mod receive;
mod send;
mod staging;
mod table;
mod tag;
#[cfg(test)]
mod tests;
mod unexpected;
mod wire;

pub use limits::Limits;
pub use send::Message;
pub use tag::{Envelope, Pattern, Space, Tag};
pub use wire::{HEADED, is_tagged, read_whole};

use crate::base::clock::Clock;
use crate::base::error::Status;
use crate::base::settings::{Key, Settings};
use crate::link::{Lane, Link, PeerIndex, Waiter};
use crate::transport::{Endpoint, Transport, User};
use hashbrown::HashMap;
use std::collections::VecDeque;
use table::Table;

const SMALLEST_FLOOD: usize = 4096;

/// Names a send, a receive or a claimed message: a serial number, which of the three (2 bits), and a place (30).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Id(pub u64);

#[derive(Clone, Copy)]
enum Kind {
    Send = 1,
    Receive,
    Arrival,
}

impl Id {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    fn new(kind: Kind, entry: usize, serial: u32) -> Self {
        Self(u64::from(serial) << 32 | (kind as u64) << 30 | entry as u64)
    }

    #[inline(always)]
    fn entry(self) -> usize {
        self.0 as usize & ((1 << 30) - 1)
    }
}

/// How a send or a receive ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub envelope: Envelope,
    pub delivered: usize,
    pub status: Status,
}

/// What its owner knows a request by, when it is told that it has ended.
pub type Notify = std::num::NonZeroUsize;

#[derive(Clone, Copy)]
pub struct Owner {
    pub user: User,
    /// Without it, the report is kept for `take_report`.
    pub notify: Option<Notify>,
    /// Whether the request's memory is the accelerator's, as `Tagged::is_on_device` has said.
    pub is_on_device: bool,
}

impl Owner {
    /// With host memory, and no notification.
    pub const fn silent(user: User) -> Self {
        Self { user, notify: None, is_on_device: false }
    }
}

pub enum Started {
    /// Nobody will be notified.
    Ended(Report),
    Pending(Id),
}

/// Where a peer's bare data goes.
#[derive(Clone, Copy)]
struct Incoming {
    /// A receive or an arrival. If that has gone, the data is dropped.
    target: Id,
    offset: usize,
    left: usize,
}

/// Both directions with one peer. Tiny messages need none.
struct Flow {
    endpoint: Endpoint,
    credit: usize,
    standing: credit::Standing,
    /// Sends that have not begun, in order.
    unbegun: VecDeque<usize>,
    /// Sends that have been cleared, which take turns.
    cleared: VecDeque<usize>,
    /// The send whose bare data is going, and where that stops.
    outgoing: Option<(usize, usize)>,
    is_listed: bool,
    unfinished_sends: usize,
    share: credit::Share,
    incoming: Incoming,
    /// The receive that has matched each arrival whose data has been asked for, and has not all begun to come.
    matched: HashMap<Id, Id>,
}

pub struct Tagged {
    /// For peers on this host, and for others.
    limits: [Limits; 2],
    posted: posted::Posted,
    unexpected: unexpected::Unexpected,
    receives: Table<receive::Receive>,
    sends: Table<send::Send>,
    flows: Vec<Option<Box<Flow>>>,
    /// The peers that have sends waiting.
    busy: Vec<PeerIndex>,
    pool: credit::Pool,
    overdraft: overdraft::Overdraft,
    /// As many unexpected messages without data as the limit holds.
    flood: usize,
    started: u64,
    staging: staging::Staging,
    /// For the engine to hand over, outside its gate.
    pub notifications: Vec<(User, Notify, Report)>,
}

impl Tagged {
    pub fn new(settings: &Settings) -> Self {
        let (limits, pool) = (
            [false, true].map(|is_remote| Limits::read(settings, is_remote)),
            credit::Pool::new(settings.size(Key::UnexpectedLimit)),
        );
        let (posted, unexpected, receives, sends, flows, busy, started, notifications) = Default::default();
        let (staging, overdraft) = (staging::Staging::new(settings), overdraft::Overdraft::new(settings));
        let flood = (settings.size(Key::UnexpectedLimit) / unexpected::ENTRY_BYTES).max(SMALLEST_FLOOD);
        Self {
            limits,
            posted,
            unexpected,
            receives,
            sends,
            flows,
            busy,
            pool,
            overdraft,
            flood,
            staging,
            started,
            notifications,
        }
    }

    #[inline(always)]
    pub fn limits(&self, peer: Endpoint) -> &Limits {
        &self.limits[usize::from(peer.is_remote())]
    }

    /// Shrinks first credits so that those of so many senders keep to the limit. Every engine of a job must be told.
    pub fn expect_senders(&mut self, count: usize) {
        self.pool.expect_senders(count);
    }

    /// Whether so many messages wait for a receive that only the host should take in more. Tiny ones need no credit.
    pub fn is_flooded(&self) -> bool {
        self.unexpected.arrivals.len() >= self.flood
    }

    /// Whether a poll has anything to do here that the transport does not know of.
    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        self.busy.len() | self.notifications.len() | self.staging.inbound.len() | self.overdraft.starved != 0
    }

    /// Moves waiting sends, and takes the transport's news. Returns how much that was.
    #[inline(always)]
    pub fn advance(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let news = if transport.events.news.is_empty() { 0 } else { self.take_news(transport) };
        let copied = if self.staging.inbound.is_empty() { 0 } else { self.advance_inbound(transport) };
        news + copied + if self.busy.is_empty() { 0 } else { self.pump_busy_peers(transport) }
    }

    /// Asks each peer that holds up a send to wake this engine when it has made room.
    pub fn ask_for_room(&self, link: &mut impl Link, waiter: Waiter) {
        self.busy.iter().for_each(|&peer| link.wake_on_room(peer, Lane::Messages, waiter));
    }

    pub fn has_unfinished_sends(&self) -> bool {
        self.awaited_receivers().next().is_some()
    }

    /// See `Lifecycle::await_peer`.
    pub fn await_peers(&self, link: &mut impl Link) {
        self.awaited_receivers().for_each(|peer| link.await_peer(peer));
    }

    fn awaited_receivers(&self) -> impl Iterator<Item = PeerIndex> {
        let flows = self.flows.iter().take_while(|_| !self.sends.is_empty()).flatten();
        flows.filter(|flow| flow.unfinished_sends > 0).map(|flow| flow.endpoint.index())
    }

    #[inline(always)]
    fn take_order(&mut self) -> u64 {
        self.started += 1;
        self.started
    }

    /// The endpoint must be one of the transport's.
    #[inline(always)]
    fn flow(&mut self, peer: Endpoint) -> &mut Flow {
        if self.known_flow(peer).is_none() {
            self.open_flow(peer);
        }
        self.flows[peer.index()].as_mut().expect("it is open")
    }

    #[inline(always)]
    fn known_flow(&mut self, peer: Endpoint) -> Option<&mut Flow> {
        self.flows.get_mut(peer.index())?.as_deref_mut().filter(|flow| flow.endpoint == peer)
    }

    #[cold]
    fn open_flow(&mut self, endpoint: Endpoint) {
        self.flows.resize_with(self.flows.len().max(endpoint.index() + 1), || None);
        // The news of an earlier peer at this index ends its requests.
        if let Some(earlier) = self.flows[endpoint.index()].as_ref().map(|flow| flow.endpoint) {
            self.close_flow(earlier);
        }
        self.flows[endpoint.index()] = Some(Box::new(Flow {
            endpoint,
            credit: self.pool.first_credit(),
            standing: credit::Standing::MayAsk,
            unbegun: VecDeque::new(),
            cleared: VecDeque::new(),
            outgoing: None,
            is_listed: false,
            unfinished_sends: 0,
            share: self.pool.open_share(),
            incoming: Incoming { target: Id::NONE, offset: 0, left: 0 },
            matched: HashMap::new(),
        }));
    }

    fn close_flow(&mut self, peer: Endpoint) {
        if let Some(flow) = self.flows.get_mut(peer.index()).and_then(|slot| slot.take_if(|flow| flow.endpoint == peer))
        {
            self.pool.close_share(&flow.share);
            self.busy.retain(|&index| index != peer.index());
        }
    }
}
