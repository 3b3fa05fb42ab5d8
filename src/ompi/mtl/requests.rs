//! MPI requests of ferrule's own, for the direct entry points. They are made only where calls never overlap.

use super::{Kind, Mtl, error_of, status_of};
use crate::base::error::Result;
use crate::ompi::layout::SUCCESS;
use crate::ompi::layout::mtl::*;
use crate::ompi::object::release;
use crate::tagged::{Id, Owner, Report, Started};
use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::{null, null_mut};

#[repr(C)]
pub struct Own {
    base: Request,
    id: Id,
    has_ended: bool,
    is_freed: bool,
    next_idle: *mut Own,
}

#[derive(Default)]
pub struct Idle(Cell<*mut Own>);

impl Drop for Idle {
    fn drop(&mut self) {
        while !self.0.get().is_null() {
            // SAFETY: each came from `new_request`, and is on the list once.
            self.0.set(unsafe { Box::from_raw(self.0.get()) }.next_idle);
        }
    }
}

impl Mtl {
    /// Active, and not complete.
    pub(super) fn blank_request(&self, free: unsafe extern "C" fn(*mut *mut Request) -> c_int) -> Request {
        Request {
            object: Object { class: self.library.request_class, references: 1 },
            free_list_item: [0; 5],
            kind: 0,
            status: MpiStatus::default(),
            complete: 0,
            state: REQUEST_ACTIVE,
            is_persistent: false,
            fortran_index: NO_FORTRAN_INDEX,
            start: None,
            free,
            cancel: None,
            on_completion: null(),
            completion_data: null_mut(),
            communicator: null_mut(),
        }
    }

    #[cold]
    fn new_request(&self) -> *mut Own {
        let base = Request { cancel: Some(cancel), ..self.blank_request(free) };
        Box::into_raw(Box::new(Own { base, id: Id::NONE, has_ended: false, is_freed: false, next_idle: null_mut() }))
    }

    /// # Safety
    /// The communicator must be alive, and no other thread in MPI.
    #[inline(always)]
    pub(super) unsafe fn start_own<const RECEIVES: bool>(
        &self,
        communicator: *mut Communicator,
        begin: impl FnOnce(Owner) -> Result<Started>,
    ) -> Result<*mut Request> {
        let idle = self.idle_requests.0.get();
        let own = if idle.is_null() { self.new_request() } else { idle };
        // SAFETY: the caller's promise. The request is not recycled before it has ended.
        unsafe {
            self.idle_requests.0.set((*own).next_idle);
            (*communicator).references += 1;
            ((*own).base.communicator, (*own).base.complete, (*own).has_ended, (*own).is_freed) =
                (communicator, 0, false, false);
            match begin(self.owner(if RECEIVES { Kind::OwnReceive } else { Kind::OwnSend }.naming(own)))? {
                Started::Ended(report) => complete::<RECEIVES>(own, &report),
                Started::Pending(id) => (*own).id = id,
            }
        }
        Ok(own.cast())
    }

    /// Takes one of our requests from the application.
    ///
    /// # Safety
    /// The handle must be that request's.
    #[inline(always)]
    unsafe fn give_back(&self, handle: *mut *mut Request) -> *mut Own {
        // SAFETY: the caller's promise.
        unsafe {
            let own = handle.replace(self.library.null_request).cast::<Own>();
            if (*own).base.fortran_index != NO_FORTRAN_INDEX {
                let index = std::mem::replace(&mut (*own).base.fortran_index, NO_FORTRAN_INDEX);
                self.library.forget_fortran_index(self.library.fortran_requests, index);
            }
            own
        }
    }

    /// # Safety
    /// The handle must be that of one of our requests, which has ended.
    #[inline(always)]
    pub(super) unsafe fn free_ended(&self, handle: *mut *mut Request) {
        // SAFETY: the caller's promise.
        unsafe { self.recycle(self.give_back(handle)) }
    }

    /// # Safety
    /// The request must have ended and been freed.
    #[inline(always)]
    unsafe fn recycle(&self, own: *mut Own) {
        // SAFETY: the caller's promise.
        unsafe {
            (*own).next_idle = self.idle_requests.0.replace(own);
            release((*own).base.communicator);
        }
    }
}

/// Whether it is one of ours, has not ended, and has no callback that must hear of its end.
///
/// # Safety
/// The request must be valid.
#[inline(always)]
pub unsafe fn is_plain_and_pending(request: *const Request) -> bool {
    // SAFETY: the caller's promise.
    let Request { free: its_free, complete, on_completion, .. } = unsafe { &*request };
    *its_free as usize == free as *const () as usize && *complete | on_completion.addr() == 0
}

/// # Safety
/// The request must be active.
#[inline(always)]
pub unsafe fn complete<const RECEIVES: bool>(own: *mut Own, report: &Report) {
    // SAFETY: the caller's promise. A completion callback may free the request, so it has not `ended` before that is over.
    unsafe {
        let request = &raw mut (*own).base;
        (*request).status = if RECEIVES {
            status_of(report)
        } else {
            MpiStatus { error: error_of(report.status), ..MpiStatus::default() }
        };
        let waiter = std::ptr::with_exposed_provenance_mut::<Waiter>((*request).complete).as_mut();
        // A waiter needs waking only for an error, or for the last of its requests.
        let needs_waking =
            waiter.as_ref().is_some_and(|waiter| waiter.outstanding <= 1 || (*request).status.error != 0);
        if !needs_waking && (*request).on_completion.is_null() {
            waiter.into_iter().for_each(|waiter| waiter.outstanding -= 1);
            (*request).complete = REQUEST_COMPLETED;
        } else {
            (*request).object.references += 1;
            (Mtl::get().library.complete_request)(request);
        }
        (*own).has_ended = true;
        if (*own).is_freed {
            Mtl::get().recycle(own);
        }
    }
}

#[inline(never)]
unsafe extern "C" fn free(handle: *mut *mut Request) -> c_int {
    // SAFETY: called through one of our requests, once.
    unsafe {
        let own = Mtl::get().give_back(handle);
        (*own).is_freed = true;
        if (*own).has_ended {
            Mtl::get().recycle(own);
        }
    }
    SUCCESS
}

unsafe extern "C" fn cancel(request: *mut Request, _flag: c_int) -> c_int {
    let own = request.cast::<Own>();
    // SAFETY: called through one of our requests.
    unsafe { if (*own).has_ended { SUCCESS } else { Mtl::get().cancel((*own).id) } }
}
