//! The links that an engine has, in order of preference. A new link is added here, and nowhere else.

use super::address::Address;
use super::rdma::{self, Config, RdmaLink};
use super::router::{Routable, Router};
use super::shm::{Budget, ShmLink};
use super::tcp::{self, TcpLink};
use super::{Fragment, Lane, Messaging, Polled};
use crate::base::error::{Error, Result, Status};
use crate::base::settings::{Key, Settings};
use crate::base::ticker::Ticker;
use crate::base::wire::digest;
use crate::device::Device;
use crate::device::any::AnyDevice;
use crate::device::options::Options;
use crate::device::proxy::Mode;
use crate::memory::watcher_for;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub type Links = Router<Router<ShmLink, RdmaLink<AnyDevice>>, TcpLink>;

/// Which links the settings allow. An engine always reaches itself through shared memory.
pub struct Allowed {
    pub shm: bool,
    pub rdma: bool,
    pub tcp: bool,
}

impl Allowed {
    pub fn read(settings: &Settings) -> Result<Self> {
        const NAMES: [&str; 3] = ["shm", "rdma", "tcp"];
        let text = settings.text(Key::Links).to_ascii_lowercase();
        let words: Vec<_> = text.split([',', ' ']).filter(|word| !word.is_empty()).collect();
        if words.is_empty() || !words.iter().all(|word| NAMES.contains(word)) {
            return Err(settings.refuse(Key::Links, ""));
        }
        let [shm, rdma, tcp] = NAMES.map(|name| words.contains(&name));
        Ok(Self { shm, rdma: rdma && settings.is_on(Key::Rdma), tcp })
    }
}

impl Links {
    /// Adds the RDMA and TCP ports to the address. Also gives the files that are readable when a link needs the
    /// service thread.
    pub fn open(address: &mut Address, settings: &Settings, ticker: Arc<Ticker>) -> Result<(Self, Vec<Arc<OwnedFd>>)> {
        let (options, config, mut alarms) = (Options::read(settings)?, Config::read(settings)?, Vec::new());
        let (allowed, tcp_config) = (Allowed::read(settings)?, tcp::Config::read(settings)?);
        let stack = digest([address.place.boot, address.place.network_namespace]);
        if !allowed.shm {
            address.isolate();
        }
        let device = match allowed.rdma {
            true => AnyDevice::open(options, settings),
            false if settings.is_on(Key::Rdma) => Err(Status::Unreachable.because("links leaves out rdma")),
            false => Err(Status::Unreachable.because("rdma is off")),
        };
        let rdma = device.map(|(device, alarm)| {
            alarms.push(alarm);
            address.mode = Mode::read(settings);
            RdmaLink::open(device, config, watcher_for(settings, ticker.clone()), address)
        });
        let shm = ShmLink::open(address, settings, Budget::DEFAULT, ticker)?;
        let tcp = match allowed.tcp {
            true => TcpLink::open(tcp_config, stack, address).map_err(|error| error.within("this host has no TCP")),
            false => Err(Status::Unreachable.because("links leaves out tcp")),
        };
        alarms.extend(tcp.iter().map(TcpLink::alarm));
        Ok((Router::new(Router::new(shm, rdma, address), tcp, address), alarms))
    }

    pub fn shm(&mut self) -> &mut ShmLink {
        self.first().first()
    }

    /// The error's status is `Unreachable` unless something is wrong.
    pub fn rdma(&self) -> std::result::Result<&RdmaLink<AnyDevice>, &Error> {
        let both = self.first_ref();
        both.second().ok_or_else(|| both.absence().expect("a link is absent for a reason"))
    }

    pub fn tcp(&mut self) -> Option<&mut TcpLink> {
        self.second_mut()
    }
}

impl Routable for ShmLink {
    type Receipt = Infallible;

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        self.has_no_peers() || self.has_nothing_to_do()
    }

    fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment> {
        self.next_message_tag().filter(|&tag| is_wanted(tag)).and_then(|_| self.receive(Lane::Messages))
    }
}

impl<D: Device> Routable for RdmaLink<D> {
    type Receipt = rdma::Receipt;

    #[inline(always)]
    fn poll_for_single(&mut self) -> Polled<rdma::Receipt> {
        RdmaLink::poll_for_single(self)
    }

    #[inline(always)]
    fn release_single(&mut self, receipt: rdma::Receipt) -> bool {
        RdmaLink::release_single(self, receipt);
        false
    }

    fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment> {
        self.next_message_tag().filter(|&tag| is_wanted(tag)).and_then(|_| self.receive(Lane::Messages))
    }

    fn set_neighbours(&mut self, count: usize) {
        RdmaLink::set_neighbours(self, count);
    }

    fn halt(&mut self) {
        self.halt_connections();
    }
}

impl Routable for TcpLink {
    type Receipt = Infallible;

    #[inline(never)]
    fn poll_for_chores(&mut self) -> bool {
        self.poll() || self.has_fragment(Lane::OneSided)
    }

    fn receive_message_if(&mut self, is_wanted: fn(u16) -> bool) -> Option<Fragment> {
        self.take_next(Lane::Messages, is_wanted)
    }

    fn halt(&mut self) {
        self.shut_all();
    }
}
