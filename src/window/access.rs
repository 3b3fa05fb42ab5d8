//! Carrying an operation out on window memory that this process can touch: its own, or a neighbour's that it maps.
#![allow(unsafe_code)]

use super::control::{Controls, Exclusion};
use super::reduce::{Kind, Op, Reduction};
use super::shape::Walk;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::transport::{Atomic, AtomicOp};

/// The most bytes that are accumulated while a mutex is held.
const PIECE: usize = 16 << 10;
/// The size of the largest type that may be compared and swapped.
pub const LARGEST_SWAPPED: usize = 16;

/// Combines packed elements of a foreign type into the second span. Any thread may call it, and it must not call back.
pub type CombineForeign = fn(Reduction, Span, Span);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Put,
    Get,
    Accumulate(Reduction),
    /// It also gives the old contents.
    FetchAccumulate(Reduction),
    /// Its source has the new value, and then the one that is expected.
    CompareSwap,
}

impl Action {
    /// How many bytes go to the target for `len` bytes of the window.
    #[inline(always)]
    pub fn source_len(self, len: usize) -> usize {
        match self {
            Self::Get | Self::FetchAccumulate(Reduction { op: Op::None, .. }) => 0,
            Self::CompareSwap => 2 * len,
            _ => len,
        }
    }

    #[inline(always)]
    pub fn fetches(self) -> bool {
        !matches!(self, Self::Put | Self::Accumulate(_))
    }

    /// The longest piece of up to `most` bytes that cuts no element.
    #[inline(always)]
    pub fn whole_elements(self, most: usize) -> usize {
        match self {
            Self::Accumulate(Reduction { element, .. }) | Self::FetchAccumulate(Reduction { element, .. }) => {
                most - most % usize::from(element.size)
            }
            _ => most,
        }
    }

    #[inline]
    pub fn is_valid(self, len: usize) -> bool {
        match self {
            Self::Put | Self::Get => true,
            Self::Accumulate(reduction) => reduction.is_defined() && reduction.op != Op::None,
            Self::FetchAccumulate(reduction) => reduction.is_defined(),
            Self::CompareSwap => len <= LARGEST_SWAPPED,
        }
    }
}

/// The three places that an operation touches. Each moves on as the operation does.
pub struct Sides<'a> {
    pub window: &'a mut Walk,
    pub source: &'a mut Walk,
    pub result: &'a mut Walk,
}

/// Applies operations. It lies behind the engine's gate, which is all the exclusion that unshared memory needs.
#[derive(Default)]
pub struct Applier {
    /// Room for two pieces: a packed source, and packed elements of a foreign type.
    scratch: Option<Storage>,
}

/// What an accumulate needs to know of its window.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The controls and the owner's slot, if other processes map the memory too.
    pub shared: Option<(&'a Controls, usize)>,
    pub combine_foreign: CombineForeign,
}

impl Applier {
    /// The action must be valid. Returns `false` if it had to give up, because a mutex stayed taken.
    #[inline(always)]
    pub fn apply(&mut self, action: Action, mut sides: Sides<'_>, len: usize, context: Context<'_>) -> bool {
        match action {
            Action::Put => sides.window.copy_from(sides.source, len),
            Action::Get => sides.result.copy_from(sides.window, len),
            _ if context.shared.is_none() && add_to_word(action, &mut sides, len).is_some() => {}
            _ => return self.apply_atomically(action, sides, len, context),
        }
        true
    }

    #[inline(never)]
    fn apply_atomically(&mut self, action: Action, mut sides: Sides<'_>, len: usize, context: Context<'_>) -> bool {
        if let Some((controls, slot)) = context.shared
            && let Some(word) = word_for(action, sides.window, len)
            && controls.without_mutex(slot, || apply_to_word(action, word, &mut sides, context.combine_foreign))
        {
            return true;
        }
        let mut left = len;
        while left > 0 {
            let piece = if left <= PIECE { left } else { action.whole_elements(PIECE) };
            let mut apply = || self.apply_to_piece(action, &mut sides, piece, context.combine_foreign);
            match context.shared {
                Some((controls, slot)) if !controls.with_mutex(slot, &mut apply) => return false,
                Some(_) => {}
                None => apply(),
            }
            left -= piece;
        }
        true
    }

    #[inline(always)]
    fn apply_to_piece(&mut self, action: Action, sides: &mut Sides<'_>, len: usize, combine_foreign: CombineForeign) {
        let Sides { window, source, result } = sides;
        let (Action::Accumulate(reduction) | Action::FetchAccumulate(reduction)) = action else {
            return self.compare_and_swap(sides, len);
        };
        if reduction.op == Op::None {
            return result.copy_from(window, len);
        } else if action.fetches() {
            result.copy_from(&mut window.clone(), len);
        }
        if reduction.op == Op::Replace {
            return window.copy_from(source, len);
        }
        let mut operands = source.take_flat(len).unwrap_or_else(|| self.packed(0, source, len));
        let Some(kernel) = reduction.kernel() else {
            let elements = self.packed(1, &mut window.clone(), len);
            combine_foreign(reduction, operands, elements);
            return window.unpack(elements);
        };
        while let Some(run) = window.next_run(operands.len()) {
            kernel(run, operands);
            operands = operands.skip(run.bytes());
        }
    }

    fn compare_and_swap(&mut self, Sides { window, source, result }: &mut Sides<'_>, len: usize) {
        let (operands, old) = (self.packed(0, source, 2 * len), self.packed(1, &mut window.clone(), len));
        let [expected, found] = [operands.skip(len), old].map(|value| {
            let mut bytes = [0; LARGEST_SWAPPED];
            value.copy_to(&mut bytes);
            bytes
        });
        if found == expected {
            window.unpack(operands.take(len));
        }
        result.unpack(old);
    }

    fn packed(&mut self, half: usize, walk: &mut Walk, len: usize) -> Span {
        let room = self.scratch.get_or_insert_with(|| Storage::new(2 * PIECE)).span().skip(half * PIECE).take(len);
        walk.pack(room);
        room
    }
}

/// The commonest accumulate is a sum on one word, such as a counter. Gives `None`, and does nothing, for any other.
#[inline(always)]
fn add_to_word(action: Action, sides: &mut Sides<'_>, len: usize) -> Option<()> {
    let (Action::Accumulate(reduction) | Action::FetchAccumulate(reduction)) = action else { return None };
    let (&Walk::Flat(word), &Walk::Flat(operand)) = (&*sides.window, &*sides.source) else { return None };
    let (old, added) = (word.read::<8>().filter(|_| len == 8)?, operand.read::<8>()?);
    let new = match (reduction.op, reduction.element.kind, reduction.element.size) {
        (Op::Sum, Kind::Signed | Kind::Unsigned, 8) => {
            u64::from_ne_bytes(old).wrapping_add(u64::from_ne_bytes(added)).to_ne_bytes()
        }
        (Op::Sum, Kind::Float, 8) => (f64::from_ne_bytes(old) + f64::from_ne_bytes(added)).to_ne_bytes(),
        _ => return None,
    };
    if action.fetches() {
        sides.result.unpack(word.take(len));
    }
    (*sides.window, *sides.source) = (Walk::Flat(word.append_bytes(&new)), Walk::Flat(operand.skip(len)));
    Some(())
}

/// The one element that the action is on, if the processor has atomics for it.
#[inline(always)]
fn word_for(action: Action, window: &Walk, len: usize) -> Option<Span> {
    let &Walk::Flat(word) = window else { return None };
    let is_word = word.as_atomic_u64().is_some() || word.as_atomic_u32().is_some();
    let is_one_element = match action {
        Action::Accumulate(reduction) | Action::FetchAccumulate(reduction) => {
            usize::from(reduction.element.size) == len
        }
        _ => true,
    };
    (is_word && word.len() == len && is_one_element).then_some(word)
}

fn apply_to_word(action: Action, word: Span, sides: &mut Sides<'_>, combine_foreign: CombineForeign) {
    let (mut values, len) = ([0u64; 3], word.len());
    // SAFETY: the spans are not kept, and from here on the array is used only through them.
    let all = unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(&values)) };
    let [operand, expected, new] = [0, 8, 16].map(|at| all.skip(at));
    let atomically = |op, operand: Span, compare| {
        Atomic { op, width: len as u8, operand: operand.load_word(), compare }.apply(word).expect("it is a word")
    };
    let load = || word.as_atomic_u32().map(|half| half.load(std::sync::atomic::Ordering::Acquire).into());
    let load = || load().unwrap_or_else(|| word.load_word());
    sides.source.pack(operand.take(len));
    let old = match action {
        Action::Accumulate(reduction) | Action::FetchAccumulate(reduction) => {
            match (reduction.op, reduction.element.kind) {
                (Op::None, _) => load(),
                (Op::Replace, _) => atomically(AtomicOp::Swap, operand, 0),
                (Op::Sum, Kind::Signed | Kind::Unsigned) => atomically(AtomicOp::Add, operand, 0),
                _ => loop {
                    let old = load();
                    new.append_bytes(&old.to_le_bytes());
                    match reduction.kernel() {
                        Some(kernel) => kernel(new.take(len).into(), operand),
                        None => combine_foreign(reduction, operand.take(len), new.take(len)),
                    }
                    if atomically(AtomicOp::CompareSwap, new, old) == old {
                        break old;
                    }
                },
            }
        }
        _ => {
            sides.source.pack(expected.take(len));
            atomically(AtomicOp::CompareSwap, operand, expected.load_word())
        }
    };
    new.append_bytes(&old.to_le_bytes());
    sides.result.unpack(new.take(len));
}
