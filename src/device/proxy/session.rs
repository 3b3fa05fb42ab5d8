//! The daemon's side of one client: a device of its own, and all that it has made there.
//!
//! A client names things by their places in these tables, so it can name nothing of another's. Everything is checked
//! here, as adapters' libraries trust their callers.

use super::arena::Arena;
use super::control::{News, Reply, Request};
use super::ring::{Consumer, LONGEST_RECORD, Producer};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::device::port::Route;
use crate::device::{Cq, Device, Event, LOCAL_WRITE, NewQp, Partner, QpSpec, Registration};
use crate::device::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, STRICT_ORDER};
use slab::Slab;
use std::collections::{HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// What things are charged to the quota, besides pinned memory: about what an adapter takes for them.
const OBJECT_BYTES: usize = 16 << 10;
const SEND_BYTES: usize = 256;
const ENTRY_BYTES: usize = 64;
/// One thread polls every client's.
const MOST_CQS: usize = 64;
pub const LARGEST_INLINE: usize = 1024;
/// Each port has this many from the start, as the daemon must be woken before it moves a datagram to the ring.
pub const DATAGRAM_BUFFERS: usize = 128;

pub struct Region {
    pub registration: Registration,
    pub adapter: usize,
    pub memory: Span,
}

pub struct Pair {
    pub new: NewQp,
    pub adapter: usize,
    pub spec: QpSpec,
    pub is_connected: bool,
}

pub struct Unsent {
    pub route: Route,
    pub bytes: Box<[u8]>,
    pub is_urgent: bool,
    /// By the device's clock.
    pub since: Duration,
}

/// The device comes first, as it must be dropped before the memory that it has registered.
pub struct Session<D> {
    pub device: D,
    pub requests: Consumer,
    pub answers: Producer,
    /// For the request in hand. The error that ends the session takes its place, so that no later one is served.
    pub room: Result<Box<[u8; LONGEST_RECORD]>>,
    /// For each adapter, registered memory of the daemon's own that inline bytes are posted from.
    pub inline: Vec<(Span, u32)>,
    pub regions: Slab<Region>,
    pub qps: Slab<Pair>,
    /// Each with its adapter.
    pub cqs: Vec<(Cq, usize)>,
    pub neighbours: HashSet<Route>,
    /// What has not found room in the ring.
    pub news: VecDeque<News>,
    /// The datagrams that have found their port busy, and those behind them.
    pub unsent: VecDeque<Unsent>,
    pub last_arming: u64,
    /// Whether the daemon went to sleep with answers that had found no room.
    pub is_backed_up: bool,
    pub bell: OwnedFd,
    quota_left: usize,
    pub arena: Arena,
}

/// It ends the session, unlike other errors.
#[cold]
pub fn malformed(what: &str) -> Error {
    Status::Protocol.because(format!("a request names {what}"))
}

#[inline(always)]
pub fn require(is_sound: bool, otherwise: &str) -> Result<()> {
    if is_sound { Ok(()) } else { Err(malformed(otherwise)) }
}

fn cost_of_qp(spec: &QpSpec) -> usize {
    OBJECT_BYTES + spec.send_depth * SEND_BYTES + spec.receive_depth * ENTRY_BYTES
}

impl<D: Device> Session<D> {
    pub fn new(mut device: D, arena: Arena, bell: OwnedFd) -> Result<Self> {
        let mut inline = Vec::new();
        for adapter in 0..device.adapters().len() {
            let memory = device.allocate(LARGEST_INLINE)?;
            inline.push((memory, device.register(adapter, memory, LOCAL_WRITE)?.local_key));
        }
        for port in 0..device.ports().len() as u8 {
            device.add_datagram_buffers(port, DATAGRAM_BUFFERS.saturating_sub(device.datagram_buffers(port)));
        }
        device.arm_for_datagrams(false);
        let ((answers, requests), room, quota_left) =
            (arena.rings(true), Ok(Box::new([0; LONGEST_RECORD])), arena.buffers().len());
        let (regions, qps, cqs, neighbours, news, unsent, last_arming, is_backed_up) = Default::default();
        Ok(Self {
            device,
            requests,
            answers,
            room,
            inline,
            regions,
            qps,
            cqs,
            neighbours,
            news,
            unsent,
            last_arming,
            is_backed_up,
            bell,
            quota_left,
            arena,
        })
    }

    /// Charges for the thing, if it can be made.
    fn make<T>(&mut self, cost: usize, create: impl FnOnce(&mut D) -> Result<T>) -> Result<T> {
        let left = self.quota_left.checked_sub(cost).ok_or_else(super::quota_used_up)?;
        create(&mut self.device).inspect(|_| self.quota_left = left)
    }

    /// Each new neighbour takes an address handle.
    pub fn check_route(&mut self, route: &Route) -> Result<usize> {
        let port =
            self.device.ports().get(usize::from(route.port)).filter(|port| usize::from(route.gid) < port.gids.len());
        let adapter = port.ok_or_else(|| malformed("a port or a GID that is not there"))?.adapter.into();
        if !self.neighbours.contains(&route.without_service()) {
            self.make(OBJECT_BYTES, |_| Ok(()))?;
            self.neighbours.insert(route.without_service());
        }
        Ok(adapter)
    }

    #[inline(always)]
    pub fn pair(&self, qp: u32) -> Result<&Pair> {
        self.qps.get(qp as usize).ok_or_else(|| malformed("a queue pair that is not its own"))
    }

    fn part(&self, offset: usize, len: usize) -> Result<Span> {
        self.arena
            .buffers()
            .part(offset, len)
            .filter(|_| len > 0)
            .ok_or_else(|| malformed("memory that is not its own"))
    }

    fn check_depth(&self, adapter: usize, depth: usize, limit: fn(&crate::device::Adapter) -> usize) -> Result<()> {
        let limits = self.device.adapters().get(adapter).ok_or_else(|| malformed("an adapter that is not there"))?;
        require((1..=limit(limits)).contains(&depth), "a size that the adapter does not have")
    }

    fn register(&mut self, adapter: usize, memory: Span, access: u8) -> Result<Reply> {
        self.check_depth(adapter, 1, |_| 1)?;
        require(
            access & !(LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC | STRICT_ORDER) == 0,
            "rights that do not exist",
        )?;
        let registration =
            self.make(memory.len().max(OBJECT_BYTES), |device| device.register(adapter, memory, access))?;
        let id = self.regions.insert(Region { registration, adapter, memory }) as u32;
        Ok(Reply::Registered(Registration { id, local_key: id, ..registration }))
    }

    fn create_qp(&mut self, spec: QpSpec) -> Result<Reply> {
        let port =
            self.device.ports().get(usize::from(spec.port)).ok_or_else(|| malformed("a port that is not there"))?;
        let adapter = usize::from(port.adapter);
        let foreign = || malformed("a queue that is not its own, or is on another adapter");
        let (cq, _) = *self.cqs.get(spec.cq.0 as usize).filter(|(_, on)| *on == adapter).ok_or_else(foreign)?;
        self.check_depth(adapter, spec.send_depth, |limits| limits.queue_depth)?;
        self.check_depth(adapter, spec.sges, |limits| limits.write_sges.max(limits.read_sges))?;
        self.check_depth(adapter, spec.receive_depth.max(1), |limits| limits.queue_depth)?;
        let new = self.make(cost_of_qp(&spec), |device| device.create_qp(QpSpec { cq, ..spec }))?;
        let new = NewQp { largest_inline: new.largest_inline.min(LARGEST_INLINE), ..new };
        let qp = crate::device::Qp(self.qps.insert(Pair { new, adapter, spec, is_connected: false }) as u32);
        Ok(Reply::Created(NewQp { qp, ..new }))
    }

    fn connect_qp(&mut self, qp: u32, partner: &Partner) -> Result<Reply> {
        let adapter = self.check_route(&partner.route)?;
        let (Pair { new, spec, is_connected, .. }, port) =
            (self.pair(qp)?, partner.route.source(self.device.ports()).0);
        require(
            !is_connected && spec.port == partner.route.port,
            "a queue pair that is connected, or is on another port",
        )?;
        let is_sound = (1..=port.mtu).contains(&partner.mtu) && partner.reads <= self.device.adapters()[adapter].reads;
        require(is_sound, "an MTU or a number of reads that the adapter does not have")?;
        let is_connected = self.device.connect_qp(new.qp, partner)?;
        self.qps[qp as usize].is_connected = true;
        Ok(Reply::Whether(is_connected))
    }

    pub fn serve(&mut self, request: Request) -> Result<Reply> {
        match request {
            Request::Wake => {}
            Request::Populate { offset, len } => self.arena.populate(self.part(offset, len)?),
            Request::Register { adapter, offset, len, access } => {
                return self.register(adapter, self.part(offset, len)?, access);
            }
            Request::Deregister(id) => {
                let region =
                    self.regions.try_remove(id as usize).ok_or_else(|| malformed("a region that is not its own"))?;
                self.device.deregister(region.registration);
                self.quota_left += region.memory.len().max(OBJECT_BYTES);
            }
            Request::CreateCq { adapter, depth } => {
                self.check_depth(adapter, depth, |limits| limits.cq_depth)?;
                let cost = if self.cqs.len() < MOST_CQS { OBJECT_BYTES + depth * ENTRY_BYTES } else { usize::MAX };
                let cq = self.make(cost, |device| device.create_cq(adapter, depth))?;
                self.cqs.push((cq, adapter));
                return Ok(Reply::Number(self.cqs.len() as u32 - 1));
            }
            Request::CreateQp(spec) => return self.create_qp(spec),
            Request::Join(qp, partner) => return self.connect_qp(qp, &partner),
            Request::Halt(qp) => self.device.halt(self.pair(qp)?.new.qp),
            Request::DestroyQp(qp) => {
                let &Pair { new, adapter, .. } = self.pair(qp)?;
                self.device.destroy_qp(new.qp);
                // The next queue pair may get the same number.
                self.news.retain(|news| !Event::from(news.clone()).is_about_qp((adapter, new.number)));
                self.quota_left += cost_of_qp(&self.qps.remove(qp as usize).spec);
            }
            Request::Drain => return Ok(Reply::Whether(self.drain_completions())),
        }
        Ok(Reply::Done)
    }
}
