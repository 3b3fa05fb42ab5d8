//! iWARP, where only rdma_cm can join two queue pairs.

use super::bindings::*;
use super::context::name_of;
use super::host::IpAddress;
use super::library::{Rdmacm, created, errno, succeeded};
use super::owned::Owned;
use super::udp::socket_address;
use crate::base::error::{Error, Result, Status};
use crate::base::wire::join;
use crate::device::{Event, Partner};
use rustix::net::addr::SocketAddrArg;
use std::collections::HashMap;
use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};

const RESOLVE_MS: i32 = 10_000;
const BACKLOG: i32 = 1024;
const MOST_PORTS_TRIED: u32 = 64;
/// `RDMA_OPTION_ID` and `RDMA_OPTION_ID_TOS`.
const TYPE_OF_SERVICE: (i32, i32) = (0, 0);

/// The number of the queue pair that is called, and the connection's secret.
type Password = [u8; 12];
/// An adapter and a queue pair's number.
type QpName = (usize, u32);

struct Call {
    id: Option<Owned<rdma_cm_id>>,
    password: Password,
    reads: u8,
}

struct Channel(*mut rdma_event_channel, &'static Rdmacm);

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Channel {}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: it was created once, and its ids have gone.
        unsafe { (self.1.rdma_destroy_event_channel)(self.0) }
    }
}

pub struct Manager {
    calls: &'static Rdmacm,
    by_qp: HashMap<QpName, Call>,
    by_id: HashMap<usize, QpName>,
    expected: HashMap<Password, QpName>,
    listeners: Vec<Owned<rdma_cm_id>>,
    channel: Channel,
}

impl Manager {
    pub fn open() -> Result<Self> {
        let calls = Rdmacm::get()?;
        // SAFETY: the call takes nothing.
        let channel = Channel(created(unsafe { (calls.rdma_create_event_channel)() }, "open rdma_cm")?, calls);
        let (by_qp, by_id, expected, listeners) = Default::default();
        Ok(Self { calls, by_qp, by_id, expected, listeners, channel })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.0).fd) }
    }

    fn create_id(&self) -> Result<Owned<rdma_cm_id>> {
        let mut id = null_mut();
        // SAFETY: the channel is open, and the id stays NULL unless it is made.
        unsafe {
            (self.calls.rdma_create_id)(self.channel.0, &mut id, null_mut(), RDMA_PS_TCP);
            Owned::new(id, self.calls.rdma_destroy_id, "create an rdma_cm id")
        }
    }

    /// Starts taking calls at an address, if it is on this port. Gives the TCP port.
    pub fn listen(&mut self, at: &IpAddress, adapter: &str, port: u8) -> Result<Option<u16>> {
        let (address, mut tries) = (socket_address(at.address, 0), 1..);
        loop {
            let id = self.create_id()?;
            // SAFETY: the id is alive, and once bound to a device it has a context.
            unsafe {
                let bound = (self.calls.rdma_bind_addr)(id.raw(), address.as_any().as_ptr().cast()) == 0;
                let context = (*id.raw()).verbs.as_ref().filter(|_| bound);
                if context.is_none_or(|context| name_of(context.device) != adapter) || (*id.raw()).port_num != port {
                    return Ok(None);
                }
                let result = (self.calls.rdma_listen)(id.raw(), BACKLOG);
                // rdma_cm picks its port without asking TCP, where it may be taken.
                if result == 0 || errno() != libc::EADDRINUSE || tries.next() == Some(MOST_PORTS_TRIED) {
                    succeeded(result, "listen with rdma_cm")?;
                    let listening = u16::from_be((self.calls.rdma_get_src_port)(id.raw()));
                    self.listeners.push(id);
                    return Ok(Some(listening));
                }
            }
        }
    }

    pub fn connect_qp(&mut self, qp: QpName, from: Ipv6Addr, partner: &Partner, mut traffic_class: u8) -> Result<()> {
        let called = if partner.is_caller { partner.number } else { qp.1 };
        let password = join(&[&called.to_le_bytes(), &partner.secret.to_le_bytes()]);
        let id = partner.is_caller.then(|| self.create_id()).transpose()?;
        if let Some(id) = &id {
            let to = partner.route.to;
            let [from, to] =
                [(from, 0), (to.gid, (to.service >> 16) as u16)].map(|(ip, port)| socket_address(ip, port).as_any());
            let (level, option) = TYPE_OF_SERVICE;
            // SAFETY: the id is alive, and the arguments last through the calls.
            let result = unsafe {
                if traffic_class != 0 {
                    let result =
                        (self.calls.rdma_set_option)(id.raw(), level, option, (&raw mut traffic_class).cast(), 1);
                    succeeded(result, "set the traffic class")?;
                }
                (self.calls.rdma_resolve_addr)(id.raw(), from.as_ptr().cast(), to.as_ptr().cast(), RESOLVE_MS)
            };
            succeeded(result, "resolve its address")?;
            self.by_id.insert(id.raw().addr(), qp);
        } else {
            self.expected.insert(password, qp);
        }
        self.by_qp.insert(qp, Call { id, password, reads: partner.reads });
        Ok(())
    }

    pub fn disconnect(&mut self, qp: QpName) {
        let Some(call) = self.by_qp.get(&qp) else { return };
        self.expected.retain(|_, expected| *expected != qp);
        // SAFETY: the id is alive. One that is not connected gives an error and no more.
        call.id.as_ref().map(|id| unsafe { (self.calls.rdma_disconnect)(id.raw()) });
    }

    /// After the queue pair has been destroyed.
    pub fn forget(&mut self, qp: QpName) {
        self.expected.retain(|_, expected| *expected != qp);
        if let Some(id) = self.by_qp.remove(&qp).and_then(|call| call.id) {
            self.by_id.remove(&id.raw().addr());
        }
    }

    pub fn attend(&mut self, mut report: impl FnMut(Event)) {
        while let Some((kind, id, password)) = self.next_event() {
            let qp = if kind == RDMA_CM_EVENT_CONNECT_REQUEST {
                self.screen(id, password)
            } else {
                self.by_id.get(&id.addr()).copied()
            };
            let Some(qp @ (adapter, number)) = qp else { continue };
            match self.step(qp, kind, id) {
                Err(cause) => report(Event::QpFailed { adapter, number, cause }),
                Ok(()) if kind == RDMA_CM_EVENT_ESTABLISHED => report(Event::Connected { adapter, number }),
                Ok(()) => {}
            }
        }
    }

    fn next_event(&self) -> Option<(rdma_cm_event_type, *mut rdma_cm_id, Option<Password>)> {
        let mut event = null_mut();
        // SAFETY: the channel is open, and the event and its private data are read before they are given back.
        unsafe {
            ((self.calls.rdma_get_cm_event)(self.channel.0, &mut event) == 0).then_some(())?;
            let (kind, id, data) = ((*event).event, (*event).id, (*event).param.conn);
            let has_password =
                !data.private_data.is_null() && usize::from(data.private_data_len) >= size_of::<Password>();
            let password = has_password.then(|| data.private_data.cast::<Password>().read());
            (self.calls.rdma_ack_cm_event)(event);
            Some((kind, id, password))
        }
    }

    /// Takes a caller's new id, and turns it away unless a queue pair is waiting for its password.
    fn screen(&mut self, id: *mut rdma_cm_id, password: Option<Password>) -> Option<QpName> {
        // SAFETY: a connection request hands over a new id.
        let id = unsafe { Owned::new(id, self.calls.rdma_destroy_id, "take a call") }.ok()?;
        let Some(qp) = password.and_then(|password| self.expected.remove(&password)) else {
            // SAFETY: the id is alive.
            unsafe { (self.calls.rdma_reject)(id.raw(), null(), 0) };
            return None;
        };
        self.by_id.insert(id.raw().addr(), qp);
        self.by_qp.get_mut(&qp)?.id = Some(id);
        Some(qp)
    }

    fn step(&self, qp: QpName, kind: rdma_cm_event_type, id: *mut rdma_cm_id) -> Result<()> {
        let Call { password, reads, .. } = &self.by_qp[&qp];
        let mut terms = rdma_conn_param {
            responder_resources: *reads,
            initiator_depth: *reads,
            qp_num: qp.1,
            ..Default::default()
        };
        let ended = |what: &str| -> Error { Status::PeerLost.because(what) };
        // SAFETY: the id is alive, as it is in the tables, and an event's name is static.
        unsafe {
            match kind {
                RDMA_CM_EVENT_ADDR_RESOLVED => {
                    succeeded((self.calls.rdma_resolve_route)(id, RESOLVE_MS), "find a route")
                }
                RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    (terms.private_data, terms.private_data_len) = (password.as_ptr().cast(), password.len() as u8);
                    succeeded((self.calls.rdma_connect)(id, &mut terms), "call it")
                }
                RDMA_CM_EVENT_CONNECT_REQUEST => succeeded((self.calls.rdma_accept)(id, &mut terms), "accept its call"),
                RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE => Ok(()),
                RDMA_CM_EVENT_DISCONNECTED => Err(ended("it closed the connection without finalizing")),
                _ => Err(ended(&CStr::from_ptr((self.calls.rdma_event_str)(kind)).to_string_lossy())),
            }
        }
    }
}
