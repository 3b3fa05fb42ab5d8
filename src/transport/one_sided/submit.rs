//! Accepting operations at their origin, and choosing the way that each goes.

use super::operation::{Operation, Way};
use super::origin::Timing;
use super::race::{Load, Method};
use super::{Action, DIRECT_SLICE, Request, WINDOW};
use crate::base::clock::Clock;
use crate::base::cpu::CACHE_LINE;
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::link::{Link, PeerIndex};
use crate::transport::endpoint::Endpoint;
use crate::transport::events::Completion;
use crate::transport::{EARLY_LOOKS, POLLS_FOR_AN_ANSWER, Transport, User};

/// Cuts a request into parts that follow one another at the target. Only the first is ordered, and none reports its end.
struct Parts(Request);

impl Parts {
    fn of(whole: Request) -> Self {
        let user = Some(whole.completion.user).filter(|user| user.0 <= User::LAST).unwrap_or(User::ENGINE);
        Self(Request { completion: Completion { user, callback: None }, ..whole })
    }

    fn next(&mut self, local: Span) -> Request {
        let part = Request { local, ..self.0 };
        (self.0.address, self.0.ordered) = (part.address + local.len() as u64, false);
        part
    }
}

impl<L: Link, C: Clock> Transport<L, C> {
    /// Accepts an operation, which then completes exactly once, or refuses it.
    #[inline(always)]
    pub fn submit(&mut self, to: Endpoint, request: Request) -> Result<()> {
        let peer = self.admit_request(to, &request, request.local.len())?;
        if !self.issue_at_once(to, &request) {
            self.queue(to, request, false);
            self.start_work(peer);
        }
        Ok(())
    }

    /// The fast path on one host. The message is sent first, so that it travels while the operation is being recorded.
    #[inline(always)]
    fn issue_at_once(&mut self, to: Endpoint, request: &Request) -> bool {
        let (peer, len) = (to.index(), request.local.len());
        let origin = &mut self.peers[peer].work().origin;
        let is_next = !origin.has_unsent() && origin.issued < if request.ordered { 1 } else { WINDOW };
        let may_go = is_next && !to.is_remote() && !self.link.may_copy_directly(peer, len);
        if !(may_go && request.send_quickly(&mut self.link, peer)) {
            return false;
        }
        (self.next_ticket, self.events.operations) = (self.next_ticket + 1, self.events.operations + 1);
        (origin.issued, origin.by_message, origin.turns) = (origin.issued + 1, origin.by_message + 1, origin.turns + 1);
        origin.nudge.cancel();
        origin.operations.push_back(Operation {
            moved: if matches!(request.action, Action::Put) { len } else { 0 },
            turn: origin.turns.try_into().ok(),
            ..Operation::new(*request, self.next_ticket, Way::Messages)
        });
        let is_only_work = self.busy.is_empty();
        self.list_as_busy(peer);
        self.polls_to_skip = if is_only_work { POLLS_FOR_AN_ANSWER + EARLY_LOOKS } else { 0 };
        true
    }

    /// As `submit`, for a put or get of these local pieces, which lie one after another at the target.
    pub fn submit_list(&mut self, to: Endpoint, request: Request, pieces: &[Span]) -> Result<()> {
        let len = pieces.iter().fold(0usize, |len, piece| len.saturating_add(piece.len()));
        let peer = self.admit_request(to, &request, len)?;
        let mut parts = Parts::of(request);
        for &local in pieces.iter().filter(|local| local.len() > 0) {
            self.queue(to, parts.next(local), true);
        }
        self.end_list(peer, request);
        self.start_work(peer);
        Ok(())
    }

    #[inline(always)]
    fn admit_request(&mut self, to: Endpoint, request: &Request, len: usize) -> Result<PeerIndex> {
        let peer = self.living_peer(to)?;
        request.check(len)?;
        *match request.action {
            Action::Put => &mut self.counters.puts,
            Action::Get | Action::GetByAdapter => &mut self.counters.gets,
            Action::Atomic(_) => &mut self.counters.atomics,
        } += 1;
        Ok(peer)
    }

    #[inline(never)]
    fn queue(&mut self, to: Endpoint, request: Request, is_in_list: bool) {
        let (peer, len) = (to.index(), request.local.len());
        let (mut way, mut timed, mut is_shared) = (Way::Messages, None, false);
        if to.is_remote() {
            if request.region.is_pinned() || matches!(request.action, Action::GetByAdapter) {
                way = Way::Adapter;
            }
        } else if !matches!(request.action, Action::Atomic(_)) && self.link.may_copy_directly(peer, len) {
            let (origin, load) =
                (&self.peers[peer].work().origin, Load { is_put: matches!(request.action, Action::Put), len });
            timed = (origin.operations.is_empty() && !is_in_list).then(|| (load, self.clock.now()));
            let method = origin.race.choose(load, timed.is_some());
            is_shared = matches!(method, Method::Shared) && !is_in_list;
            way = if matches!(method, Method::Messages) { Way::Messages } else { Way::Direct };
        }
        if is_shared {
            self.queue_halves(peer, request);
            self.end_list(peer, request);
        } else {
            self.push(peer, request, way).is_in_list = is_in_list;
        }
        if let Some((load, started)) = timed {
            self.peers[peer].work().origin.timing = Some(Timing { ticket: self.next_ticket, load, started });
        }
    }

    /// Queues the parts of a shared put. They alternate: one for the target to fetch, and one that we copy meanwhile.
    fn queue_halves(&mut self, peer: PeerIndex, whole: Request) {
        let (mut parts, mut rest) = (Parts::of(whole), whole.local);
        while rest.len() > 0 {
            let pair = rest.len().min(2 * (DIRECT_SLICE - CACHE_LINE));
            // The cut falls on a cache line's boundary at the target, so that the two processes never write to the same
            // line.
            let fetched = (pair / 2).saturating_sub((parts.0.address as usize + pair / 2) % CACHE_LINE);
            for (len, way) in
                [(fetched, Way::Messages), (pair - fetched, Way::Direct)].into_iter().filter(|half| half.0 > 0)
            {
                let operation = self.push(peer, parts.next(rest.take(len)), way);
                (operation.is_in_list, operation.is_fetched) = (true, way == Way::Messages);
                rest = rest.skip(len);
            }
        }
    }

    fn end_list(&mut self, peer: PeerIndex, whole: Request) {
        self.push(peer, Request { local: Span::EMPTY, ordered: false, ..whole }, Way::EndOfList(Status::Ok));
    }

    #[inline(always)]
    fn push(&mut self, peer: PeerIndex, request: Request, way: Way) -> &mut Operation {
        let ticket = self.take_ticket();
        self.events.operations += 1;
        let origin = &mut self.peers[peer].work().origin;
        origin.by_message += usize::from(way == Way::Messages);
        origin.operations.push_back(Operation::new(request, ticket, way));
        origin.operations.back_mut().expect("it has just been added")
    }
}
