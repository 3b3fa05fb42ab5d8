//! A host dies at any moment, in wire-up or failover too. All work for it fails once, and all that it held is freed.

use super::*;
use crate::link::LinkCounters;

pub fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let (mut hosts, is_fragile) = (plan::hosts(&mut random), random.bool());
    for (_, settings) in &mut hosts {
        *settings += " connect_timeout_ms=20000 grace_ms=20000";
        *settings += if is_fragile { " atomic_domain=cpu" } else { "" };
    }
    let fragile_rails = if is_fragile { hosts[0].0.rails } else { 0 };
    let mut world = World { fragile_rails, ..World::new(seed, hosts) };
    world.storm(random.usize(50..1000), None);
    (0..world.nodes.len()).for_each(|at| world.post_receives(at, usize::MAX));
    // Its memory stays, as others' checks point into it.
    let dead = world.nodes.pop().unwrap();
    world.fabric.borrow_mut().remove_host(world.nodes.len());
    world.repair_cables();
    world.nodes.iter_mut().for_each(|node| (node.is_computing, node.expects_errors) = (false, true));
    world.wait(Duration::from_secs(45));
    // A message may have died with its sender, unknown to a receive from any source.
    world.nodes.iter_mut().for_each(|node| node.talker.cancel_all());
    world.calm("failing", |world| world.nodes.iter().all(Node::is_idle));
    for node in &world.nodes {
        let names_the_dead = |text: &String| text.contains(&*dead.engine.address.host_name);
        assert!(node.errors.len() <= 1 && node.errors.iter().all(names_the_dead), "{:?}", node.errors);
        let LinkCounters { connections, datagram_peers, .. } = node.state().link.counters();
        assert!(connections + datagram_peers < world.nodes.len() as u64);
    }
    world.audit_links();
}
