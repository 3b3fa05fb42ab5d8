//! What the command says about itself: the settings, completions and man pages.

use super::arguments::Line;
use super::output::{print, print_json};
use super::{Exit, failure};
use crate::base::error::Result;
use crate::base::settings::{KEYS, Key, Setting, reference_table};
use clap::CommandFactory;
use std::path::Path;

pub fn settings(json: bool) -> Result<Exit> {
    let entry = |Setting { name, kind, default, help }: &Setting| serde_json::json!({ "name": name, "default": default, "allowed": kind.allowed(), "meaning": help });
    if json { print_json(&Vec::from(KEYS.map(Key::setting).map(entry))) } else { print(reference_table()) }.map(|()| 0)
}

pub fn completions(shell: clap_complete::Shell) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Line::command(), "ferrule", &mut script);
    print(script).map(|()| 0)
}

pub fn man_pages(folder: &Path) -> Result<Exit> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Line::command(), folder));
    written.map(|()| 0).map_err(|error| failure(format!("cannot write to {}: {error}", folder.display())))
}
