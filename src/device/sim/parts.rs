//! What the simulated adapters hold.

use crate::base::span::Span;
use crate::device::{Adapter, Completion, Event, Partner, QpSpec, Sge, Verb, Work};
use std::collections::VecDeque;
use std::ops::Range;

pub struct Host {
    pub adapter: Adapter,
    pub events: VecDeque<Event>,
    /// A bit for each rail whose cable is out.
    pub cut: u8,
    pub qps_made: [u32; 8],
    /// An armed completion queue has fired.
    pub is_alarmed: bool,
    /// The queue pair whose atomic has read its word and not yet written it.
    pub atomic_under_way: Option<usize>,
}

impl Host {
    pub fn new(adapter: Adapter) -> Self {
        Self { adapter, events: VecDeque::new(), cut: 0, qps_made: [0; 8], is_alarmed: false, atomic_under_way: None }
    }
}

pub struct Region {
    pub host: usize,
    pub adapter: usize,
    pub memory: Span,
    pub access: u8,
    pub is_dmabuf: bool,
}

#[derive(Default)]
pub struct CompletionQueue {
    pub host: usize,
    pub depth: usize,
    /// Each with its queue pair, and how many of its send slots polling it frees.
    pub entries: VecDeque<(Completion, usize, usize)>,
    pub armed_only_for_urgent: Option<bool>,
}

#[derive(Default)]
pub struct ReceiveQueue {
    pub depth: usize,
    pub posted: VecDeque<(u64, Sge)>,
}

pub struct Request {
    pub id: u64,
    pub verb: Verb,
    pub sges: Vec<Sge>,
    pub signalled: bool,
    /// Read as late as is allowed.
    pub data: Option<Vec<u8>>,
    /// What of a write has not landed.
    pub unlanded: Option<Vec<Range<usize>>>,
    pub old_word: Option<u64>,
}

impl Request {
    pub fn new(Work { id, verb, sges, signalled, .. }: Work<'_>) -> Self {
        Self { id, verb, sges: sges.into(), signalled, data: None, unlanded: None, old_word: None }
    }

    pub fn is_answered(&self) -> bool {
        !matches!(self.verb, Verb::Send | Verb::UrgentSend | Verb::Write(_))
    }
}

pub struct QueuePair {
    pub host: usize,
    pub number: u32,
    pub spec: QpSpec,
    pub receives: usize,
    pub partner: Option<(usize, Partner)>,
    pub is_halted: bool,
    pub has_received: bool,
    /// The first `executed` have taken effect, and the first `completed` have been reported.
    pub requests: VecDeque<Request>,
    pub executed: usize,
    pub completed: usize,
    pub slots_in_use: usize,
    pub unreported: usize,
    /// How many requests after the completed ones have had their slots freed by a later completion.
    pub overtaken: usize,
}

impl QueuePair {
    pub fn new(host: usize, number: u32, spec: QpSpec, receives: usize) -> Self {
        let (partner, is_halted, has_received, requests, executed, completed, slots_in_use, unreported) =
            Default::default();
        Self {
            host,
            number,
            spec,
            receives,
            partner,
            is_halted,
            has_received,
            requests,
            executed,
            completed,
            slots_in_use,
            unreported,
            overtaken: 0,
        }
    }
}
