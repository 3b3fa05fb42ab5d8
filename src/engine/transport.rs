//! Fragments, registrations and one-sided operations. `Transport` describes each call under the same name.

use super::{Engine, Platform};
use crate::base::error::Result;
use crate::base::pool::Block;
use crate::base::span::Span;
use crate::link::region::{RegionHandle, RegionKey};
use crate::transport::{Endpoint, ErrorHandler, Name, Named, Outgoing, ReceiveCallback, Request, Sent, User};

impl<P: Platform> Engine<P> {
    pub fn set_receiver(&self, user: User, tag: u16, callback: Option<ReceiveCallback>) -> Result<bool> {
        self.enter().set_receiver(user, tag, callback)
    }

    pub fn set_error_handler(&self, user: User, handler: Option<ErrorHandler>) -> bool {
        self.enter().set_error_handler(user, handler)
    }

    pub fn withdraw_callbacks(&self, user: User) {
        self.enter().withdraw_callbacks(user);
    }

    #[inline(always)]
    pub fn take_block(&self, size: usize) -> Result<Block> {
        self.enter().take_block(size)
    }

    /// As `take_block`, after checking that the endpoint is one.
    #[inline(always)]
    pub fn take_block_for(&self, to: Endpoint, size: usize) -> Result<Block> {
        let mut state = self.enter();
        state.check_endpoint(to)?;
        state.take_block(size)
    }

    #[inline(always)]
    pub fn free_block(&self, block: Block) -> Result<()> {
        self.enter().free_block(block)
    }

    #[inline(always)]
    pub fn send_quickly(&self, to: Endpoint, tag: u16, parts: [Span; 2]) -> bool {
        let Some(mut state) = self.gate.enter_if_free() else { return false };
        state.send_quickly(to, tag, parts)
    }

    /// `fill` must not call the engine.
    #[inline(always)]
    pub fn send_now(&self, to: Endpoint, tag: u16, len: usize, ordered: bool, fill: impl FnOnce(Span)) -> Result<bool> {
        self.enter().send_now(to, tag, len, ordered, fill)
    }

    #[inline(always)]
    pub fn send(&self, to: Endpoint, outgoing: Outgoing) -> Result<Sent> {
        self.enter_and_wake(
            #[inline(always)]
            |state| state.send(to, outgoing),
        )
    }

    pub fn register(&self, user: User, memory: Span, access: u8, only_for: Option<Endpoint>) -> RegionHandle {
        self.enter().register(user, memory, access, only_for)
    }

    pub fn deregister(&self, key: RegionKey) -> Result<()> {
        self.enter().deregister(key).map(drop)
    }

    /// See `Names::insert`.
    pub fn name_memory(&self, name: Name, named: Named) -> bool {
        self.enter().names().insert(name, named)
    }

    pub fn withdraw_name(&self, name: Name) {
        self.enter().names().remove(name);
    }

    #[inline]
    pub fn check_local(&self, key: RegionKey, buffer: Span) -> Result<()> {
        self.enter().check_local(key, buffer)
    }

    #[inline(always)]
    pub fn submit(&self, to: Endpoint, request: Request) -> Result<()> {
        self.enter_and_wake(
            #[inline(always)]
            |state| state.submit(to, request),
        )
    }

    pub fn submit_list(&self, to: Endpoint, request: Request, pieces: &[Span]) -> Result<()> {
        self.enter_and_wake(|state| state.submit_list(to, request, pieces))
    }
}
