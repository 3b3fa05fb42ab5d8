//! All that is held for one peer: a channel for each lane, which is one TCP connection.

use super::call::Call;
use super::inbox::Inbox;
use super::outbox::{Burst, Outbox};
use super::socket::Socket;
use crate::base::error::Error;
use crate::link::address::Address;
use crate::link::peer_table::PeerTable;
use rustix::io::Errno;

#[derive(Default)]
pub enum State {
    #[default]
    Unused,
    Calling(Box<Call>),
    Open(Socket),
    Ended,
}

#[derive(Default)]
pub struct Channel {
    pub state: State,
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub burst: Burst,
    /// Whether the inbox begins with a whole fragment, and so is in its lane's queue and must not be read into.
    pub is_ready: bool,
    /// Whether the socket's input goes unwatched until the host has taken the fragments that wait.
    pub is_paused: bool,
    /// Whether the channel is in the list of those that the next poll flushes.
    pub is_deferred: bool,
    /// Whether the next send waits for the stream that follows it.
    pub expects_stream: bool,
    /// Whether the kernel holds back the last, short segment until the next poll.
    pub is_corked: bool,
    pub has_said_goodbye: bool,
    /// Why nothing more can be written. What has arrived is still read before the channel ends.
    pub fault: Option<Errno>,
}

impl Channel {
    pub fn socket(&self) -> Option<&Socket> {
        if let State::Open(socket) = &self.state { Some(socket) } else { None }
    }

    pub fn takes_sends(&self) -> bool {
        !matches!(self.state, State::Ended) && self.fault.is_none() && !self.has_said_goodbye
    }

    /// Whether more may come from the peer.
    pub fn is_live(&self) -> bool {
        match &self.state {
            State::Unused | State::Ended => false,
            State::Calling(call) => call.has_greeted(),
            State::Open(_) => true,
        }
    }
}

pub enum Life {
    Active,
    /// One channel has ended, with this error unless the peer has finalized. The other may still have fragments.
    Ending(Option<Error>),
    Over,
}

pub struct Peer {
    pub address: Address,
    pub channels: [Channel; 2],
    pub life: Life,
}

/// The peers that have been contacted.
pub type Peers = PeerTable<Peer>;

impl Peers {
    pub fn get_or_insert(&mut self, index: usize, address: &Address) -> &mut Peer {
        let new = || Box::new(Peer { address: address.clone(), channels: Default::default(), life: Life::Active });
        self.slot(index).get_or_insert_with(new)
    }
}
