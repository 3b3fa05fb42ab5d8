//! Datagrams on InfiniBand and RoCE, by an unreliable-datagram queue pair on each port. They need no IP.

use super::bindings::*;
use super::context::{Context, Wiring};
use super::handles::Handles;
use super::owned::Owned;
use super::pages::Pages;
use super::queues::{CompletionQueue, QueuePair};
use crate::base::cpu::CACHE_LINE;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::device::port::{Gid, NEEDS_ROUTING_HEADER, Route};
use crate::device::{Completion, LOCAL_WRITE, Sge, Verb, Work};
use arrayvec::ArrayVec;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const QUEUE_KEY: u32 = 0x4652_554c;
/// The adapter puts this many bytes before each datagram.
const ROUTING_HEADER: usize = 40;
const FIRST_RECEIVES: usize = 32;
/// mlx5 adds one entry to a completion queue, and then rounds it up to a power of two.
const MOST_RECEIVES: usize = 2047;
const SEND_SLOTS: u64 = 16;
const SENDS_PER_COMPLETION: u64 = 4;
/// This many datagrams may wait for one address handle.
const MOST_WAITING: usize = 16;

/// A datagram that has been accepted, and waits for its address handle or then for a send slot.
struct Waiting {
    route: Route,
    bytes: Box<[u8]>,
    is_urgent: bool,
}

/// The fields are in the order in which they must be dropped.
pub struct UdPort {
    qp: QueuePair,
    handles: Handles,
    send_cq: CompletionQueue,
    receive_cq: CompletionQueue,
    regions: Vec<(Owned<ibv_mr>, Pages)>,
    /// Each buffer comes with its local key.
    send_buffers: Vec<(Span, u32)>,
    receive_buffers: Vec<(Span, u32)>,
    buffer_size: usize,
    most_receives: usize,
    waiting: VecDeque<Waiting>,
    /// Whether a waiting datagram has its handle, and lacks only a send slot.
    is_backed_up: bool,
    only_urgent_wakes: bool,
    sends_posted: u64,
    sends_done: u64,
    wiring: Wiring,
    context: Arc<Context>,
}

impl UdPort {
    /// The status is `Unreachable` if the adapter has no UD. `waker` is written to when a look-up has ended.
    pub fn open(context: Arc<Context>, wiring: Wiring, mtu: u8, waker: Arc<OwnedFd>) -> Result<Self> {
        let most_receives = MOST_RECEIVES.min(context.deepest_queue());
        let (send_cq, receive_cq) = (context.create_cq(SEND_SLOTS as usize)?, context.create_cq(most_receives)?);
        let qp = context.create_qp(IBV_QPT_UD, [&send_cq, &receive_cq], [SEND_SLOTS as usize, most_receives], 1)?;
        let mut port = Self {
            qp,
            handles: Handles::new(context.clone(), waker),
            send_cq,
            receive_cq,
            regions: Vec::new(),
            send_buffers: Vec::new(),
            receive_buffers: Vec::new(),
            buffer_size: (ROUTING_HEADER + (128 << mtu)).next_multiple_of(CACHE_LINE),
            most_receives,
            waiting: VecDeque::new(),
            is_backed_up: false,
            only_urgent_wakes: true,
            sends_posted: 0,
            sends_done: 0,
            wiring,
            context,
        };
        port.send_buffers = port.pin_buffers(SEND_SLOTS as usize + FIRST_RECEIVES.min(most_receives))?;
        port.receive_buffers = port.send_buffers.split_off(SEND_SLOTS as usize);
        port.start().map(|()| port)
    }

    pub fn service(&self) -> u32 {
        self.qp.number() | if self.wiring.needs_routing_header { NEEDS_ROUTING_HEADER } else { 0 }
    }

    pub fn buffers(&self) -> usize {
        self.receive_buffers.len()
    }

    /// Returns the bytes that it has pinned.
    pub fn add_buffers(&mut self, count: usize) -> usize {
        let (first, count) = (self.buffers(), count.min(self.most_receives - self.buffers()));
        let Some(Ok(buffers)) = (count > 0).then(|| self.pin_buffers(count)) else { return 0 };
        self.receive_buffers.extend(buffers);
        if self.post_receives(first..first + count).is_err() {
            self.restart();
        }
        (count * self.buffer_size).next_multiple_of(rustix::param::page_size())
    }

    fn pin_buffers(&mut self, count: usize) -> Result<Vec<(Span, u32)>> {
        let pages = Pages::map(count * self.buffer_size)?;
        let (memory, region) = (pages.span(), self.context.register(pages.span(), LOCAL_WRITE)?);
        let (key, _) = region.keys();
        self.regions.push((region, pages));
        Ok((0..count).map(|at| (memory.skip(at * self.buffer_size).take(self.buffer_size), key)).collect())
    }

    /// An address handle names a GID by its index, so none is of use once the port's GIDs have moved.
    pub fn forget_neighbours(&mut self) {
        self.handles.retire_all();
    }

    fn start(&mut self) -> Result<()> {
        let Wiring { number: port_num, partition_index: pkey_index, .. } = self.wiring;
        let attributes = ibv_qp_attr { port_num, pkey_index, qkey: QUEUE_KEY, ..Default::default() };
        self.context.move_qp(&self.qp, IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY)?;
        self.arm(self.only_urgent_wakes);
        self.post_receives(0..self.buffers())?;
        self.context.move_qp(&self.qp, IBV_QPS_RTR, attributes, 0)?;
        self.context.move_qp(&self.qp, IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN)
    }

    /// The queue pair keeps its number. Only an error is worth this, as Intel's adapters never come back from a reset.
    #[cold]
    fn restart(&mut self) {
        let reset = self.context.move_qp(&self.qp, IBV_QPS_RESET, ibv_qp_attr::default(), 0);
        for cq in [&self.send_cq, &self.receive_cq] {
            while next_completion(cq).is_some() {}
        }
        self.sends_done = self.sends_posted;
        if let Err(error) = reset.and_then(|()| self.start()) {
            log::warn!("a port takes no more datagrams: {error}");
        }
    }

    fn post_receives(&self, slots: std::ops::Range<usize>) -> Result<()> {
        let buffers = slots.clone().zip(&self.receive_buffers[slots]);
        self.qp.post_receives(buffers.map(|(slot, &(memory, key))| (slot as u64, Sge::new(memory, key))))
    }

    /// See `Device::send_datagram`.
    pub fn send(&mut self, route: &Route, from: &Gid, bytes: &[u8], is_urgent: bool) -> bool {
        if !self.waiting.is_empty() {
            self.send_waiting();
        }
        // A datagram must not overtake one that has been accepted for the same place.
        if self.is_backed_up {
            return false;
        }
        if let Some(has_room) = self.post(route, bytes, is_urgent) {
            return has_room;
        }
        let place = route.without_service();
        let before = || self.waiting.iter().filter(|each| each.route.without_service() == place);
        if before().any(|each| each.route == *route && *each.bytes == *bytes && each.is_urgent == is_urgent) {
            return true;
        }
        if before().count() == MOST_WAITING
            || !self.handles.look_up(place, self.wiring.address_vector(from, &route.to), from.protocol)
        {
            return false;
        }
        self.waiting.push_back(Waiting { route: *route, bytes: bytes.into(), is_urgent });
        self.send_waiting();
        true
    }

    /// Returns whether there was a send slot, or `None` if there is no address handle.
    #[inline(always)]
    fn post(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> Option<bool> {
        let serial = self.sends_posted + 1;
        let signalled = serial.is_multiple_of(SENDS_PER_COMPLETION);
        if signalled || serial - self.sends_done > SEND_SLOTS {
            self.reap_sends();
        }
        let handle = self.handles.use_for(route.without_service(), serial)?;
        if serial - self.sends_done > SEND_SLOTS {
            return Some(false);
        }
        let inline = bytes.len() <= self.qp.largest_inline();
        let (buffer, key) = self.send_buffers[(serial % SEND_SLOTS) as usize];
        let start = if inline {
            bytes.as_ptr()
        } else {
            buffer.append_bytes(bytes);
            buffer.start()
        };
        let sges = [Sge { address: start.expose_provenance() as u64, len: bytes.len() as u32, key }];
        let verb = if is_urgent { Verb::UrgentSend } else { Verb::Send };
        let to = (handle, route.to.service & (NEEDS_ROUTING_HEADER - 1), QUEUE_KEY);
        match self.qp.post(Work { id: serial, verb, sges: &sges, inline, signalled }, Some(to)) {
            Ok(()) => self.sends_posted = serial,
            Err(_) => self.restart(),
        }
        Some(true)
    }

    fn reap_sends(&mut self) {
        while let Some(completion) = next_completion(&self.send_cq) {
            match completion.failure {
                None => self.sends_done = completion.id,
                Some(_) => self.restart(),
            }
        }
        self.handles.release_up_to(self.sends_done);
    }

    /// Posts the datagrams whose look-up has ended. Those for a neighbour that was not found are lost.
    #[cold]
    fn send_waiting(&mut self) {
        if self.handles.take_outcomes() | std::mem::take(&mut self.is_backed_up) {
            let mut waiting = std::mem::take(&mut self.waiting);
            waiting.retain(|Waiting { route, bytes, is_urgent }| {
                self.is_backed_up
                    || match self.post(route, bytes, *is_urgent) {
                        Some(has_room) => {
                            self.is_backed_up = !has_room;
                            !has_room
                        }
                        None => self.handles.is_looking_up(route.without_service()),
                    }
            });
            self.waiting = waiting;
        }
    }

    /// Follows the device's alarm, which may have used up the arming.
    pub fn attend(&mut self) {
        self.arm(self.only_urgent_wakes);
        self.reap_sends();
        self.send_waiting();
    }

    pub fn arm(&mut self, only_urgent: bool) {
        self.only_urgent_wakes = only_urgent;
        self.receive_cq.arm(only_urgent);
        // Whoever sleeps may be waiting for a send slot.
        if !only_urgent {
            self.send_cq.arm(false);
        }
    }

    /// Returns whether it has put a datagram in `into`.
    #[inline(always)]
    pub fn receive(&mut self, into: &mut Vec<u8>) -> bool {
        if !self.waiting.is_empty() {
            self.send_waiting();
        }
        next_completion(&self.receive_cq).is_some_and(|arrival| self.take(arrival, into))
    }

    #[inline(never)]
    fn take(&mut self, Completion { id, failure, len, .. }: Completion, into: &mut Vec<u8>) -> bool {
        let (buffer, key) = self.receive_buffers[id as usize];
        if failure.is_none() {
            into.clear();
            buffer.take(len as usize).skip(ROUTING_HEADER).push_onto(into);
        }
        if failure.is_some() || self.qp.post_receive(id, Sge::new(buffer, key)).is_err() {
            self.restart();
        }
        failure.is_none()
    }
}

#[inline(always)]
fn next_completion(cq: &CompletionQueue) -> Option<Completion> {
    let mut completions = ArrayVec::<_, 1>::new();
    cq.poll(&mut completions);
    completions.pop()
}
