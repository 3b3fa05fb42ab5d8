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

use crate::base::settings::{Key, Settings};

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
