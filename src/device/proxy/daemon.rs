//! The daemon's threads. Each client has one that sleeps on its socket and its device, so a slow request holds up
//! nobody else. One more moves the traffic of all clients that are busy, and sleeps when none is.

use super::arena::Arena;
use super::control::{self, Hello, Reply, Request, VERSION, Welcome};
use super::ring::{RING_BYTES, publish};
use super::session::Session;
use crate::base::error::{Error, Result, Status};
use crate::base::peer::process_if_visible;
use crate::base::settings::{Key, Settings};
use crate::base::thread;
use crate::device::Device;
use crate::device::loopback::{Fabric, Loopback};
use crate::device::options::{DEVICE_KEYS, Options};
use crate::device::verbs::Verbs;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use rustix::process::{PidfdFlags, pidfd_open};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

/// A client is polled for this long after its last traffic, which spares its next message a wake-up.
const SPIN: Duration = Duration::from_millis(2);
/// After this the core is offered to others between polls.
const GREEDY: Duration = Duration::from_micros(20);
const ROUNDS_PER_LOOK_AT_THE_CLOCK: u32 = 32;
/// For a client's greeting, and for it to take a reply.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a client whose ring was full is looked at again.
const SECOND_LOOK: Duration = Duration::from_millis(250);

pub struct Policy {
    pub quota: usize,
    pub most_clients: usize,
    /// They win over a client's.
    pub settings: Settings,
    pub log: fn(String),
}

struct Client<D> {
    /// `None` once it has ended.
    session: Mutex<Option<Session<D>>>,
    socket: OwnedFd,
    /// The client's own thread is waiting for the session, so the pump keeps off.
    is_wanted: AtomicBool,
    /// Whether the pump has it. It changes only with the session held.
    is_awake: AtomicBool,
    fault: Mutex<Option<Error>>,
}

/// A device, and the file that is readable when it needs attention.
type Opener<D> = dyn Fn(Options) -> Result<(D, Arc<OwnedFd>)> + Send + Sync;

pub struct Daemon<D> {
    policy: Policy,
    open: Box<Opener<D>>,
    pub clients: AtomicUsize,
    pump: Sender<Arc<Client<D>>>,
}

fn contain<T>(action: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(action)).unwrap_or_else(|_| Err(Status::Internal.into()))
}

impl<D: Device> Client<D> {
    /// Returns how much was done, or `None` if the pump is to let go of it.
    #[inline]
    fn take_turn(&self, may_sleep: bool) -> Option<usize> {
        let Some(mut session) = (!self.is_wanted.load(Relaxed)).then(|| self.session.try_lock()).flatten() else {
            return Some(0);
        };
        let session = session.as_mut()?;
        match contain(|| session.pump()) {
            Ok(0) if may_sleep && session.try_to_sleep() => self.is_awake.store(false, Relaxed),
            Ok(done) => return Some(done),
            Err(error) => {
                *self.fault.lock() = Some(error);
                let _ = net::shutdown(&self.socket, Shutdown::Read);
            }
        }
        None
    }
}

fn pump<D: Device>(wakers: &Receiver<Arc<Client<D>>>) {
    // Each with the time of its last traffic.
    let (mut awake, mut now) = (Vec::<(Arc<Client<D>>, Instant)>::new(), Instant::now());
    for round in (0..ROUNDS_PER_LOOK_AT_THE_CLOCK).cycle() {
        if round == 0 || awake.is_empty() {
            let waited_for = if awake.is_empty() { Some(wakers.recv()) } else { None };
            let Ok(first) = waited_for.transpose() else { return };
            now = Instant::now();
            awake.extend(first.into_iter().chain(wakers.try_iter()).map(|client| (client, now)));
            if awake.iter().all(|&(_, last)| now - last > GREEDY) {
                std::thread::yield_now();
            }
        }
        awake.retain_mut(|(client, last)| {
            let done = client.take_turn(round == 0 && now - *last > SPIN);
            *last = if done == Some(0) { *last } else { now };
            done.is_some()
        });
    }
}

impl Daemon<Verbs> {
    pub fn over_verbs(policy: Policy) -> Result<Arc<Self>> {
        Self::start(
            policy,
            Box::new(|options| {
                let verbs = Verbs::open(options)?;
                let alarm = verbs.alarm();
                Ok((verbs, alarm))
            }),
        )
    }
}

impl Daemon<Loopback> {
    pub fn over_loopback(policy: Policy, fabric: Arc<Mutex<Fabric>>) -> Result<Arc<Self>> {
        let open = move |_| {
            let device = Loopback::open(&fabric)?;
            let alarm = device.alarm.clone();
            Ok((device, alarm))
        };
        Self::start(policy, Box::new(open))
    }
}

impl<D: Device + Send + 'static> Daemon<D> {
    fn start(policy: Policy, open: Box<Opener<D>>) -> Result<Arc<Self>> {
        let (sender, wakers) = channel();
        thread::spawn("pump", move || pump(&wakers)).map_err(|error| Status::System.because(error))?;
        Ok(Arc::new(Self { policy, open, clients: AtomicUsize::new(0), pump: sender }))
    }

    /// Admits whoever can reach the socket, until that is shut down.
    pub fn serve(self: &Arc<Self>, door: &OwnedFd) {
        loop {
            let socket = match net::accept_with(door, SocketFlags::CLOEXEC) {
                Ok(socket) => socket,
                Err(Errno::INVAL) => return,
                // A shortage of files passes as clients leave.
                Err(_) => {
                    std::thread::sleep(SECOND_LOOK);
                    continue;
                }
            };
            let daemon = self.clone();
            if self.clients.fetch_add(1, SeqCst) >= self.policy.most_clients {
                let why = format!("it has {} clients, which is its --max-clients", self.policy.most_clients);
                let _ = control::send(&socket, &Reply::Refused(why), &[]);
            } else if thread::spawn("client", move || daemon.host(socket)).is_ok() {
                continue;
            }
            self.clients.fetch_sub(1, SeqCst);
        }
    }

    fn host(&self, socket: OwnedFd) {
        let (is_wanted, is_awake, fault) = Default::default();
        let client = Arc::new(Client { session: Mutex::new(None), socket, is_wanted, is_awake, fault });
        let Err(error) = contain(|| self.welcome(&client).and_then(|alarm| self.attend(&client, &alarm)));
        let error = client.fault.lock().take().unwrap_or(error);
        if error.status() != Status::PeerLost {
            (self.policy.log)(format!("dropped a client: {error}"));
            let _ = control::send(&client.socket, &Reply::Refused(error.to_string()), &[]);
        }
        client.is_wanted.store(true, Relaxed);
        drop(client.session.lock().take());
        client.is_wanted.store(false, Relaxed);
        let _ = net::shutdown(&client.socket, Shutdown::Both);
        self.clients.fetch_sub(1, SeqCst);
    }

    fn options_for(&self, theirs: &[(String, String)]) -> Result<Options> {
        let mut settings = self.policy.settings.clone();
        for (name, value) in theirs {
            let key = Key::named(name)?;
            if DEVICE_KEYS.contains(&key) && !self.policy.settings.is_chosen(key) {
                settings.set(key, name, value)?;
            }
        }
        Options::read(&settings)
    }

    fn welcome(&self, client: &Client<D>) -> Result<Arc<OwnedFd>> {
        let failed = |errno| Error::system("set up a client's sockets", errno);
        for way in [sockopt::Timeout::Recv, sockopt::Timeout::Send] {
            sockopt::set_socket_timeout(&client.socket, way, Some(PATIENCE)).map_err(failed)?;
        }
        let (Hello { version, settings }, _) = control::receive(&client.socket)?;
        let release = env!("CARGO_PKG_VERSION").into();
        if version != VERSION {
            let cause = format!(
                "the proxy is ferrule {release} and speaks protocol {VERSION}, but its client speaks {version}"
            );
            return Err(Status::Protocol.because(cause));
        }
        let ((device, alarm), (arena, file)) =
            ((self.open)(self.options_for(&settings)?)?, Arena::create(self.policy.quota)?);
        let (bell, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None).map_err(failed)?;
        let (adapters, ports) = (device.adapters().into(), device.ports().into());
        let welcome =
            Welcome { release, quota: self.policy.quota, clients: self.clients.load(SeqCst), adapters, ports };
        publish(arena.asleep(), 1);
        *client.session.lock() = Some(Session::new(device, arena, bell)?);
        control::send(&client.socket, &Reply::Welcome(welcome), &[file.as_fd(), theirs.as_fd()]).map(|()| alarm)
    }

    fn attend(&self, client: &Arc<Client<D>>, alarm: &OwnedFd) -> Result<std::convert::Infallible> {
        // A child that the client has forked would keep the socket open.
        let process = process_if_visible(&client.socket).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        loop {
            let files = [&client.socket, alarm, process.as_ref().unwrap_or(&client.socket)];
            let mut watched = files.map(|file| PollFd::new(file, PollFlags::IN));
            let may_be_backed_up = || {
                client.is_awake.load(Relaxed) || client.session.lock().as_ref().is_some_and(|each| each.is_backed_up)
            };
            let timeout = may_be_backed_up().then(|| Timespec::try_from(SECOND_LOOK).expect("it is short"));
            let _ = poll(&mut watched, timeout.as_ref());
            let [has_request, has_events, has_ended] = watched.map(|file| !file.revents().is_empty());
            if has_ended && process.is_some() {
                return Err(Status::PeerLost.into());
            } else if !has_request && !has_events && (client.is_awake.load(Relaxed) || !may_be_backed_up()) {
                continue;
            }
            let request = has_request.then(|| control::receive::<Request>(&client.socket)).transpose()?;
            client.is_wanted.store(true, Relaxed);
            let mut held = client.session.lock();
            client.is_wanted.store(false, Relaxed);
            let session = held.as_mut().expect("only this thread ends it");
            session.take_requests(RING_BYTES)?;
            if has_events {
                session.take_events();
            }
            let reply = request
                .filter(|(request, _)| !matches!(request, Request::Wake))
                .map(|(request, _)| session.serve(request));
            publish(session.arena.asleep(), 0);
            if !client.is_awake.swap(true, Relaxed) {
                let _ = self.pump.send(client.clone());
            }
            drop(held);
            match reply {
                Some(Err(error)) if error.status() == Status::Protocol => return Err(error),
                Some(Err(error)) => {
                    control::send(&client.socket, &Reply::Failed(error.status() as i32, error.to_string()), &[])?
                }
                Some(Ok(reply)) => control::send(&client.socket, &reply, &[])?,
                None => {}
            }
        }
    }
}
