//! The host's operations for memory that the CPU must not touch.

use super::call::{call, ferrule_t, required};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::DmaBuf;
use crate::engine::Engine;
use crate::memory::cuda::Cuda;
use crate::memory::{Accelerator, Copy, CopyId};
use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

/// Operations on memory that the CPU must not touch, such as a GPU's.
///
/// They are called one at a time, inside calls to ferrule and on the caller's thread, and must not call ferrule.
#[repr(C)]
pub struct ferrule_device_memory_t {
    /// Set this to `sizeof(ferrule_device_memory_t)`.
    pub size: usize,
    pub context: *mut c_void,
    /// Returns 1 if these bytes are device memory, and otherwise 0.
    pub classify: Option<unsafe extern "C" fn(context: *mut c_void, address: *const c_void, length: usize) -> c_int>,
    /// Starts a copy, one side of which is host memory, and names it in `*copy`. Returns 0, or less after a failure.
    /// A copy must end without further calls. Copies may end in any order.
    pub start_copy: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            to: *mut c_void,
            from: *const c_void,
            length: usize,
            copy: *mut u64,
        ) -> c_int,
    >,
    /// Returns 0 while the copy goes on, 1 once it has ended, or less than 0 if it failed. After that it is not asked again.
    pub poll_copy: Option<unsafe extern "C" fn(context: *mut c_void, copy: u64) -> c_int>,
    /// May be NULL. Returns a new dma-buf file descriptor, which ferrule closes, and sets `*offset` to where `address`
    /// lies in it. After -1 the memory is copied instead.
    pub export_dmabuf: Option<
        unsafe extern "C" fn(context: *mut c_void, address: *const c_void, length: usize, offset: *mut u64) -> c_int,
    >,
}

/// cbindgen:ignore
struct Operations(ferrule_device_memory_t);

// SAFETY: the header says which threads call them.
unsafe impl Send for Operations {}

fn outcome(code: c_int, name: &str) -> Result<bool> {
    if code < 0 { Err(Status::System.because(format!("the host's {name} gave {code}"))) } else { Ok(code > 0) }
}

impl Accelerator for Operations {
    fn holds(&mut self, memory: Span) -> bool {
        // SAFETY: the host vouches for its operations.
        self.0
            .classify
            .is_some_and(|classify| unsafe { classify(self.0.context, memory.start().cast(), memory.len()) } > 0)
    }

    fn start_copy(&mut self, Copy { device, staging, is_to_device }: Copy) -> Result<CopyId> {
        let ([to, from], mut copy) = (if is_to_device { [device, staging] } else { [staging, device] }, 0);
        let start = self.0.start_copy.ok_or(Status::Internal)?;
        // SAFETY: as above, and both sides last until the copy has ended.
        let code = unsafe { start(self.0.context, to.start().cast(), from.start().cast(), device.len(), &mut copy) };
        outcome(code, "start_copy").map(|_| copy)
    }

    fn has_ended(&mut self, copy: CopyId) -> Result<bool> {
        let poll = self.0.poll_copy.ok_or(Status::Internal)?;
        // SAFETY: as above.
        outcome(unsafe { poll(self.0.context, copy) }, "poll_copy")
    }

    fn export(&mut self, memory: Span) -> Option<DmaBuf> {
        let mut offset = 0;
        // SAFETY: as above, and the file is ours.
        unsafe {
            let file = self.0.export_dmabuf?(self.0.context, memory.start().cast(), memory.len(), &mut offset);
            (file >= 0).then(|| DmaBuf { file: OwnedFd::from_raw_fd(file), offset })
        }
    }
}

/// For the calls that would touch it.
#[inline(always)]
pub(super) fn refuse_device_memory(engine: &Engine, memory: Span) -> Result<Span> {
    #[cold]
    fn refusal() -> crate::base::error::Error {
        Status::Invalid.because("the buffer is device memory, which only the ferrule_tagged_ calls take")
    }
    if engine.is_on_device(memory) { Err(refusal()) } else { Ok(memory) }
}

/// Lets the `ferrule_tagged_` calls take device memory. Other calls then refuse it. An engine takes operations once.
///
/// A receive whose copy fails ends with SYSTEM. A send whose copy fails loses its peer, who may have a part of it.
///
/// Ownership: the struct is copied. Its functions and context must last until every user of the engine has finalized.
/// Threads: the usual rule. Errors: INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_set_device_memory(
    ferrule: *mut ferrule_t,
    operations: *const ferrule_device_memory_t,
) -> c_int {
    // SAFETY: the pointers are NULL or valid, and the struct is read only if it says that it is long enough.
    unsafe {
        call(ferrule, |_, engine| {
            let operations = required(operations, "operations")?;
            if operations.cast::<usize>().read() < size_of::<ferrule_device_memory_t>() {
                return Err(Status::Invalid.because("set `operations->size` to the size of its struct"));
            }
            let operations = operations.read();
            if operations.classify.is_none() || operations.start_copy.is_none() || operations.poll_copy.is_none() {
                return Err(Status::Invalid.because("`classify`, `start_copy` and `poll_copy` must not be NULL"));
            }
            engine.set_accelerator(Box::new(Operations(operations)))
        })
    }
}

/// As `ferrule_set_device_memory`, with ferrule's own operations for CUDA. They set SYNC_MEMOPS on the buffers they see.
///
/// Ownership: nothing changes hands. Threads: the usual rule.
/// Errors: INVALID, SYSTEM, and UNREACHABLE unless the application has loaded libcuda already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_use_cuda(ferrule: *mut ferrule_t) -> c_int {
    // SAFETY: the handle is NULL or valid.
    unsafe { call(ferrule, |_, engine| engine.set_accelerator(Box::new(Cuda::find()?))) }
}
