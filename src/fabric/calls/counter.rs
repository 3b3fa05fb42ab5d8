//! Counters. Reading one makes progress.

use super::object::{Domain, Object, allows_waiting, header, table};
use crate::fabric::abi::*;
use crate::fabric::completions::Counter as Counts;
use std::ffi::{c_int, c_void};

pub struct Own {
    pub index: u32,
    allows_waiting: bool,
}

pub type Counter = Object<fid_cntr, Own>;

// SAFETY: it is a table of functions that return integers.
static OPS: fi_ops = unsafe { fi_ops { close: Some(close), ..refusing() } };

static CALLS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read::<false>),
    readerr: Some(read::<true>),
    add: Some(change::<false, true>),
    set: Some(change::<false, false>),
    wait: Some(wait),
    adderr: Some(change::<true, true>),
    seterr: Some(change::<true, false>),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let (domain, attr) = unsafe { (Domain::at(domain), attr.as_ref().copied().unwrap_or_default()) };
    code(domain.session.control(|state, _| {
        require(attr.flags == 0, FI_EBADFLAGS).and(require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS))?;
        let allows_waiting = allows_waiting(attr.wait_obj)?;
        let own = Own { index: state.completions.counters.insert(Counts::default()) as u32, allows_waiting };
        let descriptor = fid_cntr { fid: header(FI_CLASS_CNTR, context, &OPS), ops: table(&CALLS) };
        // SAFETY: as above.
        unsafe { Counter::hand_out(out, &domain.scope, descriptor, own) };
        Ok(())
    }))
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    let release = |counter: &Counter| {
        counter.session.control(|state, _| {
            require(state.sinks().all(|sink| sink.counter != counter.own.index), FI_EBUSY)?;
            state.completions.counters.remove(counter.own.index as usize);
            Ok(())
        })
    };
    // SAFETY: see the folder's note.
    unsafe { Counter::close(counter, release) }
}

fn value<const ERRORS: bool>(counts: &mut Counts) -> &mut u64 {
    if ERRORS { &mut counts.errors } else { &mut counts.successes }
}

unsafe extern "C" fn read<const ERRORS: bool>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: see the folder's note.
    let counter = unsafe { Counter::at(counter) };
    let outcome = counter.session.run(|state, engine| {
        state.poll(engine);
        Ok((*value::<ERRORS>(&mut state.completions.counters[counter.own.index as usize]), state.should_yield()))
    });
    if let Ok((_, true)) = outcome {
        std::thread::yield_now();
    }
    // The call has no other way to say that the engine has failed.
    outcome.map_or(ERRORS.into(), |(value, _)| value)
}

unsafe extern "C" fn change<const ERRORS: bool, const ADDS: bool>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: see the folder's note.
    let counter = unsafe { Counter::at(counter) };
    code(counter.session.run(|state, _| {
        let value = value::<ERRORS>(&mut state.completions.counters[counter.own.index as usize]);
        *value = if ADDS { value.wrapping_add(amount) } else { amount };
        Ok(())
    }))
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: see the folder's note.
    let Object { session, own, .. } = unsafe { Counter::at(counter) };
    let index = own.index as usize;
    let errors = require(own.allows_waiting, FI_EINVAL)
        .and_then(|()| session.run(|state, _| Ok(state.completions.counters[index].errors)));
    code(errors.and_then(|errors_before| {
        let found = session.wait(timeout, |state| match state.completions.counters[index] {
            Counts { successes, .. } if successes >= threshold => Some(Ok(())),
            Counts { errors, .. } => (errors != errors_before).then_some(Err(FI_EAVAIL)),
        });
        found.unwrap_or(Err(FI_ETIMEDOUT))
    }))
}
