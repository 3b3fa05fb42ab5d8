//! `ferrule doctor`: what this host has, and a command for each thing that is wrong.

mod adapters;
mod files;
mod host;
mod hydra;
mod jobs;
mod launcher;
pub mod mpi_rank;
mod open_mpi;
mod parameters;
mod proxy;

use super::Exit;
use super::arguments::Doctor;
use super::hydra::Launcher;
use super::output::{Colour, print, print_json};
use crate::base::error::Result;
use crate::base::settings::Key;
use crate::device::proxy::Mode;
use crate::ompi::site::Site;
use serde::Serialize;
use std::path::Path;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Note,
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    topic: String,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

#[derive(Default, Serialize)]
struct Findings {
    findings: Vec<Finding>,
    ports: Vec<adapters::PortFacts>,
}

impl Findings {
    fn add(&mut self, level: Level, topic: &str, text: impl ToString, fix: Option<String>) {
        self.findings.push(Finding { level, topic: topic.into(), text: text.to_string(), fix });
    }

    fn ok(&mut self, topic: &str, text: impl ToString) {
        self.add(Level::Ok, topic, text, None);
    }

    fn note(&mut self, topic: &str, text: impl ToString) {
        self.add(Level::Note, topic, text, None);
    }

    /// Jobs run, but more slowly than they could.
    fn warning(&mut self, topic: &str, text: impl ToString, fix: impl ToString) {
        self.add(Level::Warning, topic, text, Some(fix.to_string()));
    }

    fn problem(&mut self, topic: &str, text: impl ToString, fix: impl ToString) {
        self.add(Level::Problem, topic, text, Some(fix.to_string()));
    }

    fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    fn is_sound(&self) -> bool {
        self.count(Level::Problem) == 0
    }

    fn json(&self) -> serde_json::Value {
        serde_json::json!({ "host": host_name(), "ok": self.is_sound(), "findings": self.findings, "ports": self.ports })
    }

    fn text(&self) -> String {
        let width = self.findings.iter().map(|finding| finding.topic.len()).max().unwrap_or(0) + 2;
        let line = |Finding { level, topic, text, fix }: &Finding| {
            let mark = match level {
                Level::Ok => Colour::Green.paint("ok      "),
                Level::Note => "note    ".into(),
                Level::Warning => Colour::Yellow.paint("warning "),
                Level::Problem => Colour::Red.paint("PROBLEM "),
            };
            let text = fix.iter().fold(text.clone(), |text, fix| format!("{text}\nfix: {fix}"));
            format!("{mark} {topic:width$}{}\n", text.replace('\n', &format!("\n{:1$}", "", width + 9)))
        };
        let lines: String = self.findings.iter().map(line).collect();
        format!("{lines}\nProblems: {}. Warnings: {}.\n", self.count(Level::Problem), self.count(Level::Warning))
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The command that installs these packages here, given Debian's names and Red Hat's.
fn install(debian: &str, red_hat: &str) -> String {
    match Path::new("/etc/debian_version").exists() {
        true => format!("sudo apt-get install {debian}"),
        false => format!("sudo dnf install {red_hat}"),
    }
}

fn examine(mpirun: Option<&Path>, proxy: Option<String>, runs_jobs: bool) -> Result<Findings> {
    let mut found = Findings::default();
    let (mpirun, hydra) = match Launcher::find(mpirun) {
        Ok(Launcher::Hydra(hydra)) => (None, Some(hydra)),
        _ => (open_mpi::examine(&mut found, mpirun), None),
    };
    hydra.iter().for_each(|hydra| hydra::examine(&mut found, hydra));
    let files = mpirun.as_ref().map(|mpirun| mpirun.files()).unwrap_or_default();
    let site = Site::read(&files);
    let mut settings = parameters::examine(&mut found, &site);
    proxy.into_iter().try_for_each(|path| settings.set(Key::Proxy, "--proxy", &path))?;
    proxy::examine(&mut found, &settings);
    if Mode::read(&settings) != Mode::Whole {
        adapters::examine(&mut found, &settings);
    }
    host::examine(&mut found, &settings);
    // A job would fail for the problem that is known, and so hide any other.
    let may_run_jobs = runs_jobs && found.is_sound();
    if runs_jobs && !may_run_jobs {
        found.note("job", "none is tried until the problems above are mended");
    }
    hydra.iter().filter(|_| may_run_jobs).for_each(|hydra| jobs::run_under_hydra(&mut found, hydra));
    jobs::examine(&mut found, mpirun.as_ref().filter(|_| may_run_jobs), &files, &site);
    Ok(found)
}

/// What `ferrule doctor --no-job --json` would print here.
pub fn report(mpirun: Option<&Path>) -> Result<serde_json::Value> {
    examine(mpirun, None, false).map(|found| found.json())
}

pub fn doctor(Doctor { proxy, no_job, common }: Doctor) -> Result<Exit> {
    let found = examine(common.mpirun.as_deref(), proxy, !no_job)?;
    if common.json {
        print_json(&found.json())?
    } else if launcher::has_started_us() {
        // The launcher mixes the lines of all hosts.
        let host = host_name();
        print(
            found
                .text()
                .lines()
                .filter(|line| !line.is_empty())
                .map(|line| format!("{host}: {line}\n"))
                .collect::<String>(),
        )?
    } else {
        print(found.text())?
    }
    Ok((!found.is_sound()).into())
}
