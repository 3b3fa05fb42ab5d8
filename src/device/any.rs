//! The device that the settings ask for. A match, unlike a trait object, leaves the direct one's calls inlined.

use super::options::Options;
use super::port::{Port, Route};
use super::proxy::{Mode, Proxy, Split};
use super::verbs::Verbs;
use super::{Adapter, Completions, Cq, Device, DmaBuf, Event, NewQp, Partner, Qp, QpSpec, Sge};
use super::{Registration, Work};
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::base::span::Span;
use std::os::fd::OwnedFd;
use std::sync::Arc;

#[expect(clippy::large_enum_variant, reason = "there is one in a process, and a box would cost the hot path a load")]
#[repr(u8)]
pub enum AnyDevice {
    Direct(Verbs),
    Whole(Box<Proxy>),
    Bulk(Box<Split<Verbs>>),
}

impl AnyDevice {
    /// Also gives a file that is readable when the device needs attention.
    pub fn open(options: Options, settings: &Settings) -> Result<(Self, Arc<OwnedFd>)> {
        Ok(match Mode::read(settings) {
            Mode::Direct => {
                let verbs = Verbs::open(options)?;
                let alarm = verbs.alarm();
                (Self::Direct(verbs), alarm)
            }
            Mode::Whole => {
                let proxy = Proxy::open(settings)?;
                let alarm = proxy.alarm();
                (Self::Whole(Box::new(proxy)), alarm)
            }
            Mode::Bulk => {
                let (proxy, verbs) = (Proxy::open(settings)?, Verbs::open(options)?);
                let alarm = proxy.alarm_with(&verbs.alarm())?;
                (Self::Bulk(Box::new(Split::new(verbs, proxy))), alarm)
            }
        })
    }
}

macro_rules! on_any {
    ($this:expr, $($call:tt)*) => {
        match $this {
            Self::Direct(device) => device.$($call)*,
            Self::Whole(device) => device.$($call)*,
            Self::Bulk(device) => device.$($call)*,
        }
    };
}

macro_rules! pass_on {
    ($(fn $name:ident($this:ident: $receiver:ty $(, $argument:ident: $kind:ty)*) $(-> $result:ty)?;)*) => {$(
        #[inline(always)]
        fn $name($this: $receiver $(, $argument: $kind)*) $(-> $result)? {
            on_any!($this, $name($($argument),*))
        }
    )*};
}

/// The calls of the data path keep the proxy's code out of line, so that the direct device's arguments stay in registers.
impl AnyDevice {
    #[cold]
    #[inline(never)]
    fn poll_apart(&mut self, cq: Cq, into: &mut Completions) {
        on_any!(self, poll(cq, into))
    }

    #[cold]
    #[inline(never)]
    fn post_apart(&mut self, qp: Qp, work: Work<'_>) -> Result<()> {
        on_any!(self, post(qp, work))
    }
}

impl Device for AnyDevice {
    #[inline(always)]
    fn poll(&mut self, cq: Cq, into: &mut Completions) {
        if let Self::Direct(device) = self { device.poll(cq, into) } else { self.poll_apart(cq, into) }
    }

    #[inline(always)]
    fn post(&mut self, qp: Qp, work: Work<'_>) -> Result<()> {
        match (self, work.sges) {
            (Self::Direct(device), _) => device.post(qp, work),
            (other, &[sge]) => other.post_apart(qp, Work { sges: &[sge], ..work }),
            (other, _) => other.post_apart(qp, work),
        }
    }

    pass_on! {
        fn adapters(self: &Self) -> &[Adapter];
        fn ports(self: &Self) -> &[Port];
        fn pin_limit(self: &Self) -> Option<usize>;
        fn allocate(self: &mut Self, len: usize) -> Result<Span>;
        fn free(self: &mut Self, memory: Span);
        fn register(self: &mut Self, adapter: usize, memory: Span, access: u8) -> Result<Registration>;
        fn register_dmabuf(self: &mut Self, adapter: usize, memory: Span, dmabuf: &DmaBuf, access: u8) -> Result<Registration>;
        fn deregister(self: &mut Self, registration: Registration);
        fn create_cq(self: &mut Self, adapter: usize, depth: usize) -> Result<Cq>;
        fn arm(self: &mut Self, cq: Cq, only_urgent: bool);
        fn create_qp(self: &mut Self, spec: QpSpec) -> Result<NewQp>;
        fn bulk_service(self: &Self, port: u8) -> u32;
        fn connect_qp(self: &mut Self, qp: Qp, partner: &Partner) -> Result<bool>;
        fn post_receives(self: &mut Self, qp: Qp, buffers: impl Iterator<Item = (u64, Sge)>) -> Result<()>;
        fn halt(self: &mut Self, qp: Qp);
        fn destroy_qp(self: &mut Self, qp: Qp);
        fn send_datagram(self: &mut Self, route: &Route, bytes: &[u8], is_urgent: bool) -> bool;
        fn next_datagram(self: &mut Self, into: &mut Vec<u8>) -> Option<u8>;
        fn datagram_buffers(self: &Self, port: u8) -> usize;
        fn add_datagram_buffers(self: &mut Self, port: u8, count: usize) -> usize;
        fn arm_for_datagrams(self: &mut Self, only_urgent: bool);
        fn next_event(self: &mut Self) -> Option<Event>;
        fn pause(self: &mut Self);
    }
}
