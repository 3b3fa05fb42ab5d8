//! What an engine says about itself: counters, paths, and its part of `ferrule run --report`.

use super::{AwaitedRank, Engine};
use crate::base::error::Result;
use crate::device::port::Port;
use crate::link::address::{Address, Place};
use crate::transport::{COUNTER_NAMES, Endpoint};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::sync::OnceLock;

/// What a line with a report begins with, after the name that all of ferrule's lines have.
pub const REPORT_MARK: &str = "report of a process: ";
/// The rest of a line takes less than 500 bytes.
const COUNTER_BYTES_PER_LINE: usize = 500;

/// Traffic that the host may have sent past ferrule, where no counter sees it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bypass {
    /// Another stack, of this name, carried all messages.
    Messages(String),
    /// The MPI of this name carried the traffic within each host.
    Neighbours(String),
    /// Other BTLs carried the messages for some peers.
    SomePeers,
    /// The process made windows. Only the counters show whether they used ferrule.
    Windows,
}

/// They belong to the process, which may open one engine after another.
static BYPASSES: Mutex<BTreeSet<Bypass>> = Mutex::new(BTreeSet::new());

impl Bypass {
    pub fn note(self) {
        BYPASSES.lock().insert(self);
    }
}

#[derive(Serialize, Deserialize)]
pub struct ProcessReport {
    pub host: String,
    /// The id of the process's first engine to report.
    pub process: u64,
    pub place: Place,
    /// Without any, what went through shared memory went from the process to itself.
    pub has_neighbours: bool,
    pub bypasses: BTreeSet<Bypass>,
    pub counters: BTreeMap<String, u64>,
    /// Each other host, with each route to it.
    pub routes: Vec<(Box<str>, String)>,
}

impl Engine {
    /// The values are in the order of `COUNTER_NAMES`.
    fn counters(&self) -> [u64; COUNTER_NAMES.len()] {
        self.enter().with_levels_updated().counters()
    }

    pub fn counter(&self, name: &CStr) -> Option<u64> {
        COUNTER_NAMES.iter().position(|&known| known == name).map(|index| self.counters()[index])
    }

    /// `memory` is what all communicators hold now, of which the counter keeps the most.
    #[inline(always)]
    pub fn count_collective(&self, is_served: bool, memory: usize) {
        let counters = &mut self.enter().counters;
        *if is_served { &mut counters.collectives } else { &mut counters.collectives_passed_down } += 1;
        counters.collective_memory = counters.collective_memory.max(memory as u64);
    }

    /// Replaces what `ferrule inspect` shows of one collective.
    pub fn note_awaited_rank(&self, earlier: Option<AwaitedRank>, now: Option<AwaitedRank>) {
        let awaited = &mut self.enter().awaited_ranks;
        awaited.retain(|&each| Some(each) != earlier);
        awaited.extend(now);
    }

    pub fn counters_as_text(&self) -> String {
        self.enter().with_levels_updated().counters_as_text()
    }

    /// See `Transport::describe`.
    pub fn describe(&self, peer: Endpoint) -> Result<String> {
        self.enter().describe(peer)
    }

    /// See `Transport::path_to`.
    pub fn path_to(&self, peer: Endpoint) -> Result<String> {
        self.enter().path_to(peer)
    }

    /// See `Transport::dump`.
    pub fn dump(&self, only: Option<Endpoint>) -> Result<String> {
        self.enter().with_levels_updated().dump(only)
    }

    /// The RDMA ports in use, or why there is no RDMA. The error's status is `Unreachable` unless something is wrong.
    pub fn rdma_ports(&self) -> Result<Vec<Port>> {
        Ok(self.enter().link.rdma().map_err(Clone::clone)?.ports().to_vec())
    }

    /// A few lines for the counters and one for each route, as srun keeps only lines of up to 1,024 bytes whole.
    pub fn report_lines(&self) -> Vec<String> {
        static PROCESS: OnceLock<u64> = OnceLock::new();
        let (mut parts, mut room) = (Vec::<BTreeMap<String, u64>>::new(), 0);
        for (name, count) in COUNTER_NAMES.iter().map(|name| name.to_string_lossy()).zip(self.counters()) {
            let len = format!("{name:?}:{count},").len();
            if len > room {
                parts.push(BTreeMap::new());
                room = COUNTER_BYTES_PER_LINE;
            }
            room -= len;
            parts.last_mut().expect("the first counter finds no room").insert(name.into(), count);
        }
        let routes = self.enter().link.rdma().map_or_else(|_| Vec::new(), |rdma| rdma.routes_used());
        let routes = routes.into_iter().map(|route| (BTreeMap::new(), vec![route]));
        let process = *PROCESS.get_or_init(|| self.address.id);
        // An engine that may not use shared memory has an address of a made-up place.
        let place = Address::generate().map_or(self.address.place, |address| address.place);
        let has_neighbours = self.enter().link.first_ref().has_neighbours();
        let line = |(counters, routes)| {
            let (host, bypasses) = (self.address.host_name.to_string(), BYPASSES.lock().clone());
            let report = ProcessReport { host, process, place, has_neighbours, bypasses, counters, routes };
            format!("{REPORT_MARK}{}", serde_json::to_string(&report).expect("its keys are text"))
        };
        parts.into_iter().map(|counters| (counters, Vec::new())).chain(routes).map(line).collect()
    }
}
