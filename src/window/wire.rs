//! The fragments of windows, on the one-sided lane. docs/wire-formats.md has the tables.

use super::access::Action;
use super::control::Lock;
use super::reduce::{Element, Op, Reduction};
use crate::base::layout::{Blocks, Step};
use crate::base::span::Span;
use crate::transport::FIRST_WINDOW_TAG;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// A `RequestHead`, and any number of commands. It gets exactly one reply.
pub const REQUEST: u16 = FIRST_WINDOW_TAG;
/// A `ReplyHead`, and for each command that fetches, its data and one byte for its `Verdict`.
pub const REPLY: u16 = FIRST_WINDOW_TAG + 1;
/// A `LayoutHead`, and some of the layout's steps.
pub const LAYOUT: u16 = FIRST_WINDOW_TAG + 2;
/// A `Signal`, which is not answered.
pub const SIGNAL: u16 = FIRST_WINDOW_TAG + 3;

/// The most bytes of an operation in one fragment.
pub const LARGEST_PIECE: usize = 16 << 10;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RequestHead {
    pub window: u32,
    /// The origin's own number, which the reply repeats.
    pub stream: u32,
    /// The length of the reply after its head.
    pub reply_len: u16,
    /// The `Lock` to take before the commands, and the one to release after them. Each is 0 for none.
    pub lock: u8,
    pub unlock: u8,
}

pub fn lock_of(code: u8) -> Option<Lock> {
    Lock::try_read_from_bytes(&[code]).ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Verdict {
    Done,
    /// The bytes are in a dynamic window, but in more than one region, so no one registration has them.
    Divided,
    OutOfRange,
    /// A rank on the target's host does not release a mutex.
    Stuck,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyHead {
    pub stream: u32,
    /// The worst of the commands' verdicts.
    pub verdict: Verdict,
    pub zeros: [u8; 3],
}

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
enum Code {
    Put,
    Get,
    Accumulate,
    FetchAccumulate,
    CompareSwap,
    Describe,
}

/// How a command says where its bytes lie.
#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Form {
    Flat,
    /// A `Repetition` follows, whose unit is the length of a block.
    Strided,
    /// A `Repetition` follows, whose unit is the number of a layout.
    Cached,
    /// As `Cached`, but the layout is too large to be kept afterwards.
    CachedOnce,
    /// They follow those of the stream's last command.
    Continued,
}

/// The operation's source bytes come after this and its `Repetition`.
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Command {
    code: Code,
    pub form: Form,
    reduction: Reduction,
    /// How many bytes of the window it is for. The top bit says that the operation has further pieces.
    len: u16,
    pub offset: i64,
}

const HAS_MORE: u16 = 1 << 15;

impl Command {
    /// Without an action, it asks for the registration of the bytes.
    #[inline(always)]
    pub fn new(action: Option<Action>, form: Form, offset: isize, len: usize, has_more: bool) -> Self {
        let unused = Reduction { op: Op::Replace, element: Element::BYTE };
        let (code, reduction) = match action {
            Some(Action::Put) => (Code::Put, unused),
            Some(Action::Get) => (Code::Get, unused),
            Some(Action::Accumulate(reduction)) => (Code::Accumulate, reduction),
            Some(Action::FetchAccumulate(reduction)) => (Code::FetchAccumulate, reduction),
            Some(Action::CompareSwap) => (Code::CompareSwap, unused),
            None => (Code::Describe, unused),
        };
        Self { code, form, reduction, len: len as u16 | if has_more { HAS_MORE } else { 0 }, offset: offset as i64 }
    }

    #[inline(always)]
    pub fn action(&self) -> Option<Action> {
        Some(match self.code {
            Code::Put => Action::Put,
            Code::Get => Action::Get,
            Code::Accumulate => Action::Accumulate(self.reduction),
            Code::FetchAccumulate => Action::FetchAccumulate(self.reduction),
            Code::CompareSwap => Action::CompareSwap,
            Code::Describe => return None,
        })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.len & !HAS_MORE).into()
    }

    #[inline(always)]
    pub fn has_more(&self) -> bool {
        self.len & HAS_MORE != 0
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Repetition {
    pub unit: usize,
    pub count: usize,
    pub stride: isize,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LayoutHead {
    /// The target drops the layouts that it has from this number on.
    pub number: u32,
    /// Whether the layout's last step is in this fragment.
    pub is_complete: u32,
}

/// A loop has the number of its steps as its offset, and all ones as its length.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EncodedStep {
    offset: isize,
    count: usize,
    len: usize,
    stride: isize,
}

impl From<Step> for EncodedStep {
    fn from(step: Step) -> Self {
        match step {
            Step::Blocks(Blocks { offset, count, len, stride }) => Self { offset, count, len, stride },
            Step::Loop { steps, repeats, stride } => {
                Self { offset: steps as isize, count: repeats, len: usize::MAX, stride }
            }
        }
    }
}

impl From<EncodedStep> for Step {
    fn from(EncodedStep { offset, count, len, stride }: EncodedStep) -> Self {
        match len {
            usize::MAX => Self::Loop { steps: offset as usize, repeats: count, stride },
            _ => Self::Blocks(Blocks { offset, count, len, stride }),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Meaning {
    /// The sender has reached the round of a barrier whose number is the value.
    Arrived,
    /// The rank in the value has exposed its window to us.
    Posted,
    /// The sender's access has ended.
    Completed,
    /// A neighbour has released our lock, for which others are queued.
    Released,
    /// The sender has waited so long for a shared lock that such requests may pass the exclusive ones before them.
    Overdue,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Signal {
    pub window: u32,
    pub meaning: Meaning,
    pub value: u32,
}

/// Takes a private copy of a field off the front of a peer's bytes.
#[inline(always)]
pub fn read<T: TryFromBytes>(bytes: &mut Span) -> Option<T> {
    let mut copy = [0; size_of::<EncodedStep>()];
    let copy = &mut copy[..size_of::<T>()];
    take(bytes, size_of::<T>())?.copy_to(copy);
    T::try_read_from_bytes(copy).ok()
}

#[inline(always)]
pub fn take(bytes: &mut Span, len: usize) -> Option<Span> {
    bytes.part(0, len).inspect(|_| *bytes = bytes.skip(len))
}
