//! The MTL, which pml/cm calls: its state, and how MPI's envelopes and errors map to the tagged engine's.

mod above;
mod buffered;
mod communicators;
mod component;
mod data;
mod datatype;
mod direct;
mod library;
mod messages;
mod patch;
mod polling;
mod requests;

pub(super) use above::Below;
pub(super) use communicators::name_of;
pub(super) use data::flat;
pub(super) use datatype::{Entries, Typed};
pub(super) use direct::may_meet_device_memory;
pub(super) use library::Library;

use super::layout::ERROR;
use super::layout::mtl::{ANY, MPI_ERR_OTHER, MPI_ERR_TRUNCATE, MpiStatus};
use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::span::Span;
use crate::engine::{Engine, Notification};
use crate::ffi::shared::Member;
use crate::tagged::{Envelope, Id, Notify, Owner, Pattern, Report, Space, Started, Tag};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

/// A call that blocks gives the rest of Open MPI a turn after this many polls of its own.
const POLLS_PER_TURN: usize = 256;

/// A rank that shares its core gives a turn at once, as that is where it may sleep.
#[inline(always)]
fn polls_per_turn() -> usize {
    if super::waiting::is_on() { 1 } else { POLLS_PER_TURN }
}

struct Mtl {
    member: Member,
    library: Library,
    communicators: communicators::Communicators,
    has_threads: bool,
    /// Whether pml/cm has won, and has not begun to finalize.
    is_in_use: AtomicBool,
    patch: once_cell::sync::OnceCell<patch::Patch>,
    idle_requests: requests::Idle,
}

/// Set from init until finalize.
static MTL: AtomicPtr<Mtl> = AtomicPtr::new(std::ptr::null_mut());

impl Mtl {
    /// # Safety
    /// Only for calls through the module or the patched table, and for the engine's callbacks, all of which end at finalize.
    #[inline(always)]
    unsafe fn get<'a>() -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*MTL.load(Relaxed) }
    }

    /// Calls the engine. Nothing can stand in for an MTL, so an error ends the job.
    #[inline(always)]
    fn run(&self, action: impl FnOnce(&Engine) -> Result<c_int>) -> c_int {
        self.member.run(action).unwrap_or_else(|error| self.fail(&error))
    }

    #[cold]
    fn fail(&self, error: &Error) -> c_int {
        if self.is_in_use.load(Relaxed) {
            tell_user(format_args!("rank {}: {error}", self.library.host.own_name().rank));
            // SAFETY: it only ends the process, and the launcher then ends the others.
            unsafe { libc::_exit(1) }
        }
        ERROR
    }

    #[inline(always)]
    fn owner(&self, notify: Option<Notify>) -> Owner {
        Owner { user: self.member.user, notify, is_on_device: false }
    }

    #[inline(always)]
    fn finish(&self, engine: &Engine, started: Started) -> Result<Report> {
        match started {
            Started::Ended(report) => Ok(report),
            Started::Pending(id) => self.wait_for(engine, id),
        }
    }

    #[inline(never)]
    fn receive_and_wait(&self, engine: &Engine, pattern: Pattern, buffer: Span) -> Result<Report> {
        self.finish(engine, engine.receive(pattern, buffer.into(), self.owner(None))?)
    }

    fn wait_for(&self, engine: &Engine, id: Id) -> Result<Report> {
        self.poll_until(engine, || engine.take_report(id).transpose())
    }

    #[inline(always)]
    fn poll_until<T>(&self, engine: &Engine, mut look: impl FnMut() -> Option<T>) -> T {
        for turn in 0usize.. {
            for _ in 0..polls_per_turn() {
                engine.progress();
                if let Some(found) = look() {
                    return found;
                }
            }
            self.library.progress();
            // The thread that would end this wait may need the core.
            if self.has_threads && turn > 8 {
                std::thread::yield_now();
            }
        }
        unreachable!()
    }
}

/// The kinds of request. A notification names one by its address, with this in the lowest bits.
#[derive(Clone, Copy)]
enum Kind {
    OwnReceive,
    OwnSend,
    OfCm,
}

impl Kind {
    #[inline(always)]
    fn naming<T>(self, request: *mut T) -> Option<Notify> {
        Notify::new(request.expose_provenance() | self as usize)
    }
}

fn complete_all(ended: &[Notification]) {
    for (_, name, report) in ended {
        let request = std::ptr::with_exposed_provenance_mut::<u8>(name.get() & !3);
        // SAFETY: each name is from `naming`, and its request ends once.
        unsafe {
            match name.get() & 3 {
                kind if kind == Kind::OwnReceive as usize => requests::complete::<true>(request.cast(), report),
                kind if kind == Kind::OwnSend as usize => requests::complete::<false>(request.cast(), report),
                _ => messages::complete(request.cast(), report),
            }
        }
    }
}

#[inline(always)]
fn tag_of(context: u32, source: c_int, tag: c_int) -> Tag {
    Tag::new(Space::OpenMpi, u64::from(source as u32) << 32 | u64::from(tag as u32), context)
}

/// The context, the source and the tag that these stand for, if they are the MTL's. `None` is a wildcard.
pub fn read_tag(Tag([low, high]): Tag, Tag([ignored, _]): Tag) -> Option<(u32, Option<c_int>, Option<c_int>)> {
    let field = |shift: u32| ((ignored >> shift) as u32 == 0).then_some((low >> shift) as c_int);
    (high >> 32 == Space::OpenMpi as u64).then(|| (high as u32, field(32), field(0)))
}

/// The tags of collectives are negative, and no wildcard matches them.
#[inline(always)]
fn pattern_of(context: u32, source: c_int, tag: c_int) -> Pattern {
    let (tag, open_tag) = if tag == ANY { (0, c_int::MAX as u64) } else { (tag, 0) };
    Pattern::new(tag_of(context, source, tag), open_tag | if source == ANY { u64::MAX << 32 } else { 0 }, 0, None)
}

#[inline(always)]
fn error_of(status: Status) -> c_int {
    match status {
        Status::Ok | Status::Cancelled => 0,
        Status::Truncated => MPI_ERR_TRUNCATE,
        _ => MPI_ERR_OTHER,
    }
}

#[inline(always)]
fn status_of(&Report { envelope: Envelope { tag: Tag([low, _]), .. }, delivered, status }: &Report) -> MpiStatus {
    let (source, tag, cancelled) = ((low >> 32) as c_int, low as c_int, (status == Status::Cancelled).into());
    MpiStatus { source, tag, error: error_of(status), cancelled, bytes: delivered }
}

/// MPI leaves the error field of a single status alone.
///
/// # Safety
/// `to` must be NULL or valid.
#[inline(always)]
unsafe fn copy_status(to: *mut MpiStatus, from: MpiStatus) {
    if !to.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            ((*to).source, (*to).tag, (*to).cancelled, (*to).bytes) =
                (from.source, from.tag, from.cancelled, from.bytes)
        };
    }
}
