//! The provider's share of the engine, from the first domain of a process to the last, and the gate around its state.

use super::abi::*;
use super::resolver::Resolver;
use super::state::State;
use super::vectors::{DOMAINS, Vectors};
use crate::base::error::{Error, Result, tell_user};
use crate::base::gate::Gate;
use crate::base::settings::{KEYS, Key, Settings, variable};
use crate::engine::Engine;
use crate::ffi::shared::{Member, contain};
use crate::link::all::Allowed;
use crate::link::short::ShortAddress;
use crate::link::tcp;
use crate::link::tcp::directory::{Directory, Enquirer};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// A wait polls this long before it sleeps.
const SPIN: Duration = Duration::from_micros(50);
/// Another thread's call can end a wait without waking it, so a sleep is short beside the time waited so far.
const PART_OF_THE_WAIT: u32 = 8;
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
const PATIENCE_AT_EXIT: Duration = Duration::from_millis(200);

pub struct Session {
    pub member: Member,
    pub name: ShortAddress,
    /// Data calls enter as its host. libfabric lets any thread make a control call at any time, so those are visits.
    gate: Gate<State>,
    has_threads: AtomicBool,
    /// How many endpoints are open. It lies outside the gate, for `close_at_exit`.
    pub endpoints: AtomicUsize,
}

struct Open {
    session: Arc<Session>,
    _directory: Option<Directory>,
    /// A bit for each domain's number.
    domains: u128,
}

const _: () = assert!(DOMAINS == u128::BITS as usize);

static OPEN: Mutex<Option<Open>> = Mutex::new(None);

/// `FI_FERRULE_NAME` comes before `FERRULE_NAME`.
pub fn read_settings() -> Result<Settings> {
    let mut settings = Settings::default();
    for key in KEYS {
        let name = format!("FI_{}", key.variable());
        variable(&name)
            .filter(|text| !text.trim().is_empty())
            .map_or(Ok(()), |text| settings.set(key, &name, &text))?;
    }
    settings.or_variables(variable)
}

impl Open {
    fn new() -> Result<Self> {
        // SAFETY: every call of the provider's passes its gate, or has allowed threads.
        let member = unsafe { Member::join(read_settings()?) }?;
        let prepared = member.run(|engine| {
            let (config, links) = (tcp::Config::read(&engine.settings)?, Allowed::read(&engine.settings)?);
            let (directory, name) = match Directory::open(&config, &engine.address, links.rdma || links.tcp) {
                Ok((directory, name)) => (Some(directory), name),
                // A host without IP can still run a job of its own.
                Err(error) => {
                    log::warn!("other hosts cannot get this engine's address: {error}");
                    (None, ShortAddress::new(&engine.address, 0, &[]))
                }
            };
            // A peer may send first, and nothing says beforehand whether there will be one on another host.
            engine.listen()?;
            // Every engine of a job must expect the same count, which only the launcher knows.
            variable("PMI_SIZE")
                .and_then(|size| size.parse().ok())
                .into_iter()
                .for_each(|size| engine.expect_senders(size));
            let tell_of_deaths = |_, error: &Error| {
                if !error.is_orderly_loss() {
                    tell_user(error);
                }
            };
            engine.set_error_handler(member.user, Some(Arc::new(tell_of_deaths)));
            Ok((directory, name, Vectors::new(Resolver::new(Enquirer::new(&config)), member.verbose >= 1)))
        });
        let (directory, name, vectors) = prepared.inspect_err(|_| _ = member.leave())?;
        // SAFETY: threads are allowed unless there is one domain, whose data calls the application serialises.
        let gate = unsafe { Gate::new(State::new(vectors)) };
        let session = Arc::new(Session { member, name, gate, has_threads: false.into(), endpoints: 0.into() });
        Ok(Self { session, _directory: directory, domains: 0 })
    }

    fn close(self) {
        self.session.member.leave().unwrap_or_else(tell_user);
    }
}

impl Session {
    /// Also gives the new domain's number. `is_serial` says that the domain's data calls never overlap.
    pub fn open_domain(is_serial: bool) -> Outcome<(Arc<Self>, u16)> {
        let mut slot = OPEN.lock();
        // A session from before a fork or a panic cannot even be closed safely.
        std::mem::forget(slot.take_if(|open| open.session.member.try_run(|_| ()).is_none()));
        let open = match &mut *slot {
            Some(open) => open,
            None => slot.insert(contain(Open::new).map_err(refuse)?),
        };
        let number = open.domains.trailing_ones();
        require(number < u128::BITS, FI_ENOSPC)?;
        if !is_serial || open.domains != 0 {
            open.session.allow_threads();
        }
        open.domains |= 1 << number;
        Ok((open.session.clone(), number as u16))
    }

    pub fn close_domain(self: &Arc<Self>, number: u16) {
        let mut slot = OPEN.lock();
        let is_over = |open: &mut Open| {
            let is_ours = Arc::ptr_eq(&open.session, self) && self.member.try_run(|_| ()).is_some();
            open.domains &= !(u128::from(is_ours) << number);
            open.domains == 0
        };
        slot.take_if(is_over).into_iter().for_each(Open::close);
    }

    /// An MPI leaves its domain open if the program has not freed a window. Peers must not take that for a death.
    pub fn close_at_exit() {
        // While there are endpoints, another thread may be in a call. This one may have left any call through a signal.
        let is_unused = |Open { session, .. }: &mut Open| {
            session.endpoints.load(Relaxed) == 0
                && session.member.attempt(|_| session.gate.falls_vacant_within(PATIENCE_AT_EXIT))
        };
        let open = OPEN.try_lock().and_then(|mut slot| slot.take_if(is_unused));
        if let Some(open) = open {
            // Another thread may still read a queue or register memory.
            let session = open.session.clone();
            let _ = session.control(|_, _| {
                open.close();
                Ok(())
            });
        }
    }

    fn allow_threads(&self) {
        self.gate.allow_threads();
        self.member.try_run(Engine::allow_threads);
        self.has_threads.store(true, Relaxed);
    }

    /// Runs a data call.
    #[inline(always)]
    pub fn run<T>(&self, action: impl FnOnce(&mut State, &Engine) -> Outcome<T>) -> Outcome<T> {
        let outcome = self.member.try_run(
            #[inline(always)]
            |engine| action(&mut self.gate.enter(), engine),
        );
        outcome.unwrap_or(Err(FI_EOTHER))
    }

    /// For a quick way that may decline. It does so too whenever the gate would need its mutex.
    #[inline(always)]
    pub fn attempt(&self, action: impl FnOnce(&State, &Engine) -> bool) -> bool {
        self.member.attempt(
            #[inline(always)]
            |engine| match self.gate.enter_if_free() {
                Some(state) => action(&state, engine),
                None => false,
            },
        )
    }

    pub fn control<T>(&self, action: impl FnOnce(&mut State, &Engine) -> Outcome<T>) -> Outcome<T> {
        self.member.try_run(|engine| action(&mut self.gate.visit().enter(), engine)).unwrap_or(Err(FI_EOTHER))
    }

    /// Polls and sleeps until `look` gives something, or so many milliseconds have passed if that is not negative.
    pub fn wait<T>(&self, timeout: i32, mut look: impl FnMut(&mut State) -> Option<Outcome<T>>) -> Option<Outcome<T>> {
        let (began, limit) = (Instant::now(), u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis));
        let mut last_work = Duration::ZERO;
        let waiting = self.member.try_run(|engine| {
            loop {
                let mut state = self.gate.enter();
                state.poll(engine);
                let (found, waited) = (look(&mut state), began.elapsed());
                if found.is_some() || waited >= limit {
                    return found;
                } else if state.idle_polls == 0 {
                    last_work = waited;
                } else if waited - last_work > SPIN {
                    // Without threads, a control call must not reach the engine while this one does.
                    let _held = (!self.has_threads.load(Relaxed)).then_some(state);
                    let longest = ((waited - last_work) / PART_OF_THE_WAIT).clamp(SPIN, LONGEST_SLEEP);
                    engine.doze(waited - last_work, longest.min(limit - waited), None);
                }
            }
        });
        waiting.unwrap_or(Some(Err(FI_EOTHER)))
    }
}

/// Whether a rank should give up its core when it has nothing to do.
pub fn is_crowded(engine: &Engine, neighbours: usize) -> bool {
    static CORES: OnceLock<usize> = OnceLock::new();
    // SAFETY: it only reads.
    let online = || unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    match engine.settings.choice(Key::SleepWhenIdle) {
        "auto" => neighbours > *CORES.get_or_init(online),
        choice => choice == "on",
    }
}
