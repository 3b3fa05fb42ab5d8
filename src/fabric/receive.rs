//! Receiving: posting, peeking, claiming and cancelling, and multi-receive buffers.
//!
//! A multi-receive buffer is not posted to the engine, since a message's length decides its place. Its messages arrive
//! as unexpected ones, and each is then received into the next part of the buffer.

use super::abi::*;
use super::completions::{Failure, Ticket};
use super::memory::Memory;
use super::state::{Operation, Share, Side, Stage, State};
use super::tags::{Kind, data_of};
use crate::base::buffer::Buffer;
use crate::base::error::{Result, Status};
use crate::engine::Engine;
use crate::tagged::{Envelope, Id, Owner, Pattern, Report, Started, Tag};
use std::ffi::c_void;

pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;
/// Data is visible when its receive completes, whichever level is asked for.
const HARMLESS: u64 = FI_COMPLETION | FI_MORE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA;

/// What the application has asked for, beside its buffer.
#[derive(Clone, Copy)]
pub struct Wish {
    pub kind: Kind,
    pub from: fi_addr_t,
    /// With `FI_CLAIM`, or where the endpoint owns contexts, it must be NULL or a `fi_context`.
    pub context: *mut c_void,
    /// If this is `None`, the endpoint's flags apply.
    pub flags: Option<u64>,
}

#[inline(always)]
pub fn entry_of(ticket: &Ticket, tag: Tag, len: usize) -> fi_cq_tagged_entry {
    let (entry, data) = (ticket.entry(), data_of(tag));
    let flags = entry.flags | if data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
    fi_cq_tagged_entry { flags, len, data: data.unwrap_or(0).into(), tag: tag.0[0], ..entry }
}

fn failure_of(report: &Report) -> Failure {
    let overflow = if report.status == Status::Truncated { report.envelope.len - report.delivered } else { 0 };
    Failure { overflow, ..report.status.into() }
}

impl State {
    /// # Safety
    /// The context must be as `Wish` says.
    #[inline(always)]
    pub unsafe fn receive(&mut self, engine: &Engine, endpoint: usize, wish: Wish, memory: Memory) -> Outcome {
        let (own, capability) = (&self.endpoints[endpoint], wish.kind.capability());
        own.check(capability | FI_RECV)?;
        let is_tagged = capability == FI_TAGGED;
        let flags = wish.flags.unwrap_or(own.receive_flags & if is_tagged { FI_COMPLETION } else { RECEIVE_FLAGS });
        let ticket = own.ticket(Side::Receive, capability | FI_RECV, wish.context, flags);
        let is_directed = wish.from != FI_ADDR_UNSPEC && own.caps & FI_DIRECTED_RECV != 0;
        let from = if is_directed && flags & (FI_CLAIM | FI_PEEK) != FI_CLAIM {
            Some(self.vectors.find(own.vector, wish.from).map(|from| (from.peer, from.port))?)
        } else {
            None
        };
        let pattern = wish.kind.pattern(from, own.port);
        if own.owns_contexts && flags & FI_CLAIM == 0 && ticket.flags & FI_COMPLETION != 0 && !ticket.context.is_null()
        {
            // SAFETY: the caller's promise. `cancel` finds the operation by this.
            unsafe { ticket.context.cast::<usize>().write_unaligned(self.operations.vacant_key()) };
        }
        let operation = Operation { endpoint, ticket, memory, stage: Stage::Receiving(Id::NONE) };
        if flags & !HARMLESS == 0 && (is_tagged || own.unposted.is_empty()) {
            let operation = self.operations.insert(operation);
            self.post(engine, operation, pattern);
            Ok(())
        } else if is_tagged {
            // SAFETY: the caller's promise.
            unsafe { self.peek_or_claim(engine, operation, pattern, flags & !HARMLESS) }
        } else {
            self.queue_untagged(engine, operation, pattern, flags & !HARMLESS)
        }
    }

    #[inline(always)]
    fn post(&mut self, engine: &Engine, operation: usize, pattern: Pattern) {
        self.start_receive(
            engine,
            operation,
            #[inline(always)]
            |buffer, owner| engine.receive(pattern, buffer, owner),
        );
    }

    #[inline(always)]
    fn start_receive(&mut self, engine: &Engine, index: usize, start: impl FnOnce(Buffer, Owner) -> Result<Started>) {
        let operation = &mut self.operations[index];
        let owner = self.endpoints[operation.endpoint].owner(index);
        self.receiver = owner.user;
        // SAFETY: the operation keeps the memory until the receive has ended.
        match start(unsafe { operation.memory.buffer() }, owner) {
            Ok(Started::Pending(id)) => {
                if let Stage::Receiving(known) = &mut operation.stage {
                    *known = id;
                }
            }
            Ok(Started::Ended(report)) => self.end_receive_apart(engine, index, &report),
            Err(error) => {
                self.end_receive_apart(engine, index, &Report { status: error.status(), ..Report::default() })
            }
        }
    }

    #[inline(always)]
    pub fn end_receive(&mut self, engine: &Engine, operation: usize, report: &Report) {
        match self.operations.get(operation) {
            Some(&Operation { stage: Stage::Receiving(_), ticket, .. }) if report.status == Status::Ok => {
                self.operations.remove(operation);
                self.completions.succeed(&ticket, entry_of(&ticket, report.envelope.tag, report.delivered));
            }
            _ => self.end_receive_apart(engine, operation, report),
        }
    }

    #[inline(never)]
    pub fn end_receive_apart(&mut self, engine: &Engine, index: usize, report: &Report) {
        let (operation, Envelope { tag, peer, .. }) = (&mut self.operations[index], report.envelope);
        let has_finalized = || engine.loss_of(peer).is_some_and(|loss| loss.is_orderly_loss());
        if report.status == Status::PeerLost && tag == Tag::default() && has_finalized() {
            // No message can come from a peer that has closed, but that is no error: the receive waits to be cancelled.
            operation.stage = Stage::Receiving(Id::NONE);
            return;
        }
        let (mut ticket, mut entry) = (operation.ticket, entry_of(&operation.ticket, tag, report.delivered));
        let mut buffer = None;
        if let Stage::Filling(whole) = operation.stage {
            (entry.buf, buffer) = (operation.span().start().cast(), Some(whole));
            let share = self.share(whole);
            share.unfinished -= 1;
            if let Share { unfinished: 0, was_cancelled: Some(false), .. } = share {
                self.operations.remove(whole);
                (entry.flags, ticket.flags, buffer) = (entry.flags | FI_MULTI_RECV, ticket.flags | FI_COMPLETION, None);
            }
        }
        self.operations.remove(index);
        match report.status {
            Status::Ok => self.completions.succeed(&ticket, entry),
            _ => self.completions.fail(&ticket, entry, failure_of(report)),
        }
        buffer.into_iter().for_each(|whole| self.release_if_unused(whole));
    }

    /// # Safety
    /// With `FI_CLAIM`, the context must be NULL or a `fi_context`.
    #[inline(never)]
    unsafe fn peek_or_claim(&mut self, engine: &Engine, operation: Operation, pattern: Pattern, flags: u64) -> Outcome {
        let [peeks, claims, discards] = [FI_PEEK, FI_CLAIM, FI_DISCARD].map(|flag| flags & flag != 0);
        let is_known = flags & !(FI_PEEK | FI_CLAIM | FI_DISCARD) == 0;
        require(is_known && (peeks || claims) && !(peeks && claims && discards), FI_EBADFLAGS)?;
        let (ticket, claim) = (operation.ticket, operation.ticket.context.cast::<[u64; 4]>());
        require(!claims || !claim.is_null(), FI_EINVAL)?;
        let (id, tag, len) = if peeks {
            let probe = || engine.probe(&pattern, claims || discards);
            let Some((Envelope { tag, len, .. }, id)) = probe().or_else(|| {
                self.poll(engine);
                probe()
            }) else {
                let entry = fi_cq_tagged_entry { tag: pattern.tag().0[0], ..ticket.entry() };
                self.completions.fail(&ticket.uncounted(), entry, Failure { errno: FI_ENOMSG, ..Status::Ok.into() });
                return Ok(());
            };
            (id, tag, len)
        } else {
            // SAFETY: the caller's promise. The engine checks the id.
            let [id, low, high, len] = unsafe { claim.read_unaligned() };
            (Id(id), Tag([low, high]), len as usize)
        };
        if peeks && claims {
            // SAFETY: the caller's promise.
            unsafe { claim.write_unaligned([id.0, tag.0[0], tag.0[1], len as u64]) };
        } else if !peeks || discards {
            let dropped = Operation {
                ticket: Ticket::SILENT,
                memory: Memory::EMPTY,
                stage: Stage::Receiving(Id::NONE),
                ..operation
            };
            let index = self.operations.insert(if discards { dropped } else { operation });
            self.start_receive(engine, index, |buffer, owner| engine.receive_claimed(id, buffer, owner));
        }
        if peeks || discards {
            let ticket = Ticket { flags: ticket.flags | FI_COMPLETION, ..ticket.uncounted() };
            self.completions.succeed(&ticket, entry_of(&ticket, tag, len));
        }
        Ok(())
    }

    #[inline(never)]
    fn queue_untagged(&mut self, engine: &Engine, mut operation: Operation, pattern: Pattern, flags: u64) -> Outcome {
        let (endpoint, own) = (operation.endpoint, &mut self.endpoints[operation.endpoint]);
        require(flags & !FI_MULTI_RECV == 0, FI_EBADFLAGS)?;
        if flags != 0 {
            require(matches!(operation.memory, Memory::Flat(_)), FI_EINVAL)?;
            let least = own.min_multi_recv.max(1);
            operation.stage = Stage::Sharing(Share { is_untouched: true, least, unfinished: 0, was_cancelled: None });
        }
        own.unposted.push_back((self.operations.insert(operation), pattern));
        self.serve_unposted(engine, endpoint);
        Ok(())
    }

    fn share(&mut self, operation: usize) -> &mut Share {
        let Stage::Sharing(share) = &mut self.operations[operation].stage else { unreachable!("it is a buffer") };
        share
    }

    /// Gives the untagged messages that are waiting to the receives that the engine does not have, in their order.
    pub fn serve_unposted(&mut self, engine: &Engine, endpoint: usize) {
        let mut at = 0;
        while let Some(&(operation, pattern)) = self.endpoints[endpoint].unposted.get(at) {
            let is_plain = matches!(self.operations[operation].stage, Stage::Receiving(_));
            let found = engine.probe(&pattern, false);
            if is_plain && (at == 0 || found.is_some()) {
                self.endpoints[endpoint].unposted.remove(at);
                self.post(engine, operation, pattern);
            } else if let Some((envelope, _)) = found {
                self.fill(engine, at, operation, pattern, envelope.len);
            } else if pattern.source().is_some() {
                at += 1;
            } else {
                return;
            }
        }
    }

    /// Receives the oldest matching message into a buffer. If it does not fit a buffer in use, it is left for the next.
    fn fill(&mut self, engine: &Engine, at: usize, whole: usize, pattern: Pattern, len: usize) {
        let (&Operation { endpoint, ticket, .. }, room) = (&self.operations[whole], self.operations[whole].span());
        let share = self.share(whole);
        let is_taken = std::mem::take(&mut share.is_untouched) || len <= room.len();
        share.unfinished += usize::from(is_taken);
        if room.skip(len).len() < share.least {
            share.was_cancelled = Some(false);
            self.endpoints[endpoint].unposted.remove(at);
        }
        if is_taken {
            self.operations[whole].memory = Memory::Flat(room.skip(len));
            let part =
                Operation { endpoint, ticket, memory: Memory::Flat(room.take(len)), stage: Stage::Filling(whole) };
            let part = self.operations.insert(part);
            self.post(engine, part, pattern);
        } else {
            self.release_if_unused(whole);
        }
    }

    /// Gives a buffer back with an entry of its own, once it takes no more messages and all in it have completed.
    fn release_if_unused(&mut self, whole: usize) {
        let Share { unfinished: 0, was_cancelled: Some(was_cancelled), .. } = *self.share(whole) else { return };
        let ticket = self.retire(whole);
        let (ticket, status) = match was_cancelled {
            true => (Ticket { flags: ticket.flags | FI_MULTI_RECV, ..ticket }, Status::Cancelled),
            false => (Ticket { flags: FI_MULTI_RECV | FI_COMPLETION, ..ticket.uncounted() }, Status::Ok),
        };
        self.completions.end(&ticket, status);
    }

    /// Cancels one receive with this context, if no message has matched it. Anything else completes as it would have.
    ///
    /// # Safety
    /// Where the endpoint owns contexts, this must be NULL or a `fi_context`.
    pub unsafe fn cancel(&mut self, engine: &Engine, endpoint: usize, context: *mut c_void) {
        let is_it = |operation: &Operation| {
            (operation.endpoint, operation.ticket.context) == (endpoint, context)
                && matches!(operation.stage, Stage::Receiving(_) | Stage::Sharing(Share { was_cancelled: None, .. }))
        };
        let has_hint = self.endpoints[endpoint].owns_contexts && !context.is_null();
        // SAFETY: the caller's promise.
        let hint = has_hint.then(|| unsafe { context.cast::<usize>().read_unaligned() });
        let found = hint.filter(|&hint| self.operations.get(hint).is_some_and(is_it));
        let search = || self.operations.iter().find(|(_, operation)| is_it(operation)).map(|(index, _)| index);
        let Some(operation) = found.or_else(search) else { return };
        self.endpoints[endpoint].unposted.retain(|&(other, _)| other != operation);
        match &mut self.operations[operation].stage {
            Stage::Sharing(share) => {
                share.was_cancelled = Some(true);
                self.release_if_unused(operation);
            }
            Stage::Receiving(Id::NONE) => {
                let ticket = self.retire(operation);
                self.completions.end(&ticket, Status::Cancelled);
            }
            // The engine does not know a receive that has just ended, and the poll then reports that end.
            &mut Stage::Receiving(id) => _ = engine.cancel(id),
            _ => {}
        }
        self.serve_unposted(engine, endpoint);
        self.poll_thoroughly(engine);
    }
}
