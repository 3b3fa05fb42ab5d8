//! Tagged messages: matching, and the four protocols that carry them over the transport's fragments.
//!
//! A *tiny* or *short* message goes whole in one fragment. An *eager* one goes in several without waiting for its
//! receive. A *rendezvous* sends its first bytes, and the rest once the receiver has matched it and answered `Clear`
//! (clear to send), unless the receiver reads the rest itself with a get. Every message but a tiny one needs `credit`.
//!
//! Like the transport, this layer makes no system call and runs no callback. Its methods take the transport as an
//! argument.

mod arrive;
mod credit;
mod ending;
mod index;
mod limits;
mod overdraft;
mod pending;
mod posted;
mod push;
mod receive;
mod refusals;
mod send;
mod staging;
mod table;
mod tag;
#[cfg(test)]
mod tests;
mod unexpected;
mod wire;

pub use limits::Limits;
pub use pending::{Pending, Queue};
pub use send::Message;
pub use tag::{Envelope, Pattern, Space, Tag};
pub use wire::{HEADED, LARGEST_IN_ONE_LINE, LARGEST_TINY, is_tagged, read_whole};

use crate::base::clock::Clock;
use crate::base::error::Status;
use crate::base::settings::{Key, Settings};
use crate::link::{Lane, Link, PeerIndex, Waiter};
use crate::transport::{Endpoint, Transport, User};
use hashbrown::HashMap;
use std::collections::VecDeque;
use table::Table;

const SMALLEST_FLOOD: usize = 4096;

/// Names a send, a receive or an unexpected message. From the top bit down it holds a serial number (32 bits), the
/// `Kind` (2) and an index in that kind's table (30).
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

/// The host's own name for a request, which it gets back when the request ends.
pub type Notify = std::num::NonZeroUsize;

#[derive(Clone, Copy)]
pub struct Owner {
    pub user: User,
    /// If this is `None`, the host is not notified, and the report is kept for `take_report`.
    pub notify: Option<Notify>,
    /// Whether the request's memory is the accelerator's, as `Tagged::is_on_device` has said.
    pub is_on_device: bool,
}

impl Owner {
    /// An owner whose request is in host memory, and who wants no notification.
    pub const fn silent(user: User) -> Self {
        Self { user, notify: None, is_on_device: false }
    }
}

pub enum Started {
    /// The request has ended at once, and there will be no notification.
    Ended(Report),
    Pending(Id),
}

/// Where a peer's next fragments without a header (`BARE`) go.
#[derive(Clone, Copy)]
struct Incoming {
    /// A receive or an unexpected message. If that no longer exists, the data is dropped.
    target: Id,
    offset: usize,
    left: usize,
}

/// The state of the traffic to and from one peer. It is not made for a peer that only exchanges tiny messages.
struct Flow {
    endpoint: Endpoint,
    credit: usize,
    standing: credit::Standing,
    /// The sends whose first fragment has not gone, in order.
    unstarted: VecDeque<usize>,
    /// The rendezvous sends whose receivers have asked for their data. They take turns.
    cleared: VecDeque<usize>,
    /// The send whose data is going now, and the offset at which its turn ends.
    outgoing: Option<(usize, usize)>,
    is_listed: bool,
    unfinished_sends: usize,
    share: credit::Share,
    incoming: Incoming,
    /// The receipt that is owed once the incoming data is whole, which says whether its message has been accepted.
    receipt: Option<bool>,
    /// The sends that have asked for receipts, in the order in which those will come.
    unconfirmed: VecDeque<Id>,
    /// Maps an unexpected message to the receive that has matched it, if its data was asked for before the match (see
    /// `overdraft.rs`) and the sender still uses the message's id.
    matched: HashMap<Id, Id>,
}

pub struct Tagged {
    /// The limits for peers on this host, and those for other hosts.
    limits: [Limits; 2],
    /// Beyond the short limit, these replace the limits for other hosts where the link is a stream.
    stream_limits: Limits,
    posted: posted::Posted,
    unexpected: unexpected::Unexpected,
    refusals: refusals::Refusals,
    receives: Table<receive::Receive>,
    sends: Table<send::Send>,
    flows: Vec<Option<Box<Flow>>>,
    /// The peers that have sends waiting.
    busy: Vec<PeerIndex>,
    pool: credit::Pool,
    overdraft: overdraft::Overdraft,
    /// How many unexpected messages make a flood: as many as `unexpected_limit` could hold if they had no data.
    flood: usize,
    started: u64,
    staging: staging::Staging,
    /// The ended requests that the engine must report to their hosts, outside its gate.
    pub notifications: Vec<(User, Notify, Report)>,
}

impl Tagged {
    pub fn new(settings: &Settings) -> Self {
        let (limits, pool) = (
            [false, true].map(|is_remote| Limits::read(settings, is_remote)),
            credit::Pool::new(settings.size(Key::UnexpectedLimit)),
        );
        let (posted, unexpected, refusals, receives, sends, flows, busy, started, notifications) = Default::default();
        let (staging, overdraft) = (staging::Staging::new(settings), overdraft::Overdraft::new(settings));
        let flood = (settings.size(Key::UnexpectedLimit) / unexpected::ENTRY_BYTES).max(SMALLEST_FLOOD);
        Self {
            limits,
            stream_limits: Limits::for_streams(settings),
            posted,
            unexpected,
            refusals,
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

    /// As `limits`, but also right for the messages above the short limit.
    #[inline(always)]
    pub fn limits_on_link(&self, transport: &Transport<impl Link, impl Clock>, peer: Endpoint) -> Limits {
        if transport.streams_to(peer) { self.stream_limits } else { *self.limits(peer) }
    }

    /// Shrinks each sender's initial credit so that this many senders together keep to the limit. Every engine of a job
    /// must be given the same count.
    pub fn expect_senders(&mut self, count: usize) {
        self.pool.expect_senders(count);
    }

    /// Whether so many messages are unexpected that the service thread should stop taking more in. Credits do not
    /// prevent this, because tiny messages need none.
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

    /// Whether a send has fragments that it could not send yet.
    pub fn has_waiting_sends(&self) -> bool {
        !self.busy.is_empty()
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

    /// Returns the peer's flow, and makes it if need be. The endpoint must be one that the transport knows.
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
        // An earlier peer had this index. Its `News::Lost` will end its requests.
        if let Some(earlier) = self.flows[endpoint.index()].as_ref().map(|flow| flow.endpoint) {
            self.close_flow(earlier);
        }
        self.flows[endpoint.index()] = Some(Box::new(Flow {
            endpoint,
            credit: self.pool.first_credit(),
            standing: credit::Standing::MayAsk,
            unstarted: VecDeque::new(),
            cleared: VecDeque::new(),
            outgoing: None,
            is_listed: false,
            unfinished_sends: 0,
            share: self.pool.open_share(),
            incoming: Incoming { target: Id::NONE, offset: 0, left: 0 },
            receipt: None,
            unconfirmed: VecDeque::new(),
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
