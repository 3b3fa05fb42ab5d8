//! Memory that the CPU must not touch, such as a GPU's.

use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::DmaBuf;

pub type CopyId = u64;

/// A copy between device memory and the front of a staging buffer, which is whole pages.
#[derive(Clone, Copy)]
pub struct Copy {
    pub device: Span,
    pub staging: Span,
    pub is_to_device: bool,
}

/// An accelerator is called by one of the host's threads at a time, with the engine held.
pub trait Accelerator: Send {
    fn holds(&mut self, memory: Span) -> bool;

    /// The copy ends by itself, in any order with others.
    fn start_copy(&mut self, copy: Copy) -> Result<CopyId>;

    /// After anything but `Ok(false)` the id is gone.
    fn has_ended(&mut self, copy: CopyId) -> Result<bool>;

    fn export(&mut self, memory: Span) -> Option<DmaBuf>;

    /// Gives a number for the allocation that holds all of this memory, if any later allocation at these addresses is
    /// sure to get another. Without one, the memory is exported and registered anew for each message.
    fn allocation(&mut self, _memory: Span) -> Option<u64> {
        None
    }

    /// A staging buffer is about to be freed.
    fn forget(&mut self, _staging: Span) {}
}
