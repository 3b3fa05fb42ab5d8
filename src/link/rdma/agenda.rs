//! What the carriers leave for the link to do, as they cannot reach other peers or the transport.

use crate::base::error::{Error, Status};
use crate::link::{Notice, PeerIndex};
use std::collections::VecDeque;

/// A queue in which each peer stands at most once.
#[derive(Default)]
pub struct Worklist {
    queue: VecDeque<PeerIndex>,
    is_listed: Vec<bool>,
}

impl Worklist {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn insert(&mut self, peer: PeerIndex) {
        self.is_listed.resize(self.is_listed.len().max(peer + 1), false);
        if !std::mem::replace(&mut self.is_listed[peer], true) {
            self.queue.push_back(peer);
        }
    }

    pub fn pop(&mut self) -> Option<PeerIndex> {
        self.queue.pop_front().inspect(|&peer| self.is_listed[peer] = false)
    }
}

pub struct Fault {
    pub peer: PeerIndex,
    pub error: Error,
    pub rail: usize,
    /// Whether the peer must be given up, and not only its connection.
    pub is_final: bool,
}

pub enum Chore {
    Fault(Fault),
    /// Both ends are ready for the peer's connection to close.
    Close(PeerIndex),
    /// The peer's connection has carried its first control message.
    Opened(PeerIndex),
    /// The peer sends many small messages, and no eager ring is free.
    WantsRing(PeerIndex),
    /// All send buffers are waiting for acknowledgements.
    GatherAcks,
}

#[derive(Default)]
pub struct Agenda {
    /// Set by all that a poll must attend to, so that an idle poll tests one flag.
    is_pressing: bool,
    notices: VecDeque<Notice>,
    chores: VecDeque<Chore>,
    stalled: Worklist,
    /// The peers that have a timer running.
    pub timed: Worklist,
    /// The peers whose messages were dropped for lack of room.
    pub refused: Worklist,
}

impl Agenda {
    #[inline(always)]
    pub fn is_pressing(&self) -> bool {
        self.is_pressing
    }

    /// Has the next poll look at everything.
    pub fn press(&mut self) {
        self.is_pressing = true;
    }

    pub fn relax(&mut self) {
        self.is_pressing = self.notices.len() | self.chores.len() | self.stalled.len() != 0;
    }

    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
        self.press();
    }

    #[inline(always)]
    pub fn notices(&self) -> &VecDeque<Notice> {
        &self.notices
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn add(&mut self, chore: Chore) {
        if !matches!((self.chores.back(), &chore), (Some(Chore::GatherAcks), Chore::GatherAcks)) {
            self.chores.push_back(chore);
        }
        self.press();
    }

    /// The connection is stopped at the end of the next poll, when what had arrived has been taken in.
    #[cold]
    pub fn fail(&mut self, peer: PeerIndex, error: Error) {
        self.add(Chore::Fault(Fault { peer, is_final: error.status() == Status::Protocol, error, rail: 0 }));
    }

    pub fn next_chore(&mut self) -> Option<Chore> {
        self.chores.pop_front()
    }

    /// Drops the chores that concern a connection which has stopped. Gives the fault among them that ends its peer.
    pub fn strike(&mut self, whom: PeerIndex) -> Option<Error> {
        let mut last_word = None;
        self.chores.retain(|chore| match chore {
            Chore::Fault(Fault { peer, error, is_final: true, .. }) if *peer == whom => {
                last_word.get_or_insert_with(|| error.clone());
                false
            }
            Chore::Fault(Fault { peer, .. }) | Chore::Close(peer) | Chore::Opened(peer) | Chore::WantsRing(peer) => {
                *peer != whom
            }
            Chore::GatherAcks => true,
        });
        last_word
    }

    /// Has the peer's carrier try to send again at the end of the next poll.
    pub fn stall(&mut self, peer: PeerIndex) {
        self.stalled.insert(peer);
        self.press();
    }

    pub fn stalled(&mut self) -> &mut Worklist {
        &mut self.stalled
    }

    pub fn has_work(&self) -> bool {
        self.chores.len() | self.stalled.len() | self.timed.len() | self.refused.len() != 0
    }
}
