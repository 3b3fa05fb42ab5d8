//! The one engine of a process, counted among its users, and the guard around every call into it.

use crate::base::error::{Error, Result, Status, tell_user};
use crate::base::settings::{KEYS, Key, Settings, misspelt_variables, variable};
use crate::base::warning::warn_once_on_this_host;
use crate::engine::{Engine, Service, close_sockets_in_child};
use crate::transport::User;
use parking_lot::Mutex;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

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
    #[cold]
    fn abandon_engine() {
        let epoch = EPOCH.fetch_add(1, Relaxed);
        // The lock may be this thread's own, if the panic was in a callback during the last user's finalize.
        let slot = SHARED.try_lock_for(Duration::from_secs(1));
        let current = slot.as_deref().and_then(Option::as_ref).filter(|shared| shared.epoch == epoch);
        current.into_iter().for_each(|shared| shared.engine.abandon());
    }
    catch_unwind(AssertUnwindSafe(action)).inspect_err(|_| abandon_engine()).ok()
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
        self.try_run(action).unwrap_or(false)
    }

    #[inline(always)]
    pub fn try_run<T>(&self, action: impl FnOnce(&Engine) -> T) -> Option<T> {
        if self.epoch != EPOCH.load(Relaxed) {
            return None;
        }
        contain_panic(
            #[inline(always)]
            || action(&self.engine),
        )
    }

    #[inline(always)]
    pub fn is_between_hosts(&self) -> bool {
        self.engine.is_between_hosts()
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
                tell_user(format_args!("counters of {}: {}", engine.address, engine.counters_as_text()));
            }
            if engine.settings.is_on(Key::Report) {
                engine.report_lines().into_iter().for_each(tell_user);
            }
            outcome.and(engine.close())
        })
    }
}

/// The process's engine, if some user has it open.
pub fn open_engine() -> Option<Arc<Engine>> {
    SHARED.lock().as_ref().map(|shared| shared.engine.clone())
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
        // SAFETY: the new epoch shuts every member out, and the engine is forgotten, not dropped.
        unsafe { close_sockets_in_child() };
    }

    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // Fails only if a Rust host has installed its own logger, which then serves.
        let _ = env_logger::Builder::from_env(env_logger::Env::new().filter_or("FERRULE_LOG", "off")).try_init();
        // SAFETY: the handler makes only async-signal-safe calls, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::span::Span;
    use crate::tagged::{Message, Owner, Pattern, Started, Tag};
    use std::time::Instant;

    fn until(mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !condition() {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn after_a_panic_nothing_writes_to_the_hosts_buffers_and_peers_see_a_death() {
        let settings = || Settings::parse("rdma=off").unwrap();
        // SAFETY: one thread makes all calls.
        let (member, (sender, _service)) =
            unsafe { (Member::join(settings()).unwrap(), Engine::open(settings()).unwrap()) };
        let (to, owner) = (sender.add_peer(&member.engine.address).unwrap(), Owner::silent(member.user));
        let buffers = [Span::leak(&[0; 8]), Span::leak(&[0; 8])];
        for buffer in buffers {
            let pattern = Pattern::new(Tag::default(), 0, 0, None);
            member.engine.receive(pattern, buffer.into(), owner).unwrap();
        }
        let send = || {
            let data = Span::leak(&[7; 8]).into();
            let message = Message {
                to,
                tag: Tag::default(),
                data,
                is_synchronous: true,
                wants_receipt: false,
                is_blocking: false,
            };
            let Ok(Started::Pending(id)) = sender.send_tagged(message, owner) else { return Status::PeerLost };
            sender.wait_for_report(id, Some(Duration::from_secs(30))).unwrap().unwrap().status
        };
        // The member makes no call, so it is its service thread that receives.
        assert_eq!(send(), Status::Ok);
        until(|| buffers[0].to_vec() == [7; 8]);
        let failure = member.run::<()>(|_| panic!("on purpose")).unwrap_err();
        assert_eq!((failure.status(), send()), (Status::Internal, Status::PeerLost));
        assert_eq!(buffers[1].to_vec(), [0; 8]);
    }
}
