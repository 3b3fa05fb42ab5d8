//! The outcome of a check: a row for each port, and a column for each host.

use crate::command::orders::Measures;
use crate::command::output::{Colour, figure};
use serde::Serialize;

/// A link is slow with less than half the bandwidth of the median link, or more than three times its latency.
const SLOW_BANDWIDTH: f64 = 0.5;
const SLOW_LATENCY: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Slow,
    Broken,
}

#[derive(Serialize)]
pub struct Link {
    pub from: String,
    /// `None` is shared memory.
    pub port: Option<String>,
    pub to: String,
    pub verdict: Verdict,
    #[serde(flatten)]
    measures: Option<Measures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Link {
    /// It is broken until it has been tried.
    pub fn new(from: String, port: Option<&str>, to: String, error: Option<&str>) -> Self {
        Self {
            from,
            port: port.map(Into::into),
            to,
            verdict: Verdict::Broken,
            measures: None,
            error: error.map(Into::into),
        }
    }

    pub fn conclude(&mut self, outcome: Result<Measures, String>) {
        match outcome {
            Ok(measures) => (self.verdict, self.measures) = (Verdict::Ok, Some(measures)),
            Err(error) => self.error = Some(error),
        }
    }

    pub fn has_error(&self) -> bool {
        self.error.is_some()
    }

    /// A broken link has none.
    pub fn route(&self) -> Option<&str> {
        self.measures.as_ref().map(|measures| &measures.route[..])
    }

    fn row(&self) -> String {
        format!("{} {}", self.from, self.port.as_deref().unwrap_or("shared memory"))
    }

    fn cell(&self) -> String {
        let mark = if self.verdict == Verdict::Slow { "SLOW " } else { "" };
        let figures =
            |each: &Measures| format!("{mark}{} / {}", figure(each.latency_us), figure(each.megabytes_per_second));
        self.measures.as_ref().map_or("BROKEN".into(), figures)
    }
}

pub fn mark_the_slow(links: &mut [Link]) {
    for is_remote in [false, true] {
        let is_alike = |link: &Link| link.port.is_some() == is_remote;
        // Of two in the middle the better counts, so that one slow rail of two stands out.
        let median = |cost: fn(&Measures) -> f64| {
            let alike = links.iter().filter(|link| is_alike(link));
            let mut costs: Vec<_> = alike.filter_map(|link| link.measures.as_ref().map(cost)).collect();
            costs.sort_by(f64::total_cmp);
            costs.get(costs.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
        };
        let (latency, bandwidth) = (median(|each| each.latency_us), -median(|each| -each.megabytes_per_second));
        let is_slow = |each: &Measures| {
            each.latency_us > SLOW_LATENCY * latency || each.megabytes_per_second < SLOW_BANDWIDTH * bandwidth
        };
        let slow = links.iter_mut().filter(|link| is_alike(link) && link.measures.as_ref().is_some_and(is_slow));
        slow.for_each(|link| link.verdict = Verdict::Slow);
    }
}

pub fn text(links: &[Link]) -> String {
    let rows: Vec<_> = links.chunk_by(|one, other| one.row() == other.row()).collect();
    let mut hosts: Vec<_> = rows.iter().map(|row| &row[0].from).collect();
    hosts.dedup();
    let label = links.iter().map(|link| link.row().len()).max().unwrap_or(0);
    let width = 3 + links.iter().map(|link| link.cell().len().max(link.to.len())).max().unwrap_or(0);
    let heads: String = hosts.iter().map(|host| format!("{host:>width$}")).collect();
    let mut text = format!("Latency in microseconds / bandwidth in MB/s\n\n{:label$}{heads}\n", "");
    for row in rows {
        let cell = |host: &&String| match row.iter().find(|link| link.to == **host) {
            None => format!("{:>width$}", "-"),
            Some(link) => [Colour::Green, Colour::Yellow, Colour::Red][link.verdict as usize]
                .paint(&format!("{:>width$}", link.cell())),
        };
        text += &format!("{:label$}{}\n", row[0].row(), hosts.iter().map(cell).collect::<String>());
    }
    for link in links {
        text.extend(link.error.iter().map(|error| format!("\n{} to {}: {error}\n", link.row(), link.to)));
    }
    let count = |verdict| links.iter().filter(|link| link.verdict == verdict).count();
    let operations: usize = links.iter().filter_map(|link| link.measures.as_ref()).map(|each| each.operations).sum();
    let [ok, slow, broken] = [Verdict::Ok, Verdict::Slow, Verdict::Broken].map(count);
    text + &format!("\nLinks: {ok} ok, {slow} slow, {broken} broken. Operations audited: {operations}.\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_and_broken_links_stand_out() {
        let link = |from: &str, port, to: &str, figures: Option<(f64, f64)>| {
            let mut link = Link::new(from.into(), port, to.into(), None);
            let measures = figures.map(|(latency_us, megabytes_per_second)| Measures {
                route: String::new(),
                operations: 5,
                latency_us,
                megabytes_per_second,
            });
            link.conclude(measures.ok_or("no answer".into()));
            link
        };
        let mut links = [
            link("a", None, "a", Some((0.1, 50_000.0))),
            link("a", Some("x:1"), "b", Some((2.0, 12_000.0))),
            link("a", Some("y:1"), "b", Some((2.0, 3000.0))),
            link("b", Some("x:1"), "a", Some((9.0, 12_000.0))),
            link("b", Some("y:1"), "a", None),
        ];
        mark_the_slow(&mut links);
        let expected = "
                                  a                   b
a shared memory       0.100 / 50000                   -
a x:1                             -        2.00 / 12000
a y:1                             -    SLOW 2.00 / 3000
b x:1             SLOW 9.00 / 12000                   -
b y:1                        BROKEN                   -

b y:1 to a: no answer

Links: 2 ok, 2 slow, 1 broken. Operations audited: 20.
";
        // Colour depends on where the tests' output goes.
        let plain = ["\x1b[1;31m", "\x1b[1;32m", "\x1b[1;33m", "\x1b[0m"]
            .iter()
            .fold(text(&links), |text, code| text.replace(code, ""));
        assert!(plain.ends_with(expected), "{plain}");
    }
}
