//! `ferrule check`: choosing the links, having each tried, and reporting.

mod assumptions;
mod echo;
mod hardware;
mod ledger;
mod matrix;
mod trial;
mod turns;

pub use echo::start_echoing;
pub use hardware::try_assumption;
pub use trial::Setup;

use super::arguments::Check;
use super::job::{Job, out_of_turn};
use super::orders::{Card, Order, Reply};
use super::output::{print, print_json};
use super::{Exit, bench, failure, orders};
use crate::base::error::Result;
use matrix::{Link, Verdict};
use serde_json::{Value, json};
use turns::{Turn, take_turns, together};

/// The message sizes of the bench that `--save` adds.
const SAVED_SIZES: [usize; 5] = [8, 1 << 10, 8 << 10, 64 << 10, 1 << 20];

/// Each port of each host to each other host, and each host's shared memory. A link without an error gets a turn.
fn plan(job: &Job, cards: &[Card], seconds: u64) -> (Vec<Link>, Vec<Turn>) {
    let (hosts, mut links, mut turns) = (job.hosts(), Vec::new(), Vec::new());
    let name = |rank: usize| job.ranks[rank].host.clone();
    let fullest =
        hosts.iter().map(|ranks| &cards[ranks[0]].ports).max_by_key(|ports| ports.len()).expect("there is one");
    for ranks in &hosts {
        let (from, Card { ports, absence, .. }) = (ranks[0], &cards[ranks[0]]);
        let mut add = |port: Option<&str>, to: usize, fault: Option<&str>| {
            let order = Order::Check { port: port.map(Into::into), peer: cards[to].address.clone(), seconds };
            turns.extend(fault.is_none().then_some(Turn { from, to, order }));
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
    (links, turns)
}

#[derive(serde::Serialize)]
struct Checked {
    ok: bool,
    links: Vec<Link>,
    assumptions: Vec<assumptions::Finding>,
}

/// With `--save`, each host's doctor reports first, into `doctors`, as that may explain why the rest fails.
fn run(options: &Check, doctors: &mut Vec<Value>) -> Result<Checked> {
    let (mut job, seconds) = (Job::start(&options.launch)?, options.link_timeout);
    if options.save.is_some() {
        let order = || Order::Doctor { mpirun: options.launch.common.mpirun.clone() };
        let turns: Vec<_> =
            job.hosts().iter().map(|ranks| Turn { from: ranks[0], to: ranks[0], order: order() }).collect();
        for reply in together(&mut job, &turns, seconds)? {
            let Reply::Examined(report) = reply else { return Err(out_of_turn()) };
            doctors.push(report);
        }
    }
    if job.ranks.len() < 2 {
        return Err(failure("check needs two hosts, or two ranks on one: give --host a,b or -n 2"));
    }
    let cards = job.open(&Vec::from_iter(0..job.ranks.len()), true)?;
    let (mut links, turns) = plan(&job, &cards, seconds);
    let replies = take_turns(&mut job, turns, seconds, "links")?;
    for (link, reply) in links.iter_mut().filter(|link| !link.has_error()).zip(replies) {
        let Reply::Checked(outcome) = reply else { return Err(out_of_turn()) };
        link.conclude(outcome);
    }
    matrix::mark_the_slow(&mut links);
    let assumptions = assumptions::try_all(&mut job, &cards, &links, options)?;
    let ok = links.iter().all(|link| link.verdict != Verdict::Broken)
        && assumptions.iter().all(|finding| finding.verdict != orders::Verdict::Failed);
    Ok(Checked { ok, links, assumptions })
}

/// A part that has failed is saved as its error, since a report of a fault needs that most.
fn section(outcome: &Result<impl serde::Serialize>) -> Value {
    outcome.as_ref().map_or_else(|error| json!({ "error": error.to_string() }), |part| json!(part))
}

pub fn check(options: Check) -> Result<Exit> {
    let save = |text: String| {
        let write =
            |file| std::fs::write(file, text).map_err(|error| failure(format!("cannot write {file:?}: {error}")));
        options.save.as_ref().map_or(Ok(()), write)
    };
    // A file that cannot be written is refused before the long part.
    save(String::new())?;
    let mut doctors = Vec::new();
    let outcome = run(&options, &mut doctors);
    if options.save.is_some() {
        let (version, bench) = (env!("CARGO_PKG_VERSION"), section(&bench::run(&options.launch, &SAVED_SIZES)));
        save(format!(
            "{:#}\n",
            json!({ "version": version, "doctor": doctors, "check": section(&outcome), "bench": bench })
        ))?;
    }
    let checked = outcome?;
    match options.launch.common.json {
        true => print_json(&checked)?,
        false => print(matrix::text(&checked.links) + &assumptions::text(&checked.assumptions))?,
    }
    Ok((!checked.ok).into())
}
