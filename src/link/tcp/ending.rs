//! How channels and peers end, and how this engine leaves.

use super::TcpLink;
use super::peer::{Life, State};
use super::wire::Frame;
use crate::base::error::{Error, Status};
use crate::link::{LANES, Lane, Messaging, Notice, PeerIndex};
use rustix::io::Errno;

/// The limit keeps a peer that sends without end from holding up one call of `leave`.
const MOST_DISCARDED: usize = 4096;

impl TcpLink {
    /// Ends a channel whose stream has ended without a goodbye.
    pub(super) fn break_channel(&mut self, index: PeerIndex, lane: Lane, errno: Errno) {
        let (channel, grace) = (&self.peers[index].channels[lane as usize], self.config.grace_time.as_millis());
        let cause = match channel.fault.unwrap_or(errno) {
            Errno::PIPE | Errno::CONNRESET => "it ended without finalizing, or has given up on this process".into(),
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => {
                format!("its host has not answered over TCP for {grace} ms (see grace_ms)")
            }
            errno => format!("its TCP connection failed: {errno}"),
        };
        // A peer closes a connection when it has read our goodbye.
        self.end_channel(index, lane, (!channel.has_said_goodbye).then(|| Status::PeerLost.because(cause)));
    }

    /// The channel must have no whole fragment left. Without an error, the end is orderly.
    pub(super) fn end_channel(&mut self, index: PeerIndex, lane: Lane, error: Option<Error>) {
        let peer = &mut self.peers[index];
        peer.channels[lane as usize].state = State::Ended;
        match (&peer.life, error) {
            (Life::Active, Some(error)) => {
                peer.channels.iter().filter_map(|channel| channel.socket()).for_each(|socket| socket.shut());
                peer.life = Life::Ending(Some(error));
            }
            // A peer says goodbye only on the connections that it had when it finalized.
            (Life::Active | Life::Ending(_), None) => peer.life = Life::Ending(None),
            _ => {}
        }
        self.conclude(index);
    }

    /// Reports a peer that is ending, once all that it sent has been handed out.
    pub(super) fn conclude(&mut self, index: PeerIndex) {
        let peer = &self.peers[index];
        if let Life::Ending(error) = &peer.life
            && !peer.channels.iter().any(|channel| channel.is_live())
        {
            self.notices.push_back(error.clone().map_or(Notice::Closed(index), |error| Notice::Failed(index, error)));
            self.drop_peer(index);
        }
    }

    /// Closes the peer's connections, and drops its fragments but for those in hand.
    pub(super) fn drop_peer(&mut self, index: PeerIndex) {
        let Some(peer) = self.peers.get_mut(index).filter(|peer| !matches!(peer.life, Life::Over)) else { return };
        peer.life = Life::Over;
        for (channel, arrivals) in std::iter::zip(&mut peer.channels, &mut self.lanes) {
            // A forked child may have a copy of the socket, which would keep it open.
            channel.socket().into_iter().for_each(|socket| socket.shut());
            channel.outbox.discard(&mut self.spares);
            (channel.state, channel.is_ready) = (State::Ended, arrivals.withdraw(index));
        }
        self.forget_if_done(index);
    }

    pub(super) fn forget_if_done(&mut self, index: PeerIndex) {
        if self.peers[index].channels.iter().all(|channel| !channel.is_ready) {
            self.notices.push_back(Notice::Forgotten(index));
        }
    }

    /// Makes every peer see this engine die.
    pub fn shut_all(&self) {
        let channels = self.peers.iter().flat_map(|peer| &peer.channels);
        channels.filter_map(|channel| channel.socket()).for_each(|socket| socket.shut());
    }

    /// See `Lifecycle::leave`.
    pub(super) fn keep_leaving(&mut self) -> bool {
        // No user is left to take messages, and a peer that is leaving too waits for us to read them.
        for _ in 0..MOST_DISCARDED {
            if !self.has_fragment(Lane::Messages) {
                self.look_at_all();
            }
            let Some(_) = self.receive(Lane::Messages) else { break };
            self.release(Lane::Messages);
        }
        (0..self.peers.end()).filter(|&index| !self.take_leave_of(index)).count() == 0
    }

    /// Returns whether the peer's kernel has all that we sent, since closing a socket discards the rest.
    fn take_leave_of(&mut self, index: PeerIndex) -> bool {
        let Some(peer) = self.peers.get(index) else { return true };
        // After a goodbye the peer would refuse the other lane's connection.
        if peer.channels.iter().any(|channel| matches!(channel.state, State::Calling(_))) {
            return false;
        }
        let is_done = LANES.map(|lane| {
            let channel = &mut self.peers[index].channels[lane as usize];
            if channel.socket().is_some() && channel.takes_sends() && channel.outbox.has_room_for(0) {
                channel.outbox.push(&mut self.spares, Frame::Goodbye, 0, drop);
                channel.has_said_goodbye = true;
                self.flush(index, lane);
            }
            let channel = &self.peers[index].channels[lane as usize];
            let has_written_all = channel.has_said_goodbye && channel.outbox.waiting() == 0;
            channel.fault.is_some() || channel.socket().is_none_or(|socket| has_written_all && socket.is_acknowledged())
        });
        is_done == [true; 2]
    }
}
