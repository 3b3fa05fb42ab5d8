//! Taking in a peer's fragments. Nothing in them is trusted.

use super::credit::Standing;
use super::receive::{Receive, Stage};
use super::tag::{Envelope, Tag};
use super::unexpected::{Arrival, Body};
use super::wire::{BARE, HEADED, LARGEST_TINY, Note, Terms, read_begin, read_note, read_whole};
use super::{Id, Incoming, Kind, Notify, Report, Tagged};
use crate::base::buffer::Buffer;
use crate::base::clock::Clock;
use crate::base::error::Status;
use crate::base::span::Span;
use crate::link::Link;
use crate::transport::{Counters, Endpoint, Transport, User};

/// The credit that a message in one fragment takes. A tiny one takes none, as it fits its entry in the unexpected
/// queue.
#[inline(always)]
pub fn cost_of_whole(len: usize) -> usize {
    if len > LARGEST_TINY { len } else { 0 }
}

impl Tagged {
    #[inline(always)]
    pub fn arrive(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        link_tag: u16,
        bytes: Span,
    ) {
        self.arrive_for(None, transport, from, link_tag, bytes);
    }

    /// As `arrive`. If that ends a receive of this user's at once, its notification is returned and not queued.
    #[inline(always)]
    pub fn arrive_for(
        &mut self,
        user: Option<User>,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        link_tag: u16,
        bytes: Span,
    ) -> Option<(Notify, Report)> {
        let Some((tag, data)) = (link_tag == HEADED).then(|| read_whole(bytes)).flatten() else {
            self.arrive_in_general(transport, from, link_tag, bytes);
            return None;
        };
        match self.posted.take_match(&self.receives, tag, from) {
            Some(entry) if self.receives[entry].owner.is_on_device => {
                self.stage_whole(transport, entry, from, tag, data)
            }
            Some(entry) => {
                let (envelope, Receive { buffer, owner, .. }) =
                    (Envelope { tag, peer: from, len: data.len() }, &self.receives[entry]);
                let (buffer, notify) = (*buffer, owner.notify.filter(|_| Some(owner.user) == user));
                if let Some(notify) = notify {
                    self.receives.remove(entry);
                    return Some((notify, self.deliver_whole(transport, envelope, data, buffer)));
                }
                let report = self.deliver_whole(transport, envelope, data, buffer);
                self.end_receive(entry, report);
            }
            None => self.hold_whole(transport, from, tag, data),
        }
        None
    }

    /// Copies a message that came in one fragment to the buffer that it has matched.
    #[inline(always)]
    pub fn deliver_whole(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        envelope: Envelope,
        data: Span,
        buffer: Buffer,
    ) -> Report {
        buffer.unpack(data);
        self.release(transport, envelope.peer, cost_of_whole(data.len()));
        Report::of_receive(envelope, buffer.len())
    }

    #[inline(never)]
    fn stage_whole(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        peer: Endpoint,
        tag: Tag,
        data: Span,
    ) {
        self.start_filling(transport, entry, Envelope { tag, peer, len: data.len() }, Terms::whole(data.len()), data);
        self.release(transport, peer, cost_of_whole(data.len()));
    }

    #[inline(never)]
    fn hold_whole(&mut self, transport: &mut Transport<impl Link, impl Clock>, from: Endpoint, tag: Tag, data: Span) {
        if self.refusals.cover(tag, from) {
            self.release(transport, from, cost_of_whole(data.len()));
        } else if data.len() > LARGEST_TINY {
            self.hold(transport, from, tag, Terms::whole(data.len()), data);
        } else {
            let (mut bytes, serial) = ([0; LARGEST_TINY], self.take_order() as u32);
            data.copy_to(&mut bytes[..data.len()]);
            self.unexpected.insert(tag, from, Body::Tiny(data.len() as u8, bytes), serial);
            transport.counters.unexpected_messages += 1;
        }
    }

    fn hold(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        tag: Tag,
        terms: Terms,
        first: Span,
    ) -> Id {
        let (mut held, serial) = (Vec::with_capacity(terms.cost()), self.take_order() as u32);
        first.push_onto(&mut held);
        self.flow(from).share.held += terms.cost();
        self.overdraft.starved += usize::from(terms.is_starved);
        transport.counters.unexpected_messages += 1;
        transport.counters.unexpected_bytes += terms.cost() as u64;
        Id::new(Kind::Arrival, self.unexpected.insert(tag, from, Body::Long(terms, held), serial), serial)
    }

    #[inline(never)]
    fn arrive_in_general(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        link_tag: u16,
        bytes: Span,
    ) {
        let makes_sense = if link_tag == BARE {
            let is_expected = self.take_data(&mut transport.counters, from, bytes);
            if is_expected && transport.streams_to(from) {
                self.take_stream(transport, from);
            }
            is_expected
        } else if let Some((tag, terms, wants_receipt, first)) = read_begin(bytes) {
            self.take_begin(transport, from, tag, (terms, wants_receipt), first)
        } else {
            read_note(bytes).is_some_and(|note| self.take_note(transport, from, note))
        };
        if !makes_sense {
            transport
                .fail_peer(from.index(), &Status::Protocol.because("it sent a malformed or unexpected tagged message"));
        } else if let Some(flow) = self.known_flow(from)
            && let Some(is_accepted) = flow.receipt.take_if(|_| flow.incoming.left == 0)
        {
            transport.send_note(from, HEADED, Note::Receipt(is_accepted).words());
        }
    }

    fn take_begin(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        tag: Tag,
        (terms, wants_receipt): (Terms, bool),
        first: Span,
    ) -> bool {
        if self.flow(from).incoming.left > 0 {
            return false;
        }
        let mut is_refused = false;
        let target = match self.posted.take_match(&self.receives, tag, from) {
            Some(entry) => {
                let id = Id::new(Kind::Receive, entry, self.receives[entry].order as u32);
                self.start_filling(transport, entry, Envelope { tag, peer: from, len: terms.len }, terms, first);
                self.release(transport, from, terms.cost());
                id
            }
            None => {
                is_refused = self.refusals.cover(tag, from);
                self.hold(transport, from, tag, terms, first)
            }
        };
        let (offset, left) = (first.len() - terms.handle_bytes(), terms.cost() - first.len());
        let flow = self.flow(from);
        (flow.incoming, flow.receipt) = (Incoming { target, offset, left }, wants_receipt.then_some(true));
        if is_refused {
            self.turn_away(transport, target.entry());
        }
        true
    }

    fn take_data(&mut self, counters: &mut Counters, from: Endpoint, data: Span) -> bool {
        let incoming = &mut self.flow(from).incoming;
        let Incoming { target, offset, left } = *incoming;
        if data.len() > left {
            return false;
        }
        *incoming = Incoming { target, offset: offset + data.len(), left: left - data.len() };
        if let Some(receive) = self.find_receive(target) {
            if let Stage::Filling { missing, .. } = &mut receive.stage {
                *missing -= data.len();
                self.fill(counters, target.entry(), offset, data);
                self.end_if_full(target.entry());
            }
        } else if let Some(Body::Long(_, held)) = self.find_arrival(target).map(|arrival| &mut arrival.body) {
            data.push_onto(held);
        }
        true
    }

    /// Has the link put the data that follows the fragment in hand straight into its receive's buffer.
    #[inline(never)]
    fn take_stream(&mut self, transport: &mut Transport<impl Link, impl Clock>, from: Endpoint) {
        let Incoming { target, offset, left } = self.flow(from).incoming;
        if let Some(Receive { buffer: Buffer::Flat(buffer), owner, stage: Stage::Filling { missing, .. }, .. }) =
            self.find_receive(target)
            && !owner.is_on_device
        {
            let count = transport.link.receive_stream(from.index(), buffer.skip(offset).take(left));
            *missing -= count;
            transport.counters.count_received(0, count);
            self.flow(from).incoming = Incoming { target, offset: offset + count, left: left - count };
            self.end_if_full(target.entry());
        }
    }

    fn take_note(&mut self, transport: &mut Transport<impl Link, impl Clock>, from: Endpoint, note: Note) -> bool {
        match note {
            Note::Clear { send, receive, until, is_last } => {
                return self.take_answer(transport, from, send, Some((receive, until, is_last)));
            }
            Note::Done(send) => return self.take_answer(transport, from, send, None),
            Note::Resume { receive, offset, len, wants_receipt } => {
                self.flow(from).receipt = wants_receipt.then_some(true);
                return self.take_resume(from, receive, offset, len);
            }
            Note::Receipt(is_accepted) => return self.take_receipt(transport, from, is_accepted),
            Note::Refused(send) => self
                .find_send(send)
                .filter(|send| send.message.to == from)
                .into_iter()
                .for_each(|send| send.was_refused = true),
            Note::Ask(wanted) => {
                self.flow(from);
                let share = &mut self.flows[from.index()].as_mut().expect("it is open").share;
                transport.send_note(from, HEADED, Note::Answer(self.pool.answer(share, wanted)).words());
            }
            Note::Answer(bytes) => {
                let flow = self.flow(from);
                flow.credit = flow.credit.saturating_add(bytes.unwrap_or(0));
                flow.standing = if bytes.is_some() { Standing::MayAsk } else { Standing::Refused };
            }
            Note::Grant(bytes) => {
                let flow = self.flow(from);
                flow.credit = flow.credit.saturating_add(bytes);
                flow.note_receiving();
            }
        }
        true
    }

    fn take_resume(&mut self, from: Endpoint, named: Id, offset: usize, len: usize) -> bool {
        let matched = self.flow(from).matched.get(&named).copied();
        let target = matched.unwrap_or(named);
        let fits = match self.find_receive(target).map(|receive| (receive.stage, receive.buffer.len())) {
            Some((Stage::Filling { envelope, missing, .. }, capacity)) => {
                // If the data was asked for before the match, all of it comes, even if the buffer is shorter.
                let end = if matched.is_some() { envelope.len } else { envelope.len.min(capacity) };
                if matched.is_some() && len == missing {
                    self.flow(from).matched.remove(&named);
                }
                envelope.peer == from && len <= missing && end.checked_sub(missing) == Some(offset)
            }
            Some((Stage::Posted, _)) => false,
            _ => match self.find_arrival(target) {
                Some(Arrival { source, body: Body::Long(terms, held), .. }) => {
                    *source == from && offset == held.len() && len <= terms.cost() - offset
                }
                Some(_) => false,
                // The receive has failed or been given up.
                None => {
                    self.flow(from).matched.remove(&named);
                    offset.checked_add(len).is_some()
                }
            },
        };
        let incoming = &mut self.flow(from).incoming;
        let makes_sense = fits && incoming.left == 0;
        if makes_sense {
            *incoming = Incoming { target, offset, left: len };
        }
        makes_sense
    }
}
