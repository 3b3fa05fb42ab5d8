//! Fragments that wait for room on the link.

use super::events::{Completion, Disposal};
use crate::base::pool::Block;
use crate::base::span::Span;
use crate::link::Ticket;
use std::collections::VecDeque;

/// A descriptor, as its host has filled it in.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub block: Block,
    /// The two parts arrive as one fragment. The second may be the host's own memory.
    pub parts: [Span; 2],
    pub tag: u16,
    /// Whether the send must wait for the one-sided operations submitted before it.
    pub ordered: bool,
    /// Whether the block goes back to the pool afterwards, and not to the host.
    pub engine_frees: bool,
    /// Whether the callback runs even if the fragment leaves at once.
    pub always_call_back: bool,
    pub completion: Completion,
}

impl Outgoing {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.parts[0].len() + self.parts[1].len()
    }

    #[inline(always)]
    pub(super) fn write(&self, room: Span) {
        room.append(self.parts[0]).append(self.parts[1]);
    }

    #[inline(always)]
    pub(super) fn disposal(&self) -> Disposal {
        if self.engine_frees { Disposal::ToPool(self.block) } else { Disposal::ToHost(self.block) }
    }
}

pub struct Queued {
    pub outgoing: Outgoing,
    pub ticket: Ticket,
}

pub type Backlog = VecDeque<Queued>;
