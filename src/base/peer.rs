//! Who is at the other end of a UNIX socket.
#![allow(unsafe_code)]

use rustix::process::Pid;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// The PID is as this process sees it, and 0 from an unrelated PID namespace, which rustix cannot represent.
pub fn credentials(socket: &impl AsFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, room) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the buffer has the length given.
    let failed = unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) };
    (failed == 0).then_some(peer)
}

pub fn process_if_visible(socket: &OwnedFd) -> Option<Pid> {
    Pid::from_raw(credentials(socket)?.pid)
}
