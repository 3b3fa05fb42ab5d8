//! An address of 64 bytes, for hosts that have room for no more.
//!
//! An engine's ports alone can take thousands of bytes. So a short address holds the id and the token, tells whether the
//! engine is a neighbour, and otherwise says where its `Directory` gives out the whole address.

use super::address::{Address, Place, VERSION};
use crate::base::error::{Result, Status};
use crate::base::wire::digest;
use crate::device::proxy::Mode;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const SHORT_BYTES: usize = 64;
const _: () = assert!(size_of::<ShortAddress>() == SHORT_BYTES);
/// Flags above the proxy's mode. With the first, the first four of `hosts` are one IPv6 address.
const HAS_IPV6: u8 = 0x80;
/// The directory is on loopback, which other namespaces cannot reach. So `hosts` holds the rest of the `Place` instead.
const HAS_PLACE: u8 = 0x40;
const FLAGS: u8 = HAS_IPV6 | HAS_PLACE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct ShortAddress {
    version: u8,
    mode: u8,
    /// The host's own number for something in the engine, such as a libfabric endpoint.
    pub part: u16,
    pid: u32,
    pub id: u64,
    pub token: [u8; 16],
    /// Digests of the kernel's boot, and of the whole `Place`.
    kernel: u32,
    place: u32,
    /// The directory's port, and its IPv4 addresses. Those that are unused are zero.
    port: u16,
    hosts: [[u8; 4]; 5],
    checksum: u16,
}

/// What an engine can tell of a peer from its short address alone.
#[derive(Debug, PartialEq, Eq)]
pub enum Outline {
    /// The peer can share memory, and this is all that shared memory needs.
    Neighbour(Address),
    /// The peer has the same kernel, but other namespaces or another user. Only its whole address settles the link.
    Nearby,
    /// The peer is on another host. The address has no listing.
    Remote(Address),
}

fn digest_of(bytes: &[u8]) -> u32 {
    digest(bytes.iter().map(|&byte| byte.into())) as u32
}

impl ShortAddress {
    /// `hosts` are the directory's addresses, with the likeliest first. If there are none, it is on loopback.
    pub fn new(address: &Address, port: u16, hosts: &[IpAddr]) -> Self {
        let (mut four, mut six) = (Vec::new(), None);
        for host in hosts {
            match host {
                IpAddr::V4(host) => four.extend(host.octets()),
                IpAddr::V6(host) => six = six.or(Some(host.octets())),
            }
        }
        let six = six.filter(|_| four.len() <= 4);
        let mut short = Self {
            version: VERSION as u8,
            mode: address.mode as u8 | if six.is_some() { HAS_IPV6 } else { 0 },
            part: 0,
            pid: address.pid,
            id: address.id,
            token: address.token,
            kernel: digest_of(&{ address.place.boot }.to_le_bytes()),
            place: digest_of(address.place.as_bytes()),
            port,
            hosts: Default::default(),
            checksum: 0,
        };
        let octets = six.into_iter().flatten().chain(four);
        short.hosts.as_flattened_mut().iter_mut().zip(octets).for_each(|(place, octet)| *place = octet);
        if hosts.is_empty() {
            let Place { network_namespace, user_namespace, user, directories: [first, second], .. } = address.place;
            short.hosts = [network_namespace as u32, user_namespace, user, first, second].map(u32::to_le_bytes);
            short.mode |= HAS_PLACE;
        }
        short.with_part(0)
    }

    pub fn with_part(self, part: u16) -> Self {
        let changed = Self { part, ..self };
        Self { checksum: digest_of(&changed.as_bytes()[..SHORT_BYTES - 2]) as u16, ..changed }
    }

    pub fn decode(bytes: [u8; SHORT_BYTES]) -> Result<Self> {
        let short: Self = zerocopy::transmute!(bytes);
        if short != short.with_part(short.part) || Mode::from_code(short.mode & !FLAGS).is_none() {
            Err(Status::BadAddress.because("the bytes are not a ferrule address, or are damaged"))
        } else if u32::from(short.version) != VERSION {
            let cause = format!("the peer's ferrule speaks protocol {}, and this one speaks {VERSION}", short.version);
            Err(Status::BadAddress.because(cause))
        } else {
            Ok(short)
        }
    }

    pub fn directory(&self) -> Vec<SocketAddr> {
        if self.mode & HAS_PLACE != 0 {
            return vec![(Ipv4Addr::LOCALHOST, self.port).into(), (Ipv6Addr::LOCALHOST, self.port).into()];
        }
        let (six, four) = self.hosts.split_at(if self.mode & HAS_IPV6 != 0 { 4 } else { 0 });
        let six = <[u8; 16]>::try_from(six.as_flattened()).ok().map(IpAddr::from);
        let hosts = four.iter().map(|&octets| Ipv4Addr::from(octets).into()).chain(six);
        hosts.filter(|host: &IpAddr| !host.is_unspecified()).map(|host| (host, self.port).into()).collect()
    }

    /// Stands in for the host's name.
    fn host(&self) -> String {
        self.directory().first().map_or("an unknown host".into(), |first| first.ip().to_string())
    }

    pub fn outline(&self, own: &Address) -> Outline {
        let (&Self { id, token, pid, mode, .. }, here) = (self, Self::new(own, 0, &[]));
        let mode = Mode::from_code(mode & !FLAGS).unwrap_or(Mode::Direct);
        let address = Address { id, token, pid, mode, ..own.with_only_tcp(&[]) };
        match (self.kernel == here.kernel, self.place == here.place) {
            (true, true) => Outline::Neighbour(address),
            (true, false) => {
                let [network, user_namespace, user, first, second] = self.hosts.map(u32::from_le_bytes);
                let (network_namespace, directories) = (network.into(), [first, second]);
                let place = Place { network_namespace, user_namespace, user, directories, ..own.place };
                let is_whole = self.mode & HAS_PLACE != 0 && digest_of(place.as_bytes()) == { self.place };
                match is_whole && own.place.can_share_with(&place) {
                    true => Outline::Neighbour(Address { place, ..address }),
                    false => Outline::Nearby,
                }
            }
            (false, _) => {
                let place = Place { boot: !own.place.boot, ..own.place };
                Outline::Remote(Address { place, host_name: self.host().into(), ..address })
            }
        }
    }
}

/// It leaves out the token.
impl std::fmt::Display for ShortAddress {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "process {} on {}", { self.pid }, self.host())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::address::tests::example;

    fn short(address: &Address, hosts: &str) -> ShortAddress {
        ShortAddress::new(address, 0x1234, &Vec::from_iter(hosts.split_whitespace().map(|host| host.parse().unwrap())))
    }

    #[test]
    fn the_format_is_pinned() {
        let short = short(&example(1), "192.0.2.1 198.51.100.1").with_part(0x708);
        let hex: String = short.as_bytes()[1..SHORT_BYTES - 2].iter().map(|byte| format!("{byte:02x}")).collect();
        let golden = "00 0807 06000000 0100000000000000 aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 69dd689f 28985dab 3412 \
                      c0000201 c6336401 000000000000000000000000";
        assert_eq!((u32::from(short.version), hex), (VERSION, golden.replace(' ', "")));
    }

    #[test]
    fn as_many_hosts_are_kept_as_fit() {
        for (given, kept) in [
            ("", "127.0.0.1 ::1"),
            ("2001:db8::1 2001:db8::2", "2001:db8::1"),
            ("2001:db8::1 192.0.2.1", "192.0.2.1 2001:db8::1"),
            ("2001:db8::1 192.0.2.1 192.0.2.2", "192.0.2.1 192.0.2.2"),
            ("10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6", "10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5"),
        ] {
            let hosts = short(&example(1), given).directory().into_iter().map(|each| each.ip().to_string());
            assert_eq!(Vec::from_iter(hosts).join(" "), kept);
        }
    }

    #[test]
    fn neighbours_need_no_directory_and_other_hosts_are_never_taken_for_one() {
        let (own, other) = (example(1), Address { token: [7; 16], pid: 9, ..example(2) });
        let outline = |place| short(&Address { place, ..other.clone() }, "192.0.2.1").outline(&own);
        assert_eq!(outline(own.place), Outline::Neighbour(other.clone()));
        assert_eq!(outline(Place { user_namespace: 77, ..own.place }), Outline::Nearby);
        let without_network = Address { place: Place { network_namespace: 77, ..own.place }, ..other.clone() };
        assert_eq!(short(&without_network, "").outline(&own), Outline::Neighbour(without_network));
        let Outline::Remote(remote) = outline(Place { boot: 77, ..own.place }) else { panic!("it is remote") };
        assert_eq!((remote.to_string(), remote.id, remote.token), ("process 9 on 192.0.2.1".into(), 2, [7; 16]));
        assert!(!own.place.can_share_with(&remote.place));
    }

    #[test]
    fn fuzz_short_addresses() {
        crate::base::fuzz::run(2000, |input| {
            let exact = short(&example(input.number()), "192.0.2.1 2001:db8::1");
            assert_eq!(ShortAddress::decode(zerocopy::transmute!(exact)).unwrap(), exact);
            let mut bytes = exact.as_bytes().to_vec();
            input.damage(&mut bytes);
            bytes.resize(SHORT_BYTES, 0);
            // With the checksum made good, the fields have only their own checks.
            let damaged = ShortAddress::read_from_bytes(&bytes).unwrap().with_part(0);
            if let Ok(other) = ShortAddress::decode(zerocopy::transmute!(damaged)) {
                assert!(other.version == exact.version && other.directory().len() <= 5);
                other.outline(&example(1));
            }
            let flipped = ShortAddress { checksum: damaged.checksum ^ 1, ..damaged };
            assert!(ShortAddress::decode(zerocopy::transmute!(flipped)).is_err());
        });
    }
}
