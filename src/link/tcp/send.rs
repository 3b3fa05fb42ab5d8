//! Sending: at once, in batches, or straight from the caller's memory.

use super::TcpLink;
use super::outbox::BATCH_BYTES;
use super::peer::State;
use super::wire::Frame;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::{Destination, Lane, PeerIndex};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use std::time::{Duration, Instant};

/// If the host neither sends nor polls after a burst, the service thread writes the batch within this time.
const LONGEST_DELAY: Duration = Duration::from_millis(1);

impl TcpLink {
    pub(super) fn send_fragment(
        &mut self,
        Destination { peer: index, address, lane }: Destination<'_>,
        tag: u16,
        len: usize,
        fill: impl FnOnce(Span),
    ) -> Result<bool> {
        if let State::Unused = self.peers.get_or_insert(index, address).channels[lane as usize].state {
            self.call(index, lane)?;
        }
        let channel = &mut self.peers[index].channels[lane as usize];
        let expects_stream = std::mem::take(&mut channel.expects_stream);
        // A send to a peer that is ending waits in the backlog, and fails when the end is reported.
        if !channel.takes_sends() || !channel.outbox.has_room_for(len) {
            return Ok(false);
        }
        channel.outbox.push(&mut self.spares, Frame::Fragment { tag, len }, len, fill);
        self.counters.tcp_bytes_sent += len as u64;
        if channel.socket().is_none() || channel.outbox.is_blocked {
            return Ok(true);
        }
        let held_at = if expects_stream { None } else { channel.burst.holds_back(self.polls, self.config.burst_gap) };
        if (expects_stream || held_at.is_some()) && channel.outbox.waiting() < BATCH_BYTES {
            self.defer(index, lane, held_at);
        } else {
            self.flush(index, lane);
            self.peers[index].channels[lane as usize].burst.note_write();
        }
        Ok(true)
    }

    /// See `Messaging::send_stream`.
    pub(super) fn stream(&mut self, index: PeerIndex, tag: u16, data: Span) -> usize {
        let Some(peer) = self.peers.get_mut(index) else { return 0 };
        let channel = &mut peer.channels[Lane::Messages as usize];
        let State::Open(socket) = &channel.state else { return 0 };
        if !channel.takes_sends() || channel.outbox.is_blocked {
            return 0;
        }
        // In a burst, short streams share segments. Longer ones were slower for it.
        let is_short = data.len() <= BATCH_BYTES;
        let held_at = is_short.then(|| channel.burst.holds_back(self.polls, self.config.burst_gap)).flatten();
        if std::mem::replace(&mut channel.is_corked, held_at.is_some()) != channel.is_corked {
            socket.set_corked(channel.is_corked);
        }
        let outcome = channel.outbox.stream(socket, &mut self.spares, tag, data);
        channel.burst.note_write();
        if held_at.is_some() {
            self.defer(index, Lane::Messages, held_at);
        }
        self.after_write(index, Lane::Messages, outcome.err());
        let (accepted, copied) = outcome.unwrap_or_default();
        self.counters.tcp_bytes_sent += accepted as u64;
        self.counters.tcp_bytes_in_place += (accepted - copied) as u64;
        accepted
    }

    /// Leaves the channel's last bytes to the next poll. With `held_at`, the service thread sends them if none comes.
    fn defer(&mut self, index: PeerIndex, lane: Lane, held_at: Option<Instant>) {
        held_at.into_iter().for_each(|now| self.alarm.ring_by(now + LONGEST_DELAY));
        let channel = &mut self.peers[index].channels[lane as usize];
        self.deferred.extend((!std::mem::replace(&mut channel.is_deferred, true)).then_some((index, lane)));
    }

    pub(super) fn flush(&mut self, index: PeerIndex, lane: Lane) {
        let channel = &mut self.peers[index].channels[lane as usize];
        let State::Open(socket) = &channel.state else { return };
        let outcome = channel.outbox.flush(socket, &mut self.spares);
        self.after_write(index, lane, outcome.err());
    }

    pub(super) fn flush_deferred(&mut self) {
        while let Some((index, lane)) = self.deferred.pop() {
            let Some(peer) = self.peers.get_mut(index) else { continue };
            let channel = &mut peer.channels[lane as usize];
            if std::mem::take(&mut channel.is_deferred) && !channel.outbox.is_blocked && channel.outbox.waiting() > 0 {
                self.flush(index, lane);
            }
            let channel = &mut self.peers[index].channels[lane as usize];
            if std::mem::take(&mut channel.is_corked) {
                channel.socket().into_iter().for_each(|socket| socket.set_corked(false));
            }
        }
    }

    fn after_write(&mut self, index: PeerIndex, lane: Lane, error: Option<Errno>) {
        self.counters.tcp_writes += 1;
        match error {
            Some(errno) => self.note_fault(index, lane, errno),
            None if self.peers[index].channels[lane as usize].outbox.is_blocked => {
                self.vigil.note_stall(&mut self.alarm, Instant::now())
            }
            None => {}
        }
        self.update_watch(index, lane);
    }

    /// The channel ends once its reader has come to the end of what has arrived.
    pub(super) fn note_fault(&mut self, index: PeerIndex, lane: Lane, errno: Errno) {
        let channel = &mut self.peers[index].channels[lane as usize];
        channel.fault.get_or_insert(errno);
        channel.outbox.discard(&mut self.spares);
        channel.socket().into_iter().for_each(|socket| socket.shut());
    }

    /// Has the lane's epoll set report what the channel is waiting for.
    pub(super) fn update_watch(&mut self, index: PeerIndex, lane: Lane) {
        let channel = &mut self.peers[index].channels[lane as usize];
        let State::Open(socket) = &mut channel.state else { return };
        let mut events = EventFlags::empty();
        events.set(EventFlags::IN, !channel.is_paused);
        events.set(EventFlags::OUT, channel.outbox.is_blocked);
        if let Err(errno) = socket.watch(&self.alarm.lanes[lane as usize], index as u64, events) {
            // No event will lead to a read. A channel with fragments comes here again when they have been taken.
            self.note_fault(index, lane, errno);
            if !self.peers[index].channels[lane as usize].is_ready {
                self.break_channel(index, lane, errno);
            }
        }
    }
}
