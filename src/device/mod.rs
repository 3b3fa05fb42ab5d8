//! The second seam: verbs-shaped queues and regions on all of a process's adapters.
//!
//! Memory is named by address and key, as a network card sees it. Whoever posts work keeps that memory registered
//! until the work has completed or its queue pair has been halted.

pub mod any;
#[cfg(test)]
mod conformance;
pub mod loopback;
pub mod options;
pub mod port;
pub mod proxy;
#[cfg(test)]
pub mod sim;
pub mod verbs;

use crate::base::error::{Error, Result, Status};
use crate::base::span::Span;
use port::{Port, Route};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A registration handle has room for this many keys.
pub const MOST_ADAPTERS: usize = 8;
pub const MOST_SGES: usize = 8;

/// Rights on registered memory. The bits are those of Open MPI.
pub const LOCAL_WRITE: u8 = 1;
pub const REMOTE_READ: u8 = 2;
pub const REMOTE_WRITE: u8 = 4;
pub const REMOTE_ATOMIC: u8 = 8;
/// Writes to this memory must land in order, so it is never registered with relaxed ordering. `REMOTE_ATOMIC` implies it.
pub const STRICT_ORDER: u8 = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adapter {
    pub name: String,
    /// The most queue pairs, for all of the host's processes together.
    pub most_qps: usize,
    /// The most work requests in a send or receive queue.
    pub queue_depth: usize,
    pub cq_depth: usize,
    #[serde(rename = "write_pieces")]
    pub write_sges: usize,
    #[serde(rename = "read_pieces")]
    pub read_sges: usize,
    pub largest_message: usize,
    /// The most reads and atomics in flight on a queue pair, in either direction.
    pub reads: u8,
    pub has_atomics: bool,
    /// Then a completion does not mean delivery, and a read's sink needs `REMOTE_WRITE`.
    pub is_iwarp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub id: u32,
    pub local_key: u32,
    pub remote_key: u32,
    /// What peers call its first byte. It differs from our own address only behind a proxy.
    pub remote_start: u64,
}

/// Device memory as the kernel shares it with an adapter.
pub struct DmaBuf {
    pub file: OwnedFd,
    /// Where in it the memory begins.
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cq(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Qp(pub u32);

/// A reliable connected queue pair to create.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct QpSpec {
    pub port: u8,
    pub cq: Cq,
    pub send_depth: usize,
    pub receive_depth: usize,
    #[serde(rename = "pieces")]
    pub sges: usize,
    /// It only sends, and a proxy may do that for it.
    pub is_bulk: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NewQp {
    pub qp: Qp,
    /// What peers and completions call it. It is unique on its adapter.
    pub number: u32,
    pub largest_inline: usize,
}

/// The other end of a queue pair, and what both ends have agreed on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Partner {
    pub route: Route,
    pub number: u32,
    pub mtu: u8,
    pub reads: u8,
    pub secret: u64,
    /// Whether this end calls. The other must have connected before.
    pub is_caller: bool,
}

/// Registered bytes, laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

impl Sge {
    #[inline(always)]
    pub fn new(memory: Span, key: u32) -> Self {
        Self { address: memory.start().expose_provenance() as u64, len: memory.len() as u32, key }
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed(4))]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    Send,
    /// It wakes a receiver that is armed only for these.
    UrgentSend,
    Write(Remote),
    Read(Remote),
    FetchAdd(Remote, u64),
    CompareSwap {
        at: Remote,
        compare: u64,
        swap: u64,
    },
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub id: u64,
    pub verb: Verb,
    pub sges: &'a [Sge],
    /// The bytes are copied during the call.
    pub inline: bool,
    /// Other work has a completion only if it fails, and holds its slot until later work's completion is polled.
    pub signalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the connection broke")]
    Flushed,
    #[error("it does not answer: it has died, or the link is down")]
    NoAnswer,
    #[error("its adapter refused an access, as it does when a registration has ended")]
    Refused,
    #[error("a work request failed with ibv_wc_status {0}")]
    Other(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    pub failure: Option<Failure>,
    /// Of a receive.
    pub len: u32,
    pub qp_number: u32,
}

const COMPLETIONS_PER_POLL: usize = 16;
pub type Completions = arrayvec::ArrayVec<Completion, COMPLETIONS_PER_POLL>;

pub enum Event {
    Datagram {
        port: u8,
        bytes: Vec<u8>,
    },
    PortChanged {
        port: u8,
        is_up: bool,
    },
    /// The port has a new LID, which `Device::ports` already gives.
    Readdressed {
        port: u8,
    },
    Connected {
        adapter: usize,
        number: u32,
    },
    QpFailed {
        adapter: usize,
        number: u32,
        cause: Error,
    },
    AdapterFailed {
        adapter: usize,
        cause: Error,
    },
}

impl Event {
    /// A queue pair is named by its adapter and its number.
    fn is_about_qp(&self, name: (usize, u32)) -> bool {
        matches!(*self, Self::Connected { adapter, number } | Self::QpFailed { adapter, number, .. } if (adapter, number) == name)
    }
}

/// Dropping a device frees all that was made through it.
pub trait Device {
    fn adapters(&self) -> &[Adapter];

    fn ports(&self) -> &[Port];

    /// How many bytes this process may pin, if that is limited.
    fn pin_limit(&self) -> Option<usize>;

    /// Memory is pinned in whole pages of this size.
    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    /// A monotonic clock, whose start is the same for the whole process.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    /// Zeroed pages.
    fn allocate(&mut self, len: usize) -> Result<Span>;

    fn free(&mut self, memory: Span);

    /// May refuse any memory.
    fn register(&mut self, adapter: usize, memory: Span, access: u8) -> Result<Registration>;

    /// The same for device memory, which is then named by the addresses of `memory`.
    fn register_dmabuf(
        &mut self,
        _adapter: usize,
        _memory: Span,
        _dmabuf: &DmaBuf,
        _access: u8,
    ) -> Result<Registration> {
        Err(Status::Unreachable.because("it takes no dma-buf"))
    }

    fn deregister(&mut self, registration: Registration);

    fn create_cq(&mut self, adapter: usize, depth: usize) -> Result<Cq>;

    /// Fills `into`, which must be empty, as far as it can.
    fn poll(&mut self, cq: Cq, into: &mut Completions);

    /// Has the next completion, or only the next urgent or failed one, wake whoever sleeps on the device.
    fn arm(&mut self, cq: Cq, only_urgent: bool);

    fn create_qp(&mut self, spec: QpSpec) -> Result<NewQp>;

    /// Where a bulk queue pair of this port is called, in place of the port's own service.
    fn bulk_service(&self, port: u8) -> u32 {
        self.ports()[usize::from(port)].service
    }

    /// Moves a queue pair to RTR and RTS.
    ///
    /// `false` means that `Event::Connected` or `Event::QpFailed` will tell. The end that is called may send once it
    /// has received.
    fn connect_qp(&mut self, qp: Qp, partner: &Partner) -> Result<bool>;

    fn post(&mut self, qp: Qp, work: Work<'_>) -> Result<()>;

    /// Takes each buffer with the id of its completion.
    fn post_receives(&mut self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()>;

    /// Stops the queue pair's access to memory. What was posted completes as flushed.
    fn halt(&mut self, qp: Qp);

    /// Its memory is not touched afterwards, and no event names it. Its completions may be dropped, and those that are
    /// not are all in their queue by then.
    fn destroy_qp(&mut self, qp: Qp);

    /// Sends at most `128 << port.mtu` bytes. It never waits, and the fabric may lose the datagram.
    ///
    /// `false` means that the port is busy and has not taken it.
    fn send_datagram(&mut self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool;

    /// Replaces the contents of `into` with a datagram, if it gives a port. On UD it makes no system call.
    ///
    /// `next_event` gives datagrams too.
    fn next_datagram(&mut self, into: &mut Vec<u8>) -> Option<u8>;

    /// How many datagrams the port can hold unread.
    fn datagram_buffers(&self, _port: u8) -> usize {
        128
    }

    /// Makes room for up to `count` more. Returns the bytes that it has pinned, which are 0 if it could add none.
    fn add_datagram_buffers(&mut self, _port: u8, _count: usize) -> usize {
        0
    }

    /// As `arm`, but it lasts. At first only urgent datagrams wake.
    fn arm_for_datagrams(&mut self, only_urgent: bool);

    /// May make system calls, so it is not for every poll.
    fn next_event(&mut self) -> Option<Event>;

    /// Lets a software device run while its caller spins.
    fn pause(&mut self);
}
