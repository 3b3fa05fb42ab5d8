//! Which protocol carries a message of which size, on each kind of link.

use super::wire::{BEGIN_BYTES, HEADER_BYTES};
use crate::base::settings::{Key, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tiny,
    Short,
    Eager,
    Rendezvous,
}

/// What a sender can tell of the traffic around a message.
#[derive(Clone, Copy)]
pub enum Traffic {
    /// A blocking send, with no receive posted.
    Single,
    /// A send that does not block, with no receive posted.
    Stream,
    /// Receives are posted, so the peer probably has data of its own to send.
    Exchange,
}

/// Each is the largest message of its protocol.
#[derive(Clone, Copy)]
pub struct Limits {
    pub tiny: usize,
    pub short: usize,
    /// For non-blocking sends, and for blocking ones.
    pub eager: [usize; 2],
    /// Whether a rendezvous offers its receiver a get.
    pub pulls: bool,
    is_remote: bool,
}

/// What goes with a request on one host keeps the receiver busy until its answer has come round.
const LOCAL_FIRST_DATA: usize = 64 << 10;
/// Between hosts it fits one slot of the eager ring, with the handle.
const REMOTE_FIRST_DATA: usize = 1920;

impl Limits {
    pub fn read(settings: &Settings, is_remote: bool) -> Self {
        let keys = match is_remote {
            true => [Key::RdmaShortLimit, Key::RdmaIsendEagerLimit, Key::RdmaSendEagerLimit],
            false => [Key::ShortLimit, Key::IsendEagerLimit, Key::SendEagerLimit],
        };
        let (tiny, [short, waiting, blocking]) = (settings.size(Key::TinyLimit), keys.map(|key| settings.size(key)));
        // Whoever lowers an eager limit wants rendezvous above it.
        let short = short.min(waiting).min(blocking).max(tiny);
        let pulls = is_remote || settings.is_on(Key::SingleCopySends);
        Self { tiny, short, eager: [waiting.max(short), blocking.max(short)], pulls, is_remote }
    }

    #[inline(always)]
    pub fn protocol(&self, len: usize, is_blocking: bool) -> Protocol {
        match len {
            _ if len <= self.tiny => Protocol::Tiny,
            _ if len <= self.short => Protocol::Short,
            _ if len <= self.eager[usize::from(is_blocking)] => Protocol::Eager,
            _ => Protocol::Rendezvous,
        }
    }

    pub fn first_data(&self) -> usize {
        if self.pulls { REMOTE_FIRST_DATA } else { LOCAL_FIRST_DATA }.min(self.eager[0]).min(self.eager[1])
    }

    /// The data in each fragment of a message. Short fragments let the receiver start its copy sooner, which pays if it
    /// has nothing else to do. Long ones cost less.
    pub fn chunk(&self, len: usize, traffic: Traffic) -> usize {
        match (len, traffic) {
            _ if self.is_remote && len <= 64 << 10 => (12 << 10) - BEGIN_BYTES,
            _ if self.is_remote => 64 << 10,
            (..=0x4_0000, Traffic::Single) => 16 << 10,
            (..=0x4_0000, Traffic::Stream) => 32 << 10,
            _ => 64 << 10,
        }
    }
}

const _: () = assert!(HEADER_BYTES + (64 << 10) <= crate::base::settings::LARGEST_FRAGMENT);
