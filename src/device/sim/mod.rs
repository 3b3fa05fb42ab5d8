//! A seeded fabric for tests. It is as unhelpful as verbs allows, and panics at any misuse.
//!
//! This file is what callers see. `fabric.rs` moves the bytes, a step at a time.

mod fabric;
mod parts;
mod personalities;
mod tamper;

pub use fabric::Fabric;
pub use personalities::{PERSONALITIES, Personality};

use super::port::{Gid, Port, Protocol, Route, as_gid};
use super::{Adapter, Completions, Cq, Device, DmaBuf, Event, LOCAL_WRITE, NewQp, Partner, Qp, QpSpec, Sge};
use super::{REMOTE_ATOMIC, REMOTE_WRITE, Registration, Verb, Work};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::base::storage::Storage;
use parts::{CompletionQueue, Host, MOST_DATAGRAM_BUFFERS, QueuePair, ReceiveQueue, Region, Request};
use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Traits {
    pub adapter: Adapter,
    /// The `errno` with which the adapter says that it has no more queue pairs.
    pub out_of_qps: i32,
    pub protocol: Protocol,
    pub by_udp: bool,
    /// Each rail has an adapter and a network of its own.
    pub rails: u8,
    pub bond_members: u8,
    /// The first process on this one's machine, whose adapters it shares. With `None` it has a machine of its own.
    pub beside: Option<usize>,
    /// How long the adapter takes for a command, during which it runs no other.
    pub verb_time: Duration,
    pub largest_inline: usize,
    pub pin_limit: Option<usize>,
    pub page_size: usize,
    /// It registers only memory that it has allocated.
    pub refuses_the_hosts_memory: bool,
}

impl Traits {
    pub fn roomy(is_iwarp: bool) -> Self {
        let adapter = Adapter {
            name: "sim".into(),
            most_qps: 1 << 18,
            queue_depth: 4096,
            cq_depth: 32767,
            write_sges: 4,
            read_sges: if is_iwarp { 1 } else { 4 },
            largest_message: 1 << 30,
            reads: 16,
            has_atomics: !is_iwarp,
            is_iwarp,
        };
        Self {
            adapter,
            rails: 1,
            largest_inline: 128,
            pin_limit: None,
            page_size: 4096,
            protocol: if is_iwarp { Protocol::Iwarp } else { Protocol::RoceV2 },
            out_of_qps: libc::ENOMEM,
            by_udp: is_iwarp,
            bond_members: 1,
            beside: None,
            verb_time: Duration::ZERO,
            refuses_the_hosts_memory: false,
        }
    }
}

pub struct Sim {
    fabric: Rc<RefCell<Fabric>>,
    host: usize,
    traits: Traits,
    adapters: Vec<Adapter>,
    ports: Vec<Port>,
    /// Each is kept with the last key that had been given out before it.
    allocations: BTreeMap<usize, (Storage, u32)>,
}

impl Sim {
    pub fn new(fabric: &Rc<RefCell<Fabric>>, traits: Traits) -> Self {
        let host = fabric.borrow().hosts.len();
        let (machine, protocol) = (traits.beside.unwrap_or(host), traits.protocol);
        let port = |rail: u8| {
            let place = u32::from(rail) << 20 | machine as u32;
            // Separate InfiniBand fabrics commonly keep the same subnet prefix.
            let (bytes, prefix) = match protocol {
                Protocol::InfiniBand => (Ipv6Addr::from_bits(0xfe80 << 112 | 1 << 32 | u128::from(place)), 64),
                _ => (as_gid(Ipv4Addr::from_bits(10 << 24 | place).into()), 108),
            };
            let (name, gids) = (format!("sim{rail}:1").into(), vec![Gid { bytes, protocol, index: 1, prefix }]);
            Port {
                name,
                adapter: rail,
                lid: u16::from(protocol == Protocol::InfiniBand) * (1 + (machine % 0x8000) as u16),
                mtu: 3 + (machine % 3) as u8,
                distance: 10,
                gigabits: if rail == 2 { 50 } else { 100 },
                service: host as u32,
                by_udp: traits.by_udp,
                members: traits.bond_members,
                gids,
            }
        };
        let (adapters, ports): (_, Vec<_>) =
            (vec![traits.adapter.clone(); traits.rails.into()], (0..traits.rails).map(port).collect());
        fabric.borrow_mut().hosts.push(Host::new(traits.adapter.clone(), machine, ports[0].lid, traits.by_udp));
        Self { fabric: fabric.clone(), host, traits, adapters, ports, allocations: BTreeMap::new() }
    }

    fn fabric(&self) -> RefMut<'_, Fabric> {
        self.fabric.borrow_mut()
    }

    /// Waits for the adapter to have run so many commands, after those of the machine's other processes.
    fn charge(&self, commands: u32) {
        if !self.traits.verb_time.is_zero() {
            let (now, hosts) = (self.now(), &mut self.fabric().hosts);
            let machine = hosts[self.host].machine;
            hosts[machine].adapter_free_at = hosts[machine].adapter_free_at.max(now) + self.traits.verb_time * commands;
            hosts[self.host].busy_until = hosts[machine].adapter_free_at;
        }
    }

    pub fn registrations(&self) -> usize {
        self.fabric().regions.values().filter(|region| region.host == self.host).count()
    }
}

/// As when a process ends.
impl Drop for Sim {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fabric().remove_host(self.host);
        }
    }
}

impl Device for Sim {
    fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    fn ports(&self) -> &[Port] {
        &self.ports
    }

    fn pin_limit(&self) -> Option<usize> {
        self.traits.pin_limit
    }

    fn now(&self) -> Duration {
        let fabric = self.fabric();
        fabric.clock.get().max(fabric.hosts[self.host].busy_until)
    }

    fn page_size(&self) -> usize {
        self.traits.page_size
    }

    fn allocate(&mut self, len: usize) -> Result<Span> {
        assert!(len.is_multiple_of(self.page_size()), "the budget counts whole pages");
        let memory = Storage::try_zeroed(len)?;
        let last_key = self.fabric().last_key;
        Ok(self.allocations.entry(memory.span().start().addr()).or_insert((memory, last_key)).0.span())
    }

    fn free(&mut self, memory: Span) {
        let (_, last_key) = self.allocations.remove(&memory.start().addr()).expect("it was allocated");
        // A cache may still hold an older registration, of a buffer that had this address before.
        let is_its = |(&id, region): (&u32, &Region)| id > last_key && region.memory.start() == memory.start();
        assert!(!self.fabric().regions.iter().any(is_its), "it is registered");
    }

    fn register(&mut self, adapter: usize, memory: Span, access: u8) -> Result<Registration> {
        assert!(memory.len() > 0 && (access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0 || access & LOCAL_WRITE != 0));
        let (mut fabric, host) = (self.fabric(), self.host);
        let pinned =
            || fabric.regions.values().filter(|each| each.host == host).map(|each| each.memory.len()).sum::<usize>();
        if self.traits.pin_limit.is_some_and(|limit| pinned() + memory.len() > limit)
            || (self.traits.refuses_the_hosts_memory && !self.allocations.contains_key(&memory.start().addr()))
        {
            return Err(Status::NoMemory.because("cannot pin it"));
        }
        (fabric.last_key, fabric.hosts[host].has_registered) = (fabric.last_key + 2, true);
        let id = fabric.last_key;
        fabric.regions.insert(id, Region { host, adapter, memory, access, is_dmabuf: false });
        Ok(Registration { id, local_key: id, remote_key: id + 1, remote_start: memory.start().addr() as u64 })
    }

    /// The file means nothing here. The memory's alias has its bytes.
    fn register_dmabuf(&mut self, adapter: usize, memory: Span, _: &DmaBuf, access: u8) -> Result<Registration> {
        // Some adapters of a host take it, and some do not.
        if (self.host + adapter) % 3 == 2 {
            return Err(Status::System.because("it takes no dma-buf"));
        }
        let registration = self.register(adapter, memory, access)?;
        self.fabric().regions.get_mut(&registration.id).unwrap().is_dmabuf = true;
        Ok(registration)
    }

    fn deregister(&mut self, registration: Registration) {
        let region = self.fabric().regions.remove(&registration.id).expect("it was registered");
        self.fabric().flush(self.host, region.adapter as u8);
    }

    fn create_cq(&mut self, _: usize, depth: usize) -> Result<Cq> {
        assert!(depth <= self.traits.adapter.cq_depth);
        let cqs = &mut self.fabric().cqs;
        cqs.push(CompletionQueue { host: self.host, depth, ..CompletionQueue::default() });
        Ok(Cq(cqs.len() as u32 - 1))
    }

    fn poll(&mut self, cq: Cq, into: &mut Completions) {
        let fabric = &mut *self.fabric();
        while !into.is_full()
            && let Some((completion, qp, slots)) = fabric.cqs[cq.0 as usize].entries.pop_front()
        {
            fabric.qps[qp].slots_in_use -= slots;
            into.push(completion);
        }
    }

    fn arm(&mut self, cq: Cq, only_urgent: bool) {
        self.fabric().cqs[cq.0 as usize].armed_only_for_urgent = Some(only_urgent);
    }

    fn create_qp(&mut self, spec: QpSpec) -> Result<NewQp> {
        self.charge(2);
        let (mut fabric, limits) = (self.fabric(), &self.traits.adapter);
        let (machine, port) = (fabric.hosts[self.host].machine, usize::from(spec.port));
        assert!(spec.send_depth <= limits.queue_depth && spec.sges <= limits.write_sges.max(limits.read_sges));
        assert!(!spec.is_bulk || spec.receive_depth == 0, "a bulk queue pair receives");
        if fabric.hosts[machine].qps_alive[port] >= limits.most_qps {
            fabric.qps_refused += 1;
            return Err(super::verbs::library::failed("create a queue pair", self.traits.out_of_qps));
        }
        assert!(spec.receive_depth <= limits.queue_depth);
        let receives = fabric.add_receive_queue(ReceiveQueue { depth: spec.receive_depth, ..ReceiveQueue::default() });
        // Hosts and adapters hand out the same numbers, as real ones do.
        fabric.hosts[machine].qps_alive[port] += 1;
        let made = &mut fabric.hosts[machine].qps_made[port];
        *made += 1;
        let number = 16 + *made;
        let qp = fabric.add_qp(QueuePair::new(self.host, number, spec, receives));
        Ok(NewQp { qp: Qp(qp as u32), number, largest_inline: self.traits.largest_inline })
    }

    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool> {
        assert!(partner.reads <= self.traits.adapter.reads && partner.mtu <= partner.route.source(&self.ports).0.mtu);
        self.charge(2);
        self.fabric().connect_qp(qp.0 as usize, *partner);
        Ok(!self.traits.adapter.is_iwarp)
    }

    fn post(&mut self, qp: Qp, work: Work<'_>) -> Result<()> {
        let (limits, len) = (&self.traits.adapter, work.sges.iter().map(|sge| sge.len as usize).sum::<usize>());
        let most_sges = if let Verb::Read(_) = work.verb { limits.read_sges } else { limits.write_sges };
        assert!(work.sges.len() <= most_sges && (!work.inline || len <= self.traits.largest_inline));
        assert!(len <= limits.largest_message || matches!(work.verb, Verb::Send | Verb::UrgentSend));
        assert!(limits.has_atomics || !matches!(work.verb, Verb::FetchAdd(..) | Verb::CompareSwap { .. }));
        let is_bulk = self.fabric().qps[qp.0 as usize].spec.is_bulk;
        assert!(
            !is_bulk || len == 0 || matches!(work.verb, Verb::Send | Verb::UrgentSend),
            "a bulk queue pair only sends"
        );
        self.fabric().post(qp.0 as usize, Request::new(work), work.inline);
        Ok(())
    }

    fn post_receives(&mut self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        let fabric = &mut *self.fabric();
        let queue = &mut fabric.receive_queues[fabric.qps[qp.0 as usize].receives];
        queue.posted.extend(buffers);
        assert!(queue.posted.len() <= queue.depth, "a receive queue overflows");
        Ok(())
    }

    fn halt(&mut self, qp: Qp) {
        self.charge(1);
        self.fabric().halt(qp.0 as usize, None);
    }

    fn destroy_qp(&mut self, qp: Qp) {
        self.halt(qp);
        let fabric = &mut *self.fabric();
        let (machine, pair) = (fabric.hosts[self.host].machine, &mut fabric.qps[qp.0 as usize]);
        assert!(!std::mem::replace(&mut pair.is_destroyed, true), "a queue pair is destroyed twice");
        fabric.hosts[machine].qps_alive[usize::from(pair.spec.port)] -= 1;
    }

    fn send_datagram(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool {
        assert!(bytes.len() <= 128 << route.source(&self.ports).0.mtu);
        let fabric = &mut *self.fabric();
        // A busy port has sends whose completions are on their way.
        let has_room = fabric.random.u8(..) >= fabric.datagram_loss / 8;
        if has_room {
            fabric.send_datagram(self.host, route, bytes, is_urgent);
        }
        fabric.hosts[self.host].is_alarmed |= !has_room;
        has_room
    }

    /// Reading UDP takes a system call, so only `next_event` does it.
    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8> {
        let (port, bytes) = self.fabric().hosts[self.host].take_datagram(!self.traits.by_udp)?;
        *into = bytes;
        Some(port)
    }

    fn datagram_buffers(&self, port: u8) -> usize {
        self.fabric().hosts[self.host].datagram_buffers[usize::from(port)]
    }

    fn add_datagram_buffers(&mut self, port: u8, count: usize) -> usize {
        let buffers = &mut self.fabric().hosts[self.host].datagram_buffers[usize::from(port)];
        let count = if self.traits.by_udp { 0 } else { count.min(MOST_DATAGRAM_BUFFERS - *buffers) };
        *buffers += count;
        count * (40 + (128 << self.ports[usize::from(port)].mtu))
    }

    fn arm_for_datagrams(&mut self, only_urgent: bool) {
        self.fabric().hosts[self.host].wakes_for_any_datagram = self.traits.by_udp || !only_urgent;
    }

    fn next_event(&mut self) -> Option<Event> {
        let host = &mut self.fabric.borrow_mut().hosts[self.host];
        self.ports.iter_mut().for_each(|port| port.lid = host.lid);
        host.events
            .pop_front()
            .or_else(|| host.take_datagram(true).map(|(port, bytes)| Event::Datagram { port, bytes }))
    }

    fn pause(&mut self) {
        self.fabric().step();
    }
}
