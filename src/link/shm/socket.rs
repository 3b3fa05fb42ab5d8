//! The two UNIX sockets of an engine, and the calls that peers make to them.
//!
//! Both have abstract names, so they vanish with the process. The *door* is a listening socket: a peer connects, sends
//! one greeting with its segment, and hangs up, so no descriptor is kept for a peer. The *bell* is a datagram socket,
//! and an empty datagram wakes the service thread. If the bell is missing, its process has ended.

use super::segment::Pair;
use super::spares::{Spares, Temporary};
use crate::base::error::{Error, Result, Status};
use crate::base::peer::credentials;
use crate::link::address::Address;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A message carries at most one file.
const FILES_SPACE: usize = rustix::cmsg_space!(ScmRights(1));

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

    /// The door and the bell have the same name, because each socket type has its own namespace.
    fn name(id: u64) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("ferrule-{id:016x}").as_bytes()).expect("the name is short")
    }

    pub fn bind(self, id: u64) -> rustix::io::Result<OwnedFd> {
        let socket = self.open()?;
        net::bind(&socket, &Self::name(id))?;
        Ok(socket)
    }
}

/// Makes this engine's calls to other engines' sockets.
#[derive(Clone)]
pub struct Dialler(pub Arc<Spares>);

impl Dialler {
    pub fn new() -> Result<Self> {
        Spares::new().map(Self).map_err(|errno| Error::system("reserve file descriptors", errno))
    }

    pub fn connect(&self, kind: Socket, id: u64) -> rustix::io::Result<Temporary> {
        let socket = self.0.adopt(self.0.with_room(0, || kind.open())?);
        net::connect(&socket, &Socket::name(id))?;
        Ok(socket)
    }

    /// Wakes an engine's service thread. A failure means that it is gone or has wake-ups waiting already.
    pub fn ring_bell(&self, id: u64) {
        // Each call uses a new socket. Otherwise datagrams that a stopped peer never reads would block those to other
        // peers.
        let _ = self.connect(Socket::Bell, id).and_then(|socket| net::send(socket, &[], SendFlags::NOSIGNAL));
    }

    pub fn is_gone(&self, id: u64) -> bool {
        self.connect(Socket::Bell, id).is_err_and(|errno| errno == Errno::CONNREFUSED)
    }

    /// User numbers from different namespaces cannot be compared, so this asks the kernel.
    pub fn belongs_to_another_user(&self, id: u64) -> bool {
        self.connect(Socket::Door, id).is_ok_and(|socket| process_if_same_user(&socket).is_none())
    }

    /// Sends a greeting, which the peer can read even after this process has ended. It offers our segment and the
    /// peer's `Pair` in it. With no offer, it says that we have given up on the peer. `false` means try again later.
    pub fn greet(&self, to: &Address, from: &Address, offer: Option<(BorrowedFd<'_>, Pair)>) -> Result<bool> {
        let outcome = self.connect(Socket::Door, to.id).map(|socket| (process_if_same_user(&socket), socket));
        let sent = match outcome {
            Ok((None, _)) => return Err(Status::Unreachable.because("it belongs to another user")),
            Ok((Some(_), socket)) => {
                let (file, pair) = offer.unzip();
                let (pair, address) = (pair.map_or(0, Pair::number).to_le_bytes(), from.encode());
                send_with_file(socket, [&to.token, &pair, &address], file)
            }
            Err(errno) => Err(errno),
        };
        match sent {
            Ok(_) => Ok(true),
            // The listen queue is full, or the user has too many descriptors in flight. Both clear as greetings are
            // read.
            Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(false),
            Err(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => Err(Status::PeerLost.because("it has ended")),
            Err(errno) => Err(Error::system("connect to it", errno)),
        }
    }
}

pub fn send_with_file<const N: usize>(
    socket: impl AsFd,
    parts: [&[u8]; N],
    file: Option<BorrowedFd<'_>>,
) -> rustix::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); FILES_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    net::sendmsg(socket, &parts.map(IoSlice::new), &mut control, SendFlags::NOSIGNAL)
}

/// Gives the length of the next message, and its file. A message with too many files reads as empty.
///
/// The message is only peeked at. With no descriptor free, a real read would drop the file for good.
pub fn peek_with_file(socket: impl AsFd, bytes: &mut [u8]) -> rustix::io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); FILES_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let files = control.drain().filter_map(|item| match item {
        RecvAncillaryMessage::ScmRights(rights) => rights.last(),
        _ => None,
    });
    match (message.flags.contains(ReturnFlags::CTRUNC), files.last()) {
        (false, file) => Ok((message.bytes, file)),
        (true, Some(_)) => Ok((0, None)),
        (true, None) => Err(Errno::MFILE),
    }
}

/// The PID of the other end as this process sees it (0 from an unrelated PID namespace), if it is the same user.
pub fn process_if_same_user(socket: &impl AsFd) -> Option<libc::pid_t> {
    credentials(socket).filter(|peer| peer.uid == rustix::process::geteuid().as_raw()).map(|peer| peer.pid)
}
