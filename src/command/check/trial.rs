//! Trying one link with sends, writes, reads and atomics, from an engine that has only the ports in question.
#![allow(unsafe_code)]

use super::echo::{ECHO, LEND, REGION_BYTES, TAGS, USER, send};
use super::ledger::Ledger;
use crate::base::callback::Callback;
use crate::base::error::Result;
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::base::wire::digest;
use crate::command::bench::relax;
use crate::command::failure;
use crate::command::opened::Opened;
use crate::command::orders::Measures;
use crate::engine::Engine;
use crate::link::address::Address;
use crate::link::region::RegionHandle;
use crate::transport::{Action, Atomic, AtomicOp, Batch, Completion, Endpoint, Request};
use parking_lot::Mutex;
use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// On both sides of each change of protocol, and of a packet.
const SEND_SIZES: [usize; 10] = [0, 1, 8, 57, 200, 1000, 4097, 12_289, 40_000, 65_536];
const TRANSFER_SIZES: [usize; 6] = [1, 8, 2049, 4097, 65_537, LARGEST];
pub const LARGEST: usize = 1 << 20;
/// Bytes on each side of a transfer that must stay as they are.
const GUARD: usize = 61;
const ATOMICS: usize = 32;
/// A peer that has had this many messages without getting a connection is taken to stay on datagrams.
const MOST_MESSAGES_TO_CONNECT: usize = 2000;
const TIMING: Duration = Duration::from_millis(50);

/// What callbacks write to.
#[derive(Default)]
struct Books {
    ledger: Mutex<Ledger>,
    answer: Mutex<Option<Vec<u8>>>,
}

impl Books {
    fn take(&self, batch: &Batch) {
        for bytes in batch.messages.iter().map(|message| message.to_vec()) {
            match batch.tag {
                ECHO => self.ledger.lock().take_echo(batch.endpoint, &bytes),
                _ => *self.answer.lock() = Some(bytes),
            }
        }
        batch.delivered.set(batch.messages.len());
    }
}

pub struct Trial<'a> {
    pub engine: &'a Engine,
    peer: Endpoint,
    books: &'a Arc<Books>,
    /// Where writes come from, and where reads go.
    buffers: [Span; 2],
    region: Cell<Option<RegionHandle>>,
    deadline: Instant,
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len.div_ceil(8)).flat_map(|at| digest([seed as u64, at as u64]).to_le_bytes()).take(len).collect()
}

impl Trial<'_> {
    fn completion(&self, kind: &'static str, len: usize) -> Completion {
        let (books, number) = (Arc::as_ptr(self.books), self.books.ledger.lock().begin(kind, len));
        // SAFETY: the books outlast the engine.
        let callback = unsafe { Callback::new(move |outcome| (*books).ledger.lock().end(number, outcome)) };
        Completion { user: USER, callback: Some(callback) }
    }

    fn settle_until(&self, is_ready: impl Fn() -> bool) -> Result<()> {
        for polls in 0.. {
            self.engine.progress();
            let ledger = self.books.ledger.lock();
            match &ledger.fault {
                Some(fault) => return Err(failure(fault)),
                None if ledger.is_settled() && is_ready() => break,
                None if Instant::now() > self.deadline => {
                    return Err(failure(format!("{} (see --link-timeout)", ledger.overdue())));
                }
                None => relax(polls),
            }
        }
        Ok(())
    }

    pub fn settle(&self) -> Result<()> {
        self.settle_until(|| true)
    }

    pub fn echo(&self, bytes: Vec<u8>) -> Result<()> {
        send(self.engine, self.peer, ECHO, &bytes, self.completion("a send", bytes.len()))?;
        self.books.ledger.lock().await_echo(bytes);
        Ok(())
    }

    /// Sends a question, and waits for the peer's answer.
    pub fn ask(&self, tag: u16, question: &[u8]) -> Result<Vec<u8>> {
        send(self.engine, self.peer, tag, question, self.completion("a send", question.len()))?;
        self.settle_until(|| self.books.answer.lock().is_some())?;
        Ok(self.books.answer.lock().take().expect("it has come"))
    }

    /// Trades messages until the peer has a reliable connection, and returns whether it got one.
    pub fn connect(&self) -> Result<bool> {
        for _ in 0..MOST_MESSAGES_TO_CONNECT {
            self.echo(Vec::new()).and_then(|()| self.settle())?;
            if self.counter(c"connections_made") > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn counter(&self, name: &CStr) -> u64 {
        self.engine.counter(name).expect("it is a counter")
    }

    pub fn route(&self) -> Result<String> {
        self.engine.path_to(self.peer)
    }

    /// The buffer that writes come from.
    pub fn source(&self) -> Span {
        self.buffers[0]
    }

    /// Operations take effect in the order in which they are started, unless they are atomics.
    pub fn start(&self, action: Action, local: Span, offset: usize) -> Result<()> {
        self.submit(action, local, offset, !matches!(action, Action::Atomic(_)))
    }

    pub fn submit(&self, action: Action, local: Span, offset: usize, ordered: bool) -> Result<()> {
        let region = self.region.get().expect("it has been lent");
        let kind = match action {
            Action::Put => "a write",
            Action::Get | Action::GetByAdapter => "a read",
            Action::Atomic(_) => "an atomic",
        };
        let (address, completion) = (region.base + offset as u64, self.completion(kind, local.len()));
        self.engine
            .submit(self.peer, Request { action, local, local_region: None, address, region, ordered, completion })
    }

    pub fn write_and_read(&self, len: usize) -> Result<()> {
        let ([source, sink], whole) = (self.buffers, len + 2 * GUARD);
        let (mut expected, data) = (pattern(whole, len), pattern(len, !len));
        source.append_bytes(&expected);
        self.start(Action::Put, source.take(whole), 0).and_then(|()| self.settle())?;
        source.append_bytes(&data);
        sink.append_bytes(&vec![0; whole + GUARD]);
        self.start(Action::Put, source.take(len), GUARD)?;
        self.start(Action::Get, sink.take(whole), 0).and_then(|()| self.settle())?;
        expected[GUARD..GUARD + len].copy_from_slice(&data);
        expected.extend([0; GUARD]);
        let wrong =
            sink.take(expected.len()).to_vec().into_iter().zip(expected).filter(|(got, due)| got != due).count();
        if wrong == 0 {
            Ok(())
        } else {
            Err(failure(format!("a write and a read of {len} bytes left {wrong} bytes wrong")))
        }
    }

    fn count_atomically(&self) -> Result<()> {
        let [source, sink] = self.buffers;
        let atomic = |op, operand, compare| Action::Atomic(Atomic { op, width: 8, operand, compare });
        source.append_bytes(&[0; 8]);
        self.start(Action::Put, source.take(8), 0).and_then(|()| self.settle())?;
        (0..ATOMICS).try_for_each(|at| self.start(atomic(AtomicOp::Add, 1, 0), sink.skip(8 * at).take(8), 0))?;
        // Each swap gives the count, and leaves the next.
        for at in ATOMICS..ATOMICS + 2 {
            self.settle()?;
            self.start(atomic(AtomicOp::CompareSwap, at as u64 + 1, at as u64), sink.skip(8 * at).take(8), 0)?;
        }
        self.settle()?;
        let mut counts: Vec<_> = (0..ATOMICS + 2).map(|at| sink.skip(8 * at).load_word() as usize).collect();
        counts.sort();
        if counts.iter().copied().eq(0..ATOMICS + 2) {
            Ok(())
        } else {
            Err(failure(format!("atomics counted {counts:?}")))
        }
    }

    /// The median seconds of a step.
    fn time(&self, fewest: usize, step: impl Fn() -> Result<()>) -> Result<f64> {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < fewest || (began.elapsed() < TIMING && times.len() < 100 * fewest) {
            let before = Instant::now();
            step().and_then(|()| self.settle())?;
            times.push(before.elapsed());
        }
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64())
    }

    fn measure(&self) -> Result<Measures> {
        let largest = self.engine.settings.size(Key::MaxSendSize);
        SEND_SIZES
            .repeat(3)
            .into_iter()
            .zip(0..)
            .try_for_each(|(len, seed)| self.echo(pattern(len.min(largest), seed)))?;
        TRANSFER_SIZES.into_iter().try_for_each(|len| self.write_and_read(len))?;
        self.count_atomically()?;
        let round_trip = self.time(25, || self.echo(pattern(8, 0)))?;
        let write = self.time(3, || self.start(Action::Put, self.buffers[0].take(LARGEST), 0))?;
        // What was repeated has come before this.
        self.echo(Vec::new()).and_then(|()| self.settle())?;
        let operations = self.books.ledger.lock().operations();
        if self.counter(c"failovers") > 0 {
            return Err(failure("the connection broke, and had to be made again"));
        }
        let (latency_us, megabytes_per_second) = (round_trip / 2.0 * 1e6, LARGEST as f64 / write / 1e6);
        Ok(Measures { route: self.route()?, operations, latency_us, megabytes_per_second })
    }
}

/// What a trial's engine is made from.
pub struct Setup {
    pub(super) settings: Settings,
    pub(super) peer: Address,
    pub(super) seconds: u64,
}

impl Setup {
    /// Without ports, the trial goes over shared memory.
    pub fn new(settings: &Settings, ports: &[String], peer: &[u8], seconds: u64) -> Result<Self> {
        let (mut settings, rdma) = (settings.clone(), if ports.is_empty() { "off" } else { "on" });
        let ports = ports.join(",");
        for (key, text) in [(Key::Rdma, rdma), (Key::IfInclude, &ports), (Key::IfExclude, ""), (Key::LingerMs, "0")] {
            settings.set(key, key.setting().name, text)?;
        }
        Ok(Self { settings, peer: Address::decode(peer)?, seconds })
    }

    pub fn try_link(&self) -> Result<Measures> {
        self.run(|trial| trial.measure())
    }

    /// Runs the action once the peer has lent its region and, between hosts, has had the chance to connect.
    pub(super) fn run<T>(&self, action: impl FnOnce(&Trial<'_>) -> Result<T>) -> Result<T> {
        self.run_unconnected(|trial| {
            if trial.peer.is_remote() {
                trial.connect()?;
            }
            let handle = trial.ask(LEND, &[])?.try_into().map_err(|_| failure("the peer lent no region"))?;
            trial.region.set(Some(RegionHandle::decode(&handle)?));
            action(trial)
        })
    }

    pub(super) fn run_unconnected<T>(&self, action: impl FnOnce(&Trial<'_>) -> Result<T>) -> Result<T> {
        // The books and the buffers are dropped after the engine.
        let (books, memory) = (Arc::new(Books::default()), [(); 2].map(|()| Storage::zeroed(REGION_BYTES)));
        let opened = Opened::new(self.settings.clone())?;
        let (engine, peer) = (&opened.engine, opened.engine.add_peer(&self.peer)?);
        books.ledger.lock().peer = peer;
        let (shared, raw) = (books.clone(), Arc::as_ptr(&books));
        engine.set_error_handler(USER, Some(Arc::new(move |_, error| shared.ledger.lock().note_fault(error))));
        for tag in TAGS {
            // SAFETY: the books outlast the engine.
            engine.set_receiver(USER, tag, Some(unsafe { Callback::new(move |batch| (*raw).take(batch)) }))?;
        }
        let (buffers, deadline) =
            (memory.each_ref().map(Storage::span), Instant::now() + Duration::from_secs(self.seconds));
        let outcome = action(&Trial { engine, peer, books: &books, buffers, region: Cell::new(None), deadline })?;
        engine.close().map(|()| outcome)
    }
}
