//! What the kernel says about adapters and addresses outside of verbs.

use crate::base::error::{Error, Status};
use crate::device::port::as_gid;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::ffi::CStr;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

pub fn has_adapters() -> bool {
    let entries = std::fs::read_dir("/sys/class/infiniband_verbs").into_iter().flatten().flatten();
    entries.into_iter().any(|entry| entry.file_name().to_string_lossy().starts_with("uverbs"))
}

pub fn attribute(adapter: &str, path: &str) -> Option<String> {
    read(format!("/sys/class/infiniband/{adapter}/{path}"))
}

fn read(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

/// The traffic class that the site has chosen for RoCE v2 on this port, or else the customary lossless one.
///
/// `sys` is where sysfs is mounted.
pub fn roce_traffic_class(sys: &Path, adapter: &str, port: u8) -> u8 {
    /// DSCP 26, and able to carry congestion marks.
    const CUSTOMARY: u8 = 106;
    // NVIDIA's own driver has this file. Rules for single addresses may follow the first line.
    let of_driver = read(sys.join(format!("class/infiniband/{adapter}/tc/{port}/traffic_class")))
        .and_then(|text| text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok()));
    // This file says 0 until it is set, and appears with any other setting of rdma_cm's.
    let of_rdma_cm = read(sys.join(format!("kernel/config/rdma_cm/{adapter}/ports/{port}/default_roce_tos")))
        .and_then(|text| text.parse().ok().filter(|&class| class != 0));
    of_driver.or(of_rdma_cm).unwrap_or(CUSTOMARY)
}

/// Over how many links a network interface spreads its flows. A VLAN has those of the bond below it.
pub fn bond_members(interface: &Path) -> u8 {
    let of_bond = |name| read(interface.join("bonding").join(name));
    let members = match of_bond("mode").as_deref().and_then(|mode| mode.split(' ').next()) {
        Some("802.3ad") => of_bond("ad_num_ports").and_then(|count| count.parse().ok()),
        Some("balance-xor") => of_bond("slaves").map(|names| names.split_whitespace().count() as u8),
        Some(_) => None,
        None => {
            let mut entries = std::fs::read_dir(interface).into_iter().flatten().flatten();
            let lower = entries.find(|entry| entry.file_name().to_string_lossy().starts_with("lower_"));
            lower.map(|entry| bond_members(&entry.path()))
        }
    };
    members.unwrap_or(1).max(1)
}

/// From the core that this thread runs on. Unknown counts as local, which is 10.
pub fn distance_to(adapter: &str) -> u8 {
    let look_up = || {
        let there: usize = attribute(adapter, "device/numa_node")?.parse().ok()?;
        let nodes = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{}", rustix::thread::sched_getcpu())).ok()?;
        let here = nodes.flatten().find(|entry| entry.file_name().to_string_lossy().starts_with("node"))?;
        std::fs::read_to_string(here.path().join("distance")).ok()?.split_whitespace().nth(there)?.parse().ok()
    };
    look_up().unwrap_or(10)
}

/// Before Linux 5.12 a fork can leave the adapter with the child's copy of a page, unless children get none.
pub fn fork_copies_pinned_pages() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split('.').take(2).map(|number| number.parse().unwrap_or(u32::MAX)).ge([5, 12])
}

pub fn pin_limit() -> Option<usize> {
    // The capability counts only in the first user namespace.
    let is_first = || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)) && is_first();
    getrlimit(Resource::Memlock).current.filter(|_| !exempt).map(|bytes| bytes as usize)
}

pub fn too_little_may_be_pinned(limit: usize) -> Error {
    let fix = "raise `ulimit -l` (memlock) where the ranks are started";
    Status::NoMemory.because(format!("only {} KiB of memory may be locked; {fix}", limit >> 10))
}

pub struct IpAddress {
    pub interface: String,
    pub address: Ipv6Addr,
    /// Of 128 bits.
    pub prefix: u8,
    pub has_carrier: bool,
}

/// Those of interfaces that are up.
pub fn ip_addresses() -> Vec<IpAddress> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is read between the two calls, and each address has its family's type.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if let (Some(address), Some(mask)) = (read_ip(entry.ifa_addr), read_ip(entry.ifa_netmask))
                && entry.ifa_flags & libc::IFF_UP as u32 != 0
            {
                // An alias such as "eth0:1" is on eth0.
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy();
                let interface = name.split(':').next().unwrap_or_default().into();
                let prefix = 128 - as_gid(mask).to_bits().trailing_zeros() as u8;
                let has_carrier = entry.ifa_flags & libc::IFF_RUNNING as u32 != 0;
                found.push(IpAddress { interface, address: as_gid(address), prefix, has_carrier });
            }
        }
        libc::freeifaddrs(first);
    }
    found
}

/// # Safety
/// `address` must be NULL or valid for its family.
unsafe fn read_ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into()),
            libc::AF_INET6 => Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()),
            _ => None,
        }
    }
}
