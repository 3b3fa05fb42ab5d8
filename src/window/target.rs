//! The target's side of a window: it carries out requests, and queues those that wait for its lock.

use super::access::{Applier, CombineForeign, Context, Sides};
use super::control::{Controls, Lock};
use super::layouts::ReceivedLayouts;
use super::memory::Memory;
use super::outbox::Outbox;
use super::shape::{Shape, Walk};
use super::wire::{self, Command, Form, REPLY, Repetition, ReplyHead, RequestHead, Verdict, lock_of};
use crate::base::clock::Clock;
use crate::base::error::Status;
use crate::base::layout::Blocks;
use crate::base::span::Span;
use crate::base::storage::Storage;
use crate::link::region::HANDLE_BYTES;
use crate::link::{LARGEST_ONE_SIDED_FRAGMENT, Link};
use crate::transport::{Endpoint, Transport};
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use std::collections::VecDeque;
use zerocopy::IntoBytes;

/// What the targets of all windows share.
#[derive(Default)]
pub struct Tools {
    pub applier: Applier,
    pub layouts: ReceivedLayouts,
    pub outbox: Outbox,
}

enum Waiter {
    /// This rank itself.
    Own,
    /// A request that begins by taking the lock. Its origin sends no other until this one is answered.
    Request(Endpoint, RequestHead, Storage),
}

pub struct Target {
    memory: Memory,
    pub controls: Controls,
    /// Whether other processes map the memory.
    pub is_shared: bool,
    pub combine_foreign: CombineForeign,
    queue: VecDeque<(Lock, Waiter)>,
    /// Set when this rank's own place in the queue has been served.
    pub has_granted_itself: bool,
    /// For each origin's stream that is between two pieces, where it goes on. `None` is an operation that was refused.
    unfinished: HashMap<(Endpoint, u32), Option<Walk>>,
    /// How many empty regions are attached at each address. They overlap nothing.
    empty_regions: HashMap<usize, u32>,
}

/// Lowers a count that is kept only while it is above 0. Returns `false` if there is none.
pub fn take_one<Key: std::hash::Hash + Eq>(counts: &mut HashMap<Key, u32>, key: Key) -> bool {
    let Entry::Occupied(mut count) = counts.entry(key) else { return false };
    *count.get_mut() -= 1;
    if *count.get() == 0 {
        count.remove();
    }
    true
}

impl Target {
    pub fn new(memory: Memory, controls: Controls, is_shared: bool, combine_foreign: CombineForeign) -> Self {
        let (queue, has_granted_itself, unfinished, empty_regions) = Default::default();
        Self { memory, controls, is_shared, combine_foreign, queue, has_granted_itself, unfinished, empty_regions }
    }

    #[inline(always)]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline(always)]
    pub fn context(&self, slot: usize) -> Context<'_> {
        Context { shared: self.is_shared.then_some((&self.controls, slot)), combine_foreign: self.combine_foreign }
    }

    pub fn attach(&mut self, memory: Span) -> bool {
        if memory.len() == 0 {
            *self.empty_regions.entry(memory.start().addr()).or_default() += 1;
        }
        memory.len() == 0 || self.memory.attach(memory)
    }

    /// An operation that is still under way in that memory is refused from here on.
    pub fn detach(&mut self, transport: &mut Transport<impl Link, impl Clock>, address: usize) -> bool {
        if take_one(&mut self.empty_regions, address) {
            return true;
        }
        let Some(region) = self.memory.detach(address) else { return false };
        region.deregister(transport);
        self.unfinished.values_mut().for_each(|walk| _ = walk.take_if(|walk| !self.memory.holds(walk)));
        true
    }

    /// Gives `None` if the request is malformed.
    #[inline(always)]
    pub fn receive(
        &mut self,
        (transport, tools): (&mut Transport<impl Link, impl Clock>, &mut Tools),
        (from, head, commands): (Endpoint, RequestHead, Span),
    ) -> Option<()> {
        if let Some(lock) = lock_of(head.lock)
            && !self.controls.try_lock(self.controls.own, lock, false)
        {
            self.queue.push_back((lock, Waiter::Request(from, head, Storage::copy_of(commands))));
        } else {
            self.serve(transport, tools, (from, head, commands))?;
        }
        if !self.queue.is_empty() {
            self.grant(transport, tools, false);
        }
        Some(())
    }

    /// Takes the lock for this rank, or queues for it. Returns whether it has been taken.
    pub fn lock_for_itself(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        tools: &mut Tools,
        lock: Lock,
    ) -> bool {
        self.controls.try_lock(self.controls.own, lock, false) || {
            self.queue.push_back((lock, Waiter::Own));
            self.grant(transport, tools, false);
            std::mem::take(&mut self.has_granted_itself)
        }
    }

    /// Serves the queue in order, so that nobody starves. A lock may be asked for long after the call that named it,
    /// though, and the holders of a shared one may be waiting for that asker. So overdue shared requests pass.
    #[inline(never)]
    pub fn grant(&mut self, transport: &mut Transport<impl Link, impl Clock>, tools: &mut Tools, is_overdue: bool) {
        // The mark comes first, so that a release is either seen below or reported to us.
        self.controls.set_queued(true);
        loop {
            let shared = self.queue.iter().position(|(lock, _)| !is_overdue || *lock == Lock::Shared);
            let may_have_it = |&at: &usize| {
                self.queue.get(at).is_some_and(|(lock, _)| self.controls.try_lock(self.controls.own, *lock, true))
            };
            let Some(at) = [0].into_iter().chain(shared.filter(|&at| at > 0)).find(may_have_it) else { break };
            match self.queue.remove(at).expect("it was found").1 {
                Waiter::Own => self.has_granted_itself = true,
                Waiter::Request(from, head, commands) => {
                    if self.serve(transport, tools, (from, head, commands.span())).is_none() && !transport.is_lost(from)
                    {
                        transport.fail_peer(
                            from.index(),
                            &Status::Protocol.because("it sent a malformed request for a window"),
                        );
                    }
                }
            }
        }
        if self.queue.is_empty() {
            self.controls.set_queued(false);
        }
    }

    #[inline(always)]
    fn serve(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        tools: &mut Tools,
        (from, head, mut commands): (Endpoint, RequestHead, Span),
    ) -> Option<()> {
        let Tools { applier, layouts, outbox } = tools;
        let len = Some(size_of::<ReplyHead>() + usize::from(head.reply_len))
            .filter(|&len| len <= LARGEST_ONE_SIDED_FRAGMENT)?;
        // Registering needs the link, which is in use while the reply is written. So only a request's first command may ask.
        let (mut after_first, mut description) = (commands, None);
        if let Some(first) = wire::read::<Command>(&mut after_first).filter(|first| first.action().is_none()) {
            let (offset, Repetition { unit: len, .. }) = (first.offset as isize, wire::read(&mut after_first)?);
            let failure = |_| Verdict::Divided;
            let handle = self.memory.handle(transport, from, offset, len);
            let handle =
                handle.ok_or_else(|| self.memory.walk(offset, &Shape::Flat(len)).map_or(Verdict::OutOfRange, failure));
            (commands, description) = (after_first, Some(handle));
        }
        let mut outcome = None;
        outbox.send(transport, (from, REPLY, len), |room| {
            let mut results = room.skip(size_of::<ReplyHead>());
            outcome = (|| {
                let mut worst = Verdict::Done;
                if let Some(handle) = description {
                    worst = handle.err().unwrap_or(worst);
                    let bytes = handle.map_or([0; HANDLE_BYTES], |handle| handle.encode());
                    wire::take(&mut results, HANDLE_BYTES + 1)?.append_bytes(&bytes).append_bytes(worst.as_bytes());
                }
                while commands.len() > 0 {
                    worst = worst.max(self.execute(
                        (applier, layouts),
                        (from, head.stream),
                        &mut commands,
                        &mut results,
                    )?);
                }
                if let Some(lock) = lock_of(head.unlock) {
                    self.controls.unlock(self.controls.own, lock)?;
                }
                (results.len() == 0).then_some(worst)
            })();
            let verdict = outcome.unwrap_or(Verdict::OutOfRange);
            room.append_bytes(ReplyHead { stream: head.stream, verdict, zeros: [0; 3] }.as_bytes());
        });
        transport.counters.requests_served += 1;
        outcome.map(drop)
    }

    #[inline(always)]
    fn execute(
        &mut self,
        (applier, layouts): (&mut Applier, &mut ReceivedLayouts),
        stream: (Endpoint, u32),
        commands: &mut Span,
        results: &mut Span,
    ) -> Option<Verdict> {
        let command: Command = wire::read(commands)?;
        let (offset, len) = (command.offset as isize, command.len());
        let action = command.action().filter(|action| action.is_valid(len))?;
        let mut walk = match command.form {
            Form::Flat => self.memory.walk(offset, &Shape::Flat(len)),
            Form::Continued => self.unfinished.remove(&stream)?,
            form => {
                let Repetition { unit, count, stride } = wire::read(commands)?;
                let shape = match form {
                    Form::Strided if count == 1 => Shape::Flat(unit),
                    Form::Strided => Shape::Strided(Blocks { offset: 0, count, len: unit, stride }),
                    _ => Shape::Nested { layout: layouts.find(stream.0, form, unit)?, count, extent: stride },
                };
                self.memory.walk(offset, &shape)
            }
        };
        let source = &mut Walk::Flat(wire::take(commands, action.source_len(len))?);
        let room = wire::take(results, if action.fetches() { len + 1 } else { 0 })?;
        let verdict = walk.as_mut().map_or(Verdict::OutOfRange, |window| {
            let (sides, context) =
                (Sides { window, source, result: &mut Walk::Flat(room.take(len)) }, self.context(self.controls.own));
            if applier.apply(action, sides, len, context) { Verdict::Done } else { Verdict::Stuck }
        });
        if action.fetches() {
            room.skip(len).append_bytes(verdict.as_bytes());
        }
        if command.has_more() {
            self.unfinished.insert(stream, walk);
        }
        Some(verdict)
    }
}
