//! Which protocol carries a message of which size, on each kind of link.

use super::wire::{BEGIN_BYTES, HEADER_BYTES};
use crate::base::settings::{Key, Settings};
use crate::device::proxy::Mode;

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

/// Each limit is the largest message of its protocol.
#[derive(Clone, Copy)]
pub struct Limits {
    pub tiny: usize,
    pub short: usize,
    /// The limit for non-blocking sends, and that for blocking ones.
    pub eager: [usize; 2],
    /// Whether a rendezvous offers its receiver a get.
    pub pulls: bool,
    is_remote: bool,
    /// Whether a proxy sends the long fragments, to receive buffers that are kept for them.
    sends_in_bulk: bool,
}

/// On one host, the data that goes with a rendezvous request keeps the receiver busy until its answer has come round.
const LOCAL_FIRST_DATA: usize = 64 << 10;
/// Over TCP the request may leave only with the first 64 KiB, so the answer comes round while the rest is written.
const STREAM_FIRST_DATA: usize = 128 << 10;
/// Over RDMA, that data and the handle fit one record of the eager ring.
const REMOTE_FIRST_DATA: usize = 1920;
/// Between hosts, a fragment that is longer than a receive buffer of the default size costs a further copy.
const REMOTE_FRAGMENT: usize = 12 << 10;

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
        let sends_in_bulk = is_remote && Mode::read(settings) == Mode::Bulk;
        Self { tiny, short, eager: [waiting.max(short), blocking.max(short)], pulls, is_remote, sends_in_bulk }
    }

    /// Over a stream nothing can be fetched, so waiting for the receive pays as late as it does on one host.
    pub fn for_streams(settings: &Settings) -> Self {
        let (local, remote) = (Self::read(settings, false), Self::read(settings, true));
        Self { eager: local.eager.map(|limit| limit.max(remote.short)), pulls: false, ..remote }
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
        let wanted = match (self.pulls, self.is_remote) {
            (true, _) => REMOTE_FIRST_DATA,
            (false, true) => STREAM_FIRST_DATA,
            (false, false) => LOCAL_FIRST_DATA,
        };
        wanted.min(self.eager[0]).min(self.eager[1])
    }

    /// The data in each fragment of a message. Short fragments let the receiver start its copy sooner, which pays if it
    /// has nothing else to do. Long ones cost less.
    pub fn chunk(&self, len: usize, traffic: Traffic) -> usize {
        match (len, traffic) {
            _ if self.sends_in_bulk && len > 64 << 10 => 64 << 10,
            _ if self.is_remote => REMOTE_FRAGMENT - BEGIN_BYTES,
            (..=0x4_0000, Traffic::Single) => 16 << 10,
            (..=0x4_0000, Traffic::Stream) => 32 << 10,
            _ => 64 << 10,
        }
    }
}

const _: () = assert!(HEADER_BYTES + (64 << 10) <= crate::base::settings::LARGEST_FRAGMENT);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remote_fragments_fit_a_receive_buffer_unless_a_proxy_sends_them() {
        let chunk = |settings, len| Limits::read(&Settings::parse(settings).unwrap(), true).chunk(len, Traffic::Stream);
        assert!([20 << 10, 1 << 30].iter().all(|&len| BEGIN_BYTES + chunk("", len) <= 12_288));
        assert_eq!(chunk("proxy=/run/proxy proxy_mode=bulk", 1 << 30), 64 << 10);
    }
}
