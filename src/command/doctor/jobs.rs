//! Real two-rank jobs, started in both ways in which a user would: by `ferrule run`, and by a plain mpirun.

use super::files::{Fault, faults};
use super::mpi_rank::{Carried, MARK};
use super::{Findings, launcher};
use crate::command::hydra::Hydra;
use crate::command::mpirun::{Mpirun, TWO_RANKS_HERE};
use crate::command::output::quoted_text;
use crate::command::site::PATH_PARAMETERS;
use crate::ompi::site::{Files, Site, admits};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

const TOPIC: &str = "job";
const LONGEST_JOB: Duration = Duration::from_secs(60);
const ENDING_TIME: Duration = Duration::from_secs(10);
const LINES_SHOWN: usize = 10;

fn wait(child: &mut Child, patience: Duration) -> std::io::Result<Option<ExitStatus>> {
    let deadline = Instant::now() + patience;
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.try_wait()
}

/// Gives the status, unless the time ran out, and all that was printed. A pipe would wait for any rank that outlives mpirun.
fn run_to_its_end(command: &mut Command) -> std::io::Result<(Option<ExitStatus>, String)> {
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    let mut child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let status = wait(&mut child, LONGEST_JOB)?;
    if status.is_none() {
        kill_process(Pid::from_child(&child), Signal::TERM)?;
        wait(&mut child, ENDING_TIME)?;
        child.kill()?;
    }
    let mut bytes = Vec::new();
    output.rewind().and_then(|()| output.read_to_end(&mut bytes))?;
    Ok((status, String::from_utf8_lossy(&bytes).into()))
}

/// The error says how the job ended, with the first lines that it printed.
fn try_job(line: &[OsString]) -> Result<Carried, String> {
    let mut command = Command::new(&line[0]);
    launcher::detach(command.args(&line[1..]));
    let (status, text) = run_to_its_end(&mut command).map_err(|error| format!("cannot be run: {error}"))?;
    let carried = text.lines().find_map(|line| serde_json::from_str(line.split_once(MARK)?.1).ok());
    carried.filter(|_| status.is_some_and(|status| status.success())).ok_or_else(|| {
        let end = status.map_or(format!("hangs for {} s", LONGEST_JOB.as_secs()), |status| format!("fails ({status})"));
        // Open MPI says the same of every abort, often before it gives the cause.
        let is_routine = |line: &str| line.starts_with("***") || line.contains("Local abort");
        let lines =
            text.lines().filter(|line| line.contains(char::is_alphanumeric) && !is_routine(line)).take(LINES_SHOWN);
        lines.fold(end, |all, line| format!("{all}\n> {}", line.trim().replace('\r', "\\r")))
    })
}

/// The command lines with `ferrule run` and with a plain mpirun.
fn command_lines(own: &Path, mpirun: &Mpirun) -> [Vec<OsString>; 2] {
    let flags = TWO_RANKS_HERE.into_iter().chain(["--host", "localhost:2", "--bind-to", "none", "--allow-run-as-root"]);
    let mut job: Vec<OsString> = flags.map(Into::into).chain([own.into(), "mpi-rank".into()]).collect();
    job.extend(mpirun.folder("ompi_info", "libdir").map(Into::into));
    let mpirun = OsString::from(&mpirun.path);
    [
        [vec![own.into(), "run".into(), "--mpirun".into(), mpirun.clone()], job.clone()].concat(),
        [vec![mpirun], job].concat(),
    ]
}

/// Whether the parameters are meant to load ferrule into every job.
fn asks_for_ferrule(site: &Site) -> bool {
    let mut lists = ["btl", "mtl"].into_iter().filter_map(|name| site.0.get(name));
    let mut paths = PATH_PARAMETERS.into_iter().filter_map(|name| site.0.get(name));
    lists.any(|list| list.value.contains("ferrule") && admits(&list.value, "ferrule"))
        || paths.any(|path| path.value.contains("ferrule/openmpi"))
}

fn what_passed(carried: &Carried) -> &'static str {
    match (carried.messages, carried.window) {
        (true, true) => "ferrule carries their messages and their window",
        (true, false) => "ferrule carries their messages, but not their window",
        (false, true) => "ferrule carries their window, but not their messages",
        (false, false) => "they do not use ferrule",
    }
}

fn again(line: &[OsString]) -> String {
    let words = line.iter().map(|word| quoted_text(&word.to_string_lossy()));
    format!("{}  # runs that job again", Vec::from_iter(words).join(" "))
}

/// Two ranks of one host would not always use ferrule, so this job is made to.
pub fn run_under_hydra(found: &mut Findings, hydra: &Hydra) {
    let own = OsString::from(std::env::current_exe().unwrap_or("ferrule".into()));
    let words = |text: &str| Vec::from_iter(text.split(' ').map(OsString::from));
    let launcher = [vec![own.clone()], words("run --on-host ferrule --mpirun"), vec![hydra.path.clone().into()]];
    let mut line = [launcher.concat(), words("-n 2 -hosts localhost"), vec![own], words("mpi-rank --mpich")].concat();
    line.extend(hydra.beside("../lib").map(Into::into));
    let way = "under `ferrule run --on-host ferrule`";
    match try_job(&line) {
        Ok(carried) if carried.messages && carried.window => {
            found.ok(TOPIC, format!("{way} two ranks run, and {}", what_passed(&carried)))
        }
        Ok(carried) => {
            found.warning(TOPIC, format!("{way} two ranks run, and {}", what_passed(&carried)), again(&line))
        }
        Err(end) => found.problem(TOPIC, format!("{way} a job of two ranks {end}"), again(&line)),
    }
}

/// Returns whether a job failed.
fn run_both(found: &mut Findings, mpirun: &Mpirun, site: &Site, has_faults: bool) -> bool {
    let own = std::env::current_exe().unwrap_or("ferrule".into());
    let ways = ["`ferrule run`", "a plain mpirun"].into_iter().zip([true, asks_for_ferrule(site)]);
    let mut has_failed = false;
    for ((way, is_for_ferrule), line) in ways.zip(command_lines(&own, mpirun)) {
        let again = again(&line);
        match try_job(&line) {
            Ok(carried) => {
                let text = format!("under {way} two ranks run, and {}", what_passed(&carried));
                match (carried.messages && carried.window, is_for_ferrule) {
                    (true, _) => found.ok(TOPIC, text),
                    (false, false) => found.note(TOPIC, format!("{text}; `ferrule site on` changes that")),
                    (false, true) => found.warning(TOPIC, text, "ompi_info --all | grep -E 'data source: (file|env)'"),
                }
            }
            Err(end) => {
                let text = format!("under {way} a job of two ranks {end}");
                has_failed = true;
                match is_for_ferrule || has_faults {
                    true => found.problem(TOPIC, text, again),
                    false => found.warning(TOPIC, text, again),
                }
            }
        }
    }
    has_failed
}

/// A fault in a parameter file is a problem only if a job fails. Without an `mpirun`, no job is run.
pub fn examine(found: &mut Findings, mpirun: Option<&Mpirun>, files: &Files, site: &Site) {
    let faults = faults(files);
    let has_failed = mpirun.is_some_and(|mpirun| run_both(found, mpirun, site, !faults.is_empty()));
    for Fault { text, fix } in faults {
        if has_failed { found.problem("parameter file", text, fix) } else { found.warning("parameter file", text, fix) }
    }
}
