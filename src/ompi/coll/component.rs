//! The symbol that Open MPI loads, and the choice of communicators that get a module.

use super::entries::entry_of;
use super::library::Library;
use super::module::Module;
use super::setup::is_put_to_the_vote;
use crate::base::error::{Result, tell_user};
use crate::base::settings::Key;
use crate::ffi::shared::contain;
use crate::ompi::component::describe_without_parameters;
use crate::ompi::host::Host;
use crate::ompi::layout::coll::*;
use crate::ompi::layout::mtl::{Communicator, GROUP_DENSE};
use crate::ompi::layout::{Component, ERR_NOT_AVAILABLE, SUCCESS};
use crate::ompi::serving;
use std::ffi::c_int;

/// In each series, just above the best of Open MPI's own: tuned at 30, and in 5.0 han at 35. A component that the user
/// has raised stays in front, as do sync and cuda, which call the one below.
const PRIORITIES: [c_int; 2] = [31, 36];

#[unsafe(no_mangle)]
static mut mca_coll_ferrule_component: Component<CollCalls> = Component {
    register,
    ..describe_without_parameters("coll", COLL_VERSIONS[0], CollCalls { init_query, comm_query })
};

/// The BTL and the MTL say why a host is not supported.
unsafe extern "C" fn register() -> c_int {
    let Ok(host) = contain(Host::get) else { return ERR_NOT_AVAILABLE };
    // SAFETY: Open MPI loads components on one thread, and looks at the version later.
    unsafe { mca_coll_ferrule_component.framework_version = COLL_VERSIONS[host.series as usize] };
    let outcome = contain(|| Library::get().and_then(|_| serving::note_coll_component(host)));
    outcome
        .inspect_err(|error| tell_user(error.within("its collectives are not used")))
        .map_or(ERR_NOT_AVAILABLE, |()| SUCCESS)
}

extern "C" fn init_query(_progress_threads: bool, _thread_multiple: bool) -> c_int {
    SUCCESS
}

/// It may run within the progress loop, so it sends nothing.
unsafe extern "C" fn comm_query(communicator: *mut Communicator, priority: *mut c_int) -> *mut CollModule {
    // SAFETY: Open MPI passes valid pointers, and where the symbol for fault tolerance exists, it is a bool.
    unsafe {
        let is_wanted = |engine: &crate::engine::Engine| -> Result<bool> {
            let library = Library::get()?;
            *priority = PRIORITIES[library.base.host.series as usize];
            // A rank that waits for a word of shared memory would not hear that the communicator has been revoked.
            let is_fit = !library.fault_tolerance.is_some_and(|switch| *switch)
                && library.base.identity(communicator).flags & COMMUNICATOR_INTER == 0;
            let group = || library.base.remote_group(communicator).map(|group| &*group);
            let is_on = |group| engine.settings.is_on(Key::Collectives) || is_put_to_the_vote(library.base.host, group);
            Ok(is_fit && group().is_ok_and(|group| group.size > 1 && group.flags & GROUP_DENSE != 0 && is_on(group)))
        };
        match serving::member().map(|member| member.run(is_wanted)) {
            Some(Ok(true)) => Module::create(enable, entry_of),
            _ => std::ptr::null_mut(),
        }
    }
}

unsafe extern "C" fn enable(module: *mut CollModule, communicator: *mut Communicator) -> c_int {
    // SAFETY: Open MPI passes a module from `comm_query`, whose communicator has the entries of the modules below.
    let stand = || unsafe {
        let library = &Library::get()?.base;
        let table =
            library.remote_group_place(communicator)?.byte_add(COLL_TABLE_OFFSETS[library.host.series as usize]);
        Ok(Module::stand_on(module.cast(), *table.cast::<*const Installed>()))
    };
    if contain(stand).unwrap_or(false) { SUCCESS } else { ERR_NOT_AVAILABLE }
}
