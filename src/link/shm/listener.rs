//! The listening side of an engine's two sockets, on which the service thread sleeps. See `socket.rs`.

use super::question;
use super::segment::Pair;
use super::socket::{Dialler, FILES_SPACE, SOCKET_FLAGS, Socket, process_if_same_user};
use super::spares::{Spares, Temporary};
use crate::base::error::{Error, Result};
use crate::base::ticker::TICK;
use crate::link::address::Address;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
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
        })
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
            match self.spares.with_room(0, || self.read(&self.callers[at])) {
                Err(Errno::AGAIN | Errno::INTR) => at += 1,
                Err(errno @ (Errno::MFILE | Errno::NOMEM)) => return Err(failed(errno)),
                outcome => {
                    let (socket, _) = self.callers.remove(at);
                    match outcome {
                        Ok(Some(greeting)) => return Ok(Some(greeting)),
                        _ if question::is_asked_on(&socket) => self.askers.push(socket),
                        _ => log::warn!("refused a caller that had no valid greeting"),
                    }
                }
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

    fn read(&self, (socket, pid): &(Temporary, libc::pid_t)) -> rustix::io::Result<Option<Greeting>> {
        let mut bytes = [0; LONGEST_GREETING];
        let mut space = [MaybeUninit::uninit(); FILES_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // The message is only peeked at. With no descriptor free, a real read would drop the segment, and with it the
        // fragments that the peer has already sent.
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let message = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        let mut file = None;
        for item in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = item {
                file = rights.map(|each| self.spares.adopt(each)).last();
            }
        }
        let decode = |bytes: &[u8]| {
            let (pair, address) = bytes.strip_prefix(&self.token)?.split_first_chunk()?;
            Pair::numbered(u32::from_le_bytes(*pair)).zip(Address::decode(address).ok())
        };
        let Some((pair, from)) = decode(&bytes[..message.bytes]) else { return Ok(None) };
        if message.flags.contains(ReturnFlags::CTRUNC) {
            // If a file did arrive, the caller has sent too many, and no later try would fare better.
            return if file.is_some() { Ok(None) } else { Err(Errno::MFILE) };
        }
        Ok(Some(Greeting { from, pid: *pid, offer: file.map(|file| (file, pair)) }))
    }
}
