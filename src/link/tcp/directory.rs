//! The directory, at which an engine gives its whole address to those who have its short one.
//!
//! It writes the address to every caller, enciphered with the token, and reads nothing. So the token never travels,
//! and a stranger learns nothing.

use super::config::Config;
use super::door::Door;
use super::routes::{Routes, megabits};
use super::socket::Socket;
use crate::base::error::{Error, Result, Status};
use crate::base::thread;
use crate::device::verbs::host::ip_addresses;
use crate::link::address::Address;
use crate::link::short::ShortAddress;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, listen, shutdown};
use std::hash::Hasher;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const LONGEST_ADDRESS: usize = 8192;
/// The likeliest host has this long before the others are tried too, unless it fails sooner.
const HEAD_START: Duration = Duration::from_millis(50);
/// Further callers wait in the kernel's queue, so that strangers cannot take the application's descriptors.
const MOST_CALLERS: usize = 32;
/// While there are that many, a caller has this long to take its answer.
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(10);

/// Enciphers or deciphers, with SipHash in counter mode. A token only ever enciphers one text.
fn cipher(mut bytes: Vec<u8>, token: [u8; 16]) -> Vec<u8> {
    let [low, high]: [u64; 2] = zerocopy::transmute!(token);
    for (block, number) in bytes.chunks_mut(8).zip(0u64..) {
        // Its successor in the standard library has no keys, and may change from one release to the next.
        #[allow(deprecated)]
        let mut hasher = std::hash::SipHasher::new_with_keys(low, high);
        hasher.write_u64(number);
        block.iter_mut().zip(hasher.finish().to_le_bytes()).for_each(|(byte, mask)| *byte ^= mask);
    }
    bytes
}

pub struct Directory {
    socket: Arc<Socket>,
    thread: Option<JoinHandle<()>>,
}

impl Directory {
    /// Also gives the engine's short address. Unless `is_public`, only this network namespace reaches the directory.
    pub fn open(config: &Config, own: &Address, is_public: bool) -> Result<(Self, ShortAddress)> {
        let published = Routes::new(0, ip_addresses(), config, megabits).listing(0).addresses;
        let hosts = Vec::from_iter(published.iter().filter(|_| is_public).map(|each| each.ip().to_canonical()));
        let door = Door::bind(&config.ports, hosts.is_empty(), !own.id)?;
        let short = ShortAddress::new(own, door.port, &hosts);
        let socket = Arc::new(door.into_socket());
        listen(&socket, i32::MAX).map_err(|errno| Error::system("listen on a TCP port", errno))?;
        let (served, answer) = (socket.clone(), cipher(own.encode(), own.token));
        let thread = thread::spawn("ferrule-address", move || serve(&served, &answer))
            .map_err(|error| Status::System.because(format!("cannot start a thread: {error}")))?;
        Ok((Self { socket, thread: Some(thread) }, short))
    }
}

/// Dropping a socket resets it, which could destroy the answer. So it is the caller who hangs up.
fn serve(socket: &Socket, answer: &[u8]) {
    let mut callers: Vec<(Socket, Instant)> = Vec::new();
    loop {
        let is_full = callers.len() == MOST_CALLERS;
        let mut watched = Vec::from_iter(callers.iter().map(|(caller, _)| PollFd::new(caller, PollFlags::IN)));
        watched.push(PollFd::new(socket, if is_full { PollFlags::empty() } else { PollFlags::IN }));
        let _ = poll(&mut watched, Timespec::try_from(PAUSE).ok().filter(|_| is_full).as_ref());
        let mut events = Vec::from_iter(watched.iter().map(PollFd::revents));
        let own = events.pop().expect("the directory's socket is the last");
        if own.intersects(PollFlags::HUP | PollFlags::NVAL) {
            return;
        }
        let mut events = events.into_iter();
        callers.retain(|(_, since)| {
            events.next().is_some_and(|events| events.is_empty()) && !(is_full && since.elapsed() > PATIENCE_WHEN_FULL)
        });
        match own.contains(PollFlags::IN).then(|| socket.accept()) {
            Some(Ok(caller)) if caller.say(answer).and_then(|()| shutdown(&caller, Shutdown::Write)).is_ok() => {
                callers.push((caller, Instant::now()));
            }
            Some(Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => std::thread::sleep(PAUSE),
            _ => {}
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        self.socket.shut();
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

enum Attempt {
    Untried,
    Reading(Socket, Vec<u8>),
    Failed(Errno),
}

impl Attempt {
    fn advance(&mut self, at: SocketAddr, peer: &ShortAddress) -> rustix::io::Result<Option<Address>> {
        match self {
            Self::Untried => *self = Self::Reading(Socket::connect(at)?, Vec::new()),
            Self::Reading(socket, heard) => match socket.gather(heard, LONGEST_ADDRESS) {
                Ok(false) => {}
                Ok(true) | Err(Errno::PIPE) => {
                    let address = Address::decode(&cipher(std::mem::take(heard), peer.token)).ok();
                    return address.filter(|address| address.id == { peer.id }).map(Some).ok_or(Errno::PROTO);
                }
                Err(errno) => return Err(errno),
            },
            Self::Failed(_) => {}
        }
        Ok(None)
    }

    fn describe(&self, at: SocketAddr) -> String {
        match *self {
            Self::Failed(Errno::PROTO) => format!("{at}: something else answers there"),
            Self::Failed(errno) => format!("{at}: {}", Error::system("connect", errno)),
            _ => format!("{at}: no answer"),
        }
    }
}

/// Asks other engines' directories.
pub struct Enquirer {
    patience: Duration,
    /// The place in a short address of the host that answered last. The hosts of a cluster list their networks alike.
    likeliest: usize,
}

impl Enquirer {
    pub fn new(config: &Config) -> Self {
        Self { patience: config.connect_time, likeliest: 0 }
    }

    /// Blocks until the peer has answered, or all of its hosts have failed or stayed silent.
    pub fn ask(&mut self, peer: &ShortAddress) -> Result<Address> {
        let mut attempts = Vec::from_iter(peer.directory().into_iter().map(|at| (at, Attempt::Untried)));
        let has_failed = |(_, attempt): &(_, Attempt)| matches!(attempt, Attempt::Failed(_));
        let began = Instant::now();
        while !attempts.iter().all(has_failed) && began.elapsed() < self.patience {
            let tries_all = began.elapsed() >= HEAD_START || attempts.get(self.likeliest).is_none_or(has_failed);
            for (place, (at, attempt)) in attempts.iter_mut().enumerate() {
                match if tries_all || place == self.likeliest { attempt.advance(*at, peer) } else { Ok(None) } {
                    Ok(None) => {}
                    Ok(Some(address)) => {
                        self.likeliest = place;
                        return Ok(address);
                    }
                    Err(errno) => *attempt = Attempt::Failed(errno),
                }
            }
            let mut watched = Vec::from_iter(attempts.iter().filter_map(|(_, attempt)| match attempt {
                Attempt::Reading(socket, _) => Some(PollFd::new(socket, PollFlags::IN)),
                _ => None,
            }));
            if !watched.is_empty() {
                // After a signal the loop only comes round early.
                let _ = poll(&mut watched, Timespec::try_from(HEAD_START).ok().as_ref());
            }
        }
        let results = Vec::from_iter(attempts.iter().map(|(at, attempt)| attempt.describe(*at))).join("; ");
        Err(Status::Unreachable.because(format!(
            "cannot get the address of {peer}: it has ended or is stopped, or TCP does not reach it \
             (see tcp_if_include, tcp_ports and connect_timeout_ms): {results}"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Settings;
    use crate::link::address::tests::example;
    use std::io::Read;

    #[test]
    fn a_directory_gives_the_whole_address_to_those_who_have_the_token_until_it_closes() {
        let config = Config::read(&Settings::default()).unwrap();
        let own = Address { listing: vec![7; 3000].into(), ..example(1) };
        let ((directory, short), mut enquirer) =
            (Directory::open(&config, &own, false).unwrap(), Enquirer::new(&config));
        assert_eq!(enquirer.ask(&short).unwrap(), own);

        let (mut heard, mut stranger) = (Vec::new(), short);
        std::net::TcpStream::connect(&short.directory()[..]).unwrap().read_to_end(&mut heard).unwrap();
        assert!(heard.len() > 3000 && !heard.windows(8).any(|run| run == [7; 8] || run == &own.token[..8]));
        stranger.token[0] ^= 1;
        assert!(enquirer.ask(&stranger).unwrap_err().to_string().contains("something else answers there"));

        let strangers = [(); MOST_CALLERS + 3].map(|()| std::net::TcpStream::connect(&short.directory()[..]).unwrap());
        assert_eq!(enquirer.ask(&short).unwrap(), own);

        drop((directory, strangers));
        assert!(enquirer.ask(&short).unwrap_err().to_string().starts_with("cannot get the address of process 6 on"));
    }
}
