//! `ferrule run --report` and `ferrule report`: taking the ranks' reports out of a job's standard error.

use super::output::{print, print_json};
use super::process::pass_signals_to;
use super::summary::Summary;
use super::{Exit, failure};
use crate::base::error::{Result, tell_user};
use crate::engine::{Bypass, REPORT_MARK};
use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Read, Write, sink, stderr, stdin};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// No report is longer, so an unfinished line is not held back beyond this.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Default)]
struct Sieve {
    summary: Summary,
    /// An unfinished line that may become a report.
    pending: Vec<u8>,
    damaged_lines: usize,
}

impl Sieve {
    /// Takes the reports out of what has come, and gives the rest.
    fn sift(&mut self, chunk: &[u8]) -> Vec<u8> {
        let (mark, mut others) = (format!("ferrule: {REPORT_MARK}").into_bytes(), Vec::new());
        for line in [&std::mem::take(&mut self.pending), chunk].concat().split_inclusive(|&byte| byte == b'\n') {
            let start = (0..line.len()).find(|&at| mark.starts_with(&line[at..line.len().min(at + mark.len())]));
            let (before, rest) = line.split_at(start.unwrap_or(line.len()));
            match rest.get(mark.len()..).map(serde_json::from_slice) {
                _ if !rest.ends_with(b"\n") && rest.len() < LONGEST_LINE => self.pending = rest.into(),
                Some(Ok(report)) => self.summary.add(report),
                damaged => {
                    self.damaged_lines += usize::from(damaged.is_some());
                    others.extend(line);
                    continue;
                }
            }
            // What `--tag-output` puts before a report goes with it.
            if rest.is_empty() || !before.trim_ascii_end().ends_with(b"<stderr>:") {
                others.extend(before);
            }
        }
        others
    }

    /// Reads to the end. A reader of `others` that has gone does not stop it.
    fn read(&mut self, mut from: impl Read, mut others: impl Write) -> std::io::Result<()> {
        let mut chunk = vec![0; 64 << 10];
        loop {
            match from.read(&mut chunk) {
                Ok(0) => break,
                Ok(len) => _ = others.write_all(&self.sift(&chunk[..len])),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let last = self.sift(b"\n");
        let _ = others.write_all(last.strip_suffix(b"\n").unwrap_or(&last));
        Ok(())
    }

    fn finish(mut self) -> Summary {
        if self.damaged_lines > 0 {
            let count = self.damaged_lines;
            tell_user(format_args!(
                "lines of reports left out, as they are cut, mixed up or of another version: {count}"
            ));
        }
        self.summary.conclude();
        self.summary
    }
}

pub fn run_and_report(mut mpirun: Command, json: bool, bypass: Option<Bypass>) -> Result<Exit> {
    let mut job =
        mpirun.stderr(Stdio::piped()).spawn().map_err(|error| failure(format!("cannot run mpirun: {error}")))?;
    pass_signals_to(job.id());
    let mut sieve = Sieve::default();
    bypass.into_iter().for_each(|bypass| sieve.summary.note(bypass));
    let read = sieve.read(job.stderr.take().expect("it is piped"), stderr());
    let (status, summary) = (job.wait().and_then(|status| read.map(|()| status)).map_err(failure)?, sieve.finish());
    match summary.ranks {
        _ if json => print_json(&summary)?,
        0 if !summary.bypassed.is_empty() => tell_user(format_args!("no report: {}", summary.bypassed.join("; "))),
        0 => tell_user("no report: no rank finalized over ferrule, or their standard error goes elsewhere"),
        _ => tell_user(summary.text()),
    }
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}

pub fn report(mut files: Vec<PathBuf>, json: bool) -> Result<Exit> {
    if files.is_empty() && stdin().is_terminal() {
        return Err(failure("name the files that hold the job's standard error, or pipe it in"));
    }
    files.extend(files.is_empty().then(|| "-".into()));
    let mut sieve = Sieve::default();
    for file in files {
        let read = match file == Path::new("-") {
            true => sieve.read(stdin(), sink()),
            false => File::open(&file).and_then(|opened| sieve.read(opened, sink())),
        };
        read.map_err(|error| failure(format!("cannot read {}: {error}", file.display())))?;
    }
    match sieve.finish() {
        Summary { ranks: 0, .. } => {
            Err(failure("found no report; run the job with FERRULE_REPORT=on, and keep its standard error"))
        }
        summary if json => print_json(&summary).map(|()| 0),
        summary => print(summary.text() + "\n").map(|()| 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::summary::tests::report;

    #[test]
    fn reports_are_taken_out_however_the_stream_is_cut() {
        let line = |process| {
            let json = serde_json::to_string(&report("a", process, (1, 1), "pinned_bytes")).unwrap();
            format!("ferrule: {REPORT_MARK}{json}")
        };
        let damaged = format!("ferrule: {REPORT_MARK}{{\n");
        for (end, rest) in [("50%\r".into(), "50%\r"), ("fer".into(), "fer"), (line(2), "")] {
            let stream = format!("one\nhalf{}\nferrule: two\n{damaged}{}\r\n{end}", line(1), line(2));
            for cut in 0..stream.len() {
                let (mut sieve, mut others, (front, back)) = (Sieve::default(), Vec::new(), stream.split_at(cut));
                sieve.read(front.as_bytes().chain(back.as_bytes()), &mut others).unwrap();
                assert_eq!(String::from_utf8(others).unwrap(), format!("one\nhalfferrule: two\n{damaged}{rest}"));
                assert_eq!(std::mem::take(&mut sieve.damaged_lines), 1);
                let json = serde_json::to_value(sieve.finish()).unwrap();
                let found = [&json["ranks"], &json["counters"]["pinned_bytes"], &json["most_pinned_bytes"]];
                assert_eq!(found, [2, if rest.is_empty() { 9 } else { 6 }, 3]);
            }
        }
    }
}
