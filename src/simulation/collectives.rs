//! Collectives in two levels, whose messages go through the engines amid the other traffic and the storm.
//!
//! Each engine is one rank. Those that count as one host share the collectives' memory, and nothing else.

use super::{World, plan};
use crate::base::error::Status;
use crate::collective::tests::{Transfer, Wires, check_random_program};
use crate::tagged::{Id, Message, Owner, Pattern, Space, Started, Tag};
use crate::transport::User;
use fastrand::Rng;
use std::cell::RefCell;

const OWNER: Owner = Owner::silent(User(User::LAST));

struct Engines {
    world: World,
    pending: RefCell<Vec<(Transfer, Id)>>,
    ended: RefCell<Vec<usize>>,
}

/// Moves the transfers that have ended to their list, and returns whether that has any.
fn collect(world: &World, pending: &RefCell<Vec<(Transfer, Id)>>, ended: &RefCell<Vec<usize>>) -> bool {
    pending.borrow_mut().retain(|&(Transfer { rank, is_send, bytes, .. }, id)| {
        let Some(report) = world.nodes[rank].engine.take_report(id).unwrap() else { return true };
        assert!(report.status == Status::Ok && (is_send || report.delivered == bytes.len()));
        ended.borrow_mut().push(rank);
        false
    });
    !ended.borrow().is_empty()
}

impl Wires for Engines {
    fn start(&mut self, transfer @ Transfer { rank, peer, is_send, bytes }: Transfer) {
        let node = &mut self.world.nodes[rank];
        node.is_computing = false;
        let (to, tag) = (node.endpoints[peer].unwrap(), Tag::new(Space::OpenMpi, 0, 0));
        let message =
            Message { to, tag, data: bytes.into(), is_synchronous: false, wants_receipt: false, is_blocking: true };
        let started = match is_send {
            true => node.engine.send_tagged(message, OWNER),
            false => node.engine.receive(Pattern::new(tag, 0, 0, Some(to)), bytes.into(), OWNER),
        };
        let id = match started.unwrap() {
            Started::Ended(report) => node.engine.keep_report(OWNER.user, report),
            Started::Pending(id) => id,
        };
        self.pending.get_mut().push((transfer, id));
    }

    fn advance(&mut self, are_all_waiting: bool) -> Vec<usize> {
        let Self { world, pending, ended } = self;
        world.storm(8, None);
        if !collect(world, pending, ended) && are_all_waiting {
            world.repair_cables();
            world.nodes.iter_mut().for_each(|node| node.is_computing = false);
            world.calm("a collective's messages", |world| collect(world, pending, ended));
        }
        ended.take()
    }
}

pub fn run(seed: u64) -> World {
    let mut random = Rng::with_seed(seed);
    let ranks = Vec::from_iter(plan::hosts(&mut random).into_iter().cycle().take(random.usize(3..8)));
    let (count, mut world) = (ranks.len(), World::among_all(seed, ranks, &mut random));
    let mut hosts = Vec::from_iter((0..count as u64).map(|rank| if rank < 2 { rank } else { world.random.u64(..4) }));
    if random.bool() {
        hosts.sort_unstable();
    }
    let mut engines = Engines { world, pending: RefCell::default(), ended: RefCell::default() };
    check_random_program(seed, hosts, 8, 15, &mut engines);
    let mut world = engines.world;
    world.repair_cables();
    world.finish_traffic();
    world.audit();
    world
}
