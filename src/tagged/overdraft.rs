//! Lending credit beyond `unexpected_limit`, so that a program that relies on buffering does not deadlock.
//!
//! A sender without credit announces its message and waits for the receive. We call such a message *starved*. If the
//! receiver is itself waiting for a later message, neither moves. So a receiver that polls without progress asks for
//! the data of starved messages.

use super::unexpected::Body;
use super::wire::{HEADED, Note, Terms};
use super::{Id, Kind, Tagged};
use crate::base::clock::Clock;
use crate::base::settings::{Key, Settings};
use crate::link::Link;
use crate::transport::Transport;
use std::time::Duration;

/// The host counts as stalled once it has polled this often, and for `STALL`, with nothing sent or received.
const POLLS_IN_A_STALL: u32 = 64;
const STALL: Duration = Duration::from_millis(100);
/// While other traffic goes on, the host counts as stalled only if it has received no starved message for this long.
const STALL_BESIDE_TRAFFIC: Duration = Duration::from_secs(1);
/// A wait for a third rank looks the same as a deadlock, so only a stall of this length earns a warning.
const STALL_WORTH_A_LINE: Duration = Duration::from_secs(2);

/// A stretch of polls in which a count has stood still.
#[derive(Clone, Copy, Default)]
struct Standstill {
    count: u64,
    since: Duration,
    polls: u32,
}

impl Standstill {
    /// Counts a poll. Returns for how long `count` has not changed, or zero if there have been too few polls to tell.
    fn note_poll(&mut self, count: u64, now: Duration) -> Duration {
        if self.polls == 0 || self.count != count {
            *self = Self { count, since: now, polls: 0 };
        }
        self.polls = self.polls.saturating_add(1);
        if self.polls >= POLLS_IN_A_STALL { now - self.since } else { Duration::ZERO }
    }
}

pub struct Overdraft {
    /// How many unexpected messages are starved now, and how many starved ones have been received or asked for.
    pub starved: usize,
    served: u64,
    limit: usize,
    /// A limit that the user has set is never passed.
    is_hard: bool,
    in_traffic: Standstill,
    in_serving: Standstill,
    next_attempt: Duration,
    has_warned: bool,
}

impl Overdraft {
    pub fn new(settings: &Settings) -> Self {
        let (limit, is_hard) = (settings.size(Key::UnexpectedLimit), settings.is_chosen(Key::UnexpectedLimit));
        let (starved, served, in_traffic, in_serving, next_attempt, has_warned) = Default::default();
        Self { starved, served, limit, is_hard, in_traffic, in_serving, next_attempt, has_warned }
    }

    pub fn note_served(&mut self) {
        (self.starved, self.served) = (self.starved - 1, self.served + 1);
    }

    /// Gives the length of the stall, if it is time to do something about it.
    fn note_poll(&mut self, traffic: u64, now: Duration) -> Option<Duration> {
        let (silent_for, unserved_for) =
            (self.in_traffic.note_poll(traffic, now), self.in_serving.note_poll(self.served, now));
        let is_due = now >= self.next_attempt && (silent_for >= STALL || unserved_for >= STALL_BESIDE_TRAFFIC);
        is_due.then(|| {
            self.next_attempt = now + STALL;
            unserved_for
        })
    }

    fn warning(&mut self) -> Option<String> {
        let limit = self.limit;
        (!std::mem::replace(&mut self.has_warned, true)).then(|| match self.is_hard {
            true => format!(
                "a receiver is waiting while unexpected_limit ({limit} bytes) holds its senders back; if the job hangs, \
                 raise or unset that limit"
            ),
            false => format!(
                "a receiver is waiting while more than {} MiB of messages that it has not asked for pile up; they are \
                 buffered, so that the job goes on. Set unexpected_limit for a hard limit",
                limit >> 20
            ),
        })
    }
}

impl Tagged {
    /// Whether a host that waits must go on polling now and then, so that a stall is noticed.
    pub fn holds_senders_back(&self) -> bool {
        self.overdraft.starved > 0
    }

    /// This is called for each poll by the host, but not by the service thread. Returns how many messages it asked for.
    #[inline(always)]
    pub fn note_host_poll(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        if self.overdraft.starved == 0 { 0 } else { self.lend_if_stalled(transport) }
    }

    #[inline(never)]
    fn lend_if_stalled(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let activity = self.started + transport.counters.fragments_sent + transport.counters.fragments_received;
        let Some(stall) = self.overdraft.note_poll(activity, transport.now()) else { return 0 };
        let mut asked = self.ask_for_starved_data(transport);
        if self.overdraft.starved > 0 && !self.overdraft.is_hard {
            // The limit grows by a fixed step, so that a flood takes memory only slowly while its receiver waits for
            // another rank.
            self.pool.overdraw(self.overdraft.limit / 4);
            asked += self.ask_for_starved_data(transport);
            transport.events.warnings.extend(self.overdraft.warning());
        } else if asked == 0 && stall >= STALL_WORTH_A_LINE {
            transport.events.warnings.extend(self.overdraft.warning());
        }
        // The service thread prints warnings.
        if !transport.events.warnings.is_empty() {
            transport.link.request_maintenance();
        }
        asked
    }

    /// Asks for the data of as many starved messages as the pool has credit for. Each then counts as an eager message
    /// whose data is still on its way.
    fn ask_for_starved_data(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let before = self.overdraft.starved;
        for (entry, arrival) in &mut self.unexpected.arrivals {
            let Body::Long(terms @ Terms { is_starved: true, .. }, held) = &mut arrival.body else { continue };
            let Terms { len, send, .. } = *terms;
            let flow = self.flows[arrival.source.index()].as_mut().filter(|flow| flow.endpoint == arrival.source);
            if let Some(flow) = flow {
                if !self.pool.cover(&mut flow.share, len) {
                    continue;
                }
                held.reserve_exact(len);
                *terms = Terms { send, ..Terms::whole(len) };
                transport.counters.unexpected_bytes += len as u64;
                let receive = Id::new(Kind::Arrival, entry, arrival.serial);
                transport.send_note(
                    arrival.source,
                    HEADED,
                    Note::Clear { send, receive, until: len, is_last: true }.words(),
                );
            }
            terms.is_starved = false;
            self.overdraft.note_served();
        }
        before - self.overdraft.starved
    }
}
