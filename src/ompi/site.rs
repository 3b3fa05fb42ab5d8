//! MCA parameters as they stand in the environment and in parameter files, whether or not any component knows them.

use crate::base::error::Result;
use crate::base::settings::{Key, Settings};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub const VARIABLE_PREFIX: &str = "OMPI_MCA_";
const OWN_PREFIXES: [&str; 2] = ["btl_ferrule_", "mtl_ferrule_"];

/// Whether a list of components, which may begin with `^`, lets this one be chosen.
pub fn admits(list: &str, component: &str) -> bool {
    let list = list.trim_matches(['"', ' ']);
    list.is_empty() || list.starts_with('^') != list.split([',', '^']).any(|name| name.trim() == component)
}

pub struct Parameter {
    pub value: String,
    /// `None` is the environment, where mpirun also puts those on its command line.
    pub file: Option<PathBuf>,
}

/// By name.
#[derive(Default)]
pub struct Site(pub BTreeMap<String, Parameter>);

/// Where Open MPI looks. The first of `ordinary` that has a parameter wins, and `overriding` beats even the environment.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Files {
    pub ordinary: Vec<PathBuf>,
    pub overriding: Option<PathBuf>,
}

impl Files {
    /// `look_up` gives the value of one of Open MPI's own parameters.
    pub fn find(look_up: impl Fn(&str) -> Option<String>) -> Self {
        let lists = ["mca_base_envar_file_prefix", "mca_base_param_file_prefix", "mca_base_param_files"].map(&look_up);
        let names = lists.iter().flatten().flat_map(|list| list.split([',', ':'])).filter(|name| !name.is_empty());
        let overriding = look_up("mca_base_override_param_file").map(PathBuf::from);
        Self { ordinary: names.map(PathBuf::from).collect(), overriding }
    }
}

/// Open MPI leaves a comment at the end of a line in the value.
pub fn without_comment(text: &str) -> &str {
    let comment = text.match_indices('#').find(|&(at, _)| text[..at].ends_with(char::is_whitespace));
    comment.map_or(text, |(at, _)| &text[..at])
}

/// A line is `name = value`, or as in a file for `--tune`, any number of `--mca name value`.
fn assignments(line: &str) -> Vec<(String, String)> {
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.starts_with('-') {
        let words = shlex::split(line).unwrap_or_default();
        let triples = words.windows(3).filter(|words| ["--mca", "-mca"].contains(&&words[0][..]));
        return triples.map(|words| (words[1].clone(), words[2].clone())).collect();
    }
    let line = Some(without_comment(line)).filter(|line| !line.starts_with('#') && !line.starts_with("//"));
    Vec::from_iter(
        line.and_then(|line| line.split_once('=')).map(|(name, value)| (name.trim().into(), value.trim().into())),
    )
}

impl Site {
    pub fn read(files: &Files) -> Self {
        let mut site = Self::default();
        files.ordinary.iter().rev().for_each(|file| site.add_file(file));
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_string_lossy().strip_prefix(VARIABLE_PREFIX) {
                site.0.insert(name.into(), Parameter { value: value.to_string_lossy().into(), file: None });
            }
        }
        files.overriding.iter().for_each(|file| site.add_file(file));
        site
    }

    pub fn add_file(&mut self, file: &Path) {
        // As for Open MPI, a file that cannot be read is not there.
        self.add_text(&std::fs::read(file).unwrap_or_default(), file);
    }

    pub fn add_text(&mut self, text: &[u8], file: &Path) {
        for (name, value) in String::from_utf8_lossy(text).lines().flat_map(assignments) {
            self.0.insert(name, Parameter { value, file: Some(file.into()) });
        }
    }

    /// Each with its name after the prefix.
    pub fn with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a Parameter)> {
        self.0.iter().filter_map(move |(name, parameter)| Some((name.strip_prefix(prefix)?, parameter)))
    }

    /// Those with ferrule's names, of which the MTL's win. One that is no setting is an error.
    pub fn own_settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        for prefix in OWN_PREFIXES {
            for (name, parameter) in self.with_prefix(prefix) {
                settings.set(Key::named_after(prefix, name)?, &format!("{prefix}{name}"), &parameter.value)?;
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_admit_or_exclude() {
        let lists = ["", "^openib", "self, ferrule", "^tcp,ferrule", "openib,self,vader"];
        assert_eq!(lists.map(|list| admits(list, "ferrule")), [true, true, true, false, false]);
    }

    #[test]
    fn both_kinds_of_line_are_read() {
        let text = "\u{feff}a = 1, 2\t# why\r\n# b = 2\n\n  c=\"x\"\n-x V=1 --mca d '4 k' -mca e 5\nnonsense";
        let found: Vec<_> = text.lines().flat_map(assignments).map(|(name, value)| format!("{name}:{value}")).collect();
        assert_eq!(found, ["a:1, 2", "c:\"x\"", "d:4 k", "e:5"]);
    }
}
