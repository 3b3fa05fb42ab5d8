//! The link's settings, and what the memory budget leaves of them.

use super::nic::stride;
use super::queue_spec::{self, QueueSpec, SMALLEST_FIRST_BUFFER};
use super::wire::header::Control;
use crate::base::error::Result;
use crate::base::settings::{Key, Settings};
use crate::device::Device;
use std::time::Duration;

/// Each end may have so many control messages on their way. With fewer, the two could both run out of credits, or
/// would answer each other for ever.
pub const CONTROL_CREDITS: u8 = 3;
/// Besides those for control messages, the first queue has at least one buffer for each lane.
pub const LEAST_FIRST_SHARE: usize = 2;
const QUEUE_BYTES_OF_A_CONNECTION: usize = 128 << 10;
const FEWEST_CONNECTIONS: usize = 4;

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
    pub most_connections: usize,
    /// How many connections the adapters have queue pairs for, if this process were their only user.
    pub fitting_connections: usize,
    pub coalesces: bool,
    pub pins_the_hosts_memory: bool,
    pub records_routes: bool,
    /// Whether the user is told if the queues are cut down. Defaults give way silently.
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
            most_connections: settings.size(Key::MaxConnections),
            fitting_connections: 0,
            coalesces: settings.is_on(Key::Coalesce),
            pins_the_hosts_memory: settings.is_on(Key::ZeroCopy),
            records_routes: settings.is_on(Key::Report),
            warns_of_cuts: settings.is_chosen(Key::ReceiveQueues) || settings.is_chosen(Key::MemoryBudget),
            limited_by: format!("memory_budget ({} KiB)", budget >> 10),
        })
    }

    /// Of what may be pinned, half is for the host's buffers, a quarter for the adapters' queues, and a quarter is the
    /// budget. Gives the warning that is due if the receive queues had to be cut down.
    pub fn fit(&mut self, device: &impl Device) -> Option<String> {
        if let Some(limit) = device.pin_limit().filter(|limit| limit / 4 < self.budget) {
            (self.budget, self.limited_by) = (limit / 4, format!("`ulimit -l` ({} KiB)", limit >> 10));
        }
        let mut was_cut = queue_spec::shrink_to(&mut self.queues, self.budget / 8 * 5);
        let first = &mut self.queues[0];
        was_cut |= first.size > self.budget / 16;
        first.size = first.size.min(self.budget / 16).max(SMALLEST_FIRST_BUFFER);
        let by_limit = device.pin_limit().map_or(usize::MAX, |limit| limit / 4 / QUEUE_BYTES_OF_A_CONNECTION);
        let by_budget = self.budget / 2 / self.least_pinned_by_a_connection();
        self.most_connections = self.most_connections.min(by_limit.max(FEWEST_CONNECTIONS)).min(by_budget.max(1));
        let fitting = device.adapters().iter().enumerate().map(|(at, adapter)| {
            let ports = device.ports().iter().filter(|port| usize::from(port.adapter) == at);
            let rails: usize = ports.map(|port| usize::from(port.members)).sum();
            adapter.most_qps / (self.queues.len() - 1 + rails.min(self.most_rails).max(1))
        });
        self.fitting_connections = fitting.min().unwrap_or(0);
        let warning =
            format!("receive_queues does not fit {}; using {}", self.limited_by, queue_spec::spell(&self.queues));
        (was_cut && self.warns_of_cuts).then_some(warning)
    }

    pub fn least_pinned_by_a_connection(&self) -> usize {
        let (first, control) = (stride(self.queues[0].size), usize::from(CONTROL_CREDITS));
        let others: usize = self.queues[1..].iter().map(|queue| stride(queue.size)).sum();
        first * (LEAST_FIRST_SHARE + control) + stride(Control::BYTES) * control + others
    }

    /// The adapter through which atomics on newly registered memory go, unless it is the CPU.
    pub fn atomic_adapter(&self, device: &impl Device) -> Option<usize> {
        let has_one_rail = device.ports().iter().all(|port| port.name == device.ports()[0].name);
        let wanted = self.atomic_domain == "adapter" || (self.atomic_domain == "auto" && has_one_rail);
        device.adapters().iter().position(|adapter| wanted && adapter.has_atomics)
    }
}
