//! What the service thread sleeps on: greetings at the door, and the bell.

use super::socket::{FILES_SPACE, SOCKET_FLAGS, Socket, process_if_same_user};
use crate::base::error::{Error, Result};
use crate::link::address::Address;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

/// The most greetings, or wake-ups, taken in one go. It bounds the files held open.
const BATCH: usize = 16;
const LONGEST_GREETING: usize = 4096;

pub struct Greeting {
    pub from: Address,
    pub pid: libc::pid_t,
    /// Without one, the caller has given up on this engine.
    pub mailbox: Option<OwnedFd>,
    pub channel: Option<OwnedFd>,
}

pub struct Listener {
    token: [u8; 16],
    door: OwnedFd,
    bell: OwnedFd,
    /// Callers that have connected but whose greeting has not been read.
    callers: Vec<(OwnedFd, libc::pid_t)>,
}

impl Listener {
    pub fn open(address: &Address) -> Result<Self> {
        let failed = |errno| Error::system("open a UNIX socket", errno);
        let door = Socket::Door.bind(address.id).map_err(failed)?;
        net::listen(&door, i32::MAX).map_err(failed)?;
        let bell = Socket::Bell.bind(address.id).map_err(failed)?;
        Ok(Self { token: address.token, door, bell, callers: Vec::new() })
    }

    /// A forked child closes these, or it would keep a dead parent looking alive.
    pub fn sockets(&self) -> [RawFd; 2] {
        [self.door.as_raw_fd(), self.bell.as_raw_fd()]
    }

    /// Sleeps until a peer calls or rings, the other file is readable, or the time is up.
    pub fn wait(&self, longest: Duration, other: Option<&OwnedFd>) {
        let sockets =
            [&self.door, &self.bell].into_iter().chain(other).chain(self.callers.iter().map(|(socket, _)| socket));
        let mut watched: Vec<PollFd<'_>> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        if rustix::event::poll(&mut watched, Timespec::try_from(longest).ok().as_ref()).is_err() {
            std::thread::sleep(longest);
        }
        for _ in (0..BATCH).take_while(|_| net::recv(&self.bell, &mut [0u8; 0], RecvFlags::empty()).is_ok()) {}
    }

    /// The next valid greeting. After an error nothing is lost, and a later call tries again.
    pub fn next_greeting(&mut self) -> Result<Option<Greeting>> {
        let failed = |errno| Error::system("accept a peer", errno);
        let mut at = 0;
        loop {
            if at == self.callers.len() && !self.accept().map_err(failed)? {
                return Ok(None);
            }
            match self.read(&self.callers[at]) {
                Err(Errno::AGAIN | Errno::INTR) => at += 1,
                Err(errno @ (Errno::MFILE | Errno::NOMEM)) => return Err(failed(errno)),
                outcome => {
                    self.callers.remove(at);
                    if let Ok(Some(greeting)) = outcome {
                        return Ok(Some(greeting));
                    }
                    log::warn!("refused a caller that had no valid greeting");
                }
            }
        }
    }

    fn accept(&mut self) -> rustix::io::Result<bool> {
        for _ in 0..BATCH {
            let socket = match net::accept_with(&self.door, SOCKET_FLAGS) {
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                other => other?,
            };
            if let Some(pid) = process_if_same_user(&socket) {
                self.callers.push((socket, pid));
                return Ok(true);
            }
            log::warn!("refused a caller that belongs to another user");
        }
        Ok(false)
    }

    fn read(&self, (socket, pid): &(OwnedFd, libc::pid_t)) -> rustix::io::Result<Option<Greeting>> {
        let mut bytes = [0; LONGEST_GREETING];
        let mut space = [MaybeUninit::uninit(); FILES_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // Only peek: with no free descriptor, a real read would destroy the channel and the fragments in it.
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let message = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        let mut files = Vec::new();
        for item in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = item {
                files.extend(rights);
            }
        }
        let Some(from) = bytes[..message.bytes].strip_prefix(&self.token).and_then(|rest| Address::decode(rest).ok())
        else {
            return Ok(None);
        };
        if message.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        let mut files = files.into_iter();
        Ok(Some(Greeting { from, pid: *pid, mailbox: files.next(), channel: files.next() }))
    }
}
