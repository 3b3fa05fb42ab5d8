//! Who gets a connection or an eager ring, who has to give one back, and how fast connections are made.

use crate::link::PeerIndex;
use std::time::Duration;

/// Once a quarter of the connections are taken, a peer needs so many fragments to get one of the rest.
const ADMISSION: u32 = 16;
/// A rank spends at most one part in so many of its time on making connections that it asked for.
const DUTY: u32 = 8;
/// After a pause, a rank may make connections without waiting until it has used this much of its share.
const BURST: Duration = Duration::from_millis(400);
/// For so long after an adapter has run out of something, no more connections are tried than there were then.
const SHORTAGE: Duration = Duration::from_secs(10);

/// One peer's standing in a `Contest`.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    round: u32,
    /// The peer's count of traffic when it was first seen in that round.
    mark: u32,
    last_busy: u32,
}

/// Takes a resource from its idlest holder when a peer without one is much busier.
///
/// It counts traffic and not time, so it costs nothing on the path of a message and needs no timer. A round ends when a
/// contender has had a quota of traffic in it. The holder that had least loses, unless it had a quarter of that too.
#[derive(Default)]
pub struct Contest {
    round: u32,
}

impl Contest {
    /// Gives a peer's traffic in this round. `count` is all that it has ever had, and wraps.
    pub fn traffic(&self, usage: &mut Usage, count: u32) -> u32 {
        if usage.round != self.round {
            (usage.round, usage.mark) = (self.round, count);
        } else if usage.mark != count {
            usage.last_busy = self.round;
        }
        count.wrapping_sub(usage.mark)
    }

    /// Ends the round. `holders` calls its argument for each holder, with its usage and its count of traffic.
    pub fn decide(
        &mut self,
        quota: u32,
        holders: impl FnOnce(&mut dyn FnMut(PeerIndex, &mut Usage, u32)),
    ) -> Option<PeerIndex> {
        let (next, mut idlest) = (Self { round: self.round.wrapping_add(1) }, None);
        holders(&mut |peer, usage, count| {
            let standing = (self.traffic(usage, count), usage.last_busy, peer);
            idlest = Some(standing.min(idlest.unwrap_or(standing)));
            next.traffic(usage, count);
        });
        *self = next;
        idlest.filter(|&(traffic, ..)| traffic < quota / 4).map(|(.., peer)| peer)
    }
}

/// Limits the number of connections, and the rate at which they are made.
///
/// An adapter runs the commands of all processes in one queue. So the time that a rank spends in verbs grows with the
/// load of the whole host, and waiting in proportion to it paces the host without any shared state.
#[derive(Default)]
pub struct Admission {
    /// How many ranks of this job share the adapters.
    neighbours: usize,
    /// The limit after a shortage, and until when it holds.
    shortage: Option<(usize, Duration)>,
    /// When the time spent on connecting will have been made up for.
    paid_at: Duration,
}

impl Admission {
    pub fn set_neighbours(&mut self, count: usize) {
        self.neighbours = count;
    }

    /// `fitting` is how many connections the adapter could hold if it had no other user. A quarter is left to others.
    pub fn limit(&self, configured: usize, fitting: usize) -> usize {
        let share = (fitting / 4 * 3 / self.neighbours.max(1)).max(1);
        configured.min(share).min(self.shortage.map_or(usize::MAX, |(limit, _)| limit))
    }

    pub fn note_shortage(&mut self, held: usize, now: Duration) {
        self.shortage = Some((held, now + SHORTAGE));
    }

    pub fn tick(&mut self, now: Duration) {
        self.shortage.take_if(|(_, until)| now >= *until);
    }

    /// Whether a peer with so much traffic should get a free connection now. The first few peers get one at first use,
    /// but leave half of a burst to those that need it.
    pub fn admits(&self, traffic: u32, held: usize, limit: usize, now: Duration) -> bool {
        match traffic {
            ADMISSION.. => self.paid_at <= now + BURST,
            _ => held < limit.div_ceil(4) && self.paid_at <= now + BURST / 2,
        }
    }

    pub fn charge(&mut self, began: Duration, now: Duration) {
        self.paid_at = self.paid_at.max(began) + (now - began) * DUTY;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_holder_that_has_been_idle_longest_loses_and_a_busy_one_never_does() {
        let (mut contest, mut usages) = (Contest::default(), [Usage::default(); 3]);
        let mut round = |counts: [u32; 3]| {
            contest.decide(128, |visit| (0..3).for_each(|peer| visit(peer, &mut usages[peer], counts[peer])))
        };
        let losers = [[900, 900, 900], [932, 932, 932], [1000, 932, 1000], [1000, 932, 1000], [1000, 963, 1001]];
        assert_eq!(losers.map(&mut round), [None, None, Some(1), Some(1), Some(0)]);
    }
}
