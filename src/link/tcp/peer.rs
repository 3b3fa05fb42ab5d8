//! All that is held for one peer: a channel for each lane, which is one TCP connection.

use super::call::Call;
use super::inbox::Inbox;
use super::outbox::{Burst, Outbox};
use super::socket::Socket;
use crate::base::error::Error;
use crate::link::address::Address;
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

/// The peers that have been contacted, by the transport's index.
#[derive(Default)]
pub struct Peers(Vec<Option<Box<Peer>>>);

impl Peers {
    pub fn get(&self, index: usize) -> Option<&Peer> {
        self.0.get(index)?.as_deref()
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut Peer> {
        self.0.get_mut(index)?.as_deref_mut()
    }

    pub fn get_or_insert(&mut self, index: usize, address: &Address) -> &mut Peer {
        if index >= self.0.len() {
            self.0.resize_with(index + 1, || None);
        }
        let new = || Box::new(Peer { address: address.clone(), channels: Default::default(), life: Life::Active });
        self.0[index].get_or_insert_with(new)
    }

    pub fn remove(&mut self, index: usize) {
        self.0[index] = None;
    }

    /// Every peer's index is below this.
    pub fn end(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.0.iter().filter_map(Option::as_deref)
    }
}

impl std::ops::Index<usize> for Peers {
    type Output = Peer;

    fn index(&self, index: usize) -> &Peer {
        self.get(index).expect("the peer has been contacted")
    }
}

impl std::ops::IndexMut<usize> for Peers {
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        self.get_mut(index).expect("the peer has been contacted")
    }
}
