//! Further memory that the engines of a host share, for windows and collectives.
//!
//! The owner keeps the file on its *shelf*, and tells peers a *ticket* by its own means. A peer shows the ticket at the
//! owner's door, and the service thread answers with the file. So the owner may be computing, and nobody needs the
//! right to trace it.

use super::memory::{create_file, map_file, populate};
use super::passing::{discard_message, peek_with_file, process_if_same_user, send_with_file};
use super::socket::Dialler;
use super::spares::Temporary;
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::base::storage::MappedFile;
use crate::link::address::{Address, random};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// It stands where a greeting has the number of a `Pair`, and is no such number.
const REQUEST: &[u8] = b"file";
/// The byte of an answer. The first comes with the file.
const FOUND: u8 = 0;
const CLOSED: u8 = 1;
const ASK_AGAIN: u8 = 2;
/// A peer that cannot ask costs the owner this much.
const LONGEST_YIELDING: Duration = Duration::from_millis(10);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_micros(200);

/// Plain bytes that let a peer attach memory. The default is the ticket of no memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Ticket {
    number: u64,
    len: u64,
}

impl Ticket {
    pub(super) fn in_request(after_token: &[u8]) -> Option<Self> {
        Self::read_from_bytes(after_token.strip_prefix(REQUEST)?).ok()
    }
}

/// A mapping of shared memory. The memory lasts until the last process has dropped its mapping.
pub struct SharedMemory {
    mapped: MappedFile,
    ticket: Ticket,
    /// Only the owner has it, and only while the ticket is open.
    shelf: Option<Shelf>,
}

impl SharedMemory {
    fn map(file: &impl AsFd, ticket: Ticket) -> Result<Self> {
        Ok(Self { mapped: map_file(file, file_len(ticket.len as usize)?)?, ticket, shelf: None })
    }

    /// It starts at a page, and has the length that the owner asked for.
    #[inline]
    pub fn span(&self) -> Span {
        self.mapped.span().take(self.ticket.len as usize)
    }

    /// Allocates the pages of a range, so that a shortage is an error now, and not SIGBUS at their first use.
    pub fn populate(&self, range: Range<usize>) -> Result<()> {
        populate(self.mapped.span(), range)
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Leaves the core to the service thread until so many peers have asked for the memory, or for a short time. An owner
    /// that polled instead would keep each of them waiting for a time slice, where it is bound to one core.
    pub fn yield_to_peers(&self, peers: usize) {
        let (start, Some(shelf)) = (std::time::Instant::now(), &self.shelf) else { return };
        let is_awaited = || shelf.0.lock().get(&self.ticket()).is_some_and(|&(_, requests)| requests < peers);
        while is_awaited() && start.elapsed() < LONGEST_YIELDING {
            std::thread::yield_now();
        }
    }

    /// Frees the owner's file descriptor. No further peer can attach, and those that have keep their mappings.
    pub fn close_ticket(&mut self) {
        self.shelf.take().and_then(|shelf| shelf.0.lock().remove(&self.ticket));
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        self.close_ticket();
    }
}

/// A file is whole pages, and at least one, because nothing shorter can be mapped.
fn file_len(len: usize) -> Result<usize> {
    let pages = len.max(1).checked_next_multiple_of(rustix::param::page_size());
    let too_long = || Status::NoMemory.because(format!("cannot share {len} bytes of memory"));
    pages.filter(|&len| isize::try_from(len).is_ok()).ok_or_else(too_long)
}

/// The files of an engine's open tickets, and how often each has been asked for.
#[derive(Clone, Default)]
pub struct Shelf(Arc<Mutex<HashMap<Ticket, (OwnedFd, usize)>>>);

impl Shelf {
    /// The memory is zeroed and sparse, and its ticket is open.
    pub fn create(&self, len: usize) -> Result<SharedMemory> {
        let (file, ticket) =
            (create_file(file_len(len)?)?, Ticket { number: u64::from_le_bytes(random()?), len: len as u64 });
        let mut memory = SharedMemory::map(&file, ticket)?;
        self.0.lock().insert(ticket, (file, 0));
        memory.shelf = Some(self.clone());
        Ok(memory)
    }

    /// Answers a request without waiting. A caller that cannot be answered has gone.
    pub(super) fn hand_over(&self, ticket: &Ticket, caller: &impl AsFd) {
        discard_message(caller);
        let answer = |byte: u8, file| send_with_file(caller, [&[byte]], file);
        let _ = match self.0.lock().get_mut(ticket) {
            // It fails while the user has too many descriptors in flight.
            Some((file, requests)) => {
                *requests += 1;
                answer(FOUND, Some(OwnedFd::as_fd(file))).or_else(|_| answer(ASK_AGAIN, None))
            }
            None => answer(CLOSED, None),
        };
    }
}

/// Maps the owner's memory. It waits for the owner's service thread, and so must be called outside the gate.
pub fn attach(dialler: &Dialler, owner: &Address, ticket: &Ticket) -> Result<SharedMemory> {
    loop {
        match request(dialler, owner, ticket) {
            Ok((FOUND, Some(file))) => return SharedMemory::map(&file, *ticket),
            Ok((ASK_AGAIN, _)) | Err(Errno::AGAIN | Errno::TOOMANYREFS) => std::thread::sleep(PAUSE_BETWEEN_TRIES),
            Ok(_) => return Err(Status::Invalid.because("it holds no shared memory under that ticket")),
            Err(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => {
                return Err(Status::PeerLost.because("it has ended"));
            }
            Err(errno) => return Err(Error::system("ask for its shared memory", errno)),
        }
    }
}

fn request(dialler: &Dialler, owner: &Address, ticket: &Ticket) -> rustix::io::Result<(u8, Option<Temporary>)> {
    let socket = dialler.connect(owner.id)?;
    // Another user may have taken the name of an owner that has ended.
    process_if_same_user(&socket).ok_or(Errno::CONNREFUSED)?;
    send_with_file(&socket, [&owner.token, REQUEST, ticket.as_bytes()], None)?;
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::IN)], None))?;
    let mut answer = [0];
    match dialler.spares.with_room(0, || peek_with_file(&socket, &mut answer))? {
        (0, _) => Err(Errno::CONNRESET),
        (_, file) => Ok((answer[0], file.map(|file| dialler.spares.adopt(file)))),
    }
}
