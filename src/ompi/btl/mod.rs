//! The BTL: its state, and the two modules that Open MPI sees.
//!
//! Open MPI's flags are per module, and ob1 uses get wherever the module it sends on offers it. So the *local* module
//! only sends, and outranks vader and sm. The *one-sided* module reaches every peer, this process included, which is
//! what osc/rdma needs. ob1 uses it only where nothing outranks it: between hosts, and for self-sends without btl/self.

mod component;
mod errors;
mod ob1;
mod one_sided;
mod procs;
mod receive;
mod send;

use super::host::Host;
use super::layout::{HostEndpoint, Module};
use crate::base::error::Result;
use crate::engine::Engine;
use crate::ffi::shared::Member;
use crate::transport::Endpoint;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, Ordering};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Local,
    OneSided,
}

struct Btl {
    member: Member,
    host: &'static Host,
    max_send_size: usize,
    own_endpoint: Endpoint,
    /// Whether there is an adapter or our own TCP, or a fault to tell of if one is needed.
    looks_abroad: AtomicBool,
    modules: [UnsafeCell<Module>; 2],
    modules_open: AtomicU8,
    /// Whether Open MPI has added its first processes.
    has_procs: AtomicBool,
    procs: procs::Procs,
    errors: errors::Reporter,
}

/// Set from init until the last module is finalized.
static BTL: AtomicPtr<Btl> = AtomicPtr::new(std::ptr::null_mut());

impl Btl {
    /// # Safety
    /// Only for calls through a module and for the engine's callbacks, none of which happen after finalize.
    #[inline(always)]
    unsafe fn get<'a>() -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*BTL.load(Ordering::Relaxed) }
    }

    #[inline(always)]
    fn module(&self, role: Role) -> *mut Module {
        self.modules[role as usize].get()
    }

    /// The module that carries a peer's messages.
    #[inline(always)]
    fn role_for(&self, peer: Endpoint) -> Role {
        if peer.is_remote() || peer == self.own_endpoint { Role::OneSided } else { Role::Local }
    }

    /// Calls the engine. An error is shown to the user and becomes Open MPI's code.
    #[inline(always)]
    fn run(&self, action: impl FnOnce(&Engine) -> Result<std::ffi::c_int>) -> std::ffi::c_int {
        self.member.run(action).unwrap_or_else(|error| self.refuse(&error))
    }
}

/// ob1 tells the modules' endpoints apart by comparing them, so the lowest bit is the role.
impl HostEndpoint {
    const NONE: Self = Self(0);

    #[inline(always)]
    fn new(endpoint: Endpoint, role: Role) -> Self {
        Self(endpoint.0 << 1 | role as u64)
    }

    #[inline(always)]
    fn peer(self) -> Endpoint {
        Endpoint(self.0 >> 1)
    }

    #[inline(always)]
    fn role(self) -> Role {
        if self.0 & 1 == 0 { Role::Local } else { Role::OneSided }
    }
}
