//! A simulated process's tagged traffic. The n-th receive of a topic from a sender must get its n-th message.

use super::accelerator::SlowDevice;
use super::noise::noise;
use crate::base::error::Status;
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::device::sim::Sim;
use crate::link::RemoteMemory;
use crate::link::rdma::RdmaLink;
use crate::tagged::{Id, Message, Owner, Pattern, Report, Space, Started, Tag, Tagged};
use crate::transport::tests::fake_link::FakeClock;
use crate::transport::{Endpoint, User};
use fastrand::Rng;

type Transport = crate::transport::Transport<RdmaLink<Sim>, FakeClock>;

pub const TOPICS: usize = 3;
const OWNER: Owner = Owner::silent(User(User::LAST));
const LONGEST: usize = 100_000;
const GUARD: usize = 8;

struct Pending {
    id: Id,
    /// Of a receive: the message's number, and the buffer with a guard after it.
    expected: Option<(usize, Span)>,
}

pub struct Talker {
    pub tagged: Tagged,
    /// For each peer and topic.
    pub sent: Vec<[usize; TOPICS]>,
    pub posted: Vec<[usize; TOPICS]>,
    pending: Vec<Pending>,
    /// None is freed, as no watcher would tell the registration cache.
    memory: Vec<Storage>,
    limit: u64,
    number: usize,
    random: Rng,
}

impl Talker {
    pub fn new(settings: &str, number: usize, count: usize, mut random: Rng) -> Self {
        let (settings, counts) = (Settings::parse(settings).unwrap(), vec![[0; TOPICS]; count]);
        let (mut tagged, limit) = (Tagged::new(&settings), settings.get(Key::UnexpectedLimit));
        if settings.is_chosen(Key::StagingWindow) {
            tagged.set_accelerator(SlowDevice::new(random.fork())).unwrap();
        }
        Self {
            tagged,
            sent: counts.clone(),
            posted: counts,
            pending: Vec::new(),
            memory: Vec::new(),
            limit,
            number,
            random,
        }
    }

    fn size(&mut self) -> usize {
        let most = self.random.choice([8, 50, 3000, 20_000, LONGEST]).unwrap();
        self.random.usize(..=most)
    }

    /// Puts some buffers on the device, if there is one.
    fn place(&mut self, transport: &mut Transport, memory: Span) -> (Span, Owner) {
        // No buffer is used twice, so most are made to look as if they had been, which gets them registered.
        if memory.len() > 0 && self.random.u8(..4) > 0 {
            transport.link.is_worth_pinning(memory);
        }
        let memory = if self.tagged.has_accelerator() && self.random.bool() { memory.aliased() } else { memory };
        (memory, Owner { is_on_device: self.tagged.is_on_device(memory), ..OWNER })
    }

    fn keep(&mut self, started: Started, expected: Option<(usize, Span)>, memory: Storage) {
        self.memory.push(memory);
        let id = match started {
            Started::Ended(report) => self.tagged.keep_report(OWNER.user, report),
            Started::Pending(id) => id,
        };
        self.pending.push(Pending { id, expected });
    }

    pub fn send(&mut self, transport: &mut Transport, peer: usize, to: Endpoint) {
        let (topic, len) = (self.random.usize(..TOPICS), self.size());
        let memory = Storage::holding(noise(self.sent[peer][topic] + len, len));
        let data = memory.span();
        let (data, owner) = self.place(transport, data);
        self.sent[peer][topic] += 1;
        let tag = Tag::new(Space::Own, topic as u64 | self.random.u64(..) << 8, self.number as u32);
        let message = Message {
            to,
            tag,
            data: data.into(),
            is_synchronous: self.random.u8(..5) == 0,
            is_blocking: self.random.bool(),
        };
        if message.is_synchronous || owner.is_on_device || !self.tagged.send_tiny::<true>(transport, to, tag, data) {
            let started = self.tagged.send(transport, message, owner).unwrap();
            self.keep(started, None, memory);
        }
    }

    pub fn receive(&mut self, transport: &mut Transport, peer: usize, topic: usize, source: Option<Endpoint>) {
        let capacity = if self.random.u8(..4) == 0 { self.size() } else { LONGEST };
        let memory = Storage::zeroed(capacity + GUARD);
        let room = memory.span();
        let ((buffer, owner), tag) =
            (self.place(transport, room.take(capacity)), Tag::new(Space::Own, topic as u64, peer as u32));
        let (pattern, claims) = (Pattern::new(tag, u64::MAX << 8, 0, source), self.random.bool());
        let started = match self.tagged.probe(&pattern, claims).filter(|_| claims) {
            Some((_, message)) => self.tagged.receive_claimed(transport, message, buffer.into(), owner),
            None => self.tagged.receive(transport, pattern, buffer.into(), owner),
        };
        self.keep(started.unwrap(), Some((self.posted[peer][topic], room)), memory);
        self.posted[peer][topic] += 1;
    }

    pub fn check_reports(&mut self, transport: &Transport, expects_errors: bool) -> usize {
        assert!(transport.counters.unexpected_bytes <= self.limit, "more is held than the limit allows");
        let before = self.pending.len();
        self.pending.retain(|Pending { id, expected }| {
            let Some(Report { envelope, delivered, status }) = self.tagged.take_report(*id).unwrap() else {
                return true;
            };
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
        let is_clean = self.tagged.staging_buffers() == 0 && !self.tagged.has_device_requests();
        assert!(is_clean || !self.pending.is_empty(), "a staging buffer has leaked");
        // A copy under way keeps a host polling.
        before - self.pending.len() + usize::from(self.tagged.is_copying())
    }

    pub fn cancel_all(&mut self) {
        self.pending.iter().for_each(|each| _ = self.tagged.cancel(each.id));
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }
}
