//! The host's side of receiving: posting, probing and cancelling, and what follows a match.

use super::credit::Pool;
use super::tag::{Envelope, Pattern, Tag};
use super::unexpected::{Arrival, Body};
use super::wire::{HEADED, Note, Terms};
use super::{Id, Kind, Owner, Report, Started, Tagged};
use crate::base::buffer::Buffer;
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::Link;
use crate::link::region::RegionHandle;
use crate::transport::{Action, Completion, Counters, Endpoint, Request, Transport, User};

#[derive(Clone, Copy)]
pub enum Stage {
    Posted,
    /// The receive is matched. `missing` counts the bytes that the sender has yet to push. While a get is reading the
    /// data instead, `pulled` is the send's id.
    Filling {
        envelope: Envelope,
        missing: usize,
        pulled: Id,
    },
    Ended(Report),
}

pub struct Receive {
    pub pattern: Pattern,
    pub order: u64,
    pub buffer: Buffer,
    pub owner: Owner,
    pub stage: Stage,
}

impl Receive {
    pub fn ended(user: User, order: u64, report: Report) -> Self {
        let (pattern, owner) = (Pattern::new(report.envelope.tag, 0, 0, None), Owner::silent(user));
        Self { pattern, order, buffer: Buffer::EMPTY, owner, stage: Stage::Ended(report) }
    }
}

impl Report {
    #[inline(always)]
    pub fn of_receive(envelope: Envelope, capacity: usize) -> Self {
        let status = if envelope.len > capacity { Status::Truncated } else { Status::Ok };
        Self { envelope, delivered: envelope.len.min(capacity), status }
    }
}

impl Tagged {
    pub fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    #[inline(always)]
    pub fn has_one_receive(&self) -> bool {
        self.receives.len() == 1
    }

    /// The source of each unfinished receive that names one or has been matched.
    pub fn awaited_sources(&self) -> impl Iterator<Item = Endpoint> {
        self.receives.iter().take_while(|_| self.has_receives()).filter_map(|(_, receive)| match receive.stage {
            Stage::Posted => receive.pattern.source(),
            Stage::Filling { envelope, .. } => Some(envelope.peer),
            Stage::Ended(_) => None,
        })
    }

    /// The buffer is the engine's until the receive has ended.
    #[inline(always)]
    pub fn receive(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        pattern: Pattern,
        buffer: Buffer,
        owner: Owner,
    ) -> Result<Started> {
        if !self.unexpected.is_empty()
            && let Some(entry) = self.unexpected.find(&{ pattern })
        {
            self.unexpected.claim(entry);
            return Ok(self.receive_arrival(transport, entry, buffer, owner));
        } else if let Some(source) = pattern.source() {
            transport.check_endpoint(source)?;
            transport.repeat_loss(source);
        }
        let order = self.take_order();
        let (entry, new) = self.receives.occupy(|| Receive::ended(User::ENGINE, 0, Report::default()));
        (new.pattern, new.order, new.buffer, new.stage) = (pattern, order, buffer, Stage::Posted);
        // The owner is copied field by field, because one wide load of several recent stores would stall.
        (new.owner.user, new.owner.notify, new.owner.is_on_device) = (owner.user, owner.notify, owner.is_on_device);
        self.staging.requests += usize::from(owner.is_on_device);
        self.posted.insert(entry);
        Ok(Started::Pending(Id::new(Kind::Receive, entry, order as u32)))
    }

    /// Whether both queues are empty, so that the next matching message would go to a receive that was posted now.
    #[inline(always)]
    pub fn has_no_rival(&self) -> bool {
        self.posted.is_empty() && self.unexpected.is_empty()
    }

    /// Finds the oldest matching message. With `claims`, as for MPI_Mprobe, only `receive_claimed` can then receive it.
    pub fn probe(&mut self, pattern: &Pattern, claims: bool) -> Option<(Envelope, Id)> {
        let entry = self.unexpected.find(pattern)?;
        if claims {
            self.unexpected.claim(entry);
        }
        let arrival = &self.unexpected.arrivals[entry];
        Some((arrival.envelope(), Id::new(Kind::Arrival, entry, arrival.serial)))
    }

    /// Whether one of the `count` newest unexpected messages has such a tag. Unlike a probe, it builds no index.
    pub fn is_among_the_newest(&self, count: usize, is_wanted: impl Fn(Tag) -> bool) -> bool {
        self.unexpected.tags_from_the_newest().take(count).any(is_wanted)
    }

    pub fn receive_claimed(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        message: Id,
        buffer: Buffer,
        owner: Owner,
    ) -> Result<Started> {
        let unknown =
            || Status::Invalid.because("the message is not one that a probe has claimed, or has been received");
        self.find_arrival(message).filter(|arrival| arrival.is_claimed).ok_or_else(unknown)?;
        Ok(self.receive_arrival(transport, message.entry(), buffer, owner))
    }

    /// Drops the unexpected messages that match, and lets their senders complete.
    pub fn discard(&mut self, transport: &mut Transport<impl Link, impl Clock>, pattern: &Pattern) {
        while let Some(entry) = self.unexpected.find(pattern) {
            self.drop_arrival(transport, entry);
        }
    }

    /// Drops the messages that match and have no receive, claimed ones too, and later ones until `accept`. A send fails if
    /// it was waiting for the match or for a receipt. All patterns that are ever refused must have one shape.
    pub fn refuse(&mut self, transport: &mut Transport<impl Link, impl Clock>, pattern: &Pattern) {
        self.refusals.insert(pattern);
        let held = self.unexpected.arrivals.iter().filter(|(_, arrival)| pattern.matches(arrival.tag, arrival.source));
        Vec::from_iter(held.map(|(entry, _)| entry)).into_iter().for_each(|entry| self.turn_away(transport, entry));
    }

    pub fn accept(&mut self, pattern: &Pattern) {
        self.refusals.remove(pattern);
    }

    #[cold]
    pub(super) fn turn_away(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize) {
        if let Arrival { source, serial, body: Body::Long(Terms { send, .. }, _), .. } = self.unexpected.arrivals[entry]
        {
            if send != Id::NONE {
                transport.send_note(source, HEADED, Note::Refused(send).words());
            }
            let id = Id::new(Kind::Arrival, entry, serial);
            if let Some(flow) = self.known_flow(source).filter(|flow| flow.incoming.target == id) {
                flow.receipt = flow.receipt.and(Some(false));
            }
        }
        self.drop_arrival(transport, entry);
    }

    fn drop_arrival(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize) {
        if !self.unexpected.arrivals[entry].is_claimed {
            self.unexpected.claim(entry);
        }
        if let Started::Pending(id) = self.receive_arrival(transport, entry, Buffer::EMPTY, Owner::silent(User::ENGINE))
        {
            self.receives.remove(id.entry());
        }
    }

    #[inline(never)]
    #[allow(unsafe_code)]
    fn receive_arrival(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        buffer: Buffer,
        owner: Owner,
    ) -> Started {
        let arrival = self.unexpected.arrivals.remove(entry);
        let envelope = arrival.envelope();
        let (terms, held, cost) = match arrival.body {
            Body::Long(terms, held) => (terms, held, terms.cost()),
            Body::Tiny(_, bytes) if owner.is_on_device => (Terms::whole(envelope.len), bytes[..envelope.len].into(), 0),
            Body::Tiny(_, bytes) => {
                // SAFETY: unpacking only reads the span, and does not keep it.
                buffer.unpack(unsafe { Span::of(&bytes[..envelope.len]) });
                return Started::Ended(Report::of_receive(envelope, buffer.len()));
            }
        };
        self.staging.requests += usize::from(owner.is_on_device);
        let (order, pattern) = (self.take_order(), Pattern::new(envelope.tag, 0, 0, Some(envelope.peer)));
        let silent = Owner { notify: None, ..owner };
        let receive = self.receives.insert(Receive { pattern, order, buffer, owner: silent, stage: Stage::Posted });
        let id = Id::new(Kind::Receive, receive, order as u32);
        transport.counters.unexpected_bytes -= cost as u64;
        if terms.is_starved {
            self.overdraft.note_served();
        }
        // A peer that was failed but sends on gets a new flow, which knows nothing of what was held before.
        match self.known_flow(envelope.peer).filter(|flow| flow.share.held >= cost) {
            Some(flow) => {
                flow.share.held -= cost;
                let (old_id, mut announced) = (Id::new(Kind::Arrival, entry, arrival.serial), held.len());
                if flow.incoming.target == old_id {
                    (flow.incoming.target, announced) = (id, announced + flow.incoming.left);
                }
                if announced < cost {
                    flow.matched.insert(old_id, id);
                }
                self.release(transport, envelope.peer, cost);
            }
            None => self.pool.take_back(cost),
        }
        // SAFETY: `start_filling` copies these bytes before it returns, and keeps no span of them.
        self.start_filling(transport, receive, envelope, terms, unsafe { Span::of(&held) });
        if let Stage::Ended(report) = self.receives[receive].stage {
            self.receives.remove(receive);
            return Started::Ended(report);
        }
        self.receives[receive].owner = owner;
        transport.repeat_loss(envelope.peer);
        Started::Pending(id)
    }

    /// Frees the credit of data that has been delivered, and sends the peer a grant once enough has gathered.
    #[inline(always)]
    pub fn release(&mut self, transport: &mut Transport<impl Link, impl Clock>, peer: Endpoint, cost: usize) {
        if cost > 0 && Pool::release(&mut self.flow(peer).share, cost) {
            self.grant(transport, peer);
        }
    }

    #[inline(never)]
    fn grant(&mut self, transport: &mut Transport<impl Link, impl Clock>, peer: Endpoint) {
        if let Some(flow) = &mut self.flows[peer.index()]
            && let bytes @ 1.. = self.pool.settle(&mut flow.share)
        {
            transport.send_note(peer, HEADED, Note::Grant(bytes).words());
        }
    }

    /// Starts a matched receive, and asks for the rest of its message. `held` is what has arrived: the registration
    /// handle, if there is one, and then the first data.
    pub(super) fn start_filling(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        envelope: Envelope,
        terms: Terms,
        held: Span,
    ) {
        let Receive { buffer, owner, .. } = self.receives[entry];
        let (first, unasked, send) = (held.skip(terms.handle_bytes()), terms.unasked as usize, terms.send);
        let rest = buffer.take(envelope.len).skip(unasked);
        let get = |(region, local): (RegionHandle, Span)| Request {
            action: Action::Get,
            local,
            local_region: None,
            address: region.base.wrapping_add(unasked as u64),
            region,
            ordered: false,
            completion: Completion { user: User::for_news(entry), callback: None },
        };
        let region = held.read().filter(|_| terms.has_handle && rest.len() > 0);
        let get = region.and_then(|bytes| RegionHandle::decode(&bytes).ok()).zip(rest.flat()).map(get);
        let is_on_device = owner.is_on_device;
        if is_on_device {
            self.stage_receive(entry, unasked, send);
        }
        // The answer is sent before the first data is copied, so that it travels during the copy.
        let is_pulled = get.is_some_and(|get| match is_on_device || terms.is_on_device {
            true => self.pull_by_adapter(transport, (entry, envelope.peer), unasked, get),
            false if envelope.peer.is_remote() && !transport.link.is_worth_pinning(get.local) => false,
            false => transport.submit(envelope.peer, get).is_ok(),
        });
        let (missing, pulled) = (unasked - first.len(), if is_pulled { send } else { Id::NONE });
        self.receives[entry].stage = Stage::Filling { envelope, missing, pulled };
        if !is_pulled && rest.len() > 0 {
            self.clear(transport, entry, send, unasked);
        } else if !is_pulled && send != Id::NONE {
            transport.send_note(envelope.peer, HEADED, Note::Done(send).words());
        }
        self.fill(&mut transport.counters, entry, 0, first);
        self.end_if_full(entry);
    }

    /// Asks for a filling receive's message to be pushed, from `offset` on.
    #[inline(always)]
    fn clear(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize, send: Id, offset: usize) {
        let Receive { buffer, order, owner, stage: Stage::Filling { envelope, missing, .. }, .. } =
            &mut self.receives[entry]
        else {
            unreachable!("it is filling")
        };
        let (receive, until) = (Id::new(Kind::Receive, entry, *order as u32), buffer.len().min(envelope.len));
        *missing += until - offset;
        if owner.is_on_device {
            return self.clear_staged(entry, until);
        }
        transport.send_note(envelope.peer, HEADED, Note::Clear { send, receive, until, is_last: true }.words());
    }

    /// Puts a part of its message in a receive's buffer, as far as that goes.
    #[inline(always)]
    pub(super) fn fill(&mut self, counters: &mut Counters, entry: usize, offset: usize, data: Span) {
        let Receive { buffer, owner, .. } = &self.receives[entry];
        if owner.is_on_device {
            return self.take_staged(counters, entry, data);
        }
        buffer.skip(offset).unpack(data);
    }

    /// Handles the completion of a receive's get.
    pub(super) fn take_pulled(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        status: Status,
    ) {
        let Stage::Filling { envelope, pulled, .. } = &mut self.receives[entry].stage else {
            unreachable!("a receive outlasts its get")
        };
        let (envelope, send) = (*envelope, std::mem::replace(pulled, Id::NONE));
        let is_forsaken = self.receives[entry].owner.user == User::ENGINE;
        if let Some(offset) = self.end_pull(transport, entry, status).filter(|_| !is_forsaken) {
            self.clear(transport, entry, send, offset);
            return transport.repeat_loss(envelope.peer);
        }
        transport.send_note(envelope.peer, HEADED, Note::Done(send).words());
        match status {
            _ if is_forsaken => self.receives.remove(entry),
            Status::Ok => self.end_if_full(entry),
            _ => self.end_receive(entry, Report { envelope, delivered: 0, status }),
        }
        // `lose` skips a receive whose get has not ended, so a loss must be announced again.
        transport.repeat_loss(envelope.peer);
    }

    pub(super) fn end_if_full(&mut self, entry: usize) {
        let Receive { stage: Stage::Filling { envelope, missing: 0, pulled: Id::NONE }, buffer, owner, .. } =
            self.receives[entry]
        else {
            return;
        };
        match if owner.is_on_device { self.staged_status(entry) } else { Some(Status::Ok) } {
            Some(Status::Ok) => self.end_receive(entry, Report::of_receive(envelope, buffer.len())),
            Some(status) => self.end_receive(entry, Report { envelope, delivered: 0, status }),
            None => {}
        }
    }

    /// Ends a receive, which must already have been taken out of the posted queue.
    #[inline(always)]
    pub(super) fn end_receive(&mut self, entry: usize, report: Report) {
        if self.receives[entry].owner.is_on_device {
            self.unstage_receive(entry);
        }
        let receive = &mut self.receives[entry];
        // The report is copied field by field, because copying a struct that has just been written stalls.
        let Report { envelope: Envelope { tag: Tag([low, high]), peer, len }, delivered, status } = report;
        let report = || Report { envelope: Envelope { tag: Tag([low, high]), peer, len }, delivered, status };
        match receive.owner.notify {
            None => receive.stage = Stage::Ended(report()),
            Some(notify) => {
                self.notifications.extend(std::iter::once_with(|| (receive.owner.user, notify, report())));
                self.receives.remove(entry);
            }
        }
    }

    #[inline(always)]
    pub(super) fn find_receive(&mut self, id: Id) -> Option<&mut Receive> {
        self.receives
            .get_mut(id.entry())
            .filter(|receive| Id::new(Kind::Receive, id.entry(), receive.order as u32) == id)
    }

    pub(super) fn find_arrival(&mut self, id: Id) -> Option<&mut Arrival> {
        let arrival = self.unexpected.arrivals.get_mut(id.entry());
        arrival.filter(|arrival| Id::new(Kind::Arrival, id.entry(), arrival.serial) == id)
    }
}
