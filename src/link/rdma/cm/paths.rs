//! Finding out which routes lead to a peer, and with which MTU.
//!
//! Addresses cannot tell whether two ports are cabled together, so a route is used only after a probe on it has been
//! answered. That takes both directions, so both ends come to the same verdict. It holds for every process behind
//! the two ports. What one host shows of a subnet decides what is tried first, and waited for, with the next.

use super::candidates::{Candidate, candidates};
use crate::base::error::{Result, Status};
use crate::device::Device;
use crate::device::port::{Port, Route};
use crate::link::address::Address;
use crate::link::rdma::iface::Iface;
use hashbrown::HashMap;
use std::time::Duration;

const FIRST_REPEAT: Duration = Duration::from_millis(20);
const LONGEST_REPEAT: Duration = Duration::from_millis(250);
/// The less likely routes, and smaller MTUs, are tried once the others have had this long.
const HEAD_START: Duration = Duration::from_millis(300);
/// The bounds on how long a better route may take to answer after a worse one has.
const GRACE: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));
/// A silent route is tried again after this long, as the silence may have been one process's and not its port's.
const SILENCE_HOLDS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Verdict {
    /// The route last answered at this time. The MTU is the largest that a probe has proved, or 0.
    Works {
        since: Duration,
        mtu: u8,
    },
    SilentUntil(Duration),
}

struct Probing {
    began: Duration,
    next_round: Duration,
    /// Until when to wait for a better route than the one that has answered.
    deadline: Option<Duration>,
}

/// One of our addresses, and whether the far end is on its subnet or beyond.
type Subnet = (u8, u8, u8);

fn subnet_of(candidate: &Candidate) -> Subnet {
    (candidate.route.port, candidate.route.gid, candidate.rank.1)
}

#[derive(Default)]
pub struct Paths {
    verdicts: HashMap<Route, Verdict>,
    /// The MTU with which a subnet has led to a host, or `None` if it has only been silent while another did.
    subnets: HashMap<Subnet, Option<u8>>,
    /// The probes that are under way, by the first route to the host.
    probing: HashMap<Route, Probing>,
    answers: u32,
    /// A bit for each of our ports that is down.
    ports_down: u16,
}

impl Paths {
    pub fn note_working(&mut self, route: Route, now: Duration, mtu: u8) {
        let mtu = self.proved(route).map_or(mtu, |(_, before)| before.max(mtu));
        self.verdicts.insert(route.without_service(), Verdict::Works { since: now, mtu });
        self.answers = self.answers.wrapping_add(1);
    }

    /// Gives a count that changes with every answer.
    pub fn answers(&self) -> u32 {
        self.answers
    }

    /// Returns whether that is news.
    pub fn set_port(&mut self, port: u8, is_up: bool) -> bool {
        let after = self.ports_down & !(1 << port) | u16::from(!is_up) << port;
        std::mem::replace(&mut self.ports_down, after) != after
    }

    fn proved(&self, route: Route) -> Option<(Duration, u8)> {
        match self.verdicts.get(&route.without_service())? {
            &Verdict::Works { since, mtu } => Some((since, mtu)),
            Verdict::SilentUntil(_) => None,
        }
    }

    pub fn has_answered_since(&self, route: Route, since: Duration) -> bool {
        self.proved(route).is_some_and(|(then, _)| then >= since)
    }

    /// Gives the candidate with the MTU that has been proved for it, if it has answered since then.
    pub fn working(&self, candidate: Candidate, since: Duration) -> Option<Candidate> {
        let (_, mtu) = self.proved(candidate.route).filter(|&(then, mtu)| then >= since && mtu > 0)?;
        (self.ports_down & 1 << candidate.route.port == 0)
            .then_some(Candidate { mtu: mtu.min(candidate.mtu), ..candidate })
    }

    /// Gives the best route that has ever answered, and prefers one whose port is up.
    pub fn best(&self, candidates: &[Candidate]) -> Option<Candidate> {
        let any = |&each: &Candidate| Some(Candidate { mtu: self.proved(each.route)?.1.clamp(1, each.mtu), ..each });
        candidates
            .iter()
            .find_map(|&each| self.working(each, Duration::ZERO))
            .or_else(|| candidates.iter().find_map(any))
    }

    /// Says whether a route to the peer has answered. `false` means that probes are still out, and asks for another
    /// call soon.
    pub fn reaches(
        &mut self,
        iface: &mut Iface<impl Device>,
        own: &Address,
        (peer, ports): (&Address, &[Port]),
    ) -> Result<bool> {
        let routes = candidates(iface.domain.ports(), ports);
        let outcome = match routes.first().map(|first| first.route.without_service()) {
            None => {
                Err("no two ports speak the same protocol on the same kind of address, with the same kind of datagram")
            }
            Some(host) if self.best(&routes).is_some() => Ok(self.has_waited_enough(host, &routes, iface.now())),
            Some(host) => self.probe(iface, host, routes, &peer.token).map(|()| false),
        };
        outcome.map_err(|what| explain(what, own, peer, iface.domain.ports(), ports))
    }

    fn has_waited_enough(&mut self, host: Route, routes: &[Candidate], now: Duration) -> bool {
        let Some(best) = self.best(routes).filter(|_| self.probing.contains_key(&host)) else { return true };
        let better = routes.iter().take_while(|each| each.route != best.route);
        let probing = self.probing.get_mut(&host).expect("it was there");
        let grace = better.clone().map(|each| match self.subnets.get(&subnet_of(each)) {
            None => GRACE.1,
            Some(Some(_)) => (now - probing.began).clamp(GRACE.0, GRACE.1),
            Some(None) => Duration::ZERO,
        });
        let deadline = now + grace.max().unwrap_or_default();
        if now < *probing.deadline.insert(deadline.min(probing.deadline.unwrap_or(deadline))) {
            return false;
        }
        self.probing.remove(&host);
        better.for_each(|each| _ = self.subnets.entry(subnet_of(each)).or_insert(None));
        self.subnets.insert(subnet_of(&best), Some(best.mtu));
        true
    }

    fn probe(
        &mut self,
        iface: &mut Iface<impl Device>,
        host: Route,
        mut routes: Vec<Candidate>,
        token: &[u8; 16],
    ) -> std::result::Result<(), &'static str> {
        let (now, patience) = (iface.now(), iface.config.probe_time);
        // When nothing has ever answered, the next host will hardly be different.
        let is_hopeless = !self.verdicts.is_empty() && self.answers == 0;
        let verdict = |each: &Candidate| self.verdicts.get(&each.route.without_service());
        routes.retain(|each| !matches!(verdict(each), Some(Verdict::SilentUntil(until)) if now < *until));
        let probing = self.probing.entry(host).or_insert(Probing { began: now, next_round: now, deadline: None });
        // A caller that has stayed away has sent no probes meanwhile, so that time shows nothing about the routes.
        probing.began += now.saturating_sub(probing.next_round).saturating_sub(LONGEST_REPEAT);
        let waited = now - probing.began;
        if routes.is_empty() || waited >= if is_hopeless { patience / 4 } else { patience } {
            let silent = Verdict::SilentUntil(now + SILENCE_HOLDS);
            self.verdicts.extend(routes.iter().map(|each| (each.route.without_service(), silent)));
            self.probing.remove(&host);
            return Err("no probe between the ports was answered");
        } else if now < probing.next_round {
            return Ok(());
        }
        let (is_late, mut has_gone) = (waited >= HEAD_START.min(patience / 8), false);
        for each in &routes {
            let learnt = self.subnets.get(&subnet_of(each)).copied().flatten();
            if is_late || learnt.is_some() || each.rank == routes[0].rank {
                // A switch may pass only packets that are shorter than the ports allow.
                let is_tried = |&mtu: &u8| mtu == each.mtu || is_late || Some(mtu) == learnt;
                (1..=each.mtu).rev().filter(is_tried).for_each(|mtu| has_gone |= iface.probe(token, &each.route, mtu));
            }
        }
        // Thousands of hosts can be probed at once, and one that found the ports busy is next.
        probing.next_round = if has_gone { now + waited.clamp(FIRST_REPEAT, LONGEST_REPEAT) } else { now };
        Ok(())
    }
}

fn explain(what: &str, own: &Address, peer: &Address, ours: &[Port], theirs: &[Port]) -> crate::base::error::Error {
    let list = |host: &Address, ports: &[Port]| {
        let gids = |port: &Port| {
            port.gids.iter().map(|gid| format!("{} {gid}", gid.protocol.name())).collect::<Vec<_>>().join(", ")
        };
        let ports: Vec<_> = ports.iter().map(|port| format!("{} with {}", port.name, gids(port))).collect();
        format!("{} has {}", host.host_name, ports.join(" and "))
    };
    let fix = "Check the cables, the IP addresses and routes of these ports, any firewall (RoCE v2 uses UDP port 4791) \
               and the partition key, or set rdma=off";
    Status::Unreachable.because(format!("{what}: {}; {}. {fix}", list(own, ours), list(peer, theirs)))
}
