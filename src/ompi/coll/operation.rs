//! An MPI operation, applied by Open MPI's own function to elements that travel packed.

use super::library::Library;
use crate::base::cpu::CACHE_LINE;
use crate::base::error::Result;
use crate::base::layout::Packer;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::collective::Operation;
use crate::ompi::layout::Datatype;
use crate::ompi::layout::coll::{OP_COMMUTES, Op};
use crate::ompi::layout::mtl::DATATYPE_NO_GAPS;
use crate::ompi::mtl::Typed;
use std::ffi::c_int;

/// Elements with gaps are unpacked about this many bytes at a time, so that they stay in the first cache.
const BATCH_BYTES: usize = 8192;

pub struct Reduction {
    library: &'static Library,
    op: *const Op,
    datatype: *const Datatype,
    unpacked: Option<Box<Unpacked>>,
}

/// Room for a batch of each operand in the datatype's own layout, which is how the operation expects them.
struct Unpacked {
    rooms: [Storage; 2],
    /// Where the first element's origin lies in each room.
    origin: isize,
    batch: usize,
}

impl Unpacked {
    #[inline(never)]
    fn new(datatype: &Datatype, count: usize) -> Result<Box<Self>> {
        let extent = datatype.upper_bound - datatype.lower_bound;
        let batch = (BATCH_BYTES / extent.unsigned_abs().max(datatype.size)).clamp(1, count);
        let last = (batch as isize - 1) * extent;
        // An operation may copy whole structures, with their padding.
        let lowest = datatype.true_lower_bound + last.min(0);
        let highest = datatype.true_upper_bound + last.max(0) + CACHE_LINE as isize;
        let origin = -(lowest - lowest.rem_euclid(CACHE_LINE as isize)) + CACHE_LINE as isize;
        let room = || Storage::try_new((origin + highest) as usize);
        Ok(Box::new(Self { rooms: [room()?, room()?], origin, batch }))
    }
}

impl Reduction {
    /// # Safety
    /// The arguments must be those of an MPI call, which lasts while the result does, and must describe some bytes.
    #[inline(always)]
    pub unsafe fn new(
        library: &'static Library,
        op: *const Op,
        count: usize,
        datatype: *const Datatype,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let layout = unsafe { &*datatype };
        let unpacked = if layout.flags & DATATYPE_NO_GAPS == 0 { Some(Unpacked::new(layout, count)?) } else { None };
        Ok(Self { library, op, datatype, unpacked })
    }

    /// # Safety
    /// That many elements must lie at each origin.
    #[inline(always)]
    unsafe fn apply(&self, [left, right]: [*mut u8; 2], count: usize) {
        // SAFETY: the caller's promise, and that of `new`'s caller.
        unsafe { (self.library.reduce)(left, right, count as c_int, self.datatype, self.op, std::ptr::null_mut()) };
    }

    #[inline(never)]
    fn combine_unpacked(&self, unpacked: &Unpacked, operands: [Span; 2]) {
        let origins = unpacked.rooms.each_ref().map(|room| room.span().start().wrapping_offset(unpacked.origin));
        let batch_len = unpacked.batch * self.element();
        for at in (0..operands[1].len()).step_by(batch_len) {
            let [left, right] = operands.map(|operand| operand.skip(at).take(batch_len));
            let count = right.len() / self.element();
            // SAFETY: each room holds a batch of elements around its origin.
            unsafe {
                let typed = |origin| Typed::new(&self.library.base, origin, count, self.datatype);
                typed(origins[0]).unpack(left);
                typed(origins[1]).unpack(right);
                self.apply(origins, count);
                typed(origins[1]).pack(right);
            }
        }
    }
}

impl Operation for Reduction {
    #[inline(always)]
    fn element(&self) -> usize {
        // SAFETY: the promise of `new`'s caller.
        unsafe { (*self.datatype).size }
    }

    fn is_commutative(&self) -> bool {
        // SAFETY: the promise of `new`'s caller.
        unsafe { (*self.op).flags & OP_COMMUTES != 0 }
    }

    #[inline(always)]
    fn combine(&self, left: Span, right: Span) {
        assert!(left.len() >= right.len());
        if let Some(unpacked) = &self.unpacked {
            return self.combine_unpacked(unpacked, [left, right]);
        }
        // SAFETY: without gaps, packed elements have the datatype's layout, from its lower bound on.
        unsafe {
            let origins =
                [left, right].map(|packed| packed.start().wrapping_offset(-(*self.datatype).true_lower_bound));
            self.apply(origins, right.len() / self.element());
        }
    }
}
