//! Reduce and allreduce among the members of one host.
//!
//! Operands are always combined in an order that only the number of members and the length decide.

use super::board::{Kind, LARGEST_IN_SLOT};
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
/// A share has an operand from every member, where the tree has two groups' worth. Each costs as much as this many bytes.
const WORTH_AN_OPERAND: usize = 512;

/// Combines the operands, which are in the order of their ranks, into `result`.
#[inline(always)]
fn fold(operands: impl DoubleEndedIterator<Item = Span>, result: Span, operation: &impl Operation) {
    let mut operands = operands.rev();
    result.append(operands.next().expect("there is an operand"));
    operands.for_each(|left| operation.combine(left, result));
}

/// Gives contiguous room for the buffer's bytes: its own, or some that `spare` keeps.
#[inline(always)]
pub fn flat_room(buffer: Buffer, spare: &mut Option<Storage>) -> Result<Span> {
    buffer.flat().map_or_else(|| Ok(spare.insert(Storage::try_new(buffer.len())?).span()), Ok)
}

impl<M: Memory + Waiting> Local<M> {
    /// Without a root, every member gets the result. The two buffers may be the same memory, and an element must fit a
    /// buffer of the bank.
    #[inline(always)]
    pub fn reduce(&mut self, input: Buffer, output: Buffer, root: Option<usize>, op: &impl Operation) -> Result<()> {
        let (len, needless_operands) = (input.len(), self.board.members.clamp(2, 2 * WIDEST) - 2);
        let cost_of_splitting = WORTH_A_WAIT + self.board.members.saturating_sub(2 * WIDEST) * WORTH_AN_OPERAND;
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
        let room = self.board.room(up, len);
        if self.in_order.children.is_empty() {
            input.pack(room);
        } else {
            let (operand, children) = (flat_room(input, &mut spare)?, self.in_order.children.iter().copied());
            spare.iter().for_each(|copy| input.pack(copy.span()));
            self.board.wait_for(children.clone(), up)?;
            fold(once(operand).chain(children.map(|child| self.board.posted(child, up, len))), room, op);
        }
        self.board.post(up);
        match (root, self.by_domain.parent) {
            (Some(root), _) if root != own => {}
            (None, Some(parent)) => {
                self.board.wait_for(once(parent), down)?;
                self.board.note_all_began(up);
                let result = self.board.posted(parent, down, len);
                self.relay(down, result);
                output.unpack(result);
            }
            _ => {
                let (result, top) = (flat_room(output, &mut spare)?, self.in_order.top.iter().copied());
                // Readers may have taken the posted copy of this member's operand out of its cache.
                let is_intact = |flat: &Span| self.in_order.children.is_empty() && flat.start() != result.start();
                let at_hand = input.flat().filter(is_intact);
                let operand =
                    |member| at_hand.filter(|_| member == own).unwrap_or_else(|| self.board.posted(member, up, len));
                self.board.wait_for(top.clone(), up)?;
                fold(top.map(operand), result, op);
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

    /// Each piece takes two steps: all members post it, and then each posts the result of its share of the elements.
    /// Three pieces are under way at a time.
    #[inline(never)]
    fn reduce_in_shares(
        &mut self,
        input: Buffer,
        output: Buffer,
        root: Option<usize>,
        op: &impl Operation,
    ) -> Result<()> {
        let (own, members, element) = (self.board.own, self.board.members, op.element());
        let unit = if CACHE_LINE.is_multiple_of(element) { CACHE_LINE } else { element };
        let pieces = Pieces::new(input.len(), M::BUFFER / unit * unit);
        let steps = self.board.begin(Kind::Reduce, input.len(), 2 * pieces.count);
        let parts = |piece: usize| {
            let (operands, len) = (steps.start + 2 * piece as u64, pieces.len_of(piece));
            (operands, len, Pieces::new(len, len.div_ceil(members).next_multiple_of(unit)))
        };
        // A member posts the part up to the end of its own share last, so two members fill the same lines.
        let front = |member: usize, len: usize, shares: Pieces| len.min((member + 1) * shares.longest);
        // In contiguous memory, a member's operand for its own share need not pass through the bank.
        let own_share = |piece: usize, shares: Pieces| shares.of(pieces.of(input, piece), own).flat();
        for turn in 0..pieces.count + 2 {
            let piece_behind = |lag: usize| turn.checked_sub(lag).filter(|&piece| piece < pieces.count);
            if let Some(piece) = piece_behind(0) {
                let ((operands, len, shares), part) = (parts(piece), pieces.of(input, piece));
                let (room, front) = (self.board.room(operands, len), front(own, len, shares));
                part.take(front - own_share(piece, shares).map_or(0, Span::len)).pack(room.skip(len - front));
                part.skip(front).pack(room);
                self.board.post(operands);
            }
            if let Some(piece) = piece_behind(1)
                && let (operands, len, shares) = parts(piece)
                && own < shares.count
            {
                let result = self.board.room(operands + 1, shares.len_of(own));
                self.board.wait_for(0..members, operands)?;
                let posted = |member| {
                    let (start, front) = (own * shares.longest, front(member, len, shares));
                    self.board.posted(member, operands, len).skip(start + if start < front { len } else { 0 } - front)
                };
                let operand = |member| match own_share(piece, shares).filter(|_| member == own) {
                    Some(flat) => flat,
                    None => posted(member).take(result.len()),
                };
                fold((0..members).map(operand), result, op);
                self.board.post(operands + 1);
            }
            if let Some(piece) = piece_behind(2) {
                let (operands, _, shares) = parts(piece);
                if root.is_none_or(|root| root == own) {
                    self.board.wait_for(0..shares.count, operands + 1)?;
                    self.board.note_all_began(steps.start);
                    for member in 0..shares.count {
                        let result = self.board.posted(member, operands + 1, shares.len_of(member));
                        shares.of(pieces.of(output, piece), member).unpack(result);
                    }
                }
                self.board.finish(operands + 2);
            }
        }
        Ok(())
    }
}
