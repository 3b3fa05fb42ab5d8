//! The link as the service thread sees it: admitting peers, timers, sleeping, and closing.

use super::TcpLink;
use super::alarm::{Alarm, Cause};
use super::peer::{Peer, State};
use crate::base::error::Result;
use crate::base::ticker::TICK;
use crate::link::address::Address;
use crate::link::{LANES, Lane, Lifecycle, LinkCounters, Messaging, Notice, PeerIndex};
use rustix::io::Errno;
use std::time::{Duration, Instant};

/// While the host polls, the service thread looks at one-sided traffic no more often than this.
const SHORTEST_NAP: Duration = Duration::from_millis(1);
/// A host that leaves a full socket behind is noticed after this long, or a few times that.
const FIRST_LOOK_AT_A_STALL: Duration = Duration::from_millis(2);

/// What decides when the service thread looks again, while the host's polls make waking it for each event a waste.
#[derive(Default)]
pub struct Vigil {
    has_seen_one_sided: bool,
    /// When a write last found the kernel's buffer full.
    stalled_at: Option<Instant>,
    next_survey: Option<Instant>,
    has_warned: bool,
}

impl Vigil {
    pub fn note_stall(&mut self, alarm: &mut Alarm, now: Instant) {
        self.stalled_at = Some(now);
        alarm.ring_by(now + FIRST_LOOK_AT_A_STALL);
    }
}

impl TcpLink {
    fn take_cause(&mut self, cause: Cause, now: Instant) {
        match cause {
            Cause::Timer | Cause::Traffic(Lane::Messages) => {}
            Cause::Traffic(Lane::OneSided) => self.vigil.has_seen_one_sided = true,
            Cause::Call(peer, lane) => _ = self.advance_call(peer, lane, now),
            Cause::Door => {
                if let Err(error) = self.door.accept(&self.own, &self.alarm, now)
                    && !std::mem::replace(&mut self.vigil.has_warned, true)
                {
                    self.notices.push_back(Notice::Warning(error.to_string()));
                }
            }
            Cause::Stranger(number) => {
                let Some(caller) = self.door.hear(number, &self.own) else { return };
                self.notices.push_back(Notice::Caller(Box::new(caller.address.clone())));
                self.callers.push_back(caller);
            }
        }
    }
}

impl Lifecycle for TcpLink {
    fn reaches(&mut self, address: &Address) -> Result<bool> {
        let outcome = self.routes_to(address).and_then(|_| self.listen());
        outcome.map(|()| true).map_err(|error| error.within("TCP does not reach it either"))
    }

    fn is_remote(&self, _: &Address) -> bool {
        true
    }

    fn knows(&self, peer: PeerIndex) -> bool {
        self.peers.get(peer).is_some()
    }

    fn describe(&self, index: PeerIndex, _: &Address) -> String {
        let channels = self.peers.get(index).map_or(&[][..], |peer| &peer.channels);
        let far_end = channels.iter().find_map(|channel| channel.socket()?.far_end());
        let mut text = far_end.map_or_else(|| "TCP".into(), |end| format!("TCP to {}", end.ip()));
        for (channel, name) in std::iter::zip(channels, ["messages", "one-sided"]) {
            let (sent, waiting, arrived) = (channel.outbox.accepted, channel.outbox.waiting(), channel.inbox.arrived);
            match channel.state {
                State::Unused | State::Ended => {}
                State::Calling(_) => text += &format!("; {name}: connecting, {waiting} bytes wait"),
                State::Open(_) => {
                    text += &format!("; {name}: {sent} bytes sent, of which {waiting} wait, {arrived} received")
                }
            }
        }
        text
    }

    /// One-sided traffic wakes the peer's service thread by itself.
    fn nudge(&mut self, _: PeerIndex) {}

    fn watch(&mut self, only_urgent: bool) {
        let (rests, now) = (std::mem::take(&mut self.vigil.has_seen_one_sided) && only_urgent, Instant::now());
        self.alarm.set_armed(Lane::Messages, !only_urgent);
        self.alarm.set_armed(Lane::OneSided, !rests);
        if rests {
            self.alarm.ring_by(now + SHORTEST_NAP);
        }
        let is_stalled = |peer: &Peer| peer.channels[Lane::Messages as usize].outbox.is_blocked;
        self.vigil.stalled_at.take_if(|_| !self.peers.iter().any(is_stalled));
        if let Some(since) = self.vigil.stalled_at.filter(|_| only_urgent) {
            self.alarm.ring_by(now + (now - since).clamp(FIRST_LOOK_AT_A_STALL, TICK));
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        LANES.into_iter().for_each(|lane| self.alarm.set_armed(lane, true));
        // An event may have made room, for which the sleeper would wait in vain.
        !self.look_at_all() && self.notices.is_empty() && !LANES.into_iter().any(|lane| self.has_fragment(lane))
    }

    fn give_up(&mut self, peer: PeerIndex, _: &Address) {
        self.drop_peer(peer);
    }

    /// The kernel watches over idle connections, but would resend data to a dead host for a quarter of an hour.
    fn await_peer(&mut self, index: PeerIndex) {
        for lane in LANES {
            let socket = self.peers.get(index).and_then(|peer| peer.channels[lane as usize].socket());
            if socket.is_some_and(|socket| socket.is_silent_for(self.config.grace_time)) {
                self.note_fault(index, lane, Errno::TIMEDOUT);
            }
        }
    }

    fn await_everyone(&mut self, is_waiting: bool) {
        let now = Instant::now();
        if is_waiting && self.vigil.next_survey.is_none_or(|next| now >= next) {
            self.vigil.next_survey = Some(now + self.config.grace_time / 8);
            (0..self.peers.end()).for_each(|index| self.await_peer(index));
        }
    }

    /// The link has a timer of its own, as batches and calls cannot wait for a tick.
    fn needs_maintenance(&self) -> bool {
        false
    }

    fn maintain(&mut self, _: Duration) {
        let (causes, now) = (self.alarm.take_causes(), Instant::now());
        causes.iter().for_each(|&cause| self.take_cause(cause, now));
        if causes.iter().any(|cause| matches!(cause, Cause::Timer)) {
            let mut calls = std::mem::take(&mut self.calls);
            calls.retain(|&(peer, lane)| self.advance_call(peer, lane, now));
            self.calls = calls;
        }
        let due = self.door.run_timers(&self.alarm, self.config.connect_time, now);
        due.into_iter().for_each(|time| self.alarm.ring_by(time));
        self.look_at_all();
    }

    fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.notices.pop_front()?;
        // Until the transport has heard of the end, the entry keeps its sends from starting a new connection.
        if let Notice::Forgotten(peer) = notice {
            self.peers.remove(peer);
        }
        Some(notice)
    }

    fn answer(&mut self, peer: PeerIndex, welcome: Option<&Address>) {
        self.take_call(peer, welcome.is_some());
    }

    fn leave(&mut self) -> bool {
        self.keep_leaving()
    }

    fn counters(&self) -> LinkCounters {
        self.counters
    }
}
