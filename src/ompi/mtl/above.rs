//! What the MTL offers to the components that work only where it carries the job's messages.

use super::communicators::name_of;
use super::library::Library;
use super::{MTL, Mtl, data, direct};
use crate::base::error::{Error, Result};
use crate::base::span::Span;
use crate::engine::Engine;
use crate::ompi::layout::mtl::Group;
use crate::ompi::waiting;
use crate::transport::Endpoint;
use std::sync::atomic::Ordering::Relaxed;

/// The MTL, while it is in use.
#[derive(Clone, Copy)]
pub struct Below(&'static Mtl);

impl Below {
    /// # Safety
    /// It may be used only inside MPI calls, which end before the MTL is finalized.
    pub unsafe fn get() -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { MTL.load(Relaxed).as_ref() }.filter(|mtl| mtl.is_in_use.load(Relaxed)).map(Self)
    }

    #[inline(always)]
    pub fn library(self) -> &'static Library {
        &self.0.library
    }

    #[inline(always)]
    pub fn run<T>(self, action: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        self.0.member.run(action)
    }

    /// See `Member::attempt`.
    #[inline(always)]
    pub fn attempt(self, action: impl FnOnce(&Engine) -> bool) -> bool {
        self.0.member.attempt(action)
    }

    /// Ends the job, with a line that gives the cause.
    pub fn fail(self, error: &Error) -> std::ffi::c_int {
        self.0.fail(error)
    }

    /// # Safety
    /// The group must be that of a communicator, and have the rank.
    pub unsafe fn reach(self, engine: &Engine, group: *const Group, rank: usize) -> Result<Endpoint> {
        // SAFETY: the caller's promise. `add_comm` has checked that the group is dense.
        self.0.reach(engine, unsafe { name_of(*(*group).procs.add(rank)) })
    }

    /// Makes progress until `is_over`, and gives up the core as a blocking receive would.
    #[inline(always)]
    pub fn wait(self, engine: &Engine, mut is_over: impl FnMut() -> bool) {
        waiting::blocking(
            #[inline(always)]
            || self.0.poll_until(engine, || is_over().then_some(())),
        )
    }

    pub fn may_meet_device_memory(self) -> bool {
        direct::may_meet_device_memory(self.0.library.host.series)
    }

    pub fn is_on_device(self, engine: &Engine, memory: Span) -> bool {
        data::can_stage(engine, memory)
    }
}
