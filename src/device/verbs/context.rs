//! One opened adapter: its limits, its ports, and the objects that are made on it.

use super::bindings::*;
use super::host::{self, IpAddress};
use super::library::{Ibverbs, clear_errno, errno, failed, succeeded};
use super::owned::Owned;
use super::queues::{CompletionQueue, QueuePair};
use crate::base::error::{Result, Status};
use crate::base::span::Span;
use crate::device::options::Options;
use crate::device::port::{Contact, Gid, MOST_GIDS, NEEDS_ROUTING_HEADER, Port, Protocol};
use crate::device::{Adapter, DmaBuf, LOCAL_WRITE, MOST_SGES, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, STRICT_ORDER};
use libc::c_int;
use parking_lot::Mutex;
use std::ffi::CStr;
use std::mem::offset_of;
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::ptr::null_mut;

const GRH_REQUIRED: u8 = 1;
const FULL_MEMBER: u16 = 0x8000;
const CHELSIO: u32 = 0x1425;
const HOP_LIMIT: u8 = 64;
/// No query gives the largest inline size, so these are tried in turn. Intel's E810 takes 101 bytes and its X722 48,
/// Broadcom's adapters 96, and software iWARP 80.
const INLINE_SIZES: [u32; 10] = [512, 256, 128, 101, 96, 80, 64, 48, 32, 0];
/// Address handles are shared out as if this many ports of the host's processes wanted them.
const USERS_OF_HANDLES: usize = 256;

pub struct Context {
    pub calls: &'static Ibverbs,
    pub channel: Owned<ibv_comp_channel>,
    pub domain: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
    limits: ibv_device_attr,
    has_atomics: bool,
    relaxes_ordering: bool,
    /// What the last RC queue pair was made with, and the last UD one. The next starts from there.
    recipes: Mutex<[Recipe; 2]>,
}

#[derive(Clone, Copy)]
struct Recipe {
    largest_inline: u32,
    /// Whether the queue pair is asked for with the `ibv_wr_*` calls.
    is_extended: bool,
}

/// What only this process needs to know of a port.
#[derive(Clone, Copy)]
pub struct Wiring {
    pub number: u8,
    pub partition_index: u16,
    /// As a virtual function on InfiniBand does, even within its subnet.
    pub needs_routing_header: bool,
    service_level: u8,
    /// The traffic class on RoCE v2, and on the other protocols.
    traffic_classes: (u8, u8),
}

impl Wiring {
    pub fn traffic_class(&self, protocol: Protocol) -> u8 {
        if protocol == Protocol::RoceV2 { self.traffic_classes.0 } else { self.traffic_classes.1 }
    }

    pub fn address_vector(&self, from: &Gid, to: &Contact) -> ibv_ah_attr {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: to.gid.octets() },
            flow_label: 0,
            sgid_index: from.index,
            hop_limit: HOP_LIMIT,
            traffic_class: self.traffic_class(from.protocol),
        };
        // A port without a LID, such as a virtual function's, is reached by its GID.
        let is_asked_for = self.needs_routing_header || to.service & NEEDS_ROUTING_HEADER != 0;
        let is_global = (from.protocol != Protocol::InfiniBand || to.lid == 0 || is_asked_for).into();
        ibv_ah_attr {
            grh,
            is_global,
            dlid: to.lid,
            sl: self.service_level,
            port_num: self.number,
            ..Default::default()
        }
    }
}

/// # Safety
/// `device` must be valid.
pub unsafe fn name_of(device: *const ibv_device) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into()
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
    pub unsafe fn open(
        calls: &'static Ibverbs,
        device: *mut ibv_device,
        options: &Options,
    ) -> Result<(Self, Adapter, u8)> {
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
                cq_depth: count(limits.max_cqe),
                write_sges: count(limits.max_sge).clamp(1, MOST_SGES),
                read_sges: if is_iwarp { 1 } else { count(limits.max_sge_rd.min(limits.max_sge)).clamp(1, MOST_SGES) },
                largest_message: usize::MAX,
                reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 255) as u8,
                has_atomics: limits.atomic_cap != IBV_ATOMIC_NONE && !is_iwarp,
                is_iwarp,
            };
            let recipe = Recipe { largest_inline: options.largest_inline, is_extended: true };
            let (has_atomics, recipes) = (adapter.has_atomics, Mutex::new([recipe; 2]));
            let relaxes_ordering = options.relaxes_ordering && calls.ibv_reg_mr_iova2.is_some();
            let context = Self { calls, channel, domain, context, limits, has_atomics, relaxes_ordering, recipes };
            Ok((context, adapter, limits.phys_port_cnt))
        }
    }

    /// The most entries that both a receive queue and a completion queue can have.
    pub fn deepest_queue(&self) -> usize {
        self.limits.max_qp_wr.min(self.limits.max_cqe).max(1) as usize
    }

    /// How many address handles a port of this process may keep.
    pub fn share_of_handles(&self) -> usize {
        (self.limits.max_ah.max(0) as usize / USERS_OF_HANDLES).clamp(32, 16384)
    }

    fn query_port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut state = ibv_port_attr::default();
        // SAFETY: the context is open, and the attributes are ours.
        succeeded(unsafe { (self.calls.ibv_query_port)(self.context.raw(), number, &mut state) }, "query it")?;
        Ok(state)
    }

    /// Only an active InfiniBand port has one that can be trusted.
    pub fn active_lid(&self, number: u8) -> Option<u16> {
        let state = self.query_port(number).ok().filter(|state| state.state == IBV_PORT_ACTIVE)?;
        (u32::from(state.link_layer) != IBV_LINK_LAYER_ETHERNET).then_some(state.lid)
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
        let state = self.query_port(number)?;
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
        let index = gids.first().map_or(0, |gid| gid.index);
        let interface = host::attribute(&adapter.name, &format!("ports/{number}/gid_attrs/ndevs/{index}"));
        let port = Port {
            name: format!("{}:{number}", adapter.name).into(),
            adapter: 0,
            lid: if is_ethernet { 0 } else { state.lid },
            mtu: (state.active_mtu as u8).clamp(1, options.largest_mtu),
            distance: host::distance_to(&adapter.name),
            gigabits: rate.split(' ').next().and_then(|rate| rate.parse::<f32>().ok()).unwrap_or(0.0) as u16,
            service: 0,
            by_udp: false,
            members: interface.map_or(1, |name| host::bond_members(&Path::new("/sys/class/net").join(name))),
            gids,
        };
        let wiring = Wiring {
            number,
            partition_index,
            needs_routing_header: state.flags & GRH_REQUIRED != 0,
            service_level: options.service_level,
            traffic_classes: match options.traffic_class {
                Some(chosen) => (chosen, chosen),
                None => (host::roce_traffic_class(Path::new("/sys"), &adapter.name, number), 0),
            },
        };
        Ok((port, wiring))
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

    fn access_flags(&self, access: u8) -> u32 {
        let rights = [
            (LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE),
            (REMOTE_READ, IBV_ACCESS_REMOTE_READ),
            (REMOTE_WRITE, IBV_ACCESS_REMOTE_WRITE),
            (REMOTE_ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let is_relaxed = self.relaxes_ordering && access & (STRICT_ORDER | REMOTE_ATOMIC) == 0;
        let order = if is_relaxed { IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        rights.into_iter().filter(|(ours, _)| access & ours != 0).fold(order, |flags, (_, theirs)| flags | theirs)
    }

    pub fn register(&self, memory: Span, access: u8) -> Result<Owned<ibv_mr>> {
        let (domain, start, flags) = (self.domain.raw(), memory.start(), self.access_flags(access));
        // SAFETY: the kernel checks the range.
        unsafe {
            // The newer call leaves relaxed ordering out where the kernel would refuse it.
            let region = match self.calls.ibv_reg_mr_iova2 {
                Some(register) => register(domain, start.cast(), memory.len(), start.addr() as u64, flags),
                None => (self.calls.ibv_reg_mr)(domain, start.cast(), memory.len(), flags as c_int),
            };
            Owned::new(region, self.calls.ibv_dereg_mr, "pin memory")
        }
    }

    pub fn register_dmabuf(&self, memory: Span, DmaBuf { file, offset }: &DmaBuf, access: u8) -> Result<Owned<ibv_mr>> {
        let too_old = || Status::Unreachable.because("libibverbs is older than version 34");
        let register = self.calls.ibv_reg_dmabuf_mr.ok_or_else(too_old)?;
        let (domain, address, flags) = (self.domain.raw(), memory.start().addr() as u64, self.access_flags(access));
        // SAFETY: the kernel checks the file and the range.
        unsafe {
            let region = register(domain, *offset, memory.len(), address, file.as_raw_fd(), flags as c_int);
            Owned::new(region, self.calls.ibv_dereg_mr, "register a dma-buf")
        }
    }

    pub fn create_ah(&self, vector: &mut ibv_ah_attr) -> Result<Owned<ibv_ah>> {
        // SAFETY: the domain is open.
        unsafe {
            let handle = (self.calls.ibv_create_ah)(self.domain.raw(), vector);
            Owned::new(handle, self.calls.ibv_destroy_ah, "find the neighbour")
        }
    }

    pub fn create_cq(&self, depth: usize) -> Result<CompletionQueue> {
        let (context, channel) = (self.context.raw(), self.channel.raw());
        // SAFETY: the context and its channel are open.
        unsafe {
            // The ranks of a host run on different processors, so this spreads their interrupts.
            let vector = libc::sched_getcpu().max(0) % (*context).num_comp_vectors.max(1);
            let cq = (self.calls.ibv_create_cq)(context, depth as c_int, null_mut(), channel, vector);
            Owned::new(cq, self.calls.ibv_destroy_cq, "create a completion queue").map(CompletionQueue::new)
        }
    }

    /// Each pair is for sends and then for receives. The status is `Unreachable` if the adapter has no UD.
    pub fn create_qp(
        &self,
        qp_type: ibv_qp_type,
        cqs: [&CompletionQueue; 2],
        depths: [usize; 2],
        sges: usize,
    ) -> Result<QueuePair> {
        let ([send_cq, recv_cq], [max_send_wr, max_recv_wr]) =
            (cqs.map(CompletionQueue::raw), depths.map(|n| n as u32));
        let (remembered, mut code) = (&mut self.recipes.lock()[usize::from(qp_type == IBV_QPT_UD)], 0);
        let smaller = INLINE_SIZES.into_iter().filter(|&size| size < remembered.largest_inline);
        for max_inline_data in [remembered.largest_inline].into_iter().chain(smaller) {
            let cap =
                ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: sges as u32, max_recv_sge: 1, max_inline_data };
            let spec = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() };
            for is_extended in [true, false].into_iter().skip((!remembered.is_extended).into()) {
                code = match self.try_qp(spec, is_extended) {
                    Ok(qp) => {
                        *remembered = Recipe { largest_inline: max_inline_data, is_extended };
                        return Ok(qp);
                    }
                    Err(code) => code,
                };
                if !is_extended || failed("", code).status() == Status::NoMemory {
                    break;
                }
            }
            if code != libc::EINVAL {
                break;
            }
        }
        match code {
            // Marvell's older drivers say EINVAL.
            libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL if qp_type == IBV_QPT_UD => {
                Err(Status::Unreachable.because("it has no UD queue pairs"))
            }
            _ => Err(failed("create a queue pair", code)),
        }
    }

    /// The error is an errno.
    fn try_qp(&self, mut spec: ibv_qp_init_attr, is_extended: bool) -> std::result::Result<QueuePair, c_int> {
        clear_errno();
        // SAFETY: the context and the domain are open, the queues are on them, and the new object is a queue pair.
        unsafe {
            let (qp, extended) = if is_extended {
                let calls = self.extended_create_qp().zip(self.calls.ibv_qp_to_qp_ex);
                let ((create, extend), mut wanted) = (calls.ok_or(libc::EOPNOTSUPP)?, self.extended(&spec));
                let qp = create(self.context.raw(), &mut wanted);
                spec.cap = wanted.cap;
                (qp, if qp.is_null() { null_mut() } else { extend(qp) })
            } else {
                ((self.calls.ibv_create_qp)(self.domain.raw(), &mut spec), null_mut())
            };
            // Broadcom's provider refuses too much inline data without setting errno.
            let code = if errno() == 0 { libc::EINVAL } else { errno() };
            let qp = Owned::new(qp, self.calls.ibv_destroy_qp, "create a queue pair").map_err(|_| code)?;
            // Chelsio's provider fails the poll that meets a solicited send.
            let may_solicit = self.limits.vendor_id != CHELSIO;
            Ok(QueuePair::new(qp, extended, spec.cap.max_inline_data as usize, may_solicit))
        }
    }

    fn extended(&self, spec: &ibv_qp_init_attr) -> ibv_qp_init_attr_ex {
        let &ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, .. } = spec;
        // mlx5 sizes its work requests for these, so they include what goes through `ibv_post_send`.
        let mut verbs = IBV_QP_EX_WITH_SEND;
        if qp_type == IBV_QPT_RC {
            let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
            verbs |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ | if self.has_atomics { atomics } else { 0 };
        }
        let (comp_mask, pd) = (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, self.domain.raw());
        let send_ops_flags = verbs.into();
        ibv_qp_init_attr_ex { send_cq, recv_cq, cap, qp_type, comp_mask, pd, send_ops_flags, ..Default::default() }
    }

    /// The header's `ibv_create_qp_ex` is inline. It finds the call in a table that lies before an extended context.
    fn extended_create_qp(
        &self,
    ) -> Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp> {
        let context = self.context.raw();
        let table = context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, create_qp_ex);
        // SAFETY: the context is open, the mark says that the table is there, and its size how far back it reaches.
        unsafe { ((*context).abi_compat.addr() == usize::MAX && (*table).sz >= needed).then(|| (*table).create_qp_ex)? }
    }

    /// `fields` says which attributes besides the state are meant.
    pub fn move_qp(&self, qp: &QueuePair, state: ibv_qp_state, attributes: ibv_qp_attr, fields: u32) -> Result<()> {
        let mut attributes = ibv_qp_attr { qp_state: state, ..attributes };
        // SAFETY: the queue pair is alive.
        let result = unsafe { (self.calls.ibv_modify_qp)(qp.raw(), &mut attributes, (IBV_QP_STATE | fields) as c_int) };
        succeeded(result, "change a queue pair's state")
    }
}
