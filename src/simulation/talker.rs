//! A simulated process's tagged traffic. The n-th receive of a topic from a sender must get its n-th message.

use super::accelerator::SlowDevice;
use super::noise::noise;
use super::process::Simulated;
use crate::base::error::Status;
use crate::base::settings::Key;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::engine::Engine;
use crate::link::RemoteMemory;
use crate::tagged::{Id, Message, Notify, Owner, Pattern, Report, Space, Started, Tag};
use crate::transport::{Endpoint, User};
use fastrand::Rng;
use std::rc::Rc;

pub const TOPICS: usize = 3;
const OWNER: Owner = Owner::silent(User(User::LAST));
const LONGEST: usize = 100_000;
const GUARD: usize = 8;

struct Pending {
    id: Id,
    /// The name that its notification will have, if it gets one, and the report that has come in that.
    name: Option<Notify>,
    report: Option<Report>,
    /// Of a receive: the message's number, and the buffer with a guard after it.
    expected: Option<(usize, Span)>,
}

pub struct Talker {
    engine: Rc<Engine<Simulated>>,
    /// For each peer and topic.
    pub sent: Vec<[usize; TOPICS]>,
    pub posted: Vec<[usize; TOPICS]>,
    pending: Vec<Pending>,
    /// None is freed, as no watcher would tell the registration cache.
    memory: Vec<Storage>,
    number: usize,
    random: Rng,
}

impl Talker {
    pub fn new(engine: Rc<Engine<Simulated>>, number: usize, count: usize, mut random: Rng) -> Self {
        if engine.settings.is_chosen(Key::StagingWindow) {
            engine.set_accelerator(SlowDevice::new(random.fork())).unwrap();
        }
        let counts = vec![[0; TOPICS]; count];
        Self { engine, sent: counts.clone(), posted: counts, pending: Vec::new(), memory: Vec::new(), number, random }
    }

    fn size(&mut self) -> usize {
        let most = self.random.choice([8, 50, 3000, 20_000, LONGEST]).unwrap();
        self.random.usize(..=most)
    }

    /// Puts some buffers on the device, if there is one, and has half of the requests notified.
    fn place(&mut self, memory: Span) -> (Span, Owner) {
        // No buffer is used twice, so most are made to look as if they had been, which gets them registered.
        if memory.len() > 0 && self.random.u8(..4) > 0 {
            self.engine.inspect().link.is_worth_pinning(memory);
        }
        let memory = if self.engine.has_accelerator() && self.random.bool() { memory.aliased() } else { memory };
        let notify = Notify::new(1 + self.memory.len()).filter(|_| self.random.bool());
        (memory, Owner { is_on_device: self.engine.is_on_device(memory), notify, ..OWNER })
    }

    fn keep(&mut self, started: Started, owner: Owner, expected: Option<(usize, Span)>, memory: Storage) {
        self.memory.push(memory);
        let (id, name) = match started {
            Started::Ended(report) => (self.engine.keep_report(owner.user, report), None),
            Started::Pending(id) => (id, owner.notify),
        };
        self.pending.push(Pending { id, name, report: None, expected });
    }

    pub fn send(&mut self, peer: usize, to: Endpoint) {
        let (topic, len) = (self.random.usize(..TOPICS), self.size());
        let memory = Storage::holding(noise(self.sent[peer][topic] + len, len));
        let data = memory.span();
        let (data, owner) = self.place(data);
        self.sent[peer][topic] += 1;
        let tag = Tag::new(Space::Own, topic as u64 | self.random.u64(..) << 8, self.number as u32);
        let message = Message {
            to,
            tag,
            data: data.into(),
            is_synchronous: self.random.u8(..5) == 0,
            wants_receipt: self.random.u8(..4) == 0,
            is_blocking: self.random.bool(),
        };
        if message.is_synchronous
            || message.wants_receipt
            || owner.is_on_device
            || !self.engine.send_tiny::<true>(to, tag, data)
        {
            let started = self.engine.send_tagged(message, owner).unwrap();
            self.keep(started, owner, None, memory);
        }
    }

    pub fn receive(&mut self, peer: usize, topic: usize, source: Option<Endpoint>) {
        let capacity = if self.random.u8(..4) == 0 { self.size() } else { LONGEST };
        let memory = Storage::zeroed(capacity + GUARD);
        let room = memory.span();
        let ((buffer, owner), tag) = (self.place(room.take(capacity)), Tag::new(Space::Own, topic as u64, peer as u32));
        let (pattern, claims) = (Pattern::new(tag, u64::MAX << 8, 0, source), self.random.bool());
        let started = match self.engine.probe(&pattern, claims).filter(|_| claims) {
            Some((_, message)) => self.engine.receive_claimed(message, buffer.into(), owner),
            None => self.engine.receive(pattern, buffer.into(), owner),
        };
        self.keep(started.unwrap(), owner, Some((self.posted[peer][topic], room)), memory);
        self.posted[peer][topic] += 1;
    }

    pub fn take_notification(&mut self, name: Notify, report: Report) {
        let request = self.pending.iter_mut().find(|each| each.name == Some(name) && each.report.is_none());
        request.expect("a request is notified only once").report = Some(report);
    }

    pub fn check_limit(&self) {
        let (held, limit) =
            (self.engine.inspect().counters.unexpected_bytes, self.engine.settings.get(Key::UnexpectedLimit));
        assert!(held <= limit, "more is held than the limit allows");
    }

    pub fn check_reports(&mut self, expects_errors: bool) -> usize {
        self.check_limit();
        let before = self.pending.len();
        self.pending.retain(|Pending { id, name, report, expected }| {
            let report = if name.is_some() { *report } else { self.engine.take_report(*id).unwrap() };
            let Some(Report { envelope, delivered, status }) = report else { return true };
            match *expected {
                _ if expects_errors && matches!(status, Status::PeerLost | Status::Cancelled) => {}
                None => assert_eq!(status, Status::Ok),
                Some((serial, room)) => {
                    let (len, capacity) = (envelope.len, room.len() - GUARD);
                    assert_eq!(
                        (delivered, status),
                        if len > capacity { (capacity, Status::Truncated) } else { (len, Status::Ok) }
                    );
                    let exact = [&noise(serial + len, len)[..delivered], &[0; GUARD]].concat();
                    assert!(room.take(exact.len()).to_vec() == exact, "a receive gets its own message and no more");
                }
            }
            false
        });
        let tagged = &self.engine.inspect().tagged;
        let is_clean = tagged.staging_buffers() == 0 && !tagged.has_device_requests();
        assert!(is_clean || !self.pending.is_empty(), "a staging buffer has leaked");
        before - self.pending.len()
    }

    pub fn cancel_all(&mut self) {
        self.pending.iter().for_each(|each| _ = self.engine.cancel(each.id));
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }
}
