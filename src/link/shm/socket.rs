//! The two UNIX sockets of an engine, and the calls that peers make to them.
//!
//! Both have abstract names, so they vanish with the process. Peers hand over shared memory at the *door*, in a
//! connection that lasts for one greeting, so no file descriptor is kept for a peer. Empty datagrams to the *bell*
//! wake the service thread, and the bell's absence shows that the process has gone.

use crate::base::error::{Error, Result, Status};
use crate::base::peer::credentials;
use crate::link::address::Address;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A greeting carries the sender's mailbox, and with it a channel or not.
pub const FILES_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

#[derive(Clone, Copy)]
pub enum Socket {
    Door,
    Bell,
}

impl Socket {
    fn open(self) -> rustix::io::Result<OwnedFd> {
        let kind = match self {
            Socket::Door => SocketType::SEQPACKET,
            Socket::Bell => SocketType::DGRAM,
        };
        net::socket_with(AddressFamily::UNIX, kind, SOCKET_FLAGS, None)
    }

    /// Each socket type has its own space of names.
    fn name(id: u64) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("ferrule-{id:016x}").as_bytes()).expect("the name is short")
    }

    pub fn bind(self, id: u64) -> rustix::io::Result<OwnedFd> {
        let socket = self.open()?;
        net::bind(&socket, &Self::name(id))?;
        Ok(socket)
    }

    fn connect(self, id: u64) -> rustix::io::Result<OwnedFd> {
        let socket = self.open()?;
        net::connect(&socket, &Self::name(id))?;
        Ok(socket)
    }
}

/// Wakes an engine's service thread. A failure means that it is gone or has wake-ups waiting already.
pub fn ring_bell(id: u64) {
    // A socket of its own each time, or datagrams that a stopped peer never reads would block those to others.
    let _ = Socket::Bell.connect(id).and_then(|socket| net::send(socket, &[], SendFlags::NOSIGNAL));
}

pub fn is_gone(id: u64) -> bool {
    Socket::Bell.connect(id).is_err_and(|errno| errno == Errno::CONNREFUSED)
}

/// User numbers from different namespaces cannot be compared, so this asks the kernel.
pub fn belongs_to_another_user(id: u64) -> bool {
    Socket::Door.connect(id).is_ok_and(|socket| process_if_same_user(&socket).is_none())
}

/// Leaves a greeting at a peer's door, where it outlives this process. `false` asks for another try later.
pub fn greet(to: &Address, from: &Address, files: &[BorrowedFd<'_>]) -> Result<bool> {
    let outcome = Socket::Door.connect(to.id).map(|socket| (process_if_same_user(&socket), socket));
    let sent = match outcome {
        Ok((None, _)) => return Err(Status::Unreachable.because("it belongs to another user")),
        Ok((Some(_), socket)) => {
            let mut space = [MaybeUninit::uninit(); FILES_SPACE];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(files));
            let address = from.encode();
            net::sendmsg(socket, &[IoSlice::new(&to.token), IoSlice::new(&address)], &mut control, SendFlags::NOSIGNAL)
        }
        Err(errno) => Err(errno),
    };
    match sent {
        Ok(_) => Ok(true),
        // The door's queue is full, or the user has too many files in flight. Both pass as greetings are read.
        Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(false),
        Err(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => Err(Status::PeerLost.because("it has ended")),
        Err(errno) => Err(Error::system("connect to it", errno)),
    }
}

/// The PID of the other end as this process sees it (0 from an unrelated PID namespace), if it is the same user.
pub fn process_if_same_user(socket: &OwnedFd) -> Option<libc::pid_t> {
    credentials(socket).filter(|peer| peer.uid == rustix::process::geteuid().as_raw()).map(|peer| peer.pid)
}
