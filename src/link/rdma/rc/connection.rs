//! All that the link holds for one peer, and making and destroying its queues.

use super::control_state::{CONTROL_CREDITS, ControlState};
use super::eager_ring;
use super::queue_pair::{QueuePair, ReceiveQueue};
use super::rail::Rails;
use super::transfer_queue::Transfers;
use super::watchdog::{KeepAlive, Watchdog};
use crate::base::error::{Result, Status};
use crate::base::wire::digest;
use crate::device::port::Route;
use crate::device::proxy::Mode;
use crate::device::{Cq, Device, LOCAL_WRITE, Partner, QpSpec, Receiver, Receives};
use crate::link::PeerIndex;
use crate::link::rdma::inbox::Arrival;
use crate::link::rdma::nic::buffers::{Buffer, Chunk, stride};
use crate::link::rdma::nic::domain::Domain;
use crate::link::rdma::nic::receive_pool::Buffers;
use crate::link::rdma::nic::work_id::{Origin, WorkId};
use crate::link::rdma::queue_spec;
use crate::link::rdma::queue_spec::QueueSpec;
use crate::link::rdma::session::Session;
use crate::link::rdma::wire::datagram::Terms;
use crate::link::rdma::wire::header::{Control, MOST_QPS};
use arrayvec::ArrayVec;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// The receive queue of queue pair 0, apart from its buffers for control messages.
const URGENT: QueueSpec = QueueSpec { is_shared: false, size: 496, count: 8, batch: 2, window: 4, initial: 1 };
/// The depths of the send queues. At 384 bytes an entry they fill 32 and 16 KiB, the powers of two that mlx5 rounds up
/// to.
const FIRST_QP_DEPTH: usize = 85;
pub const QP_DEPTH: usize = 42;
const SHALLOWEST: usize = 16;
pub const MOST_READS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The connection has no queue pairs, and waits to hear on which route it is to make them.
    Resolving,
    /// Our request has been sent, and the peer has not accepted it yet.
    Connecting,
    /// The peer has accepted, and the device has yet to connect this many queue pairs.
    Establishing(usize),
    /// We have accepted the peer's request, and wait for its first control message.
    Accepted,
    Open,
    /// One end has finalized, and all that it sent has arrived.
    Closed,
    /// The queue pairs are stopped. Once they have flushed, the connection resolves a route again.
    Broken,
    /// The queue pairs are stopped for good. The connection is destroyed once they have flushed and the host has had
    /// its fragments.
    Halted,
}

pub struct Connection {
    pub peer: PeerIndex,
    pub adapter: usize,
    pub stage: Stage,
    pub qps: ArrayVec<QueuePair, MOST_QPS>,

    /// The last ordinary queue pair, which also carries puts and gets. Bulk queue pairs follow it.
    pub transfer_qp: usize,
    /// The send credits that we hold, for each queue pair and for the eager ring. All are 0 unless the connection is
    /// open.
    pub credits: [u16; MOST_QPS + 1],
    /// These four count fragments, and wrap.
    pub sent: u32,
    pub acked: u32,
    pub received: u32,
    pub ack_sent: u32,
    /// Copies of fragments, each with the `acked` that frees it. Those sent to the ring are in its mirror.
    pub unacked: VecDeque<(u32, Buffer)>,
    pub writer: Option<eager_ring::Writer>,
    /// Whether a message may go to the peer's eager ring: the peer polls that ring, and no waiting message would be
    /// overtaken.
    pub may_write: bool,

    /// A bit for each queue pair that has enough credits due to be worth a place in the next header.
    pub credits_due: u8,
    pub reader: Option<eager_ring::Reader>,
    pub ring_due: u16,
    /// Small messages that came by a queue since the ring was last open.
    pub small_arrivals: u32,
    /// Fragments that overtook others on another queue pair, by their number.
    pub early: BTreeMap<u32, Arrival>,
    pub session: Session,
    pub control: ControlState,
    pub transfers: Transfers,
    pub rails: Rails,
    pub route: Route,
    /// When the present stage began, and when its datagram was last sent.
    pub since: Duration,
    pub last_said: Duration,
    /// What `progress` gave when the connection opened.
    pub opened_at: u32,
    pub terms: Terms,
    pub their_adapter: usize,
    /// When the peer was last known to be alive, and how much had come from it by then.
    pub heard: (Duration, u32),
    /// Until when work above the link counts as waiting for the peer.
    pub awaited_until: Duration,
    /// On iWARP, the request whose completion will show that the peer is still alive.
    pub keep_alive: Option<KeepAlive>,
    pub watchdog: Watchdog,
    cq: Option<(Cq, usize)>,
    memory: Option<Chunk>,
}

impl Connection {
    pub fn new(domain: &Domain<impl Device>, peer: PeerIndex, route: Route, session: Session) -> Self {
        let (port, _) = route.source(domain.device.ports());
        let adapter = usize::from(port.adapter);
        let reads = domain.device.adapters()[adapter].reads.min(MOST_READS);
        Self {
            peer,
            adapter,
            stage: Stage::Resolving,
            qps: ArrayVec::new(),
            transfer_qp: 0,
            credits: [0; MOST_QPS + 1],
            sent: 0,
            acked: 0,
            received: 0,
            ack_sent: 0,
            unacked: VecDeque::new(),
            writer: None,
            may_write: false,
            credits_due: 0,
            reader: None,
            ring_due: 0,
            small_arrivals: 0,
            early: BTreeMap::new(),
            session,
            control: ControlState::default(),
            transfers: Transfers::default(),
            rails: Rails::default(),
            route,
            since: domain.now,
            last_said: domain.now,
            opened_at: 0,
            terms: Terms { adapter: port.adapter, mtu: port.mtu, reads, ..Terms::default() },
            their_adapter: 0,
            heard: (domain.now, 0),
            awaited_until: Duration::ZERO,
            keep_alive: None,
            watchdog: Watchdog::default(),
            cq: None,
            memory: None,
        }
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.stage, Stage::Broken | Stage::Halted)
    }

    pub fn enter(&mut self, stage: Stage, now: Duration) {
        (self.stage, self.since) = (stage, now);
    }

    /// Gives a secret that both ends know, and that differs for each attempt and each further rail.
    pub fn secret(&self, domain: &Domain<impl Device>, serial: u32) -> u64 {
        let tokens = domain
            .own
            .token
            .iter()
            .zip(self.session.address.token)
            .map(|(ours, theirs)| u64::from(*ours) + u64::from(theirs));
        digest(tokens.chain([self.session.epoch.into(), serial.into()]))
    }

    /// Plans the receive queues for this peer. Those that are not shared take at most half of the budget that is left.
    fn plan_queues(&self, domain: &mut Domain<impl Device>) -> Vec<QueueSpec> {
        let adapter = &domain.device.adapters()[self.adapter];
        let mut queues: Vec<_> = domain.config.queues.iter().map(|queue| queue.on(adapter)).collect();
        let own_bytes = |queues: &[QueueSpec]| {
            queues.iter().filter(|queue| !queue.is_shared).map(|queue| queue.size * queue.count).sum::<usize>()
        };
        let planned = queues.clone();
        while own_bytes(&queues) > domain.room_in_budget() / 2
            && let Some(queue) = queues
                .iter_mut()
                .filter(|queue| !queue.is_shared && queue.count > 1)
                .max_by_key(|queue| queue.size * queue.count)
        {
            *queue = queue.with_count(queue.count / 2);
        }
        if queues != planned {
            log::info!("the budget leaves a peer {}", queue_spec::spell(&queues));
            domain.warn_of_cut(&queues);
        }
        queues.insert(0, URGENT);
        queues
    }

    /// An end in bulk mode gets a queue pair of its own to send on, if there is room. This says of each such queue pair
    /// whether it is ours.
    fn bulk_qps(&self, domain: &Domain<impl Device>) -> Vec<bool> {
        let mut ends = [(&domain.own, true), (&self.session.address, false)];
        ends.sort_by_key(|(address, _)| address.id);
        let qps: Vec<_> =
            ends.into_iter().filter(|(address, _)| address.mode == Mode::Bulk).map(|(_, is_ours)| is_ours).collect();
        if self.transfer_qp + qps.len() < MOST_QPS { qps } else { Vec::new() }
    }

    /// Whether our largest fragments go through a proxy.
    pub fn sends_in_bulk(&self, domain: &Domain<impl Device>) -> bool {
        self.terms.bulk_qps > 0 && domain.own.mode == Mode::Bulk
    }

    /// After an error, what was made is freed by `destroy`.
    pub fn create_qps(&mut self, domain: &mut Domain<impl Device>, their_qps: usize) -> Result<()> {
        let (queues, adapter) = (self.plan_queues(domain), domain.device.adapters()[self.adapter].clone());
        self.transfer_qp = queues.len().max(their_qps) - 1;
        let (bulk, first_bulk) = (self.bulk_qps(domain), self.transfer_qp + 1);
        let (count, largest) = (first_bulk + bulk.len(), queues.len() - 1);
        let mut queues: Vec<_> = (0..count).map(|qp| queues.get(qp).copied()).collect();
        // Our largest buffers move to the queue pair that the peer sends on through its proxy.
        bulk.iter().position(|&is_ours| !is_ours).into_iter().for_each(|at| queues.swap(largest, first_bulk + at));
        self.terms.bulk_qps = bulk.len() as u8;
        self.terms.bulk_service =
            (adapter.is_iwarp && self.sends_in_bulk(domain)).then(|| domain.device.bulk_service(self.route.port));
        let deepest = adapter.queue_depth.min(adapter.cq_depth / 16);
        if deepest < SHALLOWEST {
            return Err(Status::System.because(format!("the queues of {} are too short", adapter.name)));
        }
        let send_depth = |qp| deepest.min(if qp == 0 { FIRST_QP_DEPTH } else { QP_DEPTH });
        let extra = |qp| if qp == 0 { usize::from(CONTROL_CREDITS) } else { 0 };
        let receive_depth = |qp: usize| queues[qp].as_ref().map_or(0, QueueSpec::most_for_a_peer) + extra(qp);
        self.terms.proof = domain.proof_on(self.adapter)?;
        let entries = (0..count).map(|qp| send_depth(qp) + receive_depth(qp)).sum();
        let cq = self.cq.insert((domain.reserve_completions(self.adapter, entries)?, entries)).0;

        let own_bytes = |qp: usize| {
            queues[qp].filter(|queue| !queue.is_shared).map_or(0, |queue| stride(queue.size) * receive_depth(qp))
        };
        let control_bytes = usize::from(CONTROL_CREDITS) * stride(Control::BYTES);
        let chunk = domain.pin(self.adapter, control_bytes + (0..count).map(own_bytes).sum::<usize>(), LOCAL_WRITE)?;
        let chunk = self.memory.insert(chunk);
        self.control.slots = chunk.buffers(Control::BYTES, CONTROL_CREDITS.into()).collect();
        let mut rest = Chunk { memory: chunk.memory.skip(control_bytes), ..*chunk };
        for (qp, queue) in queues.iter().enumerate() {
            let receives = match *queue {
                Some(spec) if spec.is_shared => Receives::Shared(domain.open_shared_queue(self.adapter, qp, spec)?),
                _ => Receives::Own { depth: receive_depth(qp) },
            };
            let is_bulk = qp >= first_bulk && bulk[qp - first_bulk];
            let sges = if qp == self.transfer_qp { adapter.write_sges.max(adapter.read_sges) } else { 1 };
            let spec = QpSpec { port: self.route.port, cq, send_depth: send_depth(qp), sges, receives, is_bulk };
            let handle = domain.making_room(|device| device.create_qp(spec))?;
            let mut rq = ReceiveQueue::default();
            if let Some(queue) = queue {
                (rq.size, rq.most, rq.batch) = (queue.size, queue.most_for_a_peer() as u16, queue.batch as u16);
                if !queue.is_shared {
                    let own = rq
                        .own
                        .insert(Buffers::new(Receiver::Own(handle.qp), WorkId::base(self.peer, Origin::OwnBuffer, qp)));
                    own.extend(rest.buffers(queue.size, receive_depth(qp)));
                    rest.memory = rest.memory.skip(own_bytes(qp));
                    (rq.share, rq.due, rq.window) = (rq.most, rq.most, queue.window as u16);
                }
            }
            domain.owners.insert((self.adapter, handle.number), self.peer);
            self.terms.qps.push((handle.number, rq.size as u32));
            self.qps.push(QueuePair::new(handle, WorkId::base(self.peer, Origin::Send, qp), send_depth(qp), rq));
        }
        Ok(())
    }

    /// Returns how many queue pairs the device has yet to connect.
    pub fn connect(&mut self, domain: &mut Domain<impl Device>, theirs: &Terms, is_caller: bool) -> Result<usize> {
        let sizes = theirs.qps.iter().map(|&(_, size)| size as usize);
        if theirs.qps.len() != self.qps.len()
            || sizes.clone().next() < Some(URGENT.size)
            || sizes.clone().skip(1).max() < Some(queue_spec::SMALLEST_BUFFER)
        {
            return Err(Status::Protocol.because("it offered queues that do not match ours"));
        }
        (self.terms.mtu, self.terms.reads) = (self.terms.mtu.min(theirs.mtu), self.terms.reads.min(theirs.reads));
        (self.their_adapter, self.transfers.reads_left) = (theirs.adapter.into(), self.terms.reads);
        let (Terms { mtu, reads, .. }, secret) = (&self.terms, self.secret(domain, 0));
        let (mtu, reads) = (*mtu, *reads);
        self.transfers.their_proof = theirs.proof;
        self.resume_from(theirs.received)?;
        let their_bulk_qp =
            self.bulk_qps(domain).iter().position(|&is_ours| !is_ours).map(|at| self.transfer_qp + 1 + at);
        let mut pending = 0;
        for (at, (qp, &(number, size))) in self.qps.iter_mut().zip(&theirs.qps).enumerate() {
            let mut route = self.route;
            route.to.service = theirs.bulk_service.filter(|_| their_bulk_qp == Some(at)).unwrap_or(route.to.service);
            qp.their_size = (size as usize).min(crate::base::settings::LARGEST_FRAGMENT);
            qp.rq.own.iter_mut().try_for_each(|own| own.post(&mut domain.device))?;
            let partner = Partner { route, number, mtu, reads, secret, is_caller };
            pending += usize::from(!domain.device.connect_qp(qp.handle.qp, &partner)?);
        }
        Ok(pending)
    }

    /// Frees all that the connection holds. Its queue pairs must have been destroyed, and their completions handled.
    pub fn destroy(mut self, domain: &mut Domain<impl Device>) -> Session {
        self.rails.free(domain);
        for qp in 0..self.qps.len() {
            domain.owners.remove(&(self.adapter, self.qps[qp].handle.number));
            if self.qps[qp].rq.is_shared() {
                domain.shared_queue(self.adapter, qp).waiters.retain(|&waiter| waiter != self.peer);
                self.narrow(domain, qp, self.qps[qp].rq.share);
            }
        }
        self.cq.into_iter().for_each(|reservation| domain.cqs.unreserve(reservation));
        let rings = [self.writer.map(|writer| writer.mirror.chunk), self.reader.map(|reader| reader.memory.chunk)];
        rings.into_iter().chain([self.memory]).flatten().for_each(|chunk| domain.unpin(chunk));
        self.session
    }
}
