//! Noticing a dead rail on iWARP, where TCP would go on trying for a quarter of an hour.
//!
//! Work that does not complete may only be long or unlucky. So its route is probed, and only silence there is a fault.

use crate::device::Device;
use crate::device::port::Route;
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::paths::Paths;
use crate::link::rdma::wire::datagram::Datagram;
use std::time::Duration;

/// How long a route may be silent, with one port and with several. That is about what other adapters' retries take.
const PATIENCE: [Duration; 2] = [Duration::from_secs(8), Duration::from_secs(2)];

/// The last request on queue pair 0 when a sign of life was asked for.
#[derive(Clone, Copy)]
pub struct KeepAlive {
    pub(super) request: u32,
    pub(super) is_read: bool,
}

#[derive(Default)]
pub struct Watchdog {
    /// What was being waited for at the last tick, and since when without a sign of life.
    waiting: Option<(u32, Duration)>,
}

impl Watchdog {
    /// Probes the route while work stands still. `mark` changes with any progress, and is `None` if nothing is
    /// outstanding.
    pub(super) fn has_timed_out(
        &mut self,
        domain: &mut Domain<impl Device>,
        paths: &Paths,
        mark: Option<u32>,
        to: (Route, &[u8; 16]),
    ) -> bool {
        let Some((_, since)) = self.waiting.as_mut().filter(|(before, _)| Some(*before) == mark) else {
            self.waiting = mark.map(|mark| (mark, domain.now));
            return false;
        };
        if paths.has_answered_since(to.0, *since) {
            *since = domain.now;
        }
        domain.send(&Datagram::Probe(domain.own.token), to.1, &to.0);
        domain.now >= *since + PATIENCE[usize::from(domain.has_several_ports())]
    }
}
