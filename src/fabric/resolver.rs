//! Getting from a peer's short address to a peer that can be sent to, by its directory and then by probes. No step blocks.

use crate::base::error::Result;
use crate::engine::Engine;
use crate::link::address::Address;
use crate::link::short::ShortAddress;
use crate::link::tcp::directory::{Enquirer, Enquiry};
use crate::transport::Endpoint as Peer;
use hashbrown::HashMap;
use std::time::Duration;

/// Each enquiry holds up to five descriptors.
const MOST_ENQUIRIES: usize = 32;
const PAUSE: Duration = Duration::from_micros(200);

/// Its tables are by the engines' ids.
pub struct Resolver {
    enquirer: Enquirer,
    enquiries: HashMap<u64, Enquiry>,
    answers: HashMap<u64, Result<Address>>,
}

impl Resolver {
    pub fn new(enquirer: Enquirer) -> Self {
        Self { enquirer, enquiries: HashMap::new(), answers: HashMap::new() }
    }

    /// Adds the peer to the engine, or gives `None` if it must be called again. An `expected` peer is completed first.
    pub fn add(&mut self, engine: &Engine, name: &ShortAddress, expected: Option<Peer>) -> Option<Result<Peer>> {
        let id = name.id;
        if !self.answers.contains_key(&id) {
            self.enquire(name);
        }
        let outcome = match self.answers.get(&id)? {
            Ok(address) => {
                expected.into_iter().for_each(|peer| engine.complete_peer(peer, address));
                let added = engine.try_to_add_peer(address)?;
                engine.warn_of_fallback(std::slice::from_ref(address), std::slice::from_ref(&added));
                added
            }
            Err(error) => Err(error.clone()),
        };
        self.forget(name);
        Some(outcome)
    }

    /// As `add`, for a control call, which may block.
    pub fn add_now(&mut self, engine: &Engine, name: &ShortAddress, expected: Option<Peer>) -> Result<Peer> {
        loop {
            match self.add(engine, name, expected) {
                Some(outcome) => return outcome,
                None => std::thread::sleep(PAUSE),
            }
        }
    }

    pub fn forget(&mut self, &ShortAddress { id, .. }: &ShortAddress) {
        self.enquiries.remove(&id);
        self.answers.remove(&id);
    }

    /// While there is no room it pursues the others, whose callers may never come back.
    fn enquire(&mut self, name: &ShortAddress) {
        let Self { enquirer, enquiries, answers } = self;
        if enquiries.len() < MOST_ENQUIRIES {
            enquiries.entry(name.id).or_insert_with(|| Enquiry::new(*name));
        }
        let is_waiting_for_room = !enquiries.contains_key(&{ name.id });
        enquiries.retain(|&id, enquiry| {
            let answer = (is_waiting_for_room || id == name.id).then(|| enquirer.pursue(enquiry)).flatten();
            answer.map(|answer| answers.insert(id, answer)).is_none()
        });
    }
}
