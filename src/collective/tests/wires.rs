//! What carries the messages between the ranks of a test.

use crate::base::span::Span;
use std::collections::HashMap;

/// One rank's send to another, or its receive from it.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub rank: usize,
    pub peer: usize,
    pub is_send: bool,
    pub bytes: Span,
}

pub trait Wires {
    fn start(&mut self, transfer: Transfer);
    /// Gives the rank of each transfer that has ended. If all ranks are waiting, it gives none only in a deadlock.
    fn advance(&mut self, are_all_waiting: bool) -> Vec<usize>;
}

/// A send ends only when it has been received, which is the least that MPI promises.
#[derive(Default)]
pub struct Synchronous {
    /// By sender and receiver.
    unmatched: HashMap<(usize, usize), Span>,
    ended: Vec<usize>,
}

impl Wires for Synchronous {
    fn start(&mut self, Transfer { rank, peer, is_send, bytes }: Transfer) {
        let pair = if is_send { (rank, peer) } else { (peer, rank) };
        let Some(other) = self.unmatched.remove(&pair) else {
            self.unmatched.insert(pair, bytes);
            return;
        };
        let (data, room) = if is_send { (bytes, other) } else { (other, bytes) };
        assert_eq!(data.len(), room.len());
        room.append(data);
        self.ended.extend([rank, peer]);
    }

    fn advance(&mut self, _: bool) -> Vec<usize> {
        std::mem::take(&mut self.ended)
    }
}
