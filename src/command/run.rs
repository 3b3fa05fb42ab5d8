//! `ferrule run`: mpirun with ferrule's flags before the user's arguments.

use super::arguments::{Matching, OnHost, Run};
use super::hydra::Launcher;
use super::mpirun::{
    LIST, Mpirun, component_path, given, has_variable_list, inherited, path_variable, set_variables, with_exports,
};
use super::mpirun_options::appfile;
use super::output::{print, print_json, quoted};
use super::process::plugin_folder;
use super::report::run_and_report;
use super::selection::Carrier;
use super::{Exit, failure};
use crate::base::error::{Result, tell_user};
use crate::engine::Bypass;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// The words of an appfile, without its comments. mpirun will say so if the file cannot be read.
fn words_in(file: &OsString) -> Vec<OsString> {
    let text = std::fs::read(file).unwrap_or_default();
    let lines = text.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b'#').next());
    let words = lines.flat_map(|line| line.split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty());
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}

/// The flags that pass ferrule's variables to the programs of an appfile under 4.1, where our -x would not reach them.
fn appfile_exports(file: &OsStr, options: &[OsString]) -> Vec<OsString> {
    let (names, has_exports) = (set_variables(), options.iter().any(|word| word == "-x"));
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

fn line_for_open_mpi(
    mpirun: &Mpirun,
    matching: &Matching,
    report: bool,
    words: Vec<OsString>,
) -> Result<Vec<OsString>> {
    let users = given(&words, "mca_base_component_path").map(OsString::from).or(std::env::var_os(path_variable()));
    // With `--mca`, 5.0's PMIx would look for its own components there.
    let path = [path_variable().into(), component_path(&plugin_folder()?, users)].join(OsStr::new("="));
    let options = [words.clone(), appfile(&words).map(words_in).unwrap_or_default()].concat();
    let carrier = Carrier::asked(matching).unwrap_or_else(|| Carrier::fitting(&options, inherited));
    let mut line = [vec![mpirun.path.clone().into()], carrier.flags(&words)].concat();
    if report && given(&words, "btl_ferrule_report").is_none() {
        line.extend(["--mca", "btl_ferrule_report", "on"].map(OsString::from));
    }
    match appfile(&words).filter(|_| mpirun.is_series_4() && !has_variable_list(&words)) {
        // 4.1's mpirun passes every `OMPI_` variable of its own to all ranks.
        Some(file) => line = [vec!["env".into(), path], line, appfile_exports(file, &options), words].concat(),
        None => line.extend(with_exports(path, words)),
    }
    Ok(line)
}

pub fn run(Run { matching, dry_run, report, launch }: Run) -> Result<Exit> {
    let (launcher, mut bypass) = (Launcher::find_for(launch.common.mpirun.as_deref(), &matching)?, None);
    let line = match &launcher {
        Launcher::OpenMpi(mpirun) => line_for_open_mpi(mpirun, &matching, report, launch.words)?,
        Launcher::Hydra(hydra) => {
            let mut variables = hydra.variables(matching.on_host)?;
            variables.extend(report.then(|| ("FI_FERRULE_REPORT", "on".into())));
            bypass = (matching.on_host != OnHost::Ferrule).then(|| Bypass::Neighbours(hydra.name().into()));
            hydra.line(variables, launch.words)?
        }
    };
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
        return run_and_report(command, launch.common.json, bypass);
    }
    Err(failure(format!("cannot run {}: {}", line[0].display(), command.exec())))
}
