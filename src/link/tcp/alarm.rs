//! The epoll sets: one for each lane's connections, which polls look at, and one on which the service thread sleeps.

use crate::base::error::{Error, Result};
use crate::link::{LANES, Lane, PeerIndex};
use arrayvec::ArrayVec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The rest are reported by the next look, since epoll takes turns.
const MOST_EVENTS: usize = 32;

/// What has woken the service thread.
#[derive(Clone, Copy)]
pub enum Cause {
    Timer,
    Door,
    Traffic(Lane),
    /// The number of a connection that has not said who it is.
    Stranger(usize),
    Call(PeerIndex, Lane),
}

impl Cause {
    pub fn key(self) -> u64 {
        let (kind, lane, number) = match self {
            Self::Timer => (0, Lane::Messages, 0),
            Self::Door => (1, Lane::Messages, 0),
            Self::Traffic(lane) => (2, lane, 0),
            Self::Stranger(number) => (3, Lane::Messages, number),
            Self::Call(peer, lane) => (4, lane, peer),
        };
        (number as u64) << 4 | kind << 1 | lane as u64
    }

    fn of(key: u64) -> Self {
        let (lane, number) = (LANES[key as usize & 1], key as usize >> 4);
        [Self::Timer, Self::Door, Self::Traffic(lane), Self::Stranger(number), Self::Call(number, lane)]
            [key as usize >> 1 & 7]
    }
}

/// Gives the keys and events that a set has now.
pub fn events_of(set: &OwnedFd) -> ArrayVec<(u64, EventFlags), MOST_EVENTS> {
    let mut room = [MaybeUninit::uninit(); MOST_EVENTS];
    let found = epoll::wait(set, &mut room, Some(&Timespec::default()));
    found.into_iter().flat_map(|(events, _)| events).map(|event| (event.data.u64(), event.flags)).collect()
}

pub struct Alarm {
    /// It is readable when `maintain` has something to do.
    pub set: Arc<OwnedFd>,
    pub lanes: [Arc<OwnedFd>; 2],
    /// For each lane, whether its next event wakes the service thread.
    is_armed: [bool; 2],
    timer: OwnedFd,
    due: Option<Instant>,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        let open = || {
            let new_set = || epoll::create(CreateFlags::CLOEXEC).map(Arc::new);
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let (set, timer) = (new_set()?, rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?);
            let lanes = [new_set()?, new_set()?];
            epoll::add(&set, &timer, EventData::new_u64(Cause::Timer.key()), EventFlags::IN)?;
            for (lane, file) in std::iter::zip(LANES, &lanes) {
                epoll::add(&set, file, EventData::new_u64(Cause::Traffic(lane).key()), EventFlags::ONESHOT)?;
            }
            Ok(Self { set, lanes, is_armed: [false; 2], timer, due: None })
        };
        open().map_err(|errno| Error::system("watch TCP sockets", errno))
    }

    pub fn set_armed(&mut self, lane: Lane, is_armed: bool) {
        if std::mem::replace(&mut self.is_armed[lane as usize], is_armed) != is_armed {
            let events = if is_armed { EventFlags::ONESHOT | EventFlags::IN } else { EventFlags::ONESHOT };
            epoll::modify(
                &self.set,
                &self.lanes[lane as usize],
                EventData::new_u64(Cause::Traffic(lane).key()),
                events,
            )
            .expect("the lane is in the set");
        }
    }

    /// Wakes the service thread at this time or before it.
    pub fn ring_by(&mut self, time: Instant) {
        if self.due.is_none_or(|due| time < due) {
            // A time of zero would stop the timer.
            let wait = time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            let once = Itimerspec { it_interval: Timespec::default(), it_value: wait.try_into().expect("it is short") };
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).expect("the timer is valid");
            self.due = Some(time);
        }
    }

    pub fn take_causes(&mut self) -> ArrayVec<Cause, MOST_EVENTS> {
        let causes: ArrayVec<_, MOST_EVENTS> = events_of(&self.set).iter().map(|&(key, _)| Cause::of(key)).collect();
        for cause in &causes {
            match *cause {
                Cause::Timer if rustix::io::read(&self.timer, &mut [0; 8]).is_ok() => self.due = None,
                Cause::Traffic(lane) => self.is_armed[lane as usize] = false,
                _ => {}
            }
        }
        causes
    }
}
