//! Learning from the kernel that a peer has ended, with no descriptor for each peer and no polling.
//!
//! Each engine has a robust futex in its mailbox. The kernel marks that word when the thread that holds it ends, in
//! whatever way, and wakes one waiter. Peers wait for the words of all their peers at once, with `futex_waitv`.
#![allow(unsafe_code)]

use super::mailbox::{Mailbox, waiting_for};
use crate::base::settings::is_under_valgrind;
use crate::base::thread;
use crate::base::ticker::Ticker;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::thread::futex::{self, ClockId, Flags, OWNER_DIED, WAITERS, WaitFlags, WaitvFlags};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::JoinHandle;

/// `futex_waitv` takes 128 words, and one is the watcher's own.
const PEERS_PER_THREAD: usize = 127;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// The owner has no robust futex, or not yet.
    Unknown,
    Alive,
    Ended,
}

impl Life {
    #[inline]
    pub fn of(mailbox: &Mailbox) -> Self {
        match mailbox.life().load(Acquire) {
            0 => Self::Unknown,
            word if word & OWNER_DIED != 0 => Self::Ended,
            _ => Self::Alive,
        }
    }
}

/// The kernel's `robust_list_head`, followed by the list's only entry.
#[repr(C)]
struct RobustList {
    first: *const usize,
    futex_offset: isize,
    pending: usize,
    entry: usize,
}

const HEAD_BYTES: usize = std::mem::offset_of!(RobustList, entry);

/// Shows peers that this engine lives, until it is dropped or its thread ends.
pub struct Lifeline {
    mailbox: Mailbox,
    _list: Box<RobustList>,
}

impl Lifeline {
    /// This replaces the C library's robust list for the calling thread, which must therefore not use robust mutexes.
    pub fn hold(mailbox: Mailbox) -> Self {
        let mut list = Box::new(RobustList { first: std::ptr::null(), futex_offset: 0, pending: 0, entry: 0 });
        (list.first, list.entry) = (&raw const list.entry, (&raw const *list).addr());
        list.futex_offset = mailbox.life().as_ptr().addr().wrapping_sub(list.first.addr()) as isize;
        // SAFETY: the list and the word last until `drop` has taken the list away again.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, HEAD_BYTES) } == 0 {
            mailbox.life().store(rustix::thread::gettid().as_raw_pid() as u32 | WAITERS, Release);
        }
        Self { mailbox, _list: list }
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.mailbox.life().store(OWNER_DIED, Release);
        wake_watchers(&self.mailbox);
        // SAFETY: the kernel takes NULL for no list. The raw pointer in the list has kept it on its thread.
        unsafe { libc::syscall(libc::SYS_set_robust_list, 0usize, HEAD_BYTES) };
    }
}

fn wake_watchers(mailbox: &Mailbox) {
    // It fails only for a word that is not mapped.
    let _ = futex::wake(mailbox.life(), Flags::empty(), i32::MAX as u32);
}

/// What one watching thread is to do.
#[derive(Default)]
struct Orders {
    /// The peers to watch. `None` ends the thread.
    peers: Mutex<Option<Vec<Mailbox>>>,
    version: AtomicU32,
    has_failed: AtomicBool,
}

impl Orders {
    fn set(&self, peers: Option<Vec<Mailbox>>) {
        *self.peers.lock() = peers;
        self.version.fetch_add(1, Release);
        let _ = futex::wake(&self.version, Flags::PRIVATE, 1);
    }

    fn follow(&self, ticker: &Ticker) {
        loop {
            let version = self.version.load(Acquire);
            let Some(peers) = self.peers.lock().clone() else { return };
            // If a peer has already died, its word differs from this value, so the wait ends at once.
            let alive =
                |peer: &Mailbox| waiting_for(peer.life(), peer.life().load(Relaxed) & !OWNER_DIED, WaitFlags::SIZE_U32);
            let own = waiting_for(&self.version, version, WaitFlags::SIZE_U32 | WaitFlags::PRIVATE);
            let waits: Vec<_> = peers.iter().map(alive).chain([own]).collect();
            let outcome = futex::waitv(&waits, WaitvFlags::empty(), None, ClockId::Monotonic);
            if outcome.is_err_and(|errno| errno != Errno::AGAIN && errno != Errno::INTR) {
                self.has_failed.store(true, Release);
                return ticker.arm();
            }
            // The kernel wakes only one of a dead peer's watchers, so this one wakes the others.
            if peers.into_iter().filter(|peer| Life::of(peer) == Life::Ended).inspect(wake_watchers).count() > 0 {
                ticker.arm();
                // The thread waits for the new list that follows the tick. So at the end of a job it wakes once, and
                // not once for each peer.
                let _ = futex::wait(&self.version, Flags::PRIVATE, version, None);
            }
        }
    }
}

/// Threads that sleep until one of the peers ends, and then start the ticker.
pub struct Watcher {
    ticker: Arc<Ticker>,
    threads: Vec<(Arc<Orders>, JoinHandle<()>)>,
    is_possible: bool,
}

impl Watcher {
    pub fn new(ticker: Arc<Ticker>) -> Self {
        // valgrind does not know `futex_waitv`, and says so at length.
        Self { ticker, threads: Vec::new(), is_possible: !is_under_valgrind("core") }
    }

    /// Whether the threads can wait for deaths. Before Linux 5.16 they cannot, and the peers' words must be polled.
    pub fn works(&self) -> bool {
        self.is_possible && !self.threads.iter().any(|(orders, _)| orders.has_failed.load(Acquire))
    }

    /// Replaces the list of watched peers. None of them may be `Life::Unknown`.
    pub fn watch(&mut self, peers: &[Mailbox]) {
        while self.works() && self.threads.len() * PEERS_PER_THREAD < peers.len() {
            let orders = Arc::new(Orders { peers: Mutex::new(Some(Vec::new())), ..Orders::default() });
            let (theirs, ticker) = (orders.clone(), self.ticker.clone());
            match thread::spawn("ferrule-peers", move || theirs.follow(&ticker)) {
                Ok(thread) => self.threads.push((orders, thread)),
                Err(_) => self.is_possible = false,
            }
        }
        let mut shares = peers.chunks(PEERS_PER_THREAD);
        self.threads.iter().for_each(|(orders, _)| orders.set(Some(shares.next().unwrap_or_default().to_vec())));
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        for (orders, thread) in self.threads.drain(..) {
            orders.set(None);
            let _ = thread.join();
        }
    }
}
