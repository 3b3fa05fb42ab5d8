//! Choosing a route to a peer, and finding out whether it leads there.
//!
//! Addresses cannot tell whether two ports are cabled together, so a route is used only after a probe on it has been
//! answered. That takes both directions, so both ends come to the same verdict. It holds for every process behind
//! the two ports.

use super::wire::datagram::Datagram;
use crate::base::error::{Result, Status};
use crate::device::Device;
use crate::device::port::{Contact, Gid, Port, Protocol, Route};
use crate::link::address::Address;
use std::collections::HashMap;
use std::time::Duration;

const MOST_CANDIDATES: usize = 64;
const FIRST_REPEAT: Duration = Duration::from_millis(20);
const LONGEST_REPEAT: Duration = Duration::from_millis(250);
/// The less likely routes are tried once the others have had this long.
const HEAD_START: Duration = Duration::from_millis(300);
/// How long a better route may take to answer after a worse one has.
const GRACE: Duration = Duration::from_millis(100);
/// A silent route is tried again after this long, as the silence may have been one process's and not its port's.
const SILENCE_HOLDS: Duration = Duration::from_secs(30);

/// Ranks a pair of addresses, where lower is better. Gives `None` if the two cannot talk.
fn class(ours: &Gid, theirs: &Gid) -> Option<u8> {
    let alike = |gid: &Gid| (gid.protocol, gid.is_ipv4(), gid.is_link_local());
    match (ours.protocol, ours.shares_subnet_with(theirs)) {
        _ if alike(ours) != alike(theirs) => None,
        (Protocol::InfiniBand, is_near) => is_near.then_some(0),
        (Protocol::RoceV1, _) => Some(3),
        _ if ours.is_link_local() => Some(2),
        (_, is_near) => Some((!is_near).into()),
    }
}

/// The routes that might work, best first, each with its class.
pub fn candidates(ours: &[Port], theirs: &[Port]) -> Vec<(u8, Route)> {
    let each_gid = |ports: &[Port]| -> Vec<(usize, usize)> {
        ports.iter().enumerate().flat_map(|(at, port)| (0..port.gids.len()).map(move |gid| (at, gid))).collect()
    };
    let mut ranked = Vec::new();
    for (port, gid) in each_gid(ours) {
        for (there, theirs) in each_gid(theirs).into_iter().map(|(at, gid)| (&theirs[at], &theirs[at].gids[gid])) {
            let (here, own) = (&ours[port], &ours[port].gids[gid]);
            let Some(class) = class(own, theirs) else { continue };
            let to = Contact { gid: theirs.bytes, lid: there.lid, service: there.service };
            let distance = u16::from(here.distance) + u16::from(there.distance);
            let rank = (class, distance, !here.gigabits.min(there.gigabits), own.protocol, !own.is_ipv4());
            ranked.push((rank, Route { port: port as u8, gid: gid as u8, to }));
        }
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().take(MOST_CANDIDATES).map(|(rank, route)| (rank.0, route)).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    /// The route works, and last answered at this time.
    Works(Duration),
    SilentUntil(Duration),
}

struct Probing {
    began: Duration,
    next_round: Duration,
    first_answer: Option<Duration>,
}

#[derive(Default)]
pub struct Paths {
    verdicts: HashMap<Route, Verdict>,
    pub answers: u64,
    /// The probes that are under way, by the peer's id.
    probing: HashMap<u64, Probing>,
}

pub struct Question<'a> {
    pub own: &'a Address,
    pub peer: &'a Address,
    pub ports: &'a [Port],
    pub now: Duration,
    pub patience: Duration,
}

impl Paths {
    pub fn note_working(&mut self, route: Route, now: Duration) {
        self.verdicts.insert(route.without_service(), Verdict::Works(now));
        self.answers += 1;
    }

    pub fn has_answered_since(&self, route: Route, since: Duration) -> bool {
        matches!(self.verdict(route), Some(Verdict::Works(then)) if then >= since)
    }

    fn verdict(&self, route: Route) -> Option<Verdict> {
        self.verdicts.get(&route.without_service()).copied()
    }

    pub fn best(&self, candidates: &[(u8, Route)]) -> Option<Route> {
        candidates.iter().map(|&(_, route)| route).find(|&route| self.has_answered_since(route, Duration::ZERO))
    }

    /// Says whether a route to the peer has answered. `false` means that probes are still out, and asks for another
    /// call soon.
    pub fn reaches(&mut self, device: &mut impl Device, question: &Question<'_>) -> Result<bool> {
        let outcome = self.probe(device, question);
        if !matches!(outcome, Ok(false)) {
            self.probing.remove(&question.peer.id);
        }
        outcome
    }

    fn probe(&mut self, device: &mut impl Device, question: &Question<'_>) -> Result<bool> {
        let &Question { own, peer, ports, now, patience } = question;
        let mut routes = candidates(device.ports(), ports);
        if let Some(best) = self.best(&routes) {
            let Some(probing) = self.probing.get_mut(&peer.id) else { return Ok(true) };
            return Ok(best == routes[0].1 || now >= *probing.first_answer.get_or_insert(now) + GRACE);
        }
        let unreachable = |what: &str| explain(what, own, peer, device.ports(), ports);
        if routes.is_empty() {
            return Err(unreachable("no two ports speak the same protocol on the same kind of address"));
        }
        // When nothing has ever answered, the next host will hardly be different.
        let is_hopeless = !self.verdicts.is_empty() && self.answers == 0;
        routes.retain(|&(_, route)| !matches!(self.verdict(route), Some(Verdict::SilentUntil(until)) if now < until));
        let probing =
            self.probing.entry(peer.id).or_insert(Probing { began: now, next_round: now, first_answer: None });
        let waited = now - probing.began;
        if routes.is_empty() || waited >= if is_hopeless { patience / 4 } else { patience } {
            let silent = Verdict::SilentUntil(now + SILENCE_HOLDS);
            self.verdicts.extend(routes.iter().map(|(_, route)| (route.without_service(), silent)));
            return Err(unreachable("no probe between the ports was answered"));
        } else if now >= probing.next_round {
            probing.next_round = now + waited.clamp(FIRST_REPEAT, LONGEST_REPEAT);
            for (_, route) in
                routes.iter().filter(|(class, _)| *class == routes[0].0 || waited >= HEAD_START.min(patience / 8))
            {
                device.send_datagram(
                    route,
                    &Datagram::Probe(own.token).encode(&peer.token, route, device.ports()),
                    true,
                );
            }
        }
        Ok(false)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::port::as_gid;
    use Protocol::*;

    fn port(distance: u8, gids: &[(Protocol, &str)]) -> Port {
        let gid = |(index, &(protocol, text)): (usize, &(Protocol, &str))| {
            let bytes = as_gid(text.parse().unwrap());
            Gid { bytes, protocol, index: index as u8, prefix: if bytes.to_ipv4_mapped().is_some() { 120 } else { 64 } }
        };
        let gids = gids.iter().enumerate().map(gid).collect();
        Port {
            name: "a:1".into(),
            adapter: 0,
            lid: 0,
            mtu: 5,
            distance,
            gigabits: 100,
            service: 0,
            by_udp: false,
            members: 1,
            gids,
        }
    }

    /// Our port and GID, and their address.
    fn order(ours: &[Port], theirs: &[Port]) -> Vec<String> {
        let spell = |(_, route): (u8, Route)| format!("{}.{} {}", route.port, route.gid, route.to.gid.to_canonical());
        candidates(ours, theirs).into_iter().map(spell).collect()
    }

    #[test]
    fn roce_v2_comes_first_whatever_the_tables_look_like() {
        let four =
            [port(10, &[(RoceV1, "fe80::1"), (RoceV2, "fe80::1"), (RoceV1, "192.0.2.1"), (RoceV2, "192.0.2.1")])];
        let three = [port(10, &[(RoceV2, "fe80::2"), (RoceV2, "198.51.100.2"), (RoceV2, "192.0.2.2")])];
        assert_eq!(order(&four, &three), ["0.3 192.0.2.2", "0.3 198.51.100.2", "0.1 fe80::2"]);
        assert_eq!(order(&three, &four), ["0.2 192.0.2.1", "0.1 192.0.2.1", "0.0 fe80::1"]);
        assert_eq!(order(&four, &[port(10, &[(RoceV1, "192.0.2.2")])]), ["0.2 192.0.2.2"]);
    }

    #[test]
    fn the_nearest_adapter_is_preferred_and_protocols_do_not_mix() {
        let ours = [port(21, &[(InfiniBand, "fe80::1")]), port(10, &[(InfiniBand, "fe80::2")])];
        let theirs =
            [(InfiniBand, "fe80::3"), (InfiniBand, "fec0::4"), (RoceV2, "fe80::5")].map(|gid| port(10, &[gid]));
        assert_eq!(order(&ours, &theirs), ["1.0 fe80::3", "0.0 fe80::3"]);
    }
}
