//! The routes between two hosts that their addresses allow, from the best to the worst.

use crate::device::port::{Contact, Gid, Port, Protocol, Route};

const MOST_CANDIDATES: usize = 64;
/// A route that is so many times slower than another is used only if no faster one works, and is no further rail.
pub const SLOW_RATIO: u32 = 4;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub route: Route,
    /// The places of the far port in its listing, and of the GID in that port.
    pub far: [u8; 2],
    pub mtu: u8,
    pub gigabits: u16,
    /// Whether the route is slow, and the class of its addresses. Lower is better.
    pub rank: (bool, u8),
}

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

pub fn candidates(ours: &[Port], theirs: &[Port]) -> Vec<Candidate> {
    fn ends(ports: &[Port]) -> impl Iterator<Item = ([u8; 2], &Port, &Gid)> {
        (0..).zip(ports).flat_map(|(at, port)| (0..).zip(&port.gids).map(move |(index, gid)| ([at, index], port, gid)))
    }
    let mut ranked = Vec::new();
    for ([port, gid], here, own) in ends(ours) {
        for (far, there, other) in ends(theirs).filter(|(_, there, _)| there.by_udp == here.by_udp) {
            let Some(class) = class(own, other) else { continue };
            let route = Route { port, gid, to: Contact { gid: other.bytes, lid: there.lid, service: there.service } };
            let (mtu, gigabits) = (here.mtu.min(there.mtu), here.gigabits.min(there.gigabits));
            let among_equals =
                (u16::from(here.distance) + u16::from(there.distance), !gigabits, own.protocol, !own.is_ipv4());
            ranked.push((Candidate { route, far, mtu, gigabits, rank: (false, class) }, among_equals));
        }
    }
    let fastest = ranked.iter().map(|(candidate, _)| u32::from(candidate.gigabits)).max().unwrap_or(0);
    for (Candidate { gigabits, rank, .. }, _) in &mut ranked {
        rank.0 = *gigabits > 0 && u32::from(*gigabits) * SLOW_RATIO <= fastest;
    }
    ranked.sort_by_key(|&(candidate, among_equals)| (candidate.rank, among_equals));
    ranked.into_iter().take(MOST_CANDIDATES).map(|(candidate, _)| candidate).collect()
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
        let spell = |Candidate { route, .. }| format!("{}.{} {}", route.port, route.gid, route.to.gid.to_canonical());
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

    #[test]
    fn a_far_or_routed_fast_port_beats_a_near_slow_one() {
        let host = |slow: &str, fast: &str, gigabits| {
            [Port { gigabits, ..port(10, &[(RoceV2, slow)]) }, Port { gigabits: 200, ..port(32, &[(RoceV2, fast)]) }]
        };
        let best = |theirs, gigabits| {
            order(&host("192.0.2.1", "198.51.100.1", gigabits), &host("192.0.2.2", theirs, gigabits)).remove(0)
        };
        assert_eq!([best("198.51.100.2", 25), best("203.0.113.2", 25)], ["1.0 198.51.100.2", "1.0 203.0.113.2"]);
        assert_eq!(best("198.51.100.2", 100), "0.0 192.0.2.2");
    }
}
