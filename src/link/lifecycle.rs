//! Finding peers, waking and being woken, noticing losses, and closing.

use super::address::Address;
use super::{Lane, LinkCounters, Notice, PeerIndex, Waiter};
use crate::base::error::Result;
use std::sync::Arc;
use std::time::Duration;

pub trait Lifecycle {
    /// Says why, if the link cannot carry traffic to this address. Both ends come to the same verdict.
    /// `false` means that it is finding out: ask again after `maintain`.
    fn reaches(&mut self, address: &Address) -> Result<bool>;

    /// The listing of a peer that has been added, in the form that the link wants it kept in.
    fn condense(&mut self, _peer: PeerIndex, _listing: &[u8]) -> Arc<[u8]> {
        Arc::default()
    }

    /// What to tell a peer whose link has given `Notice::Unlisted`.
    fn own_listing(&self) -> Option<Arc<[u8]>> {
        None
    }

    /// Takes a part of such a peer's answer, with its offset and the length of the whole.
    fn extend_listing(&mut self, _peer: PeerIndex, _place: (usize, usize), _part: &[u8]) {}

    /// Whether an adapter lies between us and this address.
    fn is_remote(&self, _address: &Address) -> bool {
        false
    }

    fn knows(&self, peer: PeerIndex) -> bool;

    /// The path to a peer, in words.
    fn describe(&self, peer: PeerIndex, address: &Address) -> String;

    /// Asks a peer that does not answer to serve its one-sided lane.
    fn nudge(&mut self, peer: PeerIndex);

    /// Asks the peer to wake this engine once it has made room.
    fn wake_on_room(&mut self, _peer: PeerIndex, _lane: Lane, _waiter: Waiter) {}

    /// Has the next arrival, or only the next one whose sender is waiting for an answer, wake the service thread.
    fn watch(&mut self, _only_urgent: bool) {}

    /// Makes every later arrival wake a sleeper. `false` means that something has arrived already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// The transport has failed the peer for a reason of its own. The peer is told, so that it does not wait for ever.
    fn give_up(&mut self, peer: PeerIndex, address: &Address);

    /// Says, after each tick, that unfinished work is waiting for this peer. Only such peers are probed or nudged.
    fn await_peer(&mut self, _peer: PeerIndex) {}

    /// Says whether the host has long been waiting in vain, and so may be waiting for any peer.
    fn await_everyone(&mut self, _is_waiting: bool) {}

    /// Asks for `maintain` to be called soon, even if the host makes no more calls.
    fn request_maintenance(&mut self) {}

    /// Whether `maintain` must be called again soon, even if nothing happens.
    fn needs_maintenance(&self) -> bool;

    /// Slow housekeeping, a few times a second while it is needed, and whenever something wakes the service thread.
    fn maintain(&mut self, now: Duration);

    fn next_notice(&mut self) -> Option<Notice>;

    /// Says which peer the last `Notice::Caller` is, and its address as added if the transport still deals with it.
    fn answer(&mut self, _peer: PeerIndex, _welcome: Option<&Address>) {}

    /// Starts or goes on closing. Returns whether all that was sent has arrived and peers know of the end.
    fn leave(&mut self) -> bool {
        true
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters::default()
    }
}
