//! All that the link holds for one peer, and making and destroying its queues.

use super::Site;
use super::control::{CONTROL_CREDITS, ControlState};
use super::datagram::Terms;
use super::inflow::{Buffers, Inflow};
use super::layout::{self, QueueSpec};
use super::line::{Line, Origin, WorkId};
use super::pinned::{Buffer, Chunk, stride};
use super::rails::Rails;
use super::receive::Arrival;
use super::ring;
use super::session::Session;
use super::transfer::Transfers;
use super::watchdog::{KeepAlive, Watchdog};
use super::wire::{Control, MOST_LINES};
use crate::base::error::{Result, Status};
use crate::base::wire::digest;
use crate::device::port::Route;
use crate::device::proxy::Mode;
use crate::device::{Cq, Device, LOCAL_WRITE, Partner, QpSpec, Receiver, Receives};
use crate::link::PeerIndex;
use arrayvec::ArrayVec;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// Line 0's queue, apart from the buffers for control messages.
const URGENT: QueueSpec = QueueSpec { is_shared: false, size: 496, count: 8, batch: 2, window: 4, initial: 1 };
/// At 384 bytes an entry these fill 32 and 16 KiB, as mlx5 rounds a send queue up to a power of two.
const FIRST_LINE_DEPTH: usize = 85;
pub const LINE_DEPTH: usize = 42;
const SHALLOWEST: usize = 16;
pub const MOST_READS: u8 = 16;
/// Each further completion queue is four times the last, so that polling stays short. Providers add an entry and round up.
const FIRST_CQ_DEPTH: usize = 4095;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It has no queues, and waits to hear on which route it is to make them.
    Seeking,
    /// Our request has not been accepted.
    Calling,
    /// So many queue pairs are not yet joined.
    Joining(usize),
    /// Waiting for the caller's first control message.
    Called,
    Open,
    /// One end has finalized, and all that it sent has arrived.
    Parted,
    /// Its queue pairs are stopped. Once they have flushed it seeks again.
    Broken,
    /// They are stopped for good. It is destroyed once they have flushed and the host has had its fragments.
    Halted,
}

pub struct Connection {
    pub peer: PeerIndex,
    pub adapter: usize,
    pub stage: Stage,
    pub lines: ArrayVec<Line, MOST_LINES>,

    /// The last ordinary line, which also carries puts and gets. Bulk lines follow it.
    pub transfer_line: usize,
    /// Ours, for each line and the ring. All are 0 unless the connection is open.
    pub credits: [u16; MOST_LINES + 1],
    /// Counts of fragments, which wrap.
    pub sent: u32,
    pub acked: u32,
    pub received: u32,
    pub ack_sent: u32,
    /// Copies of fragments, each with the `acked` that frees it. Those sent to the ring are in its mirror.
    pub unacked: VecDeque<(u32, Buffer)>,
    pub writer: Option<ring::Writer>,
    /// The peer polls its ring, and nothing waiting would be overtaken.
    pub may_write: bool,

    /// The lines whose due credits are worth a place in the next header.
    pub ripe: u8,
    pub reader: Option<ring::Reader>,
    pub ring_due: u16,
    /// Small messages that came by a queue since the ring was last open.
    pub small_arrivals: u32,
    /// Fragments that overtook others on another line, by their number.
    pub early: BTreeMap<u32, Arrival>,
    pub session: Session,
    pub control: ControlState,
    pub transfers: Transfers,
    pub rails: Rails,
    pub route: Route,
    /// When the stage began, and when its datagram last went.
    pub since: Duration,
    pub last_said: Duration,
    /// What `progress` was when it opened.
    pub opened_at: u32,
    pub terms: Terms,
    pub their_adapter: usize,
    /// When the peer was last known to be alive, and how much had come from it by then.
    pub heard: (Duration, u32),
    /// Until when work above the link counts as waiting for the peer.
    pub awaited_until: Duration,
    /// On iWARP, the request whose completion shows it again.
    pub keep_alive: Option<KeepAlive>,
    pub watchdog: Watchdog,
    cq: Option<(Cq, usize)>,
    memory: Option<Chunk>,
}

impl Connection {
    pub fn new(site: &Site<impl Device>, peer: PeerIndex, route: Route, session: Session) -> Self {
        let (port, _) = route.source(site.device.ports());
        let adapter = usize::from(port.adapter);
        let reads = site.device.adapters()[adapter].reads.min(MOST_READS);
        Self {
            peer,
            adapter,
            stage: Stage::Seeking,
            lines: ArrayVec::new(),
            transfer_line: 0,
            credits: [0; MOST_LINES + 1],
            sent: 0,
            acked: 0,
            received: 0,
            ack_sent: 0,
            unacked: VecDeque::new(),
            writer: None,
            may_write: false,
            ripe: 0,
            reader: None,
            ring_due: 0,
            small_arrivals: 0,
            early: BTreeMap::new(),
            session,
            control: ControlState::default(),
            transfers: Transfers::default(),
            rails: Rails::default(),
            route,
            since: site.now,
            last_said: site.now,
            opened_at: 0,
            terms: Terms { adapter: port.adapter, mtu: port.mtu, reads, ..Terms::default() },
            their_adapter: 0,
            heard: (site.now, 0),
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

    /// Known to both ends, and different for each attempt and each further rail.
    pub fn secret(&self, site: &Site<impl Device>, serial: u32) -> u64 {
        let tokens = site
            .own
            .token
            .iter()
            .zip(self.session.address.token)
            .map(|(ours, theirs)| u64::from(*ours) + u64::from(theirs));
        digest(tokens.chain([self.session.epoch.into(), serial.into()]))
    }

    /// Queues of our own for this peer take at most half of the budget that is left.
    fn plan_queues(&self, site: &mut Site<impl Device>) -> Vec<QueueSpec> {
        let adapter = &site.device.adapters()[self.adapter];
        let mut queues: Vec<_> = site.config.queues.iter().map(|queue| queue.on(adapter)).collect();
        let own_bytes = |queues: &[QueueSpec]| {
            queues.iter().filter(|queue| !queue.is_shared).map(|queue| queue.size * queue.count).sum::<usize>()
        };
        let planned = queues.clone();
        while own_bytes(&queues) > site.room_in_budget() / 2
            && let Some(queue) = queues
                .iter_mut()
                .filter(|queue| !queue.is_shared && queue.count > 1)
                .max_by_key(|queue| queue.size * queue.count)
        {
            *queue = queue.with_count(queue.count / 2);
        }
        if queues != planned {
            log::info!("the budget leaves a peer {}", layout::spell(&queues));
            site.warn_of_cut(&queues);
        }
        queues.insert(0, URGENT);
        queues
    }

    /// An end in bulk mode gets a line of its own to send on, if there is room. This says of each whether it is ours.
    fn bulk_lines(&self, site: &Site<impl Device>) -> Vec<bool> {
        let mut ends = [(&site.own, true), (&self.session.address, false)];
        ends.sort_by_key(|(address, _)| address.id);
        let lines: Vec<_> =
            ends.into_iter().filter(|(address, _)| address.mode == Mode::Bulk).map(|(_, is_ours)| is_ours).collect();
        if self.transfer_line + lines.len() < MOST_LINES { lines } else { Vec::new() }
    }

    /// Whether our largest fragments go through a proxy.
    pub fn sends_in_bulk(&self, site: &Site<impl Device>) -> bool {
        self.terms.bulk_lines > 0 && site.own.mode == Mode::Bulk
    }

    /// After an error, what was made is freed by `destroy`.
    pub fn create_lines(&mut self, site: &mut Site<impl Device>, their_lines: usize) -> Result<()> {
        let (queues, adapter) = (self.plan_queues(site), site.device.adapters()[self.adapter].clone());
        self.transfer_line = queues.len().max(their_lines) - 1;
        let (bulk, first_bulk) = (self.bulk_lines(site), self.transfer_line + 1);
        let (count, largest) = (first_bulk + bulk.len(), queues.len() - 1);
        let mut queues: Vec<_> = (0..count).map(|line| queues.get(line).copied()).collect();
        // Our largest buffers move to the line that the peer sends on through its proxy.
        bulk.iter().position(|&is_ours| !is_ours).into_iter().for_each(|at| queues.swap(largest, first_bulk + at));
        self.terms.bulk_lines = bulk.len() as u8;
        self.terms.bulk_service =
            (adapter.is_iwarp && self.sends_in_bulk(site)).then(|| site.device.bulk_service(self.route.port));
        let deepest = adapter.queue_depth.min(adapter.cq_depth / 16);
        if deepest < SHALLOWEST {
            return Err(Status::System.because(format!("the queues of {} are too short", adapter.name)));
        }
        let send_depth = |line| deepest.min(if line == 0 { FIRST_LINE_DEPTH } else { LINE_DEPTH });
        let extra = |line| if line == 0 { usize::from(CONTROL_CREDITS) } else { 0 };
        let receive_depth = |line: usize| queues[line].as_ref().map_or(0, QueueSpec::most_for_a_peer) + extra(line);
        self.terms.proof = site.proof_on(self.adapter)?;
        let entries = (0..count).map(|line| send_depth(line) + receive_depth(line)).sum();
        let cq = self.cq.insert((site.reserve_completions(self.adapter, entries)?, entries)).0;

        let own_bytes = |line: usize| {
            queues[line].filter(|queue| !queue.is_shared).map_or(0, |queue| stride(queue.size) * receive_depth(line))
        };
        let control_bytes = usize::from(CONTROL_CREDITS) * stride(Control::BYTES);
        let chunk = site.pin(self.adapter, control_bytes + (0..count).map(own_bytes).sum::<usize>(), LOCAL_WRITE)?;
        let chunk = self.memory.insert(chunk);
        self.control.slots = chunk.buffers(Control::BYTES, CONTROL_CREDITS.into()).collect();
        let mut rest = Chunk { memory: chunk.memory.skip(control_bytes), ..*chunk };
        for (line, queue) in queues.iter().enumerate() {
            let receives = match *queue {
                Some(spec) if spec.is_shared => Receives::Shared(site.open_shared_queue(self.adapter, line, spec)?),
                _ => Receives::Own { depth: receive_depth(line) },
            };
            let is_bulk = line >= first_bulk && bulk[line - first_bulk];
            let pieces = if line == self.transfer_line { adapter.write_pieces.max(adapter.read_pieces) } else { 1 };
            let spec = QpSpec { port: self.route.port, cq, send_depth: send_depth(line), pieces, receives, is_bulk };
            let qp = site.making_room(|device| device.create_qp(spec))?;
            let mut inflow = Inflow::default();
            if let Some(queue) = queue {
                (inflow.size, inflow.most, inflow.batch) =
                    (queue.size, queue.most_for_a_peer() as u16, queue.batch as u16);
                if !queue.is_shared {
                    let own = inflow
                        .own
                        .insert(Buffers::new(Receiver::Own(qp.qp), WorkId::base(self.peer, Origin::OwnBuffer, line)));
                    own.extend(rest.buffers(queue.size, receive_depth(line)));
                    rest.memory = rest.memory.skip(own_bytes(line));
                    (inflow.share, inflow.due, inflow.window) = (inflow.most, inflow.most, queue.window as u16);
                }
            }
            site.owners.insert((self.adapter, qp.number), self.peer);
            self.terms.lines.push((qp.number, inflow.size as u32));
            self.lines.push(Line::new(qp, WorkId::base(self.peer, Origin::Send, line), send_depth(line), inflow));
        }
        Ok(())
    }

    /// Returns how many queue pairs the device has yet to join.
    pub fn join(&mut self, site: &mut Site<impl Device>, theirs: &Terms, is_caller: bool) -> Result<usize> {
        let sizes = theirs.lines.iter().map(|&(_, size)| size as usize);
        if theirs.lines.len() != self.lines.len()
            || sizes.clone().next() < Some(URGENT.size)
            || sizes.clone().skip(1).max() < Some(layout::SMALLEST_BUFFER)
        {
            return Err(Status::Protocol.because("it offered queues that do not match ours"));
        }
        (self.terms.mtu, self.terms.reads) = (self.terms.mtu.min(theirs.mtu), self.terms.reads.min(theirs.reads));
        (self.their_adapter, self.transfers.reads_left) = (theirs.adapter.into(), self.terms.reads);
        let (Terms { mtu, reads, .. }, secret) = (&self.terms, self.secret(site, 0));
        let (mtu, reads) = (*mtu, *reads);
        self.transfers.their_proof = theirs.proof;
        self.resume_from(theirs.received)?;
        let their_bulk_line =
            self.bulk_lines(site).iter().position(|&is_ours| !is_ours).map(|at| self.transfer_line + 1 + at);
        let mut pending = 0;
        for (at, (line, &(number, size))) in self.lines.iter_mut().zip(&theirs.lines).enumerate() {
            let mut route = self.route;
            route.to.service = theirs.bulk_service.filter(|_| their_bulk_line == Some(at)).unwrap_or(route.to.service);
            line.their_size = (size as usize).min(crate::base::settings::LARGEST_FRAGMENT);
            line.inflow.own.iter_mut().try_for_each(|own| own.post(&mut site.device))?;
            let partner = Partner { route, number, mtu, reads, secret, is_caller };
            pending += usize::from(!site.device.join(line.qp.qp, &partner)?);
        }
        Ok(pending)
    }

    /// Its queue pairs must have been destroyed, and their completions handled.
    pub fn destroy(mut self, site: &mut Site<impl Device>) -> Session {
        self.rails.free(site);
        for line in 0..self.lines.len() {
            site.owners.remove(&(self.adapter, self.lines[line].qp.number));
            if self.lines[line].inflow.is_shared() {
                site.shared_queue(self.adapter, line).waiters.retain(|&waiter| waiter != self.peer);
                self.narrow(site, line, self.lines[line].inflow.share);
            }
        }
        self.cq.into_iter().for_each(|reservation| site.unreserve_completions(reservation));
        let rings = [self.writer.map(|writer| writer.mirror.chunk), self.reader.map(|reader| reader.memory.chunk)];
        rings.into_iter().chain([self.memory]).flatten().for_each(|chunk| site.unpin(chunk));
        self.session
    }
}

pub struct CompletionQueue {
    pub cq: Cq,
    adapter: usize,
    depth: usize,
    unreserved: usize,
}

impl<D: Device> Site<D> {
    pub fn unreserve_completions(&mut self, (cq, entries): (Cq, usize)) {
        self.cqs.iter_mut().filter(|each| each.cq == cq).for_each(|each| each.unreserved += entries);
    }

    /// Each connection reserves room for all that it can have outstanding, so no completion queue ever overflows.
    pub fn reserve_completions(&mut self, adapter: usize, entries: usize) -> Result<Cq> {
        if let Some(found) = self.cqs.iter_mut().find(|each| each.adapter == adapter && each.unreserved >= entries) {
            found.unreserved -= entries;
            return Ok(found.cq);
        }
        let last = self.cqs.iter().rfind(|each| each.adapter == adapter);
        let depth = last
            .map_or(FIRST_CQ_DEPTH, |last| 4 * (last.depth + 1) - 1)
            .max(entries)
            .min(self.device.adapters()[adapter].cq_depth);
        let cq = self.making_room(|device| device.create_cq(adapter, depth))?;
        self.device.arm(cq, true);
        self.cqs.push(CompletionQueue { cq, adapter, depth, unreserved: depth - entries });
        Ok(cq)
    }
}
