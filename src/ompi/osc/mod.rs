//! The osc component: Open MPI's one-sided calls, translated to those of `window`. It serves where the MTL does, as
//! that reaches every rank.
//!
//! `component` makes and frees windows, with memory from `allocation` and their `hints`. `operations` and `epochs` have
//! their calls, and `types` reads datatypes and operations. `host_calls` finds what they need of Open MPI.

mod allocation;
mod component;
mod epochs;
mod hints;
mod host_calls;
mod operations;
mod types;

use super::layout::SUCCESS;
use super::layout::mtl::Group;
use super::layout::osc::{MPI_ERR_OP, MPI_ERR_RMA_RANGE, MPI_ERR_RMA_SYNC, OscModule, Win};
use super::mtl::Below;
use super::waiting;
use crate::engine::{Engine, WindowView};
use crate::window::{Attempt, Mark, Refusal};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// A wait begins with this many polls for one-sided traffic alone, which is a few round trips on one host.
const BRIEF_POLLS: u32 = 256;

/// The error is one of MPI's classes.
type Outcome<T = ()> = Result<T, c_int>;

fn code(outcome: Outcome) -> c_int {
    outcome.err().unwrap_or(SUCCESS)
}

/// One window.
#[repr(C)]
struct Module {
    calls: OscModule,
    id: u32,
    /// How many flushes have found nothing to wait for.
    idle_flushes: AtomicU32,
    has_no_locks: AtomicBool,
    may_meet_device_memory: bool,
    ranks: usize,
    below: Below,
    calls_of_the_host: &'static host_calls::HostCalls,
    types: &'static types::Types,
    group: *mut Group,
    allocation: Option<allocation::Allocation>,
}

impl Module {
    /// # Safety
    /// The window must be one of ours, and not be freed while the module is in use.
    #[inline(always)]
    unsafe fn of<'a>(win: *mut Win) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*(*win).module.cast() }
    }

    #[inline(always)]
    fn quickly(&self, call: impl FnOnce(&mut WindowView<'_>) -> bool) -> bool {
        self.below.attempt(
            #[inline(always)]
            |engine| engine.on_window_quickly(self.id, call),
        )
    }

    /// Repeats the call for as long as the window is busy.
    #[inline(always)]
    fn until<T>(&self, call: impl FnMut(&mut WindowView<'_>) -> Attempt<T>) -> Outcome<T> {
        self.until_on(self.id, call)
    }

    #[inline(always)]
    fn until_on<T>(&self, id: u32, mut call: impl FnMut(&mut WindowView<'_>) -> Attempt<T>) -> Outcome<T> {
        let outcome = self.below.run(
            #[inline(always)]
            |engine| {
                Ok(engine.on_window(id, &mut call).or_else(|refusal| self.persist(engine, id, refusal, &mut call)))
            },
        );
        outcome.unwrap_or_else(|error| Err(self.below.fail(&error)))
    }

    #[inline(never)]
    fn persist<T>(
        &self,
        engine: &Engine,
        id: u32,
        refusal: Refusal,
        call: &mut dyn FnMut(&mut WindowView<'_>) -> Attempt<T>,
    ) -> Outcome<T> {
        let (mut attempt, mut brief_polls) = (Err(refusal), if waiting::is_on() { 0 } else { BRIEF_POLLS });
        loop {
            match attempt {
                Ok(value) => return Ok(value),
                Err(Refusal::Busy) if brief_polls > 0 => {
                    brief_polls -= 1;
                    attempt = engine.poll_window(id, &mut *call);
                }
                Err(Refusal::Busy) => self.below.wait(engine, || {
                    attempt = engine.on_window(id, &mut *call);
                    !matches!(attempt, Err(Refusal::Busy))
                }),
                Err(Refusal::Stranger(rank)) => {
                    // SAFETY: the window keeps its group, and names only its own ranks.
                    let endpoint = unsafe { self.below.reach(engine, self.group, rank) };
                    attempt = engine.on_window(id, |view| {
                        view.introduce(rank, endpoint?);
                        call(view)
                    });
                }
                Err(Refusal::Range) => return Err(MPI_ERR_RMA_RANGE),
                Err(Refusal::Epoch) => return Err(MPI_ERR_RMA_SYNC),
                Err(Refusal::Undefined) => return Err(MPI_ERR_OP),
                Err(Refusal::Failed(error)) => return Err(self.below.fail(&error)),
            }
        }
    }

    /// Waits for the marks, and then reports any failure of what has been issued.
    #[inline(always)]
    fn await_marks(&self, mut marks: &[Mark]) -> Outcome {
        self.until(|view| {
            while let [first, rest @ ..] = marks {
                view.has_passed(*first)?;
                marks = rest;
            }
            view.take_failure()
        })
    }
}
