//! Endpoints: opening, binding, enabling and closing them, their names and their options.

use super::counter::Counter;
use super::object::{Domain, Endpoint, EndpointPart, Object, give, header, table};
use super::queue::CompletionQueue;
use super::vector::Vector;
use super::{messages, transfers};
use crate::fabric::abi::*;
use crate::fabric::completions::Sink;
use crate::fabric::info::{Attributes, implied_caps};
use crate::fabric::receive::RECEIVE_FLAGS;
use crate::fabric::send::{Shortcut, TRANSMIT_FLAGS};
use crate::fabric::state::{self, Side};
use crate::fabric::tags::everything_for;
use crate::fabric::vectors::part_of;
use crate::ffi::shared::Member;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const DEFAULT_MIN_MULTI_RECV: usize = 64;

// SAFETY: all are tables of functions that return integers.
static OPS: (fi_ops, fi_ops_ep, fi_ops_cm) = unsafe {
    (
        fi_ops { close: Some(close), bind: Some(bind), control: Some(control), ..refusing() },
        fi_ops_ep { cancel: Some(cancel), getopt: Some(get_option), setopt: Some(set_option), ..refusing() },
        fi_ops_cm { getname: Some(get_name), ..refusing() },
    )
};

/// The table of atomics, and that of collectives.
#[repr(C)]
struct Unsupported(usize, [extern "C" fn() -> isize; 15]);

// SAFETY: as above.
static UNSUPPORTED: Unsupported = unsafe { refusing() };
const _: () = assert!(
    size_of::<Unsupported>() >= size_of::<fi_ops_atomic>()
        && size_of::<Unsupported>() >= size_of::<fi_ops_collective>()
);

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: see the folder's note.
    let (Object { session, scope, .. }, wanted) = unsafe { (Domain::at(domain), Attributes::read(info)) };
    code(session.control(|state, engine| {
        require(!info.is_null() && wanted.offer().is_ok(), FI_EINVAL)?;
        let port = state.take_port().ok_or(FI_ENOSPC)?;
        // SAFETY: the session's gate keeps the calls of its members apart.
        let member = unsafe { Member::join(engine.settings.clone()) }.map_err(refuse)?;
        engine.keep_notifications(member.user);
        engine.accept(&everything_for(port));
        let index = state.endpoints.insert(state::Endpoint {
            member,
            port,
            caps: implied_caps(wanted.info.caps),
            owns_contexts: wanted.info.mode & FI_CONTEXT != 0,
            has_provider_keys: scope.has_provider_keys,
            is_enabled: false,
            vector: state::Endpoint::NO_VECTOR,
            sinks: [Sink::NOWHERE; 4],
            implied: [FI_COMPLETION; 4],
            transmit_flags: wanted.tx.op_flags,
            receive_flags: wanted.rx.op_flags,
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            unposted: Default::default(),
            handles: Default::default(),
        });
        session.endpoints.fetch_add(1, Relaxed);
        let descriptor = fid_ep {
            fid: header(FI_CLASS_EP, context, &OPS.0),
            ops: table(&OPS.1),
            cm: table(&OPS.2),
            msg: table(&messages::UNTAGGED),
            rma: table(&transfers::CALLS),
            tagged: table(&messages::TAGGED),
            atomic: table(&UNSUPPORTED).cast(),
            collective: table(&UNSUPPORTED).cast(),
        };
        let own = EndpointPart { index, shortcuts: [Shortcut::NONE; 2].map(Cell::new) };
        // SAFETY: see the folder's note.
        unsafe { Endpoint::hand_out(out, scope, descriptor, own) };
        Ok(())
    }))
}

unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
    let release = |endpoint: &Endpoint| {
        endpoint.session.control(|state, engine| {
            state.close_endpoint(engine, endpoint.own.index);
            endpoint.session.endpoints.fetch_sub(1, Relaxed);
            Ok(())
        })
    };
    // SAFETY: see the folder's note.
    unsafe { Endpoint::close(endpoint, release) }
}

/// # Safety
/// The pointer must be an open endpoint.
unsafe fn configure(endpoint: *mut fid, action: impl FnOnce(&mut state::Endpoint) -> Outcome) -> c_int {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::at(endpoint) };
    code(endpoint.session.control(|state, _| action(&mut state.endpoints[endpoint.own.index])))
}

/// Binds the sides whose flag is given, if none of them is bound yet.
fn bind_sides(
    own: &mut state::Endpoint,
    flags: u64,
    of_sides: [u64; 4],
    place: fn(&mut Sink) -> &mut u32,
    index: u32,
) -> Outcome {
    let sides = (0..4).filter(|&side| flags & of_sides[side] != 0);
    require(sides.clone().all(|side| *place(&mut own.sinks[side]) == Sink::UNBOUND), FI_EINVAL)?;
    sides.for_each(|side| *place(&mut own.sinks[side]) = index);
    Ok(())
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: see the folder's note. The class says what the other object is.
    unsafe {
        let check = |scope, known: u64| {
            require(Arc::ptr_eq(scope, &Endpoint::at(endpoint).scope), FI_EDOMAIN)?;
            require(flags & !known == 0, FI_EBADFLAGS)
        };
        configure(endpoint, |own| match other.as_ref().ok_or(FI_EINVAL)?.fclass as u32 {
            _ if own.is_enabled => Err(FI_EOPBADSTATE),
            FI_CLASS_EQ => Ok(()),
            FI_CLASS_AV => {
                check(&Vector::at(other).scope, u64::MAX)?;
                require(own.vector == state::Endpoint::NO_VECTOR, FI_EINVAL)
                    .map(|()| own.vector = Vector::at(other).own)
            }
            FI_CLASS_CQ => {
                let (queue, of_sides) = (CompletionQueue::at(other), [FI_SEND, FI_RECV, FI_SEND, FI_SEND]);
                check(&queue.scope, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
                require(flags & (FI_SEND | FI_RECV) != 0, FI_EBADFLAGS)?;
                bind_sides(own, flags, of_sides, |sink| &mut sink.queue, queue.own.index)?;
                let is_selective = |&side: &usize| flags & FI_SELECTIVE_COMPLETION != 0 && flags & of_sides[side] != 0;
                (0..4).filter(is_selective).for_each(|side| own.implied[side] = 0);
                Ok(())
            }
            FI_CLASS_CNTR => {
                let (counter, of_sides) = (Counter::at(other), [FI_SEND, FI_RECV, FI_READ, FI_WRITE]);
                check(&counter.scope, of_sides.iter().sum())?;
                bind_sides(own, flags, of_sides, |sink| &mut sink.counter, counter.own.index)
            }
            _ => Err(FI_EINVAL),
        })
    }
}

fn enable(part: &EndpointPart, own: &mut state::Endpoint) -> Outcome {
    require(own.vector != state::Endpoint::NO_VECTOR, FI_ENOAV)?;
    for (side, cap) in [(Side::Send, FI_SEND), (Side::Receive, FI_RECV), (Side::Read, FI_READ), (Side::Write, FI_WRITE)]
    {
        let Sink { queue, counter } = own.sinks[side as usize];
        require(own.caps & cap == 0 || queue != Sink::UNBOUND || counter != Sink::UNBOUND, FI_ENOCQ)?;
    }
    own.is_enabled = true;
    part.shortcuts.iter().zip([FI_MSG, FI_TAGGED]).for_each(|(place, kind)| place.set(Shortcut::of(own, kind)));
    Ok(())
}

unsafe extern "C" fn control(endpoint: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        configure(endpoint, |own| {
            match command {
                FI_ENABLE => return enable(&Endpoint::at(endpoint).own, own),
                FI_GETOPSFLAG | FI_SETOPSFLAG => {}
                _ => return Err(FI_ENOSYS),
            }
            let given = argument.cast::<u64>().as_mut().ok_or(FI_EINVAL)?;
            let (flags, known) = match *given & (FI_SEND | FI_RECV) {
                FI_SEND => (&mut own.transmit_flags, TRANSMIT_FLAGS),
                FI_RECV => (&mut own.receive_flags, RECEIVE_FLAGS),
                _ => return Err(FI_EINVAL),
            };
            let wanted = *given & !(FI_SEND | FI_RECV);
            match command {
                FI_GETOPSFLAG => *given = *flags,
                _ => *flags = require(wanted & !known == 0, FI_EBADFLAGS).map(|()| wanted)?,
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn get_name(endpoint: fid_t, room: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        let Object { session, scope, .. } = Endpoint::at(endpoint);
        configure(endpoint, |own| {
            require(!len.is_null(), FI_EINVAL)?;
            require(give(session.name.with_part(part_of(scope.number, own.port)).as_bytes(), room, len), FI_ETOOSMALL)
        })
    }
}

fn check_option(level: c_int, name: c_int) -> Outcome {
    require((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)
}

unsafe extern "C" fn get_option(
    endpoint: fid_t,
    level: c_int,
    name: c_int,
    room: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        configure(endpoint, |own| {
            check_option(level, name).and(require(!len.is_null(), FI_EINVAL))?;
            require(give(own.min_multi_recv.as_bytes(), room, len), FI_ETOOSMALL)
        })
    }
}

unsafe extern "C" fn set_option(endpoint: fid_t, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
    // SAFETY: see the folder's note.
    unsafe {
        configure(endpoint, |own| {
            check_option(level, name).and(require(!value.is_null() && len == size_of::<usize>(), FI_EINVAL))?;
            own.min_multi_recv = value.cast::<usize>().read_unaligned();
            Ok(())
        })
    }
}

unsafe extern "C" fn cancel(endpoint: fid_t, context: *mut c_void) -> isize {
    // SAFETY: see the folder's note.
    unsafe {
        let endpoint = Endpoint::at(endpoint);
        code(endpoint.session.run(|state, engine| {
            state.cancel(engine, endpoint.own.index, context);
            Ok(())
        }))
    }
}
