//! Looking at the completion queues, the eager rings and the datagram queues.

use super::RdmaLink;
use super::agenda::Chore;
use super::eager_ring::{Found, Reader};
use super::iface::Iface;
use super::inbox::Location;
use super::nic::WorkId;
use super::wire::header::RingPosition;
use crate::device::{Completions, Cq, Device};
use crate::link::{Fragment, Lane, Notice, PeerIndex, Polled};

/// So that a flood of datagrams does not keep a poll from returning.
const DATAGRAMS_PER_POLL: usize = 2048;
const POLLS_PER_LOOK_AT_THE_CLOCK: u32 = 4096;

/// Where a message that has skipped its lane lies. It is in hand until `release_single`.
pub struct Receipt {
    peer: PeerIndex,
    len: usize,
    at: RingPosition,
}

impl<D: Device> RdmaLink<D> {
    /// As `Messaging::poll`, with only the commonest cases in its code: nothing has come, or one message to a ring.
    ///
    /// No message may be in hand.
    #[inline(always)]
    pub fn poll_for_single(&mut self) -> Polled<Receipt> {
        let Iface { inbox, agenda, .. } = &self.iface;
        let is_quiet = inbox.len(Lane::Messages) | inbox.len(Lane::OneSided) == 0 && !agenda.is_pressing();
        if is_quiet && !self.poll_receives() && (self.iface.counters.datagram_peers == 0 || !self.poll_datagrams()) {
            match self.iface.rings.find() {
                Found::Nothing => return Polled::Idle,
                Found::Unknown => {}
                Found::Record(reader) => {
                    let Some((header, data, at)) = reader.take() else { return Polled::Idle };
                    let (peer, is_alone) = (reader.peer, !reader.has_record());
                    let Some((connection, session)) = self.peers.connection(peer) else { return Polled::Idle };
                    if is_alone && connection.absorb_if_plain(&mut self.iface, session, header) {
                        self.iface.inbox.set_in_hand(Some(peer));
                        return Polled::Single(
                            Fragment { peer, tag: header.tag(), data },
                            Receipt { peer, len: data.len(), at },
                        );
                    }
                    connection.absorb_record(&mut self.iface, session, (header, data, at));
                }
            }
        }
        if self.poll_for_chores() { Polled::Chores } else { Polled::NoChores }
    }

    #[inline(always)]
    pub fn release_single(&mut self, Receipt { peer, len, at }: Receipt) {
        self.iface.inbox.set_in_hand(None);
        if let Some((connection, session)) = self.peers.connection(peer) {
            connection.release(&mut self.iface, session, None, len, Location::Ring(at));
        }
    }

    #[inline(never)]
    fn poll_for_chores(&mut self) -> bool {
        self.poll_everything();
        !self.iface.agenda.notices().is_empty() || self.iface.inbox.len(Lane::OneSided) > 0
    }

    #[inline(always)]
    pub(super) fn poll_everything(&mut self) {
        if self.iface.agenda.is_pressing() {
            self.poll_all_queues();
        } else {
            self.poll_receives();
        }
        // The rings come after the queues, as a completion must not be seen without the writes before it.
        if self.iface.rings.iter().any(Reader::has_record) {
            self.poll_rings();
        }
        if self.iface.counters.datagram_peers > 0 {
            self.poll_datagrams();
        }
        if self.iface.agenda.is_pressing() {
            self.catch_up();
        }
    }

    #[inline(never)]
    pub(super) fn poll_rings(&mut self) {
        for at in 0..self.iface.rings.len() {
            while let Some(record) = self.iface.rings[at].take() {
                let (connection, session) = self.peers.connection(self.iface.rings[at].peer).expect("the ring is its");
                connection.absorb_record(&mut self.iface, session, record);
            }
        }
    }

    /// Handles the completions of the queues that get receives, and returns whether there were any.
    #[inline(always)]
    fn poll_receives(&mut self) -> bool {
        let mut completions = Completions::new();
        let Some(cq) = self.iface.domain.poll_receives(&mut completions) else { return false };
        self.take_completions_from(cq, &mut completions);
        true
    }

    /// Takes those just polled from `first`, and then polls the other queues, so that none is starved.
    #[inline(never)]
    fn take_completions_from(&mut self, first: Cq, completions: &mut Completions) {
        self.take_completions(first, completions);
        self.poll_queues_but(Some(first));
    }

    #[inline(never)]
    pub(super) fn poll_all_queues(&mut self) {
        self.poll_queues_but(None);
    }

    fn poll_queues_but(&mut self, done: Option<Cq>) {
        let mut completions = Completions::new();
        for at in 0.. {
            let Some(cq) = self.iface.domain.cq(at) else { break };
            if Some(cq) != done {
                self.iface.domain.device_mut().poll(cq, &mut completions);
                self.take_completions(cq, &mut completions);
            }
        }
    }

    /// Goes on until the queue is empty, so that it can be armed without missing anything.
    fn take_completions(&mut self, cq: Cq, completions: &mut Completions) {
        while !completions.is_empty() {
            for completion in completions.iter() {
                if let Some((connection, session)) = self.peers.connection(WorkId(completion.id).peer()) {
                    connection.take_completion(&mut self.iface, session, completion);
                }
            }
            let was_full = completions.is_full();
            completions.clear();
            if was_full {
                self.iface.domain.device_mut().poll(cq, completions);
            }
        }
    }

    /// Does a poll's work for the peers without a connection. Returns whether that has left anything to do.
    #[inline(never)]
    fn poll_datagrams(&mut self) -> bool {
        let (mut bytes, mut count) = (std::mem::take(&mut self.incoming), 0);
        while count < DATAGRAMS_PER_POLL
            && let Some(port) = self.iface.domain.device_mut().next_datagram(&mut bytes)
        {
            self.take_datagram(port, &bytes);
            count += 1;
        }
        self.incoming = bytes;
        if count > 0 || self.iface.agenda.refused.len() > 0 {
            self.make_room_for_datagrams();
        }
        // A lost datagram must not have to wait for the service thread's tick.
        self.timed_polls += u32::from(self.iface.agenda.timed.len() > 0);
        if self.timed_polls >= POLLS_PER_LOOK_AT_THE_CLOCK {
            self.timed_polls = 0;
            self.iface.agenda.notify(Notice::Overdue);
        }
        count > 0 || self.iface.agenda.is_pressing()
    }

    /// Adds buffers to ports that are crowded, and invites one more refused peer once the host has caught up.
    pub(super) fn make_room_for_datagrams(&mut self) {
        let iface = &mut self.iface;
        for port in 0..iface.domain.ports().len() as u8 {
            if self.crowd.wants_more(port, iface.domain.device().datagram_buffers(port)) {
                iface.domain.add_datagram_buffers(port);
            }
        }
        if iface.inbox.heap_bytes() < iface.config.budget / 16
            && let Some(index) = iface.agenda.refused.pop()
        {
            self.peers.get_mut(index).into_iter().for_each(|peer| peer.ud.note_room());
            iface.agenda.stall(index);
        }
    }

    /// Does the work that the carriers have left on the agenda.
    #[inline(never)]
    pub(super) fn catch_up(&mut self) {
        while let Some(chore) = self.iface.agenda.next_chore() {
            match chore {
                Chore::Fault(fault) => self.take_fault(fault),
                Chore::Opened(index) => self.note_opened(index),
                Chore::WantsRing(index) => self.contend_for_ring(index),
                Chore::Close(index) => {
                    self.close_connection(index);
                    self.retire_connection(index);
                }
                Chore::GatherAcks => {
                    for index in self.peers.connected().clone() {
                        self.peers[index]
                            .open()
                            .into_iter()
                            .for_each(|(each, session)| each.ask_for_ack(&mut self.iface, session));
                    }
                }
            }
        }
        for _ in 0..self.iface.agenda.stalled().len() {
            self.iface.agenda.stalled().pop().into_iter().for_each(|index| self.pump(index, false));
        }
        self.iface.agenda.relax();
    }
}
