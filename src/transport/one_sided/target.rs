//! The target's side of one-sided operations: checking each request against the registrations, carrying it out, and
//! replying.

use super::listing::{Exchange, read_part};
use super::wire::{ASK_FOR_LISTING, Demand, LISTING, Message, Place, Reply};
use super::{WINDOW, chunk};
use crate::base::clock::Clock;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::region::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, RegionKey};
use crate::link::{Lane, Link, PeerIndex};
use crate::transport::Transport;
use std::collections::VecDeque;

const FRAGMENTS_PER_PUMP: usize = 64;

/// A reply that has not been sent yet.
pub enum Owed {
    Done {
        status: Status,
        value: u64,
    },
    /// What is left of a get. It is looked up again for each fragment, as the registration may end meanwhile.
    Data {
        place: Place,
        len: usize,
    },
    /// It answers no request, and only waits for room here.
    Listing(Exchange),
}

#[derive(Default)]
pub struct Target {
    pub replies: VecDeque<Owed>,
    /// The region and the reason, if a part of the arriving put was refused. The region is kept because a reissued put
    /// can arrive between that put's parts.
    refused: Option<(RegionKey, Status)>,
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// Serves one request. Returns `false` if the peer has more than `WINDOW` requests unanswered.
    #[inline(always)]
    pub(super) fn serve(&mut self, peer: PeerIndex, place: Place, demand: Demand) -> bool {
        let target = &mut self.peers[peer].work().target;
        let is_reply = |owed: &&Owed| !matches!(owed, Owed::Listing(_));
        if target.replies.len() >= WINDOW && target.replies.iter().filter(is_reply).count() == WINDOW {
            return false;
        }
        let resolve = |len, access| self.regions.resolve(place.key, place.address, len, access);
        let owed = match demand {
            Demand::Put { data, last } => {
                match resolve(data.len(), REMOTE_WRITE) {
                    Ok(room) => _ = room.append(data),
                    Err(refusal) => target.refused = Some((place.key, refusal)),
                }
                if !last {
                    return true;
                }
                let refused = target.refused.take_if(|(key, _)| *key == place.key);
                Owed::Done { status: refused.map_or(Status::Ok, |(_, status)| status), value: 0 }
            }
            Demand::Fetch { from, len } => {
                let status = match resolve(len as usize, REMOTE_WRITE) {
                    Ok(room) if self.link.fetch_directly(peer, room, from) => {
                        self.counters.single_copy_bytes += len;
                        Status::Ok
                    }
                    Ok(_) => Status::Unreachable,
                    Err(refusal) => refusal,
                };
                Owed::Done { status, value: 0 }
            }
            Demand::Get { len } => Owed::Data { place, len: len as usize },
            Demand::Atomic(atomic) => {
                let guarded = self.regions.handle(place.key).filter(|region| region.atomic_adapter.is_some());
                let apply = |word: Span| match guarded {
                    Some(region) if word.as_atomic_u64().is_some() => atomic
                        .apply_in_steps(word.load_word(), |op| self.link.apply_in_adapter(region, place.address, op))
                        .map_err(|error| error.status()),
                    _ => atomic.apply(word).ok_or(Status::Invalid),
                };
                match resolve(atomic.width.into(), REMOTE_ATOMIC).and_then(apply) {
                    Ok(value) => Owed::Done { status: Status::Ok, value },
                    Err(status) => Owed::Done { status, value: 0 },
                }
            }
        };
        let is_answered = target.replies.is_empty()
            && match owed {
                Owed::Done { status, value } => {
                    Message::Reply(Reply::Done { status, value }).send_quickly(&mut self.link, peer)
                }
                Owed::Data { place, len } => {
                    let data = self.regions.resolve(place.key, place.address, len, REMOTE_READ);
                    data.is_ok_and(|data| Message::Reply(Reply::Data(data)).send_quickly(&mut self.link, peer))
                }
                Owed::Listing(_) => false,
            };
        if !is_answered {
            target.replies.push_back(owed);
            self.start_work(peer);
        }
        self.counters.requests_served += 1;
        true
    }

    #[inline]
    pub(in crate::transport) fn send_replies(&mut self, peer: PeerIndex) -> Result<usize> {
        let Some((work, to)) = self.peers[peer].work_for(Lane::OneSided) else { return Ok(0) };
        let mut sent = 0;
        while let Some(owed) = work.target.replies.front_mut().filter(|_| sent < FRAGMENTS_PER_PUMP) {
            let reply = match *owed {
                Owed::Done { status, value } => Reply::Done { status, value },
                Owed::Data { place, len } => match self.regions.resolve(place.key, place.address, len, REMOTE_READ) {
                    Ok(data) => Reply::Data(data.take(chunk(&mut self.link, peer, 0, len))),
                    Err(status) => Reply::Done { status, value: 0 },
                },
                Owed::Listing(ref mut exchange) => {
                    if !exchange.send(&mut self.link, to)? {
                        break;
                    }
                    sent += 1;
                    work.target.replies.pop_front();
                    continue;
                }
            };
            if !Message::Reply(reply).send(&mut self.link, to)? {
                break;
            }
            sent += 1;
            match (owed, reply) {
                (Owed::Data { place, len }, Reply::Data(data)) if data.len() < *len => {
                    place.address += data.len() as u64;
                    *len -= data.len();
                }
                _ => _ = work.target.replies.pop_front(),
            }
        }
        Ok(sent)
    }

    /// Most peers never need queues, so they are made only if the link has no room.
    #[cold]
    pub(in crate::transport) fn exchange_listing(&mut self, peer: PeerIndex, mut exchange: Exchange) {
        match exchange.send(&mut self.link, self.peers[peer].destination(Lane::OneSided)) {
            Ok(true) => {}
            Ok(false) => {
                self.peers[peer].work().target.replies.push_back(Owed::Listing(exchange));
                self.start_work(peer);
            }
            Err(error) => self.fail_peer(peer, &error),
        }
    }

    /// Returns whether the fragment is about a listing, and makes sense.
    #[cold]
    pub(super) fn take_listing(&mut self, peer: PeerIndex, tag: u16, bytes: Span) -> bool {
        let is_answer = |owed: &Owed| matches!(owed, Owed::Listing(Exchange::Answer(_)));
        let is_answering = self.peers[peer].work.as_ref().is_some_and(|work| work.target.replies.iter().any(is_answer));
        match (tag, read_part(bytes)) {
            (ASK_FOR_LISTING, _) if !is_answering => self.exchange_listing(peer, Exchange::Answer(0)),
            (LISTING, Some((place, part))) => self.link.extend_listing(peer, place, &part),
            _ => return false,
        }
        true
    }
}
