//! MPI's built-in operations, on vectors of the processor's own types.
#![allow(unsafe_code)]

use crate::base::layout::Run;
use crate::base::span::Span;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// The numbers are part of the wire format, as are those of `Kind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Op {
    Replace,
    /// It changes nothing, and has no operand.
    None,
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    MinAndPlace,
    MaxAndPlace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Kind {
    Signed,
    Unsigned,
    Float,
    Complex,
    /// A type for which Rust has no arithmetic, such as `long double`. The host combines these.
    Foreign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Element {
    pub kind: Kind,
    /// In bytes, without any padding.
    pub size: u8,
    /// The host's number for a foreign type.
    pub number: u8,
}

impl Element {
    pub const BYTE: Self = Self { kind: Kind::Unsigned, size: 1, number: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reduction {
    pub op: Op,
    pub element: Element,
}

/// Combines each whole element of the run with the next one of the span, and leaves the result in the run.
pub type Kernel = fn(Run, Span);

/// Reading a whole group of `LANES` elements before writing any lets the compiler use vectors without a test for overlap.
#[inline(always)]
fn combine<T: Copy + zerocopy::FromBytes, const LANES: usize>(run: Run, mut operands: Span, apply: impl Fn(T, T) -> T) {
    for block in run.blocks() {
        let count = block.len().min(operands.len()) / size_of::<T>();
        let (to, from) = (block.start().cast::<T>(), operands.start().cast::<T>());
        // SAFETY: both spans hold `count` elements, and any bytes are a valid element.
        unsafe {
            for at in (0..count / LANES).map(|group| group * LANES) {
                let [old, operand] = [to, from].map(|side| side.add(at).cast::<[T; LANES]>().read_unaligned());
                let new: [T; LANES] = std::array::from_fn(|lane| apply(old[lane], operand[lane]));
                to.add(at).cast::<[T; LANES]>().write_unaligned(new);
            }
            for at in count / LANES * LANES..count {
                to.add(at).write_unaligned(apply(to.add(at).read_unaligned(), from.add(at).read_unaligned()));
            }
        }
        operands = operands.skip(block.len());
    }
}

macro_rules! kernel {
    ($kind:ty, $apply:expr) => {{
        const LANES: usize = 64 / size_of::<$kind>();
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2")]
        fn with_avx2(run: Run, operands: Span) {
            combine::<$kind, LANES>(run, operands, $apply)
        }
        fn kernel(run: Run, operands: Span) {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                // SAFETY: the processor has AVX2.
                return unsafe { with_avx2(run, operands) };
            }
            combine::<$kind, LANES>(run, operands, $apply)
        }
        kernel as Kernel
    }};
}

macro_rules! integers {
    ($op:expr, $is_signed:expr, $unsigned:ty, $signed:ty) => {
        match $op {
            Op::Sum => kernel!($unsigned, <$unsigned>::wrapping_add),
            Op::Product => kernel!($unsigned, <$unsigned>::wrapping_mul),
            Op::Min if $is_signed => kernel!($signed, <$signed>::min),
            Op::Max if $is_signed => kernel!($signed, <$signed>::max),
            Op::Min => kernel!($unsigned, <$unsigned>::min),
            Op::Max => kernel!($unsigned, <$unsigned>::max),
            Op::And => kernel!($unsigned, |old, new| old & new),
            Op::Or => kernel!($unsigned, |old, new| old | new),
            Op::Xor => kernel!($unsigned, |old, new| old ^ new),
            Op::LogicalAnd => kernel!($unsigned, |old, new| ((old != 0) & (new != 0)).into()),
            Op::LogicalOr => kernel!($unsigned, |old, new| (old | new != 0).into()),
            Op::LogicalXor => kernel!($unsigned, |old, new| ((old != 0) != (new != 0)).into()),
            _ => return None,
        }
    };
}

macro_rules! floats {
    ($op:expr, $is_complex:expr, $float:ty) => {
        match ($op, $is_complex) {
            (Op::Sum, _) => kernel!($float, |old, new| old + new),
            (Op::Product, false) => kernel!($float, |old, new| old * new),
            (Op::Product, true) => kernel!([$float; 2], |[a, b], [c, d]| [a * c - b * d, a * d + b * c]),
            (Op::Min, false) => kernel!($float, |old, new| if old < new { old } else { new }),
            (Op::Max, false) => kernel!($float, |old, new| if old > new { old } else { new }),
            _ => return None,
        }
    };
}

impl Reduction {
    /// There is none for foreign types, for operations that only copy, and for pairings that MPI does not define.
    #[inline]
    pub fn kernel(self) -> Option<Kernel> {
        let Self { op, element: Element { kind, size, .. } } = self;
        Some(match (kind, size) {
            (Kind::Signed | Kind::Unsigned, 1) => integers!(op, kind == Kind::Signed, u8, i8),
            (Kind::Signed | Kind::Unsigned, 2) => integers!(op, kind == Kind::Signed, u16, i16),
            (Kind::Signed | Kind::Unsigned, 4) => integers!(op, kind == Kind::Signed, u32, i32),
            (Kind::Signed | Kind::Unsigned, 8) => integers!(op, kind == Kind::Signed, u64, i64),
            (Kind::Float, 4) | (Kind::Complex, 8) => floats!(op, kind == Kind::Complex, f32),
            (Kind::Float, 8) | (Kind::Complex, 16) => floats!(op, kind == Kind::Complex, f64),
            _ => return None,
        })
    }

    #[inline]
    pub fn is_defined(self) -> bool {
        let only_copies = matches!(self.op, Op::Replace | Op::None);
        self.element.size > 0 && (only_copies || self.element.kind == Kind::Foreign || self.kernel().is_some())
    }
}
