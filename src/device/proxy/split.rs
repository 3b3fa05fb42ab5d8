//! The bulk mode: the rank has its own device, and only its bulk queue pairs are the proxy's, on the same ports.
//!
//! All buffers are the proxy's, so they lie near the adapter, and either side can register them.

use super::Proxy;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::port::{Port, Route};
use crate::device::{Adapter, Completions, Cq, Device, DmaBuf, Event, MOST_SGES, NewQp, Partner, Qp, QpSpec, Sge};
use crate::device::{Registration, Work};
use arrayvec::ArrayVec;
use hashbrown::HashMap;

/// In the number of a queue pair that is the proxy's, with its adapter below it.
const PROXIED: u32 = 1 << 31;
const ADAPTER_SHIFT: u32 = 24;

/// A registration of the proxy's memory, and the proxy's own once a bulk queue pair has needed it.
struct Shared {
    id: u32,
    memory: Span,
    twin: Option<Registration>,
}

/// The rank's own device comes first, as it must be dropped before the memory that it has registered.
pub struct Split<D> {
    own: D,
    proxy: Proxy,
    /// By adapter and local key.
    shared: HashMap<(usize, u32), Shared>,
    /// Each own queue's depth, and its twin at the proxy.
    cqs: HashMap<u32, (usize, Option<Cq>)>,
}

/// Gives the proxy's number for it, and its adapter here.
fn proxied(qp: Qp) -> Option<(Qp, usize)> {
    (qp.0 & PROXIED != 0).then_some((Qp(qp.0 % (1 << ADAPTER_SHIFT)), ((qp.0 & !PROXIED) >> ADAPTER_SHIFT) as usize))
}

fn same_adapter(adapter: &Adapter, among: &[Adapter]) -> Option<usize> {
    among.iter().position(|each| each.name == adapter.name)
}

impl<D: Device> Split<D> {
    pub fn new(own: D, proxy: Proxy) -> Self {
        Self { own, proxy, shared: HashMap::new(), cqs: HashMap::new() }
    }

    /// The proxy's number for one of our ports. Where it has not got the port, the rank sends by itself.
    fn twin_port(&self, port: u8) -> Option<u8> {
        let ours = &self.own.ports()[usize::from(port)];
        let is_same = |theirs: &Port| (&theirs.name, theirs.mtu, &theirs.gids) == (&ours.name, ours.mtu, &ours.gids);
        self.proxy.ports().iter().position(is_same).map(|at| at as u8)
    }

    fn twin_sge(&mut self, adapter: usize, sge: Sge) -> Result<Sge> {
        let shared = self.shared.get_mut(&(adapter, sge.key)).ok_or(Status::Internal)?;
        let twin = match shared.twin {
            Some(twin) => twin,
            None => {
                let theirs =
                    same_adapter(&self.own.adapters()[adapter], self.proxy.adapters()).ok_or(Status::Internal)?;
                *shared.twin.insert(self.proxy.register(theirs, shared.memory, 0)?)
            }
        };
        Ok(Sge { key: twin.local_key, ..sge })
    }
}

impl<D: Device> Device for Split<D> {
    fn adapters(&self) -> &[Adapter] {
        self.own.adapters()
    }

    fn ports(&self) -> &[Port] {
        self.own.ports()
    }

    fn pin_limit(&self) -> Option<usize> {
        self.own.pin_limit().into_iter().chain(self.proxy.pin_limit()).min()
    }

    fn allocate(&mut self, len: usize) -> Result<Span> {
        self.proxy.allocate(len)
    }

    fn free(&mut self, memory: Span) {
        self.proxy.free(memory);
    }

    fn register(&mut self, adapter: usize, memory: Span, access: u8) -> Result<Registration> {
        let registration = self.own.register(adapter, memory, access)?;
        if self.proxy.offset_of(memory).is_some() {
            self.shared.insert((adapter, registration.local_key), Shared { id: registration.id, memory, twin: None });
        }
        Ok(registration)
    }

    fn register_dmabuf(&mut self, adapter: usize, memory: Span, dmabuf: &DmaBuf, access: u8) -> Result<Registration> {
        self.own.register_dmabuf(adapter, memory, dmabuf, access)
    }

    fn deregister(&mut self, registration: Registration) {
        let twins =
            self.shared.extract_if(|_, shared| shared.id == registration.id).filter_map(|(_, shared)| shared.twin);
        twins.for_each(|twin| self.proxy.deregister(twin));
        self.own.deregister(registration);
    }

    fn create_cq(&mut self, adapter: usize, depth: usize) -> Result<Cq> {
        self.own.create_cq(adapter, depth).inspect(|cq| _ = self.cqs.insert(cq.0, (depth, None)))
    }

    #[inline(never)]
    fn poll(&mut self, cq: Cq, into: &mut Completions) {
        self.own.poll(cq, into);
        self.cqs[&cq.0].1.into_iter().for_each(|twin| self.proxy.poll(twin, into));
    }

    fn arm(&mut self, cq: Cq, only_urgent: bool) {
        self.own.arm(cq, only_urgent);
        self.proxy.arm(cq, only_urgent);
    }

    fn create_qp(&mut self, spec: QpSpec) -> Result<NewQp> {
        let Some(port) = self.twin_port(spec.port).filter(|_| spec.is_bulk) else { return self.own.create_qp(spec) };
        let (depth, twin) = self.cqs.get_mut(&spec.cq.0).ok_or(Status::Internal)?;
        let cq = match *twin {
            Some(cq) => cq,
            None => *twin.insert(self.proxy.create_cq(self.proxy.ports()[usize::from(port)].adapter.into(), *depth)?),
        };
        let (new, adapter) =
            (self.proxy.create_qp(QpSpec { port, cq, ..spec })?, self.own.ports()[usize::from(spec.port)].adapter);
        Ok(NewQp { qp: Qp(PROXIED | u32::from(adapter) << ADAPTER_SHIFT | new.qp.0), ..new })
    }

    fn bulk_service(&self, port: u8) -> u32 {
        self.twin_port(port).map_or_else(|| self.own.bulk_service(port), |twin| self.proxy.bulk_service(twin))
    }

    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool> {
        let Some((qp, _)) = proxied(qp) else { return self.own.connect_qp(qp, partner) };
        let moved = || Status::System.because("the port's addresses have changed since the proxy listed them");
        let route = Route { port: self.twin_port(partner.route.port).ok_or_else(moved)?, ..partner.route };
        self.proxy.connect_qp(qp, &Partner { route, ..*partner })
    }

    #[inline(never)]
    fn post(&mut self, qp: Qp, work: Work<'_>) -> Result<()> {
        let Some((qp, adapter)) = proxied(qp) else { return self.own.post(qp, work) };
        let sges =
            work.sges.iter().map(|&sge| self.twin_sge(adapter, sge)).collect::<Result<ArrayVec<_, MOST_SGES>>>()?;
        self.proxy.post(qp, Work { sges: &sges, ..work })
    }

    fn post_receives(&mut self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        self.own.post_receives(qp, buffers)
    }

    fn halt(&mut self, qp: Qp) {
        if let Some((qp, _)) = proxied(qp) { self.proxy.halt(qp) } else { self.own.halt(qp) }
    }

    fn destroy_qp(&mut self, qp: Qp) {
        if let Some((qp, _)) = proxied(qp) { self.proxy.destroy_qp(qp) } else { self.own.destroy_qp(qp) }
    }

    fn send_datagram(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool {
        self.own.send_datagram(route, bytes, is_urgent)
    }

    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8> {
        self.own.next_datagram(into)
    }

    fn datagram_buffers(&self, port: u8) -> usize {
        self.own.datagram_buffers(port)
    }

    fn add_datagram_buffers(&mut self, port: u8, count: usize) -> usize {
        self.own.add_datagram_buffers(port, count)
    }

    fn arm_for_datagrams(&mut self, only_urgent: bool) {
        self.own.arm_for_datagrams(only_urgent);
    }

    fn next_event(&mut self) -> Option<Event> {
        while let Some(mut event) = self.proxy.next_event() {
            // The rank hears of its ports and gets its datagrams by itself.
            let (Event::Connected { adapter, .. }
            | Event::QpFailed { adapter, .. }
            | Event::AdapterFailed { adapter, .. }) = &mut event
            else {
                continue;
            };
            if let Some(own) = same_adapter(&self.proxy.adapters()[*adapter], self.own.adapters()) {
                *adapter = own;
                return Some(event);
            }
        }
        self.own.next_event()
    }

    fn pause(&mut self) {
        self.own.pause();
    }
}
