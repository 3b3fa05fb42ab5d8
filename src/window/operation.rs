//! What a host asks of a window, and how that can be refused.

use super::access::{Action, CombineForeign};
use super::shape::{Shape, Walk};
use crate::base::error::Error;
use std::num::NonZeroUsize;

pub type Rank = usize;
/// The host's name for one of its request objects.
pub type Request = NonZeroUsize;

#[derive(Default)]
pub struct Buffers {
    pub source: Walk,
    pub result: Walk,
}

pub struct Operation {
    pub action: Action,
    pub rank: Rank,
    /// In the target's units.
    pub displacement: isize,
    /// The bytes from there to the shape's origin.
    pub skipped: isize,
    pub shape: Shape,
    /// How many of the shape's bytes it is for.
    pub len: usize,
    /// They are taken when the operation is accepted. The short source of an accumulate is copied at that moment.
    pub buffers: Buffers,
    pub wants_request: bool,
}

pub struct Hooks {
    /// It runs inside the engine's gate, so it must not call back.
    pub new_request: fn() -> Request,
    /// It runs as a callback, and hears whether the operation went well.
    pub end_request: fn(Request, bool),
    pub combine_foreign: CombineForeign,
}

/// A call that is refused has done nothing that would stop it from being repeated.
#[derive(Debug)]
pub enum Refusal {
    /// The caller should make progress, and try again.
    Busy,
    /// The caller should give this rank's endpoint to `introduce`, and try again.
    Stranger(Rank),
    /// The access lies outside the window. For a dynamic window, the next flush or its like says so.
    Range,
    /// The call does not fit the epoch.
    Epoch,
    /// The operation is not defined for the type.
    Undefined,
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Attempt<T = ()> = Result<T, Refusal>;
