//! Knowing when earlier work is over, for flush and finalize.

use super::endpoint::Endpoint;
use super::peers::Work;
use super::{Ticket, Transport, User};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::link::{LANES, Link, PeerIndex, Waiter};

/// Names the work that one user has submitted so far, for one peer or for all.
#[derive(Clone, Copy)]
pub struct Fence {
    user: User,
    only: Option<Endpoint>,
    last: Ticket,
}

impl Fence {
    /// The remaining size of each send and operation in `work` that the fence waits for.
    fn outstanding(self, work: &Work) -> impl Iterator<Item = usize> {
        let sends = work.backlog.iter().map(|each| (each.ticket, each.outgoing.completion.user, each.outgoing.len()));
        let operations = work.origin.operations.iter();
        let operations = operations.map(|each| (each.ticket, each.request.completion.user, each.remaining()));
        let earlier = move |&(ticket, ..): &(Ticket, User, usize)| ticket <= self.last;
        sends
            .take_while(earlier)
            .chain(operations.take_while(earlier))
            .filter(move |each| each.1 == self.user)
            .map(|each| each.2)
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    pub fn fence(&self, user: User, only: Option<Endpoint>) -> Result<Fence> {
        only.map(|endpoint| self.peers.get(endpoint)).transpose()?;
        Ok(Fence { user, only, last: self.next_ticket })
    }

    fn work_behind(&self, fence: Fence) -> impl Iterator<Item = (PeerIndex, &Work)> {
        let peers = self.busy.iter().map(|&index| &self.peers[index]);
        let chosen = peers.filter(move |peer| fence.only.is_none_or(|only| only == peer.endpoint));
        let work = chosen.filter_map(|peer| Some((peer.endpoint.index(), peer.work.as_deref()?)));
        work.filter(move |(_, work)| fence.outstanding(work).next().is_some())
    }

    pub fn has_passed(&self, fence: Fence) -> bool {
        self.work_behind(fence).next().is_none()
    }

    /// A number that falls whenever the fence's work makes progress.
    pub fn distance_to(&self, fence: Fence) -> usize {
        self.work_behind(fence).flat_map(|(_, work)| fence.outstanding(work)).map(|bytes| bytes + 1).sum()
    }

    /// Fails the work that a fence waits for. A one-sided operation cannot be cancelled, so its peer is failed too.
    pub fn abandon(&mut self, fence: Fence, cause: &Error) {
        for peer in self.peers_behind(fence) {
            self.fail_backlog(peer, Some(fence.user), cause.status());
        }
        self.peers_behind(fence).into_iter().for_each(|peer| self.fail_peer(peer, cause));
    }

    fn peers_behind(&self, fence: Fence) -> Vec<PeerIndex> {
        self.work_behind(fence).map(|(peer, _)| peer).collect()
    }

    /// The first failure of the fence's user and peers since this was last asked.
    pub fn take_failure(&mut self, fence: Fence) -> Result<()> {
        let failures = self.events.failures.extract_if(.., |(user, outcome)| {
            *user == fence.user && fence.only.is_none_or(|only| only == outcome.endpoint)
        });
        let Some((_, outcome)) = failures.reduce(|first, _| first) else { return Ok(()) };
        let loss = self.peers.get(outcome.endpoint).ok().and_then(|peer| peer.loss.as_ref());
        Err(match loss {
            Some(loss) if loss.error.status() == outcome.status => loss.error.clone(),
            _ => Error::from(outcome.status).within("an earlier operation failed"),
        })
    }

    /// Asks each peer that holds up work to wake this engine when it has made room.
    pub fn ask_for_room(&mut self, waiter: Waiter) {
        for &peer in &self.busy {
            let work = self.peers[peer].work();
            let stalled = [!work.backlog.is_empty(), work.origin.has_unsent() || !work.target.replies.is_empty()];
            for (lane, _) in LANES.into_iter().zip(stalled).filter(|&(_, stalled)| stalled) {
                self.link.wake_on_room(peer, lane, waiter);
            }
        }
    }
}
