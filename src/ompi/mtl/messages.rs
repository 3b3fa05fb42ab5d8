//! The module's sends, receives and probes.

use super::data::Data;
use super::datatype::mend_leak;
use super::{Kind, Mtl, copy_status, error_of, pattern_of, status_of, tag_of};
use crate::base::buffer::Buffer;
use crate::base::error::{Result, Status};
use crate::engine::Engine;
use crate::ompi::layout::mtl::*;
use crate::ompi::layout::{Convertor, SUCCESS};
use crate::ompi::object::add_references;
use crate::tagged::{Envelope, Id, Message, Owner, Report, Started};
use std::ffi::c_int;

/// pml/cm's request with our own bytes after it.
#[repr(C)]
pub struct Pending {
    base: MtlRequest,
    id: Id,
    /// NULL for a send.
    convertor: *mut Convertor,
    data: Data,
}

pub const PRIVATE_BYTES: usize = size_of::<Pending>() - size_of::<MtlRequest>();

impl Mtl {
    /// # Safety
    /// The communicator must be alive, and `rank` one of its remote group.
    #[inline(always)]
    pub(super) unsafe fn message(
        &self,
        engine: &Engine,
        communicator: *mut Communicator,
        (rank, tag, mode): (c_int, c_int, c_int),
        data: Buffer,
    ) -> Result<Message> {
        // SAFETY: the caller's promise.
        let (own, to) = unsafe { (self.library.identity(communicator), self.endpoint(engine, communicator, rank)?) };
        let (tag, is_synchronous) =
            (tag_of(self.communicators.context(own.index), own.rank, tag), mode == MODE_SYNCHRONOUS);
        Ok(Message { to, tag, data, is_synchronous, wants_receipt: false, is_blocking: false })
    }

    #[inline(always)]
    pub(super) fn send_and_wait(&self, engine: &Engine, message: Message, is_on_device: bool) -> Result<c_int> {
        let started =
            engine.send_tagged(Message { is_blocking: true, ..message }, Owner { is_on_device, ..self.owner(None) })?;
        Ok(error_of(self.finish(engine, started)?.status))
    }

    /// # Safety
    /// `request` must be pml/cm's, with room for our bytes, and `data` must be for that convertor.
    #[inline(always)]
    unsafe fn start(
        &self,
        request: *mut MtlRequest,
        convertor: *mut Convertor,
        data: Data,
        begin: impl FnOnce(Buffer, Owner) -> Result<Started>,
    ) -> Result<c_int> {
        let pending = request.cast::<Pending>();
        let owner = Owner { is_on_device: data.is_on_device(), ..self.owner(Kind::OfCm.naming(pending)) };
        // SAFETY: the caller's promise. The request lasts until it has completed, and until this call has returned.
        unsafe {
            (&raw mut (*pending).data).write(data);
            ((*pending).convertor, (*pending).id) = (convertor, Id::NONE);
            match begin((*pending).data.buffer(), owner)? {
                Started::Ended(report) => complete(pending, &report),
                Started::Pending(id) => (*pending).id = id,
            }
        }
        Ok(SUCCESS)
    }

    /// pml/cm's probes make no progress of their own.
    ///
    /// # Safety
    /// The communicator must be alive.
    unsafe fn probe(
        &self,
        engine: &Engine,
        communicator: *mut Communicator,
        source: c_int,
        tag: c_int,
        claims: bool,
    ) -> Option<(MpiStatus, Id)> {
        // SAFETY: the caller's promise.
        let pattern = pattern_of(unsafe { self.context(communicator) }, source, tag);
        let look = || engine.probe(&pattern, claims);
        let (envelope @ Envelope { len, .. }, id) = look().or_else(|| {
            self.library.progress();
            look()
        })?;
        Some((status_of(&Report { envelope, delivered: len, status: Status::Ok }), id))
    }
}

/// # Safety
/// `pending` must have been started, and is not used again.
#[inline(always)]
pub unsafe fn complete(pending: *mut Pending, report: &Report) {
    // SAFETY: the caller's promise.
    unsafe {
        let (data, convertor, request) = (&raw mut (*pending).data, (*pending).convertor, (*pending).base.request);
        if convertor.is_null() {
            (*request).status.error = error_of(report.status);
        } else {
            (*data).unpack(&Mtl::get().library, convertor, report.delivered);
            (*request).status = status_of(report);
        }
        data.drop_in_place();
        ((*pending).base.complete)(pending.cast());
    }
}

pub unsafe extern "C" fn send(
    _: *mut MtlModule,
    communicator: *mut Communicator,
    rank: c_int,
    tag: c_int,
    convertor: *mut Convertor,
    mode: c_int,
) -> c_int {
    // SAFETY: called through the module, with the arguments of a valid send.
    unsafe {
        let mtl = Mtl::get();
        mtl.run(|engine| {
            let mut data = Data::to_send(&mtl.library, engine, convertor)?;
            let is_on_device = data.is_on_device();
            mtl.send_and_wait(
                engine,
                mtl.message(engine, communicator, (rank, tag, mode), data.buffer())?,
                is_on_device,
            )
        })
    }
}

pub unsafe extern "C" fn isend(
    _: *mut MtlModule,
    communicator: *mut Communicator,
    rank: c_int,
    tag: c_int,
    convertor: *mut Convertor,
    mode: c_int,
    _blocking: bool,
    request: *mut MtlRequest,
) -> c_int {
    // SAFETY: called through the module, with the arguments of a valid send.
    unsafe {
        let mtl = Mtl::get();
        mend_leak(&mtl.library, (*request).request);
        mtl.run(|engine| {
            mtl.start(request, std::ptr::null_mut(), Data::to_send(&mtl.library, engine, convertor)?, |data, owner| {
                engine.send_tagged(mtl.message(engine, communicator, (rank, tag, mode), data)?, owner)
            })
        })
    }
}

pub unsafe extern "C" fn irecv(
    _: *mut MtlModule,
    communicator: *mut Communicator,
    source: c_int,
    tag: c_int,
    convertor: *mut Convertor,
    request: *mut MtlRequest,
) -> c_int {
    // SAFETY: called through the module, with the arguments of a valid receive.
    unsafe {
        let mtl = Mtl::get();
        let pattern = pattern_of(mtl.context(communicator), source, tag);
        mtl.run(|engine| {
            mtl.start(request, convertor, Data::to_receive(&mtl.library, engine, convertor)?, |buffer, owner| {
                engine.receive(pattern, buffer, owner)
            })
        })
    }
}

pub unsafe extern "C" fn iprobe(
    _: *mut MtlModule,
    communicator: *mut Communicator,
    source: c_int,
    tag: c_int,
    found: *mut c_int,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: called through the module. The status may be NULL.
    unsafe {
        let mtl = Mtl::get();
        mtl.run(|engine| {
            let seen = mtl.probe(engine, communicator, source, tag, false);
            *found = seen.inspect(|&(seen, _)| copy_status(status, seen)).is_some().into();
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn improbe(
    _: *mut MtlModule,
    communicator: *mut Communicator,
    source: c_int,
    tag: c_int,
    found: *mut c_int,
    message: *mut *mut MessageHandle,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: called through the module. The status may be NULL.
    unsafe {
        let mtl = Mtl::get();
        mtl.run(|engine| {
            (*found, *message) = (0, mtl.library.null_message);
            if let Some((seen, Id(ours))) = mtl.probe(engine, communicator, source, tag, true) {
                copy_status(status, seen);
                // It may be freed before the message is received.
                add_references(communicator, 1);
                let handle = MessageHandle {
                    object: Object { class: mtl.library.message_class, references: 1 },
                    free_list_item: [0; 5],
                    fortran_index: NO_FORTRAN_INDEX,
                    communicator,
                    ours,
                    peer: seen.source,
                    bytes: seen.bytes,
                };
                (*found, *message) = (1, Box::into_raw(Box::new(handle)));
            }
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn imrecv(
    _: *mut MtlModule,
    convertor: *mut Convertor,
    message: *mut *mut MessageHandle,
    request: *mut MtlRequest,
) -> c_int {
    // SAFETY: called through the module, with a handle from `improbe`.
    unsafe {
        let mtl = Mtl::get();
        let handle = Box::from_raw(message.replace(mtl.library.null_message));
        // pml/cm's request has a reference by now, so this is not the last.
        add_references(handle.communicator, -1);
        mtl.library.forget_fortran_index(mtl.library.fortran_messages, handle.fortran_index);
        mtl.run(|engine| {
            mtl.start(request, convertor, Data::to_receive(&mtl.library, engine, convertor)?, |buffer, owner| {
                engine.receive_claimed(Id(handle.ours), buffer, owner)
            })
        })
    }
}

impl Mtl {
    /// A request that has ended, or cannot be cancelled, goes on as it would have.
    pub(super) fn cancel(&self, id: Id) -> c_int {
        self.run(|engine| {
            if engine.cancel(id).unwrap_or(false) {
                engine.progress();
            }
            Ok(SUCCESS)
        })
    }
}

pub unsafe extern "C" fn cancel(_: *mut MtlModule, request: *mut MtlRequest, _flag: c_int) -> c_int {
    // SAFETY: called through the module. Only a request that has been started and is not complete has its id set.
    unsafe {
        let is_active = (*(*request).request).complete != REQUEST_COMPLETED;
        if is_active { Mtl::get().cancel((*request.cast::<Pending>()).id) } else { SUCCESS }
    }
}
