//! Particular stories of rails, cut cables and datagrams.

use super::cases::{two_rails, world};
use super::node::LONG;
use super::*;

impl World {
    fn connected(count: usize, traits: Traits, settings: &str) -> Self {
        let mut world = world(count, traits, settings);
        world.add(0, 1).and(world.add(1, 0)).unwrap();
        world.ping_pong(30);
        world
    }

    /// Gives the hundredths of some long gets that went over further rails.
    fn stripe(&mut self) -> u64 {
        let (window, before) = (self.nodes[1].window(), self.counters(0).striped_bytes);
        self.nodes[0].only_long_transfers = true;
        (0..10).for_each(|_| self.nodes[0].transfer(1, window));
        self.finish_traffic();
        (self.counters(0).striped_bytes - before) * 10 / LONG as u64
    }

    fn set_cable(&self, host: usize, port: u8, is_up: bool) {
        self.fabric.borrow_mut().set_cable(host, port, is_up, true);
    }

    /// Without what follows the route's name.
    fn changes(&mut self, at: usize) -> Vec<String> {
        let lines = std::mem::take(&mut self.nodes[at].state().events.changes).into_iter();
        lines.map(|line| line.split(" GID").next().unwrap().replace("RoCE v2 from ", "")).collect()
    }
}

#[test]
fn long_transfers_are_striped_by_bandwidth() {
    // The third rail has half the speed.
    for (rails, bond_members, settings, share, qps) in [
        (2, 1, "", 50, [1, 1, 0]),
        (3, 1, "", 60, [1; 3]),
        (3, 1, "max_rails=1", 0, [1, 0, 0]),
        (1, 2, "atomic_domain=cpu", 50, [2, 0, 0]),
    ] {
        let mut world = World::connected(2, Traits { rails, bond_members, ..two_rails() }, settings);
        assert_eq!(world.stripe(), share);
        assert_eq!(world.fabric.borrow().hosts[1].qps_alive[..3], qps);
    }
}

#[test]
fn a_caller_that_was_never_added_is_reached_over_all_rails() {
    let called = |settings| {
        let mut world = world(2, two_rails(), settings);
        world.add(1, 0).unwrap();
        (0..30).for_each(|_| world.nodes[1].send(0, 8));
        world.finish_traffic();
        let caller = world.nodes[0].state().peers.iter().next().map(|peer| peer.endpoint);
        world.nodes[0].endpoints[1] = caller;
        world
    };
    let mut world = called("");
    // The first long transfers have the other rail probed.
    world.stripe();
    assert_eq!(world.stripe(), 50);
    for settings in ["", "max_connections=0"] {
        let mut world = called(settings);
        world.wait(Duration::from_secs(5));
        world.fabric.borrow_mut().set_cable(0, 0, false, false);
        world.nodes[0].send(1, 8);
        world.finish_traffic();
        assert_eq!(world.nodes[1].received[0], 1);
    }
}

#[test]
fn a_repaired_rail_is_used_again_and_each_change_is_told_once() {
    let mut world = World::connected(2, two_rails(), "");
    assert_eq!(world.stripe(), 50);
    world.set_cable(0, 0, false);
    let began = world.clock.0.get();
    world.stripe();
    assert!(world.clock.0.get() - began < Duration::from_secs(2) && world.stripe() == 0);
    world.wait(Duration::from_secs(50));
    assert_eq!(world.changes(0), ["port sim0:1 is down", "stopped using sim0:1", "now using sim1:1"]);
    world.set_cable(0, 0, true);
    // The next long transfers have the rail probed.
    world.stripe();
    assert_eq!((world.stripe(), world.changes(0)), (50, vec!["port sim0:1 is up".into(), "now using sim0:1".into()]));
}

#[test]
fn on_iwarp_a_cut_that_nobody_reports_is_survived_within_5_s() {
    for port in 0..2 {
        let mut world = World::connected(2, Traits { rails: 2, ..Traits::roomy(true) }, "");
        assert_eq!(world.stripe(), 50);
        world.fabric.borrow_mut().set_cable(1, port, false, false);
        let began = world.clock.0.get();
        world.stripe();
        assert!(world.clock.0.get() - began < Duration::from_secs(5) && world.counters(0).failovers == 1);
    }
}

#[test]
fn a_failed_adapter_is_never_used_again() {
    for adapter in 0..2 {
        let mut world = World::connected(2, two_rails(), "");
        assert_eq!(world.stripe(), 50);
        let cause = crate::base::error::Status::System.because("a fatal error");
        world.fabric.borrow_mut().hosts[1].events.push_back(crate::device::Event::AdapterFailed { adapter, cause });
        world.wait(Duration::from_secs(10));
        assert_eq!((world.stripe(), world.counters(0).failovers), (0, 1));
        assert!(world.nodes[1].state().dump(None).unwrap().contains(&format!("from sim{}:1", 1 - adapter)));
    }
}

#[test]
fn a_small_memlock_limit_lowers_the_number_of_connections() {
    let mut world = world(7, Traits { pin_limit: Some(2 << 20), ..Traits::roomy(false) }, "");
    for from in 1..7 {
        world.add(from, 0).unwrap();
        (0..20).for_each(|_| world.nodes[from].send(0, 2000));
        world.finish_traffic();
    }
    assert_eq!((world.counters(0).connections, world.counters(0).datagram_peers), (4, 2));
}

#[test]
fn an_adapter_that_runs_out_of_queues_leaves_further_peers_to_datagrams() {
    for (hub, hub_calls) in [(0, false), (0, true), (4, false), (4, true)] {
        let mut world = world(5, Traits::roomy(false), "");
        // Other jobs hold all but two.
        world.fabric.borrow_mut().hosts[hub].qps_alive[0] = Traits::roomy(false).adapter.most_qps - 2;
        for other in (0..5).filter(|&other| other != hub) {
            let (from, to) = if hub_calls { (hub, other) } else { (other, hub) };
            world.add(from, to).unwrap();
            world.nodes[from].send(to, 8000);
            world.finish_traffic();
        }
        assert_eq!((world.counters(hub).connections, world.counters(hub).datagram_peers), (2, 2));
        world.audit();
    }
}

#[test]
fn the_budget_holds_however_many_peers_call() {
    let mut world = world(60, Traits::roomy(false), "memory_budget=1m");
    for from in 1..60 {
        world.add(from, 0).unwrap();
        [8, 1000, 10_000, 60_000].repeat(20).into_iter().for_each(|len| world.nodes[from].send(0, len));
        world.finish_traffic();
    }
    assert!(world.counters(0).pinned_bytes <= 1 << 20, "{}", world.counters(0).pinned_bytes);
}

#[test]
fn with_no_rail_left_work_waits_for_the_grace_time_and_then_fails_with_one_report() {
    for settings in ["", "max_connections=0"] {
        for (outage, errors) in [(55, 0), (65, 1)] {
            let mut world = World::connected(2, two_rails(), settings);
            world.nodes.iter_mut().for_each(|node| node.expects_errors = errors > 0);
            (0..2).for_each(|port| world.set_cable(1, port, false));
            let window = world.nodes[1].window();
            (0..20).for_each(|_| world.nodes[0].transfer(1, window));
            world.wait(Duration::from_secs(outage));
            world.set_cable(1, 1, true);
            world.calm("the end", |world| world.nodes[0].is_idle());
            assert!(
                world.nodes[0].errors.len() == errors
                    && world.nodes[0].errors.iter().all(|text| text.contains("grace_ms"))
            );
        }
    }
}

#[test]
fn an_adapters_atomic_whose_outcome_is_unknown_is_fatal_and_never_repeated() {
    let mut world = World::connected(2, Traits::roomy(false), "");
    let (region, word) = world.nodes[1].window();
    let is_in_the_adapter = |_: &u32| {
        world.finish_traffic();
        world.nodes[0].apply_atomic(1, region);
        world.counters(0).adapter_atomics > 0
    };
    (0..50).find(is_in_the_adapter).expect("additions go through the adapter");
    while word.load_word() as u32 == 0 {
        assert!(world.fabric.borrow_mut().step());
    }
    // It has been applied, and the answer is lost.
    let last = world.fabric.borrow().qps.iter().rposition(|qp| {
        qp.host == 0 && qp.partner.is_some_and(|(other, _)| world.fabric.borrow().qps[other].host == 1)
    });
    world.fabric.borrow_mut().halt(last.unwrap(), None);
    world.nodes.iter_mut().for_each(|node| node.expects_errors = true);
    world.wait(Duration::from_secs(10));
    assert!(world.nodes[0].errors[0].contains("may or may not have been applied") && word.load_word() as u32 == 1);
}

#[test]
fn peers_past_the_limit_are_reached_by_datagrams_that_are_sent_again() {
    let mut world = world(4, two_rails(), "max_connections=1");
    world.fabric.borrow_mut().datagram_loss = 20;
    for (from, _) in (1..4).flat_map(|from| (0..60).map(move |step| (from, step))) {
        world.nodes[from].endpoints[0].is_none().then(|| world.add(from, 0).unwrap());
        let window = world.nodes[0].window();
        world.nodes[from].start_something(0, window);
    }
    world.finish_traffic();
    world.audit();
    let hub = world.counters(0);
    assert!((hub.connections, hub.datagram_peers) == (1, 2) && hub.datagrams_resent > 0);
}

#[test]
fn a_full_rank_follows_a_caller_that_it_never_added_to_another_rail() {
    for (full, caller) in [(0, 1), (1, 0)] {
        let settings = |at| if at == full { "max_connections=0" } else { "" };
        let mut world = World::new(1, (0..2).map(|at| (two_rails(), settings(at).into())).collect());
        world.add(caller, full).unwrap();
        world.nodes[caller].send(full, 8);
        world.drain_fabric();
        // The call has arrived, and its answer will not.
        world.fabric.borrow_mut().set_cable(caller, 0, false, false);
        let began = world.clock.0.get();
        world.finish_traffic();
        assert!(world.clock.0.get() - began < Duration::from_secs(5) && world.counters(full).datagram_peers == 1);
    }
}

#[test]
fn traffic_follows_a_port_to_its_new_lid() {
    for settings in ["", "max_connections=0"] {
        let mut world = World::connected(2, crate::device::sim::PERSONALITIES[0].traits(), settings);
        world.fabric.borrow_mut().change_lid(1, 1);
        let began = world.clock.0.get();
        world.stripe();
        (0..20).for_each(|_| world.nodes[0].send(1, 2000));
        world.finish_traffic();
        assert!(world.clock.0.get() - began < Duration::from_secs(5));
        assert_eq!(world.changes(1)[0], "port sim0:1 has a new LID");
    }
}
