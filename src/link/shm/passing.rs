//! Messages on UNIX sockets that may carry one file, and who sent them.

use crate::base::peer::credentials;
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const FILES_SPACE: usize = rustix::cmsg_space!(ScmRights(1));

pub fn send_with_file<const N: usize>(
    socket: impl AsFd,
    parts: [&[u8]; N],
    file: Option<BorrowedFd<'_>>,
) -> rustix::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); FILES_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    net::sendmsg(socket, &parts.map(IoSlice::new), &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
}

/// Gives the length of the next message, and its file. A message with too many files reads as empty.
///
/// The message is only peeked at. With no descriptor free, a real read would drop the file for good.
pub fn peek_with_file(socket: impl AsFd, bytes: &mut [u8]) -> rustix::io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); FILES_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let files = control.drain().filter_map(|item| match item {
        RecvAncillaryMessage::ScmRights(rights) => rights.last(),
        _ => None,
    });
    match (message.flags.contains(ReturnFlags::CTRUNC), files.last()) {
        (false, file) => Ok((message.bytes, file)),
        (true, Some(_)) => Ok((0, None)),
        (true, None) => Err(Errno::MFILE),
    }
}

/// Drops the message that was peeked at. A socket that is closed with one unread would reset its peer.
pub fn discard_message(socket: impl AsFd) {
    let _ = net::recv(socket, &mut [0u8; 0], RecvFlags::DONTWAIT);
}

/// The PID of the other end as this process sees it (0 from an unrelated PID namespace), if it is the same user.
pub fn process_if_same_user(socket: &impl AsFd) -> Option<libc::pid_t> {
    credentials(socket).filter(|peer| peer.uid == rustix::process::geteuid().as_raw()).map(|peer| peer.pid)
}
