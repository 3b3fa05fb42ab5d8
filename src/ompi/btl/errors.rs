//! Telling the user and Open MPI what went wrong.

use super::{Btl, Role};
use crate::base::error::{Error, Status, tell_user};
use crate::ompi::layout::*;
use crate::transport::Endpoint;
use parking_lot::Mutex;
use std::ffi::{CString, c_int};

#[derive(Default)]
pub struct Reporter {
    callback: Mutex<Option<ErrorCallback>>,
    /// One fault can fail many calls and also be reported.
    last_told: Mutex<String>,
}

pub fn code_of(status: Status) -> c_int {
    match status {
        Status::Ok => SUCCESS,
        Status::PeerLost | Status::Unreachable => ERR_UNREACH,
        Status::Invalid | Status::TooLarge | Status::OutOfRange | Status::Access => ERR_BAD_PARAM,
        // Never OUT_OF_RESOURCE, on which Open MPI tries again for ever.
        _ => ERROR,
    }
}

impl Btl {
    /// Open MPI would show its own code at most, not the cause.
    fn tell(&self, error: &Error) {
        let text = error.to_string();
        if std::mem::replace(&mut *self.errors.last_told.lock(), text.clone()) != text {
            tell_user(format_args!("rank {}: {text}", self.host.own_name().rank));
        }
    }

    #[cold]
    pub(super) fn refuse(&self, error: &Error) -> c_int {
        self.tell(error);
        if error.status() == Status::Internal {
            self.raise(None, error);
        }
        code_of(error.status())
    }

    /// Open MPI ends the job, unless it is finalizing, or has fault tolerance on and is given the failed process.
    #[cold]
    pub(super) fn raise(&self, failed: Option<*const Proc>, error: &Error) {
        self.tell(error);
        let Some(callback) = *self.errors.callback.lock() else { std::process::abort() };
        // 4.1 uses the text as a printf format.
        let text = CString::new(format!("ferrule: {error}").replace(['%', '\0'], " ")).unwrap_or_default();
        // SAFETY: this is the callback's signature, and the process may be NULL.
        unsafe { callback(self.module(Role::Local), ERROR_FATAL, failed.unwrap_or_default(), text.as_ptr()) }
    }

    /// Passes on an error from the engine, unless it concerns only the engine's other users.
    pub(super) fn on_engine_error(&self, endpoint: Option<Endpoint>, error: &Error) {
        match (error.status(), endpoint.and_then(|endpoint| self.procs.find(endpoint))) {
            (Status::NoReceiver, _) => {}
            (_, None) if endpoint.is_some() => {}
            (Status::PeerLost, failed) => {
                // SAFETY: Open MPI keeps a process while the BTL holds its endpoint.
                self.raise(failed, &self.host.blame(failed.map(|proc| unsafe { (*proc).name }), error));
            }
            _ => self.raise(None, error),
        }
    }
}

pub unsafe extern "C" fn register_error(_: *mut Module, callback: Option<ErrorCallback>) -> c_int {
    // SAFETY: called through a module.
    *unsafe { Btl::get() }.errors.callback.lock() = callback;
    SUCCESS
}
