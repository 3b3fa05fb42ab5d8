//! Stories with hundreds of ranks, on adapters whose queue pairs, commands and datagram buffers are finite.

use super::rank::Rank;
use super::*;
use crate::device::sim::{PERSONALITIES, Personality};
use crate::transport::Endpoint;

const STEP: Duration = Duration::from_millis(1);

struct Cluster {
    world: World,
    ranks: Vec<Rank>,
    /// The time that a step takes.
    pace: Duration,
    /// For each rank, the peers that it has added, and how many messages each is still to get.
    owed: Vec<Vec<(Endpoint, usize)>>,
}

impl Cluster {
    fn new(hosts: usize, ranks_per_host: usize, traits: &Traits, settings: &str) -> Self {
        let world = World::new(1, Vec::new());
        let rank = |id: usize| {
            let mut rank =
                Rank::new(&world, id, Traits { beside: Some(id - id % ranks_per_host), ..traits.clone() }, settings);
            rank.transport.link.set_neighbours(ranks_per_host);
            rank
        };
        let ranks: Vec<_> = (0..hosts * ranks_per_host).map(rank).collect();
        Self { owed: vec![Vec::new(); ranks.len()], world, ranks, pace: STEP }
    }

    fn now(&self) -> Duration {
        self.world.clock.0.get()
    }

    /// Lets every rank that is not waiting for its adapter send and receive. Returns how many messages arrived.
    fn step(&mut self, len: usize) -> usize {
        let mut arrived = 0;
        for (at, (rank, owed)) in self.ranks.iter_mut().zip(&mut self.owed).enumerate() {
            let is_busy = || self.world.fabric.borrow().is_busy(at);
            arrived += if is_busy() { 0 } else { rank.turn() };
            for (to, count) in owed {
                while *count > 0 && !is_busy() && rank.send(*to, len) {
                    *count -= 1;
                }
            }
        }
        self.world.drain_fabric();
        self.world.pass(self.pace);
        assert!(self.now() < Duration::from_secs(60), "the story does not end");
        arrived
    }

    /// Adds all of these pairs at once.
    fn add(&mut self, mut pairs: Vec<(usize, usize)>) {
        while !pairs.is_empty() {
            pairs.retain(|&(from, to)| {
                let address = self.ranks[to].address.clone();
                self.ranks[from].add(&address).map(|endpoint| self.owed[from].push((endpoint, 0))).is_none()
            });
            self.step(0);
        }
    }

    /// Has these ranks send so many messages to each peer that they have added.
    fn send(&mut self, senders: impl Iterator<Item = usize>, count: usize, len: usize) {
        let mut left = 0;
        for from in senders {
            self.owed[from].iter_mut().for_each(|(_, owed)| (*owed, left) = (count, left + count));
        }
        while left > 0 {
            left -= self.step(len);
        }
    }

    fn total(&self, counter: impl Fn(crate::link::LinkCounters) -> u64) -> u64 {
        self.ranks.iter().map(|rank| counter(rank.counters())).sum()
    }
}

/// Each of 128 ranks on one host has added each of those on the other.
fn two_full_hosts(traits: &Traits) -> Cluster {
    let mut cluster = Cluster::new(2, 128, traits, "");
    cluster.add((0..256).flat_map(|from| (0..128).map(move |to| (from, to + 128 * usize::from(from < 128)))).collect());
    cluster
}

fn all_to_all(personalities: impl Iterator<Item = Personality>) {
    for personality in personalities {
        let traits = Traits { verb_time: Personality::VERB_TIME, ..personality.traits() };
        let mut cluster = two_full_hosts(&traits);
        let began = cluster.now();
        cluster.pace = 20 * STEP;
        cluster.send(0..256, 1, 100);
        let first = cluster.now() - began;
        cluster.send(0..256, 3, 100);
        let (made, time) = (cluster.total(|each| each.connections_made), cluster.now() - began);
        println!(
            "{}: the first all-to-all in {first:?} and four in {time:?}, with {} connections",
            personality.name,
            made / 2
        );
        let in_use = cluster.world.fabric.borrow().hosts[0].qps_alive[0];
        assert!(made > 0 && in_use <= traits.adapter.most_qps * 3 / 4 && time < Duration::from_secs(10));
    }
}

#[test]
fn all_to_all_on_two_hosts_of_128_ranks_completes_on_even_personalities() {
    all_to_all(PERSONALITIES.into_iter().step_by(2));
}

#[test]
fn all_to_all_on_two_hosts_of_128_ranks_completes_on_odd_personalities() {
    all_to_all(PERSONALITIES.into_iter().skip(1).step_by(2));
}

/// Ranks of several jobs do not know of each other, so each takes the adapter for its own.
#[test]
fn all_to_all_completes_when_an_e810_runs_out_of_queue_pairs() {
    for personality in [PERSONALITIES[2], PERSONALITIES[4]] {
        let mut cluster = two_full_hosts(&personality.traits());
        cluster.ranks.iter_mut().for_each(|rank| rank.transport.link.set_neighbours(1));
        cluster.pace = 20 * STEP;
        cluster.send(0..256, 2, 100);
        cluster.send(0..256, 1, 100);
        assert!(cluster.world.fabric.borrow().qps_refused > 0, "{}", personality.name);
    }
}

#[test]
fn a_thousand_hosts_with_one_dead_port_each_are_reached_within_5_s() {
    for is_at_once in [true, false] {
        let mut cluster = Cluster::new(1001, 1, &Traits { rails: 2, ..PERSONALITIES[0].traits() }, "");
        for host in 1..=1000 {
            cluster.world.fabric.borrow_mut().hosts[host].cut = 1 << cluster.world.random.u8(..2);
        }
        if is_at_once {
            cluster.add((1..=1000).map(|to| (0, to)).collect());
        }
        let (hub, others) = cluster.ranks.split_first_mut().unwrap();
        for other in others {
            while hub.add(&other.address).is_none() {
                [&mut *other, &mut *hub].into_iter().for_each(|rank| _ = cluster.world.drain_fabric() + rank.turn());
                cluster.world.pass(STEP / 10);
            }
        }
        println!("1,000 hosts added {} in {:?}", if is_at_once { "at once" } else { "in turn" }, cluster.now());
        assert!(cluster.now() < Duration::from_secs(5));
    }
}

#[test]
fn a_lost_probe_is_repeated_however_late_the_caller_comes_back() {
    let mut cluster = Cluster::new(2, 1, &PERSONALITIES[0].traits(), "");
    let address = cluster.ranks[1].address.clone();
    cluster.world.fabric.borrow_mut().hosts[1].cut = 1;
    assert!(cluster.ranks[0].add(&address).is_none());
    cluster.step(0);
    cluster.world.fabric.borrow_mut().hosts[1].cut = 0;
    cluster.world.pass(Duration::from_secs(10));
    cluster.add(vec![(0, 1)]);
    cluster.send(0..1, 1, 8);
}

#[test]
fn a_193rd_peer_that_becomes_the_busiest_gets_a_connection_and_a_ring() {
    for personality in [PERSONALITIES[0], PERSONALITIES[6]] {
        let mut cluster = Cluster::new(194, 1, &personality.traits(), "");
        cluster.add((1..194).map(|from| (from, 0)).collect());
        let carriers =
            |cluster: &Cluster| Vec::from_iter((0..193).map(|peer| cluster.ranks[0].transport.link.carrier_of(peer)));
        let tally = |all: Vec<(bool, bool)>| {
            (all.iter().filter(|each| each.0).count(), all.iter().filter(|each| each.1).count())
        };
        // A peer that was early and took many buffers loses its connection once, and gets another a second later.
        cluster.pace = 20 * STEP;
        assert!((0..50).any(|_| (cluster.send(1..193, 50, 8), tally(carriers(&cluster))).1 == (192, 16)));
        cluster.pace = STEP;
        let needed = (1..=100).find(|_| (cluster.send(193..194, 10, 8), carriers(&cluster)[192]).1 == (true, true));
        println!(
            "{}: a connection and a ring after {} messages",
            personality.name,
            10 * needed.expect("1,000 suffice")
        );
        assert!(matches!(tally(carriers(&cluster)), (..=192, 16)));
    }
}

#[test]
fn a_thousand_senders_to_one_receiver_resend_under_5_percent() {
    for settings in ["", "max_connections=0"] {
        let mut cluster = Cluster::new(1001, 1, &PERSONALITIES[1].traits(), settings);
        // Probes that came together would make the receiver's buffers grow before the test.
        for from in (1..=1000).step_by(10) {
            cluster.add((from..from + 10).map(|from| (from, 0)).collect());
        }
        cluster.send(1..=1000, 100, 800);
        let resent = cluster.total(|each| each.datagrams_resent);
        println!("{resent} datagrams were sent again for 100,000 messages, with {settings:?}");
        assert!(resent < 5000);
    }
}

#[test]
fn a_long_message_by_datagrams_arrives_soon_though_its_sender_computes() {
    let mut cluster = Cluster::new(2, 1, &PERSONALITIES[0].traits(), "max_connections=0");
    cluster.add(vec![(1, 0)]);
    assert!(cluster.ranks[1].send(cluster.owed[1][0].0, 60_000));
    cluster.world.fabric.borrow_mut().take_alarm(1);
    let has_arrived = (0..200).any(|_| {
        cluster.world.drain_fabric();
        cluster.world.pass(STEP);
        if cluster.world.fabric.borrow_mut().take_alarm(1) {
            cluster.ranks[1].turn();
        }
        cluster.ranks[0].turn() == 1
    });
    assert!(has_arrived, "it waits for the sender's tick");
}
