//! The listening side of an engine's sockets, on which the service thread sleeps. See `socket.rs`.

use super::namespaces::{Introduction, OtherNamespaces};
use super::passing::{SOCKET_FLAGS, discard_message, peek_with_file, process_if_same_user};
use super::question;
use super::segment::Pair;
use super::shared::{Shelf, Ticket};
use super::socket::{Dialler, Socket};
use super::spares::Temporary;
use crate::base::error::{Error, Result};
use crate::base::ticker::TICK;
use crate::link::address::Address;
use crate::link::directories::Directories;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

/// The most connections or wake-ups that are taken in one call. It bounds the descriptors held open.
const BATCH: usize = 16;
/// It is more than a relay can hold, so that no call stays behind wake-ups.
const MOST_RELAYED: usize = 1024;
const LONGEST_GREETING: usize = 4096;

/// A peer's first and only message over the socket.
pub struct Greeting {
    pub from: Address,
    pub pid: libc::pid_t,
    /// The peer's segment, and our `Pair` in it. A greeting without them says that the peer has given up on us.
    pub offer: Option<(Temporary, Pair)>,
}

pub struct Listener {
    token: [u8; 16],
    door: OwnedFd,
    bell: OwnedFd,
    /// The reading end of the relay, for calls from other network namespaces.
    relay: Option<OwnedFd>,
    was_rung: bool,
    /// Callers that have connected but whose greeting has not been read.
    callers: Vec<(Temporary, libc::pid_t)>,
    /// Callers that have sent the question of `ferrule inspect` instead.
    askers: Vec<Temporary>,
    dialler: Dialler,
    shelf: Shelf,
}

impl Listener {
    pub fn open(address: &Address, dialler: &Dialler, directories: Directories) -> Result<Self> {
        let failed = |errno| Error::system("open a UNIX socket", errno);
        let door = Socket::Door.bind(address.id).map_err(failed)?;
        net::listen(&door, i32::MAX).map_err(failed)?;
        let bell = Socket::Bell.bind(address.id).map_err(failed)?;
        let mut relay = None;
        if directories.iter().any(Option::is_some) {
            let (others, end) = OtherNamespaces::new(address, directories, dialler.spares.clone()).map_err(failed)?;
            relay = dialler.others.set(others).ok().map(|()| end);
        }
        Ok(Self {
            token: address.token,
            door,
            bell,
            relay,
            was_rung: false,
            callers: Vec::new(),
            askers: Vec::new(),
            dialler: dialler.clone(),
            shelf: Shelf::default(),
        })
    }

    /// The files that this listener hands to peers with a ticket.
    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// A forked child closes these, or it would keep a dead parent looking alive.
    pub fn sockets(&self) -> [RawFd; 3] {
        [self.door.as_raw_fd(), self.bell.as_raw_fd(), self.relay.as_ref().map_or(-1, AsRawFd::as_raw_fd)]
    }

    fn named_sockets(&self) -> Vec<Arc<OwnedFd>> {
        self.dialler.others.get().map(OtherNamespaces::named_sockets).unwrap_or_default()
    }

    /// Sleeps until a peer connects or sends a wake-up, another descriptor is readable, or the time is up.
    pub fn wait(&mut self, longest: Option<Duration>, others: &[BorrowedFd<'_>]) {
        let named = self.named_sockets();
        let own = [&self.bell, &self.door].into_iter().chain(&self.relay).chain(named.iter().map(Arc::as_ref));
        let callers = self.callers.iter().map(|(socket, _)| socket.as_fd());
        let files = own.map(AsFd::as_fd).chain(others.iter().copied()).chain(callers);
        let mut watched: Vec<_> = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let limit = longest.and_then(|longest| Timespec::try_from(longest).ok());
        // The kernel refuses to watch more files than the process may open.
        if rustix::event::poll(&mut watched, limit.as_ref()).is_err() {
            std::thread::sleep(longest.unwrap_or(TICK));
        }
        let rings = (0..BATCH).take_while(|_| net::recv(&self.bell, &mut [0u8; 0], RecvFlags::empty()).is_ok());
        self.was_rung |= rings.count() > 0;
    }

    /// Whether `wait` or `next_greeting` has found a wake-up since the last call.
    pub fn take_wake_up(&mut self) -> bool {
        std::mem::take(&mut self.was_rung)
    }

    /// The next valid greeting. After an error nothing is lost, and a later call tries again.
    pub fn next_greeting(&mut self) -> Result<Option<Greeting>> {
        let failed = |errno| Error::system("accept a peer", errno);
        let mut at = 0;
        loop {
            if at == self.callers.len() && !self.accept().map_err(failed)? {
                return Ok(None);
            }
            let mut bytes = [0; LONGEST_GREETING];
            let (len, file) = match self.dialler.spares.with_room(0, || peek_with_file(&self.callers[at].0, &mut bytes))
            {
                Err(Errno::AGAIN | Errno::INTR) => {
                    at += 1;
                    continue;
                }
                Err(errno @ (Errno::MFILE | Errno::NOMEM)) => return Err(failed(errno)),
                outcome => outcome.unwrap_or_default(),
            };
            let ((socket, pid), file) = (self.callers.remove(at), file.map(|file| self.dialler.spares.adopt(file)));
            let message = bytes[..len].strip_prefix(&self.token);
            if let Some((pair, from)) = message.and_then(decode_greeting) {
                return Ok(Some(Greeting { from, pid, offer: file.map(|file| (file, pair)) }));
            } else if let Some(ticket) = message.and_then(Ticket::in_request) {
                self.shelf.hand_over(&ticket, &socket);
            } else if let Some(((others, introduction), relay)) =
                self.dialler.others.get().zip(message.and_then(Introduction::decode)).zip(file)
            {
                drop(socket);
                others.meet(introduction, relay);
            } else if question::is_asked_on(&socket) {
                self.askers.push(socket);
            } else {
                log::warn!("refused a caller that had no valid greeting");
            }
        }
    }

    /// Answers those that `next_greeting` has met. It never waits for one of them.
    pub fn answer_questions(&mut self, answer: impl Fn() -> Vec<u8>) {
        self.askers.drain(..).for_each(|socket| _ = net::send(&socket, &answer(), SendFlags::NOSIGNAL));
    }

    fn accept(&mut self) -> rustix::io::Result<bool> {
        for _ in 0..BATCH {
            let Some(socket) = self.next_call()? else { break };
            if let Some(pid) = process_if_same_user(&socket) {
                self.callers.push((socket, pid));
                return Ok(true);
            }
            log::warn!("refused a caller that belongs to another user");
        }
        Ok(false)
    }

    fn next_call(&mut self) -> rustix::io::Result<Option<Temporary>> {
        let (named, spares) = (self.named_sockets(), &self.dialler.spares);
        for door in [&self.door].into_iter().chain(named.iter().map(Arc::as_ref)) {
            // With no descriptor free, accepting fails even when nobody is calling.
            if rustix::event::poll(&mut [PollFd::new(door, PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
                continue;
            }
            // Two spare descriptors are kept back: one for the peer's segment, and one for the host thread's own
            // greetings.
            match spares.with_room(2, || net::accept_with(door, SOCKET_FLAGS)) {
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                other => return Ok(Some(spares.adopt(other?))),
            }
        }
        let Some(relay) = &self.relay else { return Ok(None) };
        for _ in 0..MOST_RELAYED {
            let (_, socket) = match spares.with_room(2, || peek_with_file(relay, &mut [0])) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                other => other?,
            };
            discard_message(relay);
            match socket {
                Some(socket) => return Ok(Some(spares.adopt(socket))),
                None => self.was_rung = true,
            }
        }
        Ok(None)
    }
}

fn decode_greeting(after_token: &[u8]) -> Option<(Pair, Address)> {
    let (pair, address) = after_token.split_first_chunk()?;
    Pair::numbered(u32::from_le_bytes(*pair)).zip(Address::decode(address).ok())
}
