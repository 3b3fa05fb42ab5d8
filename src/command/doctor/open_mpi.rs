//! Whether there is an Open MPI, and whether it takes the plugin.

use super::{Findings, install};
use crate::command::mpirun::{Mpirun, component_path, path_variable};
use crate::command::output::quoted_text;
use crate::command::process::plugin_folder;
use std::path::Path;

const TOPIC: &str = "Open MPI";

pub fn examine(found: &mut Findings, chosen: Option<&Path>) -> Option<Mpirun> {
    let supported = install("openmpi-bin", "openmpi");
    let mpirun = Mpirun::find(chosen).inspect_err(|error| found.problem(TOPIC, error, &supported)).ok()?;
    if let Err(error) = mpirun.check_loads_plugins() {
        found.problem(TOPIC, error, supported);
        return Some(mpirun);
    }
    let name = format!("{} at {}", mpirun.version, mpirun.path.display());
    let plugins = match plugin_folder() {
        Ok(plugins) => plugins,
        Err(error) => return Some(mpirun).inspect(|_| found.problem("plugin", error, "sudo make install")),
    };
    // Only loading it shows whether this build's layouts are known.
    let mut info = mpirun.tool("ompi_info");
    info.args(["--param", "btl", "ferrule", "--parsable"]).env(path_variable(), component_path(&plugins, None));
    match info.env("OMPI_MCA_btl", "ferrule").output() {
        Ok(answer) if String::from_utf8_lossy(&answer.stdout).contains("btl_ferrule_verbose") => {
            found.ok(TOPIC, format!("{name} is supported, and loads {}", plugins.display()))
        }
        Ok(answer) => {
            let errors = String::from_utf8_lossy(&answer.stderr);
            match errors.lines().find_map(|line| line.strip_prefix("ferrule: not used: ")) {
                Some(why) => found.problem(TOPIC, format!("{name} is not supported: {why}"), supported),
                None => {
                    let text = format!("{name} does not load the plugin: {}", errors.trim());
                    found.problem(TOPIC, text, format!("chmod -R a+rX {}", quoted_text(&plugins.to_string_lossy())))
                }
            }
        }
        Err(error) => {
            found.note(TOPIC, format!("{name} is of a supported series, but ompi_info cannot be asked: {error}"))
        }
    }
    Some(mpirun)
}
