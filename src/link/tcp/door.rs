//! The listening socket, and the connections that have not yet shown the token.

use super::alarm::{Alarm, Cause};
use super::routes::LOOPBACK;
use super::socket::Socket;
use super::wire::{Hello, banner};
use crate::base::error::{Error, Result, Status};
use crate::link::Lane;
use crate::link::address::Address;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use slab::Slab;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// Further callers wait in the kernel's queue, so that strangers cannot take the application's descriptors.
const MOST_STRANGERS: usize = 64;
/// A stranger that has said nothing for this long loses its place to a new one. A real peer calls again.
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(10);

struct Stranger {
    socket: Socket,
    heard: Vec<u8>,
    since: Instant,
}

/// A connection that has shown the token.
pub struct Caller {
    pub socket: Socket,
    pub lane: Lane,
    pub address: Address,
}

pub struct Door {
    socket: Socket,
    pub port: u16,
    is_listening: bool,
    /// When to accept again, after running out of places or descriptors.
    paused_until: Option<Instant>,
    strangers: Slab<Stranger>,
}

/// `start` spreads the ranks of a host over the range.
fn bind(ip: IpAddr, ports: &RangeInclusive<u16>, start: u64) -> rustix::io::Result<(Socket, u16)> {
    let socket = Socket::new((ip, 0).into())?;
    if ip.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    for port in ports.clone().cycle().skip(start as usize % ports.len()).take(ports.len()) {
        match net::bind(&socket, &SocketAddr::new(ip, port)) {
            Err(Errno::ADDRINUSE | Errno::ACCESS) => {}
            outcome => {
                let bound = outcome.and_then(|()| SocketAddr::try_from(net::getsockname(&socket)?))?;
                return Ok((socket, bound.port()));
            }
        }
    }
    Err(Errno::ADDRINUSE)
}

impl Door {
    /// Takes a port, since the engine's address must name it. The kernel refuses callers until `listen`.
    pub fn bind(ports: &RangeInclusive<u16>, has_only_loopback: bool, start: u64) -> Result<Self> {
        let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let [first, second] = if has_only_loopback { LOOPBACK } else { everywhere };
        let bound = match bind(first, ports, start) {
            Err(errno) if errno != Errno::ADDRINUSE => bind(second, ports, start),
            outcome => outcome,
        };
        let (socket, port) = bound.map_err(|errno| match errno {
            Errno::ADDRINUSE => Status::System.because(format!(
                "no port from {} to {} is free (see tcp_ports)",
                ports.start(),
                ports.end()
            )),
            Errno::ADDRNOTAVAIL => Status::Unreachable.because("no interface is up"),
            _ => Error::system("open a TCP socket", errno),
        })?;
        Ok(Self { socket, port, is_listening: false, paused_until: None, strangers: Slab::new() })
    }

    /// For one who accepts callers itself.
    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub fn listen(&mut self, alarm: &Alarm) -> Result<()> {
        if !self.is_listening {
            net::listen(&self.socket, i32::MAX)
                .and_then(|()| self.socket.watch(&alarm.set, Cause::Door.key(), EventFlags::IN))
                .map_err(|errno| Error::system("listen on a TCP port", errno))?;
            self.is_listening = true;
        }
        Ok(())
    }

    /// Takes new connections, and shows each the banner. After an error they wait, and a later call takes them.
    pub fn accept(&mut self, own: &Address, alarm: &Alarm, now: Instant) -> Result<()> {
        for _ in 0..MOST_STRANGERS {
            if self.strangers.len() == MOST_STRANGERS {
                self.strangers.retain(|_, stranger| now < stranger.since + PATIENCE_WHEN_FULL);
            }
            let room = if self.strangers.len() < MOST_STRANGERS { Ok(()) } else { Err(Errno::BUSY) };
            match room.and_then(|()| self.socket.accept()) {
                Ok(mut socket) => {
                    let key = Cause::Stranger(self.strangers.vacant_key()).key();
                    if socket.say(&banner(own.id)).and_then(|()| socket.watch(&alarm.set, key, EventFlags::IN)).is_ok()
                    {
                        self.strangers.insert(Stranger { socket, heard: Vec::new(), since: now });
                    }
                }
                Err(Errno::AGAIN) => break,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(errno) => {
                    self.socket.unwatch();
                    self.paused_until = Some(now + PAUSE);
                    return if errno == Errno::BUSY { Ok(()) } else { Err(Error::system("accept a TCP peer", errno)) };
                }
            }
        }
        Ok(())
    }

    /// Reads what a stranger has sent, and gives it as a caller once its hello is whole and right.
    pub fn hear(&mut self, number: usize, own: &Address) -> Option<Caller> {
        let Stranger { socket, heard, .. } = self.strangers.get_mut(number)?;
        let mut read = || {
            if !socket.gather(heard, size_of::<Hello>())? {
                return Ok(None);
            }
            let (lane, len) = Hello::check(heard, &own.token).ok_or(Errno::ACCESS)?;
            if !socket.gather(heard, size_of::<Hello>() + len)? {
                return Ok(None);
            }
            let address = Address::decode(&heard[size_of::<Hello>()..]).ok().filter(|address| address.id != own.id);
            address.map(|address| Some((lane, address))).ok_or(Errno::PROTO)
        };
        let outcome = read().transpose()?;
        let mut socket = self.strangers.remove(number).socket;
        let (lane, address) = outcome.inspect_err(|errno| log::debug!("dropped a TCP caller: {errno}")).ok()?;
        socket.unwatch();
        Some(Caller { socket, lane, address })
    }

    /// Drops the strangers that have been silent for `patience`, and ends a pause. Gives the time of the next such job.
    pub fn run_timers(&mut self, alarm: &Alarm, patience: Duration, now: Instant) -> Option<Instant> {
        self.strangers.retain(|_, stranger| now < stranger.since + patience);
        if self.paused_until.is_some_and(|until| until <= now) {
            let outcome = self.socket.watch(&alarm.set, Cause::Door.key(), EventFlags::IN);
            self.paused_until = outcome.is_err().then_some(now + PAUSE);
        }
        self.strangers.iter().map(|(_, stranger)| stranger.since + patience).chain(self.paused_until).min()
    }
}
