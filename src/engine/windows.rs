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

    /// As `on_window`, for a call that may decline.
    #[inline(always)]
    pub fn on_window_quickly(&self, id: u32, call: impl FnOnce(&mut WindowView<'_, P>) -> bool) -> bool {
        self.enter_and_wake(
            #[inline(always)]
            |State { windows, transport, .. }| {
                windows.view(transport, id).is_some_and(
                    #[inline(always)]
                    |mut view| call(&mut view),
                )
            },
        )
    }

    /// As `on_window`, after a poll for one-sided traffic alone, which sees a reply sooner than `progress` would.
    #[inline(always)]
    pub fn poll_window<T>(&self, id: u32, call: impl FnOnce(&mut WindowView<'_, P>) -> Attempt<T>) -> Attempt<T> {
        self.enter_and_wake(|state| {
            state.activity += state.advance_one_sided() as u64;
            state.polls += 1;
            call(&mut state.windows.view(&mut state.transport, id).ok_or(Refusal::Epoch)?)
        })
    }
}
