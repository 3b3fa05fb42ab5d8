//! Having a C compiler check what Rust believes of a C header.

use std::io::Write;
use std::process::{Command, Stdio};

/// The compiler's complaints, given the lines that include the headers, and C expressions with their supposed values.
pub fn complaints(compiler: &str, preamble: &str, claims: &[(String, i64)]) -> String {
    let mut source = format!("#include <stddef.h>\n{preamble}\n");
    source.extend(claims.iter().map(|(theirs, ours)| format!("_Static_assert(({theirs}) == {ours}, \"{theirs}\");\n")));
    let mut command = Command::new(compiler);
    let command = command.args(["-fsyntax-only", "-w", "-x", "c", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut process = command.spawn().expect("the compiler is installed");
    process.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8(process.wait_with_output().unwrap().stderr).unwrap()
}
