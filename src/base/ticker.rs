//! The service thread's timer. It runs only while something is outstanding, so an idle engine wakes no thread.

use super::error::{Error, Result};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(250);

pub struct Ticker {
    is_armed: AtomicBool,
    timer: OwnedFd,
}

impl Ticker {
    pub fn new() -> Result<Self> {
        let timer =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK);
        Ok(Self {
            is_armed: AtomicBool::new(false),
            timer: timer.map_err(|errno| Error::system("create a timer", errno))?,
        })
    }

    /// Makes sure that a tick comes within `TICK`. That takes one system call for each tick, and wakes nobody.
    #[inline(always)]
    pub fn arm(&self) {
        if !self.is_armed.load(Ordering::Relaxed) {
            self.start();
        }
    }

    #[cold]
    fn start(&self) {
        if !self.is_armed.swap(true, Ordering::SeqCst) {
            let once = Itimerspec { it_interval: Timespec::default(), it_value: TICK.try_into().expect("it is short") };
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).expect("the timer is valid");
        }
    }

    #[cfg(test)]
    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Ordering::Relaxed)
    }

    /// Returns whether a tick has come. The caller then looks for work, and arms the ticker again if some is left.
    pub fn take_tick(&self) -> bool {
        let has_come = rustix::io::read(&self.timer, &mut [0; 8]).is_ok();
        if has_come {
            self.is_armed.store(false, Ordering::SeqCst);
        }
        has_come
    }
}

/// The descriptor becomes readable when a tick has come.
impl AsFd for Ticker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
