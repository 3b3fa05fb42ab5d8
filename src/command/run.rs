//! `ferrule run`: mpirun with ferrule's flags before the user's arguments.

use super::arguments::Run;
use super::mpirun::{
    LIST, Mpirun, admits, component_path, given, has_variable_list, path_variable, selections, set_variables,
    with_exports,
};
use super::mpirun_options::appfile;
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

/// The flags that pass ferrule's variables to the programs of an appfile under 4.1, where our -x would not reach them.
fn appfile_exports(file: &OsStr, words: &[OsString]) -> Vec<OsString> {
    let (names, text) = (set_variables(), std::fs::read(file).unwrap_or_default());
    let has_exports =
        text.split(u8::is_ascii_whitespace).any(|word| word == b"-x") || words.iter().any(|word| word == "-x");
    if names.is_empty() {
        return Vec::new();
    } else if has_exports {
        let names = names.join(OsStr::new(" -x "));
        tell_user(format_args!(
            "ranks on other hosts need `-x {}` on each line of {}",
            names.display(),
            file.display()
        ));
        return Vec::new();
    }
    vec!["--mca".into(), LIST.into(), names.join(OsStr::new(";"))]
}

pub fn run(Run { tagged, dry_run, report, launch }: Run) -> Result<Exit> {
    let (mpirun, words) = (Mpirun::find(launch.common.mpirun.as_deref())?, launch.words);
    mpirun.check_loads_plugins()?;
    let users = given(&words, "mca_base_component_path").map(OsString::from).or(std::env::var_os(path_variable()));
    // With `--mca`, 5.0's PMIx would look for its own components there.
    let path = [path_variable().into(), component_path(&plugin_folder()?, users)].join(OsStr::new("="));
    let mut line = [vec![mpirun.path.clone().into()], flags(tagged, &words)].concat();
    if report && given(&words, "btl_ferrule_report").is_none() {
        line.extend(["--mca", "btl_ferrule_report", "on"].map(OsString::from));
    }
    match appfile(&words).filter(|_| mpirun.is_series_4() && !has_variable_list(&words)) {
        // 4.1's mpirun passes every `OMPI_` variable of its own to all ranks.
        Some(file) => line = [vec!["env".into(), path], line, appfile_exports(file, &words), words].concat(),
        None => line.extend(with_exports(path, words)),
    }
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
