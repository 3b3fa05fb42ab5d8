//! A TCP socket that never blocks, moves spans, and knows which epoll set watches it.
#![allow(unsafe_code)]

use crate::base::span::Span;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// An idle connection is probed after this part of the grace time, and again at that interval until the time is up.
const KEEP_ALIVE_STEPS: u32 = 8;

pub struct Socket {
    file: OwnedFd,
    watcher: Option<(Arc<OwnedFd>, EventFlags)>,
    ends_gently: bool,
}

/// Gives `None` if the call would have blocked.
fn outcome(count: isize) -> Result<Option<usize>> {
    match usize::try_from(count).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error())) {
        Ok(count) => Ok(Some(count)),
        Err(Some(Errno::AGAIN | Errno::INTR)) => Ok(None),
        Err(errno) => Err(errno.unwrap_or(Errno::IO)),
    }
}

impl Socket {
    pub fn new(like: SocketAddr) -> Result<Self> {
        let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Ok(Self { file: net::socket_with(family, SocketType::STREAM, FLAGS, None)?, watcher: None, ends_gently: false })
    }

    /// Until the connection stands, reads find nothing. If it fails, they give the error.
    pub fn connect(to: SocketAddr) -> Result<Self> {
        let socket = Self::new(to)?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(errno) => Err(errno),
        }
    }

    pub fn accept(&self) -> Result<Self> {
        Ok(Self { file: net::accept_with(self, FLAGS)?, watcher: None, ends_gently: false })
    }

    /// Prepares a connection for traffic. The kernel ends it if it is idle and the peer's host silent for `grace`.
    pub fn tune(&self, grace: Duration) -> Result<()> {
        // The kernel counts in seconds, and has a limit of nine hours.
        let step = Duration::from_secs((grace / KEEP_ALIVE_STEPS).as_secs().clamp(1, 32_767));
        sockopt::set_tcp_nodelay(self, true)?;
        sockopt::set_tcp_keepidle(self, step)?;
        sockopt::set_tcp_keepintvl(self, step)?;
        sockopt::set_tcp_keepcnt(self, (grace.div_duration_f32(step) as u32).clamp(2, KEEP_ALIVE_STEPS) - 1)?;
        sockopt::set_socket_keepalive(self, true)
    }

    /// A corked socket sends only full segments. A failure costs only time, as the kernel sends the rest within 200 ms.
    pub fn set_corked(&self, is_corked: bool) {
        let _ = sockopt::set_tcp_cork(self, is_corked);
    }

    /// Has `set` report these events under `key`. With no events, it takes the socket out of its set.
    pub fn watch(&mut self, set: &Arc<OwnedFd>, key: u64, events: EventFlags) -> Result<()> {
        match &self.watcher {
            Some((old, before)) if Arc::ptr_eq(old, set) && *before == events => return Ok(()),
            Some((old, _)) if Arc::ptr_eq(old, set) && !events.is_empty() => {
                epoll::modify(set, &self.file, EventData::new_u64(key), events)?
            }
            _ => {
                self.unwatch();
                if events.is_empty() {
                    return Ok(());
                }
                epoll::add(set, &self.file, EventData::new_u64(key), events)?
            }
        }
        self.watcher = Some((set.clone(), events));
        Ok(())
    }

    pub fn unwatch(&mut self) {
        // This fails only for a socket that is not in the set.
        self.watcher.take().into_iter().for_each(|(set, _)| _ = epoll::delete(set, &self.file));
    }

    /// Gives how many bytes came, which may be none. The end of the stream is `Errno::PIPE`.
    pub fn read(&self, room: Span) -> Result<usize> {
        // SAFETY: the span was vouched for as a destination.
        match outcome(unsafe { libc::recv(self.file.as_raw_fd(), room.start().cast(), room.len(), 0) })? {
            Some(0) if room.len() > 0 => Err(Errno::PIPE),
            count => Ok(count.unwrap_or(0)),
        }
    }

    /// Reads no further than to make `bytes` that long, and returns whether they are.
    pub fn gather(&self, bytes: &mut Vec<u8>, len: usize) -> Result<bool> {
        let mut room = vec![0u8; len.saturating_sub(bytes.len())];
        if !room.is_empty() {
            // SAFETY: the vector outlives the span, and nothing else uses it meanwhile.
            let count = self.read(unsafe { Span::new(room.as_mut_ptr(), room.len()) })?;
            bytes.extend(&room[..count]);
        }
        Ok(bytes.len() >= len)
    }

    /// Gives how many bytes the kernel took, which may be none.
    pub fn write(&self, parts: &[Span]) -> Result<usize> {
        let file = self.file.as_raw_fd();
        // SAFETY: the spans were vouched for, a `Span` is laid out as an `iovec`, and zeros are a valid `msghdr`.
        let count = unsafe {
            if let [whole] = parts {
                libc::send(file, whole.start().cast(), whole.len(), libc::MSG_NOSIGNAL)
            } else {
                let mut message: libc::msghdr = std::mem::zeroed();
                (message.msg_iov, message.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
                libc::sendmsg(file, &message, libc::MSG_NOSIGNAL)
            }
        };
        Ok(outcome(count)?.unwrap_or(0))
    }

    /// Writes a step of the handshake, for which a new connection always has room.
    pub fn say(&self, bytes: &[u8]) -> Result<()> {
        let count = net::send(self, bytes, net::SendFlags::NOSIGNAL)?;
        if count == bytes.len() { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    /// The peer sees the end of the stream. So do reads here, after the bytes that have arrived.
    pub fn shut(&self) {
        // This fails only if the connection has ended already.
        let _ = net::shutdown(self, Shutdown::Both);
    }

    /// Closes it without the reset that dropping it sends, so that the kernel still delivers what has been written.
    pub fn close_gently(mut self) {
        self.ends_gently = true;
    }

    /// Whether the peer's kernel has acknowledged all that was written.
    pub fn is_acknowledged(&self) -> bool {
        let mut count: libc::c_int = 0;
        // SAFETY: this request writes one int.
        unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) != 0 || count == 0 }
    }

    /// Whether the kernel has asked again and again, and the peer's host has not answered for this long.
    /// `TCP_USER_TIMEOUT` would also end a connection whose peer only computes while its buffer is full.
    pub fn is_silent_for(&self, time: Duration) -> bool {
        // SAFETY: zeros are a valid `tcp_info`, and the kernel writes no more than its length.
        let info = unsafe {
            let (mut info, mut len) = (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as u32);
            libc::getsockopt(
                self.file.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
            info
        };
        info.tcpi_retransmits.max(info.tcpi_probes) >= 2
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= time
    }

    pub fn far_end(&self) -> Option<SocketAddr> {
        let address = SocketAddr::try_from(net::getpeername(self).ok()??).ok()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing alone would leave the socket in its set for as long as a forked child has a copy.
        self.unwatch();
        // A socket is dropped only when nothing more is owed. A reset spares its port the minute in TIME_WAIT, during
        // which the next job would miss it in a narrow range of ports.
        if !self.ends_gently {
            let _ = sockopt::set_socket_linger(&self.file, Some(Duration::ZERO));
        }
    }
}
