//! `ferrule env`: the variables that stand for `ferrule run`'s flags.

use super::arguments::{Env, Format, Matching};
use super::hydra::Launcher;
use super::mpirun::{FULL_COMPONENT_PATH, Mpirun, component_path, path_variable};
use super::output::{print, print_json, quoted_text};
use super::process::plugin_folder;
use super::selection::Carrier;
use super::{Exit, failure};
use crate::base::error::Result;
use crate::ompi::site::VARIABLE_PREFIX;
use std::collections::BTreeMap;
use std::ffi::OsString;

fn escaped(value: &str, special: &str) -> String {
    let escape = |each: char| match each {
        '\n' => "\\n".into(),
        _ if special.contains(each) => format!("\\{each}"),
        _ => String::from(each),
    };
    value.chars().map(escape).collect()
}

fn assignment(format: Format, name: &str, value: &str) -> String {
    match format {
        Format::Sh => format!("export {name}={}\n", quoted_text(value)),
        Format::Csh => format!("setenv {name} {};\n", quoted_text(value).replace('!', "\\!")),
        Format::Module => format!("setenv {name} \"{}\"\n", escaped(value, "\\\"$[]")),
        Format::Lua => format!("setenv(\"{name}\", \"{}\")\n", escaped(value, "\\\"")),
    }
}

fn for_open_mpi(mpirun: &Mpirun, matching: &Matching, is_for_json: bool) -> Result<BTreeMap<String, String>> {
    let text = |path: OsString| path.into_string().map_err(|path| failure(format!("{path:?} is not UTF-8")));
    let selections = Carrier::asked(matching).unwrap_or(Carrier::Mtl).lists().iter();
    let mut variables: BTreeMap<_, _> =
        selections.map(|&(name, list)| (format!("{VARIABLE_PREFIX}{name}"), list.into())).collect();
    let path = text(component_path(&plugin_folder()?, std::env::var_os(path_variable())))?;
    // The output may later meet 5.0, whose PMIx has a path that is not known here. Programs look for the short name in JSON.
    let name = if mpirun.is_series_4() && !is_for_json { FULL_COMPONENT_PATH } else { path_variable() };
    variables.insert(name.into(), path);
    if !mpirun.is_series_4() {
        // PMIx takes Open MPI's path for its own unless it has one, and then warns of every file in it.
        let beside = || Some(mpirun.folder("ompi_info", "libdir")?.join("pmix"));
        if let Some(own) = mpirun.folder("pmix_info", "pkglibdir").or_else(beside).filter(|folder| folder.is_dir()) {
            variables.insert("PMIX_MCA_mca_base_component_path".into(), text(own.into())?);
        }
    }
    Ok(variables)
}

pub fn env(Env { matching, format, common }: Env) -> Result<Exit> {
    let variables = match Launcher::find_for(common.mpirun.as_deref(), &matching)? {
        Launcher::OpenMpi(mpirun) => for_open_mpi(&mpirun, &matching, common.json)?,
        Launcher::Hydra(hydra) => {
            hydra.variables(matching.on_host)?.into_iter().map(|(name, value)| (name.into(), value)).collect()
        }
    };
    if common.json {
        return print_json(&variables).map(|()| 0);
    }
    let head = if let Format::Module = format { "#%Module\n" } else { "" };
    let lines: String = variables.iter().map(|(name, value)| assignment(format, name, value)).collect();
    print(format!("{head}{lines}")).map(|()| 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_text_in_every_language() {
        let lines =
            [Format::Sh, Format::Csh, Format::Module, Format::Lua].map(|each| assignment(each, "A", "a '$[b]\"!"));
        let expected = r#"export A='a '\''$[b]"!'
setenv A 'a '\''$[b]"\!';
setenv A "a '\$\[b\]\"!"
setenv("A", "a '$[b]\"!")
"#;
        assert_eq!(lines.concat(), expected);
    }
}
