//! The settings that choose ports and shape their packets.

use super::port::{Gid, Protocol, as_gid, same_prefix};
use crate::base::error::{Result, Status};
use crate::base::settings::{Key, Settings, parse_number};
use std::net::{IpAddr, Ipv6Addr};

/// Those that `Options` is made from.
pub const DEVICE_KEYS: [Key; 17] = [
    Key::IfInclude,
    Key::IfExclude,
    Key::IpaddrInclude,
    Key::IpaddrExclude,
    Key::GidIndex,
    Key::Mtu,
    Key::Protocols,
    Key::MaxPorts,
    Key::MaxReads,
    Key::MaxInlineData,
    Key::MaxHwMsgSize,
    Key::Pkey,
    Key::ServiceLevel,
    Key::TrafficClass,
    Key::RelaxedOrdering,
    Key::IbTimeout,
    Key::IbRetryCount,
];

/// What a pair of include and exclude settings lets through.
#[derive(Clone)]
struct Filter<T> {
    include: Vec<T>,
    exclude: Vec<T>,
}

impl<T> Filter<T> {
    fn read(settings: &Settings, keys: [Key; 2], parse: impl Fn(&str) -> Option<T>) -> Result<Self> {
        let [include, exclude] = keys.map(|key| {
            let items = settings.text(key).split([',', ' ']).filter(|item| !item.is_empty());
            items.map(|item| parse(item).ok_or_else(|| settings.refuse(key, ""))).collect::<Result<Vec<T>>>()
        });
        Ok(Self { include: include?, exclude: exclude? })
    }

    fn passes(&self, matches: impl Fn(&T) -> bool) -> bool {
        (self.include.is_empty() || self.include.iter().any(&matches)) && !self.exclude.iter().any(matches)
    }
}

#[derive(Clone)]
pub struct Options {
    ports: Filter<(String, Option<u8>)>,
    networks: Filter<(Ipv6Addr, u8)>,
    gid_index: Option<u8>,
    protocols: Vec<Protocol>,
    pub most_ports: usize,
    pub most_reads: u8,
    pub largest_inline: u32,
    /// Verbs' code.
    pub largest_mtu: u8,
    pub largest_message: usize,
    /// Without the membership bit. 0 takes the table's first.
    pub partition_key: u16,
    pub service_level: u8,
    /// `None` leaves it to the protocol and the site.
    pub traffic_class: Option<u8>,
    pub relaxes_ordering: bool,
    pub timeout: Option<u8>,
    pub retries: u8,
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        if [Key::IfInclude, Key::IfExclude].iter().all(|&key| !settings.text(key).is_empty()) {
            let [include, exclude] =
                [Key::IfInclude, Key::IfExclude].map(|key| settings.spelling(key).unwrap_or_default());
            return Err(Status::Setting.because(format!("{include} and {exclude} cannot both be set")));
        }
        let automatic_or = |key, parse: fn(&str) -> Option<u8>| match &settings.text(key).to_ascii_lowercase()[..] {
            "auto" | "-1" => Ok(None),
            text => parse(text).map(Some).ok_or_else(|| settings.refuse(key, "")),
        };
        Ok(Self {
            ports: Filter::read(settings, [Key::IfInclude, Key::IfExclude], parse_port)?,
            networks: Filter::read(settings, [Key::IpaddrInclude, Key::IpaddrExclude], parse_network)?,
            gid_index: automatic_or(Key::GidIndex, |text| parse_number(text)?.try_into().ok())?,
            largest_mtu: automatic_or(Key::Mtu, parse_mtu)?.unwrap_or(5),
            protocols: parse_protocols(settings.text(Key::Protocols))
                .ok_or_else(|| settings.refuse(Key::Protocols, ""))?,
            most_ports: settings.size(Key::MaxPorts),
            most_reads: settings.get(Key::MaxReads) as u8,
            largest_inline: settings.get(Key::MaxInlineData) as u32,
            largest_message: settings.size(Key::MaxHwMsgSize),
            partition_key: settings.get(Key::Pkey) as u16 & 0x7fff,
            service_level: settings.get(Key::ServiceLevel) as u8,
            traffic_class: automatic_or(Key::TrafficClass, |text| parse_number(text)?.try_into().ok())?,
            relaxes_ordering: match settings.choice(Key::RelaxedOrdering) {
                "auto" => crate::base::cpu::gains_from_relaxed_ordering(),
                choice => choice == "on",
            },
            timeout: automatic_or(Key::IbTimeout, |text| {
                parse_number(text).filter(|code| (1..=31).contains(code)).map(|code| code as u8)
            })?,
            retries: settings.get(Key::IbRetryCount) as u8,
        })
    }

    pub fn allows_port(&self, adapter: &str, number: u8) -> bool {
        self.ports.passes(|(name, only)| name.eq_ignore_ascii_case(adapter) && only.is_none_or(|only| only == number))
    }

    pub fn allows_gid(&self, gid: &Gid) -> bool {
        let in_network = || self.networks.passes(|&(network, bits)| same_prefix(network, gid.bytes, bits));
        match gid.protocol {
            protocol if !self.protocols.contains(&protocol) => false,
            Protocol::InfiniBand => gid.index == self.gid_index.unwrap_or(0),
            Protocol::Iwarp => in_network(),
            Protocol::RoceV1 | Protocol::RoceV2 => self.gid_index.is_none_or(|only| only == gid.index) && in_network(),
        }
    }

    /// Whether the user has asked for particular ports, and so should hear if there are none.
    pub fn is_particular(&self) -> bool {
        !self.ports.include.is_empty()
            || !self.networks.include.is_empty()
            || self.gid_index.is_some()
            || self.partition_key != 0
    }
}

fn parse_protocols(text: &str) -> Option<Vec<Protocol>> {
    use Protocol::*;
    let meaning = |word: &str| match &word.to_ascii_lowercase()[..] {
        "all" => Some(&[InfiniBand, RoceV1, RoceV2, Iwarp][..]),
        "infiniband" | "ib" => Some(&[InfiniBand][..]),
        "roce" => Some(&[RoceV1, RoceV2][..]),
        "iwarp" | "iw" => Some(&[Iwarp][..]),
        _ => None,
    };
    let lists = text.split([',', ' ']).filter(|word| !word.is_empty()).map(meaning).collect::<Option<Vec<_>>>()?;
    (!lists.is_empty()).then(|| lists.concat())
}

fn parse_port(text: &str) -> Option<(String, Option<u8>)> {
    match text.split_once(':') {
        Some((name, number)) => Some((name.into(), Some(number.parse().ok()?))),
        None => Some((text.into(), None)),
    }
}

/// Gives an IPv4 network as mapped to IPv6.
pub fn parse_network(text: &str) -> Option<(Ipv6Addr, u8)> {
    let (address, bits) = text.split_once('/').map_or((text, None), |(address, bits)| (address, Some(bits)));
    let address: IpAddr = address.parse().ok()?;
    let width = if address.is_ipv4() { 32 } else { 128 };
    let bits: u8 = bits.map_or(Some(width), |bits| bits.parse().ok())?;
    (bits <= width).then(|| (as_gid(address), 128 - width + bits))
}

/// openib's codes, or a size.
fn parse_mtu(text: &str) -> Option<u8> {
    match crate::base::settings::parse_bytes(text)? {
        code @ 1..=5 => Some(code as u8),
        bytes @ (256 | 512 | 1024 | 2048 | 4096) => Some(bytes.ilog2() as u8 - 7),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Options> {
        Options::read(&Settings::parse(text)?)
    }

    #[test]
    fn filters_choose_ports_and_addresses() {
        let options = read("if_include = MLX5_0:2, rxe1 ipaddr_exclude=192.0.2.128/25,fe80::/10").unwrap();
        let ports = [("mlx5_0", 2), ("mlx5_0", 1), ("rxe1", 1), ("rxe10", 1)];
        assert_eq!(ports.map(|(name, number)| options.allows_port(name, number)), [true, false, true, false]);
        let gid =
            |text: &str| Gid { bytes: as_gid(text.parse().unwrap()), protocol: Protocol::RoceV2, index: 1, prefix: 0 };
        let addresses = ["192.0.2.127", "192.0.2.128", "fe80::1", "2001:db8::1"];
        assert_eq!(addresses.map(|text| options.allows_gid(&gid(text))), [true, false, false, true]);
        let allowed = |list| read(&format!("protocols={list}")).unwrap().allows_gid(&gid("192.0.2.1"));
        assert_eq!(["IB, iWARP", "RoCE", "all"].map(allowed), [false, true, true]);
        assert!(!read("gid_index=3").unwrap().allows_gid(&gid("192.0.2.1")));
    }

    #[test]
    fn the_mtu_is_a_code_or_a_size() {
        let texts = ["Auto", "3", "256B", "2 k", "4096"];
        assert_eq!(texts.map(|text| read(&format!("mtu={text}")).unwrap().largest_mtu), [5, 3, 1, 4, 5]);
    }

    #[test]
    fn the_traffic_class_is_a_number_or_left_open() {
        let texts = ["", "traffic_class=auto", "traffic_class=0", "traffic_class=0x60"];
        assert_eq!(texts.map(|text| read(text).unwrap().traffic_class), [None, None, Some(0), Some(96)]);
    }

    #[test]
    fn bad_values_are_named() {
        for (name, value) in [
            ("mtu", "1500"),
            ("traffic_class", "256"),
            ("gid_index", "256"),
            ("if_exclude", "a:b"),
            ("ipaddr_include", "10.0.0.0/33"),
        ] {
            let error = read(&format!("{name}={value}")).err().unwrap().to_string();
            assert!(error.starts_with(&format!("{name} is \"{value}\", but must be ")), "{error}");
        }
    }
}
