//! Put, get and atomics. Where the link cannot do one itself, it goes by message on the one-sided lane.
//!
//! A target answers requests in order, so a reply always belongs to the oldest operation and carries no number.

mod atomic;
mod listing;
mod operation;
mod origin;
mod race;
mod submit;
mod target;
mod wire;

pub use atomic::{Atomic, AtomicOp};
pub use listing::Exchange;
pub use origin::Origin;
pub use target::Target;

use super::Transport;
use super::events::Completion;
use crate::base::clock::Clock;
use crate::base::error::Status;
use crate::base::span::Span;
use crate::link::region::RegionHandle;
use crate::link::{Fragment, Lane, Link, PeerIndex};
use wire::Message;

/// The tags of the one-sided lane from this one on belong to the layer of windows.
pub const FIRST_WINDOW_TAG: u16 = 16;
/// The most unanswered requests to one peer, and so the most replies that a target has to queue.
const WINDOW: usize = 256;
/// The most data in one fragment.
const CHUNK: usize = 16 << 10;
/// Any link has room for this much data in a fragment.
const SMALL_CHUNK: usize = 128;
const FRAGMENTS_PER_POLL: usize = 64;
/// A direct copy keeps the engine busy, so a long one is cut into slices of this size, one for each poll.
const DIRECT_SLICE: usize = 4 << 20;
/// A poll starts no further copy once it has copied this many bytes.
const COPIED_PER_POLL: u64 = DIRECT_SLICE as u64 / 2;

/// How many of `len` bytes go in the next fragment, after fixed fields of `head` bytes.
#[inline(always)]
fn chunk(link: &mut impl Link, peer: PeerIndex, head: usize, len: usize) -> usize {
    if len <= SMALL_CHUNK { len } else { link.one_sided_room(peer, head + len.min(CHUNK)) - head }
}

#[derive(Clone, Copy)]
pub enum Action {
    Put,
    Get,
    /// A get with device memory at either end. If no adapter can do it, it ends as `Unreachable` with nothing moved.
    GetByAdapter,
    Atomic(Atomic),
}

#[derive(Clone, Copy)]
pub struct Request {
    pub action: Action,
    /// The local buffer. For an atomic it receives the old value, and may be empty.
    pub local: Span,
    /// The index of a local registration that may cover `local`.
    pub local_region: Option<u32>,
    pub address: u64,
    pub region: RegionHandle,
    /// It starts only once the operations submitted before it have completed.
    pub ordered: bool,
    pub completion: Completion,
}

impl<L: Link, C: Clock> Transport<L, C> {
    #[inline(always)]
    pub(super) fn receive_one_sided(&mut self, for_windows: impl FnMut(&mut Self, Fragment) -> bool) -> usize {
        match self.link.receive(Lane::OneSided) {
            None => 0,
            Some(first) => self.handle_batch(first, for_windows),
        }
    }

    #[inline(never)]
    fn handle_batch(
        &mut self,
        mut fragment: Fragment,
        mut for_windows: impl FnMut(&mut Self, Fragment) -> bool,
    ) -> usize {
        let (mut count, enough) = (0, self.counters.single_copy_bytes + COPIED_PER_POLL);
        loop {
            self.handle(fragment, &mut for_windows);
            count += 1;
            let may_go_on = count < FRAGMENTS_PER_POLL && self.counters.single_copy_bytes < enough;
            match may_go_on.then(|| self.link.receive(Lane::OneSided)).flatten() {
                Some(next) => fragment = next,
                None => return count,
            }
        }
    }

    #[inline(always)]
    fn handle(
        &mut self,
        fragment @ Fragment { peer, tag, data }: Fragment,
        for_windows: impl FnOnce(&mut Self, Fragment) -> bool,
    ) {
        // We will probably send next, since a request gets a reply and a reply often leads to the next request.
        self.link.expect_to_send(peer, Lane::OneSided, 0);
        // Nothing is done for a peer that has been given up, and its replies are for operations that have failed.
        if self.peers[peer].loss.is_none() {
            let understood = match (tag < FIRST_WINDOW_TAG).then(|| Message::decode(tag, data)) {
                Some(Some(Message::Request(place, demand))) => self.serve(peer, place, demand),
                Some(Some(Message::Reply(reply))) => self.take_reply(peer, reply),
                Some(None) => self.take_listing(peer, tag, data),
                None => for_windows(self, fragment),
            };
            if !understood {
                self.fail_peer(peer, &Status::Protocol.because("it sent a malformed or unexpected one-sided message"));
            }
        }
        self.link.release(Lane::OneSided);
    }
}
