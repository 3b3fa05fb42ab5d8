//! CUDA's memory, through the driver API of a libcuda that the application has loaded.
#![allow(unsafe_code, non_snake_case)]

use super::{Accelerator, Copy, CopyId};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::DmaBuf;
use libloading::os::unix::Library;
use slab::Slab;
use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A context, a stream or an event.
type Handle = usize;

const NOT_READY: c_int = 600;
const ATTRIBUTE_CONTEXT: c_int = 1;
const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
const ATTRIBUTE_BUFFER_ID: c_int = 7;
const ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const ATTRIBUTE_RANGE_START: c_int = 11;
const ATTRIBUTE_RANGE_SIZE: c_int = 12;
const MEMORY_TYPE_DEVICE: u64 = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HOST_REGISTER_PORTABLE: c_uint = 1;
const CONTEXT_MAP_HOST: c_uint = 8;
const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
/// The legacy default stream, and the calling thread's own.
const DEFAULT_STREAMS: [Handle; 2] = [1, 2];
const HANDLE_TYPE_DMA_BUF: c_int = 1;

macro_rules! driver {
    ($($name:ident($($argument:ty),*);)*) => {
        struct Driver {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int),*
        }

        impl Driver {
            fn find(library: &Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: each field has its symbol's type.
                Ok(unsafe { Self { $($name: *library.get(concat!(stringify!($name), "\0").as_bytes())?),* } })
            }
        }
    };
}

driver! {
    cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64);
    cuPointerSetAttribute(*const c_void, c_int, u64);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetFlags(*mut c_uint);
    cuStreamSynchronize(Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
}

type Export = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> c_int;
type SetFlags = unsafe extern "C" fn(c_uint) -> c_int;

/// The streams and events of one context. They last as long as their context, which the application may destroy before ferrule ends.
#[derive(Default)]
struct Queues {
    /// A stream for each direction, so that the two overlap. Each is 0 until it is needed.
    streams: [Handle; 2],
    idle_events: Vec<Handle>,
}

pub struct Cuda {
    driver: Driver,
    /// The driver has this call from CUDA 11.7 on, and the next from 12.1 on.
    export: Option<Export>,
    set_flags: Option<SetFlags>,
    queues: HashMap<Handle, Queues>,
    /// The primary context of each device by its ordinal, for memory that belongs to no context.
    primary_contexts: HashMap<u64, Handle>,
    /// The context and the event of each copy that is under way.
    copies: Slab<(Handle, Handle)>,
    /// Staging buffers, with the context in which they were pinned, if that worked.
    pinned: HashMap<usize, Option<Handle>>,
    _library: Library,
}

fn check(code: c_int, call: &str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Status::System.because(format!("{call} failed with CUDA error {code}"))) }
}

fn address_of(memory: Span) -> u64 {
    memory.start().expose_provenance() as u64
}

/// Only memory from cuMemAlloc keeps its pages for as long as its buffer id. Memory from cuMemCreate or a pool can be
/// mapped anew piece by piece, and is known by having no context, or by having refused SYNC_MEMOPS.
pub(super) fn lasting_id([context, synchronizes, id, start, size]: [u64; 5], end: u64) -> Option<u64> {
    (context != 0 && synchronizes != 0 && end <= start + size).then_some(id)
}

impl Cuda {
    /// Whether any library has been loaded since this was last asked. It is far cheaper than `find`.
    pub fn may_be_new() -> bool {
        static LOADS: AtomicU64 = AtomicU64::new(0);
        unsafe extern "C" fn compare(first: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid entry.
            let loads = unsafe { (*first).dlpi_adds };
            if LOADS.swap(loads, Relaxed) == loads { -1 } else { 1 }
        }
        // SAFETY: the callback has that signature, and stops at the first entry.
        unsafe { libc::dl_iterate_phdr(Some(compare), std::ptr::null_mut()) > 0 }
    }

    /// Loads nothing, so a job without CUDA never pays for it.
    pub fn find() -> Result<Self> {
        // SAFETY: a library that is loaded already runs no initialiser.
        let library = unsafe { Library::open(Some("libcuda.so.1"), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        let library =
            library.map_err(|_| Status::Unreachable.because("the application has not loaded libcuda.so.1"))?;
        let driver = Driver::find(&library).map_err(|error| Status::System.because(error))?;
        // SAFETY: that is the symbol's type.
        let export = unsafe { library.get(b"cuMemGetHandleForAddressRange\0") }.ok().map(|symbol| *symbol);
        // SAFETY: as above.
        let set_flags = unsafe { library.get(b"cuCtxSetFlags\0") }.ok().map(|symbol| *symbol);
        let (queues, primary_contexts, copies, pinned) = Default::default();
        Ok(Self { driver, export, set_flags, queues, primary_contexts, copies, pinned, _library: library })
    }

    /// The attributes are all 0 for memory that CUDA does not know.
    fn attributes<const N: usize>(&self, mut names: [c_int; N], memory: Span) -> [u64; N] {
        let mut values = [0; N];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: no attribute is longer than its place.
        let code = unsafe {
            (self.driver.cuPointerGetAttributes)(
                N as c_uint,
                names.as_mut_ptr(),
                places.as_mut_ptr(),
                address_of(memory),
            )
        };
        if code == 0 { values } else { [0; N] }
    }

    fn context_of(&mut self, memory: Span) -> Result<Handle> {
        let [context, ordinal] = self.attributes([ATTRIBUTE_CONTEXT, ATTRIBUTE_DEVICE_ORDINAL], memory);
        if context == 0 && !self.primary_contexts.contains_key(&ordinal) {
            let (mut device, mut primary) = (0, 0);
            // SAFETY: the outputs are ours.
            unsafe {
                check((self.driver.cuDeviceGet)(&mut device, ordinal as c_int), "cuDeviceGet")?;
                check((self.driver.cuDevicePrimaryCtxRetain)(&mut primary, device), "cuDevicePrimaryCtxRetain")?;
            }
            self.primary_contexts.insert(ordinal, primary);
        }
        Ok(if context == 0 { self.primary_contexts[&ordinal] } else { context as Handle })
    }

    /// The calling thread may have another context, or none.
    fn within<T>(&mut self, context: Handle, action: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // SAFETY: the context is the driver's.
        check(unsafe { (self.driver.cuCtxPushCurrent_v2)(context) }, "cuCtxPushCurrent")?;
        let outcome = action(self);
        // SAFETY: it takes off what was pushed.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut 0) };
        outcome
    }

    /// The application's cudaMemcpy may return before its bytes have landed, where neither our streams nor an adapter
    /// would wait for them. SYNC_MEMOPS ends that for later copies, and this call waits for earlier ones.
    #[cold]
    fn synchronize(&mut self, memory: Span) -> Result<()> {
        let (own, mut current) = (self.context_of(memory)?, 0);
        // SAFETY: the value is a boolean of any width, and the output is ours.
        let has_attribute = unsafe {
            check((self.driver.cuCtxGetCurrent)(&mut current), "cuCtxGetCurrent")?;
            (self.driver.cuPointerSetAttribute)((&raw const ON).cast(), ATTRIBUTE_SYNC_MEMOPS, address_of(memory)) == 0
        };
        // The application may have copied in the memory's context, or in that of its thread.
        for context in std::iter::once(own).chain(Some(current).filter(|&other| other != 0 && other != own)) {
            self.within(context, |cuda| {
                // Memory from cuMemCreate refuses the attribute, and needs the flag of the whole context instead.
                if !has_attribute && cuda.set_context_flag() {
                    return Ok(());
                }
                // SAFETY: every context has these streams.
                let wait = |stream| check(unsafe { (cuda.driver.cuStreamSynchronize)(stream) }, "cuStreamSynchronize");
                DEFAULT_STREAMS.into_iter().try_for_each(wait)
            })?;
        }
        Ok(())
    }

    /// Gives the current context the flag SYNC_MEMOPS if the driver can, and returns whether it had that already.
    fn set_context_flag(&self) -> bool {
        let mut flags = 0;
        // SAFETY: the output is ours.
        unsafe {
            if (self.driver.cuCtxGetFlags)(&mut flags) == 0 && flags & CONTEXT_SYNC_MEMOPS == 0 {
                // The call overwrites all flags. MAP_HOST is always in effect, and is not among those that it takes.
                self.set_flags.map(|set| set(flags & !CONTEXT_MAP_HOST | CONTEXT_SYNC_MEMOPS));
            }
        }
        flags & CONTEXT_SYNC_MEMOPS != 0
    }

    /// The context must be current.
    fn enqueue(&mut self, context: Handle, Copy { device, staging, is_to_device }: Copy) -> Result<CopyId> {
        let (driver, queues) = (&self.driver, self.queues.entry(context).or_default());
        let (stream, mut event) =
            (&mut queues.streams[usize::from(is_to_device)], queues.idle_events.pop().unwrap_or(0));
        let [to, from] = if is_to_device { [device, staging] } else { [staging, device] }.map(address_of);
        // SAFETY: the outputs are ours, and both sides of the copy last until it has ended.
        unsafe {
            // Without this the copy is still right, but not in the background.
            self.pinned.entry(staging.start().addr()).or_insert_with(|| {
                let code = (driver.cuMemHostRegister_v2)(staging.start().cast(), staging.len(), HOST_REGISTER_PORTABLE);
                (code == 0).then_some(context)
            });
            if *stream == 0 {
                check((driver.cuStreamCreate)(stream, STREAM_NON_BLOCKING), "cuStreamCreate")?;
            }
            if event == 0 {
                check((driver.cuEventCreate)(&mut event, EVENT_DISABLE_TIMING), "cuEventCreate")?;
            }
            check((driver.cuMemcpyAsync)(to, from, device.len(), *stream), "cuMemcpyAsync")?;
            check((driver.cuEventRecord)(event, *stream), "cuEventRecord")?;
        }
        Ok(self.copies.insert((context, event)) as CopyId)
    }
}

impl Accelerator for Cuda {
    fn holds(&mut self, memory: Span) -> bool {
        let [kind, synchronizes] = self.attributes([ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_SYNC_MEMOPS], memory);
        if kind == MEMORY_TYPE_DEVICE && synchronizes == 0 {
            self.synchronize(memory).unwrap_or_else(|error| log::warn!("a cudaMemcpy may not have ended: {error}"));
        }
        kind == MEMORY_TYPE_DEVICE
    }

    fn start_copy(&mut self, copy: Copy) -> Result<CopyId> {
        let context = self.context_of(copy.device)?;
        self.within(context, |cuda| cuda.enqueue(context, copy))
    }

    fn has_ended(&mut self, copy: CopyId) -> Result<bool> {
        let (context, event) = self.copies[copy as usize];
        // SAFETY: the event is ours.
        let code = unsafe { (self.driver.cuEventQuery)(event) };
        if code == NOT_READY {
            return Ok(false);
        }
        self.copies.remove(copy as usize);
        self.queues.entry(context).or_default().idle_events.push(event);
        check(code, "a copy").map(|()| true)
    }

    fn export(&mut self, memory: Span) -> Option<DmaBuf> {
        let (export, context, page) = (self.export?, self.context_of(memory).ok()?, rustix::param::page_size());
        let (offset, mut file) = (memory.start().addr() % page, -1);
        let (start, len) = (address_of(memory) - offset as u64, (offset + memory.len()).next_multiple_of(page));
        // SAFETY: the output is ours, and after success it is a new file.
        unsafe {
            self.within(context, |_| check(export(&mut file, start, len, HANDLE_TYPE_DMA_BUF, 0), "export")).ok()?;
            Some(DmaBuf { file: OwnedFd::from_raw_fd(file), offset: offset as u64 })
        }
    }

    fn allocation(&mut self, memory: Span) -> Option<u64> {
        let names = [
            ATTRIBUTE_CONTEXT,
            ATTRIBUTE_SYNC_MEMOPS,
            ATTRIBUTE_BUFFER_ID,
            ATTRIBUTE_RANGE_START,
            ATTRIBUTE_RANGE_SIZE,
        ];
        lasting_id(self.attributes(names, memory), address_of(memory) + memory.len() as u64)
    }

    fn forget(&mut self, staging: Span) {
        if let Some(context) = self.pinned.remove(&staging.start().addr()).flatten() {
            // SAFETY: it was registered there, and no copy uses it.
            let unpin =
                |cuda: &mut Self| check(unsafe { (cuda.driver.cuMemHostUnregister)(staging.start().cast()) }, "unpin");
            // CUDA may have ended first.
            let _ = self.within(context, unpin);
        }
    }
}

static ON: u64 = 1;
