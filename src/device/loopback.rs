//! An adapter in software that joins the users of one process, so that the proxy can be tried and timed without one.
//!
//! Work takes effect as it is posted. As with a real adapter, misuse fails a queue pair and nothing else.

use super::port::{Gid, Port, Protocol, Route, as_gid};
use super::{Adapter, Completion, Completions, Cq, Device, Event, Failure, MOST_SGES, NewQp, Partner, Qp, QpSpec, Sge};
use super::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, Registration, Remote, Verb, Work};
use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use crate::base::storage::Storage;
use arrayvec::ArrayVec;
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const DEPTH: usize = 32768;
const LARGEST_INLINE: usize = 128;

#[derive(Clone, Copy)]
struct Pair {
    cq: u32,
    partner: Option<u32>,
    is_halted: bool,
}

/// Each thing is kept under a number of its own, with that of its user.
type Table<T> = HashMap<u32, (u32, T)>;

#[derive(Default)]
pub struct Fabric {
    numbers: u32,
    users: HashMap<u32, (Arc<OwnedFd>, VecDeque<Event>)>,
    regions: Table<(Span, u8)>,
    /// With whether it is armed only for the urgent, if it is armed.
    cqs: Table<(VecDeque<Completion>, Option<bool>)>,
    /// Each is under the number of its queue pair.
    receive_queues: Table<VecDeque<(u64, Sge)>>,
    qps: Table<Pair>,
}

impl Fabric {
    fn next_number(&mut self) -> u32 {
        self.numbers += 1;
        self.numbers
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.users.len() + self.regions.len() + self.cqs.len() + self.receive_queues.len() + self.qps.len() == 0
    }

    fn wake(&self, user: u32) {
        self.users.get(&user).into_iter().for_each(|(alarm, _)| _ = rustix::io::write(alarm, &1u64.to_ne_bytes()));
    }

    fn complete(&mut self, cq: u32, completion: Completion, is_urgent: bool) {
        let Some((user, (entries, armed))) = self.cqs.get_mut(&cq).filter(|(_, (entries, _))| entries.len() < DEPTH)
        else {
            return;
        };
        entries.push_back(completion);
        let user = *user;
        if armed.take_if(|only_urgent| !*only_urgent || is_urgent || completion.failure.is_some()).is_some() {
            self.wake(user);
        }
    }

    fn resolve(&self, user: u32, Remote { address, key }: Remote, len: usize, access: u8) -> Option<Span> {
        let region = self.regions.get(&key).filter(|(owner, (_, given))| *owner == user && given & access == access);
        if len == 0 { Some(Span::EMPTY) } else { region?.1.0.part_at(address, len) }
    }

    fn halt(&mut self, number: u32) {
        let Some((_, pair)) = self.qps.get_mut(&number) else { return };
        pair.is_halted = true;
        let (cq, own) = (pair.cq, self.receive_queues.get_mut(&number));
        for (id, _) in own.map(|(_, queue)| std::mem::take(queue)).unwrap_or_default() {
            self.complete(cq, Completion { id, failure: Some(Failure::Flushed), len: 0, qp_number: number }, false);
        }
    }

    fn execute(&mut self, number: u32, verb: Verb, local: &[Span]) -> std::result::Result<(), Failure> {
        let pair = Some(self.qps[&number].1).filter(|pair| !pair.is_halted).ok_or(Failure::Flushed)?;
        let far = pair.partner.and_then(|far| Some((far, *self.qps.get(&far)?)));
        let far = far.filter(|(_, (_, far))| !far.is_halted && far.partner == Some(number));
        let (far_number, (user, far)) = far.ok_or(Failure::NoAnswer)?;
        let len = local.iter().map(|part| part.len()).sum();
        let gather = |room: Span| _ = local.iter().fold(room, |room, &part| room.append(part));
        let resolve = |at, access| self.resolve(user, at, len, access).ok_or(Failure::Refused);
        let change_word = |at, new: &dyn Fn(u64) -> u64| {
            let word =
                resolve(at, REMOTE_ATOMIC).ok().filter(|word| word.as_atomic_u64().is_some() && local.len() == 1);
            let old = word.ok_or(Failure::Refused)?.load_word();
            word.into_iter().for_each(|word| _ = word.append_bytes(&new(old).to_ne_bytes()));
            local[0].append_bytes(&old.to_ne_bytes());
            Ok(())
        };
        match verb {
            Verb::Write(at) => gather(resolve(at, REMOTE_WRITE)?),
            Verb::Read(at) => {
                local.iter().fold(resolve(at, REMOTE_READ)?, |rest, part| {
                    part.append(rest.take(part.len()));
                    rest.skip(part.len())
                });
            }
            Verb::FetchAdd(at, operand) => change_word(at, &|old| old.wrapping_add(operand))?,
            Verb::CompareSwap { at, compare, swap } => change_word(at, &|old| if old == compare { swap } else { old })?,
            Verb::Send | Verb::UrgentSend => {
                let posted = self.receive_queues.get_mut(&far_number).and_then(|(_, queue)| queue.pop_front());
                let (id, Sge { address, key, .. }) =
                    posted.filter(|(_, room)| len <= room.len as usize).ok_or(Failure::Refused)?;
                gather(self.resolve(user, Remote { address, key }, len, LOCAL_WRITE).ok_or(Failure::Refused)?);
                let completion = Completion { id, failure: None, len: len as u32, qp_number: far_number };
                self.complete(far.cq, completion, matches!(verb, Verb::UrgentSend));
            }
        }
        Ok(())
    }
}

pub struct Loopback {
    fabric: Arc<Mutex<Fabric>>,
    user: u32,
    pub alarm: Arc<OwnedFd>,
    adapters: [Adapter; 1],
    ports: [Port; 1],
    allocations: HashMap<usize, Storage>,
}

impl Loopback {
    pub fn open(fabric: &Arc<Mutex<Fabric>>) -> Result<Self> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let (alarm, user) = (
            Arc::new(alarm.map_err(|errno| Error::system("create an event file", errno))?),
            fabric.lock().next_number(),
        );
        fabric.lock().users.insert(user, (alarm.clone(), VecDeque::new()));
        let adapter = Adapter {
            name: "loopback".into(),
            most_qps: 1 << 24,
            queue_depth: DEPTH,
            cq_depth: DEPTH,
            write_sges: MOST_SGES,
            read_sges: MOST_SGES,
            largest_message: 1 << 30,
            reads: 16,
            has_atomics: true,
            is_iwarp: false,
        };
        let gids =
            vec![Gid { bytes: as_gid(Ipv4Addr::LOCALHOST.into()), protocol: Protocol::RoceV2, index: 0, prefix: 104 }];
        let port = Port {
            name: "loopback:1".into(),
            adapter: 0,
            lid: 0,
            mtu: 5,
            distance: 10,
            gigabits: 1,
            service: user,
            by_udp: false,
            members: 1,
            gids,
        };
        Ok(Self {
            fabric: fabric.clone(),
            user,
            alarm,
            adapters: [adapter],
            ports: [port],
            allocations: HashMap::new(),
        })
    }

    fn add<T>(&self, table: fn(&mut Fabric) -> &mut Table<T>, thing: T) -> u32 {
        let fabric = &mut *self.fabric.lock();
        let number = fabric.next_number();
        table(fabric).insert(number, (self.user, thing));
        number
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        let fabric = &mut *self.fabric.lock();
        fabric.users.remove(&self.user);
        fabric.regions.retain(|_, (user, _)| *user != self.user);
        fabric.cqs.retain(|_, (user, _)| *user != self.user);
        fabric.receive_queues.retain(|_, (user, _)| *user != self.user);
        fabric.qps.retain(|_, (user, _)| *user != self.user);
    }
}

impl Device for Loopback {
    fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    fn ports(&self) -> &[Port] {
        &self.ports
    }

    fn pin_limit(&self) -> Option<usize> {
        None
    }

    fn allocate(&mut self, len: usize) -> Result<Span> {
        let memory = Storage::try_zeroed(len)?;
        Ok(self.allocations.entry(memory.span().start().addr()).or_insert(memory).span())
    }

    fn free(&mut self, memory: Span) {
        self.allocations.remove(&memory.start().addr());
    }

    fn register(&mut self, _: usize, memory: Span, access: u8) -> Result<Registration> {
        let id = self.add(|fabric| &mut fabric.regions, (memory, access));
        Ok(Registration { id, local_key: id, remote_key: id, remote_start: memory.start().addr() as u64 })
    }

    fn deregister(&mut self, registration: Registration) {
        self.fabric.lock().regions.remove(&registration.id);
    }

    fn create_cq(&mut self, _: usize, _: usize) -> Result<Cq> {
        Ok(Cq(self.add(|fabric| &mut fabric.cqs, Default::default())))
    }

    fn poll(&mut self, cq: Cq, into: &mut Completions) {
        if let Some((_, (entries, _))) = self.fabric.lock().cqs.get_mut(&cq.0) {
            into.extend(std::iter::from_fn(|| entries.pop_front()).take(into.remaining_capacity()));
        }
    }

    fn arm(&mut self, cq: Cq, only_urgent: bool) {
        if let Some((_, (_, armed))) = self.fabric.lock().cqs.get_mut(&cq.0) {
            *armed = Some(only_urgent && *armed != Some(false));
        }
    }

    fn create_qp(&mut self, spec: QpSpec) -> Result<NewQp> {
        let number = self.add(|fabric| &mut fabric.qps, Pair { cq: spec.cq.0, partner: None, is_halted: false });
        self.fabric.lock().receive_queues.insert(number, (self.user, VecDeque::new()));
        Ok(NewQp { qp: Qp(number), number, largest_inline: LARGEST_INLINE })
    }

    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool> {
        self.fabric.lock().qps.get_mut(&qp.0).ok_or(Status::Invalid)?.1.partner = Some(partner.number);
        Ok(true)
    }

    fn post(&mut self, qp: Qp, work: Work<'_>) -> Result<()> {
        let fabric = &mut *self.fabric.lock();
        let cq = fabric.qps.get(&qp.0).ok_or(Status::Invalid)?.1.cq;
        let own =
            |&Sge { address, len, key }: &Sge| fabric.resolve(self.user, Remote { address, key }, len as usize, 0);
        let local: Option<ArrayVec<_, MOST_SGES>> = work.sges.iter().map(own).collect();
        let failure = local.ok_or(Failure::Flushed).and_then(|local| fabric.execute(qp.0, work.verb, &local)).err();
        if work.signalled || failure.is_some() {
            fabric.complete(cq, Completion { id: work.id, failure, len: 0, qp_number: qp.0 }, false);
        }
        failure.into_iter().for_each(|_| fabric.halt(qp.0));
        Ok(())
    }

    fn post_receives(&mut self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()> {
        let fabric = &mut *self.fabric.lock();
        let (_, queue) =
            fabric.receive_queues.get_mut(&qp.0).filter(|(_, queue)| queue.len() <= DEPTH).ok_or(Status::NoMemory)?;
        queue.extend(buffers);
        Ok(())
    }

    fn halt(&mut self, qp: Qp) {
        self.fabric.lock().halt(qp.0);
    }

    fn destroy_qp(&mut self, qp: Qp) {
        let fabric = &mut *self.fabric.lock();
        fabric.halt(qp.0);
        fabric.qps.remove(&qp.0);
        fabric.receive_queues.remove(&qp.0);
    }

    fn send_datagram(&mut self, route: &Route, bytes: &[u8], _: bool) -> bool {
        let fabric = &mut *self.fabric.lock();
        if let Some((_, events)) = fabric.users.get_mut(&route.to.service).filter(|(_, events)| events.len() < DEPTH) {
            events.push_back(Event::Datagram { port: 0, bytes: bytes.into() });
            fabric.wake(route.to.service);
        }
        true
    }

    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8> {
        let Event::Datagram { port, bytes } = self.fabric.lock().users.get_mut(&self.user)?.1.pop_front()? else {
            return None;
        };
        *into = bytes;
        Some(port)
    }

    fn arm_for_datagrams(&mut self, _: bool) {}

    fn next_event(&mut self) -> Option<Event> {
        let _ = rustix::io::read(&self.alarm, &mut [0u8; 8]);
        self.fabric.lock().users.get_mut(&self.user)?.1.pop_front()
    }

    fn pause(&mut self) {}
}
