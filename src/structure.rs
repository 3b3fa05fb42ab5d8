//! Tests that imports point only downwards: between the layers, and between the parts of each folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// From the bottom up.
const LAYERS: &[&str] = &[
    "base",
    "device",
    "memory",
    "link",
    "transport",
    "tagged",
    "window",
    "collective",
    "engine",
    "ffi",
    "fabric",
    "ompi",
    "command",
    "simulation",
];

type Module = Vec<String>;

/// Adds each module's code, without its comments and its tests.
fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<Module, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = if name == "mod" { parent.to_vec() } else { [parent, std::slice::from_ref(&name)].concat() };
        if name == "tests" || name == "conformance" {
            continue;
        } else if path.is_dir() {
            read_modules(&path, &module, modules);
        } else {
            let text = std::fs::read_to_string(path).unwrap();
            let lines = text.lines().take_while(|line| !line.ends_with("mod tests {"));
            modules.insert(module, lines.filter(|line| !line.trim_start().starts_with("//")).collect());
        }
    }
}

/// The paths that a module spells from `crate` or `super`, as seen from the root.
fn imports(module: &Module, code: &str) -> Vec<Module> {
    let is_in_path = |character: char| character.is_alphanumeric() || "_:".contains(character);
    let mut paths = Vec::new();
    for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if code[..at].ends_with(is_in_path) {
            continue;
        }
        let (path, rest) = code[at..].split_at(code[at..].find(|each| !is_in_path(each)).unwrap());
        let group = rest.strip_prefix('{').filter(|_| path.ends_with("::")).and_then(|rest| rest.split('}').next());
        for member in group.unwrap_or("").split(',') {
            let mut resolved = module.clone();
            for part in [path, member.trim()].concat().split("::") {
                match part {
                    "crate" => resolved.clear(),
                    "super" => _ = resolved.pop(),
                    name => resolved.push(name.into()),
                }
            }
            paths.push(resolved);
        }
    }
    paths
}

/// Each import, as one between the two parts of the innermost folder that holds both of its ends.
fn edges(modules: &BTreeMap<Module, String>) -> BTreeSet<(Module, Module)> {
    let all = modules.iter().flat_map(|(from, code)| imports(from, code).into_iter().map(move |to| (from, to)));
    let between_parts = |(from, to): (&Module, Module)| {
        let depth = std::iter::zip(from, &to).position(|(here, there)| here != there)?;
        modules.contains_key(&to[..=depth]).then(|| (from[..=depth].to_vec(), to[..=depth].to_vec()))
    };
    all.filter_map(between_parts).collect()
}

/// The edges that lie on a circle, or between two.
fn circles(mut edges: BTreeSet<(Module, Module)>) -> Vec<String> {
    loop {
        let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| imported.contains(from) && importers.contains(to));
        if edges.len() == before {
            return edges.iter().map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::"))).collect();
        }
    }
}

fn edges_of_the_source() -> BTreeSet<(Module, Module)> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    modules.remove(&["structure".to_owned()][..]);
    edges(&modules)
}

#[test]
fn each_layer_imports_only_those_below_it() {
    let height = |layer: &Module| LAYERS.iter().position(|name| *name == layer[0]).unwrap();
    let between_layers: Vec<_> = edges_of_the_source().into_iter().filter(|(from, _)| from.len() == 1).collect();
    let upwards: Vec<_> = between_layers.iter().filter(|(from, to)| height(from) < height(to)).collect();
    assert!(between_layers.len() > LAYERS.len() && upwards.is_empty(), "{upwards:?}");
}

#[test]
fn no_folder_has_a_circle_of_imports() {
    assert_eq!(circles(edges_of_the_source()), [""; 0]);
}

#[test]
fn a_circle_is_found_however_it_is_spelt() {
    let sources = [
        ("a/x", "use super::{Own, y};"),
        ("a/y", ""),
        ("a/y/deep", "f(crate::a::x::g());"),
        ("a/z", "use super::x::T;"),
    ];
    let modules = sources.map(|(name, code)| (name.split('/').map(String::from).collect(), code.to_owned()));
    assert_eq!(circles(edges(&modules.into())), ["a::x -> a::y", "a::y -> a::x"]);
}
