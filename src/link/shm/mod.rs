//! The shared-memory link, between engines on one host and from an engine to itself.
//!
//! Each engine writes what it sends into its own `segment`. `sender` has an `outbox` for each peer and lane, and
//! `poller` an `inbox`; they are the two ends of a `ring`. Peers exchange segments through `socket` and `listener`,
//! helped by `namespaces` where their network namespaces differ, and learn of one another's deaths through `life`.

mod claims;
mod connection;
mod doorbell;
mod exchange;
mod inbox;
mod life;
mod listener;
mod mailbox;
mod memory;
mod namespaces;
mod outbox;
mod passing;
mod peers;
mod poller;
mod pool;
pub mod question;
mod ring;
mod segment;
mod sender;
pub mod shared;
pub mod single_copy;
mod socket;
mod spares;
#[cfg(test)]
mod tests;

pub use life::Lifeline;
pub use listener::Listener;
pub use mailbox::Mailbox;
pub use sender::Budget;
pub use socket::Dialler;

use super::address::Address;
use super::region::RegionHandle;
use super::{
    Destination, Direction, Fragment, LANES, Lane, Lifecycle, LinkCounters, Messaging, Notice, PeerIndex, RemoteMemory,
    Run, Waiter,
};
use crate::base::cpu::{self, LineTaking};
use crate::base::error::{Result, Status};
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::base::ticker::Ticker;
use connection::Connection;
use namespaces::OtherNamespaces;
use poller::Poller;
use sender::{Room, Sender};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// The least time between two reviews of the budget. It is a little less than the ticker's period.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);
const POLLS_BETWEEN_CHORES: u32 = 16384;

pub struct ShmLink {
    pollers: [Poller; 2],
    sender: Sender,
    /// Just before a fragment of up to this size is likely to be sent, its cache lines are prefetched for writing.
    longest_claimed: usize,
    taking: LineTaking,
    bytes_sent: u64,
    single_copy_min: Option<usize>,
    connections: Vec<Option<Box<Connection>>>,
    address: Address,
    mailbox: Mailbox,
    dialler: Dialler,
    watcher: life::Watcher,
    /// Whether peers have come or gone since the watcher was last given them.
    is_watch_stale: bool,
    /// How many more idle polls it takes until the next `do_idle_chores`.
    polls_until_chores: u32,
    /// The peer at which the next search for missed deaths begins.
    next_looked_at: PeerIndex,
    ticker: Arc<Ticker>,
    next_review: Duration,
    /// For so many reviews a peer in another network namespace is sought.
    longest_search: u32,
    notices: VecDeque<Notice>,
}

impl ShmLink {
    pub fn open(address: &Address, settings: &Settings, budget: Budget, ticker: Arc<Ticker>) -> Result<Self> {
        let (mailbox, backing) = Mailbox::create()?;
        let long_claims = cpu::gains_from_long_claims();
        let taking = match settings.choice(Key::TakeLines) {
            "on" => LineTaking::for_this_processor().max(LineTaking::All),
            "short" => LineTaking::Short,
            "off" => LineTaking::None,
            _ => LineTaking::for_this_processor(),
        };
        Ok(Self {
            pollers: LANES.map(|lane| Poller::new(lane, mailbox.clone())),
            sender: Sender::new(mailbox.clone(), backing, budget, long_claims),
            longest_claimed: match (long_claims, taking) {
                (true, _) => usize::MAX,
                (_, LineTaking::AllWithPrefetch) => ring::LARGEST_INLINE as usize,
                _ => sender::LONGEST_LATE_CLAIM as usize,
            },
            taking,
            bytes_sent: 0,
            single_copy_min: settings.is_on(Key::SingleCopy).then(|| settings.size(Key::SingleCopyMin)),
            connections: Vec::new(),
            address: address.clone(),
            mailbox,
            dialler: Dialler::new()?,
            watcher: life::Watcher::new(ticker.clone()),
            is_watch_stale: false,
            polls_until_chores: POLLS_BETWEEN_CHORES,
            next_looked_at: 0,
            ticker,
            next_review: Duration::ZERO,
            longest_search: (settings.get(Key::GraceMs) / REVIEW_INTERVAL.as_millis() as u64)
                .try_into()
                .unwrap_or(u32::MAX),
            notices: VecDeque::new(),
        })
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    pub fn dialler(&self) -> &Dialler {
        &self.dialler
    }

    /// Whether this kernel cannot wake us when a peer ends, so that `maintain` must be called now and then to check.
    pub fn must_look_for_deaths(&self) -> bool {
        !self.connections.is_empty() && !self.watcher.works()
    }

    /// Asked after `prepare_to_sleep`. If a sender may not have seen that it must wake us, the sleep must be short.
    pub fn may_miss_a_wake_up(&self) -> bool {
        self.pollers.iter().any(Poller::may_miss_a_fragment)
    }

    pub fn next_message_tag(&mut self) -> Option<u16> {
        let tag = self.pollers[Lane::Messages as usize].next_tag();
        self.tell_of_room(Lane::Messages);
        tag
    }

    #[inline(always)]
    fn connection(&self, peer: PeerIndex) -> Option<&Connection> {
        self.connections.get(peer)?.as_deref()
    }

    #[inline(never)]
    fn reserve(&mut self, to: Destination<'_>, len: u32) -> Result<Option<Room>> {
        if !(self.connection(to.peer).is_some_and(|each| each.is_greeted) || self.greet(to.peer, to.address)?) {
            return Ok(None);
        }
        let room = self.sender.reserve(to.peer, to.lane, len);
        if self.sender.needs_review() {
            self.ticker.arm();
        }
        room
    }

    /// Rings the peer's doorbell after a send, if the peer has stopped polling this queue and so has named a bit.
    #[inline(always)]
    fn announce(&self, peer: PeerIndex, lane: Lane, bell: Option<u32>) {
        #[cold]
        fn ring(link: &ShmLink, peer: PeerIndex, lane: Lane, bit: u32) {
            link.connection(peer).into_iter().for_each(|connection| connection.ring(lane, bit, &link.dialler));
        }
        if let Some(bit) = bell {
            ring(self, peer, lane, bit);
        }
    }

    #[inline(never)]
    fn end_turn(&mut self, lane: Lane) {
        if let Some((peer, record)) = self.pollers[lane as usize].end_turn() {
            self.sender.note_bulk_read(peer, record);
        }
        self.tell_of_room(lane);
    }

    /// Wakes the senders that were waiting for the room that the poller has just freed.
    #[inline(always)]
    fn tell_of_room(&mut self, lane: Lane) {
        while let Some((peer, waiters)) = self.pollers[lane as usize].wakes.pop() {
            self.connection(peer).into_iter().for_each(|connection| connection.wake(waiters, &self.dialler));
        }
    }

    #[cold]
    fn do_idle_chores(&mut self) {
        self.polls_until_chores = POLLS_BETWEEN_CHORES;
        self.sender.age_borrowed();
        self.look_at_next_peers();
    }

    #[inline(always)]
    pub fn has_no_peers(&self) -> bool {
        self.connections.is_empty()
    }

    /// See `Routable::is_idle`.
    #[inline(always)]
    pub fn has_nothing_to_do(&mut self) -> bool {
        let has_work = self.poll() || self.has_fragment(Lane::OneSided) || self.has_fragment(Lane::Messages);
        let is_idle = !has_work && !self.pollers[Lane::Messages as usize].has_news();
        if is_idle {
            self.use_idle_moment();
        }
        is_idle
    }

    fn review(&mut self) {
        for (peer, lane) in self.sender.review() {
            let bell = self.sender.bell(peer, lane);
            self.announce(peer, lane, bell);
        }
        if self.is_watch_stale {
            self.renew_watch();
        }
        self.seek_again();
    }
}

impl Messaging for ShmLink {
    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        let Some(bell) = self.sender.send_inline(peer, lane, tag, parts) else { return false };
        self.announce(peer, lane, bell);
        self.bytes_sent += (parts[0].len() + parts[1].len()) as u64;
        true
    }

    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        let room = match self.sender.reserve_quickly(to.peer, to.lane, len as u32) {
            None => self.reserve(to, len as u32)?,
            found => found,
        };
        let Some(room) = room else { return Ok(false) };
        fill(room.bytes);
        let bell = self.sender.publish(to.peer, to.lane, tag, room);
        self.announce(to.peer, to.lane, bell);
        self.bytes_sent += len as u64;
        Ok(true)
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.pollers[lane as usize].has_fragment(lane)
    }

    #[inline(always)]
    fn use_idle_moment(&mut self) {
        if self.pollers[Lane::Messages as usize].use_idle_moment() {
            self.end_turn(Lane::Messages);
        }
        self.sender.use_idle_moment();
        self.polls_until_chores -= 1;
        if self.polls_until_chores == 0 {
            self.do_idle_chores();
        }
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        #[cold]
        fn tend(link: &mut ShmLink, lane: Lane) {
            link.tell_of_room(lane);
            if !link.pollers[lane as usize].faults.is_empty() {
                link.ticker.arm();
            }
        }
        let fragment = self.pollers[lane as usize].receive(lane);
        if self.pollers[lane as usize].has_news() {
            tend(self, lane);
        }
        fragment
    }

    #[inline(always)]
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        self.pollers[lane as usize].receive_alike(tag, run);
    }

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        self.pollers[lane as usize].is_drained(lane)
    }

    #[inline(always)]
    fn expect_to_send(&mut self, peer: PeerIndex, lane: Lane, len: usize) {
        if len <= self.longest_claimed {
            self.sender.claim_for(peer, lane, len as u32);
        }
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        if self.pollers[lane as usize].release() {
            self.end_turn(lane);
        }
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.pollers[Lane::Messages as usize].holds_fragment_from(peer)
    }
}

impl RemoteMemory for ShmLink {
    #[inline]
    fn may_copy_directly(&self, peer: PeerIndex, len: usize) -> bool {
        self.single_copy_min.is_some_and(|least| len >= least)
            && !self.connection(peer).is_some_and(Connection::refuses_copies)
    }

    fn copy_directly(&mut self, peer: PeerIndex, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool {
        let Some(Some(connection)) = self.connections.get_mut(peer) else { return false };
        connection.copy_directly(way, local, at, region)
    }

    #[inline(never)]
    fn fetch_directly(&mut self, peer: PeerIndex, room: Span, from: u64) -> bool {
        let Some(Some(connection)) = self.connections.get_mut(peer) else { return false };
        self.single_copy_min.is_some() && connection.fetch_directly(room, from)
    }

    fn expose(&mut self, handle: &mut RegionHandle, _: Span, _: Option<Destination<'_>>) {
        if self.single_copy_min.is_some() {
            self.mailbox.set_seal(handle.key.index, Some(handle));
        }
    }

    fn conceal(&mut self, index: u32) {
        if self.single_copy_min.is_some() {
            self.mailbox.set_seal(index, None);
        }
    }
}

impl Lifecycle for ShmLink {
    fn counters(&self) -> LinkCounters {
        LinkCounters { shm_bytes_sent: self.bytes_sent, ..Default::default() }
    }

    fn reaches(&mut self, address: &Address) -> Result<bool> {
        let (here, there) = (self.address.place, address.place);
        let is_another_user = || match here.user_namespace == there.user_namespace {
            true => here.user != there.user,
            false => self.dialler.belongs_to_another_user(address.id),
        };
        let obstacle = if here.boot != there.boot && (self.address.is_isolated() || address.is_isolated()) {
            "links leaves out shm"
        } else if here.boot != there.boot {
            "it is on another host"
        } else if !here.can_share_with(&there) {
            "it is in another network namespace, and is no rank of this job and user with the same /dev/shm"
        } else if here.network_namespace != there.network_namespace {
            return self.seek(address).map(|()| true);
        } else if is_another_user() {
            "it belongs to another user"
        } else {
            return Ok(true);
        };
        Err(Status::Unreachable.because(obstacle))
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        self.connection(peer).is_some()
    }

    fn describe(&self, peer: PeerIndex, _: &Address) -> String {
        let refused = self.connection(peer).is_some_and(Connection::refuses_copies);
        match self.single_copy_min {
            Some(least) if !refused => format!("shared memory; put and get try single copy from {least} bytes"),
            _ => "shared memory, without single copy".into(),
        }
    }

    fn nudge(&mut self, peer: PeerIndex) {
        if let Some(connection) = self.connection(peer) {
            self.dialler.ring_bell(connection.address.id);
        }
    }

    /// Wakes the peer's service thread if our messages lie unread, as its host may be computing with a receive posted.
    fn await_peer(&mut self, peer: PeerIndex) {
        if let Some(Some(connection)) = self.connections.get_mut(peer)
            && let unread @ Some(_) = self.sender.unread(peer)
            && std::mem::replace(&mut connection.nudged_at, unread) != unread
        {
            self.dialler.ring_bell(connection.address.id);
        }
    }

    fn wake_on_room(&mut self, peer: PeerIndex, lane: Lane, waiter: Waiter) {
        self.sender.wake_on_room(peer, lane, waiter);
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.sender.age_borrowed();
        self.sender.trim();
        self.look_for_missed_deaths(0..self.connections.len());
        self.pollers.iter_mut().all(Poller::cool_all)
    }

    fn give_up(&mut self, peer: PeerIndex, address: &Address) {
        self.sender.forbid_fetches(peer);
        self.entry(peer, address).owes_notice = address.id != self.address.id;
        self.ticker.arm();
    }

    #[inline(always)]
    fn request_maintenance(&mut self) {
        self.ticker.arm();
    }

    fn needs_maintenance(&self) -> bool {
        self.is_watch_stale
            || self.sender.needs_review()
            || self.dialler.others.get().is_some_and(OtherNamespaces::is_seeking)
            || !self.connections.iter().flatten().all(|each| each.is_at_rest())
    }

    fn maintain(&mut self, now: Duration) {
        for lane in LANES {
            self.tell_of_room(lane);
            let poller = &mut self.pollers[lane as usize];
            poller.sweep();
            let damaged =
                |peer| Notice::Violation(peer, Status::Protocol.because("it sent a fragment with a damaged header"));
            self.notices.extend(poller.faults.drain(..).map(damaged));
        }
        let is_review_due = now >= self.next_review;
        (0..self.connections.len()).for_each(|peer| self.check_presence(peer, is_review_due));
        if is_review_due {
            self.next_review = now + REVIEW_INTERVAL;
            self.review();
        }
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }
}
