//! One simulated process: it starts random work, and checks all that arrives and all that completes.

use super::noise::{NOISE, SLICE, noise};
use super::process::Process;
use super::talker::Talker;
use crate::base::callback::Callback;
use crate::base::error::Status;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::engine::{Notification, Platform};
use crate::link::region::RegionHandle;
use crate::transport::*;
use fastrand::Rng;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A window has a word for atomics, then bytes to get, then a slice for each origin's puts.
const READABLE: std::ops::Range<usize> = 8..100_000;
pub const LONG: usize = 80 << 10;
const TAGS: u16 = 255;
const OWNER: User = User(User::LAST);

/// What a callback has been told.
enum Heard {
    Message(Endpoint, u16, Vec<u8>),
    Completion(u32, Outcome),
    Notification(Notification),
    Error(String),
}

thread_local! {
    /// A notifier can capture nothing, so all callbacks leave their news here for the node that is polling.
    static HEARD: RefCell<Vec<Heard>> = const { RefCell::new(Vec::new()) };
}

fn hear(news: Heard) {
    HEARD.with_borrow_mut(|heard| heard.push(news));
}

fn receive(batch: &Batch) {
    let data = batch.messages[batch.delivered.replace(batch.delivered.get() + 1)];
    assert!(data.start().addr().is_multiple_of(8));
    hear(Heard::Message(batch.endpoint, batch.tag, data.to_vec()));
}

enum Check {
    Nothing,
    /// These, one after another, now hold those bytes.
    Holds(Vec<Span>, &'static [u8]),
    Fetched(usize, Span),
}

/// What a node's atomics did to one word. Its low half is counted up, and bits of its high half are flipped.
#[derive(Clone, Default)]
pub struct Atomics {
    fetched: Vec<u32>,
    flipped: u64,
}

pub struct Node {
    pub process: Process,
    pub talker: Talker,
    pub endpoints: Vec<Option<Endpoint>>,
    pub is_computing: bool,
    pub expects_errors: bool,
    pub only_long_transfers: bool,
    pub errors: Vec<String>,
    pub received: Vec<usize>,
    pub atomics: Vec<Atomics>,
    sent: Vec<usize>,
    put_so_far: Vec<usize>,
    /// By the number that each piece of work is given.
    pending: BTreeMap<u32, Check>,
    started: u32,
    number: usize,
    random: Rng,
    window: Option<(RegionHandle, Span)>,
    memory: Vec<Storage>,
    wiped: Vec<Span>,
}

impl std::ops::Deref for Node {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Node {
    pub fn new(process: Process, (number, count): (usize, usize), mut random: Rng) -> Self {
        // A seed that has failed may have left some.
        HEARD.take();
        let engine = &process.engine;
        // SAFETY: it captures nothing.
        let receiver = unsafe { Callback::new(receive) };
        (0..TAGS).for_each(|tag| _ = engine.set_receiver(OWNER, tag, Some(receiver)).unwrap());
        engine.set_notifier(OWNER, |ended| ended.iter().for_each(|&each| hear(Heard::Notification(each))));
        engine.set_error_handler(OWNER, Some(Arc::new(|_, error| hear(Heard::Error(error.to_string())))));
        Self {
            talker: Talker::new(engine.clone(), number, count, random.fork()),
            process,
            endpoints: vec![None; count],
            is_computing: false,
            expects_errors: false,
            only_long_transfers: false,
            errors: Vec::new(),
            received: vec![0; count],
            atomics: vec![Atomics::default(); count],
            sent: vec![0; count],
            put_so_far: vec![0; count],
            pending: BTreeMap::new(),
            started: 0,
            number,
            random,
            window: None,
            memory: Vec::new(),
            wiped: Vec::new(),
        }
    }

    fn keep(&mut self, storage: Storage) -> Span {
        let span = storage.span();
        self.memory.push(storage);
        span
    }

    /// It is pinned only if the node has a peer by now.
    pub fn window(&mut self) -> (RegionHandle, Span) {
        self.window.unwrap_or_else(|| {
            let memory = self.keep(Storage::zeroed(READABLE.end + self.sent.len() * SLICE));
            memory.skip(READABLE.start).append_bytes(&NOISE[READABLE]);
            *self.window.insert((self.process.engine.register(OWNER, memory, 0xf, None), memory))
        })
    }

    pub fn close_window(&mut self) {
        self.state().deregister_all(OWNER);
    }

    fn completion(&mut self, check: Check) -> Completion {
        self.started += 1;
        self.pending.insert(self.started, check);
        let number = self.started;
        // SAFETY: it captures only a number.
        let callback = unsafe { Callback::new(move |&outcome| hear(Heard::Completion(number, outcome))) };
        Completion { user: OWNER, callback: Some(callback) }
    }

    fn size(&mut self, most: usize) -> usize {
        let limit = self.random.choice([16, 60, 60, 600, 2200, 20_000, most]).unwrap();
        if self.random.u8(..16) == 0 { limit } else { self.random.usize(..=limit) }.min(most)
    }

    pub fn start_something(&mut self, to: usize, window: (RegionHandle, Span)) {
        match self.random.u8(..16) {
            0 => (0..self.random.usize(..200)).for_each(|_| self.send(to, 60)),
            1..5 => self.send(to, LARGEST_FRAGMENT),
            5..9 => (0..self.random.usize(1..6)).for_each(|_| self.talker.send(to, self.endpoints[to].unwrap())),
            9..13 => self.transfer(to, window),
            _ => (0..self.random.usize(1..6)).for_each(|_| self.apply_atomic(to, window.0)),
        }
    }

    pub fn send(&mut self, to: usize, most: usize) {
        let (endpoint, serial, len) = (self.endpoints[to].unwrap(), self.sent[to], self.size(most));
        // The tag and the length are both checked, through the choice of bytes.
        let (tag, bytes) = (serial as u16 % TAGS, noise(serial + len, len));
        self.sent[to] += 1;
        let block = self.engine.take_block(len).unwrap();
        block.payload().append_bytes(bytes);
        let parts = [block.payload().take(len / 2), block.payload().take(len).skip(len / 2)];
        if len <= crate::link::LARGEST_QUICK_FRAGMENT && self.engine.send_quickly(endpoint, tag, parts) {
            return self.engine.free_block(block).unwrap();
        }
        let (completion, ordered) = (self.completion(Check::Nothing), self.random.u8(..16) == 0);
        let outgoing = Outgoing { block, parts, tag, ordered, engine_frees: true, always_call_back: true, completion };
        assert_eq!(self.engine.send(endpoint, outgoing).unwrap(), Sent::Pending);
    }

    pub fn transfer(&mut self, to: usize, (region, theirs): (RegionHandle, Span)) {
        let (is_put, mut len) = (self.random.bool() && !self.only_long_transfers, self.size(READABLE.len()));
        len = if self.only_long_transfers { LONG } else { len };
        let mut offset = READABLE.start + self.random.usize(..=READABLE.len() - len);
        let mut bytes = &NOISE[offset..][..len];
        if is_put {
            len = len.min((SLICE - self.put_so_far[to]) / 2);
            (bytes, offset) = (&bytes[..len], READABLE.end + self.number * SLICE + self.put_so_far[to]);
            self.put_so_far[to] += len;
        }
        let mut cuts: Vec<usize> = (0..self.random.choice([0, 0, 1, 9]).unwrap()
            * usize::from(!self.only_long_transfers))
            .map(|_| self.random.usize(..=len))
            .chain([0, len])
            .collect();
        cuts.sort();
        let piece = |cut: &[usize]| {
            if is_put { Storage::holding(&bytes[cut[0]..cut[1]]) } else { Storage::zeroed(cut[1] - cut[0]) }
        };
        let pieces: Vec<Span> = cuts.windows(2).map(|cut| self.keep(piece(cut))).collect();
        let check = Check::Holds(if is_put { vec![theirs.skip(offset).take(len)] } else { pieces.clone() }, bytes);
        let local_access = self.random.choice([None, None, Some(1), Some(7)]).unwrap();
        let request = Request {
            action: if is_put { Action::Put } else { Action::Get },
            local: pieces[0],
            local_region: local_access
                .map(|access| self.engine.register(OWNER, pieces[0], access, self.endpoints[to]).key.index),
            address: region.base + offset as u64,
            region,
            ordered: self.random.u8(..8) == 0,
            completion: self.completion(check),
        };
        let endpoint = self.endpoints[to].unwrap();
        if pieces.len() == 1 {
            self.engine.submit(endpoint, request)
        } else {
            self.engine.submit_list(endpoint, request, &pieces)
        }
        .unwrap();
    }

    /// Adapters have addition. Exclusive or goes by message, and must not be lost to it.
    pub fn apply_atomic(&mut self, to: usize, region: RegionHandle) {
        let (op, operand, local, check) = if self.random.bool() {
            let result = self.keep(Storage::zeroed(8));
            (AtomicOp::Add, 1, result, Check::Fetched(to, result))
        } else {
            (AtomicOp::Xor, self.random.u64(..) << 32, Span::EMPTY, Check::Nothing)
        };
        self.atomics[to].flipped ^= operand & !1;
        let (action, completion) =
            (Action::Atomic(Atomic { op, width: 8, operand, compare: 0 }), self.completion(check));
        let request =
            Request { action, local, local_region: None, address: region.base, region, ordered: false, completion };
        self.engine.submit(self.endpoints[to].unwrap(), request).unwrap();
    }

    pub fn check_wiped(&self) {
        assert!(self.wiped.iter().all(|place| place.to_vec().iter().all(|&byte| byte == 0)), "a late write has landed");
    }

    pub fn check_word<'a>(&self, origins: impl Iterator<Item = &'a Atomics> + Clone) {
        let mut fetched: Vec<u32> = origins.clone().flat_map(|each| each.fetched.clone()).collect();
        fetched.sort();
        assert!(fetched.iter().copied().eq(0..fetched.len() as u32), "each number is handed out once");
        let expected = origins.fold(fetched.len() as u64, |word, each| word ^ each.flipped);
        assert_eq!(self.window.map_or(0, |(_, memory)| memory.load_word()), expected);
    }

    /// See `Process::serve`.
    pub fn serve(&mut self) -> bool {
        let has_run = self.process.serve();
        self.talker.check_limit();
        has_run
    }

    /// Makes one call of progress, checks what it brings, and returns how much that was.
    pub fn poll(&mut self) -> usize {
        assert!(HEARD.with_borrow(Vec::is_empty), "callbacks run only in a poll");
        self.platform.wake_sleepers();
        let done = self.engine.progress();
        for news in HEARD.take() {
            match news {
                Heard::Message(from, tag, data) => self.check_message(from, tag, &data),
                Heard::Completion(number, outcome) => self.check_completion(number, outcome),
                Heard::Notification((_, name, report)) => self.talker.take_notification(name, report),
                Heard::Error(text) if self.expects_errors => self.errors.push(text),
                Heard::Error(text) => panic!("{text}"),
            }
        }
        done + self.talker.check_reports(self.expects_errors)
    }

    fn check_completion(&mut self, number: u32, Outcome { endpoint, status }: Outcome) {
        assert!(status == Status::Ok || self.expects_errors, "{:?}", self.state().describe(endpoint));
        match self.pending.remove(&number).expect("work completes only once") {
            Check::Holds(places, bytes) if status == Status::Ok => {
                assert!(
                    places.iter().flat_map(|place| place.to_vec()).eq(bytes.iter().copied()),
                    "the bytes are in place"
                );
                // Newer data, on which no late write may land.
                places.iter().for_each(|place| _ = place.append_bytes(&vec![0; place.len()]));
                self.wiped.extend(places);
            }
            Check::Fetched(to, result) if status == Status::Ok => {
                self.atomics[to].fetched.push(result.load_word() as u32)
            }
            _ => {}
        }
    }

    fn check_message(&mut self, from: Endpoint, tag: u16, data: &[u8]) {
        let from = self.state().peers[from.index()].address.id as u8 as usize;
        let serial = self.received[from];
        assert!(
            tag == serial as u16 % TAGS && data == noise(serial + data.len(), data.len()),
            "messages come whole and in order"
        );
        self.received[from] += 1;
    }

    /// Whether the host is neither computing nor asleep.
    pub fn is_polling(&self) -> bool {
        !self.is_computing && !self.platform.has_sleepers()
    }

    pub fn has_no_operations(&self) -> bool {
        self.state().peers.iter().all(|peer| peer.work.as_ref().is_none_or(|work| work.origin.operations.is_empty()))
    }

    pub fn is_done(&self, received_by: impl Fn(usize) -> usize) -> bool {
        self.is_idle() && self.sent.iter().enumerate().all(|(to, &sent)| sent == received_by(to))
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.talker.is_idle() && self.state().pool.blocks_in_use() == 0
    }
}
