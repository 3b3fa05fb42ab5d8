//! Barrier, broadcast, allgather and alltoall among the members of one host.

use super::board::{Board, Kind, LARGEST_IN_SLOT, Readers};
use super::traits::{Memory, Waiting};
use super::tree::Tree;
use crate::base::buffer::Buffer;
use crate::base::error::Result;
use crate::base::span::Span;
use std::iter::once;

/// A long message is cut into at least this many pieces, so that readers can start early, unless they get too short.
const FEWEST_PIECES: usize = 8;
const SHORTEST_PIECE: usize = 4096;
/// A member posts this many steps ahead of the one that it reads, so that it rarely waits.
const LEAD: usize = 1;

/// How a message is cut up. An empty one has one empty piece.
#[derive(Clone, Copy)]
pub struct Pieces {
    len: usize,
    pub longest: usize,
    pub count: usize,
}

impl Pieces {
    #[inline(always)]
    pub fn new(len: usize, longest: usize) -> Self {
        match len <= longest {
            true => Self { len, longest: len, count: 1 },
            false => Self { len, longest, count: len.div_ceil(longest) },
        }
    }

    #[inline(always)]
    fn pipelined(len: usize, buffer: usize) -> Self {
        Self::new(len, (len / FEWEST_PIECES).next_multiple_of(SHORTEST_PIECE).max(SHORTEST_PIECE).min(buffer))
    }

    #[inline(always)]
    pub fn len_of(self, piece: usize) -> usize {
        self.longest.min(self.len - piece * self.longest)
    }

    #[inline(always)]
    pub fn of(self, data: Buffer, piece: usize) -> Buffer {
        data.skip(piece * self.longest).take(self.longest)
    }
}

pub struct Local<M> {
    pub board: Board<M>,
    /// Reductions travel up this tree, so that their bits do not depend on where the ranks run.
    pub in_order: Tree,
}

impl<M: Memory + Waiting> Local<M> {
    pub fn new(board: Board<M>) -> Self {
        Self { in_order: Tree::in_order(board.own, board.members), board }
    }

    #[inline(always)]
    pub fn barrier(&mut self) -> Result<()> {
        let steps = self.board.begin(Kind::Barrier, 0, if self.board.by_domain.is_flat { 1 } else { 2 });
        self.arrive(steps.start, self.board.by_domain.parent.is_none())?;
        if let Some(parent) = self.board.by_domain.parent {
            self.board.wait_for(once(parent), steps.start + 1)?;
        }
        self.board.note_all_began(steps.start);
        self.relay(steps.start + 1, Span::EMPTY);
        self.board.finish(steps.end);
        Ok(())
    }

    /// Half a barrier: only member 0 waits for all.
    pub fn assemble(&mut self) -> Result<()> {
        let steps = self.board.begin(Kind::Barrier, 0, 1);
        self.arrive(steps.start, self.board.own == 0)?;
        self.board.finish(steps.end);
        Ok(())
    }

    #[inline(always)]
    fn arrive(&mut self, step: u64, waits_for_all: bool) -> Result<()> {
        self.board.wait_for(self.board.by_domain.children.iter().copied(), step)?;
        self.board.room(step, 0, self.board.by_domain.parent.map_or(Readers::All, Readers::One));
        self.board.post(step);
        if waits_for_all { self.board.wait_for(self.board.by_domain.top.iter().copied(), step) } else { Ok(()) }
    }

    /// Posts the data for this member's children, if it has any.
    #[inline(always)]
    pub fn relay(&mut self, step: u64, data: Span) {
        if !self.board.by_domain.children.is_empty() {
            self.board.room(step, data.len(), Readers::Children).append(data);
            self.board.post(step);
        }
    }

    /// Short data travels down the tree with the signal. Long data is read from the root's bank, where the first reader
    /// behind each cache fetches it for the others.
    #[inline(always)]
    pub fn bcast(&mut self, data: Buffer, root: usize) -> Result<()> {
        let pieces = Pieces::pipelined(data.len(), M::BUFFER);
        let steps = self.board.begin(Kind::Bcast, data.len(), pieces.count);
        for (piece, step) in steps.clone().enumerate() {
            let part = pieces.of(data, piece);
            if self.board.own == root {
                part.pack(self.board.room(step, part.len(), Readers::All));
                self.board.post(step);
            } else {
                let (parent, is_short) = (self.board.by_domain.parent.unwrap_or(root), part.len() <= LARGEST_IN_SLOT);
                self.board.wait_for(once(parent), step)?;
                let posted = self.board.posted(if is_short { parent } else { root }, step, part.len());
                self.relay(step, if is_short { posted } else { Span::EMPTY });
                part.unpack(posted);
                if self.board.members == 2 {
                    self.board.note_all_began(steps.start);
                }
            }
            self.board.finish(step + 1);
        }
        Ok(())
    }

    /// `block` gives the room for each member's data. In place, `input` is this member's block.
    #[inline(always)]
    pub fn allgather(
        &mut self,
        input: Buffer,
        is_in_place: bool,
        block: impl Fn(usize) -> Buffer,
        len: usize,
    ) -> Result<()> {
        let (own, members, pieces) = (self.board.own, self.board.members, Pieces::pipelined(len, M::BUFFER));
        let first = self.board.begin(Kind::Allgather, len, pieces.count).start;
        for ahead in 0..pieces.count + LEAD {
            if ahead < pieces.count {
                let (step, part) = (first + ahead as u64, pieces.of(input, ahead));
                let room = self.board.room(step, pieces.len_of(ahead), Readers::All);
                part.pack(room);
                self.board.post(step);
                if !is_in_place {
                    pieces.of(block(own), ahead).unpack(part.flat().unwrap_or(room));
                }
            }
            if let Some(piece) = ahead.checked_sub(LEAD) {
                let step = first + piece as u64;
                self.board.wait_for(0..members, step)?;
                // Each member starts at another, so that they do not all miss on the same lines at once.
                for member in (own + 1..members).chain(0..own) {
                    pieces.of(block(member), piece).unpack(self.board.posted(member, step, pieces.len_of(piece)));
                }
                self.board.finish(step + 1);
            }
        }
        self.board.note_all_began(first);
        Ok(())
    }

    /// Members meet in rounds, in each of which the two partners swap a piece of their blocks. A piece is posted before
    /// its replacement is read, so `input` and `output` may be the same memory. As many rounds as fit share one step.
    #[inline(always)]
    pub fn alltoall(
        &mut self,
        input: impl Fn(usize) -> Buffer,
        output: impl Fn(usize) -> Buffer,
        len: usize,
    ) -> Result<()> {
        let (own, members, pieces) = (self.board.own, self.board.members, Pieces::pipelined(len, M::BUFFER));
        let batches = match pieces.longest * members <= M::BUFFER {
            true => Pieces::new(members, members),
            false => Pieces::new(members, M::BUFFER / pieces.longest),
        };
        let partners = |batch: usize| {
            let rounds = batch * batches.longest..batch * batches.longest + batches.len_of(batch);
            rounds.map(move |round| if round >= own { round - own } else { round + members - own })
        };
        let steps = self.board.begin(Kind::Alltoall, len, pieces.count * batches.count);
        let next = |(piece, batch)| if batch + 1 < batches.count { (piece, batch + 1) } else { (piece + 1, 0) };
        let (mut written, mut read) = ((0, 0), (0, 0));
        for ahead in steps.start..steps.end + LEAD as u64 {
            if ahead < steps.end {
                let ((piece, batch), size) = (written, pieces.len_of(written.0));
                let (room, mut for_itself) = (self.board.room(ahead, size * batches.len_of(batch), Readers::All), None);
                for (at, partner) in partners(batch).enumerate() {
                    let (part, cell) = (pieces.of(input(partner), piece), room.skip(at * size).take(size));
                    match part.flat().filter(|_| partner == own) {
                        Some(flat) => for_itself = Some(flat),
                        None if partner == own => part.pack(*for_itself.insert(cell)),
                        None => part.pack(cell),
                    }
                }
                self.board.post(ahead);
                for_itself.into_iter().for_each(|data| pieces.of(output(own), piece).unpack(data));
                written = next(written);
            }
            if let Some(step) = ahead.checked_sub(LEAD as u64).filter(|step| steps.contains(step)) {
                let ((piece, batch), size) = (read, pieces.len_of(read.0));
                self.board.wait_for(partners(batch), step)?;
                for (at, partner) in partners(batch).enumerate().filter(|&(_, partner)| partner != own) {
                    let posted = self.board.posted(partner, step, size * batches.len_of(batch));
                    pieces.of(output(partner), piece).unpack(posted.skip(at * size).take(size));
                }
                self.board.finish(step + 1);
                read = next(read);
            }
        }
        self.board.note_all_began(steps.start);
        Ok(())
    }
}
