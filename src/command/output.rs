//! Printing for people and for programs. Colour and progress appear only on a terminal.

use super::failure;
use crate::base::error::Result;
use crate::base::settings::variable;
use std::io::{IsTerminal, Write, stderr, stdout};

pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let written = stdout().write_all(text.as_ref()).and_then(|()| stdout().flush());
    written.map_err(|error| failure(format!("cannot write the output: {error}")))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value).map_err(failure)? + "\n")
}

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

impl Colour {
    pub fn paint(self, text: &str) -> String {
        let is_wanted = stdout().is_terminal()
            && variable("NO_COLOR").is_none_or(|value| value.is_empty())
            && variable("TERM").is_none_or(|name| name != "dumb");
        if is_wanted { format!("\x1b[1;{}m{text}\x1b[0m", self as u8) } else { text.into() }
    }
}

/// Replaces the last such line. An empty text clears it.
pub fn show_progress(text: &str) {
    if stderr().is_terminal() {
        let _ = write!(stderr(), "\r\x1b[K{text}");
    }
}

/// Such as "12 B", "4 KiB" or "1.5 GiB".
pub fn bytes(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10).min(4);
    let figure = format!("{:.1}", count as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", figure.trim_end_matches(".0"), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// With three digits, or all those before the point.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

/// As one word of a POSIX shell.
pub fn quoted(word: &[u8]) -> Vec<u8> {
    if !word.is_empty() && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte)) {
        return word.into();
    }
    [b"'", &word.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..])[..], b"'"].concat()
}

pub fn quoted_text(word: &str) -> String {
    String::from_utf8_lossy(&quoted(word.as_bytes())).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short() {
        assert_eq!([0, 1023, 4096, 1536 << 20].map(bytes), ["0 B", "1023 B", "4 KiB", "1.5 GiB"]);
        assert_eq!([0.0, 0.01234, 1.234, 12345.6].map(figure), ["0", "0.0123", "1.23", "12346"]);
    }
}
