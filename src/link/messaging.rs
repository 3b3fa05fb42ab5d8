//! Sending and receiving fragments.

use super::address::Address;
use super::{Destination, Fragment, Lane, PeerIndex, Run};
use crate::base::error::Result;
use crate::base::span::Span;

pub trait Messaging {
    /// Reserves `len` bytes, has `fill` write them and commits them, connecting first if need be. After `true` the
    /// peer can get the fragment whatever this process does. After `false` there was no room and `fill` did not run.
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool>;

    /// The commonest case of `send`, with nothing else in its code. It may decline for any reason.
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool;

    /// As `send_quickly`, for a caller that knows the peer to be on another host, and wants that link's code inlined.
    #[inline(always)]
    fn send_quickly_between_hosts(&mut self, peer: PeerIndex, tag: u16, parts: [Span; 2]) -> bool {
        self.send_quickly(peer, Lane::Messages, tag, parts)
    }

    /// Sends some of the first of these waiting messages as one, if that pays. Returns how many.
    fn send_together(
        &mut self,
        _peer: PeerIndex,
        _messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        Ok(0)
    }

    /// Whether the messages to this peer on another host travel in a stream of bytes. Only then do the next three do
    /// anything.
    #[inline(always)]
    fn streams_to(&self, _peer: PeerIndex) -> bool {
        false
    }

    /// Says that `send_stream` will follow the next message at once, so that the two can leave together.
    fn expect_stream(&mut self, _peer: PeerIndex, _address: &Address) {}

    /// Sends the front of `data` without copying it, as messages with this tag that may be cut anywhere. Gives how
    /// many bytes have gone. A `send` to the peer must have come first.
    fn send_stream(&mut self, _peer: PeerIndex, _tag: u16, _data: Span) -> usize {
        0
    }

    /// If the message in hand is this peer's and came from `send_stream`, reads on in the same data, straight into
    /// `room`. Gives how many bytes have come, which `receive` then skips.
    fn receive_stream(&mut self, _peer: PeerIndex, _room: Span) -> usize {
        0
    }

    /// How long the next fragment on `Lane::OneSided` may be, up to `wanted`. Fragments of 256 bytes need not ask.
    #[inline(always)]
    fn one_sided_room(&mut self, _peer: PeerIndex, wanted: usize) -> usize {
        wanted
    }

    /// Takes in what has arrived, for `receive`. Returns whether there are notices that should not wait.
    #[inline(always)]
    fn poll(&mut self) -> bool {
        false
    }

    /// Whether `receive` may have something to give. After `false` it has not.
    fn has_fragment(&mut self, lane: Lane) -> bool;

    /// Lets the link spend a hundred nanoseconds or so on making the next send faster.
    #[inline(always)]
    fn use_idle_moment(&mut self) {}

    /// The next fragment on a lane. It stays valid until `release`, which must come before the lane's next `receive`.
    fn receive(&mut self, lane: Lane) -> Option<Fragment>;

    /// After `receive`, adds any number of the same peer's next fragments that have this tag.
    /// One `release` covers them all.
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run);

    /// After `receive`, whether it is cheap to see that nothing else has arrived.
    fn is_drained(&self, lane: Lane) -> bool;

    fn release(&mut self, lane: Lane);

    /// A hint that a fragment of about this length for this peer is likely within a hundred nanoseconds.
    #[inline(always)]
    fn expect_to_send(&mut self, _peer: PeerIndex, _lane: Lane, _len: usize) {}

    /// Whether a message from this peer has arrived and not been released.
    fn holds_message_from(&self, peer: PeerIndex) -> bool;
}
