//! The data path: the calls that libibverbs' header makes inline, through the provider's table.

use super::bindings::*;
use super::library::succeeded;
use super::owned::Owned;
use crate::base::error::Result;
use crate::device::{Completion, Failure, Remote, Sge, Verb, Work};
use arrayvec::ArrayVec;
use libc::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

const RECEIVES_PER_CALL: usize = 32;
/// Intel's provider reads the first SGE even of a request that has none.
static NO_SGE: Sge = Sge { address: 0, len: 0, key: 0 };

/// Where a datagram goes: an address handle, a queue pair's number and its queue key.
pub type Destination = (*mut ibv_ah, u32, u32);

pub struct CompletionQueue {
    cq: Owned<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
}

impl CompletionQueue {
    pub fn new(cq: Owned<ibv_cq>) -> Self {
        // SAFETY: the queue and its context are alive.
        Self { poll: unsafe { (*(*cq.raw()).context).ops.poll_cq.expect("every provider has it") }, cq }
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.cq.raw()
    }

    pub fn context(&self) -> *mut ibv_context {
        // SAFETY: the queue is alive.
        unsafe { (*self.raw()).context }
    }

    /// Returns `false` if the provider has failed, which may have lost completions.
    #[inline(always)]
    pub fn poll<const MOST: usize>(&self, into: &mut ArrayVec<Completion, MOST>) -> bool {
        let mut entries = MaybeUninit::<[ibv_wc; MOST]>::uninit();
        let first = entries.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the provider fills in as many entries as it says, and no more than are asked for.
        unsafe {
            let count = (self.poll)(self.raw(), into.remaining_capacity() as c_int, first);
            count == 0 || Self::translate(first, count, into)
        }
    }

    /// # Safety
    /// The provider must have filled in so many entries, and there must be room for them.
    #[inline(never)]
    unsafe fn translate<const MOST: usize>(
        first: *const ibv_wc,
        count: c_int,
        into: &mut ArrayVec<Completion, MOST>,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            for at in 0..count.max(0) as usize {
                let entry = first.add(at);
                let (len, failure) = match (*entry).status {
                    IBV_WC_SUCCESS => ((*entry).byte_len, None),
                    status => (0, Some(failure(status))),
                };
                into.push_unchecked(Completion { id: (*entry).wr_id, failure, len, qp_number: (*entry).qp_num });
            }
        }
        count > 0
    }

    pub fn arm(&self, only_urgent: bool) {
        // SAFETY: every provider has this call. If it fails, the service thread's tick finds the work.
        unsafe { (*self.context()).ops.req_notify_cq.unwrap_unchecked()(self.raw(), only_urgent.into()) };
    }
}

#[cold]
fn failure(status: ibv_wc_status) -> Failure {
    match status {
        IBV_WC_WR_FLUSH_ERR => Failure::Flushed,
        IBV_WC_RETRY_EXC_ERR => Failure::NoAnswer,
        IBV_WC_REM_ACCESS_ERR => Failure::Refused,
        other => Failure::Other(other),
    }
}

/// Fills in only the fields that the verb has, as each store counts on this path.
#[inline(always)]
pub fn translate(work: Work<'_>, flags: u32, to: Option<Destination>, into: &mut MaybeUninit<ibv_send_wr>) {
    let request = into.as_mut_ptr();
    // SAFETY: the fields are plain values, and are only written.
    unsafe {
        let atomic = |at: Remote, compare_add, swap, opcode| {
            (*request).wr.atomic =
                ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr: at.address, rkey: at.key, compare_add, swap };
            opcode
        };
        let rdma = |at: Remote, opcode| {
            (*request).wr.rdma = ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr: at.address, rkey: at.key };
            opcode
        };
        (*request).opcode = match work.verb {
            Verb::Send | Verb::UrgentSend => IBV_WR_SEND,
            Verb::Write(at) => rdma(at, IBV_WR_RDMA_WRITE),
            Verb::Read(at) => rdma(at, IBV_WR_RDMA_READ),
            Verb::FetchAdd(at, operand) => atomic(at, operand, 0, IBV_WR_ATOMIC_FETCH_AND_ADD),
            Verb::CompareSwap { at, compare, swap } => atomic(at, compare, swap, IBV_WR_ATOMIC_CMP_AND_SWP),
        };
        if let Some((ah, remote_qpn, remote_qkey)) = to {
            (*request).wr.ud = ibv_send_wr__bindgen_ty_2__bindgen_ty_3 { ah, remote_qpn, remote_qkey };
        }
        (*request).sg_list =
            if work.sges.is_empty() { &raw const NO_SGE } else { work.sges.as_ptr() }.cast_mut().cast();
        ((*request).wr_id, (*request).next) = (work.id, null_mut());
        ((*request).num_sge, (*request).send_flags) = (work.sges.len() as c_int, flags);
    }
}

pub struct QueuePair {
    qp: Owned<ibv_qp>,
    /// The same queue pair with its `ibv_wr_*` calls, or NULL if it has none.
    extended: *mut ibv_qp_ex,
    largest_inline: usize,
    /// The send flag that makes a send urgent.
    urgent_flag: u32,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// # Safety
    /// `extended` must be NULL, or `qp` with the calls for sends, and on RC for writes.
    pub unsafe fn new(qp: Owned<ibv_qp>, extended: *mut ibv_qp_ex, largest_inline: usize, may_solicit: bool) -> Self {
        Self { qp, extended, largest_inline, urgent_flag: if may_solicit { IBV_SEND_SOLICITED } else { 0 } }
    }

    pub fn raw(&self) -> *mut ibv_qp {
        self.qp.raw()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.raw()).qp_num }
    }

    pub fn largest_inline(&self) -> usize {
        self.largest_inline
    }

    /// A UD queue pair takes only sends, and needs a destination.
    #[inline(always)]
    pub fn post(&self, work: Work<'_>, to: Option<Destination>) -> Result<()> {
        let flag = |wanted: bool, flag: u32| if wanted { flag } else { 0 };
        // The providers of Soft-RoCE and Broadcom need the inline flag even with the call that implies it.
        let flags = flag(work.inline, IBV_SEND_INLINE)
            | flag(work.signalled, IBV_SEND_SIGNALED)
            | flag(matches!(work.verb, Verb::UrgentSend), self.urgent_flag);
        let result = match (work.sges, work.verb) {
            (&[sge], Verb::Send | Verb::UrgentSend | Verb::Write(_)) if !self.extended.is_null() => {
                self.post_by_calls(work, sge, flags, to)
            }
            // With a copy here, the caller's SGE can stay in registers for the arm above.
            (&[sge], _) => self.post_request(Work { sges: &[sge], ..work }, flags, to),
            // Soft-RoCE's `ibv_wr_*` calls for lists have long added up lengths wrongly.
            _ => self.post_request(work, flags, to),
        };
        succeeded(result, "post a send")
    }

    #[inline(always)]
    fn post_by_calls(&self, work: Work<'_>, sge: Sge, flags: u32, to: Option<Destination>) -> c_int {
        let qp = self.extended;
        // SAFETY: the promise made to `new`. The adapter checks an SGE against its registration, and an inline SGE is
        // from a span.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (work.id, flags);
            (*qp).wr_start.unwrap_unchecked()(qp);
            match work.verb {
                Verb::Write(at) => (*qp).wr_rdma_write.unwrap_unchecked()(qp, at.key, at.address),
                _ => (*qp).wr_send.unwrap_unchecked()(qp),
            }
            if let Some((handle, number, key)) = to {
                (*qp).wr_set_ud_addr.unwrap_unchecked()(qp, handle, number, key);
            }
            if work.inline {
                let bytes = std::ptr::with_exposed_provenance_mut(sge.address as usize);
                (*qp).wr_set_inline_data.unwrap_unchecked()(qp, bytes, sge.len as usize);
            } else {
                (*qp).wr_set_sge.unwrap_unchecked()(qp, sge.key, sge.address, sge.len);
            }
            (*qp).wr_complete.unwrap_unchecked()(qp)
        }
    }

    #[inline(always)]
    fn post_request(&self, work: Work<'_>, flags: u32, to: Option<Destination>) -> c_int {
        let (mut request, mut refused) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        translate(work, flags, to, &mut request);
        // SAFETY: every provider has this call, and the request has all that its verb needs. The SGEs are as above.
        unsafe {
            (*(*self.raw()).context).ops.post_send.unwrap_unchecked()(
                self.raw(),
                request.as_mut_ptr(),
                refused.as_mut_ptr(),
            )
        }
    }

    #[inline(always)]
    pub fn post_receive(&self, id: u64, mut sge: Sge) -> Result<()> {
        let mut request = ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: (&raw mut sge).cast(), num_sge: 1 };
        succeeded(self.post_chain(&mut request), "post a receive buffer")
    }

    pub fn post_receives(&self, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        in_chains(buffers, |first| self.post_chain(first))
    }

    #[inline(always)]
    fn post_chain(&self, first: *mut ibv_recv_wr) -> c_int {
        // SAFETY: every provider has this call, and both callers' chains last through it.
        unsafe { (*(*self.raw()).context).ops.post_recv.unwrap_unchecked()(self.raw(), first, &mut null_mut()) }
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
