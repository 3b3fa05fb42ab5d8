//! What tagged engines send each other. docs/wire-formats.md has the table.

use super::Id;
use super::tag::Tag;
use crate::base::span::Span;
use crate::link::LARGEST_QUICK_FRAGMENT;
use crate::link::region::HANDLE_BYTES;

/// The link's tag for fragments that begin with a header.
pub const HEADED: u16 = 0xff;
/// The link's tag for data without a header. It continues the message of the peer's last `Begin` or `Resume`.
pub const BARE: u16 = 0x1ff;

pub const HEADER_BYTES: usize = 16;
pub const BEGIN_BYTES: usize = 48;
pub const LARGEST_TINY: usize = LARGEST_QUICK_FRAGMENT - HEADER_BYTES;
/// Between hosts, so many bytes share one cache line of the eager ring with both headers.
pub const LARGEST_IN_ONE_LINE: usize = 32;
/// The most bytes of a message that are sent before the receiver has asked for them.
pub const MOST_UNASKED: usize = 16 << 20;
const KIND_SHIFT: u32 = 56;

#[inline(always)]
pub fn is_tagged(link_tag: u16) -> bool {
    link_tag & HEADED == HEADED
}

/// The contents of a `Begin` header, which starts any message that is not tiny or short and says how the rest will
/// come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed)]
pub struct Terms {
    pub len: usize,
    /// The send that waits for `Clear` or `Done`, or `Id::NONE`.
    pub send: Id,
    /// How many bytes the sender sends without waiting for `Clear`.
    pub unasked: u32,
    /// A registration handle lies before the data, and the receiver may get the rest with it.
    pub has_handle: bool,
    /// The sender's buffer is device memory, so only an adapter can serve that get.
    pub is_on_device: bool,
    /// The message would have been eager if its sender had had credit; see `overdraft.rs`.
    pub is_starved: bool,
}

impl Terms {
    pub fn whole(len: usize) -> Self {
        Self { len, send: Id::NONE, unasked: len as u32, has_handle: false, is_on_device: false, is_starved: false }
    }

    pub fn handle_bytes(self) -> usize {
        if self.has_handle { HANDLE_BYTES } else { 0 }
    }

    /// The credit that the message takes.
    pub fn cost(self) -> usize {
        self.unasked as usize + self.handle_bytes()
    }

    /// With `wants_receipt`, the receiver sends a `Receipt` once the unasked bytes have arrived.
    pub fn header(self, Tag([low, high]): Tag, wants_receipt: bool) -> [u64; BEGIN_BYTES / 8] {
        let flags = u64::from(self.has_handle)
            | u64::from(self.is_on_device) << 1
            | u64::from(self.is_starved) << 2
            | u64::from(wants_receipt) << 3;
        [low, high | 1 << KIND_SHIFT, self.len as u64, self.send.0, self.unasked.into(), flags]
    }
}

/// A control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The message is matched, and its receiver wants the bytes up to `until`.
    Clear {
        send: Id,
        receive: Id,
        until: usize,
        /// If this is `false`, another `Clear` will ask for more.
        is_last: bool,
    },
    /// The message is matched, and its receiver needs nothing more.
    Done(Id),
    /// The next `len` bytes of bare data are for this receive.
    Resume { receive: Id, offset: usize, len: usize, wants_receipt: bool },
    /// The data of the oldest request for a receipt has arrived. It is `false` if the message was refused.
    Receipt(bool),
    /// No receive will come for this send's message. `Done` follows.
    Refused(Id),
    /// The sender is waiting for this much more credit.
    Ask(usize),
    /// The reply to `Ask`: more credit, or `None` for a refusal.
    Answer(Option<usize>),
    /// Credit that the receiver returns without being asked.
    Grant(usize),
}

impl Note {
    pub fn words(self) -> [u64; 4] {
        let (kind, first, second, third) = match self {
            Self::Clear { send, receive, until, is_last } => (if is_last { 2 } else { 8 }, send.0, receive.0, until),
            Self::Done(send) => (3, send.0, 0, 0),
            Self::Resume { receive, offset, len, wants_receipt } => {
                (if wants_receipt { 9 } else { 4 }, receive.0, offset as u64, len)
            }
            Self::Receipt(is_accepted) => (10, is_accepted.into(), 0, 0),
            Self::Refused(send) => (11, send.0, 0, 0),
            Self::Ask(bytes) => (5, bytes as u64, 0, 0),
            Self::Answer(bytes) => (6, bytes.unwrap_or(0) as u64, 0, 0),
            Self::Grant(bytes) => (7, bytes as u64, 0, 0),
        };
        [first, kind << KIND_SHIFT, second, third as u64]
    }
}

#[inline(always)]
pub fn append_words<const N: usize>(room: Span, words: [u64; N]) -> Span {
    room.append_bytes(words.map(u64::to_le_bytes).as_flattened())
}

/// A whole message is its tag and then its data.
#[inline(always)]
pub fn read_whole(bytes: Span) -> Option<(Tag, Span)> {
    let words = bytes.read_words::<2>().filter(|words| words[1] <= Tag::HIGH_BITS)?;
    Some((Tag(words), bytes.skip(HEADER_BYTES)))
}

/// Returns the tag, the terms, whether a receipt is wanted, and the rest: the handle, if any, and the first data.
pub fn read_begin(bytes: Span) -> Option<(Tag, Terms, bool, Span)> {
    let [low, high] = bytes.read_words::<2>().filter(|words| words[1] & !Tag::HIGH_BITS == 1 << KIND_SHIFT)?;
    let [len, send, unasked, flags] = bytes.skip(HEADER_BYTES).read_words()?;
    let [has_handle, is_on_device, is_starved, wants_receipt] = [1, 2, 4, 8].map(|bit| flags & bit != 0);
    let terms =
        Terms { len: len as usize, send: Id(send), unasked: unasked as u32, has_handle, is_on_device, is_starved };
    let rest = bytes.skip(BEGIN_BYTES);
    let is_sound = unasked <= len.min(MOST_UNASKED as u64)
        && (unasked == len || Id(send) != Id::NONE)
        && (!is_starved || terms.cost() == 0 && (1..=MOST_UNASKED).contains(&{ terms.len }))
        && (terms.handle_bytes()..=terms.cost()).contains(&rest.len());
    is_sound.then_some((Tag([low, high & Tag::HIGH_BITS]), terms, wants_receipt, rest))
}

pub fn read_note(bytes: Span) -> Option<Note> {
    let [first, kind, second, third] = bytes.read_words()?;
    Some(match kind >> KIND_SHIFT {
        kind @ (2 | 8) => {
            Note::Clear { send: Id(first), receive: Id(second), until: third as usize, is_last: kind == 2 }
        }
        3 => Note::Done(Id(first)),
        kind @ (4 | 9) => {
            Note::Resume { receive: Id(first), offset: second as usize, len: third as usize, wants_receipt: kind == 9 }
        }
        5 => Note::Ask(first as usize),
        6 => Note::Answer((first > 0).then_some(first as usize)),
        7 => Note::Grant(first as usize),
        10 => Note::Receipt(first != 0),
        11 => Note::Refused(Id(first)),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::super::tag::Space;
    use super::*;

    fn bytes(words: &[u64]) -> Span {
        Span::leak(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
    }

    #[test]
    fn the_formats_are_pinned() {
        let tag = Tag::new(Space::OpenMpi, 1, 2);
        assert_eq!(read_whole(bytes(&[1, 0x1_0000_0002, 9])).map(|(tag, data)| (tag, data.len())), Some((tag, 8)));
        let (terms, golden) = (
            Terms { send: Id(4), unasked: 8, is_on_device: true, ..Terms::whole(30) },
            [1, 0x0100_0001_0000_0002, 30, 4, 8, 10],
        );
        assert_eq!(terms.header(tag, true), golden);
        assert_eq!(
            read_begin(bytes(&golden)).map(|(tag, terms, wants, _)| (tag, terms, wants)),
            Some((tag, terms, true))
        );
        let starved = Terms { unasked: 0, is_on_device: false, is_starved: true, ..terms };
        assert_eq!(starved.header(tag, false)[4..], [0, 4]);
        for (note, golden) in [
            (Note::Clear { send: Id(1), receive: Id(2), until: 3, is_last: true }, [1, 2 << 56, 2, 3]),
            (Note::Clear { send: Id(1), receive: Id(2), until: 3, is_last: false }, [1, 8 << 56, 2, 3]),
            (Note::Done(Id(1)), [1, 3 << 56, 0, 0]),
            (Note::Resume { receive: Id(1), offset: 2, len: 3, wants_receipt: false }, [1, 4 << 56, 2, 3]),
            (Note::Resume { receive: Id(1), offset: 2, len: 3, wants_receipt: true }, [1, 9 << 56, 2, 3]),
            (Note::Receipt(true), [1, 10 << 56, 0, 0]),
            (Note::Refused(Id(1)), [1, 11 << 56, 0, 0]),
            (Note::Ask(1), [1, 5 << 56, 0, 0]),
            (Note::Answer(Some(1)), [1, 6 << 56, 0, 0]),
            (Note::Answer(None), [0, 6 << 56, 0, 0]),
            (Note::Grant(1), [1, 7 << 56, 0, 0]),
        ] {
            assert_eq!((note.words(), read_note(bytes(&golden))), (golden, Some(note)));
        }
    }

    #[test]
    fn a_begin_that_contradicts_itself_is_refused() {
        for rest in [
            &[8, 4, 9, 0][..],
            &[9, 0, 8, 0],
            &[9, 4, 8, 1],
            &[9, 4, 7, 0, 0],
            &[1 << 40, 4, 1 << 32, 0],
            &[8],
            &[9, 4, 8, 4],
            &[1 << 40, 4, 0, 4],
        ] {
            assert!(read_begin(bytes(&[&[1, 1 << 56], rest].concat())).is_none(), "{rest:?}");
        }
    }
}
