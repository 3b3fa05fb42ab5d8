//! The two UNIX sockets of an engine, and the calls that peers make to them.
//!
//! Both have abstract names, so they vanish with the process. The *door* is a listening socket: a peer connects, sends
//! one greeting with its segment, and hangs up, so no descriptor is kept for a peer. The *bell* is a datagram socket,
//! and an empty datagram wakes the service thread. If the bell is missing, its process has ended.
//!
//! Abstract names do not leave their network namespace. From another, both kinds of call go through `namespaces`.

use super::namespaces::{OtherNamespaces, Relay};
use super::passing::{SOCKET_FLAGS, process_if_same_user, send_with_file};
use super::segment::Pair;
use super::spares::{Spares, Temporary};
use crate::base::error::{Error, Result, Status};
use crate::link::address::Address;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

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
pub struct Dialler {
    pub(super) spares: Arc<Spares>,
    /// The listener sets it, if this engine has a directory in which to meet others.
    pub(super) others: Arc<OnceLock<OtherNamespaces>>,
}

impl Dialler {
    pub fn new() -> Result<Self> {
        let spares = Spares::new().map_err(|errno| Error::system("reserve file descriptors", errno))?;
        Ok(Self { spares, others: Arc::default() })
    }

    /// It is `None` for an engine in this network namespace.
    fn relay_to(&self, id: u64) -> Option<rustix::io::Result<Relay>> {
        self.others.get()?.relay_to(id)
    }

    fn connect_by_name(&self, kind: Socket, id: u64) -> rustix::io::Result<Temporary> {
        let socket = self.spares.adopt(self.spares.with_room(0, || kind.open())?);
        net::connect(&socket, &Socket::name(id))?;
        Ok(socket)
    }

    /// Connects to an engine's door.
    pub fn connect(&self, id: u64) -> rustix::io::Result<Temporary> {
        self.relay_to(id).map_or_else(|| self.connect_by_name(Socket::Door, id), |relay| relay?.connect(&self.spares))
    }

    /// Wakes an engine's service thread. A failure means that it is gone or has wake-ups waiting already.
    pub fn ring_bell(&self, id: u64) {
        let _ = match self.relay_to(id) {
            Some(relay) => relay.and_then(|relay| relay.ring()),
            // Each call uses a new socket. Otherwise datagrams that a stopped peer never reads would block those to
            // other peers.
            None => self.connect_by_name(Socket::Bell, id).and_then(|bell| net::send(bell, &[], SendFlags::NOSIGNAL)),
        };
    }

    pub fn is_gone(&self, id: u64) -> bool {
        match self.relay_to(id) {
            Some(relay) => relay.map_or_else(|errno| errno == Errno::CONNREFUSED, |relay| relay.is_closed()),
            None => self.connect_by_name(Socket::Bell, id).is_err_and(|errno| errno == Errno::CONNREFUSED),
        }
    }

    /// User numbers from different namespaces cannot be compared, so this asks the kernel.
    pub fn belongs_to_another_user(&self, id: u64) -> bool {
        self.connect(id).is_ok_and(|socket| process_if_same_user(&socket).is_none())
    }

    /// Sends a greeting, which the peer can read even after this process has ended. It offers our segment and the
    /// peer's `Pair` in it. With no offer, it says that we have given up on the peer. `false` means try again later.
    pub fn greet(&self, to: &Address, from: &Address, offer: Option<(BorrowedFd<'_>, Pair)>) -> Result<bool> {
        let outcome = self.connect(to.id).map(|socket| (process_if_same_user(&socket), socket));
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
            // read. Or the peer is in another network namespace, and has yet to be met.
            Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(false),
            Err(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => Err(Status::PeerLost.because("it has ended")),
            Err(errno) => Err(Error::system("connect to it", errno)),
        }
    }
}
