//! Atomic operations on a word, by its owner's CPU or by an adapter.

use crate::base::error::Result;
use crate::base::span::Span;
use crate::link::WordOp;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The numbers are part of the C ABI and of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum AtomicOp {
    Add = 1,
    And = 2,
    Or = 3,
    Xor = 4,
    LogicalAnd = 5,
    LogicalOr = 6,
    LogicalXor = 7,
    Swap = 8,
    /// `Min` and `Max` compare signed values.
    Min = 9,
    Max = 10,
    CompareSwap = 11,
}

impl AtomicOp {
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        use AtomicOp::*;
        let all = [Add, And, Or, Xor, LogicalAnd, LogicalOr, LogicalXor, Swap, Min, Max, CompareSwap];
        all.get(usize::from(code).wrapping_sub(1)).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub op: AtomicOp,
    /// The size of the word in bytes: 4 or 8.
    pub width: u8,
    pub operand: u64,
    /// The expected value, which only `CompareSwap` uses.
    pub compare: u64,
}

impl Atomic {
    /// The same operation as one verbs atomic, if there is one. Verbs has no 32-bit atomics, so the owner's CPU does
    /// those.
    pub fn in_one_step(&self) -> Option<WordOp> {
        match self.op {
            AtomicOp::Add if self.width == 8 => Some(WordOp::Add(self.operand)),
            AtomicOp::CompareSwap if self.width == 8 => {
                Some(WordOp::CompareSwap { compare: self.compare, swap: self.operand })
            }
            _ => None,
        }
    }

    /// Applies a 64-bit operation through an adapter, by a loop of compare-and-swap if it has no such atomic. `guess`
    /// is the word's likely value. Returns the old value.
    pub fn apply_in_steps(&self, mut guess: u64, mut apply: impl FnMut(WordOp) -> Result<u64>) -> Result<u64> {
        if let Some(op) = self.in_one_step() {
            return apply(op);
        }
        loop {
            let word = AtomicU64::new(guess);
            self.apply_to_u64(&word);
            match apply(WordOp::CompareSwap { compare: guess, swap: word.into_inner() })? {
                old if old == guess => return Ok(old),
                old => guess = old,
            }
        }
    }

    /// Returns the old value, or `None` if `word` is not an aligned word.
    pub fn apply(&self, word: Span) -> Option<u64> {
        Some(match self.width {
            4 => self.apply_to_u32(word.as_atomic_u32()?).into(),
            _ => self.apply_to_u64(word.as_atomic_u64()?),
        })
    }
}

/// Defines a method that applies the operation to a word of one width, and returns the old value.
macro_rules! apply_to {
    ($name:ident, $atomic:ty, $unsigned:ty, $signed:ty) => {
        impl Atomic {
            #[inline(always)]
            fn $name(&self, word: &$atomic) -> $unsigned {
                let operand = self.operand as $unsigned;
                let update =
                    |new: &dyn Fn($unsigned) -> $unsigned| word.fetch_update(SeqCst, SeqCst, |old| Some(new(old)));
                let (Ok(old) | Err(old)) = match self.op {
                    AtomicOp::Add => Ok(word.fetch_add(operand, SeqCst)),
                    AtomicOp::And => Ok(word.fetch_and(operand, SeqCst)),
                    AtomicOp::Or => Ok(word.fetch_or(operand, SeqCst)),
                    AtomicOp::Xor => Ok(word.fetch_xor(operand, SeqCst)),
                    AtomicOp::Swap => Ok(word.swap(operand, SeqCst)),
                    AtomicOp::LogicalAnd => update(&|old| (old != 0 && operand != 0).into()),
                    AtomicOp::LogicalOr => update(&|old| (old != 0 || operand != 0).into()),
                    AtomicOp::LogicalXor => update(&|old| ((old != 0) != (operand != 0)).into()),
                    AtomicOp::Min => update(&|old| (old as $signed).min(operand as $signed) as $unsigned),
                    AtomicOp::Max => update(&|old| (old as $signed).max(operand as $signed) as $unsigned),
                    AtomicOp::CompareSwap => word.compare_exchange(self.compare as $unsigned, operand, SeqCst, SeqCst),
                };
                old
            }
        }
    };
}

apply_to!(apply_to_u32, AtomicU32, u32, i32);
apply_to!(apply_to_u64, AtomicU64, u64, i64);
