//! The timed loops. A sender marks every cache line of its buffer and the receiver checks each, so no copy is cached.

use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::command::failure;
use crate::command::orders::Row;
use crate::engine::Engine;
use crate::tagged::{Message, Owner, Pattern, Space, Started, Tag};
use crate::transport::{Endpoint, User};
use std::time::{Duration, Instant};

const OWNER: Owner = Owner::silent(User(1));
const ROUND: Duration = Duration::from_millis(10);
const ROUNDS: usize = 7;
const LONGEST_WINDOW: usize = 64;
const WINDOW_BYTES: usize = 16 << 20;

/// Lets a peer have the core, if a wait has gone on for so long that it may need it.
pub fn relax(polls: u64) {
    if polls > 2000 {
        std::thread::yield_now();
    }
}

struct Pair<'a> {
    engine: &'a Engine,
    peer: Endpoint,
    leads: bool,
    /// Outgoing and incoming.
    buffers: [Span; 2],
    serial: u8,
    pending: Vec<Started>,
}

impl Pair<'_> {
    /// Starts a message from the leader, or to it.
    fn start(&mut self, from_leader: bool, offset: usize, len: usize) -> Result<()> {
        let (tag, sends) = (Tag::new(Space::Own, 0, 0), from_leader == self.leads);
        let data = self.buffers[usize::from(!sends)].skip(offset).take(len);
        self.pending.push(if sends {
            let message = Message {
                to: self.peer,
                tag,
                data: data.into(),
                is_synchronous: false,
                wants_receipt: false,
                is_blocking: false,
            };
            self.engine.send_tagged(message, OWNER)?
        } else {
            let pattern = Pattern::new(tag, 0, 0, Some(self.peer));
            self.engine.receive(pattern, data.into(), OWNER)?
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        for started in self.pending.drain(..) {
            let mut polls = 0;
            let report = loop {
                let ended = match started {
                    Started::Ended(report) => Some(report),
                    Started::Pending(id) => self.engine.take_report(id)?,
                };
                if let Some(report) = ended {
                    break report;
                }
                polls = if self.engine.progress() > 0 { 0 } else { polls + 1 };
                relax(polls);
            };
            if report.status != Status::Ok {
                return Err(failure(self.engine.describe(self.peer)?));
            }
        }
        Ok(())
    }

    /// Moves `count` messages of `len` bytes one way.
    fn pass(&mut self, from_leader: bool, count: usize, len: usize) -> Result<()> {
        let ([outgoing, incoming], sends) = (self.buffers, from_leader == self.leads);
        let marks = (0..count * len).step_by(64);
        self.serial = self.serial.wrapping_add(1);
        marks.clone().take_while(|_| sends).for_each(|at| _ = outgoing.skip(at).append_bytes(&[self.serial]));
        (0..count).try_for_each(|at| self.start(from_leader, at * len, len))?;
        self.finish()?;
        let is_right = sends || marks.into_iter().all(|at| incoming.skip(at).read() == Some([self.serial]));
        if is_right { Ok(()) } else { Err(failure(format!("a message of {len} bytes arrived changed"))) }
    }

    /// The leader's number, for both.
    fn agree(&mut self, number: u64) -> Result<u64> {
        self.buffers[0].append_bytes(&number.to_ne_bytes());
        self.start(true, 0, 8).and_then(|()| self.finish())?;
        Ok(self.buffers[usize::from(!self.leads)].load_word())
    }

    /// The median seconds of a step. The first three rounds find out how many steps fill one.
    fn time(&mut self, step: impl Fn(&mut Self) -> Result<()>) -> Result<f64> {
        let (mut steps, mut times) = (1, Vec::new());
        for _ in 0..3 + ROUNDS {
            steps = self.agree(steps)?;
            let began = Instant::now();
            (0..steps).try_for_each(|_| step(self))?;
            times.push(began.elapsed().as_secs_f64() / steps as f64);
            steps = 1 + (ROUND.as_secs_f64() / times[times.len() - 1]) as u64;
        }
        times[3..].sort_by(f64::total_cmp);
        Ok(times[3 + ROUNDS / 2])
    }
}

/// Both ranks call it. The leader's figures count.
pub fn measure(engine: &Engine, peer: Endpoint, leads: bool, bytes: usize) -> Result<Row> {
    let window = (WINDOW_BYTES / bytes.max(1)).clamp(1, LONGEST_WINDOW);
    let memory = [(); 2].map(|()| Storage::zeroed((window * bytes).max(8)));
    let mut pair =
        Pair { engine, peer, leads, buffers: memory.each_ref().map(Storage::span), serial: 0, pending: Vec::new() };
    let mut row = || {
        let round_trip = pair.time(|pair| pair.pass(true, 1, bytes).and_then(|()| pair.pass(false, 1, bytes)))?;
        let stream = pair.time(|pair| pair.pass(true, window, bytes).and_then(|()| pair.pass(false, 1, 0)))?;
        let messages_per_second = window as f64 / stream;
        let megabytes_per_second = messages_per_second * bytes as f64 / 1e6;
        Ok(Row { bytes, latency_us: round_trip / 2.0 * 1e6, megabytes_per_second, messages_per_second })
    };
    // After a failure the engine may still hold the buffers.
    row().inspect_err(|_| std::mem::forget(memory))
}
