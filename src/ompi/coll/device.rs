//! Device memory, which only Open MPI's convertor can recognise and copy.
//!
//! Each rank copies its own buffers to and from shared memory. So it need not know where the other ranks' buffers lie.

use super::library::Library;
use crate::base::layout::Packer;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::ompi::convertor::pack;
use crate::ompi::layout::{CONVERTOR_DEVICE, CONVERTOR_UNIFIED, Convertor, Datatype};
use crate::ompi::object::release;

/// No basic type is longer.
const LARGEST_ELEMENT: usize = 64;

pub struct DeviceData {
    library: &'static Library,
    convertor: *mut Convertor,
    /// The convertor splits no element, so the last one of a piece is packed here. The span is what is left of it.
    carried: Option<(Storage, Span)>,
}

impl DeviceData {
    /// Gives `None` for host memory.
    ///
    /// # Safety
    /// The arguments must be those of an MPI call, which lasts while the result does. Only input can be packed, and
    /// only output unpacked.
    #[inline(never)]
    pub unsafe fn new(
        library: &'static Library,
        (base, count, datatype): (*const u8, usize, *const Datatype),
        is_input: bool,
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let data = Self { library, convertor: (library.create_convertor)(*library.architecture, 0), carried: None };
            let prepare = if is_input { library.prepare_for_send } else { library.prepare_for_receive };
            prepare(data.convertor, datatype, count, base);
            ((*data.convertor).flags & (CONVERTOR_DEVICE | CONVERTOR_UNIFIED) != 0).then_some(data)
        }
    }

    fn pack_elements(&self, room: Span) -> usize {
        // SAFETY: the promise of `new`'s caller.
        unsafe { pack(self.library.base.host, self.convertor, room) }
    }

    /// Returns the room that is left.
    fn pack_carried(&mut self, room: Span) -> Span {
        let Some((_, left)) = &mut self.carried else { return room };
        let rest = room.append(left.take(room.len()));
        *left = left.skip(room.len());
        rest
    }
}

impl Packer for DeviceData {
    fn pack(&mut self, room: Span) {
        let mut room = self.pack_carried(room);
        if room.len() > 0 {
            room = room.skip(self.pack_elements(room));
        }
        while room.len() > 0 {
            let storage = Storage::new(LARGEST_ELEMENT);
            let packed = storage.span().take(self.pack_elements(storage.span()));
            assert!(packed.len() > 0, "Open MPI packed a part of a buffer");
            self.carried = Some((storage, packed));
            room = self.pack_carried(room);
        }
    }

    fn unpack(&mut self, data: Span) {
        let (mut vector, mut len) = (libc::iovec { iov_base: data.start().cast(), iov_len: data.len() }, data.len());
        // SAFETY: the promise of `new`'s caller. The convertor accepts any split, and only reads the data.
        let outcome = unsafe { (self.library.base.unpack)(self.convertor, &mut vector, &mut 1, &mut len) };
        assert!(outcome >= 0, "Open MPI could not unpack a buffer");
    }
}

impl Drop for DeviceData {
    fn drop(&mut self) {
        // SAFETY: the convertor is ours alone.
        unsafe { release(self.convertor.cast()) }
    }
}
