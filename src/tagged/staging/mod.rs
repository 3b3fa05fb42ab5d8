//! Messages in device memory. They pass through a few host buffers each, unless an adapter takes the memory itself.

mod inbound;
mod outbound;
mod windows;

use super::Tagged;
use crate::base::buffer::Buffer;
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::link::Link;
use crate::link::region::RegionHandle;
use crate::memory::Accelerator;
use crate::transport::{Endpoint, Transport};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

fn device_span(buffer: Buffer) -> Span {
    buffer.flat().expect("only contiguous memory is said to be on the device")
}

/// The key of each map is the entry of a send or a receive.
pub struct Staging {
    pool: windows::Pool,
    outbound: BTreeMap<usize, outbound::Outbound>,
    pub inbound: BTreeMap<usize, inbound::Inbound>,
    pulls: BTreeMap<usize, inbound::Pull>,
    /// How many sends and receives have device memory, and have not ended.
    pub requests: usize,
    /// Whether a send has been found waiting for a copy since the waiting sends were last tried.
    pub holds_up_a_send: bool,
    dmabuf_sizes: Option<RangeInclusive<usize>>,
}

impl Staging {
    pub fn new(settings: &Settings) -> Self {
        let pool = windows::Pool::new(settings.size(Key::StagingWindow), settings.size(Key::StagingDepth));
        let dmabuf_sizes =
            settings.is_on(Key::Dmabuf).then(|| settings.size(Key::DmabufMin)..=settings.size(Key::DmabufMax));
        let (outbound, inbound, pulls, requests, holds_up_a_send) = Default::default();
        Self { pool, outbound, inbound, pulls, requests, holds_up_a_send, dmabuf_sizes }
    }

    /// Registers device memory, if its size is right and an adapter takes it. The caller deregisters it.
    pub fn register(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        memory: Span,
        access: u8,
        peer: Endpoint,
    ) -> Option<RegionHandle> {
        self.dmabuf_sizes.as_ref().filter(|sizes| peer.is_remote() && sizes.contains(&memory.len()))?;
        transport.register_dmabuf(memory, self.pool.accelerator.as_deref_mut()?, access, peer)
    }
}

impl Tagged {
    /// The accelerator stays until the engine closes.
    pub fn set_accelerator(&mut self, accelerator: Box<dyn Accelerator>) -> Result<()> {
        if self.has_accelerator() {
            return Err(Status::Invalid.because("the engine has operations for device memory already"));
        }
        self.staging.pool.accelerator = Some(accelerator);
        Ok(())
    }

    pub fn has_accelerator(&self) -> bool {
        self.staging.pool.accelerator.is_some()
    }

    pub fn is_on_device(&mut self, memory: Span) -> bool {
        self.staging.pool.accelerator.as_mut().is_some_and(|accelerator| memory.len() > 0 && accelerator.holds(memory))
    }

    /// While there are any, only the host's threads may move tagged messages, as the accelerator's operations are the host's.
    pub fn has_device_requests(&self) -> bool {
        self.staging.requests > 0
    }

    /// Whether a message is waiting for a copy, whose end wakes nobody.
    pub fn is_copying(&self) -> bool {
        (self.staging.holds_up_a_send && !self.busy.is_empty())
            || self.staging.inbound.values().any(inbound::Inbound::is_copying)
    }

    pub fn staging_buffers(&self) -> usize {
        self.staging.pool.in_use
    }
}
