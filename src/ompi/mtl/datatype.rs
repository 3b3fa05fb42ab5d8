//! Open MPI's derived datatypes: reading their descriptions, and keeping them alive for exactly as long as needed.

use super::library::Library;
use crate::base::buffer::Buffer;
use crate::base::layout::{Blocks, Cursor, Description, Packer, Step};
use crate::base::span::Span;
use crate::ompi::layout::mtl::{DATATYPE_CONTIGUOUS, DATATYPE_NO_GAPS, DATATYPE_PREDEFINED, Request};
use crate::ompi::layout::{DATATYPE_LOOP, Datatype, DatatypeEntry, PmlRequest};
use crate::ompi::object::add_references;
use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

impl Datatype {
    #[inline(always)]
    pub fn is_derived(&self) -> bool {
        self.flags & DATATYPE_PREDEFINED == 0
    }

    /// Whether so many elements have no gaps.
    #[inline(always)]
    pub fn is_flat(&self, count: usize) -> bool {
        self.flags & DATATYPE_NO_GAPS != 0 || (self.flags & DATATYPE_CONTIGUOUS != 0 && count == 1)
    }
}

/// A committed datatype's optimized description.
pub struct Entries {
    count: usize,
    entries: *const DatatypeEntry,
    basic_datatypes: *const *const Datatype,
}

impl Entries {
    /// # Safety
    /// The datatype must be committed, and stay alive while this is in use.
    #[inline(always)]
    pub unsafe fn of(datatype: *const Datatype, basic_datatypes: *const *const Datatype) -> Self {
        // SAFETY: the caller's promise.
        let (count, entries) = unsafe { ((*datatype).entry_count, (*datatype).entries) };
        Self { count, entries, basic_datatypes }
    }
}

impl Description for Entries {
    fn steps(&self) -> usize {
        self.count
    }

    #[inline(always)]
    unsafe fn step(&self, index: usize) -> Step {
        // SAFETY: the caller's promise. An entry that neither opens nor closes a loop names a basic datatype.
        unsafe {
            let DatatypeEntry { kind, count, block_len, stride, offset, .. } = *self.entries.add(index);
            if kind == DATATYPE_LOOP {
                return Step::Loop { steps: count as usize - 1, repeats: block_len as u32 as usize, stride: offset };
            }
            let len = block_len * (**self.basic_datatypes.add(kind.into())).size;
            Step::Blocks(Blocks { offset, count: count as usize, len, stride })
        }
    }
}

/// A reference to a datatype.
struct Held(*const Datatype);

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: `Typed::new` has taken this reference.
        unsafe { add_references_if_derived(self.0, -1) }
    }
}

/// # Safety
/// The caller must hold a reference to the datatype, unless that is predefined.
unsafe fn add_references_if_derived(datatype: *const Datatype, count: i32) {
    // SAFETY: the caller's promise.
    unsafe {
        if (*datatype).is_derived() {
            add_references(datatype.cast_mut().cast(), count);
        }
    }
}

/// Host memory that a datatype lays out, and how far it has been packed or unpacked.
pub struct Typed {
    cursor: Cursor<Entries>,
    len: usize,
    _datatype: Held,
}

impl Typed {
    /// # Safety
    /// The arguments must be those of an MPI call, and the memory is not used after that has completed.
    #[inline]
    pub unsafe fn new(library: &Library, base: *const u8, count: usize, datatype: *const Datatype) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            add_references_if_derived(datatype, 1);
            let Datatype { size, lower_bound, upper_bound, .. } = *datatype;
            let cursor =
                Cursor::new(Entries::of(datatype, library.basic_datatypes), base, count, upper_bound - lower_bound);
            Self { cursor, len: count * size, _datatype: Held(datatype) }
        }
    }

    /// # Safety
    /// As for `Buffer::scattered`, with this as the packer.
    #[inline(always)]
    pub unsafe fn buffer(&mut self) -> Buffer {
        // SAFETY: the caller's promise.
        unsafe { Buffer::scattered(&mut self.cursor, self.len) }
    }
}

impl Packer for Typed {
    fn pack(&mut self, room: Span) {
        self.cursor.pack(room);
    }

    fn unpack(&mut self, data: Span) {
        self.cursor.unpack(data);
    }
}

type Free = unsafe extern "C" fn(*mut *mut Request) -> c_int;

/// What `free_send` needs, which may run after the MTL has been finalized: pml/cm's one function for freeing sends,
/// and MPI_BYTE.
static FREE_OF_CM: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static BYTE_DATATYPE: AtomicPtr<Datatype> = AtomicPtr::new(std::ptr::null_mut());

/// Up to 4.1.6 and 5.0.3, pml/cm takes a second reference to a send's datatype where it should drop the first. So the
/// request's free function is replaced by one that drops the reference itself, which is right for every version.
///
/// # Safety
/// `request` must be a send request of pml/cm's that is not being freed.
#[inline(always)]
pub unsafe fn mend_leak(library: &Library, request: *mut Request) {
    // SAFETY: the caller's promise.
    unsafe {
        let is_derived = (*(*request.cast::<PmlRequest>()).datatype).is_derived();
        // pml/cm reuses its requests, so this one may have been mended already.
        if is_derived && (*request).free as *const () != free_send as *const () {
            BYTE_DATATYPE.store(library.byte_datatype.cast_mut(), Relaxed);
            FREE_OF_CM.store(std::mem::replace(&mut (*request).free, free_send) as *mut (), Relaxed);
        }
    }
}

#[inline(never)]
unsafe extern "C" fn free_send(handle: *mut *mut Request) -> c_int {
    // SAFETY: called through a send request of pml/cm's, which holds a reference to its datatype. A send that is still
    // under way has one of its own in `Typed`, or needs none.
    unsafe {
        let request = (*handle).cast::<PmlRequest>();
        let datatype = std::mem::replace(&mut (*request).datatype, BYTE_DATATYPE.load(Relaxed));
        let code = std::mem::transmute::<*mut (), Free>(FREE_OF_CM.load(Relaxed))(handle);
        add_references_if_derived(datatype, -1);
        code
    }
}
