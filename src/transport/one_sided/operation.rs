//! One put, get or atomic at its origin, and each step that moves it on.

use super::wire::{Demand, Message, PLACE_BYTES, Place};
use super::{Action, DIRECT_SLICE, Request, chunk};
use crate::base::error::{Result, Status};
use crate::link::region::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::link::{Destination, Direction, Link, Movement, PeerIndex, Start, Ticket, Transfer};

/// How an operation moves its data. `Direct` (single copy) and `Adapter` (RDMA) fall back on `Messages`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Direct,
    Adapter,
    Messages,
    /// A marker that is queued after the parts of a list. It completes the list, with their status, once they have
    /// ended.
    EndOfList(Status),
}

pub struct Operation {
    pub request: Request,
    pub ticket: Ticket,
    /// How many bytes of a put have been sent, or of a get received.
    pub moved: usize,
    pub way: Way,
    pub is_in_list: bool,
    /// The operation's number in the order of issue, which is the order of replies. It is `None` before the operation
    /// is issued, and again while it waits to be reissued.
    pub turn: Option<std::num::NonZeroU64>,
    /// Whether this is a put by message that sends only the address of its data, for the target to fetch.
    pub is_fetched: bool,
}

pub enum Step {
    Blocked,
    Partial,
    /// It is under way, and a reply or the link will end it.
    Issued,
    Complete,
}

impl Operation {
    #[inline(always)]
    pub fn new(request: Request, ticket: Ticket, way: Way) -> Self {
        Self { request, ticket, moved: 0, way, is_in_list: false, turn: None, is_fetched: false }
    }

    pub fn remaining(&self) -> usize {
        self.request.local.len() - self.moved
    }

    #[inline(always)]
    pub fn step(&mut self, link: &mut impl Link, to: Destination<'_>, copied: &mut u64) -> Result<Step> {
        if self.way != Way::Messages {
            if let Some(step) = self.step_unaided(link, to, copied)? {
                return Ok(step);
            }
            if let Action::GetByAdapter = self.request.action {
                self.way = Way::EndOfList(Status::Unreachable);
                return Ok(Step::Issued);
            }
            self.way = Way::Messages;
        }
        let Request { action, local, address, region, .. } = &self.request;
        let (rest, place) = (local.skip(self.moved), Place { key: region.key, address: address + self.moved as u64 });
        let (demand, sent, step) = match *action {
            Action::Put if self.is_fetched => (
                Demand::Fetch { from: rest.start().expose_provenance() as u64, len: rest.len() as u64 },
                0,
                Step::Issued,
            ),
            Action::Put => {
                let data = rest.take(chunk(link, to.peer, PLACE_BYTES, rest.len()));
                let last = data.len() == rest.len();
                (Demand::Put { data, last }, data.len(), if last { Step::Issued } else { Step::Partial })
            }
            Action::Get | Action::GetByAdapter => (Demand::Get { len: rest.len() as u64 }, 0, Step::Issued),
            Action::Atomic(atomic) => (Demand::Atomic(atomic), 0, Step::Issued),
        };
        if !Message::Request(place, demand).send(link, to)? {
            return Ok(Step::Blocked);
        }
        self.moved += sent;
        Ok(step)
    }

    /// Takes a step by single copy or RDMA. Returns `None` if the operation must go by message after all.
    #[inline(never)]
    fn step_unaided(&mut self, link: &mut impl Link, to: Destination<'_>, copied: &mut u64) -> Result<Option<Step>> {
        let Request { action, local, local_region, address, ref region, .. } = self.request;
        if let Way::EndOfList(_) = self.way {
            return Ok(Some(Step::Issued));
        } else if self.way == Way::Direct {
            let way = if matches!(action, Action::Get) { Direction::Get } else { Direction::Put };
            let slice = local.skip(self.moved).take(DIRECT_SLICE);
            if !link.copy_directly(to.peer, way, slice, address + self.moved as u64, region) {
                return Ok(None);
            }
            self.moved += slice.len();
            *copied += slice.len() as u64;
            return Ok(Some(if self.remaining() == 0 { Step::Complete } else { Step::Partial }));
        }
        let movement = match action {
            Action::Put => Movement::Put,
            Action::Get | Action::GetByAdapter => Movement::Get,
            Action::Atomic(atomic) => match atomic.in_one_step() {
                Some(op) => Movement::Word(op),
                None => return Ok(None),
            },
        };
        let transfer = Transfer { ticket: self.ticket, movement, local, local_region, address, region };
        Ok(match link.start_transfer(to, &transfer)? {
            Start::Started => Some(Step::Issued),
            Start::Blocked => Some(Step::Blocked),
            Start::Declined => None,
        })
    }
}

impl Request {
    /// Sends all of it as one short message, if that can go at once.
    #[inline(always)]
    pub(super) fn send_quickly(&self, link: &mut impl Link, peer: PeerIndex) -> bool {
        let (place, data) = (Place { key: self.region.key, address: self.address }, self.local);
        match self.action {
            Action::Put => Message::Request(place, Demand::Put { data, last: true }).send_quickly(link, peer),
            Action::Get => Message::Request(place, Demand::Get { len: data.len() as u64 }).send_quickly(link, peer),
            Action::Atomic(atomic) => Message::Request(place, Demand::Atomic(atomic)).send_quickly(link, peer),
            Action::GetByAdapter => false,
        }
    }

    #[inline]
    pub(super) fn check(&self, len: usize) -> Result<()> {
        let (len, access) = match self.action {
            Action::Put => (len, REMOTE_WRITE),
            Action::Get | Action::GetByAdapter => (len, REMOTE_READ),
            Action::Atomic(atomic) if self.address.is_multiple_of(atomic.width.into()) => {
                (atomic.width.into(), REMOTE_ATOMIC)
            }
            Action::Atomic(_) => {
                return Err(Status::Invalid.because("an atomic's address must be a multiple of its size"));
            }
        };
        let (address, region) = (self.address, &self.region);
        match region.permits(address, len, access) {
            Status::Ok if address.checked_add(len as u64).is_some() => Ok(()),
            Status::Access => Err(Status::Access.into()),
            _ => Err(Status::OutOfRange.because(format!(
                "{len} bytes at {address:#x} are outside the registration of {} bytes at {:#x}",
                region.len, region.base
            ))),
        }
    }
}
