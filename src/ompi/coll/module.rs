//! The module that each communicator gets, and the way from its entries to the protocols or to the modules below.

use super::setup::{Served, memory_in_use, set_up};
use crate::base::error::{Error, Result, Status, tell_user};
use crate::collective::Outcome;
use crate::ompi::host::Host;
use crate::ompi::layout::coll::{CollModule, Collective, Installed, MODULE_WORDS, MPI_ERR_INTERN};
use crate::ompi::layout::mtl::{Communicator, MPI_ERR_TRUNCATE, Object};
use crate::ompi::layout::{Class, Entry, SUCCESS};
use crate::ompi::object::add_references;
use crate::ompi::serving;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

const PROVIDED: [Collective; 6] = {
    use Collective::*;
    [Allgather, Allreduce, Alltoall, Barrier, Bcast, Reduce]
};

enum State {
    Unused,
    Served(Box<Served>),
    Declined,
}

#[repr(C)]
pub struct Module {
    base: CollModule,
    state: State,
    /// What the communicator had before, in the order of `PROVIDED`. Each holds a reference to its module.
    below: [Installed; PROVIDED.len()],
}

static mut CLASS: Class = Class::private(&[Some(destroy), None], size_of::<Module>());

impl Module {
    /// Open MPI frees it. It gives NULL if memory is short.
    pub fn create(
        enable: unsafe extern "C" fn(*mut CollModule, *mut Communicator) -> c_int,
        entry_of: fn(Collective) -> Entry,
    ) -> *mut CollModule {
        let mut base = CollModule {
            object: Object { class: &raw const CLASS, references: 1 },
            enable,
            entries: [null(); MODULE_WORDS],
        };
        PROVIDED.into_iter().for_each(|collective| base.entries[collective as usize] = entry_of(collective));
        let below = PROVIDED.map(|_| Installed { function: null(), module: null_mut() });
        // SAFETY: the memory is new and large enough.
        unsafe {
            let module = libc::malloc(size_of::<Self>()).cast::<Self>();
            if !module.is_null() {
                module.write(Self { base, state: State::Unused, below });
            }
            module.cast()
        }
    }

    /// Remembers the entries that this module is about to replace. Returns whether there is one for each.
    ///
    /// # Safety
    /// The module must be new, and the table its communicator's.
    pub unsafe fn stand_on(module: *mut Self, table: *const Installed) -> bool {
        // SAFETY: the caller's promise. The table holds a reference to each of its modules.
        unsafe {
            let below = PROVIDED.map(|collective| *table.add(collective as usize));
            let is_complete = below.iter().all(|each| !each.function.is_null() && !each.module.is_null());
            if is_complete {
                below.iter().for_each(|each| add_references(each.module.cast(), 1));
                (*module).below = below;
            }
            is_complete
        }
    }

    /// Runs a collective. If that is declined, `pass_down` is given the function and the module of the component below.
    ///
    /// # Safety
    /// It must be called through an entry of the module, with its communicator.
    #[inline(always)]
    pub unsafe fn serve(
        module: *mut Self,
        (collective, communicator): (Collective, *mut Communicator),
        action: impl FnOnce(&mut Served) -> Result<Outcome>,
        pass_down: impl FnOnce(Entry, *mut CollModule) -> c_int,
    ) -> c_int {
        // SAFETY: the caller's promise. MPI allows one collective at a time on a communicator, and the state is not
        // borrowed while the module below runs, which may call our entries again.
        unsafe {
            let outcome = serving::member().map_or(Ok(Outcome::Declined), |member| {
                member.run(
                    #[inline(always)]
                    |engine| {
                        let state = &mut (*module).state;
                        if matches!(state, State::Unused) {
                            *state = set_up(engine, communicator, member.verbose >= 1)?
                                .map_or(State::Declined, State::Served);
                        }
                        let outcome =
                            if let State::Served(served) = state { action(served)? } else { Outcome::Declined };
                        engine.count_collective(outcome == Outcome::Done, memory_in_use());
                        Ok(outcome)
                    },
                )
            });
            match outcome {
                Ok(Outcome::Done) => SUCCESS,
                Ok(Outcome::Declined) => {
                    let at = PROVIDED.iter().position(|&each| each as usize == collective as usize);
                    let Installed { function, module } = (*module).below[at.unwrap_or_default()];
                    pass_down(function, module)
                }
                Err(error) => refuse(&error),
            }
        }
    }
}

/// Open MPI would show only its code, and not the cause.
#[cold]
fn refuse(error: &Error) -> c_int {
    let rank = Host::get().map_or(0, |host| host.own_name().rank);
    tell_user(format_args!("rank {rank}: a collective failed: {error}"));
    if error.status() == Status::Truncated { MPI_ERR_TRUNCATE } else { MPI_ERR_INTERN }
}

/// It may run after the engine has been closed, and needs nothing of it.
unsafe extern "C" fn destroy(module: *mut c_void) {
    // SAFETY: Open MPI passes a module of this class, which has no user left.
    unsafe {
        let Module { below, .. } = module.cast::<Module>().read();
        below.iter().filter(|each| !each.module.is_null()).for_each(|each| add_references(each.module.cast(), -1));
    }
}
