//! Progress: turning what the engine has ended into entries and counts, and closing an endpoint.

use super::completions::Sink;
use super::state::{Stage, State};
use super::tags::{everything_for, is_untagged};
use crate::base::error::{Status, tell_user};
use crate::base::settings::Key;
use crate::engine::{Engine, Glance};
use std::time::{Duration, Instant};

/// On a host with more ranks than cores, a rank gives up its core after so many idle polls in a row.
const SPINS: u32 = 16;

impl State {
    #[inline(always)]
    pub fn poll(&mut self, engine: &Engine) {
        // Right after a poll that found something, more is likely to be waiting, and is cheaper in a batch.
        let glance = match engine.is_between_hosts() {
            true => engine.glance(&self.receiver),
            false if self.idle_polls == 0 => Glance::Busy,
            false => engine.glance_at_this_host(self.receiver),
        };
        match glance {
            Glance::Idle => self.collect(engine),
            Glance::Ended(notify, report) => {
                self.idle_polls = 0;
                self.end_receive(engine, notify.get() - 1, &report);
            }
            Glance::Busy => self.poll_thoroughly(engine),
        }
    }

    #[inline(never)]
    pub fn poll_thoroughly(&mut self, engine: &Engine) {
        engine.progress();
        self.collect(engine);
    }

    #[inline(always)]
    fn collect(&mut self, engine: &Engine) {
        let before = std::mem::replace(&mut self.levels, engine.collect(&mut self.ended));
        if !self.ended.is_empty() {
            self.take_ended(engine);
        }
        if self.levels.unexpected_messages != before.unexpected_messages {
            self.take_unexpected(engine, before.unexpected_messages);
        }
        self.idle_polls = if self.levels.activity == before.activity { self.idle_polls.saturating_add(1) } else { 0 };
    }

    /// Whether the caller should give up its core, once it has left the gate.
    #[inline(always)]
    pub fn should_yield(&self) -> bool {
        self.yields && self.idle_polls > SPINS
    }

    #[inline(never)]
    fn take_ended(&mut self, engine: &Engine) {
        let mut ended = std::mem::take(&mut self.ended);
        for (_, notify, report) in &ended {
            let operation = notify.get() - 1;
            match self.operations[operation].stage {
                Stage::Sending => self.end_send(operation, report.status),
                Stage::Transferring(_) | Stage::Fetching(_) => self.end_transfer(engine, operation, report.status),
                _ => self.end_receive(engine, operation, report),
            }
        }
        ended.clear();
        self.ended = ended;
    }

    #[inline(never)]
    fn take_unexpected(&mut self, engine: &Engine, since: u64) {
        if engine.has_become_unexpected(since, is_untagged) {
            for endpoint in 0..self.endpoints.capacity() {
                if self.endpoints.get(endpoint).is_some_and(|own| own.is_enabled) {
                    self.serve_unposted(engine, endpoint);
                    self.report_remote_writes(engine, endpoint);
                }
            }
        }
    }

    /// What the endpoint has accepted for sending still goes. Its receives end without entries.
    pub fn close_endpoint(&mut self, engine: &Engine, endpoint: usize) {
        let own = &mut self.endpoints[endpoint];
        own.is_enabled = false;
        let (everything, user) = (everything_for(own.port), own.member.user);
        for (_, operation) in self.operations.iter_mut().filter(|(_, operation)| operation.endpoint == endpoint) {
            operation.ticket.sink = Sink::NOWHERE;
            if let Stage::Receiving(id) = operation.stage {
                _ = engine.cancel(id);
            }
        }
        engine.refuse(&everything);
        // The engine lingers for the work that it has, but it does not know of an operation's later steps.
        let deadline = Instant::now() + Duration::from_millis(engine.settings.get(Key::LingerMs));
        let has_steps_left = |stage: &Stage| match stage {
            Stage::Transferring(transfer) => transfer.notice.is_some(),
            other => matches!(other, Stage::Fetching(_)),
        };
        while self.operations.iter().any(|(_, each)| each.endpoint == endpoint && has_steps_left(&each.stage))
            && Instant::now() < deadline
        {
            self.poll_thoroughly(engine);
            std::thread::yield_now();
        }
        // Every other failure has had its entry, or has nobody to read one.
        let outcome = self.endpoints.remove(endpoint).member.leave();
        outcome.err().filter(|error| error.status() == Status::TimedOut).into_iter().for_each(tell_user);
        engine.forsake(user);
        let left = self.operations.iter().filter(|(_, operation)| operation.endpoint == endpoint);
        for operation in Vec::from_iter(left.map(|(index, _)| index)) {
            match self.operations[operation].stage {
                Stage::Fetching(_) => drop(self.operations.remove(operation)),
                _ => _ = self.retire(operation),
            }
        }
    }
}
