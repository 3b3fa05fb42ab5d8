//! A message's memory as the engine takes it: where it lies, or a packed copy of device memory that it cannot reach.

use super::datatype::Typed;
use super::library::Library;
use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::engine::Engine;
use crate::memory::cuda::Cuda;
use crate::ompi::convertor::pack;
use crate::ompi::layout::mtl::CONVERTOR_SEND;
use crate::ompi::layout::{CONVERTOR_DEVICE, CONVERTOR_UNIFIED, Convertor, Datatype};

/// # Safety
/// The arguments must be those of an MPI call. The span lasts until that has completed.
#[inline(always)]
pub unsafe fn flat(buffer: *const u8, count: usize, datatype: *const Datatype) -> Option<Span> {
    // SAFETY: the caller's promise.
    unsafe {
        let Datatype { size, true_lower_bound, .. } = *datatype;
        (*datatype).is_flat(count).then(|| Span::new(buffer.wrapping_offset(true_lower_bound), count * size))
    }
}

pub enum Data {
    Flat(Span),
    OnDevice(Span),
    Scattered(Typed),
    /// Only Open MPI's convertor can copy scattered device memory, and only on the host's threads.
    Packed(Storage),
}

/// Whether the engine can copy this memory by itself, and so overlap the copying with the sending.
#[cold]
pub fn can_stage(engine: &Engine, memory: Span) -> bool {
    if !engine.has_accelerator() && Cuda::may_be_new() {
        // The application may load CUDA later, or have another make of device.
        let _ = Cuda::find().and_then(|cuda| engine.set_accelerator(Box::new(cuda)));
    }
    engine.is_on_device(memory)
}

impl Data {
    /// # Safety
    /// `convertor` must be pml/cm's for a request, and the data is not used after that has completed.
    #[inline(always)]
    pub unsafe fn to_receive(library: &Library, engine: &Engine, convertor: *const Convertor) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let Convertor { flags, total, datatype, count, base, .. } = *convertor;
            if total == 0 {
                return Ok(Self::Flat(Span::EMPTY));
            }
            match (flat(base, count, datatype), flags & (CONVERTOR_DEVICE | CONVERTOR_UNIFIED) != 0) {
                (Some(span), false) => Ok(Self::Flat(span)),
                (None, false) => Ok(Self::Scattered(Typed::new(library, base, count, datatype))),
                (Some(span), true) if can_stage(engine, span) => Ok(Self::OnDevice(span)),
                (_, true) => Storage::try_new(total).map(Self::Packed),
            }
        }
    }

    /// # Safety
    /// As for `to_receive`.
    #[inline(always)]
    pub unsafe fn to_send(library: &Library, engine: &Engine, convertor: *mut Convertor) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            // Up to 4.1.5, pml/cm half fills the convertor of a flat send, and has added the lower bound already.
            if (*convertor).flags & CONVERTOR_SEND == 0 {
                let span = Span::new((*convertor).base, (*convertor).total);
                // It has not looked where the buffer lies either.
                let is_on_device = library.has_cuda() && can_stage(engine, span);
                return Ok(if is_on_device { Self::OnDevice(span) } else { Self::Flat(span) });
            }
            let data = Self::to_receive(library, engine, convertor)?;
            if let Self::Packed(copy) = &data {
                let room = copy.span();
                assert!(pack(library.host, convertor, room) == room.len(), "Open MPI packed a part of a message");
            }
            Ok(data)
        }
    }

    #[inline(always)]
    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::OnDevice(_))
    }

    /// # Safety
    /// The data must stay where it is, and unused, until the request that is given the buffer has ended.
    #[inline(always)]
    pub unsafe fn buffer(&mut self) -> Buffer {
        match self {
            Self::Flat(span) | Self::OnDevice(span) => Buffer::Flat(*span),
            Self::Packed(copy) => Buffer::Flat(copy.span()),
            // SAFETY: the caller's promise.
            Self::Scattered(typed) => unsafe { typed.buffer() },
        }
    }

    /// Puts the first `len` bytes of a packed copy where the receiver wants them.
    ///
    /// # Safety
    /// `convertor` must be the one that the data was made for.
    #[inline(always)]
    pub unsafe fn unpack(&self, library: &Library, convertor: *mut Convertor, mut len: usize) {
        if let (Self::Packed(copy), 1..) = (self, len) {
            let mut vector = libc::iovec { iov_base: copy.span().start().cast(), iov_len: len };
            // SAFETY: the caller's promise.
            unsafe { (library.unpack)(convertor, &mut vector, &mut 1, &mut len) };
        }
    }
}
