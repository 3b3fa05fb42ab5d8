//! Which of this host's addresses are published, and in which order a peer's are tried.

use super::config::Config;
use super::wire::{Listed, Listing, MOST_ADDRESSES};
use crate::base::error::{Result, Status};
use crate::device::port::same_prefix;
use crate::device::verbs::host::IpAddress;
use hashbrown::HashMap;
use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// How Docker, libvirt, LXC, Podman and Kubernetes begin the names of their bridges.
const PRIVATE_BRIDGES: [&str; 7] = ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni"];

/// Gives 0 for an interface that does not say.
pub fn megabits(interface: &str) -> u32 {
    let text = std::fs::read_to_string(format!("/sys/class/net/{interface}/speed")).unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}

/// A link-local IPv6 address means nothing without the caller's interface.
fn may_be_reached_from_outside(own: &IpAddress) -> bool {
    own.has_carrier && !own.address.to_canonical().is_loopback() && !own.address.is_unicast_link_local()
}

pub struct Routes {
    stack: u64,
    /// Every address of this host's, also those that the settings leave out.
    own: Vec<IpAddress>,
    published: Vec<Listed>,
    /// For each other stack, the address at which it last answered.
    answered: HashMap<u64, IpAddr>,
}

impl Routes {
    pub fn new(stack: u64, own: Vec<IpAddress>, config: &Config, megabits: impl Fn(&str) -> u32) -> Self {
        let is_private = |own: &IpAddress| PRIVATE_BRIDGES.iter().any(|start| own.interface.starts_with(start));
        let mut usable: Vec<_> =
            own.iter().filter(|own| may_be_reached_from_outside(own) && config.allows(own)).collect();
        usable.sort_by_cached_key(|own| (is_private(own), Reverse(megabits(&own.interface))));
        let listed = |own: &IpAddress| Listed { octets: own.address.octets(), is_private: is_private(own).into() };
        let published = usable.into_iter().take(MOST_ADDRESSES).map(listed).collect();
        Self { stack, own, published, answered: HashMap::new() }
    }

    pub fn has_only_loopback(&self) -> bool {
        self.published.is_empty()
    }

    pub fn listing(&self, port: u16) -> Listing {
        Listing { stack: self.stack, port, addresses: self.published.clone() }
    }

    pub fn note_answer(&mut self, stack: u64, at: IpAddr) {
        self.answered.insert(stack, at);
    }

    /// Gives at least one address, and the likeliest first.
    pub fn to(&self, peer: &Listing) -> Result<Vec<SocketAddr>> {
        let with_port = |ip: IpAddr| SocketAddr::new(ip, peer.port);
        if peer.stack == self.stack {
            return Ok(LOOPBACK.map(with_port).into());
        }
        let is_ipv4 = |listed: &Listed| listed.ip().to_canonical().is_ipv4();
        // An address that this host has too, as on docker0, would lead back here.
        let may_lead_there = |theirs: &Listed| {
            self.own.iter().all(|own| own.address != theirs.ip())
                && self.published.iter().any(|ours| is_ipv4(ours) == is_ipv4(theirs))
        };
        let mut found: Vec<_> = peer.addresses.iter().copied().filter(may_lead_there).collect();
        found.sort_by_key(|theirs| {
            let has_answered = self.answered.get(&peer.stack) == Some(&theirs.ip().to_canonical());
            let is_near =
                self.own.iter().any(|own| own.has_carrier && same_prefix(own.address, theirs.ip(), own.prefix));
            (!has_answered, theirs.is_private != 0, !is_near)
        });
        if found.is_empty() {
            let list = |addresses: &[Listed]| match addresses {
                [] => "no usable IP address".into(),
                _ => Vec::from_iter(addresses.iter().map(|each| each.ip().to_canonical().to_string())).join(", "),
            };
            let (theirs, ours) = (list(&peer.addresses), list(&self.published));
            let cause = format!("it has {theirs}, and this host has {ours} (see tcp_if_include and tcp_if_exclude)");
            return Err(Status::Unreachable.because(cause));
        }
        Ok(found.iter().map(|theirs| with_port(theirs.ip().to_canonical())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Settings;
    use crate::device::options::parse_network;

    /// An interface whose name begins with "dead" has no carrier, and "ib0" is the fastest.
    fn host(stack: u64, interfaces: &str, settings: &str) -> Routes {
        let own = interfaces.split(' ').map(|each| each.split_once('=').unwrap()).map(|(name, network)| {
            let (address, prefix) = parse_network(network).unwrap();
            IpAddress { interface: name.into(), address, prefix, has_carrier: !name.starts_with("dead") }
        });
        let config = Config::read(&Settings::parse(settings).unwrap()).unwrap();
        Routes::new(stack, own.collect(), &config, |name| u32::from(name == "ib0"))
    }

    fn tried(from: &Routes, to: &Routes) -> String {
        let in_words =
            |found: Vec<SocketAddr>| Vec::from_iter(found.iter().map(|each| each.ip().to_string())).join(" ");
        from.to(&to.listing(1)).map_or_else(|error| error.to_string(), in_words)
    }

    const THERE: &str = "lo=127.0.0.1/8 docker0=172.17.0.1/16 virbr0=192.168.122.1/24 far=203.0.113.2/24 \
                         dead0=198.18.0.2/24 eth0=192.0.2.2/24 eth0=fe80::2/64 ib0=198.51.100.2/24 eth0=2001:db8::2/64";

    #[test]
    fn near_and_fast_addresses_come_first_and_those_that_lead_nowhere_never() {
        let mut here = host(1, "docker0=172.17.0.1/16 eth0=192.0.2.1/24 ib0=198.51.100.1/24", "");
        let there = host(2, THERE, "");
        assert_eq!(tried(&here, &there), "198.51.100.2 192.0.2.2 203.0.113.2 192.168.122.1");
        here.note_answer(2, [203, 0, 113, 2].into());
        assert!(tried(&here, &there).starts_with("203.0.113.2 198.51.100.2"));
        assert_eq!(tried(&host(1, "eth0=2001:db8::1/64", ""), &there), "2001:db8::2");
        assert_eq!(tried(&there, &there), "127.0.0.1 ::1");
    }

    #[test]
    fn interfaces_are_chosen_by_name_or_network() {
        let here = host(1, "eth0=192.0.2.1/24", "");
        assert_eq!(tried(&here, &host(2, THERE, "tcp_if_include=ETH0, 203.0.113.0/24")), "192.0.2.2 203.0.113.2");
        assert_eq!(tried(&here, &host(2, THERE, "tcp_if_exclude=far,128.0.0.0/2,192.0.0.0/8")), "198.51.100.2");
        let refusal = tried(&here, &host(2, THERE, "tcp_if_include=lo"));
        assert!(refusal.starts_with("it has no usable IP address, and this host has 192.0.2.1"), "{refusal}");
    }
}
