//! Reaching the door and the bell of an engine in another network namespace.
//!
//! Each engine has a *relay*: a pair of sockets, of which it reads one and gives the other to all such peers. A message
//! on it rings the bell, and one that carries a socket is a call at the door.
//!
//! To exchange relays, two engines need a socket with a name in a common directory. An engine has that name only while
//! it seeks a peer that it has added, which is for a moment at the start of a job, so a kill leaves nothing behind.
//! Each engine takes its name before it looks for the other's, so at least one finds the other. That one sends an
//! *introduction* with its relay, and the other answers with its own.

use super::passing::{SOCKET_FLAGS, process_if_same_user, send_with_file};
use super::spares::{Spares, Temporary};
use crate::base::error::{Error, Result};
use crate::link::address::Address;
use crate::link::directories::Directories;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// It stands where a greeting has the number of a `Pair`, and is no such number.
const INTRODUCTION: &[u8] = b"meet";
const NAME_PREFIX: &str = "ferrule-";
/// A younger socket that refuses a call may be about to listen.
const AGE_OF_A_LEFTOVER: Duration = Duration::from_secs(10);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Introduction {
    id: u64,
    token: [u8; 16],
    wants_answer: u8,
}

impl Introduction {
    pub fn decode(after_token: &[u8]) -> Option<Self> {
        Self::read_from_bytes(after_token.strip_prefix(INTRODUCTION)?).ok()
    }
}

/// The sending end of a peer's relay.
#[derive(Clone)]
pub struct Relay(Arc<Temporary>);

impl Relay {
    pub fn connect(&self, spares: &Arc<Spares>) -> rustix::io::Result<Temporary> {
        let (ours, theirs) = spares.with_room(0, socket_pair)?;
        let (ours, theirs) = (spares.adopt(ours), spares.adopt(theirs));
        send_with_file(&self.0, [&[0]], Some(theirs.as_fd())).map(|_| ours)
    }

    pub fn ring(&self) -> rustix::io::Result<usize> {
        send_with_file(&self.0, [&[0]], None)
    }

    pub fn is_closed(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
    }
}

/// A listening socket in a directory. The name goes when it is dropped.
struct NamedSocket {
    socket: Arc<OwnedFd>,
    path: PathBuf,
}

impl Drop for NamedSocket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

struct Search {
    address: Address,
    rounds: u32,
    is_introduced: bool,
}

#[derive(Default)]
struct State {
    /// A peer that was sought in vain has `None`.
    relays: HashMap<u64, Option<Relay>>,
    searches: HashMap<u64, Search>,
    /// The ids and tokens of the peers whose introductions could not be answered yet.
    unanswered: Vec<(u64, [u8; 16])>,
    names: [Option<NamedSocket>; 2],
    is_swept: [bool; 2],
}

impl State {
    fn drop_needless_names(&mut self) {
        if self.searches.is_empty() {
            self.names = Default::default();
        }
    }
}

pub struct OtherNamespaces {
    own: Address,
    directories: Directories,
    /// The sending end of this engine's relay.
    relay: OwnedFd,
    spares: Arc<Spares>,
    state: Mutex<State>,
}

impl OtherNamespaces {
    /// Also gives the end of the relay that the listener reads.
    pub fn new(own: &Address, directories: Directories, spares: Arc<Spares>) -> rustix::io::Result<(Self, OwnedFd)> {
        let (relay, reading_end) = socket_pair()?;
        Ok((Self { own: own.clone(), directories, relay, spares, state: Mutex::default() }, reading_end))
    }

    /// It is `None` for an engine that is not known to be in another namespace, and `AGAIN` for one that is sought.
    pub fn relay_to(&self, id: u64) -> Option<rustix::io::Result<Relay>> {
        let state = self.state.lock();
        let known = state.relays.get(&id).map(|relay| relay.clone().ok_or(Errno::CONNREFUSED));
        known.or_else(|| state.searches.contains_key(&id).then_some(Err(Errno::AGAIN)))
    }

    /// Whether `seek_again` has anything to do.
    pub fn is_seeking(&self) -> bool {
        let state = self.state.lock();
        !state.searches.is_empty() || !state.unanswered.is_empty()
    }

    #[cfg(test)]
    pub fn own_relay(&self) -> &OwnedFd {
        &self.relay
    }

    pub fn named_sockets(&self) -> Vec<Arc<OwnedFd>> {
        self.state.lock().names.iter().flatten().map(|name| name.socket.clone()).collect()
    }

    /// Starts to seek a peer that is being added. Returns whether the listener has a new socket to watch.
    pub fn seek(&self, peer: &Address) -> Result<bool> {
        let mut state = self.state.lock();
        if state.relays.get(&peer.id).is_some_and(Option::is_some) || state.searches.contains_key(&peer.id) {
            return Ok(false);
        }
        let mut outcome = Ok(false);
        for (at, directory) in self.common_with(peer) {
            outcome = self
                .take_name(&mut state, at, directory)
                .map_err(|errno| Error::system(&format!("make a socket in {} to meet it", directory.display()), errno));
            if outcome.is_ok() {
                let mut search = Search { address: peer.clone(), rounds: 0, is_introduced: false };
                self.look_for(&mut search);
                state.relays.remove(&peer.id);
                state.searches.insert(peer.id, search);
                break;
            }
        }
        outcome
    }

    /// Looks again for those that are sought, and gives the peers that have now had `most_rounds` in vain.
    pub fn seek_again(&self, most_rounds: u32) -> Vec<Address> {
        let mut state = self.state.lock();
        self.answer(&mut state);
        for search in state.searches.values_mut() {
            search.rounds += 1;
            self.look_for(search);
        }
        let ended = state.searches.extract_if(|_, search| search.rounds > most_rounds);
        let missing = Vec::from_iter(ended.map(|(_, search)| search.address));
        state.relays.extend(missing.iter().map(|peer| (peer.id, None)));
        state.drop_needless_names();
        missing
    }

    /// Keeps a peer's relay, and answers with ours.
    pub fn meet(&self, Introduction { id, token, wants_answer }: Introduction, relay: Temporary) {
        let mut state = self.state.lock();
        state.searches.remove(&id);
        state.drop_needless_names();
        state.relays.insert(id, Some(Relay(Arc::new(relay))));
        state.unanswered.extend((wants_answer != 0).then_some((id, token)));
        self.answer(&mut state);
    }

    /// An answer fails while the peer's relay is full, or the user has too many descriptors in flight.
    fn answer(&self, State { unanswered, relays, .. }: &mut State) {
        unanswered.retain(|(id, token)| {
            let Some(Some(relay)) = relays.get(id) else { return false };
            let outcome = relay.connect(&self.spares).and_then(|door| self.introduce(&door, token, false));
            outcome.is_err() && !relay.is_closed()
        });
    }

    fn common_with(&self, peer: &Address) -> impl Iterator<Item = (usize, &Path)> {
        let is_common = self.own.place.common_directories(&peer.place);
        (0..2).filter(move |&at| is_common[at]).filter_map(|at| Some((at, &*self.directories[at].as_ref()?.path)))
    }

    /// Returns whether the name is new.
    fn take_name(&self, state: &mut State, at: usize, directory: &Path) -> rustix::io::Result<bool> {
        if state.names[at].is_some() {
            return Ok(false);
        }
        if !std::mem::replace(&mut state.is_swept[at], true) {
            self.sweep(directory);
        }
        let (socket, path) = (open_socket()?, name_in(directory, self.own.id));
        net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
        let name = NamedSocket { socket: Arc::new(socket), path };
        net::listen(&name.socket, i32::MAX)?;
        state.names[at] = Some(name);
        Ok(true)
    }

    /// Removes the names of engines that were killed while they sought a peer.
    fn sweep(&self, directory: &Path) {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let is_old = |time: std::time::SystemTime| time.elapsed().is_ok_and(|age| age > AGE_OF_A_LEFTOVER);
            let is_ours = |id: &str| id.len() == 16 && u64::from_str_radix(id, 16).is_ok();
            if entry.file_name().to_str().and_then(|name| name.strip_prefix(NAME_PREFIX)).is_some_and(is_ours)
                && entry.metadata().is_ok_and(|file| file.file_type().is_socket() && file.modified().is_ok_and(is_old))
                && self.connect(&entry.path()).is_err_and(|errno| errno == Errno::CONNREFUSED)
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    fn look_for(&self, search: &mut Search) {
        let peer = &search.address;
        let is_introduced = |(_, directory)| {
            self.connect(&name_in(directory, peer.id)).is_ok_and(|door| {
                process_if_same_user(&door).is_some() && self.introduce(&door, &peer.token, true).is_ok()
            })
        };
        // It is not repeated. If the peer drops its name with ours unread, it has not added us, and will find our name.
        search.is_introduced = search.is_introduced || self.common_with(peer).any(is_introduced);
    }

    fn connect(&self, path: &Path) -> rustix::io::Result<Temporary> {
        let socket = self.spares.adopt(self.spares.with_room(0, open_socket)?);
        net::connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
    }

    fn introduce(&self, door: &Temporary, token: &[u8], wants_answer: bool) -> rustix::io::Result<usize> {
        let introduction = Introduction { id: self.own.id, token: self.own.token, wants_answer: wants_answer.into() };
        send_with_file(door, [token, INTRODUCTION, introduction.as_bytes()], Some(self.relay.as_fd()))
    }
}

fn name_in(directory: &Path, id: u64) -> PathBuf {
    directory.join(format!("{NAME_PREFIX}{id:016x}"))
}

fn open_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)
}

fn socket_pair() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)
}
