//! The symbol that Open MPI loads, and the life of the modules from init to finalize.

use super::{BTL, Btl, Role, errors, one_sided, procs, receive, send};
use crate::base::error::{Result, Status, tell_user};
use crate::base::settings::{Key, Settings};
use crate::device::proxy::Mode;
use crate::ffi::shared::contain;
use crate::ompi::Family;
use crate::ompi::Series;
use crate::ompi::component::{decline, describe, join, leave};
use crate::ompi::host::Host;
use crate::ompi::layout::*;
use crate::ompi::{serving, waiting};
use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU8, Ordering};

#[unsafe(no_mangle)]
static mut mca_btl_ferrule_component: Component<BtlCalls> = describe(Family::Btl, None, BtlCalls { init, progress });

unsafe extern "C" fn init(count: *mut c_int, _progress_threads: bool, thread_multiple: bool) -> *mut *mut Module {
    // SAFETY: Open MPI passes a valid count, calls from several threads only if it says so here, and frees the list.
    unsafe {
        *count = 0;
        let list = libc::calloc(2, size_of::<*mut Module>()).cast::<[*mut Module; 2]>();
        match contain(|| if list.is_null() { Err(Status::NoMemory.into()) } else { start(thread_multiple) }) {
            Ok(btl) => {
                (*list, *count) = ([Role::Local, Role::OneSided].map(|role| btl.module(role)), 2);
                list.cast()
            }
            Err(error) => {
                decline(&error);
                libc::free(list.cast());
                null_mut()
            }
        }
    }
}

/// # Safety
/// Without `thread_multiple`, calls into the modules must not overlap.
unsafe fn start<'a>(thread_multiple: bool) -> Result<&'a Btl> {
    let host = Host::get()?;
    // SAFETY: the caller's promise.
    let member = unsafe { join(host, Family::Btl, thread_multiple) }?;
    let prepared = member.run(|engine| {
        let looks_abroad = engine.rdma_ports().err().is_none_or(|why| why.status() != Status::Unreachable);
        Ok((engine.add_peer(&engine.address)?, engine.settings.clone(), looks_abroad))
    });
    let (own_endpoint, settings, looks_abroad) = prepared.inspect_err(|_| leave(&member))?;
    let btl = Box::into_raw(Box::new(Btl {
        member,
        host,
        max_send_size: settings.size(Key::MaxSendSize),
        own_endpoint,
        looks_abroad: looks_abroad.into(),
        modules: [Role::Local, Role::OneSided].map(|role| UnsafeCell::new(module(role, host.series, &settings))),
        modules_open: AtomicU8::new(2),
        has_procs: false.into(),
        procs: procs::Procs::default(),
        errors: errors::Reporter::default(),
    }));
    BTL.store(btl, Ordering::Release);
    // SAFETY: it lives until `finalize`.
    let btl = unsafe { &*btl };
    btl.member.run(|engine| receive::listen(btl, engine))?;
    Ok(btl)
}

/// Modules that tie share a peer's messages, so the one-sided module stays below the local one, and below btl/self.
fn exclusivity(role: Role, settings: &Settings) -> u32 {
    const ABOVE_NETWORKS: u32 = 2048;
    let local = (settings.get(Key::Exclusivity) as u32).max(1);
    match role {
        Role::Local => local,
        Role::OneSided if local > EXCLUSIVITY_HIGH + 1 => EXCLUSIVITY_HIGH - 1,
        Role::OneSided => ABOVE_NETWORKS.min(local - 1),
    }
}

fn module(role: Role, series: Series, settings: &Settings) -> Module {
    let remote_completion = if series == Series::V5 { FLAG_REMOTE_COMPLETION } else { 0 };
    // ob1 weighs a peer's RDMA modules by bandwidth, even those that it does not use.
    let (bandwidth, flags) = match role {
        Role::Local if settings.is_on(Key::SingleCopySends) => (40_000, FLAG_GET),
        Role::Local => (40_000, 0),
        Role::OneSided => (1, FLAG_PUT | FLAG_GET | FLAG_ATOMIC_OPS | FLAG_ATOMIC_FOPS | remote_completion),
    };
    // Between hosts, longer messages are fetched without a copy, and what cannot be goes in the largest fragments.
    let size = |key, remote| {
        let is_remote = role == Role::OneSided && (settings.is_chosen(remote) || !settings.is_chosen(key));
        settings.size(if is_remote { remote } else { key }).min(settings.size(Key::MaxSendSize))
    };
    let eager_limit = size(Key::EagerLimit, Key::RdmaEagerLimit);
    // In bulk mode, only fragments above the default size go through the proxy.
    let is_chosen = settings.is_chosen(Key::PipelineSize) || settings.is_chosen(Key::RdmaMaxSendSize);
    let pipeline_size = match role == Role::OneSided && Mode::read(settings) == Mode::Bulk && !is_chosen {
        true => settings.size(Key::MaxSendSize).min(64 << 10),
        false => size(Key::PipelineSize, Key::RdmaMaxSendSize),
    };
    // 0 would not mean "no limit" but a loop without end.
    let unlimited = isize::MAX as usize;
    Module {
        component: &raw const mca_btl_ferrule_component,
        eager_limit,
        rendezvous_eager_limit: if role == Role::Local { pipeline_size } else { eager_limit.min(pipeline_size) },
        max_send_size: pipeline_size,
        pipeline_send_length: 0,
        pipeline_fragment_size: unlimited,
        // ob1's RDMA pipeline has the sender put a whole message, even into a receive that is too short for it.
        min_pipeline_size: unlimited,
        exclusivity: exclusivity(role, settings),
        // Each rank's osc/rdma takes the module with the lowest latency, and breaks a tie in an order that depends on
        // the rank. A tie with vader, whose latency is 1, would make the ranks of one window choose differently.
        latency: if role == Role::OneSided { 0 } else { 1 },
        bandwidth,
        flags: FLAG_SEND | flags,
        atomic_flags: if role == Role::OneSided { ATOMICS_SUPPORTED } else { 0 },
        handle_size: size_of::<Handle>(),
        get_limit: unlimited,
        get_alignment: 0,
        put_limit: unlimited,
        put_alignment: 0,
        // Local buffers need no registration, which spares osc/rdma a copy.
        get_registration_threshold: usize::MAX,
        put_registration_threshold: usize::MAX,
        add_procs: procs::add_procs as Entry,
        del_procs: procs::del_procs as Entry,
        register: null(),
        finalize: finalize as Entry,
        alloc: send::alloc as Entry,
        free: send::free as Entry,
        prepare_src: send::prepare_src as Entry,
        send: send::send as Entry,
        sendi: send::sendi as Entry,
        put: one_sided::put as Entry,
        get: one_sided::get as Entry,
        dump: dump as Entry,
        atomic_op: one_sided::atomic_op as Entry,
        atomic_fop: one_sided::atomic_fop as Entry,
        atomic_cswap: one_sided::atomic_cswap as Entry,
        register_mem: one_sided::register_mem as Entry,
        deregister_mem: one_sided::deregister_mem as Entry,
        memory_pool: null(),
        register_error: errors::register_error as Entry,
        tail: [0; 64],
    }
}

unsafe extern "C" fn progress() -> c_int {
    // SAFETY: the state is freed only in finalize, when no other thread is in MPI.
    match unsafe { BTL.load(Ordering::Relaxed).as_ref() } {
        // The MTL's own function polls the same engine.
        Some(btl) if !serving::is_another_than(&btl.member) => btl.run(|engine| Ok(waiting::progress(engine))),
        _ => 0,
    }
}

unsafe extern "C" fn dump(_: *mut Module, endpoint: HostEndpoint, _verbose: c_int) {
    // SAFETY: called through a module.
    unsafe { Btl::get() }.run(|engine| {
        tell_user(engine.dump((endpoint != HostEndpoint::NONE).then(|| endpoint.peer()))?);
        Ok(SUCCESS)
    });
}

unsafe extern "C" fn finalize(_: *mut Module) -> c_int {
    // SAFETY: called through a module.
    let btl = unsafe { Btl::get() };
    if btl.modules_open.fetch_sub(1, Ordering::Relaxed) > 1 {
        return SUCCESS;
    }
    // ob1 has been torn down, so what is still queued goes without callbacks.
    let _ = btl.member.run(|engine| {
        engine.withdraw_callbacks(btl.member.user);
        engine.set_error_handler(btl.member.user, Some(std::sync::Arc::new(|_, _| ())));
        engine.delete_peer(btl.own_endpoint)
    });
    leave(&btl.member);
    // SAFETY: it came from `start`, and the engine holds no more callbacks that use it.
    drop(unsafe { Box::from_raw(BTL.swap(null_mut(), Ordering::Relaxed)) });
    SUCCESS
}
