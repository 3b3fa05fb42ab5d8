//! Which mappings hold some addresses.

use std::io::{BufRead, BufReader};
use std::ops::Range;

/// The extent of the mappings that hold these addresses, if all are private, anonymous and writable. The pages of
/// any other kind can change with nothing unmapped, as when a file is truncated or first written to.
/// The heap that brk moves counts only `with_heap`.
pub fn private_around(addresses: &Range<usize>, with_heap: bool) -> Option<Range<usize>> {
    let lines = BufReader::new(std::fs::File::open("/proc/self/maps").ok()?).split(b'\n');
    let mut covered: Option<Range<usize>> = None;
    for line in lines {
        let line = line.ok()?;
        let (extent, is_private) = parse(&String::from_utf8_lossy(&line))?;
        let next = covered.as_ref().map_or(addresses.start, |covered| covered.end);
        if extent.end <= next {
            continue;
        } else if extent.start > next || !is_private || (!with_heap && line.ends_with(b"[heap]")) {
            return None;
        }
        covered = Some(covered.map_or(extent.start, |covered| covered.start)..extent.end);
        if extent.end >= addresses.end {
            return covered;
        }
    }
    None
}

fn parse(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (rights, inode) = (fields.next()?, fields.nth(2)?);
    let is_private = rights.starts_with("rw") && rights.ends_with('p') && inode == "0";
    Some((usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?, is_private))
}
