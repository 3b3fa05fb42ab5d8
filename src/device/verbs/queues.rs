//! The data path: the calls that libibverbs' header makes inline, through the provider's table.

use super::bindings::*;
use super::context::Owned;
use super::library::succeeded;
use crate::base::error::Result;
use crate::device::{COMPLETIONS_PER_POLL, Completion, Completions, Failure, Remote, Sge, Verb, Work};
use arrayvec::ArrayVec;
use libc::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

const RECEIVES_PER_CALL: usize = 32;
/// Intel's provider reads the first SGE even of a request that has none.
static NO_SGE: Sge = Sge { address: 0, len: 0, key: 0 };

impl Owned<ibv_cq> {
    /// Returns `false` if the provider has failed, which may have lost completions.
    #[inline(always)]
    pub fn poll(&self, into: &mut Completions) -> bool {
        let mut entries = MaybeUninit::<[ibv_wc; COMPLETIONS_PER_POLL]>::uninit();
        let first = entries.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: every provider has this call, and fills in as many entries as it says, at most those asked for.
        unsafe {
            let poll = (*(*self.raw()).context).ops.poll_cq.unwrap_unchecked();
            let Ok(count) = usize::try_from(poll(self.raw(), into.capacity() as c_int, first)) else { return false };
            for at in 0..count {
                let entry = first.add(at);
                let failure = failure((*entry).status);
                let len = if failure.is_none() { (*entry).byte_len } else { 0 };
                into.push(Completion { id: (*entry).wr_id, failure, len, qp_number: (*entry).qp_num });
            }
        }
        true
    }

    pub fn arm(&self, only_urgent: bool) {
        // SAFETY: every provider has this call. If it fails, the service thread's tick finds the work.
        unsafe { (*(*self.raw()).context).ops.req_notify_cq.unwrap_unchecked()(self.raw(), only_urgent.into()) };
    }
}

#[inline(always)]
fn failure(status: ibv_wc_status) -> Option<Failure> {
    match status {
        IBV_WC_SUCCESS => None,
        IBV_WC_WR_FLUSH_ERR => Some(Failure::Flushed),
        IBV_WC_RETRY_EXC_ERR => Some(Failure::NoAnswer),
        IBV_WC_REM_ACCESS_ERR => Some(Failure::Refused),
        other => Some(Failure::Other(other)),
    }
}

#[inline(always)]
pub fn translate(work: Work<'_>) -> ibv_send_wr {
    let flag = |wanted: bool, flag: u32| if wanted { flag } else { 0 };
    let mut request = ibv_send_wr {
        wr_id: work.id,
        sg_list: if work.sges.is_empty() { &raw const NO_SGE } else { work.sges.as_ptr() }.cast_mut().cast(),
        num_sge: work.sges.len() as c_int,
        send_flags: flag(work.inline, IBV_SEND_INLINE)
            | flag(work.signalled, IBV_SEND_SIGNALED)
            | flag(matches!(work.verb, Verb::UrgentSend), IBV_SEND_SOLICITED),
        ..ibv_send_wr::default()
    };
    let mut atomic = |at: Remote, compare_add, swap| {
        request.wr.atomic =
            ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr: at.address, rkey: at.key, compare_add, swap };
    };
    match work.verb {
        Verb::Send | Verb::UrgentSend => {}
        Verb::Write(at) | Verb::Read(at) => {
            request.wr.rdma = ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr: at.address, rkey: at.key };
        }
        Verb::FetchAdd(at, operand) => atomic(at, operand, 0),
        Verb::CompareSwap { at, compare, swap } => atomic(at, compare, swap),
    }
    request.opcode = match work.verb {
        Verb::Send | Verb::UrgentSend => IBV_WR_SEND,
        Verb::Write(_) => IBV_WR_RDMA_WRITE,
        Verb::Read(_) => IBV_WR_RDMA_READ,
        Verb::FetchAdd(..) => IBV_WR_ATOMIC_FETCH_AND_ADD,
        Verb::CompareSwap { .. } => IBV_WR_ATOMIC_CMP_AND_SWP,
    };
    request
}

impl Owned<ibv_qp> {
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.raw()).qp_num }
    }

    /// The request must be from `translate`, of work whose SGEs are still there.
    #[inline(always)]
    pub fn post(&self, request: &mut ibv_send_wr) -> Result<()> {
        // SAFETY: every provider has this call. The adapter checks each SGE against its registration, and inline
        // SGEs are from spans.
        let result =
            unsafe { (*(*self.raw()).context).ops.post_send.unwrap_unchecked()(self.raw(), request, &mut null_mut()) };
        succeeded(result, "post a send")
    }

    pub fn post_receives(&self, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        // SAFETY: every provider has this call, and the chain lasts through it.
        in_chains(buffers, |first| unsafe {
            (*(*self.raw()).context).ops.post_recv.unwrap_unchecked()(self.raw(), first, &mut null_mut())
        })
    }
}

impl Owned<ibv_srq> {
    pub fn post_receives(&self, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        // SAFETY: a provider that made the queue has this call, and the chain lasts through it.
        in_chains(buffers, |first| unsafe {
            (*(*self.raw()).context).ops.post_srq_recv.unwrap_unchecked()(self.raw(), first, &mut null_mut())
        })
    }
}

/// Links the buffers into lists, as each call may cost a doorbell or a system call.
fn in_chains(mut buffers: impl Iterator<Item = (u64, Sge)>, post: impl Fn(*mut ibv_recv_wr) -> c_int) -> Result<()> {
    loop {
        let batch: ArrayVec<(u64, Sge), RECEIVES_PER_CALL> = buffers.by_ref().take(RECEIVES_PER_CALL).collect();
        if batch.is_empty() {
            return Ok(());
        }
        let mut requests = MaybeUninit::<[ibv_recv_wr; RECEIVES_PER_CALL]>::uninit();
        let first = requests.as_mut_ptr().cast::<ibv_recv_wr>();
        for (at, (id, sge)) in batch.iter().enumerate() {
            let next = if at + 1 < batch.len() { first.wrapping_add(at + 1) } else { null_mut() };
            let sg_list = std::ptr::from_ref(sge).cast_mut().cast();
            // SAFETY: the batch is no longer than the array.
            unsafe { first.add(at).write(ibv_recv_wr { wr_id: *id, next, sg_list, num_sge: 1 }) };
        }
        succeeded(post(first), "post receive buffers")?;
    }
}
