//! The links that an engine has, in order of preference. A new link is added here, and nowhere else.

use super::address::Address;
use super::rdma::{self, Config, RdmaLink};
use super::router::{Polled, Routable, Router};
use super::shm::{Budget, ShmLink};
use super::{Fragment, Lane, Messaging};
use crate::base::error::{Error, Result, Status};
use crate::base::settings::{Key, Settings};
use crate::base::ticker::Ticker;
use crate::device::Device;
use crate::device::any::AnyDevice;
use crate::device::options::Options;
use crate::device::proxy::Mode;
use crate::memory::watcher_for;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub type Links = Router<ShmLink, RdmaLink<AnyDevice>>;

impl Links {
    /// Adds the RDMA ports to the address. Also gives the files that are readable when a link needs the service thread.
    pub fn open(address: &mut Address, settings: &Settings, ticker: Arc<Ticker>) -> Result<(Self, Vec<Arc<OwnedFd>>)> {
        let (options, config, mut alarms) = (Options::read(settings)?, Config::read(settings)?, Vec::new());
        let device = match settings.is_on(Key::Rdma) {
            true => AnyDevice::open(options, settings),
            false => Err(Status::Unreachable.because("rdma is off")),
        };
        let rdma = device.map(|(device, alarm)| {
            alarms.push(alarm);
            address.mode = Mode::read(settings);
            RdmaLink::open(device, config, watcher_for(settings, ticker.clone()), address)
        });
        let shm = ShmLink::open(address, settings, Budget::DEFAULT, ticker)?;
        Ok((Router::new(shm, rdma, address), alarms))
    }

    pub fn shm(&mut self) -> &mut ShmLink {
        self.first()
    }

    /// The error's status is `Unreachable` unless something is wrong.
    pub fn rdma(&self) -> std::result::Result<&RdmaLink<AnyDevice>, &Error> {
        self.second().ok_or_else(|| self.absence().expect("a link is absent for a reason"))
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
    type Receipt = rdma::Single;

    #[inline(always)]
    fn poll_for_single(&mut self) -> Polled<rdma::Single> {
        match RdmaLink::poll_for_single(self) {
            rdma::Polled::Idle => Polled::Idle,
            rdma::Polled::NoChores => Polled::NoChores,
            rdma::Polled::Chores => Polled::Chores,
            rdma::Polled::Single(single) => Polled::Single(single.fragment, single),
        }
    }

    #[inline(always)]
    fn release_single(&mut self, single: rdma::Single) -> bool {
        RdmaLink::release_single(self, single);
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
