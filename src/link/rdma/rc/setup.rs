//! Making a connection's queue pairs, connecting them, and taking them down.

use super::control::ControlState;
use super::queue_pair::{QueuePair, QueuePairs};
use super::receive_queue::ReceiveQueue;
use super::transfers::{Rail, Rails};
use super::{Connection, Stage};
use crate::base::error::{Result, Status};
use crate::base::settings::LARGEST_FRAGMENT;
use crate::base::wire::digest;
use crate::device::port::Route;
use crate::device::proxy::Mode;
use crate::device::{Device, Partner, QpSpec, Remote, Verb};
use crate::link::rdma::config::{CONTROL_CREDITS, LEAST_FIRST_SHARE};
use crate::link::rdma::iface::{Identity, Iface};
use crate::link::rdma::nic::WorkId;
use crate::link::rdma::queue_spec::{QueueSpec, SMALLEST_FIRST_BUFFER};
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::datagram::{QueueTerms, RailTerms, Terms};
use crate::link::rdma::wire::header::{Header, MOST_QPS, split_tag};
use crate::link::{LANES, PeerIndex};

/// Adapters do not all check that a key is unused when no bytes are named, and some refuse a key of 0.
pub const NOWHERE: Remote = Remote { address: 0, key: 1 };
/// The depths of the send queues. At 384 bytes an entry they fill 32 and 16 KiB, the powers of two that mlx5 rounds up to.
const DEPTHS: [usize; 2] = [85, 42];
const SHALLOWEST: usize = 16;
const MOST_READS: u8 = 16;
/// The receive queue for what a peer sends through its proxy.
const BULK: QueueSpec =
    QueueSpec { is_shared: true, size: LARGEST_FRAGMENT, count: 128, batch: 4, window: 16, initial: 2 };

#[derive(Clone, Copy)]
pub struct RailPlan {
    pub route: Route,
    /// See `RailTerms::to`.
    pub to: [u8; 2],
    pub mtu: u8,
    pub gigabits: u16,
}

pub struct Plan {
    pub epoch: u32,
    pub peer: Identity,
    /// How many queue pairs carry fragments, apart from those for bulk mode. The end that requests chooses.
    pub ordinary: usize,
    pub rails: Vec<RailPlan>,
}

/// An end in bulk mode gets a queue pair of its own to send on, if there is room. This says of each such queue pair
/// whether it is ours.
fn bulk_qps(own: Identity, peer: Identity, ordinary: usize) -> Vec<bool> {
    let ends = if own.id < peer.id { [own, peer] } else { [peer, own] };
    let qps: Vec<_> = ends.iter().filter(|end| end.mode == Mode::Bulk).map(|end| end.id == own.id).collect();
    if ordinary + qps.len() <= MOST_QPS { qps } else { Vec::new() }
}

fn create_qp(
    iface: &mut Iface<impl Device>,
    made: &mut Vec<QueuePair>,
    (peer, port): (PeerIndex, u8),
    queue: Option<QueueSpec>,
    is_bulk: bool,
) -> Result<()> {
    let (domain, is_first) = (&mut iface.domain, made.is_empty());
    let adapter = domain.adapter_of(port);
    let limits = domain.limits(adapter);
    let (deepest, sges) = (limits.queue_depth.min(limits.cq_depth / 16), limits.write_sges.max(limits.read_sges));
    if deepest < SHALLOWEST {
        return Err(Status::System.because(format!("the queues of {} are too short", limits.name)));
    }
    let (least, extra) = if is_first { (LEAST_FIRST_SHARE, CONTROL_CREDITS.into()) } else { (1, 0) };
    let most = queue.map_or(0, |queue| queue.most_for_a_peer().clamp(least, deepest - extra));
    let (send_depth, depth) = (deepest.min(DEPTHS[usize::from(!is_first)]), most + extra);
    let reservation = domain.reserve_completions(adapter, send_depth + depth, !is_bulk && queue.is_some())?;
    let spec = QpSpec { port, cq: reservation.cq, send_depth, sges, receive_depth: depth, is_bulk };
    match domain.making_room(|device| device.create_qp(spec)) {
        Ok(handle) => {
            made.push(QueuePair::new(handle, adapter, WorkId::base(peer, made.len()), reservation, send_depth as u32))
        }
        Err(error) => {
            domain.unreserve(reservation);
            return Err(error);
        }
    }
    let rq = queue.map(|queue| ReceiveQueue::new(domain, adapter, queue, (least, most), extra)).transpose()?;
    made.last_mut().expect("it was just made").rq = rq;
    Ok(())
}

/// Nothing may have been posted on them.
fn discard(iface: &mut Iface<impl Device>, qps: Vec<QueuePair>) {
    for qp in qps {
        iface.domain.device_mut().destroy_qp(qp.handle.qp);
        qp.free(iface);
    }
}

fn add_rail(iface: &mut Iface<impl Device>, terms: &mut Terms, plan: RailPlan, number: u32) -> Result<Rail> {
    let RailPlan { route, to, mtu, gigabits } = plan;
    let (port, gid) = route.source(iface.domain.ports());
    let (gid, lid, service, adapter, mtu) =
        (gid.bytes.octets(), port.lid, port.service, port.adapter, mtu.min(port.mtu));
    let reads = iface.domain.limits(adapter.into()).reads.min(MOST_READS);
    let byte = iface.domain.flush_byte(adapter.into())?;
    terms.rails.push(RailTerms { to, gid, lid, service, number, adapter, mtu, reads, gigabits, flush: byte.place() });
    Ok(Rail::new(route, gigabits, byte.buffer(byte.memory).sge(1)))
}

impl Connection {
    /// Makes the queue pairs. Further rails are left out from the first that cannot be made.
    pub fn create(iface: &mut Iface<impl Device>, peer: PeerIndex, plan: &Plan) -> Result<Self> {
        let (mut qps, port) = (Vec::new(), plan.rails[0].route.port);
        let mut terms = Terms { epoch: plan.epoch, ordinary: plan.ordinary as u8, ..Terms::default() };
        let mut queues: Vec<_> = (0..plan.ordinary).map(|qp| (iface.config.queues.get(qp).copied(), false)).collect();
        let bulk = bulk_qps(iface.own, plan.peer, plan.ordinary);
        queues.extend(bulk.iter().map(|&is_ours| ((!is_ours).then_some(BULK), is_ours)));
        let first =
            (queues.iter().try_for_each(|&(queue, is_bulk)| create_qp(iface, &mut qps, (peer, port), queue, is_bulk)))
                .and_then(|()| add_rail(iface, &mut terms, plan.rails[0], qps[0].handle.number))
                .and_then(|rail| Ok((rail, ControlState::new(iface, qps[0].adapter)?)));
        let (mut rails, control) = match first {
            Ok((rail, control)) => (vec![rail], control),
            Err(error) => {
                discard(iface, qps);
                return Err(error);
            }
        };
        let offer = |qp: &QueuePair| QueueTerms {
            number: qp.handle.number,
            size: qp.rq.as_ref().map_or(0, |rq| rq.size() as u32),
        };
        (terms.queues, terms.bulk_service) =
            (qps.iter().map(offer).collect(), iface.domain.device().bulk_service(port));
        for &rail in &plan.rails[1..] {
            let (made, before) = (&mut qps, queues.len() + rails.len() - 1);
            let outcome = create_qp(iface, made, (peer, rail.route.port), None, false);
            match outcome.and_then(|()| add_rail(iface, &mut terms, rail, made[before].handle.number)) {
                Ok(rail) => rails.push(rail),
                Err(error) => {
                    log::warn!("no further rail: {error}");
                    discard(iface, made.split_off(before));
                    break;
                }
            }
        }
        let (outbound, inbound, unacked, early, liveness) = Default::default();
        let bulk_qp = bulk.iter().position(|&is_ours| is_ours).map(|at| plan.ordinary + at);
        let (qps, rails) = (QueuePairs::new(qps, queues.len()), Rails::new(rails, bulk_qp));
        let (stage, since) = (Stage::Requested, iface.now());
        Ok(Self { stage, since, terms, qps, rails, control, outbound, inbound, unacked, early, liveness })
    }

    /// Whether the queue pairs that were made for our request can accept the peer's, which has crossed it.
    pub fn suits(&self, plan: &Plan) -> bool {
        usize::from(self.terms.ordinary) == plan.ordinary && self.routes().eq(plan.rails.iter().map(|rail| rail.route))
    }

    /// Connects the queue pairs to those in the peer's request, or if `is_caller`, in its acceptance.
    pub fn connect(
        &mut self,
        iface: &mut Iface<impl Device>,
        session: &mut Session,
        (peer, theirs): (Identity, &Terms),
        is_caller: bool,
    ) -> Result<()> {
        if theirs.queues.len() != self.terms.queues.len() || (theirs.queues[0].size as usize) < SMALLEST_FIRST_BUFFER {
            return Err(Status::Protocol.because("it offered queues that do not match ours"));
        }
        let count = theirs.rails.len().min(self.terms.rails.len());
        discard(iface, self.qps.split_off(count));
        self.rails.all.truncate(count);
        self.terms.rails.truncate(count);
        for ((rail, ours), theirs) in self.rails.all.iter_mut().zip(&mut self.terms.rails).zip(&theirs.rails) {
            (ours.mtu, ours.reads) = (ours.mtu.min(theirs.mtu), ours.reads.min(theirs.reads));
            rail.meet(theirs, ours.reads);
        }
        // Both ends know the secret, and it differs for each connection.
        let tokens = iface.own.token.iter().zip(peer.token).map(|(ours, theirs)| u64::from(*ours) + u64::from(theirs));
        let secret = digest(tokens.chain([self.terms.epoch.into()]));
        for at in 0..self.qps.iter().count() {
            let (rail, queue) = (self.qps.rail_of(at), theirs.queues.get(at));
            let (mut route, RailTerms { mtu, reads, .. }) = (self.route(rail), self.terms.rails[rail]);
            if rail == 0 && at >= self.terms.ordinary.into() && Some(at) != self.rails.bulk_qp {
                route.to.service = theirs.bulk_service;
            }
            let (qp, device) = (&mut self.qps[at], iface.domain.device_mut());
            qp.their_size = queue.map_or(0, |queue| queue.size as usize).min(LARGEST_FRAGMENT);
            qp.rq.iter_mut().try_for_each(|rq| rq.post(device, qp.handle.qp, qp.id))?;
            let number = queue.map_or(theirs.rails[rail].number, |queue| queue.number);
            // Adapters number their queue pairs alike, so the rail tells the calls on iWARP apart.
            let partner = Partner { route, number, mtu, reads, secret: secret ^ (rail as u64) << 32, is_caller };
            qp.is_connected = device.connect_qp(qp.handle.qp, &partner)?;
        }
        (self.stage, self.since) = (if is_caller { Stage::Establishing } else { Stage::Accepted }, iface.now());
        self.greet_if_connected(iface, session);
        Ok(())
    }

    /// Gives the place of the queue pair that the device calls so, and its rail.
    pub fn find_qp(&self, adapter: usize, number: u32) -> Option<(usize, usize)> {
        let at = self.qps.iter().position(|qp| (qp.adapter, qp.handle.number) == (adapter, number));
        at.filter(|_| self.stage != Stage::Stopped).map(|at| (at, self.qps.rail_of(at)))
    }

    pub fn note_connected(&mut self, iface: &mut Iface<impl Device>, session: &mut Session, qp: usize) {
        self.qps[qp].is_connected = true;
        self.greet_if_connected(iface, session);
    }

    fn greet_if_connected(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) {
        if self.stage == Stage::Establishing && self.qps.iter().all(|qp| qp.is_connected) {
            self.stage = Stage::Greeted;
            // On iWARP the caller must be the first to send on each queue pair.
            if iface.domain.limits(self.adapter()).is_iwarp {
                self.qps.iter_mut().skip(1).for_each(|qp| qp.post(iface, Verb::Write(NOWHERE), &[], true));
            }
            self.greet(iface, session);
        }
    }

    /// Stops the adapter's access to memory, and does nothing else.
    pub fn halt(&self, device: &mut impl Device) {
        self.qps.iter().filter(|_| self.stage != Stage::Stopped).for_each(|qp| device.halt(qp.handle.qp));
    }

    /// Destroys the queue pairs, so that no late write can land, and gives the session back what is unacknowledged.
    /// Returns how many transfers it dropped. The completion queues must be polled before `free`.
    pub fn stop(&mut self, iface: &mut Iface<impl Device>, session: &mut Session) -> usize {
        self.halt(iface.domain.device_mut());
        self.qps.iter().for_each(|qp| iface.domain.device_mut().destroy_qp(qp.handle.qp));
        let (was_open, adapter) = (self.is_open(), self.adapter());
        self.stage = Stage::Stopped;
        self.control.fall_silent();
        let in_buffers = self.unacked.iter().flatten().filter_map(|(_, buffer)| Header::read(buffer.memory));
        // An old record can have a new fragment's 16-bit number, so the ring comes last, with its newest first.
        for (header, data) in in_buffers.chain(self.outbound.stop()) {
            let (lane, tag) = split_tag(header.tag());
            session.adopt(&mut iface.retained, lane, header.sequence(), tag, data);
        }
        if !LANES.into_iter().all(|lane| session.has_all_copies(lane)) {
            let fault = Status::Protocol.because("it gave back room in its ring that it had not acknowledged");
            iface.agenda.fail(session.peer(), fault);
            session.abandon(&mut iface.retained, &mut iface.inbox);
        }
        LANES.into_iter().filter(|_| was_open).for_each(|lane| session.rewind(lane, 0));
        let buffers = self.unacked.iter_mut().flat_map(|lane| lane.drain(..));
        buffers.for_each(|(_, buffer)| iface.domain.give_back_send_buffer(adapter, buffer));
        iface.rings.remove(session.peer());
        self.drop_transfers(iface)
    }

    /// Frees the memory of a connection that has stopped. None of its messages may be in the host's hands.
    pub fn free(self, iface: &mut Iface<impl Device>, peer: PeerIndex) {
        iface.inbox.move_to_heap(peer);
        self.control.free(iface, self.qps[0].adapter);
        [self.outbound.into_chunk(), self.inbound.into_chunk()]
            .into_iter()
            .flatten()
            .for_each(|chunk| iface.domain.unpin(chunk));
        self.qps.into_all().for_each(|qp| qp.free(iface));
    }
}
