//! ferrule's own lines in a parameter file, which come and go without a change to any other byte.

use crate::base::error::Result;
use crate::command::failure;

const BEGIN: &str = "# BEGIN ferrule: `ferrule site off` removes these lines";
const END: &str = "# END ferrule";

/// What the file was like before it had the block. The block's first line says so.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Before {
    Whole,
    WithoutFinalNewline,
    Missing,
}

impl Before {
    fn remark(self) -> &'static str {
        match self {
            Self::Whole => "",
            Self::WithoutFinalNewline => ", and the newline before them",
            Self::Missing => ", and this file",
        }
    }
}

/// A file's text, or `None` if there is no file, with the block at its end. There a parameter's last value wins.
pub fn added(text: Option<&[u8]>, parameters: &[(&str, String)]) -> Vec<u8> {
    let (before, newline) = match text {
        None => (Before::Missing, ""),
        Some([.., last]) if *last != b'\n' => (Before::WithoutFinalNewline, "\n"),
        Some(_) => (Before::Whole, ""),
    };
    // Open MPI would take a CR for a part of the value, so these lines never have one.
    let lines: String = parameters.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
    [text.unwrap_or_default(), format!("{newline}{BEGIN}{}\n{lines}{END}\n", before.remark()).as_bytes()].concat()
}

/// The file as it would be had it never had the block.
pub fn removed(text: &[u8]) -> Result<Option<Vec<u8>>> {
    let (mut kept, mut open, mut last) = (Vec::new(), None, Before::Whole);
    for (line, number) in text.split_inclusive(|&byte| byte == b'\n').zip(1..) {
        let words = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        let is_stray = match words.strip_prefix(BEGIN.as_bytes()) {
            Some(remark) => {
                let mut all = [Before::WithoutFinalNewline, Before::Missing].into_iter();
                last = all.find(|each| each.remark().as_bytes() == remark).unwrap_or(Before::Whole);
                open.replace(number).is_some()
            }
            None if words == END.as_bytes() => open.take().is_none(),
            None if open.is_some() => false,
            None => {
                // What somebody has written below the block needs both the newline and the file.
                last = Before::Whole;
                kept.extend(line);
                false
            }
        };
        if is_stray {
            open = Some(number);
            break;
        }
    }
    if let Some(number) = open {
        return Err(failure(format!(
            "the mark on line {number} has lost its partner; remove the lines from `# BEGIN ferrule` to `{END}` by hand"
        )));
    }
    if last == Before::WithoutFinalNewline {
        kept.pop();
    }
    Ok((last != Before::Missing || !kept.is_empty()).then_some(kept))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn with_block(text: Option<&[u8]>) -> Vec<u8> {
        added(text, &[("a", "b".into())])
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_byte_comes_back(text in prop::option::of(prop::collection::vec(prop::sample::select(&b"a=#\r\n\xff"[..]), 0..6))) {
            let on = with_block(text.as_deref());
            prop_assert!(on.starts_with(text.as_deref().unwrap_or_default()) && on.ends_with(b"\na = b\n# END ferrule\n"));
            prop_assert_eq!(removed(&on).unwrap(), text);
        }
    }

    #[test]
    fn later_lines_stay_lines_of_their_own() {
        for (text, expected) in [(None, "y = 2"), (Some(&b"x = 1"[..]), "x = 1\ny = 2")] {
            assert_eq!(removed(&[&with_block(text), &b"y = 2"[..]].concat()).unwrap().unwrap(), expected.as_bytes());
        }
    }

    #[test]
    fn half_a_block_is_left_to_its_owner() {
        for (text, line) in
            [(format!("{BEGIN}\nx"), 1), (format!("x\n{END}"), 2), (format!("{BEGIN}\n{BEGIN}\n{END}"), 2)]
        {
            assert!(removed(text.as_bytes()).unwrap_err().to_string().contains(&format!("line {line} has lost")));
        }
    }
}
