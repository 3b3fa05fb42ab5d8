//! The link on the simulated fabric: its books, for the simulation to check, and the links' conformance suite.

mod fuzz;

pub use super::rc::tests::CreditBug;
use super::*;
use crate::base::settings::Settings;
use crate::device::sim::{Fabric, PERSONALITIES, Sim, Traits};
use crate::link::Lifecycle;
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

impl RdmaLink<Sim> {
    /// Returns whether there was a connection to plant it in.
    pub fn plant(&mut self, bug: CreditBug) -> bool {
        self.peers
            .connected()
            .clone()
            .into_iter()
            .any(|index| self.peers[index].open().is_some_and(|(each, _)| each.plant(bug)))
    }

    /// Whether no connection is opening or closing, and no datagram is awaited.
    pub fn is_settled(&self) -> bool {
        let is_steady = |peer: &Peer| peer.connection.as_ref().is_none_or(|each| each.is_open() && !each.is_closing());
        self.peers.iter().all(|peer| is_steady(peer) && !peer.ud.has_timers())
    }

    /// Says whether the peer has an open connection, and whether it has one of our rings.
    pub fn carrier_of(&self, peer: PeerIndex) -> (bool, bool) {
        (
            self.peers.get(peer).is_some_and(Peer::is_connected),
            self.iface.rings.iter().any(|reader| reader.peer == peer),
        )
    }

    /// Starts to close the peer's connection, as if another had outbid it, and lets the peer ask again at once.
    pub fn evict_now(&mut self, peer: PeerIndex) {
        if self.peers.get(peer).is_some() {
            self.retire_connection(peer);
            self.peers[peer].history().retry_at = Duration::ZERO;
        }
    }

    pub fn recall_ring_now(&mut self, peer: PeerIndex) {
        if self.carrier_of(peer).1 {
            self.peers[peer].open().into_iter().for_each(|(each, session)| each.recall_ring(&mut self.iface, session));
        }
    }

    /// With nothing in flight, every credit, token, buffer and registration is where it belongs.
    pub fn audit<'a>(&self, other_end: impl Fn(PeerIndex) -> (&'a Self, PeerIndex)) {
        let mut held = [0; 2];
        for ours in self.peers.iter().filter(|peer| !peer.is_over()) {
            let (link, index) = other_end(ours.session.peer());
            let theirs = link.peers.get(index);
            assert!(
                ours.session.unacknowledged() == 0
                    && theirs.is_none_or(|theirs| theirs.session.received() == ours.session.sent())
            );
            let buffers = ours
                .connection
                .as_ref()
                .map_or([0; 2], |each| each.audit(theirs.and_then(|theirs| theirs.connection.as_deref())));
            held = [held[0] + buffers[0], held[1] + buffers[1]];
        }
        assert_eq!(self.iface.domain.buffers_in_use(), held, "buffers are conserved");
        assert_eq!([self.iface.inbox.heap_bytes(), self.iface.retained.bytes()], [0, 0]);
        assert!(
            self.iface.rings.len() <= self.iface.config.most_rings && !self.iface.domain.has_leaked_a_registration()
        );
    }
}

/// Two links with one kind of adapter, which have a connection if they may.
struct Ends<const ADAPTER: usize, const CONNECTS: bool = true> {
    fabric: Rc<RefCell<Fabric>>,
    ends: [(RdmaLink<Sim>, Address); 2],
}

impl<const ADAPTER: usize, const CONNECTS: bool> Ends<ADAPTER, CONNECTS> {
    fn settle(&mut self) {
        loop {
            for (link, _) in &mut self.ends {
                link.maintain(Duration::ZERO);
                while let Some(notice) = link.next_notice() {
                    match notice {
                        Notice::Caller(address) => link.answer(0, Some(&address)),
                        notice => assert!(matches!(notice, Notice::Overdue | Notice::Unlisted(_))),
                    }
                }
            }
            if std::iter::from_fn(|| self.fabric.borrow_mut().step().then_some(())).count() == 0 {
                return;
            }
        }
    }
}

impl<const ADAPTER: usize, const CONNECTS: bool> Default for Ends<ADAPTER, CONNECTS> {
    fn default() -> Self {
        let fabric = Rc::default();
        let settings =
            if CONNECTS { "receive_queues=P,256,32:P,20k,16,15,1 eager_rdma_threshold=4" } else { "max_connections=0" };
        let ends = [1, 2].map(|id| open(&fabric, PERSONALITIES[ADAPTER].traits(), settings, id));
        let mut pair = Self { fabric, ends };
        let address = pair.ends[1].1.clone();
        while !pair.sender().0.reaches(&address).unwrap() {}
        pair.sender().0.call(0, &address).unwrap();
        while CONNECTS && !pair.sender().0.carrier_of(0).0 {
            assert!(pair.sender().0.is_connection_near(0, 0));
        }
        pair
    }
}

impl<const ADAPTER: usize, const CONNECTS: bool> Pair for Ends<ADAPTER, CONNECTS> {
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

conformance!(over_mlx5_infiniband, Ends<0>);
conformance!(over_mlx5_roce, Ends<1>);
conformance!(over_e810_with_intels_driver, Ends<2>);
conformance!(over_e810_with_linuxs_driver, Ends<3>);
conformance!(over_e810_iwarp, Ends<4>);
conformance!(over_bnxt_re, Ends<5>);
conformance!(over_cxgb4, Ends<6>);
conformance!(over_qedr, Ends<7>);
conformance!(over_datagrams, Ends<0, false>);
