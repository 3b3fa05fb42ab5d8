//! Opening a connection, and stopping it.

use super::connection::{Connection, Stage};
use crate::device::{Device, NewQp, Verb};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::wire::datagram::Step;
use crate::link::rdma::wire::header::{NOWHERE, RING};
use std::time::Duration;

/// How long halted queue pairs get to flush.
pub const FLUSH_TIME: Duration = Duration::from_millis(400);

impl Connection {
    pub fn handles(&self) -> impl Iterator<Item = NewQp> {
        self.qps.iter().map(|qp| qp.handle).chain(self.rails.handles())
    }

    /// Gives a count that changes when a fragment or a transfer gets through.
    pub fn progress(&self) -> u32 {
        self.acked.wrapping_add(self.received).wrapping_add(self.transfers.finished)
    }

    pub fn note_opening(&mut self, domain: &mut Domain<impl Device>) {
        let is_again = std::mem::replace(&mut self.session.has_opened, true);
        self.session.deadline.take_if(|_| !is_again);
        self.session.shunned.clear();
        (self.since, self.opened_at) = (domain.now, self.progress());
        domain.calls.remove(&self.peer);
        domain.widening.extend(self.session.wants_rails.then_some(self.peer));
        domain.note_rail_up(self.route, is_again);
        domain.record_route(&self.session.address, self.route, "");
        if is_again {
            domain.counters.failovers += 1;
            domain.stalled.insert(self.peer);
        }
    }

    pub fn may_be_renewed(&self, domain: &Domain<impl Device>) -> bool {
        domain.now >= self.since + FLUSH_TIME && !domain.inbox.has_in_hand(self.peer)
    }

    /// Stops the queue pairs, so that nothing more lands in our memory and `received` stands still. Returns how many
    /// transfers it dropped.
    pub fn stop(&mut self, domain: &mut Domain<impl Device>, stage: Stage) -> usize {
        self.handles().for_each(|qp| domain.device.halt(qp.qp));
        let was_open = self.is_open();
        self.enter(stage, domain.now);
        self.control.credits = 0;
        self.poll_ring(domain);
        if was_open && stage == Stage::Broken {
            self.keep_unacknowledged(self.credits[RING]);
        }
        (self.credits, self.may_write) = (Default::default(), false);
        domain.rings.retain(|&owner| owner != self.peer);
        domain.faults.retain(|fault| fault.peer != self.peer);
        for arrival in std::mem::take(&mut self.early).into_values() {
            self.release(domain, arrival);
        }
        self.unacked.drain(..).for_each(|(_, buffer)| domain.nics[self.adapter].send_buffers.give_back(buffer));
        let on_rails =
            self.rails.own.iter_mut().map(|rail| rail.transfers.drop_all(domain, rail.adapter)).sum::<usize>();
        on_rails + self.transfers.drop_all(domain, self.adapter)
    }

    pub fn state_terms(&mut self, domain: &mut Domain<impl Device>, step: Step) {
        domain.say(step, self.terms.clone(), &self.session.address, &self.route);
        self.last_said = domain.now;
    }

    pub fn await_connects(&mut self, domain: &mut Domain<impl Device>, pending: usize) {
        self.stage = Stage::Establishing(pending);
        if pending == 0 {
            // On iWARP the caller must be the first to send on each queue pair.
            if domain.device.adapters()[self.adapter].is_iwarp {
                self.qps[1..].iter_mut().for_each(|qp| qp.post(domain, Verb::Write(NOWHERE), &[], false));
            }
            self.open(domain);
            self.send_control(domain);
        }
    }
}
