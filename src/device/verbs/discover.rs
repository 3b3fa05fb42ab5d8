//! Opening every adapter that has a port fit for use.

use super::bindings::ibv_device;
use super::context::{Context, Wiring, name_of};
use super::host::{self, IpAddress};
use super::iwarp::Manager;
use super::library::Ibverbs;
use super::ud::UdPort;
use super::udp::UdpPort;
use super::{Endpoint, Verbs};
use crate::base::error::{Error, Result, Status};
use crate::device::options::Options;
use crate::device::port::{Gid, MOST_PORTS, Port, Protocol};
use crate::device::{Adapter, MOST_ADAPTERS};
use rustix::event::{EventfdFlags, epoll, eventfd};
use std::os::fd::AsFd;
use std::sync::Arc;

/// Less than this cannot hold one connection's queues.
pub const LEAST_PINNED: usize = 2 << 20;

impl Verbs {
    /// The status is `Unreachable` if there is simply nothing to use, which is no fault.
    pub fn open(options: Options) -> Result<Self> {
        let (verbs, obstacles) = Self::survey(options)?;
        obstacles.iter().for_each(|obstacle| log::info!("not using {obstacle}"));
        if verbs.ports.is_empty() {
            return Err(explain(&obstacles, verbs.options.is_particular()));
        }
        Ok(verbs)
    }

    /// Opens what it can, which may be nothing, and says why not the rest.
    pub fn survey(options: Options) -> Result<(Self, Vec<Error>)> {
        if !host::has_adapters() {
            return Err(Status::Unreachable.because("there is no RDMA adapter"));
        }
        let calls = Ibverbs::get()?;
        if !host::fork_copies_pinned_pages() {
            // SAFETY: it takes nothing. If it comes too late, whoever registered first has made the choice.
            unsafe { (calls.ibv_fork_init)() };
        }
        let failed = |errno| Error::system("create an event file", errno);
        let mut verbs = Self::new(
            options,
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?,
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed)?,
        );
        verbs.watch(&*verbs.waker)?;
        let (addresses, mut obstacles, mut count) = (host::ip_addresses(), Vec::new(), 0);
        // SAFETY: the list has `count` devices, which are used only until it is freed.
        unsafe {
            let list = (calls.ibv_get_device_list)(&mut count);
            if !list.is_null() {
                let mut devices = std::slice::from_raw_parts(list, count as usize).to_vec();
                devices.sort_by_cached_key(|&device| host::distance_to(&name_of(device)));
                for device in devices {
                    if let Err(error) = verbs.add_adapter(calls, device, &addresses, &mut obstacles) {
                        obstacles.push(error.within(name_of(device)));
                    }
                }
                (calls.ibv_free_device_list)(list);
            }
        }
        Ok((verbs, obstacles))
    }

    /// # Safety
    /// As for `Context::open`.
    unsafe fn add_adapter(
        &mut self,
        calls: &'static Ibverbs,
        device: *mut ibv_device,
        addresses: &[IpAddress],
        obstacles: &mut Vec<Error>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let name = unsafe { name_of(device) };
        if self.adapters.len() == MOST_ADAPTERS || !(1..=u8::MAX).any(|port| self.options.allows_port(&name, port)) {
            return Err(Status::Unreachable.because("it is left out by if_include, if_exclude or the limit of 8"));
        }
        // SAFETY: the caller's promise.
        let (context, mut adapter, ports) = unsafe { Context::open(calls, device, &self.options) }?;
        let (context, ports_before) = (Arc::new(context), self.ports.len());
        context.files().into_iter().try_for_each(|file| self.watch(file))?;
        for number in (1..=ports).filter(|&number| self.options.allows_port(&name, number)).collect::<Vec<_>>() {
            let surveyed = context.survey(&mut adapter, number, &self.options, addresses);
            let added = surveyed.and_then(|(port, wiring)| self.add_port(&context, &adapter, port, wiring, addresses));
            obstacles.extend(added.err().map(|error| error.within(format_args!("{name}:{number}"))));
        }
        if self.ports.len() > ports_before {
            self.adapters.push(adapter);
            self.contexts.push(context);
        }
        Ok(())
    }

    fn add_port(
        &mut self,
        context: &Arc<Context>,
        adapter: &Adapter,
        port: Port,
        wiring: Wiring,
        addresses: &[IpAddress],
    ) -> Result<()> {
        if let Some(limit) = host::pin_limit().filter(|&limit| limit < LEAST_PINNED) {
            return Err(host::too_little_may_be_pinned(limit).within("RDMA needs 2048 KiB"));
        }
        if self.ports.len() >= self.options.most_ports {
            return Err(Status::Unreachable.because("it is left out by max_ports"));
        }
        let port = Port { adapter: self.adapters.len() as u8, ..port };
        if !adapter.is_iwarp {
            match UdPort::open(context.clone(), wiring, port.mtu, self.waker.clone()) {
                Ok(ud) => {
                    self.push(Port { service: ud.service(), ..port }, wiring, Endpoint::Ud(Box::new(ud)));
                    return Ok(());
                }
                Err(error)
                    if error.status() == Status::Unreachable && port.gids[0].protocol != Protocol::InfiniBand => {}
                Err(error) => return Err(error),
            }
        }
        let before = self.ports.len();
        for at in addresses.iter().filter(|at| !at.address.is_unicast_link_local()) {
            let found = match adapter.is_iwarp {
                true => self.listen(at, &adapter.name, wiring.number)?,
                false => port.gids.iter().find(|gid| gid.bytes == at.address).map(|&gid| (gid, 0)),
            };
            let Some((gid, listening)) = found else { continue };
            let udp = UdpPort::open(at, port.mtu, wiring.traffic_class(gid.protocol), self.epoll.clone())?;
            let service = u32::from(listening) << 16 | u32::from(udp.number());
            let port = Port { service, by_udp: true, gids: vec![gid], ..port.clone() };
            self.push(port, wiring, Endpoint::Udp(Box::new(udp)));
        }
        (self.ports.len() > before)
            .then_some(())
            .ok_or_else(|| Status::Unreachable.because("it has no usable IP address"))
    }

    /// Gives the address as a GID, and the TCP port, if the address is allowed and is on that iWARP port.
    fn listen(&mut self, at: &IpAddress, adapter: &str, number: u8) -> Result<Option<(Gid, u16)>> {
        let manager = match self.manager.take() {
            Some(manager) => manager,
            None => Manager::open().and_then(|manager| self.watch(manager.file()).map(|()| manager))?,
        };
        let manager = self.manager.insert(manager);
        let gid = Gid { bytes: at.address, protocol: Protocol::Iwarp, index: 0, prefix: at.prefix };
        let listening = if self.options.allows_gid(&gid) { manager.listen(at, adapter, number)? } else { None };
        Ok(listening.map(|listening| (gid, listening)))
    }

    fn push(&mut self, port: Port, wiring: Wiring, endpoint: Endpoint) {
        if self.ports.len() < self.options.most_ports.min(MOST_PORTS) {
            self.ports.push(port);
            self.wirings.push(wiring);
            self.endpoints.push(endpoint);
        }
    }

    fn watch(&self, file: impl AsFd) -> Result<()> {
        rustix::io::ioctl_fionbio(&file, true)
            .and_then(|()| epoll::add(&self.epoll, &file, epoll::EventData::new_u64(0), epoll::EventFlags::IN))
            .map_err(|errno| Error::system("watch an adapter's events", errno))
    }
}

/// Why no port can be used. A fault comes first, as it is what the user can mend.
fn explain(obstacles: &[Error], was_asked_for: bool) -> Error {
    if let Some(fault) = obstacles.iter().find(|obstacle| obstacle.status() != Status::Unreachable) {
        return fault.clone();
    }
    let reasons = obstacles.iter().map(Error::to_string).collect::<Vec<_>>().join("; ");
    let reasons = if reasons.is_empty() { "libibverbs finds no adapter that it can open" } else { &reasons };
    if was_asked_for { Status::System } else { Status::Unreachable }.because(format!("no port is usable ({reasons})"))
}
