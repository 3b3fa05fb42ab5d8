//! Put, get and the accumulates, with their request forms. Each function has the signature that osc.h gives it.

use super::types::Typed;
use super::{Module, Outcome, code};
use crate::base::error::tell_user;
use crate::base::span::Span;
use crate::ompi::layout::mtl::{MPI_ERR_TRUNCATE, Request};
use crate::ompi::layout::osc::{MPI_ERR_BUFFER, MPI_ERR_RANK, MPI_ERR_TYPE, Win};
use crate::ompi::layout::{Datatype, SUCCESS};
use crate::window::{Action, Buffers, LARGEST_SWAPPED, Op, Operation, Reduction, Walk};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

type Type = *const Datatype;
/// It is NULL in the forms without a request.
type RequestPlace = *mut *mut Request;

#[derive(Clone, Copy)]
struct Target {
    rank: c_int,
    displacement: isize,
    count: c_int,
    datatype: Type,
}

/// Each of these is unsafe because its arguments must be those of an MPI call.
impl Module {
    #[inline(always)]
    unsafe fn walk(&self, buffer: Typed) -> Outcome<(Walk, usize)> {
        // SAFETY: the caller's promise.
        unsafe {
            let Datatype { size, true_lower_bound, .. } = *buffer.datatype;
            let (walk, len) = (self.types.walk(buffer)?, size * buffer.count as usize);
            if self.may_meet_device_memory {
                self.refuse_device_memory(Span::new(buffer.start.wrapping_offset(true_lower_bound), len.min(1)))?;
            }
            Ok((walk, len))
        }
    }

    #[cold]
    pub(super) fn refuse_device_memory(&self, memory: Span) -> Outcome {
        let is_on_device =
            memory.len() > 0 && self.below.run(|engine| Ok(self.below.is_on_device(engine, memory))).unwrap_or(false);
        if is_on_device {
            tell_user(
                "a one-sided call was given a GPU's memory, which windows do not support; copy it to the host first",
            );
        }
        if is_on_device { Err(MPI_ERR_BUFFER) } else { Ok(()) }
    }

    /// Whether buffers with the target's count and type are contiguous from their start, and in host memory.
    #[inline(always)]
    unsafe fn is_plain(&self, Target { count, datatype, .. }: Target) -> bool {
        // SAFETY: the caller's promise.
        let datatype = unsafe { &*datatype };
        datatype.true_lower_bound == 0 && datatype.is_flat(count as usize) && !self.may_meet_device_memory
    }

    /// For buffers that have the target's count and type, which must be plain. The action comes in a closure so that each
    /// caller gets its own panic guard, which is inlined only then.
    #[inline(always)]
    unsafe fn access_quickly(&self, action: impl Fn() -> Action, buffers: [Option<Typed>; 2], target: Target) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let len = (*target.datatype).size.saturating_mul(target.count as usize);
            let is_alike = |each: &Typed| (each.count, each.datatype) == (target.count, target.datatype);
            let span = |buffer: Option<Typed>| buffer.map_or(Span::EMPTY, |buffer| Span::new(buffer.start, len));
            let [source, result] = buffers;
            source.as_ref().is_none_or(is_alike)
                && result.as_ref().is_none_or(is_alike)
                && self.quickly(
                    #[inline(always)]
                    |view| {
                        view.issue_quickly(
                            action(),
                            (target.rank as usize, target.displacement),
                            [span(source), span(result)],
                            len,
                        )
                    },
                )
        }
    }

    /// As in a send and its receive, the side that takes the data may be the longer one.
    #[inline(never)]
    unsafe fn access_in_general(
        &self,
        action: Action,
        [source, result]: [Option<Typed>; 2],
        target: Target,
        request: RequestPlace,
    ) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            let (skipped, shape) = self.types.shape(target.count as usize, target.datatype)?;
            let room = (*target.datatype).size * target.count as usize;
            let (source, len) = if let Some(source) = source { self.walk(source)? } else { (Walk::default(), room) };
            let (result, capacity) =
                if let Some(result) = result { self.walk(result)? } else { (Walk::default(), len) };
            if len > room.min(capacity) {
                return Err(MPI_ERR_TRUNCATE);
            }
            let (rank, Target { displacement, .. }) = (self.rank(target.rank)?, target);
            let buffers = Buffers { source, result };
            self.issue(
                Operation {
                    action,
                    rank,
                    displacement,
                    skipped,
                    shape,
                    len,
                    buffers,
                    wants_request: !request.is_null(),
                },
                request,
            )
        }
    }

    unsafe fn issue(&self, mut operation: Operation, request: RequestPlace) -> Outcome {
        let pending = self.until(|view| view.issue(&mut operation))?;
        if !request.is_null() {
            let done = self.below.library().empty_request;
            // SAFETY: the caller's promise.
            unsafe { *request = pending.map_or(done, |pending| std::ptr::with_exposed_provenance_mut(pending.get())) };
        }
        Ok(())
    }

    /// Open MPI does not check the rank in every call.
    #[inline(always)]
    pub(super) fn rank(&self, rank: c_int) -> Outcome<usize> {
        Some(rank as usize).filter(|&rank| rank < self.ranks).ok_or(MPI_ERR_RANK)
    }

    /// Gives the reduction, and the source unless that is not read.
    #[inline(always)]
    unsafe fn operands(
        &self,
        source: Typed,
        target_type: Type,
        op: *const c_void,
    ) -> Outcome<(Reduction, Option<Typed>)> {
        // SAFETY: the caller's promise.
        let reduction = unsafe { self.types.reduction(op, target_type) }?;
        Ok((reduction, Some(source).filter(|_| reduction.op != Op::None)))
    }

    /// An operation on one element. Its operands are copied first, as programs often pass one as the result.
    #[inline(always)]
    unsafe fn on_element(&self, action: Action, operands: [*const u8; 2], result: Typed, target: Target) -> Outcome {
        let mut copy = [0u8; 2 * LARGEST_SWAPPED];
        // SAFETY: the caller's promise. So short a source is not used after the operation has been accepted.
        unsafe {
            let len = (*target.datatype).size;
            let copy = Span::new(copy.as_mut_ptr(), copy.len()).part(0, action.source_len(len)).ok_or(MPI_ERR_TYPE)?;
            let places = operands.into_iter().enumerate().filter(|(at, _)| at * len < copy.len());
            let places = places.map(|(at, start)| (start, copy.skip(at * len).take(len)));
            if self.is_plain(target) {
                places.clone().for_each(|(start, room)| _ = room.append(Span::new(start, len)));
                let (place, buffers) =
                    ((target.rank as usize, target.displacement), [copy, Span::new(result.start, len)]);
                if self.quickly(|view| view.issue_quickly(action, place, buffers, len)) {
                    return Ok(());
                }
            }
            for (start, room) in places {
                self.walk(Typed { start, count: 1, datatype: target.datatype })?.0.pack(room);
            }
            let ((skipped, shape), (result, _)) = (self.types.shape(1, target.datatype)?, self.walk(result)?);
            let (rank, Target { displacement, .. }) = (self.rank(target.rank)?, target);
            let buffers = Buffers { source: Walk::Flat(copy), result };
            self.issue(
                Operation { action, rank, displacement, skipped, shape, len, buffers, wants_request: false },
                null_mut(),
            )
        }
    }
}

/// Defines an operation and its request form. The body gets the window's module, and gives the action and the buffers.
macro_rules! with_and_without_request {
    ($plain:ident, $with_request:ident, ($($name:ident: $kind:ty),*), $target:expr, |$module:ident| $body:expr) => {
        pub unsafe extern "C" fn $plain($($name: $kind,)* win: *mut Win) -> c_int {
            // SAFETY: called through the module, with the arguments of an MPI call.
            unsafe {
                let $module = Module::of(win);
                let is_done = $module.is_plain($target)
                    && matches!($body, Outcome::Ok((action, buffers)) if $module.access_quickly(action, buffers, $target));
                // The arguments are passed on as they came, so that the quick way need store none.
                if is_done { SUCCESS } else { $with_request($($name,)* win, null_mut()) }
            }
        }

        #[inline(never)]
        pub unsafe extern "C" fn $with_request($($name: $kind,)* win: *mut Win, request: RequestPlace) -> c_int {
            // SAFETY: as above.
            unsafe {
                let $module = Module::of(win);
                code(Outcome::and_then($body, |(action, buffers)| $module.access_in_general(action(), buffers, $target, request)))
            }
        }
    };
}

with_and_without_request!(
    put,
    rput,
    (start: *const u8, count: c_int, datatype: Type, rank: c_int, displacement: isize, target_count: c_int, target_type: Type),
    Target { rank, displacement, count: target_count, datatype: target_type },
    |module| Ok((|| Action::Put, [Some(Typed { start, count, datatype }), None]))
);

with_and_without_request!(
    get,
    rget,
    (start: *const u8, count: c_int, datatype: Type, rank: c_int, displacement: isize, target_count: c_int, target_type: Type),
    Target { rank, displacement, count: target_count, datatype: target_type },
    |module| Ok((|| Action::Get, [None, Some(Typed { start, count, datatype })]))
);

with_and_without_request!(
    accumulate,
    raccumulate,
    (
        start: *const u8, count: c_int, datatype: Type,
        rank: c_int, displacement: isize, target_count: c_int, target_type: Type, op: *const c_void
    ),
    Target { rank, displacement, count: target_count, datatype: target_type },
    |module| module
        .operands(Typed { start, count, datatype }, target_type, op)
        .map(|(reduction, source)| (move || Action::Accumulate(reduction), [source, None]))
);

with_and_without_request!(
    get_accumulate,
    rget_accumulate,
    (
        start: *const u8, count: c_int, datatype: Type, result: *const u8, result_count: c_int, result_type: Type,
        rank: c_int, displacement: isize, target_count: c_int, target_type: Type, op: *const c_void
    ),
    Target { rank, displacement, count: target_count, datatype: target_type },
    |module| module.operands(Typed { start, count, datatype }, target_type, op).map(|(reduction, source)| {
        let result = Typed { start: result, count: result_count, datatype: result_type };
        (move || Action::FetchAccumulate(reduction), [source, Some(result)])
    })
);

pub unsafe extern "C" fn fetch_and_op(
    operand: *const u8,
    result: *const u8,
    datatype: Type,
    rank: c_int,
    displacement: isize,
    op: *const c_void,
    win: *mut Win,
) -> c_int {
    let (result, target) =
        (Typed { start: result, count: 1, datatype }, Target { rank, displacement, count: 1, datatype });
    // SAFETY: called through the module, with the arguments of an MPI call.
    unsafe {
        let module = Module::of(win);
        code(
            module.types.reduction(op, datatype).and_then(|reduction| {
                module.on_element(Action::FetchAccumulate(reduction), [operand; 2], result, target)
            }),
        )
    }
}

pub unsafe extern "C" fn compare_and_swap(
    new: *const u8,
    expected: *const u8,
    result: *const u8,
    datatype: Type,
    rank: c_int,
    displacement: isize,
    win: *mut Win,
) -> c_int {
    let (result, target) =
        (Typed { start: result, count: 1, datatype }, Target { rank, displacement, count: 1, datatype });
    // SAFETY: called through the module, with the arguments of an MPI call.
    code(unsafe { Module::of(win).on_element(Action::CompareSwap, [new, expected], result, target) })
}
