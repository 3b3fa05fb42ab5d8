//! `ferrule run`: mpirun with ferrule's flags before the user's arguments.

use super::arguments::Run;
use super::mpirun::{Mpirun, admits, component_path, given, path_variable, selections, with_exports};
use super::output::{print, print_json, quoted};
use super::process::plugin_folder;
use super::{Exit, failure, summary};
use crate::base::error::{Result, tell_user};
use crate::base::settings::variable;
use crate::ompi::site::VARIABLE_PREFIX;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// The flags for the frameworks that the user has left open. mpirun refuses a parameter that is given twice.
fn flags(is_tagged: bool, words: &[OsString]) -> Vec<OsString> {
    let mut flags = Vec::new();
    for (framework, ours) in selections(is_tagged) {
        let needed = match framework {
            "btl" => "ferrule",
            "osc" => "rdma",
            _ => ours,
        };
        // A list in the environment counts unless it is meant for another transport.
        let inherited = variable(&format!("{VARIABLE_PREFIX}{framework}")).filter(|list| admits(list, needed));
        let list = match (framework, inherited) {
            ("btl", Some(list)) => Vec::from_iter(ours.split(',').filter(|name| admits(&list, name))).join(","),
            ("osc", Some(list)) => list,
            _ => ours.into(),
        };
        match given(words, framework) {
            Some(list) if framework != "osc" && !admits(&list, needed) => {
                tell_user(format_args!("`--mca {framework} {list}` leaves out {needed}, which ferrule needs; drop it"))
            }
            Some(_) => {}
            None => flags.extend(["--mca", framework, &list].map(OsString::from)),
        }
    }
    flags
}

pub fn run(Run { tagged, dry_run, report, launch }: Run) -> Result<Exit> {
    let (mpirun, words) = (Mpirun::find(launch.common.mpirun.as_deref())?, launch.words);
    let users = given(&words, "mca_base_component_path").map(OsString::from).or(std::env::var_os(path_variable()));
    // With `--mca`, 5.0's PMIx would look for its own components there.
    let path = [path_variable().into(), component_path(&plugin_folder()?, users)].join(OsStr::new("="));
    let mut line = [vec![mpirun.path.clone().into()], flags(tagged, &words)].concat();
    if report && given(&words, "btl_ferrule_report").is_none() {
        line.extend(["--mca", "btl_ferrule_report", "on"].map(OsString::from));
    }
    line.extend(with_exports(path, words));
    if dry_run && launch.common.json {
        let words: Vec<_> = line.iter().map(|word| word.to_string_lossy()).collect();
        return print_json(&serde_json::json!({ "command": words })).map(|()| 0);
    } else if dry_run {
        let words: Vec<_> = line.iter().map(|word| quoted(word.as_bytes())).collect();
        return print([words.join(&b' '), vec![b'\n']].concat()).map(|()| 0);
    }
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]);
    if report {
        return summary::run_and_report(command, launch.common.json);
    }
    Err(failure(format!("cannot run {}: {}", mpirun.path.display(), command.exec())))
}
