//! Particular stories on the simulated fabric.

use super::*;
use crate::base::error::Status;
use crate::device::sim::PERSONALITIES;
use crate::device::{REMOTE_WRITE, STRICT_ORDER};
use crate::link::LinkCounters;

pub fn world(count: usize, traits: Traits, settings: &str) -> World {
    World::new(1, vec![(traits, settings.into()); count])
}

pub fn two_rails() -> Traits {
    Traits { rails: 2, ..Traits::roomy(false) }
}

impl World {
    pub fn counters(&self, at: usize) -> LinkCounters {
        self.nodes[at].state().link.counters()
    }

    fn serve_and_poll(&mut self) {
        self.nodes.iter_mut().for_each(|node| _ = (node.serve(), node.poll()));
    }

    /// Both hosts poll, as under MPI.
    pub fn ping_pong(&mut self, round_trips: usize) {
        for from in (0..2 * round_trips).map(|turn| turn % 2) {
            self.nodes[from].send(1 - from, 8);
            let before = self.nodes[1 - from].received[from];
            while self.nodes[1 - from].received[from] == before {
                self.drain_fabric();
                self.serve_and_poll();
            }
        }
    }
}

#[test]
fn a_small_message_in_steady_state_is_one_unsignalled_write() {
    let mut world = world(2, two_rails(), "");
    world.add(0, 1).and(world.add(1, 0)).unwrap();
    world.ping_pong(50);
    let before = world.counters(0);
    world.ping_pong(1600);
    let after = world.counters(0);
    assert_eq!(
        [after.work_requests - before.work_requests, after.receive_completions - before.receive_completions],
        [1600, 0]
    );
    assert!(after.send_completions - before.send_completions <= 100 && after.pinned_bytes < 1 << 20);
    let fabric = world.fabric.borrow();
    let rings: Vec<_> = fabric.regions.values().filter(|region| region.access & REMOTE_WRITE != 0).collect();
    assert!(rings.len() == 2 && rings.iter().all(|ring| ring.access & STRICT_ORDER != 0));
    assert_eq!(fabric.hosts[0].qps_alive[..2], [1, 0]);
}

#[test]
fn waiting_messages_are_coalesced_and_shared_queues_grow() {
    let mut world = world(2, Traits::roomy(false), "max_eager_rdma=0");
    world.add(0, 1).and(world.add(1, 0)).unwrap();
    world.ping_pong(30);
    let before = world.counters(1);
    (0..5000).for_each(|_| world.nodes[0].send(1, 60));
    world.finish_traffic();
    let sender = world.counters(0);
    assert!(sender.fragments_coalesced > 4000 && sender.work_requests < 1000);
    (0..500).for_each(|_| world.nodes[0].send(1, 65536));
    world.finish_traffic();
    assert!(before.connections == 1 && world.counters(1).pinned_bytes > before.pinned_bytes + (1 << 19));
    world.audit();
}

#[test]
fn a_send_that_completes_ahead_of_a_read_ends_no_transfer() {
    // With short queues and one queue pair for all, a signalled send soon follows each read.
    let mut traits = Traits::roomy(true);
    traits.adapter.queue_depth = 16;
    let mut world = world(2, traits, "max_eager_rdma=0 receive_queues=P,2048,12");
    world.add(0, 1).and(world.add(1, 0)).unwrap();
    world.ping_pong(1);
    for _ in 0..300 {
        let window = world.nodes[1].window();
        world.nodes[0].transfer(1, window);
        (0..8).for_each(|_| world.nodes[0].send(1, 100));
        // The origin sees each completion at once, while the read may still be unanswered.
        while world.fabric.borrow_mut().step() {
            world.serve_and_poll();
        }
    }
    world.finish_traffic();
    world.audit();
}

#[test]
fn a_question_for_the_listing_does_not_hold_up_a_close() {
    let mut world = world(2, two_rails(), "");
    world.add(0, 1).unwrap();
    world.nodes[0].send(1, 8);
    // The sender makes no more calls until it closes, so the question of the receiver, which never added it, is left lying.
    while world.nodes[1].received[0] == 0 {
        world.drain_fabric();
        world.nodes[0].state().maintain();
        _ = (world.nodes[1].serve(), world.nodes[1].poll());
    }
    let have_left = |_| {
        world.drain_fabric();
        world.pass(Duration::from_millis(1));
        world.nodes.iter().filter(|node| node.state().keep_leaving()).count() == 2
    };
    assert!((0..500).any(have_left));
}

#[test]
fn a_port_that_leads_nowhere_is_skipped() {
    let mut world = world(2, two_rails(), "");
    world.fabric.borrow_mut().unplugged = 1;
    world.add(0, 1).and(world.add(1, 0)).unwrap();
    world.ping_pong(1);
    assert!(
        world.nodes[0]
            .state()
            .dump(None)
            .unwrap()
            .contains("RoCE v2 from sim1:1 GID 1 (10.16.0.0) to 10.16.0.1, MTU 1024")
    );
}

#[test]
fn with_no_way_through_both_ends_say_so_and_name_what_they_tried() {
    let mut world = world(2, two_rails(), "");
    world.fabric.borrow_mut().unplugged = 3;
    for (from, to) in [(0, 1), (1, 0)] {
        let error = world.add(from, to).unwrap_err();
        let hosts = world.nodes.iter().map(|node| &*node.engine.address.host_name);
        for word in hosts.chain(["sim0:1", "sim1:1", "GID 1 (10.16.0.1)", "Check the cables"]) {
            assert!(error.status() == Status::Unreachable && error.to_string().contains(word), "{word}: {error}");
        }
    }
    let before = world.clock.0.get();
    assert!(world.add(0, 1).is_err() && world.clock.0.get() == before, "the verdict is remembered");
}

#[test]
fn a_caller_without_the_token_gets_nowhere() {
    let mut world = world(2, Traits::roomy(false), "connect_timeout_ms=1000");
    world.add(0, 1).unwrap();
    let index = world.nodes[0].endpoints[1].unwrap().index();
    world.nodes[0].state().peers[index].address.token[0] ^= 1;
    world.nodes[0].expects_errors = true;
    world.nodes[0].send(1, 8);
    world.wait(Duration::from_secs(2));
    assert!(world.nodes[0].errors[0].contains("did not connect within 1000 ms"), "{:?}", world.nodes[0].errors);
    assert_eq!((world.counters(1).connections, world.nodes[1].state().peers.len()), (0, 0));
}

#[test]
fn a_peer_that_computes_for_minutes_is_not_dead() {
    let mut world = world(2, Traits::roomy(true), "receive_queues=P,128,2");
    world.add(0, 1).unwrap();
    world.nodes[1].is_computing = true;
    (0..100).for_each(|_| world.nodes[0].send(1, 2000));
    (0..30).for_each(|_| world.wait(Duration::from_secs(20)));
    world.finish_traffic();
    world.audit();
}

#[test]
fn the_budget_overrides_the_queues_with_one_warning() {
    let mut world = world(4, Traits::roomy(false), "receive_queues=P,64k,256 memory_budget=2m");
    for from in 1..4 {
        world.add(from, 0).unwrap();
        (0..50).for_each(|_| world.nodes[from].send(0, 65536));
    }
    world.finish_traffic();
    assert_eq!(
        world.nodes[0].state().events.warnings,
        ["receive_queues does not fit memory_budget (2048 KiB); using P,65536,16,0,8"]
    );
    assert!(world.counters(0).pinned_bytes <= 2 << 20);
}

#[test]
fn a_first_message_waits_for_no_connection() {
    for personality in PERSONALITIES {
        let mut world = world(2, personality.traits(), "");
        world.add(0, 1).unwrap();
        world.nodes[0].send(1, 8);
        world.drain_fabric();
        world.nodes[1].serve();
        assert_eq!((world.nodes[1].poll(), world.counters(0).connections), (1, 0));
    }
}

#[test]
fn a_peer_moves_between_carriers_in_mid_stream_with_nothing_lost_or_reordered() {
    for personality in PERSONALITIES {
        let mut world = world(2, Traits { rails: 2, ..personality.traits() }, "");
        world.add(0, 1).and(world.add(1, 0)).unwrap();
        for step in 0..3000 {
            let at = step % 2;
            if step % 20 < 2 {
                world.start_something(at);
            } else if step % 301 == 300 {
                world.nodes[at].provoke(|link| link.evict_now(0));
            }
            world.pass(Duration::from_millis(10));
            (0..40).for_each(|_| _ = world.fabric.borrow_mut().step());
            world.nodes[at].serve();
            world.nodes[at].poll();
        }
        world.finish_traffic();
        world.audit();
        let LinkCounters { connections_made, failovers, datagrams_sent, .. } = world.counters(0);
        assert!(connections_made >= 5 && failovers == 0 && datagrams_sent > 50, "{connections_made} {datagrams_sent}");
    }
}

#[test]
fn a_put_is_in_the_targets_memory_when_it_completes() {
    let mut world = world(2, two_rails(), "");
    world.add(0, 1).and(world.add(1, 0)).unwrap();
    world.ping_pong(2);
    for _ in 0..100 {
        let window = world.nodes[1].window();
        world.nodes[0].transfer(1, window);
        // The origin checks the target's memory at each completion, while acknowledged bytes may not have landed.
        while world.fabric.borrow_mut().step() {
            world.serve_and_poll();
        }
    }
    assert!(world.nodes[0].is_idle() && world.counters(0).rdma_bytes > 1 << 19);
}

#[test]
fn a_switch_with_a_smaller_mtu_is_found_and_named() {
    let mut world = world(3, Traits::roomy(false), "");
    world.fabric.borrow_mut().switch_mtu = Some(1500);
    world.add(1, 2).unwrap();
    (0..50).for_each(|_| world.nodes[1].send(2, 65536));
    world.finish_traffic();
    assert!(world.counters(1).connections == 1 && world.nodes[1].state().dump(None).unwrap().contains("MTU 1024"));
    assert!(world.nodes[1].state().events.warnings[0].contains("passes 1024 bytes and not 2048"));
}
