//! The `ferrule` command.

mod arguments;
mod bench;
mod check;
mod doctor;
mod env;
mod hydra;
mod inspect;
mod job;
mod manual;
mod mpirun;
mod mpirun_options;
mod opened;
mod orders;
mod output;
mod process;
mod proxy;
mod rank;
mod report;
mod run;
mod selection;
mod site;
mod summary;

use crate::base::error::{Error, Result, Status, tell_user};
use crate::ffi::shared::{contain, prepare_process};
use arguments::Task;
use std::ffi::OsString;

/// What the process ends with.
type Exit = i32;

fn failure(cause: impl ToString) -> Error {
    Status::System.because(cause)
}

fn main(words: Vec<OsString>) -> Exit {
    prepare_process();
    contain(|| perform(arguments::parse(words))).unwrap_or_else(|error| {
        tell_user(error);
        1
    })
}

fn perform(task: Task) -> Result<Exit> {
    match task {
        Task::Run(arguments) => run::run(arguments),
        Task::Env(arguments) => env::env(arguments),
        Task::Site(arguments) => site::site(arguments),
        Task::Report { files, json } => report::report(files, json),
        Task::Doctor(arguments) => doctor::doctor(arguments),
        Task::Check(arguments) => check::check(arguments),
        Task::Bench(arguments) => bench::bench(arguments),
        Task::Inspect { pid, json } => inspect::inspect(pid, json),
        Task::Proxy(arguments) => proxy::proxy(arguments),
        Task::Settings { json } => manual::settings(json),
        Task::Completions { shell } => manual::completions(shell),
        Task::Man { folder } => manual::man_pages(&folder),
        Task::Rank => rank::serve(),
        Task::MpiRank { folder, mpich } => doctor::mpi_rank::serve(folder, mpich),
    }
}
