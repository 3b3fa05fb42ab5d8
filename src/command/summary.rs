//! Adding up the reports of a job's processes.

use super::output::bytes;
use crate::engine::{Bypass, ProcessReport};
use crate::link::address::Place;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

const MOST_SHOWN: usize = 16;
/// For each link, its name in JSON and for people, and the counters of the bytes that it carried.
const LINKS: [(&str, &str, &[&str]); 3] = [
    ("shm", "shared memory", &["shm_bytes_sent", "single_copy_bytes", "mapped_bytes"]),
    ("rdma", "RDMA", &["rdma_bytes_sent", "rdma_bytes"]),
    ("tcp", "TCP", &["tcp_bytes_sent"]),
];

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    from: String,
    to: Box<str>,
    route: String,
}

/// Processes on one kernel that share a host name or can share memory. Containers give a host many names.
#[derive(Default)]
struct Host {
    names: BTreeSet<String>,
    places: Vec<Place>,
    has_used_rdma: bool,
    has_used_tcp: bool,
}

impl Host {
    fn is_same(&self, other: &Self) -> bool {
        let shares = |ours: &Place| other.places.iter().any(|theirs| ours.can_share_with(theirs));
        !self.names.is_disjoint(&other.names) || self.places.iter().any(shares)
    }

    fn merge(mut self, mut other: Self) -> Self {
        self.places.retain(|place| !other.places.contains(place));
        other.places.extend(self.places);
        other.names.extend(self.names);
        other.has_used_rdma |= self.has_used_rdma;
        other.has_used_tcp |= self.has_used_tcp;
        other
    }
}

#[derive(Default, Serialize)]
pub struct Summary {
    pub ranks: usize,
    /// Each by the first of its names.
    hosts: Vec<String>,
    paths: BTreeSet<Path>,
    /// Among several.
    hosts_without_rdma: Vec<String>,
    hosts_using_tcp: Vec<String>,
    /// The bytes that each carried.
    links: BTreeMap<&'static str, u64>,
    /// What went past ferrule, in words.
    pub bypassed: Vec<String>,
    /// Over all ranks.
    counters: BTreeMap<String, u64>,
    most_pinned_bytes: u64,
    #[serde(skip)]
    processes: BTreeSet<u64>,
    #[serde(skip)]
    hosts_by_kernel: BTreeMap<u64, Vec<Host>>,
    #[serde(skip)]
    bypasses: BTreeSet<Bypass>,
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn shortened(mut items: Vec<String>) -> Vec<String> {
    if items.len() > MOST_SHOWN {
        let more = items.split_off(MOST_SHOWN).len();
        items.push(format!("and {more} more, which --json lists"));
    }
    items
}

impl Summary {
    pub fn add(&mut self, report: ProcessReport) {
        let ProcessReport { host, process, place, has_neighbours, bypasses, counters, routes } = report;
        let count = |name: &str| counters.get(name).copied().unwrap_or(0);
        for (link, _, names) in LINKS {
            let total = self.links.entry(link).or_default();
            if link != "shm" || has_neighbours {
                *total = names.iter().copied().map(count).fold(*total, u64::saturating_add);
            }
        }
        self.processes.insert(process);
        self.bypasses.extend(bypasses);
        self.most_pinned_bytes = self.most_pinned_bytes.max(count("pinned_bytes"));
        let (has_used_rdma, has_used_tcp) = (!routes.is_empty(), count("tcp_bytes_sent") > 0);
        let new = Host { names: [host.clone()].into(), places: vec![place], has_used_rdma, has_used_tcp };
        let hosts = self.hosts_by_kernel.entry(place.boot).or_default();
        let same = Vec::from_iter(hosts.extract_if(.., |known| known.is_same(&new)));
        hosts.push(same.into_iter().fold(new, Host::merge));
        self.paths.extend(routes.into_iter().map(|(to, route)| Path { from: host.clone(), to, route }));
        for (name, count) in counters {
            let total = self.counters.entry(name).or_default();
            *total = total.saturating_add(count);
        }
    }

    /// Adds what only the launcher's flags show.
    pub fn note(&mut self, bypass: Bypass) {
        self.bypasses.insert(bypass);
    }

    fn count(&self, names: &[&str]) -> u64 {
        names.iter().filter_map(|&name| self.counters.get(name)).fold(0, |sum, &count| sum.saturating_add(count))
    }

    fn names_of_hosts(&self, is_wanted: impl Fn(&Host) -> bool) -> Vec<String> {
        let wanted = self.hosts_by_kernel.values().flatten().filter(|host| is_wanted(host));
        let mut names = Vec::from_iter(wanted.filter_map(|host| host.names.first().cloned()));
        names.sort();
        names
    }

    fn explain(&self, bypass: &Bypass) -> Option<String> {
        match bypass {
            Bypass::Messages(stack) => Some(format!("messages went by Open MPI's {stack}")),
            Bypass::Neighbours(mpi) => {
                Some(format!("traffic within a host went by {mpi}'s own shared memory (see --on-host)"))
            }
            Bypass::SomePeers => {
                Some("messages for some ranks were left to Open MPI's own BTLs, such as its TCP".into())
            }
            Bypass::Windows => (self.count(&["puts", "gets", "atomics"]) == 0)
                .then(|| "windows bypassed ferrule: the job made some, and no put, get or atomic came to it".into()),
        }
    }

    /// Fills in what only all reports together show.
    pub fn conclude(&mut self) {
        self.ranks = self.processes.len();
        self.hosts = self.names_of_hosts(|_| true);
        self.hosts_without_rdma = self.names_of_hosts(|host| self.hosts.len() > 1 && !host.has_used_rdma);
        self.hosts_using_tcp = self.names_of_hosts(|host| host.has_used_tcp);
        self.bypassed = self.bypasses.iter().filter_map(|bypass| self.explain(bypass)).collect();
    }

    fn path_lines(&self) -> Vec<String> {
        let mut lines = Vec::from_iter((self.links["shm"] > 0).then(|| "shared memory".into()));
        if !self.hosts_using_tcp.is_empty() {
            lines.push(format!("TCP from {}", shortened(self.hosts_using_tcp.clone()).join(", ")));
        }
        lines.extend(self.paths.iter().map(|Path { from, to, route }| format!("{from} to {to}: {route}")));
        if lines.is_empty() {
            lines.push("none: ferrule carried nothing between ranks".into());
        }
        shortened(lines)
    }

    pub fn text(&self) -> String {
        let count = |name: &str| self.count(&[name]);
        let used = LINKS.iter().filter(|(name, ..)| self.links[name] > 0);
        let links = used.map(|(name, words, _)| format!("{} by {words}", bytes(self.links[name]))).collect();
        let mut protocols =
            vec![format!("{} copied in {} fragments", bytes(count("bytes_sent")), count("fragments_sent"))];
        for (name, counter) in [("by RDMA put and get", "rdma_bytes"), ("by single copy", "single_copy_bytes")] {
            protocols.push(format!("{} {name}", bytes(count(counter))));
        }
        let tagged = ["tiny", "short", "eager", "rendezvous"].map(|name| (name, count(&format!("{name}_messages"))));
        let tagged = tagged.into_iter().filter(|&(_, messages)| messages > 0).map(|(name, messages)| {
            format!("{} {name} in {messages} messages", bytes(count(&format!("{name}_bytes"))))
        });
        let (hits, stalls) = (count("pins_reused"), self.count(&["credit_stalls", "starved_messages"]));
        let rows = [
            ("Path", self.path_lines()),
            ("Links", links),
            ("Not counted", self.bypassed.clone()),
            ("Bytes", protocols),
            ("Tagged", tagged.collect()),
            (
                "One-sided",
                vec![format!("{} puts, {} gets, {} atomics", count("puts"), count("gets"), count("atomics"))],
            ),
            ("Credit stalls", vec![format!("{stalls}; {} sends waited for room", count("fragments_backlogged"))]),
            ("Cache hits", vec![format!("{hits} of {} registrations", self.count(&["pins_reused", "pins"]))]),
            ("Failovers", vec![format!("{}; {} peers lost", count("failovers"), count("peers_lost"))]),
            (
                "Pinned memory",
                vec![format!(
                    "{} at the end, at most {} a rank",
                    bytes(count("pinned_bytes")),
                    bytes(self.most_pinned_bytes)
                )],
            ),
        ];
        let rows = rows.iter().filter(|(_, lines)| !lines.is_empty());
        let rows: String =
            rows.map(|(name, lines)| format!("\n  {name:15}{}", lines.join(&format!("\n{:17}", "")))).collect();
        format!("report of {} on {}{rows}", plural(self.ranks, "rank"), plural(self.hosts.len(), "host"))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn report(host: &str, process: u64, (boot, network_namespace): (u64, u64), counter: &str) -> ProcessReport {
        let place = Place { boot, network_namespace, ..zerocopy::FromZeros::new_zeroed() };
        let (bypasses, routes) = Default::default();
        ProcessReport {
            host: host.into(),
            process,
            place,
            has_neighbours: true,
            bypasses,
            counters: [(counter.into(), 3)].into(),
            routes,
        }
    }

    fn sum(reports: impl IntoIterator<Item = ProcessReport>) -> Summary {
        let mut summary = Summary::default();
        reports.into_iter().for_each(|report| summary.add(report));
        summary.conclude();
        summary
    }

    #[test]
    fn each_link_has_the_bytes_that_it_carried() {
        let routes = vec![("b".into(), "RoCE".into())];
        let summary = sum([
            ProcessReport { routes, ..report("a", 1, (1, 1), "rdma_bytes_sent") },
            report("b", 2, (2, 1), "rdma_bytes"),
            report("c", 3, (3, 1), "tcp_bytes_sent"),
        ]);
        let lines = ["Path           TCP from c", "               a to b: RoCE", "Links          6 B by RDMA"];
        assert!(summary.text().contains(&lines.join("\n  ")) && !summary.text().contains("shared memory"));
        assert_eq!(summary.hosts_without_rdma, ["b", "c"]);
    }

    #[test]
    fn hosts_are_told_apart_by_more_than_their_names() {
        let all = [("x", (1, 1)), ("y", (1, 2)), ("y", (1, 1)), ("z", (1, 3)), ("x", (2, 1))];
        let summary = sum(all.into_iter().zip([1, 2, 2, 3, 4]).map(|((host, at), id)| report(host, id, at, "puts")));
        assert_eq!((summary.ranks, summary.hosts), (4, ["x", "x", "z"].map(String::from).into()));
    }
}
