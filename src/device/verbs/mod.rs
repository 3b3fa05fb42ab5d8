//! Real adapters, through libibverbs and librdmacm.
#![allow(unsafe_code)]

mod bindings;
mod context;
mod datagrams;
mod discover;
mod events;
pub mod host;
mod iwarp;
mod library;
mod queues;
#[cfg(test)]
mod tests;

pub use discover::LEAST_PINNED;

use super::options::Options;
use super::port::{Contact, Gid, Port, Protocol, Route};
use super::{Adapter, Completions, Cq, Device, DmaBuf, Event, NewQp, Partner, Qp, QpSpec, Sge};
use super::{Receiver, Receives, Registration, Srq, Verb, Work};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use bindings::*;
use context::{Context, Owned, Wiring};
use host::{pin_limit, too_little_may_be_pinned};
use rustix::mm::{Advice, madvise};
use slab::Slab;
use std::collections::{HashMap, VecDeque};
use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const HOP_LIMIT: u8 = 64;
/// In a port's service, above the 24 bits of its queue pair's number.
const NEEDS_ROUTING_HEADER: u32 = 1 << 24;
/// Credits keep receivers from ever being short of buffers, so a refusal is a fault, and is not retried for ever.
const RECEIVER_NOT_READY_RETRIES: u8 = 6;
/// 0.64 ms.
const RECEIVER_NOT_READY_TIMER: u8 = 12;

/// Zeroed memory that shares no page with any other, and that a forked child does not inherit. Before Linux 5.12, a
/// fork would leave the adapter with the child's copy.
struct Pages {
    storage: Storage,
    len: usize,
}

impl Pages {
    fn map(len: usize) -> Result<Self> {
        let pages = Self { storage: Storage::try_zeroed(len.next_multiple_of(rustix::param::page_size()))?, len };
        pages.advise(Advice::LinuxDontFork);
        Ok(pages)
    }

    fn span(&self) -> Span {
        self.storage.span().take(self.len)
    }

    fn advise(&self, advice: Advice) {
        // SAFETY: the pages are ours, and advice about forks leaves their contents alone.
        let _ = unsafe { madvise(self.span().start().cast(), self.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.advise(Advice::LinuxDoFork);
    }
}

/// Where a port's datagrams come and go.
enum Endpoint {
    Queue(Box<datagrams::Datagrams>),
    Socket(UdpSocket),
}

/// The fields are in the order in which they must be dropped.
pub struct Verbs {
    /// Each with its port.
    qps: Slab<(Owned<ibv_qp>, u8)>,
    manager: Option<iwarp::Manager>,
    endpoints: Vec<(Wiring, Endpoint)>,
    srqs: Vec<Owned<ibv_srq>>,
    cqs: Vec<Owned<ibv_cq>>,
    regions: Slab<Owned<ibv_mr>>,
    pages: HashMap<usize, Pages>,
    contexts: Vec<Arc<Context>>,
    adapters: Vec<Adapter>,
    ports: Vec<Port>,
    options: Options,
    events: VecDeque<Event>,
    epoll: Arc<OwnedFd>,
    waker: Arc<OwnedFd>,
}

fn address_vector(wiring: Wiring, from: &Gid, to: &Contact, options: &Options) -> ibv_ah_attr {
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: to.gid.octets() },
        flow_label: 0,
        sgid_index: from.index,
        hop_limit: HOP_LIMIT,
        traffic_class: options.traffic_class,
    };
    // A port without a LID, such as a virtual function's, is reached by its GID.
    let is_asked_for = wiring.needs_routing_header || to.service & NEEDS_ROUTING_HEADER != 0;
    let is_global = (from.protocol != Protocol::InfiniBand || to.lid == 0 || is_asked_for).into();
    ibv_ah_attr {
        grh,
        is_global,
        dlid: to.lid,
        sl: options.service_level,
        port_num: wiring.number,
        ..Default::default()
    }
}

impl Verbs {
    fn new(options: Options, epoll: OwnedFd, waker: OwnedFd) -> Self {
        let (qps, manager, endpoints, srqs, cqs, regions, pages, contexts, adapters, ports, events) =
            Default::default();
        let (epoll, waker) = (Arc::new(epoll), Arc::new(waker));
        Self {
            qps,
            manager,
            endpoints,
            srqs,
            cqs,
            regions,
            pages,
            contexts,
            adapters,
            ports,
            options,
            events,
            epoll,
            waker,
        }
    }

    /// Readable when `next_event` has something to do, or an armed queue has a completion.
    pub fn alarm(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    fn keep(&mut self, region: Owned<ibv_mr>, memory: Span) -> Registration {
        // SAFETY: the region is alive.
        let ibv_mr { lkey: local_key, rkey: remote_key, .. } = unsafe { *region.raw() };
        let remote_start = memory.start().expose_provenance() as u64;
        Registration { id: self.regions.insert(region) as u32, local_key, remote_key, remote_start }
    }

    /// A queue pair, its adapter and its port's wiring.
    fn locate(&self, qp: Qp) -> (&Owned<ibv_qp>, usize, Wiring) {
        let (qp, port) = &self.qps[qp.0 as usize];
        (qp, self.ports[usize::from(*port)].adapter.into(), self.endpoints[usize::from(*port)].0)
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
        pin_limit()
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

    fn create_srq(&mut self, adapter: usize, depth: usize) -> Result<Srq> {
        let Context { calls, domain, .. } = &*self.contexts[adapter];
        let mut spec = ibv_srq_init_attr::default();
        (spec.attr.max_wr, spec.attr.max_sge) = (depth as u32, 1);
        // SAFETY: the domain is open, and outlives the queue.
        self.srqs.push(unsafe {
            let srq = (calls.ibv_create_srq)(domain.raw(), &mut spec);
            Owned::new(srq, calls.ibv_destroy_srq, "create a shared receive queue")?
        });
        Ok(Srq(self.srqs.len() as u32 - 1))
    }

    fn create_qp(&mut self, QpSpec { port, cq, send_depth, sges, receives, .. }: QpSpec) -> Result<NewQp> {
        let adapter = usize::from(self.ports[usize::from(port)].adapter);
        let (context, cq) = (&self.contexts[adapter], self.cqs[cq.0 as usize].raw());
        let (srq, max_recv_wr) = match receives {
            Receives::Own { depth } => (std::ptr::null_mut(), depth.max(1) as u32),
            Receives::Shared(srq) => (self.srqs[srq.0 as usize].raw(), 0),
        };
        let (max_send_wr, max_send_sge, max_recv_sge) = (send_depth as u32, sges as u32, srq.is_null().into());
        let cap = ibv_qp_cap {
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data: self.options.largest_inline,
        };
        let spec = ibv_qp_init_attr { send_cq: cq, recv_cq: cq, srq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
        let (qp, largest_inline) = context.create_qp(spec)?;
        let Wiring { number: port_num, partition_index: pkey_index, .. } = self.endpoints[usize::from(port)].0;
        let atomics = if self.adapters[adapter].has_atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics;
        let attributes = ibv_qp_attr { port_num, pkey_index, qp_access_flags, ..Default::default() };
        let partition = if self.adapters[adapter].is_iwarp { 0 } else { IBV_QP_PKEY_INDEX };
        context.move_qp(&qp, IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | partition)?;
        Ok(NewQp { number: qp.number(), qp: Qp(self.qps.insert((qp, port)) as u32), largest_inline })
    }

    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool> {
        let ((qp, adapter, wiring), (_, from)) = (self.locate(qp), partner.route.source(&self.ports));
        if self.adapters[adapter].is_iwarp {
            let (name, from) = ((adapter, qp.number()), from.bytes);
            let manager = self.manager.as_mut().expect("an iWARP port has a manager");
            return manager.connect_qp(name, from, partner, self.options.traffic_class).map(|()| false);
        }
        let first_packet = partner.secret as u32 & 0xff_ffff;
        let attributes = ibv_qp_attr {
            ah_attr: address_vector(wiring, from, &partner.route.to, &self.options),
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
        let is_muted = matches!(work.verb, Verb::UrgentSend) && !self.contexts[self.locate(qp).1].takes_urgent_sends;
        let work = if is_muted { Work { verb: Verb::Send, ..work } } else { work };
        self.qps[qp.0 as usize].0.post(&mut queues::translate(work))
    }

    fn post_receives(&mut self, to: Receiver, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        match to {
            Receiver::Own(qp) => self.qps[qp.0 as usize].0.post_receives(buffers),
            Receiver::Shared(srq) => self.srqs[srq.0 as usize].post_receives(buffers),
        }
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
    }

    fn send_datagram(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool {
        let (_, from) = route.source(&self.ports);
        match &mut self.endpoints[usize::from(route.port)].1 {
            Endpoint::Queue(datagrams) => datagrams.send(route, from, &self.options, &self.waker, (bytes, is_urgent)),
            Endpoint::Socket(socket) => {
                let _ = socket.send_to(bytes, iwarp::socket_address(route.to.gid, route.to.service as u16));
                true
            }
        }
    }

    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8> {
        for (port, (_, endpoint)) in self.endpoints.iter_mut().enumerate() {
            if let Endpoint::Queue(datagrams) = endpoint
                && self.events.is_empty()
            {
                datagrams.receive_some(|bytes| self.events.push_back(Event::Datagram { port: port as u8, bytes }));
            }
        }
        let at = self.events.iter().position(|event| matches!(event, Event::Datagram { .. }))?;
        let Some(Event::Datagram { port, bytes }) = self.events.remove(at) else { return None };
        *into = bytes;
        Some(port)
    }

    fn arm_for_datagrams(&mut self, only_urgent: bool) {
        for (_, endpoint) in &mut self.endpoints {
            if let Endpoint::Queue(datagrams) = endpoint {
                datagrams.arm(only_urgent);
            }
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        if self.events.is_empty() {
            self.collect_events();
        }
        self.events.pop_front()
    }

    fn pause(&mut self) {
        std::thread::yield_now();
    }
}
