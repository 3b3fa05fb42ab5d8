//! Queues that are shadowed in a daemon on the same host. docs/proxy.md explains the two modes.

mod arena;
mod client;
mod control;
mod daemon;
mod line;
mod records;
mod ring;
mod session;
mod split;
#[cfg(test)]
mod tests;
mod traffic;

pub use client::Proxy;
pub use daemon::{Daemon, Policy};
pub use split::Split;

use crate::base::error::{Error, Status};
use crate::base::settings::{Key, Settings};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use std::os::fd::OwnedFd;

/// Of the kind that carries control messages.
pub fn new_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
}

fn quota_used_up() -> Error {
    Status::NoMemory.because("this client's quota at the proxy is used up; raise its --quota")
}

/// The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Direct,
    Whole,
    Bulk,
}

impl Mode {
    pub fn read(settings: &Settings) -> Self {
        match settings.choice(Key::ProxyMode) {
            _ if settings.text(Key::Proxy).is_empty() => Self::Direct,
            "bulk" => Self::Bulk,
            _ => Self::Whole,
        }
    }

    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Direct, Self::Whole, Self::Bulk].get(usize::from(code)).copied()
    }
}
