//! Starting a send, and ending it.

use super::limits::Protocol;
use super::tag::{Envelope, Tag};
use super::wire::{HEADED, HEADER_BYTES, LARGEST_IN_ONE_LINE};
use super::{Id, Kind, Owner, Report, Started, Tagged};
use crate::base::buffer::Buffer;
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::Link;
use crate::link::region::RegionHandle;
use crate::transport::{Counters, Endpoint, Transport};

#[derive(Clone, Copy)]
pub struct Message {
    pub to: Endpoint,
    pub tag: Tag,
    pub data: Buffer,
    /// Whether the send ends only once it has been matched, as MPI_Ssend does.
    pub is_synchronous: bool,
    /// Whether it ends only once the peer's engine has taken in all of its data.
    pub wants_receipt: bool,
    pub is_blocking: bool,
}

impl Message {
    /// Whether it may end as soon as its data has left.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.is_synchronous && !self.wants_receipt
    }

    pub(super) fn report(&self, status: Status) -> Report {
        let envelope = Envelope { tag: self.tag, peer: self.to, len: self.data.len() };
        Report { envelope, delivered: if status == Status::Ok { envelope.len } else { 0 }, status }
    }
}

pub struct Send {
    pub message: Message,
    pub owner: Owner,
    pub serial: u32,
    pub sent: usize,
    /// The offset up to which data may be sent. The receiver's `Clear` raises it.
    pub until: usize,
    pub awaits_answer: bool,
    pub receipts_due: u32,
    pub was_refused: bool,
    /// Whether it is among its flow's `cleared`.
    pub is_cleared: bool,
    /// The id of the matching receive, once its `Clear` has come.
    pub receive: Id,
    pub region: Option<Box<RegionHandle>>,
    pub has_tried_registering: bool,
    pub ended: Option<Status>,
}

#[inline(always)]
pub fn count(counters: &mut Counters, protocol: Protocol, len: usize) {
    let (messages, bytes) = match protocol {
        Protocol::Tiny => (&mut counters.tiny_messages, &mut counters.tiny_bytes),
        Protocol::Short => (&mut counters.short_messages, &mut counters.short_bytes),
        Protocol::Eager => (&mut counters.eager_messages, &mut counters.eager_bytes),
        Protocol::Rendezvous => (&mut counters.rendezvous_messages, &mut counters.rendezvous_bytes),
    };
    (*messages, *bytes) = (*messages + 1, *bytes + len as u64);
}

impl Tagged {
    /// The fast path of `send`. It may return `false` for any reason, and the caller then uses `send`.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn send_tiny<const REMOTE: bool>(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        to: Endpoint,
        tag: Tag,
        data: Span,
    ) -> bool {
        // SAFETY: `send_quickly` copies its parts before it returns, and keeps neither.
        let header = unsafe { Span::of(&tag.0) };
        // The second bound lets the compiler drop the link's code for long fragments.
        let sent = data.len() <= self.limits[0].tiny
            && (!REMOTE || data.len() <= LARGEST_IN_ONE_LINE)
            && self.busy.is_empty()
            && transport.send_quickly_by::<REMOTE>(to, HEADED, [header, data]);
        if sent {
            count(&mut transport.counters, Protocol::Tiny, data.len());
        }
        sent
    }

    /// Sends a tiny or short message that is not synchronous, if it can go at once.
    #[inline(always)]
    pub fn send_whole(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        to: Endpoint,
        tag: Tag,
        data: Buffer,
    ) -> Result<bool> {
        transport.check_alive(to)?;
        let may_go = data.len() <= self.limits(to).short && self.flow(to).unstarted.is_empty();
        Ok(may_go && self.put_whole(transport, to, tag, data)?)
    }

    #[inline(always)]
    pub(super) fn put_whole(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        to: Endpoint,
        tag: Tag,
        data: Buffer,
    ) -> Result<bool> {
        let (protocol, cost) = (self.limits(to).protocol(data.len(), false), super::arrive::cost_of_whole(data.len()));
        let flow = self.flow(to);
        let fill = |room: Span| {
            data.pack(room.skip(HEADER_BYTES));
            room.write_words(tag.0);
        };
        let sent = cost <= flow.credit && transport.send_now(to, HEADED, HEADER_BYTES + data.len(), false, fill)?;
        if sent {
            flow.credit -= cost;
            count(&mut transport.counters, protocol, data.len());
        }
        Ok(sent)
    }

    /// The data must stay as it is until the send has ended.
    pub fn send(
        &mut self,
        transport: &mut Transport<impl Link, impl Clock>,
        message: Message,
        owner: Owner,
    ) -> Result<Started> {
        transport.check_alive(message.to)?;
        if message.is_plain()
            && !owner.is_on_device
            && self.send_whole(transport, message.to, message.tag, message.data)?
        {
            return Ok(Started::Ended(message.report(Status::Ok)));
        }
        let (serial, silent) = (self.take_order() as u32, Owner { notify: None, ..owner });
        let (sent, until, awaits_answer, is_cleared, region, has_tried_registering, ended) = Default::default();
        let send = Send {
            message,
            owner: silent,
            serial,
            sent,
            until,
            awaits_answer,
            receipts_due: 0,
            was_refused: false,
            is_cleared,
            receive: Id::NONE,
            region,
            has_tried_registering,
            ended,
        };
        let entry = self.sends.insert(send);
        if owner.is_on_device {
            self.staging.requests += 1;
            self.stage_early(transport, entry);
        }
        let flow = self.flow(message.to);
        flow.unfinished_sends += 1;
        flow.unstarted.push_back(entry);
        // If earlier sends are waiting, they have just found no room, and the next poll tries again.
        if flow.unstarted.len() == 1 {
            self.start_pumping(transport, message.to);
        }
        if let Some(status) = self.sends[entry].ended {
            self.sends.remove(entry);
            return Ok(Started::Ended(message.report(status)));
        }
        self.sends[entry].owner = owner;
        transport.link.request_maintenance();
        Ok(Started::Pending(Id::new(Kind::Send, entry, serial)))
    }

    pub(super) fn find_send(&mut self, id: Id) -> Option<&mut Send> {
        self.sends.get_mut(id.entry()).filter(|send| Id::new(Kind::Send, id.entry(), send.serial) == id)
    }

    /// Ends a send that has begun, if it has nothing left to send or to wait for.
    #[inline(always)]
    pub(super) fn end_if_over(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize) {
        if let Send { awaits_answer: false, receipts_due: 0, is_cleared: false, sent, until, was_refused, .. } =
            self.sends[entry]
            && sent == until
        {
            self.end_send(transport, entry, if was_refused { Status::PeerLost } else { Status::Ok });
        }
    }

    /// Ends a send, which must already have been taken out of its flow's queues.
    pub(super) fn end_send(&mut self, transport: &mut Transport<impl Link, impl Clock>, entry: usize, status: Status) {
        if std::mem::take(&mut self.sends[entry].owner.is_on_device) {
            self.unstage_send(entry);
            self.staging.requests -= 1;
            let Send { message, region, sent, .. } = &self.sends[entry];
            let was_pulled = region.is_some() && *sent == 0 && status == Status::Ok;
            transport.counters.dmabuf_bytes += if was_pulled { message.data.len() as u64 } else { 0 };
        }
        if let Send { ended: None, message: Message { to, .. }, .. } = self.sends[entry] {
            self.known_flow(to).into_iter().for_each(|flow| flow.unfinished_sends -= 1);
        }
        let send = &mut self.sends[entry];
        (send.ended, send.awaits_answer) = (Some(status), false);
        if let Some(region) = send.region.take() {
            transport.deregister(region.key).expect("nobody else knows the registration");
        }
        if let Some(notify) = send.owner.notify {
            self.notifications.push((send.owner.user, notify, send.message.report(status)));
            self.sends.remove(entry);
        }
    }
}
