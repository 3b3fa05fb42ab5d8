//! What the link knows of one peer, apart from the queues.
//!
//! Each end sends the other one greeting, which carries its own segment. So the two directions cannot race, and a
//! sender never waits for its receiver.

use super::life::Life;
use super::mailbox::Mailbox;
use super::segment::Pair;
use super::single_copy;
use super::socket::Dialler;
use crate::base::span::Span;
use crate::link::address::Address;
use crate::link::region::RegionHandle;
use crate::link::{Direction, Lane, Waiter};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Alive,
    /// The peer has ended, but its last greeting or replies may not have been read.
    Gone,
    /// The transport has been told of the end.
    Reported,
}

pub struct Connection {
    /// The peer's mailbox, once its greeting has arrived.
    pub mailbox: Option<Mailbox>,
    /// The lines that the peer keeps for us in its segment, which that greeting names.
    pub pair: Option<Pair>,
    pub address: Address,
    /// The peer's PID as we see it, for as long as single copy may work.
    pub pid: Option<libc::pid_t>,
    pub presence: Presence,
    /// We have given up on the peer, and it has not been told.
    pub owes_notice: bool,
    /// Whether the peer has been given our segment.
    pub is_greeted: bool,
    /// The range of our messages that were unread when we last woke the peer to read them.
    pub nudged_at: Option<[u32; 2]>,
}

impl Connection {
    pub fn new(address: Address) -> Self {
        let (mailbox, pair, pid, owes_notice, is_greeted, nudged_at) = Default::default();
        Self { mailbox, pair, address, pid, presence: Presence::Alive, owes_notice, is_greeted, nudged_at }
    }

    pub fn life(&self) -> Life {
        self.mailbox.as_ref().map_or(Life::Unknown, Life::of)
    }

    /// Whether the peer has greeted us, and we have yet to answer.
    pub fn owes_greeting(&self) -> bool {
        !self.is_greeted && self.mailbox.is_some()
    }

    /// Whether nothing is left to do for the peer until the kernel says that it has ended.
    pub fn is_at_rest(&self) -> bool {
        self.presence == Presence::Alive && self.life() == Life::Alive && !self.owes_notice && !self.owes_greeting()
    }

    pub fn ring(&self, lane: Lane, bit: u32, dialler: &Dialler) {
        match &self.mailbox {
            Some(mailbox) => mailbox.ring(lane, bit),
            // Without the peer's greeting we have no doorbell to ring. Its service thread checks all inboxes when
            // woken.
            None => dialler.ring_bell(self.address.id),
        }
    }

    /// Wakes those of the peer's threads that are waiting for room.
    pub fn wake(&self, waiters: u32, dialler: &Dialler) {
        if waiters & Waiter::Sleeper as u32 != 0 {
            self.mailbox.iter().for_each(Mailbox::wake_sleepers);
        }
        if waiters & Waiter::ServiceThread as u32 != 0 {
            dialler.ring_bell(self.address.id);
        }
    }

    pub fn refuses_copies(&self) -> bool {
        self.mailbox.is_some() && self.pid.is_none()
    }

    pub fn copy_directly(&mut self, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool {
        // An operation with a stale, altered or foreign handle goes by message instead, and the owner refuses it.
        let vouched = self.mailbox.as_ref().is_some_and(|mailbox| mailbox.vouches_for(region) && !mailbox.is_closed());
        vouched && self.copy(way, local, at)
    }

    pub fn fetch_directly(&mut self, room: Span, from: u64) -> bool {
        let is_allowed = self.mailbox.as_ref().zip(self.pair).is_some_and(|(theirs, pair)| theirs.allows_fetches(pair));
        is_allowed && self.copy(Direction::Get, room, from)
    }

    fn copy(&mut self, way: Direction, local: Span, at: u64) -> bool {
        // The PID of a peer that has ended may be another process's by now.
        let Some(pid) = self.pid.filter(|_| self.life() != Life::Ended) else { return false };
        let Err(error) = single_copy::copy(pid, way, local, at) else { return true };
        // EFAULT is about these pages, such as a device's, and not about the peer.
        if error.raw_os_error() != Some(libc::EFAULT) {
            log::info!("no more single copy with {}: {error}", self.address);
            self.pid = None;
        }
        false
    }
}
