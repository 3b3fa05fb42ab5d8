//! The MTL's progress function, and its entries for MPI_Test and MPI_Wait.
//!
//! In a job on several hosts, the two entries poll the engine themselves. A short message then goes from the eager ring
//! to the application without a pass through all of Open MPI's progress functions.

use super::{Kind, MTL, Mtl, POLLS_PER_TURN, complete_all, copy_status, requests, status_of};
use crate::base::error::Status;
use crate::engine::Glance;
use crate::ompi::layout::mtl::{MpiStatus, Request};
use crate::ompi::layout::{FIRST_WAIT_OFFSET, SUCCESS, TEST_OFFSET};
use crate::ompi::symbols::Symbols;
use crate::ompi::waiting;
use crate::tagged::{Notify, Report};
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

type Test = unsafe extern "C" fn(*mut *mut Request, *mut c_int, *mut MpiStatus) -> c_int;
type Wait = unsafe extern "C" fn(*mut *mut Request, *mut MpiStatus) -> c_int;

/// Our entries while they are out of Open MPI's table, and its own while ours are in it.
static SPARE: [AtomicPtr<()>; 2] = [AtomicPtr::new(test as *mut ()), AtomicPtr::new(wait as *mut ())];
/// Set while the next call of `progress` would only repeat a poll that has just found nothing.
static HAS_POLLED: AtomicBool = AtomicBool::new(false);

/// Puts our entries into Open MPI's table, or takes them out.
///
/// # Safety
/// No MPI call may be under way. The entries may be in only while the MTL is, and calls never overlap.
pub unsafe fn set_entries(are_wanted: bool) {
    // SAFETY: the caller's promise, and the table has those two entries there in both series.
    unsafe {
        let Ok(table) = Symbols::open().find::<*mut u8>(c"ompi_request_functions") else { return };
        let places = [TEST_OFFSET, FIRST_WAIT_OFFSET].map(|offset| table.add(offset).cast::<*mut ()>());
        if (*places[0] == test as *mut ()) != are_wanted {
            std::iter::zip(places, &SPARE).for_each(|(place, spare)| *place = spare.swap(*place, Relaxed));
        }
    }
}

pub unsafe extern "C" fn progress() -> c_int {
    #[inline(never)]
    extern "C" fn in_general(mtl: &Mtl) -> c_int {
        mtl.run(|engine| Ok(waiting::progress(engine)))
    }
    #[inline(never)]
    extern "C" fn between_hosts(mtl: &Mtl) -> c_int {
        let done = mtl.after_a_glance(
            #[inline(always)]
            |glance| match glance {
                Glance::Idle => Some(0),
                Glance::Ended(notify, report) => Some(mtl.notify(notify, report)),
                Glance::Busy => None,
            },
        );
        done.unwrap_or_else(|| in_general(mtl))
    }
    if HAS_POLLED.load(Relaxed) {
        HAS_POLLED.store(false, Relaxed);
        return 0;
    }
    // SAFETY: the state is freed only in finalize, when no other thread is in MPI.
    match unsafe { MTL.load(Relaxed).as_ref() } {
        Some(mtl) if mtl.member.is_between_hosts() && !waiting::is_on() => between_hosts(mtl),
        Some(mtl) => in_general(mtl),
        None => 0,
    }
}

/// How MPI_Test or MPI_Wait goes on with a request.
enum Way<'a> {
    /// It was that of a send that had ended at once.
    Freed,
    Poll(&'a Mtl),
    Original,
}

impl Mtl {
    /// # Safety
    /// The handle must be that of a valid request.
    #[inline(always)]
    unsafe fn way_for(&self, handle: *mut *mut Request, status: *mut MpiStatus) -> Way<'_> {
        // SAFETY: the caller's promise.
        unsafe {
            if *handle == self.library.empty_request && status.is_null() {
                *handle = self.library.null_request;
                Way::Freed
            } else if self.member.is_between_hosts() && requests::is_plain_and_pending(*handle) {
                Way::Poll(self)
            } else {
                Way::Original
            }
        }
    }

    /// Each caller has a closure of its own inside the panic guard, which is inlined only then.
    #[inline(always)]
    fn after_a_glance<T>(&self, action: impl FnOnce(Glance) -> Option<T>) -> Option<T> {
        let outcome = self.member.try_run(
            #[inline(always)]
            |engine| action(engine.glance(&self.member.user)),
        );
        outcome.flatten()
    }

    #[inline(always)]
    fn notify(&self, notify: Notify, report: Report) -> c_int {
        complete_all(&[(self.member.user, notify, report)]);
        1
    }

    /// Frees the request and gives `true`, if the glance has ended it well. Gives `false` if nothing has happened, and
    /// `None` if Open MPI must take over.
    ///
    /// # Safety
    /// The request must have been plain and pending before the glance, and the status must be NULL or valid.
    #[inline(always)]
    unsafe fn hand_over(&self, handle: *mut *mut Request, status: *mut MpiStatus, glance: Glance) -> Option<bool> {
        let Glance::Ended(notify, report) = glance else { return matches!(glance, Glance::Idle).then_some(false) };
        // SAFETY: the caller's promise.
        unsafe {
            if notify.get() != (*handle).addr() | Kind::OwnReceive as usize || report.status != Status::Ok {
                self.notify(notify, report);
                return None;
            }
            copy_status(status, status_of(&report));
            self.free_ended(handle);
        }
        Some(true)
    }
}

unsafe extern "C" fn test(handle: *mut *mut Request, is_complete: *mut c_int, status: *mut MpiStatus) -> c_int {
    #[inline(always)]
    unsafe fn original(handle: *mut *mut Request, is_complete: *mut c_int, status: *mut MpiStatus) -> c_int {
        // SAFETY: Open MPI's entry is spare while ours can be called.
        unsafe { std::mem::transmute::<*mut (), Test>(SPARE[0].load(Relaxed))(handle, is_complete, status) }
    }
    #[inline(never)]
    unsafe extern "C" fn polling(
        handle: *mut *mut Request,
        is_complete: *mut c_int,
        status: *mut MpiStatus,
        mtl: &Mtl,
    ) -> c_int {
        // SAFETY: as below.
        unsafe {
            let has_ended = mtl.after_a_glance(
                #[inline(always)]
                |glance| mtl.hand_over(handle, status, glance),
            );
            let Some(has_ended) = has_ended else { return original(handle, is_complete, status) };
            *is_complete = has_ended.into();
            if !has_ended {
                // Open MPI's other components still get their turn.
                HAS_POLLED.store(true, Relaxed);
                mtl.library.progress();
            }
            SUCCESS
        }
    }
    // SAFETY: called through the table, with valid arguments.
    unsafe {
        match Mtl::get().way_for(handle, status) {
            Way::Freed => {
                *is_complete = 1;
                SUCCESS
            }
            Way::Poll(mtl) => polling(handle, is_complete, status, mtl),
            Way::Original => original(handle, is_complete, status),
        }
    }
}

unsafe extern "C" fn wait(handle: *mut *mut Request, status: *mut MpiStatus) -> c_int {
    #[inline(always)]
    unsafe fn original(handle: *mut *mut Request, status: *mut MpiStatus) -> c_int {
        // SAFETY: Open MPI's entry is spare while ours can be called.
        unsafe { std::mem::transmute::<*mut (), Wait>(SPARE[1].load(Relaxed))(handle, status) }
    }
    #[inline(never)]
    unsafe extern "C" fn polling(handle: *mut *mut Request, status: *mut MpiStatus, mtl: &Mtl) -> c_int {
        // SAFETY: as below. No glance but the last can end the request.
        unsafe {
            for _ in 0..POLLS_PER_TURN {
                let has_ended = mtl.after_a_glance(
                    #[inline(always)]
                    |glance| mtl.hand_over(handle, status, glance),
                );
                match has_ended {
                    Some(true) => return SUCCESS,
                    Some(false) => {}
                    None => break,
                }
            }
            original(handle, status)
        }
    }
    // SAFETY: called through the table, with valid arguments.
    unsafe {
        match Mtl::get().way_for(handle, status) {
            Way::Freed => SUCCESS,
            Way::Poll(mtl) => polling(handle, status, mtl),
            Way::Original => original(handle, status),
        }
    }
}
