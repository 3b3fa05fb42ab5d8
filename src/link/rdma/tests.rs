//! The link on the simulated fabric: its books, for the simulation to check, and the links' conformance suite.

use super::rc::connection::Stage;
use super::rc::control_state::CONTROL_CREDITS;
use super::rc::eager_ring;
use super::wire::header::{MOST_QPS, RING};
use super::*;
use crate::base::settings::Settings;
use crate::device::sim::{Fabric, Sim, Traits};
use crate::link::address::tests::example;
use crate::link::conformance::{Pair, conformance};
use crate::memory::Watcher;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

/// For tests that release no memory while its link lives.
struct NothingIsReleased;

impl Watcher for NothingIsReleased {
    fn watch(&mut self, _: Range<usize>) -> bool {
        true
    }

    fn is_settled(&mut self) -> bool {
        true
    }

    fn drain(&mut self, _: &mut dyn FnMut(Range<usize>)) {}
}

pub fn open(fabric: &Rc<RefCell<Fabric>>, traits: Traits, settings: &str, id: u64) -> (RdmaLink<Sim>, Address) {
    let mut address = Address { token: [id as u8; 16], host_name: format!("host{id}").into(), ..example(id) };
    let settings = Settings::parse(settings).unwrap();
    let config = Config::read(&settings).unwrap();
    address.mode = Mode::read(&settings);
    let watcher = Box::new(|| Some(Box::new(NothingIsReleased) as Box<dyn Watcher>));
    (RdmaLink::open(Sim::new(fabric, traits), config, watcher, &mut address), address)
}

#[derive(Clone, Copy, Debug)]
pub enum CreditBug {
    /// The sender gets one that no buffer stands for.
    Forged,
    /// One that was given never comes.
    Lost,
}

impl RdmaLink<Sim> {
    /// Returns whether there was a connection to plant it in.
    pub fn plant(&mut self, bug: CreditBug) -> bool {
        let Some(connection) = self.connections.iter_mut().flatten().find(|each| each.credits[1] > 0) else {
            return false;
        };
        match bug {
            CreditBug::Forged => connection.credits[1] += 1,
            CreditBug::Lost => connection.credits[1] -= 1,
        }
        true
    }

    /// Whether every connection is open, or has ended.
    pub fn is_settled(&self) -> bool {
        self.domain.calls.is_empty() && self.domain.datagram_bytes == 0
    }

    /// With nothing in flight, every credit, token, buffer and registration is where it belongs.
    pub fn audit<'a>(&self, other_end: impl Fn(PeerIndex) -> (&'a Self, PeerIndex)) {
        let mut shares = vec![[0; MOST_QPS]; self.domain.nics.len()];
        for ours in self.connections.iter().flatten().filter(|each| each.stage == Stage::Open) {
            let (link, index) = other_end(ours.peer);
            let theirs = link.connection(index).unwrap();
            assert_eq!((ours.sent, ours.acked), (theirs.received, theirs.received));
            assert_eq!(ours.control.credits + theirs.control.due, CONTROL_CREDITS, "control credits are conserved");
            assert_eq!(
                ours.credits[RING] + theirs.ring_due,
                if theirs.reader.is_some() { eager_ring::CREDITS } else { 0 }
            );
            assert!(ours.transfers.is_idle() && ours.transfers.reads_left == ours.terms.reads);
            assert!(ours.rails.extra_parts.is_empty() && ours.rails.own.iter().all(|rail| rail.transfers.is_idle()));
            assert!(ours.early.is_empty() && ours.session.partial.iter().all(Vec::is_empty) && ours.owes_nothing());
            for (at, qp) in ours.qps.iter().enumerate() {
                assert_eq!(theirs.credits[at], qp.rq.granted, "credits are conserved");
                assert_eq!(qp.rq.granted + qp.rq.due, qp.rq.share, "credits are conserved");
                assert!(qp.has_token(qp.depth / 2), "tokens come back");
            }
        }
        // One that has just been found broken still has its share.
        for ours in self.connections.iter().flatten() {
            for (at, qp) in ours.qps.iter().enumerate().filter(|(_, qp)| qp.rq.is_shared()) {
                shares[ours.adapter][at] += usize::from(qp.rq.share);
            }
        }
        for (nic, shares) in self.domain.nics.iter().zip(shares) {
            assert_eq!(nic.send_buffers.in_use(), 0);
            for (queue, shares) in
                nic.shared.iter().zip(shares).filter_map(|(queue, shares)| Some((queue.as_ref()?, shares)))
            {
                assert_eq!(queue.spare + shares, queue.buffers.all.len(), "shared buffers are conserved");
            }
        }
        assert_eq!([self.domain.inbox.heap_bytes(), self.domain.datagram_bytes], [0, 0]);
        assert!(self.domain.rings.len() <= self.domain.config.most_rings);
        assert!(!self.domain.regions.is_empty() || self.domain.cache.references() == 0);
    }
}

/// Two links that are connected, with every share as large as it gets.
struct Ends<const IS_IWARP: bool> {
    fabric: Rc<RefCell<Fabric>>,
    ends: [(RdmaLink<Sim>, Address); 2],
}

impl<const IS_IWARP: bool> Ends<IS_IWARP> {
    fn settle(&mut self) {
        loop {
            for (link, _) in &mut self.ends {
                link.maintain(Duration::ZERO);
                while let Some(notice) = link.next_notice() {
                    let Notice::Caller(address) = notice else { panic!("only calls are expected") };
                    link.answer(0, Some(&address));
                }
            }
            if std::iter::from_fn(|| self.fabric.borrow_mut().step().then_some(())).count() == 0 {
                return;
            }
        }
    }
}

impl<const IS_IWARP: bool> Default for Ends<IS_IWARP> {
    fn default() -> Self {
        let fabric = Rc::default();
        let settings = "receive_queues=P,256,32:P,20k,16,15,1 eager_rdma_threshold=4";
        let ends = [1, 2].map(|id| open(&fabric, Traits::roomy(IS_IWARP), settings, id));
        let mut pair = Self { fabric, ends };
        let address = pair.ends[1].1.clone();
        while !pair.sender().0.reaches(&address).unwrap() {}
        pair.sender().0.call(0, &address).unwrap();
        pair
    }
}

impl<const IS_IWARP: bool> Pair for Ends<IS_IWARP> {
    type Link = RdmaLink<Sim>;

    fn sender(&mut self) -> (&mut Self::Link, &Address) {
        self.settle();
        let [(link, _), (_, address)] = &mut self.ends;
        (link, address)
    }

    fn receiver(&mut self) -> &mut Self::Link {
        self.settle();
        &mut self.ends[1].0
    }
}

conformance!(over_roce, Ends<false>);
conformance!(over_iwarp, Ends<true>);
