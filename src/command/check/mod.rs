//! `ferrule check`: choosing the links, and having each tried while its two hosts do nothing else.

mod echo;
mod ledger;
mod matrix;
mod trial;

pub use echo::start_echoing;
pub use trial::try_link;

use super::arguments::Check;
use super::job::{Job, out_of_turn};
use super::orders::{Card, Order, Reply};
use super::output::{print, print_json, show_progress};
use super::{Exit, failure};
use crate::base::error::Result;
use matrix::{Link, Verdict};
use std::time::Duration;

/// Beyond a link's own time, for probing before it and closing after it.
const SLACK: Duration = Duration::from_secs(120);

/// A link to try: its place in the report, and its ranks.
#[derive(Clone, Copy)]
struct Trial {
    link: usize,
    from: usize,
    to: usize,
}

/// Each port of each host to each other host, and each host's shared memory.
fn plan(job: &Job, cards: &[Card]) -> (Vec<Link>, Vec<Trial>) {
    let (hosts, mut links, mut trials) = (job.hosts(), Vec::new(), Vec::new());
    let name = |rank: usize| job.ranks[rank].host.clone();
    let fullest =
        hosts.iter().map(|ranks| &cards[ranks[0]].ports).max_by_key(|ports| ports.len()).expect("there is one");
    for ranks in &hosts {
        let (from, Card { ports, absence, .. }) = (ranks[0], &cards[ranks[0]]);
        let mut add = |port: Option<&str>, to: usize, fault: Option<&str>| {
            trials.extend(fault.is_none().then_some(Trial { link: links.len(), from, to }));
            links.push(Link::new(name(from), port, name(to), fault));
        };
        ranks.get(1).into_iter().for_each(|&neighbour| add(None, neighbour, None));
        let others = hosts.iter().map(|ranks| ranks[0]).filter(|&to| to != from);
        ports.iter().for_each(|port| others.clone().for_each(|to| add(Some(port), to, None)));
        if let Some(absence) = absence {
            others.for_each(|to| add(Some("no port"), to, Some(absence)));
            continue;
        }
        // A port that is down on every host is probably just not cabled.
        for port in fullest.iter().filter(|port| !ports.contains(port)).take(fullest.len() - ports.len()) {
            let fault = "this host lacks a usable port that others have; run `ferrule doctor` there";
            others.clone().for_each(|to| add(Some(port), to, Some(fault)));
        }
    }
    (links, trials)
}

pub fn check(Check { link_timeout, launch }: Check) -> Result<Exit> {
    let mut job = Job::start(&launch)?;
    if job.ranks.len() < 2 {
        return Err(failure("check needs two hosts, or two ranks on one: give --host a,b or -n 2"));
    }
    let cards = job.open(&Vec::from_iter(0..job.ranks.len()), true)?;
    let ((mut links, mut waiting), mut running) = (plan(&job, &cards), Vec::<Trial>::new());
    let total = waiting.len();
    for done in 0..total {
        show_progress(&format!("{done} of {total} links tested"));
        let mut busy: std::collections::HashSet<_> =
            running.iter().flat_map(|trial| [&links[trial.link].from, &links[trial.link].to]).collect();
        waiting.retain(|&trial| {
            let Link { from, port, to, .. } = &links[trial.link];
            let is_free = !busy.contains(from) && !busy.contains(to);
            if is_free {
                let (port, peer) = (port.clone(), cards[trial.to].address.clone());
                job.order(trial.from, &Order::Check { port, peer, seconds: link_timeout });
                busy.extend([from, to]);
                running.push(trial);
            }
            !is_free
        });
        let (rank, reply) =
            job.next_reply(Duration::from_secs(link_timeout) + SLACK).inspect_err(|_| show_progress(""))?;
        let ended = running.extract_if(.., |trial| trial.from == rank).next();
        let (Some(trial), Reply::Checked(outcome)) = (ended, reply) else { return Err(out_of_turn()) };
        links[trial.link].conclude(outcome);
    }
    drop(job);
    show_progress("");
    matrix::mark_the_slow(&mut links);
    let is_sound = links.iter().all(|link| link.verdict != Verdict::Broken);
    match launch.common.json {
        true => print_json(&serde_json::json!({ "ok": is_sound, "links": links }))?,
        false => print(matrix::text(&links))?,
    }
    Ok((!is_sound).into())
}
