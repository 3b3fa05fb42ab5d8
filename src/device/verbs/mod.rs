//! Real adapters, through libibverbs and librdmacm.
#![allow(unsafe_code)]

mod bindings;
mod context;
mod discover;
mod events;
mod handles;
pub mod host;
mod iwarp;
pub(super) mod library;
mod owned;
mod pages;
mod queues;
#[cfg(test)]
mod tests;
mod ud;
mod udp;

pub use discover::LEAST_PINNED;

use super::options::Options;
use super::port::{Port, Protocol, Route};
use super::{Adapter, Completions, Cq, Device, DmaBuf, Event, NewQp, Partner, Qp, QpSpec, Sge};
use super::{Registration, Work};
use crate::base::error::Result;
use crate::base::span::Span;
use bindings::*;
use context::{Context, Wiring};
use owned::Owned;
use pages::Pages;
use queues::{CompletionQueue, QueuePair};
use slab::Slab;
use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use ud::UdPort;
use udp::UdpPort;

/// Credits keep receivers from ever being short of buffers, so a refusal is a fault, and is not retried for ever.
const RECEIVER_NOT_READY_RETRIES: u8 = 6;
/// 0.64 ms.
const RECEIVER_NOT_READY_TIMER: u8 = 12;

/// Where a port's datagrams come and go.
enum Endpoint {
    Ud(Box<UdPort>),
    Udp(Box<UdpPort>),
}

/// Calls a method that both kinds of endpoint have.
macro_rules! either {
    ($endpoint:expr, $($call:tt)*) => {
        match $endpoint {
            Endpoint::Ud(port) => port.$($call)*,
            Endpoint::Udp(port) => port.$($call)*,
        }
    };
}
use either;

/// The fields are in the order in which they must be dropped.
pub struct Verbs {
    /// Each with its port.
    qps: Slab<(QueuePair, u8)>,
    manager: Option<iwarp::Manager>,
    endpoints: Vec<Endpoint>,
    cqs: Vec<CompletionQueue>,
    regions: Slab<Owned<ibv_mr>>,
    pages: HashMap<usize, Pages>,
    contexts: Vec<Arc<Context>>,
    adapters: Vec<Adapter>,
    ports: Vec<Port>,
    wirings: Vec<Wiring>,
    options: Options,
    events: VecDeque<Event>,
    /// How many more datagrams `next_event` may give before it looks at the kernel's events again.
    datagrams_to_give: usize,
    /// The port that gave the last datagram. The others come first, so that a flood on one starves none.
    last_heard: usize,
    epoll: Arc<OwnedFd>,
    waker: Arc<OwnedFd>,
}

impl Verbs {
    fn new(options: Options, epoll: OwnedFd, waker: OwnedFd) -> Self {
        Self {
            qps: Slab::new(),
            manager: None,
            endpoints: Vec::new(),
            cqs: Vec::new(),
            regions: Slab::new(),
            pages: HashMap::new(),
            contexts: Vec::new(),
            adapters: Vec::new(),
            ports: Vec::new(),
            wirings: Vec::new(),
            options,
            events: VecDeque::new(),
            datagrams_to_give: 0,
            last_heard: 0,
            epoll: Arc::new(epoll),
            waker: Arc::new(waker),
        }
    }

    /// Readable when `next_event` has something to do, or an armed queue has a completion.
    pub fn alarm(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    fn keep(&mut self, region: Owned<ibv_mr>, memory: Span) -> Registration {
        let (local_key, remote_key) = region.keys();
        let remote_start = memory.start().expose_provenance() as u64;
        Registration { id: self.regions.insert(region) as u32, local_key, remote_key, remote_start }
    }

    /// A queue pair, its adapter and its port's wiring.
    fn locate(&self, qp: Qp) -> (&QueuePair, usize, Wiring) {
        let (qp, port) = &self.qps[qp.0 as usize];
        (qp, self.ports[usize::from(*port)].adapter.into(), self.wirings[usize::from(*port)])
    }
}

impl Device for Verbs {
    fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    fn ports(&self) -> &[Port] {
        &self.ports
    }

    fn pin_limit(&self) -> Option<usize> {
        host::pin_limit()
    }

    fn allocate(&mut self, len: usize) -> Result<Span> {
        let pages = Pages::map(len)?;
        Ok(self.pages.entry(pages.span().start().addr()).or_insert(pages).span())
    }

    fn free(&mut self, memory: Span) {
        self.pages.remove(&memory.start().addr());
    }

    fn register(&mut self, adapter: usize, memory: Span, access: u8) -> Result<Registration> {
        let region = self.contexts[adapter].register(memory, access)?;
        Ok(self.keep(region, memory))
    }

    fn register_dmabuf(&mut self, adapter: usize, memory: Span, dmabuf: &DmaBuf, access: u8) -> Result<Registration> {
        let region = self.contexts[adapter].register_dmabuf(memory, dmabuf, access)?;
        Ok(self.keep(region, memory))
    }

    fn deregister(&mut self, registration: Registration) {
        self.regions.remove(registration.id as usize);
    }

    fn create_cq(&mut self, adapter: usize, depth: usize) -> Result<Cq> {
        self.cqs.push(self.contexts[adapter].create_cq(depth)?);
        Ok(Cq(self.cqs.len() as u32 - 1))
    }

    #[inline(always)]
    fn poll(&mut self, cq: Cq, into: &mut Completions) {
        if !self.cqs[cq.0 as usize].poll(into) {
            self.note_failed_poll(cq);
        }
    }

    fn arm(&mut self, cq: Cq, only_urgent: bool) {
        self.cqs[cq.0 as usize].arm(only_urgent);
    }

    fn create_qp(&mut self, QpSpec { port, cq, send_depth, receive_depth, sges, .. }: QpSpec) -> Result<NewQp> {
        let adapter = usize::from(self.ports[usize::from(port)].adapter);
        let (context, cq) = (&self.contexts[adapter], &self.cqs[cq.0 as usize]);
        let qp = context.create_qp(IBV_QPT_RC, [cq, cq], [send_depth, receive_depth.max(1)], sges)?;
        let Wiring { number: port_num, partition_index: pkey_index, .. } = self.wirings[usize::from(port)];
        let atomics = if self.adapters[adapter].has_atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics;
        let attributes = ibv_qp_attr { port_num, pkey_index, qp_access_flags, ..Default::default() };
        let partition = if self.adapters[adapter].is_iwarp { 0 } else { IBV_QP_PKEY_INDEX };
        context.move_qp(&qp, IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | partition)?;
        let (number, largest_inline) = (qp.number(), qp.largest_inline());
        Ok(NewQp { qp: Qp(self.qps.insert((qp, port)) as u32), number, largest_inline })
    }

    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool> {
        let ((qp, adapter, wiring), (_, from)) = (self.locate(qp), partner.route.source(&self.ports));
        if self.adapters[adapter].is_iwarp {
            let (name, from) = ((adapter, qp.number()), from.bytes);
            let manager = self.manager.as_mut().expect("an iWARP port has a manager");
            return manager.connect_qp(name, from, partner, wiring.traffic_class(Protocol::Iwarp)).map(|()| false);
        }
        let first_packet = partner.secret as u32 & 0xff_ffff;
        let attributes = ibv_qp_attr {
            ah_attr: wiring.address_vector(from, &partner.route.to),
            path_mtu: partner.mtu.into(),
            dest_qp_num: partner.number,
            rq_psn: first_packet,
            sq_psn: first_packet,
            max_dest_rd_atomic: partner.reads,
            max_rd_atomic: partner.reads,
            min_rnr_timer: RECEIVER_NOT_READY_TIMER,
            rnr_retry: RECEIVER_NOT_READY_RETRIES,
            // Two seconds of retries if there is another rail to turn to, and otherwise eight.
            timeout: self.options.timeout.unwrap_or(if self.ports.len() > 1 { 16 } else { 18 }),
            retry_cnt: self.options.retries,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.contexts[adapter].move_qp(qp, IBV_QPS_RTR, attributes, receiving)?;
        self.contexts[adapter].move_qp(qp, IBV_QPS_RTS, attributes, sending).map(|()| true)
    }

    #[inline(always)]
    fn post(&mut self, qp: Qp, work: Work<'_>) -> Result<()> {
        self.qps[qp.0 as usize].0.post(work, None)
    }

    fn post_receives(&mut self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        self.qps[qp.0 as usize].0.post_receives(buffers)
    }

    fn halt(&mut self, qp: Qp) {
        let (qp, adapter, _) = self.locate(qp);
        let name = (adapter, qp.number());
        // An adapter that cannot do even this has stopped already.
        let _ = self.contexts[adapter].move_qp(qp, IBV_QPS_ERR, ibv_qp_attr::default(), 0);
        self.manager.iter_mut().for_each(|manager| manager.disconnect(name));
    }

    fn destroy_qp(&mut self, qp: Qp) {
        let (found, adapter, _) = self.locate(qp);
        let name = (adapter, found.number());
        self.qps.remove(qp.0 as usize);
        self.manager.iter_mut().for_each(|manager| manager.forget(name));
        // The next queue pair may get the same number.
        self.events.retain(|event| !event.is_about_qp(name));
    }

    fn send_datagram(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool {
        match &mut self.endpoints[usize::from(route.port)] {
            Endpoint::Ud(port) => port.send(route, route.source(&self.ports).1, bytes, is_urgent),
            Endpoint::Udp(port) => port.send(&route.to, bytes, is_urgent),
        }
    }

    #[inline(always)]
    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8> {
        let mut at = self.last_heard;
        loop {
            at = if at + 1 < self.endpoints.len() { at + 1 } else { 0 };
            if either!(self.endpoints.get_mut(at)?, receive(into)) {
                self.last_heard = at;
                return Some(at as u8);
            } else if at == self.last_heard {
                return None;
            }
        }
    }

    fn datagram_buffers(&self, port: u8) -> usize {
        either!(&self.endpoints[usize::from(port)], buffers())
    }

    fn add_datagram_buffers(&mut self, port: u8, count: usize) -> usize {
        match &mut self.endpoints[usize::from(port)] {
            Endpoint::Ud(port) => port.add_buffers(count),
            Endpoint::Udp(_) => 0,
        }
    }

    fn arm_for_datagrams(&mut self, only_urgent: bool) {
        self.endpoints.iter_mut().for_each(|endpoint| either!(endpoint, arm(only_urgent)));
    }

    fn next_event(&mut self) -> Option<Event> {
        if self.events.is_empty() && self.datagrams_to_give == 0 {
            self.collect_events();
            // Peers can keep sending, so there is a bound. Whatever is left after it has come since the arming.
            self.datagrams_to_give = 1 + self.endpoints.iter().map(|each| either!(each, buffers())).sum::<usize>();
        }
        self.events.pop_front().or_else(|| {
            let (mut bytes, left) = (Vec::new(), std::mem::take(&mut self.datagrams_to_give) - 1);
            let port = (left > 0).then(|| self.next_datagram(&mut bytes))??;
            self.datagrams_to_give = left;
            Some(Event::Datagram { port, bytes })
        })
    }

    fn pause(&mut self) {
        std::thread::yield_now();
    }
}
