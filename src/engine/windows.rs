//! Windows. `window::View` has the calls on one.

use super::Engine;
use super::state::{Platform, State};
use super::system::System;
use crate::base::error::Result;
use crate::window::{Attempt, Plan, Refusal, View};

pub type WindowView<'a, P = System> = View<'a, <P as Platform>::Links, <P as Platform>::Clock>;

impl<P: Platform> Engine<P> {
    /// See `Windows::open`.
    pub fn open_window(&self, plan: Plan) -> Result<u32> {
        self.enter().windows.open(plan)
    }

    /// See `Windows::close`.
    pub fn close_window(&self, id: u32) -> Result<()> {
        let State { windows, transport, .. } = &mut *self.enter();
        windows.close(transport, id)
    }

    /// `call` must not call the engine. A window that has been closed has no epoch.
    #[inline(always)]
    pub fn on_window<T>(&self, id: u32, call: impl FnOnce(&mut WindowView<'_, P>) -> Attempt<T>) -> Attempt<T> {
        self.enter_and_wake(
            #[inline(always)]
            |State { windows, transport, .. }| call(&mut windows.view(transport, id).ok_or(Refusal::Epoch)?),
        )
    }
}
