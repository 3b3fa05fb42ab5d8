//! A message's bytes in one piece: where they lie if they are flat and the engine can reach them, and otherwise in a packed copy.

use super::library::Library;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::engine::Engine;
use crate::memory::cuda::Cuda;
use crate::ompi::convertor::pack;
use crate::ompi::layout::mtl::{CONVERTOR_SEND, DATATYPE_CONTIGUOUS, DATATYPE_NO_GAPS};
use crate::ompi::layout::{CONVERTOR_DEVICE, CONVERTOR_UNIFIED, Convertor, Datatype};

/// # Safety
/// The arguments must be those of an MPI call. The span lasts until that has completed.
#[inline(always)]
pub unsafe fn flat(buffer: *const u8, count: usize, datatype: *const Datatype) -> Option<Span> {
    // SAFETY: the caller's promise.
    unsafe {
        let Datatype { flags, size, true_lower_bound, .. } = *datatype;
        let is_flat = flags & DATATYPE_NO_GAPS != 0 || (flags & DATATYPE_CONTIGUOUS != 0 && count == 1);
        is_flat.then(|| Span::new(buffer.wrapping_offset(true_lower_bound), count * size))
    }
}

pub struct Data {
    pub span: Span,
    /// It owns the span's memory, unless it is empty.
    copy: Vec<u8>,
    pub is_on_device: bool,
}

/// Whether the engine can copy this memory by itself, and so overlap the copying with the sending.
#[cold]
fn can_stage(engine: &Engine, memory: Span) -> bool {
    if !engine.enter().tagged.has_accelerator() && Cuda::may_be_new() {
        // The application may load CUDA later, or have another make of device.
        let _ = Cuda::find().and_then(|cuda| engine.set_accelerator(Box::new(cuda)));
    }
    engine.is_on_device(memory)
}

impl Data {
    /// # Safety
    /// `convertor` must be pml/cm's for a request, and the data is not used after that has completed.
    #[inline(always)]
    pub unsafe fn to_receive(engine: &Engine, convertor: *const Convertor) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let Convertor { flags, total, datatype, count, base, .. } = *convertor;
            let is_on_device = flags & (CONVERTOR_DEVICE | CONVERTOR_UNIFIED) != 0;
            let span = (total > 0).then(|| flat(base, count, datatype)).flatten();
            match span.filter(|&span| !is_on_device || can_stage(engine, span)) {
                Some(span) => Ok(Self { span, copy: Vec::new(), is_on_device }),
                None => Self::room_for(total),
            }
        }
    }

    fn room_for(len: usize) -> Result<Self> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(len)
            .map_err(|_| Status::NoMemory.because(format!("no memory to pack {len} bytes in")))?;
        // SAFETY: the room lasts as long as the vector.
        Ok(Self { span: unsafe { Span::new(copy.as_mut_ptr(), len) }, copy, is_on_device: false })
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
                return Ok(Self {
                    span,
                    copy: Vec::new(),
                    is_on_device: library.has_cuda() && can_stage(engine, span),
                });
            }
            let data = Self::to_receive(engine, convertor)?;
            if data.copy.capacity() > 0 {
                assert!(
                    pack(library.host, convertor, data.span) == data.span.len(),
                    "Open MPI packed a part of a message"
                );
            }
            Ok(data)
        }
    }

    /// Puts the first `len` bytes where the receiver wants them.
    ///
    /// # Safety
    /// `convertor` must be the one that the data was made for.
    #[inline(always)]
    pub unsafe fn unpack(self, library: &Library, convertor: *mut Convertor, mut len: usize) {
        if self.copy.capacity() > 0 && len > 0 {
            let mut vector = libc::iovec { iov_base: self.span.start().cast(), iov_len: len };
            // SAFETY: the caller's promise.
            unsafe { (library.unpack)(convertor, &mut vector, &mut 1, &mut len) };
        }
    }
}
