//! Choosing a link for each peer, and passing on what concerns both links.

use super::{Routable, Router};
use crate::base::error::Result;
use crate::link::address::Address;
use crate::link::{Lane, Lifecycle, LinkCounters, Notice, PeerIndex, Waiter};
use std::sync::Arc;
use std::time::Duration;

/// Calls that name a peer only by its index go to every link, as one that does not know the peer does nothing.
impl<A: Routable, B: Routable> Lifecycle for Router<A, B> {
    fn reaches(&mut self, address: &Address) -> Result<bool> {
        let verdict = self.first.reaches(address);
        let has_second = self.absence.is_some() || self.second().is_some();
        self.second_spoke_last = verdict.is_err() && self.is_remote(address) && has_second;
        let refusal = match verdict {
            Err(refusal) if self.second_spoke_last => refusal,
            _ => {
                if verdict.is_ok() && !self.is_remote(address) && self.neighbours.insert(address.id) {
                    let count = self.neighbours.len();
                    self.second_mut().into_iter().for_each(|second| second.set_neighbours(count));
                }
                return verdict;
            }
        };
        // Only a router's refusal says more than that the peer is on another host.
        let after_both = |why: &dyn std::fmt::Display| refusal.status().because(format!("{refusal}; {why}"));
        match &self.absence {
            Some(absence) if A::IS_ROUTER => return Err(after_both(absence)),
            Some(absence) => return Err(refusal.status().because(format!("{refusal}, and here {absence}"))),
            None if self.is_resting => self.end_rest(),
            None => {}
        }
        let verdict = self.second_mut().expect("it is not absent").reaches(address);
        let verdict = verdict.map_err(|error| if A::IS_ROUTER { after_both(&error) } else { error });
        verdict.inspect(|_| self.fallback = Some(refusal))
    }

    fn condense(&mut self, peer: PeerIndex, listing: &[u8]) -> Arc<[u8]> {
        match (self.assign(peer), self.second_mut()) {
            (true, Some(second)) => second.condense(peer, listing),
            _ => self.first.condense(peer, listing),
        }
    }

    fn own_listing(&self) -> Option<Arc<[u8]>> {
        self.links().find_map(Lifecycle::own_listing)
    }

    fn extend_listing(&mut self, peer: PeerIndex, place: (usize, usize), part: &[u8]) {
        self.links_mut().for_each(|link| link.extend_listing(peer, place, part));
    }

    #[inline(always)]
    fn is_remote(&self, address: &Address) -> bool {
        !self.place.can_share_with(&address.place)
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        self.links().any(|link| link.knows(peer))
    }

    fn describe(&self, peer: PeerIndex, address: &Address) -> String {
        let second = self.second().filter(|_| self.goes_by_second(peer, address));
        second.map_or_else(|| self.first.describe(peer, address), |second| second.describe(peer, address))
    }

    fn nudge(&mut self, peer: PeerIndex) {
        self.active_links().for_each(|link| link.nudge(peer));
    }

    fn wake_on_room(&mut self, peer: PeerIndex, lane: Lane, waiter: Waiter) {
        self.active_links().for_each(|link| link.wake_on_room(peer, lane, waiter));
    }

    fn await_peer(&mut self, peer: PeerIndex) {
        self.active_links().for_each(|link| link.await_peer(peer));
    }

    fn await_everyone(&mut self, is_waiting: bool) {
        self.active_links().for_each(|link| link.await_everyone(is_waiting));
    }

    /// One timer serves all links, and the first holds it.
    #[inline(always)]
    fn request_maintenance(&mut self) {
        self.first.request_maintenance();
    }

    fn needs_maintenance(&self) -> bool {
        self.links().any(Lifecycle::needs_maintenance)
    }

    fn watch(&mut self, only_urgent: bool) {
        self.active_links().for_each(|link| link.watch(only_urgent));
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.active_links().all(Lifecycle::prepare_to_sleep)
    }

    fn give_up(&mut self, peer: PeerIndex, address: &Address) {
        match self.second_to(peer, address) {
            Some(second) => second.give_up(peer, address),
            None => self.first.give_up(peer, address),
        }
    }

    fn maintain(&mut self, now: Duration) {
        self.links_mut().for_each(|link| link.maintain(now));
    }

    fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.first.next_notice();
        self.second_spoke_last = notice.is_none();
        notice.or_else(|| self.second_mut()?.next_notice())
    }

    fn answer(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        match self.assign(peer) {
            true => self.activate().into_iter().for_each(|second| second.answer(peer, welcome)),
            false => self.first.answer(peer, welcome),
        }
    }

    fn leave(&mut self) -> bool {
        if self.is_resting {
            self.end_rest();
        }
        self.links_mut().map(Lifecycle::leave).filter(|has_left| !has_left).count() == 0
    }

    fn counters(&self) -> LinkCounters {
        self.links().map(Lifecycle::counters).fold(LinkCounters::default(), LinkCounters::plus)
    }
}
