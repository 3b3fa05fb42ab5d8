//! A connection's books, for the simulation to check.

use super::Connection;
use crate::link::rdma::config::CONTROL_CREDITS;
use crate::link::rdma::eager_ring;

#[derive(Clone, Copy, Debug)]
pub enum CreditBug {
    /// The sender gets one that no buffer stands for.
    Forged,
    /// One that was given never comes.
    Lost,
}

impl Connection {
    /// Returns whether there was a credit to tamper with.
    pub fn plant(&mut self, bug: CreditBug) -> bool {
        let credits = &mut self.qps[0].credits;
        let has_one = *credits > 0;
        match bug {
            CreditBug::Forged => *credits += u16::from(has_one),
            CreditBug::Lost => *credits -= u16::from(has_one),
        }
        has_one
    }

    /// With nothing in flight, every credit and token is where it belongs. Gives the buffers that are held for good.
    pub fn audit(&self, theirs: Option<&Self>) -> [usize; 2] {
        let theirs = theirs.filter(|theirs| theirs.is_open() && self.is_open());
        if let Some(theirs) = theirs {
            assert_eq!(
                self.control.credits().0 + theirs.control.credits().1,
                CONTROL_CREDITS,
                "control credits are conserved"
            );
            assert!(
                self.outbound.credits().is_none_or(|credits| credits + theirs.inbound.due() == eager_ring::CREDITS)
            );
            assert!(self.rails.is_idle() && self.early.is_empty());
            assert!(self.qps.iter().all(|qp| qp.has_token_for_transfer()), "tokens come back");
        }
        let queues = self.qps.iter().enumerate().filter_map(|(at, qp)| Some((at, qp.rq.as_ref()?)));
        [CONTROL_CREDITS.into(), queues.map(|(at, rq)| rq.audit(theirs.map(|theirs| theirs.qps[at].credits))).sum()]
    }
}
