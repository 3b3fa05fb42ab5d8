//! Sending fragments: straight into the link when there is room, otherwise through the peer's backlog.

use super::backlog::{Outgoing, Queued};
use super::endpoint::Endpoint;
use super::events::{Completion, Outcome};
use super::peers::Work;
use super::{Ticket, Transport, User};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::pool::{Block, Holder};
use crate::base::span::Span;
use crate::link::{Destination, Lane, Link, PeerIndex};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It has left, and there will be no callback.
    Done,
    /// The callback will come from progress.
    Pending,
}

/// The limit keeps a long backlog from starving the receiving side of progress.
const FRAGMENTS_PER_PUMP: usize = 64;

impl Work {
    #[inline(always)]
    fn holds_up_new_send(&self, ordered: bool) -> bool {
        !self.backlog.is_empty() || (ordered && !self.origin.operations.is_empty())
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    #[inline(always)]
    pub fn take_block(&mut self, size: usize) -> Result<Block> {
        self.pool.take(size)
    }

    pub fn free_block(&mut self, block: Block) -> Result<()> {
        check_host_holds(block)?;
        self.pool.give_back(block);
        Ok(())
    }

    /// The fast path of `send_now`. It copies the parts, or returns `false` for any reason, and the caller then uses
    /// `send_now`.
    #[inline(always)]
    pub fn send_quickly(&mut self, to: Endpoint, tag: u16, parts: [Span; 2]) -> bool {
        self.send_quickly_by::<false>(to, tag, parts)
    }

    /// `REMOTE` says that the peer is known to be on another host.
    #[inline(always)]
    pub fn send_quickly_by<const REMOTE: bool>(&mut self, to: Endpoint, tag: u16, parts: [Span; 2]) -> bool {
        let sent = self.peers.find(to).is_some_and(|peer| peer.loss.is_none() && !peer.listed)
            && match REMOTE {
                true => self.link.send_quickly_between_hosts(to.index(), tag, parts),
                false => self.link.send_quickly(to.index(), Lane::Messages, tag, parts),
            };
        if sent {
            self.counters.count_sent(parts[0].len() + parts[1].len());
        }
        sent
    }

    /// Sends `len` bytes that `fill` writes, or returns `false` without having called it.
    #[inline(always)]
    pub fn send_now(
        &mut self,
        to: Endpoint,
        tag: u16,
        len: usize,
        ordered: bool,
        fill: impl FnOnce(Span),
    ) -> Result<bool> {
        let index = self.living_peer(to)?;
        let peer = &self.peers[index];
        if peer.work.as_ref().is_some_and(|work| work.holds_up_new_send(ordered)) {
            return Ok(false);
        }
        match self.link.send(peer.destination(Lane::Messages), tag, len, fill) {
            Ok(false) => Ok(false),
            Ok(true) => {
                self.counters.count_sent(len);
                Ok(true)
            }
            Err(error) => {
                self.fail_peer(index, &error);
                Err(self.report_loss(index))
            }
        }
    }

    /// As `send_now`, on the one-sided lane. It gives `false` for a peer that is lost, too.
    #[inline(always)]
    pub fn send_one_sided(&mut self, to: Endpoint, tag: u16, len: usize, fill: impl FnOnce(Span)) -> bool {
        let Some(peer) = self.peers.find(to).filter(|peer| peer.loss.is_none()) else { return false };
        self.link.send(peer.destination(Lane::OneSided), tag, len, fill).unwrap_or_else(|error| {
            self.fail_peer(to.index(), &error);
            false
        })
    }

    #[inline(always)]
    pub fn send_one_sided_copy(&mut self, to: Endpoint, tag: u16, bytes: Span) -> bool {
        #[inline(never)]
        fn in_general(transport: &mut Transport<impl Link, impl Clock>, to: Endpoint, tag: u16, bytes: Span) -> bool {
            transport.send_one_sided(to, tag, bytes.len(), |room| _ = room.append(bytes))
        }
        self.send_one_sided_quickly(to, tag, [bytes, Span::EMPTY]) || in_general(self, to, tag, bytes)
    }

    /// See `Messaging::send_quickly`.
    #[inline(always)]
    pub fn send_one_sided_quickly(&mut self, to: Endpoint, tag: u16, parts: [Span; 2]) -> bool {
        !self.is_lost(to) && self.link.send_quickly(to.index(), Lane::OneSided, tag, parts)
    }

    /// See `Lifecycle::nudge`.
    pub fn nudge(&mut self, peer: Endpoint) {
        self.counters.nudges += 1;
        self.link.nudge(peer.index());
    }

    /// See `Messaging::streams_to`.
    #[inline(always)]
    pub fn streams_to(&self, peer: Endpoint) -> bool {
        peer.is_remote() && self.link.streams_to(peer.index())
    }

    /// See `Messaging::expect_stream`.
    pub fn expect_stream(&mut self, to: Endpoint) -> Result<()> {
        self.living_peer(to).map(|index| self.link.expect_stream(index, &self.peers[index].address))
    }

    /// See `Messaging::send_stream`. Like `send_now`, it lets the backlog go first.
    pub fn send_stream(&mut self, to: Endpoint, tag: u16, data: Span) -> Result<usize> {
        let index = self.living_peer(to)?;
        let is_held_up = self.peers[index].work.as_ref().is_some_and(|work| work.holds_up_new_send(false));
        let count = if is_held_up { 0 } else { self.link.send_stream(index, tag, data) };
        if count > 0 {
            self.counters.count_sent(count);
        }
        Ok(count)
    }

    /// After an error the host still holds the block.
    #[inline]
    pub fn send(&mut self, to: Endpoint, outgoing: Outgoing) -> Result<Sent> {
        check_host_holds(outgoing.block)?;
        if !self.send_now(to, outgoing.tag, outgoing.len(), outgoing.ordered, |room| outgoing.write(room))? {
            outgoing.block.hand_to(Holder::Engine);
            let ticket = self.take_ticket();
            self.peers[to.index()].work().backlog.push_back(Queued { outgoing, ticket });
            self.counters.fragments_backlogged += 1;
            self.start_work(to.index());
            return Ok(Sent::Pending);
        }
        if outgoing.always_call_back {
            outgoing.block.hand_to(Holder::Engine);
            self.events.finish(outgoing.completion, Outcome { endpoint: to, status: Status::Ok }, outgoing.disposal());
            return Ok(Sent::Pending);
        }
        self.dispose(outgoing.disposal());
        Ok(Sent::Done)
    }

    /// Sends a control message of the engine's own, now or through the backlog. It is dropped if the peer has gone.
    pub fn send_note<const N: usize>(&mut self, to: Endpoint, tag: u16, words: [u64; N]) {
        let bytes = words.map(u64::to_le_bytes);
        let (len, write) = (size_of_val(&bytes), |room: Span| _ = room.append_bytes(bytes.as_flattened()));
        let Some(peer) = self.peers.find(to).filter(|peer| peer.loss.is_none()) else { return };
        let is_held_up = peer.work.as_ref().is_some_and(|work| work.holds_up_new_send(false));
        match (!is_held_up).then(|| self.link.send(peer.destination(Lane::Messages), tag, len, write)) {
            Some(Ok(true)) => return self.counters.count_sent(len),
            // No data of the host's is lost with a control message, and the link reports later how the peer ended.
            Some(Err(error)) if error.status() == Status::PeerLost => return,
            _ => {}
        }
        let queued = self.take_block(len).and_then(|block| {
            write(block.payload());
            let (parts, completion) =
                ([block.payload().take(len), Span::EMPTY], Completion { user: User::ENGINE, callback: None });
            let (ordered, engine_frees, always_call_back) = (false, true, false);
            let outgoing = Outgoing { block, parts, tag, ordered, engine_frees, always_call_back, completion };
            self.send(to, outgoing).inspect_err(|_| self.pool.give_back(block))
        });
        queued.map_or_else(|error| self.fail_peer(to.index(), &error), drop);
    }

    #[inline]
    pub(super) fn drain_backlog(&mut self, peer: PeerIndex) -> Result<usize> {
        let endpoint = self.peers[peer].endpoint;
        let Some((work, to)) = self.peers[peer].work_for(Lane::Messages) else { return Ok(0) };
        let mut sent = 0;
        while sent < FRAGMENTS_PER_PUMP
            && let count @ 1.. = send_next(&mut self.link, to, work)?
        {
            for Queued { outgoing, .. } in work.backlog.drain(..count) {
                self.counters.count_sent(outgoing.len());
                self.events.finish(outgoing.completion, Outcome { endpoint, status: Status::Ok }, outgoing.disposal());
            }
            sent += count;
        }
        Ok(sent)
    }

    /// Fails one user's queued sends, or everyone's. Returns how many of them were not the engine's control messages.
    pub(super) fn fail_backlog(&mut self, peer: PeerIndex, only: Option<User>, status: Status) -> usize {
        let outcome = Outcome { endpoint: self.peers[peer].endpoint, status };
        let Some(work) = &mut self.peers[peer].work else { return 0 };
        let mut failed = 0;
        work.backlog.retain(|Queued { outgoing, .. }| {
            let spared = only.is_some_and(|user| user != outgoing.completion.user);
            if !spared {
                failed += usize::from(outgoing.completion.user != User::ENGINE);
                self.events.finish(outgoing.completion, outcome, outgoing.disposal());
            }
            spared
        });
        failed
    }
}

/// Sends the backlog's first fragment, coalesced with later ones if the link can. Returns how many went.
#[inline]
fn send_next(link: &mut impl Link, to: Destination<'_>, work: &Work) -> Result<usize> {
    let oldest_operation = work.origin.operations.front().map_or(Ticket::MAX, |oldest| oldest.ticket);
    let ready = work.backlog.iter().take_while(|queued| !queued.outgoing.ordered || queued.ticket < oldest_operation);
    let Some(Queued { outgoing, .. }) = ready.clone().next() else { return Ok(0) };
    if work.backlog.len() > 1
        && let count @ 1.. =
            link.send_together(to.peer, ready.map(|queued| (queued.outgoing.tag, queued.outgoing.parts)))?
    {
        return Ok(count);
    }
    link.send(to, outgoing.tag, outgoing.len(), |room| outgoing.write(room)).map(usize::from)
}

#[inline(always)]
fn check_host_holds(block: Block) -> Result<()> {
    match block.holder() {
        Holder::Host => Ok(()),
        _ => Err(Status::Invalid.because("the descriptor has been freed, or is being sent")),
    }
}
