//! The link that the engine uses: shared memory for the peers that can have it, and RDMA for the rest.

use super::address::{Address, Place};
use super::rdma::{Config, RdmaLink};
use super::region::RegionHandle;
use super::shm::{Budget, ShmLink};
use super::{
    Destination, Direction, Fragment, Lane, Lifecycle, LinkCounters, Messaging, Notice, PeerIndex, RemoteMemory, Run,
    Start, Transfer, Waiter, WordOp,
};
use crate::base::clock::{Clock, SystemClock};
use crate::base::error::{Error, Result, Status};
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::base::ticker::Ticker;
use crate::device::DmaBuf;
use crate::device::any::AnyDevice;
use crate::device::options::Options;
use crate::device::proxy::Mode;
use crate::memory::watcher_for;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

type Rdma = RdmaLink<AnyDevice>;

pub struct Router {
    pub shm: ShmLink,
    /// The RDMA link moves from the one to the other at the first connection. Until then a poll passes it by.
    dormant: Option<Box<Rdma>>,
    active: Option<Box<Rdma>>,
    /// For each lane, whether the last fragment received came by RDMA.
    from_rdma: [bool; 2],
    /// Whether ticks have stopped, so that the RDMA link's idea of the time is stale.
    is_resting: bool,
    clock: SystemClock,
    place: Place,
    /// Why there is no RDMA. The status is `Unreachable` unless something is wrong.
    pub absence: Option<Error>,
    /// Readable when the adapters need the service thread.
    pub alarm: Option<Arc<OwnedFd>>,
}

impl Router {
    /// Adds the RDMA ports to the address.
    pub fn open(address: &mut Address, settings: &Settings, clock: SystemClock, ticker: Arc<Ticker>) -> Result<Self> {
        let (options, config) = (Options::read(settings)?, Config::read(settings)?);
        let device = if settings.is_on(Key::Rdma) {
            AnyDevice::open(options, settings)
        } else {
            Err(Status::Unreachable.because("rdma is off"))
        };
        let (alarm, absence) = (device.as_ref().ok().map(|(_, alarm)| alarm.clone()), device.as_ref().err().cloned());
        address.mode = if device.is_ok() { Mode::read(settings) } else { Mode::Direct };
        let dormant =
            device.ok().map(|(device, _)| Box::new(RdmaLink::open(device, config, watcher_for(settings), address)));
        let shm = ShmLink::open(address, settings, Budget::DEFAULT, ticker)?;
        Ok(Self {
            shm,
            dormant,
            active: None,
            from_rdma: [false; 2],
            is_resting: true,
            clock,
            place: address.place,
            absence,
            alarm,
        })
    }

    /// As `receive`, but only a message that is next on its link and has such a tag.
    pub fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment> {
        let from_rdma = self.active().and_then(|rdma| rdma.next_message_tag()).is_some_and(is_wanted);
        self.from_rdma[Lane::Messages as usize] = from_rdma;
        match self.holder(Lane::Messages) {
            Some(rdma) => rdma.receive(Lane::Messages),
            None => {
                self.shm.next_message_tag().filter(|&tag| is_wanted(tag)).and_then(|_| self.shm.receive(Lane::Messages))
            }
        }
    }

    /// Stops every queue pair, so that no adapter touches the host's memory any more.
    pub fn halt_adapters(&mut self) {
        self.active().into_iter().for_each(|rdma| rdma.halt_connections());
    }

    pub fn port_names(&self) -> Vec<String> {
        let mut names: Vec<_> =
            self.rdma().into_iter().flat_map(|rdma| rdma.ports()).map(|port| port.name.to_string()).collect();
        names.dedup();
        names
    }

    /// Each host with each route to it, if the `report` setting is on.
    pub fn routes_used(&self) -> Vec<(Box<str>, String)> {
        self.rdma().map_or_else(Vec::new, |rdma| rdma.routes_used())
    }

    #[inline(always)]
    pub fn active(&mut self) -> Option<&mut Rdma> {
        self.active.as_deref_mut()
    }

    /// As `active`, for a call that may start a timer or leave something to be acknowledged.
    #[inline(always)]
    pub fn awake(&mut self) -> Option<&mut Rdma> {
        if self.active.is_some() && self.is_resting {
            self.rouse();
        }
        self.active()
    }

    #[cold]
    fn rouse(&mut self) {
        let now = self.clock.now();
        self.rdma_mut().into_iter().for_each(|rdma| rdma.note_time(now));
        self.is_resting = false;
        self.request_maintenance();
    }

    /// For the service thread: while it works, nothing asks for a tick, and when it has asked for none, the next use does.
    pub fn set_resting(&mut self, is_resting: bool) {
        self.is_resting = is_resting;
    }

    #[inline(always)]
    fn activate(&mut self) -> Option<&mut Rdma> {
        if self.active.is_none() {
            self.active = self.dormant.take();
        }
        self.awake()
    }

    fn rdma(&self) -> Option<&Rdma> {
        self.active.as_deref().or(self.dormant.as_deref())
    }

    fn rdma_mut(&mut self) -> Option<&mut Rdma> {
        self.active.as_deref_mut().or(self.dormant.as_deref_mut())
    }

    fn links(&self) -> impl Iterator<Item = &dyn Lifecycle> {
        [&self.shm as &dyn Lifecycle].into_iter().chain(self.rdma().map(|rdma| rdma as _))
    }

    fn links_mut(&mut self) -> impl Iterator<Item = &mut dyn Lifecycle> {
        let rdma = self.active.as_deref_mut().or(self.dormant.as_deref_mut());
        [&mut self.shm as &mut dyn Lifecycle].into_iter().chain(rdma.map(|rdma| rdma as _))
    }

    /// The links that may have peers.
    fn active_links(&mut self) -> impl Iterator<Item = &mut dyn Lifecycle> {
        [&mut self.shm as &mut dyn Lifecycle].into_iter().chain(self.active.as_deref_mut().map(|rdma| rdma as _))
    }

    /// The RDMA link, if this address is one for it.
    #[inline(always)]
    fn rdma_to(&mut self, address: &Address) -> Option<&mut Rdma> {
        let has_rdma = self.active.is_some() || self.dormant.is_some();
        if has_rdma && self.is_remote(address) { self.activate() } else { None }
    }

    /// The RDMA link, if the lane's fragment in hand is its.
    #[inline(always)]
    fn holder(&mut self, lane: Lane) -> Option<&mut Rdma> {
        if self.from_rdma[lane as usize] { self.active() } else { None }
    }
}

impl Messaging for Router {
    #[inline(always)]
    fn send(&mut self, to: Destination<'_>, tag: u16, len: usize, fill: impl FnOnce(Span)) -> Result<bool> {
        match self.rdma_to(to.address) {
            Some(rdma) => apart(|| rdma.send(to, tag, len, fill)),
            None => self.shm.send(to, tag, len, fill),
        }
    }

    #[inline(always)]
    fn send_quickly(&mut self, peer: PeerIndex, lane: Lane, tag: u16, parts: [Span; 2]) -> bool {
        self.shm.send_quickly(peer, lane, tag, parts)
            || (lane == Lane::Messages && self.awake().is_some_and(|rdma| send_apart(rdma, peer, tag, parts)))
    }

    fn send_together(
        &mut self,
        peer: PeerIndex,
        messages: impl Iterator<Item = (u16, [Span; 2])> + Clone,
    ) -> Result<usize> {
        self.active().map_or(Ok(0), |rdma| rdma.send_together(peer, messages))
    }

    #[inline(always)]
    fn one_sided_room(&mut self, peer: PeerIndex, wanted: usize) -> usize {
        self.active().map_or(wanted, |rdma| rdma.one_sided_room(peer, wanted))
    }

    #[inline(always)]
    fn poll(&mut self) -> bool {
        self.awake().is_some_and(|rdma| apart(|| rdma.poll()))
    }

    #[inline(always)]
    fn has_fragment(&mut self, lane: Lane) -> bool {
        self.shm.has_fragment(lane) || self.active().is_some_and(|rdma| rdma.has_fragment(lane))
    }

    #[inline(always)]
    fn use_idle_moment(&mut self) {
        self.shm.use_idle_moment();
    }

    /// The two take turns while both have something.
    #[inline(always)]
    fn receive(&mut self, lane: Lane) -> Option<Fragment> {
        if let Some(rdma) = &mut self.active {
            let from_rdma = &mut self.from_rdma[lane as usize];
            *from_rdma = rdma.has_fragment(lane) && !(*from_rdma && self.shm.has_fragment(lane));
            if *from_rdma {
                return rdma.receive(lane);
            }
        }
        self.shm.receive(lane)
    }

    #[inline(always)]
    fn receive_alike(&mut self, lane: Lane, tag: u16, run: &mut Run) {
        if !self.from_rdma[lane as usize] {
            self.shm.receive_alike(lane, tag, run);
        }
    }

    #[inline(always)]
    fn is_drained(&self, lane: Lane) -> bool {
        let rdma = self.active.as_ref().filter(|_| self.from_rdma[lane as usize]);
        rdma.map_or_else(|| self.shm.is_drained(lane), |rdma| rdma.is_drained(lane))
    }

    #[inline(always)]
    fn release(&mut self, lane: Lane) {
        match self.holder(lane) {
            Some(rdma) => apart(move || rdma.release(lane)),
            None => self.shm.release(lane),
        }
    }

    #[inline(always)]
    fn expect_to_send(&mut self, peer: PeerIndex, lane: Lane, len: usize) {
        if !self.from_rdma[lane as usize] {
            self.shm.expect_to_send(peer, lane, len);
        }
    }

    fn holds_message_from(&self, peer: PeerIndex) -> bool {
        self.shm.holds_message_from(peer) || self.rdma().is_some_and(|rdma| rdma.holds_message_from(peer))
    }
}

impl RemoteMemory for Router {
    #[inline(always)]
    fn may_copy_directly(&self, peer: PeerIndex, len: usize) -> bool {
        self.shm.may_copy_directly(peer, len)
    }

    fn copy_directly(&mut self, peer: PeerIndex, way: Direction, local: Span, at: u64, region: &RegionHandle) -> bool {
        self.shm.copy_directly(peer, way, local, at, region)
    }

    fn fetch_directly(&mut self, peer: PeerIndex, room: Span, from: u64) -> bool {
        self.shm.fetch_directly(peer, room, from)
    }

    fn start_transfer(&mut self, to: Destination<'_>, transfer: &Transfer<'_>) -> Result<Start> {
        self.rdma_to(to.address).map_or(Ok(Start::Declined), |rdma| rdma.start_transfer(to, transfer))
    }

    fn post_transfers(&mut self, peer: PeerIndex) {
        self.active().into_iter().for_each(|rdma| rdma.post_transfers(peer));
    }

    fn apply_in_adapter(&mut self, region: &RegionHandle, address: u64, op: WordOp) -> Result<u64> {
        self.rdma_mut().ok_or(Status::Internal)?.apply_in_adapter(region, address, op)
    }

    fn expose(&mut self, handle: &mut RegionHandle, memory: Span, only_for: Option<Destination<'_>>) {
        self.shm.expose(handle, memory, only_for);
        if only_for.is_none_or(|to| self.is_remote(to.address)) {
            self.rdma_mut().into_iter().for_each(|rdma| rdma.expose(handle, memory, only_for));
        }
    }

    fn expose_dmabuf(&mut self, handle: &mut RegionHandle, memory: Span, dmabuf: &DmaBuf, to: Destination<'_>) -> bool {
        self.rdma_to(to.address).is_some_and(|rdma| rdma.expose_dmabuf(handle, memory, dmabuf, to))
    }

    fn conceal(&mut self, index: u32) {
        self.shm.conceal(index);
        self.rdma_mut().into_iter().for_each(|rdma| rdma.conceal(index));
    }
}

/// Calls that name a peer by its index go to every link, as one that does not know the peer does nothing.
impl Lifecycle for Router {
    fn reaches(&mut self, address: &Address) -> Result<bool> {
        let near = self.shm.reaches(address);
        if self.is_resting && self.is_remote(address) {
            self.rouse();
        }
        match (self.active.as_mut().or(self.dormant.as_mut()), &self.absence) {
            _ if self.place.can_share_with(&address.place) => near,
            (Some(rdma), _) => rdma.reaches(address),
            (None, Some(absence)) => near.map_err(|far| far.status().because(format!("{far}, and here {absence}"))),
            (None, None) => near,
        }
    }

    fn condense(&mut self, peer: PeerIndex, listing: &[u8]) -> Box<[u8]> {
        self.rdma_mut().map_or_else(Box::default, |rdma| rdma.condense(peer, listing))
    }

    #[inline(always)]
    fn is_remote(&self, address: &Address) -> bool {
        !self.place.can_share_with(&address.place)
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        self.links().any(|link| link.knows(peer))
    }

    fn describe(&self, peer: PeerIndex, address: &Address) -> String {
        let rdma = self.rdma().filter(|_| self.is_remote(address));
        rdma.map_or_else(|| self.shm.describe(peer, address), |rdma| rdma.describe(peer, address))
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

    #[inline(always)]
    fn request_maintenance(&mut self) {
        self.shm.request_maintenance();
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
        match self.rdma_to(address) {
            Some(rdma) => rdma.give_up(peer, address),
            None => self.shm.give_up(peer, address),
        }
    }

    fn maintain(&mut self, now: Duration) {
        self.links_mut().for_each(|link| link.maintain(now));
    }

    fn next_notice(&mut self) -> Option<Notice> {
        self.links_mut().find_map(Lifecycle::next_notice)
    }

    fn answer(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        self.activate().into_iter().for_each(|rdma| rdma.answer(peer, welcome));
    }

    fn leave(&mut self) -> bool {
        if self.is_resting {
            self.rouse();
        }
        self.links_mut().all(Lifecycle::leave)
    }

    fn counters(&self) -> LinkCounters {
        self.rdma().map(|rdma| rdma.counters()).unwrap_or_default()
    }
}

/// Keeps RDMA's code, and the registers that it needs, out of the path of shared memory.
#[inline(never)]
fn apart<T>(action: impl FnOnce() -> T) -> T {
    action()
}

/// As `apart`, without the instructions that a closure costs.
#[inline(never)]
fn send_apart(rdma: &mut Rdma, peer: PeerIndex, tag: u16, parts: [Span; 2]) -> bool {
    rdma.send_quickly(peer, Lane::Messages, tag, parts)
}
