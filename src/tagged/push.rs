//! Moving a peer's waiting sends: the first fragment of each, in order, and the data that receivers have asked for.

use super::credit::Standing;
use super::limits::{Protocol, Traffic};
use super::send::{Message, Send, count};
use super::wire::{BARE, BEGIN_BYTES, HEADED, Note, Terms, append_words};
use super::{Flow, Id, Kind, Tagged};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::Link;
use crate::link::region::REMOTE_READ;
use crate::transport::{Endpoint, Transport, User};

/// The limit keeps a long message from starving the receiving side of progress.
const FRAGMENTS_PER_PUMP: usize = 64;
/// A cleared send pushes this much before other sends get a turn.
const WINDOW: usize = 1 << 20;

impl Flow {
    pub fn note_receiving(&mut self) {
        if self.standing == Standing::Refused {
            self.standing = Standing::MayAsk;
        }
    }

    fn is_idle(&self) -> bool {
        self.unstarted.is_empty() && self.cleared.is_empty() && self.outgoing.is_none()
    }
}

impl Send {
    /// The data, if the kernel can read it where it lies.
    fn streamable(&self) -> Option<Span> {
        self.message.data.flat().filter(|_| !self.owner.is_on_device)
    }
}

impl Tagged {
    pub(super) fn start_pumping(&mut self, transport: &mut Transport<impl Link, impl Clock>, peer: Endpoint) {
        self.pump(transport, peer);
        let flow = self.flow(peer);
        if !flow.is_idle() && !std::mem::replace(&mut flow.is_listed, true) {
            self.busy.push(peer.index());
        }
    }

    #[inline(never)]
    pub(super) fn pump_busy_peers(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let mut moved = 0;
        self.staging.holds_up_a_send = false;
        for at in (0..self.busy.len()).rev() {
            let peer = self.flows[self.busy[at]].as_ref().expect("a listed peer has a flow").endpoint;
            moved += self.pump(transport, peer);
            let flow = self.flow(peer);
            if flow.is_idle() {
                flow.is_listed = false;
                flow.unstarted.shrink_to(FRAGMENTS_PER_PUMP);
                self.busy.swap_remove(at);
            }
        }
        // Peers can be waiting for the same buffers, so they take turns at being first.
        let shift = self.busy.len().min(1);
        self.busy.rotate_right(shift);
        moved
    }

    /// Returns how many fragments went. An error is dropped: it means that the peer is lost, and `News::Lost` ends its
    /// sends.
    fn pump(&mut self, transport: &mut Transport<impl Link, impl Clock>, peer: Endpoint) -> usize {
        (0..FRAGMENTS_PER_PUMP).take_while(|_| self.step(transport, peer).unwrap_or(false)).count()
    }

    /// Returns whether a fragment went.
    #[inline(always)]
    fn step(&mut self, transport: &mut Transport<impl Link, impl Clock>, peer: Endpoint) -> Result<bool> {
        let flow = self.flow(peer);
        if let Some((entry, stop)) = flow.outgoing {
            return self.put_data(transport, entry, stop);
        } else if let Some(&entry) = flow.unstarted.front()
            && self.begin(transport, entry)?
        {
            return Ok(true);
        }
        let Some(&entry) = self.flow(peer).cleared.front() else { return Ok(false) };
        let send = &self.sends[entry];
        let (offset, len) = (send.sent, WINDOW.min(send.until - send.sent));
        let is_last = offset + len == send.until;
        let wants_receipt = is_last && send.message.wants_receipt;
        let words = Note::Resume { receive: send.receive, offset, len, wants_receipt }.words();
        if transport.streams_to(peer) && send.streamable().is_some() {
            transport.expect_stream(peer)?;
        }
        let sent =
            transport.send_now(peer, HEADED, size_of_val(&words), false, |room| _ = append_words(room, words))?;
        if sent {
            self.sends[entry].is_cleared = !is_last;
            if wants_receipt {
                self.expect_receipt(entry);
            }
            let flow = self.flow(peer);
            flow.outgoing = Some((entry, offset + len));
            flow.cleared.pop_front();
            flow.cleared.extend((!is_last).then_some(entry));
        }
        Ok(sent)
    }

    fn expect_receipt(&mut self, entry: usize) {
        let Send { receipts_due, serial, message, .. } = &mut self.sends[entry];
        let (to, id) = (message.to, Id::new(Kind::Send, entry, *serial));
        *receipts_due += 1;
        self.flow(to).unconfirmed.push_back(id);
    }

    /// Returns whether a receipt was due. Its send may have been given up.
    pub(super) fn take_receipt(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        is_accepted: bool,
    ) -> bool {
        let Some(id) = self.flow(from).unconfirmed.pop_front() else { return false };
        if let Some(send) = self.find_send(id).filter(|send| send.ended.is_none()) {
            (send.receipts_due, send.was_refused) = (send.receipts_due - 1, send.was_refused || !is_accepted);
            self.end_if_over(transport, id.entry());
        }
        true
    }

    fn chunk(&self, entry: usize) -> usize {
        let Message { to, data, is_blocking, .. } = self.sends[entry].message;
        let traffic = match (self.posted.is_empty(), is_blocking) {
            (true, true) => Traffic::Single,
            (true, false) => Traffic::Stream,
            (false, _) => Traffic::Exchange,
        };
        self.limits(to).chunk(data.len(), traffic)
    }

    fn put_data(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        entry: usize,
        stop: usize,
    ) -> Result<bool> {
        let Send { message: Message { to, data, .. }, owner, sent, until, .. } = self.sends[entry];
        let mut rest = data.skip(sent);
        if transport.streams_to(to)
            && let Some(whole) = self.sends[entry].streamable()
        {
            let count = transport.send_stream(to, BARE, whole.take(stop).skip(sent))?;
            self.note_sent(transport, entry, count, stop);
            return Ok(count > 0);
        } else if owner.is_on_device {
            // A send stages data beyond its turn only if it is alone, so that sends that wait hold no staging buffers.
            let is_alone = self.flow(to).cleared.iter().all(|&other| other == entry);
            let end = if is_alone { until } else { stop };
            let Some(ready) = self.staged_data(transport, entry, end)? else { return Ok(false) };
            rest = ready.into();
        }
        let chunk = rest.take(stop - sent).take(self.chunk(entry));
        let has_gone = transport.send_now(to, BARE, chunk.len(), false, |room| chunk.pack(room))?;
        if has_gone {
            self.note_sent(transport, entry, chunk.len(), stop);
        }
        Ok(has_gone)
    }

    fn note_sent(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize, len: usize, stop: usize) {
        if self.sends[entry].owner.is_on_device {
            self.note_staged_fragment(&mut transport.counters, entry, self.sends[entry].sent + len);
        }
        let send = &mut self.sends[entry];
        send.sent += len;
        let (to, has_more) = (send.message.to, send.sent < stop);
        self.flow(to).outgoing = has_more.then_some((entry, stop));
        self.end_if_over(transport, entry);
    }

    /// Sends the first fragment of the flow's oldest send, unless that has to wait for room or for an answer.
    fn begin(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize) -> Result<bool> {
        let message @ Message { to, tag, data, is_synchronous, wants_receipt, is_blocking } = self.sends[entry].message;
        let (is_streamed, is_on_device) = (transport.streams_to(to), self.sends[entry].owner.is_on_device);
        let limits = self.limits_on_link(transport, to);
        let mut protocol = limits.protocol(data.len(), is_blocking);
        let is_whole = data.len() <= limits.short && message.is_plain() && !is_on_device;
        let unasked = match protocol {
            // The rendezvous request carries no device data, so that it need not wait for a copy to the host.
            Protocol::Rendezvous if is_on_device => 0,
            Protocol::Rendezvous => limits.first_data().min(data.len()),
            _ => data.len(),
        };
        // Only contiguous data can be fetched.
        let offered = data.flat().filter(|_| protocol == Protocol::Rendezvous && limits.pulls);
        let mut terms =
            Terms { unasked: unasked as u32, has_handle: offered.is_some(), is_on_device, ..Terms::whole(data.len()) };
        let cost = if is_whole { super::arrive::cost_of_whole(data.len()) } else { terms.cost() };
        let flow = self.flow(to);
        let is_starved = cost > flow.credit;
        if is_starved {
            match flow.standing {
                Standing::MayAsk => {
                    flow.standing = Standing::Waiting;
                    transport.send_note(to, HEADED, Note::Ask(cost - flow.credit).words());
                    return Ok(false);
                }
                Standing::Waiting => return Ok(false),
                Standing::Refused => {}
            }
            terms.is_starved = protocol != Protocol::Rendezvous && !is_synchronous;
            (terms.unasked, terms.has_handle, protocol) = (0, false, Protocol::Rendezvous);
        } else if is_whole {
            let sent = self.put_whole(transport, to, tag, data)?;
            if sent {
                self.flow(to).unstarted.pop_front();
                self.end_send(transport, entry, Status::Ok);
            }
            return Ok(sent);
        }
        let mut first = data.take(terms.unasked as usize);
        if is_on_device && first.len() == 0 {
            self.unstage_send(entry);
        } else if is_on_device {
            let Some(ready) = self.staged_data(transport, entry, first.len())? else { return Ok(false) };
            first = ready.into();
        }
        let chunk = self.chunk(entry);
        let send = &mut self.sends[entry];
        let offered = offered.filter(|_| terms.has_handle);
        if let Some(data) = offered {
            // Registering is tried only once, however often the request has to wait for room.
            if !std::mem::replace(&mut send.has_tried_registering, true) {
                let region = match is_on_device {
                    true => self.staging.register(transport, data, REMOTE_READ, to),
                    false => (!to.is_remote() || transport.link.is_worth_pinning(data))
                        .then(|| transport.register(User::ENGINE, data, REMOTE_READ, Some(to))),
                };
                send.region = region.map(Box::new);
            }
            // A get by message would be no better than a push.
            terms.has_handle = send.region.as_ref().is_some_and(|region| region.is_pinned() || !to.is_remote());
        }
        let awaits_answer = is_synchronous || protocol == Protocol::Rendezvous;
        terms.send = if awaits_answer { Id::new(Kind::Send, entry, send.serial) } else { Id::NONE };
        let follows_as_stream = is_streamed && first.len() > chunk && send.streamable().is_some();
        if follows_as_stream {
            transport.expect_stream(to)?;
        }
        let first = first.take(if follows_as_stream { 0 } else { chunk });
        let fill = |room: Span| {
            let room = append_words(room, terms.header(tag, wants_receipt));
            let handle = send.region.as_ref().filter(|_| terms.has_handle);
            first.pack(handle.map_or(room, |handle| room.append_bytes(&handle.encode())));
        };
        if !transport.send_now(to, HEADED, BEGIN_BYTES + terms.handle_bytes() + first.len(), false, fill)? {
            return Ok(false);
        }
        (send.until, send.awaits_answer) = (terms.unasked as usize, awaits_answer);
        count(&mut transport.counters, protocol, data.len());
        transport.counters.starved_messages += u64::from(is_starved);
        let flow = self.flow(to);
        flow.unstarted.pop_front();
        flow.credit -= terms.cost();
        if wants_receipt {
            self.expect_receipt(entry);
        }
        self.note_sent(transport, entry, first.len(), terms.unasked as usize);
        Ok(true)
    }

    /// Handles `Clear` or `Done`, and returns whether it is valid. An answer for a send that has been given up is
    /// ignored.
    pub(super) fn take_answer(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        from: Endpoint,
        id: Id,
        clear: Option<(Id, usize, bool)>,
    ) -> bool {
        self.flow(from).note_receiving();
        let Some(send) = self.find_send(id).filter(|send| send.message.to == from && send.awaits_answer) else {
            return true;
        };
        match clear {
            Some((_, until, _)) if until <= send.until || until > send.message.data.len() => return false,
            Some((receive, until, is_last)) => {
                (send.awaits_answer, send.receive, send.until) = (!is_last, receive, until);
                let is_new = !std::mem::replace(&mut send.is_cleared, true);
                self.flow(from).cleared.extend(is_new.then_some(id.entry()));
                self.start_pumping(transport, from);
            }
            None => {
                send.awaits_answer = false;
                self.end_if_over(transport, id.entry());
            }
        }
        true
    }
}
