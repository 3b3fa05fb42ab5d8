//! The RDMA link, between hosts. It makes no system call and reads no global, so all of it runs under the simulator.

mod cm;
mod config;
mod inbox;
mod maintenance;
mod nic;
mod paths;
mod peers;
mod poll;
mod queue_spec;
mod rc;
mod session;
#[cfg(test)]
pub mod tests;
mod ud;
mod wire;

pub use config::Config;
pub use peers::RdmaLink;
pub use poll::{Polled, Single};

use super::address::Address;
use super::region::RegionHandle;
use super::{
    Destination, Fragment, Lane, Lifecycle, LinkCounters, Messaging, Notice, PeerIndex, RemoteMemory, Run, Start,
    Transfer, WordOp,
};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::proxy::Mode;
use crate::device::{Device, DmaBuf, REMOTE_ATOMIC, REMOTE_WRITE};
use inbox::Location;
use maintenance::TICK;
use nic::domain::Domain;
use paths::{Question, candidates};
use rc::connection::Connection;
use rc::rail::SMALLEST_STRIPED;
use std::time::Duration;
use wire::header::MOST_QPS;
use wire::listing::Listing;

/// `await_peer` holds for this long, which reaches past the next call.
const AWAIT_TIME: Duration = Duration::from_millis(600);

impl<D: Device> RdmaLink<D> {
    /// Brings the link's clock up to date after a time in which `maintain` was not called.
    pub fn note_time(&mut self, now: Duration) {
        self.domain.now = now;
    }

    pub fn next_message_tag(&self) -> Option<u16> {
        self.domain.inbox.peek(Lane::Messages).map(|fragment| fragment.tag)
    }

    pub fn ports(&self) -> &[crate::device::port::Port] {
        self.domain.device.ports()
    }

    pub fn routes_used(&self) -> Vec<(Box<str>, String)> {
        self.domain.routes_used.iter().cloned().collect()
    }

    /// Gives the adapters that a transfer of this length to the peer may use, as a mask.
    fn adapters_for(&self, peer: PeerIndex, len: usize) -> u8 {
        let ports = self.domain.device.ports();
        match self.connection(peer) {
            None if self.ud(peer).is_some() => 0,
            Some(connection) if connection.is_open() && len < SMALLEST_STRIPED => 1 << connection.adapter,
            Some(connection) if connection.is_open() => {
                let mut nearest: Vec<_> = ports
                    .iter()
                    .map(|port| (usize::from(port.adapter) != connection.adapter, port.distance, port.adapter))
                    .collect();
                nearest.sort();
                nearest.dedup();
                nearest
                    .into_iter()
                    .take(self.domain.config.most_rails)
                    .fold(0, |mask, (.., adapter)| mask | 1 << adapter)
            }
            _ => u8::MAX,
        }
    }
}

impl<D: Device> Messaging for RdmaLink<D> {
    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        match self.with(to.peer) {
            Some((connection, domain)) => connection.send(domain, to.lane, tag, len, fill),
            None => match self.with_ud(to.peer) {
                Some((endpoint, domain)) => Ok(endpoint.send(domain, to.lane, tag, len, fill)),
                None => self.call(to.peer, to.address).map(|()| false),
            },
        }
    }

    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        let Some((connection, domain)) =
            self.with(peer).filter(|(each, _)| lane == Lane::Messages && each.fits_ring(len))
        else {
            return false;
        };
        connection.write_to_ring(
            domain,
            tag,
            len,
            #[inline(always)]
            |room| _ = room.append(parts[0]).append(parts[1]),
        );
        true
    }

    fn send_together(
        &mut self,
        peer: PeerIndex,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        self.with(peer)
            .filter(|(connection, domain)| connection.is_open() && domain.config.coalesces)
            .map_or(Ok(0), |(connection, domain)| connection.send_together(domain, messages))
    }

    fn one_sided_room(&mut self, peer: PeerIndex, wanted: usize) -> usize {
        let open = self.with(peer).filter(|(connection, _)| connection.is_open());
        open.map_or(wanted, |(connection, domain)| connection.one_sided_room(domain, wanted))
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        self.poll_completions();
        self.poll_rest();
        !self.domain.notices.is_empty()
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.domain.inbox.len(lane) > 0
    }

    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        self.domain.inbox.hand_out(lane)
    }

    fn receive_alike(&mut self, _: Lane, _: u16, _: &mut Run) {}

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        self.domain.inbox.len(lane) <= 1
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        let Some(arrival) = self.domain.inbox.pop(lane) else { return };
        match (self.with(arrival.fragment.peer), arrival.location) {
            (Some((connection, domain)), _) => connection.release(domain, arrival),
            (None, Location::Heap(entry)) => self.domain.inbox.discard(entry),
            (None, _) => unreachable!("a connection outlasts its fragments"),
        }
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.domain.inbox.holds(peer, Lane::Messages)
    }
}

impl<D: Device> RemoteMemory for RdmaLink<D> {
    fn start_transfer(&mut self, to: Destination<'_>, transfer: &Transfer<'_>) -> Result<Start> {
        if self.ud(to.peer).is_some() {
            return Ok(Start::Declined);
        }
        let is_large = transfer.local.len() >= SMALLEST_STRIPED;
        if is_large && self.connection(to.peer).is_some_and(|each| each.is_open() && !each.session.wants_rails) {
            self.want_rails(to.peer);
        }
        match self.with(to.peer) {
            Some((connection, domain)) if !connection.is_open() || (is_large && connection.awaits_rail(domain.now)) => {
                Ok(Start::Blocked)
            }
            Some((connection, domain)) => Ok(connection.start_transfer(domain, transfer)),
            None => self.call(to.peer, to.address).map(|()| Start::Blocked),
        }
    }

    fn post_transfers(&mut self, peer: PeerIndex) {
        if let Some((connection, domain)) = self.with(peer).filter(|(connection, _)| connection.is_open()) {
            connection.post_transfers(domain);
        }
    }

    fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        self.domain.apply_in_adapter(region, address, op)
    }

    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>) {
        // What is there only to be fetched is being sent, which in bulk mode is the proxy's job.
        let is_for_the_proxy =
            self.domain.own.mode == Mode::Bulk && handle.access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0;
        if self.has_peers && memory.len() > 0 && !is_for_the_proxy {
            let adapters = only_for.map_or(u8::MAX, |to| self.adapters_for(to.peer, memory.len()));
            self.domain.expose(handle, memory, adapters);
        }
    }

    fn expose_dmabuf(&mut self, handle: &mut RegionHandle, memory: Span, dmabuf: &DmaBuf, to: Destination<'_>) -> bool {
        self.domain.expose_dmabuf(handle, memory, dmabuf, self.adapters_for(to.peer, memory.len()))
    }

    fn conceal(&mut self, index: u32) {
        self.domain.conceal(index);
    }
}

impl<D: Device> Lifecycle for RdmaLink<D> {
    fn reaches(&mut self, peer: &Address) -> Result<bool> {
        self.domain.total_failure().map_or(Ok(()), |failure| Err(Status::Unreachable.because(failure)))?;
        let listing =
            self.domain.listing_of(peer).ok_or_else(|| Status::Unreachable.because("it has no usable RDMA port"))?;
        let Domain { device, own, now, config, .. } = &mut self.domain;
        let question = Question { own, peer, ports: &listing.ports, now: *now, patience: config.probe_time };
        self.paths.reaches(device, &question).inspect(|&reached| self.has_peers |= reached)
    }

    fn condense(&mut self, peer: PeerIndex, listing: &[u8]) -> Box<[u8]> {
        let packed = Listing::pack(listing, &self.domain.listing);
        // One that called first has been known without it.
        self.with(peer).into_iter().for_each(|(connection, _)| connection.session.address.listing = packed.clone());
        self.with_ud(peer).into_iter().for_each(|(endpoint, _)| endpoint.address.listing = packed.clone());
        packed
    }

    fn is_remote(&self, _: &Address) -> bool {
        true
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        let is_last_word = |notice: &Notice| matches!(notice, Notice::Forgotten(whom) if *whom == peer);
        self.connection(peer).is_some() || self.ud(peer).is_some() || self.domain.notices.iter().any(is_last_word)
    }

    fn describe(&self, peer: PeerIndex, address: &Address) -> String {
        let ports = self.domain.device.ports();
        let planned = || self.paths.best(&candidates(ports, &self.domain.listing_of(address)?.ports));
        let in_use =
            self.connection(peer).map(|connection| connection.route).or(self.ud(peer).map(|endpoint| endpoint.route));
        let route = in_use.or_else(planned).map_or_else(|| "RDMA".into(), |route| route.describe(ports))
            + self.domain.through();
        match self.connection(peer) {
            Some(Connection { stage, terms, credits, sent, acked, received, .. }) => format!(
                "{route}, MTU {}; {stage:?}, credits {credits:?}, {sent} sent, {acked} acknowledged, {received} received",
                128 << terms.mtu
            ),
            None => self.ud(peer).map_or(route.clone(), |endpoint| format!("{route}, {}", endpoint.describe())),
        }
    }

    fn nudge(&mut self, peer: PeerIndex) {
        self.with(peer).into_iter().for_each(|(connection, domain)| connection.nudge(domain));
        self.with_ud(peer).into_iter().for_each(|(endpoint, domain)| endpoint.nudge(domain));
    }

    fn watch(&mut self, only_urgent: bool) {
        self.domain.cqs.iter().for_each(|cq| self.domain.device.arm(cq, only_urgent));
        if !self.ud_endpoints.is_empty() {
            self.domain.device.arm_for_datagrams(only_urgent);
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        for at in 0..self.domain.rings.len() {
            self.with(self.domain.rings[at])
                .into_iter()
                .for_each(|(connection, domain)| connection.set_ring_open(domain, false));
        }
        self.watch(false);
        let completions = |domain: &Domain<D>| domain.counters.send_completions + domain.counters.receive_completions;
        let before = completions(&self.domain);
        !self.poll()
            && completions(&self.domain) == before
            && self.domain.inbox.len(Lane::Messages) | self.domain.inbox.len(Lane::OneSided) == 0
    }

    fn give_up(&mut self, peer: PeerIndex, _: &Address) {
        self.halt(peer, None);
    }

    fn await_peer(&mut self, peer: PeerIndex) {
        let until = self.domain.now + AWAIT_TIME;
        self.with(peer).into_iter().for_each(|(connection, _)| connection.awaited_until = until);
        self.with_ud(peer).into_iter().for_each(|(endpoint, domain)| endpoint.await_until(domain, until));
    }

    fn await_everyone(&mut self, is_waiting: bool) {
        self.domain.all_awaited_since = self.domain.all_awaited_since.or(Some(self.domain.now)).filter(|_| is_waiting);
    }

    fn needs_maintenance(&self) -> bool {
        self.has_timers()
    }

    fn maintain(&mut self, now: Duration) {
        self.domain.now = now;
        while let Some(event) = self.domain.device.next_event() {
            self.take_event(event);
        }
        self.poll_queues();
        self.repeat_calls();
        self.widen_all();
        let is_tick = now >= self.next_tick;
        if is_tick || self.left_at.is_some() {
            (0..self.connections.len()).for_each(|peer| self.maintain_connection(peer, is_tick));
            self.sweep_ud(is_tick);
        }
        for peer in std::mem::take(&mut self.domain.timed) {
            self.maintain_ud(peer, false);
        }
        if is_tick {
            self.next_tick = now + TICK;
            self.domain.cache.forget_released(&mut self.domain.device);
            for (adapter, nic) in self.domain.nics.iter().enumerate() {
                let waited_for = |qp: &usize| nic.shared[*qp].as_ref().is_some_and(|queue| !queue.waiters.is_empty());
                (0..MOST_QPS).filter(waited_for).for_each(|qp| self.domain.crowded.insert((adapter, qp)));
            }
        }
        self.catch_up();
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.domain.notices.pop_front()
    }

    fn answer(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        self.take_hello(peer, welcome);
    }

    fn leave(&mut self) -> bool {
        self.keep_leaving()
    }

    fn counters(&self) -> LinkCounters {
        let Domain { counters, cache, pinned_bytes, .. } = &self.domain;
        let (pinned_bytes, pins, pins_reused) = ((pinned_bytes + cache.bytes) as u64, cache.misses, cache.hits);
        LinkCounters { pinned_bytes, pins, pins_reused, ..*counters }
    }
}
