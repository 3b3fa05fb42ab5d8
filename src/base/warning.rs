//! Warnings that every rank of a job would give.

use super::error::tell_user;
use super::wire::digest;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Prints the warning, unless another process with the same parent has already warned of this topic.
pub fn warn_once_on_this_host(topic: &str, text: &str) {
    let launcher = rustix::process::getppid().map_or(0, |pid| pid.as_raw_pid());
    let name = format!("ferrule.{launcher}.{:x}", digest(topic.bytes().map(u64::from)));
    // The first process to bind this name is the one that warns. It keeps the socket until it ends.
    let claim =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None).and_then(|socket| {
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| std::mem::forget(socket))
        });
    if claim != Err(Errno::ADDRINUSE) {
        tell_user(text);
    }
}
