//! Taking fragments in from the ring and the queues, putting them in order, and freeing their room.
//!
//! Nothing here needs the host, so acknowledgements and one-sided requests get through while its messages wait.

use super::{Connection, Stage};
use crate::base::error::Status;
use crate::base::span::Span;
use crate::device::{Completion, Device, Failure};
use crate::link::rdma::agenda::{Chore, Fault};
use crate::link::rdma::eager_ring::{self, Reader};
use crate::link::rdma::iface::Iface;
use crate::link::rdma::inbox::{Arrival, Location};
use crate::link::rdma::nic::WorkId;
use crate::link::rdma::session::{Reception, Session};
use crate::link::rdma::wire::header::{
    BUNDLE, CONTROL, Control, Header, PART, PART_HEADER_BYTES, Part, Position, RingPosition, split_tag,
};
use crate::link::{Fragment, Lane, TAGS};
use std::collections::BTreeMap;

/// A fragment, or a part of one if its tag says so, where it has landed.
#[derive(Clone, Copy)]
struct Landed {
    part: Part,
    data: Span,
    location: Location,
}

/// What has overtaken earlier fragments, which went to the ring or to another queue pair.
#[derive(Default)]
pub struct Early {
    /// The key is the lane, the fragment's distance from that lane's base, and the offset.
    landed: BTreeMap<(usize, u32, u32), Landed>,
    bases: [u32; 2],
}

impl Early {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.landed.is_empty()
    }

    fn first(&self, lane: Lane) -> Option<(usize, u32, u32)> {
        self.landed.range((lane as usize, 0, 0)..(lane as usize + 1, 0, 0)).next().map(|(key, _)| *key)
    }

    /// Gives what was there under the same number and offset.
    fn insert(&mut self, session: &Session, lane: Lane, landed: Landed) -> Option<Landed> {
        if self.first(lane).is_none() {
            self.bases[lane as usize] = session.expected(lane).number;
        }
        let Position { number, offset } = landed.part.start;
        self.landed.insert((lane as usize, number.wrapping_sub(self.bases[lane as usize]), offset), landed)
    }
}

impl Connection {
    /// Counts a whole message whose turn has come, and that leaves nothing else to do. Any other is left untouched.
    #[inline(always)]
    pub fn absorb_if_plain(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, header: Header) -> bool {
        let is_plain = usize::from(header.tag()) < TAGS
            && self.early.is_empty()
            && !self.control.owes_ack()
            && session.take_if_plain(header.sequence(), header.ack());
        if is_plain {
            self.take_grant(header.grant().qp(), header.grant().count());
            if !self.unacked[Lane::Messages as usize].is_empty() {
                self.free_acknowledged(iface, session, Lane::Messages);
            }
        }
        is_plain
    }

    #[inline(always)]
    fn absorb(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        header: Header,
        data: Span,
        location: Location,
    ) {
        if self.absorb_if_plain(iface, session, header) {
            let fragment = Fragment { peer: session.peer(), tag: header.tag(), data };
            iface.inbox.push(Lane::Messages, Arrival { fragment, location });
        } else {
            self.absorb_in_general(iface, session, header, data, location);
        }
    }

    #[inline(never)]
    pub fn absorb_record(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        (header, data, at): (Header, Span, RingPosition),
    ) {
        if usize::from(header.tag()) < TAGS {
            self.absorb(iface, session, header, data, Location::Ring(at));
        } else {
            self.reject(iface, session, data.len(), Location::Ring(at));
        }
    }

    #[inline(never)]
    fn absorb_in_general(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        header: Header,
        data: Span,
        location: Location,
    ) {
        let (lane, tag) = (split_tag(header.tag()).0, header.tag());
        self.take_ack(iface, session, lane, header.ack());
        self.take_grant(header.grant().qp(), header.grant().count());
        let ([offset, total], data) = match data.read::<PART_HEADER_BYTES>() {
            _ if tag & PART == 0 => ([0, data.len() as u32], data),
            Some(bytes) => (zerocopy::transmute!(bytes), data.skip(PART_HEADER_BYTES)),
            None => return self.reject(iface, session, data.len(), location),
        };
        let start = Position { number: session.number_of(lane, header.sequence()), offset };
        let landed = Landed { part: Part { start, total, tag }, data, location };
        if !self.deliver(iface, session, landed)
            && let Some(twin) = self.early.insert(session, lane, landed)
        {
            self.reject(iface, session, twin.data.len(), twin.location);
        }
        while let Some(key) = self.early.first(lane)
            && self.deliver(iface, session, self.early.landed[&key])
        {
            self.early.landed.remove(&key);
        }
        self.review_ack(session);
        self.send_control(iface, session);
    }

    /// Hands the bytes to the session. Returns `false` if it is too early for them.
    fn deliver(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, landed: Landed) -> bool {
        let Landed { part, data, location } = landed;
        let reception = match location {
            Location::Buffer { qp, index } if data.len() != part.total as usize || part.start.offset != 0 => {
                let copy = |room: Span, skip| _ = room.append(data.skip(skip));
                session.take_part(&mut iface.inbox, (part, data.len()), copy, |entry| Location::Assembled {
                    qp,
                    index,
                    entry,
                })
            }
            _ => session.take_whole(&mut iface.inbox, part, data, location),
        };
        match reception {
            Reception::Queued | Reception::Early => {}
            Reception::Copied | Reception::Repeated => self.release(iface, session, None, data.len(), location),
            Reception::Malformed => self.reject(iface, session, data.len(), location),
        }
        reception != Reception::Early
    }

    #[cold]
    fn reject(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, len: usize, location: Location) {
        iface.agenda.fail(session.peer(), Status::Protocol.because("it sent a malformed or repeated fragment"));
        self.release(iface, session, None, len, location);
    }

    /// Frees the room of a fragment, which has been through this lane of the inbox if there is one.
    #[inline(always)]
    pub fn release(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        lane: Option<Lane>,
        len: usize,
        location: Location,
    ) {
        match location {
            Location::Ring(at) if self.inbound.release(at, len) => {
                self.control.request();
                self.send_control(iface, session);
            }
            Location::Ring(_) | Location::Bundle => {}
            _ => self.release_buffer(iface, session, lane, location),
        }
    }

    #[inline(never)]
    fn release_buffer(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        lane: Option<Lane>,
        location: Location,
    ) {
        if let Location::Heap(entry) | Location::Assembled { entry, .. } = location {
            iface.inbox.discard(entry);
        }
        let (Location::Buffer { qp, index } | Location::Assembled { qp, index, .. }) = location else { return };
        let rq = self.qps[qp.into()].rq.as_mut().expect("the fragment came through it");
        // Any other buffer may be the only one that messages have left for one-sided requests.
        if lane == Some(Lane::Messages) && rq.is_hoarding(&mut iface.domain, iface.counters.connections as usize) {
            rq.give_up(&mut iface.domain, index);
        } else {
            rq.release(index);
        }
        self.review_credits(qp.into());
        self.send_control(iface, session);
    }

    pub fn poll_ring(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        let Some(at) = iface.rings.iter().position(|reader| reader.peer == session.peer()) else { return };
        while let Some(record) = Reader::take(&mut iface.rings[at]) {
            self.absorb_record(iface, session, record);
        }
    }

    pub fn take_completion(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, completion: &Completion) {
        let (id, peer) = (WorkId(completion.id), session.peer());
        match completion.failure {
            _ if self.stage == Stage::Stopped => {}
            Some(failure) => {
                let (error, rail) = (Status::PeerLost.because(failure), self.qps.rail_of(id.qp()));
                iface.agenda.add(Chore::Fault(Fault { peer, error, rail, is_final: failure == Failure::Refused }));
            }
            None if id.is_receive() => {
                iface.counters.receive_completions += 1;
                self.take_received(iface, session, id.qp(), id.number() as u16, completion.len as usize);
            }
            None => {
                iface.counters.send_completions += 1;
                self.qps[id.qp()].complete(iface, id.number());
                self.send_control(iface, session);
                self.finish_transfers(iface, session, id.qp(), id.number());
            }
        }
    }

    fn take_received(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        qp: usize,
        index: u16,
        len: usize,
    ) {
        let rq = self.qps[qp].rq.as_mut().expect("only it has receives");
        let read = Header::read(rq.bytes_of(index, len));
        if let Some(message) =
            read.filter(|(header, _)| qp == 0 && header.tag() == CONTROL).and_then(|(_, data)| Control::read(data))
        {
            rq.repost(index);
            return self.take_control(iface, session, message);
        }
        let Some((header, data)) = read.filter(|_| rq.use_credit()) else {
            let fault = Status::Protocol.because("it sent a damaged fragment, or one without a credit");
            return iface.agenda.fail(session.peer(), fault);
        };
        if header.took_last_credit() {
            rq.double(&mut iface.domain, iface.counters.connections as usize);
            self.review_credits(qp);
        }
        self.absorb(iface, session, header, data, Location::Buffer { qp: qp as u8, index });
        if self.is_open()
            && (header.tag() == BUNDLE || (usize::from(header.tag()) < TAGS && data.len() <= eager_ring::LARGEST))
        {
            self.note_small_arrival(iface, session);
        }
        if self.qps[qp].rq.as_ref().is_some_and(|rq| rq.is_worth_a_message()) {
            self.control.request();
        }
        self.send_control(iface, session);
    }
}
