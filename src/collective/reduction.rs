//! Reduce and allreduce among the members of one host.
//!
//! Operands are always combined in an order that only the number of members and the length decide.

use super::board::{Kind, LARGEST_IN_SLOT, Readers};
use super::local::{Local, Pieces};
use super::traits::{Memory, Operation, Waiting};
use super::tree::WIDEST;
use crate::base::buffer::Buffer;
use crate::base::cpu::CACHE_LINE;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;
use std::iter::once;

/// Splitting a reduction costs one more wait, in which a member could have read about this many bytes.
const WORTH_A_WAIT: usize = 8192;
/// Up to so many members, each share of a long reduction takes an operand from all. More are split into groups.
const MOST_UNGROUPED: usize = 2 * WIDEST;

/// Ranges of members that differ in size by one at most.
#[derive(Clone, Copy)]
struct Groups {
    members: usize,
    count: usize,
}

impl Groups {
    #[inline(always)]
    fn new(members: usize) -> Self {
        Self { members, count: if members <= MOST_UNGROUPED { 1 } else { members.div_ceil(WIDEST) } }
    }

    fn first(self, group: usize) -> usize {
        group * self.members / self.count
    }

    fn of(self, member: usize) -> usize {
        ((member + 1) * self.count - 1) / self.members
    }

    /// Each group reduces its own operands, and then one group reduces the results of all.
    #[inline(always)]
    fn levels(self) -> usize {
        self.count.min(2)
    }
}

/// Combines so many operands, which are numbered in the order of their ranks, into `result`.
#[inline(always)]
fn fold(count: usize, operand: impl Fn(usize) -> Span, result: Span, operation: &impl Operation) {
    result.append(operand(count - 1));
    for at in (0..count - 1).rev() {
        operation.combine(operand(at), result);
    }
}

/// As `fold` into the bank, and gives the member's `own` output its copy before readers take those lines out of its cache.
#[inline(always)]
fn fold_and_keep(count: usize, operand: impl Fn(usize) -> Span, result: Span, own: Option<Span>, op: &impl Operation) {
    // A fold in the member's own memory is faster, as the bank's lines are then written only once.
    match own.filter(|own| (0..count).all(|at| operand(at).start() != own.start())) {
        Some(own) => {
            fold(count, operand, own, op);
            result.append(own);
        }
        None => {
            fold(count, operand, result, op);
            own.into_iter().for_each(|own| _ = own.append(result));
        }
    }
}

/// Gives contiguous room for the buffer's bytes: its own, or some that `spare` keeps.
#[inline(always)]
pub fn flat_room(buffer: Buffer, spare: &mut Option<Storage>) -> Result<Span> {
    match buffer.flat() {
        Some(flat) => Ok(flat),
        None => Ok(spare.insert(Storage::try_new(buffer.len())?).span()),
    }
}

impl<M: Memory + Waiting> Local<M> {
    /// Without a root, every member gets the result. The two buffers may be the same memory, and an element must fit a
    /// buffer of the bank.
    #[inline(always)]
    pub fn reduce(&mut self, input: Buffer, output: Buffer, root: Option<usize>, op: &impl Operation) -> Result<()> {
        let (len, needless_operands) = (input.len(), self.board.members.clamp(2, MOST_UNGROUPED) - 2);
        let cost_of_splitting = WORTH_A_WAIT * Groups::new(self.board.members).levels();
        match len <= LARGEST_IN_SLOT || (len <= M::BUFFER && len * needless_operands <= cost_of_splitting) {
            true => self.reduce_whole(input, output, root, op),
            false => self.reduce_in_shares(input, output, root, op),
        }
    }

    /// Partial results go up the tree. Then the root, or else each member at the top, combines those of the top.
    #[inline(always)]
    fn reduce_whole(&mut self, input: Buffer, output: Buffer, root: Option<usize>, op: &impl Operation) -> Result<()> {
        let (own, len, mut spare) = (self.board.own, input.len(), None);
        let steps = self.board.begin(Kind::Reduce, len, if root.is_some() || self.in_order.is_flat { 1 } else { 2 });
        let (up, down) = (steps.start, steps.start + 1);
        let room = self.board.room(up, len, self.in_order.parent.or(root).map_or(Readers::All, Readers::One));
        if self.in_order.children.is_empty() {
            input.pack(room);
        } else {
            let (first, children) = (flat_room(input, &mut spare)?, &self.in_order.children);
            spare.iter().for_each(|copy| input.pack(copy.span()));
            self.board.wait_for(children.iter().copied(), up)?;
            let operand = |at: usize| if at == 0 { first } else { self.board.posted(children[at - 1], up, len) };
            fold(1 + children.len(), operand, room, op);
        }
        self.board.post(up);
        match (root, self.board.by_domain.parent) {
            (Some(root), _) if root != own => {}
            (None, Some(parent)) => {
                self.board.wait_for(once(parent), down)?;
                self.board.note_all_began(up);
                let result = self.board.posted(parent, down, len);
                self.relay(down, result);
                output.unpack(result);
            }
            _ => {
                let (result, top) = (flat_room(output, &mut spare)?, &self.in_order.top);
                // Readers may have taken the posted copy of this member's operand out of its cache.
                let is_intact = |flat: &Span| self.in_order.children.is_empty() && flat.start() != result.start();
                let at_hand = input.flat().filter(is_intact);
                self.board.wait_for(top.iter().copied(), up)?;
                fold(
                    top.len(),
                    #[inline(always)]
                    |at| match at_hand {
                        Some(flat) if top[at] == own => flat,
                        _ => self.board.posted(top[at], up, len),
                    },
                    result,
                    op,
                );
                self.board.note_all_began(up);
                if root.is_none() {
                    self.relay(down, result);
                }
                if output.flat().is_none() {
                    output.unpack(result);
                }
            }
        }
        self.board.finish(steps.end);
        Ok(())
    }

    /// All members post a piece, and then each posts the result of its share of the elements for its group. Of several
    /// groups, each in turn then combines the results of all, in a third step. Three pieces are under way at a time.
    #[inline(never)]
    fn reduce_in_shares(
        &mut self,
        input: Buffer,
        output: Buffer,
        root: Option<usize>,
        op: &impl Operation,
    ) -> Result<()> {
        let (own, groups, element) = (self.board.own, Groups::new(self.board.members), op.element());
        let (own_group, levels) = (groups.of(own), groups.levels() as u64);
        let group = groups.first(own_group)..groups.first(own_group + 1);
        let (share, most_shares) = (own - group.start, groups.first(1));
        let unit = if CACHE_LINE.is_multiple_of(element) { CACHE_LINE } else { element };
        let pieces = Pieces::new(input.len(), M::BUFFER / unit * unit);
        let steps = self.board.begin(Kind::Reduce, input.len(), (1 + groups.levels()) * pieces.count);
        let parts = |piece: usize| {
            let (operands, len) = (steps.start + (1 + levels) * piece as u64, pieces.len_of(piece));
            (operands, len, Pieces::new(len, len.div_ceil(most_shares).next_multiple_of(unit)))
        };
        // A member posts the part up to the end of its own share last, so two members fill the same lines.
        let front = |member: usize, len: usize, shares: Pieces| len.min((member - group.start + 1) * shares.longest);
        // In contiguous memory, a member's operand for its own share need not pass through the bank.
        let own_share = |piece: usize, shares: Pieces| shares.of(pieces.of(input, piece), share).flat();
        let gets_result = root.is_none_or(|root| root == own);
        let own_output =
            |piece: usize, shares: Pieces| shares.of(pieces.of(output, piece), share).flat().filter(|_| gets_result);
        for turn in 0..pieces.count + 2 {
            let piece_behind = |lag: usize| turn.checked_sub(lag).filter(|&piece| piece < pieces.count);
            if let Some(piece) = piece_behind(2).filter(|_| groups.count > 1) {
                let (operands, _, shares) = parts(piece);
                if piece % groups.count == own_group && share < shares.count {
                    let holder = |group| groups.first(group) + share;
                    let result = self.board.room(operands + 2, shares.len_of(share), Readers::All);
                    self.board.wait_for((0..groups.count).map(holder), operands + 1)?;
                    let partial = |group| self.board.posted(holder(group), operands + 1, result.len());
                    fold_and_keep(groups.count, partial, result, own_output(piece, shares), op);
                    self.board.post(operands + 2);
                }
                // This frees the buffers that the others fill in their next turn, so they need not wait for this one's end.
                self.board.finish(operands + 2);
            }
            if let Some(piece) = piece_behind(0) {
                let ((operands, len, shares), part) = (parts(piece), pieces.of(input, piece));
                let (room, front) = (self.board.room(operands, len, Readers::All), front(own, len, shares));
                part.take(front - own_share(piece, shares).map_or(0, Span::len)).pack(room.skip(len - front));
                part.skip(front).pack(room);
                self.board.post(operands);
            }
            if let Some(piece) = piece_behind(1)
                && let (operands, len, shares) = parts(piece)
                && share < shares.count
            {
                let result = self.board.room(operands + 1, shares.len_of(share), Readers::All);
                self.board.wait_for(group.clone(), operands)?;
                let posted = |member| {
                    let (start, front) = (share * shares.longest, front(member, len, shares));
                    self.board.posted(member, operands, len).skip(start + if start < front { len } else { 0 } - front)
                };
                let operand = |at| match own_share(piece, shares).filter(|_| at == share) {
                    Some(flat) => flat,
                    None => posted(group.start + at).take(result.len()),
                };
                fold_and_keep(
                    group.len(),
                    operand,
                    result,
                    own_output(piece, shares).filter(|_| groups.count == 1),
                    op,
                );
                self.board.post(operands + 1);
            }
            if let Some(piece) = piece_behind(2) {
                let ((operands, _, shares), first) = (parts(piece), groups.first(piece % groups.count));
                if gets_result {
                    self.board.wait_for(first..first + shares.count, operands + levels)?;
                    self.board.note_all_began(steps.start);
                    for at in (0..shares.count).filter(|at| first + at != own || output.flat().is_none()) {
                        let result = self.board.posted(first + at, operands + levels, shares.len_of(at));
                        shares.of(pieces.of(output, piece), at).unpack(result);
                    }
                }
                self.board.finish(operands + levels + 1);
            }
        }
        Ok(())
    }
}
