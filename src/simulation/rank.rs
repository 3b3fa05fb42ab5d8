//! A rank that only trades checked messages, and is light enough for there to be a hundred thousand.

use super::{World, noise};
use crate::base::span::Span;
use crate::device::sim::{Sim, Traits};
use crate::link::address::Address;
use crate::link::rdma::{RdmaLink, tests::open};
use crate::link::{Lifecycle, LinkCounters};
use crate::transport::tests::fake_link::FakeClock;
use crate::transport::{Batch, Endpoint, Transport};
use std::time::{Duration, Instant};

pub struct Rank {
    pub transport: Transport<RdmaLink<Sim>, FakeClock>,
    pub address: Address,
    /// The real time that its calls have taken.
    pub time: Duration,
}

impl Rank {
    pub fn new(world: &World, id: usize, traits: Traits, settings: &str) -> Self {
        let (link, address) = open(&world.fabric, traits, settings, id as u64);
        Self { transport: Transport::new(link, world.clock.clone(), 0), address, time: Duration::ZERO }
    }

    pub fn counters(&self) -> LinkCounters {
        self.transport.link.counters()
    }

    pub fn add(&mut self, address: &Address) -> Option<Endpoint> {
        self.timed(|transport| transport.add_peer(address).unwrap())
    }

    fn timed<T>(&mut self, action: impl FnOnce(&mut Transport<RdmaLink<Sim>, FakeClock>) -> T) -> T {
        let began = Instant::now();
        let outcome = action(&mut self.transport);
        self.time += began.elapsed();
        outcome
    }

    /// Returns how many messages came, each of which it checks.
    pub fn turn(&mut self) -> usize {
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
            assert!(transport.next_error().is_none(), "a peer is lost: {:?}", transport.dump(None));
            count
        })
    }

    pub fn send(&mut self, to: Endpoint, len: usize) -> bool {
        let id = self.address.id as usize;
        self.timed(|transport| {
            let bytes = noise::noise(transport.peers[to.index()].address.id as usize + 2 * id, len);
            transport.send_now(to, 0, len, false, |room: Span| _ = room.append_bytes(bytes)).unwrap()
        })
    }
}
