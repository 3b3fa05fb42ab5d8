//! Datagrams on InfiniBand and RoCE, by an unreliable-datagram queue pair on each port. They need no IP.

use super::bindings::*;
use super::context::{Context, Owned, Wiring};
use super::queues::translate;
use super::{NEEDS_ROUTING_HEADER, Pages, address_vector};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::thread;
use crate::device::options::Options;
use crate::device::port::{Gid, Protocol, Route};
use crate::device::{Completions, LOCAL_WRITE, Sge, Verb, Work};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::thread::JoinHandle;

const QUEUE_KEY: u32 = 0x4652_554c;
/// What the adapter puts before each datagram.
const ROUTING_HEADER: usize = 40;
const RECEIVE_SLOTS: usize = 128;
const SEND_SLOTS: usize = 32;
/// Each may have a thread.
const MOST_LOOK_UPS: usize = 64;

/// The queue pair that a datagram is for, its bytes, and whether it is urgent.
type Letter = (u32, Vec<u8>, bool);

/// On RoCE, making an address handle waits a second for a neighbour that is not there, so a thread does it.
struct LookUp {
    outcome: Receiver<Result<Owned<ibv_ah>>>,
    waiting: Vec<Letter>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for LookUp {
    fn drop(&mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub struct Datagrams {
    qp: Owned<ibv_qp>,
    look_ups: HashMap<Route, LookUp>,
    handles: HashMap<Route, Owned<ibv_ah>>,
    /// Handles that sends may still use, until `sends_done` has reached the count.
    retired: Vec<(usize, Owned<ibv_ah>)>,
    send_cq: Owned<ibv_cq>,
    receive_cq: Owned<ibv_cq>,
    region: Owned<ibv_mr>,
    memory: Pages,
    wiring: Wiring,
    only_urgent_wakes: bool,
    sends_posted: usize,
    sends_done: usize,
    context: Arc<Context>,
}

impl Datagrams {
    pub fn open(context: Arc<Context>, wiring: Wiring, mtu: u8) -> Result<Self> {
        let memory = Pages::map((RECEIVE_SLOTS + SEND_SLOTS) * (ROUTING_HEADER + (128 << mtu)))?;
        let region = context.register(memory.span(), LOCAL_WRITE)?;
        let (send_cq, receive_cq) = (context.create_cq(SEND_SLOTS)?, context.create_cq(RECEIVE_SLOTS)?);
        let (max_send_wr, max_recv_wr) = (SEND_SLOTS as u32, RECEIVE_SLOTS as u32);
        let (qp, _) = context.create_qp(ibv_qp_init_attr {
            send_cq: send_cq.raw(),
            recv_cq: receive_cq.raw(),
            cap: ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 },
            qp_type: IBV_QPT_UD,
            ..Default::default()
        })?;
        let (look_ups, handles, retired, sends_posted, sends_done) = Default::default();
        let mut datagrams = Self {
            qp,
            look_ups,
            handles,
            retired,
            send_cq,
            receive_cq,
            region,
            memory,
            wiring,
            only_urgent_wakes: true,
            sends_posted,
            sends_done,
            context,
        };
        datagrams.start()?;
        Ok(datagrams)
    }

    pub fn service(&self) -> u32 {
        self.qp.number() | if self.wiring.needs_routing_header { NEEDS_ROUTING_HEADER } else { 0 }
    }

    /// After the port's GIDs have moved.
    pub fn forget_neighbours(&mut self) {
        self.retired.extend(self.handles.drain().map(|(_, handle)| (self.sends_posted, handle)));
    }

    fn start(&mut self) -> Result<()> {
        let Wiring { number: port_num, partition_index: pkey_index, .. } = self.wiring;
        let attributes = ibv_qp_attr { port_num, pkey_index, qkey: QUEUE_KEY, ..Default::default() };
        self.context.move_qp(&self.qp, IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY)?;
        self.receive_cq.arm(self.only_urgent_wakes);
        self.post_receives(0..RECEIVE_SLOTS)?;
        self.context.move_qp(&self.qp, IBV_QPS_RTR, attributes, 0)?;
        self.context.move_qp(&self.qp, IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN)
    }

    /// The queue pair keeps its number. Only an error is worth this, as Intel's adapters never come back from a reset.
    fn restart(&mut self) {
        let reset = self.context.move_qp(&self.qp, IBV_QPS_RESET, ibv_qp_attr::default(), 0);
        for cq in [&self.send_cq, &self.receive_cq] {
            while !polled(cq).is_empty() {}
        }
        self.sends_done = self.sends_posted;
        if let Err(error) = reset.and_then(|()| self.start()) {
            log::warn!("a port takes no more datagrams: {error}");
        }
    }

    fn slot(&self, slot: usize) -> Span {
        let size = self.memory.span().len() / (RECEIVE_SLOTS + SEND_SLOTS);
        self.memory.span().skip(slot * size).take(size)
    }

    fn sge(&self, memory: Span) -> Sge {
        // SAFETY: the region is alive.
        Sge::new(memory, unsafe { (*self.region.raw()).lkey })
    }

    fn post_receives(&self, slots: impl Iterator<Item = usize>) -> Result<()> {
        self.qp.post_receives(slots.map(|slot| (slot as u64, self.sge(self.slot(slot)))))
    }

    /// `waker` is written to once a look-up has ended.
    pub fn send(
        &mut self,
        route: &Route,
        from: &Gid,
        options: &Options,
        waker: &Arc<OwnedFd>,
        (bytes, is_urgent): (&[u8], bool),
    ) -> bool {
        let place = route.without_service();
        if let Some(handle) = self.handles.get(&place) {
            return self.post(handle.raw(), route.to.service, bytes, is_urgent);
        }
        let letter = (route.to.service, bytes.to_vec(), is_urgent);
        if let Some(look_up) = self.look_ups.get_mut(&place) {
            look_up
                .waiting
                .extend((!look_up.waiting.contains(&letter) && look_up.waiting.len() < SEND_SLOTS).then_some(letter));
            return true;
        }
        if self.look_ups.len() >= MOST_LOOK_UPS {
            return false;
        }
        let mut vector = address_vector(self.wiring, from, &route.to, options);
        let (context, waker, (sender, outcome)) = (self.context.clone(), waker.clone(), channel());
        let mut create = move || {
            // SAFETY: the domain is open, and the handle is dropped before it.
            let _ = sender.send(unsafe {
                let handle = (context.calls.ibv_create_ah)(context.domain.raw(), &mut vector);
                Owned::new(handle, context.calls.ibv_destroy_ah, "find the neighbour")
            });
            let _ = rustix::io::write(&waker, &1u64.to_ne_bytes());
        };
        let thread = if from.protocol == Protocol::InfiniBand {
            create();
            None
        } else {
            thread::spawn("ferrule-look-up", create).ok()
        };
        self.look_ups.insert(place, LookUp { outcome, waiting: vec![letter], thread });
        true
    }

    fn post(&mut self, ah: *mut ibv_ah, service: u32, bytes: &[u8], is_urgent: bool) -> bool {
        let done = polled(&self.send_cq);
        self.sends_done += done.len();
        self.retired.retain(|&(last_use, _)| last_use > self.sends_done);
        if done.iter().any(|completion| completion.failure.is_some()) {
            self.restart();
        }
        let has_room = self.sends_posted - self.sends_done < SEND_SLOTS;
        if has_room {
            let slot = self.slot(RECEIVE_SLOTS + self.sends_posted % SEND_SLOTS).take(bytes.len());
            slot.append_bytes(bytes);
            let sges = [self.sge(slot)];
            let mut request = translate(Work {
                id: 0,
                verb: if is_urgent { Verb::UrgentSend } else { Verb::Send },
                sges: &sges,
                inline: false,
                signalled: true,
            });
            let remote_qpn = service & (NEEDS_ROUTING_HEADER - 1);
            request.wr.ud = ibv_send_wr__bindgen_ty_2__bindgen_ty_3 { ah, remote_qpn, remote_qkey: QUEUE_KEY };
            match self.qp.post(&mut request) {
                Ok(()) => self.sends_posted += 1,
                Err(_) => self.restart(),
            }
        }
        has_room
    }

    /// Sends what was waiting for look-ups, and hands over what has arrived.
    pub fn attend(&mut self, mut deliver: impl FnMut(Vec<u8>)) {
        let mut found = Vec::new();
        self.look_ups.retain(|&place, look_up| {
            match look_up.outcome.try_recv() {
                Err(TryRecvError::Empty) => return true,
                Err(TryRecvError::Disconnected) => {}
                Ok(Err(error)) => log::debug!("no way to {}: {error}", place.to.gid),
                Ok(Ok(handle)) => found.push((place, handle, std::mem::take(&mut look_up.waiting))),
            }
            false
        });
        for (place, handle, waiting) in found {
            waiting
                .iter()
                .for_each(|(number, bytes, is_urgent)| _ = self.post(handle.raw(), *number, bytes, *is_urgent));
            self.handles.insert(place, handle);
        }
        self.receive_cq.arm(self.only_urgent_wakes);
        // Bounded, as peers can keep sending. What is left came after the arming.
        (0..RECEIVE_SLOTS).take_while(|_| self.receive_some(&mut deliver)).count();
    }

    pub fn arm(&mut self, only_urgent: bool) {
        self.only_urgent_wakes = only_urgent;
        self.receive_cq.arm(only_urgent);
    }

    /// Returns whether there may be more.
    pub fn receive_some(&mut self, mut deliver: impl FnMut(Vec<u8>)) -> bool {
        let arrivals = polled(&self.receive_cq);
        for arrival in arrivals.iter().filter(|arrival| arrival.failure.is_none()) {
            deliver(self.slot(arrival.id as usize).take(arrival.len as usize).skip(ROUTING_HEADER).to_vec());
        }
        let slots = arrivals.iter().map(|arrival| arrival.id as usize);
        if arrivals.iter().any(|arrival| arrival.failure.is_some()) || self.post_receives(slots).is_err() {
            self.restart();
            return false;
        }
        !arrivals.is_empty()
    }
}

fn polled(cq: &Owned<ibv_cq>) -> Completions {
    let mut completions = Completions::new();
    cq.poll(&mut completions);
    completions
}
