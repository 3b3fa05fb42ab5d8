//! TCP as the last resort: when the engine listens, and the line that tells the user.

use super::Engine;
use crate::base::error::Result;
use crate::base::warning::warn_once_on_this_host;
use crate::link::address::Address;
use crate::link::all::Allowed;
use crate::transport::Endpoint;
use std::collections::BTreeSet;

/// The line names so many hosts, and counts the rest.
const MOST_NAMED: usize = 8;

impl Engine {
    pub fn has_tcp(&self) -> bool {
        self.enter().link.tcp().is_some()
    }

    /// Lets peers that this engine has not added connect by TCP.
    pub fn listen(&self) -> Result<()> {
        self.enter().link.tcp().map_or(Ok(()), |tcp| tcp.listen())
    }

    /// For a host that has a TCP of its own. It must come before the first peer on another host is added.
    pub fn forgo_tcp(&self) {
        self.enter().link.drop_second();
    }

    /// Prints `fallback_line`, for a host that has no one process to speak for all.
    pub fn warn_of_fallback(&self, addresses: &[Address], added: &[Result<Endpoint>]) {
        self.fallback_line(addresses, added).into_iter().for_each(|line| warn_once_on_this_host("fallback", &line));
    }

    /// Gives the line for the peers that have just been added, if any is reached by TCP though RDMA was wanted.
    pub fn fallback_line(&self, addresses: &[Address], added: &[Result<Endpoint>]) -> Option<String> {
        let state = self.enter();
        let refusal = state.link.fallback().filter(|_| Allowed::read(&self.settings).is_ok_and(|links| links.rdma))?;
        let is_by_tcp = |peer: &Result<Endpoint>| peer.as_ref().is_ok_and(|&peer| state.streams_to(peer));
        let by_tcp = Vec::from_iter(addresses.iter().zip(added).filter(|(_, peer)| is_by_tcp(peer)).map(|(at, _)| at));
        let (own, hosts) = (&self.address.host_name, BTreeSet::from_iter(by_tcp.iter().map(|peer| &*peer.host_name)));
        let reason = match (state.link.rdma(), by_tcp.last()?) {
            (Err(absence), _) => format!("on {own}, {absence}"),
            (Ok(_), peer) if peer.rdma_listing().is_empty() => format!("{} has no usable RDMA port", peer.host_name),
            (Ok(_), _) => refusal.to_string(),
        };
        let mut named = Vec::from_iter(hosts.iter().copied().take(MOST_NAMED)).join(", ");
        if hosts.len() > MOST_NAMED {
            named += &format!(" and {} more", hosts.len() - MOST_NAMED);
        }
        let advice = "links=shm,tcp accepts that, and links=shm,rdma forbids it";
        Some(format!("falling back on TCP between {own} and {named}: {reason}. The setting {advice}"))
    }
}
