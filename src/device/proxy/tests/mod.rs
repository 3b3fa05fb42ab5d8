//! The proxy against a daemon in this process, over a real adapter if there is one and otherwise over loopback.

mod malformed;
mod speed;

use super::control::{self, Hello, Reply};
use super::*;
use crate::base::error::Status;
use crate::device::conformance::{self, until};
use crate::device::loopback::{Fabric, Loopback};
use crate::device::options::Options;
use crate::device::port::{Contact, Route};
use crate::device::verbs::Verbs;
use crate::device::*;
use parking_lot::Mutex;
use rustix::net::{self, SocketAddrUnix};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

const QUOTA: usize = 8 << 20;

struct Running {
    path: String,
    door: Arc<OwnedFd>,
    fabric: Arc<Mutex<Fabric>>,
    clients: Box<dyn Fn() -> usize>,
}

fn has_adapter() -> bool {
    Verbs::open(Options::read(&Settings::default()).unwrap()).is_ok()
}

impl Running {
    fn start(uses_adapter: bool, quota: usize) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let name = format!("ferrule-test-{}-{}", std::process::id(), SERIAL.fetch_add(1, SeqCst));
        let path = std::env::temp_dir().join(name).to_str().unwrap().to_owned();
        let door = Arc::new(super::new_socket().unwrap());
        net::bind(&door, &SocketAddrUnix::new(&path).unwrap()).and_then(|()| net::listen(&door, 16)).unwrap();
        let (policy, fabric) = (
            Policy { quota, most_clients: 4, settings: Settings::default(), log: drop },
            Arc::<Mutex<Fabric>>::default(),
        );
        fn serve<D: Device + Send + 'static>(daemon: Arc<Daemon<D>>, door: Arc<OwnedFd>) -> Box<dyn Fn() -> usize> {
            let counted = daemon.clone();
            std::thread::spawn(move || daemon.serve(&door));
            Box::new(move || counted.clients.load(SeqCst))
        }
        let clients = match uses_adapter {
            true => serve(Daemon::over_verbs(policy).unwrap(), door.clone()),
            false => serve(Daemon::over_loopback(policy, fabric.clone()).unwrap(), door.clone()),
        };
        Self { path, door, fabric, clients }
    }

    fn client(&self) -> crate::base::error::Result<Proxy> {
        let mut settings = Settings::default();
        settings.set(Key::Proxy, "proxy", &self.path).and_then(|()| Proxy::open(&settings))
    }

    fn await_clients(&self, count: usize) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while (self.clients)() != count {
            assert!(Instant::now() < deadline, "there are {} clients", (self.clients)());
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (net::shutdown(&self.door, net::Shutdown::Both), std::fs::remove_file(&self.path));
    }
}

/// Two queue pairs of one device that are connected, and memory for them.
struct Loop {
    cq: Cq,
    ends: [NewQp; 2],
    memory: crate::base::span::Span,
    registration: Registration,
}

impl Loop {
    fn new(device: &mut impl Device, len: usize, is_bulk: bool) -> Self {
        let (port, cq, memory) =
            (device.ports()[0].clone(), device.create_cq(0, 256).unwrap(), device.allocate(len).unwrap());
        let registration = device.register(0, memory, LOCAL_WRITE | REMOTE_WRITE).unwrap();
        let spec = |depth, is_bulk| QpSpec { port: 0, cq, send_depth: 64, sges: 1, receive_depth: depth, is_bulk };
        let ends = [spec(0, is_bulk), spec(64, false)].map(|spec| device.create_qp(spec).unwrap());
        let route =
            Route { port: 0, gid: 0, to: Contact { gid: port.gids[0].bytes, lid: port.lid, service: port.service } };
        let partner = |at: usize| Partner {
            route,
            number: ends[1 - at].number,
            mtu: port.mtu,
            reads: 1,
            secret: 9,
            is_caller: at == 0,
        };
        device.connect_qp(ends[1].qp, &partner(1)).unwrap();
        if !device.connect_qp(ends[0].qp, &partner(0)).unwrap() {
            until(device, |device| {
                matches!(device.next_event()?, Event::Connected { number, .. } if number == ends[0].number)
                    .then_some(())
            });
        }
        Self { cq, ends, memory, registration }
    }

    fn sge(&self, at: usize, len: usize) -> Sge {
        Sge::new(self.memory.skip(at).take(len), self.registration.local_key)
    }

    /// Sends the first bytes of the memory to the place after them.
    fn send(&self, device: &mut impl Device, len: usize) {
        device.post_receives(self.ends[1].qp, [(7, self.sge(len, len))].into_iter()).unwrap();
        let work = Work { id: 1, verb: Verb::Send, sges: &[self.sge(0, len)], inline: false, signalled: true };
        device.post(self.ends[0].qp, work).unwrap();
    }

    fn await_completions(&self, device: &mut impl Device, mut count: usize) {
        until(device, |device| {
            let mut batch = Completions::new();
            device.poll(self.cq, &mut batch);
            assert!(batch.iter().all(|completion| completion.failure.is_none()));
            count -= batch.len();
            (count == 0).then_some(())
        });
    }
}

#[test]
fn the_proxy_conforms_in_both_modes() {
    let running = Running::start(has_adapter(), QUOTA);
    conformance::run(&mut running.client().unwrap());
    fn in_bulk_mode(mut split: Split<impl Device>) {
        conformance::run(&mut split);
        let pair = Loop::new(&mut split, 20_000, true);
        pair.memory.append_bytes(&[5; 10_000]);
        pair.send(&mut split, 10_000);
        pair.await_completions(&mut split, 2);
        assert!(pair.memory.to_vec() == [5; 20_000] && pair.ends[0].qp.0 >= 1 << 31);
    }
    match Verbs::open(Options::read(&Settings::default()).unwrap()) {
        Ok(own) => in_bulk_mode(Split::new(own, running.client().unwrap())),
        Err(_) => in_bulk_mode(Split::new(Loopback::open(&running.fabric).unwrap(), running.client().unwrap())),
    }
    running.await_clients(0);
    assert!(running.fabric.lock().is_empty());
}

#[test]
fn the_loopback_device_conforms() {
    conformance::run(&mut Loopback::open(&Arc::default()).unwrap());
}

#[test]
fn an_idle_daemon_sleeps_and_each_side_wakes_the_other() {
    let running = Running::start(false, QUOTA);
    let mut proxy = running.client().unwrap();
    let pair = Loop::new(&mut proxy, 64, false);
    for _ in 0..20 {
        until(&mut proxy, |proxy| (proxy.line.arena.asleep().load_word() == 1).then_some(()));
        assert!(proxy.next_event().is_none());
        proxy.arm(pair.cq, false);
        pair.send(&mut proxy, 8);
        let (alarm, limit) = (proxy.alarm(), Duration::from_secs(20).try_into().unwrap());
        assert_eq!(
            rustix::event::poll(&mut [rustix::event::PollFd::new(&alarm, rustix::event::PollFlags::IN)], Some(&limit)),
            Ok(1)
        );
        pair.await_completions(&mut proxy, 2);
    }
}

#[test]
fn a_client_keeps_within_its_quota_and_its_memory() {
    let running = Running::start(false, QUOTA);
    let mut proxy = running.client().unwrap();
    assert!(proxy.allocate(QUOTA + 1).unwrap_err().to_string().contains("--quota"));
    let parts = [(); 4].map(|()| proxy.allocate(QUOTA / 4).unwrap());
    parts[1].append_bytes(&[1]);
    [0, 2, 1, 3].into_iter().for_each(|at| proxy.free(parts[at]));
    let all = proxy.allocate(QUOTA).unwrap();
    let registration = proxy.register(0, all, LOCAL_WRITE).unwrap();
    assert_eq!(all.skip(QUOTA / 4).load_word(), 0);
    assert_eq!(proxy.register(0, all.take(1), 0).unwrap_err().status(), Status::NoMemory);
    assert_eq!(proxy.create_cq(0, 4).unwrap_err().status(), Status::NoMemory);
    proxy.deregister(registration);
    assert!(proxy.create_cq(0, 4).is_ok() && proxy.register(0, crate::base::span::Span::leak(&[0; 8]), 0).is_err());
}

#[test]
fn another_version_and_one_client_too_many_are_told_why() {
    let running = Running::start(false, QUOTA);
    let socket = line::connect(&running.path).unwrap();
    control::send(&socket, &Hello { version: 99, settings: Vec::new() }, &[]).unwrap();
    let Ok((Reply::Refused(why), _)) = control::receive(&socket) else { panic!() };
    assert!(why.ends_with("speaks protocol 3, but its client speaks 99"));
    running.await_clients(0);
    let _admitted = [(); 4].map(|()| running.client().unwrap());
    assert!(running.client().err().unwrap().to_string().ends_with("it has 4 clients, which is its --max-clients"));
}
