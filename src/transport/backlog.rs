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
    /// They arrive as one piece. The second may be the host's own memory.
    pub parts: [Span; 2],
    pub tag: u16,
    /// It must not overtake the one-sided operations submitted before it.
    pub ordered: bool,
    /// The block goes back to the pool, not to the host.
    pub engine_frees: bool,
    /// Call back even if it leaves at once.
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
