//! Offering an eager ring to a peer that sends small messages often, and taking it back for a busier one.

use super::Connection;
use crate::base::span::Span;
use crate::device::{Device, LOCAL_WRITE, REMOTE_WRITE, Remote, STRICT_ORDER, Sge};
use crate::link::Lane;
use crate::link::rdma::agenda::Chore;
use crate::link::rdma::eager_ring::{self, Memory, Reader, Writer};
use crate::link::rdma::iface::Iface;
use crate::link::rdma::nic::Chunk;
use crate::link::rdma::policy::Usage;
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::header::{Control, ControlFlags, Header, RingPosition};

/// Our end of the peer's ring.
#[derive(Default)]
pub struct Outbound {
    writer: Option<Writer>,
    /// The mirror stays after a recall, as the adapter may still be reading it.
    mirror: Option<Chunk>,
    credits: u16,
    is_polled: bool,
    is_recalled: bool,
    /// Whether the peer polls the ring, and no waiting message would be overtaken.
    may_write: bool,
}

impl Outbound {
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.may_write && len <= eager_ring::LARGEST && self.credits >= eager_ring::units(len)
    }

    /// Builds a record for which `has_room` has found room, and says what to write where.
    #[inline(always)]
    pub fn build(&mut self, header: Header, len: usize, fill: impl FnOnce(Span)) -> (Sge, Remote) {
        self.credits -= eager_ring::units(len);
        self.writer.as_mut().expect("there is room").build(header, len, fill)
    }

    #[inline(always)]
    pub fn add_credits(&mut self, count: u16) {
        self.credits = self.credits.wrapping_add(count);
    }

    pub fn review(&mut self, session: &Session) {
        self.may_write = self.is_polled && self.writer.is_some() && !session.has_waiting(Lane::Messages);
    }

    /// Gives the records that the peer may not have read, newest first.
    pub fn stop(&mut self) -> Vec<(Header, Span)> {
        (self.is_polled, self.may_write) = (false, false);
        self.writer.iter().flat_map(|writer| writer.records(self.credits)).collect()
    }

    pub fn into_chunk(self) -> Option<Chunk> {
        self.mirror
    }

    #[cfg(test)]
    pub fn credits(&self) -> Option<u16> {
        (self.writer.is_some() && !self.is_recalled).then_some(self.credits)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Tenure {
    /// The peer may write to the ring.
    Open,
    /// There is no ring, or we may be asleep, and only a send can wake us.
    #[default]
    Shut,
    Recalled,
    /// The peer has stopped writing, and the memory goes once the host has had what lies in it.
    Returned,
}

/// The ring that the peer writes to.
#[derive(Default)]
pub struct Inbound {
    memory: Option<Memory>,
    chunk: Option<Chunk>,
    tenure: Tenure,
    /// The credits that the peer has yet to be given.
    due: u16,
    /// Small messages that came by a queue since the last look at whether to open a ring.
    small_arrivals: u32,
    usage: Usage,
}

impl Inbound {
    #[inline(always)]
    pub fn take_due(&mut self) -> u16 {
        std::mem::take(&mut self.due)
    }

    /// Frees a record, and returns whether so many credits have gathered that they are worth a message.
    #[inline(always)]
    pub fn release(&mut self, at: RingPosition, len: usize) -> bool {
        self.due += self.memory.map_or(0, |memory| memory.clear(at, len));
        self.due >= eager_ring::WINDOW
    }

    /// Gives what a control message says of the ring.
    pub fn offer(&self) -> (Remote, ControlFlags) {
        let open = self.chunk.as_ref().filter(|_| self.tenure == Tenure::Open);
        open.map_or_else(Default::default, |chunk| (chunk.place(), ControlFlags::RING_OPEN))
    }

    pub fn is_at_rest(&self) -> bool {
        self.tenure != Tenure::Returned
    }

    pub fn into_chunk(self) -> Option<Chunk> {
        self.chunk
    }

    #[cfg(test)]
    pub fn due(&self) -> u16 {
        self.due
    }
}

impl Connection {
    /// Counts a small message that has come by a queue, and opens a ring if there have been enough.
    pub(super) fn note_small_arrival(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        let inbound = &mut self.inbound;
        inbound.small_arrivals += u32::from(inbound.tenure == Tenure::Shut);
        if inbound.small_arrivals < iface.config.ring_threshold {
            return;
        }
        inbound.small_arrivals = 0;
        if inbound.chunk.is_none() {
            if iface.rings.len() >= iface.config.most_rings {
                return iface.agenda.add(Chore::WantsRing(session.peer()));
            }
            // With relaxed ordering, the last bytes of a record could land on its successor one lap later.
            let access = LOCAL_WRITE | REMOTE_WRITE | STRICT_ORDER;
            let Some(chunk) = iface.domain.pin_if_room(self.qps[0].adapter, eager_ring::BYTES, access) else { return };
            iface.rings.add(Reader::new(session.peer(), Memory::of(&chunk)));
            (inbound.memory, inbound.chunk, inbound.due) = (Some(Memory::of(&chunk)), Some(chunk), 0);
        }
        inbound.tenure = Tenure::Open;
        self.control.request();
    }

    /// Has the peer send what it would have written to the ring, as a write wakes nobody.
    pub fn shut_ring(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if self.inbound.tenure == Tenure::Open {
            self.inbound.tenure = Tenure::Shut;
            // A writer that goes on to compute must still answer that it has stopped.
            self.control.raise(ControlFlags::empty());
            self.send_control(iface, session);
        }
    }

    pub fn ring_usage(&mut self) -> &mut Usage {
        &mut self.inbound.usage
    }

    pub fn recall_ring(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if matches!(self.inbound.tenure, Tenure::Open | Tenure::Shut) {
            self.inbound.tenure = Tenure::Recalled;
            self.control.raise(ControlFlags::RING_RECALLED);
            self.send_control(iface, session);
        }
    }

    pub(super) fn free_returned_ring(&mut self, iface: &mut Iface<impl Device>, session: &Session) {
        let is_read = || self.early.is_empty() && !iface.inbox.holds(session.peer(), Lane::Messages);
        if self.inbound.tenure == Tenure::Returned && is_read() {
            let usage = self.inbound.usage;
            let old = std::mem::replace(&mut self.inbound, Inbound { usage, ..Inbound::default() });
            old.chunk.into_iter().for_each(|chunk| iface.domain.unpin(chunk));
        }
    }

    /// Takes what a control message says of either ring.
    pub(super) fn follow_rings(&mut self, iface: &mut Iface<impl Device>, session: &Session, message: &Control) {
        let (flags, outbound) = (message.flags, &mut self.outbound);
        let is_open = flags.contains(ControlFlags::RING_OPEN);
        let was_open = std::mem::replace(&mut outbound.is_polled, is_open);
        // The answer follows our last write on the same queue pair, and so wakes the peer if that write has not.
        if flags.contains(ControlFlags::RING_RECALLED) {
            outbound.is_recalled = true;
            self.control.raise(ControlFlags::RING_RETURNED);
        } else if was_open && !is_open {
            self.control.request();
        } else if is_open && !was_open && (outbound.writer.is_none() || outbound.is_recalled) {
            let pin = || iface.domain.pin_if_room(self.qps[0].adapter, eager_ring::BYTES, LOCAL_WRITE);
            outbound.mirror = outbound.mirror.take().or_else(pin);
            outbound.writer = outbound.mirror.as_ref().map(|mirror| Writer::new(mirror, message.ring));
            (outbound.credits, outbound.is_recalled) = (eager_ring::CREDITS, false);
        }
        outbound.review(session);
        if flags.contains(ControlFlags::RING_RETURNED) && self.inbound.tenure == Tenure::Recalled {
            self.inbound.tenure = Tenure::Returned;
            iface.rings.remove(session.peer());
            self.free_returned_ring(iface, session);
        }
    }
}
