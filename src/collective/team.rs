//! The collectives of one communicator. On one host they are the local ones, and across hosts they have two levels.

use super::board::{Board, CONTROL, LARGEST_IN_SLOT};
use super::budget::{Budget, Share};
use super::leaders::Leaders;
use super::local::{Local, Pieces};
use super::reduction::flat_room;
use super::roster::Roster;
use super::traits::{Memory, Network, Operation, Waiting};
use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use std::ops::Range;

/// Whether an operation has been carried out. One that is declined has touched no buffer, and all ranks decline it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    Done,
    Declined,
}

/// The bank is allocated when the first operation needs it, so a communicator with only short ones costs a page.
enum Bank {
    Untried,
    Granted { _share: Option<Share> },
    Refused,
}

struct Hosts<N> {
    leaders: Leaders<N>,
    rank: usize,
    host_of: Vec<u32>,
    members: Vec<u32>,
    /// Whether each host has one range of ranks, so that combining host by host keeps their order.
    are_ranges: bool,
}

pub struct Team<M, N> {
    local: Local<M>,
    hosts: Option<Box<Hosts<N>>>,
    bank: Bank,
    budget: &'static Budget,
}

/// The logical and of single bytes.
struct All;

impl Operation for All {
    fn element(&self) -> usize {
        1
    }

    fn is_commutative(&self) -> bool {
        true
    }

    fn combine(&self, left: Span, right: Span) {
        if left.read() == Some([0]) {
            right.zero();
        }
    }
}

impl<M: Memory + Waiting, N: Network> Team<M, N> {
    /// Long data passes through both levels in segments of this length, which bounds a leader's temporary memory.
    const SEGMENT: usize = 2 * Board::<M>::BANK;

    /// The most that a rank spends on a communicator of this size, apart from its bank.
    pub fn cost(ranks: usize) -> usize {
        // Two members may be all that share a page.
        CONTROL.max(rustix::param::page_size() / 2) + size_of::<Self>() + ranks * 2 * size_of::<u32>()
    }

    pub fn segment_len(roster: &Roster) -> usize {
        Board::<M>::segment_len(roster.members.len())
    }

    /// The part of the segment that this rank must allocate beforehand, which also puts it in the rank's NUMA domain.
    pub fn control_of(roster: &Roster) -> Range<usize> {
        roster.own_member() * CONTROL..(roster.own_member() + 1) * CONTROL
    }

    /// The bank will come from `budget`.
    pub fn new(roster: Roster, memory: M, network: N, budget: &'static Budget) -> Self {
        let board = Board::new(memory, roster.own_member(), &roster.domains, roster.has_sleepers);
        let Roster { rank, host_of, leaders, members, .. } = roster;
        let hosts = (leaders.len() > 1).then(|| {
            let leaders = Leaders { network, ranks: leaders, own: host_of[rank] as usize };
            Box::new(Hosts { leaders, rank, are_ranges: host_of.is_sorted(), host_of, members })
        });
        Self { local: Local::new(board), hosts, bank: Bank::Untried, budget }
    }

    /// Whether a member can post this many bytes, be it in pieces.
    #[inline(always)]
    fn has_room_for(&mut self, len: usize) -> Result<bool> {
        match self.bank {
            _ if len <= LARGEST_IN_SLOT => Ok(true),
            Bank::Granted { .. } => Ok(true),
            Bank::Refused => Ok(false),
            Bank::Untried => self.ask_for_bank(),
        }
    }

    #[cold]
    fn ask_for_bank(&mut self) -> Result<bool> {
        let share = self.budget.take(Board::<M>::BANK);
        let is_granted = self.agree(share.is_some())? && self.agree(self.local.board.populate_bank())?;
        self.bank = if is_granted { Bank::Granted { _share: share } } else { Bank::Refused };
        Ok(is_granted)
    }

    fn agree(&mut self, is_willing: bool) -> Result<bool> {
        let byte = Storage::try_new(1)?;
        byte.span().append_bytes(&[is_willing.into()]);
        let _ = self.reduce(byte.span().into(), byte.span().into(), None, &All)?;
        Ok(byte.span().read() == Some([1]))
    }

    #[inline(always)]
    pub fn barrier(&mut self) -> Result<Outcome> {
        match &self.hosts {
            None => self.local.barrier(),
            Some(hosts) => hosts.barrier(&mut self.local),
        }
        .map(|()| Outcome::Done)
    }

    #[inline(always)]
    pub fn bcast(&mut self, data: Buffer, root: usize) -> Result<Outcome> {
        if !self.has_room_for(data.len())? {
            return Ok(Outcome::Declined);
        }
        match &self.hosts {
            None => self.local.bcast(data, root),
            Some(hosts) => hosts.bcast(&mut self.local, data, root, Self::SEGMENT),
        }
        .map(|()| Outcome::Done)
    }

    /// Without a root, every rank gets the result. The two buffers may be the same memory.
    #[inline(always)]
    pub fn reduce(
        &mut self,
        input: Buffer,
        output: Buffer,
        root: Option<usize>,
        op: &impl Operation,
    ) -> Result<Outcome> {
        let keeps_order = self.hosts.as_ref().is_none_or(|hosts| hosts.are_ranges || op.is_commutative());
        if !keeps_order || op.element() > M::BUFFER || !self.has_room_for(input.len())? {
            return Ok(Outcome::Declined);
        }
        match &self.hosts {
            None => self.local.reduce(input, output, root, op),
            Some(hosts) => hosts.reduce(&mut self.local, [input, output], root, op, Self::SEGMENT),
        }
        .map(|()| Outcome::Done)
    }

    /// See `Local::allgather`.
    #[inline(always)]
    pub fn allgather(
        &mut self,
        input: Buffer,
        is_in_place: bool,
        block: impl Fn(usize) -> Buffer,
        len: usize,
    ) -> Result<Outcome> {
        if !self.is_on_one_host() || !self.has_room_for(len)? {
            return Ok(Outcome::Declined);
        }
        self.local.allgather(input, is_in_place, block, len).map(|()| Outcome::Done)
    }

    /// See `Local::alltoall`.
    #[inline(always)]
    pub fn alltoall(
        &mut self,
        input: impl Fn(usize) -> Buffer,
        output: impl Fn(usize) -> Buffer,
        len: usize,
    ) -> Result<Outcome> {
        if !self.is_on_one_host() || !self.has_room_for(len * self.local.board.members)? {
            return Ok(Outcome::Declined);
        }
        self.local.alltoall(input, output, len).map(|()| Outcome::Done)
    }

    #[inline(always)]
    pub fn is_on_one_host(&self) -> bool {
        self.hosts.is_none()
    }
}

impl<N: Network> Hosts<N> {
    fn is_leader(&self) -> bool {
        self.members[0] as usize == self.rank
    }

    /// Broadcasts on this host, unless this rank is alone there.
    fn spread<M: Memory + Waiting>(&self, local: &mut Local<M>, data: Buffer, root: usize) -> Result<()> {
        if self.members.len() > 1 { local.bcast(data, root) } else { Ok(()) }
    }

    #[inline(never)]
    fn barrier<M: Memory + Waiting>(&self, local: &mut Local<M>) -> Result<()> {
        let first_step = local.board.next_step();
        local.assemble()?;
        if self.is_leader() {
            self.leaders.barrier()?;
        }
        self.spread(local, Buffer::EMPTY, 0).map(|()| local.board.note_all_began(first_step))
    }

    #[inline(never)]
    fn bcast<M: Memory + Waiting>(
        &self,
        local: &mut Local<M>,
        data: Buffer,
        root: usize,
        segment: usize,
    ) -> Result<()> {
        let (segments, local_root) = (Pieces::new(data.len(), segment), self.members.binary_search(&(root as u32)));
        for part in (0..segments.count).map(|segment| segments.of(data, segment)) {
            if !self.is_leader() {
                local.bcast(part, local_root.unwrap_or(0))?;
                continue;
            }
            let mut spare = None;
            let flat = flat_room(part, &mut spare)?;
            if self.rank == root && spare.is_some() {
                part.pack(flat);
            }
            // A root that is not the leader reaches it together with the other members.
            if let Ok(member @ 1..) = local_root {
                local.bcast(flat.into(), member)?;
            }
            self.leaders.bcast(flat, self.host_of[root] as usize)?;
            if matches!(local_root, Ok(0) | Err(_)) {
                self.spread(local, flat.into(), 0)?;
            }
            if self.rank != root && spare.is_some() {
                part.unpack(flat);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn reduce<M: Memory + Waiting>(
        &self,
        local: &mut Local<M>,
        [input, output]: [Buffer; 2],
        root: Option<usize>,
        op: &impl Operation,
        segment: usize,
    ) -> Result<()> {
        let segments = Pieces::new(input.len(), segment / op.element() * op.element());
        let (network, gets_result) = (&self.leaders.network, root.is_none_or(|root| root == self.rank));
        for [input, output] in (0..segments.count).map(|at| [input, output].map(|whole| segments.of(whole, at))) {
            let (first_step, mut spare) = (local.board.next_step(), None);
            let flat = match gets_result {
                _ if root != Some(self.rank) && !self.is_leader() => Span::EMPTY,
                true => flat_room(output, &mut spare)?,
                false => spare.insert(Storage::try_new(input.len())?).span(),
            };
            match self.members.len() {
                1 => input.pack(flat),
                _ => local.reduce(input, flat.into(), Some(0), op)?,
            }
            match (root, self.is_leader()) {
                (None, true) => self.leaders.allreduce(flat, op).and_then(|()| self.spread(local, flat.into(), 0))?,
                (None, false) => local.bcast(output, 0)?,
                (Some(root), true) => {
                    self.leaders.reduce(flat, self.host_of[root] as usize, op)?;
                    if root != self.rank && self.host_of[root] as usize == self.leaders.own {
                        network.send(root, flat)?;
                    }
                }
                (Some(_), false) if gets_result => network.receive(self.members[0] as usize, flat)?,
                (Some(_), false) => {}
            }
            if gets_result {
                local.board.note_all_began(first_step);
            }
            if gets_result && spare.is_some() {
                output.unpack(flat);
            }
        }
        Ok(())
    }
}
