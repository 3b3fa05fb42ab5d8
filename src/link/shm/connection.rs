//! What the link holds for one peer. The two directions are set up apart, each by its sender at first use, so there
//! is no race between them and a sender never waits for its receiver.

use super::channel::Outbound;
use super::mailbox::Mailbox;
use super::{single_copy, socket};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::address::Address;
use crate::link::region::RegionHandle;
use crate::link::{Direction, Lane};
use std::os::fd::{AsFd, OwnedFd};

/// What this engine shows to peers.
pub struct Identity {
    pub address: Address,
    pub mailbox_file: OwnedFd,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Alive,
    /// Its sockets are gone, but its last greeting or replies may not have been read.
    Gone,
    /// The transport has been told.
    Mourned,
}

pub struct Connection {
    pub outbound: Option<Outbound>,
    /// The peer's, once it has greeted us.
    pub mailbox: Option<Mailbox>,
    pub address: Address,
    /// The peer's PID as we see it, for as long as single copy may work.
    pub pid: Option<libc::pid_t>,
    pub has_inboxes: bool,
    pub presence: Presence,
    /// We have given up on the peer, and it has not been told.
    pub owes_notice: bool,
    /// Whether the peer has been given our mailbox.
    greeted: bool,
    /// A channel that could not be handed over yet.
    offer: Option<Box<(Outbound, OwnedFd)>>,
}

impl Connection {
    pub fn new(address: Address) -> Self {
        let presence = Presence::Alive;
        Self {
            outbound: None,
            mailbox: None,
            address,
            pid: None,
            has_inboxes: false,
            presence,
            owes_notice: false,
            greeted: false,
            offer: None,
        }
    }

    /// Tries to give the peer a channel from us. Success leaves it in `outbound`.
    pub fn offer_channel(&mut self, own: &Identity) -> Result<()> {
        let offer = match self.offer.take() {
            Some(offer) => offer,
            None => Box::new(Outbound::create()?),
        };
        if socket::greet(&self.address, &own.address, &[own.mailbox_file.as_fd(), offer.1.as_fd()])? {
            log::debug!("opened a channel to {}", self.address);
            (self.outbound, self.greeted) = (Some(offer.0), true);
        } else {
            self.offer = Some(offer);
        }
        Ok(())
    }

    /// The engine's connection to itself needs no greetings.
    pub fn meet_self(&mut self, outbound: Outbound, mailbox: Mailbox) {
        (self.outbound, self.mailbox, self.greeted) = (Some(outbound), Some(mailbox), true);
    }

    /// Gives a peer that sends to us our mailbox, or the news that we gave up. A failure is left to the next call.
    pub fn greet_back(&mut self, own: &Identity) {
        if self.owes_notice {
            self.owes_notice = !socket::greet(&self.address, &own.address, &[]).unwrap_or(false);
        } else if !self.greeted && self.mailbox.is_some() && self.presence == Presence::Alive {
            self.greeted = socket::greet(&self.address, &own.address, &[own.mailbox_file.as_fd()]).unwrap_or(false);
        }
    }

    /// Tells the peer of a fragment just sent, unless it is polling for one.
    #[inline(always)]
    pub fn announce(&self, lane: Lane) {
        if let Some(bit) = self.outbound.as_ref().and_then(|outbound| outbound.bell(lane)) {
            self.ring(lane, bit);
        }
    }

    #[cold]
    fn ring(&self, lane: Lane, bit: u32) {
        match &self.mailbox {
            Some(mailbox) => mailbox.ring(lane, bit),
            // Its greeting is still on the way. Its service thread sweeps all inboxes when woken.
            None => socket::ring_bell(self.address.id),
        }
    }

    /// Wakes whichever of the peer's threads may be waiting for room.
    #[cold]
    pub fn wake(&self) {
        self.mailbox.iter().for_each(Mailbox::wake_sleepers);
        socket::ring_bell(self.address.id);
    }

    pub fn refuses_copies(&self) -> bool {
        self.mailbox.is_some() && self.pid.is_none()
    }

    pub fn copy_directly(&mut self, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool {
        // A stale, altered or foreign handle goes by message, and the owner refuses it.
        let vouched = self.mailbox.as_ref().is_some_and(|mailbox| mailbox.vouches_for(region) && !mailbox.is_closed());
        vouched && self.copy(way, local, at)
    }

    pub fn fetch_directly(&mut self, room: Span, from: u64) -> bool {
        self.mailbox.as_ref().is_some_and(Mailbox::honours_loans) && self.copy(Direction::Get, room, from)
    }

    fn copy(&mut self, way: Direction, local: Span, at: u64) -> bool {
        let Some(pid) = self.pid else { return false };
        let Err(error) = single_copy::copy(pid, way, local, at) else { return true };
        // EFAULT is about these pages, such as a device's, and not about the peer.
        if error.raw_os_error() != Some(libc::EFAULT) {
            log::info!("no more single copy with {}: {error}", self.address);
            self.pid = None;
        }
        false
    }
}
