//! The operations among hosts, for each of which its lowest rank acts. Operands are combined in the order of the hosts.

use super::traits::{Network, Operation};
use crate::base::error::Result;
use crate::base::span::Span;
use crate::base::storage::Storage;

/// Up to this length latency counts most, and above it the bytes that each host sends.
const LONGEST_SHORT: usize = 8192;

pub struct Leaders<N> {
    pub network: N,
    /// Each host's leader, in rising order.
    pub ranks: Vec<u32>,
    /// This rank's host.
    pub own: usize,
}

impl<N: Network> Leaders<N> {
    pub fn rank(&self, host: usize) -> usize {
        self.ranks[host] as usize
    }

    fn swap(&self, host: usize, data: Span, room: Span) -> Result<()> {
        self.network.exchange(Some((self.rank(host), data)), Some((self.rank(host), room)))
    }

    /// Puts the result of our operand and a host's into ours. Theirs is spoilt.
    fn merge(&self, ours: Span, host: usize, theirs: Span, op: &impl Operation) {
        if ours.len() == 0 {
        } else if host < self.own {
            op.combine(theirs, ours);
        } else {
            op.combine(ours, theirs);
            ours.append(theirs);
        }
    }

    /// By dissemination.
    pub fn barrier(&self) -> Result<()> {
        let hosts = self.ranks.len();
        doublings(hosts).try_for_each(|distance| {
            let [to, from] = [distance, hosts - distance].map(|ahead| self.rank((self.own + ahead) % hosts));
            self.network.exchange(Some((to, Span::EMPTY)), Some((from, Span::EMPTY)))
        })
    }

    /// The tree for long data is binary, so that a pipeline of calls sends each byte only twice from any host.
    pub fn bcast(&self, data: Span, root: usize) -> Result<()> {
        let (hosts, width) = (self.ranks.len(), if data.len() <= LONGEST_SHORT { 4 } else { 2 });
        let (place, rank_at) = ((self.own + hosts - root) % hosts, |place| self.rank((place + root) % hosts));
        if place > 0 {
            self.network.receive(rank_at((place - 1) / width), data)?;
        }
        let children = place * width + 1..hosts.min(place * width + 1 + width);
        children.into_iter().try_for_each(|child| self.network.send(rank_at(child), data))
    }

    /// Adjacent ranges of hosts merge in pairs. A range's result lies with the root if it holds it, or with its first.
    pub fn reduce(&self, data: Span, root: usize, op: &impl Operation) -> Result<()> {
        let theirs = Storage::try_new(data.len())?;
        for width in doublings(self.ranks.len()) {
            let holder = |host: usize, width| if host / width == root / width { root } else { host / width * width };
            let partner = holder(self.own ^ width, width);
            if holder(self.own, 2 * width) != self.own {
                return self.network.send(self.rank(partner), data);
            } else if partner < self.ranks.len() {
                self.network.receive(self.rank(partner), theirs.span())?;
                self.merge(data, partner, theirs.span(), op);
            }
        }
        Ok(())
    }

    /// The first hosts merge in pairs until a power of two is left, and get the result back at the end.
    pub fn allreduce(&self, data: Span, op: &impl Operation) -> Result<()> {
        let (active, theirs) = (1 << self.ranks.len().ilog2(), Storage::try_new(data.len())?);
        let pairs = self.ranks.len() - active;
        let (is_paired, neighbour) = (self.own < 2 * pairs, self.own ^ 1);
        if is_paired && self.own < neighbour {
            self.network.send(self.rank(neighbour), data)?;
            return self.network.receive(self.rank(neighbour), data);
        } else if is_paired {
            self.network.receive(self.rank(neighbour), theirs.span())?;
            self.merge(data, neighbour, theirs.span(), op);
        }
        let place = if is_paired { self.own / 2 } else { self.own - pairs };
        let host_at = |place: usize| if place < pairs { 2 * place + 1 } else { place + pairs };
        self.butterfly(data, theirs.span(), doublings(active).map(|distance| host_at(place ^ distance)), op)?;
        if is_paired { self.network.send(self.rank(neighbour), data) } else { Ok(()) }
    }

    /// Two partners combine short data whole. Of long data each takes a half through the further rounds.
    fn butterfly(
        &self,
        data: Span,
        spare: Span,
        mut partners: impl Iterator<Item = usize>,
        op: &impl Operation,
    ) -> Result<()> {
        let Some(partner) = partners.next() else { return Ok(()) };
        let (is_split, half) = (data.len() > LONGEST_SHORT, data.len() / op.element() / 2 * op.element());
        let (kept, given) = match is_split {
            false => (data, data),
            true if self.own < partner => (data.take(half), data.skip(half)),
            true => (data.skip(half), data.take(half)),
        };
        self.swap(partner, given, spare.take(kept.len()))?;
        self.merge(kept, partner, spare.take(kept.len()), op);
        self.butterfly(kept, spare, partners, op)?;
        if is_split { self.swap(partner, kept, given) } else { Ok(()) }
    }
}

/// The powers of two below `count`.
pub fn doublings(count: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|power| 1 << power).take_while(move |&distance| distance < count)
}
