//! Connecting to a peer. Its addresses race, and the first to show the peer's banner gets the hello.

use super::socket::Socket;
use super::wire::{BANNER_BYTES, WELCOME};
use crate::base::error::{Error, Status};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The likeliest address has this long before the others are tried too, unless it fails sooner.
const HEAD_START: Duration = Duration::from_millis(100);
/// An address that has failed is tried again after half the time that the call has taken, within these bounds.
const RETRY: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

enum Attempt {
    Due(Instant),
    /// It holds what has come of the banner.
    Connecting(Socket, Vec<u8>),
    Greeted(Socket),
}

struct Target {
    address: SocketAddr,
    attempt: Attempt,
    failure: Option<Errno>,
}

pub enum Progress {
    /// `advance` must be called again by this time.
    Waiting(Instant),
    Open(Socket, SocketAddr),
    Failed(Error),
}

pub struct Call {
    targets: Vec<Target>,
    banner: [u8; BANNER_BYTES],
    hello: Vec<u8>,
    began: Instant,
}

impl Call {
    pub fn new(addresses: Vec<SocketAddr>, banner: [u8; BANNER_BYTES], hello: Vec<u8>, now: Instant) -> Self {
        let due = |at: usize| Attempt::Due(if at == 0 { now } else { now + HEAD_START });
        let targets = addresses.into_iter().enumerate();
        let targets = targets.map(|(at, address)| Target { address, attempt: due(at), failure: None }).collect();
        Self { targets, banner, hello, began: now }
    }

    /// Whether the peer has our hello, and so may have welcomed it already.
    pub fn has_greeted(&self) -> bool {
        self.targets.iter().any(|target| matches!(target.attempt, Attempt::Greeted(_)))
    }

    /// `watcher` is the epoll set and the key under which the call's sockets ask for this.
    pub fn advance(&mut self, watcher: (&Arc<OwnedFd>, u64), patience: Duration, now: Instant) -> Progress {
        for at in 0..self.targets.len() {
            match self.step(at, watcher, now) {
                Ok(None) => {}
                Ok(Some(progress)) => return progress,
                Err(errno) => {
                    let retry = now + ((now - self.began) / 2).clamp(RETRY.0, RETRY.1);
                    (self.targets[at].attempt, self.targets[at].failure) = (Attempt::Due(retry), Some(errno));
                    for target in self.targets.iter_mut().filter(|target| target.failure.is_none()) {
                        if let Attempt::Due(time) = &mut target.attempt {
                            *time = now;
                        }
                    }
                }
            }
        }
        let deadline = self.began + patience;
        if now >= deadline {
            return Progress::Failed(self.explain(patience));
        }
        let due = |target: &Target| if let Attempt::Due(time) = target.attempt { time } else { deadline };
        Progress::Waiting(self.targets.iter().filter(|_| !self.has_greeted()).map(due).fold(deadline, Instant::min))
    }

    fn step(
        &mut self,
        at: usize,
        (set, key): (&Arc<OwnedFd>, u64),
        now: Instant,
    ) -> rustix::io::Result<Option<Progress>> {
        let (has_greeted, address) = (self.has_greeted(), self.targets[at].address);
        let attempt = match std::mem::replace(&mut self.targets[at].attempt, Attempt::Due(now)) {
            Attempt::Due(time) if time > now || has_greeted => Attempt::Due(time),
            Attempt::Due(_) => {
                let mut socket = Socket::connect(address)?;
                socket.watch(set, key, EventFlags::IN)?;
                Attempt::Connecting(socket, Vec::new())
            }
            Attempt::Connecting(socket, mut heard) => match socket.gather(&mut heard, BANNER_BYTES)? {
                false => Attempt::Connecting(socket, heard),
                true if heard != self.banner => return Err(Errno::PROTO),
                true => {
                    socket.say(&self.hello)?;
                    // Only one hello is out at a time, so that the peer cannot welcome a connection that we drop.
                    self.targets.iter_mut().for_each(|target| target.attempt = Attempt::Due(now + HEAD_START));
                    Attempt::Greeted(socket)
                }
            },
            Attempt::Greeted(socket) => {
                let mut answer = Vec::new();
                match socket.gather(&mut answer, 1)? {
                    false => Attempt::Greeted(socket),
                    true if answer == [WELCOME] => return Ok(Some(Progress::Open(socket, address))),
                    true => {
                        let cause = "it refused to connect, or has given up on this process";
                        return Ok(Some(Progress::Failed(Status::PeerLost.because(cause))));
                    }
                }
            }
        };
        self.targets[at].attempt = attempt;
        Ok(None)
    }

    fn explain(&self, patience: Duration) -> Error {
        let result = |Target { address, failure, .. }: &Target| match *failure {
            None => format!("{address}: no answer"),
            Some(Errno::PROTO) => format!("{address}: something else answers there"),
            Some(errno) => format!("{address}: {}", Error::system("connect", errno)),
        };
        let (time, results) = (patience.as_millis(), Vec::from_iter(self.targets.iter().map(result)).join("; "));
        Status::PeerLost.because(format!(
            "it did not connect within {time} ms (see connect_timeout_ms); it has ended or is stopped, or a firewall is in the way of TCP ({results})"
        ))
    }
}
