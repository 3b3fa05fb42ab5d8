//! MPI's windows: operations, atomicity and epochs, above any link. docs/windows.md describes the protocol.
//!
//! No call blocks. One that cannot go on is refused as `Busy`, and the host repeats it after making progress.
//!
//! The parts, from the top down: `passive` and `active` have the epochs, and `quick` and `origin` the operations, all as
//! methods of the view in `state`. `stream` is the origin's end of the protocol in `wire`, whose messages `request` makes, and
//! `target` is the other. `access` touches `memory`, with the operations of `reduce`, under the words of `control`, along a `shape`.

mod access;
mod active;
mod control;
mod layouts;
mod memory;
mod operation;
mod origin;
mod outbox;
mod passive;
mod quick;
mod reduce;
mod request;
mod shape;
mod state;
mod stream;
mod target;
#[cfg(test)]
pub mod tests;
mod wire;

pub use access::{Action, LARGEST_SWAPPED};
pub use control::{CONTROL_BYTES, Lock};
pub use operation::{Attempt, Buffers, Hooks, Operation, Rank, Refusal, Request};
pub use origin::Mark;
pub use reduce::{Element, Kind, Op, Reduction};
pub use shape::{Shape, Walk};
pub use state::{Backing, Part, Plan, View};
pub use stream::Drain;

use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::link::{Fragment, Lane, Link, Waiter};
use crate::transport::Transport;
use slab::Slab;
use state::{Common, Window};
use std::time::Duration;
use wire::{LAYOUT, Meaning, REPLY, REQUEST, ReplyHead, RequestHead, SIGNAL, Signal};

/// An id has the window's index in its low bits, and above them a number that tells it from that index's last windows.
const MOST_WINDOWS: u32 = 1 << 20;
/// The time between two searches for silent targets, and what each entry of the table of streams adds to it.
const BETWEEN_SEARCHES: [Duration; 2] = [Duration::from_micros(5), Duration::from_nanos(200)];

#[derive(Default)]
pub struct Windows {
    table: Slab<Box<Window>>,
    opened: u32,
    common: Common,
    next_search: Duration,
    /// Whether anything has happened since `take_news`.
    has_news: bool,
}

impl Windows {
    /// Gives the window's id. Its memory must stay valid until it is closed.
    pub fn open(&mut self, plan: Plan) -> Result<u32> {
        let index = self.table.vacant_key() as u32;
        if index == MOST_WINDOWS {
            return Err(Status::TooLarge.because(format!("a rank can have at most {MOST_WINDOWS} windows")));
        }
        self.opened = self.opened.wrapping_add(MOST_WINDOWS);
        self.table.insert(Box::new(Window::new(self.opened | index, plan)?));
        Ok(self.opened | index)
    }

    /// Nothing may be outstanding, and all ranks must have passed a barrier since their last operation.
    pub fn close(&mut self, transport: &mut Transport<impl Link, impl Clock>, id: u32) -> Result<()> {
        if self.view(transport, id).is_none_or(|view| view.window.streams > 0) {
            return Err(Status::Invalid.because("a window was freed while another thread was using it"));
        }
        self.table.remove((id % MOST_WINDOWS) as usize).target.memory().deregister(transport);
        self.common.layouts.forget(|peer| transport.is_lost(peer));
        self.common.tools.layouts.forget(|peer| transport.is_lost(peer));
        Ok(())
    }

    #[inline(always)]
    pub fn view<'a, L, C>(&'a mut self, transport: &'a mut Transport<L, C>, id: u32) -> Option<View<'a, L, C>> {
        let window = self.table.get_mut((id % MOST_WINDOWS) as usize).filter(|window| window.id == id)?;
        Some(View { window, common: &mut self.common, transport })
    }

    #[inline(always)]
    fn view_of_stream<'a, L, C>(
        &'a mut self,
        transport: &'a mut Transport<L, C>,
        stream: u32,
    ) -> Option<View<'a, L, C>> {
        self.view(transport, self.common.streams.get(stream as usize)?.names.window)
    }

    #[inline(always)]
    pub fn has_unfinished_work(&self) -> bool {
        !self.common.streams.is_empty() | !self.common.tools.outbox.is_empty()
    }

    /// Whether a poll has anything to do, even if nothing has arrived.
    #[inline(always)]
    pub fn has_chores(&mut self) -> bool {
        self.has_unfinished_work() && self.common.has_chores()
    }

    /// Makes the next `advance` look for silent targets.
    pub fn attend(&mut self) {
        self.common.polls = 0;
    }

    /// A host that is about to sleep must first look again at what it is waiting for, if this says so.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Does the transport's work as well, since that finds the fragments of windows. Returns how much was done.
    #[inline(always)]
    pub fn advance<L: Link, C: Clock>(&mut self, transport: &mut Transport<L, C>) -> usize {
        let moved = transport.advance_with(|transport, fragment| self.receive(transport, fragment).is_some());
        if self.has_chores() { moved + self.move_queued_work(transport) } else { moved }
    }

    #[inline(never)]
    fn receive<L: Link, C: Clock>(&mut self, transport: &mut Transport<L, C>, fragment: Fragment) -> Option<()> {
        let (from, mut bytes) = (transport.endpoint_of(fragment.peer), fragment.data);
        self.has_news = true;
        match fragment.tag {
            REQUEST => {
                let head: RequestHead = wire::read(&mut bytes)?;
                let View { window, common, transport } = self.view(transport, head.window)?;
                window.target.receive((transport, &mut common.tools), (from, head, bytes))
            }
            REPLY => {
                let head: ReplyHead = wire::read(&mut bytes)?;
                self.view_of_stream(transport, head.stream)?.take_reply(from, head, bytes)
            }
            LAYOUT => self.common.tools.layouts.receive(from, bytes),
            SIGNAL => {
                let signal: Signal = wire::read(&mut bytes)?;
                // A signal about a lock may come after the window has been closed.
                self.view(transport, signal.window).map_or(Some(()), |mut view| view.take_signal(signal))
            }
            _ => None,
        }
    }

    #[inline(never)]
    fn move_queued_work<L: Link, C: Clock>(&mut self, transport: &mut Transport<L, C>) -> usize {
        let (requests, mut done) = (transport.counters.window_requests, 0);
        while let Some((number, status)) = transport.events.ended_transfers.pop() {
            let stream = self.common.transfers[number].0;
            self.view_of_stream(transport, stream).expect("it has a transfer").end_transfer(number, status);
            done += 1;
        }
        if !self.common.tools.outbox.is_empty() {
            done += self.common.tools.outbox.drain(transport);
        }
        for _ in 0..self.common.unsent.len() {
            let Some(stream) = self.common.unsent.pop_front() else { break };
            // The stream may have ended since it was listed.
            if self.common.streams.get_mut(stream as usize).is_some_and(|each| std::mem::take(&mut each.is_listed)) {
                self.view_of_stream(transport, stream).expect("it was found").pump(stream as usize);
            }
        }
        if self.common.is_time_to_look() && transport.now() >= self.next_search {
            done += self.find_silent_targets(transport);
        }
        self.common.polls = self.common.polls.wrapping_add(1);
        done += (transport.counters.window_requests - requests) as usize;
        self.has_news |= done > 0;
        done
    }

    /// Wakes the service threads of those that live, and fails the streams of the others. Returns how many were lost.
    fn find_silent_targets<L: Link, C: Clock>(&mut self, transport: &mut Transport<L, C>) -> usize {
        let (now, mut lost, mut overdue) = (transport.now(), Vec::new(), Vec::new());
        self.next_search = now + BETWEEN_SEARCHES[0] + BETWEEN_SEARCHES[1] * self.common.streams.capacity() as u32;
        for (index, stream) in self.common.streams.iter_mut().filter(|(_, stream)| stream.has_requests()) {
            if let Err(cause) = transport.check_alive(stream.names.to) {
                lost.push((index, cause));
            } else if stream.nudge.is_due(now) {
                let is_overdue =
                    stream.awaited_lock() == Some(Lock::Shared) && stream.nudge.waited() > passive::OVERDUE;
                overdue.extend(is_overdue.then_some(stream.names));
                transport.nudge(stream.names.to);
            }
        }
        for names in overdue {
            // A peer that is lost is found by the next search.
            let _ = self.view(transport, names.window).map(|mut view| view.signal(names.rank, Meaning::Overdue, 0));
            transport.nudge(names.to);
        }
        let count = lost.len();
        for (index, cause) in lost {
            self.view_of_stream(transport, index as u32).expect("it was found").fail_stream(index, cause);
        }
        count
    }

    /// See `Transport::ask_for_room`.
    pub fn ask_for_room(&self, link: &mut impl Link, waiter: Waiter) {
        self.common
            .tools
            .outbox
            .stalled_peers()
            .for_each(|peer| link.wake_on_room(peer.index(), Lane::OneSided, waiter));
    }

    /// The peers that requests or replies are waiting for.
    pub fn awaited_peers(&self) -> impl Iterator<Item = crate::transport::Endpoint> {
        self.common.streams.iter().map(|(_, stream)| stream.names.to).chain(self.common.tools.outbox.stalled_peers())
    }
}
