//! Damage to what is in flight, for the fuzz targets, and the errors with which an adapter answers what follows from it.

use super::Fabric;
use crate::base::fuzz::Input;
use crate::device::{Failure, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, Verb};

impl Fabric {
    /// Damages, repeats or drops a datagram.
    pub fn tamper_with_a_datagram(&mut self, input: &mut Input<'_>) {
        let at = input.below(self.datagrams.len().max(1));
        let Some(datagram) = self.datagrams.get_mut(at) else { return };
        let twin = datagram.clone();
        match input.below(8) {
            7 => return drop(self.datagrams.remove(at)),
            6 => {}
            _ => input.damage(&mut datagram.bytes),
        }
        self.datagrams.extend(input.flag().then_some(twin));
    }

    /// Gives the bytes of a send or a write that has not begun to take effect, and says whether it is a write.
    pub fn bytes_in_flight(&mut self, input: &mut Input<'_>) -> Option<(&mut Vec<u8>, bool)> {
        let qp = *self.busy.get(input.below(self.busy.len().max(1)))?;
        let at = self.qps[qp].executed + input.below((self.qps[qp].requests.len() - self.qps[qp].executed).max(1));
        self.qps[qp].requests.get(at).filter(|request| request.unlanded.is_none())?;
        self.read_data(qp, at);
        let request = &mut self.qps[qp].requests[at];
        Some((request.data.as_mut()?, matches!(request.verb, Verb::Write(_))))
    }

    /// Says how the next request fails, if a peer's false word has made it one that the fabric would panic at.
    pub(super) fn refusal(&mut self, qp: usize, other: usize) -> Option<Failure> {
        self.read_data(qp, self.qps[qp].executed);
        let (ours, theirs) = (&self.qps[qp], &self.qps[other]);
        let is_unannounced = self.is_iwarp(qp) && !ours.partner?.1.is_caller && !ours.has_received;
        if qp == other
            || theirs.partner.is_none_or(|(back, _)| back != qp)
            || (is_unannounced && theirs.requests.is_empty())
        {
            return Some(Failure::NoAnswer);
        }
        let request = &ours.requests[ours.executed];
        let len = request.data.as_ref().map_or_else(|| request.sges.iter().map(|sge| sge.len as usize).sum(), Vec::len);
        let (at, access) = match request.verb {
            Verb::Write(at) => (at, REMOTE_WRITE),
            Verb::Read(at) => (at, REMOTE_READ),
            Verb::FetchAdd(at, _) | Verb::CompareSwap { at, .. } => (at, REMOTE_ATOMIC),
            Verb::Send | Verb::UrgentSend => {
                let buffer = self.receive_queues[theirs.receives].posted.front();
                return buffer.is_none_or(|(_, sge)| len > sge.len as usize).then_some(Failure::Refused);
            }
        };
        let is_allowed = self.regions.get(&(at.key ^ 1)).is_some_and(|region| {
            (region.host, region.adapter, region.access & access) == (theirs.host, theirs.spec.port.into(), access)
                && region.memory.part_at(at.address, len).is_some()
                && (access != REMOTE_ATOMIC || at.address.is_multiple_of(8))
        });
        (len > 0 && !is_allowed).then_some(Failure::Refused)
    }
}
