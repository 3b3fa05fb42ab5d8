//! How peers on this host are met, watched and forgotten.

use super::ShmLink;
use super::connection::{Connection, Presence};
use super::inbox::Inbox;
use super::life::Life;
use super::listener::Greeting;
use super::mailbox::Mailbox;
use super::segment::Pair;
use crate::base::error::{Result, Status};
use crate::link::address::Address;
use crate::link::{LANES, Lane, Notice, PeerIndex};
use std::os::fd::AsFd;

const PEERS_PER_LOOK: usize = 16;

impl ShmLink {
    pub(super) fn entry(&mut self, peer: PeerIndex, address: &Address) -> &mut Connection {
        self.connections.resize_with(self.connections.len().max(peer + 1), || None);
        self.connections[peer].get_or_insert_with(|| {
            self.ticker.arm();
            Box::new(Connection::new(address.clone()))
        })
    }

    /// Starts to exchange relays with a peer in another network namespace. Sends to it wait until that is done.
    pub(super) fn seek(&mut self, peer: &Address) -> Result<()> {
        let others = self.dialler.others.get().ok_or(Status::Unreachable)?;
        if others.seek(peer)? {
            self.dialler.ring_bell(self.address.id);
        }
        self.ticker.arm();
        Ok(())
    }

    pub(super) fn seek_again(&mut self) {
        let missing = self.dialler.others.get().map(|others| others.seek_again(self.longest_search));
        self.notices.extend(missing.iter().flatten().take(1).map(|peer| {
            let cause = "is in another network namespace, and has not added this process in time (see grace_ms)";
            Notice::Warning(format!("{peer} {cause}"))
        }));
    }

    /// Handles a peer's greeting: maps its segment, and answers with ours.
    pub fn admit(&mut self, peer: PeerIndex, greeting: Greeting) -> Result<()> {
        let has_greeted = self.entry(peer, &greeting.from).mailbox.is_some();
        let Some((file, pair)) = greeting.offer else {
            self.notices.push_back(Notice::Failed(peer, Status::PeerLost.because("it has given up on this process")));
            return Ok(());
        };
        if has_greeted {
            return Err(Status::Protocol.because("it sent a second greeting"));
        }
        let mailbox = Mailbox::attach(&file)?;
        drop(file);
        self.listen_to(peer, &greeting.from, mailbox.clone(), pair);
        self.entry(peer, &greeting.from).pid = (greeting.pid > 0).then_some(greeting.pid);
        self.is_watch_stale = true;
        self.sender.pair_for(peer)?;
        self.sender.note_mailbox(peer, mailbox);
        self.send_what_is_owed(peer);
        Ok(())
    }

    fn listen_to(&mut self, peer: PeerIndex, address: &Address, mailbox: Mailbox, pair: Pair) {
        for (poller, lane) in self.pollers.iter_mut().zip(LANES) {
            poller.add(Inbox::new(mailbox.segment().clone(), pair, peer, lane, self.taking));
        }
        let connection = self.entry(peer, address);
        (connection.mailbox, connection.pair) = (Some(mailbox), Some(pair));
    }

    /// Tries to give the peer our segment, and returns whether it has it.
    #[cold]
    pub(super) fn greet(&mut self, peer: PeerIndex, address: &Address) -> Result<bool> {
        self.entry(peer, address);
        let (pair, is_self) = (self.sender.pair_for(peer)?, address.id == self.address.id);
        if is_self {
            self.listen_to(peer, address, self.mailbox.clone(), pair);
        }
        let is_greeted =
            is_self || self.dialler.greet(address, &self.address, Some((self.sender.backing().as_fd(), pair)))?;
        self.entry(peer, address).is_greeted = is_greeted;
        Ok(is_greeted)
    }

    /// Answers a peer's greeting, or tells it that we gave up. A failure is left to the next call.
    fn send_what_is_owed(&mut self, peer: PeerIndex) {
        let Some(connection) = &mut self.connections[peer] else { return };
        if connection.owes_notice {
            connection.owes_notice = !self.dialler.greet(&connection.address, &self.address, None).unwrap_or(false);
        } else if connection.owes_greeting() && connection.presence == Presence::Alive {
            let address = connection.address.clone();
            let _ = self.greet(peer, &address);
        }
    }

    /// Moves a peer that has ended one step on: it is noticed, then reported, then forgotten. With `may_probe`, a peer
    /// whose mailbox does not show whether it lives is probed at its socket.
    pub(super) fn check_presence(&mut self, peer: PeerIndex, may_probe: bool) {
        let Some(connection) = &mut self.connections[peer] else { return };
        let has_ended = || match connection.life() {
            Life::Unknown => may_probe && self.dialler.is_gone(connection.address.id),
            life => life == Life::Ended,
        };
        match connection.presence {
            // The report waits for the next call, because the peer's last greeting may be read in between.
            Presence::Alive if has_ended() => {
                (connection.presence, connection.pid, self.is_watch_stale) = (Presence::Gone, None, true)
            }
            Presence::Alive => self.send_what_is_owed(peer),
            Presence::Gone if !self.pollers[Lane::OneSided as usize].holds_fragment_from(peer) => {
                (connection.presence, connection.pid) = (Presence::Reported, None);
                self.notices.push_back(if connection.mailbox.as_ref().is_some_and(Mailbox::is_closed) {
                    Notice::Closed(peer)
                } else {
                    Notice::Failed(peer, Status::PeerLost.because("it ended without finalizing"))
                });
            }
            Presence::Gone => {}
            Presence::Reported => {
                if self.pollers.iter_mut().all(|poller| !poller.holds_fragment_from(peer) && poller.try_remove(peer)) {
                    self.connections[peer] = None;
                    self.sender.forget(peer);
                    self.notices.push_back(Notice::Forgotten(peer));
                }
            }
        }
    }

    /// The kernel wakes one watcher of a dead peer, and that one wakes the others, unless it is being killed too. So a
    /// host that waits also checks these peers' futexes itself.
    pub(super) fn look_for_missed_deaths(&self, peers: std::ops::Range<PeerIndex>) {
        let has_ended = |each: &Connection| each.presence == Presence::Alive && each.life() == Life::Ended;
        if peers.filter_map(|peer| self.connection(peer)).any(has_ended) {
            self.ticker.arm();
        }
    }

    /// Checks only a few peers in each call, so that a poll stays short.
    pub(super) fn look_at_next_peers(&mut self) {
        let first = if self.next_looked_at < self.connections.len() { self.next_looked_at } else { 0 };
        self.next_looked_at = first + PEERS_PER_LOOK;
        self.look_for_missed_deaths(first..self.next_looked_at);
    }

    /// Gives the watcher the list of peers that are alive now.
    pub(super) fn renew_watch(&mut self) {
        let (mut watched, mut has_unknown) = (Vec::new(), false);
        let is_watched = |each: &&Connection| each.presence == Presence::Alive && each.address.id != self.address.id;
        for connection in self.connections.iter().flatten().map(Box::as_ref).filter(is_watched) {
            match connection.life() {
                Life::Unknown => has_unknown = true,
                _ => watched.extend(connection.mailbox.clone()),
            }
        }
        self.watcher.watch(&watched);
        self.is_watch_stale = has_unknown;
    }
}
