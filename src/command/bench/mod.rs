//! `ferrule bench`: tagged messages of each size between two ranks.

mod measure;
mod plot;

pub use measure::{measure, relax};

use super::arguments::{Bench, Launch};
use super::job::{Job, out_of_turn};
use super::orders::{Order, Reply, Row};
use super::output::{bytes, figure, print, print_json, show_progress};
use super::{Exit, failure};
use crate::base::error::Result;
use std::time::Duration;

/// For one size, which may be a gigabyte over a slow link.
const PATIENCE: Duration = Duration::from_secs(900);

fn table(title: &str, rows: &[Row]) -> String {
    let line =
        |[size, latency, bandwidth, rate]: [&str; 4]| format!("{size:>10}{latency:>16}{bandwidth:>20}{rate:>16}\n");
    let lines = rows.iter().map(|row| {
        let [latency, bandwidth, rate] =
            [row.latency_us, row.megabytes_per_second, row.messages_per_second].map(figure);
        line([&bytes(row.bytes as u64), &latency, &bandwidth, &rate])
    });
    format!(
        "{title}\n\n{}{}",
        line(["Size", "Latency, us", "Bandwidth, MB/s", "Messages/s"]),
        lines.collect::<String>()
    )
}

fn csv(rows: &[Row]) -> String {
    let lines = rows.iter().map(|row| {
        format!(
            "{},{}\n",
            row.bytes,
            [row.latency_us, row.megabytes_per_second, row.messages_per_second].map(figure).join(",")
        )
    });
    format!("bytes,latency_us,megabytes_per_second,messages_per_second\n{}", lines.collect::<String>())
}

#[derive(serde::Serialize)]
pub struct Benched {
    from: String,
    to: String,
    route: String,
    rows: Vec<Row>,
}

pub fn run(launch: &Launch, sizes: &[usize]) -> Result<Benched> {
    let mut job = Job::start(launch)?;
    let pair = match &job.hosts()[..] {
        [first, second, ..] => [first[0], second[0]],
        [only] if only.len() > 1 => [only[0], only[1]],
        _ => return Err(failure("bench needs two ranks: give -n 2 or --host a,b")),
    };
    let (cards, mut rows, mut route) = (job.open(&pair, false)?, Vec::new(), String::new());
    for &size in sizes {
        show_progress(&format!("measuring {}", bytes(size as u64)));
        for at in 0..2 {
            job.order(pair[at], &Order::Bench { peer: cards[1 - at].address.clone(), leads: at == 0, size });
        }
        for _ in pair {
            match job.next_reply(PATIENCE).inspect_err(|_| show_progress(""))? {
                (rank, Reply::Benched { row, path }) if rank == pair[0] => (_, route) = (rows.push(row), path),
                (_, Reply::Benched { .. }) => {}
                _ => return Err(out_of_turn()),
            }
        }
    }
    show_progress("");
    let [from, to] = pair.map(|rank| job.ranks[rank].host.clone());
    Ok(Benched { from, to, route, rows })
}

pub fn bench(Bench { sizes, csv: wants_csv, svg, launch }: Bench) -> Result<Exit> {
    if let Some(folder) = svg.as_ref().and_then(|file| file.parent()).filter(|at| *at != "" && !at.is_dir()) {
        return Err(failure(format!("cannot write the plot: there is no folder {}", folder.display())));
    }
    let benched = run(&launch, &sizes)?;
    let Benched { from, to, route, rows } = &benched;
    let title = format!("{from} to {to}: {route}");
    if launch.common.json {
        print_json(&benched)?;
    } else {
        print(if wants_csv { csv(rows) } else { table(&title, rows) })?;
    }
    if let Some(file) = svg {
        let written = std::fs::write(&file, plot::svg(&title, rows));
        written.map_err(|error| failure(format!("cannot write {}: {error}", file.display())))?;
    }
    Ok(0)
}
