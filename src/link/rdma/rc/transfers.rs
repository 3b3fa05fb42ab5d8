//! Puts, gets and atomics that the adapter carries out, striped over the rails of a connection.

use super::connection::Connection;
use super::rail::SMALLEST_STRIPED;
use super::transfer_queue::{Carrier, Transfers};
use crate::device::{Device, Remote};
use crate::link::rdma::nic::domain::Domain;
use crate::link::{Movement, Notice, Start, Transfer};

impl Connection {
    /// `post_transfers` must follow.
    pub fn start_transfer(&mut self, domain: &mut Domain<impl Device>, transfer: &Transfer<'_>) -> Start {
        let &Transfer { ticket, movement, local, address, region, .. } = transfer;
        let (adapter, can_read) = (&domain.device.adapters()[self.adapter], self.terms.reads > 0);
        let is_possible = match movement {
            Movement::Put if local.len() >= SMALLEST_STRIPED && self.sends_in_bulk(domain) => false,
            Movement::Put => local.len() > 0 && (can_read || !adapter.is_iwarp),
            Movement::Get => local.len() > 0 && can_read,
            Movement::Word(_) => {
                can_read && adapter.has_atomics && region.atomic_adapter == Some(self.their_adapter as u8)
            }
        };
        let is_possible = is_possible && domain.can_use(transfer.local_region, self.adapter);
        let Some(key) = region.key_on(self.their_adapter).filter(|_| is_possible) else { return Start::Declined };
        let mut own_part = local;
        for (rail, key, len) in self.rails.stripes(region, local.len()) {
            let (kept, rail) = (own_part.len() - len, &mut self.rails.own[rail]);
            if !domain.can_use(transfer.local_region, rail.adapter) {
                continue;
            }
            let remote = Remote { address: address + kept as u64, key };
            rail.transfers.queue(domain, rail.adapter, &Transfer { local: own_part.skip(kept), ..*transfer }, remote);
            *self.rails.extra_parts.entry(ticket).or_default() += 1;
            domain.counters.striped_bytes += len as u64;
            own_part = own_part.take(kept);
        }
        self.transfers.queue(domain, self.adapter, &Transfer { local: own_part, ..*transfer }, Remote { address, key });
        match movement {
            Movement::Word(_) => domain.counters.adapter_atomics += 1,
            _ => domain.counters.rdma_bytes += local.len() as u64,
        }
        Start::Started
    }

    /// Gives the transfers of a further rail, or with `None`, those of the connection's own route.
    fn transfers_on(&mut self, rail: Option<usize>) -> (&mut Transfers, Carrier<'_>) {
        let (transfers, adapter, qp) = match rail.map(|rail| &mut self.rails.own[rail]) {
            Some(rail) => (&mut rail.transfers, rail.adapter, &mut rail.qp),
            None => (&mut self.transfers, self.adapter, &mut self.qps[self.transfer_qp]),
        };
        (transfers, Carrier { peer: self.peer, adapter, qp })
    }

    pub fn post_transfers(&mut self, domain: &mut Domain<impl Device>) {
        for rail in (0..self.rails.own.len()).map(Some).chain([None]) {
            let (transfers, carrier) = self.transfers_on(rail);
            transfers.post(domain, carrier).unwrap_or_else(|error| domain.fail(self.peer, error));
        }
    }

    /// Only its own completion ends a transfer, as siw completes sends and writes ahead of earlier reads.
    pub fn finish_transfers(&mut self, domain: &mut Domain<impl Device>, rail: Option<usize>, request: u32) {
        loop {
            let (transfers, Carrier { adapter, .. }) = self.transfers_on(rail);
            let Some(ended) = transfers.finish_next(domain, adapter, request) else { break };
            let ticket = ended.filter(|&ticket| self.rails.was_last_part(ticket));
            domain.notices.extend(ticket.map(|ticket| Notice::Transferred(self.peer, ticket)));
        }
        self.post_transfers(domain);
    }
}
