//! Atomic operations on a word, by its owner's CPU.

use crate::base::span::Span;
use std::sync::atomic::Ordering::SeqCst;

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
    /// Of signed values.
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
    /// 4 or 8.
    pub width: u8,
    pub operand: u64,
    /// Only for `CompareSwap`.
    pub compare: u64,
}

impl Atomic {
    /// Returns the old value, or `None` if `word` is not an aligned word.
    pub fn apply(&self, word: Span) -> Option<u64> {
        macro_rules! apply {
            ($word:expr, $unsigned:ty, $signed:ty) => {{
                let (word, operand) = ($word, self.operand as $unsigned);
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
            }};
        }
        Some(match self.width {
            4 => apply!(word.as_atomic_u32()?, u32, i32).into(),
            _ => apply!(word.as_atomic_u64()?, u64, i64),
        })
    }
}
