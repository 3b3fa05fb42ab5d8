//! The symbol that pml/cm loads, and the life of the module from query to finalize.

use super::communicators::{self, Communicators, LARGEST_CONTEXT};
use super::library::Library;
use super::polling::{self, progress};
use super::{MTL, Mtl, direct, messages};
use crate::base::error::{Result, Status};
use crate::base::settings::Key;
use crate::ffi::shared::contain;
use crate::ompi::Family;
use crate::ompi::component::{decline, describe, join, leave};
use crate::ompi::host::Host;
use crate::ompi::layout::mtl::{MTL_FLAG_EXTENDED_CONTEXTS, MtlCalls, MtlModule};
use crate::ompi::layout::{Component, ERR_NOT_AVAILABLE, Entry, Proc, SUCCESS};
use crate::ompi::parameters::{self, is_set, text_of};
use crate::ompi::site::admits;
use crate::ompi::{bypass, serving, tcp, waiting};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

#[unsafe(no_mangle)]
static mut mca_mtl_ferrule_component: Component<MtlCalls> =
    describe(Family::Mtl, Some(query), MtlCalls { init, handles_device_memory: false });

/// Being loaded is enough, unless the user lists the BTLs or leaves ferrule's out: that shows that ob1 is meant.
fn is_wanted(host: &Host) -> bool {
    let list = |framework| text_of(host, framework).unwrap_or_default().trim().to_owned();
    let is_open = |list: &str| list.is_empty() || (list.starts_with('^') && admits(list, "ferrule"));
    // Open MPI has loaded this component, so a list of MTLs that is not open names it.
    is_open(&list(c"btl"))
        || !is_open(&list(c"mtl"))
        || !admits(&list(c"pml"), "ob1")
        || is_set(host, Family::Mtl, Key::Priority)
}

unsafe extern "C" fn query(module: *mut *mut c_void, priority: *mut c_int) -> c_int {
    if !Host::get().is_ok_and(is_wanted) {
        return ERR_NOT_AVAILABLE;
    }
    let Ok(settings) = contain(|| parameters::read(Library::find()?.host)).inspect_err(decline) else {
        return ERR_NOT_AVAILABLE;
    };
    // SAFETY: Open MPI passes valid pointers.
    unsafe { (*module, *priority) = ((&raw mut MODULE).cast(), settings.get(Key::Priority) as c_int) };
    SUCCESS
}

unsafe extern "C" fn init(_progress_threads: bool, thread_multiple: bool) -> *mut MtlModule {
    let start = || -> Result<*mut MtlModule> {
        let library = Library::find()?;
        // SAFETY: Open MPI calls from several threads only if it says so here.
        let member = unsafe { join(library.host, Family::Mtl, thread_multiple) }?;
        let (is_in_use, patch, idle_requests) = Default::default();
        let (communicators, has_threads) =
            (Communicators::new(), thread_multiple || library.host.is_started_by_a_session());
        let mtl = Mtl { member, library, communicators, has_threads, is_in_use, patch, idle_requests };
        MTL.store(Box::into_raw(Box::new(mtl)), Release);
        Ok(&raw mut MODULE)
    };
    contain(start).inspect_err(decline).unwrap_or_default()
}

/// pml/cm keeps the pointer that query gives.
static mut MODULE: MtlModule = MtlModule {
    largest_context: LARGEST_CONTEXT as c_int,
    largest_tag: c_int::MAX,
    request_size: messages::PRIVATE_BYTES,
    // 4.1 has no use for this bit.
    flags: MTL_FLAG_EXTENDED_CONTEXTS,
    add_procs: add_procs as Entry,
    del_procs: communicators::del_procs as Entry,
    finalize: finalize as Entry,
    send: messages::send as Entry,
    isend: messages::isend as Entry,
    irecv: messages::irecv as Entry,
    iprobe: messages::iprobe as Entry,
    imrecv: messages::imrecv as Entry,
    improbe: messages::improbe as Entry,
    cancel: messages::cancel as Entry,
    add_comm: communicators::add_comm as Entry,
    del_comm: communicators::del_comm as Entry,
};

/// The first call shows that pml/cm has won. It usually lists only the processes on this host.
unsafe extern "C" fn add_procs(_: *mut MtlModule, count: usize, procs: *const *const Proc) -> c_int {
    // SAFETY: called through the module. Finalize withdraws all that is set up here.
    unsafe {
        let mtl = Mtl::get();
        let procs: Vec<_> = (0..count).map(|at| *procs.add(at)).collect();
        mtl.communicators.note_jobs(mtl.library.host.own_name(), procs.iter().map(|proc| proc.expose_provenance()));
        // An entry with its lowest bit set is only the name of a process, which is added at its first use.
        let names: Vec<_> = procs.iter().filter(|proc| proc.addr() & 1 == 0).map(|&proc| (*proc).name).collect();
        let added = mtl.run(|engine| {
            tcp::prepare(mtl.library.host, engine, Family::Mtl, &procs, !mtl.is_in_use.load(Relaxed))?;
            mtl.add_ahead_of_use(engine, &names).map(|()| SUCCESS)
        });
        if added != SUCCESS || mtl.is_in_use.swap(true, Relaxed) {
            return added;
        }
        bypass::note_mtl_in_use();
        mtl.run(|engine| {
            let handler = |peer: Option<_>, error: &crate::base::error::Error| {
                let is_fatal = |peer| Mtl::get().communicators.cannot_lose(peer, error);
                if error.status() != Status::NoReceiver && peer.is_none_or(is_fatal) {
                    let name = peer.and_then(|peer| Mtl::get().communicators.name_at(peer));
                    Mtl::get().fail(&Mtl::get().library.host.blame(name, error));
                }
            };
            engine.set_error_handler(mtl.member.user, Some(Arc::new(handler)));
            engine.set_notifier(mtl.member.user, super::complete_all);
            let is_direct = direct::apply(mtl, engine);
            serving::begin(&mtl.member);
            waiting::start(mtl.library.host, engine, &procs);
            polling::set_entries(is_direct && !mtl.has_threads && !waiting::is_on());
            Ok((mtl.library.register_progress)(progress))
        })
    }
}

unsafe extern "C" fn finalize(_: *mut MtlModule) -> c_int {
    // SAFETY: no other thread is in MPI, and nothing uses the state once the engine has withdrawn its callbacks.
    unsafe {
        let Some(mtl) = MTL.load(Relaxed).as_ref() else { return SUCCESS };
        mtl.is_in_use.store(false, Relaxed);
        (mtl.library.unregister_progress)(progress);
        direct::undo(mtl);
        polling::set_entries(false);
        // Every rank has finished receiving, so what is unmatched now never will be.
        let _ = mtl.member.run(|engine| {
            engine.forsake(mtl.member.user);
            engine.discard(&communicators::everything_in(None));
            mtl.communicators.delete_peers(engine, |_| true)
        });
        leave(&mtl.member);
        drop(Box::from_raw(MTL.swap(null_mut(), Relaxed)));
    }
    SUCCESS
}
