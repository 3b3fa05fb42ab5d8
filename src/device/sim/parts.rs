//! What the simulated adapters hold.

use crate::base::span::Span;
use crate::device::{Adapter, Completion, Event, Partner, QpSpec, Sge, Verb, Work};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

pub const FIRST_DATAGRAM_BUFFERS: usize = 32;
pub const MOST_DATAGRAM_BUFFERS: usize = 2048;
/// About what a UDP socket holds under Linux's default limit.
const UDP_BUFFERS: usize = 96;

/// One process. What the processes of a machine share is counted in the first of them.
pub struct Host {
    pub adapter: Adapter,
    pub machine: usize,
    pub lid: u16,
    pub events: VecDeque<Event>,
    datagrams: VecDeque<(u8, Vec<u8>)>,
    /// For each port, the datagrams that are unread, and how many it can hold.
    unread: [usize; 8],
    pub datagram_buffers: [usize; 8],
    pub wakes_for_any_datagram: bool,
    /// A bit for each rail whose cable is out.
    pub cut: u8,
    pub has_registered: bool,
    pub qps_made: [u32; 8],
    pub qps_alive: [usize; 8],
    /// When the machine's adapter will have run all commands, and when it will have run this process's.
    pub adapter_free_at: Duration,
    pub busy_until: Duration,
    /// An armed completion queue has fired.
    pub is_alarmed: bool,
    /// The queue pair whose atomic has read its word and not yet written it.
    pub atomic_under_way: Option<usize>,
}

impl Host {
    pub fn new(adapter: Adapter, machine: usize, lid: u16, by_udp: bool) -> Self {
        let (events, datagrams, unread, cut, qps_made, qps_alive, adapter_free_at, busy_until, is_alarmed) =
            Default::default();
        let datagram_buffers = [if by_udp { UDP_BUFFERS } else { FIRST_DATAGRAM_BUFFERS }; 8];
        let (wakes_for_any_datagram, atomic_under_way) = (by_udp, None);
        Self {
            adapter,
            machine,
            lid,
            events,
            datagrams,
            unread,
            datagram_buffers,
            wakes_for_any_datagram,
            cut,
            qps_made,
            qps_alive,
            adapter_free_at,
            busy_until,
            is_alarmed,
            atomic_under_way,
            has_registered: false,
        }
    }

    /// A datagram that finds no buffer is lost.
    pub fn receive_datagram(&mut self, port: u8, bytes: Vec<u8>, is_urgent: bool) {
        if self.unread[usize::from(port)] < self.datagram_buffers[usize::from(port)] {
            self.unread[usize::from(port)] += 1;
            self.datagrams.push_back((port, bytes));
            self.is_alarmed |= is_urgent || self.wakes_for_any_datagram;
        }
    }

    pub fn take_datagram(&mut self, may: bool) -> Option<(u8, Vec<u8>)> {
        may.then(|| self.datagrams.pop_front())?.inspect(|(port, _)| self.unread[usize::from(*port)] -= 1)
    }
}

#[derive(Clone)]
pub struct Datagram {
    pub host: usize,
    pub port: u8,
    pub bytes: Vec<u8>,
    pub is_urgent: bool,
}

/// Bytes of a write that the target's adapter has acknowledged, and that have not reached memory.
pub struct Landing {
    pub adapter: (usize, u8),
    pub place: Span,
    pub bytes: Vec<u8>,
    pub is_relaxed: bool,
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
    pub is_destroyed: bool,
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
            is_destroyed: false,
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
