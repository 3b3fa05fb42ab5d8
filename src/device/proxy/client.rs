//! The proxy as a device. It registers only memory that it has allocated.

use super::arena::Gaps;
use super::control::{Reply, Request, Welcome};
use super::line::Line;
use super::records::{Arming, Post, RECEIVES, RECEIVES_PER_RECORD, add, add_route, add_sge};
use super::ring::{RING_BYTES, Record, publish};
use super::session::DATAGRAM_BUFFERS;
use crate::base::error::{Error, Result, Status};
use crate::base::settings::{Key, Settings, Value};
use crate::base::span::Span;
use crate::device::options::DEVICE_KEYS;
use crate::device::port::{Port, Route};
use crate::device::{Adapter, Completions, Cq, Device, Event, NewQp, Partner, Qp, QpSpec, Sge};
use crate::device::{Registration, Work};
use rustix::event::epoll;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub struct Proxy {
    pub(super) line: Line,
    gaps: Gaps,
    armings: u32,
    /// The adapter and the number of each queue pair, by which events name it.
    names: HashMap<u32, (usize, u32)>,
}

fn out_of_turn<T>() -> Result<T> {
    Err(Status::System.because("the proxy answered out of turn"))
}

fn in_pages(len: usize) -> usize {
    len.next_multiple_of(rustix::param::page_size())
}

impl Proxy {
    pub fn open(settings: &Settings) -> Result<Self> {
        let text = |key| {
            if let Value::Number(number) = settings.value(key) { number.to_string() } else { settings.text(key).into() }
        };
        let chosen = DEVICE_KEYS.into_iter().filter(|&key| settings.is_chosen(key));
        let line =
            Line::open(settings.text(Key::Proxy), chosen.map(|key| (key.setting().name.into(), text(key))).collect())?;
        Ok(Self { gaps: Gaps::new(line.arena.buffers().len()), line, armings: 0, names: HashMap::new() })
    }

    pub fn welcome(&self) -> &Welcome {
        &self.line.welcome
    }

    /// Readable when `next_event` has something to do, or an armed queue has a completion.
    pub fn alarm(&self) -> Arc<OwnedFd> {
        self.line.alarm.clone()
    }

    /// The same, and also when another device's is.
    pub fn alarm_with(&self, other: &OwnedFd) -> Result<Arc<OwnedFd>> {
        let added = epoll::add(&self.line.alarm, other, epoll::EventData::new_u64(0), epoll::EventFlags::IN);
        added.map(|()| self.alarm()).map_err(|errno| Error::system("watch an adapter's events", errno))
    }

    pub fn offset_of(&self, memory: Span) -> Option<usize> {
        let buffers = self.line.arena.buffers();
        buffers
            .part_at(memory.start().addr() as u64, memory.len())
            .map(|_| memory.start().addr() - buffers.start().addr())
    }

    #[inline(always)]
    fn relative(&self, sge: Sge) -> Sge {
        Sge { address: sge.address.wrapping_sub(self.line.arena.buffers().start().addr() as u64), ..sge }
    }

    /// For what cannot fail. If the daemon has gone, so has the thing, and an event tells.
    fn tell(&mut self, request: &Request) {
        let _ = self.line.ask(request);
    }
}

impl Device for Proxy {
    fn adapters(&self) -> &[Adapter] {
        &self.line.welcome.adapters
    }

    fn ports(&self) -> &[Port] {
        &self.line.welcome.ports
    }

    fn pin_limit(&self) -> Option<usize> {
        Some(self.line.welcome.quota)
    }

    fn allocate(&mut self, len: usize) -> Result<Span> {
        let offset = self.gaps.take(in_pages(len)).ok_or_else(super::quota_used_up)?;
        self.line
            .ask(&Request::Populate { offset, len })
            .inspect_err(|_| self.gaps.give_back(offset, in_pages(len)))?;
        Ok(self.line.arena.buffers().skip(offset).take(len))
    }

    fn free(&mut self, memory: Span) {
        let (offset, len) = (self.offset_of(memory).expect("it was allocated here"), in_pages(memory.len()));
        self.line.arena.clear(self.line.arena.buffers().skip(offset).take(len));
        self.gaps.give_back(offset, len);
    }

    fn register(&mut self, adapter: usize, memory: Span, access: u8) -> Result<Registration> {
        let offset =
            self.offset_of(memory).ok_or_else(|| Status::Access.because("the proxy cannot reach this memory"))?;
        match self.line.ask(&Request::Register { adapter, offset, len: memory.len(), access })? {
            Reply::Registered(registration) => Ok(registration),
            _ => out_of_turn(),
        }
    }

    fn deregister(&mut self, registration: Registration) {
        self.tell(&Request::Deregister(registration.id));
    }

    fn create_cq(&mut self, adapter: usize, depth: usize) -> Result<Cq> {
        let Reply::Number(cq) = self.line.ask(&Request::CreateCq { adapter, depth })? else { return out_of_turn() };
        self.line.completions.push(Default::default());
        Ok(Cq(cq))
    }

    /// `into` need not be empty.
    #[inline(never)]
    fn poll(&mut self, cq: Cq, into: &mut Completions) {
        self.line.take_answers();
        while !into.is_full()
            && let Some(completion) = self.line.completions[cq.0 as usize].pop_front()
        {
            into.push(completion);
        }
    }

    /// It arms them all. A daemon that is asleep has done so already.
    fn arm(&mut self, _: Cq, only_urgent: bool) {
        self.armings = self.armings.wrapping_add(1);
        publish(
            self.line.arena.arming(),
            Arming { serial: self.armings, only_urgent, seen: self.line.answers.next as u32 }.word(),
        );
    }

    fn create_qp(&mut self, spec: QpSpec) -> Result<NewQp> {
        let Reply::Created(new) = self.line.ask(&Request::CreateQp(spec))? else { return out_of_turn() };
        self.names.insert(new.qp.0, (self.ports()[usize::from(spec.port)].adapter.into(), new.number));
        Ok(new)
    }

    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool> {
        let Reply::Whether(is_connected) = self.line.ask(&Request::Join(qp.0, *partner))? else { return out_of_turn() };
        Ok(is_connected)
    }

    #[inline(never)]
    fn post(&mut self, qp: Qp, Work { id, verb, sges, inline, signalled }: Work<'_>) -> Result<()> {
        let mut record = Record::new();
        Post { qp: qp.0, id, verb, inline, signalled }.write(&mut record);
        for &sge in sges {
            if inline {
                let bytes = self.line.arena.buffers().part_at(sge.address, sge.len as usize).ok_or(Status::Internal)?;
                let start = record.len();
                record.extend(std::iter::repeat_n(0, bytes.len()));
                bytes.copy_to(&mut record[start..]);
            } else {
                add_sge(&mut record, self.relative(sge));
            }
        }
        self.line.submit(&record)
    }

    fn post_receives(&mut self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        let mut buffers = buffers.peekable();
        while buffers.peek().is_some() {
            let mut record = Record::new();
            record.push(RECEIVES);
            add(&mut record, &qp.0.to_le_bytes());
            for (id, sge) in buffers.by_ref().take(RECEIVES_PER_RECORD) {
                add(&mut record, &id.to_le_bytes());
                add_sge(&mut record, self.relative(sge));
            }
            self.line.submit(&record)?;
        }
        Ok(())
    }

    fn halt(&mut self, qp: Qp) {
        self.tell(&Request::Halt(qp.0));
    }

    /// The next poll must find all of its completions.
    fn destroy_qp(&mut self, qp: Qp) {
        self.tell(&Request::DestroyQp(qp.0));
        while let Ok(Reply::Whether(false)) = self.line.ask(&Request::Drain) {
            self.line.take_answers();
        }
        self.line.take_answers();
        if let Some(name) = self.names.remove(&qp.0) {
            self.line.events.retain(|event| !event.is_about_qp(name));
        }
    }

    fn send_datagram(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool {
        let mut record = Record::new();
        add_route(&mut record, route, is_urgent);
        add(&mut record, bytes);
        let has_room = self.line.requests.has_room(1, record.len());
        if has_room {
            let _ = self.line.submit(&record);
        }
        has_room
    }

    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8> {
        self.line.take_answers();
        let at = self.line.events.iter().position(|event| matches!(event, Event::Datagram { .. }))?;
        let Some(Event::Datagram { port, bytes }) = self.line.events.remove(at) else { return None };
        *into = bytes;
        Some(port)
    }

    /// The ports share the ring of answers, of which datagrams may count on half.
    fn datagram_buffers(&self, port: u8) -> usize {
        let fitting = RING_BYTES / 2 / self.ports().len() / (128 << self.ports()[usize::from(port)].mtu);
        fitting.min(DATAGRAM_BUFFERS)
    }

    /// Every datagram wakes the client.
    fn arm_for_datagrams(&mut self, _: bool) {}

    fn next_event(&mut self) -> Option<Event> {
        if self.line.events.is_empty() {
            self.line.attend();
        }
        self.line.events.pop_front()
    }

    fn pause(&mut self) {
        std::thread::yield_now();
    }
}
