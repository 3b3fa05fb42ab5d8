//! How peers come and go: added, calling first, deleted, closed or dead.

use super::endpoint::Endpoint;
use super::one_sided::Exchange;
use super::peers::{Loss, Peer};
use super::{News, Transport};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::link::address::Address;
use crate::link::{Link, Notice, PeerIndex};

impl<L: Link, C: Clock> Transport<L, C> {
    /// Adding a peer costs only a table entry, as connections are made at first use. `None` means that the link is
    /// still finding out whether it reaches the peer: call `maintain`, and try again.
    pub fn add_peer(&mut self, address: &Address) -> Result<Option<Endpoint>> {
        if !self.link.reaches(address).map_err(|error| error.within(format_args!("cannot reach {address}")))? {
            return Ok(None);
        }
        let index = self.peers.find_or_insert(address, self.link.is_remote(address));
        let peer = &mut self.peers[index];
        (peer.references, peer.dismissed) = (peer.references + 1, false);
        let condensed = self.link.condense(index, address.rdma_listing());
        (peer.address.listing, peer.address.tcp_len) = match peer.endpoint.is_remote() && self.link.streams_to(index) {
            true => (address.listing.clone(), address.tcp_len),
            false => (condensed, 0),
        };
        Ok(Some(peer.endpoint))
    }

    /// Gives an endpoint to a peer on another host of which only the id, the token and the mode are known. Receives can
    /// name it until it is deleted. Nothing may be sent to it before `complete_peer` and `add_peer`.
    pub fn expect_peer(&mut self, outline: &Address) -> Endpoint {
        let index = self.peers.find_or_insert(outline, true);
        let peer = &mut self.peers[index];
        (peer.references, peer.dismissed) = (peer.references + 1, false);
        peer.endpoint
    }

    /// Replaces an expected peer's outline, except for the listing, which `add_peer` keeps.
    pub fn complete_peer(&mut self, endpoint: Endpoint, address: &Address) {
        if self.peers.find(endpoint).is_some_and(|peer| peer.address.id == address.id) {
            let known = &mut self.peers[endpoint.index()].address;
            *known = Address { listing: known.listing.clone(), tcp_len: known.tcp_len, ..address.clone() };
        }
    }

    /// Queued work is still sent, and what the peer sends is still delivered.
    pub fn delete_peer(&mut self, endpoint: Endpoint) -> Result<()> {
        self.peers.get(endpoint)?;
        let peer = &mut self.peers[endpoint.index()];
        peer.references = peer.references.saturating_sub(1);
        peer.dismissed = peer.references == 0;
        self.retire_if_unused(endpoint.index());
        Ok(())
    }

    pub fn check_endpoint(&self, endpoint: Endpoint) -> Result<()> {
        self.peers.get(endpoint).map(drop)
    }

    #[inline(always)]
    pub fn check_alive(&mut self, endpoint: Endpoint) -> Result<()> {
        self.living_peer(endpoint).map(drop)
    }

    /// A peer that has already been removed from the table counts as lost too.
    #[inline]
    pub fn is_lost(&self, endpoint: Endpoint) -> bool {
        self.peers.find(endpoint).is_none_or(|peer| peer.loss.is_some())
    }

    /// Whether every peer but the engine with this id is lost, and all that they sent has been taken.
    pub fn is_alone(&self, own_id: u64) -> bool {
        let is_gone = |peer: &Peer| peer.loss.is_some() || peer.address.id == own_id;
        self.peers.iter().all(|peer| is_gone(peer) && !self.link.holds_message_from(peer.endpoint.index()))
    }

    /// An added peer that has ended without finalizing. The death of one that was never added is told only once, as
    /// endpoint 0, because the host cannot delete it.
    pub fn take_death(&mut self) -> Option<Endpoint> {
        let has_died = |peer: &&Peer| peer.loss.as_ref().is_some_and(|loss| !loss.error.is_orderly_loss());
        let added = self.peers.iter().filter(has_died).find(|peer| peer.references > 0).map(|peer| peer.endpoint);
        added.or(std::mem::take(&mut self.peers.caller_has_died).then(Endpoint::default))
    }

    /// Queues `News::Lost` again if the peer is lost, for a request that began to wait for it after the first notice.
    #[inline]
    pub fn repeat_loss(&mut self, endpoint: Endpoint) {
        self.events.news.extend(self.is_lost(endpoint).then_some(News::Lost(endpoint)));
    }

    pub fn holds_message_from(&self, endpoint: Endpoint) -> bool {
        self.peers.find(endpoint).is_some() && self.link.holds_message_from(endpoint.index())
    }

    #[inline(always)]
    pub fn endpoint_of(&self, peer: PeerIndex) -> Endpoint {
        self.peers[peer].endpoint
    }

    /// Lets the link accept a peer that has contacted us, whether or not the host has added it.
    pub fn admit(&mut self, address: &Address, attach: impl FnOnce(&mut L, PeerIndex) -> Result<()>) {
        let peer = self.peers.find_or_insert(address, false);
        if let Err(error) = attach(&mut self.link, peer) {
            self.fail_peer(peer, &error);
        }
    }

    /// Does the link's housekeeping. Returns how many operations ended as a result.
    pub fn maintain(&mut self) -> usize {
        self.link.maintain(self.clock.now());
        self.take_notices()
    }

    /// Handles the link's notices. Returns how many of them were completed transfers.
    #[inline(never)]
    pub(super) fn take_notices(&mut self) -> usize {
        let mut count = 0;
        while let Some(notice) = self.link.next_notice() {
            count += usize::from(matches!(notice, Notice::Transferred(..)));
            match notice {
                Notice::Transferred(peer, ticket) => self.finish_transfer(peer, ticket),
                Notice::Returned(peer) => self.take_back_transfers(peer),
                Notice::Overdue => self.link.maintain(self.clock.now()),
                Notice::Change(text) => self.events.changes.push(text),
                Notice::Warning(text) => self.events.warnings.push(text),
                Notice::Caller(address) => {
                    let peer = self.peers.find_or_insert(&address, true);
                    let known = &self.peers[peer];
                    self.link.answer(peer, known.loss.is_none().then_some(&known.address));
                    self.retire_if_unused(peer);
                }
                Notice::Unlisted(peer) if self.peers[peer].loss.is_none() => {
                    self.exchange_listing(peer, Exchange::Question)
                }
                Notice::Unlisted(_) => {}
                Notice::Closed(peer) => self.lose_peer(peer, &Error::peer_finalized(), false),
                Notice::Failed(peer, error) => self.lose_peer(peer, &error, !self.peers[peer].dismissed),
                Notice::Violation(peer, error) => self.fail_peer(peer, &error),
                Notice::Forgotten(peer) => self.retire_if_unused(peer),
            }
        }
        count
    }

    #[cold]
    pub fn fail_peer(&mut self, peer: PeerIndex, cause: &Error) {
        self.link.give_up(peer, &self.peers[peer].address);
        self.lose_peer(peer, cause, true);
    }

    /// Fails all that is queued for a peer. Unless the loss is `notable`, the host hears of it only when some work
    /// fails.
    fn lose_peer(&mut self, index: PeerIndex, cause: &Error, notable: bool) {
        let peer = &mut self.peers[index];
        let (is_news, endpoint) = (peer.loss.is_none(), peer.endpoint);
        let is_a_callers_death = is_news && notable && peer.references == 0 && !cause.is_orderly_loss();
        let loss = peer.loss.get_or_insert_with(|| {
            Box::new(Loss { error: cause.within(format_args!("lost {}", peer.address)), reported: false })
        });
        let status = loss.error.status();
        self.peers.caller_has_died |= is_a_callers_death;
        let failed = self.fail_operations(index, status) + self.fail_backlog(index, None, status);
        self.events.news.extend(is_news.then_some(News::Lost(endpoint)));
        if notable || failed > 0 {
            self.report_loss(index);
        }
    }

    /// Reports a lost peer, once, and returns the error.
    #[cold]
    pub(super) fn report_loss(&mut self, index: PeerIndex) -> Error {
        let peer = &mut self.peers[index];
        let loss = peer.loss.as_mut().expect("the peer is lost");
        if !std::mem::replace(&mut loss.reported, true) {
            log::warn!("{}", loss.error);
            self.counters.peers_lost += 1;
            self.events.report(Some(peer.endpoint), loss.error.clone());
        }
        loss.error.clone()
    }

    /// The peer behind an endpoint, if it can still be sent to.
    #[inline(always)]
    pub(super) fn living_peer(&mut self, endpoint: Endpoint) -> Result<PeerIndex> {
        match self.peers.get(endpoint)?.loss {
            None => Ok(endpoint.index()),
            Some(_) => Err(self.report_loss(endpoint.index())),
        }
    }

    #[inline]
    pub(super) fn retire_if_unused(&mut self, index: PeerIndex) {
        let peer = &self.peers[index];
        if peer.references == 0 && !self.link.knows(index) && !peer.listed {
            self.peers.remove(index);
        }
    }

    /// The peer's name and the path to it.
    pub fn describe(&self, endpoint: Endpoint) -> Result<String> {
        let peer = self.peers.get(endpoint)?;
        let mut text = match &peer.loss {
            Some(loss) => loss.error.to_string(),
            None => format!("{}: {}", peer.address, self.link.describe(endpoint.index(), &peer.address)),
        };
        if let Some(work) = peer.work.as_ref().filter(|work| !work.is_idle()) {
            let (sends, operations) = (work.backlog.len(), work.origin.operations.len());
            text += &format!("; {sends} sends and {operations} one-sided operations are outstanding");
        }
        Ok(text)
    }

    pub fn address_of(&self, endpoint: Endpoint) -> Result<&Address> {
        self.peers.get(endpoint).map(|peer| &peer.address)
    }

    /// The peers that have fragments or one-sided operations outstanding.
    pub fn busy_peers(&self) -> impl Iterator<Item = Endpoint> {
        self.busy.iter().map(|&peer| self.endpoint_of(peer))
    }

    /// The path alone, without the state of its queues.
    pub fn path_to(&self, endpoint: Endpoint) -> Result<String> {
        let text = self.link.describe(endpoint.index(), &self.peers.get(endpoint)?.address);
        Ok(text.split(';').next().unwrap_or_default().into())
    }

    /// A line for one peer or for each, and one with the counters.
    pub fn dump(&self, only: Option<Endpoint>) -> Result<String> {
        let endpoints = only.map_or_else(|| self.peers.iter().map(|peer| peer.endpoint).collect(), |one| vec![one]);
        let lines = endpoints.into_iter().map(|each| Ok(format!("endpoint {:#x}: {}\n", each.0, self.describe(each)?)));
        Ok(lines.collect::<Result<String>>()? + &self.counters_as_text())
    }
}
