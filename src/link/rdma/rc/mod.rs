//! The carrier for busy peers: a reliable connection, with one queue pair on each rail.
//!
//! The first queue pair carries fragments, control messages, writes to the eager ring and transfers. Only further entries
//! in `receive_queues`, and bulk mode, add others to the first rail. Each file here handles one kind of event.

mod control;
mod keep_alive;
mod queue_pair;
mod receive;
mod receive_queue;
mod rings;
mod send;
mod setup;
#[cfg(test)]
pub mod tests;
mod transfer_queue;
mod transfers;

pub use setup::{Plan, RailPlan};
pub use transfers::SMALLEST_STRIPED;

use super::nic::Buffer;
use super::wire::datagram::Terms;
use crate::device::port::Route;
use std::collections::VecDeque;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Our request has been sent, and the peer has not accepted it yet.
    Requested,
    /// The peer has accepted, and the device has yet to connect some queue pairs.
    Establishing,
    /// We have sent the first control message, and wait for the peer's.
    Greeted,
    /// We have accepted the peer's request, and wait for its first control message.
    Accepted,
    Open,
    /// The queue pairs are gone. The memory goes too once the host is not reading a message in it.
    Stopped,
}

pub struct Connection {
    stage: Stage,
    /// When the stage began.
    since: Duration,
    /// What we have offered the peer.
    terms: Terms,
    qps: queue_pair::QueuePairs,
    rails: transfers::Rails,
    control: control::ControlState,
    outbound: rings::Outbound,
    inbound: rings::Inbound,
    /// For each lane, the send buffers that hold the only copy of a fragment, with its number.
    unacked: [VecDeque<(u32, Buffer)>; 2],
    early: receive::Early,
    liveness: keep_alive::Liveness,
}

impl Connection {
    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn since(&self) -> Duration {
        self.since
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    /// Gives the route of each rail. Fragments take the first.
    pub fn routes(&self) -> impl ExactSizeIterator<Item = Route> {
        self.rails.all.iter().map(|rail| rail.route)
    }

    pub fn route(&self, rail: usize) -> Route {
        self.rails.all[rail].route
    }

    fn adapter(&self) -> usize {
        self.qps[0].adapter
    }

    pub fn describe(&self) -> String {
        let credits: Vec<_> = self.qps.queues().map(|qp| qp.credits).collect();
        format!("MTU {}; {:?}, credits {credits:?}", 128 << self.terms.rails[0].mtu, self.stage)
    }
}
