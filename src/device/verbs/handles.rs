//! A port's address handles: one for each remote port in use, made without waiting, and given up by age.

use super::bindings::*;
use super::context::Context;
use super::owned::Owned;
use crate::base::error::{Result, Status};
use crate::base::thread;
use crate::device::port::{Protocol, Route};
use hashbrown::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

/// Each may have a thread.
const MOST_LOOK_UPS: usize = 64;

type Outcome = (Route, Result<Owned<ibv_ah>>);

struct Handle {
    handle: Owned<ibv_ah>,
    /// The serial number of the last send that has named it.
    last_use: u64,
}

/// A place is a route without its service. Sends are numbered from 1, and complete in order.
pub struct Handles {
    known: HashMap<Route, Handle>,
    /// Sends that have not completed may still need these.
    retired: Vec<Handle>,
    look_ups: HashMap<Route, Option<JoinHandle<()>>>,
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    sends_done: u64,
    waker: Arc<OwnedFd>,
    context: Arc<Context>,
}

impl Handles {
    pub fn new(context: Arc<Context>, waker: Arc<OwnedFd>) -> Self {
        let (known, retired, look_ups, sends_done) = Default::default();
        Self { known, retired, look_ups, outcomes: channel(), sends_done, waker, context }
    }

    /// The handle lasts until `release_up_to` has been given the send's serial number.
    #[inline(always)]
    pub fn use_for(&mut self, place: Route, serial: u64) -> Option<*mut ibv_ah> {
        let known = self.known.get_mut(&place)?;
        known.last_use = serial;
        Some(known.handle.raw())
    }

    pub fn release_up_to(&mut self, sends_done: u64) {
        self.sends_done = sends_done;
        self.retired.retain(|retired| retired.last_use > sends_done);
    }

    pub fn retire_all(&mut self) {
        self.retired.extend(self.known.drain().map(|(_, handle)| handle));
    }

    pub fn is_looking_up(&self, place: Route) -> bool {
        self.look_ups.contains_key(&place)
    }

    /// Sees to it that a handle is being made. Returns `false` if too many are already.
    pub fn look_up(&mut self, place: Route, mut vector: ibv_ah_attr, protocol: Protocol) -> bool {
        if self.is_looking_up(place) || self.look_ups.len() >= MOST_LOOK_UPS.min(self.context.share_of_handles()) {
            return self.is_looking_up(place);
        }
        if self.known.len() + self.look_ups.len() >= self.context.share_of_handles() {
            self.retire_oldest();
        }
        let (context, waker, sender) = (self.context.clone(), self.waker.clone(), self.outcomes.0.clone());
        let mut create = move || _ = sender.send((place, context.create_ah(&mut vector)));
        let thread = if protocol == Protocol::InfiniBand {
            create();
            None
        } else {
            // On RoCE the call waits a second for a neighbour that is not there.
            let create_and_wake = move || {
                create();
                let _ = rustix::io::write(&waker, &1u64.to_ne_bytes());
            };
            let Ok(thread) = thread::spawn("ferrule-look-up", create_and_wake) else { return false };
            Some(thread)
        };
        self.look_ups.insert(place, thread);
        true
    }

    fn retire_oldest(&mut self) {
        let oldest = self.known.iter().min_by_key(|(_, known)| known.last_use).map(|(&place, _)| place);
        self.retired.extend(oldest.and_then(|place| self.known.remove(&place)));
        self.release_up_to(self.sends_done);
    }

    /// Returns whether any look-up has ended.
    pub fn take_outcomes(&mut self) -> bool {
        let before = self.look_ups.len();
        while let Ok((place, outcome)) = self.outcomes.1.try_recv() {
            let _ = self.look_ups.remove(&place).flatten().map(JoinHandle::join);
            match outcome {
                Ok(handle) => _ = self.known.insert(place, Handle { handle, last_use: self.sends_done }),
                Err(error) => {
                    log::debug!("no way to {}: {error}", place.to.gid);
                    // Other processes hold the rest of the adapter's handles. This makes room for the next try.
                    if error.status() == Status::NoMemory {
                        self.retire_oldest();
                    }
                }
            }
        }
        self.look_ups.len() < before
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.look_ups.drain().filter_map(|(_, thread)| thread).for_each(|thread| _ = thread.join());
    }
}
