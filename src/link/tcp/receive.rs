//! Polling the sockets, and handing out what has arrived. The peers of a lane take turns.

use super::TcpLink;
use super::alarm::events_of;
use super::inbox::Head;
use super::peer::{Life, State};
use crate::base::error::Status;
use crate::base::span::Span;
use crate::link::{Fragment, LANES, Lane, PeerIndex};
use rustix::event::epoll::EventFlags;
use std::collections::VecDeque;

/// While one peer does all the talking, polls read its socket directly, and only one in so many asks epoll.
const POLLS_PER_LOOK: u64 = 4;

#[derive(Default)]
pub struct Arrivals {
    /// The peers that have a whole fragment. Those in hand are the first one's.
    ready: VecDeque<PeerIndex>,
    is_in_hand: bool,
    /// The peer whose bytes came last, and whether those before were its too.
    speaker: Option<(PeerIndex, bool)>,
    /// Whether the lane has ever had a connection.
    pub is_used: bool,
}

impl Arrivals {
    pub fn has_fragment(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Takes a peer out of the queue, unless its fragment is in hand. Returns whether it is.
    pub fn withdraw(&mut self, peer: PeerIndex) -> bool {
        let is_held = self.holder() == Some(peer);
        self.ready.retain(|&each| each != peer || is_held);
        self.speaker.take_if(|(speaker, _)| *speaker == peer);
        is_held
    }

    fn holder(&self) -> Option<PeerIndex> {
        self.ready.front().copied().filter(|_| self.is_in_hand)
    }
}

impl TcpLink {
    pub(super) fn poll_sockets(&mut self) {
        self.polls += 1;
        self.flush_deferred();
        for lane in LANES {
            let arrivals = &self.lanes[lane as usize];
            match arrivals.speaker {
                _ if !arrivals.is_used => {}
                _ if self.polls.is_multiple_of(POLLS_PER_LOOK) => _ = self.look(lane, false),
                _ if arrivals.has_fragment() => {}
                Some((peer, true)) => self.read(peer, lane),
                _ => _ = self.look(lane, false),
            }
        }
    }

    /// Writes what waits and reads what has come, on every connection. Returns whether any socket had an event.
    pub(super) fn look_at_all(&mut self) -> bool {
        self.flush_deferred();
        LANES.map(|lane| self.lanes[lane as usize].is_used && self.look(lane, true)) != [false; 2]
    }

    /// With `pauses`, a socket whose fragments still wait for the host goes unwatched, or it would wake the service
    /// thread again and again.
    fn look(&mut self, lane: Lane, pauses: bool) -> bool {
        let events = events_of(&self.alarm.lanes[lane as usize]);
        for &(key, flags) in &events {
            let index = key as PeerIndex;
            if flags != EventFlags::IN && self.peers[index].channels[lane as usize].outbox.is_blocked {
                self.flush(index, lane);
            }
            let channel = &mut self.peers[index].channels[lane as usize];
            if flags != EventFlags::OUT && !channel.is_ready {
                self.read(index, lane);
            } else if flags != EventFlags::OUT && pauses {
                channel.is_paused = true;
                self.update_watch(index, lane);
            }
        }
        !events.is_empty()
    }

    /// The channel must not be ready.
    fn read(&mut self, index: PeerIndex, lane: Lane) {
        let channel = &mut self.peers[index].channels[lane as usize];
        let State::Open(socket) = &channel.state else { return };
        match channel.inbox.read(socket, &mut self.spares) {
            Ok(0) => {}
            Ok(_) => {
                let speaker = &mut self.lanes[lane as usize].speaker;
                *speaker = Some((index, speaker.is_some_and(|(last, _)| last == index)));
                self.examine(index, lane);
            }
            Err(errno) => self.break_channel(index, lane, errno),
        }
    }

    /// Acts on what the channel's inbox begins with.
    fn examine(&mut self, index: PeerIndex, lane: Lane) {
        let channel = &mut self.peers[index].channels[lane as usize];
        let head = channel.inbox.head(lane, &mut self.spares);
        channel.is_ready = matches!(head, Head::Fragment);
        match head {
            Head::Fragment => self.lanes[lane as usize].ready.push_back(index),
            Head::Incomplete if std::mem::take(&mut channel.is_paused) => self.update_watch(index, lane),
            Head::Incomplete => {}
            Head::Goodbye => self.end_channel(index, lane, None),
            Head::Damaged => self.end_channel(
                index,
                lane,
                Some(Status::Protocol.because("it sent a fragment with a damaged header")),
            ),
        }
    }

    /// Takes in hand the next fragment of the peer whose turn it is, if it has such a tag.
    pub fn take_next(&mut self, lane: Lane, is_wanted: impl FnOnce(u16) -> bool) -> Option<Fragment> {
        let peer = *self.lanes[lane as usize].ready.front()?;
        let inbox = &mut self.peers[peer].channels[lane as usize].inbox;
        let (tag, data) = inbox.next(lane).filter(|&(tag, _)| is_wanted(tag))?;
        inbox.take(data);
        self.lanes[lane as usize].is_in_hand = true;
        self.counters.tcp_bytes_received += data.len() as u64;
        Some(Fragment { peer, tag, data })
    }

    pub(super) fn has_only_what_is_in_hand(&self, lane: Lane) -> bool {
        let ready = &self.lanes[lane as usize].ready;
        ready.len() == 1 && self.peers[ready[0]].channels[lane as usize].inbox.has_only_what_is_in_hand()
    }

    /// See `Messaging::receive_stream`.
    pub(super) fn read_in_place(&mut self, index: PeerIndex, room: Span) -> usize {
        if self.lanes[Lane::Messages as usize].holder() != Some(index) {
            return 0;
        }
        let channel = &mut self.peers[index].channels[Lane::Messages as usize];
        let State::Open(socket) = &channel.state else { return 0 };
        let outcome = channel.inbox.read_in_place(socket, room);
        let count = outcome.inspect_err(|&errno| self.note_fault(index, Lane::Messages, errno)).unwrap_or(0);
        self.counters.tcp_bytes_received += count as u64;
        self.counters.tcp_bytes_in_place += count as u64;
        count
    }

    pub(super) fn release_fragments(&mut self, lane: Lane) {
        let arrivals = &mut self.lanes[lane as usize];
        let Some(index) = arrivals.holder() else { return };
        arrivals.ready.pop_front();
        arrivals.is_in_hand = false;
        let peer = &mut self.peers[index];
        peer.channels[lane as usize].inbox.release(&mut self.spares);
        if let Life::Over = peer.life {
            peer.channels[lane as usize].is_ready = false;
            self.forget_if_done(index);
        } else {
            self.examine(index, lane);
        }
    }
}
