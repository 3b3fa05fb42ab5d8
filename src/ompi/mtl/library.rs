//! What the MTL needs of the running Open MPI beyond what the BTL does, and the checks that its layouts are the known ones.

use crate::base::error::{Error, Result};
use crate::ompi::host::Host;
use crate::ompi::layout::mtl::*;
use crate::ompi::layout::{Class, Datatype};
use crate::ompi::symbols::{Symbols, unsupported};
use once_cell::sync::OnceCell;
use std::ffi::{c_int, c_void};

pub type Progress = unsafe extern "C" fn() -> c_int;

pub struct Library {
    pub host: &'static Host,
    pub identity_offset: usize,
    communicator_size: usize,
    progress: unsafe extern "C" fn(),
    pub register_progress: unsafe extern "C" fn(Progress) -> c_int,
    pub unregister_progress: unsafe extern "C" fn(Progress) -> c_int,
    pub unpack: Convert,
    /// It takes a reference.
    group_of: unsafe extern "C" fn(*mut Communicator, *mut *mut Group) -> c_int,
    /// It completes any request and wakes its waiter, and then drops a reference.
    pub complete_request: unsafe extern "C" fn(*mut Request) -> c_int,
    set_item: unsafe extern "C" fn(*mut PointerArray, c_int, *mut c_void) -> c_int,
    pub communicators: *const PointerArray,
    pub fortran_messages: *mut PointerArray,
    pub fortran_requests: *mut PointerArray,
    pub null_message: *mut MessageHandle,
    pub null_request: *mut Request,
    pub empty_request: *mut Request,
    pub message_class: *const Class,
    pub request_class: *const Class,
    pub pml: *mut u8,
    /// The predefined types that descriptions are made of, by their number.
    pub basic_datatypes: *const *const Datatype,
    pub byte_datatype: *const Datatype,
    /// Whether 4.1 has been built for CUDA, and may be given its buffers.
    cuda_support: Option<*const bool>,
}

impl Library {
    pub fn find() -> Result<Self> {
        let (host, symbols) = (Host::get()?, Symbols::open());
        symbols.check_sizes(host.series, &MTL_CLASS_SIZES)?;
        // SAFETY: each type is that of its symbol in both series.
        unsafe {
            let integer = &*symbols.find::<*const Datatype>(c"ompi_mpi_int")?;
            if integer.size != size_of::<c_int>()
                || integer.upper_bound != integer.size as isize
                || integer.entry_count != 1
                || integer.flags & DATATYPE_NO_GAPS == 0
            {
                return Err(unsupported("this Open MPI's datatypes have an unknown layout".into()));
            }
            Ok(Self {
                host,
                identity_offset: IDENTITY_OFFSETS[host.series as usize],
                communicator_size: (*symbols.find::<*const Class>(c"ompi_communicator_t_class")?).instance_size,
                progress: symbols.find(c"opal_progress")?,
                register_progress: symbols.find(c"opal_progress_register")?,
                unregister_progress: symbols.find(c"opal_progress_unregister")?,
                unpack: symbols.find(c"opal_convertor_unpack")?,
                group_of: symbols.find(c"ompi_comm_group")?,
                complete_request: symbols.find(c"ompi_grequest_complete")?,
                set_item: symbols.find(c"opal_pointer_array_set_item")?,
                communicators: symbols.find(c"ompi_mpi_communicators")?,
                fortran_messages: symbols.find(c"ompi_message_f_to_c_table")?,
                fortran_requests: symbols.find(c"ompi_request_f_to_c_table")?,
                null_message: symbols.find(c"ompi_message_null")?,
                null_request: symbols.find(c"ompi_request_null")?,
                empty_request: symbols.find(c"ompi_request_empty")?,
                message_class: symbols.find(c"ompi_message_t_class")?,
                request_class: symbols.find(c"ompi_request_t_class")?,
                pml: symbols.find(c"mca_pml")?,
                basic_datatypes: symbols.find(c"opal_datatype_basicDatatypes")?,
                byte_datatype: symbols.find(c"ompi_mpi_byte")?,
                cuda_support: symbols.find(c"opal_cuda_support").ok(),
            })
        }
    }

    #[inline(always)]
    pub fn has_cuda(&self) -> bool {
        // SAFETY: where the symbol exists, it is a bool.
        self.cuda_support.is_some_and(|switch| unsafe { *switch })
    }

    /// The gate must not be held.
    pub fn progress(&self) {
        // SAFETY: it may be called at any time, and from within itself.
        unsafe { (self.progress)() }
    }

    /// # Safety
    /// `communicator` must be alive.
    #[inline(always)]
    pub unsafe fn identity(&self, communicator: *const Communicator) -> Identity {
        // SAFETY: the caller's promise, and `add_comm` has checked the offset.
        unsafe { communicator.byte_add(self.identity_offset).cast::<Identity>().read() }
    }

    /// Where a communicator points to its remote group, just after its local one. That moved within the 5.0 series, so
    /// it is found in the first communicator, which must be an intracommunicator.
    ///
    /// # Safety
    /// The communicator must be alive.
    pub unsafe fn remote_group_place(&self, communicator: *mut Communicator) -> Result<*const *const Group> {
        static WORD: OnceCell<usize> = OnceCell::new();
        let words = communicator.cast::<*const Group>();
        // SAFETY: the caller's promise. The reference that `group_of` takes is given back.
        unsafe {
            let word = WORD.get_or_try_init(|| {
                let mut group = std::ptr::null_mut();
                (self.group_of)(communicator, &mut group);
                (*group).object.references -= 1;
                let mut candidates = self.identity_offset / 8 + 2..self.communicator_size / 8;
                candidates.find(|&at| *words.add(at - 1) == group && *words.add(at) == group).ok_or_else(unknown_layout)
            })?;
            Ok(words.add(*word))
        }
    }

    /// # Safety
    /// As for `remote_group_place`.
    pub unsafe fn remote_group(&self, communicator: *mut Communicator) -> Result<*const Group> {
        // SAFETY: the caller's promise.
        unsafe { self.remote_group_place(communicator).map(|place| *place) }
    }

    /// # Safety
    /// `index` must be an object's place in that table, or none.
    #[inline(always)]
    pub unsafe fn forget_fortran_index(&self, table: *mut PointerArray, index: c_int) {
        if index != NO_FORTRAN_INDEX {
            // SAFETY: the caller's promise.
            unsafe { (self.set_item)(table, index, std::ptr::null_mut()) };
        }
    }
}

pub fn unknown_layout() -> Error {
    unsupported("this Open MPI's communicators have an unknown layout, or sparse groups".into())
}
