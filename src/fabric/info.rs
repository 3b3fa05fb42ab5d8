//! `fi_getinfo`: what the provider offers, and whether that meets an application's hints.
//!
//! Only the fields that libfabric 1.17 has are read or written. Later releases have added theirs at the ends.

use super::abi::*;
use super::memory::{LARGEST_MESSAGE, MOST_SEGMENTS};
use super::receive::RECEIVE_FLAGS;
use super::rma::MOST_TRANSFERS;
use super::send::{INJECT_SIZE, TRANSMIT_FLAGS};
use super::session::read_settings;
use super::tags::PORTS;
use crate::link::address::VERSION;
use crate::link::all::Allowed;
use crate::link::short::SHORT_BYTES;
use std::ffi::{CStr, c_char, c_int};

pub const NAME: &CStr = c"ferrule";
/// With all three of these, the provider chooses keys, and adapters can reach registered memory.
const PINNED: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
const MESSAGE_MODIFIERS: u64 = FI_SEND | FI_RECV;
const RMA_MODIFIERS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_RMA;
const SCOPES: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TRANSMIT_CAPS: u64 = PRIMARY | FI_SEND | FI_READ | FI_WRITE;
const RECEIVE_CAPS: u64 = PRIMARY | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV | FI_DIRECTED_RECV;
/// There are no atomics, so none can be out of order.
const VACUOUS_ORDERS: u64 = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
const LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// Only memory limits receives, queues, counters and registrations.
const PLENTY: usize = 1 << 24;
/// libfabric sets this flag when a utility provider looks for another to lie on. ferrule needs none.
const FOR_LAYERING: u64 = 1 << 59;

pub fn has_provider_keys(mr_mode: c_int) -> bool {
    mr_mode == FI_MR_BASIC || mr_mode & PINNED == PINNED
}

/// Adds what libfabric implies: every primary capability if none is named, and every modifier likewise.
pub fn implied_caps(mut caps: u64) -> u64 {
    if caps & PRIMARY == 0 {
        caps |= PRIMARY | if caps == 0 { FI_DIRECTED_RECV } else { 0 };
    }
    for (kinds, modifiers) in [(FI_MSG | FI_TAGGED, MESSAGE_MODIFIERS), (FI_RMA, RMA_MODIFIERS)] {
        caps |= if caps & kinds != 0 && caps & modifiers == 0 { modifiers } else { 0 };
    }
    caps | if caps & FI_MSG != 0 && caps & FI_RECV != 0 { FI_MULTI_RECV } else { 0 }
}

/// A `fi_info` with its attributes beside it. Those that an application has left out are zero.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
}

fn or<T: PartialEq + Default>(hint: T, default: T) -> T {
    if hint == T::default() { default } else { hint }
}

impl Attributes {
    /// # Safety
    /// The pointer must be NULL or a valid `fi_info`, which must outlast the result.
    pub unsafe fn read(info: *const fi_info) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let info = info.as_ref().copied().unwrap_or_default();
            Self {
                tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
                domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
                fabric: info.fabric_attr.as_ref().copied().unwrap_or_default(),
                info,
            }
        }
    }

    /// Gives what is offered to an application with these hints, or names the hint that cannot be met.
    pub fn offer(&self) -> Result<Self, &'static str> {
        let Self { info, tx, rx, ep, domain, fabric } = *self;
        // Bad settings are reported when a domain is opened, since another provider may be the one that is wanted.
        let links = read_settings().and_then(|settings| Allowed::read(&settings));
        let scopes = if links.is_ok_and(|links| !links.rdma && !links.tcp) { FI_LOCAL_COMM } else { SCOPES };
        let caps = implied_caps(info.caps) | scopes;
        let order = |hint: u64| FI_ORDER_SAS | hint & VACUOUS_ORDERS;
        let mr_mode = match domain.mr_mode {
            FI_MR_BASIC | FI_MR_SCALABLE => domain.mr_mode,
            mode if mode & PINNED == PINNED && caps & FI_RMA != 0 => PINNED,
            _ => 0,
        };
        // With contexts to write in, a cancel finds its receive without a search.
        let mode = info.mode & FI_CONTEXT;
        let offer = Self {
            info: fi_info {
                caps,
                mode,
                dest_addr: info.dest_addr,
                dest_addrlen: info.dest_addrlen,
                ..Default::default()
            },
            tx: fi_tx_attr {
                caps: or(tx.caps, caps) & caps & TRANSMIT_CAPS,
                mode,
                op_flags: tx.op_flags | if tx.op_flags & LEVELS == 0 { FI_INJECT_COMPLETE } else { 0 },
                msg_order: order(tx.msg_order),
                inject_size: INJECT_SIZE,
                size: MOST_TRANSFERS,
                iov_limit: MOST_SEGMENTS,
                rma_iov_limit: 1,
                ..Default::default()
            },
            rx: fi_rx_attr {
                caps: or(rx.caps, caps) & caps & RECEIVE_CAPS,
                mode,
                op_flags: rx.op_flags,
                msg_order: order(rx.msg_order),
                size: rx.size.max(MOST_TRANSFERS),
                iov_limit: MOST_SEGMENTS,
                ..Default::default()
            },
            ep: fi_ep_attr {
                type_: FI_EP_RDM,
                protocol: FI_PROV_SPECIFIC | u32::from_be_bytes(*b"\0FRU"),
                protocol_version: VERSION,
                max_msg_size: LARGEST_MESSAGE,
                // Any bit can be ignored, which libfabric writes as 64 fields of one bit.
                mem_tag_format: or(ep.mem_tag_format, 0xaaaa_aaaa_aaaa_aaaa),
                tx_ctx_cnt: 1,
                rx_ctx_cnt: 1,
                ..Default::default()
            },
            domain: fi_domain_attr {
                domain: domain.domain,
                threading: or(domain.threading, FI_THREAD_SAFE),
                control_progress: or(domain.control_progress, FI_PROGRESS_AUTO),
                data_progress: FI_PROGRESS_MANUAL,
                resource_mgmt: FI_RM_ENABLED,
                av_type: or(domain.av_type, FI_AV_TABLE),
                mr_mode,
                mr_key_size: size_of::<u64>(),
                cq_data_size: size_of::<u32>(),
                cq_cnt: PLENTY,
                ep_cnt: PORTS,
                tx_ctx_cnt: PORTS,
                rx_ctx_cnt: PORTS,
                max_ep_tx_ctx: 1,
                max_ep_rx_ctx: 1,
                cntr_cnt: PLENTY,
                mr_iov_limit: 1,
                caps: scopes,
                mr_cnt: PLENTY,
                ..Default::default()
            },
            fabric: fi_fabric_attr { fabric: fabric.fabric, ..Default::default() },
        };
        self.objection(&offer).map_or(Ok(offer), Err)
    }

    fn objection(&self, offer: &Self) -> Option<&'static str> {
        let Self { info, tx, rx, ep, domain, fabric } = self;
        let within = |wanted: u64, offered: u64| wanted & !offered == 0;
        let all_caps = TRANSMIT_CAPS | RECEIVE_CAPS | offer.domain.caps;
        // SAFETY: a name is NULL or a C string, as `read` was promised.
        let is_ours = |name: *mut c_char| name.is_null() || unsafe { CStr::from_ptr(name) } == NAME;
        macro_rules! limits {
            ($part:ident: $($field:ident)*) => { $($part.$field <= offer.$part.$field)&&* };
        }
        [
            (
                "caps",
                within(info.caps | domain.caps, all_caps) && within(tx.caps | rx.caps, all_caps & offer.info.caps),
            ),
            ("addr_format", info.addr_format == FI_FORMAT_UNSPEC && info.src_addr.is_null() && info.handle.is_null()),
            ("dest_addr", info.dest_addr.is_null() || info.dest_addrlen == SHORT_BYTES),
            ("name", is_ours(fabric.name) && is_ours(domain.name)),
            ("type", [FI_EP_UNSPEC, FI_EP_RDM].contains(&ep.type_) && [0, offer.ep.protocol].contains(&ep.protocol)),
            ("op_flags", within(tx.op_flags, TRANSMIT_FLAGS) && within(rx.op_flags, RECEIVE_FLAGS)),
            ("msg_order", within(tx.msg_order | rx.msg_order, FI_ORDER_SAS | VACUOUS_ORDERS)),
            ("comp_order", tx.comp_order | rx.comp_order == 0),
            ("tx_attr", limits!(tx: inject_size size iov_limit rma_iov_limit)),
            ("rx_attr", limits!(rx: iov_limit) && rx.size <= PLENTY),
            ("ep_attr", limits!(ep: protocol_version max_msg_size tx_ctx_cnt rx_ctx_cnt auth_key_size)),
            ("max_order", limits!(ep: max_order_raw_size max_order_war_size max_order_waw_size)),
            ("data_progress", domain.data_progress != FI_PROGRESS_AUTO),
            ("threading", domain.threading <= FI_THREAD_ENDPOINT && domain.av_type <= FI_AV_TABLE),
            (
                "contexts",
                limits!(domain: tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx),
            ),
            (
                "domain_attr",
                limits!(domain: mr_key_size cq_data_size cq_cnt ep_cnt cntr_cnt mr_iov_limit mr_cnt auth_key_size),
            ),
        ]
        .into_iter()
        .find_map(|(name, is_met)| (!is_met).then_some(name))
    }

    /// Makes a `fi_info` that libfabric can free.
    fn publish(mut self) -> *mut fi_info {
        /// A later libfabric reads and frees further fields, so each part has zeros to spare.
        fn allocate<T>(value: T) -> *mut T {
            let layout = std::alloc::Layout::new::<[u64; 128]>();
            // SAFETY: the block is checked, and is longer than any of the parts.
            unsafe {
                let block = libc::calloc(1, layout.size()).cast::<T>();
                if block.is_null() {
                    std::alloc::handle_alloc_error(layout);
                }
                block.write(value);
                block
            }
        }
        let name = || allocate(*NAME.to_bytes().first_chunk::<7>().expect("it is that long")).cast();
        (self.domain.name, self.fabric.name) = (name(), name());
        // SAFETY: `objection` has checked the address's length.
        let destination = unsafe { self.info.dest_addr.cast::<[u8; SHORT_BYTES]>().as_ref() };
        allocate(fi_info {
            dest_addr: destination.map_or(std::ptr::null_mut(), |&address| allocate(address).cast()),
            tx_attr: allocate(self.tx),
            rx_attr: allocate(self.rx),
            ep_attr: allocate(self.ep),
            domain_attr: allocate(self.domain),
            fabric_attr: allocate(self.fabric),
            ..self.info
        })
    }
}

pub unsafe extern "C" fn getinfo(
    _version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    crate::ffi::shared::prepare_process();
    // An endpoint has a random address, which no node and service can stand for. A local service alone restricts nothing.
    let offer = match node.is_null() && (service.is_null() || flags & FI_SOURCE != 0) && flags & FOR_LAYERING == 0 {
        // SAFETY: libfabric passes on the application's hints.
        true => unsafe { Attributes::read(hints) }.offer(),
        false => Err("node, service or flags"),
    };
    let offer = offer.inspect_err(|hint| log::info!("fi_getinfo: ferrule cannot meet the hints for {hint}"));
    // SAFETY: libfabric passes a valid pointer.
    code(offer.map(|offer| unsafe { *out = offer.publish() }).or(Err(FI_ENODATA)))
}
