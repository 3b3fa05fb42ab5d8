//! Whole engines, with their router and service thread, over the RDMA link on the simulated fabric.
//!
//! A seed picks the settings, the adapters and the traffic. A stormy phase is followed by calm ones in which all must
//! finish. With one seed in eight a host dies, and another has windows. One in 32 has collectives.
//! `FERRULE_SEEDS=N` or `FERRULE_SEEDS=FIRST..END` chooses other seeds.
#![allow(unsafe_code)]

mod accelerator;
mod cases;
mod clusters;
mod collectives;
mod death;
mod failover;
mod node;
mod noise;
mod plan;
mod process;
mod rank;
mod scale;
mod talker;
mod windows;

use crate::base::ticker::TICK;
use crate::device::sim::{Fabric, Traits};
use crate::engine::Platform;
use crate::link::rdma::tests::CreditBug;
use crate::link::{Lifecycle, Messaging};
use crate::transport::tests::fake_link::FakeClock;
use fastrand::Rng;
use node::Node;
use process::Process;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

/// Ticks without any progress after which a phase has failed. A keep-alive comes after a quarter of the grace time.
const PATIENCE: usize = 1200;
const MOST_FAILURES: usize = 10;
const MOST_ROUNDS: usize = 1_000_000;

struct World {
    random: Rng,
    fabric: Rc<RefCell<Fabric>>,
    clock: FakeClock,
    nodes: Vec<Node>,
    /// How many rails the storm cuts and repairs.
    fragile_rails: u8,
}

impl World {
    fn new(seed: u64, hosts: Vec<(Traits, String)>) -> Self {
        let (fabric, clock) = (Rc::new(RefCell::new(Fabric::default())), FakeClock::default());
        let mut random = Rng::with_seed(seed);
        fabric.borrow_mut().random = random.fork();
        fabric.borrow_mut().clock = clock.0.clone();
        let count = hosts.len();
        let node = |(number, (traits, settings)): (usize, (Traits, String))| {
            let id = random.u64(1..1 << 32) << 8 | number as u64;
            Node::new(Process::new(&fabric, traits, &settings, id, random.u64(..)), (number, count), random.fork())
        };
        let nodes = hosts.into_iter().enumerate().map(node).collect();
        Self { random, fabric, clock, nodes, fragile_rails: 0 }
    }

    /// Every node has added every other, and cables may break and datagrams be lost.
    fn among_all(seed: u64, mut hosts: Vec<(Traits, String)>, random: &mut Rng) -> Self {
        hosts.iter_mut().for_each(|(_, settings)| *settings += " atomic_domain=cpu");
        let (count, fragile_rails) = (hosts.len(), if random.bool() { hosts[0].0.rails } else { 0 });
        let mut world = Self { fragile_rails, ..Self::new(seed, hosts) };
        world.fabric.borrow_mut().datagram_loss = *random.choice(&[0, 0, 30]).unwrap();
        for from in 0..count {
            (0..count).filter(|&to| to != from).for_each(|to| world.add(from, to).unwrap());
        }
        world
    }

    fn pass(&self, time: Duration) {
        self.clock.0.set(self.clock.0.get() + time);
    }

    fn drain_fabric(&self) -> usize {
        std::iter::from_fn(|| self.fabric.borrow_mut().step().then_some(())).count()
    }

    fn add(&mut self, from: usize, to: usize) -> crate::base::error::Result<()> {
        let (engine, address) = (self.nodes[from].engine.clone(), self.nodes[to].engine.address.clone());
        let pause = || {
            self.drain_fabric();
            self.nodes.iter_mut().for_each(|node| _ = node.serve());
            self.pass(Duration::from_millis(10));
        };
        let endpoint = engine.add_peers_with(&[address], pause).remove(0)?;
        self.nodes[from].endpoints[to] = Some(endpoint);
        Ok(())
    }

    fn start_something(&mut self, from: usize) {
        let to = (from + self.random.usize(1..self.nodes.len())) % self.nodes.len();
        // Many go to one node, which has few buffers to share.
        let to = if from != 0 && self.random.bool() { 0 } else { to };
        if self.nodes[from].endpoints[to].is_none() {
            // A peer that no cable leads to is left to TCP.
            let cut: Vec<u8> =
                self.fabric.borrow_mut().hosts.iter_mut().map(|host| std::mem::take(&mut host.cut)).collect();
            self.add(from, to).unwrap();
            self.fabric.borrow_mut().hosts.iter_mut().zip(cut).for_each(|(host, cut)| host.cut = cut);
        }
        let window = self.nodes[to].window();
        self.nodes[from].start_something(to, window);
    }

    /// Posts up to so many receives for each topic of each sender, and none that no message has been sent for.
    fn post_receives(&mut self, at: usize, most: usize) {
        for (from, topic) in (0..self.nodes.len()).flat_map(|from| (0..talker::TOPICS).map(move |topic| (from, topic)))
        {
            let sent = self.nodes[from].talker.sent[at][topic];
            let Node { talker, endpoints, .. } = &mut self.nodes[at];
            for _ in 0..most.min(sent - talker.posted[from][topic]) {
                talker.receive(from, topic, endpoints[from].filter(|_| self.random.bool()));
            }
        }
    }

    fn meddle(&mut self, host: usize) {
        let (port, is_up) = (self.random.u8(..self.fragile_rails), self.random.u8(..3) > 0);
        let mut fabric = self.fabric.borrow_mut();
        fabric.set_cable(host, port, is_up, self.random.bool());
        if self.random.u8(..4) == 0 {
            fabric.land_late_writes();
        }
    }

    /// All of them, or only one rail's.
    fn repair_cables(&mut self) {
        let only = self.random.choice(0..self.fragile_rails).filter(|_| self.random.bool());
        for (host, port) in (0..self.nodes.len()).flat_map(|host| (0..self.fragile_rails).map(move |port| (host, port)))
        {
            if only.is_none_or(|only| only == port) {
                self.fabric.borrow_mut().set_cable(host, port, true, true);
            }
        }
    }

    fn storm(&mut self, steps: usize, mut bug: Option<CreditBug>) {
        let (eagerness, slowness) = (self.random.u8(1..8), 1 << self.random.u8(..6));
        let (fragility, fickleness) = (1 << self.random.u8(..6), 1 << self.random.u8(..8));
        // A planted bug would go with its connection.
        let is_honest = bug.is_none();
        for _ in 0..steps {
            let at = self.random.usize(..self.nodes.len());
            match self.random.u8(..32) {
                roll if roll < eagerness && !self.nodes[at].is_computing => self.start_something(at),
                8..16 if !self.nodes[at].is_computing => _ = self.nodes[at].poll(),
                16 | 25 => _ = self.nodes[at].serve(),
                17 if self.random.u8(..8) == 0 => {
                    self.nodes[at].platform.wake_sleepers();
                    self.nodes[at].is_computing ^= true
                }
                18 if self.nodes[at].is_polling() && self.random.u8(..4) == 0 => self.nodes[at].try_to_sleep(),
                20 if !self.nodes[at].is_computing && self.random.u8(..slowness) == 0 => self.post_receives(at, 2),
                21 if self.fragile_rails > 0 && self.random.u8(..fragility) == 0 => self.meddle(at),
                22 if self.fragile_rails > 0 && self.random.u8(..8) == 0 => self.pass(TICK),
                23 if is_honest && self.random.u8(..fickleness) == 0 => {
                    self.nodes[at].provoke(|link| link.evict_now(self.random.usize(..4)))
                }
                24 if is_honest && self.random.u8(..fickleness) == 0 => {
                    self.nodes[at].provoke(|link| link.recall_ring_now(self.random.usize(..4)))
                }
                19 => {
                    let microseconds = 1 << self.random.u8(..16);
                    self.pass(Duration::from_micros(microseconds));
                }
                _ => (0..self.random.u8(..12)).for_each(|_| _ = self.fabric.borrow_mut().step()),
            }
            bug.take_if(|bug| self.nodes[at].with_link(|link| link.plant(*bug)));
        }
    }

    /// Hosts that are not computing sleep between wake-ups, and time passes only when nothing else can happen.
    fn calm(&mut self, what: &str, is_over: impl Fn(&mut Self) -> bool) {
        let mut idle_ticks = 0;
        self.nodes.iter().for_each(|node| node.platform.wake_sleepers());
        for _ in 0..MOST_ROUNDS {
            let (before, mut has_run) = (self.activity(), false);
            for node in &mut self.nodes {
                has_run |= node.serve();
                if node.is_polling() {
                    while node.poll() > 0 {}
                    node.try_to_sleep();
                    has_run = true;
                }
            }
            idle_ticks *= usize::from(self.activity() == before);
            if self.drain_fabric() > 0 || has_run {
                continue;
            }
            for node in self.nodes.iter().filter(|node| !node.is_computing) {
                node.with_link(|link| link.poll());
                let state = node.state();
                // What a peer wrote to a ring just before it died is found only at a tick.
                let mut living =
                    state.peers.iter().filter(|peer| usize::from(peer.address.id as u8) < self.nodes.len());
                assert!(
                    !living.any(|peer| state.holds_message_from(peer.endpoint)),
                    "a sleeper was not woken for a message"
                );
                let is_owed = state.events.are_waiting() || !state.tagged.notifications.is_empty();
                assert!(!is_owed, "a sleeper was not woken for a callback");
            }
            if is_over(self) {
                return self.nodes.iter().for_each(|node| node.platform.wake_sleepers());
            }
            idle_ticks += 1;
            assert!(idle_ticks < PATIENCE, "{what} did not finish:\n{}", self.state());
            self.pass(TICK);
            // Such a host takes only short naps.
            let attentive = self.nodes.iter().filter(|node| node.state().tagged.holds_senders_back());
            attentive.for_each(|node| node.platform.wake_sleepers());
        }
        panic!("{what} goes on for ever:\n{}", self.state());
    }

    fn activity(&self) -> u64 {
        self.nodes.iter().map(|node| node.state().activity).sum()
    }

    fn state(&self) -> String {
        self.nodes.iter().map(|node| node.state().dump(None).unwrap()).collect::<Vec<_>>().join("\n")
    }

    fn finish_traffic(&mut self) {
        self.calm("one-sided work on computing hosts", |world| world.nodes.iter().all(Node::has_no_operations));
        self.nodes.iter_mut().for_each(|node| node.is_computing = false);
        (0..self.nodes.len()).for_each(|at| self.post_receives(at, usize::MAX));
        self.calm("the traffic", |World { nodes, .. }| {
            nodes.iter().enumerate().all(|(at, node)| node.is_done(|to| nodes[to].received[at]))
        });
    }

    fn wait(&mut self, time: Duration) {
        let end = self.clock.0.get() + time;
        self.calm("waiting", |world| world.clock.0.get() >= end);
    }

    fn audit(&mut self) {
        // Quiet peers acknowledge at their second tick, and an idle connection is found broken after a second.
        for _ in 0..1 + 2 * usize::from(self.fragile_rails > 0) {
            self.wait(6 * TICK);
            self.calm("reconnecting", |world| world.nodes.iter().all(|node| node.with_link(|link| link.is_settled())));
        }
        self.wait(3 * TICK);
        self.fabric.borrow_mut().land_late_writes();
        for (at, node) in self.nodes.iter().enumerate() {
            assert_eq!(node.state().counters.unexpected_bytes, 0);
            node.check_wiped();
            node.check_word(self.nodes.iter().map(|origin| &origin.atomics[at]));
        }
        self.audit_links();
    }

    fn audit_links(&mut self) {
        self.nodes.iter().for_each(|node| _ = node.state().link.poll());
        self.nodes.iter_mut().for_each(Node::close_window);
        let states: Vec<_> = self.nodes.iter().map(|node| node.state()).collect();
        for (node, state) in self.nodes.iter().zip(&states) {
            state.link.second().unwrap().audit(|peer| {
                let other = &states[state.peers[peer].address.id as u8 as usize];
                let back = other.peers.iter().find(|each| each.address.id == node.engine.address.id).unwrap();
                (other.link.second().unwrap(), back.endpoint.index())
            });
        }
    }

    /// Some finalize together and some later. Nobody reports an error, and all connections end.
    fn part(&mut self) {
        for is_last_round in [false, true] {
            let leaving: Vec<usize> = (0..self.nodes.len()).filter(|_| is_last_round || self.random.bool()).collect();
            self.calm("leaving", |world| {
                leaving.iter().filter(|&&at| !world.nodes[at].state().keep_leaving()).count() == 0
            });
        }
        let peers = |node: &Node| node.with_link(|link| link.counters().connections + link.counters().datagram_peers);
        // A goodbye by datagram can be lost every time, and then only silence ends the exchange.
        self.wait(Duration::from_secs(5));
        self.pass(Duration::from_secs(if self.nodes.iter().any(|node| peers(node) > 0) { 3600 } else { 0 }));
        self.calm("closing", |world| world.nodes.iter().all(|node| peers(node) == 0));
    }
}

fn run(seed: u64, bug: Option<CreditBug>) -> World {
    let mut random = Rng::with_seed(seed);
    let (mut hosts, is_fragile) = (plan::hosts(&mut random), bug.is_none() && random.bool());
    if is_fragile {
        // An adapter's atomic is the one thing that does not survive a break.
        hosts.iter_mut().for_each(|(_, settings)| *settings += " atomic_domain=cpu");
    }
    let fragile_rails = if is_fragile { hosts[0].0.rails } else { 0 };
    let mut world = World { fragile_rails, ..World::new(seed, hosts) };
    world.fabric.borrow_mut().datagram_loss = *random.choice(&[0, 0, 30, 70]).unwrap();
    world.storm(1 << random.u8(6..13), bug);
    world.repair_cables();
    world.finish_traffic();
    world.audit();
    world
}

fn run_seeds(half: u64) {
    let chosen = std::env::var("FERRULE_SEEDS").unwrap_or_else(|_| "2000".into());
    let (first, end) = chosen.split_once("..").unwrap_or(("0", &chosen));
    let seeds = (first.parse().unwrap()..end.parse().unwrap()).filter(|seed: &u64| seed % 2 == half);
    let play = |seed: u64| match seed / 2 % 8 {
        7 => death::run(seed),
        5 if (seed / 16).is_multiple_of(4) => collectives::run(seed).part(),
        6 => windows::run(seed).part(),
        _ => run(seed, None).part(),
    };
    let fails = |&seed: &u64| std::panic::catch_unwind(|| play(seed)).is_err();
    let failed: Vec<_> = seeds.filter(fails).take(MOST_FAILURES).collect();
    assert!(failed.is_empty(), "seeds {failed:?} fail; FERRULE_SEEDS=7..8 runs seed 7 alone");
}

#[test]
fn even_seeds() {
    run_seeds(0);
}

#[test]
fn odd_seeds() {
    run_seeds(1);
}

#[test]
fn a_planted_credit_bug_is_caught() {
    for bug in [CreditBug::Forged, CreditBug::Lost] {
        let complaints = (0..30).filter_map(|seed| std::panic::catch_unwind(|| drop(run(seed, Some(bug)))).err());
        let count = complaints.count();
        assert!(count >= 10, "{bug:?} was caught with only {count} seeds of 30");
    }
}
