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
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::listen;
use std::hash::Hasher;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const LONGEST_ADDRESS: usize = 8192;
/// The likeliest host has this long before the others are tried too, unless it fails sooner.
const HEAD_START: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_millis(10);
/// These errors say that this process or its host has run out of something.
const SHORTAGES: [Errno; 4] = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS];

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

/// It keeps no caller, so that strangers can neither hold up others nor take the application's descriptors.
fn serve(socket: &Socket, answer: &[u8]) {
    loop {
        let mut watched = [PollFd::new(socket, PollFlags::IN)];
        let _ = poll(&mut watched, None);
        if watched[0].revents().intersects(PollFlags::HUP | PollFlags::NVAL) {
            return;
        }
        match socket.accept() {
            Ok(caller) if caller.say(answer).is_ok() => caller.close_gently(),
            Err(errno) if SHORTAGES.contains(&errno) => std::thread::sleep(PAUSE),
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
            // The second read finds the end of the answer.
            Self::Reading(socket, heard) => {
                match socket.gather(heard, LONGEST_ADDRESS).and_then(|_| socket.gather(heard, LONGEST_ADDRESS)) {
                    Ok(false) => {}
                    Ok(true) | Err(Errno::PIPE) => {
                        let address = Address::decode(&cipher(std::mem::take(heard), peer.token)).ok();
                        return address.filter(|address| address.id == { peer.id }).map(Some).ok_or(Errno::PROTO);
                    }
                    Err(errno) => return Err(errno),
                }
            }
            Self::Failed(_) => {}
        }
        Ok(None)
    }

    fn shortage(&self, at: SocketAddr) -> Option<Errno> {
        match *self {
            Self::Failed(errno) if SHORTAGES.contains(&errno) => Some(errno),
            // The ports have run out. With IPv6 it more likely means that this host has no such address.
            Self::Failed(errno @ Errno::ADDRNOTAVAIL) if at.is_ipv4() => Some(errno),
            _ => None,
        }
    }

    fn describe(&self, at: SocketAddr) -> String {
        match *self {
            Self::Failed(Errno::PROTO) => format!("{at}: something else answers there"),
            Self::Failed(errno) => format!("{at}: {}", Error::system("connect", errno)),
            _ => format!("{at}: no answer"),
        }
    }
}

/// One question to a directory, by each of its hosts.
pub struct Enquiry {
    peer: ShortAddress,
    attempts: Vec<(SocketAddr, Attempt)>,
    began: Instant,
    /// It is set once all hosts are being tried, however rarely the caller comes back.
    deadline: Option<Instant>,
}

impl Enquiry {
    pub fn new(peer: ShortAddress) -> Self {
        let attempts = peer.directory().into_iter().map(|at| (at, Attempt::Untried)).collect();
        Self { peer, attempts, began: Instant::now(), deadline: None }
    }

    /// Its status is `Unreachable` unless this process was short of something, which says nothing about the peer.
    fn failure(&self) -> Error {
        if let Some(errno) = self.attempts.iter().find_map(|(at, attempt)| attempt.shortage(*at)) {
            return Error::system(&format!("ask for the address of {}", self.peer), errno);
        }
        let results = Vec::from_iter(self.attempts.iter().map(|(at, attempt)| attempt.describe(*at))).join("; ");
        Status::Unreachable.because(format!(
            "cannot get the address of {}: it has ended or is stopped, or TCP does not reach it \
             (see tcp_if_include, tcp_ports and connect_timeout_ms): {results}",
            self.peer
        ))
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

    /// Gives `None` until the peer has answered, or all of its hosts have failed or stayed silent. It never blocks.
    pub fn pursue(&mut self, enquiry: &mut Enquiry) -> Option<Result<Address>> {
        let has_failed = |(_, attempt): &(_, Attempt)| matches!(attempt, Attempt::Failed(_));
        let (now, Enquiry { peer, attempts, began, deadline }) = (Instant::now(), &mut *enquiry);
        if now >= *began + HEAD_START || attempts.get(self.likeliest).is_none_or(has_failed) {
            deadline.get_or_insert(now + self.patience);
        }
        for (place, (at, attempt)) in attempts.iter_mut().enumerate() {
            match if deadline.is_some() || place == self.likeliest { attempt.advance(*at, peer) } else { Ok(None) } {
                Ok(None) => {}
                Ok(Some(address)) => {
                    self.likeliest = place;
                    return Some(Ok(address));
                }
                Err(errno) => *attempt = Attempt::Failed(errno),
            }
        }
        let is_over = attempts.iter().all(has_failed) || deadline.is_some_and(|deadline| now >= deadline);
        is_over.then(|| Err(enquiry.failure()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Settings;
    use crate::link::address::tests::example;
    use std::io::Read;

    impl Enquirer {
        fn ask(&mut self, peer: &ShortAddress) -> Result<Address> {
            let mut enquiry = Enquiry::new(*peer);
            std::iter::repeat_with(|| self.pursue(&mut enquiry)).flatten().next().unwrap()
        }
    }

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

        // Callers that never hang up hold nothing, so each is answered to the end.
        let mut strangers = [(); 100].map(|()| std::net::TcpStream::connect(&short.directory()[..]).unwrap());
        assert!(strangers.iter_mut().rev().all(|each| each.read_to_end(&mut Vec::new()).unwrap() == heard.len()));
        assert_eq!(enquirer.ask(&short).unwrap(), own);

        drop((directory, strangers));
        assert!(enquirer.ask(&short).unwrap_err().to_string().starts_with("cannot get the address of process 6 on"));
    }
}
