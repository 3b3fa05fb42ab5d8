//! The plain bytes that hosts exchange so that engines can find each other.

use super::directories;
use crate::base::error::{Error, Result, Status};
use crate::base::wire::{Reader, digest};
use crate::device::proxy::Mode;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"FRUL";
/// Covers every format that peers share: this one, greetings, the shared-memory layout and one-sided requests.
pub const VERSION: u32 = 6;
const LONGEST_HOST_NAME: usize = 64;

/// Where a process runs, as far as that decides who can share memory with it. Zero stands for unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, serde::Serialize, serde::Deserialize)]
#[repr(C, packed(4))]
pub struct Place {
    pub boot: u64,
    pub network_namespace: u64,
    pub user_namespace: u32,
    pub user: u32,
    /// The digests of its `Directories`.
    pub directories: [u32; 2],
}

impl Place {
    #[inline(always)]
    pub fn can_share_with(&self, other: &Self) -> bool {
        self.boot == other.boot
            && (self.network_namespace == other.network_namespace || self.common_directories(other) != [false; 2])
    }

    #[inline]
    pub fn common_directories(&self, other: &Self) -> [bool; 2] {
        let (ours, theirs) = (self.directories, other.directories);
        [0, 1].map(|at| ours[at] != 0 && ours[at] == theirs[at])
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Random and public: it names the engine's sockets.
    pub id: u64,
    /// Random and secret: only those who were given the address can connect.
    pub token: [u8; 16],
    pub place: Place,
    /// In the process's own PID namespace, so only for messages.
    pub pid: u32,
    pub mode: Mode,
    pub host_name: Arc<str>,
    /// The engine's RDMA ports, and then its TCP port and IP addresses. Only each link reads its part. They share one
    /// field because a rank keeps an address for each of its peers.
    pub listing: Arc<[u8]>,
    /// How many of the listing's last bytes are TCP's.
    pub tcp_len: u8,
}

/// What follows the magic number and the version. The host name and the listing come after it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Head {
    id: u64,
    token: [u8; 16],
    place: Place,
    pid: u32,
    mode: u8,
    name_len: u8,
}

impl Address {
    /// A new address for an engine in this process.
    pub fn generate() -> Result<Self> {
        let namespace = |name| std::fs::metadata(format!("/proc/self/ns/{name}")).map_or(0, |file| file.ino());
        let host_name = rustix::system::uname().nodename().to_bytes().to_vec();
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name.clone());
        Ok(Self {
            id: u64::from_le_bytes(random()?),
            token: random()?,
            place: Place {
                boot: checksum(&boot),
                network_namespace: namespace("net"),
                user_namespace: namespace("user") as u32,
                user: rustix::process::geteuid().as_raw(),
                directories: directories::of_this_process().map(|each| each.map_or(0, |each| each.digest)),
            },
            pid: std::process::id(),
            mode: Mode::Direct,
            host_name: printable(&host_name).into(),
            listing: Arc::default(),
            tcp_len: 0,
        })
    }

    /// It is empty if the engine has no RDMA port.
    pub fn rdma_listing(&self) -> &[u8] {
        &self.listing[..self.listing.len() - usize::from(self.tcp_len)]
    }

    /// It is empty if the engine has no TCP port.
    pub fn tcp_listing(&self) -> &[u8] {
        &self.listing[self.rdma_listing().len()..]
    }

    /// The same address with only this TCP listing, of which 255 bytes fit.
    pub fn with_only_tcp(&self, listing: &[u8]) -> Self {
        Self { listing: listing.into(), tcp_len: listing.len().try_into().expect("it fits"), ..self.clone() }
    }

    /// Gives the engine a kernel of its own, so that it and every peer agree that they cannot share memory.
    pub fn isolate(&mut self) {
        self.place.boot = self.id;
    }

    pub fn is_isolated(&self) -> bool {
        self.place.boot == self.id
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { id, token, place, pid, mode, ref host_name, ref listing, tcp_len } = *self;
        let (head, listing_len) =
            (Head { id, token, place, pid, mode: mode as u8, name_len: host_name.len() as u8 }, listing.len() as u16);
        let mut bytes =
            [&MAGIC[..], VERSION.as_bytes(), head.as_bytes(), host_name.as_bytes(), listing_len.as_bytes(), listing]
                .concat();
        bytes.push(tcp_len);
        bytes.extend(checksum(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged =
            || Status::BadAddress.because(format!("the address is truncated or damaged ({} bytes)", bytes.len()));
        let mut reader = Reader(bytes);
        if reader.read::<[u8; 4]>().ok_or_else(damaged)? != MAGIC {
            return Err(Status::BadAddress.because("the bytes are not a ferrule address"));
        }
        let version: u32 = reader.read().ok_or_else(damaged)?;
        if version != VERSION {
            let cause = format!("the peer's ferrule speaks protocol {version}, and this one speaks {VERSION}");
            return Err(Status::BadAddress.because(cause));
        }
        let address = Self::read_fields(&mut reader).ok_or_else(damaged)?;
        let expected = checksum(&bytes[..bytes.len() - reader.0.len()]);
        if reader.0 == expected.to_le_bytes() { Ok(address) } else { Err(damaged()) }
    }

    fn read_fields(reader: &mut Reader<'_>) -> Option<Self> {
        let Head { id, token, place, pid, mode, name_len } = reader.read()?;
        let host_name = printable(reader.bytes(name_len.into())?);
        let listing: Arc<[u8]> = reader.read::<u16>().and_then(|len| reader.bytes(len.into()))?.into();
        let tcp_len = reader.read::<u8>().filter(|&len| usize::from(len) <= listing.len())?;
        let (mode, host_name) = (Mode::from_code(mode)?, host_name.into());
        Some(Self { id, token, place, pid, mode, host_name, listing, tcp_len })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "process {} on {}", self.pid, self.host_name)
    }
}

fn checksum(bytes: &[u8]) -> u64 {
    digest(bytes.iter().map(|&byte| byte.into()))
}

/// Host names end up in messages, and Open MPI 4.1 uses an error's text as a printf format.
pub fn printable(name: &[u8]) -> Box<str> {
    let harmless = |&byte: &u8| if byte.is_ascii_graphic() && byte != b'%' { byte as char } else { '?' };
    name.iter().take(LONGEST_HOST_NAME).map(harmless).collect()
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // The kernel never cuts short a request of up to 256 bytes.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|errno| Error::system("get random bytes", errno))?;
    Ok(bytes)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn example(id: u64) -> Address {
        let place = Place { boot: 2, network_namespace: 3, user_namespace: 4, user: 5, directories: [7, 0] };
        Address {
            id,
            token: [0xaa; 16],
            place,
            pid: 6,
            mode: Mode::Direct,
            host_name: "n1".into(),
            listing: Arc::default(),
            tcp_len: 0,
        }
    }

    #[test]
    fn the_format_is_pinned() {
        let hex: String = example(1).encode().iter().map(|byte| format!("{byte:02x}")).collect();
        let golden = "4652554c 06000000 0100000000000000 aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 0200000000000000 \
                      0300000000000000 04000000 05000000 07000000 00000000 06000000 00 02 6e31 0000 00 40a1f26c05a35337";
        assert_eq!(hex, golden.replace(' ', ""));
    }

    #[test]
    fn another_version_is_named() {
        let mut bytes = example(1).encode();
        bytes[4] = 9;
        assert!(Address::decode(&bytes).unwrap_err().to_string().contains("speaks protocol 9"));
    }

    #[test]
    fn fuzz_addresses() {
        let mut decoded = 0;
        crate::base::fuzz::run(2000, |input| {
            let [name, listing] = [80, 300].map(|most| input.below(most)).map(|len| input.bytes(len));
            let address = Address {
                host_name: printable(name).into(),
                listing: listing.into(),
                tcp_len: input.below(listing.len() + 1) as u8,
                ..example(input.number())
            };
            let (exact, mut bytes) = (address.encode(), address.encode());
            assert_eq!(Address::decode(&exact).unwrap(), address);
            input.damage(&mut bytes);
            assert_eq!(
                Address::decode(&bytes).err().map(|error| error.status()),
                (bytes != exact).then_some(Status::BadAddress)
            );
            // With the checksum made good, the fields have only their own checks.
            bytes.truncate(bytes.len().saturating_sub(8));
            (0..input.below(4)).for_each(|_| input.damage(&mut bytes));
            bytes.extend(checksum(&bytes).to_le_bytes());
            if let Ok(other) = Address::decode(&bytes) {
                assert!(!other.to_string().contains(['%', '\n', '\0']));
                assert_eq!(Address::decode(&other.encode()).unwrap(), other);
                decoded += usize::from(other != address);
            }
        });
        assert!(decoded > 100, "{decoded}");
    }
}
