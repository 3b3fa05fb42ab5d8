//! What outlives a broken connection: the fragments that the peer may lack, and the search for a new route.
//!
//! Fragments are counted across connections. A new one begins with each end's count of what it has received, taken
//! after it stopped the old queue pairs, and the rest is sent again.

use crate::base::error::Error;
use crate::device::port::Route;
use crate::link::address::Address;
use std::collections::VecDeque;
use std::time::Duration;

pub struct Session {
    /// The peer's address. It has no listing if the peer called and was never added.
    pub address: Address,
    /// The number of the present attempt to connect, from 1.
    pub epoch: u32,
    pub has_opened: bool,
    /// Whether the transport has asked for the connection, or only the peer.
    pub is_wanted: bool,
    /// Copies of the fragments from `acked` on, until the peer has said which it has.
    pub kept: VecDeque<Unsent>,
    /// For each lane, the fragments that must go before any new one.
    pub waiting: [VecDeque<Unsent>; 2],
    /// For each lane, the parts of a long fragment so far.
    pub partial: [Vec<u8>; 2],
    /// When to give the peer up. The deadline is lifted once a connection has lasted a while.
    pub deadline: Option<Duration>,
    /// Why the last connection broke.
    pub cause: Option<Error>,
    /// The routes on which the peer's invitations have come.
    pub heard_on: Vec<Route>,
    /// Our ports on which attempts have failed since a connection was last open.
    pub shunned: Vec<u8>,
    /// A probe's answer from before this time does not prove that its route still works.
    pub doubts_since: Duration,
    pub wants_rails: bool,
}

impl Session {
    pub fn new(address: Address, deadline: Duration) -> Self {
        let (epoch, has_opened, is_wanted, kept, waiting, partial) = Default::default();
        let (cause, heard_on, shunned, doubts_since, wants_rails) = Default::default();
        let deadline = Some(deadline);
        Self {
            address,
            epoch,
            has_opened,
            is_wanted,
            kept,
            waiting,
            partial,
            deadline,
            cause,
            heard_on,
            shunned,
            doubts_since,
            wants_rails,
        }
    }
}

/// A fragment that the link has accepted and still has to send: it is too long for the peer's buffers and goes in
/// parts, or its connection broke.
pub struct Unsent {
    pub tag: u16,
    pub(super) bytes: Vec<u8>,
    pub(super) sent: usize,
}

impl Unsent {
    pub fn new(tag: u16, bytes: Vec<u8>) -> Self {
        Self { tag, bytes, sent: 0 }
    }
}
