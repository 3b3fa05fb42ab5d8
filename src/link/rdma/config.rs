//! The link's settings, and what the memory budget leaves of them.

use super::queue_spec;
use super::queue_spec::QueueSpec;
use crate::base::error::Result;
use crate::base::settings::{Key, Settings};
use crate::device::Device;
use std::time::Duration;

pub const REPEAT: Duration = Duration::from_millis(200);
/// How long to wait for a goodbye or a farewell to get through, when no data depends on it.
pub const COURTESY: Duration = Duration::from_secs(2);
const QUEUE_BYTES_OF_A_CONNECTION: usize = 128 << 10;
const FEWEST_CONNECTIONS: usize = 4;

/// What a connection pins for its urgent and control messages.
pub fn pinned_by_a_connection(device: &impl Device) -> usize {
    (12usize << 10).next_multiple_of(device.page_size())
}

#[derive(Clone)]
pub struct Config {
    pub queues: Vec<QueueSpec>,
    /// The most bytes that the link pins for its own buffers.
    pub budget: usize,
    pub registration_budget: usize,
    pub ring_threshold: u32,
    pub most_rings: usize,
    pub atomic_domain: &'static str,
    pub probe_time: Duration,
    pub connect_time: Duration,
    pub grace_time: Duration,
    pub most_rails: usize,
    pub most_connections: u64,
    pub coalesces: bool,
    pub pins_the_hosts_memory: bool,
    pub records_routes: bool,
    /// Whether the user is still to be told if the queues are cut down. Defaults give way silently.
    warns_of_cuts: bool,
    /// The setting or limit from which the budget comes, as the user is told it.
    limited_by: String,
}

impl Config {
    pub fn read(settings: &Settings) -> Result<Self> {
        let queues = queue_spec::parse(settings.text(Key::ReceiveQueues));
        let budget = settings.size(Key::MemoryBudget);
        Ok(Self {
            queues: queues.map_err(|rule| settings.refuse(Key::ReceiveQueues, &rule))?,
            budget,
            registration_budget: settings.size(Key::RegistrationBudget),
            ring_threshold: settings.get(Key::EagerRdmaThreshold) as u32,
            most_rings: settings.size(Key::MaxEagerRdma),
            atomic_domain: settings.choice(Key::AtomicDomain),
            probe_time: Duration::from_millis(settings.get(Key::ProbeMs)),
            connect_time: Duration::from_millis(settings.get(Key::ConnectTimeoutMs)),
            grace_time: Duration::from_millis(settings.get(Key::GraceMs)),
            most_rails: settings.size(Key::MaxRails),
            most_connections: settings.get(Key::MaxConnections),
            coalesces: settings.is_on(Key::Coalesce),
            pins_the_hosts_memory: settings.is_on(Key::ZeroCopy),
            records_routes: settings.is_on(Key::Report),
            warns_of_cuts: settings.is_chosen(Key::ReceiveQueues) || settings.is_chosen(Key::MemoryBudget),
            limited_by: format!("memory_budget ({} KiB)", budget >> 10),
        })
    }

    /// Half of what may be pinned is for the host's buffers, and a quarter for the ports and for the least that a new
    /// connection needs. Half of the budget is left for sending.
    /// Returns whether the queues were cut down.
    pub fn fit(&mut self, device: &impl Device) -> bool {
        if let Some(limit) = device.pin_limit().filter(|limit| limit / 4 < self.budget) {
            (self.budget, self.limited_by) = (limit / 4, format!("`ulimit -l` ({} KiB)", limit >> 10));
        }
        // Most adapters count their queues as locked memory too.
        let room = device.pin_limit().map_or(usize::MAX, |limit| limit / 4 / QUEUE_BYTES_OF_A_CONNECTION);
        let room = room.min(self.budget / 4 / pinned_by_a_connection(device));
        self.most_connections = self.most_connections.min(room.max(FEWEST_CONNECTIONS) as u64);
        queue_spec::shrink_to(&mut self.queues, self.budget / 2)
    }

    /// Gives the warning at most once.
    pub fn warning_of_cut(&mut self, queues: &[QueueSpec]) -> Option<String> {
        std::mem::take(&mut self.warns_of_cuts)
            .then(|| format!("receive_queues does not fit {}; using {}", self.limited_by, queue_spec::spell(queues)))
    }

    /// The adapter through which atomics on newly registered memory go, unless it is the CPU.
    pub fn atomic_adapter(&self, device: &impl Device) -> Option<usize> {
        let has_one_rail = device.ports().iter().all(|port| port.name == device.ports()[0].name);
        let wanted = self.atomic_domain == "adapter" || (self.atomic_domain == "auto" && has_one_rail);
        device.adapters().iter().position(|adapter| wanted && adapter.has_atomics)
    }
}
