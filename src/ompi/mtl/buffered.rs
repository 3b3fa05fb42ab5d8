//! Persistent buffered sends. Up to 5.0.10, pml/cm sends wrong bytes when one is started again, so each start of
//! ours is a buffered send of its own.

use super::Mtl;
use super::datatype::mend_leak;
use super::patch::original;
use crate::ompi::layout::mtl::*;
use crate::ompi::layout::{Datatype, SUCCESS};
use std::ffi::c_int;

#[repr(C)]
struct Persistent {
    base: Request,
    arguments: (*mut u8, usize, *const Datatype, c_int, c_int),
    /// pml/cm's request, never started. It keeps the communicator and the datatype alive.
    keeper: *mut Request,
}

pub unsafe extern "C" fn isend_init(
    buffer: *mut u8,
    count: usize,
    datatype: *const Datatype,
    rank: c_int,
    tag: c_int,
    mode: c_int,
    communicator: *mut Communicator,
    request: *mut *mut Request,
) -> c_int {
    // SAFETY: called through the patched table, with valid arguments.
    unsafe {
        let code = (original().isend_init)(buffer, count, datatype, rank, tag, mode, communicator, request);
        if code == SUCCESS {
            mend_leak(&Mtl::get().library, *request);
        }
        if code == SUCCESS && mode == MODE_BUFFERED {
            let (complete, state, blank) = (REQUEST_COMPLETED, REQUEST_INACTIVE, Mtl::get().blank_request(free));
            let base = Request { complete, state, is_persistent: true, start: Some(start), communicator, ..blank };
            let ours = Persistent { base, arguments: (buffer, count, datatype, rank, tag), keeper: *request };
            *request = Box::into_raw(Box::new(ours)).cast();
        }
        code
    }
}

unsafe extern "C" fn start(count: usize, requests: *mut *mut Request) -> c_int {
    for at in 0..count {
        // SAFETY: called with requests that all have this function. A buffered send is complete once it has started.
        unsafe {
            let Persistent { base, arguments: (buffer, count, datatype, rank, tag), .. } =
                &mut *(*requests.add(at)).cast();
            let mut single = std::ptr::null_mut();
            let code = (original().isend)(
                *buffer,
                *count,
                *datatype,
                *rank,
                *tag,
                MODE_BUFFERED,
                base.communicator,
                &mut single,
            );
            if code != SUCCESS {
                return code;
            }
            ((*single).free)(&mut single);
            base.state = REQUEST_ACTIVE;
        }
    }
    SUCCESS
}

unsafe extern "C" fn free(handle: *mut *mut Request) -> c_int {
    // SAFETY: called through one of our requests, once.
    unsafe {
        let library = &Mtl::get().library;
        let mut ours = Box::from_raw(handle.replace(library.null_request).cast::<Persistent>());
        library.forget_fortran_index(library.fortran_requests, ours.base.fortran_index);
        ((*ours.keeper).free)(&mut ours.keeper)
    }
}
