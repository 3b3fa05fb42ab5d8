//! The far end of every trial: it returns each fragment, and lends a region to whoever asks.
#![allow(unsafe_code)]

use crate::base::callback::Callback;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::command::bench::relax;
use crate::command::failure;
use crate::engine::Engine;
use crate::link::region::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, RegionHandle};
use crate::transport::{Batch, Completion, Endpoint, Outgoing, User};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub const USER: User = User(1);
pub const ECHO: u16 = 1;
/// The answer holds a handle.
pub const LEND: u16 = 2;
/// The question holds a word. The answer is 1 if every `MARK_STEP` bytes of the region's first MiB end with that word.
pub const VERIFY: u16 = 3;
pub const TAGS: [u16; 3] = [ECHO, LEND, VERIFY];
pub const MARK_STEP: usize = 1024;
pub const REGION_BYTES: usize = (1 << 20) + 4096;
/// The server polls this long before it sleeps, since a sleeper closes its eager rings.
const POLLING_TIME: Duration = Duration::from_millis(20);

/// Queues a copy of the bytes.
pub fn send(engine: &Engine, to: Endpoint, tag: u16, bytes: &[u8], completion: Completion) -> Result<()> {
    let block = engine.take_block(bytes.len())?;
    block.payload().append_bytes(bytes);
    let (parts, always_call_back) = ([block.payload().take(bytes.len()), Span::EMPTY], completion.callback.is_some());
    let outgoing = Outgoing { block, parts, tag, ordered: false, engine_frees: true, always_call_back, completion };
    engine.send(to, outgoing).map(drop)
}

struct Server {
    engine: Arc<Engine>,
    region: Span,
    /// For this host and for others, as nothing is pinned before the first call from another host.
    handles: [OnceLock<RegionHandle>; 2],
}

impl Server {
    fn lend(&self, to: Endpoint) -> RegionHandle {
        let register = || self.engine.register(USER, self.region, REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC, None);
        *self.handles[usize::from(to.is_remote())].get_or_init(register)
    }

    /// It starts from the end, which lands last.
    fn is_marked_with(&self, word: Span) -> bool {
        let word = word.read::<8>();
        (0..1 << 20).step_by(MARK_STEP).rev().all(|at| self.region.skip(at + MARK_STEP - 8).read() == word)
    }

    fn answer(&self, batch: &Batch) {
        for message in &batch.messages {
            let bytes = match batch.tag {
                LEND => self.lend(batch.endpoint).encode().into(),
                VERIFY => vec![self.is_marked_with(*message).into()],
                _ => message.to_vec(),
            };
            // The other end notices what is lost.
            let _ = send(&self.engine, batch.endpoint, batch.tag, &bytes, Completion { user: USER, callback: None });
        }
        batch.delivered.set(batch.messages.len());
    }
}

/// It goes on until the process ends. The engine must allow threads.
pub fn start_echoing(engine: &Arc<Engine>) -> Result<()> {
    let region = std::mem::ManuallyDrop::new(Storage::zeroed(REGION_BYTES)).span();
    let server: &'static Server =
        Box::leak(Box::new(Server { engine: engine.clone(), region, handles: Default::default() }));
    for tag in TAGS {
        // SAFETY: the server lasts for ever, and callbacks run one at a time.
        let receiver = unsafe { Callback::new(move |batch| server.answer(batch)) };
        engine.set_receiver(USER, tag, Some(receiver))?;
    }
    engine.set_error_handler(USER, Some(Arc::new(|_, _| ())));
    let engine = engine.clone();
    let serve = move || {
        loop {
            engine.wait(None);
            let (mut last_work, mut polls) = (Instant::now(), 0);
            while last_work.elapsed() < POLLING_TIME {
                (last_work, polls) = if engine.progress() > 0 { (Instant::now(), 0) } else { (last_work, polls + 1) };
                relax(polls);
            }
        }
    };
    crate::base::thread::spawn("echo", serve).map(drop).map_err(failure)
}
