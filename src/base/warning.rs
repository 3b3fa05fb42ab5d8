//! Warnings that every rank of a job would give.

use super::error::tell_user;
use super::wire::digest;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Of the processes that one launcher has started, only the first to warn of this topic speaks.
pub fn warn_once_on_this_host(topic: &str, text: &str) {
    let launcher = rustix::process::getppid().map_or(0, |pid| pid.as_raw_pid());
    let name = format!("ferrule.{launcher}.{:x}", digest(topic.bytes().map(u64::from)));
    // The name is held until the process ends.
    let claim =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None).and_then(|socket| {
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| std::mem::forget(socket))
        });
    if claim != Err(Errno::ADDRINUSE) {
        tell_user(text);
    }
}
