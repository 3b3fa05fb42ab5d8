//! Making connections, in both directions.

use super::TcpLink;
use super::alarm::Cause;
use super::call::{Call, Progress};
use super::door::Caller;
use super::peer::{Life, State};
use super::socket::Socket;
use super::wire::{Hello, Listing, REFUSAL, WELCOME, banner};
use crate::base::error::{Error, Result, Status};
use crate::link::address::Address;
use crate::link::{Lane, PeerIndex};
use std::net::SocketAddr;
use std::time::Instant;

impl TcpLink {
    pub(super) fn routes_to(&self, peer: &Address) -> Result<Vec<SocketAddr>> {
        let absent = || Status::Unreachable.because("it has no TCP port (see links and tcp_ports on its host)");
        self.routes.to(&Listing::decode(peer.tcp_listing()).ok_or_else(absent)?)
    }

    /// Starts to connect, and does not wait. The service thread does the rest.
    #[cold]
    pub(super) fn call(&mut self, index: PeerIndex, lane: Lane) -> Result<()> {
        let (callee, now) = (&self.peers[index].address, Instant::now());
        let hello = Hello::encode(callee, lane, &self.own.encode());
        let call = Call::new(self.routes_to(callee)?, banner(callee.id), hello, now);
        self.peers[index].channels[lane as usize].state = State::Calling(Box::new(call));
        self.calls.push((index, lane));
        self.advance_call(index, lane, now);
        Ok(())
    }

    /// Returns whether the channel is still connecting.
    pub(super) fn advance_call(&mut self, index: PeerIndex, lane: Lane, now: Instant) -> bool {
        let Some(peer) = self.peers.get_mut(index) else { return false };
        let State::Calling(call) = &mut peer.channels[lane as usize].state else { return false };
        match call.advance((&self.alarm.set, Cause::Call(index, lane).key()), self.config.connect_time, now) {
            Progress::Waiting(until) => {
                self.alarm.ring_by(until);
                self.conclude(index);
                return true;
            }
            Progress::Open(socket, at) => {
                let listing = Listing::decode(peer.address.tcp_listing()).expect("the call was made from it");
                self.routes.note_answer(listing.stack, at.ip());
                self.open_channel(index, lane, socket);
            }
            Progress::Failed(error) => self.end_channel(index, lane, Some(error)),
        }
        false
    }

    /// Answers the oldest caller. If two hellos have crossed, that of the lower id holds.
    pub(super) fn take_call(&mut self, index: PeerIndex, is_welcome: bool) {
        let Some(Caller { socket, lane, address }) = self.callers.pop_front() else { return };
        if !is_welcome || self.peers.get(index).is_some_and(|peer| !matches!(peer.life, Life::Active)) {
            // A caller that misses this calls again.
            let _ = socket.say(&[REFUSAL]);
            return;
        }
        let gives_way = match &self.peers.get_or_insert(index, &address).channels[lane as usize].state {
            State::Unused => true,
            State::Calling(call) => !call.has_greeted() || address.id < self.own.id,
            State::Open(_) | State::Ended => false,
        };
        if gives_way && socket.say(&[WELCOME]).is_ok() {
            self.open_channel(index, lane, socket);
        }
    }

    fn open_channel(&mut self, index: PeerIndex, lane: Lane, socket: Socket) {
        if let Err(errno) = socket.tune(self.config.grace_time) {
            return self.end_channel(index, lane, Some(Error::system("set up a TCP connection", errno)));
        }
        self.peers[index].channels[lane as usize].state = State::Open(socket);
        self.lanes[lane as usize].is_used = true;
        self.counters.tcp_connections_made += 1;
        self.flush(index, lane);
    }
}
