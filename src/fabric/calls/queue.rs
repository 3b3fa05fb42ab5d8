//! Completion queues. Reading any of them makes progress for all.

use super::object::{Domain, Object, allows_waiting, header, strerror, table};
use crate::fabric::abi::*;
use crate::fabric::completions::Queue;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// A queue that is never empty still makes progress at every so many reads.
const READS_PER_POLL: u8 = 16;

pub struct Own {
    pub index: u32,
    allows_waiting: bool,
    is_signalled: AtomicBool,
}

pub type CompletionQueue = Object<fid_cq, Own>;

// SAFETY: it is a table of functions that return integers.
static OPS: fi_ops = unsafe { fi_ops { close: Some(close), ..refusing() } };

/// Each format is the first so many words of the next.
static CALLS: [fi_ops_cq; 4] = [calls::<1>(), calls::<3>(), calls::<5>(), calls::<6>()];

const fn calls<const WORDS: usize>() -> fi_ops_cq {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: Some(read::<WORDS>),
        readfrom: Some(read_from::<WORDS>),
        readerr: Some(read_error),
        sread: Some(wait::<WORDS>),
        sreadfrom: Some(wait_from::<WORDS>),
        signal: Some(signal),
        strerror: Some(strerror),
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let (domain, attr) = unsafe { (Domain::at(domain), attr.as_mut()) };
    code(domain.session.control(|state, _| {
        let attr = attr.ok_or(FI_EINVAL)?;
        require(attr.flags & !FI_AFFINITY == 0, FI_EBADFLAGS)?;
        attr.format = if attr.format == FI_CQ_FORMAT_UNSPEC { FI_CQ_FORMAT_CONTEXT } else { attr.format };
        let calls = CALLS.get((attr.format - FI_CQ_FORMAT_CONTEXT) as usize).ok_or(FI_ENOSYS)?;
        let (allows_waiting, is_signalled) = (allows_waiting(attr.wait_obj)?, false.into());
        let own = Own { index: state.completions.queues.insert(Queue::default()) as u32, allows_waiting, is_signalled };
        let descriptor = fid_cq { fid: header(FI_CLASS_CQ, context, &OPS), ops: table(calls) };
        // SAFETY: as above.
        unsafe { CompletionQueue::hand_out(out, &domain.scope, descriptor, own) };
        Ok(())
    }))
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    let release = |queue: &CompletionQueue| {
        queue.session.control(|state, _| {
            require(state.sinks().all(|sink| sink.queue != queue.own.index), FI_EBUSY)?;
            state.completions.queues.remove(queue.own.index as usize);
            Ok(())
        })
    };
    // SAFETY: see the folder's note.
    unsafe { CompletionQueue::close(queue, release) }
}

/// # Safety
/// The room must hold `count` entries of so many words.
#[inline(always)]
unsafe fn take<const WORDS: usize>(queue: &mut Queue, room: *mut c_void, count: usize) -> Outcome<usize> {
    require(queue.len() > 0, FI_EAGAIN)?;
    for at in 0..count {
        let Some(entry) = queue.pop() else { return if at == 0 { Err(FI_EAVAIL) } else { Ok(at) } };
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } = entry;
        let words =
            [op_context.expose_provenance() as u64, flags, len as u64, buf.expose_provenance() as u64, data, tag];
        // SAFETY: the caller's promise.
        unsafe { room.cast::<[u64; WORDS]>().add(at).write(std::array::from_fn(|word| words[word])) };
    }
    Ok(count)
}

#[inline(always)]
fn count_or_code(outcome: Outcome<usize>) -> isize {
    outcome.map_or_else(|errno| -errno as isize, |count| count as isize)
}

unsafe extern "C" fn read<const WORDS: usize>(queue: *mut fid_cq, room: *mut c_void, count: usize) -> isize {
    // SAFETY: see the folder's note.
    let (queue, mut yields) = (unsafe { CompletionQueue::at(queue) }, false);
    let index = queue.own.index as usize;
    let outcome = queue.session.run(
        #[inline(always)]
        |state, engine| {
            let has_entries = state.completions.queues[index].len() > 0;
            state.reads_since_poll = if has_entries { (state.reads_since_poll + 1) % READS_PER_POLL } else { 0 };
            if state.reads_since_poll == 0 || count == 0 {
                state.poll(engine);
                yields = state.should_yield();
            }
            // SAFETY: as above.
            unsafe { take::<WORDS>(&mut state.completions.queues[index], room, count) }
        },
    );
    if yields && outcome.is_err() {
        std::thread::yield_now();
    }
    count_or_code(outcome)
}

unsafe extern "C" fn wait<const WORDS: usize>(
    queue: *mut fid_cq,
    room: *mut c_void,
    count: usize,
    _: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: see the folder's note.
    let Object { session, own, .. } = unsafe { CompletionQueue::at(queue) };
    count_or_code(require(own.allows_waiting, FI_EINVAL).and_then(|()| {
        let found = session.wait(timeout, |state| {
            // SAFETY: as above.
            let taken = unsafe { take::<WORDS>(&mut state.completions.queues[own.index as usize], room, count) };
            (taken != Err(FI_EAGAIN) || own.is_signalled.swap(false, SeqCst)).then_some(taken)
        });
        found.unwrap_or(Err(FI_EAGAIN))
    }))
}

/// `FI_SOURCE` is not offered.
///
/// # Safety
/// `sources` must be NULL, or hold as many as have been read.
unsafe fn without_sources(count: isize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: the caller's promise.
    (0..count).filter(|_| !sources.is_null()).for_each(|at| unsafe { *sources.offset(at) = FI_ADDR_NOTAVAIL });
    count
}

unsafe extern "C" fn read_from<const WORDS: usize>(
    queue: *mut fid_cq,
    room: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: see the folder's note.
    unsafe { without_sources(read::<WORDS>(queue, room, count), sources) }
}

unsafe extern "C" fn wait_from<const WORDS: usize>(
    queue: *mut fid_cq,
    room: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: see the folder's note.
    unsafe { without_sources(wait::<WORDS>(queue, room, count, condition, timeout), sources) }
}

unsafe extern "C" fn read_error(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: see the folder's note.
    let queue = unsafe { CompletionQueue::at(queue) };
    let error =
        queue.session.run(|state, _| state.completions.queues[queue.own.index as usize].pop_error().ok_or(FI_EAGAIN));
    count_or_code(error.map(|(fi_cq_tagged_entry { op_context, flags, len, buf, data, tag }, failure)| {
        let (olen, err, prov_errno) = (failure.overflow, failure.errno, -(failure.status as c_int));
        // SAFETY: as above. There is no error data, and the application's buffer for it stays its own.
        unsafe {
            let err_data = if (*out).err_data_size == 0 { std::ptr::null_mut() } else { (*out).err_data };
            *out = fi_cq_err_entry {
                op_context,
                flags,
                len,
                buf,
                data,
                tag,
                olen,
                err,
                prov_errno,
                err_data,
                err_data_size: 0,
            };
        }
        1
    }))
}

/// It is called beside a wait, whatever the domain's threading, so it stays outside the gate.
unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    // SAFETY: see the folder's note.
    let Object { session, own, .. } = unsafe { CompletionQueue::at(queue) };
    code(require(own.allows_waiting, FI_EINVAL).and_then(|()| {
        own.is_signalled.store(true, SeqCst);
        session.member.try_run(|engine| engine.wake()).ok_or(FI_EOTHER)
    }))
}
