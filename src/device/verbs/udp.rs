//! Datagrams by UDP, for ports that have no UD: those of iWARP, and of some RoCE adapters.
//!
//! A socket cannot tell urgent datagrams from others. So an urgent one is followed by an empty one to the next UDP port,
//! the bell, and only the bell wakes a process that is armed for the urgent.

use super::host::IpAddress;
use crate::base::error::{Error, Result};
use crate::device::port::Contact;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

/// The kernel grants no more than `net.core.rmem_max` and `wmem_max`, and then doubles it.
const WANTED_BUFFER: usize = 8 << 20;
const MOST_PORTS_TRIED: usize = 64;
/// Anyone can send to the bell, so silencing it must end.
const MOST_RINGS: usize = 256;

pub struct UdpPort {
    socket: OwnedFd,
    bell: OwnedFd,
    number: u16,
    longest: usize,
    buffers: usize,
    epoll: Arc<OwnedFd>,
    /// The events of `socket` that raise the device's alarm.
    watched: EventFlags,
}

pub fn socket_address(gid: Ipv6Addr, port: u16) -> SocketAddr {
    SocketAddr::new(gid.to_canonical(), port)
}

fn bound(at: &IpAddress, port: u16) -> rustix::io::Result<OwnedFd> {
    let address = socket_address(at.address, port);
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    net::bind(&socket, &address)?;
    // Datagrams must take the path that connections do. Old kernels allow this only to root.
    // SAFETY: the name has the length given.
    unsafe {
        let (name, len) = (at.interface.as_ptr().cast(), at.interface.len() as libc::socklen_t);
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, len)
    };
    Ok(socket)
}

/// Gives a socket, its port, and a socket on the next port.
fn bound_pair(at: &IpAddress) -> rustix::io::Result<(OwnedFd, u16, OwnedFd)> {
    for _ in 0..MOST_PORTS_TRIED {
        let socket = bound(at, 0)?;
        let number = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        match number.checked_add(1).map(|next| bound(at, next)) {
            None | Some(Err(Errno::ADDRINUSE)) => {}
            Some(bell) => return Ok((socket, number, bell?)),
        }
    }
    Err(Errno::ADDRINUSE)
}

impl UdpPort {
    pub fn open(at: &IpAddress, mtu: u8, traffic_class: u8, epoll: Arc<OwnedFd>) -> Result<Self> {
        let open = || {
            let ((socket, number, bell), longest) = (bound_pair(at)?, 128usize << mtu);
            for each in [&socket, &bell] {
                match at.address.to_ipv4_mapped() {
                    Some(_) => sockopt::set_ip_tos(each, traffic_class)?,
                    None => sockopt::set_ipv6_tclass(each, traffic_class.into())?,
                }
            }
            sockopt::set_socket_send_buffer_size(&socket, WANTED_BUFFER)?;
            sockopt::set_socket_recv_buffer_size(&socket, WANTED_BUFFER)?;
            // The kernel charges a packet for its whole allocation, which is a page or the next power of two, and its
            // bookkeeping. It may also go on charging for up to a quarter of the buffer after that has been read.
            let buffers = sockopt::socket_recv_buffer_size(&socket)? / 4 * 3 / ((2 * longest).max(4096) + 1024);
            let watched = EventFlags::empty();
            epoll::add(&epoll, &socket, EventData::new_u64(0), watched)?;
            epoll::add(&epoll, &bell, EventData::new_u64(0), EventFlags::IN)?;
            Ok(Self { socket, bell, number, longest, buffers, epoll, watched })
        };
        open().map_err(|errno| Error::system("open a UDP socket", errno))
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn buffers(&self) -> usize {
        self.buffers
    }

    /// See `Device::send_datagram`.
    pub fn send(&mut self, to: &Contact, bytes: &[u8], is_urgent: bool) -> bool {
        let send = |bytes, port| net::sendto(&self.socket, bytes, SendFlags::empty(), &socket_address(to.gid, port));
        // Other errors say that there is no way there, which is a loss like any other.
        if let Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) = send(bytes, to.service as u16) {
            self.watch(self.watched | EventFlags::OUT);
            return false;
        }
        if is_urgent {
            let bell = socket_address(to.gid, (to.service as u16).wrapping_add(1));
            let _ = net::sendto(&self.bell, &[], SendFlags::empty(), &bell);
        }
        true
    }

    /// Returns whether it has put a datagram in `into`.
    #[inline(never)]
    pub fn receive(&mut self, into: &mut Vec<u8>) -> bool {
        into.clear();
        into.reserve(self.longest);
        net::recv(&self.socket, spare_capacity(into), RecvFlags::empty()).is_ok()
    }

    /// Follows the device's alarm, and silences this port's part in it.
    pub fn attend(&mut self) {
        (0..MOST_RINGS).take_while(|_| net::recv(&self.bell, &mut [0u8; 0], RecvFlags::empty()).is_ok()).count();
        self.watch(self.watched - EventFlags::OUT);
    }

    pub fn arm(&mut self, only_urgent: bool) {
        self.watch(if only_urgent { self.watched - EventFlags::IN } else { self.watched | EventFlags::IN });
    }

    fn watch(&mut self, events: EventFlags) {
        if events != self.watched && epoll::modify(&self.epoll, &self.socket, EventData::new_u64(0), events).is_ok() {
            self.watched = events;
        }
    }
}
