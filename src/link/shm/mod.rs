//! The shared-memory link, between engines on one host and from an engine to itself.

mod channel;
mod connection;
mod listener;
mod mailbox;
mod memory;
mod poller;
mod ring;
pub mod single_copy;
mod socket;
#[cfg(test)]
mod tests;

pub use listener::{Greeting, Listener};
pub use mailbox::Mailbox;
pub use socket::ring_bell;

pub use channel::LEN as CHANNEL_BYTES;

use super::address::Address;
use super::region::RegionHandle;
use super::{Destination, Direction, Fragment, LANES, Lane, Link, Notice, PeerIndex, Run};
use crate::base::cpu::{self, LineTaking};
use crate::base::error::{Result, Status};
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use channel::{Inbox, Outbound};
use connection::{Connection, Identity, Presence};
use poller::Poller;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Claims for more peers than this would only evict one another from the cache.
const MOST_CLAIMANTS: usize = 8;

pub struct ShmLink {
    pollers: [Poller; 2],
    connections: Vec<Option<Box<Connection>>>,
    own: Identity,
    mailbox: Mailbox,
    single_copy_min: Option<usize>,
    notices: VecDeque<Notice>,
    next_probe: Duration,
    /// The lanes that will claim room in idle polls.
    claimants: Vec<(PeerIndex, Lane)>,
    long_claims: bool,
    /// For fragments up to this size, lines are claimed just before an answer is likely.
    longest_claimed: usize,
}

impl ShmLink {
    pub fn open(address: &Address, settings: &Settings) -> Result<Self> {
        let (mailbox, mailbox_file) = Mailbox::create()?;
        let long_claims = cpu::gains_from_long_claims();
        let taking = match settings.choice(Key::TakeLines) {
            "on" => LineTaking::All,
            "short" => LineTaking::Short,
            "off" => LineTaking::None,
            _ => LineTaking::for_this_processor(),
        };
        Ok(Self {
            pollers: LANES.map(|lane| Poller::new(lane, mailbox.clone(), taking)),
            connections: Vec::new(),
            own: Identity { address: address.clone(), mailbox_file },
            mailbox,
            single_copy_min: settings.is_on(Key::SingleCopy).then(|| settings.size(Key::SingleCopyMin)),
            notices: VecDeque::new(),
            next_probe: Duration::ZERO,
            claimants: Vec::with_capacity(MOST_CLAIMANTS),
            long_claims,
            longest_claimed: match (long_claims, taking) {
                (true, _) => usize::MAX,
                (_, LineTaking::All) => ring::LARGEST_INLINE as usize,
                _ => channel::LONGEST_LATE_CLAIM as usize,
            },
        })
    }

    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    pub fn next_message_tag(&mut self) -> Option<u16> {
        self.pollers[Lane::Messages as usize].next_tag()
    }

    /// Takes in what a peer left at the door.
    pub fn admit(&mut self, peer: PeerIndex, greeting: Greeting) -> Result<()> {
        let connection = entry(&mut self.connections, peer, &greeting.from);
        let Some(mailbox) = &greeting.mailbox else {
            self.notices.push_back(Notice::Failed(peer, Status::PeerLost.because("it has given up on this process")));
            return Ok(());
        };
        if connection.mailbox.is_none() {
            connection.mailbox = Some(Mailbox::attach(mailbox)?);
            connection.pid = (greeting.pid > 0).then_some(greeting.pid);
        }
        if let Some(channel) = &greeting.channel {
            attach_inboxes(&mut self.pollers, connection, peer, channel)?;
        }
        connection.greet_back(&self.own);
        Ok(())
    }

    #[cold]
    fn connect(&mut self, peer: PeerIndex, address: &Address) -> Result<()> {
        let connection = entry(&mut self.connections, peer, address);
        if address.id != self.own.address.id {
            return connection.offer_channel(&self.own);
        }
        let (outbound, channel) = Outbound::create()?;
        attach_inboxes(&mut self.pollers, connection, peer, &channel)?;
        connection.meet_self(outbound, self.mailbox.clone());
        Ok(())
    }

    #[inline(always)]
    fn connection(&self, peer: PeerIndex) -> Option<&Connection> {
        self.connections.get(peer)?.as_deref()
    }

    #[inline(always)]
    fn outbound(&mut self, peer: PeerIndex) -> Option<&mut Outbound> {
        self.connections.get_mut(peer)?.as_mut()?.outbound.as_mut()
    }

    #[inline(always)]
    fn wake(&self, peer: Option<PeerIndex>) {
        if let Some(connection) = peer.and_then(|peer| self.connection(peer)) {
            connection.wake();
        }
    }

    #[inline(never)]
    fn claim_some_room(&mut self) {
        let Some(&(peer, lane)) = self.claimants.last() else { return };
        if !self.outbound(peer).is_some_and(|outbound| outbound.claim_some_room(lane)) {
            self.claimants.pop();
        }
    }

    /// Takes a peer that has gone one step further, from noticing to telling to forgetting.
    fn check_presence(&mut self, peer: PeerIndex, probe: bool) {
        let Some(connection) = &mut self.connections[peer] else { return };
        match connection.presence {
            Presence::Alive if probe && socket::is_gone(connection.address.id) => {
                // The verdict waits for the next call: the door is emptied in between.
                connection.presence = Presence::Gone;
                // Its PID may soon be another process's.
                connection.pid = None;
            }
            Presence::Alive => connection.greet_back(&self.own),
            Presence::Gone if !self.pollers[Lane::OneSided as usize].holds_fragment_from(peer) => {
                (connection.presence, connection.pid) = (Presence::Mourned, None);
                self.notices.push_back(if connection.mailbox.as_ref().is_some_and(Mailbox::is_closed) {
                    Notice::Closed(peer)
                } else {
                    Notice::Failed(peer, Status::PeerLost.because("it ended without finalizing"))
                });
            }
            Presence::Gone => {}
            Presence::Mourned => {
                if self.pollers.iter_mut().all(|poller| !poller.holds_fragment_from(peer) && poller.try_remove(peer)) {
                    self.connections[peer] = None;
                    self.notices.push_back(Notice::Forgotten(peer));
                }
            }
        }
    }
}

fn entry<'a>(table: &'a mut Vec<Option<Box<Connection>>>, peer: PeerIndex, address: &Address) -> &'a mut Connection {
    table.resize_with(table.len().max(peer + 1), || None);
    table[peer].get_or_insert_with(|| Box::new(Connection::new(address.clone())))
}

fn attach_inboxes(
    pollers: &mut [Poller; 2],
    connection: &mut Connection,
    peer: PeerIndex,
    file: &OwnedFd,
) -> Result<()> {
    if std::mem::replace(&mut connection.has_inboxes, true) {
        return Err(Status::Protocol.because("it opened a second channel"));
    }
    pollers.iter_mut().zip(Inbox::attach(file, peer)?).for_each(|(poller, inbox)| poller.add(inbox));
    Ok(())
}

impl Link for ShmLink {
    fn reaches(&mut self, address: &Address) -> Result<bool> {
        let (here, there) = (self.own.address.place, address.place);
        let obstacle = if here.boot != there.boot {
            "it is on another host"
        } else if here.network_namespace != there.network_namespace {
            "it is in another network namespace"
        } else if if here.user_namespace == there.user_namespace {
            here.user != there.user
        } else {
            socket::belongs_to_another_user(address.id)
        } {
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

    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        let Some(Some(connection)) = self.connections.get_mut(peer) else { return false };
        let Some(outbound) = &mut connection.outbound else { return false };
        let sent = outbound.send_inline(lane, tag, parts);
        if sent {
            connection.announce(lane);
        }
        sent
    }

    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        let connection = match self.connections.get_mut(to.peer) {
            Some(Some(connection)) if connection.outbound.is_some() => connection,
            _ => {
                self.connect(to.peer, to.address)?;
                entry(&mut self.connections, to.peer, to.address)
            }
        };
        let Some(outbound) = &mut connection.outbound else { return Ok(false) };
        let sent = outbound.send(to.lane, tag, len, fill)?;
        if sent {
            connection.announce(to.lane);
        }
        let claimant = (to.peer, to.lane);
        if self.long_claims
            && len > ring::LARGEST_INLINE as usize
            && self.claimants.len() < MOST_CLAIMANTS
            && !self.claimants.contains(&claimant)
        {
            self.claimants.push(claimant);
        }
        Ok(sent)
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.pollers[lane as usize].has_fragment(lane)
    }

    #[inline(always)]
    fn use_idle_moment(&mut self) {
        let stalled = self.pollers[Lane::Messages as usize].use_idle_moment();
        self.wake(stalled);
        if !self.claimants.is_empty() {
            self.claim_some_room();
        }
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        self.pollers[lane as usize].receive(lane)
    }

    #[inline(always)]
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        self.pollers[lane as usize].receive_alike(lane, tag, run);
    }

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        self.pollers[lane as usize].is_drained(lane)
    }

    #[inline(always)]
    fn expect_to_send(&mut self, peer: PeerIndex, lane: Lane, len: usize) {
        if len <= self.longest_claimed
            && let Some(outbound) = self.outbound(peer)
        {
            outbound.claim_for(lane, len);
        }
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        let stalled = self.pollers[lane as usize].release();
        self.wake(stalled);
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.pollers[Lane::Messages as usize].holds_fragment_from(peer)
    }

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

    fn nudge(&mut self, peer: PeerIndex) {
        if let Some(connection) = self.connection(peer) {
            socket::ring_bell(connection.address.id);
        }
    }

    fn wake_on_room(&mut self, peer: PeerIndex, lane: Lane) {
        if let Some(outbound) = self.outbound(peer) {
            outbound.mark_stalled(lane);
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.pollers.iter_mut().all(Poller::cool_all)
    }

    fn give_up(&mut self, peer: PeerIndex, address: &Address) {
        self.mailbox.end_loans();
        entry(&mut self.connections, peer, address).owes_notice = address.id != self.own.address.id;
    }

    fn maintain(&mut self, now: Duration) {
        for poller in &mut self.pollers {
            poller.sweep();
            let damaged =
                |peer| Notice::Failed(peer, Status::Protocol.because("it sent a fragment with a damaged header"));
            if !poller.faults.is_empty() {
                self.mailbox.end_loans();
            }
            self.notices.extend(poller.faults.drain(..).map(damaged));
        }
        let probe = now >= self.next_probe;
        if probe {
            self.next_probe = now + PROBE_INTERVAL;
        }
        (0..self.connections.len()).for_each(|peer| self.check_presence(peer, probe));
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }
}
