//! The one engine of a process, counted among its users, and the guard around every call into it.

use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::settings::{KEYS, Key, Settings, misspelt_variables, variable};
use crate::base::warning::warn_once_on_this_host;
use crate::engine::{Engine, Service};
use crate::transport::User;
use parking_lot::Mutex;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::sync::{Arc, Once};

struct Shared {
    engine: Arc<Engine>,
    _service: Service,
    epoch: u32,
    users: usize,
    admitted: u32,
    /// The highest of any user.
    verbose: u64,
}

static SHARED: Mutex<Option<Shared>> = Mutex::new(None);
/// A panic or a fork moves this on, which shuts out every earlier member.
static EPOCH: AtomicU32 = AtomicU32::new(0);
/// The engine's sockets, where the fork handler can find them without a lock.
static SOCKETS: [AtomicI32; 2] = [const { AtomicI32::new(-1) }; 2];

/// One user's share of the engine.
pub struct Member {
    engine: Arc<Engine>,
    pub user: User,
    pub verbose: u64,
    epoch: u32,
}

/// The engine may be in any state after a panic, so it is not used again.
#[inline(always)]
fn contain_panic<T>(action: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).inspect_err(|_| _ = EPOCH.fetch_add(1, Relaxed)).ok()
}

/// Turns a panic into an error.
#[inline(always)]
pub fn contain<T>(action: impl FnOnce() -> Result<T>) -> Result<T> {
    contain_panic(action).unwrap_or_else(|| {
        Err(Status::Internal.because("internal error in ferrule; please report the panic message above"))
    })
}

impl Member {
    /// # Safety
    /// Unless some user has turned on `threads`, calls by all users together must not overlap.
    pub unsafe fn join(settings: Settings) -> Result<Self> {
        prepare_process();
        let settings = settings.or_variables(variable)?;
        misspelt_variables().for_each(|warning| warn_once_on_this_host(&warning, &warning));
        let verbose = settings.get(Key::Verbose);
        let epoch = EPOCH.load(Relaxed);
        let mut slot = SHARED.lock();
        // An engine from before a fork or a panic cannot even be shut down safely.
        std::mem::forget(slot.take_if(|shared| shared.epoch != epoch));
        let shared = match &mut *slot {
            Some(shared) => adapt(&shared.engine, &settings).map(|()| shared)?,
            None => {
                // SAFETY: the caller's promise.
                let (engine, service) = unsafe { Engine::open(settings) }?;
                SOCKETS.iter().zip(engine.sockets).for_each(|(slot, socket)| slot.store(socket, Relaxed));
                slot.insert(Shared { engine, _service: service, epoch, users: 0, admitted: 0, verbose })
            }
        };
        (shared.users, shared.admitted) = (shared.users + 1, shared.admitted % User::LAST + 1);
        shared.verbose = shared.verbose.max(verbose);
        Ok(Self { engine: shared.engine.clone(), user: User(shared.admitted), verbose, epoch })
    }

    #[inline(always)]
    pub fn run<T>(&self, action: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        #[cold]
        fn shut_out() -> Error {
            Status::Internal.because("the engine is from before a fork or an internal error, and cannot be used")
        }
        if self.epoch == EPOCH.load(Relaxed) {
            contain(
                #[inline(always)]
                || action(&self.engine),
            )
        } else {
            Err(shut_out())
        }
    }

    /// For a quick way that may decline. Whatever makes it, the ordinary way then reports.
    #[inline(always)]
    pub fn attempt(&self, action: impl FnOnce(&Engine) -> bool) -> bool {
        self.epoch == EPOCH.load(Relaxed)
            && contain_panic(
                #[inline(always)]
                || action(&self.engine),
            )
            .unwrap_or(false)
    }

    /// Drains the user's work and gives up its share. No other call may follow.
    pub fn leave(&self) -> Result<()> {
        self.run(|engine| {
            let outcome = engine.dismiss(self.user);
            let mut slot = SHARED.lock();
            let last = slot.take_if(|shared| {
                shared.users -= 1;
                shared.users == 0
            });
            let Some(last) = last else { return outcome };
            if last.verbose >= 2 {
                tell_user(format_args!("counters of {}: {}", engine.address, engine.enter().counters_as_text()));
            }
            if engine.settings.is_on(Key::Report) {
                engine.report_lines().into_iter().for_each(tell_user);
            }
            let closed = engine.close();
            SOCKETS.iter().for_each(|slot| slot.store(-1, Relaxed));
            outcome.and(closed)
        })
    }
}

/// A later user may ask for threads, but cannot change what the engine was built with.
fn adapt(engine: &Engine, wanted: &Settings) -> Result<()> {
    for key in KEYS.into_iter().filter(|key| ![Key::Threads, Key::Verbose].contains(key)) {
        let current = engine.settings.value(key);
        if let Some(value) = wanted.is_chosen(key).then(|| wanted.value(key)).filter(|value| *value != current) {
            let name = key.setting().name;
            return Err(
                Status::Setting.because(format!("{name} is {value}, but the engine is open already with {current}"))
            );
        }
    }
    if wanted.is_on(Key::Threads) {
        engine.allow_threads();
    }
    Ok(())
}

pub fn prepare_process() {
    extern "C" fn in_forked_child() {
        EPOCH.fetch_add(1, Relaxed);
        for socket in SOCKETS.iter().map(|slot| slot.swap(-1, Relaxed)).filter(|&socket| socket >= 0) {
            // SAFETY: the engine that owns the socket is never used or dropped in this process.
            unsafe { libc::close(socket) };
        }
    }

    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // Fails only if a Rust host has installed its own logger, which then serves.
        let _ = env_logger::Builder::from_env(env_logger::Env::new().filter_or("FERRULE_LOG", "off")).try_init();
        // SAFETY: the handler makes only async-signal-safe calls, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    });
}
