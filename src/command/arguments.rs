//! The command line, and its help.

use super::mpirun_options::first_option_len;
use crate::base::settings::parse_bytes;
use crate::base::settings::{KEYS, Key, Setting};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, ValueHint};
use std::ffi::OsString;
use std::path::PathBuf;

pub const LARGEST_BENCHED: usize = 1 << 30;

/// Runs MPI jobs over ferrule, and finds out what is wrong with a cluster
#[derive(Parser)]
#[command(
    name = "ferrule",
    version,
    max_term_width = 100,
    after_help = "Examples:
  ferrule doctor                  Look at this host
  ferrule check --host a,b,c      Test every link between these hosts
  ferrule run -n 64 ./app         Run a job as mpirun would, over ferrule"
)]
pub struct Line {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
pub enum Task {
    /// Run mpirun with the flags that load ferrule
    #[command(after_help = "ferrule's own options may stand anywhere before the program. The exit status is mpirun's.

Examples:
  ferrule run -n 4 ./app input.dat
  ferrule run --report --hostfile hosts -n 256 ./app
  ferrule run --dry-run -n 2 ./app")]
    Run(Run),
    /// Print the variables that load ferrule, for srun or a module file
    #[command(after_help = "Examples:
  eval \"$(ferrule env)\"; srun --mpi=pmix ./app
  ferrule env --format module > modulefiles/ferrule")]
    Env(Env),
    /// Make every plain mpirun and srun use ferrule, or stop that
    #[command(
        after_help = "`on` adds a few marked lines to Open MPI's parameter file, and `off` takes them out again. \
Every host of a job must have the same.

Examples:
  sudo ferrule site on
  ferrule site on --file ~/.openmpi/mca-params.conf"
    )]
    Site(SiteWide),
    /// Sum up the reports in the output of a job that `run` did not start
    #[command(after_help = "Ranks print their reports on standard error if the setting `report` is on.

Example:
  FERRULE_REPORT=on srun ./app 2> job.err; ferrule report job.err")]
    Report {
        /// Files with the job's standard error. Without any, it reads standard input
        files: Vec<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Look at this host, and say how to mend what is wrong
    #[command(after_help = "It ends with two small MPI jobs here, one by `ferrule run` and one by a plain mpirun. \
The exit status is 1 if there is a problem. Warnings do not count.

Examples:
  ferrule doctor
  mpirun --map-by ppr:1:node ferrule doctor --json")]
    Doctor(Doctor),
    /// Test every pair of hosts on every rail
    #[command(after_help = "ferrule must be at the same path on every host. Two ranks on a host also test its shared \
memory. With no arguments for mpirun, it runs two ranks here. The exit status is 1 if a link is broken, or an assumption about the hardware fails.

Examples:
  ferrule check
  ferrule check --host a,b,c
  ferrule check --host a,b,c --pull-cable 60 --save cluster.json
  ferrule check --json --hostfile hosts --map-by ppr:2:node")]
    Check(Check),
    /// Measure latency, bandwidth and message rate between two ranks
    #[command(after_help = "It uses the first two hosts, or two ranks of the only one. With no arguments for mpirun, \
it runs two ranks here.

Examples:
  ferrule bench
  ferrule bench --host a,b --sizes 8,4k,1m --csv
  ferrule bench --host a,b --svg plot.svg")]
    Bench(Bench),
    /// Show what a rank is waiting for, when a job hangs
    #[command(after_help = "Run it on the rank's host, as the rank's user. The rank goes on undisturbed.

Example:
  for pid in $(pgrep -x app); do ferrule inspect $pid; done")]
    Inspect {
        /// The process of the rank
        pid: u32,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Use the adapters on behalf of ranks that cannot, or that are far from them
    #[command(
        after_help = "It runs in the foreground. Ranks use it with `--mca btl_ferrule_proxy PATH`. Settings that \
choose ports, given to it in FERRULE_ variables, win over its clients'.

Example:
  ferrule proxy --socket /run/ferrule/proxy.sock --group hpc"
    )]
    Proxy(Proxy),
    /// List the settings
    #[command(after_help = "Example:\n  ferrule settings --json", after_long_help = settings_help())]
    Settings {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a script that completes this command
    #[command(after_help = "Example:\n  source <(ferrule completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages to a folder
    #[command(after_help = "Example:\n  ferrule man ~/.local/share/man/man1")]
    Man { folder: PathBuf },
    /// What check and bench start on each host
    #[command(hide = true)]
    Rank,
    /// What doctor runs as an MPI job
    #[command(hide = true)]
    MpiRank {
        folder: Option<PathBuf>,
        /// The library has MPICH's ABI, and not Open MPI's
        #[arg(long)]
        mpich: bool,
    },
}

#[derive(Args)]
pub struct Common {
    /// The mpirun or mpiexec to use, instead of the one on PATH
    #[arg(long, value_name = "PATH", value_hint = ValueHint::ExecutablePath)]
    pub mpirun: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Matching {
    /// Leave the matching of messages to Open MPI's ob1, over ferrule's BTL. It is slower
    #[arg(long, conflicts_with = "tagged")]
    pub btl: bool,
    /// Use ferrule's own matching (the MTL), which is the default
    #[arg(long)]
    pub tagged: bool,
    /// Under MPICH and Intel MPI, who carries the traffic within a host
    #[arg(long, value_name = "WHO", value_enum, default_value = "auto", ignore_case = true)]
    pub on_host: OnHost,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnHost {
    /// The MPI's own shared memory under MPICH and Intel MPI, whose short collectives are faster that way
    Auto,
    Ferrule,
    /// The MPI's own shared memory
    Mpi,
}

#[derive(Args)]
pub struct Launch {
    #[command(flatten)]
    pub common: Common,
    /// Passed to mpirun as they are
    #[arg(value_name = "MPIRUN-ARGS", trailing_var_arg = true, allow_hyphen_values = true)]
    pub words: Vec<OsString>,
}

#[derive(Args)]
#[command(mut_arg("words", |words| words.required(true)))]
pub struct Run {
    #[command(flatten)]
    pub matching: Matching,
    /// Print the line instead of running it
    #[arg(long)]
    pub dry_run: bool,
    /// End with a summary on standard error, or with --json as the last line of standard output
    #[arg(long)]
    pub report: bool,
    #[command(flatten)]
    pub launch: Launch,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Sh,
    Csh,
    /// Tcl, for Environment Modules
    Module,
    /// For Lmod
    Lua,
}

#[derive(Args)]
pub struct Env {
    #[command(flatten)]
    pub matching: Matching,
    /// The language to print
    #[arg(long, value_enum, default_value = "sh", ignore_case = true, conflicts_with = "json")]
    pub format: Format,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Switch {
    On,
    Off,
    Status,
}

#[derive(Args)]
pub struct SiteWide {
    #[arg(value_enum, default_value = "status", ignore_case = true)]
    pub switch: Switch,
    /// The parameter file, instead of the installation's openmpi-mca-params.conf
    #[arg(long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Doctor {
    /// Look at the proxy on this socket, as the setting `proxy` would
    #[arg(long, value_name = "PATH")]
    pub proxy: Option<String>,
    /// Do not run the two-rank MPI jobs
    #[arg(long)]
    pub no_job: bool,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Check {
    /// How long one link may take
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub link_timeout: u64,
    /// Also time a failover: name a cable, and wait this long for someone to pull it
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub pull_cable: Option<u64>,
    /// Also run doctor on every host and a bench, and write it all to a file that can go with a bug report
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
    #[command(flatten)]
    pub launch: Launch,
}

#[derive(Args)]
pub struct Bench {
    /// Message sizes, up to 1g
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size)]
    #[arg(default_value = "8,64,256,1k,4k,16k,64k,256k,1m,4m")]
    pub sizes: Vec<usize>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Also write a plot to this file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    #[command(flatten)]
    pub launch: Launch,
}

#[derive(Args)]
pub struct Proxy {
    /// Where to listen. Only its owner is admitted, unless there is a group
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// Also admit the members of this group, given by name or number
    #[arg(long)]
    pub group: Option<String>,
    /// Most pinned memory and queues of one client
    #[arg(long, value_name = "SIZE", default_value = "256m", value_parser = quota)]
    pub quota: usize,
    /// Most clients at a time
    #[arg(long, value_name = "COUNT", default_value_t = 1024, value_parser = clap::value_parser!(u16).range(1..))]
    pub max_clients: u16,
    /// Use no adapter, and join only this proxy's own clients, for trying it out
    #[arg(long)]
    pub loopback: bool,
}

fn quota(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_bytes(&text.trim().to_ascii_lowercase()).filter(|bytes| (4 << 20..=64 << 30).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("it must be a size from 4m to 64g")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_bytes(&text.trim().to_ascii_lowercase()).filter(|&bytes| bytes <= LARGEST_BENCHED as u64);
    bytes.map(|bytes| bytes as usize).ok_or("it must be a size from 0 to 1g, such as 4k")
}

/// Moves our own options ahead of mpirun's. They may stand anywhere before the program, and only `run` has one.
fn own_options_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let line = Line::command();
    let task = words.get(1).filter(|&name| name == "run" || name == "check" || name == "bench");
    let Some(task) = task.and_then(|name| line.find_subcommand(name)) else { return words };
    let (all, mut theirs) = (words.split_off(2), Vec::new());
    let mut rest = &all[..];
    while let Some(text) = rest.first().map(|word| word.to_string_lossy()) {
        let name = text.strip_prefix("--").and_then(|name| name.split('=').next());
        let (list, len) = match task.get_arguments().find(|option| name.is_some() && option.get_long() == name) {
            Some(option) => (&mut words, 1 + usize::from(option.get_action().takes_values() && !text.contains('='))),
            None if task.get_name() == "run" => (&mut theirs, first_option_len(rest).unwrap_or(rest.len())),
            None => (&mut theirs, 1),
        };
        let (taken, after) = rest.split_at(len.min(rest.len()));
        list.extend_from_slice(taken);
        rest = after;
    }
    [words, theirs].concat()
}

fn settings_help() -> String {
    let entries = KEYS.map(Key::setting).map(|Setting { name, kind, default, help }| {
        let default = if default.is_empty() { "unset" } else { default };
        format!("\n\n{name} (default {default}; {})\n  {help}.", kind.allowed())
    });
    let usage = "Give NAME as `--mca btl_ferrule_NAME VALUE`, or in a variable FERRULE_NAME or FI_FERRULE_NAME.";
    format!("{usage}{}\n\nExample:\n  ferrule settings --json", entries.concat())
}

/// Ends the process after help, or after a mistake.
pub fn parse(words: Vec<OsString>) -> Task {
    Line::parse_from(own_options_first(words)).task
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Task {
        Line::try_parse_from(own_options_first(line.split(' ').map(OsString::from).collect())).unwrap().task
    }

    #[test]
    fn what_follows_the_program_is_not_ours() {
        Line::command().debug_assert();
        let Task::Run(run) = parsed("ferrule run --tagged -host a app --json -h -- --report") else { panic!() };
        assert!(run.matching.tagged && !run.report && !run.launch.common.json);
        assert_eq!(run.launch.words, ["-host", "a", "app", "--json", "-h", "--", "--report"]);
    }

    #[test]
    fn the_options_of_bench_may_stand_anywhere() {
        let Task::Bench(bench) = parsed("ferrule bench -n 2 --sizes 8,4K --host a --svg=p --csv") else { panic!() };
        assert_eq!((bench.sizes, bench.svg, bench.csv), (vec![8, 4096], Some("p".into()), true));
        assert_eq!(bench.launch.words, ["-n", "2", "--host", "a"]);
    }
}
