//! The entries of the PML's table that ferrule has replaced.

use super::Mtl;
use crate::ompi::layout::mtl::PointToPoint;

pub struct Patch {
    pub(super) place: *mut PointToPoint,
    pub(super) original: PointToPoint,
}

/// # Safety
/// Only for calls through the patched table.
#[inline(always)]
pub unsafe fn original<'a>() -> &'a PointToPoint {
    // SAFETY: the patch is recorded before it is applied.
    unsafe { &Mtl::get().patch.get_unchecked().original }
}
