//! What ferrule assumes of real adapters and switches: choosing the trials, and showing their outcomes.

use super::matrix::{Link, Verdict as LinkVerdict};
use super::turns::{Turn, take_turns, together};
use crate::base::error::Result;
use crate::command::arguments::Check;
use crate::command::job::{Job, out_of_turn};
use crate::command::orders::{Assumption, Card, Order, Reply, Verdict};
use crate::command::output::Colour;
use serde::Serialize;

/// So many hosts at most write to one at once, to congest its switch port.
const MOST_WRITERS: usize = 8;

#[derive(Serialize)]
pub struct Finding {
    name: Assumption,
    pub verdict: Verdict,
    #[serde(flatten)]
    place: Option<Place>,
    text: String,
}

#[derive(Serialize)]
struct Place {
    from: String,
    ports: Vec<String>,
    to: String,
}

/// Two ranks on different hosts, and the links from the first to the second.
struct Pair<'a> {
    from: usize,
    to: usize,
    links: Vec<&'a Link>,
}

impl Pair<'_> {
    fn working_ports(&self) -> Vec<String> {
        self.links
            .iter()
            .filter(|link| link.verdict != LinkVerdict::Broken)
            .filter_map(|link| link.port.clone())
            .collect()
    }
}

struct Planner<'a> {
    cards: &'a [Card],
    hosts: Vec<String>,
    links: &'a [Link],
}

impl Planner<'_> {
    fn pair(&self, from: usize, to: usize) -> Pair<'_> {
        let is_theirs = |link: &&Link| {
            (&link.from, &link.to) == (&self.hosts[from], &self.hosts[to])
                && link.port.as_ref().is_some_and(|port| self.cards[from].ports.contains(port))
        };
        Pair { from, to, links: self.links.iter().filter(is_theirs).collect() }
    }

    fn place(&self, pair: &Pair<'_>, ports: &[String]) -> Place {
        Place { from: self.hosts[pair.from].clone(), ports: ports.into(), to: self.hosts[pair.to].clone() }
    }

    fn trial(&self, name: Assumption, pair: &Pair<'_>, ports: &[String], seconds: u64) -> (Turn, (Assumption, Place)) {
        let order = Order::Try { name, ports: ports.into(), peer: self.cards[pair.to].address.clone(), seconds };
        (Turn { from: pair.from, to: pair.to, order }, (name, self.place(pair, ports)))
    }
}

fn findings_of(replies: Vec<Reply>, labels: Vec<(Assumption, Place)>) -> Result<Vec<Finding>> {
    let finding = |(reply, (name, place))| match reply {
        Reply::Tried(verdict, text) => Ok(Finding { name, verdict, place: Some(place), text }),
        _ => Err(out_of_turn()),
    };
    replies.into_iter().zip(labels).map(finding).collect()
}

/// Each host takes part in the trials of one pair, so that their time does not grow with the cluster.
pub fn try_all(job: &mut Job, cards: &[Card], links: &[Link], options: &Check) -> Result<Vec<Finding>> {
    let planner = Planner { cards, hosts: job.ranks.iter().map(|rank| rank.host.clone()).collect(), links };
    let (leaders, seconds): (Vec<_>, _) = (job.hosts().iter().map(|ranks| ranks[0]).collect(), options.link_timeout);
    let pairs: Vec<_> = leaders.chunks(2).map(|two| planner.pair(two[0], *two.get(1).unwrap_or(&leaders[0]))).collect();
    let (mut found, mut trials) = (Vec::new(), Vec::new());
    for pair in &pairs {
        for link in &pair.links {
            let port = link.port.as_slice();
            let Some(route) = link.route() else {
                trials.push(planner.trial(Assumption::PathMtu, pair, port, seconds));
                continue;
            };
            let (place, text) = (Some(planner.place(pair, port)), format!("full packets passed both ways on {route}"));
            found.push(Finding { name: Assumption::PathMtu, verdict: Verdict::Held, place, text });
            trials.push(planner.trial(Assumption::RingOrder, pair, port, seconds));
        }
        let ports = pair.working_ports();
        let names = [Assumption::PutVisibility, Assumption::ConnectionRate].into_iter().filter(|_| !ports.is_empty());
        trials.extend(names.map(|name| planner.trial(name, pair, &ports, seconds)));
    }
    let (turns, labels) = trials.into_iter().unzip();
    found.extend(findings_of(take_turns(job, turns, seconds, "assumptions")?, labels)?);

    let to_the_first = leaders[1..].iter().map(|&from| planner.pair(from, leaders[0]));
    let writers = to_the_first.filter(|pair| !pair.working_ports().is_empty()).take(MOST_WRITERS);
    let (turns, labels): (Vec<_>, Vec<_>) =
        writers.map(|pair| planner.trial(Assumption::LosslessClass, &pair, &pair.working_ports(), seconds)).unzip();
    let mut loaded = findings_of(together(job, &turns, seconds)?, labels)?;
    if let [only @ Finding { verdict: Verdict::Held, .. }] = &mut loaded[..] {
        only.verdict = Verdict::Untried;
        only.text += ", but one writer cannot congest a switch: give three hosts or more";
    }
    found.extend(loaded);

    let with_two_rails = pairs.iter().find(|pair| pair.working_ports().len() > 1);
    if let Some((pair, wait)) = with_two_rails.zip(options.pull_cable) {
        let (turn, label) = planner.trial(Assumption::FailoverTime, pair, &pair.working_ports(), wait);
        found.extend(findings_of(together(job, &[turn], wait)?, vec![label])?);
    }
    for name in Assumption::ALL {
        let text = match (name, with_two_rails) {
            _ if found.iter().any(|finding| finding.name == name) => continue,
            (Assumption::FailoverTime, Some(_)) => "someone must pull a cable: run again with --pull-cable SECONDS",
            (Assumption::FailoverTime, None) => "it needs two hosts with two rails, and --pull-cable SECONDS",
            _ => "it needs two hosts with RDMA between them",
        };
        found.push(Finding { name, verdict: Verdict::Untried, place: None, text: text.into() });
    }
    found.sort_by_key(|finding| (finding.name, finding.verdict));
    Ok(found)
}

/// Every warning and failure gets a line. Of other findings that are alike, the first stands for all.
pub fn text(findings: &[Finding]) -> String {
    let is_alike = |one: &Finding, next: &Finding| {
        (one.name, one.verdict) == (next.name, next.verdict)
            && !matches!(one.verdict, Verdict::Warning | Verdict::Failed)
    };
    let line = |alike: &[Finding]| {
        let Finding { name, verdict, place, text } = &alike[0];
        let mark = match verdict {
            Verdict::Held => Colour::Green.paint("held    "),
            Verdict::Measured => "measured".into(),
            Verdict::Untried => "untried ".into(),
            Verdict::Warning => Colour::Yellow.paint("warning "),
            Verdict::Failed => Colour::Red.paint("FAILED  "),
        };
        let place = place.as_ref().map(|Place { from, ports, to }| format!("{from} {} to {to}: ", ports.join(",")));
        let more = if alike.len() > 1 { format!(" (and {} more)", alike.len() - 1) } else { String::new() };
        let name = serde_json::to_value(name).expect("it is a word");
        format!("{mark} {:16} {}{text}{more}\n", name.as_str().unwrap_or_default(), place.unwrap_or_default())
    };
    format!("\nAssumptions about the hardware\n\n{}", findings.chunk_by(is_alike).map(line).collect::<String>())
}
