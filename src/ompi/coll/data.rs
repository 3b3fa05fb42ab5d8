//! The buffers of a collective, as the protocols take them.

use super::device::DeviceData;
use super::library::Library;
use crate::base::buffer::Buffer;
use crate::base::layout::Packer;
use crate::base::span::Span;
use crate::ompi::layout::Datatype;
use crate::ompi::mtl::{Typed, flat};
use std::ptr::NonNull;

/// An address, a count and a datatype.
pub type Argument = (*const u8, usize, *const Datatype);

/// What it takes to make `Data` on one communicator.
#[derive(Clone, Copy)]
pub struct Reach {
    pub library: &'static Library,
    pub may_meet_device_memory: bool,
}

/// One buffer, with its packer if it needs one.
pub struct Data {
    pub buffer: Buffer,
    packer: Option<NonNull<dyn Packer>>,
}

impl Data {
    pub const NONE: Self = Self { buffer: Buffer::EMPTY, packer: None };

    /// # Safety
    /// The argument must be an MPI call's, which lasts while the data does, and `buffer` must not outlast the data.
    /// Only input may be read, and only output written.
    #[inline(always)]
    pub unsafe fn new(reach: Reach, argument: Argument, is_input: bool) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match flat(argument.0, argument.1, argument.2).filter(|_| !reach.may_meet_device_memory) {
                Some(span) => Self { buffer: span.into(), packer: None },
                None => Self::in_general(reach, argument, is_input),
            }
        }
    }

    /// # Safety
    /// As for `new`.
    #[inline(never)]
    unsafe fn in_general(reach: Reach, argument @ (base, count, datatype): Argument, is_input: bool) -> Self {
        // SAFETY: the caller's promise. The packer stays where it is until `drop`.
        unsafe {
            let on_device = reach.may_meet_device_memory.then(|| DeviceData::new(reach.library, argument, is_input));
            let packer: Box<dyn Packer> = match (on_device.flatten(), flat(base, count, datatype)) {
                (Some(data), _) => Box::new(data),
                (None, Some(span)) => return Self { buffer: span.into(), packer: None },
                (None, None) => Box::new(Typed::new(&reach.library.base, base, count, datatype)),
            };
            let mut packer = NonNull::from(Box::leak(packer));
            Self { buffer: Buffer::scattered(packer.as_mut(), count * (*datatype).size), packer: Some(packer) }
        }
    }
}

impl Drop for Data {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(packer) = self.packer {
            // SAFETY: it came from a box.
            drop(unsafe { Box::from_raw(packer.as_ptr()) });
        }
    }
}

/// A buffer with a block for each rank.
pub enum Blocks {
    Flat { whole: Span, len: usize },
    Packed(Vec<Data>),
}

impl Blocks {
    /// The argument describes the first block.
    ///
    /// # Safety
    /// As for `Data::new`.
    #[inline(always)]
    pub unsafe fn new(reach: Reach, (base, count, datatype): Argument, ranks: usize, is_input: bool) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match Data::new(reach, (base, count * ranks, datatype), is_input).buffer {
                Buffer::Flat(whole) => Self::Flat { whole, len: count * (*datatype).size },
                Buffer::Scattered(_) => {
                    let block = |rank| Data::new(reach, block_of((base, count, datatype), rank), is_input);
                    Self::Packed((0..ranks).map(block).collect())
                }
            }
        }
    }

    #[inline(always)]
    pub fn of(&self, rank: usize) -> Buffer {
        match *self {
            Self::Flat { whole, len } => whole.skip(rank * len).take(len).into(),
            Self::Packed(ref blocks) => blocks[rank].buffer,
        }
    }
}

/// # Safety
/// The datatype must be alive.
#[inline(always)]
pub unsafe fn block_of((base, count, datatype): Argument, rank: usize) -> Argument {
    // SAFETY: the caller's promise.
    let extent = unsafe { (*datatype).upper_bound - (*datatype).lower_bound };
    (base.wrapping_offset((rank * count) as isize * extent), count, datatype)
}
