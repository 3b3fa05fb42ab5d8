//! What the components share: how they name themselves, and how they join the engine.

use super::Family;
use super::host::Host;
use super::layout::{Component, ERR_NOT_AVAILABLE, Query, SUCCESS};
use super::modex::Topic;
use super::parameters::{self};
use super::{bypass, hooks, serving, waiting};
use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::settings::{Key, variable};
use crate::base::warning::warn_once_on_this_host;
use crate::ffi::shared::{Member, contain};
use crate::memory;
use std::ffi::c_int;
use std::time::Duration;

const DEFERENCE: Duration = Duration::from_secs(5);

const fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    bytes
}

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => unreachable!(),
    }
}

pub const fn describe<Calls>(family: Family, query: Option<Query>, calls: Calls) -> Component<Calls> {
    extern "C" fn register_btl() -> c_int {
        register(Family::Btl)
    }
    extern "C" fn register_mtl() -> c_int {
        register(Family::Mtl)
    }
    match family {
        Family::Btl => component("opal", (family.name(), [3, 1, 0]), query, register_btl, calls),
        Family::Mtl => component("ompi", (family.name(), [2, 0, 0]), query, register_mtl, calls),
    }
}

pub const fn describe_without_parameters<Calls>(
    framework: &str,
    version: [c_int; 3],
    calls: Calls,
) -> Component<Calls> {
    extern "C" fn register_nothing() -> c_int {
        SUCCESS
    }
    component("ompi", (framework, version), None, register_nothing, calls)
}

const fn component<Calls>(
    project: &str,
    (framework, framework_version): (&str, [c_int; 3]),
    query: Option<Query>,
    register: unsafe extern "C" fn() -> c_int,
    calls: Calls,
) -> Component<Calls> {
    Component {
        mca_version: [2, 1, 0],
        project: padded(project),
        project_version: [4, 1, 0],
        framework: padded(framework),
        framework_version,
        name: padded("ferrule"),
        version: [
            number(env!("CARGO_PKG_VERSION_MAJOR")),
            number(env!("CARGO_PKG_VERSION_MINOR")),
            number(env!("CARGO_PKG_VERSION_PATCH")),
        ],
        open_and_close: [0; 2],
        query,
        register,
        flags_and_metadata: [0; 17],
        calls,
    }
}

/// Also runs under ompi_info, so it opens nothing.
fn register(family: Family) -> c_int {
    static TOLD: std::sync::Once = std::sync::Once::new();
    match contain(|| parameters::register(Host::get()?, family)) {
        Ok(()) => SUCCESS,
        Err(error) => {
            TOLD.call_once(|| decline(&error));
            ERR_NOT_AVAILABLE
        }
    }
}

/// Carrying on over another transport would hide a bad setting, so that ends the process.
pub fn decline(error: &Error) {
    if error.status() == Status::Setting {
        // The first rank most likely has the same to say, and its end is the end of all.
        if variable("PMIX_RANK").is_some_and(|rank| rank != "0") {
            std::thread::sleep(DEFERENCE);
        }
        warn_once_on_this_host("setting", &error.to_string());
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(1) }
    }
    tell_user(error.within("not used"));
}

/// Also publishes the engine's address.
///
/// # Safety
/// Without `thread_multiple`, calls into the component must not overlap.
pub unsafe fn join(host: &Host, family: Family, thread_multiple: bool) -> Result<Member> {
    let mut settings = parameters::read(host)?;
    if thread_multiple || host.is_started_by_a_session() {
        settings.set(Key::Threads, "threads", "on")?;
    }
    memory::offer_hooks(hooks::install);
    memory::set_runtime_threads(host.runtime_threads());
    // SAFETY: the caller's promise.
    let member = unsafe { Member::join(settings) }.inspect_err(|_| memory::withdraw_hooks())?;
    let published = member.run(|engine| {
        if engine.settings.is_on(Key::Report) {
            // SAFETY: Open MPI starts its components before there is any window.
            unsafe { bypass::watch_windows() }?;
        }
        host.modex.publish(Topic::Address(family), &engine.address.encode())?;
        serving::offer_collectives(host, engine, family)
    });
    published.and_then(|()| waiting::publish_affinity(host)).inspect_err(|_| leave(&member))?;
    Ok(member)
}

/// A peer that has ended no longer wants its data, but one that lives and takes none is worth a line.
pub fn leave(member: &Member) {
    Host::get().into_iter().for_each(bypass::note_pml);
    serving::end(member);
    memory::withdraw_hooks();
    if let Err(error) = member.leave()
        && error.status() == Status::TimedOut
    {
        tell_user(error);
    }
}
