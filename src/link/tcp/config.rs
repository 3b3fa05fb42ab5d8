//! The link's settings.

use crate::base::error::{Result, Status};
use crate::base::settings::{Key, Settings};
use crate::device::options::parse_network;
use crate::device::port::same_prefix;
use crate::device::verbs::host::IpAddress;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

/// A send that follows the last within this time, with no poll between them, belongs to the same burst.
const BURST_GAP: Duration = Duration::from_micros(20);

/// One item of `tcp_if_include` or `tcp_if_exclude`.
pub enum Pattern {
    Name(String),
    Network(Ipv6Addr, u8),
}

impl Pattern {
    pub fn parse(text: &str) -> Option<Self> {
        match parse_network(text) {
            Some((network, bits)) => Some(Self::Network(network, bits)),
            None if text.contains('/') => None,
            // An alias such as "eth0:1" stands for eth0.
            None => text.split(':').next().map(|name| Self::Name(name.into())),
        }
    }

    fn matches(&self, own: &IpAddress) -> bool {
        match self {
            Self::Name(name) => name.eq_ignore_ascii_case(&own.interface),
            &Self::Network(network, bits) => same_prefix(network, own.address, bits),
        }
    }
}

pub struct Config {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    /// Port 0 lets the kernel choose.
    pub ports: RangeInclusive<u16>,
    pub connect_time: Duration,
    pub grace_time: Duration,
    /// Zero if sends are never batched.
    pub burst_gap: Duration,
}

impl Config {
    pub fn read(settings: &Settings) -> Result<Self> {
        let keys = [Key::TcpIfInclude, Key::TcpIfExclude];
        let [include, exclude] = keys.map(|key| {
            let items = settings.text(key).split([',', ' ']).filter(|item| !item.is_empty());
            items.map(|item| Pattern::parse(item).ok_or_else(|| settings.refuse(key, ""))).collect::<Result<Vec<_>>>()
        });
        let (include, exclude) = (include?, exclude?);
        if !include.is_empty() && !exclude.is_empty() {
            let [include, exclude] = keys.map(|key| settings.spelling(key).unwrap_or_default());
            return Err(Status::Setting.because(format!("{include} and {exclude} cannot both be set")));
        }
        Ok(Self {
            include,
            exclude,
            ports: parse_ports(settings.text(Key::TcpPorts)).ok_or_else(|| settings.refuse(Key::TcpPorts, ""))?,
            connect_time: Duration::from_millis(settings.get(Key::ConnectTimeoutMs)),
            grace_time: Duration::from_millis(settings.get(Key::GraceMs)),
            burst_gap: if settings.is_on(Key::Coalesce) { BURST_GAP } else { Duration::ZERO },
        })
    }

    pub fn allows(&self, own: &IpAddress) -> bool {
        let matches = |pattern: &Pattern| pattern.matches(own);
        (self.include.is_empty() || self.include.iter().any(matches)) && !self.exclude.iter().any(matches)
    }
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    if text.eq_ignore_ascii_case("any") {
        return Some(0..=0);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_people_type_them_and_bad_ones_are_named() {
        let read = |text| Config::read(&Settings::parse(text).unwrap());
        for (text, ports) in [("", 0..=0), ("tcp_ports=Any", 0..=0), ("tcp_ports=7 - 9", 7..=9), ("tcp_ports=7", 7..=7)]
        {
            assert_eq!(read(text).unwrap().ports, ports);
        }
        for text in ["tcp_ports=9-7", "tcp_ports=0-5", "tcp_ports=1-65536", "tcp_if_exclude=192.0.2.0/33"] {
            assert!(read(text).err().unwrap().to_string().starts_with(text.split('=').next().unwrap()), "{text}");
        }
        assert!(read("tcp_if_include=a tcp_if_exclude=b").err().unwrap().to_string().contains("cannot both be set"));
    }
}
