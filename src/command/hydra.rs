//! Hydra, the launcher of MPICH and of Intel MPI, and the variables that make them use ferrule's libfabric provider.

use super::arguments::{Matching, OnHost};
use super::failure;
use super::mpirun::{Mpirun, on_path};
use super::process::library_folder;
use crate::base::error::Result;
use crate::base::settings::variable;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const PROVIDER_PATH: &str = "FI_PROVIDER_PATH";
const INSTALL_MPICH: &str = "`pip install mpich` or `conda install -c conda-forge mpich`";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vendor {
    Mpich,
    Intel,
}

pub struct Hydra {
    pub path: PathBuf,
    pub vendor: Vendor,
    version: String,
    /// What `--version` printed.
    details: String,
}

pub enum Launcher {
    OpenMpi(Mpirun),
    Hydra(Hydra),
}

impl Launcher {
    /// Open MPI comes first where both are installed under one name, as on Debian.
    pub fn find(chosen: Option<&Path>) -> Result<Self> {
        let hydra = || match chosen {
            Some(chosen) if chosen.components().count() > 1 => Hydra::at(chosen.into()),
            Some(name) => Hydra::at(on_path(name.as_os_str())?),
            None => ["mpirun", "mpiexec"].into_iter().find_map(|name| Hydra::at(on_path(name.as_ref())?)),
        };
        Mpirun::find(chosen).map(Self::OpenMpi).or_else(|error| hydra().map(Self::Hydra).ok_or(error))
    }

    /// As `find`, but it must be able to load ferrule in that way.
    pub fn find_for(chosen: Option<&Path>, matching: &Matching) -> Result<Self> {
        let launcher = Self::find(chosen)?;
        match &launcher {
            Self::OpenMpi(_) if matching.on_host == OnHost::Mpi => {
                Err(failure("`--on-host mpi` is for MPICH and Intel MPI; under Open MPI ferrule carries all messages"))
            }
            Self::Hydra(hydra) if matching.btl => {
                Err(failure(format!("--btl is for Open MPI, not {}", hydra.describe())))
            }
            Self::OpenMpi(mpirun) => mpirun.check_loads_plugins(),
            Self::Hydra(hydra) => hydra.check_has_libfabric(),
        }?;
        Ok(launcher)
    }
}

fn output_of(command: &mut Command) -> Option<String> {
    Some(String::from_utf8_lossy(&command.stdin(Stdio::null()).output().ok()?.stdout).into())
}

fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split_whitespace().next().map(|word| word.trim_matches('\''))
}

/// The value that the user's own flags give to a variable, as `-genv NAME VALUE` or `-genv NAME=VALUE`.
fn place_of(words: &[OsString], name: &str) -> Option<(usize, usize)> {
    let is_flag = |word: &OsString| ["genv", "env"].contains(&word.to_string_lossy().trim_start_matches('-'));
    (1..words.len()).filter(|&at| is_flag(&words[at - 1])).find_map(|at| {
        match words[at].as_encoded_bytes().strip_prefix(name.as_bytes())? {
            [] => (at + 1 < words.len()).then_some((at + 1, 0)),
            [b'=', ..] => Some((at, name.len() + 1)),
            _ => None,
        }
    })
}

/// ferrule's provider before those that the user has named.
fn provider_path(users: Option<&str>) -> Result<String> {
    let folder = library_folder("ferrule/libfabric", "libferrule-fi.so")?;
    let own = folder.to_str().ok_or_else(|| failure(format!("{folder:?} is not UTF-8")))?;
    Ok(match users.filter(|path| !path.is_empty()) {
        Some(others) if others.split(':').any(|folder| folder == own) => others.into(),
        Some(others) => format!("{own}:{others}"),
        None => own.into(),
    })
}

impl Hydra {
    fn at(path: PathBuf) -> Option<Self> {
        let details = output_of(Command::new(&path).arg("--version"))?;
        let (vendor, label) = match &details {
            text if text.contains("Intel(R) MPI") => (Vendor::Intel, "Version"),
            text if text.contains("HYDRA build details") => (Vendor::Mpich, "Version:"),
            _ => return None,
        };
        Some(Self { path, vendor, version: word_after(&details, label)?.into(), details })
    }

    pub fn name(&self) -> &'static str {
        if self.vendor == Vendor::Intel { "Intel MPI" } else { "MPICH" }
    }

    pub fn describe(&self) -> String {
        format!("{} {} at {}", self.name(), self.version, self.path.display())
    }

    /// A file of the same installation, by its path from the launcher's folder.
    pub fn beside(&self, name: &str) -> Option<PathBuf> {
        let homes = [self.path.canonicalize().ok(), Some(self.path.clone())].into_iter().flatten();
        homes.map(|path| path.with_file_name(name)).find(|path| path.exists())
    }

    /// Fails for an MPICH that says that it was built for something else. Its default is libfabric.
    pub fn check_has_libfabric(&self) -> Result<()> {
        let info = self.beside("mpichversion").and_then(|tool| output_of(&mut Command::new(tool))).unwrap_or_default();
        let device = info.lines().find_map(|line| line.strip_prefix("MPICH Device:"));
        match device.map(str::trim).or(word_after(&self.details, "--with-device=")) {
            Some(device) if self.vendor == Vendor::Mpich && device != "ch4" && !device.contains("ofi") => {
                Err(failure(format!(
                    "{} was built without libfabric (its device is {device}), so it cannot load ferrule; get one with \
                     {INSTALL_MPICH}, or build it --with-device=ch4:ofi",
                    self.describe()
                )))
            }
            _ => Ok(()),
        }
    }

    pub fn variables(&self, on_host: OnHost) -> Result<Vec<(&'static str, String)>> {
        let is_on_host = on_host == OnHost::Ferrule;
        let own: &[_] = match self.vendor {
            // With the provider's keys, adapters carry puts and gets.
            Vendor::Mpich => &[
                ("MPIR_CVAR_CH4_NETMOD", "ofi"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_MR_PROV_KEY", "1"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_MR_VIRT_ADDRESS", "1"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_MR_ALLOCATED", "1"),
                ("MPIR_CVAR_NOLOCAL", if is_on_host { "1" } else { "0" }),
            ],
            // Unasked, it has only 19 bits for a tag, and does without puts and gets where there are no atomics.
            Vendor::Intel => &[
                ("I_MPI_OFI_PROVIDER", "ferrule"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_DATA", "1"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_RMA", "1"),
                ("I_MPI_FABRICS", if is_on_host { "ofi" } else { "shm:ofi" }),
            ],
        };
        let chosen =
            [(PROVIDER_PATH, provider_path(variable(PROVIDER_PATH).as_deref())?), ("FI_PROVIDER", "ferrule".into())];
        Ok(chosen.into_iter().chain(own.iter().map(|&(name, value)| (name, value.into()))).collect())
    }

    /// The launcher with these variables before the user's arguments. Those that the arguments set themselves are left
    /// to them, except that ferrule's folder is added to a path of providers.
    pub fn line(&self, variables: Vec<(&str, String)>, mut words: Vec<OsString>) -> Result<Vec<OsString>> {
        if let Some((at, skipped)) = place_of(&words, PROVIDER_PATH)
            && let Some((name, users)) = words[at].to_str().map(|word| word.split_at(skipped))
        {
            words[at] = format!("{name}{}", provider_path(Some(users))?).into();
        }
        let ours = variables.iter().filter(|(name, _)| place_of(&words, name).is_none());
        let flags = ours.flat_map(|(name, value)| ["-genv", name, value].map(OsString::from));
        let launcher = std::iter::once(self.path.clone().into());
        Ok(launcher.chain(flags).chain(words.iter().cloned()).collect())
    }
}
