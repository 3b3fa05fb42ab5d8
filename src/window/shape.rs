//! Where the bytes of an operation lie, in a form that can be checked against a window and sent to its owner.
#![allow(unsafe_code)]

use crate::base::layout::{Blocks, Cursor, Description, Packer, Run, Step};
use crate::base::span::Span;
use std::sync::Arc;

const NOTHING: Blocks = Blocks { offset: 0, count: 0, len: 0, stride: 0 };

/// The offsets between which some data lies, and how many bytes it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hull {
    pub start: isize,
    pub end: isize,
    pub size: usize,
}

/// Each method gives `None` if a number overflows.
impl Hull {
    #[inline]
    fn of(Blocks { offset, count, len, stride }: Blocks) -> Option<Self> {
        Self { start: offset, end: offset.checked_add_unsigned(len)?, size: len }.repeated(count, stride)
    }

    #[inline]
    fn repeated(self, count: usize, stride: isize) -> Option<Self> {
        if count == 0 || self.size == 0 {
            return Some(Self::default());
        }
        let (reach, size) = (isize::try_from(count - 1).ok()?.checked_mul(stride)?, self.size.checked_mul(count)?);
        Some(Self { start: self.start.checked_add(reach.min(0))?, end: self.end.checked_add(reach.max(0))?, size })
    }

    fn joined(self, other: Self) -> Option<Self> {
        Some(match (self.size, other.size) {
            (0, _) => other,
            (_, 0) => self,
            (ours, theirs) => Self {
                start: self.start.min(other.start),
                end: self.end.max(other.end),
                size: ours.checked_add(theirs)?,
            },
        })
    }
}

/// One element of a datatype. Its loops are known to nest, and no offset in it overflows.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    steps: Box<[Step]>,
    hull: Hull,
}

impl Layout {
    /// `step` is not asked for the steps that close loops.
    pub fn new(count: usize, step: impl Fn(usize) -> Step) -> Option<Self> {
        // For each open loop: where it opens and closes, and the hull of what came before it.
        let mut open: Vec<(usize, usize, Hull)> = Vec::new();
        let (mut steps, mut hull) = (Vec::with_capacity(count), Hull::default());
        for at in 0..count {
            let mut next = Step::Blocks(NOTHING);
            if let Some((first, _, before)) = open.pop_if(|&mut (_, last, _)| last == at) {
                let Step::Loop { repeats, stride, .. } = &mut steps[first] else { unreachable!("it opens a loop") };
                // A loop around nothing could keep a cursor busy for ever.
                *repeats *= usize::from(hull.size > 0);
                hull = before.joined(hull.repeated(*repeats, *stride)?)?;
            } else {
                match step(at) {
                    Step::Blocks(Blocks { count: 0, .. } | Blocks { len: 0, .. }) => {}
                    Step::Blocks(blocks) => (next, hull) = (Step::Blocks(blocks), hull.joined(Hull::of(blocks)?)?),
                    opening @ Step::Loop { steps, .. } => {
                        let limit = open.last().map_or(count, |&(_, last, _)| last);
                        let last = steps.checked_add(at + 1).filter(|&last| last < limit)?;
                        open.push((at, last, std::mem::take(&mut hull)));
                        next = opening;
                    }
                }
            }
            steps.push(next);
        }
        Some(Self { steps: steps.into(), hull })
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }
}

#[derive(Clone, Debug)]
pub enum Shape {
    /// So many bytes from the origin on.
    Flat(usize),
    Strided(Blocks),
    Nested {
        layout: Arc<Layout>,
        count: usize,
        extent: isize,
    },
}

impl Shape {
    /// The simplest shape for `count` elements that lie `extent` bytes apart.
    ///
    /// # Safety
    /// The description's loops must nest.
    #[inline]
    pub unsafe fn of(description: &impl Description, count: usize, extent: isize) -> Option<Self> {
        // SAFETY: the caller's promise. A single step closes no loop, and `Layout::new` skips those that do.
        let step = |at| unsafe { description.step(at) };
        Some(match (description.steps() == 1).then(|| step(0)) {
            Some(Step::Blocks(blocks)) if count == 1 => Self::Strided(blocks),
            Some(Step::Blocks(blocks @ Blocks { count: 1, .. })) => {
                Self::Strided(Blocks { count, stride: extent, ..blocks })
            }
            _ => Self::Nested { layout: Arc::new(Layout::new(description.steps(), step)?), count, extent },
        })
    }

    #[inline]
    pub fn hull(&self) -> Option<Hull> {
        match *self {
            Self::Flat(len) => Some(Hull { start: 0, end: len.try_into().ok()?, size: len }),
            Self::Strided(blocks) => Hull::of(blocks),
            Self::Nested { ref layout, count, extent } => layout.hull.repeated(count, extent),
        }
    }

    /// Whether all of it lies within `len` bytes, if its origin is `offset` bytes into them.
    #[inline(always)]
    pub fn fits(&self, offset: isize, len: usize) -> bool {
        if let Self::Flat(size) = *self {
            return offset as usize <= len && size <= len - offset as usize;
        }
        self.hull().is_some_and(|Hull { start, end, .. }| {
            offset.checked_add(start).is_some_and(|start| start >= 0)
                && offset.checked_add(end).is_some_and(|end| end as usize <= len)
        })
    }
}

#[derive(Clone)]
pub enum Steps {
    One(Blocks),
    Many(Arc<Layout>),
}

impl Description for Steps {
    fn steps(&self) -> usize {
        if let Self::Many(layout) = self { layout.steps.len() } else { 1 }
    }

    #[inline(always)]
    unsafe fn step(&self, index: usize) -> Step {
        match self {
            Self::One(blocks) => Step::Blocks(*blocks),
            Self::Many(layout) => layout.steps[index],
        }
    }
}

/// Memory of some shape, and how far an operation has got in it. Bytes past its end are left alone.
#[derive(Clone)]
pub enum Walk {
    Flat(Span),
    Scattered(Box<Cursor<Steps>>),
}

// SAFETY: whoever made the walk vouched for the memory on every thread.
unsafe impl Send for Walk {}

impl Default for Walk {
    #[inline(always)]
    fn default() -> Self {
        Self::Flat(Span::EMPTY)
    }
}

impl Walk {
    /// # Safety
    /// The shape must have a hull. Each of its blocks must be as `Span::new` requires, while the walk is in use.
    #[inline(always)]
    pub unsafe fn new(origin: *const u8, shape: &Shape) -> Self {
        #[inline(never)]
        unsafe fn scattered(origin: *const u8, shape: &Shape) -> Walk {
            let (steps, count, extent) = match *shape {
                Shape::Nested { ref layout, count, extent } if layout.hull.size > 0 => {
                    (Steps::Many(layout.clone()), count, extent)
                }
                Shape::Strided(blocks @ Blocks { count: 1.., len: 1.., .. }) => (Steps::One(blocks), 1, 0),
                _ => return Walk::default(),
            };
            // SAFETY: the caller's promise, and a layout's loops nest.
            Walk::Scattered(Box::new(unsafe { Cursor::new(steps, origin, count, extent) }))
        }
        // SAFETY: the caller's promise.
        unsafe {
            if let Shape::Flat(len) = *shape { Self::Flat(Span::new(origin, len)) } else { scattered(origin, shape) }
        }
    }

    /// The shape with its origin `offset` bytes into `memory`, if it lies inside.
    #[inline(always)]
    pub fn within(memory: Span, offset: isize, shape: &Shape) -> Option<Self> {
        // SAFETY: every block is a part of the span.
        shape.fits(offset, memory.len()).then(|| unsafe { Self::new(memory.start().wrapping_offset(offset), shape) })
    }

    /// Takes the next `len` bytes, if the memory is contiguous.
    #[inline(always)]
    pub fn take_flat(&mut self, len: usize) -> Option<Span> {
        let Self::Flat(rest) = self else { return None };
        Some(std::mem::replace(rest, rest.skip(len)).take(len))
    }

    /// Takes the next blocks, of at most `most` bytes in all.
    #[inline(always)]
    pub fn next_run(&mut self, most: usize) -> Option<Run> {
        match self {
            Self::Scattered(cursor) => cursor.next_run(most),
            Self::Flat(_) => self.take_flat(most).filter(|span| span.len() > 0).map(Run::from),
        }
    }

    #[inline(always)]
    pub fn pack(&mut self, room: Span) {
        match self {
            Self::Scattered(cursor) => cursor.pack(room),
            Self::Flat(rest) => _ = room.append(std::mem::replace(rest, rest.skip(room.len())).take(room.len())),
        }
    }

    #[inline(always)]
    pub fn unpack(&mut self, data: Span) {
        match self {
            Self::Scattered(cursor) => cursor.unpack(data),
            Self::Flat(rest) => *rest = rest.append(data.take(rest.len())),
        }
    }

    #[inline(always)]
    pub fn push_onto(&mut self, bytes: &mut Vec<u8>, len: usize) {
        let start = bytes.len();
        bytes.reserve(len);
        if let Some(data) = self.take_flat(len) {
            data.push_onto(bytes);
        }
        bytes.resize(start + len, 0);
        if let Self::Scattered(cursor) = self {
            // SAFETY: the vector has those bytes, and the cursor does not keep the span.
            cursor.pack(unsafe { Span::new(bytes[start..].as_mut_ptr(), len) });
        }
    }

    /// Copies the next `len` bytes of `source` here.
    #[inline(always)]
    pub fn copy_from(&mut self, source: &mut Self, len: usize) {
        if let Some(data) = source.take_flat(len) {
            self.unpack(data);
        } else if let Some(room) = self.take_flat(len) {
            source.pack(room);
        } else {
            self.copy_through_the_stack(source, len);
        }
    }

    #[inline(never)]
    fn copy_through_the_stack(&mut self, source: &mut Self, len: usize) {
        const PIECE: usize = 4096;
        let mut bytes = std::mem::MaybeUninit::<[u8; PIECE]>::uninit();
        // SAFETY: neither walk keeps the span.
        let room = unsafe { Span::new(bytes.as_mut_ptr().cast(), PIECE) };
        for done in (0..len).step_by(PIECE) {
            source.pack(room.take(len - done));
            self.unpack(room.take(len - done));
        }
    }
}
