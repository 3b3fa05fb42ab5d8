//! Messages between the ranks of a communicator, through its PML.

use super::library::Library;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::collective::Network;
use crate::ompi::layout::SUCCESS;
use crate::ompi::layout::coll::{COLL_TAG, MODE_STANDARD};
use crate::ompi::layout::mtl::{Communicator, MPI_ERR_TRUNCATE, MpiStatus, PointToPoint};
use std::ffi::c_int;

#[derive(Clone, Copy)]
pub struct Messages {
    library: &'static Library,
    communicator: *mut Communicator,
}

impl Messages {
    /// # Safety
    /// The result may be used only within collective calls on this communicator, and with its ranks.
    pub unsafe fn new(library: &'static Library, communicator: *mut Communicator) -> Self {
        Self { library, communicator }
    }
}

impl Network for Messages {
    fn exchange(&self, outgoing: Option<(usize, Span)>, receive: Option<(usize, Span)>) -> Result<()> {
        let check = |code| match code {
            SUCCESS => Ok(()),
            _ => Err(Status::System.because(format!("a message failed with Open MPI's error {code}"))),
        };
        let (Self { library, communicator }, bytes) = (*self, self.library.base.byte_datatype);
        let (mut request, mut status) = (std::ptr::null_mut(), MpiStatus::default());
        // SAFETY: the promise of `new`'s caller. The spans last until the receive has ended.
        let (sent, received) = unsafe {
            let PointToPoint { irecv, recv, send: send_bytes, .. } = *library.point_to_point;
            let send = |(rank, data): (usize, Span)| {
                send_bytes(data.start(), data.len(), bytes, rank as c_int, COLL_TAG, MODE_STANDARD, communicator)
            };
            match (outgoing, receive.map(|(rank, room)| (rank as c_int, room.start(), room.len()))) {
                (None, Some((rank, room, len))) => {
                    (SUCCESS, recv(room, len, bytes, rank, COLL_TAG, communicator, &mut status))
                }
                (Some(outgoing), Some((rank, room, len))) => {
                    check(irecv(room, len, bytes, rank, COLL_TAG, communicator, &mut request))?;
                    (send(outgoing), (*library.wait)(&mut request, &mut status))
                }
                (_, None) => (outgoing.map_or(SUCCESS, send), SUCCESS),
            }
        };
        let is_unexpected = |&(_, room): &(_, Span)| {
            received == MPI_ERR_TRUNCATE || (received == SUCCESS && status.bytes != room.len())
        };
        match receive.filter(is_unexpected) {
            Some((rank, room)) => Err(Status::Truncated
                .because(format!("the ranks disagree: rank {rank} has not sent the {} bytes expected", room.len()))),
            None => check(sent).and(check(received)),
        }
    }
}
