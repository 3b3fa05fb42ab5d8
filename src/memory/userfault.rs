//! Releases as the kernel reports them through userfaultfd, whoever made the system call.
//!
//! Mappings are registered for write protection, which is never turned on, so no fault of the application's is trapped.
//! They are registered whole, so none is split. A thread that releases watched memory waits until the watcher has
//! read the event, so the watcher lasts as long as the process, and neither allocates nor takes a lock.
#![allow(unsafe_code)]

use super::Watcher;
use super::mappings::Mappings;
use super::releases::{Reader, Releases};
use super::threads::Threads;
use crate::base::thread;
use crate::base::ticker::Ticker;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, munmap, userfaultfd};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// Lets a process without privileges have one.
const USER_MODE_ONLY: u32 = 1;
const API_VERSION: u64 = 0xaa;
/// Write protection, and events for remap, remove and unmap.
const FEATURES: u64 = 1 | 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;
const EVENT_REMAP: u8 = 0x14;
const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
const UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 1);
const WRITE_PROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 6);

struct Watch {
    file: OwnedFd,
    releases: Releases,
    /// Set from before events are read until they are in `releases`.
    is_reading: AtomicBool,
    /// A watched page that nobody uses.
    spare_page: usize,
}

pub struct Userfault {
    watch: &'static Watch,
    reader: Reader,
    mappings: Mappings,
    /// It is `None` once memory has been watched while the application had several threads. That memory may be a
    /// thread's stack, which glibc can unmap from a thread that it no longer counts.
    threads: Option<Threads>,
}

/// The watch and the process that it belongs to, as a forked child inherits neither the thread nor the watch.
static CURRENT: Mutex<Option<(u32, Option<&'static Watch>)>> = Mutex::new(None);

/// Tries userfaultfd, and leaves no thread or file behind.
pub fn kernel_reports_releases() -> bool {
    Watch::open().map(Watch::close).is_some()
}

impl Userfault {
    pub fn of_this_process(ticker: Arc<Ticker>) -> Option<Self> {
        let (mut current, pid) = (CURRENT.lock(), std::process::id());
        current.take_if(|(owner, _)| *owner != pid);
        let watch = current.get_or_insert_with(|| (pid, Watch::start())).1?;
        let mut reader = watch.releases.only_reader()?;
        reader.set_ticker(Some(ticker));
        Some(Self { watch, reader, mappings: Mappings::default(), threads: Threads::find() })
    }
}

impl Watch {
    fn open() -> Option<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        let page = rustix::param::page_size();
        // SAFETY: the file is used only as described above, and the mapping is new.
        let (file, spare_page) = unsafe {
            let file = userfaultfd(flags | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY));
            let file = file.or_else(|_| userfaultfd(flags)).ok()?;
            (file, mmap_anonymous(std::ptr::null_mut(), page, ProtFlags::READ, MapFlags::PRIVATE).ok()?.addr())
        };
        let watch = Self { file, releases: Releases::new(), is_reading: AtomicBool::new(false), spare_page };
        let works = watch.control(API, [API_VERSION, FEATURES, 0, 0])
            && watch.register(spare_page..spare_page + page)
            && watch.nothing_is_in_flight();
        if works {
            return Some(watch);
        }
        watch.close();
        None
    }

    /// Ends a watch whose thread was never started.
    fn close(self) {
        let page = rustix::param::page_size();
        // Unmapping a watched page would wait for a reader. Closing does not end the watch if a fork has shared the file.
        self.control(UNREGISTER, [self.spare_page as u64, page as u64, 0, 0]);
        // SAFETY: nothing else knows of the page.
        let _ = unsafe { munmap(std::ptr::without_provenance_mut(self.spare_page), page) };
    }

    fn start() -> Option<&'static Self> {
        let watch: &'static Self = Box::leak(Box::new(Self::open()?));
        // A new thread frees memory as it starts, so nothing more is watched until it is in its loop.
        let started: &'static AtomicBool = Box::leak(Box::default());
        thread::spawn("ferrule-watch", || {
            started.store(true, SeqCst);
            watch.read_events()
        })
        .ok()?;
        while !started.load(SeqCst) {
            std::thread::yield_now();
        }
        Some(watch)
    }

    fn control(&self, request: libc::Ioctl, mut argument: [u64; 4]) -> bool {
        // SAFETY: the argument is at least as long as any of the requests says.
        unsafe { libc::ioctl(self.file.as_raw_fd(), request, argument.as_mut_ptr()) == 0 }
    }

    fn register(&self, mappings: Range<usize>) -> bool {
        self.control(REGISTER, [mappings.start as u64, mappings.len() as u64, MODE_WRITE_PROTECT, 0])
    }

    /// An event comes after its addresses can be reused. Until it has been read, the kernel refuses this request.
    fn nothing_is_in_flight(&self) -> bool {
        self.control(WRITE_PROTECT, [self.spare_page as u64, rustix::param::page_size() as u64, 0, 0])
    }

    fn read_events(&self) {
        loop {
            let _ = poll(&mut [PollFd::new(&self.file, PollFlags::IN)], None);
            self.is_reading.store(true, SeqCst);
            let mut event = [0u8; 32];
            loop {
                match rustix::io::read(&self.file, &mut event) {
                    Ok(32) => self.releases.report(released_by(&event)),
                    Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => break,
                    // The application has closed the file. `is_reading` stays set, so nothing is a hit from now on.
                    _ => return,
                }
            }
            self.is_reading.store(false, SeqCst);
        }
    }
}

fn released_by(event: &[u8; 32]) -> Range<usize> {
    let word = |at: usize| usize::from_ne_bytes(std::array::from_fn(|byte| event[8 * at + byte]));
    if event[0] == EVENT_REMAP { word(1)..word(1).saturating_add(word(3)) } else { word(1)..word(2) }
}

impl Watcher for Userfault {
    fn watch(&mut self, addresses: Range<usize>) -> bool {
        self.threads.take_if(|threads| !threads.is_application_single());
        self.mappings.around(&addresses, true).is_some_and(|mappings| self.watch.register(mappings))
    }

    /// A call that releases memory returns only once its event has been read. So the addresses can be in use again
    /// before that only if another thread made the call, and only then must the kernel be asked.
    fn is_settled(&mut self) -> bool {
        let is_single = self.threads.as_ref().is_some_and(Threads::is_application_single);
        (is_single || self.watch.nothing_is_in_flight()) && !self.watch.is_reading.load(SeqCst)
    }

    fn drain(&mut self, released: &mut dyn FnMut(Range<usize>)) {
        self.mappings.drain(released);
        self.reader.drain(released);
    }
}
