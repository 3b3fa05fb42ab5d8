//! Lending credit beyond `unexpected_limit`, so that a program that leans on buffering does not deadlock.
//!
//! A sender without credit announces its message and waits for the receive. If the receiver is itself waiting for a
//! later message, neither moves. So a receiver that polls and gets nowhere asks for the data of such messages.

use super::unexpected::Body;
use super::wire::{HEADED, Note, Terms};
use super::{Id, Kind, Tagged};
use crate::base::clock::Clock;
use crate::base::settings::{Key, Settings};
use crate::link::Link;
use crate::transport::Transport;
use std::time::Duration;

/// The host is getting nowhere once it has polled so often, and for so long, with nothing sent or received.
const POLLS_IN_A_STALL: u32 = 64;
const STALL: Duration = Duration::from_millis(100);
/// A wait for a third rank looks the same as a deadlock, so a short one is not worth a line.
const STALL_WORTH_A_LINE: Duration = Duration::from_secs(2);

/// A stretch of polls in which nothing has happened.
#[derive(Clone, Copy)]
struct Lull {
    activity: u64,
    since: Duration,
    polls: u32,
}

pub struct Overdraft {
    /// The unexpected messages whose senders are waiting only for lack of credit.
    pub starved: usize,
    limit: usize,
    /// A limit that the user has set is never passed.
    is_hard: bool,
    lull: Option<Lull>,
    next_attempt: Duration,
    has_warned: bool,
}

impl Overdraft {
    pub fn new(settings: &Settings) -> Self {
        let (limit, is_hard) = (settings.size(Key::UnexpectedLimit), settings.is_chosen(Key::UnexpectedLimit));
        Self { starved: 0, limit, is_hard, lull: None, next_attempt: Duration::ZERO, has_warned: false }
    }

    /// Gives the length of the stall, if it is time to do something about it.
    fn note_poll(&mut self, activity: u64, now: Duration) -> Option<Duration> {
        self.lull.take_if(|lull| lull.activity != activity);
        let lull = self.lull.get_or_insert(Lull { activity, since: now, polls: 0 });
        lull.polls = lull.polls.saturating_add(1);
        let is_due = lull.polls >= POLLS_IN_A_STALL && now >= self.next_attempt.max(lull.since + STALL);
        is_due.then(|| {
            self.next_attempt = now + STALL;
            now - lull.since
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
    /// For each poll by the host itself, not by the service thread. Returns how many messages it has asked for.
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
            // A fixed step, so that a flood at a rank that waits long for another one takes memory slowly.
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

    /// As far as the pool goes. Each such message is from then on an eager one whose data is still on its way.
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
                *terms = Terms::whole(len);
                transport.counters.unexpected_bytes += len as u64;
                let receive = Id::new(Kind::Arrival, entry, arrival.serial);
                transport.send_note(
                    arrival.source,
                    HEADED,
                    Note::Clear { send, receive, until: len, is_last: true }.words(),
                );
            }
            terms.is_starved = false;
            self.overdraft.starved -= 1;
        }
        before - self.overdraft.starved
    }
}
