//! The simulated network and its adapters. Each step does one small thing, chosen by the seed.

use super::parts::{CompletionQueue, Datagram, Host, Landing, QueuePair, ReceiveQueue, Region, Request};
use crate::base::error::Status;
use crate::base::span::Span;
use crate::device::port::{Contact, Route};
use crate::device::{Completion, Event, Failure, Partner, Remote, Sge, Verb, Work};
use crate::device::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, STRICT_ORDER};
use fastrand::Rng;
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

#[derive(Default)]
pub struct Fabric {
    pub random: Rng,
    pub clock: Rc<Cell<Duration>>,
    /// In 256ths. If any datagrams are lost, others are repeated and reordered.
    pub datagram_loss: u8,
    /// The longest packet that the switches pass, if they pass less than the ports do.
    pub switch_mtu: Option<usize>,
    /// A bit for each rail whose ports are active but lead nowhere.
    pub unplugged: u8,
    /// Whether peers may have lied. A wrong address, number, key or credit is then an error and not a panic.
    pub forgives: bool,
    /// How often an adapter has had no queue pair left.
    pub qps_refused: usize,
    pub hosts: Vec<Host>,
    pub regions: BTreeMap<u32, Region>,
    pub last_key: u32,
    pub cqs: Vec<CompletionQueue>,
    pub receive_queues: Vec<ReceiveQueue>,
    pub qps: Vec<QueuePair>,
    /// The queue pairs by their process, rail and number.
    names: BTreeMap<((usize, u8), u32), usize>,
    /// The queue pairs that have requests.
    pub(super) busy: Vec<usize>,
    /// Events on their way to a host, in no order.
    travelling: Vec<(usize, Event)>,
    pub(super) datagrams: VecDeque<Datagram>,
    /// The datagrams of processes that are still waiting for their adapter, by the time at which they leave.
    postponed: BTreeMap<Duration, Vec<Datagram>>,
    landings: VecDeque<Landing>,
    /// Writes that were on the wire when their queue pair gave up, with the queue pair that they are for.
    pub late_writes: Vec<(usize, Remote, Vec<u8>)>,
}

/// Gives the process and the rail.
fn locate(contact: &Contact) -> (usize, u8) {
    (contact.service as usize, (contact.gid.to_bits() >> 20) as u8 & 15)
}

impl Fabric {
    pub fn add_receive_queue(&mut self, queue: ReceiveQueue) -> usize {
        self.receive_queues.push(queue);
        self.receive_queues.len() - 1
    }

    pub fn add_qp(&mut self, qp: QueuePair) -> usize {
        self.names.insert(((qp.host, qp.spec.port), qp.number), self.qps.len());
        self.qps.push(qp);
        self.qps.len() - 1
    }

    /// Whether the process is still inside a call that waits for its adapter.
    pub fn is_busy(&self, host: usize) -> bool {
        self.hosts[host].busy_until > self.clock.get()
    }

    /// Does what a subnet manager may do when it restarts.
    pub fn change_lid(&mut self, host: usize, rails: u8) {
        self.hosts[host].lid ^= 0x8000;
        self.hosts[host].events.extend((0..rails).map(|port| Event::Readdressed { port }));
    }

    /// Lands all that an adapter has acknowledged, as a read or a completion there does.
    pub fn flush(&mut self, host: usize, port: u8) {
        self.landings.retain(|each| each.adapter != (host, port) || (each.place.append_bytes(&each.bytes), false).1);
    }

    /// A write with relaxed ordering may pass earlier ones.
    fn land_one(&mut self) {
        let at = self.random.usize(..self.landings.len());
        let landing = self.landings.remove(if self.landings[at].is_relaxed { at } else { 0 }).expect("there is one");
        landing.place.append_bytes(&landing.bytes);
    }

    /// Whether the host's service thread would wake.
    pub fn take_alarm(&mut self, host: usize) -> bool {
        std::mem::take(&mut self.hosts[host].is_alarmed) || !self.hosts[host].events.is_empty()
    }

    fn joins(&self, rail: u8, hosts: [usize; 2]) -> bool {
        (self.unplugged | self.hosts[hosts[0]].cut | self.hosts[hosts[1]].cut) & 1 << rail == 0
    }

    fn is_cabled(&self, qp: usize, other: usize) -> bool {
        let is_addressed =
            self.qps[qp].partner.is_none_or(|(_, to)| to.route.to.lid == self.hosts[self.qps[other].host].lid);
        is_addressed && self.joins(self.qps[qp].spec.port, [qp, other].map(|each| self.qps[each].host))
    }

    /// A cable beyond the switch goes without an event.
    pub fn set_cable(&mut self, host: usize, port: u8, is_up: bool, has_event: bool) {
        let Host { cut, events, .. } = &mut self.hosts[host];
        *cut = *cut & !(1 << port) | u8::from(!is_up) << port;
        events.extend(has_event.then_some(Event::PortChanged { port, is_up }));
        let stalled = (0..self.qps.len()).filter(|qp| !self.qps[*qp].requests.is_empty() && !self.busy.contains(qp));
        self.busy.extend(stalled.collect::<Vec<_>>());
    }

    /// They land unless their target has been fenced.
    pub fn land_late_writes(&mut self) {
        for (target, to, data) in std::mem::take(&mut self.late_writes) {
            if !self.qps[target].is_halted {
                self.remote(target, to, data.len(), REMOTE_WRITE).append_bytes(&data);
            }
        }
    }

    pub fn send_datagram(&mut self, from: usize, route: &Route, bytes: &[u8], is_urgent: bool) {
        let (host, port) = locate(&route.to);
        if self.forgives && host >= self.hosts.len() {
            return;
        }
        let is_passed = route.to.lid == self.hosts[host].lid && self.switch_mtu.is_none_or(|mtu| bytes.len() <= mtu);
        if port == route.port && self.joins(port, [from, host]) && is_passed {
            for _ in 0..1 + usize::from(self.random.u8(..) < self.datagram_loss) {
                let datagram = Datagram { host, port, bytes: bytes.into(), is_urgent };
                if self.random.u8(..) < self.datagram_loss {
                } else if self.is_busy(from) {
                    self.postponed.entry(self.hosts[from].busy_until).or_default().push(datagram);
                } else {
                    self.datagrams.push_back(datagram);
                }
            }
        }
    }

    pub fn connect_qp(&mut self, qp: usize, partner: Partner) {
        let named = self.names.get(&(locate(&partner.route.to), partner.number)).copied();
        let other = named.or(self.forgives.then_some(qp)).expect("the other end exists");
        assert!(self.switch_mtu.is_none_or(|mtu| 128 << partner.mtu <= mtu), "the switches drop such packets");
        self.qps[qp].partner = Some((other, partner));
        if partner.is_caller {
            let theirs = self.qps[other].partner.map(|(back, theirs)| (back, theirs.mtu, theirs.reads, theirs.secret));
            let is_agreed = theirs == Some((qp, partner.mtu, partner.reads, partner.secret));
            assert!(is_agreed || self.forgives, "the end that is called has connected on other terms: {theirs:?}");
            if is_agreed && self.is_iwarp(qp) && !self.qps[other].is_halted {
                self.tell_both(qp, other, |adapter, number| Event::Connected { adapter, number });
            }
        }
    }

    fn tell_both(&mut self, one: usize, other: usize, event: impl Fn(usize, u32) -> Event) {
        let is_cabled = self.is_cabled(one, other);
        for QueuePair { host, spec, number, .. } in [&self.qps[one], &self.qps[other]] {
            self.travelling.extend(is_cabled.then(|| (*host, event(spec.port.into(), *number))));
        }
    }

    pub(super) fn is_iwarp(&self, qp: usize) -> bool {
        self.hosts[self.qps[qp].host].adapter.is_iwarp
    }

    pub fn post(&mut self, qp: usize, mut request: Request, inline: bool) {
        request.data = inline.then(|| self.gather(qp, &request.sges));
        let pair = &mut self.qps[qp];
        let (_, partner) = pair.partner.filter(|_| !pair.is_destroyed).expect("the queue pair is connected");
        let reads = pair.requests.range(pair.completed..).filter(|each| each.is_answered()).count();
        assert!(
            pair.slots_in_use < pair.spec.send_depth && request.sges.len() <= pair.spec.sges,
            "a send queue overflows"
        );
        assert!(!request.is_answered() || reads < partner.reads.into(), "too many reads are in flight");
        pair.slots_in_use += 1;
        pair.requests.push_back(request);
        if pair.is_halted {
            self.halt(qp, None);
        } else if pair.requests.len() == 1 {
            self.busy.push(qp);
        }
    }

    fn resolve(&self, qp: usize, key: u32, address: u64, len: usize, access: u8) -> Span {
        let (pair, region) = (&self.qps[qp], self.regions.get(&key).expect("the key is of a live registration"));
        assert!((region.host, region.adapter) == (pair.host, pair.spec.port.into()), "the key is another adapter's");
        assert!(region.access & access == access, "the registration lacks a right");
        let part = region.memory.part_at(address, len).expect("the access is inside the registration");
        if region.is_dmabuf { part.aliased() } else { part }
    }

    fn remote(&self, qp: usize, at: Remote, len: usize, access: u8) -> Span {
        if len == 0 { Span::EMPTY } else { self.resolve(qp, at.key ^ 1, at.address, len, access) }
    }

    fn gather(&self, qp: usize, sges: &[Sge]) -> Vec<u8> {
        let part = |sge: &Sge| self.resolve(qp, sge.key, sge.address, sge.len as usize, 0).to_vec();
        sges.iter().map(part).collect::<Vec<_>>().concat()
    }

    fn scatter(&self, qp: usize, sges: &[Sge], mut bytes: &[u8], access: u8) {
        for sge in sges.iter().filter(|sge| sge.len > 0) {
            let part = bytes.split_off(..bytes.len().min(sge.len as usize)).unwrap();
            self.resolve(qp, sge.key, sge.address, sge.len as usize, access).append_bytes(part);
        }
        assert!(bytes.is_empty(), "a buffer is too short");
    }

    fn complete(&mut self, qp: usize, id: u64, failure: Option<Failure>, len: usize, slots: usize, is_urgent: bool) {
        let cq = &mut self.cqs[self.qps[qp].spec.cq.0 as usize];
        cq.entries.push_back((Completion { id, failure, len: len as u32, qp_number: self.qps[qp].number }, qp, slots));
        assert!(cq.entries.len() <= cq.depth, "a completion queue overflows");
        let fires = |only_urgent: &mut bool| !*only_urgent || is_urgent || failure.is_some();
        self.hosts[cq.host].is_alarmed |= cq.armed_only_for_urgent.take_if(fires).is_some();
    }

    pub fn halt(&mut self, qp: usize, mut first_failure: Option<Failure>) {
        self.flush(self.qps[qp].host, self.qps[qp].spec.port);
        let pair = &mut self.qps[qp];
        let (requests, was_halted) = (std::mem::take(&mut pair.requests), std::mem::replace(&mut pair.is_halted, true));
        let (completed, partner) = (std::mem::take(&mut pair.completed), pair.partner);
        pair.executed = 0;
        let unused = std::mem::take(&mut self.receive_queues[pair.receives].posted);
        let overtaken = std::mem::take(&mut self.qps[qp].overtaken);
        for (at, request) in requests.range(completed..).enumerate() {
            if at >= overtaken || request.is_answered() {
                let failure = first_failure.take().or(Some(Failure::Flushed));
                self.complete(qp, request.id, failure, 0, usize::from(at >= overtaken), false);
            }
        }
        unused.into_iter().for_each(|(id, _)| self.complete(qp, id, Some(Failure::Flushed), 0, 0, false));
        self.busy.retain(|&each| each != qp);
        partner.and_then(|(other, _)| self.hosts[self.qps[other].host].atomic_under_way.take_if(|each| *each == qp));
        if let Some((other, _)) = partner.filter(|_| self.is_iwarp(qp) && !was_halted) {
            self.tell_both(qp, other, |adapter, number| Event::QpFailed {
                adapter,
                number,
                cause: Status::PeerLost.into(),
            });
        }
    }

    pub fn remove_host(&mut self, host: usize) {
        for qp in self.names.range(((host, 0), 0)..((host + 1, 0), 0)).map(|(_, qp)| *qp).collect::<Vec<_>>() {
            self.halt(qp, None);
        }
        if self.hosts[host].has_registered {
            self.regions.retain(|_, region| region.host != host);
        }
        self.hosts[host].cut = u8::MAX;
    }

    /// Returns whether there was anything to do.
    pub fn step(&mut self) -> bool {
        while let Some(due) = self.postponed.first_entry().filter(|due| *due.key() <= self.clock.get()) {
            self.datagrams.extend(due.remove());
        }
        let (choices, datagrams) = (self.busy.len() + self.travelling.len(), self.datagrams.len());
        if !self.landings.is_empty() && (choices + datagrams == 0 || self.random.u8(..8) == 0) {
            self.land_one();
            return true;
        }
        let Some(choice) = self.random.choice(0..choices + datagrams) else { return false };
        if let Some(at) = choice.checked_sub(choices) {
            let datagram = self.datagrams.remove(if self.datagram_loss > 0 { at } else { 0 });
            let Datagram { host, port, bytes, is_urgent } = datagram.expect("there is one");
            self.hosts[host].receive_datagram(port, bytes, is_urgent);
            return true;
        }
        let Some(&qp) = self.busy.get(choice) else {
            let (host, event) = self.travelling.swap_remove(choice - self.busy.len());
            self.hosts[host].events.push_back(event);
            return true;
        };
        if self.is_iwarp(qp) && self.random.bool() {
            self.overtake_reads(qp);
        }
        let pair = &self.qps[qp];
        let is_early = self.is_iwarp(qp) && pair.requests.get(pair.completed).is_some_and(|next| !next.is_answered());
        if pair.executed == pair.requests.len() || ((pair.completed < pair.executed || is_early) && self.random.bool())
        {
            self.report(qp);
        } else {
            self.execute(qp);
        }
        let pair = &mut self.qps[qp];
        if pair.executed > 0 && pair.completed > 0 {
            pair.requests.pop_front();
            (pair.executed, pair.completed) = (pair.executed - 1, pair.completed - 1);
        }
        if pair.requests.is_empty() {
            self.busy.retain(|&each| each != qp);
        }
        true
    }

    pub(super) fn read_data(&mut self, qp: usize, at: usize) {
        let request = &self.qps[qp].requests[at];
        if request.data.is_none() && !request.is_answered() {
            self.qps[qp].requests[at].data = Some(self.gather(qp, &request.sges));
        }
    }

    /// As siw does, completes a send or write once it is transmitted, though reads before it have not been answered.
    fn overtake_reads(&mut self, qp: usize) {
        let pair = &self.qps[qp];
        let first = pair.completed + pair.overtaken;
        let is_due = |&at: &usize| pair.requests[at].signalled && !pair.requests[at].is_answered();
        let Some(at) = (first..pair.requests.len()).find(is_due) else { return };
        (first..=at).for_each(|each| self.read_data(qp, each));
        let pair = &mut self.qps[qp];
        let (id, slots) = (pair.requests[at].id, std::mem::take(&mut pair.unreported) + at + 1 - first);
        (pair.requests[at].signalled, pair.overtaken) = (false, at + 1 - pair.completed);
        self.complete(qp, id, None, 0, slots, false);
    }

    fn report(&mut self, qp: usize) {
        self.read_data(qp, self.qps[qp].completed);
        let pair = &mut self.qps[qp];
        let &Request { id, signalled, .. } = &pair.requests[pair.completed];
        (pair.completed, pair.unreported) = (pair.completed + 1, pair.unreported + usize::from(pair.overtaken == 0));
        pair.overtaken = pair.overtaken.saturating_sub(1);
        if signalled {
            let slots = std::mem::take(&mut pair.unreported);
            self.complete(qp, id, None, 0, slots, false);
        }
    }

    fn execute(&mut self, qp: usize) {
        let (at, (other, partner)) = (self.qps[qp].executed, self.qps[qp].partner.expect("it was checked"));
        if self.is_iwarp(qp) && !self.is_cabled(qp, other) && !self.qps[other].is_halted {
            // TCP tells nobody, and goes on when the cable is back.
            return self.busy.retain(|&each| each != qp);
        } else if self.qps[other].is_halted || !self.is_cabled(qp, other) {
            self.read_data(qp, at);
            if let Request { verb: Verb::Write(to), data: Some(data), .. } = &self.qps[qp].requests[at] {
                self.late_writes.push((other, *to, data.clone()));
            }
            return self.halt(qp, Some(Failure::NoAnswer));
        } else if let Some(failure) = self.forgives.then(|| self.refusal(qp, other)).flatten() {
            return self.halt(qp, Some(failure));
        } else if self.is_iwarp(qp) && !partner.is_caller && !self.qps[qp].has_received {
            assert!(!self.qps[other].requests.is_empty(), "on iWARP the caller sends first");
            // The caller may have stalled at a cut.
            return self.busy.extend(Some(other).filter(|other| !self.busy.contains(other)));
        }
        assert!(self.qps[other].partner.is_some_and(|(back, _)| back == qp), "the other end is not ready");
        self.qps[other].has_received = true;
        self.read_data(qp, at);
        let mut request = std::mem::replace(&mut self.qps[qp].requests[at], Request::new(PLACEHOLDER));
        self.qps[qp].executed += usize::from(self.take_effect(qp, other, &mut request));
        self.qps[qp].requests[at] = request;
    }

    /// Returns whether the request has had all of its effect.
    fn take_effect(&mut self, qp: usize, other: usize, request: &mut Request) -> bool {
        let (data, adapter) =
            (request.data.as_deref().unwrap_or_default(), (self.qps[other].host, self.qps[other].spec.port));
        if !matches!(request.verb, Verb::Write(_)) {
            self.flush(adapter.0, adapter.1);
        }
        match request.verb {
            Verb::Send | Verb::UrgentSend => {
                let posted = &mut self.receive_queues[self.qps[other].receives].posted;
                let (id, buffer) = posted.pop_front().expect("a send finds a posted receive");
                self.scatter(other, &[buffer], data, LOCAL_WRITE);
                self.complete(other, id, None, data.len(), 0, matches!(request.verb, Verb::UrgentSend));
            }
            Verb::Write(to) => {
                let unlanded = request.unlanded.get_or_insert_with(|| {
                    let mut cuts =
                        [0, self.random.usize(..=data.len().min(20)), self.random.usize(..=data.len()), data.len()];
                    cuts.sort();
                    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
                });
                let part = unlanded.swap_remove(self.random.usize(..unlanded.len()));
                let place = self.remote(other, to, data.len(), REMOTE_WRITE).skip(part.start);
                let is_relaxed = self
                    .regions
                    .get(&(to.key ^ 1))
                    .is_some_and(|each| each.access & (STRICT_ORDER | REMOTE_ATOMIC) == 0);
                self.landings.push_back(Landing { adapter, place, bytes: data[part].into(), is_relaxed });
                return unlanded.is_empty();
            }
            Verb::Read(from) => {
                let len = request.sges.iter().map(|sge| sge.len as usize).sum();
                let sink = if self.is_iwarp(qp) { REMOTE_WRITE } else { LOCAL_WRITE };
                self.scatter(qp, &request.sges, &self.remote(other, from, len, REMOTE_READ).to_vec(), sink);
            }
            Verb::FetchAdd(at, _) | Verb::CompareSwap { at, .. } => {
                // It reads at one step and writes at a later one. Only the adapter's other atomics wait in between.
                let (word, host) = (self.remote(other, at, 8, REMOTE_ATOMIC), self.qps[other].host);
                if *self.hosts[host].atomic_under_way.get_or_insert(qp) != qp {
                    return false;
                }
                let Some(old) = request.old_word.replace(word.load_word()) else { return false };
                let new = match request.verb {
                    Verb::FetchAdd(_, operand) => old.wrapping_add(operand),
                    Verb::CompareSwap { compare, swap, .. } if compare == old => swap,
                    _ => old,
                };
                word.append_bytes(&new.to_ne_bytes());
                self.scatter(qp, &request.sges, &old.to_ne_bytes(), LOCAL_WRITE);
                self.hosts[host].atomic_under_way = None;
            }
        }
        true
    }
}

const PLACEHOLDER: Work<'static> = Work { id: 0, verb: Verb::Send, sges: &[], inline: false, signalled: false };
