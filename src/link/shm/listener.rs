//! The listening side of an engine's two sockets, on which the service thread sleeps. See `socket.rs`.

use super::question;
use super::segment::Pair;
use super::shared::{Shelf, Ticket};
use super::socket::{Dialler, SOCKET_FLAGS, Socket, peek_with_file, process_if_same_user};
use super::spares::{Spares, Temporary};
use crate::base::error::{Error, Result};
use crate::base::ticker::TICK;
use crate::link::address::Address;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

/// The most connections or wake-ups that are taken in one call. It bounds the descriptors held open.
const BATCH: usize = 16;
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
    /// Callers that have connected but whose greeting has not been read.
    callers: Vec<(Temporary, libc::pid_t)>,
    /// Callers that have sent the question of `ferrule inspect` instead.
    askers: Vec<Temporary>,
    spares: Arc<Spares>,
    shelf: Shelf,
}

impl Listener {
    pub fn open(address: &Address, dialler: &Dialler) -> Result<Self> {
        let failed = |errno| Error::system("open a UNIX socket", errno);
        let door = Socket::Door.bind(address.id).map_err(failed)?;
        net::listen(&door, i32::MAX).map_err(failed)?;
        let bell = Socket::Bell.bind(address.id).map_err(failed)?;
        Ok(Self {
            token: address.token,
            door,
            bell,
            callers: Vec::new(),
            askers: Vec::new(),
            spares: dialler.0.clone(),
            shelf: Shelf::default(),
        })
    }

    /// The files that this listener hands to peers with a ticket.
    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// A forked child closes these, or it would keep a dead parent looking alive.
    pub fn sockets(&self) -> [RawFd; 2] {
        [self.door.as_raw_fd(), self.bell.as_raw_fd()]
    }

    /// Sleeps until a peer connects or sends a wake-up, another descriptor is readable, or the time is up. Returns
    /// whether a wake-up came.
    pub fn wait<'a>(&'a self, longest: Option<Duration>, others: impl Iterator<Item = BorrowedFd<'a>>) -> bool {
        let callers = self.callers.iter().map(|(socket, _)| socket.as_fd());
        let files = [self.bell.as_fd(), self.door.as_fd()].into_iter().chain(others).chain(callers);
        let mut watched: Vec<_> = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let limit = longest.and_then(|longest| Timespec::try_from(longest).ok());
        // The kernel refuses to watch more files than the process may open.
        if rustix::event::poll(&mut watched, limit.as_ref()).is_err() {
            std::thread::sleep(longest.unwrap_or(TICK));
        }
        (0..BATCH).take_while(|_| net::recv(&self.bell, &mut [0u8; 0], RecvFlags::empty()).is_ok()).count() > 0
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
            let (len, file) = match self.spares.with_room(0, || peek_with_file(&self.callers[at].0, &mut bytes)) {
                Err(Errno::AGAIN | Errno::INTR) => {
                    at += 1;
                    continue;
                }
                Err(errno @ (Errno::MFILE | Errno::NOMEM)) => return Err(failed(errno)),
                outcome => outcome.unwrap_or_default(),
            };
            let ((socket, pid), file) = (self.callers.remove(at), file.map(|file| self.spares.adopt(file)));
            let message = bytes[..len].strip_prefix(&self.token);
            if let Some((pair, from)) = message.and_then(decode_greeting) {
                return Ok(Some(Greeting { from, pid, offer: file.map(|file| (file, pair)) }));
            } else if let Some(ticket) = message.and_then(Ticket::in_request) {
                self.shelf.hand_over(&ticket, &socket);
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
        // With no descriptor free, accepting fails even when nobody is calling.
        let is_called =
            || rustix::event::poll(&mut [PollFd::new(&self.door, PollFlags::IN)], Some(&Timespec::default()));
        for _ in (0..BATCH).take_while(|_| is_called() != Ok(0)) {
            // Two spare descriptors are kept back: one for the peer's segment, and one for the host thread's own
            // greetings.
            let socket = match self.spares.with_room(2, || net::accept_with(&self.door, SOCKET_FLAGS)) {
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                other => self.spares.adopt(other?),
            };
            if let Some(pid) = process_if_same_user(&socket) {
                self.callers.push((socket, pid));
                return Ok(true);
            }
            log::warn!("refused a caller that belongs to another user");
        }
        Ok(false)
    }
}

fn decode_greeting(after_token: &[u8]) -> Option<(Pair, Address)> {
    let (pair, address) = after_token.split_first_chunk()?;
    Pair::numbered(u32::from_le_bytes(*pair)).zip(Address::decode(address).ok())
}
