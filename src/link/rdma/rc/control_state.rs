//! What one end of a connection has yet to say in a control message, and what it has been told.

use crate::link::rdma::nic::buffers::Buffer;
use crate::link::rdma::wire::header::{ControlFlags, MOST_QPS};

pub const CONTROL_CREDITS: u8 = 8;

/// Masks have a bit for each queue pair.
#[derive(Default)]
pub struct ControlState {
    pub is_needed: bool,
    /// Whether the next control message wakes the peer's service thread.
    pub is_urgent: bool,
    pub credits: u8,
    pub due: u8,
    /// A send buffer for each control credit. They are used in turn.
    pub slots: Vec<Buffer>,
    pub(super) messages_sent: usize,
    pub messages_received: u32,
    /// The flags that the next control message carries.
    pub(super) flags: ControlFlags,
    pub(super) returned: [u16; MOST_QPS],
    pub(super) recall: u8,

    /// The queue pairs on which a send has lacked a credit, and none has gone since.
    pub awaited: u8,
    /// The queue pairs for which we have asked for credits, and none has come since.
    pub asked: u8,
    pub(super) their_full: u8,
    pub told_full: u8,
    pub they_want: u8,
    /// The queue pairs whose recall of credits is unanswered, or was answered since the last tick.
    pub recalled: u8,

    pub our_ring_is_open: bool,
    pub(super) their_ring_is_open: bool,
    /// The `sent` up to which we have asked for an acknowledgement.
    pub(super) ack_asked_at: u32,
    /// Whether `ack_wanted_at` or `their_last` is set.
    pub has_duties: bool,
    pub(super) ack_wanted_at: Option<u32>,
    pub their_last: Option<u32>,
    pub has_said_goodbye: bool,
    /// What had come from the peer when it was last nudged.
    pub(super) nudged_at: Option<u32>,
}

impl ControlState {
    pub(super) fn raise(&mut self, flags: ControlFlags) {
        (self.flags, self.is_needed, self.is_urgent) = (self.flags | flags, true, true);
    }

    pub fn recall(&mut self, qp: usize) {
        if self.recalled & 1 << qp == 0 {
            (self.recall, self.recalled) = (self.recall | 1 << qp, self.recalled | 1 << qp);
            self.raise(ControlFlags::empty());
        }
    }
}
