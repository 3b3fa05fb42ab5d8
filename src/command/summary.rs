//! `ferrule run --report`: taking the ranks' reports out of a job's standard error, and adding them up.

use super::output::{bytes, print_json};
use super::process::pass_signals_to;
use super::{Exit, failure};
use crate::base::error::{Result, tell_user};
use crate::engine::{ProcessReport, REPORT_MARK};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write, stderr};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

const MOST_PATHS_SHOWN: usize = 16;

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    from: String,
    to: Box<str>,
    route: String,
}

#[derive(Default, Serialize)]
struct Summary {
    ranks: u64,
    hosts: BTreeSet<String>,
    paths: BTreeSet<Path>,
    /// Among several.
    hosts_without_rdma: Vec<String>,
    /// Over all ranks.
    counters: BTreeMap<String, u64>,
    most_pinned_bytes: u64,
}

impl Summary {
    fn add(&mut self, ProcessReport { host, counters, routes }: ProcessReport) {
        self.ranks += u64::from(!counters.is_empty());
        self.most_pinned_bytes = self.most_pinned_bytes.max(counters.get("pinned_bytes").copied().unwrap_or(0));
        counters.into_iter().for_each(|(name, count)| *self.counters.entry(name).or_default() += count);
        self.paths.extend(routes.into_iter().map(|(to, route)| Path { from: host.clone(), to, route }));
        self.hosts.insert(host);
    }

    fn conclude(&mut self) {
        let with_rdma: BTreeSet<_> = self.paths.iter().map(|path| &path.from).collect();
        self.hosts_without_rdma =
            self.hosts.iter().filter(|host| self.hosts.len() > 1 && !with_rdma.contains(host)).cloned().collect();
    }

    /// Takes the reports out of `pending`, and gives the rest, but for an unfinished line that may become one.
    fn sift(&mut self, pending: &mut Vec<u8>) -> Vec<u8> {
        let (mark, mut others) = (format!("ferrule: {REPORT_MARK}").into_bytes(), Vec::new());
        for line in std::mem::take(pending).split_inclusive(|&byte| byte == b'\n') {
            let start = (0..line.len()).find(|&at| mark.starts_with(&line[at..line.len().min(at + mark.len())]));
            let (before, rest) = line.split_at(start.unwrap_or(line.len()));
            match rest.get(mark.len()..).map(serde_json::from_slice) {
                _ if !rest.ends_with(b"\n") => *pending = rest.into(),
                Some(Ok(report)) => self.add(report),
                _ => {
                    others.extend(line);
                    continue;
                }
            }
            // What `--tag-output` puts before a report goes with it.
            if rest.is_empty() || !before.trim_ascii_end().ends_with(b"<stderr>:") {
                others.extend(before);
            }
        }
        others
    }

    fn text(&self) -> String {
        let count = |name: &str| self.counters.get(name).copied().unwrap_or(0);
        let by_tcp = self.hosts_without_rdma.iter().map(|host| format!("{host} used no RDMA: any traffic went by TCP"));
        let by_rdma = self.paths.iter().map(|Path { from, to, route }| format!("{from} to {to}: {route}"));
        let mut paths: Vec<_> = by_tcp.chain(by_rdma).collect();
        if paths.len() > MOST_PATHS_SHOWN {
            let more = paths.split_off(MOST_PATHS_SHOWN).len();
            paths.push(format!("and {more} more, which --json lists"));
        } else if paths.is_empty() {
            paths.push("shared memory".into());
        }
        let mut protocols =
            vec![format!("{} copied in {} fragments", bytes(count("bytes_sent")), count("fragments_sent"))];
        for (name, counter) in [("by RDMA put and get", "rdma_bytes"), ("by single copy", "single_copy_bytes")] {
            protocols.push(format!("{} {name}", bytes(count(counter))));
        }
        let tagged = ["tiny", "short", "eager", "rendezvous"].map(|name| (name, count(&format!("{name}_messages"))));
        let tagged = tagged.into_iter().filter(|&(_, messages)| messages > 0).map(|(name, messages)| {
            format!("{} {name} in {messages} messages", bytes(count(&format!("{name}_bytes"))))
        });
        let (hits, stalls) = (count("pins_reused"), count("credit_stalls") + count("starved_messages"));
        let rows = [
            ("Path", paths),
            ("Bytes", protocols),
            ("Tagged", tagged.collect()),
            (
                "One-sided",
                vec![format!("{} puts, {} gets, {} atomics", count("puts"), count("gets"), count("atomics"))],
            ),
            ("Credit stalls", vec![format!("{stalls}; {} sends waited for room", count("fragments_backlogged"))]),
            ("Cache hits", vec![format!("{hits} of {} registrations", hits + count("pins"))]),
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
        let plural = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        format!("report of {} on {}{rows}", plural(self.ranks as usize, "rank"), plural(self.hosts.len(), "host"))
    }
}

pub fn run_and_report(mut mpirun: Command, json: bool) -> Result<Exit> {
    let mut job =
        mpirun.stderr(Stdio::piped()).spawn().map_err(|error| failure(format!("cannot run mpirun: {error}")))?;
    pass_signals_to(job.id());
    let (mut errors, mut summary) = (job.stderr.take().expect("it is piped"), Summary::default());
    let (mut chunk, mut pending) = (vec![0; 64 << 10], Vec::new());
    while let Ok(len @ 1..) = errors.read(&mut chunk) {
        pending.extend(&chunk[..len]);
        let _ = stderr().write_all(&summary.sift(&mut pending));
    }
    let _ = stderr().write_all(&pending);
    let status = job.wait().map_err(failure)?;
    summary.conclude();
    match summary.ranks {
        _ if json => print_json(&summary)?,
        0 => tell_user("no report: no rank finalized over ferrule, or their standard error goes elsewhere"),
        _ => tell_user(summary.text()),
    }
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_was_left_to_tcp_comes_first() {
        let mut summary = Summary::default();
        for (host, to) in [("a", Some("b")), ("b", Some("a")), ("c", None)] {
            let routes = Vec::from_iter(to.map(|to| (to.into(), "RoCE".into())));
            summary.add(ProcessReport { host: host.into(), counters: BTreeMap::new(), routes });
        }
        summary.conclude();
        assert!(
            summary
                .text()
                .contains("Path           c used no RDMA: any traffic went by TCP\n                 a to b: RoCE")
        );
    }

    #[test]
    fn reports_are_taken_out_however_the_stream_is_cut() {
        let report = format!("ferrule: {REPORT_MARK}{}\n", r#"{"host":"a","counters":{"pinned_bytes":3},"routes":[]}"#);
        let damaged = format!("ferrule: {REPORT_MARK}{{\n");
        let stream = format!("one\nhalf{report}ferrule: two\n{damaged}{report}50%\r");
        for size in 1..stream.len() {
            let (mut summary, mut pending, mut others) = (Summary::default(), Vec::new(), Vec::new());
            for chunk in stream.as_bytes().chunks(size) {
                pending.extend(chunk);
                others.extend(summary.sift(&mut pending));
            }
            assert_eq!(String::from_utf8(others).unwrap(), format!("one\nhalfferrule: two\n{damaged}50%\r"));
            assert_eq!((summary.ranks, summary.counters["pinned_bytes"], summary.most_pinned_bytes), (2, 6, 3));
        }
    }
}
