//! Address vectors. A peer on another host is asked for its whole address only when something is first sent to it.

use super::abi::*;
use super::resolver::Resolver;
use super::tags::{PORT_BITS, PORTS, Port};
use crate::base::error::{Result, Status, tell_user};
use crate::engine::Engine;
use crate::link::short::{Outline, ShortAddress};
use crate::transport::Endpoint as Peer;
use slab::Slab;
use std::collections::BTreeSet;

pub const DOMAINS: usize = 1 << (u16::BITS - PORT_BITS);

/// The `part` of an endpoint's short address.
pub fn part_of(domain: u16, port: Port) -> u16 {
    domain << PORT_BITS | port
}

/// An endpoint that has been inserted.
#[derive(Clone, Copy)]
pub struct Destination {
    pub peer: Peer,
    pub port: Port,
    pub domain: u16,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Removed,
    /// Receives can name the peer, but its link is not known.
    Expected,
    /// Its directory or its probes have failed, and are not waited for again.
    Unreachable,
    /// The peer has been added, and nothing sent to it.
    Added,
    InUse,
}

#[derive(Default)]
struct Vector {
    destinations: Vec<Destination>,
    names: Vec<ShortAddress>,
    vacant: BTreeSet<usize>,
}

pub struct Vectors {
    table: Slab<Vector>,
    resolver: Resolver,
    is_verbose: bool,
    has_added_a_remote_peer: bool,
    /// The ids of the engines on this host that have been inserted.
    neighbours: BTreeSet<u64>,
}

impl Vectors {
    pub fn new(resolver: Resolver, is_verbose: bool) -> Self {
        Self { table: Slab::new(), resolver, is_verbose, has_added_a_remote_peer: false, neighbours: BTreeSet::new() }
    }

    pub fn neighbours(&self) -> usize {
        self.neighbours.len()
    }

    pub fn open(&mut self) -> usize {
        self.table.insert(Vector::default())
    }

    pub fn close(&mut self, engine: &Engine, vector: usize) {
        (0..self.table[vector].names.len()).for_each(|index| _ = self.remove(engine, vector, index as fi_addr_t));
        self.table.remove(vector);
    }

    pub fn insert(&mut self, engine: &Engine, vector: usize, name: ShortAddress) -> Result<fi_addr_t> {
        let (peer, stage) = match name.outline(&engine.address) {
            Outline::Neighbour(address) => (engine.add_peer(&address)?, Stage::Added),
            Outline::Nearby => (self.resolver.add_now(engine, &name, None)?, Stage::Added),
            Outline::Remote(outline) => (engine.expect_peer(&outline), Stage::Expected),
        };
        self.neighbours.extend((stage == Stage::Added).then_some(name.id));
        let destination = Destination { peer, port: name.part % PORTS as Port, domain: name.part >> PORT_BITS, stage };
        let Vector { destinations, names, vacant } = &mut self.table[vector];
        let Some(index) = vacant.pop_first() else {
            destinations.push(destination);
            names.push(name);
            return Ok(names.len() as fi_addr_t - 1);
        };
        (destinations[index], names[index]) = (destination, name);
        Ok(index as fi_addr_t)
    }

    pub fn remove(&mut self, engine: &Engine, vector: usize, address: fi_addr_t) -> Outcome {
        let peer = self.find(vector, address)?.peer;
        self.table[vector].destinations[address as usize].stage = Stage::Removed;
        self.resolver.forget(&self.table[vector].names[address as usize]);
        self.table[vector].vacant.insert(address as usize);
        engine.delete_peer(peer).map_err(refuse)
    }

    pub fn name(&self, vector: usize, address: fi_addr_t) -> Outcome<ShortAddress> {
        self.find(vector, address).map(|_| self.table[vector].names[address as usize])
    }

    #[inline(always)]
    pub fn find(&self, vector: usize, address: fi_addr_t) -> Outcome<Destination> {
        let found = self.table.get(vector).and_then(|vector| vector.destinations.get(address as usize));
        found.copied().filter(|found| found.stage != Stage::Removed).ok_or(FI_EINVAL)
    }

    /// Gives a destination that has been sent to before.
    #[inline(always)]
    pub fn in_use(&self, vector: usize, address: fi_addr_t) -> Option<Destination> {
        self.table.get(vector)?.destinations.get(address as usize).copied().filter(|found| found.stage == Stage::InUse)
    }

    /// Gives a destination that can be sent to. For one on another host, the first calls give `FI_EAGAIN`.
    #[inline(always)]
    pub fn reach(&mut self, engine: &Engine, vector: usize, address: fi_addr_t) -> Outcome<Destination> {
        self.in_use(vector, address).map_or_else(|| self.reach_first(engine, vector, address), Ok)
    }

    #[cold]
    fn reach_first(&mut self, engine: &Engine, vector: usize, address: fi_addr_t) -> Outcome<Destination> {
        let (found, name) = (self.find(vector, address)?, self.name(vector, address)?);
        require(found.stage != Stage::Unreachable, FI_EHOSTUNREACH)?;
        if found.stage == Stage::Expected {
            engine.loss_of(found.peer).map_or(Ok(()), Err).map_err(refuse)?;
            let added = self.resolver.add(engine, &name, Some(found.peer)).ok_or(FI_EAGAIN)?;
            if added.as_ref().is_err_and(|error| error.status() == Status::Unreachable) {
                self.table[vector].destinations[address as usize].stage = Stage::Unreachable;
            }
            self.note_added(engine, added).map_err(refuse)?;
        }
        if self.is_verbose && { name.id } != engine.address.id {
            tell_user(format_args!("{} to {}", engine.address, engine.describe(found.peer).map_err(refuse)?));
        }
        self.table[vector].destinations[address as usize].stage = Stage::InUse;
        Ok(found)
    }

    fn note_added(&mut self, engine: &Engine, added: Result<Peer>) -> Result<()> {
        // The vector already holds the peer, from when it was inserted.
        engine.delete_peer(added?).map(|()| self.has_added_a_remote_peer = true)
    }

    /// The engine pins registrations only once RDMA has reached somebody, so this adds one peer on another host.
    pub fn prepare_to_pin(&mut self, engine: &Engine) {
        if self.has_added_a_remote_peer {
            return;
        }
        let all = self.table.iter().flat_map(|(_, vector)| vector.destinations.iter().zip(&vector.names));
        let expected = all.filter(|(destination, _)| destination.stage == Stage::Expected);
        // Each engine picks another, so that a large job does not ask one rank.
        if let Some((destination, &name)) = expected.min_by_key(|(_, name)| name.id.wrapping_sub(engine.address.id)) {
            // Without it, peers reach the memory by message.
            let added = self.resolver.add_now(engine, &name, Some(destination.peer));
            let _ = self.note_added(engine, added);
            self.has_added_a_remote_peer = true;
        }
    }
}
