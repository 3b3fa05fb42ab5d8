//! The other ways in which requests end: taken by their owner, cancelled, lost with their peer, or left behind.

use super::receive::{Receive, Stage};
use super::tag::Envelope;
use super::{Id, Kind, Owner, Report, Tagged};
use crate::base::buffer::Buffer;
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::link::Link;
use crate::transport::{Endpoint, News, Transport, User};

fn unknown(id: Id) -> crate::base::error::Error {
    Status::Invalid.because(format!("{:#x} is not a request, or no longer one", id.0))
}

impl Tagged {
    /// Returns the report of a request that has no notification, once it has ended. The id is invalid afterwards.
    #[inline]
    pub fn take_report(&mut self, id: Id) -> Result<Option<Report>> {
        if let Some(receive) = self.find_receive(id) {
            let Stage::Ended(report) = receive.stage else { return Ok(None) };
            self.receives.remove(id.entry());
            return Ok(Some(report));
        }
        let send = self.find_send(id).ok_or_else(|| unknown(id))?;
        Ok(send.ended.map(|status| send.message.report(status)).inspect(|_| self.sends.remove(id.entry())))
    }

    /// Gives an id to a request that ended at once.
    pub fn keep_report(&mut self, user: User, report: Report) -> Id {
        let order = self.take_order();
        Id::new(Kind::Receive, self.receives.insert(Receive::ended(user, order, report)), order as u32)
    }

    /// Cancels a receive that has not been matched, and returns whether it did. Any other request carries on.
    pub fn cancel(&mut self, id: Id) -> Result<bool> {
        let Some(receive) = self.find_receive(id) else {
            return self.find_send(id).map(|_| false).ok_or_else(|| unknown(id));
        };
        let is_posted = matches!(receive.stage, Stage::Posted);
        if is_posted {
            self.posted.remove(&self.receives, id.entry());
            self.end_receive(id.entry(), Report { status: Status::Cancelled, ..Report::default() });
        }
        Ok(is_posted)
    }

    /// If the request is an unmatched receive from any source, and `lost` names a peer, fails it for the loss of that peer.
    pub fn fail_open_receive(&mut self, id: Id, lost: impl FnOnce() -> Option<Endpoint>) {
        let is_open =
            |receive: &mut Receive| matches!(receive.stage, Stage::Posted) && receive.pattern.source().is_none();
        if self.find_receive(id).is_some_and(is_open)
            && let Some(peer) = lost()
        {
            self.posted.remove(&self.receives, id.entry());
            let envelope = Envelope { peer, ..Envelope::default() };
            self.end_receive(id.entry(), Report { envelope, delivered: 0, status: Status::PeerLost });
        }
    }

    #[inline(never)]
    pub(super) fn take_news(&mut self, transport: &mut Transport<impl Link, impl Clock>) -> usize {
        let mut count = 0;
        for news in std::mem::take(&mut transport.events.news) {
            match news {
                News::Ended(entry, status) => self.take_pulled(transport, entry, status),
                // The messages that a peer sent are delivered before its loss ends any request.
                News::Lost(peer) if transport.holds_message_from(peer) => {
                    transport.events.news.push(news);
                    continue;
                }
                News::Lost(peer) if !self.lose(transport, peer) => continue,
                News::Lost(_) => {}
            }
            count += 1;
        }
        count
    }

    /// Fails the requests that need a lost peer. Returns whether there were any.
    fn lose(&mut self, transport: &mut Transport<impl Link, impl Clock>, peer: Endpoint) -> bool {
        self.close_flow(peer);
        let sends = self.sends.iter().filter(|(_, send)| send.message.to == peer && send.ended.is_none());
        let sends: Vec<usize> = sends.map(|(entry, _)| entry).collect();
        sends.iter().for_each(|&entry| self.end_send(transport, entry, Status::PeerLost));
        let affected = |(entry, receive): (usize, &Receive)| match receive.stage {
            Stage::Posted if receive.pattern.source() == Some(peer) => {
                Some((entry, Envelope { peer, ..Envelope::default() }))
            }
            Stage::Filling { envelope, missing: 1.., pulled: Id::NONE } if envelope.peer == peer => {
                Some((entry, envelope))
            }
            _ => None,
        };
        let receives: Vec<_> = self.receives.iter().filter_map(affected).collect();
        for &(entry, envelope) in &receives {
            if let Stage::Posted = self.receives[entry].stage {
                self.posted.remove(&self.receives, entry);
            }
            self.end_receive(entry, Report { envelope, delivered: 0, status: Status::PeerLost });
        }
        sends.len() + receives.len() > 0
    }

    /// For each of the user's sends and matched receives that has not ended, its peer and a size that falls as it moves.
    pub fn unfinished(&self, user: User) -> impl Iterator<Item = (Endpoint, usize)> {
        let sends = self.sends.iter().filter(move |(_, send)| send.owner.user == user && send.ended.is_none());
        let filling = move |(_, receive): (usize, &Receive)| match receive.stage {
            Stage::Filling { envelope, missing, .. } if receive.owner.user == user => {
                Some((envelope.peer, missing + 1))
            }
            _ => None,
        };
        sends
            .map(|(_, send)| (send.message.to, send.message.data.len() - send.sent + 1))
            .chain(self.receives.iter().filter_map(filling))
    }

    /// Forgets all of a user's requests, and tells nobody. A peer in the middle of one is left waiting.
    pub fn forsake(&mut self, transport: &mut Transport<impl Link, impl Clock>, user: User) {
        let is_theirs = |entry: usize| self.sends[entry].owner.user == user;
        for flow in self.flows.iter_mut().flatten() {
            flow.unstarted.retain(|&entry| !is_theirs(entry));
            flow.cleared.retain(|&entry| !is_theirs(entry));
            flow.outgoing.take_if(|(entry, _)| is_theirs(*entry));
        }
        for entry in self.sends.iter().map(|(entry, _)| entry).filter(|&entry| is_theirs(entry)).collect::<Vec<_>>() {
            self.sends[entry].owner.notify = None;
            self.end_send(transport, entry, Status::Cancelled);
            self.sends.remove(entry);
        }
        let receives = self.receives.iter().filter(|(_, receive)| receive.owner.user == user);
        for entry in receives.map(|(entry, _)| entry).collect::<Vec<_>>() {
            self.unstage_receive(entry);
            let receive = &mut self.receives[entry];
            match receive.stage {
                Stage::Filling { pulled, .. } if pulled != Id::NONE => {
                    (receive.owner, receive.buffer) = (Owner::silent(User::ENGINE), Buffer::EMPTY);
                    continue;
                }
                Stage::Posted => self.posted.remove(&self.receives, entry),
                _ => {}
            }
            self.receives.remove(entry);
        }
    }
}
