//! Faults in parameter files that an editor does not show.

use crate::command::output::quoted_text;
use crate::ompi::site::{Files, without_comment};
use std::path::Path;

pub struct Fault {
    pub text: String,
    pub fix: String,
}

/// The command that runs this editor on a file, with sudo if that is needed.
pub fn editing(editor: &str, file: &Path) -> String {
    let may_write =
        file.parent().is_some_and(|folder| rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok());
    format!("{}{editor} {}", if may_write { "" } else { "sudo " }, quoted_text(&file.to_string_lossy()))
}

/// Whether a line gives a list of components, and runs on into another line's text.
fn is_joined(line: &str) -> bool {
    let Some((name, value)) = without_comment(line).split_once('=') else { return false };
    let is_framework = !name.trim().is_empty() && name.trim().bytes().all(|byte| byte.is_ascii_lowercase());
    is_framework && value.contains(['=', '#'])
}

fn faults_of(file: &Path) -> Vec<Fault> {
    let text = String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned();
    let crlf = text.split('\n').any(|line| line.ends_with('\r') && line.contains('=')).then(|| Fault {
        text: format!("{} has CRLF line ends, and Open MPI takes the CR for a part of each value", file.display()),
        fix: editing(r"sed -i 's/\r$//'", file),
    });
    let joined = text.lines().zip(1..).filter(|(line, _)| is_joined(line)).map(|(line, number)| Fault {
        text: format!(
            "line {number} of {} is two lines in one, as after appending to a file with no final newline: {line}",
            file.display()
        ),
        fix: editing(&format!("${{EDITOR:-vi}} +{number}"), file),
    });
    crlf.into_iter().chain(joined).collect()
}

pub fn faults(files: &Files) -> Vec<Fault> {
    files.ordinary.iter().chain(&files.overriding).flat_map(|file| faults_of(file)).collect()
}
