//! Adding and deleting peers.

use super::{Engine, Platform};
use crate::base::error::{Error, Result};
use crate::link::address::Address;
use crate::transport::Endpoint;

impl<P: Platform> Engine<P> {
    /// Asks the links about every unsettled address in each round, so that all hosts are probed together.
    /// `pause` lets time pass between two rounds. No callback runs.
    pub fn add_peers_with(&self, addresses: &[Address], mut pause: impl FnMut()) -> Vec<Result<Endpoint>> {
        let mut outcomes = vec![Ok(Endpoint::default()); addresses.len()];
        let mut unsettled = Vec::from_iter(0..addresses.len());
        loop {
            // The gate opens after each address, so that the service thread can take the answers to earlier probes.
            unsettled.retain(|&at| {
                let outcome = self.enter().add_peer(&addresses[at]).transpose();
                outcome.map(|outcome| outcomes[at] = outcome).is_none()
            });
            if unsettled.is_empty() {
                return outcomes;
            }
            pause();
            self.maintain();
        }
    }

    /// As `add_peers_with`, for a host that must not wait. It gives `None` until the links have found out.
    pub fn try_to_add_peer(&self, address: &Address) -> Option<Result<Endpoint>> {
        self.maintain();
        self.enter().add_peer(address).transpose()
    }

    /// Does the service thread's housekeeping, for a call that waits for its result.
    pub(super) fn maintain(&self) {
        self.enter_and_wake(|state| state.maintain());
    }

    /// See `Transport::expect_peer`.
    pub fn expect_peer(&self, outline: &Address) -> Endpoint {
        self.enter().expect_peer(outline)
    }

    /// See `Transport::complete_peer`.
    pub fn complete_peer(&self, peer: Endpoint, address: &Address) {
        self.enter().complete_peer(peer, address);
    }

    /// Why nothing more can be sent to the peer, if that is so.
    pub fn loss_of(&self, peer: Endpoint) -> Option<Error> {
        Some(self.enter().peers.find(peer)?.loss.as_ref()?.error.clone())
    }

    pub fn delete_peer(&self, peer: Endpoint) -> Result<()> {
        self.enter().delete_peer(peer)
    }
}
