//! One rank with thousands of peers: what it holds, and how its times grow. `make bench` prints the figures.

use super::*;
use crate::base::span::Span;
use crate::device::sim::Sim;
use crate::link::LinkCounters;
use crate::link::address::Address;
use crate::link::rdma::{RdmaLink, tests::open};
use crate::transport::{Batch, Endpoint, Transport};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

/// What mlx5 needs for each entry of a send queue with 128 bytes inline, a receive queue and a completion queue.
const ENTRY_BYTES: [usize; 3] = [384, 32, 64];
/// A port's datagram buffers at an MTU of 4096.
const PORT_BYTES: usize = 160 * 4136;
const RANKS_PER_HOST: usize = 32;
const MIB: usize = 1 << 20;

thread_local! {
    static ALLOCATED: Cell<isize> = const { Cell::new(0) };
}

/// It counts as glibc does: in steps of 16 bytes, with a word in front.
struct Counting;

impl Counting {
    fn count(layout: Layout, sign: isize) {
        ALLOCATED.set(ALLOCATED.get() + sign * (layout.size() + 8).next_multiple_of(16).max(32) as isize);
    }
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::count(layout, 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::count(layout, 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        Self::count(layout, -1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Rank {
    transport: Transport<RdmaLink<Sim>, FakeClock>,
    address: Address,
    time: Duration,
}

impl Rank {
    fn new(world: &World, id: usize) -> Self {
        let (link, address) = open(&world.fabric, cases::two_rails(), "grace_ms=86400000", id as u64);
        Self { transport: Transport::new(link, world.clock.clone(), 0), address, time: Duration::ZERO }
    }

    fn timed<T>(&mut self, action: impl FnOnce(&mut Transport<RdmaLink<Sim>, FakeClock>) -> T) -> T {
        let began = Instant::now();
        let outcome = action(&mut self.transport);
        self.time += began.elapsed();
        outcome
    }

    /// Returns how many messages came, each of which it checks.
    fn turn(&mut self) -> usize {
        let id = self.address.id as usize;
        self.timed(|transport| {
            let (mut batch, mut count) = (Batch::default(), 0);
            transport.maintain();
            transport.advance();
            while transport.next_message(&mut batch) {
                let (from, data) = (transport.peers[batch.endpoint.index()].address.id as usize, batch.messages[0]);
                assert!(data.to_vec() == noise::noise(id + 2 * from, data.len()));
                transport.release_messages(1, data.len());
                count += 1;
            }
            count
        })
    }

    fn send(&mut self, to: Endpoint, len: usize) -> bool {
        let id = self.address.id as usize;
        self.timed(|transport| {
            let bytes = noise::noise(transport.peers[to.index()].address.id as usize + 2 * id, len);
            transport.send_now(to, 0, len, false, |room: Span| _ = room.append_bytes(bytes)).unwrap()
        })
    }
}

/// The `connected` hold buffers of the first of the pair until it asks them for an acknowledgement.
fn meet(world: &World, mut pair: [&mut Rank; 2], connected: &mut [Rank], sizes: &[usize]) {
    let (mut endpoints, mut sent, mut received) = ([None; 2], [0; 2], pair[1].turn());
    for round in 0.. {
        if received == 2 * sizes.len() {
            break;
        } else if round % 32 == 31 {
            assert!(round < 1000, "they do not finish: {:?}", pair[1].transport.dump(None));
            connected.iter_mut().for_each(|other| _ = other.turn());
            world.pass(Duration::from_millis(20));
        }
        for side in 0..2 {
            let address = pair[1 - side].address.clone();
            endpoints[side] =
                endpoints[side].or_else(|| pair[side].timed(|transport| transport.add_peer(&address).unwrap()));
            while endpoints[side].zip(sizes.get(sent[side])).is_some_and(|(to, &len)| pair[side].send(to, len)) {
                sent[side] += 1;
            }
            world.drain_fabric();
            received += pair[side].turn();
        }
    }
    // The last acknowledgements.
    for side in [0, 1, 0, 1] {
        world.drain_fabric();
        pair[side].turn();
    }
}

/// What dropping it frees.
fn heap_of(rank: Rank) -> usize {
    let before = ALLOCATED.get();
    drop(rank);
    (before - ALLOCATED.get()) as usize
}

fn queue_bytes(fabric: &Fabric) -> usize {
    let (qps, cqs) = (fabric.qps.iter().filter(|qp| qp.host == 0), fabric.cqs.iter().filter(|cq| cq.host == 0));
    let receive_queues: std::collections::BTreeSet<_> = qps.clone().map(|qp| qp.receives).collect();
    let depths: [Vec<usize>; 3] = [
        qps.map(|qp| qp.spec.send_depth).collect(),
        receive_queues.into_iter().map(|queue| fabric.receive_queues[queue].depth).collect(),
        cqs.map(|cq| cq.depth + 1).collect(),
    ];
    let rounded =
        |(depths, bytes): (Vec<usize>, usize)| depths.into_iter().map(move |depth| (depth * bytes).next_power_of_two());
    2 * PORT_BYTES + depths.into_iter().zip(ENTRY_BYTES).flat_map(rounded).sum::<usize>()
}

/// The bytes that a rank holds after trading with so many peers, its time for that, and for an idle poll.
fn trade_with(count: usize) -> (usize, Duration, Duration) {
    let world = World::new(1, Vec::new());
    let mut hub = Rank::new(&world, count / 2);
    let mut peers: Vec<_> = (0..=count).filter(|&id| id != count / 2).map(|id| Rank::new(&world, id)).collect();
    let sizes = [&[8; 20][..], &[1000, 10_000, 60_000]].concat();
    for at in 0..count {
        let ((earlier, later), connections) = (peers.split_at_mut(at), hub.transport.link.counters().connections);
        meet(&world, [&mut hub, &mut later[0]], &mut earlier[..connections as usize], &sizes);
    }
    let LinkCounters { connections, datagram_peers, .. } = hub.transport.link.counters();
    assert!(connections > 0 && (connections + datagram_peers) as usize == count);
    let polls = |_| {
        let began = Instant::now();
        assert_eq!((0..2000).map(|_| hub.transport.advance()).sum::<usize>(), 0);
        began.elapsed() / 2000
    };
    let (idle_poll, queues) = ((0..50).map(polls).min().unwrap(), queue_bytes(&world.fabric.borrow()));
    let time = hub.time;
    let bytes = queues + heap_of(hub);
    // Taking each off the fabric would take longer than all the rest.
    std::mem::forget(peers);
    (bytes, time, idle_poll)
}

/// For each of so many peers that are added and never contacted.
fn bytes_for_a_stranger(count: usize) -> usize {
    let world = World::new(1, Vec::new());
    let [alone, mut hub] = [0, 1].map(|id| Rank::new(&world, id));
    for host in 1..=count / RANKS_PER_HOST {
        let mut first = Rank::new(&world, host * RANKS_PER_HOST);
        for id in first.address.id..first.address.id + RANKS_PER_HOST as u64 {
            while hub.transport.add_peer(&Address { id, ..first.address.clone() }).unwrap().is_none() {
                [&mut first, &mut hub].into_iter().for_each(|rank| _ = world.drain_fabric() + rank.turn());
                world.pass(Duration::from_millis(1));
            }
        }
    }
    let added = hub.transport.peers.len();
    (heap_of(hub) - heap_of(alone)) / added
}

#[test]
fn thousands_of_peers_fit_in_64_mib() {
    let figures = [1000, if cfg!(debug_assertions) { 2000 } else { 10_000 }].map(|count| (count, trade_with(count)));
    for (count, (bytes, time, idle_poll)) in figures {
        let (mib, each) = (bytes as f64 / MIB as f64, time / count as u32);
        println!("{count} peers: {mib:.1} MiB, {each:.0?} each to connect and trade, {idle_poll:?} an idle poll");
        assert!(bytes <= 64 * MIB);
    }
    let bytes = bytes_for_a_stranger(10_000);
    println!("a peer never contacted: {bytes} bytes");
    assert!(bytes <= 256);
}
