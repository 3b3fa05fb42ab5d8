//! One simulated process: it starts random work, and checks all that arrives and all that completes.

use super::noise::{NOISE, SLICE, noise};
use super::talker::Talker;
use crate::base::callback::Callback;
use crate::base::error::Status;
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::device::sim::{Fabric, Sim, Traits};
use crate::link::address::Address;
use crate::link::rdma::{Polled, RdmaLink, Single, tests::open};
use crate::link::region::RegionHandle;
use crate::link::{Lifecycle, Messaging};
use crate::transport::tests::fake_link::FakeClock;
use crate::transport::*;
use fastrand::Rng;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

/// A window has a word for atomics, then bytes to get, then a slice for each origin's puts.
const READABLE: std::ops::Range<usize> = 8..100_000;
pub const LONG: usize = 80 << 10;
const OWNER: User = User(User::LAST);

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
    pub transport: Transport<RdmaLink<Sim>, FakeClock>,
    pub talker: Talker,
    pub address: Address,
    pub endpoints: Vec<Option<Endpoint>>,
    pub is_computing: bool,
    pub expects_errors: bool,
    pub only_long_transfers: bool,
    pub errors: Vec<String>,
    pub received: Vec<usize>,
    pub atomics: Vec<Atomics>,
    sent: Vec<usize>,
    put_so_far: Vec<usize>,
    /// By the user number that each piece of work is given.
    pending: BTreeMap<u32, Check>,
    started: u32,
    number: usize,
    random: Rng,
    window: Option<(RegionHandle, Span)>,
    memory: Vec<Storage>,
    wiped: Vec<Span>,
}

impl Node {
    pub fn new(
        fabric: &Rc<RefCell<Fabric>>,
        clock: &FakeClock,
        traits: Traits,
        settings: &str,
        (number, count): (usize, usize),
        mut random: Rng,
    ) -> Self {
        let (link, address) = open(fabric, traits, settings, random.u64(..1 << 32) << 8 | number as u64);
        Self {
            transport: Transport::new(link, clock.clone(), random.u64(..)),
            talker: Talker::new(settings, number, count, random.fork()),
            address,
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
            *self.window.insert((self.transport.register(OWNER, memory, 0xf, None), memory))
        })
    }

    pub fn close_window(&mut self) {
        self.transport.deregister_all(OWNER);
    }

    fn completion(&mut self, check: Check) -> Completion {
        self.started += 1;
        self.pending.insert(self.started, check);
        // SAFETY: it does nothing.
        Completion { user: User(self.started), callback: Some(unsafe { Callback::new(|_| ()) }) }
    }

    fn size(&mut self, most: usize) -> usize {
        let limit = self.random.choice([16, 60, 60, 600, 2200, 20_000, most]).unwrap();
        if self.random.u8(..16) == 0 { limit } else { self.random.usize(..=limit) }.min(most)
    }

    pub fn start_something(&mut self, to: usize, window: (RegionHandle, Span)) {
        match self.random.u8(..16) {
            0 => (0..self.random.usize(..200)).for_each(|_| self.send(to, 60)),
            1..5 => self.send(to, LARGEST_FRAGMENT),
            5..9 => (0..self.random.usize(1..6))
                .for_each(|_| self.talker.send(&mut self.transport, to, self.endpoints[to].unwrap())),
            9..13 => self.transfer(to, window),
            _ => (0..self.random.usize(1..6)).for_each(|_| self.apply_atomic(to, window.0)),
        }
    }

    pub fn send(&mut self, to: usize, most: usize) {
        let (endpoint, serial, len) = (self.endpoints[to].unwrap(), self.sent[to], self.size(most));
        // The tag and the length are both checked, through the choice of bytes.
        let (tag, bytes) = (serial as u16 % 255, noise(serial + len, len));
        self.sent[to] += 1;
        let block = self.transport.take_block(len).unwrap();
        block.payload().append_bytes(bytes);
        let parts = [block.payload().take(len / 2), block.payload().take(len).skip(len / 2)];
        if len <= crate::link::LARGEST_QUICK_FRAGMENT && self.transport.send_quickly(endpoint, tag, parts) {
            return self.transport.free_block(block).unwrap();
        }
        let (completion, ordered) = (self.completion(Check::Nothing), self.random.u8(..16) == 0);
        let outgoing = Outgoing { block, parts, tag, ordered, engine_frees: true, always_call_back: true, completion };
        assert_eq!(self.transport.send(endpoint, outgoing).unwrap(), Sent::Pending);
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
                .map(|access| self.transport.register(OWNER, pieces[0], access, self.endpoints[to]).key.index),
            address: region.base + offset as u64,
            region,
            ordered: self.random.u8(..8) == 0,
            completion: self.completion(check),
        };
        let endpoint = self.endpoints[to].unwrap();
        if pieces.len() == 1 {
            self.transport.submit(endpoint, request)
        } else {
            self.transport.submit_list(endpoint, request, &pieces)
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
        self.transport.submit(self.endpoints[to].unwrap(), request).unwrap();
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

    /// What the service thread does.
    pub fn serve(&mut self) -> usize {
        let done = self.transport.maintain();
        self.transport.link.await_everyone(!self.is_computing);
        self.transport.await_peers();
        self.talker.tagged.await_peers(&mut self.transport.link);
        self.transport.link.watch(!self.is_computing);
        done + (0..).map(|_| self.advance()).take_while(|&moved| moved > 0).sum::<usize>() + self.check_completions()
    }

    fn advance(&mut self) -> usize {
        self.transport.advance() + self.talker.tagged.advance(&mut self.transport)
    }

    fn check_completions(&mut self) -> usize {
        let mut count = self.talker.check_reports(&self.transport, self.expects_errors);
        while let Some(finished) = self.transport.next_completion() {
            let (completion, outcome, disposal) = (finished.completion, finished.outcome, finished.disposal);
            self.transport.settle(disposal);
            count += 1;
            if completion.user == User::ENGINE {
                continue;
            }
            assert!(
                outcome.status == Status::Ok || self.expects_errors,
                "{:?}",
                self.transport.describe(outcome.endpoint)
            );
            match self.pending.remove(&completion.user.0).expect("work completes only once") {
                Check::Holds(places, bytes) if outcome.status == Status::Ok => {
                    assert!(
                        places.iter().flat_map(|place| place.to_vec()).eq(bytes.iter().copied()),
                        "the bytes are in place"
                    );
                    // Newer data, on which no late write may land.
                    places.iter().for_each(|place| _ = place.append_bytes(&vec![0; place.len()]));
                    self.wiped.extend(places);
                }
                Check::Fetched(to, result) if outcome.status == Status::Ok => {
                    self.atomics[to].fetched.push(result.load_word() as u32)
                }
                _ => {}
            }
        }
        while let Some(event) = self.transport.next_error() {
            assert!(self.expects_errors, "{}", event.error);
            self.errors.push(event.error.to_string());
        }
        count
    }

    /// Checks up to so many messages.
    pub fn deliver(&mut self, most: usize) -> usize {
        let (mut batch, mut count) = (Batch::default(), 0);
        if most == 0 {
            self.transport.link.poll();
        } else if let Polled::Single(single @ Single { fragment, .. }) = self.transport.link.poll_for_single() {
            self.check_message(&Batch::of(self.transport.endpoint_of(fragment.peer), fragment));
            self.transport.counters.count_received(1, fragment.data.len());
            self.transport.link.release_single(single);
            count += 1;
        }
        while count < most && self.transport.next_message(&mut batch) {
            self.check_message(&batch);
            self.transport.release_messages(1, batch.messages[0].len());
            count += 1;
        }
        count
    }

    fn check_message(&mut self, &Batch { endpoint, tag, ref messages, .. }: &Batch) {
        let (from, data) = (self.transport.peers[endpoint.index()].address.id as u8 as usize, messages[0]);
        if crate::tagged::is_tagged(tag) {
            return self.talker.tagged.arrive(&mut self.transport, endpoint, tag, data);
        }
        let serial = self.received[from];
        assert!(
            tag == serial as u16 % 255 && data.to_vec() == noise(serial + data.len(), data.len()),
            "messages come whole and in order"
        );
        assert!(data.start().addr().is_multiple_of(8));
        self.received[from] += 1;
    }

    pub fn poll(&mut self, most: usize) -> usize {
        // A message can skip its lane only if no other poll has come first.
        let early = if most % 2 == 1 { self.deliver(1) } else { 0 };
        early + self.advance() + self.check_completions() + self.deliver(most - early)
    }

    pub fn poll_until_asleep(&mut self) -> usize {
        let mut total = 0;
        while !self.is_computing
            && let done = self.poll(usize::MAX)
        {
            total += done;
            if done == 0 && self.transport.link.prepare_to_sleep() {
                break;
            }
        }
        total
    }

    pub fn needs_tick(&self) -> bool {
        self.transport.has_unfinished_work()
            || self.talker.tagged.has_unfinished_sends()
            || self.transport.link.needs_maintenance()
    }

    pub fn has_no_operations(&self) -> bool {
        self.transport.peers.iter().all(|peer| peer.work.as_ref().is_none_or(|work| work.origin.operations.is_empty()))
    }

    pub fn is_done(&self, received_by: impl Fn(usize) -> usize) -> bool {
        self.is_idle() && self.sent.iter().enumerate().all(|(to, &sent)| sent == received_by(to))
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.talker.is_idle() && self.transport.pool.blocks_in_use() == 0
    }
}
