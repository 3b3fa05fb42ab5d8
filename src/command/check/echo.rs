//! The far end of every trial: it returns each fragment, and lends a region to whoever asks.
#![allow(unsafe_code)]

use crate::base::callback::Callback;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::command::failure;
use crate::engine::Engine;
use crate::link::region::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::transport::{Batch, Completion, Endpoint, Outgoing, User};
use std::sync::Arc;

pub const USER: User = User(1);
pub const ECHO: u16 = 1;
/// The answer holds a handle.
pub const LEND: u16 = 2;
pub const REGION_BYTES: usize = (1 << 20) + 4096;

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
}

impl Server {
    fn answer(&self, batch: &Batch) {
        for message in &batch.messages {
            let mut bytes = message.to_vec();
            if batch.tag == LEND {
                // Anew each time, as nothing is pinned before the first call from another host.
                self.engine.deregister_all(USER);
                let access = REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC;
                bytes = self.engine.register(USER, self.region, access, None).encode().into();
            }
            // The other end notices what is lost.
            let _ = send(&self.engine, batch.endpoint, batch.tag, &bytes, Completion { user: USER, callback: None });
        }
        batch.delivered.set(batch.messages.len());
    }
}

/// It goes on until the process ends. The engine must allow threads.
pub fn start_echoing(engine: &Arc<Engine>) -> Result<()> {
    let region = std::mem::ManuallyDrop::new(Storage::zeroed(REGION_BYTES)).span();
    let server: &'static Server = Box::leak(Box::new(Server { engine: engine.clone(), region }));
    for tag in [ECHO, LEND] {
        // SAFETY: the server lasts for ever, and callbacks run one at a time.
        let receiver = unsafe { Callback::new(move |batch| server.answer(batch)) };
        engine.set_receiver(USER, tag, Some(receiver))?;
    }
    engine.set_error_handler(USER, Some(Arc::new(|_, _| ())));
    let engine = engine.clone();
    let serve = move || {
        loop {
            engine.wait(None);
        }
    };
    crate::base::thread::spawn("echo", serve).map(drop).map_err(failure)
}
