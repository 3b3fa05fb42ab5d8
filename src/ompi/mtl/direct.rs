//! Entry points that MPI's sends and receives reach without pml/cm, which costs 25 to 40 ns a message.
//!
//! They are written into `mca_pml`, as Open MPI's own monitoring does. They take flat data in standard and ready mode,
//! and pass all else on. Requests with negative tags are the collectives', which look inside them, so those stay cm's.

use super::communicators::LARGEST_CONTEXT;
use super::data::flat;
use super::patch::{Patch, original};
use super::{Mtl, buffered, copy_status, pattern_of, polls_per_turn, status_of, tag_of};
use crate::base::error::tell_user;
use crate::base::settings::Key;
use crate::base::span::Span;
use crate::engine::Engine;
use crate::ompi::Series;
use crate::ompi::layout::mtl::*;
use crate::ompi::layout::{Component, Datatype, Entry, SUCCESS};
use crate::ompi::parameters::text_of;
use crate::ompi::symbols::Symbols;
use crate::tagged::{LARGEST_IN_ONE_LINE, LARGEST_TINY, Tag};
use crate::transport::Endpoint;
use std::ffi::{CStr, c_int};

fn is_on(name: &CStr) -> bool {
    // SAFETY: where the symbol exists, it is a bool.
    unsafe { Symbols::open().find::<*const bool>(name).is_ok_and(|switch| *switch) }
}

/// The monitor is a plugin of its own in 4.1, and may be built into the library in 5.0.
fn is_monitored(mtl: &Mtl) -> bool {
    // SAFETY: each symbol has that type, the table begins with a function, and dladdr fills in what it is given.
    unsafe {
        let file_of = |function: Entry| {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(function.cast(), &mut found);
            found.dli_fbase
        };
        let selected = Symbols::open().find::<*const Component<Entry>>(c"mca_pml_base_selected_component");
        selected.is_ok_and(|pml| file_of((*pml).calls) != file_of(*mtl.library.pml.cast()))
            || Symbols::open().find::<*const c_int>(c"mca_common_monitoring_enabled").is_ok_and(|level| *level != 0)
    }
}

/// Why the table must be left alone, if it must.
fn obstacle(mtl: &Mtl) -> Option<&'static str> {
    let host = mtl.library.host;
    // SAFETY: the table is at least this long in both series.
    let limits = unsafe { mtl.library.pml.add(PML_LIMITS_OFFSET).cast::<[c_int; 2]>().read() };
    if limits != [LARGEST_CONTEXT as c_int, c_int::MAX] {
        Some("the PML's table has an unknown layout")
    } else if is_monitored(mtl) || text_of(host, c"vprotocol").is_some_and(|name| !name.is_empty()) {
        Some("monitoring or a vprotocol is on")
    } else {
        is_on(c"ompi_ftmpi_enabled").then_some("fault tolerance is on")
    }
}

/// Only a convertor knows whether a buffer is on a device.
pub fn may_meet_device_memory(series: Series) -> bool {
    // SAFETY: the symbol is a component.
    let is_null = || unsafe {
        let selected = Symbols::open().find::<*const Component<()>>(c"opal_accelerator_base_selected_component");
        selected.is_ok_and(|component| (*component).name.starts_with(b"null\0"))
    };
    if series == Series::V4 { is_on(c"opal_cuda_support") } else { !is_null() }
}

/// Returns whether the MTL is entered directly.
///
/// # Safety
/// pml/cm must have been selected, and no MPI call be under way.
pub unsafe fn apply(mtl: &Mtl, engine: &Engine) -> bool {
    let (series, table_obstacle) = (mtl.library.host.series, obstacle(mtl));
    let obstacle = table_obstacle
        .or((!engine.settings.is_on(Key::Direct)).then_some("direct is off"))
        .or(may_meet_device_memory(series).then_some("buffers may be on a GPU"));
    if mtl.member.verbose >= 1 && mtl.library.host.own_name().rank == 0 {
        tell_user(
            obstacle.map_or("the MTL is entered directly".into(), |why| {
                format!("the MTL is entered through pml/cm: {why}")
            }),
        );
    }
    if table_obstacle.is_none() {
        // SAFETY: the caller's promise, and the table has the known layout.
        unsafe {
            let place = mtl.library.pml.add(POINT_TO_POINT_OFFSETS[series as usize]).cast::<PointToPoint>();
            let original = mtl.patch.get_or_init(|| Patch { place, original: *place }).original;
            (*place).isend_init = buffered::isend_init;
            if obstacle.is_none() {
                let irecv = if mtl.has_threads { original.irecv } else { irecv };
                *place = PointToPoint { irecv, recv, isend, send, ..*place };
            }
        }
    }
    obstacle.is_none()
}

/// # Safety
/// No MPI call may be under way.
pub unsafe fn undo(mtl: &Mtl) {
    // SAFETY: the caller's promise.
    mtl.patch.get().into_iter().for_each(|patch| unsafe { *patch.place = patch.original });
}

/// # Safety
/// The arguments must be those of a valid send.
// Each caller gets a closure type of its own, or the panic guard around it would not be inlined.
#[inline(always)]
unsafe fn send_tiny<const BLOCKS: bool>(
    mtl: &Mtl,
    communicator: *mut Communicator,
    rank: c_int,
    tag: c_int,
    data: Span,
) -> bool {
    if data.len() > LARGEST_TINY {
        return false;
    }
    // SAFETY: the caller's promise.
    let own = unsafe { mtl.library.identity(communicator) };
    // SAFETY: as above.
    let to = unsafe { mtl.communicators.known_endpoint(own.index, rank) };
    let tag = tag_of(mtl.communicators.context(own.index), own.rank, tag);
    if to.is_remote() && data.len() <= LARGEST_IN_ONE_LINE {
        return send_tiny_between_hosts(mtl, to, tag.0[0], tag.0[1], data);
    }
    mtl.member.attempt(
        #[inline(always)]
        |engine| engine.send_tiny::<false>(to, tag, data),
    )
}

/// The tag is passed as two words, so that it stays in registers.
#[inline(never)]
fn send_tiny_between_hosts(mtl: &Mtl, to: Endpoint, low: u64, high: u64, data: Span) -> bool {
    mtl.member.attempt(
        #[inline(always)]
        |engine| engine.send_tiny::<true>(to, Tag([low, high]), data),
    )
}

unsafe extern "C" fn send(
    buffer: *mut u8,
    count: usize,
    datatype: *const Datatype,
    rank: c_int,
    tag: c_int,
    mode: c_int,
    communicator: *mut Communicator,
) -> c_int {
    #[inline(never)]
    unsafe fn in_general(communicator: *mut Communicator, rank: c_int, tag: c_int, data: Span) -> c_int {
        // SAFETY: as below.
        unsafe {
            let mtl = Mtl::get();
            mtl.run(|engine| {
                let message = mtl.message(engine, communicator, (rank, tag, MODE_READY), data.into())?;
                let is_sent = engine.send_whole(message)?;
                if is_sent { Ok(SUCCESS) } else { mtl.send_and_wait(engine, message, false) }
            })
        }
    }
    // SAFETY: called through the patched table, with valid arguments.
    unsafe {
        match flat(buffer, count, datatype).filter(|_| mode >= MODE_READY) {
            None => (original().send)(buffer, count, datatype, rank, tag, mode, communicator),
            Some(data) if send_tiny::<true>(Mtl::get(), communicator, rank, tag, data) => SUCCESS,
            Some(data) => in_general(communicator, rank, tag, data),
        }
    }
}

unsafe extern "C" fn isend(
    buffer: *mut u8,
    count: usize,
    datatype: *const Datatype,
    rank: c_int,
    tag: c_int,
    mode: c_int,
    communicator: *mut Communicator,
    request: *mut *mut Request,
) -> c_int {
    /// Returns NULL if it is left to pml/cm.
    #[inline(never)]
    unsafe fn in_general(communicator: *mut Communicator, rank: c_int, tag: c_int, data: Span) -> *mut Request {
        let mut request = std::ptr::null_mut();
        // SAFETY: as below.
        unsafe {
            let mtl = Mtl::get();
            mtl.run(|engine| {
                let message = mtl.message(engine, communicator, (rank, tag, MODE_READY), data.into())?;
                if engine.send_whole(message)? {
                    request = mtl.library.empty_request;
                } else if !mtl.has_threads {
                    request = mtl.start_own::<false>(communicator, |owner| engine.send_tagged(message, owner))?;
                }
                Ok(SUCCESS)
            });
        }
        request
    }
    // SAFETY: called through the patched table, with valid arguments.
    unsafe {
        if let Some(data) = flat(buffer, count, datatype).filter(|_| mode >= MODE_READY && tag >= 0) {
            let mtl = Mtl::get();
            let is_sent = send_tiny::<false>(mtl, communicator, rank, tag, data);
            *request = if is_sent { mtl.library.empty_request } else { in_general(communicator, rank, tag, data) };
            if !(*request).is_null() {
                return SUCCESS;
            }
        }
        (original().isend)(buffer, count, datatype, rank, tag, mode, communicator, request)
    }
}

unsafe extern "C" fn recv(
    buffer: *mut u8,
    count: usize,
    datatype: *const Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: called through the patched table, with valid arguments.
    unsafe {
        let through_cm = || (original().recv)(buffer, count, datatype, source, tag, communicator, status);
        let Some(room) = flat(buffer, count, datatype) else { return through_cm() };
        let mtl = Mtl::get();
        let pattern = pattern_of(mtl.context(communicator), source, tag);
        mtl.run(
            #[inline(always)]
            |engine| {
                let report = match engine.receive_soon(&pattern, room, polls_per_turn()) {
                    Some(report) => report,
                    // There, all but one of the waiting threads sleep.
                    None if mtl.has_threads => return Ok(through_cm()),
                    None => mtl.receive_and_wait(engine, pattern, room)?,
                };
                let found = status_of(&report);
                copy_status(status, found);
                Ok(found.error)
            },
        )
    }
}

unsafe extern "C" fn irecv(
    buffer: *mut u8,
    count: usize,
    datatype: *const Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    request: *mut *mut Request,
) -> c_int {
    // SAFETY: called through the patched table, with valid arguments, and only where calls never overlap.
    unsafe {
        let Some(room) = flat(buffer, count, datatype).filter(|_| tag >= ANY) else {
            return (original().irecv)(buffer, count, datatype, source, tag, communicator, request);
        };
        let mtl = Mtl::get();
        let pattern = pattern_of(mtl.context(communicator), source, tag);
        mtl.run(
            #[inline(always)]
            |engine| {
                *request = mtl.start_own::<true>(
                    communicator,
                    #[inline(always)]
                    |owner| engine.receive(pattern, room.into(), owner),
                )?;
                Ok(SUCCESS)
            },
        )
    }
}
