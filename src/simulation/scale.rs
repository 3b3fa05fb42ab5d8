//! One rank with thousands of peers: what it holds, and how its times grow. `FERRULE_PEERS` sets their number.

use super::rank::Rank;
use super::*;
use crate::link::LinkCounters;
use crate::link::address::Address;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

/// What mlx5 needs for each entry of a send queue with 128 bytes inline, a receive queue and a completion queue.
const ENTRY_BYTES: [usize; 3] = [384, 32, 64];
/// A port's datagram queues, and a buffer at an MTU of 4096. It has 16 of those for sending.
const PORT_BYTES: (usize, usize) = (2048 * (32 + 64), 4136);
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

/// The first rank has a host to itself, and the others fill theirs in turn.
fn rank(world: &World, id: usize) -> Rank {
    let before = world.fabric.borrow().hosts.len().checked_sub(1);
    let beside = before.map(|before| 1 + before - before % RANKS_PER_HOST);
    Rank::new(world, id, Traits { beside, ..cases::two_rails() }, "grace_ms=86400000")
}

/// The `earlier` peers that have connections hold buffers of the hub's until it asks them for an acknowledgement.
fn meet(world: &World, pair: [&mut Rank; 2], earlier: &mut [Rank], sizes: &[usize]) {
    let (mut endpoints, mut sent, mut received) = ([None; 2], [0; 2], 0);
    for round in 0.. {
        if received == 2 * sizes.len() {
            break;
        } else if round % 32 == 31 {
            assert!(round < 1000, "they do not finish: {:?}", pair[1].transport.dump(None));
            earlier.iter_mut().for_each(|other| _ = other.turn());
            world.pass(Duration::from_millis(20));
        }
        for side in 0..2 {
            let address = pair[1 - side].address.clone();
            endpoints[side] = endpoints[side].or_else(|| pair[side].add(&address));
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
    let in_use = || ALLOCATED.get() + crate::base::storage::tests::HELD.get();
    let before = in_use();
    drop(rank);
    (before - in_use()) as usize
}

fn queue_bytes(fabric: &Fabric) -> usize {
    let (qps, cqs) =
        (fabric.qps.iter().filter(|qp| qp.host == 0 && !qp.is_destroyed), fabric.cqs.iter().filter(|cq| cq.host == 0));
    let receive_queues: std::collections::BTreeSet<_> = qps.clone().map(|qp| qp.receives).collect();
    let depths: [Vec<usize>; 3] = [
        qps.map(|qp| qp.spec.send_depth).collect(),
        receive_queues.into_iter().map(|queue| fabric.receive_queues[queue].depth).collect(),
        cqs.map(|cq| cq.depth + 1).collect(),
    ];
    let rounded =
        |(depths, bytes): (Vec<usize>, usize)| depths.into_iter().map(move |depth| (depth * bytes).next_power_of_two());
    let ports: usize =
        fabric.hosts[0].datagram_buffers[..2].iter().map(|count| PORT_BYTES.0 + (16 + count) * PORT_BYTES.1).sum();
    ports + depths.into_iter().zip(ENTRY_BYTES).flat_map(rounded).sum::<usize>()
}

/// The bytes that a rank holds after trading with so many peers, its time for that, and for an idle poll.
fn trade_with(count: usize) -> (usize, Duration, Duration) {
    let world = World::new(1, Vec::new());
    let (mut hub, mut connected) = (rank(&world, count / 2), Vec::new());
    let sizes = [&[8; 20][..], &[1000, 10_000, 60_000]].concat();
    for id in (0..=count).filter(|&id| id != count / 2) {
        let mut peer = rank(&world, id);
        meet(&world, [&mut hub, &mut peer], &mut connected, if id < 1000 { &sizes } else { &sizes[18..21] });
        connected.extend((peer.counters().connections > 0).then_some(peer));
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
    (bytes, time, idle_poll)
}

/// For each of so many peers that are added and never contacted.
fn bytes_for_a_stranger(count: usize) -> usize {
    let world = World::new(1, Vec::new());
    let apart = |id| Rank::new(&world, id, cases::two_rails(), "");
    let [alone, mut hub] = [0, 1].map(apart);
    for host in 1..=count / RANKS_PER_HOST {
        let mut first = apart(host * RANKS_PER_HOST);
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
fn thousands_of_peers_fit_in_96_mib() {
    // The hash tables are as full at 1,750 and at 7,000 peers as they are at 112,000.
    let many = std::env::var("FERRULE_PEERS").map_or(7000, |count| count.parse().unwrap());
    let figures = [1750, many].map(|count| (count, trade_with(count)));
    for (count, (bytes, time, idle_poll)) in figures {
        let (mib, each) = (bytes as f64 / MIB as f64, time / count as u32);
        println!("{count} peers: {mib:.1} MiB, {each:.0?} each to connect and trade, {idle_poll:?} an idle poll");
    }
    let [(few, (least, ..)), (many, (most, ..))] = figures;
    let for_100_000 = least + (most - least) * (100_000 - few) / (many - few);
    assert!(least <= 64 * MIB && for_100_000 <= 96 * MIB, "{for_100_000}");
    let bytes = bytes_for_a_stranger(10_000);
    println!("a peer never contacted: {bytes} bytes");
    assert!(bytes <= 256);
}
