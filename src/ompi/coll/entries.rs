//! The six collectives, with the signatures that coll.h gives them.
//!
//! The ranks may describe the same bytes with different datatypes, so only lengths decide what happens. A call without
//! bytes returns at once, as Open MPI's MPI layer has already done for a rank whose count is 0.

use super::data::{Argument, Blocks, Data, block_of};
use super::module::Module;
use super::operation::Reduction;
use super::setup::Served;
use crate::base::error::{Result, Status};
use crate::collective::Outcome;
use crate::ompi::layout::coll::{Collective, IN_PLACE, Op};
use crate::ompi::layout::mtl::Communicator;
use crate::ompi::layout::{Datatype, Entry, SUCCESS};
use std::ffi::c_int;

type Type = *const Datatype;

pub fn entry_of(collective: Collective) -> Entry {
    match collective {
        Collective::Allgather => allgather as Entry,
        Collective::Allreduce => allreduce as Entry,
        Collective::Alltoall => alltoall as Entry,
        Collective::Barrier => barrier as Entry,
        Collective::Bcast => bcast as Entry,
        Collective::Reduce => reduce as Entry,
    }
}

/// Defines an entry. Its body gets the served communicator, and is unsafe: the arguments are those of a valid call.
macro_rules! entry {
    ($name:ident = $collective:ident($($argument:ident: $kind:ty),*) $(of $count:ident * $datatype:ident)?, |$served:ident| $body:expr) => {
        unsafe extern "C" fn $name($($argument: $kind,)* communicator: *mut Communicator, module: *mut Module) -> c_int {
            type Below = unsafe extern "C" fn($($kind,)* *mut Communicator, *mut Module) -> c_int;
            // SAFETY: Open MPI calls it through the module with valid arguments, and the entry below is of this type.
            unsafe {
                $(if $count == 0 || (*$datatype).size == 0 {
                    return SUCCESS;
                })?
                Module::serve(
                    module,
                    (Collective::$collective, communicator),
                    #[inline(always)]
                    |$served| $body,
                    |below, its| std::mem::transmute::<Entry, Below>(below)($($argument,)* communicator, its.cast()),
                )
            }
        }
    };
}

entry!(barrier = Barrier(), |served| served.team.barrier());

entry!(bcast = Bcast(buffer: *const u8, count: c_int, datatype: Type, root: c_int) of count * datatype, |served| {
    let data = Data::new(served.reach, (buffer, count as usize, datatype), served.rank == root as usize);
    served.team.bcast(data.buffer, root as usize)
});

entry!(
    reduce = Reduce(input: *const u8, output: *const u8, count: c_int, datatype: Type, op: *const Op, root: c_int)
        of count * datatype,
    |served| combine(served, input, (output, count as usize, datatype), op, Some(root as usize))
);

entry!(
    allreduce = Allreduce(input: *const u8, output: *const u8, count: c_int, datatype: Type, op: *const Op)
        of count * datatype,
    |served| combine(served, input, (output, count as usize, datatype), op, None)
);

entry!(
    allgather = Allgather(input: *const u8, sent: c_int, sent_type: Type, output: *const u8, count: c_int, datatype: Type)
        of count * datatype,
    |served| gather(served, (input, sent as usize, sent_type), (output, count as usize, datatype))
);

entry!(
    alltoall = Alltoall(input: *const u8, sent: c_int, sent_type: Type, output: *const u8, count: c_int, datatype: Type)
        of count * datatype,
    |served| transpose(served, (input, sent as usize, sent_type), (output, count as usize, datatype))
);

/// # Safety
/// The arguments must be those of a valid call, here and below.
#[inline(always)]
unsafe fn combine(
    served: &mut Served,
    input: *const u8,
    output @ (result, count, datatype): Argument,
    op: *const Op,
    root: Option<usize>,
) -> Result<Outcome> {
    // SAFETY: the caller's promise.
    unsafe {
        let input =
            Data::new(served.reach, (if input.addr() == IN_PLACE { result } else { input }, count, datatype), true);
        let gets_result = root.is_none_or(|root| root == served.rank);
        let output = if gets_result { Data::new(served.reach, output, false) } else { Data::NONE };
        served.team.reduce(
            input.buffer,
            output.buffer,
            root,
            &Reduction::new(served.reach.library, op, count, datatype)?,
        )
    }
}

#[inline(always)]
unsafe fn gather(served: &mut Served, input: Argument, output: Argument) -> Result<Outcome> {
    if !served.team.is_on_one_host() {
        return Ok(Outcome::Declined);
    }
    // SAFETY: the caller's promise.
    unsafe {
        let is_in_place = input.0.addr() == IN_PLACE;
        let input = if is_in_place { block_of(output, served.rank) } else { input };
        let len = common_len(input, output)?;
        let (input, blocks) =
            (Data::new(served.reach, input, true), Blocks::new(served.reach, output, served.ranks, false));
        served.team.allgather(input.buffer, is_in_place, |rank| blocks.of(rank), len)
    }
}

#[inline(always)]
unsafe fn transpose(served: &mut Served, input: Argument, output: Argument) -> Result<Outcome> {
    if !served.team.is_on_one_host() {
        return Ok(Outcome::Declined);
    }
    // SAFETY: the caller's promise.
    unsafe {
        let input = if input.0.addr() == IN_PLACE { output } else { input };
        let len = common_len(input, output)?;
        let input = Blocks::new(served.reach, input, served.ranks, true);
        let output = Blocks::new(served.reach, output, served.ranks, false);
        served.team.alltoall(|rank| input.of(rank), |rank| output.of(rank), len)
    }
}

#[inline(always)]
unsafe fn common_len(input: Argument, output: Argument) -> Result<usize> {
    // SAFETY: the caller's promise.
    let [sent, received] = [input, output].map(|(_, count, datatype)| count * unsafe { (*datatype).size });
    let unlike = || Status::Truncated.because(format!("it sends blocks of {sent} bytes, but receives {received}"));
    (sent == received).then_some(sent).ok_or_else(unlike)
}
