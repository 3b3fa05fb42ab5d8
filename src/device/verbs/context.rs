//! One opened adapter: its limits, its ports, and the objects that are made on it.

use super::bindings::*;
use super::host::{self, IpAddress};
use super::library::{Ibverbs, created, dmabuf_call, succeeded};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::options::Options;
use crate::device::port::{Gid, MOST_GIDS, Port, Protocol};
use crate::device::{Adapter, DmaBuf, LOCAL_WRITE, MOST_SGES, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use libc::c_int;
use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

const GRH_REQUIRED: u8 = 1;
const FULL_MEMBER: u16 = 0x8000;
const CHELSIO: u32 = 0x1425;

/// An object of libibverbs or librdmacm, destroyed when dropped. Owners keep what it was made on alive for longer.
pub struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: both libraries are thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` must be NULL, with `errno` set, or new and fit for `destroy`.
    pub unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int, doing: &str) -> Result<Self> {
        Ok(Self(created(object, doing)?, destroy))
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        if unsafe { (self.1)(self.0) } != 0 {
            log::warn!("cannot destroy an {}", std::any::type_name::<T>());
        }
    }
}

pub struct Context {
    pub calls: &'static Ibverbs,
    pub channel: Owned<ibv_comp_channel>,
    pub domain: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
    /// Chelsio's provider fails the poll that meets a solicited send.
    pub takes_urgent_sends: bool,
}

/// What only this process needs to know of a port.
#[derive(Clone, Copy)]
pub struct Wiring {
    pub number: u8,
    pub partition_index: u16,
    /// As a virtual function on InfiniBand does, even within its subnet.
    pub needs_routing_header: bool,
}

/// # Safety
/// `device` must be valid.
pub unsafe fn name_of(device: *const ibv_device) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into()
}

fn access_flags(access: u8) -> c_int {
    let rights = [
        (LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE),
        (REMOTE_READ, IBV_ACCESS_REMOTE_READ),
        (REMOTE_WRITE, IBV_ACCESS_REMOTE_WRITE),
        (REMOTE_ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
    ];
    rights.into_iter().filter(|(ours, _)| access & ours != 0).map(|(_, theirs)| theirs).sum::<u32>() as c_int
}

/// An index in the table. Two limited members cannot talk, so a full membership comes first.
pub fn choose_partition(table: impl Iterator<Item = u16>, wanted: u16) -> Option<u16> {
    let mut limited = None;
    for (index, key) in (0..).zip(table) {
        let partition = key & !FULL_MEMBER;
        if partition != 0 && (wanted == 0 || partition == wanted) {
            if key & FULL_MEMBER != 0 {
                return Some(index);
            }
            limited.get_or_insert(index);
        }
    }
    limited.or((wanted == 0).then_some(0))
}

impl Context {
    /// Also gives the number of ports.
    ///
    /// # Safety
    /// `device` must be from a list that has not been freed.
    pub unsafe fn open(calls: &'static Ibverbs, device: *mut ibv_device) -> Result<(Self, Adapter, u8)> {
        // SAFETY: the caller's promise, and each call gets an object that the one before made.
        unsafe {
            let is_iwarp = (*device).transport_type == IBV_TRANSPORT_IWARP;
            if !is_iwarp && (*device).transport_type != IBV_TRANSPORT_IB {
                return Err(Status::Unreachable.because("it speaks neither InfiniBand, RoCE nor iWARP"));
            }
            let context = Owned::new((calls.ibv_open_device)(device), calls.ibv_close_device, "open it")?;
            let mut limits = ibv_device_attr::default();
            succeeded((calls.ibv_query_device)(context.raw(), &mut limits), "query it")?;
            let domain = (calls.ibv_alloc_pd)(context.raw());
            let domain = Owned::new(domain, calls.ibv_dealloc_pd, "create a protection domain")?;
            let channel = (calls.ibv_create_comp_channel)(context.raw());
            let channel = Owned::new(channel, calls.ibv_destroy_comp_channel, "create a completion channel")?;
            let count = |limit: c_int| limit.max(0) as usize;
            let adapter = Adapter {
                name: name_of(device),
                most_qps: count(limits.max_qp),
                queue_depth: count(limits.max_qp_wr),
                shared_depth: if limits.max_srq > 0 { count(limits.max_srq_wr) } else { 0 },
                cq_depth: count(limits.max_cqe),
                write_sges: count(limits.max_sge).clamp(1, MOST_SGES),
                read_sges: if is_iwarp { 1 } else { count(limits.max_sge_rd.min(limits.max_sge)).clamp(1, MOST_SGES) },
                largest_message: usize::MAX,
                reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 255) as u8,
                has_atomics: limits.atomic_cap != IBV_ATOMIC_NONE && !is_iwarp,
                is_iwarp,
            };
            let takes_urgent_sends = limits.vendor_id != CHELSIO;
            Ok((Self { calls, channel, domain, context, takes_urgent_sends }, adapter, limits.phys_port_cnt))
        }
    }

    /// Readable when there are asynchronous events, or completion events.
    pub fn files(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: both stay open for as long as their objects.
        unsafe { [(*self.context.raw()).async_fd, (*self.channel.raw()).fd].map(|file| BorrowedFd::borrow_raw(file)) }
    }

    /// Describes a port that is fit for use, all but its service, and lowers the adapter's limit to the port's.
    pub fn survey(
        &self,
        adapter: &mut Adapter,
        number: u8,
        options: &Options,
        addresses: &[IpAddress],
    ) -> Result<(Port, Wiring)> {
        let unfit = |why: &str| Status::Unreachable.because(why);
        let mut state = ibv_port_attr::default();
        // SAFETY: the context is open, and the attributes are ours.
        succeeded(unsafe { (self.calls.ibv_query_port)(self.context.raw(), number, &mut state) }, "query it")?;
        if state.state != IBV_PORT_ACTIVE {
            return Err(unfit("it is not active"));
        }
        let is_ethernet = u32::from(state.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let mut gids = Vec::new();
        let mut partition_index = 0;
        if !adapter.is_iwarp {
            let table = (0..=u8::MAX).take(state.gid_tbl_len as usize);
            gids.extend(table.filter_map(|index| self.gid(&adapter.name, number, index, is_ethernet, addresses)));
            gids.retain(|gid| options.allows_gid(gid));
            gids.sort_by_key(|gid| (gid.protocol, gid.is_link_local(), !gid.is_ipv4()));
            gids.truncate(MOST_GIDS);
            if gids.is_empty() {
                return Err(unfit("it has no GID that protocols, gid_index and the ipaddr settings allow"));
            }
            partition_index = (self.find_partition(number, state.pkey_tbl_len, options.partition_key))
                .ok_or_else(|| unfit("it is not in the partition that pkey names"))?;
        }
        // Some software devices report -1, and some nothing.
        let port_limit = if state.max_msg_sz == 0 { usize::MAX } else { state.max_msg_sz as usize };
        adapter.largest_message = adapter.largest_message.min(port_limit).min(options.largest_message);
        adapter.reads = adapter.reads.min(options.most_reads);
        let rate = host::attribute(&adapter.name, &format!("ports/{number}/rate")).unwrap_or_default();
        let port = Port {
            name: format!("{}:{number}", adapter.name).into(),
            adapter: 0,
            lid: if is_ethernet { 0 } else { state.lid },
            mtu: (state.active_mtu as u8).clamp(1, options.largest_mtu),
            distance: host::distance_to(&adapter.name),
            gigabits: rate.split(' ').next().and_then(|rate| rate.parse::<f32>().ok()).unwrap_or(0.0) as u16,
            service: 0,
            by_udp: adapter.is_iwarp,
            members: 1,
            gids,
        };
        Ok((port, Wiring { number, partition_index, needs_routing_header: state.flags & GRH_REQUIRED != 0 }))
    }

    fn gid(&self, adapter: &str, port: u8, index: u8, is_ethernet: bool, addresses: &[IpAddress]) -> Option<Gid> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open, and every form of the union is plain bytes.
        let bytes = unsafe {
            ((self.calls.ibv_query_gid)(self.context.raw(), port, index.into(), &mut gid) == 0).then_some(gid.raw)?
        };
        // An empty entry is all zeros, or only a prefix.
        if bytes[8..] == [0; 8] {
            return None;
        }
        let bytes = Ipv6Addr::from(bytes);
        let protocol = match host::attribute(adapter, &format!("ports/{port}/gid_attrs/types/{index}")) {
            _ if !is_ethernet => Protocol::InfiniBand,
            Some(kind) if kind.contains("v2") => Protocol::RoceV2,
            _ => Protocol::RoceV1,
        };
        let own = addresses.iter().find(|own| own.address == bytes);
        // In a container the table can hold the addresses of other network namespaces.
        if protocol == Protocol::RoceV2 && own.is_none() && !bytes.is_unicast_link_local() {
            return None;
        }
        Some(Gid { bytes, protocol, index, prefix: own.map_or(64, |own| own.prefix) })
    }

    /// An address that is taken away and given back may return at another index. Returns whether any has.
    pub fn find_gids_again(&self, adapter: &str, port: u8, gids: &mut [Gid]) -> bool {
        let (addresses, mut has_moved) = (host::ip_addresses(), false);
        for gid in gids.iter_mut().filter(|gid| matches!(gid.protocol, Protocol::RoceV1 | Protocol::RoceV2)) {
            let mut table = [gid.index]
                .into_iter()
                .chain(0..=u8::MAX)
                .filter_map(|index| self.gid(adapter, port, index, true, &addresses));
            if let Some(found) = table.find(|found| (found.bytes, found.protocol) == (gid.bytes, gid.protocol)) {
                has_moved |= std::mem::replace(&mut gid.index, found.index) != found.index;
            }
        }
        has_moved
    }

    fn find_partition(&self, port: u8, entries: u16, wanted: u16) -> Option<u16> {
        let key_at = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open.
            let found = unsafe { (self.calls.ibv_query_pkey)(self.context.raw(), port, index.into(), &mut key) == 0 };
            if found { u16::from_be(key) } else { 0 }
        };
        choose_partition((0..entries).map(key_at), wanted)
    }

    pub fn register(&self, memory: Span, access: u8) -> Result<Owned<ibv_mr>> {
        // SAFETY: the kernel checks the range.
        unsafe {
            let region =
                (self.calls.ibv_reg_mr)(self.domain.raw(), memory.start().cast(), memory.len(), access_flags(access));
            Owned::new(region, self.calls.ibv_dereg_mr, "pin memory")
        }
    }

    pub fn register_dmabuf(&self, memory: Span, DmaBuf { file, offset }: &DmaBuf, access: u8) -> Result<Owned<ibv_mr>> {
        let register =
            dmabuf_call().ok_or_else(|| Status::Unreachable.because("libibverbs is older than version 34"))?;
        let (domain, address) = (self.domain.raw(), memory.start().addr() as u64);
        // SAFETY: the kernel checks the file and the range.
        unsafe {
            let region = register(domain, *offset, memory.len(), address, file.as_raw_fd(), access_flags(access));
            Owned::new(region, self.calls.ibv_dereg_mr, "register a dma-buf")
        }
    }

    pub fn create_cq(&self, depth: usize) -> Result<Owned<ibv_cq>> {
        // SAFETY: the context and its channel are open.
        unsafe {
            let cq = (self.calls.ibv_create_cq)(self.context.raw(), depth as c_int, null_mut(), self.channel.raw(), 0);
            Owned::new(cq, self.calls.ibv_destroy_cq, "create a completion queue")
        }
    }

    /// Also gives the inline size that was granted.
    pub fn create_qp(&self, wanted: ibv_qp_init_attr) -> Result<(Owned<ibv_qp>, usize)> {
        // SAFETY: the domain is open, and the caller's queues are on it.
        let create = |mut spec: ibv_qp_init_attr| unsafe {
            let qp = (self.calls.ibv_create_qp)(self.domain.raw(), &mut spec);
            Ok((Owned::new(qp, self.calls.ibv_destroy_qp, "create a queue pair")?, spec.cap.max_inline_data as usize))
        };
        // No query gives the largest inline size.
        match (create(wanted), wanted.cap.max_inline_data) {
            (Err(_), inline @ 1..) => {
                let max_inline_data = [80, 64, 32, 0].into_iter().find(|&less| less < inline).unwrap_or(0);
                self.create_qp(ibv_qp_init_attr { cap: ibv_qp_cap { max_inline_data, ..wanted.cap }, ..wanted })
            }
            (outcome, _) => outcome,
        }
    }

    /// `fields` says which attributes besides the state are meant.
    pub fn move_qp(&self, qp: &Owned<ibv_qp>, state: ibv_qp_state, attributes: ibv_qp_attr, fields: u32) -> Result<()> {
        let mut attributes = ibv_qp_attr { qp_state: state, ..attributes };
        // SAFETY: the queue pair is alive.
        let result = unsafe { (self.calls.ibv_modify_qp)(qp.raw(), &mut attributes, (IBV_QP_STATE | fields) as c_int) };
        succeeded(result, "change a queue pair's state")
    }
}
