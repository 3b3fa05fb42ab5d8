//! `ferrule site`: making plain mpirun and srun use ferrule, through Open MPI's parameter file.

mod block;
mod file;

use super::arguments::{SiteWide, Switch};
use super::mpirun::{DEFAULT_PATH, Mpirun, SITE_FILE};
use super::output::{print, print_json};
use super::process::plugin_folder;
use super::{Exit, failure};
use crate::base::error::{Result, tell_user};
use crate::ompi::site::{Site, admits};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The first is the full name, which PMIx does not take for its own.
pub const PATH_PARAMETERS: [&str; 2] = ["opal_mca_base_component_path", "mca_base_component_path"];
/// Each framework, with the component that its list must admit.
const NEEDED: [(&str, &str); 4] = [("pml", "cm"), ("mtl", "ferrule"), ("btl", "ferrule"), ("osc", "ferrule")];

fn value<'a>(site: &'a Site, name: &str) -> Option<&'a str> {
    site.0.get(name).map(|parameter| parameter.value.trim_matches('"'))
}

/// A list that admits this component as well.
fn widened(list: &str, component: &str) -> String {
    let Some(excluded) = list.strip_prefix('^') else { return format!("{component},{list}") };
    match Vec::from_iter(excluded.split(',').map(str::trim).filter(|&name| name != component)).join(",") {
        // An empty value would not replace the earlier one.
        rest if rest.is_empty() => "^none".into(),
        rest => format!("^{rest}"),
    }
}

/// Open MPI stops at the first folder that is missing. So ferrule's comes after those that exist, whose components then
/// load even where ferrule has been removed.
fn path_with(plugins: &str, theirs: &str) -> String {
    let mut folders = Vec::from_iter(theirs.split(':').filter(|&folder| folder != plugins));
    let exists = |folder: &str| ["SYSTEM_DEFAULT", "SYS_DEFAULT"].contains(&folder) || Path::new(folder).is_dir();
    folders.insert(folders.iter().take_while(|folder| exists(folder)).count(), plugins);
    folders.join(":")
}

/// Loading ferrule is enough unless the site's lists keep it out. So jobs still run if it is removed with the switch on.
fn parameters(site: &Site, plugins: &Path) -> Result<Vec<(&'static str, String)>> {
    let ours = plugins.to_str().filter(|path| !path.contains(['\n', '#']));
    let ours = ours.ok_or_else(|| failure(format!("a parameter file cannot name {plugins:?}; move it")))?;
    let theirs = PATH_PARAMETERS.into_iter().find_map(|name| value(site, name).filter(|path| !path.is_empty()));
    let path = path_with(ours, theirs.unwrap_or(DEFAULT_PATH));
    // Under 5.0 the short name in a file would win.
    let names = PATH_PARAMETERS.into_iter().filter(|&name| name == PATH_PARAMETERS[0] || site.0.contains_key(name));
    let mut parameters = Vec::from_iter(names.map(|name| (name, path.clone())));
    for (framework, needed) in NEEDED {
        let is_installed = needed != "ferrule" || plugins.join(format!("mca_{framework}_ferrule.so")).exists();
        let closed = value(site, framework).filter(|list| is_installed && !admits(list, needed));
        parameters.extend(closed.map(|list| (framework, widened(list, needed))));
    }
    // Without a priority, the MTL takes a list of BTLs for the user's wish to have ob1.
    if value(site, "btl").is_some_and(|list| !list.is_empty() && !list.starts_with('^'))
        && value(site, "mtl_ferrule_priority").is_none()
    {
        parameters.push(("mtl_ferrule_priority", "100".into()));
    }
    Ok(parameters)
}

/// Fails if the file that beats all others would undo the switch.
fn check_overrides(file: &Path) -> Result<()> {
    let mut site = Site::default();
    site.add_file(file);
    let closed = NEEDED[..2].iter().find(|(name, needed)| value(&site, name).is_some_and(|list| !admits(list, needed)));
    match PATH_PARAMETERS.into_iter().find(|&name| site.0.contains_key(name)).or(closed.map(|&(name, _)| name)) {
        Some(name) => {
            Err(failure(format!("{} sets {name}, and wins over every other file; take that out", file.display())))
        }
        None => Ok(()),
    }
}

/// The file's text with the block, given its text without.
fn switched_on(mpirun: &Mpirun, path: &Path, system: Option<&Path>, text: Option<&[u8]>) -> Result<Vec<u8>> {
    mpirun.check_loads_plugins()?;
    mpirun.files().overriding.as_deref().map_or(Ok(()), check_overrides)?;
    if text.is_some_and(|text| text.contains(&0)) {
        return Err(failure(format!(
            "{} has NUL bytes, as UTF-16 has, so Open MPI cannot read it; save it as UTF-8",
            path.display()
        )));
    }
    let (plugins, mut site) = (plugin_folder()?, Site::default());
    system.filter(|&system| system != path).into_iter().for_each(|system| site.add_file(system));
    site.add_text(text.unwrap_or_default(), path);
    let is_private = |folder: &&Path| folder.metadata().is_ok_and(|facts| facts.permissions().mode() & 0o001 == 0);
    if let Some(folder) = plugins.ancestors().find(is_private).filter(|_| system == Some(path)) {
        tell_user(format_args!("jobs of users who cannot enter {} will not find ferrule", folder.display()));
    }
    if text.is_some_and(|text| text.contains(&b'\r')) {
        tell_user(format_args!(
            "{} has CRs, which Open MPI takes for a part of each value; see `ferrule doctor`",
            path.display()
        ));
    }
    Ok(block::added(text, &parameters(&site, &plugins)?))
}

pub fn site(SiteWide { switch, file, common }: SiteWide) -> Result<Exit> {
    // Switching a named file off must work even where Open MPI no longer does.
    let mpirun = Mpirun::find(common.mpirun.as_deref());
    let system = mpirun.as_ref().ok().and_then(|mpirun| mpirun.folder("ompi_info", "sysconfdir"));
    let system = system.map(|folder| folder.join(SITE_FILE));
    let unknown = || failure("ompi_info does not say where Open MPI's parameter file is; name it with --file");
    let path: PathBuf =
        file.or(system.clone()).ok_or_else(|| mpirun.as_ref().err().cloned().unwrap_or_else(unknown))?;
    let cannot = |verb: &str, error: std::io::Error| {
        let advice = if error.kind() == ErrorKind::PermissionDenied { "; use sudo, or --file" } else { "" };
        failure(format!("cannot {verb} {}: {error}{advice}", path.display()))
    };
    let old = file::read(&path).map_err(|error| cannot("read", error))?;
    let off = old.as_deref().map_or(Ok(None), block::removed).map_err(|error| error.within(path.display()))?;
    let new = match switch {
        Switch::On => Some(switched_on(&mpirun?, &path, system.as_deref(), off.as_deref())?),
        Switch::Off => off.clone(),
        Switch::Status => old.clone(),
    };
    if new != old {
        file::change(&path, old.as_deref(), new.as_deref()).map_err(|error| cannot("change", error))?;
    }
    let is_on = new != off;
    match common.json {
        true => print_json(&serde_json::json!({ "on": is_on, "changed": new != old, "file": path.to_string_lossy() })),
        false => {
            let (now, state) = (if new == old { "" } else { "now " }, if is_on { "on" } else { "off" });
            print(format!("ferrule is {now}{state} in {}\n", path.display()))
        }
    }
    .map(|()| 0)
}
